//! Worst-case adaptive routing: consecutive plain RDMA writes are placed from newest to oldest.

use std::mem;
use std::time::{Duration, Instant};

use super::Nic;
use super::dma::Extent;
use super::wire::{PacketId, Reply, Response};

/// The interval between two placements, long enough for a reader to observe the reordering.
const PLACEMENT_INTERVAL: Duration = Duration::from_millis(1);

/// The writes of one QP that have arrived and are not yet placed.
#[derive(Default)]
pub struct ReorderBuffer {
    writes: Vec<(Vec<Extent>, Vec<u8>)>,
    /// When the next write is placed.
    deadline: Option<Instant>,
    /// The replies that are deferred until all writes are placed.
    replies: Vec<Reply>,
}

impl Nic {
    fn get_reorder_buffer(&mut self, qp_num: u32) -> &mut ReorderBuffer {
        &mut self.get_qp_mut(qp_num).responder.reorder_buffer
    }

    pub(super) fn buffer_write(&mut self, qp_num: u32, extents: Vec<Extent>, bytes: Vec<u8>) {
        self.get_reorder_buffer(qp_num).writes.push((extents, bytes));
        if self.get_reorder_buffer(qp_num).deadline.is_none() {
            self.schedule_next_write(qp_num);
        }
    }

    fn schedule_next_write(&mut self, qp_num: u32) {
        let deadline = Instant::now() + PLACEMENT_INTERVAL;
        self.get_reorder_buffer(qp_num).deadline = Some(deadline);
        self.timers.insert((deadline, qp_num));
    }

    /// Queues a reply, or defers it while earlier writes are still buffered.
    pub(super) fn reply_in_order(&mut self, qp_num: u32, packet_id: PacketId, response: Response) {
        match self.qps.get_mut(&qp_num).map(|qp| &mut qp.responder.reorder_buffer) {
            Some(reorder_buffer) if reorder_buffer.deadline.is_some() => {
                reorder_buffer.replies.push((packet_id, response))
            }
            _ => self.wire.queue_reply(packet_id, response),
        }
    }

    pub(super) fn place_due_reordered_write(&mut self, qp_num: u32) {
        let reorder_buffer = self.get_reorder_buffer(qp_num);
        if reorder_buffer.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            return;
        }
        if reorder_buffer.writes.len() > 1 {
            self.place_newest_write(qp_num);
            self.schedule_next_write(qp_num);
        } else {
            self.drain_reorder_buffer(qp_num);
        }
    }

    pub(super) fn drain_reorder_buffer(&mut self, qp_num: u32) {
        while self.place_newest_write(qp_num) {}
        let ReorderBuffer { replies, .. } = mem::take(self.get_reorder_buffer(qp_num));
        replies
            .into_iter()
            .for_each(|(packet_id, response)| self.wire.queue_reply(packet_id, response));
    }

    /// Returns false if the buffer is empty.
    fn place_newest_write(&mut self, qp_num: u32) -> bool {
        let Some((extents, bytes)) = self.get_reorder_buffer(qp_num).writes.pop() else {
            return false;
        };
        if extents.iter().all(|extent| self.regions.contains_key(&extent.key)) {
            self.place_payload(qp_num, extents, bytes);
        } else {
            // The MR has been deregistered, so the write must not be acknowledged.
            self.fail_qp_with_event(qp_num, rustnet_bindings::verbs::IBV_EVENT_QP_ACCESS_ERR);
        }
        true
    }

    /// Drops the unplaced writes of a QP that stops, and reports their packets as lost.
    pub(super) fn discard_reorder_buffer(&mut self, qp_num: u32) {
        for (packet_id, _) in mem::take(self.get_reorder_buffer(qp_num)).replies {
            self.wire.queue_reply(packet_id, Response::Lost);
            self.wire.ring_doorbell();
        }
    }
}
