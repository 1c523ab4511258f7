//! A connection: an ordered stream of messages over whichever path both ends have.
//!
//! Each end has two parts, under two locks. Its [`Comm`] holds the requests, and is driven by
//! NCCL's proxy thread. Its [`ConnectionManager`] establishes and migrates the path, and may block
//! in verbs calls. Failover and failback are decided in `failover_policy.rs`.

mod active_path;
mod comm;
mod config;
mod counters;
mod failover_policy;
pub mod initiator;
mod liveness;
mod path_selector;
mod reachability;
mod receiver;
mod request_ring;
pub mod responder;
mod retired_path;
mod sender;

use std::time::Instant;

pub use comm::{Comm, CommBase, FastPathResult};
pub use config::FailoverConfig;
pub use counters::{CommCounters, QueueState};
pub use receiver::{RecvBuffer, RecvComm};
pub use sender::SendComm;

use crate::compat::get_quirks;
use crate::error::{Error, Result, bail};
pub use crate::sync::BiasedMutex;
use crate::wire::control::ControlIo;
use crate::wire::peer_info::PeerInfo;

/// When a [`ConnectionManager`] has to be polled again if no event wakes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollInterval {
    /// Never. A control event, an HCA async event or a data call wakes the worker. Only
    /// [`Comm::select_poll_interval`] returns this, since it arms the wakeup from data calls.
    Parked,
    /// A few times a second.
    Slow,
    /// Within a millisecond, because a probe or a drain is in progress.
    Fast,
    /// As soon as possible, with [`ConnectionManager::poll`]. Only
    /// [`ConnectionManager::poll_nonblocking`] returns this.
    WouldBlock(StepPriority),
}

/// The order in which the blocking steps of many connections run. The most urgent compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepPriority {
    /// The step continues a migration that has begun, or other connections wait for its result.
    InProgress,
    /// The first step of a comm that has a pending request.
    BusyComm,
    /// The first step of a comm that has none.
    IdleComm,
}

impl StepPriority {
    fn for_first_step(comm: &mut impl Comm) -> Self {
        if comm.has_pending_request() { Self::BusyComm } else { Self::IdleComm }
    }
}

/// Whether a poll may make verbs calls that block.
#[derive(Clone, Copy, PartialEq)]
enum PollMode {
    Blocking,
    Nonblocking,
}

/// Establishes, monitors and migrates the path of a comm of type `C`.
pub trait ConnectionManager<C>: Send {
    /// Handles pending events and timeouts. A failure is stored in `comm`, whose next call returns
    /// it.
    fn poll(&mut self, comm: &BiasedMutex<C>, now: Instant) -> PollInterval;
    /// As [`Self::poll`], but returns [`PollInterval::WouldBlock`] instead of creating, modifying or
    /// destroying a QP, or registering memory.
    fn poll_nonblocking(&mut self, comm: &BiasedMutex<C>, now: Instant) -> PollInterval {
        self.poll(comm, now)
    }
    /// Whether the first path has been established.
    fn is_connected(&self) -> bool;
    /// Tells the peer that this end is closing, with the failure of `comm` if it has one.
    fn close_comm(&self, comm: &mut C);
}

/// Fails `comm` with `error`, and tells the peer.
fn abort_connection(
    comm: &BiasedMutex<impl Comm>,
    control: &impl ControlIo,
    error: Error,
) -> PollInterval {
    control.close_connection(Some(comm.lock().record_failure(error).to_string()));
    PollInterval::Slow
}

/// Records who the peer is, and rejects one whose tuner profile or NCCL settings are incompatible.
fn validate_peer(
    base: &mut CommBase,
    local_info: &PeerInfo,
    peer_info: &PeerInfo,
    is_sender: bool,
) -> Result<()> {
    let (sender, receiver) =
        if is_sender { (local_info, peer_info) } else { (peer_info, local_info) };
    let (local_host, peer_host) = (&local_info.host, &peer_info.host);
    base.endpoints_label = format!("from {} to {}", sender.host, receiver.host);
    base.peer_host.clone_from(peer_host);
    base.counters.set_peer(&peer_info.process, local_info.expects_rdma || peer_info.expects_rdma);
    local_info.profile.ensure_matches(local_host, &peer_info.profile, peer_host)?;
    for (name, local_value) in &local_info.settings {
        match peer_info.settings.iter().find(|(peer_name, _)| peer_name == name) {
            Some((_, peer_value)) if peer_value != local_value && !is_reconciled_by_nccl(name) => {
                bail!(
                    InvalidUsage,
                    "{name} is {local_value} on {local_host} but {peer_value} on {peer_host}, and ranks \
                 must agree on it"
                )
            }
            Some(_) => {}
            None => tracing::warn!(
                "{name} is {local_value} on {local_host} but unset on {peer_host}. Unless that is \
                 NCCL's default, the job will hang or go wrong: have the launcher pass it to every rank"
            ),
        }
    }
    Ok(())
}

/// Whether NCCL itself makes the ranks agree on `variable`.
fn is_reconciled_by_nccl(variable: &str) -> bool {
    variable == "NCCL_NCHANNELS_PER_NET_PEER" && get_quirks().reconciles_net_peer_channels
}

/// Logs a connection's first path, and warns if there is a `fallback_reason` on a host with RDMA.
fn log_connected(base: &CommBase, local_info: &PeerInfo, fallback_reason: Option<&str>) {
    let CommBase { endpoints_label, path_label, peer_host, .. } = base;
    tracing::info!("connected to {peer_host} over {path_label}");
    if let Some(reason) = fallback_reason
        && local_info.expects_rdma
    {
        tracing::warn!(
            "traffic {endpoints_label} goes over {path_label}, which is not what NCCL chose and may be \
             slower: {reason}"
        );
    }
}
