//! When a session reconnects, and what the answers say about its peer.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::event::{ChannelStatus, RoundFailure};
use crate::control::retry::{MAX_ROUND_INTERVAL, MIN_ROUND_INTERVAL};
use crate::wire::control::{ChannelOutage, SocketClosure};

/// The longest time between two rounds of a session that has nothing to send.
const MAX_IDLE_ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// How long refusals must continue while the session's socket is open. If they come from a firewall,
/// that socket recovers at a retransmission. An ended process's kernel resets it then, but after an
/// outage that may be minutes away.
const OPEN_SOCKET_REFUSAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A close is confirmed by a failed round that began this long after the first round since the close.
/// Elapsed time alone proves nothing, because the control thread may not have been scheduled.
const CLOSE_CONFIRMATION_DELAY: Duration = Duration::from_secs(8);
/// The largest share of an interval between rounds that jitter removes.
const MAX_JITTER_FRACTION: f32 = 0.25;
const MAX_KNOWN_IPS: usize = 64;

/// The reconnect state of one session.
pub struct Reconnector {
    status: ChannelStatus,
    /// Set while the session has no working socket.
    outage: Option<Outage>,
    /// How many times `status` has left `Reachable`.
    outage_count: u32,
    last_round_start_time: Option<Instant>,
    /// From 0 to 1.
    jitter: f32,
    /// The remote addresses of the sockets that have proved the session's key.
    known_ips: Vec<IpAddr>,
}

struct Outage {
    start_time: Instant,
    /// How the far end closed the last socket, if it did.
    socket_closure: Option<SocketClosure>,
    /// As [`ChannelOutage::is_closed_by_peer`].
    can_be_pod_deletion: bool,
    first_round_start: Option<Instant>,
    /// Since when every round has been refused at a known address.
    refused_since: Option<Instant>,
    round_count: u32,
    round: RoundState,
}

#[derive(PartialEq)]
enum RoundState {
    /// The next round starts no earlier than this.
    Waiting(Instant),
    Running,
    /// The round waits for a process whose kernel has accepted a socket.
    Accepted,
}

impl Reconnector {
    pub fn new() -> Self {
        Self {
            status: ChannelStatus::Reachable,
            outage: None,
            outage_count: 0,
            last_round_start_time: None,
            jitter: 0.0,
            known_ips: Vec::new(),
        }
    }

    pub fn status(&self) -> &ChannelStatus {
        &self.status
    }

    pub fn known_ips(&self) -> &[IpAddr] {
        &self.known_ips
    }

    pub fn last_round_start_time(&self) -> Option<Instant> {
        self.last_round_start_time
    }

    /// Since when neither the peer nor its kernel has answered.
    pub fn get_outage_start(&self) -> Option<Instant> {
        let outage = self.outage.as_ref().filter(|outage| outage.round != RoundState::Accepted)?;
        Some(outage.start_time)
    }

    pub fn is_closed_by_peer(&self) -> bool {
        self.outage.as_ref().is_some_and(|outage| outage.socket_closure.is_some())
    }

    pub fn set_jitter(&mut self, jitter: u8) {
        self.jitter = f32::from(jitter) / f32::from(u8::MAX);
    }

    pub fn add_known_ip(&mut self, ip: IpAddr) {
        if !self.known_ips.contains(&ip) && self.known_ips.len() < MAX_KNOWN_IPS {
            self.known_ips.push(ip);
        }
    }

    /// Records that the session's socket has not worked since `outage_start_time`.
    pub fn begin_outage(&mut self, outage_start_time: Instant) {
        self.outage.get_or_insert(Outage {
            start_time: outage_start_time,
            socket_closure: None,
            can_be_pod_deletion: false,
            first_round_start: None,
            refused_since: None,
            round_count: 0,
            round: RoundState::Waiting(outage_start_time),
        });
    }

    /// Records that the far end has closed the session's socket, which `can_be_exit` of the peer's
    /// process. A deleted pod's socket works until then, so an outage that has begun rules that out.
    pub fn handle_closure(
        &mut self,
        socket_closure: SocketClosure,
        can_be_exit: bool,
        now: Instant,
    ) {
        let was_socket_healthy = self.outage.is_none();
        self.begin_outage(now);
        let Some(outage) = &mut self.outage else { return };
        outage.socket_closure = Some(socket_closure);
        outage.can_be_pod_deletion |= was_socket_healthy && can_be_exit;
        if self.status != ChannelStatus::Reachable {
            // The network has delivered that packet, so the backoff is out of date.
            outage.round_count = 0;
        }
    }

    /// Records that a socket works. Returns whether there was an outage.
    pub fn end_outage(&mut self) -> bool {
        self.status = ChannelStatus::Reachable;
        self.outage.take().is_some()
    }

    /// Ends the round in progress, and allows no other before `round_time`.
    pub fn defer_round(&mut self, round_time: Instant) {
        if let Some(outage) = &mut self.outage {
            outage.round = RoundState::Waiting(round_time);
        }
    }

    /// Sets the earliest time of the next round after the end of a socket, unless one is in progress.
    pub fn reschedule_round(&mut self, round_time: Instant) {
        let Some(outage) = &mut self.outage else { return };
        if let RoundState::Waiting(earliest_time) = &mut outage.round {
            *earliest_time = round_time;
        }
        if outage.refused_since.take().is_some() {
            // The next refusal is conclusive.
            outage.round_count = 0;
        }
    }

    /// Returns when the next round is due. With `is_urgent`, the backoff is limited to 0.5 s.
    pub fn get_round_time(&self, is_urgent: bool) -> Option<Instant> {
        let Outage { round: RoundState::Waiting(earliest_time), round_count, .. } =
            self.outage.as_ref()?
        else {
            return None;
        };
        let is_urgent = is_urgent && !self.status.has_peer_ended();
        let max_interval = if is_urgent { MAX_ROUND_INTERVAL } else { MAX_IDLE_ROUND_INTERVAL };
        let interval = max_interval.min(MIN_ROUND_INTERVAL * (1 << round_count.min(&16)));
        let interval = interval.mul_f32(1.0 - MAX_JITTER_FRACTION * self.jitter);
        let backoff_end = self
            .last_round_start_time
            .map_or(*earliest_time, |round_start_time| round_start_time + interval);
        Some(backoff_end.max(*earliest_time))
    }

    pub fn start_round(&mut self, now: Instant) {
        if let Some(outage) = &mut self.outage {
            outage.round = RoundState::Running;
            outage.round_count = outage.round_count.saturating_add(1);
            outage.first_round_start.get_or_insert(now);
            self.last_round_start_time = Some(now);
        }
    }

    /// A kernel that accepts a socket shows that the peer process exists, though it may be stopped.
    pub fn handle_kernel_accept(&mut self) {
        if let Some(outage) = &mut self.outage {
            (outage.round, outage.refused_since) = (RoundState::Accepted, None);
            (outage.socket_closure, outage.can_be_pod_deletion) = (None, false);
            self.status = ChannelStatus::Reachable;
        }
    }

    /// Records that the peer has completed a handshake. Only the backoff of the outage remains.
    pub fn handle_handshake_completion(&mut self, now: Instant) {
        if let Some(outage) = &mut self.outage {
            (outage.start_time, outage.refused_since) = (now, None);
            (outage.socket_closure, outage.can_be_pod_deletion) = (None, false);
            self.status = ChannelStatus::Reachable;
        }
    }

    /// Updates the status after `failure`. A refusal proves the peer's end only at a known address,
    /// since any other may belong to another host as seen from this one. With `has_open_socket`, it
    /// is more likely from a firewall that resets only new connections.
    pub fn handle_failure(&mut self, failure: RoundFailure, has_open_socket: bool, now: Instant) {
        let Some(outage) = &mut self.outage else { return };
        if outage.round == RoundState::Accepted {
            (outage.start_time, outage.round_count) = (now, 0);
        }
        outage.round = RoundState::Waiting(now);
        match &self.status {
            ChannelStatus::PeerEnded(_) => return,
            ChannelStatus::Down(_) => {}
            ChannelStatus::Reachable => self.outage_count = self.outage_count.saturating_add(1),
        }
        outage.can_be_pod_deletion &= !failure.is_local_link_down;
        let is_reported = matches!(
            &self.status,
            ChannelStatus::Down(report) if report.is_closed_by_peer == outage.can_be_pod_deletion
        );
        let is_refused = failure.refused_ips.iter().any(|ip| self.known_ips.contains(ip));
        outage.refused_since = is_refused.then(|| outage.refused_since.unwrap_or(now));
        let is_conclusive = |refusal_start_time| {
            !has_open_socket || now >= refusal_start_time + OPEN_SOCKET_REFUSAL_TIMEOUT
        };
        if outage.refused_since.is_some_and(is_conclusive) {
            self.status = ChannelStatus::PeerEnded(outage.socket_closure);
        } else if !is_reported {
            self.status = ChannelStatus::Down(ChannelOutage {
                outage_number: self.outage_count,
                start_time: outage.start_time,
                is_closed_by_peer: outage.can_be_pod_deletion,
                is_close_confirmed: false,
                cause: failure.description.into(),
            });
        }
        if let (ChannelStatus::Down(report), Some(first_round_start_time)) =
            (&mut self.status, outage.first_round_start)
        {
            report.is_close_confirmed = outage.can_be_pod_deletion
                && self.last_round_start_time
                    >= Some(first_round_start_time + CLOSE_CONFIRMATION_DELAY);
        }
    }
}
