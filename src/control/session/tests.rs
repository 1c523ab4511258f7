//! Two sessions over sockets that are queues, with a virtual clock.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::*;
use crate::wire::control::ChannelOutage;
use crate::wire::handle::ListenerIdentity;

const SENDER: usize = 0;
const RECEIVER: usize = 1;
const PEER_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1));
const OTHER_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(172, 17, 0, 1));
const FIN: SocketCloseReason = SocketCloseReason::ClosedByPeer(SocketClosure::Fin);
const RESET: SocketCloseReason = SocketCloseReason::ClosedByPeer(SocketClosure::Reset);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);
const STEP_DURATION: Duration = Duration::from_millis(10);
const LINGER_TIMEOUT: Duration = Duration::from_secs(240);
const RETRY_BUDGET: Duration = Duration::from_millis(59_500);

/// Each array is indexed by side.
#[derive(Default)]
struct TestSocket {
    /// The bytes in flight to the side.
    queues: [VecDeque<u8>; 2],
    is_connect_reported: [bool; 2],
    is_closed: [bool; 2],
    is_dropping_traffic: bool,
}

/// How rounds end.
#[derive(Clone, Copy, PartialEq)]
enum RoundResult {
    Connect,
    Accept,
    Fail(FailureKind, Option<IpAddr>),
}

const UNREACHABLE_RESULT: RoundResult = RoundResult::Fail(FailureKind::Unreachable, None);

struct TestPair {
    sessions: [Session; 2],
    sockets: BTreeMap<SocketId, TestSocket>,
    socket_count: usize,
    now: Instant,
    rng: fastrand::Rng,
    round_result: RoundResult,
    is_local_link_down: bool,
    is_round_running: [bool; 2],
    round_counts: [usize; 2],
    is_stopped: [bool; 2],
    sent_counts: [u64; 2],
    delivered_counts: [u64; 2],
    end_reasons: [Option<SessionEndReason>; 2],
}

impl TestPair {
    fn new(seed: u64) -> Self {
        let now = Instant::now();
        let retry_delay = Duration::from_millis(100);
        let retry_config = RetryConfig { retry_count: 34, retry_delay, time_budget: RETRY_BUDGET };
        let config = SessionConfig { retry_config, linger_timeout: LINGER_TIMEOUT };
        let mut sessions = [Role::Sender, Role::Receiver].map(|role| {
            let ListenerIdentity { id, boot_id, .. } = ListenerIdentity::generate_identity();
            Session::new(role, config, ListenerInfo { id, boot_id, addresses: Vec::new() }, now)
        });
        sessions[SENDER].set_connection_count(1, now);
        Self {
            sessions,
            sockets: BTreeMap::new(),
            socket_count: 0,
            now,
            rng: fastrand::Rng::with_seed(seed),
            round_result: RoundResult::Connect,
            is_local_link_down: false,
            is_round_running: [false; 2],
            round_counts: [0; 2],
            is_stopped: [false; 2],
            sent_counts: [0; 2],
            delivered_counts: [0; 2],
            end_reasons: [None, None],
        }
    }

    fn new_connected(seed: u64) -> Self {
        let mut pair = Self::new(seed);
        pair.run_for_seconds(1.0);
        pair.sessions[RECEIVER].set_connection_count(1, pair.now);
        pair.round_counts = [0; 2];
        pair
    }

    fn send_message(&mut self, side_index: usize) {
        self.sessions[side_index]
            .send_message(1, ControlMessage::FinalRecvCount(self.sent_counts[side_index]))
            .unwrap();
        self.sent_counts[side_index] += 1;
    }

    fn close_sockets(&mut self, side_index: usize, socket_end: SocketCloseReason) {
        for (id, socket) in &mut self.sockets {
            if socket.is_connect_reported[side_index]
                && !mem::replace(&mut socket.is_closed[side_index], true)
            {
                socket.queues.iter_mut().for_each(VecDeque::clear);
                self.sessions[side_index]
                    .handle_event(SessionEvent::SocketClosed(*id, socket_end), self.now);
            }
        }
    }

    fn drop_socket_traffic(&mut self) {
        self.sockets.values_mut().for_each(|socket| socket.is_dropping_traffic = true);
    }

    fn run_for_seconds(&mut self, duration_seconds: f64) {
        let end_time = self.now + Duration::from_secs_f64(duration_seconds);
        while self.now < end_time {
            self.now += STEP_DURATION;
            for side_index in [SENDER, RECEIVER] {
                if !self.is_stopped[side_index] && self.end_reasons[side_index].is_none() {
                    self.finish_round(side_index);
                    self.read_sockets(side_index);
                    self.sessions[side_index].handle_timeout(self.now);
                    self.perform_actions(side_index);
                }
            }
            self.sockets.retain(|_, socket| socket.is_closed != [true; 2]);
        }
    }

    fn finish_round(&mut self, side_index: usize) {
        if !self.is_round_running[side_index] || self.rng.bool() {
            return;
        }
        self.is_round_running[side_index] = self.round_result == RoundResult::Accept;
        let event = match self.round_result {
            RoundResult::Connect => {
                self.socket_count += 1;
                self.sockets.insert(self.socket_count, TestSocket::default());
                return;
            }
            RoundResult::Accept => SessionEvent::KernelAccepted,
            RoundResult::Fail(kind, refused_ip) => SessionEvent::RoundFailed(RoundFailure {
                kind,
                refused_ips: refused_ip.into_iter().collect(),
                is_local_link_down: self.is_local_link_down,
                description: "injected fault".into(),
            }),
        };
        self.sessions[side_index].handle_event(event, self.now);
    }

    /// Reports connected sockets and delivers their bytes with random delays and chunk sizes.
    fn read_sockets(&mut self, side_index: usize) {
        for (&socket_id, socket) in &mut self.sockets {
            let queue = &mut socket.queues[side_index];
            let bytes;
            let event = if socket.is_closed[side_index] || self.rng.u8(..3) == 0 {
                continue;
            } else if !mem::replace(&mut socket.is_connect_reported[side_index], true) {
                SessionEvent::SocketConnected { socket_id, peer_ip: Some(PEER_IP) }
            } else if socket.is_dropping_traffic {
                continue;
            } else if !queue.is_empty() {
                bytes = Vec::from_iter(
                    queue.drain(..self.rng.usize(1..=2 * queue.len()).min(queue.len())),
                );
                SessionEvent::BytesReceived(socket_id, &bytes)
            } else if socket.is_closed[1 - side_index] {
                socket.is_closed[side_index] = true;
                SessionEvent::SocketClosed(socket_id, FIN)
            } else {
                continue;
            };
            self.sessions[side_index].handle_event(event, self.now);
        }
    }

    fn perform_actions(&mut self, side_index: usize) {
        let session = &mut self.sessions[side_index];
        while let Some(action) = session.poll_action() {
            match action {
                SessionAction::StartRound => {
                    self.is_round_running[side_index] = true;
                    self.round_counts[side_index] += 1;
                }
                SessionAction::CancelRound => self.is_round_running[side_index] = false,
                SessionAction::CheckSocket(socket_id) => {
                    let socket = self.sockets.get(&socket_id);
                    let unacked_bytes =
                        socket.map_or(0, |socket| socket.queues[1 - side_index].len());
                    session.handle_event(
                        SessionEvent::SocketChecked { socket_id, unacked_bytes },
                        self.now,
                    );
                }
                SessionAction::CloseSocket(id) => {
                    self.sockets.entry(id).and_modify(|socket| socket.is_closed[side_index] = true);
                }
                SessionAction::Deliver(_, ControlMessage::FinalRecvCount(message_index)) => {
                    assert_eq!(
                        message_index, self.delivered_counts[side_index],
                        "lost, repeated or reordered"
                    );
                    self.delivered_counts[side_index] += 1;
                }
                SessionAction::End(reason) => self.end_reasons[side_index] = Some(reason),
                SessionAction::Deliver(..) | SessionAction::Notify(_) => {}
            }
        }
        if let Some((socket_id, bytes)) = session.poll_transmit() {
            let max_bytes = if self.end_reasons[side_index].is_some() {
                usize::MAX
            } else {
                self.rng.usize(1..400)
            };
            let sent_bytes = bytes.len().min(max_bytes);
            self.sockets.get_mut(&socket_id).unwrap().queues[1 - side_index]
                .extend(&bytes[..sent_bytes]);
            session.record_sent(sent_bytes, self.now);
        }
    }

    #[track_caller]
    fn assert_messages_delivered(&self) {
        assert_eq!(self.delivered_counts, [self.sent_counts[RECEIVER], self.sent_counts[SENDER]]);
    }

    #[track_caller]
    fn get_outage(&self, side_index: usize) -> &ChannelOutage {
        let ChannelStatus::Down(outage) = self.sessions[side_index].status() else {
            panic!("status is {:?}", self.sessions[side_index].status());
        };
        outage
    }
}

#[test]
fn messages_arrive_once_and_in_order_under_seeded_faults() {
    for seed in 0..400 {
        let mut pair = TestPair::new_connected(seed);
        for _ in 0..150 {
            let side_index = pair.rng.usize(..2);
            match pair.rng.u8(..16) {
                0 => pair.close_sockets(side_index, SocketCloseReason::Failed),
                1 => [SENDER, RECEIVER]
                    .into_iter()
                    .for_each(|side_index| pair.close_sockets(side_index, FIN)),
                2 => pair.drop_socket_traffic(),
                3 => pair.round_result = UNREACHABLE_RESULT,
                4..=6 => pair.round_result = RoundResult::Connect,
                7 => pair.is_stopped[side_index] ^= true,
                8 => pair.sessions[side_index].send_probe(PROBE_INTERVAL, pair.now),
                _ => (0..pair.rng.u8(1..6)).for_each(|_| pair.send_message(side_index)),
            }
            let duration_seconds = pair.rng.f64().powi(6);
            pair.run_for_seconds(duration_seconds);
        }
        (pair.round_result, pair.is_stopped) = (RoundResult::Connect, [false; 2]);
        pair.run_for_seconds(4.0);
        assert!(
            pair.end_reasons.iter().all(Option::is_none),
            "seed {seed}: {:?}",
            pair.end_reasons
        );
        pair.assert_messages_delivered();
        // Keepalive ends the remaining sockets that drop traffic.
        if pair.sockets.values().any(|socket| socket.is_dropping_traffic) {
            [SENDER, RECEIVER]
                .into_iter()
                .for_each(|side_index| pair.close_sockets(side_index, SocketCloseReason::TimedOut));
            pair.run_for_seconds(7.0);
        }
        assert_eq!(pair.sockets.len(), 1, "seed {seed}");
        for session in &pair.sessions {
            assert_eq!(
                (session.status(), session.poll_timeout()),
                (&ChannelStatus::Reachable, None),
                "seed {seed}"
            );
            assert_eq!(session.replay.size_bytes(), 0, "seed {seed}");
        }
    }
}

#[test]
fn reply_carries_the_acknowledgement() {
    let mut pair = TestPair::new_connected(1);
    pair.send_message(SENDER);
    while pair.delivered_counts[RECEIVER] == 0 {
        pair.run_for_seconds(STEP_DURATION.as_secs_f64());
    }
    pair.send_message(RECEIVER);
    assert_eq!(pair.sessions[RECEIVER].ack_time, None);
    pair.run_for_seconds(0.15);
    assert!(pair.sessions[SENDER].replay.is_empty());
}

#[test]
fn either_end_replaces_a_stalled_socket_within_a_second() {
    for side_index in [SENDER, RECEIVER] {
        let mut pair = TestPair::new_connected(1);
        pair.drop_socket_traffic();
        pair.send_message(side_index);
        pair.run_for_seconds(0.35);
        assert_eq!(pair.round_counts, [0, 0]);
        pair.run_for_seconds(0.65);
        pair.assert_messages_delivered();
        assert_eq!(pair.round_counts[1 - side_index], 0);
    }
}

#[test]
fn only_a_refusal_at_a_known_address_ends_the_peer() {
    for side_index in [SENDER, RECEIVER] {
        let mut pair = TestPair::new_connected(1);
        pair.round_result = RoundResult::Fail(FailureKind::Refused, Some(OTHER_IP));
        pair.close_sockets(1 - side_index, SocketCloseReason::Failed);
        pair.run_for_seconds(0.3);
        assert!(pair.get_outage(side_index).is_closed_by_peer);
        assert!(!pair.get_outage(1 - side_index).is_closed_by_peer);
        pair.round_result = RoundResult::Fail(FailureKind::Refused, Some(PEER_IP));
        pair.run_for_seconds(1.0);
        assert!(pair.sessions[side_index].status().has_peer_ended());
        // It was a firewall.
        pair.round_result = RoundResult::Connect;
        pair.run_for_seconds(6.0);
        assert_eq!(pair.sessions[side_index].status(), &ChannelStatus::Reachable);
    }
}

#[test]
fn only_failed_rounds_confirm_a_close() {
    for side_index in [SENDER, RECEIVER] {
        let mut pair = TestPair::new_connected(1);
        pair.round_result = UNREACHABLE_RESULT;
        pair.is_stopped[side_index] = true;
        pair.close_sockets(1 - side_index, SocketCloseReason::Failed);
        pair.run_for_seconds(20.0);
        pair.is_stopped[side_index] = false;
        pair.send_message(side_index);
        pair.run_for_seconds(7.5);
        assert!(!pair.get_outage(side_index).is_close_confirmed);
        pair.run_for_seconds(2.5);
        assert!(pair.get_outage(side_index).is_close_confirmed);
        assert!(!pair.get_outage(1 - side_index).is_close_confirmed);
    }
}

#[test]
fn only_a_close_that_an_exit_explains_can_be_a_deleted_pod() {
    let is_closed_by_peer = |prepare_fault: fn(&mut TestPair), socket_end| {
        let mut pair = TestPair::new_connected(1);
        pair.round_result = UNREACHABLE_RESULT;
        pair.drop_socket_traffic();
        prepare_fault(&mut pair);
        pair.close_sockets(RECEIVER, socket_end);
        pair.run_for_seconds(12.0);
        pair.get_outage(RECEIVER).is_closed_by_peer
    };
    assert!(is_closed_by_peer(|_| {}, FIN));
    assert!(is_closed_by_peer(|pair| pair.send_message(RECEIVER), RESET));
    assert!(!is_closed_by_peer(|_| {}, RESET), "the peer had nothing to read");
    assert!(!is_closed_by_peer(|pair| pair.is_local_link_down = true, FIN));
    let begin_outage = |pair: &mut TestPair| {
        pair.send_message(RECEIVER);
        pair.run_for_seconds(1.0);
    };
    assert!(!is_closed_by_peer(begin_outage, FIN));
}

#[test]
fn reset_after_a_probe_can_be_a_deleted_pod_only_if_tcp_acknowledged_the_probe() {
    let is_closed_by_peer = |is_probe_acknowledged: bool, has_message: bool| {
        let mut pair = TestPair::new_connected(1);
        (pair.round_result, pair.is_stopped[SENDER]) = (UNREACHABLE_RESULT, true);
        pair.sessions[RECEIVER].send_probe(PROBE_INTERVAL, pair.now);
        if has_message {
            pair.send_message(RECEIVER);
        }
        pair.run_for_seconds(0.1);
        if is_probe_acknowledged {
            pair.sockets.values_mut().for_each(|socket| socket.queues[SENDER].clear());
            pair.run_for_seconds(0.2);
        }
        pair.close_sockets(RECEIVER, RESET);
        pair.run_for_seconds(12.0);
        pair.get_outage(RECEIVER).is_closed_by_peer
    };
    assert!(!is_closed_by_peer(false, false), "a firewall may have answered the probe");
    assert!(is_closed_by_peer(true, false));
    assert!(is_closed_by_peer(false, true));
}

#[test]
fn waiting_connections_share_the_probes_of_their_session() {
    let mut pair = TestPair::new_connected(1);
    // 200 connections that each ask every 2 s.
    for _ in 0..1500 {
        pair.sessions[RECEIVER].send_probe(Duration::from_secs(2), pair.now);
        pair.run_for_seconds(STEP_DURATION.as_secs_f64());
    }
    assert_eq!(pair.sessions[SENDER].received_count, 10);
}

#[test]
fn probe_detects_peer_exit_on_an_unresponsive_socket() {
    for side_index in [SENDER, RECEIVER] {
        let mut pair = TestPair::new_connected(1);
        pair.sessions[side_index].send_probe(PROBE_INTERVAL, pair.now);
        pair.run_for_seconds(1.0);
        assert!(
            pair.sessions[side_index].can_probe(PROBE_INTERVAL, pair.now)
                && pair.round_counts == [0, 0]
        );
        pair.round_result = RoundResult::Fail(FailureKind::Refused, Some(PEER_IP));
        pair.drop_socket_traffic();
        pair.sessions[side_index].send_probe(PROBE_INTERVAL, pair.now);
        pair.run_for_seconds(10.0);
        assert!(!pair.sessions[side_index].status().has_peer_ended());
        pair.run_for_seconds(1.5);
        assert!(pair.sessions[side_index].status().has_peer_ended());
    }
}

#[test]
fn refusal_waits_for_an_open_socket_for_10_seconds() {
    let refuse_with_stalled_socket = |side_index| {
        let mut pair = TestPair::new_connected(1);
        pair.round_result = RoundResult::Fail(FailureKind::Refused, Some(PEER_IP));
        pair.drop_socket_traffic();
        pair.send_message(side_index);
        pair.run_for_seconds(9.0);
        assert!(!pair.get_outage(side_index).is_closed_by_peer);
        pair
    };
    for side_index in [SENDER, RECEIVER] {
        // A firewall resets only new connections.
        let mut pair = refuse_with_stalled_socket(side_index);
        pair.sockets.values_mut().for_each(|socket| socket.is_dropping_traffic = false);
        pair.run_for_seconds(3.0);
        assert_eq!(pair.sessions[side_index].status(), &ChannelStatus::Reachable);
        // The process has ended, and its kernel resets the socket at a retransmission.
        let mut pair = refuse_with_stalled_socket(side_index);
        pair.close_sockets(side_index, SocketCloseReason::Failed);
        pair.run_for_seconds(0.2);
        assert!(pair.sessions[side_index].status().has_peer_ended());
        // No retransmission is due.
        let mut pair = refuse_with_stalled_socket(side_index);
        pair.run_for_seconds(2.5);
        assert!(pair.sessions[side_index].status().has_peer_ended());
    }
}

#[test]
fn close_of_a_replaced_socket_is_not_a_close_by_the_peer() {
    let mut pair = TestPair::new_connected(1);
    let session = &mut pair.sessions[RECEIVER];
    let old_socket_id = session.active_socket_id().unwrap();
    session.handle_event(SessionEvent::SocketConnected { socket_id: 99, peer_ip: None }, pair.now);
    for (socket_id, is_closed_by_peer) in [(old_socket_id, false), (99, true)] {
        session.handle_event(SessionEvent::SocketClosed(socket_id, FIN), pair.now);
        assert_eq!(session.is_closed_by_peer(), is_closed_by_peer);
    }
}

#[test]
fn jitter_shortens_the_backoff() {
    let mut pair = TestPair::new_connected(1);
    pair.round_result = UNREACHABLE_RESULT;
    pair.sessions[SENDER].set_round_jitter(u8::MAX);
    pair.close_sockets(SENDER, SocketCloseReason::TimedOut);
    pair.run_for_seconds(375.0);
    assert!((100..115).contains(&pair.round_counts[SENDER]), "{:?}", pair.round_counts);
    assert_eq!(pair.sessions[SENDER].get_round_priority(), RoundPriority::Background);
}

#[test]
fn stopped_peer_is_reachable_and_does_not_fill_the_replay_buffer() {
    let mut pair = TestPair::new_connected(1);
    (pair.is_stopped[SENDER], pair.round_result) = (true, RoundResult::Accept);
    pair.close_sockets(RECEIVER, FIN);
    pair.run_for_seconds(600.0);
    assert_eq!(pair.round_counts, [0, 1]);
    let session = &mut pair.sessions[RECEIVER];
    for _ in 0..10_000 {
        let (cause, unacked_duration) = ("x".repeat(1000), None);
        let report = ControlMessage::FaultReport {
            epoch: 1,
            cause,
            is_unreachable: false,
            unacked_duration,
        };
        session.send_message(1, report).unwrap();
    }
    assert!(session.replay.size_bytes() < 2000);
    assert_eq!((session.status(), session.poll_timeout()), (&ChannelStatus::Reachable, None));
}

#[test]
fn full_replay_buffer_accepts_only_a_close() {
    let mut pair = TestPair::new_connected(1);
    let session = &mut pair.sessions[SENDER];
    let error =
        (0..).find_map(|_| session.send_message(1, ControlMessage::FinalRecvCount(u64::MAX)).err());
    let limit_bytes = REPLAY_BASE_BYTES + REPLAY_BYTES_PER_CONNECTION;
    assert!(matches!(error, Some(SendError::ReplayBufferFull(bytes)) if bytes == limit_bytes));
    assert!(session.replay.size_bytes() <= limit_bytes);
    session.send_message(1, ControlMessage::Close(Some("x".repeat(100)))).unwrap();
}

#[test]
fn idle_session_backs_off_until_it_has_a_message() {
    let mut pair = TestPair::new_connected(1);
    pair.round_result = UNREACHABLE_RESULT;
    [SENDER, RECEIVER]
        .into_iter()
        .for_each(|side_index| pair.close_sockets(side_index, SocketCloseReason::TimedOut));
    pair.run_for_seconds(1000.0);
    assert!((200..220).contains(&pair.round_counts[SENDER]), "{:?}", pair.round_counts);
    pair.send_message(SENDER);
    pair.run_for_seconds(3.0);
    pair.round_result = RoundResult::Connect;
    pair.run_for_seconds(0.8);
    pair.assert_messages_delivered();
}

#[test]
fn closed_session_delivers_its_frames_after_an_outage_or_expires() {
    for (outage_seconds, delivered_count) in [(230.0, 1), (250.0, 0)] {
        let mut pair = TestPair::new_connected(1);
        pair.round_result = UNREACHABLE_RESULT;
        pair.drop_socket_traffic();
        pair.send_message(SENDER);
        pair.sessions[SENDER].set_connection_count(0, pair.now);
        pair.run_for_seconds(outage_seconds);
        pair.round_result = RoundResult::Connect;
        pair.run_for_seconds(2.0);
        assert_eq!(pair.delivered_counts[RECEIVER], delivered_count);
        assert!(matches!(pair.end_reasons[SENDER], Some(SessionEndReason::Closed)));
    }
}

#[test]
fn first_connect_retry_limit_depends_on_cause() {
    let retry_limits = [
        (FailureKind::Refused, 0.5, 1.0),
        (FailureKind::Rejected, 59.0, 61.0),
        (FailureKind::Unreachable, 999.0, 999.0),
    ];
    for (kind, min_seconds, max_seconds) in retry_limits {
        let mut pair = TestPair::new(1);
        pair.send_message(SENDER);
        pair.round_result = RoundResult::Fail(kind, None);
        pair.run_for_seconds(min_seconds);
        assert!(pair.end_reasons[SENDER].is_none(), "{kind:?}");
        pair.run_for_seconds(max_seconds - min_seconds);
        let has_failed =
            matches!(pair.end_reasons[SENDER], Some(SessionEndReason::ConnectFailed(_)));
        assert_eq!(has_failed, kind != FailureKind::Unreachable, "{kind:?}");
    }
}

#[test]
fn stale_resume_closes_only_its_socket_and_invalid_resume_ends_the_session() {
    for (socket_generation, first_seq, received_count) in [(1, 0, 0), (2, 1, 0), (2, 0, 1)] {
        let mut pair = TestPair::new_connected(1);
        let session = &mut pair.sessions[RECEIVER];
        let (active_socket_id, listener) =
            (session.active_socket_id(), session.local_listener.clone());
        let resume_frame =
            Frame::Resume(Resume { socket_generation, first_seq, received_count, listener });
        session
            .handle_event(SessionEvent::SocketConnected { socket_id: 99, peer_ip: None }, pair.now);
        session.handle_event(
            SessionEvent::BytesReceived(99, &resume_frame.encode_frame().unwrap()),
            pair.now,
        );
        assert_eq!(session.active_socket_id(), active_socket_id);
        match session.actions.back().unwrap() {
            SessionAction::CloseSocket(99) => assert_eq!(socket_generation, 1),
            SessionAction::End(SessionEndReason::Protocol(_)) => assert_eq!(socket_generation, 2),
            action => panic!("{action:?}"),
        }
    }
}
