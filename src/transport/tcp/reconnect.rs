//! Decides when and how the sender of a TCP path connects a new main stream. It does no I/O.
//!
//! A stalled stream stays in use until its replacement is connected, so a false alarm loses nothing.

use std::time::{Duration, Instant};

use super::byte_stream::StreamStatus;
use super::stream_set::STALL_TIMEOUT;
use crate::wire::control::ConnectPolicy;

/// At most `MAX_ROUNDS_PER_INTERVAL` rounds start in this time, and none after one has failed.
const ROUND_INTERVAL: Duration = Duration::from_millis(200);
const MAX_ROUNDS_PER_INTERVAL: u32 = 8;
/// A round lasts this long only if the peer's kernel has accepted it, as for a stopped process.
const ACCEPTED_ROUND_DURATION: Duration = Duration::from_secs(5);
/// New streams that have worked for this long end an outage, even with nothing acknowledged.
const RECOVERY_DURATION: Duration = Duration::from_millis(1500);
const MAX_STALL_TIMEOUT: Duration = Duration::from_secs(16);
const MIN_FAILBACK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FAILBACK_INTERVAL: Duration = Duration::from_secs(128);
/// After this long, a reduced MTU is tested again, and earlier failbacks are forgotten.
const FAULT_EXPIRY_DURATION: Duration = Duration::from_secs(600);
/// The MTUs to try, in order, where a hop drops large packets with no ICMP error.
const FALLBACK_MTUS: [u32; 3] = [1500, 1280, 576];
/// The IPv6 and TCP headers, without options.
const PACKET_HEADER_BYTES: u32 = 60;

/// An MTU below the route's, and what it replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReducedMtu {
    /// The MTU of the route, in bytes.
    pub route_mtu: u32,
    /// The MTU in use, in bytes.
    pub mtu: u32,
}

/// A connect of a new main stream.
#[derive(Clone, Copy)]
pub struct Round {
    /// As in [`StreamId`](crate::wire::handle::StreamId).
    pub generation: u32,
    /// `PreferredAddress` for a failback, and else `AnyAddress`.
    pub policy: ConnectPolicy,
    /// Set by the first health check, since the data path has no clock.
    start_time: Option<Instant>,
}

/// What a health check has found.
#[derive(Clone, Copy)]
pub enum Observation {
    /// Nothing is wrong.
    Healthy,
    /// The kernel is retransmitting, but not for long yet.
    Retransmitting,
    /// This stream of the sender is stalled.
    Stalled(StreamStatus),
    /// The receiver reports a stall.
    StalledAtReceiver,
    /// The path has no streams.
    Disconnected,
}

/// The reconnect state of one path.
pub struct ReconnectPolicy {
    last_generation: u32,
    round: Option<Round>,
    remaining_round_count: u32,
    interval_start_time: Option<Instant>,
    /// The start of the outage. It outlasts reconnects that deliver nothing.
    failing_since: Option<Instant>,
    /// The first health check since the last reconnect.
    connected_since: Option<Instant>,
    /// Doubles with each stall after which nothing is acknowledged, so that a lossy link can finish
    /// a message.
    stall_timeout: Duration,
    /// The stall that the current round is for, unless an earlier round has failed.
    stalled_stream: Option<StreamStatus>,
    has_failed_round: bool,
    /// How many streams in a row stalled on their first full segment, though connects succeeded.
    black_hole_count: u32,
    reduced_mtu: Option<ReducedMtu>,
    next_failback_time: Option<Instant>,
    failback_interval: Duration,
}

impl Default for ReconnectPolicy {
    fn default() -> Self {
        Self {
            last_generation: 0,
            round: None,
            remaining_round_count: MAX_ROUNDS_PER_INTERVAL,
            interval_start_time: None,
            failing_since: None,
            connected_since: None,
            stall_timeout: STALL_TIMEOUT,
            stalled_stream: None,
            has_failed_round: false,
            black_hole_count: 0,
            reduced_mtu: None,
            next_failback_time: None,
            failback_interval: MIN_FAILBACK_INTERVAL,
        }
    }
}

impl ReconnectPolicy {
    /// How long a stream may retransmit with no answer.
    pub fn stall_timeout(&self) -> Duration {
        self.stall_timeout
    }

    /// The MTU of new streams, if it is not the route's.
    pub fn reduced_mtu(&self) -> Option<ReducedMtu> {
        self.reduced_mtu
    }

    /// `TCP_MAXSEG` for new streams.
    pub fn get_max_segment_bytes(&self) -> Option<u16> {
        self.reduced_mtu.map(|reduced_mtu| (reduced_mtu.mtu - PACKET_HEADER_BYTES) as u16)
    }

    /// Whether an outage has begun and has not been seen to end.
    pub fn is_failing(&self) -> bool {
        self.failing_since.is_some()
    }

    /// Whether a reconnect, as opposed to a failback, is in progress.
    pub fn is_reconnecting(&self) -> bool {
        self.round.is_some_and(|round| round.policy == ConnectPolicy::AnyAddress)
    }

    /// Whether a reconnect or a failback is in progress.
    pub fn has_pending_round(&self) -> bool {
        self.round.is_some()
    }

    /// Whether the round of `generation` is in progress.
    pub fn is_round_pending(&self, generation: u32) -> bool {
        self.round.is_some_and(|round| round.generation == generation)
    }

    /// Records that the streams are gone, and returns the round to start, if any. A round in progress
    /// continues, since the receiver closes the old streams as soon as it has the new one.
    pub fn handle_disconnect(&mut self) -> Option<Round> {
        if self.round.is_some() {
            return None;
        }
        self.remaining_round_count = self.remaining_round_count.checked_sub(1)?;
        Some(self.start_round(ConnectPolicy::AnyAddress))
    }

    fn start_round(&mut self, policy: ConnectPolicy) -> Round {
        self.last_generation += 1;
        *self.round.insert(Round { generation: self.last_generation, policy, start_time: None })
    }

    /// Ends and returns the round of `generation`, unless it has been superseded.
    pub fn take_round(&mut self, generation: u32) -> Option<Round> {
        self.round.take_if(|round| round.generation == generation)
    }

    /// Records that `round` connected nothing.
    pub fn handle_round_failure(&mut self, round: Round) {
        if round.policy == ConnectPolicy::AnyAddress {
            (self.remaining_round_count, self.has_failed_round) = (0, true);
            (self.stalled_stream, self.black_hole_count) = (None, 0);
        }
    }

    /// Records that the stream of `round` is in use. `is_same_route` compares it with the last one.
    pub fn handle_connected(&mut self, round: Round, is_same_route: bool) {
        (self.connected_since, self.has_failed_round) = (None, false);
        self.next_failback_time = None;
        if round.policy == ConnectPolicy::PreferredAddress {
            self.failback_interval = MAX_FAILBACK_INTERVAL.min(self.failback_interval * 2);
        }
        match self.stalled_stream.take() {
            // A longer `stall_timeout` would only delay the search for an MTU that works.
            Some(stream_status) if !stream_status.has_delivered_full_segment => {
                self.black_hole_count = if is_same_route { self.black_hole_count + 1 } else { 0 };
            }
            Some(_) => {
                self.black_hole_count = 0;
                self.stall_timeout = MAX_STALL_TIMEOUT.min(self.stall_timeout * 2);
            }
            None => {}
        }
    }

    /// Records that the receiver has acknowledged a frame that was written to the streams in use.
    #[inline]
    pub fn handle_progress(&mut self) {
        (self.failing_since, self.stall_timeout) = (None, STALL_TIMEOUT);
    }

    /// Records a health check, and returns the round to start, if any. `is_off_route` says that a
    /// stream has left its preferred interface.
    pub fn handle_observation(
        &mut self,
        observation: Observation,
        is_off_route: bool,
        now: Instant,
    ) -> Option<Round> {
        if self.interval_start_time.is_none_or(|start_time| now >= start_time + ROUND_INTERVAL) {
            (self.interval_start_time, self.remaining_round_count) =
                (Some(now), MAX_ROUNDS_PER_INTERVAL);
        }
        let connected_duration = now - *self.connected_since.get_or_insert(now);
        if let Some(round) = &mut self.round
            && now >= *round.start_time.get_or_insert(now) + ACCEPTED_ROUND_DURATION
        {
            self.failing_since = None;
        }
        match observation {
            Observation::Healthy => {
                if connected_duration >= RECOVERY_DURATION {
                    (self.failing_since, self.has_failed_round) = (None, false);
                }
                return self.start_failback_if_due(is_off_route, connected_duration, now);
            }
            Observation::Retransmitting => return None,
            Observation::StalledAtReceiver if connected_duration < self.stall_timeout => {
                return None;
            }
            _ => {}
        }
        self.failing_since.get_or_insert(now);
        self.round.take_if(|round| {
            round.policy == ConnectPolicy::PreferredAddress
                && round.start_time.is_some_and(|start_time| now >= start_time + ROUND_INTERVAL)
        });
        let round = self.handle_disconnect()?;
        self.stalled_stream = match observation {
            Observation::Stalled(stream_status) if !self.has_failed_round => {
                self.reduce_mtu_if_black_hole(stream_status);
                Some(stream_status)
            }
            Observation::StalledAtReceiver if !self.has_failed_round => {
                Some(StreamStatus { has_delivered_full_segment: true, ..StreamStatus::default() })
            }
            _ => None,
        };
        Some(round)
    }

    /// One such stall may be a dead ECMP path, so it takes a second on a new stream.
    fn reduce_mtu_if_black_hole(&mut self, stream_status: StreamStatus) {
        if self.black_hole_count == 0 || stream_status.has_delivered_full_segment {
            return;
        }
        let route_mtu = stream_status.mtu;
        let failed_mtu = self.reduced_mtu.map_or(route_mtu, |reduced_mtu| reduced_mtu.mtu);
        if let Some(mtu) = FALLBACK_MTUS.into_iter().find(|mtu| *mtu < failed_mtu) {
            self.reduced_mtu = Some(ReducedMtu { route_mtu, mtu });
            // The earlier stalls are explained, so the next MTU need not wait for a lossy link.
            self.stall_timeout = STALL_TIMEOUT;
        }
    }

    fn start_failback_if_due(
        &mut self,
        is_off_route: bool,
        connected_duration: Duration,
        now: Instant,
    ) -> Option<Round> {
        if self.round.is_some() {
            return None;
        }
        if connected_duration >= FAULT_EXPIRY_DURATION {
            self.failback_interval = MIN_FAILBACK_INTERVAL;
            if self.reduced_mtu.take().is_some() {
                self.black_hole_count = 1;
                return Some(self.start_round(ConnectPolicy::AnyAddress));
            }
        }
        let is_due = is_off_route
            && now >= *self.next_failback_time.get_or_insert(now + self.failback_interval);
        is_due.then(|| {
            self.next_failback_time = Some(now + MIN_FAILBACK_INTERVAL);
            self.start_round(ConnectPolicy::PreferredAddress)
        })
    }

    /// Returns how long the outage has lasted at `now`.
    pub fn get_outage_duration(&self, now: Instant) -> Duration {
        self.failing_since.map_or(Duration::ZERO, |start_time| now - start_time)
    }
}
