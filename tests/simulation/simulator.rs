//! The discrete-event simulator: the clock, both hosts, and the networks between them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fmt};

use fastrand::Rng;
use parking_lot::Mutex;
use rustnet::wire::handle::ListenerIdentity;
use rustnet::wire::handshake::{SessionCredentials, SessionId};
use zerocopy::FromZeros;

use crate::buffer_pool::BufferPool;
use crate::control::Endpoint;
use crate::faults::{FaultState, Termination, Trigger};
use crate::network::Network;
use crate::path_selection::SelectionState;
use crate::rdma::RdmaConnection;
use crate::reactor::Reactor;
use crate::schedule::{Schedule, TcpMode};

/// `SENDER` or `RECEIVER`, as an index into two-element arrays.
pub type Side = usize;
pub const SENDER: Side = 0;
pub const RECEIVER: Side = 1;

pub type SharedSimulator = Arc<Mutex<Simulator>>;
/// How often each named situation occurred.
pub type Coverage = BTreeMap<&'static str, u64>;
type ScheduledEvent = Box<dyn FnOnce(&mut Simulator) + Send>;

pub const fn get_peer_side(side: Side) -> Side {
    1 - side
}

pub const fn from_millis(duration_millis: u64) -> Duration {
    Duration::from_millis(duration_millis)
}

/// Returns a duration up to `max_millis`, log-uniformly distributed over 12 powers of two.
pub fn sample_duration(rng: &mut Rng, max_millis: u64) -> Duration {
    from_millis(max_millis).div_f64((rng.f64() * 12.0).exp2())
}

pub struct Simulator {
    pub rng: Rng,
    /// The time since the start of the run. Every other time in the simulator counts from there
    /// too.
    pub now: Duration,
    /// What the product's clock shows when `now` is zero.
    pub start_time: Instant,
    /// Ordered by time, and then by order of scheduling.
    events: BTreeMap<(Duration, u64), ScheduledEvent>,
    scheduled_event_count: u64,
    pub tcp_mode: TcpMode,
    pub qp_count: usize,
    pub data_stream_count: usize,
    pub max_send_gap_millis: u64,
    pub retry_timeout: Duration,
    pub hosts: [Host; 2],
    pub route_count: usize,
    /// Both processes have the same one.
    pub identity: ListenerIdentity,
    pub credentials: SessionCredentials,
    /// Excludes flow control messages.
    pub control_message_count: usize,
    pub rdma_connections: Vec<RdmaConnection>,
    pub network: Network,
    pub selection: SelectionState,
    pub faults: FaultState,
    /// The sequence numbers of the sends that were posted to a path.
    posted_seqs: HashSet<u32>,
    /// The sequence numbers of the sends that a path reported as complete.
    pub completed_seqs: HashSet<u32>,
    /// The last progress, or the end of the last pause. A stall is measured from here.
    pub stall_start_time: Duration,
    /// Counted and not asserted at once, because a TCP worker would catch the panic.
    pub released_buffer_access_count: usize,
    pub coverage: Coverage,
    is_traced: bool,
}

#[derive(Default)]
pub struct Host {
    pub buffers: BufferPool,
    /// When the connection manager is polled next.
    pub next_poll_time: Duration,
    /// When NCCL makes its next call, unless it is idle.
    pub next_call_time: Duration,
    /// The process is stopped before this time.
    pub stop_end_time: Duration,
    /// NCCL makes no call before this time.
    pub idle_end_time: Duration,
    /// Applied instead of the next poll.
    pub pending_termination: Option<Termination>,
    /// The comm and its manager are gone.
    pub is_closed: bool,
    /// The process has ended, so its kernel refuses connects.
    pub has_exited: bool,
    pub endpoint: Endpoint,
    pub reactor: Reactor,
    pub reactor_wake_time: Option<Duration>,
    /// The reactor's thread does not run before this time.
    pub reactor_block_end_time: Duration,
}

impl Simulator {
    pub fn new(schedule: &Schedule) -> Self {
        let identity = ListenerIdentity::new_zeroed();
        Self {
            rng: Rng::with_seed(!schedule.seed),
            now: Duration::ZERO,
            start_time: Instant::now(),
            events: BTreeMap::new(),
            scheduled_event_count: 0,
            tcp_mode: schedule.tcp_mode,
            qp_count: schedule.qp_count,
            data_stream_count: schedule.data_stream_count,
            max_send_gap_millis: schedule.max_send_gap_millis,
            retry_timeout: schedule.retry_timeout,
            hosts: Default::default(),
            route_count: schedule.route_count,
            identity,
            credentials: SessionCredentials::derive_credentials(&identity, SessionId([1; 16])),
            control_message_count: 0,
            rdma_connections: Vec::new(),
            network: Network::new(schedule.interface_count),
            selection: SelectionState::default(),
            faults: FaultState::new(schedule),
            posted_seqs: HashSet::new(),
            completed_seqs: HashSet::new(),
            stall_start_time: Duration::ZERO,
            released_buffer_access_count: 0,
            coverage: Coverage::new(),
            is_traced: env::var_os("RUSTNET_TRACE").is_some(),
        }
    }

    pub fn schedule_event(
        &mut self,
        time: Duration,
        event: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        self.scheduled_event_count += 1;
        self.events.insert((time, self.scheduled_event_count), Box::new(event));
    }

    /// Runs the first event up to `time_limit` and returns false. If there is none, advances the
    /// clock to `time_limit` and returns true.
    pub fn advance_clock(&mut self, time_limit: Duration) -> bool {
        let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= time_limit)
        else {
            self.now = self.now.max(time_limit);
            return true;
        };
        let ((event_time, _), event) = entry.remove_entry();
        self.now = self.now.max(event_time);
        event(self);
        false
    }

    /// What the product's clock shows.
    pub fn get_instant(&self) -> Instant {
        self.start_time + self.now
    }

    /// Returns a random time at most `max_delay_millis` from now.
    pub fn sample_time(&mut self, max_delay_millis: u64) -> Duration {
        self.now + sample_duration(&mut self.rng, max_delay_millis)
    }

    /// Returns true with probability 1 / `denominator`.
    pub fn sample_one_in(&mut self, denominator: u32) -> bool {
        self.rng.u32(..denominator) == 0
    }

    /// Prints `description` with the time, if the run is traced.
    pub fn trace_event(&self, description: fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:10.4} {description}", self.now.as_secs_f64());
        }
    }

    pub fn record_coverage(&mut self, counter: &'static str) {
        self.trace_event(format_args!("{counter}"));
        *self.coverage.entry(counter).or_default() += 1;
    }

    /// A lack of progress before `time` does not count as a stall.
    pub fn defer_stall_start(&mut self, time: Duration) {
        self.stall_start_time = self.stall_start_time.max(time);
    }

    pub fn wake_manager(&mut self, side: Side) {
        self.hosts[side].next_poll_time = self.sample_time(5).min(self.hosts[side].next_poll_time);
    }

    pub fn pause_calls(&mut self, side: Side, end_time: Duration) {
        self.hosts[side].idle_end_time = self.hosts[side].idle_end_time.max(end_time);
        self.defer_stall_start(end_time);
    }

    pub fn record_posted_send(&mut self, seq: u32) {
        if self.posted_seqs.insert(seq) {
            self.fire_trigger(Trigger::Send(self.posted_seqs.len()));
        } else {
            self.record_coverage("send: reposted");
        }
    }
}
