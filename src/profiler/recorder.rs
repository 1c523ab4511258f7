//! The event path: NCCL's events of one communicator, recorded in fixed memory.
//!
//! No event call allocates, takes a lock or makes a system call. Calls come from the application's
//! thread, CUDA's callback thread, the proxy thread and NCCL's profiler thread. Only the last two read
//! the clock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};

use rustix::time::{ClockId, clock_gettime};
use zerocopy::FromZeros;

use super::handle::{
    DETAIL, EventHandle, GENERATION, HandleKind, RECORDER_INDEX, SEQ, SEQUENCE_KIND,
};
use super::record::{
    HAS_INDEPENDENT_SEND, HAS_RUN, IS_GPU_OBSERVED, IS_LAUNCHED, OPEN_COUNT, RUNNING_COUNT, Record,
    add_to_field,
};
use crate::stats::operation::{Arguments, DataType, Function, Sequence};

/// The operations that each sequence keeps. CUDA queues about as many launches.
pub const RING_LEN: u64 = 1024;
/// Class `n` holds the sizes up to 2^`n` bytes, and the last one holds all larger sizes too.
pub const SIZE_CLASS_COUNT: usize = 40;
const SLOT_COUNT: usize = RECORDER_INDEX.max_value() as usize + 1;
/// Higher ranks are not reported as awaited.
const MAX_PEER_COUNT: usize = DETAIL.max_value() as usize;

/// A recorder is reused and never freed, so a late event call cannot reach freed memory.
static RECORDERS: [OnceLock<Box<Recorder>>; SLOT_COUNT] = [const { OnceLock::new() }; _];

/// The operations of one [`Sequence`].
#[derive(FromZeros)]
pub struct OperationRing {
    /// The number of the newest operation.
    pub last_seq: AtomicU64,
    /// By function and size class. Concurrent launches can lose a count.
    pub class_counts: [[AtomicU64; SIZE_CLASS_COUNT]; Function::ALL.len()],
    records: [Record; RING_LEN as usize],
}

/// A counter in a cache line of its own, since the proxy thread writes it for each step.
#[derive(FromZeros)]
#[repr(align(64))]
struct ProgressCounter(AtomicU64);

/// The fixed memory of one communicator.
#[derive(FromZeros)]
pub struct Recorder {
    /// The context of the communicator. After `finalize` its kind is not `Context`.
    context: AtomicU64,
    pid: AtomicU32,
    rank: AtomicU32,
    rank_count: AtomicU32,
    has_kernel_events: AtomicBool,
    progress: ProgressCounter,
    rings: [OperationRing; Sequence::ALL.len()],
    /// The running proxy operations for each peer: receives, and then sends.
    peer_counts: [[AtomicU16; MAX_PEER_COUNT]; 2],
}

/// The fields of a `ProxyOp` event.
pub struct ProxyOpEvent {
    /// The process that enqueued the operation.
    pub pid: u32,
    /// The rank that enqueued it.
    pub rank: u32,
    /// The remote rank.
    pub peer: u32,
    /// Whether it sends.
    pub is_send: bool,
}

#[inline(always)]
fn read_clock_ns() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Returns the size class of `size_bytes`.
#[inline(always)]
pub fn get_size_class(size_bytes: u64) -> usize {
    ((u64::BITS - size_bytes.saturating_sub(1).leading_zeros()) as usize).min(SIZE_CLASS_COUNT - 1)
}

impl OperationRing {
    /// Returns the entry that holds operation `seq`, if any does.
    #[inline(always)]
    pub fn get_record(&self, seq: u64) -> &Record {
        &self.records[(seq % RING_LEN) as usize]
    }

    fn clear(&self) {
        let last_seq = self.last_seq.swap(0, Relaxed);
        (1..=last_seq.min(RING_LEN)).for_each(|seq| self.get_record(seq).clear());
        self.class_counts.iter().flatten().for_each(|count| count.store(0, Relaxed));
    }
}

impl Recorder {
    /// Assigns a free recorder to a communicator. Returns `None` if there is none, or no memory.
    /// Calls of this and of [`Self::release_slot`] must be serialized.
    pub fn acquire_slot(
        rank: u32,
        rank_count: u32,
        has_kernel_events: bool,
    ) -> Option<&'static Self> {
        let is_free = |recorder: &Self| !recorder.context().is_kind(HandleKind::Context);
        let mut slots = RECORDERS.iter().enumerate();
        let (slot_index, cell) =
            slots.find(|(_, cell)| cell.get().is_none_or(|recorder| is_free(recorder)))?;
        if cell.get().is_none() {
            _ = cell.set(Self::new_box_zeroed().ok()?);
        }
        let recorder = cell.get()?;
        recorder.rings.iter().for_each(OperationRing::clear);
        for counts in &recorder.peer_counts {
            counts.iter().take(rank_count as usize).for_each(|count| count.store(0, Relaxed));
        }
        recorder.pid.store(std::process::id(), Relaxed);
        recorder.rank.store(rank, Relaxed);
        recorder.rank_count.store(rank_count, Relaxed);
        recorder.has_kernel_events.store(has_kernel_events, Relaxed);
        let context = EventHandle::default()
            .with_kind(HandleKind::Context)
            .with_field(RECORDER_INDEX, slot_index as u64)
            .with_field(GENERATION, recorder.context().get(GENERATION) + 1);
        recorder.context.store(context.0, Release);
        Some(recorder)
    }

    /// Invalidates every handle of the communicator, and frees the recorder for another.
    pub fn release_slot(&self) {
        self.context.store(GENERATION.set(0, self.context().get(GENERATION)), Release);
    }

    /// Returns the recorder of the communicator that `handle` belongs to, if that is open.
    #[inline(always)]
    pub fn find_by_handle(handle: EventHandle) -> Option<&'static Self> {
        let recorder = RECORDERS.get(handle.get(RECORDER_INDEX) as usize)?.get()?;
        (recorder.context() == handle.to_context()).then_some(recorder)
    }

    /// The value that `init` returns to NCCL.
    #[inline(always)]
    pub fn context(&self) -> EventHandle {
        EventHandle(self.context.load(Acquire))
    }

    /// Returns the operations of `sequence`.
    pub fn get_ring(&self, sequence: Sequence) -> &OperationRing {
        &self.rings[sequence as usize]
    }

    /// A value that changes with each network or kernel event that is progress.
    pub fn progress_count(&self) -> u64 {
        self.progress.0.load(Relaxed)
    }

    /// Returns the peers of the running sends or receives.
    pub fn iter_peers(&self, is_send: bool) -> impl Iterator<Item = u32> {
        let counts =
            (0..self.rank_count.load(Relaxed)).zip(&self.peer_counts[usize::from(is_send)]);
        counts.filter(|(_, count)| count.load(Relaxed) > 0).map(|(peer, _)| peer)
    }

    /// Two threads can race here, which still changes the value.
    #[inline(always)]
    fn record_progress(&self) {
        self.progress.0.store(self.progress_count().wrapping_add(1), Relaxed);
    }

    #[inline(always)]
    fn get_record(&self, handle: EventHandle) -> Option<&Record> {
        Some(self.rings.get(handle.get(SEQUENCE_KIND) as usize)?.get_record(handle.get(SEQ)))
    }

    /// Updates the status of the operation of `handle`. Returns its record and its previous status.
    #[inline(always)]
    fn update_status(
        &self,
        handle: EventHandle,
        update: impl Fn(u64) -> u64,
    ) -> Option<(&Record, u64)> {
        let record = self.get_record(handle)?;
        Some((record, record.update_status(handle.get(SEQ), update)?))
    }

    #[inline(always)]
    fn add_operation(&self, sequence: Sequence, arguments: Arguments, status: u64) -> EventHandle {
        let Arguments { function, data_type, count, .. } = arguments;
        let ring = self.get_ring(sequence);
        let size_bytes =
            function.compute_size_bytes(count, data_type, self.rank_count.load(Relaxed));
        let class_count = &ring.class_counts[function as usize][get_size_class(size_bytes)];
        class_count.store(class_count.load(Relaxed) + 1, Relaxed);
        let seq = ring.last_seq.fetch_add(1, Relaxed) + 1;
        ring.get_record(seq).write_operation(seq, arguments, status);
        let handle = self.context().with_kind(HandleKind::Operation);
        handle.with_field(SEQUENCE_KIND, sequence as u64).with_field(SEQ, seq)
    }

    #[inline(always)]
    fn set_launch_flags(&self, status: u64, has_independent_send: bool) -> u64 {
        let has_kernel_events = self.has_kernel_events.load(Relaxed);
        let status = IS_GPU_OBSERVED.set(IS_LAUNCHED.set(status, 1), has_kernel_events.into());
        HAS_INDEPENDENT_SEND.set(status, (has_independent_send && !has_kernel_events).into())
    }

    /// Handles a `CollApi` event. A captured call counts only when it is replayed.
    #[inline(always)]
    pub fn record_call(&self, arguments: Arguments, is_captured: bool) -> EventHandle {
        if is_captured {
            let handle = self.context().with_kind(HandleKind::CapturedCall);
            return handle.with_field(DETAIL, arguments.data_type as u64);
        }
        self.add_operation(Sequence::Call, arguments, 0)
    }

    /// Handles a `Coll` event. `read_arguments` is called only if `parent` is not an eager call.
    #[inline(always)]
    pub fn record_launch(
        &self,
        parent: EventHandle,
        has_independent_send: bool,
        read_arguments: impl FnOnce() -> Arguments,
    ) -> EventHandle {
        let is_own_parent = parent.to_context() == self.context();
        if is_own_parent && parent.is_kind(HandleKind::Operation) {
            self.update_status(parent, |status| {
                self.set_launch_flags(status, has_independent_send)
            });
            return parent;
        }
        let mut arguments = read_arguments();
        // NCCL has converted the elements to bytes by now.
        if is_own_parent
            && parent.is_kind(HandleKind::CapturedCall)
            && arguments.function.is_untyped()
        {
            arguments.data_type = DataType::from_index(parent.get(DETAIL) as usize);
            arguments.count /= arguments.data_type.size_bytes();
        }
        self.add_operation(
            Sequence::Launch,
            arguments,
            self.set_launch_flags(0, has_independent_send),
        )
    }

    /// Handles a `P2p` event.
    #[inline(always)]
    pub fn record_p2p(&self, arguments: Arguments) -> EventHandle {
        self.add_operation(Sequence::P2p, arguments, self.set_launch_flags(0, false))
    }

    /// Whether `parent` is an operation of this communicator.
    #[inline(always)]
    fn is_own_operation(&self, parent: EventHandle) -> bool {
        parent.is_kind(HandleKind::Operation) && parent.to_context() == self.context()
    }

    /// Handles the start of a `ProxyOp` event, which comes when the operation is queued. Under PXN
    /// the context and `parent` are another process's, and can equal this one's. Processes in
    /// different containers can have the same pid, so the rank is compared too.
    #[inline(always)]
    pub fn start_proxy_op(&self, parent: EventHandle, event: ProxyOpEvent) -> EventHandle {
        let is_local = event.pid == self.pid.load(Relaxed) && event.rank == self.rank.load(Relaxed);
        if !is_local || !self.is_own_operation(parent) {
            return EventHandle::default();
        }
        self.update_status(parent, |status| add_to_field(status, OPEN_COUNT, 1));
        let kind = if event.is_send { HandleKind::ProxySend } else { HandleKind::ProxyRecv };
        parent.with_kind(kind).with_field(DETAIL, u64::from(event.peer).min(DETAIL.max_value()))
    }

    /// Only the proxy thread writes these counts.
    #[inline(always)]
    fn add_peer_count(&self, proxy_op: EventHandle, delta: i16) {
        let counts = &self.peer_counts[usize::from(proxy_op.is_kind(HandleKind::ProxySend))];
        if let Some(count) = counts.get(proxy_op.get(DETAIL) as usize) {
            count.store(count.load(Relaxed).saturating_add_signed(delta), Relaxed);
        }
    }

    /// Counts a child event of `handle` as running, and adds `open_delta` to the open ones.
    #[inline(always)]
    fn start_child_event(&self, handle: EventHandle, open_delta: i64) -> Option<&Record> {
        self.record_progress();
        let (record, previous_status) = self.update_status(handle, |status| {
            let status = add_to_field(status, OPEN_COUNT, open_delta);
            HAS_RUN.set(add_to_field(status, RUNNING_COUNT, 1), 1)
        })?;
        if HAS_RUN.get(previous_status) == 0 {
            record.start_ns.store(read_clock_ns(), Relaxed);
        }
        Some(record)
    }

    #[inline(always)]
    fn stop_child_event(&self, handle: EventHandle) {
        self.record_progress();
        let decrement_counts =
            |status| add_to_field(add_to_field(status, OPEN_COUNT, -1), RUNNING_COUNT, -1);
        if let Some((record, previous_status)) = self.update_status(handle, decrement_counts)
            && OPEN_COUNT.get(previous_status) == 1
        {
            let now_ns = read_clock_ns();
            if HAS_INDEPENDENT_SEND.get(previous_status) == 1 {
                record.gpu_end_ns.store(now_ns, Relaxed);
            }
            record.end_ns.store(now_ns, Release);
        }
    }

    /// Handles `ProxyOpInProgress`, which comes when the operation is first on its connection.
    #[inline(always)]
    pub fn run_proxy_op(&self, proxy_op: EventHandle) {
        self.add_peer_count(proxy_op, 1);
        self.start_child_event(proxy_op, 0);
    }

    /// Handles the stop of a `ProxyOp` event.
    #[inline(always)]
    pub fn stop_proxy_op(&self, proxy_op: EventHandle) {
        self.add_peer_count(proxy_op, -1);
        self.stop_child_event(proxy_op);
    }

    /// Handles the start of a `ProxyStep` event. Only a step that shows the GPU's arrival gets a
    /// handle, so NCCL makes no further call for the others.
    #[inline(always)]
    pub fn start_step(&self, proxy_op: EventHandle, step: i32) -> EventHandle {
        self.record_progress();
        let indicates_gpu_start = step == 0
            && proxy_op.is_kind(HandleKind::ProxySend)
            && self
                .get_record(proxy_op)
                .and_then(|record| record.load_status(proxy_op.get(SEQ)))
                .is_some_and(|status| HAS_INDEPENDENT_SEND.get(status) == 1);
        if !indicates_gpu_start {
            return EventHandle::default();
        }
        self.update_status(proxy_op, |status| IS_GPU_OBSERVED.set(status, 1));
        proxy_op.with_kind(HandleKind::FirstStep)
    }

    /// Handles `SendPeerWait`: the GPU has produced the step's data. NCCL repeats it before each
    /// attempt to send, so it is not progress.
    #[inline(always)]
    pub fn record_gpu_data(&self, step: EventHandle) {
        if let Some(record) = self.get_record(step)
            && record.gpu_start_ns.load(Relaxed) == 0
            && record.load_status(step.get(SEQ)).is_some()
        {
            record.gpu_start_ns.store(read_clock_ns(), Relaxed);
        }
    }

    /// Handles the start of a `KernelCh` event, at `gpu_time_ns`.
    #[inline(always)]
    pub fn start_kernel(&self, parent: EventHandle, gpu_time_ns: u64) -> EventHandle {
        // RAS can turn on events that were not requested, whose times would mix two clocks.
        if !self.has_kernel_events.load(Relaxed) || !self.is_own_operation(parent) {
            return EventHandle::default();
        }
        if let Some(record) = self.start_child_event(parent, 1)
            && !(1..=gpu_time_ns).contains(&record.gpu_start_ns.load(Relaxed))
        {
            record.gpu_start_ns.store(gpu_time_ns.max(1), Relaxed);
        }
        parent.with_kind(HandleKind::Kernel)
    }

    /// Handles `KernelChStop`, at `gpu_time_ns`.
    #[inline(always)]
    pub fn stop_kernel(&self, kernel: EventHandle, gpu_time_ns: u64) {
        if let Some(record) = self.get_record(kernel)
            && record.load_status(kernel.get(SEQ)).is_some()
        {
            record.gpu_end_ns.fetch_max(gpu_time_ns, Relaxed);
        }
        self.stop_child_event(kernel);
    }
}
