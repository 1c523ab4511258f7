//! The QPs at one end of an RDMA path, and the accounting of their WRs.
//!
//! A rail is a local port and a remote one. Each rail has one CQ, and one or more QPs.

#![allow(unsafe_code)]

mod connect;
mod health;
mod layout;
mod probe_error;
mod wr_id;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use itertools::Itertools;
pub use layout::{AnyQps, QpLayout, SingleQp};
pub use probe_error::ProbeError;
pub(super) use wr_id::{SendKind, WrId};

use super::config::RdmaConfig;
use super::control_buffer::ControlBuffer;
use super::cts_codec::CtsCodec;
use crate::ib::mr_cache::CachedMr;
use crate::ib::port::IbPort;
use crate::os_error::OsError;
use crate::sys::verbs::{
    CompletionQueue, Opcode, QueueContextId, QueuePair, RemoteAddress, SendData, SendWr, WcError,
    WorkCompletion,
};
use crate::transport::fault::{PathFault, RdmaFaultKind};
use crate::transport::path::PathInfo;
use crate::wire::address::PathRecord;
use crate::wire::qp_connect::QosParams;

/// The QPs, CQs and control buffer of one end of a path.
pub struct QpSet {
    /// QP `i` is on rail `i` modulo the rail count.
    qps: Vec<QpState>,
    rails: Vec<Rail>,
    pub(super) control_buffer: ControlBuffer,
    pub(super) cts_codec: CtsCodec,
    pub(super) path_info: PathInfo,
    pub(super) config: RdmaConfig,
    qos: QosParams,
    /// Identifies these QPs and CQs in async events.
    queue_context: QueueContextId,
    /// The number of WRs that a send queue accepts. One more entry is reserved for a peer probe.
    send_queue_depth: usize,
}

impl Drop for QpSet {
    /// Destroys the QPs before the control buffer returns to its pool.
    fn drop(&mut self) {
        self.qps.clear();
    }
}

struct Rail {
    port: Arc<IbPort>,
    path: PathRecord,
    cq: Arc<CompletionQueue>,
    control_mr: Arc<CachedMr>,
    remote_control_buffer: RemoteAddress,
    /// The HCA's async event count at the last health check.
    last_event_count: Option<u32>,
    /// The port has gone down or lost its address, and the QPs have not been seen to work since.
    port_fault: Option<PathFault>,
}

struct QpState {
    qp: QueuePair,
    /// The number of WRs that occupy the send queue.
    in_flight_count: usize,
    /// The number of them after the last signaled one.
    unsignaled_count: usize,
    /// The number of receive WRs whose CQEs have not been polled.
    posted_recv_count: usize,
    /// Set by a health check that finds WRs in flight, and cleared by any send CQE.
    unacked_since: Option<Instant>,
}

/// A successful CQE that the path must handle.
pub(super) enum QpEvent {
    /// The last WR of a message or stripe has been acknowledged.
    SendCompleted(WrId),
    /// An RDMA write has arrived with this immediate data.
    RecvImm(u32),
}

impl QpSet {
    #[inline(always)]
    pub(super) fn qp_count(&self) -> usize {
        self.qps.len()
    }

    #[inline(always)]
    pub(super) fn rail_count(&self) -> usize {
        self.rails.len()
    }

    /// The local port of each rail.
    pub fn iter_ports(&self) -> impl Iterator<Item = &Arc<IbPort>> {
        self.rails.iter().map(|rail| &rail.port)
    }

    #[inline(always)]
    fn get_rail(&self, qp_index: usize) -> &Rail {
        &self.rails[self.get_rail_index(qp_index)]
    }

    /// The rail of a QP. With one QP for each rail, this needs no division.
    #[inline]
    pub(super) fn get_rail_index(&self, qp_index: usize) -> usize {
        if qp_index < self.rails.len() { qp_index } else { qp_index % self.rails.len() }
    }

    /// The number of send WRs that a QP can accept now.
    #[inline]
    pub(super) fn count_free_send_slots(&self, qp_index: usize) -> usize {
        self.send_queue_depth.saturating_sub(self.qps[qp_index].in_flight_count)
    }

    /// A bit for each rail that has send WRs in flight.
    pub(super) fn busy_rail_mask(&self) -> u8 {
        let busy_qps = (0..self.qps.len()).filter(|&index| self.qps[index].in_flight_count > 0);
        busy_qps.fold(0, |mask, qp_index| mask | 1 << self.get_rail_index(qp_index))
    }

    /// Whether a payload of `len` bytes can use `IBV_SEND_INLINE` on a QP.
    #[inline(always)]
    pub(super) fn fits_inline(&self, qp_index: usize, len: usize) -> bool {
        (1..=self.qps[qp_index].qp.max_inline_data()).contains(&len)
    }

    /// The start of the peer's control buffer, with its rkey for a QP.
    #[inline]
    pub(super) fn get_remote_control_buffer(&self, qp_index: usize) -> RemoteAddress {
        self.get_rail(qp_index).remote_control_buffer
    }

    /// Makes an unsignaled RDMA write of the `len` bytes at `offset` in the local control buffer, to
    /// the same offset in the peer's.
    #[inline(always)]
    pub(super) fn make_control_write_wr<L: QpLayout>(
        &self,
        qp_index: usize,
        offset: usize,
        len: usize,
    ) -> SendWr {
        let rail = &self.rails[L::fold_index(self.get_rail_index(qp_index))];
        let range = self.control_buffer.get_subrange(offset, len);
        let local_data = if self.fits_inline(qp_index, len) {
            SendData::Inline(range)
        } else {
            SendData::Registered(rail.control_mr.make_sge(range))
        };
        let remote_address = rail.remote_control_buffer.add_offset(offset);
        SendWr { opcode: Opcode::Write, local_data, remote_address, wr_id: None }
    }

    /// Posts the write of [`make_control_write_wr`](Self::make_control_write_wr).
    #[inline(always)]
    pub(super) fn write_control_buffer<L: QpLayout>(
        &mut self,
        qp_index: usize,
        offset: usize,
        len: usize,
        is_signaled: bool,
    ) -> Result<(), PathFault> {
        let wr_id = is_signaled.then_some(WrId::NO_MESSAGE.0);
        let wr = SendWr { wr_id, ..self.make_control_write_wr::<L>(qp_index, offset, len) };
        // SAFETY: the source is the control buffer, which is host memory that `self` owns.
        unsafe { self.post_send::<1>(qp_index, &mut [wr]) }
    }

    /// Posts receive WRs until every QP has at least `min_count`.
    pub(super) fn post_recvs(&mut self, min_count: usize) -> Result<(), PathFault> {
        for qp_index in 0..self.qps.len() {
            let qp_state = &mut self.qps[qp_index];
            let missing_count = min_count.saturating_sub(qp_state.posted_recv_count);
            qp_state.posted_recv_count += missing_count;
            if let Err(error) = qp_state.qp.post_recv(missing_count, WrId::for_recv(qp_index).0) {
                let kind = RdmaFaultKind::PostRecvFailed(OsError::new(&error));
                return Err(self.make_path_fault(self.get_rail_index(qp_index), kind));
            }
        }
        Ok(())
    }

    /// Posts `wrs`, at most `N`, with one doorbell. Each `wr_id` is a [`WrId`], to which this adds the send queue
    /// fields. A WR with none is signaled only as often as is needed to free the send queue.
    ///
    /// # Safety
    /// As for [`QueuePair::post_send`].
    #[inline(always)]
    pub(super) unsafe fn post_send<const N: usize>(
        &mut self,
        qp_index: usize,
        wrs: &mut [SendWr],
    ) -> Result<(), PathFault> {
        let qp_state = &mut self.qps[qp_index];
        for wr in wrs.iter_mut() {
            qp_state.in_flight_count += 1;
            qp_state.unsignaled_count += 1;
            if wr.wr_id.is_some() || qp_state.unsignaled_count > self.send_queue_depth / 2 {
                let retired_count = std::mem::take(&mut qp_state.unsignaled_count);
                let wr_id = wr.wr_id.map_or(WrId::NO_MESSAGE, WrId);
                wr.wr_id = Some(wr_id.with_send_queue(qp_index, retired_count).0);
            }
        }
        // The control buffer is written with relaxed stores, which must precede the doorbell.
        std::sync::atomic::fence(Ordering::Release);
        // SAFETY: the caller upholds the same contract.
        unsafe { qp_state.qp.post_send::<N>(wrs) }
            .map_err(|error| self.make_post_fault(qp_index, error))
    }

    #[cold]
    #[inline(never)]
    fn make_post_fault(&self, qp_index: usize, error: io::Error) -> PathFault {
        let kind = RdmaFaultKind::PostSendFailed(OsError::new(&error));
        self.make_path_fault(self.get_rail_index(qp_index), kind)
    }

    /// Polls each rail's CQ once, and calls `on_event` for each CQE that the path must handle.
    #[inline(always)]
    pub(super) fn poll<L: QpLayout>(
        &mut self,
        mut on_event: impl FnMut(&ControlBuffer, QpEvent),
    ) -> Result<(), PathFault> {
        for rail_index in 0..L::fold_count(self.rails.len()) {
            self.poll_cq::<L>(rail_index, &mut on_event)
                .map_err(|wc_error| self.classify_wc_error(rail_index, wc_error))?;
        }
        Ok(())
    }

    /// Handles one batch of a rail's CQEs, and returns their number.
    #[inline(always)]
    fn poll_cq<L: QpLayout>(
        &mut self,
        rail_index: usize,
        on_event: &mut impl FnMut(&ControlBuffer, QpEvent),
    ) -> Result<usize, WcError> {
        self.rails[rail_index].cq.poll(
            #[inline(always)]
            |completion| match completion {
                WorkCompletion::SendComplete(wr_id) => {
                    let wr_id = WrId(wr_id);
                    let qp_state = &mut self.qps[L::fold_index(wr_id.qp_index())];
                    qp_state.in_flight_count -= wr_id.retired_count();
                    qp_state.unacked_since = None;
                    if wr_id.has_message() {
                        on_event(&self.control_buffer, QpEvent::SendCompleted(wr_id));
                    }
                }
                WorkCompletion::RecvImm { wr_id, imm_data } => {
                    self.qps[L::fold_index(WrId(wr_id).qp_index())].posted_recv_count -= 1;
                    on_event(&self.control_buffer, QpEvent::RecvImm(imm_data));
                }
                WorkCompletion::Failed(wr_id) if WrId(wr_id).is_recv() => {
                    self.qps[L::fold_index(WrId(wr_id).qp_index())].posted_recv_count -= 1;
                }
                WorkCompletion::Failed(_) => {}
            },
        )
    }

    /// Describes each rail's path from the sender to the receiver.
    pub(super) fn describe_path(&self, is_sender: bool) -> String {
        let paths = self.rails.iter().map(|rail| rail.path.clone());
        let paths = paths.map(|path| if is_sender { path } else { path.swap_endpoints() });
        format!("RDMA, {}", paths.format(" and "))
    }
}
