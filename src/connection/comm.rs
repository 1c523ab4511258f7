//! The state and behavior that send and receive comms share.

use std::mem;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::PollInterval;
use super::counters::{CommCounters, PathSample, QueueState};
use crate::error::{Error, Result, error};
use crate::memory::{MemoryManager, MessageBuffer, MrHandle, RegisteredBuffer, TransferBuffer};
use crate::stats::snapshot;
use crate::transport::fault::RdmaFaultKind;
use crate::transport::{DeliveryState, Path, PathFault, PathKind, TransportEvent};
use crate::wire::control::ControlEvent;
use crate::wire::message::ControlMessage;

/// How long a comm has to be without a data call before it becomes parked.
const PARKING_DELAY: Duration = Duration::from_secs(1);

/// The part of a comm that does not depend on its direction.
#[derive(Default)]
pub struct CommBase {
    /// The id in the handles that NCCL holds. It is 0 until the connection is established.
    pub id: u32,
    /// The comm's registered buffers and staging.
    pub memory: MemoryManager,
    /// How many messages the sender knows to be delivered, or the receiver has received. A
    /// migration compares the two ends' counts, so that each message is delivered exactly once.
    pub(super) message_count: u64,
    pub(super) counters: CommCounters,
    /// Has the connection worker poll this comm's manager.
    pub worker_waker: Option<Waker>,
    /// The first poll since the last data call that found no request.
    idle_since: Option<Instant>,
    /// Whether the next data call has to wake the worker. It implies that `idle_since` is set.
    is_parked: bool,
    /// Whether the last path that was attached is an RDMA path.
    pub(super) is_on_rdma: bool,
    pub(super) peer_host: String,
    /// For messages: "from node1 to node2".
    pub(super) endpoints_label: String,
    /// For messages: describes the last path. It is empty before the first.
    pub(super) path_label: String,
    /// Why there is no path at present, or why the path in use should be replaced.
    pub(super) fault: Option<PathFault>,
    /// Set once the peer has closed. Only a call that needs the peer returns it.
    pub(super) peer_close_error: Option<Error>,
    /// The error that ended the connection.
    pub(super) failure: Option<Error>,
}

impl CommBase {
    /// Returns the state of a comm that has no path. `endpoints_label` names the connection in
    /// messages until the peer has identified itself.
    pub fn new(memory: MemoryManager, counters: CommCounters, endpoints_label: String) -> Self {
        let mut base = Self::default();
        (base.memory, base.counters, base.endpoints_label) = (memory, counters, endpoints_label);
        base
    }

    /// Returns the error that ended the connection, if there is one.
    #[inline(always)]
    pub fn ensure_not_failed(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The part of [`Comm::is_fast_path_ready`] that both directions have. A failed comm has no path.
    pub(super) fn is_fast_path_ready(&self) -> bool {
        self.idle_since.is_none() && self.peer_close_error.is_none() && !self.memory.is_staging()
    }

    /// Restarts the idle time, and wakes the worker if the comm is parked. Each call that can start
    /// a request calls this first, whether or not the request is accepted.
    #[inline(always)]
    pub(super) fn record_data_call(&mut self) {
        if self.idle_since.is_some() {
            self.end_idle_period();
        }
    }

    #[cold]
    #[inline(never)]
    fn end_idle_period(&mut self) {
        self.idle_since = None;
        if mem::take(&mut self.is_parked) {
            self.counters.record_wakeup();
            self.wake_worker();
        }
    }

    /// Returns an error if a connection that is being established has failed or lost its peer.
    pub fn ensure_connectable(&self) -> Result<()> {
        self.ensure_not_failed()?;
        match &self.peer_close_error {
            Some(error) => Err(self.add_connection_context(error)),
            None => Ok(()),
        }
    }

    pub(super) fn attach_path(&mut self, path: &dyn Path) {
        self.path_label = path.describe_path();
        self.is_on_rdma = path.path_info().kind == PathKind::Rdma;
        self.fault = None;
        self.flush_counters();
        let get_port = |&index: &usize| self.memory.policy().all_ports[index].clone();
        let ports = Vec::from_iter(path.path_info().port_indices.iter().map(get_port));
        self.counters.attach_path(path, ports.iter().map(ToString::to_string).collect());
        self.memory.set_rails(ports);
    }

    /// Counts the message `seq` as delivered.
    #[inline(always)]
    pub(super) fn record_completion(&mut self, seq: u32, size_bytes: usize) {
        self.message_count += 1;
        self.counters.record_completion(seq, size_bytes);
    }

    pub(super) fn get_close_reason(&self) -> Option<String> {
        self.failure.as_ref().map(Error::to_string)
    }

    /// Registers or stages `buffer` for the path in use. Returns `None` while a registration runs in
    /// the background. One fails on a NIC that has just gone down, which is a path fault and not fatal.
    pub(super) fn prepare_buffer(
        &mut self,
        buffer: &mut MessageBuffer,
    ) -> Result<Option<TransferBuffer>, PathFault> {
        #[cold]
        fn classify_error(error: Error, memory: &MemoryManager) -> PathFault {
            let is_port_down =
                memory.policy().rails.iter().any(|port| port.query_port_info().is_err());
            if is_port_down {
                RdmaFaultKind::RegistrationFailed(error).into()
            } else {
                PathFault::Fatal(error)
            }
        }
        self.memory.prepare_transfer(buffer).map_err(|error| classify_error(error, &self.memory))
    }

    fn flush_counters(&mut self) {
        let memory_path = match self.memory.is_direct() {
            None => snapshot::MemoryPath::Host,
            Some(true) => snapshot::MemoryPath::GpuDirect,
            Some(false) => snapshot::MemoryPath::Staged,
        };
        self.counters.flush_counters(self.message_count, memory_path);
    }

    fn add_connection_context(&self, error: &Error) -> Error {
        let Self { endpoints_label, path_label, .. } = self;
        let separator = if path_label.is_empty() { "" } else { " over " };
        error.with_context(format_args!(
            "the connection {endpoints_label}{separator}{path_label} failed"
        ))
    }

    /// Has the connection worker poll this comm's manager.
    pub fn wake_worker(&self) {
        if let Some(waker) = &self.worker_waker {
            waker.wake_by_ref();
        }
    }
}

/// The result of a data call's fast path.
pub enum FastPathResult<T> {
    /// The request has been accepted, or is done.
    Ready(T),
    /// NCCL has to call again.
    Pending,
    /// The call is not of the common case, and has to be made in its general form.
    Declined,
}

/// Returns the error for a `test` of a request that is not outstanding.
#[cold]
#[inline(never)]
pub(super) fn make_stale_request_error(seq: u32) -> Error {
    error!(InvalidArgument, "test: request seq={seq} is already done")
}

impl Drop for CommBase {
    fn drop(&mut self) {
        self.flush_counters();
    }
}

/// The data path of one end of a connection, which NCCL's proxy thread drives.
pub trait Comm: Default + Send {
    /// Returns the state that both directions have.
    fn base_mut(&mut self) -> &mut CommBase;

    /// Returns the path in use. There is none before the first, or between a fault and the
    /// migration.
    fn path_mut(&mut self) -> Option<&mut dyn Path>;

    /// Stops and drops the path. It accesses no buffer after this returns.
    fn drop_path(&mut self);

    /// Takes the path out of use with no verbs call. It can access the buffers of unfinished requests
    /// until [`Self::drop_path`] or the next migration.
    fn retire_path(&mut self) {
        self.drop_path();
    }

    /// Posts pending work and polls for completions, without blocking.
    fn make_progress(&mut self);

    /// Whether no transfer is in progress.
    fn is_idle(&self) -> bool;

    /// Whether NCCL has a request to test or a call to repeat, on an RDMA path. A thread that serves
    /// TCP paths makes system calls anyway, and can be slow to come back for a handoff.
    fn should_retain_lock(&self) -> bool {
        false
    }

    /// Whether the comm's `try_` calls may be made: it is healthy and active, its path has one QP, and
    /// nothing is staged or waits to be posted. They keep that true, or else take the path away.
    fn is_fast_path_ready(&mut self) -> bool {
        false
    }

    /// Returns how far the sends that have been posted to the path have got.
    fn get_delivery_state(&self) -> DeliveryState {
        DeliveryState::Delivered
    }

    /// If completed sends have not been delivered, moves the path to a new comm with no memory and no
    /// id. Its manager has to poll that until they are, and only then close it.
    fn split_off_lingering_comm(&mut self) -> Option<Self> {
        None
    }

    /// Returns what the oldest unfinished request is waiting for.
    fn get_queue_state(&mut self) -> QueueState;

    /// Whether NCCL is waiting for a request, or retrying one that was not accepted.
    fn has_pending_request(&mut self) -> bool {
        self.get_queue_state().oldest_request.is_some()
    }

    /// Runs [`Path::check_health`], and records or withdraws the path's fault. Returns how long
    /// posted data has been unacknowledged on a path that has no fault.
    fn check_path_health(&mut self, now: Instant, should_probe_peer: bool) -> Duration {
        let Some(path) = self.path_mut() else { return Duration::ZERO };
        match path.check_health(now, should_probe_peer) {
            Ok(unacked_duration) => {
                self.base_mut().fault = None;
                unacked_duration
            }
            // The QPs are still retrying, and are given up only once another path is connected.
            Err(fault) if fault.is_recoverable() => {
                self.base_mut().fault = Some(fault);
                Duration::ZERO
            }
            Err(fault) => {
                self.handle_fault(fault);
                Duration::ZERO
            }
        }
    }

    /// Updates the comm's metrics, if a sample is due. Call it just after [`Self::make_progress`].
    fn sample_metrics(&mut self, now: Instant) {
        if self.base_mut().counters.is_sample_due(now) {
            self.record_sample(now);
        }
    }

    /// Samples the comm's state, and flushes its counters.
    fn record_sample(&mut self, now: Instant) {
        if let Some(path) = self.path_mut() {
            let path_sample = PathSample::from_path(path);
            self.base_mut().counters.sample_path(path_sample);
        }
        let (queue_state, base) = (self.get_queue_state(), self.base_mut());
        base.counters.sample_queue(queue_state, base.failure.is_some(), base.is_parked, now);
        base.flush_counters();
    }

    /// Ends a manager's poll. Returns [`PollInterval::Parked`] if the comm has been idle for a
    /// second and nothing needs polling, and else [`PollInterval::Slow`]. `has_running_timer` says
    /// that the manager has a deadline, or a state that no event ends.
    fn select_poll_interval(&mut self, has_running_timer: bool, now: Instant) -> PollInterval {
        self.base_mut().is_parked = false;
        if !self.is_idle() {
            return PollInterval::Slow;
        }
        let base = self.base_mut();
        let idle_since = *base.idle_since.get_or_insert(now);
        // A failed comm is polled for `NCCL_RUSTNET_EXIT_AFTER_ERROR`.
        let has_fault =
            base.failure.is_some() || (base.fault.is_some() && base.peer_close_error.is_none());
        if has_running_timer
            || has_fault
            || now < idle_since + PARKING_DELAY
            || self.path_mut().is_some_and(|path| !path.is_quiescent())
        {
            return PollInterval::Slow;
        }
        if !self.get_queue_state().is_empty() {
            return PollInterval::Slow;
        }
        self.base_mut().is_parked = true;
        self.record_sample(now);
        PollInterval::Parked
    }

    /// Passes `event` to the path if it is a transport event, and else ignores it.
    fn handle_event(&mut self, event: ControlEvent) {
        let Some(path) = self.path_mut() else { return };
        let event = match event {
            ControlEvent::Message(ControlMessage::StreamReport(report)) => {
                TransportEvent::StreamReport(report)
            }
            ControlEvent::Message(ControlMessage::PauseTag { tag, is_paused }) => {
                TransportEvent::PauseTag { tag, is_paused }
            }
            ControlEvent::StreamReady(stream_id) => TransportEvent::StreamReady(stream_id),
            _ => return,
        };
        path.handle_event(event);
        if let TransportEvent::StreamReady(_) = event {
            let (interfaces, path_label) = (path.find_interfaces(), path.describe_path());
            self.base_mut().path_label = path_label;
            self.base_mut().counters.record_interfaces(interfaces);
        }
    }

    /// Ends the connection, and returns its first error, which every later call returns too.
    #[cold]
    #[inline(never)]
    fn record_failure(&mut self, error: Error) -> Error {
        self.drop_path();
        let base = self.base_mut();
        base.memory.stop_transfers();
        let error_with_context = base.add_connection_context(&error);
        let failure = base.failure.get_or_insert(error_with_context).clone();
        base.flush_counters();
        base.counters.record_failure(&failure);
        base.wake_worker();
        failure
    }

    /// Retires the path and wakes the worker to fail over, or fails the connection if `fault` is
    /// fatal.
    #[cold]
    #[inline(never)]
    fn handle_fault(&mut self, fault: PathFault) {
        if let PathFault::Fatal(error) = fault {
            self.record_failure(error);
        } else {
            self.retire_path();
            self.base_mut().fault = Some(fault);
            self.base_mut().wake_worker();
        }
    }

    /// Removes `mr_handle`. If a transfer is using it, the connection fails first: on abort, NCCL
    /// deregisters and frees its buffers before it closes the comm.
    fn deregister_buffer(&mut self, mr_handle: MrHandle) -> Result<RegisteredBuffer> {
        if self.base_mut().memory.is_in_use(mr_handle)? {
            self.record_failure(error!(
                InvalidUsage,
                "memory was deregistered during a transfer, as in an abort"
            ));
        }
        self.base_mut().memory.remove(mr_handle)
    }

    /// Deregisters all memory while CUDA is still initialized. An exit handler that runs later can
    /// still use a connection that was idle.
    fn prepare_for_exit(&mut self) {
        if !self.is_idle() {
            _ = self.record_failure(error!(InvalidUsage, "the process is exiting")).mark_logged();
        }
        self.base_mut().flush_counters();
        self.base_mut().memory.deregister_all_mrs();
    }
}
