//! Both sides of path selection over the simulated rails. Rail 0 is the one that NCCL chose.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustnet::config::get_settings;
use rustnet::connection::PollInterval;
use rustnet::connection::initiator::{
    NoPathReason, PathPriority, PathSelector, SelectedPath, SelectionGoal, SelectionResult,
};
use rustnet::connection::responder::PathAcceptor;
use rustnet::transport::{FailureSummary, RecvPath, SendPath};
use rustnet::wire::control::{
    ConnectPolicy, ControlEvent, ControlIo, StreamProvider, StreamRequest,
};
use rustnet::wire::handle::StreamId;
use rustnet::wire::message::{ControlMessage, PathId, PathInfoReply};
use rustnet::wire::peer_info::PeerInfo;

use crate::control::SimulatedEndpoint;
use crate::rdma::RdmaPath;
use crate::schedule::TcpMode;
use crate::simulator::{RECEIVER, SENDER, from_millis};
use crate::tcp_path::{SimulatedTransport, create_recv_path, create_send_path, get_stream_target};
use crate::tcp_stream::SimulatedStream;

/// The results of path selection so far, which the run's assertions use.
#[derive(Default)]
pub struct SelectionState {
    /// The number of paths that have been put into use.
    pub commit_count: u32,
    /// `None` on TCP.
    pub current_rail: Option<usize>,
    pub has_used_primary: bool,
    /// Set from the start of a failover, or the selection of a failback path, until the commit.
    pub is_migrating: bool,
    /// Since when selections have found no path.
    failing_since: Option<Duration>,
    /// No path was found for the whole peer timeout.
    pub has_timed_out: bool,
}

/// Returns an all-zero value, for a message whose contents only real verbs would need.
pub fn decode_zeroed<T: serde::de::DeserializeOwned>() -> T {
    postcard::from_bytes(&[0; 256]).unwrap()
}

fn get_rail_priority(rail: usize) -> PathPriority {
    if rail == 0 { PathPriority::Primary } else { PathPriority::AlternateNic }
}

fn make_exhausted_result(explanation: &str) -> SelectionResult {
    SelectionResult::NoPath(NoPathReason::Exhausted { explanation: explanation.into() })
}

pub struct SimulatedSelector {
    endpoint: SimulatedEndpoint,
    tcp: SimulatedTransport,
    goal: SelectionGoal,
    candidate_rails: VecDeque<usize>,
    /// The current attempt probes the rail in use, to distinguish congestion from a fault.
    is_reprobe: bool,
    is_cancelled: bool,
    attempt: Option<Attempt>,
    /// `None` if TCP was selected.
    selected_rail: Option<usize>,
    tcp_attempt_count: u32,
}

enum Attempt {
    AwaitingReply {
        rail: usize,
        path: RdmaPath,
    },
    Probing {
        rail: usize,
        path: RdmaPath,
        deadline: Instant,
    },
    ConnectingTcp,
    /// `None` if the connect has failed.
    TcpResult(Option<SimulatedStream>),
}

impl SimulatedSelector {
    pub fn new(endpoint: SimulatedEndpoint, tcp: SimulatedTransport) -> Self {
        Self {
            endpoint,
            tcp,
            goal: SelectionGoal::Connect,
            candidate_rails: VecDeque::new(),
            is_reprobe: false,
            is_cancelled: false,
            attempt: None,
            selected_rail: None,
            tcp_attempt_count: 0,
        }
    }

    fn select_path(
        &mut self,
        path: impl SendPath + 'static,
        path_id: PathId,
        priority: PathPriority,
    ) -> SelectionResult {
        let selection = &mut self.endpoint.simulator.lock().selection;
        selection.is_migrating = selection.commit_count > 0;
        selection.failing_since = None;
        let path = Box::new(path);
        SelectionResult::Selected(SelectedPath { path, path_id, priority, reason: None })
    }

    /// Runs after every candidate rail has failed.
    fn try_tcp_fallback(&mut self) -> SelectionResult {
        if matches!(self.goal, SelectionGoal::Failback(_)) {
            return make_exhausted_result("no rail of higher priority works");
        }
        let mut simulator = self.endpoint.simulator.lock();
        if simulator.tcp_mode == TcpMode::Forbidden {
            let (now, selection) = (simulator.now, &mut simulator.selection);
            let elapsed_time = now - *selection.failing_since.get_or_insert(now);
            selection.has_timed_out = elapsed_time >= get_settings().peer_timeout;
            if self.goal == SelectionGoal::Connect {
                simulator.record_coverage("connect: no rail works, and TCP is forbidden");
                let explanation = "no rail works".into();
                return SelectionResult::NoPath(NoPathReason::ConnectOutage { explanation });
            }
            return make_exhausted_result("no rail works");
        }
        drop(simulator);
        self.tcp_attempt_count += 1;
        let is_connect = self.goal == SelectionGoal::Connect;
        self.endpoint.connect_stream(StreamRequest {
            id: StreamId { attempt_number: self.tcp_attempt_count, generation: 0, stream_index: 0 },
            device_index: 0,
            address: get_stream_target(0).address,
            policy: if is_connect { ConnectPolicy::Retry } else { ConnectPolicy::AnyAddress },
            max_segment_bytes: None,
        });
        self.attempt = Some(Attempt::ConnectingTcp);
        SelectionResult::Pending(PollInterval::Slow)
    }

    fn select_tcp_path(&mut self, stream: SimulatedStream) -> SelectionResult {
        let attempt_number = self.tcp_attempt_count;
        let uses_cts = self.endpoint.simulator.lock().tcp_mode == TcpMode::Fallback;
        self.selected_rail = None;
        let path = create_send_path(&self.tcp, &self.endpoint, stream, attempt_number, uses_cts);
        let priority = if uses_cts { PathPriority::TcpFallback } else { PathPriority::Primary };
        self.select_path(path, PathId::Tcp { attempt_number, uses_cts }, priority)
    }
}

impl PathSelector for SimulatedSelector {
    fn begin_selection(&mut self, _: PathInfoReply, goal: SelectionGoal, _: Instant) {
        assert!(self.attempt.is_none(), "a selection began while another was in progress");
        let mut simulator = self.endpoint.simulator.lock();
        let (current_rail, tcp_mode) = (simulator.selection.current_rail, simulator.tcp_mode);
        let is_candidate = |rail: &usize| match goal {
            SelectionGoal::Connect => tcp_mode != TcpMode::Only,
            SelectionGoal::Failback(priority) => get_rail_priority(*rail) < priority,
            SelectionGoal::Failover { .. } => {
                Some(*rail) != current_rail || tcp_mode == TcpMode::Forbidden
            }
        };
        let active_rails = (0..simulator.faults.rail_faults.len())
            .filter(|rail| !simulator.is_port_down(*rail, SENDER));
        let reprobed_rail = current_rail
            .filter(|_| goal == SelectionGoal::Failover { should_reprobe_current: true });
        self.candidate_rails =
            reprobed_rail.into_iter().chain(active_rails.filter(is_candidate)).collect();
        (self.goal, self.is_reprobe, self.is_cancelled) = (goal, reprobed_rail.is_some(), false);
        simulator.selection.is_migrating = matches!(goal, SelectionGoal::Failover { .. });
    }

    fn handle_event(&mut self, event: ControlEvent, now: Instant) -> Option<ControlEvent> {
        match (event, self.attempt.take()) {
            (
                ControlEvent::Message(ControlMessage::ConnectReply(_)),
                Some(Attempt::AwaitingReply { rail, path }),
            ) => {
                let timeout = from_millis(match self.goal {
                    SelectionGoal::Failover { .. } if self.is_reprobe => 500,
                    SelectionGoal::Failover { .. } => 250,
                    _ => 1500,
                });
                path.post_probe();
                self.attempt = Some(Attempt::Probing { rail, path, deadline: now + timeout });
            }
            (
                ControlEvent::Message(ControlMessage::ConnectReject(_)),
                Some(Attempt::AwaitingReply { .. }),
            ) => self.is_reprobe = false,
            (
                ControlEvent::StreamReady(StreamId { generation: 0, stream_index: 0, .. }),
                Some(Attempt::ConnectingTcp),
            ) => {
                let connected_stream = self.endpoint.take_stream().and_then(Result::ok);
                self.attempt = Some(Attempt::TcpResult(
                    connected_stream.map(|connected_socket| connected_socket.stream),
                ));
            }
            (event, attempt) => {
                self.attempt = attempt;
                return Some(event);
            }
        }
        None
    }

    fn poll(&mut self, now: Instant) -> SelectionResult {
        (self.endpoint.yield_to_nccl)();
        match self.attempt.take() {
            Some(attempt @ (Attempt::AwaitingReply { .. } | Attempt::ConnectingTcp)) => {
                self.attempt = Some(attempt);
                return SelectionResult::Pending(PollInterval::Slow);
            }
            _ if self.is_cancelled => {
                self.endpoint.simulator.lock().selection.is_migrating = false;
                return SelectionResult::NoPath(NoPathReason::Abandoned);
            }
            Some(Attempt::Probing { rail, mut path, deadline }) => match path.poll_probe() {
                Ok(true) if self.is_reprobe => {
                    let mut simulator = self.endpoint.simulator.lock();
                    simulator.record_coverage("selection: found only congestion");
                    simulator.selection.is_migrating = false;
                    simulator.selection.failing_since = None;
                    return SelectionResult::Congested;
                }
                Ok(true) => {
                    self.selected_rail = Some(rail);
                    return self.select_path(path, PathId::Rdma, get_rail_priority(rail));
                }
                Ok(false) if now < deadline => {
                    self.attempt = Some(Attempt::Probing { rail, path, deadline });
                    return SelectionResult::Pending(PollInterval::Fast);
                }
                _ => self.is_reprobe = false,
            },
            Some(Attempt::TcpResult(Some(stream))) => return self.select_tcp_path(stream),
            Some(Attempt::TcpResult(None)) => return make_exhausted_result("TCP connect failed"),
            None => {}
        }
        let Some(rail) = self.candidate_rails.pop_front() else { return self.try_tcp_fallback() };
        let path = RdmaPath::create_initiator(&self.endpoint.simulator, rail);
        self.attempt = Some(Attempt::AwaitingReply { rail, path });
        self.endpoint.send_message(ControlMessage::ConnectRequest(decode_zeroed()));
        SelectionResult::Pending(PollInterval::Slow)
    }

    fn cancel_selection(&mut self) {
        self.is_cancelled = true;
    }

    fn commit_decision(&mut self, failure: Option<&FailureSummary>, _: Instant) {
        let mut simulator = self.endpoint.simulator.lock();
        match (self.goal, failure, self.selected_rail) {
            (SelectionGoal::Connect, ..) => {}
            (_, None, _) => simulator.record_coverage("migration: failback"),
            (_, Some(_), Some(_)) => simulator.record_coverage("migration: failover to RDMA"),
            (_, Some(_), None) => simulator.record_coverage("migration: failover to TCP"),
        }
        let selection = &mut simulator.selection;
        selection.commit_count += 1;
        selection.has_used_primary |= self.selected_rail == Some(0);
        selection.current_rail = self.selected_rail;
        selection.is_migrating = false;
    }
}

pub struct SimulatedAcceptor {
    endpoint: SimulatedEndpoint,
    tcp: SimulatedTransport,
    /// The path of the last `ConnectReply`.
    rdma_path: Option<RdmaPath>,
    /// The main TCP stream with the highest [`StreamId::attempt_number`], and that number.
    stream: Option<(u32, SimulatedStream)>,
}

impl SimulatedAcceptor {
    pub fn new(endpoint: SimulatedEndpoint, tcp: SimulatedTransport) -> Self {
        Self { endpoint, tcp, rdma_path: None, stream: None }
    }
}

impl PathAcceptor for SimulatedAcceptor {
    fn build_path_info(&mut self, peer_info: PeerInfo) -> PathInfoReply {
        PathInfoReply { peer_info, ..decode_zeroed() }
    }

    fn handle_event(&mut self, event: ControlEvent) -> Option<ControlEvent> {
        match event {
            ControlEvent::Message(ControlMessage::ConnectRequest(_)) => {
                let simulator = self.endpoint.simulator.lock();
                let connection_index = simulator.rdma_connections.len() - 1;
                let is_up = !simulator.is_port_down(
                    simulator.rdma_connections[connection_index].rail_index,
                    RECEIVER,
                );
                drop(simulator);
                self.rdma_path = is_up
                    .then(|| RdmaPath::new(&self.endpoint.simulator, connection_index, RECEIVER));
                self.endpoint.send_message(if is_up {
                    ControlMessage::ConnectReply(decode_zeroed())
                } else {
                    ControlMessage::ConnectReject(decode_zeroed())
                });
            }
            ControlEvent::Message(ControlMessage::CancelMigration) => self.rdma_path = None,
            ControlEvent::StreamReady(StreamId {
                attempt_number,
                generation: 0,
                stream_index: 0,
            }) => {
                if self
                    .stream
                    .as_ref()
                    .is_none_or(|(last_attempt_number, _)| attempt_number > *last_attempt_number)
                {
                    self.stream = Some((attempt_number, self.endpoint.take_stream()?.ok()?.stream));
                }
            }
            other_event => return Some(other_event),
        }
        None
    }

    fn take_path(&mut self, path_id: PathId) -> Option<Box<dyn RecvPath>> {
        Some(match (path_id, self.rdma_path.take(), self.stream.take()) {
            (PathId::Rdma, path, _) => Box::new(path?),
            (PathId::Tcp { attempt_number, uses_cts }, _, stream) => {
                let (_, stream) = stream.filter(|(stream_attempt_number, _)| {
                    *stream_attempt_number == attempt_number
                })?;
                Box::new(create_recv_path(
                    &self.tcp,
                    &self.endpoint,
                    stream,
                    attempt_number,
                    uses_cts,
                ))
            }
        })
    }
}
