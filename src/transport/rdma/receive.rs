//! The receiver's end of an RDMA path. It posts a CTS for each buffer, and completes the buffer
//! when the immediate data of its message arrives.

#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::control_buffer::{CTS_BYTES, ControlBuffer};
use super::imm_data::ImmData;
use super::qp_set::{AnyQps, QpEvent, QpLayout, QpSet, SingleQp};
use crate::transport::fault::PathFault;
use crate::transport::path::{Path, PathInfo, RecvCallback, RecvDescriptor, RecvPath};
use crate::wire::cts::MAX_INFLIGHT;

/// CTS messages must arrive in order, so they all use one QP.
const CTS_QP_INDEX: usize = 0;
/// A refill posts this many more receive WRs than the outstanding CTS messages need.
const RECV_WR_REFILL_COUNT: u32 = 32;
/// NCCL posts at most this many receives in a burst.
const MAX_PENDING_CTS: u32 = 8;
/// No CTS is deferred after a larger message: throughput then depends on how many the sender has.
const SMALL_MESSAGE_BYTES: usize = 16 << 10;

/// Implements [`RecvPath`] over connected QPs.
pub struct RdmaRecvPath<L = AnyQps> {
    qp_set: QpSet,
    /// The number of CTS messages written to the local FIFO. Like the other counts, it wraps.
    cts_written_count: u32,
    /// The number of them posted to the sender.
    cts_posted_count: u32,
    /// The FIFO position of the first CTS whose immediate data might find no receive WR.
    recv_wr_limit: u32,
    tracker: RecvTracker,
    layout: PhantomData<L>,
}

/// Turns immediate data into completed messages.
struct RecvTracker {
    received_count: u32,
    last_message_bytes: usize,
    /// For each slot, the number of stripes of its message that have arrived.
    received_stripe_counts: Box<[u8; MAX_INFLIGHT]>,
}

/// Returns the path over `qp_set`, specialized for its number of QPs. `qp_set` is as for
/// [`RdmaRecvPath::new`].
pub fn create_recv_path(qp_set: QpSet) -> Box<dyn RecvPath> {
    match qp_set.qp_count() {
        1 => Box::new(RdmaRecvPath::<SingleQp>::with_layout(qp_set)),
        _ => Box::new(RdmaRecvPath::new(qp_set)),
    }
}

impl RdmaRecvPath {
    /// `qp_set` must come from [`QpSet::create_responder`].
    pub fn new(qp_set: QpSet) -> Self {
        Self::with_layout(qp_set)
    }
}

impl<L: QpLayout> RdmaRecvPath<L> {
    fn with_layout(qp_set: QpSet) -> Self {
        let tracker = RecvTracker {
            received_count: 0,
            last_message_bytes: usize::MAX,
            received_stripe_counts: Box::new([0; _]),
        };
        Self {
            qp_set,
            cts_written_count: 0,
            cts_posted_count: 0,
            recv_wr_limit: 0,
            tracker,
            layout: PhantomData,
        }
    }

    /// As [`RecvPath::poll`], with `on_complete` inlined.
    #[inline(always)]
    pub fn poll_completions(
        &mut self,
        mut on_complete: impl FnMut(u8, usize),
    ) -> Result<(), PathFault> {
        self.qp_set.poll::<L>(
            #[inline(always)]
            |control_buffer, event| {
                self.tracker.handle_event(control_buffer, event, &mut on_complete)
            },
        )?;
        let can_defer = self.pending_cts_count() == 0
            || (self.pending_cts_count() < self.outstanding_cts_count().min(MAX_PENDING_CTS)
                && self.tracker.last_message_bytes <= SMALL_MESSAGE_BYTES);
        if can_defer { Ok(()) } else { self.post_cts() }
    }

    /// The number of CTS messages that are written but not posted.
    fn pending_cts_count(&self) -> u32 {
        self.cts_written_count.wrapping_sub(self.cts_posted_count)
    }

    /// The number of posted CTS messages whose data has not arrived.
    fn outstanding_cts_count(&self) -> u32 {
        self.cts_posted_count.wrapping_sub(self.tracker.received_count)
    }

    /// Posts the pending CTS messages to the sender's FIFO, like NCCL's `ncclIbPostFifo`. It takes
    /// one RDMA write unless the FIFO wraps.
    #[inline(never)]
    fn post_cts(&mut self) -> Result<(), PathFault> {
        if self.cts_written_count.wrapping_sub(self.recv_wr_limit) as i32 > 0 {
            let incomplete_count = self.cts_written_count.wrapping_sub(self.tracker.received_count);
            let recv_wr_count =
                incomplete_count.saturating_add(RECV_WR_REFILL_COUNT).min(MAX_INFLIGHT as u32);
            self.qp_set.post_recvs(recv_wr_count as usize)?;
            self.recv_wr_limit = self.tracker.received_count.wrapping_add(recv_wr_count);
        }
        while self.pending_cts_count() > 0 && self.qp_set.count_free_send_slots(CTS_QP_INDEX) > 0 {
            let slot_count_until_wrap =
                MAX_INFLIGHT - self.cts_posted_count as usize % MAX_INFLIGHT;
            let cts_count = (self.pending_cts_count() as usize).min(slot_count_until_wrap);
            let offset = ControlBuffer::get_cts_offset(self.cts_posted_count);
            self.qp_set.write_control_buffer::<L>(
                CTS_QP_INDEX,
                offset,
                cts_count * CTS_BYTES,
                false,
            )?;
            self.cts_posted_count = self.cts_posted_count.wrapping_add(cts_count as u32);
        }
        Ok(())
    }
}

impl RecvTracker {
    #[inline(always)]
    fn handle_event(
        &mut self,
        control_buffer: &ControlBuffer,
        event: QpEvent,
        on_complete: &mut (impl FnMut(u8, usize) + ?Sized),
    ) {
        let QpEvent::RecvImm(imm_data) = event else { return };
        let (slot_index, message_bytes) = match ImmData::from_bits(imm_data) {
            ImmData::Whole { slot_index, message_bytes } => (slot_index, message_bytes),
            ImmData::Stripe { slot_index, stripe_count } => {
                let received_stripe_count =
                    &mut self.received_stripe_counts[usize::from(slot_index)];
                *received_stripe_count += 1;
                if *received_stripe_count < stripe_count {
                    return;
                }
                *received_stripe_count = 0;
                (
                    slot_index,
                    control_buffer.get_size_slot(slot_index).load(Ordering::Acquire) as usize,
                )
            }
        };
        self.received_count = self.received_count.wrapping_add(1);
        self.last_message_bytes = message_bytes;
        (*on_complete)(slot_index, message_bytes);
    }
}

impl<L: QpLayout> Path for RdmaRecvPath<L> {
    fn path_info(&self) -> &PathInfo {
        &self.qp_set.path_info
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }

    fn describe_path(&self) -> String {
        self.qp_set.describe_path(false)
    }

    fn check_health(
        &mut self,
        now: Instant,
        should_probe_peer: bool,
    ) -> Result<Duration, PathFault> {
        self.qp_set.check_health(now, should_probe_peer)
    }
}

/// A doorbell costs more than the rest of a receive, so CTS messages are posted in batches. One is
/// deferred only while the sender has another, and so only while NCCL has a receive to poll.
impl<L: QpLayout> RecvPath for RdmaRecvPath<L> {
    #[inline(always)]
    unsafe fn post_recv(&mut self, buffers: &[RecvDescriptor]) -> Result<(), PathFault> {
        let rail_count = L::fold_count(self.qp_set.rail_count());
        for buffer in buffers {
            let slot = self.qp_set.control_buffer.get_cts_slot(self.cts_written_count);
            self.qp_set.cts_codec.encode_cts(self.cts_written_count, &buffer.cts, rail_count, slot);
            self.cts_written_count = self.cts_written_count.wrapping_add(1);
        }
        if self.outstanding_cts_count() == 0 || self.pending_cts_count() >= MAX_PENDING_CTS {
            self.post_cts()
        } else {
            Ok(())
        }
    }

    fn poll(&mut self, on_complete: RecvCallback<'_>) -> Result<(), PathFault> {
        self.poll_completions(on_complete)
    }

    fn drain_completions(&mut self, on_complete: RecvCallback<'_>) {
        self.qp_set.drain_cqs(|control_buffer, event| {
            self.tracker.handle_event(control_buffer, event, on_complete)
        });
    }

    fn fence_writes(&mut self, on_complete: RecvCallback<'_>) {
        self.qp_set.fence_qps(|control_buffer, event| {
            self.tracker.handle_event(control_buffer, event, on_complete)
        });
    }
}
