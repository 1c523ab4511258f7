//! Plain RDMA writes that have been acknowledged, and whose bytes are not yet in memory.

use std::mem;
use std::time::{Duration, Instant};

use super::Nic;
use super::dma::Extent;

pub struct PendingWrite {
    qp_num: u32,
    arrival_time: Instant,
    extent: Extent,
    bytes: Vec<u8>,
}

impl Nic {
    fn get_placement_delay(&self, qp_num: u32, extent: &Extent) -> Duration {
        let device = &self.hcas[self.qps[&qp_num].hca_index].device;
        let delay_ms = match extent.gpu_pages {
            Some(_) => device.gpu_placement_delay_ms,
            None => device.host_placement_delay_ms,
        };
        Duration::from_millis(delay_ms.into())
    }

    /// Places a plain write after the device's placement delay. Writes of one QP stay in order.
    pub(super) fn place_after_delay(&mut self, qp_num: u32, extent: Extent, bytes: Vec<u8>) {
        if self.get_placement_delay(qp_num, &extent).is_zero() {
            self.place_pending_writes(qp_num);
            self.place_payload(qp_num, vec![extent], bytes);
        } else {
            let arrival_time = Instant::now();
            self.pending_writes.push(PendingWrite { qp_num, arrival_time, extent, bytes });
        }
    }

    pub(super) fn place_pending_writes(&mut self, qp_num: u32) {
        self.place_selected_writes(|_, write| write.qp_num == qp_num);
    }

    /// Places the writes into the MR with `key`, which is being deregistered.
    pub(super) fn place_region_writes(&mut self, key: u32) {
        self.place_selected_writes(|_, write| write.extent.key == key);
        self.commit_writes();
    }

    /// Places the writes whose delay has expired, and returns the next deadline.
    pub(super) fn place_due_writes(&mut self) -> Option<Instant> {
        let (now, mut blocked_qps) = (Instant::now(), Vec::new());
        self.place_selected_writes(|nic, write| {
            let deadline =
                write.arrival_time + nic.get_placement_delay(write.qp_num, &write.extent);
            let is_blocked = blocked_qps.iter().any(|&(qp_num, _)| qp_num == write.qp_num);
            if !is_blocked && deadline > now {
                blocked_qps.push((write.qp_num, deadline));
            }
            !is_blocked && deadline <= now
        });
        blocked_qps.into_iter().map(|(_, deadline)| deadline).min()
    }

    fn place_selected_writes(&mut self, mut is_selected: impl FnMut(&Self, &PendingWrite) -> bool) {
        for write in mem::take(&mut self.pending_writes) {
            if is_selected(self, &write) {
                self.place_payload(write.qp_num, vec![write.extent], write.bytes);
            } else {
                self.pending_writes.push(write);
            }
        }
    }
}
