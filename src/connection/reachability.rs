//! Times the outages of one connection: when to warn, and when to give the peer up.
//!
//! The control channel and the data path are independent evidence. The peer is unreachable only
//! while neither shows that it is alive.

use std::time::{Duration, Instant};

use super::config::FailoverConfig;
use crate::error::{Result, bail};
use crate::wire::control::{ChannelOutage, SocketClosure};

/// How long an outage lasts before it is logged.
const WARNING_DELAY: Duration = Duration::from_secs(10);
/// The timeout after the far end has closed every socket.
const CLOSED_BY_PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// The time that a reconnect needs once the network is back. It is added to the timeout.
const RECOVERY_TIME: Duration = Duration::from_secs(2);
/// How long a probe of the path must have gone unanswered before that counts.
const MIN_PROBE_DURATION: Duration = Duration::from_secs(1);
/// A path that works this long after a close or a refusal shows that the peer did not cause it.
const FALSE_POSITIVE_DELAY: Duration = Duration::from_secs(5);
/// With no control channel and no message, stalled streams have recovered once they have been
/// healthy for this long. In a one-way outage, each retransmission from the peer hides the stall.
const STREAM_RECOVERY_TIME: Duration = Duration::from_secs(4);
/// The control channel and the path race each other. This is how long an event on one waits for the
/// other: for the last completions of a peer that has closed, or for the cause of a failed stream.
pub const CLOSE_GRACE_PERIOD: Duration = Duration::from_millis(300);

/// The state of a connection's path at one health check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PathState {
    /// There has been no path yet.
    Connecting,
    /// The path has failed or been given up, and has not been replaced.
    Failed,
    /// The QPs have a fault, such as a port that is down, but the NIC is still retrying.
    Retrying,
    /// An RDMA path whose posted data has been unacknowledged for this long.
    Rdma(Duration),
    /// A TCP path that has been unable to reach the peer's host for this long.
    Tcp(Duration),
}

/// The inputs of one health check.
pub struct Observation<'a> {
    /// The state of the path, after a probe if [`Reachability::should_probe`] asked for one.
    pub path_state: PathState,
    /// Whether the path has TCP streams that have not been closed or reset.
    pub has_open_streams: bool,
    /// Whether a request or a connect is pending.
    pub is_pending: bool,
    /// How many messages the connection has completed.
    pub message_count: u64,
    /// For messages: "from node1 to node2".
    pub endpoints_label: &'a str,
}

/// What has been logged about the current outage.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum LoggedState {
    Nothing,
    ControlDown,
    Unreachable,
}

/// The checks since probing began.
#[derive(Clone, Copy)]
struct ProbePeriod {
    start_time: Instant,
    last_check_time: Instant,
    /// Whether the path could carry a probe at `last_check_time`.
    has_sent_probe: bool,
    message_count: u64,
}

/// A refused reconnect, and what the path has completed since.
#[derive(Clone, Copy)]
struct Refusal {
    start_time: Instant,
    socket_closure: Option<SocketClosure>,
    /// Set at the first check.
    message_count: Option<u64>,
    last_message_time: Option<Instant>,
}

/// A stall of a TCP path while the control channel is down.
#[derive(Clone, Copy)]
struct StreamStall {
    start_time: Instant,
    /// When the path last reported it, and the message count at that time.
    last_report_time: Instant,
    message_count: u64,
}

/// The outage timers of one connection.
pub struct Reachability {
    config: FailoverConfig,
    channel_outage: Option<ChannelOutage>,
    refusal: Option<Refusal>,
    stream_stall: Option<StreamStall>,
    /// Whether a message has completed so long after the start of the outage that no buffer explains it.
    has_message_in_outage: bool,
    /// Since when a request has been pending, with this process running and the control channel down.
    pending_since: Option<Instant>,
    probe_period: Option<ProbePeriod>,
    /// The last time at which the path is known to have reached the peer.
    last_alive_time: Option<Instant>,
    /// Since when a request has been pending with the peer unreachable.
    waiting_since: Option<Instant>,
    last_check_time: Option<Instant>,
    /// The first check of the present wait, or since this process was last stopped. A reconnect has
    /// had no chance before that.
    resume_time: Option<Instant>,
    logged_state: LoggedState,
    /// Makes the text of each warning differ, since the log prints a text only once.
    outage_number: u32,
}

impl Reachability {
    /// Returns the state of a connection whose peer is reachable.
    pub fn new(config: FailoverConfig) -> Self {
        Self {
            config,
            channel_outage: None,
            refusal: None,
            stream_stall: None,
            has_message_in_outage: false,
            pending_since: None,
            probe_period: None,
            last_alive_time: None,
            waiting_since: None,
            last_check_time: None,
            resume_time: None,
            logged_state: LoggedState::Nothing,
            outage_number: 1,
        }
    }

    /// Handles `ControlEvent::ChannelDown`.
    pub fn handle_channel_down(&mut self, outage: ChannelOutage) {
        if self.logged_state == LoggedState::Nothing {
            self.outage_number = self.outage_number.max(outage.outage_number);
        }
        match &mut self.channel_outage {
            // The confirmation must not restore a close that the path has invalidated.
            Some(known_outage)
                if outage.is_close_confirmed && known_outage.start_time == outage.start_time =>
            {
                known_outage.is_close_confirmed = true;
            }
            known_outage => *known_outage = Some(outage),
        }
    }

    /// Handles `ControlEvent::PeerClosed`.
    pub fn handle_refusal(&mut self, socket_closure: Option<SocketClosure>, now: Instant) {
        self.refusal = Some(Refusal {
            start_time: now,
            socket_closure,
            message_count: None,
            last_message_time: None,
        });
        self.channel_outage.get_or_insert_with(|| ChannelOutage {
            outage_number: self.outage_number,
            start_time: now,
            is_closed_by_peer: false,
            is_close_confirmed: false,
            cause: "connection refused".into(),
        });
    }

    /// Handles `ControlEvent::ChannelRestored`.
    pub fn handle_channel_restored(&mut self) {
        (self.channel_outage, self.refusal) = (None, None);
        (self.has_message_in_outage, self.pending_since) = (false, None);
    }

    /// Whether the control channel is down.
    pub fn is_channel_down(&self) -> bool {
        self.channel_outage.is_some()
    }

    /// Whether a reconnect was refused, and nothing has invalidated that.
    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// Whether the path has to test that it reaches the peer. A probe in a long outage exhausts the
    /// retries of a QP, so an idle one is probed only while it could invalidate a close.
    pub fn should_probe(&self, is_pending: bool, now: Instant) -> bool {
        self.channel_outage.as_ref().is_some_and(|outage| {
            let can_invalidate_close = outage.is_closed_by_peer && !self.is_refused();
            is_pending || (can_invalidate_close && now < outage.start_time + CLOSED_BY_PEER_TIMEOUT)
        })
    }

    /// Whether [`Self::update_state`] has to run again even if the comm has no request.
    pub fn has_running_timer(&self, now: Instant) -> bool {
        let is_warning_due = self.logged_state == LoggedState::Nothing && self.is_channel_down();
        let is_in_grace_period =
            |refusal: Refusal| now < refusal.start_time + 2 * CLOSE_GRACE_PERIOD;
        self.refusal.map_or(is_warning_due || self.waiting_since.is_some(), is_in_grace_period)
    }

    /// Returns whether the peer's process has ended. Fails if the peer has been unreachable for too
    /// long.
    pub fn update_state(&mut self, observation: &Observation<'_>, now: Instant) -> Result<bool> {
        // The time for which this process was stopped says nothing about the peer.
        let previous_check_time = self.last_check_time.replace(now).unwrap_or(now);
        let stopped_duration =
            now.saturating_duration_since(previous_check_time).saturating_sub(RECOVERY_TIME);
        let previous_pending_since = self.pending_since.filter(|_| stopped_duration.is_zero());
        self.pending_since = (observation.is_pending && self.is_channel_down())
            .then(|| previous_pending_since.unwrap_or(now));
        let path_state = self.track_stream_stall(observation, now);
        let observation = &Observation { path_state, ..*observation };
        self.record_evidence(observation, now);
        if let Some(refusal) = self.update_refusal(observation, now) {
            return Ok(self.is_refusal_confirmed(refusal, observation, now));
        }
        let unreachable_since = self.get_unreachable_start(path_state, now);
        self.log_changes(unreachable_since, observation, now);
        let Some(unreachable_time) = unreachable_since.filter(|_| observation.is_pending) else {
            self.waiting_since = None;
            return Ok(false);
        };
        if self.waiting_since.is_none() || !stopped_duration.is_zero() {
            self.resume_time = Some(now);
        }
        let waiting_since = match (self.waiting_since, self.stream_stall, self.pending_since) {
            (Some(wait_start_time), ..) => wait_start_time + stopped_duration,
            (None, Some(_), Some(pending_since)) => {
                pending_since.max(unreachable_time + MIN_PROBE_DURATION).min(now)
            }
            (None, ..) => now,
        };
        let waiting_since = *self.waiting_since.insert(waiting_since.max(unreachable_time));
        self.check_timeouts(unreachable_time, waiting_since, observation, now).map(|()| false)
    }

    /// Returns the state of the path, in which a stall of TCP streams lasts until they have recovered.
    fn track_stream_stall(&mut self, observation: &Observation<'_>, now: Instant) -> PathState {
        let &Observation { path_state, message_count, .. } = observation;
        let (PathState::Tcp(unacked_duration), true) =
            (path_state, self.is_channel_down() && !self.is_refused())
        else {
            self.stream_stall = None;
            return path_state;
        };
        if unacked_duration.is_zero() {
            self.stream_stall.take_if(|stall| {
                now >= stall.last_report_time + STREAM_RECOVERY_TIME
                    || message_count != stall.message_count
            });
        } else {
            let start_time = match self.stream_stall {
                Some(stall) => stall.start_time,
                None => self.estimate_stall_start(now.checked_sub(unacked_duration).unwrap_or(now)),
            };
            self.stream_stall =
                Some(StreamStall { start_time, last_report_time: now, message_count });
            self.last_alive_time =
                self.last_alive_time.map(|alive_time| alive_time.min(start_time));
        }
        PathState::Tcp(self.stream_stall.map_or(Duration::ZERO, |stall| now - stall.start_time))
    }

    /// Behind a closed window, the kernel's backoff hides a stall for up to minutes. So unless a message
    /// has shown that the streams outlived the control channel, the stall began with its outage. At
    /// least half of the timeout remains, in case the peer was only slow.
    fn estimate_stall_start(&self, reported_start: Instant) -> Instant {
        let outage = self.channel_outage.as_ref().filter(|_| !self.has_message_in_outage);
        let hidden_duration = outage.map_or(Duration::ZERO, |outage| {
            reported_start.saturating_duration_since(outage.start_time)
        });
        reported_start - hidden_duration.min(self.config.host_timeout / 2)
    }

    /// Updates `last_alive_time`, and withdraws a close or a refusal that the path has survived.
    fn record_evidence(&mut self, observation: &Observation<'_>, now: Instant) {
        let &Observation { path_state, is_pending, message_count, .. } = observation;
        if !self.should_probe(is_pending, now) {
            self.probe_period = None;
            return;
        }
        let start_time = self.probe_period.map_or(now, |period| period.start_time);
        let has_sent_probe = matches!(path_state, PathState::Rdma(_) | PathState::Tcp(_));
        let period =
            ProbePeriod { start_time, last_check_time: now, has_sent_probe, message_count };
        let Some(previous_period) = self.probe_period.replace(period) else { return };
        let is_tcp = matches!(path_state, PathState::Tcp(_));
        self.has_message_in_outage |= message_count > previous_period.message_count
            && self
                .channel_outage
                .as_ref()
                .is_some_and(|outage| now >= outage.start_time + FALSE_POSITIVE_DELAY);
        // A TCP send can complete into a buffer of this host.
        let has_completed_message = !is_tcp && message_count > previous_period.message_count;
        // The probe of the previous check has been answered if the unanswered data is newer.
        let check_interval = now.saturating_duration_since(previous_period.last_check_time);
        let is_probe_answered = match path_state {
            PathState::Rdma(unacked_duration) | PathState::Tcp(unacked_duration) => {
                previous_period.has_sent_probe && unacked_duration < check_interval
            }
            _ => false,
        };
        if !has_completed_message && !is_probe_answered {
            return;
        }
        self.last_alive_time = Some(now);
        self.refusal.take_if(|refusal| {
            has_completed_message && now >= refusal.start_time + FALSE_POSITIVE_DELAY
        });
        if let Some(outage) = &mut self.channel_outage
            && now >= outage.start_time + FALSE_POSITIVE_DELAY
            && (is_pending || !is_tcp)
        {
            outage.is_closed_by_peer = false;
        }
    }

    /// Records the messages that have completed since the refusal, if there is one, and returns it.
    fn update_refusal(&mut self, observation: &Observation<'_>, now: Instant) -> Option<Refusal> {
        let refusal = self.refusal.as_mut()?;
        let is_stalled = matches!(observation.path_state, PathState::Tcp(unacked_duration) if !unacked_duration.is_zero());
        let message_count = refusal.message_count.get_or_insert(observation.message_count);
        if observation.message_count > *message_count && !is_stalled {
            (*message_count, refusal.last_message_time) = (observation.message_count, Some(now));
        }
        Some(*refusal)
    }

    /// A firewall or a proxy can refuse too, so a path that still works postpones the failure.
    fn is_refusal_confirmed(
        &self,
        refusal: Refusal,
        observation: &Observation<'_>,
        now: Instant,
    ) -> bool {
        let has_grace_period_ended = now >= refusal.start_time + CLOSE_GRACE_PERIOD;
        match observation.path_state {
            PathState::Tcp(stall_duration) if observation.has_open_streams => {
                has_grace_period_ended && !self.has_live_streams(refusal, stall_duration, now)
            }
            // Every socket is closed, so nothing more can arrive.
            PathState::Tcp(_) => has_grace_period_ended || refusal.socket_closure.is_some(),
            PathState::Rdma(_) => !self.has_live_qps(refusal, now),
            PathState::Connecting | PathState::Failed | PathState::Retrying => {
                has_grace_period_ended
            }
        }
    }

    /// An ended process's kernel closes its streams, but that may be lost, or wait behind data. So open
    /// streams must also complete a message once a request is pending.
    fn has_live_streams(&self, refusal: Refusal, stall_duration: Duration, now: Instant) -> bool {
        match refusal.last_message_time {
            // Buffers on either host do not explain a message this late.
            Some(message_time) if message_time >= refusal.start_time + FALSE_POSITIVE_DELAY => {
                stall_duration < self.config.host_timeout
            }
            _ if !stall_duration.is_zero() => false,
            // The peer has outlived the refusal, and may now be slow or stopped.
            Some(_) => true,
            None => self
                .pending_since
                .is_none_or(|pending_since| now < pending_since + CLOSE_GRACE_PERIOD),
        }
    }

    /// A forked child can keep the QPs of an ended process open. So QPs that answer must also carry a
    /// message within the peer timeout.
    fn has_live_qps(&self, refusal: Refusal, now: Instant) -> bool {
        let Some(pending_since) = self.pending_since else { return true };
        let start_time = refusal.start_time.max(pending_since);
        let alive_time =
            self.last_alive_time.map_or(start_time, |alive_time| alive_time.max(start_time));
        now < alive_time + CLOSE_GRACE_PERIOD && now < start_time + self.config.peer_timeout
    }

    /// Returns since when the peer is known to be unreachable on every path.
    fn get_unreachable_start(&self, path_state: PathState, now: Instant) -> Option<Instant> {
        let Some(outage) = &self.channel_outage else {
            let PathState::Tcp(unacked_duration) = path_state else { return None };
            return now.checked_sub(unacked_duration).filter(|_| !unacked_duration.is_zero());
        };
        let unresponsive_since = self
            .last_alive_time
            .map_or(outage.start_time, |alive_time| alive_time.max(outage.start_time));
        let has_evidence = match path_state {
            PathState::Connecting | PathState::Failed | PathState::Retrying => true,
            PathState::Rdma(unacked_duration) | PathState::Tcp(unacked_duration) => {
                unacked_duration >= MIN_PROBE_DURATION
            }
        };
        (has_evidence && unresponsive_since < now).then_some(unresponsive_since)
    }

    fn check_timeouts(
        &self,
        unreachable_since: Instant,
        waiting_since: Instant,
        observation: &Observation<'_>,
        now: Instant,
    ) -> Result<()> {
        let timeout = match observation.path_state {
            PathState::Connecting => self.config.connect_timeout,
            PathState::Tcp(_) => self.config.host_timeout,
            PathState::Failed => self.config.peer_timeout,
            // The NIC reports the end of its retries. Until then NCCL's own transport would go on.
            PathState::Rdma(_) | PathState::Retrying => return Ok(()),
        };
        let cause = self.describe_cause();
        let is_closed =
            |outage: &ChannelOutage| outage.is_closed_by_peer && outage.is_close_confirmed;
        if self.channel_outage.as_ref().is_some_and(is_closed)
            && !observation.has_open_streams
            && now >= unreachable_since + CLOSED_BY_PEER_TIMEOUT
            && self.resume_time.is_none_or(|resume_time| now >= resume_time + RECOVERY_TIME)
        {
            bail!(
                Remote,
                "the peer closed its control socket, and has answered nothing for \
                 {CLOSED_BY_PEER_TIMEOUT:?} ({cause}). Its container or host was probably removed"
            );
        }
        if now >= waiting_since + timeout + RECOVERY_TIME {
            bail!(
                Remote,
                "the peer cannot be reached on any path after {timeout:?} \
                 (NCCL_RUSTNET_PEER_TIMEOUT): {cause}. Its host may be down; if not, check \
                 firewalls and NCCL_SOCKET_IFNAME"
            );
        }
        Ok(())
    }

    fn describe_cause(&self) -> &str {
        self.channel_outage
            .as_ref()
            .map_or("its TCP streams cannot reconnect", |outage| &outage.cause)
    }

    fn log_changes(
        &mut self,
        unreachable_since: Option<Instant>,
        observation: &Observation<'_>,
        now: Instant,
    ) {
        let (label, outage_number) = (observation.endpoints_label, self.outage_number);
        let is_overdue = |start_time: Instant| now >= start_time + WARNING_DELAY;
        let channel_down_since = self.channel_outage.as_ref().map(|outage| outage.start_time);
        // A probe that has only just begun may yet fail.
        let has_probe_result = self.probe_period.is_none_or(|period| {
            self.last_alive_time.is_some_and(|alive_time| alive_time >= period.start_time)
        });
        let is_path_alive = self.last_alive_time == Some(now);
        if unreachable_since.is_some_and(is_overdue) && self.logged_state < LoggedState::Unreachable
        {
            self.logged_state = LoggedState::Unreachable;
            tracing::warn!(
                "outage {outage_number} of the connections {label}: the peer has been unreachable \
                 on every path for {WARNING_DELAY:?} ({}). Still retrying, until \
                 NCCL_RUSTNET_PEER_TIMEOUT",
                self.describe_cause()
            );
        } else if self.logged_state == LoggedState::Nothing
            && channel_down_since.is_some_and(is_overdue)
            && unreachable_since.is_none()
            && has_probe_result
        {
            self.logged_state = LoggedState::ControlDown;
            tracing::warn!(
                "outage {outage_number} of the connections {label}: there has been no control \
                 channel for {WARNING_DELAY:?} ({}). They cannot fail over until it reconnects",
                self.describe_cause()
            );
        } else if self.logged_state == LoggedState::Unreachable
            && is_path_alive
            && self.is_channel_down()
        {
            self.logged_state = LoggedState::ControlDown;
            tracing::warn!(
                "outage {outage_number} of the connections {label}: the data path works again"
            );
        } else if self.logged_state != LoggedState::Nothing
            && channel_down_since.or(unreachable_since).is_none()
        {
            (self.logged_state, self.outage_number) = (LoggedState::Nothing, outage_number + 1);
            tracing::warn!(
                "outage {outage_number} of the connections {label} has ended: the peer is \
                 reachable again"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHECK_INTERVAL: Duration = Duration::from_millis(100);

    #[derive(Clone, Copy, PartialEq)]
    enum OutageCause {
        Timeout,
        Close,
        /// A close after which the control thread is not scheduled.
        UnconfirmedClose,
        Refusal(Option<SocketClosure>),
    }

    /// Checks a connection for up to 1,000 s after its control channel went down, and returns the
    /// second in which it failed. `get_observation` maps the time to the path's state and a pending
    /// request.
    fn find_failure_time_seconds(
        is_closed_by_peer: bool,
        get_observation: impl Fn(Duration) -> Option<(PathState, bool)>,
    ) -> Option<u64> {
        let observe_closed_path = |elapsed_time| {
            get_observation(elapsed_time).map(|(path_state, is_pending)| Observation {
                path_state,
                has_open_streams: false,
                is_pending,
                message_count: 0,
                endpoints_label: "",
            })
        };
        let cause = if is_closed_by_peer { OutageCause::Close } else { OutageCause::Timeout };
        find_failure_time(cause, observe_closed_path).map(|elapsed_time| elapsed_time.as_secs())
    }

    /// As `find_failure_time_seconds`, where `get_observation` returns the whole observation.
    fn find_failure_time(
        cause: OutageCause,
        get_observation: impl Fn(Duration) -> Option<Observation<'static>>,
    ) -> Option<Duration> {
        let [peer_timeout, host_timeout, connect_timeout] =
            [300, 240, 260].map(Duration::from_secs);
        let config =
            FailoverConfig { peer_timeout, host_timeout, connect_timeout, degraded_limit: None };
        let (mut reachability, start_time) = (Reachability::new(config), Instant::now());
        reachability.handle_channel_down(ChannelOutage {
            outage_number: 1,
            start_time,
            is_closed_by_peer: cause != OutageCause::Timeout,
            is_close_confirmed: cause == OutageCause::Close,
            cause: "".into(),
        });
        if let OutageCause::Refusal(socket_closure) = cause {
            reachability.handle_refusal(socket_closure, start_time);
        }
        let mut check_times = (1..10_000).map(|check_index| CHECK_INTERVAL * check_index);
        check_times.find(|elapsed_time| {
            get_observation(*elapsed_time).is_some_and(|observation| {
                reachability.update_state(&observation, start_time + *elapsed_time).unwrap_or(true)
            })
        })
    }

    /// Returns an observation of open streams with a pending request.
    fn observe_streams(stall_duration: Duration, message_count: u128) -> Observation<'static> {
        Observation {
            path_state: PathState::Tcp(stall_duration),
            has_open_streams: true,
            is_pending: true,
            message_count: message_count as u64,
            endpoints_label: "",
        }
    }

    #[test]
    fn close_by_peer_waits_for_nic_retries_on_unresponsive_qps() {
        let observe_exhausted_retries = |elapsed_time: Duration| match elapsed_time.as_secs() {
            ..35 => Some((PathState::Rdma(elapsed_time), true)),
            _ => Some((PathState::Failed, true)),
        };
        assert_eq!(find_failure_time_seconds(true, observe_exhausted_retries), Some(35));
    }

    #[test]
    fn qps_that_answer_postpone_a_refusal_for_the_peer_timeout() {
        for socket_closure in [None, Some(SocketClosure::Fin), Some(SocketClosure::Reset)] {
            let failure_time = find_failure_time(OutageCause::Refusal(socket_closure), |_| {
                Some(Observation {
                    path_state: PathState::Rdma(Duration::ZERO),
                    has_open_streams: false,
                    ..observe_streams(Duration::ZERO, 0)
                })
            });
            assert_eq!(failure_time.map(|elapsed_time| elapsed_time.as_secs()), Some(300));
        }
    }

    #[test]
    fn fin_and_refusal_end_closed_streams_at_once() {
        let cause = OutageCause::Refusal(Some(SocketClosure::Fin));
        let observe_closed_streams =
            |_| Some(Observation { has_open_streams: false, ..observe_streams(Duration::ZERO, 0) });
        assert_eq!(find_failure_time(cause, observe_closed_streams), Some(CHECK_INTERVAL));
    }

    #[test]
    fn peer_may_stop_after_a_message_that_followed_a_refusal() {
        let observe_peer_stopped_after_two_seconds = |elapsed_time: Duration| {
            Some(observe_streams(Duration::ZERO, elapsed_time.as_millis().min(2000)))
        };
        for socket_closure in [None, Some(SocketClosure::Fin), Some(SocketClosure::Reset)] {
            let cause = OutageCause::Refusal(socket_closure);
            assert_eq!(find_failure_time(cause, observe_peer_stopped_after_two_seconds), None);
        }
    }

    #[test]
    fn stream_stall_that_is_interrupted_or_found_late_counts_from_its_start() {
        let find_failure_seconds = |get_stall_duration: fn(Duration) -> Duration| {
            let failure_time = find_failure_time(OutageCause::Timeout, |elapsed_time| {
                Some(observe_streams(get_stall_duration(elapsed_time), 0))
            });
            failure_time.map(|elapsed_time| elapsed_time.as_secs())
        };
        // The path looks healthy for the last second of every 51.
        let get_interrupted_stall_duration =
            |elapsed_time: Duration| match elapsed_time.as_millis() % 51_000 {
                stall_millis @ ..50_000 => Duration::from_millis(stall_millis as u64),
                _ => Duration::ZERO,
            };
        assert_eq!(find_failure_seconds(get_interrupted_stall_duration), Some(243));
        let get_delayed_stall_duration =
            |elapsed_time: Duration| elapsed_time.saturating_sub(Duration::from_secs(100));
        assert_eq!(find_failure_seconds(get_delayed_stall_duration), Some(243));
    }

    #[test]
    fn close_by_peer_waits_for_open_streams_and_for_a_local_port() {
        let failure_time = find_failure_time(OutageCause::Close, |elapsed_time| {
            Some(observe_streams(elapsed_time, 0))
        });
        assert_eq!(failure_time.map(|elapsed_time| elapsed_time.as_secs()), Some(243));
        assert_eq!(find_failure_time_seconds(true, |_| Some((PathState::Retrying, true))), None);
    }

    #[test]
    fn unconfirmed_close_has_the_peer_timeout() {
        let observe_closed_streams = |elapsed_time| {
            Some(Observation { has_open_streams: false, ..observe_streams(elapsed_time, 0) })
        };
        let failure_time = find_failure_time(OutageCause::UnconfirmedClose, observe_closed_streams);
        assert_eq!(failure_time.map(|elapsed_time| elapsed_time.as_secs()), Some(243));
    }

    #[test]
    fn restored_port_does_not_invalidate_a_close() {
        let observe_restored_port = |elapsed_time: Duration| {
            let path_state = match elapsed_time.as_secs() {
                ..20 => PathState::Retrying,
                20..35 => PathState::Rdma(elapsed_time - Duration::from_secs(20)),
                _ => PathState::Failed,
            };
            Some((path_state, true))
        };
        assert_eq!(find_failure_time_seconds(true, observe_restored_port), Some(35));
    }

    #[test]
    fn streams_that_deliver_postpone_a_refusal() {
        // Messages complete until `end_seconds`. Then the streams stall, or are closed.
        let find_failure_millis = |end_seconds, is_closed_at_end: bool| {
            let end_time = Duration::from_secs(end_seconds);
            let get_observation = |elapsed_time: Duration| {
                Some(Observation {
                    has_open_streams: elapsed_time <= end_time || !is_closed_at_end,
                    ..observe_streams(
                        elapsed_time.saturating_sub(end_time),
                        elapsed_time.min(end_time).as_millis(),
                    )
                })
            };
            find_failure_time(OutageCause::Refusal(None), get_observation)
                .map(|elapsed_time| elapsed_time.as_millis())
        };
        assert_eq!(find_failure_millis(0, false), Some(300));
        assert_eq!(find_failure_millis(2, false), Some(2100));
        assert_eq!(find_failure_millis(20, true), Some(20_100));
        assert_eq!(find_failure_millis(20, false), Some(260_000));
        let observe_unresponsive_streams = |_| Some(observe_streams(Duration::ZERO, 7));
        assert_eq!(
            find_failure_time(OutageCause::Refusal(None), observe_unresponsive_streams),
            Some(4 * CHECK_INTERVAL)
        );
    }

    #[test]
    fn each_path_state_has_its_timeout() {
        assert_eq!(
            find_failure_time_seconds(false, |_| Some((PathState::Failed, true))),
            Some(302)
        );
        assert_eq!(
            find_failure_time_seconds(false, |_| Some((PathState::Connecting, true))),
            Some(262)
        );
        assert_eq!(
            find_failure_time_seconds(false, |elapsed_time| Some((
                PathState::Tcp(elapsed_time),
                true
            ))),
            Some(243)
        );
        assert_eq!(
            find_failure_time_seconds(false, |elapsed_time| Some((
                PathState::Rdma(elapsed_time),
                true
            ))),
            None
        );
        assert_eq!(find_failure_time_seconds(false, |_| Some((PathState::Retrying, true))), None);
    }

    #[test]
    fn timeout_runs_only_while_a_request_is_pending_and_the_process_runs() {
        let observe_late_request =
            |elapsed_time: Duration| Some((PathState::Failed, elapsed_time.as_secs() >= 500));
        assert_eq!(find_failure_time_seconds(false, observe_late_request), Some(802));
        let observe_stopped_process = |elapsed_time: Duration| {
            (!(100..600).contains(&elapsed_time.as_secs())).then_some((PathState::Failed, true))
        };
        assert_eq!(find_failure_time_seconds(false, observe_stopped_process), Some(800));
    }

    #[test]
    fn close_by_peer_leaves_a_resumed_process_time_to_reconnect() {
        let observe_stopped_process = |elapsed_time: Duration| {
            (!(1..30).contains(&elapsed_time.as_secs())).then_some((PathState::Failed, true))
        };
        assert_eq!(find_failure_time_seconds(true, observe_stopped_process), Some(32));
        let observe_late_start =
            |elapsed_time: Duration| Some((PathState::Failed, elapsed_time.as_secs() >= 30));
        assert_eq!(find_failure_time_seconds(true, observe_late_start), Some(32));
    }

    #[test]
    fn close_by_peer_fails_after_10_seconds_unless_the_path_stays_alive() {
        assert_eq!(
            find_failure_time_seconds(true, |elapsed_time| Some((
                PathState::Tcp(elapsed_time),
                true
            ))),
            Some(10)
        );
        let observe_late_path_failure = |elapsed_time: Duration| {
            let has_failed = elapsed_time.as_secs() >= 20;
            Some((
                if has_failed { PathState::Failed } else { PathState::Rdma(Duration::ZERO) },
                has_failed,
            ))
        };
        assert_eq!(find_failure_time_seconds(true, observe_late_path_failure), Some(322));
    }
}
