//! The input of a diagnosis: what is known of one process, from a snapshot or from a session.

use serde::{Deserialize, Serialize};

use crate::stats::communicator::CommunicatorState;
use crate::stats::snapshot::{
    BlockedOn, DegradationCause, Direction, LinkStats, ProcessInfo, ProcessState, Snapshot,
    TransportKind,
};

/// Whether a process is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Liveness {
    /// It has reported its state recently.
    Running,
    /// It exists, and has stopped updating its snapshot.
    Stopped,
    /// It has exited or been killed.
    Dead,
    /// Its kernel acknowledges a request for its state, and it does not answer.
    Unresponsive,
    /// Its control channel cannot be reconnected.
    Unreachable,
}

/// One process and its ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessReport {
    /// The process.
    pub process: ProcessInfo,
    /// Unless this is `Running`, the states are outdated or empty.
    pub liveness: Liveness,
    /// Its ranks.
    pub communicators: Vec<CommunicatorState>,
    /// Its links on which the network does not deliver.
    pub stalled_links: Vec<StalledLink>,
}

/// A link with a pending request, and with evidence that the network is the cause.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StalledLink {
    /// The id of the remote process.
    pub peer_id: String,
    /// Whether the local process sends.
    pub is_send: bool,
    /// The path's description.
    pub path: String,
    /// The age of the oldest request.
    pub seconds: f64,
}

impl StalledLink {
    /// Returns `None` unless `link` is stalled. A TCP send also waits for the network when its
    /// receiver has posted no buffer, so there a fault must have been detected as well.
    pub fn from_link_stats(link: &LinkStats) -> Option<Self> {
        let request = link.oldest_request?;
        let has_cause =
            |cause| link.degradations.iter().any(|degradation| degradation.cause == cause);
        let is_undelivered = request.blocked_on == BlockedOn::Network;
        let is_stalled = match link.key.transport {
            TransportKind::Rdma => is_undelivered,
            TransportKind::Tcp => {
                has_cause(DegradationCause::TcpDegraded)
                    && (is_undelivered || has_cause(DegradationCause::NoControlChannel))
            }
            TransportKind::Vendor => false,
        };
        is_stalled.then(|| Self {
            peer_id: link.key.peer.id.clone(),
            is_send: link.key.direction == Direction::Send,
            path: link.key.path.clone(),
            seconds: request.age_seconds,
        })
    }
}

impl From<&Snapshot> for ProcessReport {
    fn from(snapshot: &Snapshot) -> Self {
        Self {
            process: snapshot.process.clone(),
            liveness: match snapshot.state {
                ProcessState::Running => Liveness::Running,
                ProcessState::Stopped => Liveness::Stopped,
                ProcessState::Exited | ProcessState::Killed => Liveness::Dead,
            },
            communicators: snapshot
                .communicators
                .iter()
                .map(CommunicatorState::copy_without_statistics)
                .collect(),
            stalled_links: snapshot.links.iter().filter_map(StalledLink::from_link_stats).collect(),
        }
    }
}
