//! The sender's end of an RDMA path. It writes each message into the buffer that its CTS names.

#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::control_buffer::ControlBuffer;
use super::imm_data::ImmData;
use super::qp_set::{AnyQps, QpEvent, QpLayout, QpSet, SendKind, SingleQp, WrId};
use super::rail_weights::RailWeights;
use crate::sys::address_range::AddressRange;
use crate::sys::buffer::{LL128_LINE_BYTES, WORD_BYTES};
use crate::sys::verbs::{Opcode, RemoteAddress, SendData, SendWr, Sge};
use crate::transport::fault::PathFault;
use crate::transport::path::{Path, PathInfo, SendDescriptor, SendPath};
use crate::wire::cts::{Cts, MAX_INFLIGHT};

/// A smaller stripe would spend more time on its CQEs than it saves on the wire.
const MIN_STRIPE_BYTES: usize = 8 << 10;
/// A stripe is written in signaled segments, so that a slow path can be told from a failed one.
const MIN_SEGMENT_BYTES: usize = 1 << 20;
const MAX_SEGMENTS: usize = 32;
const _: () = assert!(MIN_SEGMENT_BYTES <= ImmData::MAX_WHOLE_BYTES);
/// The stripes of a smaller message measure their rails' latency more than their throughput.
const MIN_WEIGHT_SAMPLE_BYTES: usize = 128 << 10;

/// Implements [`SendPath`] over connected QPs.
pub struct RdmaSendPath<L = AnyQps> {
    qp_set: QpSet,
    /// The FIFO position of the next CTS.
    cts_read_count: u32,
    next_qp_index: usize,
    /// The maximum number of QPs that one message uses.
    max_stripe_count: usize,
    /// A larger message sends its immediate data in a separate WR, since adaptive routing applies
    /// only to plain RDMA writes.
    ar_threshold_bytes: usize,
    /// For each striped message in flight, the number of stripes that have not completed.
    unacked_stripe_counts: Box<[u8; MAX_INFLIGHT]>,
    rail_weights: RailWeights,
    layout: PhantomData<L>,
}

/// Returns the path over `qp_set`, specialized for its number of QPs. `qp_set` is as for
/// [`RdmaSendPath::new`].
pub fn create_send_path(qp_set: QpSet) -> Box<dyn SendPath> {
    match qp_set.qp_count() {
        1 => Box::new(RdmaSendPath::<SingleQp>::with_layout(qp_set)),
        _ => Box::new(RdmaSendPath::new(qp_set)),
    }
}

impl RdmaSendPath {
    /// `qp_set` must come from [`QpSet::create_initiator`], and be connected.
    pub fn new(qp_set: QpSet) -> Self {
        Self::with_layout(qp_set)
    }
}

impl<L: QpLayout> RdmaSendPath<L> {
    fn with_layout(qp_set: QpSet) -> Self {
        let config = qp_set.config;
        let max_stripe_count =
            if config.splits_data_on_qps { qp_set.qp_count() } else { qp_set.rail_count() };
        let ar_threshold_bytes = if qp_set.iter_ports().all(|port| port.has_adaptive_routing()) {
            config.ar_threshold_bytes.min(MIN_SEGMENT_BYTES)
        } else {
            MIN_SEGMENT_BYTES
        };
        Self {
            cts_read_count: 0,
            next_qp_index: 0,
            max_stripe_count,
            ar_threshold_bytes,
            unacked_stripe_counts: Box::new([0; _]),
            rail_weights: RailWeights::new(qp_set.rail_count()),
            qp_set,
            layout: PhantomData,
        }
    }

    /// Returns what [`SendPath::poll_cts`] would, and leaves it in the FIFO.
    #[inline(always)]
    pub fn peek_cts(&self) -> Option<Cts> {
        let slot = self.qp_set.control_buffer.get_cts_slot(self.cts_read_count);
        let rail_count = L::fold_count(self.qp_set.rail_count());
        self.qp_set.cts_codec.decode_cts(self.cts_read_count, rail_count, slot)
    }

    /// Removes the CTS that [`Self::peek_cts`] has returned.
    #[inline(always)]
    pub fn consume_cts(&mut self) {
        self.cts_read_count = self.cts_read_count.wrapping_add(1);
    }

    /// Whether a message of `size_bytes` is neither striped nor written in segments.
    #[inline(always)]
    pub fn is_whole_message(&self, size_bytes: usize) -> bool {
        size_bytes <= MIN_SEGMENT_BYTES
            && (size_bytes < 2 * MIN_STRIPE_BYTES || L::fold_count(self.max_stripe_count) == 1)
    }

    /// As [`SendPath::poll`], with `on_complete` inlined.
    #[inline(always)]
    pub fn poll_completions(&mut self, mut on_complete: impl FnMut(u32)) -> Result<(), PathFault> {
        let (rail_count, mut completed_rail_mask) = (L::fold_count(self.qp_set.rail_count()), 0);
        self.qp_set.poll::<L>(
            #[inline(always)]
            |_, event| {
                let QpEvent::SendCompleted(wr_id) = event else { return };
                if !wr_id.has_kind(SendKind::Whole) {
                    let is_weight_sample = wr_id.has_kind(SendKind::LargeStripe);
                    completed_rail_mask |=
                        u8::from(is_weight_sample) << (wr_id.qp_index() % rail_count);
                    let unacked_stripe_count =
                        &mut self.unacked_stripe_counts[wr_id.seq() as usize % MAX_INFLIGHT];
                    *unacked_stripe_count -= 1;
                    if *unacked_stripe_count > 0 {
                        return;
                    }
                }
                on_complete(wr_id.seq());
            },
        )?;
        if !L::IS_SINGLE_QP && completed_rail_mask != 0 {
            self.rail_weights.record_completions(completed_rail_mask, self.qp_set.busy_rail_mask());
        }
        Ok(())
    }

    /// Returns QP indices in round-robin order.
    #[inline(always)]
    fn select_next_qp(&mut self) -> usize {
        if L::IS_SINGLE_QP {
            return 0;
        }
        let qp_index = self.next_qp_index;
        self.next_qp_index = if qp_index + 1 == self.qp_set.qp_count() { 0 } else { qp_index + 1 };
        qp_index
    }

    /// Makes an unsignaled RDMA write of `range`, which lies within `message.buffer`.
    #[inline(always)]
    fn make_write_wr(
        &self,
        qp_index: usize,
        message: &SendDescriptor,
        range: AddressRange,
    ) -> SendWr {
        let rail_index = L::fold_index(self.qp_set.get_rail_index(qp_index));
        let remote_start =
            RemoteAddress { address: message.cts.address, rkey: message.cts.rkeys[rail_index] };
        SendWr {
            opcode: Opcode::Write,
            local_data: SendData::Registered(Sge { range, lkey: message.lkeys[rail_index] }),
            remote_address: remote_start.add_offset(range.start() - message.buffer.start()),
            wr_id: None,
        }
    }

    /// Posts `message`, for whose size [`Self::is_whole_message`] must hold, on one QP.
    ///
    /// # Safety
    /// As for [`SendPath::post_send`].
    #[inline(always)]
    pub unsafe fn post_whole_message(&mut self, message: &SendDescriptor) -> Result<(), PathFault> {
        let (qp_index, range) = (self.select_next_qp(), message.buffer);
        let imm_data =
            ImmData::Whole { slot_index: message.cts.seq as u8, message_bytes: range.len() };
        let mut data_wr = self.make_write_wr(qp_index, message, range);
        if range.is_empty() {
            // An empty receive has no MR, and some HCAs check the rkey even of an empty write.
            data_wr.remote_address = self.qp_set.get_remote_control_buffer(qp_index);
        } else if message.is_host_memory && self.qp_set.fits_inline(qp_index, range.len()) {
            data_wr.local_data = SendData::Inline(range);
        }
        let imm_wr = SendWr {
            opcode: Opcode::WriteWithImm(imm_data.to_bits()),
            wr_id: Some(WrId::for_message(SendKind::Whole, message.seq).0),
            ..data_wr
        };
        if range.len() <= self.ar_threshold_bytes {
            // SAFETY: only host memory is inline, and the caller guarantees that it is valid.
            return unsafe { self.qp_set.post_send::<1>(qp_index, &mut [imm_wr]) };
        }
        let imm_wr = SendWr { local_data: SendData::Registered(Sge::default()), ..imm_wr };
        // SAFETY: as above.
        unsafe { self.qp_set.post_send::<2>(qp_index, &mut [data_wr, imm_wr]) }
    }

    /// Splits `message` over consecutive QPs, in proportion to their rails' weights.
    #[inline(never)]
    fn post_stripes(&mut self, message: &SendDescriptor) -> Result<(), PathFault> {
        let (size_bytes, slot_index) = (message.buffer.len(), message.cts.seq as u8);
        let stripe_count = (size_bytes / MIN_STRIPE_BYTES).clamp(1, self.max_stripe_count);
        let kind = if size_bytes < MIN_WEIGHT_SAMPLE_BYTES {
            SendKind::Stripe
        } else {
            SendKind::LargeStripe
        };
        let wr_id = Some(WrId::for_message(kind, message.seq).0);
        self.unacked_stripe_counts[message.seq as usize % MAX_INFLIGHT] = stripe_count as u8;
        self.qp_set
            .control_buffer
            .get_size_slot(slot_index)
            .store(size_bytes as u64, Ordering::Relaxed);
        let imm_data = ImmData::Stripe { slot_index, stripe_count: stripe_count as u8 };
        let qp_indices = (self.next_qp_index..).map(|index| index % self.qp_set.qp_count());
        let mut remaining_weight: usize =
            qp_indices.take(stripe_count).map(|qp_index| self.get_qp_weight(qp_index)).sum();
        let mut remaining_buffer = message.buffer;
        for _ in 0..stripe_count {
            let qp_index = self.select_next_qp();
            let weight = self.get_qp_weight(qp_index);
            // LL128 requires that no 128-byte line is split between WRs.
            let stripe_bytes = (remaining_buffer.len() * weight)
                .div_ceil(remaining_weight)
                .next_multiple_of(LL128_LINE_BYTES);
            let stripe = remaining_buffer.get_subrange(0, stripe_bytes);
            remaining_buffer = remaining_buffer.get_subrange(stripe_bytes, usize::MAX);
            remaining_weight -= weight;
            let segment_bytes = stripe_bytes
                .div_ceil(MAX_SEGMENTS)
                .next_multiple_of(LL128_LINE_BYTES)
                .max(MIN_SEGMENT_BYTES);
            let mut wrs = ArrayVec::<_, { MAX_SEGMENTS + 1 }>::new();
            for offset in (0..stripe.len()).step_by(segment_bytes) {
                let is_signaled = offset + segment_bytes < stripe.len();
                wrs.push(SendWr {
                    wr_id: is_signaled.then_some(WrId::NO_MESSAGE.0),
                    ..self.make_write_wr(
                        qp_index,
                        message,
                        stripe.get_subrange(offset, segment_bytes),
                    )
                });
            }
            let size_offset = ControlBuffer::get_size_offset(slot_index);
            wrs.push(SendWr {
                opcode: Opcode::WriteWithImm(imm_data.to_bits()),
                wr_id,
                ..self.qp_set.make_control_write_wr::<L>(qp_index, size_offset, WORD_BYTES)
            });
            // SAFETY: only the size can be inline, and it is in the control buffer.
            unsafe { self.qp_set.post_send::<{ MAX_SEGMENTS + 1 }>(qp_index, &mut wrs) }?;
        }
        Ok(())
    }

    fn get_qp_weight(&self, qp_index: usize) -> usize {
        self.rail_weights.get_weight(self.qp_set.get_rail_index(qp_index))
    }
}

impl<L: QpLayout> Path for RdmaSendPath<L> {
    fn path_info(&self) -> &PathInfo {
        &self.qp_set.path_info
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }

    fn describe_path(&self) -> String {
        self.qp_set.describe_path(true)
    }

    fn check_health(
        &mut self,
        now: Instant,
        should_probe_peer: bool,
    ) -> Result<Duration, PathFault> {
        self.qp_set.check_health(now, should_probe_peer)
    }
}

impl<L: QpLayout> SendPath for RdmaSendPath<L> {
    fn poll_cts(&mut self) -> Option<Cts> {
        let cts = self.peek_cts()?;
        self.consume_cts();
        Some(cts)
    }

    #[inline(always)]
    fn has_capacity(&self) -> bool {
        let has_free_slots = |index| self.qp_set.count_free_send_slots(index) > MAX_SEGMENTS;
        if L::IS_SINGLE_QP {
            has_free_slots(0)
        } else {
            (0..self.qp_set.qp_count()).all(has_free_slots)
        }
    }

    unsafe fn post_send(&mut self, message: &SendDescriptor) -> Result<(), PathFault> {
        if self.is_whole_message(message.buffer.len()) {
            // SAFETY: the caller upholds the same contract.
            unsafe { self.post_whole_message(message) }
        } else {
            self.post_stripes(message)
        }
    }

    fn poll(&mut self, on_complete: &mut dyn FnMut(u32)) -> Result<(), PathFault> {
        self.poll_completions(on_complete)
    }
}
