//! Completion queues.

use std::collections::VecDeque;

use rustix::io::Errno;
use rustnet_bindings::verbs::*;

use super::device::Event;
use super::{Handle, Nic};

pub const MAX_CQE: i32 = (1 << 22) - 1;

pub struct CompletionQueue {
    pub context: Handle,
    max_cqe_count: usize,
    entries: VecDeque<(ibv_wc, ReleasedSlots)>,
    has_overrun: bool,
    /// How many send and receive queues complete on this CQ.
    pub(super) work_queue_count: usize,
}

/// The work queue slots that polling a CQE releases.
#[derive(Clone, Copy)]
pub enum ReleasedSlots {
    Send(u32),
    Recv,
}

fn to_failed_completion(completion: &ibv_wc, status: ibv_wc_status) -> ibv_wc {
    ibv_wc {
        wr_id: completion.wr_id,
        qp_num: completion.qp_num,
        status,
        vendor_err: if status == IBV_WC_LOC_PROT_ERR { 81 } else { 129 },
        // Verbs leaves these fields undefined for a failed CQE, and hardware does not zero them.
        opcode: 0x7fff,
        byte_len: 0xdead_beef,
        ..ibv_wc::default()
    }
}

impl Nic {
    pub fn create_cq(
        &mut self,
        context: Handle,
        capacity: i32,
        handle: Handle,
    ) -> Result<(), Errno> {
        self.get_device(context)?;
        if !(1..=MAX_CQE).contains(&capacity) {
            return self.reject_call(
                Errno::INVAL,
                format!("ibv_create_cq: cqe={capacity} is outside 1..={MAX_CQE}"),
            );
        }
        let cq = CompletionQueue {
            context,
            max_cqe_count: capacity as usize,
            entries: VecDeque::new(),
            has_overrun: false,
            work_queue_count: 0,
        };
        self.map_queue(context, handle)?;
        self.cqs.insert(handle, cq);
        Ok(())
    }

    pub fn destroy_cq(&mut self, handle: Handle) -> Result<(), Errno> {
        if self.cqs.get(&handle).is_some_and(|cq| cq.work_queue_count > 0) {
            return self.reject_call(Errno::BUSY, "ibv_destroy_cq: a QP still uses the CQ");
        }
        self.discard_events(handle);
        match self.cqs.remove(&handle) {
            Some(removed_cq) => {
                self.unmap_queue(removed_cq.context, handle);
                Ok(())
            }
            None => self.reject_call(Errno::INVAL, "ibv_destroy_cq: the CQ is already destroyed"),
        }
    }

    pub fn poll_cq(&mut self, handle: Handle) -> Result<Option<ibv_wc>, Errno> {
        let Some(cq) = self.cqs.get_mut(&handle) else {
            return self.reject_call(Errno::INVAL, "ibv_poll_cq: the CQ is destroyed");
        };
        if cq.has_overrun {
            return Err(Errno::OVERFLOW);
        }
        let Some((completion, released_slots)) = cq.entries.pop_front() else { return Ok(None) };
        let qp = self.get_qp_mut(completion.qp_num);
        match released_slots {
            ReleasedSlots::Send(slot_count) => qp.requester.used_slot_count -= slot_count,
            ReleasedSlots::Recv => qp.responder.used_slot_count -= 1,
        }
        Ok(Some(completion))
    }

    pub(super) fn push_completion(
        &mut self,
        qp_num: u32,
        mut completion: ibv_wc,
        released_slots: ReleasedSlots,
    ) {
        let is_failed = completion.status != IBV_WC_SUCCESS;
        completion.qp_num = qp_num;
        if is_failed {
            completion = to_failed_completion(&completion, completion.status);
        }
        let qp = &self.qps[&qp_num];
        if self.hcas[qp.hca_index].device.is_fatal {
            return;
        }
        let handle = match released_slots {
            ReleasedSlots::Send(_) => qp.config.send_cq,
            ReleasedSlots::Recv => qp.config.recv_cq,
        };
        self.update_counters(qp_num, |counters| {
            counters.completion_count += 1;
            counters.failed_completion_count += u64::from(is_failed);
        });
        let cq = self.cqs.get_mut(&handle).expect("a CQ outlives its QPs");
        if cq.entries.len() < cq.max_cqe_count {
            cq.entries.push_back((completion, released_slots));
        } else if !std::mem::replace(&mut cq.has_overrun, true) {
            let (context, capacity) = (cq.context, cq.max_cqe_count);
            self.record_violation(format!("CQ overrun: cqe={capacity}"));
            self.raise_event(context, Event { event_type: IBV_EVENT_CQ_ERR, element_id: handle });
        }
    }

    /// Reports the unpolled successful completions of `qp_num` as flushed, as ionic does.
    pub(super) fn mark_completions_flushed(&mut self, qp_num: u32) {
        for handle in self.qps[&qp_num].config.cq_handles() {
            let entries = self.cqs.get_mut(&handle).into_iter().flat_map(|cq| &mut cq.entries);
            for (entry, _) in entries {
                if entry.qp_num == qp_num && entry.status == IBV_WC_SUCCESS {
                    *entry = to_failed_completion(entry, IBV_WC_WR_FLUSH_ERR);
                }
            }
        }
    }

    /// Removes the CQEs of a QP that is reset or destroyed, as mlx5 does.
    pub(super) fn purge_completions(&mut self, qp_num: u32) {
        for handle in self.qps[&qp_num].config.cq_handles() {
            self.cqs
                .entry(handle)
                .and_modify(|cq| cq.entries.retain(|(entry, _)| entry.qp_num != qp_num));
        }
    }
}
