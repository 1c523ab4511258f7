//! Runs one schedule, interleaving the threads of both processes, and checks its result.

use std::mem;
use std::sync::Arc;
use std::task::Wake;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustnet::config::get_settings;
use rustnet::connection::initiator::Initiator;
use rustnet::connection::responder::Responder;
use rustnet::connection::{
    BiasedMutex, CommBase, ConnectionManager, FailoverConfig, PollInterval, RecvComm, SendComm,
};
use rustnet::memory::{MemoryType, RegisteredBuffer};
use rustnet::transport::DeliveryState;
use rustnet::wire::peer_info::PeerInfo;

use crate::control::{EndpointState, SimulatedEndpoint};
use crate::faults::{PERMANENT, Termination, Trigger};
use crate::mock_nccl::{MockNccl, NcclComm};
use crate::network::LinkFault;
use crate::path_selection::{SimulatedAcceptor, SimulatedSelector};
use crate::schedule::{Schedule, SenderShutdownMode, Workload};
use crate::simulator::{
    Coverage, Host, RECEIVER, SENDER, SharedSimulator, Side, Simulator, from_millis,
};
use crate::tcp_path::{SimulatedTransport, create_transport};
use crate::tcp_stream::SimulatedWorkers;

/// From the end of the last fault.
const FAILBACK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the plugin's exit handler waits for sends that are in transit.
const EXIT_DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_POLL_INTERVAL: Duration = from_millis(100);

/// One rank.
struct Process<C> {
    simulator: SharedSimulator,
    comm: Arc<BiasedMutex<C>>,
    nccl: Arc<Mutex<MockNccl>>,
    /// `None` once the process has closed the comm.
    manager: Option<Box<dyn ConnectionManager<C>>>,
    tcp_workers: Arc<SimulatedWorkers>,
    /// Consecutive calls without progress. The call interval grows with it, to shorten the run.
    idle_call_count: u64,
    shutdown_mode: SenderShutdownMode,
    /// NCCL has closed the comm, and its completed sends have not been delivered.
    is_lingering: bool,
    /// Set while the exit handler runs.
    exit_deadline: Option<Duration>,
}

struct ManagerWaker {
    simulator: SharedSimulator,
    side: Side,
}

impl Wake for ManagerWaker {
    fn wake(self: Arc<Self>) {
        self.simulator.lock().wake_manager(self.side);
    }
}

/// Returns the hook for [`SimulatedEndpoint::yield_to_nccl`].
fn make_yield_hook<C: NcclComm>(
    simulator: SharedSimulator,
    nccl: Arc<Mutex<MockNccl>>,
    comm: Arc<BiasedMutex<C>>,
) -> Arc<dyn Fn() + Send + Sync> {
    Arc::new(move || {
        let mut simulator_state = simulator.lock();
        let should_call = simulator_state.sample_one_in(4)
            && simulator_state.now >= simulator_state.hosts[C::SIDE].idle_end_time;
        drop(simulator_state);
        if should_call && nccl.lock().post_and_test_requests(&mut *comm.lock()) {
            record_progress(&mut simulator.lock(), C::SIDE);
        }
    })
}

impl<C: NcclComm> Process<C> {
    fn new<M: ConnectionManager<C> + 'static>(
        simulator: &SharedSimulator,
        schedule: &Schedule,
        workload: Workload,
        create_comm: impl FnOnce(CommBase) -> C,
        create_manager: impl FnOnce(SimulatedEndpoint, SimulatedTransport) -> M,
    ) -> Self {
        let mut base = CommBase::default();
        base.id = 1;
        let waker = ManagerWaker { simulator: simulator.clone(), side: C::SIDE };
        base.worker_waker = Some(Arc::new(waker).into());
        let pool_range = simulator.lock().hosts[C::SIDE].buffers.range();
        // SAFETY: the comm's waker keeps the pool mapped, and no borrow of it lasts across a call.
        let buffer =
            unsafe { RegisteredBuffer::validate_range(pool_range, MemoryType::Host) }.unwrap();
        let mr_handle = base.memory.insert(buffer).unwrap();
        let nccl = Arc::new(Mutex::new(MockNccl::new(simulator.clone(), mr_handle, workload)));
        let comm = Arc::new(BiasedMutex::new(create_comm(base)));
        let endpoint = SimulatedEndpoint {
            simulator: simulator.clone(),
            side: C::SIDE,
            yield_to_nccl: make_yield_hook(simulator.clone(), nccl.clone(), comm.clone()),
            is_comm_locked: Arc::new({
                let comm = comm.clone();
                move || comm.try_lock_for(Duration::ZERO).is_none()
            }),
        };
        let tcp_workers = Arc::default();
        let manager =
            create_manager(endpoint, create_transport(&tcp_workers, schedule.compression));
        Self {
            simulator: simulator.clone(),
            comm,
            nccl,
            manager: Some(Box::new(manager)),
            tcp_workers,
            idle_call_count: 0,
            shutdown_mode: if C::SIDE == SENDER {
                schedule.sender_shutdown_mode
            } else {
                SenderShutdownMode::Close
            },
            is_lingering: false,
            exit_deadline: None,
        }
    }

    /// Runs the TCP workers, and then whichever of the manager and NCCL is due.
    fn run_due_threads(&mut self, now: Instant, awaits_failback: bool) {
        let mut simulator = self.simulator.lock();
        let (current_time, host) = (simulator.now, &mut simulator.hosts[C::SIDE]);
        if host.is_closed || current_time < host.stop_end_time {
            return;
        }
        let is_poll_due = current_time >= host.next_poll_time;
        let is_call_due = current_time >= host.next_call_time.max(host.idle_end_time);
        let termination = host.pending_termination.take_if(|_| is_poll_due);
        if is_poll_due {
            // A comm that lingers after its termination still needs its poll.
            host.next_poll_time = if termination.is_some() { current_time } else { Duration::MAX };
        }
        drop(simulator);
        self.tcp_workers.process_armed_streams(&self.simulator);
        match termination {
            Some(termination) => self.terminate_process(termination),
            None if is_poll_due => self.poll_manager(now),
            None if is_call_due && self.exit_deadline.is_some() => self.poll_exit(),
            None if is_call_due => self.make_nccl_calls(awaits_failback),
            None => {}
        }
    }

    fn poll_manager(&mut self, now: Instant) {
        let manager = self.manager.as_mut().unwrap();
        let was_connected = manager.is_connected();
        let interval = match manager.poll_nonblocking(&self.comm, now) {
            PollInterval::WouldBlock(_) => manager.poll(&self.comm, now),
            interval => interval,
        };
        schedule_poll(&mut self.simulator.lock(), C::SIDE, interval);
        if !manager.is_connected() {
            self.nccl.lock().error = self.comm.lock().base_mut().ensure_connectable().err();
        } else if !was_connected {
            self.nccl.lock().is_active = true;
            record_progress(&mut self.simulator.lock(), C::SIDE);
        }
        if self.is_lingering && self.comm.lock().get_delivery_state() == DeliveryState::Delivered {
            self.finish_close();
        }
    }

    /// Closes the comm after an error, or once the workload has finished.
    fn make_nccl_calls(&mut self, awaits_failback: bool) {
        let mut nccl = self.nccl.lock();
        let was_parked = is_parked(&self.simulator.lock(), C::SIDE);
        let has_progressed = nccl.post_and_test_requests(&mut *self.comm.lock());
        let is_idle = self.comm.lock().is_idle();
        let mut simulator = self.simulator.lock();
        if is_parked(&simulator, C::SIDE) {
            assert!(is_idle, "lost wakeup: a parked comm has a request");
        } else if was_parked {
            simulator.record_coverage("parked: woken by a data call");
        }
        self.idle_call_count = if has_progressed { 0 } else { self.idle_call_count + 1 };
        let backoff = from_millis(self.idle_call_count.pow(2) / 8).min(MAX_POLL_INTERVAL);
        simulator.hosts[C::SIDE].next_call_time = simulator.sample_time(1) + backoff;
        if has_progressed {
            record_progress(&mut simulator, C::SIDE);
        }
        let error_reason = simulator.find_expected_error_reason();
        let is_error_expected = error_reason.is_some();
        if let Some(error) = &nccl.error {
            assert!(is_error_expected, "unexpected error: {error}");
            simulator.faults.first_error_reason =
                simulator.faults.first_error_reason.or(error_reason);
        } else if !nccl.is_finished() || (awaits_failback && !is_error_expected) {
            return;
        }
        let shutdown_mode =
            if nccl.error.is_some() { SenderShutdownMode::Close } else { self.shutdown_mode };
        if C::SIDE == SENDER {
            simulator.fire_trigger(Trigger::SendsCompleted);
        }
        let now = simulator.now;
        simulator.defer_stall_start(now);
        drop((simulator, nccl));
        if shutdown_mode != SenderShutdownMode::Exit {
            self.close_comm();
        }
        if shutdown_mode != SenderShutdownMode::Close {
            self.exit_deadline = Some(now + EXIT_DELIVERY_TIMEOUT);
            self.poll_exit();
        }
    }

    /// As `CommTable::close_comm`: a comm with undelivered sends lingers, and NCCL frees its buffers.
    fn close_comm(&mut self) {
        let error = self.nccl.lock().error.clone();
        self.simulator.lock().trace_event(format_args!("side {} closes: {error:?}", C::SIDE));
        self.nccl.lock().is_active = false;
        if self.is_lingering {
            return;
        }
        let Some(lingering_comm) = self.comm.lock().split_off_lingering_comm() else {
            return self.finish_close();
        };
        (*self.comm.lock(), self.is_lingering) = (lingering_comm, true);
        let mut simulator = self.simulator.lock();
        simulator.record_coverage("close: lingered with undelivered sends");
        simulator.hosts[C::SIDE].buffers.release_all_slots();
        simulator.hosts[C::SIDE].next_call_time = Duration::MAX;
        simulator.wake_manager(C::SIDE);
    }

    fn finish_close(&mut self) {
        self.manager.as_ref().unwrap().close_comm(&mut self.comm.lock());
        if self.exit_deadline.is_some() {
            self.end_process();
        } else {
            self.drop_comm();
        }
    }

    fn drop_comm(&mut self) {
        let comm = mem::take(&mut *self.comm.lock());
        drop((self.manager.take(), comm));
        let simulator = &mut *self.simulator.lock();
        simulator.drop_endpoint(C::SIDE);
        simulator.defer_stall_start(simulator.now);
        simulator.hosts[C::SIDE].buffers.release_all_slots();
        simulator.hosts[C::SIDE].is_closed = true;
    }

    /// As the plugin's exit handler: waits only while the network is holding up a completed send.
    fn poll_exit(&mut self) {
        let delivery_state = self.comm.lock().get_delivery_state();
        let mut simulator = self.simulator.lock();
        if delivery_state == DeliveryState::InTransit && Some(simulator.now) < self.exit_deadline {
            simulator.hosts[C::SIDE].next_call_time = simulator.now + from_millis(20);
            return;
        }
        if delivery_state != DeliveryState::Delivered {
            simulator.record_coverage("exit: with undelivered sends");
            simulator.faults.has_exited_undelivered = true;
        }
        drop(simulator);
        self.end_process();
    }

    /// The kernel closes every socket, and no destructor writes to one.
    fn end_process(&mut self) {
        let mut simulator = self.simulator.lock();
        simulator.hosts[C::SIDE].has_exited = true;
        for socket in simulator.list_open_sockets(C::SIDE) {
            simulator.close_socket(socket);
        }
        drop(simulator);
        self.drop_comm();
    }

    fn terminate_process(&mut self, termination: Termination) {
        let mut simulator = self.simulator.lock();
        let now = simulator.now;
        simulator.defer_stall_start(now);
        match termination {
            // A comm that NCCL has closed has no buffers.
            Termination::Deregister if self.is_lingering => {}
            Termination::Deregister => {
                simulator.hosts[C::SIDE].pending_termination = Some(Termination::Close);
                simulator.hosts[C::SIDE].next_poll_time = simulator.sample_time(500);
                drop(simulator);
                let mut nccl = self.nccl.lock();
                nccl.is_active = false;
                self.comm.lock().deregister_buffer(nccl.mr_handle).unwrap();
                self.simulator.lock().hosts[C::SIDE].buffers.release_all_slots();
            }
            Termination::Close => {
                drop(simulator);
                self.close_comm();
            }
            Termination::Kill | Termination::PowerOff => {
                if termination == Termination::PowerOff {
                    let fault = LinkFault::DropPackets([true; 2]);
                    simulator.inject_link_fault(None, fault, now + PERMANENT);
                }
                drop(simulator);
                self.end_process();
            }
        }
    }
}

/// As in the connection worker, a parked comm is polled only after a wakeup.
fn schedule_poll(simulator: &mut Simulator, side: Side, interval: PollInterval) {
    let poll_time = match interval {
        PollInterval::Parked => return,
        PollInterval::WouldBlock(_) => panic!("a poll that may block returned {interval:?}"),
        PollInterval::Slow => simulator.now + MAX_POLL_INTERVAL,
        PollInterval::Fast => simulator.sample_time(10) + from_millis(simulator.rng.u64(1..20)),
    };
    let host = &mut simulator.hosts[side];
    host.next_poll_time = host.next_poll_time.min(poll_time);
}

fn is_parked(simulator: &Simulator, side: Side) -> bool {
    simulator.hosts[side].next_poll_time == Duration::MAX
}

/// At times the job then computes, so that faults and failbacks also find the connection idle.
fn record_progress(simulator: &mut Simulator, side: Side) {
    let max_pause_millis = if simulator.sample_one_in(40) {
        2500
    } else if side == SENDER {
        simulator.max_send_gap_millis
    } else {
        0
    };
    let pause_duration = from_millis(simulator.rng.u64(..=max_pause_millis));
    simulator.pause_calls(side, simulator.now + pause_duration);
}

fn get_next_run_time(host: &Host) -> Duration {
    host.next_poll_time.min(host.next_call_time.max(host.idle_end_time)).max(host.stop_end_time)
}

/// Panics on incorrect data, a stall, or an error that no injected fault explains.
pub fn run_schedule(schedule: &Schedule) -> Coverage {
    let simulator = SharedSimulator::new(Simulator::new(schedule).into());
    let start_time = simulator.lock().start_time;
    let config = FailoverConfig::from_settings(get_settings());
    let [send_workload, recv_workload] = schedule.generate_workloads(&mut simulator.lock().rng);
    simulator.lock().open_sender();
    let mut sender = Process::new(
        &simulator,
        schedule,
        send_workload,
        |base| SendComm::new(base, schedule.truncates_sends),
        |endpoint, tcp_transport| {
            let selector = SimulatedSelector::new(endpoint.clone(), tcp_transport);
            Initiator::new(endpoint, selector, PeerInfo::default(), config, start_time)
        },
    );
    let mut receiver = Process::new(
        &simulator,
        schedule,
        recv_workload,
        RecvComm::new,
        |endpoint, tcp_transport| {
            let acceptor = SimulatedAcceptor::new(endpoint.clone(), tcp_transport);
            Responder::new(endpoint, acceptor, PeerInfo::default(), config)
        },
    );
    let mut awaits_failback = schedule.awaits_failback;
    loop {
        let is_delivered = sender.nccl.lock().is_finished() && receiver.nccl.lock().is_finished();
        let mut simulator = simulator.lock();
        if simulator.hosts[SENDER].is_closed
            && !simulator.hosts[RECEIVER].is_closed
            && simulator.hosts[RECEIVER].endpoint.state == EndpointState::Listening
        {
            // No connection has arrived, so the receiver is still in `accept`, which has no timeout.
            drop(simulator);
            receiver.close_comm();
            continue;
        }
        let open_hosts = simulator.hosts.iter().filter(|host| !host.is_closed);
        let Some(next_run_time) = open_hosts.map(get_next_run_time).min() else {
            return check_final_state(&mut simulator, is_delivered);
        };
        if !simulator.advance_clock(next_run_time) {
            continue;
        }
        if awaits_failback && is_delivered {
            awaits_failback = check_failback_pending(&mut simulator);
        } else {
            let (now, stall_start_time) = (simulator.now, simulator.stall_start_time);
            let deadline = simulator.get_progress_deadline();
            assert!(now <= deadline, "no progress from {stall_start_time:?} to {now:?}");
        }
        let now = start_time + simulator.now;
        drop(simulator);
        sender.run_due_threads(now, awaits_failback);
        receiver.run_due_threads(now, awaits_failback);
    }
}

/// Runs after both processes have closed.
fn check_final_state(simulator: &mut Simulator, is_delivered: bool) -> Coverage {
    // Packets that are still in flight must not reach memory.
    let end_time = simulator.now.max(simulator.stall_start_time) + 3 * get_settings().peer_timeout;
    let result_label = if is_delivered {
        "result: delivered"
    } else {
        let error_reason =
            simulator.faults.first_error_reason.or(simulator.find_expected_error_reason());
        error_reason.expect("both ends closed with messages undelivered")
    };
    simulator.record_coverage(result_label);
    while !simulator.advance_clock(end_time) {}
    for side in [SENDER, RECEIVER] {
        let host = &simulator.hosts[side];
        assert!(
            host.has_exited || host.reactor.session.is_none(),
            "side {side} leaked its session"
        );
        assert_eq!(simulator.list_open_sockets(side), [], "leaked sockets");
    }
    assert_eq!(simulator.released_buffer_access_count, 0, "TCP accessed a released buffer");
    mem::take(&mut simulator.coverage)
}

/// Returns whether a failback to rail 0 is still to come, and asserts that it is not overdue.
fn check_failback_pending(simulator: &mut Simulator) -> bool {
    simulator.defer_stall_start(simulator.now);
    let is_failback_possible = simulator.faults.last_end_time < PERMANENT
        && simulator.selection.has_used_primary
        && simulator.find_expected_error_reason().is_none();
    if !is_failback_possible {
        return false;
    }
    if simulator.selection.current_rail == Some(0) {
        if simulator.selection.commit_count > 1 {
            simulator.record_coverage("failback: verified");
        }
        return false;
    }
    let deadline = simulator.faults.last_end_time + FAILBACK_TIMEOUT;
    assert!(simulator.now < deadline, "no failback to rail 0 by {deadline:?}");
    true
}
