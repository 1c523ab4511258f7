//! Creates, connects and destroys RC queue pairs (QPs) and their completion queues (CQs).

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustnet_bindings::verbs::*;
use serde::{Deserialize, Serialize};

use super::fork_guard::{track_mapping, track_unmapping};
use super::{
    AccessFlags, DeviceContext, QueueContextId, check_errno, check_non_null, log_destroy_error,
};
use crate::sys::generate_random;

/// A PSN has 24 bits.
const PSN_MASK: u32 = (1 << 24) - 1;

/// An `ibv_cq`, with no completion channel.
pub struct CompletionQueue {
    pub(super) raw: NonNull<ibv_cq>,
    pub(super) context: Arc<DeviceContext>,
    queue_context: QueueContextId,
}

// SAFETY: libibverbs allows any verb on any thread.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// Creates a CQ with at least `cqe_count` entries. `queue_context` identifies it, and each QP
    /// that uses it, in asynchronous events.
    pub fn new(
        context: &Arc<DeviceContext>,
        cqe_count: usize,
        queue_context: QueueContextId,
    ) -> io::Result<Arc<Self>> {
        let create_queue = context.verbs.ibv_create_cq;
        // SAFETY: the context is open, and `queue_context` is never dereferenced.
        let raw_cq = track_mapping(|| unsafe {
            check_non_null(create_queue(
                context.as_raw(),
                cqe_count as _,
                queue_context.as_context(),
                ptr::null_mut(),
                0,
            ))
        })?;
        Ok(Arc::new(Self { raw: raw_cq, context: context.clone(), queue_context }))
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: every QP holds a reference to its CQ, so none is left.
        let destroy_queue = || unsafe { (self.context.verbs.ibv_destroy_cq)(self.raw.as_ptr()) };
        track_unmapping(|| log_destroy_error("ibv_destroy_cq", destroy_queue()));
    }
}

/// The fields of `ibv_qp_cap` that vary. Each WR has at most one SGE.
#[derive(Clone, Copy)]
pub struct QpCapabilities {
    /// The depth of the send queue.
    pub max_send_wr: usize,
    /// The depth of the receive queue.
    pub max_recv_wr: usize,
    /// The requested limit on inline data, in bytes.
    pub max_inline_data: usize,
}

/// Enhanced connection establishment (`ibv_ece`): vendor options, such as congestion control, that
/// both ends negotiate.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ece {
    vendor_id: u32,
    options: u32,
    comp_mask: u32,
}

/// The fields of the global route header (GRH) that vary.
#[derive(Clone, Copy, Debug)]
pub struct GlobalRoute {
    /// The index of the source GID in the local port's table.
    pub sgid_index: u8,
    /// The destination GID.
    pub dgid: [u8; 16],
    /// The traffic class, which holds the DSCP and ECN bits on RoCE v2.
    pub traffic_class: u8,
}

/// The remote QP and the path to it, for the transition to RTR.
#[derive(Clone, Copy, Debug)]
pub struct RemoteQpInfo {
    /// The remote QP's number.
    pub qp_num: u32,
    /// The PSN of the remote QP's first packet.
    pub initial_psn: u32,
    /// The path MTU.
    pub mtu: ibv_mtu,
    /// The destination LID, which only InfiniBand uses.
    pub lid: u16,
    /// The service level (SL).
    pub service_level: u8,
    /// The GRH, if the path needs one.
    pub grh: Option<GlobalRoute>,
}

/// An RC `ibv_qp`. The device stops processing its WRs when it is dropped.
pub struct QueuePair {
    pub(super) raw: NonNull<ibv_qp>,
    pub(super) cq: Arc<CompletionQueue>,
    port_num: u8,
    max_inline_data: usize,
    initial_psn: u32,
}

// SAFETY: libibverbs allows any verb on any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Creates a QP in the RESET state, with `cq` for both of its queues. No verb reports the limit
    /// on inline data, so `max_inline_data` is halved until `ibv_create_qp` succeeds.
    pub fn new(
        cq: &Arc<CompletionQueue>,
        port_num: u8,
        capabilities: QpCapabilities,
    ) -> io::Result<Self> {
        let context = &cq.context;
        let mut init_attr = ibv_qp_init_attr {
            qp_context: cq.queue_context.as_context(),
            send_cq: cq.raw.as_ptr(),
            recv_cq: cq.raw.as_ptr(),
            qp_type: IBV_QPT_RC,
            cap: ibv_qp_cap {
                max_send_wr: capabilities.max_send_wr as _,
                max_recv_wr: capabilities.max_recv_wr as _,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: capabilities.max_inline_data as _,
            },
            ..Default::default()
        };
        // SAFETY: the PD and the CQ are alive, and `init_attr` outlives the call.
        let create_queue =
            || check_non_null(unsafe { (context.verbs.ibv_create_qp)(context.pd, &mut init_attr) });
        match track_mapping(create_queue) {
            Ok(raw_qp) => Ok(Self {
                raw: raw_qp,
                cq: cq.clone(),
                port_num,
                max_inline_data: if capabilities.max_inline_data > 0 {
                    init_attr.cap.max_inline_data as _
                } else {
                    0
                },
                // Random, so that packets of an earlier QP with this `qp_num` are out of sequence.
                initial_psn: generate_random::<u32>() & PSN_MASK,
            }),
            Err(_) if capabilities.max_inline_data > 0 => Self::new(
                cq,
                port_num,
                QpCapabilities {
                    max_inline_data: capabilities.max_inline_data / 2,
                    ..capabilities
                },
            ),
            Err(error) => Err(error),
        }
    }

    /// The QP number.
    pub fn qp_num(&self) -> u32 {
        // SAFETY: the QP is alive.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// The PSN of this QP's first packet.
    pub fn initial_psn(&self) -> u32 {
        self.initial_psn
    }

    /// The limit on [`SendData::Inline`](super::SendData::Inline), in bytes.
    pub fn max_inline_data(&self) -> usize {
        self.max_inline_data
    }

    /// Moves the QP from RESET to INIT. `access_flags` are the operations that the peer may
    /// perform.
    pub fn modify_to_init(&self, pkey_index: u16, access_flags: AccessFlags) -> io::Result<()> {
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index,
            port_num: self.port_num,
            qp_access_flags: access_flags.bits(),
            ..Default::default()
        };
        self.modify_qp(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
    }

    /// Moves the QP from INIT to RTR, where it accepts packets from `remote`.
    pub fn modify_to_rtr(&self, remote: RemoteQpInfo) -> io::Result<()> {
        const MIN_RNR_TIMER_640_US: u8 = 12;
        let mut ah_attr = ibv_ah_attr {
            dlid: remote.lid,
            sl: remote.service_level,
            port_num: self.port_num,
            ..Default::default()
        };
        if let Some(grh) = remote.grh {
            ah_attr.is_global = 1;
            ah_attr.grh = ibv_global_route {
                dgid: ibv_gid { raw: grh.dgid },
                flow_label: 0,
                sgid_index: grh.sgid_index,
                hop_limit: u8::MAX,
                traffic_class: grh.traffic_class,
            };
        }
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: remote.mtu,
            dest_qp_num: remote.qp_num,
            rq_psn: remote.initial_psn,
            max_dest_rd_atomic: 1,
            min_rnr_timer: MIN_RNR_TIMER_640_US,
            ah_attr,
            ..Default::default()
        };
        let path_mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify_qp(attributes, path_mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
    }

    /// Moves the QP from RTR to RTS. The ACK timeout is 4.096 µs × 2^`timeout`, and a packet is
    /// retransmitted up to `retry_count` times.
    pub fn modify_to_rts(&self, timeout: u8, retry_count: u8) -> io::Result<()> {
        const INFINITE_RNR_RETRY: u8 = 7;
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTS,
            sq_psn: self.initial_psn,
            timeout,
            retry_cnt: retry_count,
            rnr_retry: INFINITE_RNR_RETRY,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let retry_mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify_qp(attributes, retry_mask | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Moves the QP to ERR, where it accepts no packet. That fails only on a dead device, which
    /// accepts none either.
    pub fn modify_to_error(&self) {
        _ = self.modify_qp(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0);
    }

    fn modify_qp(&self, mut attributes: ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()> {
        const INTEL_VENDOR_ID: u32 = 0x8086;
        let context = &self.cq.context;
        // Only irdma maps pages in `ibv_modify_qp`, for its push mode.
        let may_map =
            context.attributes().vendor_id == INTEL_VENDOR_ID && attributes.qp_state != IBV_QPS_ERR;
        let (ibv_modify_qp, mask) = (context.verbs.ibv_modify_qp, mask | IBV_QP_STATE);
        // SAFETY: the QP is alive, and the attributes outlive the call.
        let mut modify_qp =
            || check_errno(unsafe { ibv_modify_qp(self.raw.as_ptr(), &mut attributes, mask) });
        if may_map { track_mapping(modify_qp) } else { modify_qp() }
    }

    /// Calls `ibv_query_ece`. Returns `None` if the library or the device has no ECE.
    pub fn query_ece(&self) -> Option<Ece> {
        let query_ece = self.cq.context.verbs.ibv_query_ece?;
        let mut raw_ece = ibv_ece::default();
        // SAFETY: the QP is alive, and `raw_ece` outlives the call.
        check_errno(unsafe { query_ece(self.raw.as_ptr(), &mut raw_ece) }).ok()?;
        Some(Ece {
            vendor_id: raw_ece.vendor_id,
            options: raw_ece.options,
            comp_mask: raw_ece.comp_mask,
        })
    }

    /// Calls `ibv_set_ece`, which must precede the transition to RTR.
    pub fn set_ece(&self, ece: Ece) -> io::Result<()> {
        let set_ece = self.cq.context.verbs.ibv_set_ece.ok_or(io::ErrorKind::Unsupported)?;
        let mut raw_ece =
            ibv_ece { vendor_id: ece.vendor_id, options: ece.options, comp_mask: ece.comp_mask };
        // SAFETY: the QP is alive, and `raw_ece` outlives the call.
        check_errno(unsafe { set_ece(self.raw.as_ptr(), &mut raw_ece) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: `self` owns the QP, and it is not used again.
        let destroy_queue = || unsafe { (self.cq.context.verbs.ibv_destroy_qp)(self.raw.as_ptr()) };
        track_unmapping(|| log_destroy_error("ibv_destroy_qp", destroy_queue()));
    }
}
