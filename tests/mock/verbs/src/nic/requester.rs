//! The requester side of a QP: go-back-N over fragments, whose payload is read at transmission.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustnet_bindings::verbs::*;

use super::Nic;
use super::completion::ReleasedSlots;
use super::dma::Extent;
use super::engine::PendingPacket;
use super::memory::AccessError;
use super::wire::{Operation, Packet, PacketId, Reply, Response};

/// A fragment consumes one PSN, and represents many packets of the path MTU.
pub const FRAGMENT_BYTES: usize = 256 << 10;
pub const MAX_MESSAGE_BYTES: u32 = 1 << 30;
/// The maximum number of unacknowledged fragments on one QP.
const MAX_IN_FLIGHT_FRAGMENTS: u64 = 32;
/// The `rnr_retry` value that means no limit.
const INFINITE_RNR_RETRY: u8 = 7;

/// A posted send WR.
pub struct SendWr {
    pub id: u64,
    pub operation: Operation,
    pub sg_list: Vec<ibv_sge>,
    /// The data of an inline WR, copied when it was posted.
    pub inline_data: Option<Vec<u8>>,
    pub is_signaled: bool,
}

impl Operation {
    /// Returns the offset and length of the fragment that starts at `offset`.
    pub(super) fn get_fragment_range(&self, offset: usize) -> (usize, usize) {
        (offset, FRAGMENT_BYTES.min(self.length_bytes as usize - offset))
    }

    fn count_fragments(&self) -> u64 {
        u64::from(self.length_bytes).div_ceil(FRAGMENT_BYTES as u64).max(1)
    }
}

/// A WR in the send queue.
struct QueuedWr {
    /// The number of fragments posted before this WR.
    first_fragment_index: u64,
    wr: SendWr,
}

/// The send queue and retransmission state of a QP.
#[derive(Default)]
pub struct Requester {
    send_queue: VecDeque<QueuedWr>,
    posted_fragment_count: u64,
    sent_fragment_count: u64,
    acked_fragment_count: u64,
    /// Changes at each retransmission, so that replies to earlier packets are ignored.
    attempt_number: u64,
    backoff: Option<Backoff>,
    timeout_count: u8,
    rnr_nak_count: u8,
    pub(super) used_slot_count: u32,
    /// Completed unsignaled WRs, whose slots the next CQE releases.
    unreported_wr_count: u32,
}

/// The wait before a retransmission.
#[derive(Clone, Copy)]
struct Backoff {
    /// `None` means an infinite timeout.
    deadline: Option<Instant>,
    /// The status with which the oldest WR fails at the deadline, if its retries are exhausted.
    failure_status: Option<ibv_wc_status>,
}

impl Requester {
    pub(super) fn new() -> Self {
        Self { attempt_number: fastrand::u64(..), ..Self::default() }
    }

    pub(super) fn has_unacked_packets(&self) -> bool {
        self.sent_fragment_count > self.acked_fragment_count
    }

    /// Returns the WR that contains `fragment_index`, and the fragment's offset and length in it.
    fn locate_fragment(&self, fragment_index: u64) -> (&SendWr, (usize, usize)) {
        let index = self
            .send_queue
            .partition_point(|queued_wr| queued_wr.first_fragment_index <= fragment_index)
            - 1;
        let QueuedWr { first_fragment_index, wr } = &self.send_queue[index];
        (
            wr,
            wr.operation.get_fragment_range(
                (fragment_index - first_fragment_index) as usize * FRAGMENT_BYTES,
            ),
        )
    }

    /// Ignores the replies to all packets in flight.
    pub(super) fn abandon_attempt(&mut self) {
        self.rewind_to_unacked(None);
    }

    fn rewind_to_unacked(&mut self, backoff: Option<Backoff>) {
        (self.sent_fragment_count, self.attempt_number, self.backoff) =
            (self.acked_fragment_count, fastrand::u64(..), backoff);
    }
}

impl Nic {
    pub fn post_send(&mut self, qp_num: u32, mut wr: SendWr) -> Result<(), Errno> {
        let qp = self.get_usable_qp(qp_num)?;
        let (capabilities, qp_state, requester) =
            (qp.config.capabilities, qp.state, &mut qp.requester);
        let Operation { opcode, length_bytes, .. } = wr.operation;
        let (is_read, is_inline) = (opcode == IBV_WR_RDMA_READ, wr.inline_data.is_some());
        let is_supported = is_read
            || matches!(
                opcode,
                IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_SEND | IBV_WR_SEND_WITH_IMM
            );
        let error_conditions = [
            (
                qp_state != IBV_QPS_RTS && qp_state != IBV_QPS_ERR,
                Errno::INVAL,
                "the QP is not in RTS",
            ),
            (!is_supported, Errno::INVAL, "the opcode is not supported"),
            (is_read && is_inline, Errno::INVAL, "an RDMA read has IBV_SEND_INLINE"),
            (length_bytes > MAX_MESSAGE_BYTES, Errno::INVAL, "length exceeds max_msg_sz"),
            (
                wr.sg_list.len() > capabilities.max_send_sge as usize,
                Errno::NOMEM,
                "num_sge exceeds max_send_sge",
            ),
            (
                is_inline && length_bytes > capabilities.max_inline_data,
                Errno::NOMEM,
                "length exceeds max_inline_data",
            ),
            (
                requester.used_slot_count >= capabilities.max_send_wr,
                Errno::NOMEM,
                "the send queue is full",
            ),
        ];
        if let Some((_, errno, reason)) =
            error_conditions.into_iter().find(|(is_violated, ..)| *is_violated)
        {
            return self.reject_call(
                errno,
                format!(
                    "ibv_post_send: {reason}: qp_num={qp_num} opcode={opcode} length={length_bytes}"
                ),
            );
        }
        wr.is_signaled |= qp.config.signals_all;
        let (is_signaled, first_fragment_index) = (wr.is_signaled, requester.posted_fragment_count);
        requester.used_slot_count += 1;
        requester.posted_fragment_count += wr.operation.count_fragments();
        requester.send_queue.push_back(QueuedWr { first_fragment_index, wr });
        self.update_counters(qp_num, |counters| {
            counters.send_wr_count += 1;
            counters.signaled_count += u64::from(is_signaled);
            counters.inline_count += u64::from(is_inline);
            counters.read_count += u64::from(is_read);
        });
        if qp_state == IBV_QPS_ERR {
            self.flush_wrs_if_due(qp_num);
        } else {
            if self.ready_qps.is_empty() {
                self.wire.ring_doorbell();
            }
            self.mark_qp_ready(qp_num);
        }
        Ok(())
    }

    fn mark_qp_ready(&mut self, qp_num: u32) {
        if self.ready_qps.back() != Some(&qp_num) {
            self.ready_qps.push_back(qp_num);
        }
    }

    /// Appends the packets that the QP can send now to `pending_packets`, until `budget_bytes` is
    /// 0.
    pub(super) fn transmit_packets(
        &mut self,
        qp_num: u32,
        pending_packets: &mut Vec<PendingPacket>,
        budget_bytes: &mut usize,
    ) {
        if self.get_qp_mut(qp_num).state == IBV_QPS_ERR {
            return self.flush_wrs_if_due(qp_num);
        }
        if let Some(Backoff { deadline, failure_status }) =
            self.get_qp_mut(qp_num).requester.backoff
        {
            if deadline.is_none_or(|deadline| Instant::now() < deadline) {
                return;
            }
            self.get_qp_mut(qp_num).requester.backoff = None;
            if let Some(status) = failure_status {
                return self.fail_oldest_wr(qp_num, status);
            }
        }
        loop {
            let qp = &self.qps[&qp_num];
            let (requester, attributes) = (&qp.requester, qp.attributes);
            if requester.sent_fragment_count
                == requester
                    .posted_fragment_count
                    .min(requester.acked_fragment_count + MAX_IN_FLIGHT_FRAGMENTS)
            {
                return;
            }
            if *budget_bytes == 0 {
                return self.mark_qp_ready(qp_num);
            }
            let packet_id = PacketId {
                source_qp_num: qp_num,
                attempt_number: requester.attempt_number,
                fragment_index: requester.sent_fragment_count,
            };
            let (wr, (offset, length_bytes)) = requester.locate_fragment(packet_id.fragment_index);
            let (operation, payload) = (wr.operation, wr.inline_data.clone().unwrap_or_default());
            let mut extents = match self.resolve_local_memory(qp_num, packet_id.fragment_index) {
                Ok(extents) => extents,
                // CQEs are generated in order, so the error waits until earlier WRs have completed.
                Err(_) if requester.has_unacked_packets() => return,
                Err(error) => return self.handle_local_access_error(qp_num, error),
            };
            if operation.opcode == IBV_WR_RDMA_READ {
                extents.clear();
            } else {
                self.record_sent_bytes(qp_num, length_bytes, &extents);
            }
            let psn = attributes.send_psn.wrapping_add(packet_id.fragment_index as u32);
            let packet = Packet {
                packet_id,
                source: self.get_endpoint(qp_num),
                dest_qp_num: attributes.peer_qp_num,
                psn,
                operation,
                offset,
                payload,
            };
            pending_packets.push(PendingPacket { packet, extents });
            *budget_bytes = budget_bytes.saturating_sub(length_bytes);
            self.get_qp_mut(qp_num).requester.sent_fragment_count += 1;
        }
    }

    fn resolve_local_memory(
        &self,
        qp_num: u32,
        fragment_index: u64,
    ) -> Result<Vec<Extent>, AccessError> {
        let qp = &self.qps[&qp_num];
        let (wr, byte_range) = qp.requester.locate_fragment(fragment_index);
        match wr.operation.opcode {
            _ if wr.inline_data.is_some() => Ok(Vec::new()),
            IBV_WR_RDMA_READ if qp.attributes.max_rd_atomic == 0 => {
                Err(AccessError::Violation("RDMA read on a QP with max_rd_atomic=0".into()))
            }
            IBV_WR_RDMA_READ => {
                self.resolve_sg_list(qp.config.pd, &wr.sg_list, IBV_ACCESS_LOCAL_WRITE, byte_range)
            }
            _ => self.resolve_sg_list(qp.config.pd, &wr.sg_list, 0, byte_range),
        }
    }

    pub(super) fn handle_reply(&mut self, (packet_id, response): Reply) {
        let qp_num = packet_id.source_qp_num;
        let Some(qp) = self.qps.get_mut(&qp_num) else { return };
        if qp.requester.attempt_number != packet_id.attempt_number
            || self.hcas[qp.hca_index].device.is_fatal
        {
            return;
        }
        match response {
            Response::Ack(bytes) => self.acknowledge_fragment(qp_num, bytes),
            Response::Lost => self.handle_loss(qp_num),
            Response::Nak(status) => self.fail_oldest_wr(qp_num, status),
            Response::RnrNak { timer } => {
                let (max_retry_count, rnr_nak_count) =
                    (qp.attributes.rnr_retry, &mut qp.requester.rnr_nak_count);
                *rnr_nak_count = rnr_nak_count.saturating_add(1);
                let failure_status = (max_retry_count != INFINITE_RNR_RETRY
                    && *rnr_nak_count > max_retry_count)
                    .then_some(IBV_WC_RNR_RETRY_EXC_ERR);
                // Approximates the specification's RNR timer table, in which 0 is the longest
                // delay.
                let delay = Duration::from_micros(10 << if timer == 0 { 16 } else { timer / 2 });
                self.schedule_retry(qp_num, Some(delay), failure_status);
            }
        }
    }

    fn acknowledge_fragment(&mut self, qp_num: u32, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            match self
                .resolve_local_memory(qp_num, self.qps[&qp_num].requester.acked_fragment_count)
            {
                Ok(extents) => self.place_payload(qp_num, extents, bytes),
                Err(error) => return self.handle_local_access_error(qp_num, error),
            }
        }
        let requester = &mut self.get_qp_mut(qp_num).requester;
        requester.acked_fragment_count += 1;
        (requester.timeout_count, requester.rnr_nak_count) = (0, 0);
        let QueuedWr { first_fragment_index, wr } = &requester.send_queue[0];
        if requester.acked_fragment_count == first_fragment_index + wr.operation.count_fragments() {
            self.complete_oldest_wr(qp_num, IBV_WC_SUCCESS);
        }
        self.mark_qp_ready(qp_num);
    }

    /// Schedules a retransmission after the local ACK timeout, 4.096 us * 2^`timeout`.
    pub(super) fn handle_loss(&mut self, qp_num: u32) {
        let qp = self.get_qp_mut(qp_num);
        let (timeout, max_retry_count) = (qp.attributes.timeout, qp.attributes.retry_count);
        qp.requester.timeout_count += 1;
        let failure_status =
            (qp.requester.timeout_count > max_retry_count).then_some(IBV_WC_RETRY_EXC_ERR);
        self.schedule_retry(
            qp_num,
            (timeout > 0).then(|| Duration::from_nanos(4096 << timeout)),
            failure_status,
        );
    }

    fn schedule_retry(
        &mut self,
        qp_num: u32,
        delay: Option<Duration>,
        failure_status: Option<ibv_wc_status>,
    ) {
        let deadline = delay.map(|delay| Instant::now() + delay);
        self.get_qp_mut(qp_num)
            .requester
            .rewind_to_unacked(Some(Backoff { deadline, failure_status }));
        self.timers.extend(deadline.map(|deadline| (deadline, qp_num)));
        self.update_counters(qp_num, |counters| counters.retry_count += 1);
    }

    fn handle_local_access_error(&mut self, qp_num: u32, error: AccessError) {
        match error {
            AccessError::Violation(reason) => {
                self.record_violation(format!("local protection error: {reason}"))
            }
            AccessError::GpuUnreachable => self.consume_transfer_fault(qp_num),
        }
        self.fail_oldest_wr(qp_num, IBV_WC_LOC_PROT_ERR);
    }

    fn fail_oldest_wr(&mut self, qp_num: u32, status: ibv_wc_status) {
        self.complete_oldest_wr(qp_num, status);
        self.enter_error_state(qp_num);
    }

    pub(super) fn flush_sends(&mut self, qp_num: u32) {
        while !self.get_qp_mut(qp_num).requester.send_queue.is_empty() {
            self.complete_oldest_wr(qp_num, IBV_WC_WR_FLUSH_ERR);
        }
        let requester = &mut self.get_qp_mut(qp_num).requester;
        requester.acked_fragment_count = requester.posted_fragment_count;
        requester.rewind_to_unacked(None);
    }

    fn complete_oldest_wr(&mut self, qp_num: u32, status: ibv_wc_status) {
        let requester = &mut self.get_qp_mut(qp_num).requester;
        let QueuedWr { wr, .. } =
            requester.send_queue.pop_front().expect("the send queue is not empty");
        requester.unreported_wr_count += 1;
        if wr.is_signaled || status != IBV_WC_SUCCESS {
            let released_slots = ReleasedSlots::Send(mem::take(&mut requester.unreported_wr_count));
            let (opcode, byte_len) = match wr.operation.opcode {
                IBV_WR_RDMA_READ => (IBV_WC_RDMA_READ, wr.operation.length_bytes),
                IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => (IBV_WC_SEND, 0),
                _ => (IBV_WC_RDMA_WRITE, 0),
            };
            self.push_completion(
                qp_num,
                ibv_wc { wr_id: wr.id, status, opcode, byte_len, ..ibv_wc::default() },
                released_slots,
            );
        }
    }
}
