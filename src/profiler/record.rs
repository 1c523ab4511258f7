//! One entry of a ring of operations, which NCCL's threads update without a lock.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use zerocopy::FromZeros;

use super::handle::{BitField, SEQ};
use crate::stats::operation::{Arguments, DataType, Function, Stage};

// The fields of a status word. It holds `SEQ` too, so that an update for an operation that has been
// overwritten fails instead of changing the counts of its successor.
/// The proxy operations and kernel channels that have started and not stopped.
pub const OPEN_COUNT: BitField = SEQ.append_field(14);
/// Those of them that are in progress. Only NCCL's net transport reports progress or a stop, so the
/// proxy operations of CollNet and of the copy-engine transports stay open and never run.
pub const RUNNING_COUNT: BitField = OPEN_COUNT.append_field(14);
const IS_VALID: BitField = RUNNING_COUNT.append_field(1);
/// NCCL has launched the operation.
pub const IS_LAUNCHED: BitField = IS_VALID.append_field(1);
/// Its first network send depends on no other rank.
pub const HAS_INDEPENDENT_SEND: BitField = IS_LAUNCHED.append_field(1);
/// An event will come when the GPU reaches its kernel.
pub const IS_GPU_OBSERVED: BitField = HAS_INDEPENDENT_SEND.append_field(1);
/// A proxy operation or kernel channel has been in progress.
pub const HAS_RUN: BitField = IS_GPU_OBSERVED.append_field(1);
/// The sampler has taken its duration.
pub const IS_SAMPLED: BitField = HAS_RUN.append_field(1);

const ROOT: BitField = BitField::new(32);
const FUNCTION: BitField = ROOT.append_field(3);
const DATA_TYPE: BitField = FUNCTION.append_field(4);

/// One operation. Times are in nanoseconds, and 0 until they are known.
#[derive(FromZeros)]
#[repr(align(64))]
pub struct Record {
    status: AtomicU64,
    packed_arguments: AtomicU64,
    element_count: AtomicU64,
    /// The host's time at the first progress.
    pub start_ns: AtomicU64,
    /// The host's time at the last stop.
    pub end_ns: AtomicU64,
    /// When the GPU arrived: by its own clock with kernel events, and else by the host's.
    pub gpu_start_ns: AtomicU64,
    /// The GPU's time at the end of the last kernel channel.
    pub gpu_end_ns: AtomicU64,
}

/// A consistent copy of a [`Record`].
pub struct RecordCopy {
    status: u64,
    /// What was called.
    pub arguments: Arguments,
    /// From the first progress to the last stop, if both have happened.
    pub host_duration_ns: Option<u64>,
    /// From the GPU's arrival to the end, if both have been seen.
    pub gpu_duration_ns: Option<u64>,
    /// Whether the GPU has arrived, if events show that.
    pub has_gpu_started: Option<bool>,
}

#[inline(always)]
fn holds_operation(status: u64, seq: u64) -> bool {
    IS_VALID.get(status) == 1 && SEQ.get(status) == SEQ.get(seq)
}

/// Returns `status` with `delta` added to `field`, saturating.
#[inline(always)]
pub fn add_to_field(status: u64, field: BitField, delta: i64) -> u64 {
    field.set(status, field.get(status).saturating_add_signed(delta).min(field.max_value()))
}

impl Record {
    /// Stores operation `seq` with the flags of `status`, unless the previous one is still running.
    /// That one is kept, since a host can enqueue more than a ring's length behind a stalled operation.
    #[inline(always)]
    pub fn write_operation(&self, seq: u64, arguments: Arguments, status: u64) {
        if RUNNING_COUNT.get(self.status.load(Relaxed)) != 0 {
            return;
        }
        self.clear();
        fence(Release);
        let packed_arguments = FUNCTION.set(arguments.root.into(), arguments.function as u64);
        self.packed_arguments
            .store(DATA_TYPE.set(packed_arguments, arguments.data_type as u64), Relaxed);
        self.element_count.store(arguments.count, Relaxed);
        for timestamp_ns in [&self.start_ns, &self.end_ns, &self.gpu_start_ns, &self.gpu_end_ns] {
            timestamp_ns.store(0, Relaxed);
        }
        self.status.store(IS_VALID.set(SEQ.set(status, seq), 1), Release);
    }

    /// Makes the record hold no operation.
    #[inline(always)]
    pub fn clear(&self) {
        self.status.store(0, Relaxed);
    }

    /// Returns the status word, if the record holds operation `seq`.
    #[inline(always)]
    pub fn load_status(&self, seq: u64) -> Option<u64> {
        Some(self.status.load(Acquire)).filter(|status| holds_operation(*status, seq))
    }

    /// Applies `update` to the status word, and returns the previous one, if the record holds `seq`.
    #[inline(always)]
    pub fn update_status(&self, seq: u64, update: impl Fn(u64) -> u64) -> Option<u64> {
        let try_update = |status| holds_operation(status, seq).then(|| update(status));
        self.status.fetch_update(AcqRel, Acquire, try_update).ok()
    }

    /// Returns the number and a copy of the operation that the record holds. That is `max_seq`, or an
    /// earlier one that was kept. Returns `None` for a later one, or if it changed during the read.
    pub fn read_newest_operation(&self, max_seq: u64) -> Option<(u64, RecordCopy)> {
        let distance = SEQ.get(max_seq.wrapping_sub(SEQ.get(self.status.load(Relaxed))));
        let seq = max_seq.checked_sub(distance).filter(|_| distance <= SEQ.max_value() / 2)?;
        let status = self.load_status(seq)?;
        let [packed_arguments, count, start_ns, end_ns, gpu_start_ns, gpu_end_ns] = [
            &self.packed_arguments,
            &self.element_count,
            &self.start_ns,
            &self.end_ns,
            &self.gpu_start_ns,
            &self.gpu_end_ns,
        ]
        .map(|field| field.load(Relaxed));
        fence(Acquire);
        self.load_status(seq)?;
        let compute_duration =
            |start_ns: u64, end_ns: u64| end_ns.checked_sub(start_ns).filter(|_| start_ns != 0);
        let copy = RecordCopy {
            status,
            arguments: Arguments {
                function: Function::ALL[FUNCTION.get(packed_arguments) as usize],
                data_type: DataType::from_index(DATA_TYPE.get(packed_arguments) as usize),
                count,
                root: ROOT.get(packed_arguments) as u32,
            },
            host_duration_ns: compute_duration(start_ns, end_ns),
            gpu_duration_ns: compute_duration(gpu_start_ns, gpu_end_ns),
            has_gpu_started: (IS_GPU_OBSERVED.get(status) == 1).then_some(gpu_start_ns != 0),
        };
        Some((seq, copy))
    }
}

impl RecordCopy {
    /// The last stage that events have shown.
    pub fn stage(&self) -> Stage {
        if RUNNING_COUNT.get(self.status) > 0 {
            Stage::Running
        } else if HAS_RUN.get(self.status) == 1 && OPEN_COUNT.get(self.status) == 0 {
            Stage::Finished
        } else if IS_LAUNCHED.get(self.status) == 1 {
            Stage::Launched
        } else {
            Stage::Called
        }
    }

    /// Whether [`IS_SAMPLED`] is set.
    pub fn is_sampled(&self) -> bool {
        IS_SAMPLED.get(self.status) == 1
    }
}
