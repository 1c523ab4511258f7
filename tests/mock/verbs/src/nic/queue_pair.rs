//! QP creation, state transitions and attributes.

use std::collections::hash_map::Entry;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustnet_bindings::verbs::*;

use super::device::Event;
use super::requester::Requester;
use super::responder::Responder;
use super::wire::QPS_PER_PROCESS;
use super::{Handle, Nic, route};
use crate::description::FaultPoint;
use crate::report::{Attributes, Counters};

pub const MAX_QP_WR: u32 = 32768;
pub const MAX_SGE: u32 = 30;
pub const MAX_RD_ATOMIC: u8 = 16;

/// The properties of a QP that are fixed at creation.
#[derive(Clone, Copy)]
pub struct QpConfig {
    pub handle: Handle,
    pub pd: Handle,
    pub send_cq: Handle,
    pub recv_cq: Handle,
    pub capabilities: ibv_qp_cap,
    pub signals_all: bool,
}

impl QpConfig {
    pub fn cq_handles(&self) -> [Handle; 2] {
        [self.send_cq, self.recv_cq]
    }
}

/// An RC QP.
pub struct QueuePair {
    pub config: QpConfig,
    pub hca_index: usize,
    pub state: ibv_qp_state,
    pub attributes: Attributes,
    pub(super) counters: Counters,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// In the error state, the time at which WRs start to be flushed.
    flush_deadline: Option<Instant>,
}

impl QueuePair {
    fn new(config: QpConfig, hca_index: usize, counters: Counters) -> Self {
        let attributes = Attributes {
            send_depth: config.capabilities.max_send_wr,
            receive_depth: config.capabilities.max_recv_wr,
            max_inline_bytes: config.capabilities.max_inline_data,
            ..Attributes::default()
        };
        let (requester, responder) = (Requester::new(), Responder::default());
        Self {
            config,
            hca_index,
            state: IBV_QPS_RESET,
            attributes,
            counters,
            requester,
            responder,
            flush_deadline: None,
        }
    }
}

/// The attribute masks of one state transition.
struct TransitionMasks {
    required_mask: u32,
    optional_mask: u32,
}

/// Returns `None` if the transition is invalid.
fn get_transition_masks(
    current_state: ibv_qp_state,
    next_state: ibv_qp_state,
) -> Option<TransitionMasks> {
    const INIT_MASK: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    const PATH_MASK: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
    const RESPONDER_MASK: u32 = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    const RETRY_MASK: u32 = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    const RTS_OPTIONAL_MASK: u32 = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    let (required_mask, optional_mask) = match (current_state, next_state) {
        (IBV_QPS_RESET, IBV_QPS_ERR) => return None,
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (INIT_MASK, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, INIT_MASK),
        (IBV_QPS_INIT, IBV_QPS_RTR) => {
            (PATH_MASK | RESPONDER_MASK, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX)
        }
        (IBV_QPS_RTR, IBV_QPS_RTS) => {
            (RETRY_MASK | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC, RTS_OPTIONAL_MASK)
        }
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, RTS_OPTIONAL_MASK),
        _ => return None,
    };
    Some(TransitionMasks { required_mask, optional_mask })
}

/// Returns `attributes` with the fields of `requested_attr` that `mask` selects.
fn merge_attributes(
    mut attributes: Attributes,
    requested_attr: &ibv_qp_attr,
    mask: u32,
) -> Attributes {
    macro_rules! set_if_masked {
        ($($bit:ident: $field:ident = $value:expr;)*) => {
            $(if mask & $bit != 0 {
                attributes.$field = $value;
            })*
        };
    }
    let (path, grh) = (&requested_attr.ah_attr, &requested_attr.ah_attr.grh);
    // SAFETY: both members of the union are plain bytes.
    let peer_gid = Ipv6Addr::from(unsafe { grh.dgid.raw }).to_canonical();
    set_if_masked! {
        IBV_QP_ACCESS_FLAGS: access_flags = requested_attr.qp_access_flags;
        IBV_QP_PORT: port = requested_attr.port_num;
        IBV_QP_PKEY_INDEX: pkey_index = requested_attr.pkey_index;
        IBV_QP_PATH_MTU: mtu = 128 << requested_attr.path_mtu.min(6);
        IBV_QP_DEST_QPN: peer_qp_num = requested_attr.dest_qp_num;
        IBV_QP_AV: peer_lid = path.dlid;
        IBV_QP_AV: peer_gid = (path.is_global != 0).then_some(peer_gid);
        IBV_QP_AV: gid_index = grh.sgid_index;
        IBV_QP_AV: traffic_class = grh.traffic_class;
        IBV_QP_AV: hop_limit = grh.hop_limit;
        IBV_QP_AV: service_level = path.sl;
        IBV_QP_SQ_PSN: send_psn = requested_attr.sq_psn;
        IBV_QP_RQ_PSN: receive_psn = requested_attr.rq_psn;
        IBV_QP_TIMEOUT: timeout = requested_attr.timeout;
        IBV_QP_RETRY_CNT: retry_count = requested_attr.retry_cnt;
        IBV_QP_RNR_RETRY: rnr_retry = requested_attr.rnr_retry;
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer = requested_attr.min_rnr_timer;
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = requested_attr.max_rd_atomic;
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = requested_attr.max_dest_rd_atomic;
    }
    attributes
}

impl Nic {
    /// Creates a QP in the RESET state, and returns its number.
    pub fn create_qp(&mut self, config: QpConfig, qp_type: ibv_qp_type) -> Result<u32, Errno> {
        let context = self.get_pd_context(config.pd)?;
        let hca_index = self.get_hca_index(context)?;
        let (device, capabilities) = (self.get_healthy_device(hca_index)?, config.capabilities);
        if qp_type != IBV_QPT_RC || !device.supports_rc {
            return Err(Errno::OPNOTSUPP);
        }
        // No verb reports this limit, so exceeding it is not a violation.
        if capabilities.max_inline_data > device.max_inline_bytes {
            return Err(Errno::INVAL);
        }
        let max_qp_count = device.max_qp_count as usize;
        if self.qps.len() >= QPS_PER_PROCESS as usize
            || (self.qps.len() >= max_qp_count
                && self.qps.values().filter(|qp| qp.hca_index == hca_index).count() >= max_qp_count)
        {
            return Err(Errno::NOMEM);
        }
        if capabilities.max_send_wr.max(capabilities.max_recv_wr) > MAX_QP_WR
            || capabilities.max_send_sge.max(capabilities.max_recv_sge) > MAX_SGE
        {
            return self.reject_call(
                Errno::INVAL,
                format!("ibv_create_qp: cap exceeds the device's limits: {capabilities:?}"),
            );
        }
        if !config
            .cq_handles()
            .iter()
            .all(|cq| self.cqs.get(cq).is_some_and(|cq| cq.context == context))
        {
            return self.reject_call(
                Errno::INVAL,
                "ibv_create_qp: send_cq or recv_cq does not belong to the PD's context",
            );
        }
        self.hcas[hca_index].consume_fault(FaultPoint::CreateQp)?;
        self.map_qp_doorbell(context)?;
        self.map_queue(context, config.handle)?;
        for handle in config.cq_handles() {
            self.cqs.entry(handle).and_modify(|cq| cq.work_queue_count += 1);
        }
        if self.hcas[hca_index].device.reuses_qp_numbers {
            self.last_qp_index = 0;
        }
        loop {
            self.last_qp_index = (self.last_qp_index + 1) % QPS_PER_PROCESS;
            let qp_num = self.wire.process_index * QPS_PER_PROCESS + self.last_qp_index;
            if let Entry::Vacant(entry) = self.qps.entry(qp_num) {
                entry.insert(QueuePair::new(config, hca_index, Counters::default()));
                return Ok(qp_num);
            }
        }
    }

    pub fn destroy_qp(&mut self, qp_num: u32) -> Result<(), Errno> {
        let Some(qp) = self.qps.get(&qp_num) else {
            return self.reject_call(
                Errno::INVAL,
                format!("ibv_destroy_qp: QP {qp_num} is already destroyed"),
            );
        };
        let config = qp.config;
        self.discard_events(config.handle);
        self.unmap_queue(self.pds[&config.pd], config.handle);
        self.stop_responder(qp_num);
        self.purge_completions(qp_num);
        self.qps.remove(&qp_num);
        for handle in config.cq_handles() {
            self.cqs.entry(handle).and_modify(|cq| cq.work_queue_count -= 1);
        }
        Ok(())
    }

    /// Returns the QP that a verb refers to. Fails if it is destroyed or its device has failed.
    pub fn get_usable_qp(&mut self, qp_num: u32) -> Result<&mut QueuePair, Errno> {
        let Some(qp) = self.qps.get(&qp_num) else {
            return self
                .reject_call(Errno::INVAL, format!("QP {qp_num} was used after ibv_destroy_qp"));
        };
        self.get_healthy_device(qp.hca_index)?;
        Ok(self.get_qp_mut(qp_num))
    }

    pub(super) fn get_qp_mut(&mut self, qp_num: u32) -> &mut QueuePair {
        self.qps.get_mut(&qp_num).expect("the QP is live")
    }

    /// Returns the new state.
    pub fn modify_qp(
        &mut self,
        qp_num: u32,
        requested_attr: &ibv_qp_attr,
        mask: u32,
    ) -> Result<ibv_qp_state, Errno> {
        let qp = self.get_usable_qp(qp_num)?;
        let (hca_index, current_state, attributes) =
            (qp.hca_index, qp.state, merge_attributes(qp.attributes, requested_attr, mask));
        let next_state =
            if mask & IBV_QP_STATE == 0 { current_state } else { requested_attr.qp_state };
        let matches_mask = |masks: TransitionMasks| {
            mask & !(masks.optional_mask | IBV_QP_STATE) == masks.required_mask
        };
        if !get_transition_masks(current_state, next_state).is_some_and(matches_mask) {
            return self.reject_call(
                Errno::INVAL,
                format!("ibv_modify_qp: invalid state change {current_state} -> {next_state}, attr_mask={mask:#x}"),
            );
        }
        if next_state != IBV_QPS_RESET && next_state != IBV_QPS_ERR {
            self.check_attributes(
                hca_index,
                &attributes,
                (next_state == IBV_QPS_RTR).then_some(requested_attr.ah_attr.port_num),
            )?;
        }
        match next_state {
            IBV_QPS_ERR => {
                self.enter_error_state(qp_num);
                if self.hcas[hca_index].device.drops_completions_in_error_state {
                    self.mark_completions_flushed(qp_num);
                }
            }
            IBV_QPS_RESET => {
                self.stop_responder(qp_num);
                self.purge_completions(qp_num);
                let qp = self.get_qp_mut(qp_num);
                *qp = QueuePair::new(qp.config, hca_index, qp.counters);
            }
            _ => {
                if (current_state, next_state) == (IBV_QPS_RTR, IBV_QPS_RTS) {
                    let config = self.get_qp_mut(qp_num).config;
                    self.map_push_page(self.pds[&config.pd], config.handle)?;
                }
                let qp = self.get_qp_mut(qp_num);
                (qp.state, qp.attributes) = (next_state, attributes);
            }
        }
        Ok(next_state)
    }

    /// `path_port` is `ah_attr.port_num` if this transition sets the path.
    fn check_attributes(
        &mut self,
        hca_index: usize,
        requested_attributes: &Attributes,
        path_port: Option<u8>,
    ) -> Result<(), Errno> {
        let Some(port) = self.hcas[hca_index].device.get_port(requested_attributes.port) else {
            return self.reject_call(
                Errno::INVAL,
                format!("ibv_modify_qp: port_num={} does not exist", requested_attributes.port),
            );
        };
        let is_in_range = usize::from(requested_attributes.pkey_index) < port.pkeys.len()
            && requested_attributes.timeout.max(requested_attributes.min_rnr_timer) < 32
            && requested_attributes.retry_count.max(requested_attributes.rnr_retry) < 8
            && requested_attributes.service_level < 16
            && requested_attributes.max_rd_atomic.max(requested_attributes.max_dest_rd_atomic)
                <= MAX_RD_ATOMIC
            && path_port.is_none_or(|port_num| {
                port_num == requested_attributes.port
                    && (256..=4096).contains(&requested_attributes.mtu)
            });
        if !is_in_range {
            return self.reject_call(
                Errno::INVAL,
                format!("ibv_modify_qp: an attribute is out of range: {requested_attributes:?}"),
            );
        }
        match (path_port, requested_attributes.peer_gid) {
            (Some(_), Some(_)) => route::resolve_route(port, requested_attributes, &self.host_file),
            (Some(_), None) if port.is_ethernet => {
                self.reject_call(Errno::INVAL, "ibv_modify_qp: RoCE requires ah_attr.is_global=1")
            }
            _ => Ok(()),
        }
    }

    /// Places the acknowledged writes and drops the others, so that the QP accesses no more memory.
    fn stop_responder(&mut self, qp_num: u32) {
        self.place_pending_writes(qp_num);
        self.commit_writes();
        self.discard_reorder_buffer(qp_num);
    }

    /// Moves the QP to the error state, in which all WRs are flushed.
    pub(super) fn enter_error_state(&mut self, qp_num: u32) {
        self.get_qp_mut(qp_num).state = IBV_QPS_ERR;
        self.stop_responder(qp_num);
        let delay_ms = self.hcas[self.qps[&qp_num].hca_index].device.flush_delay_ms;
        let qp = self.get_qp_mut(qp_num);
        qp.requester.abandon_attempt();
        if delay_ms > 0 && qp.flush_deadline.is_none() {
            let deadline = Instant::now() + Duration::from_millis(delay_ms.into());
            qp.flush_deadline = Some(deadline);
            self.timers.insert((deadline, qp_num));
            self.wire.ring_doorbell();
        }
        self.flush_wrs_if_due(qp_num);
    }

    /// Flushes the WRs of a QP in the error state, unless its flush delay is still running.
    pub(super) fn flush_wrs_if_due(&mut self, qp_num: u32) {
        if self.get_qp_mut(qp_num).flush_deadline.is_none_or(|deadline| deadline <= Instant::now())
        {
            self.flush_sends(qp_num);
            self.flush_receives(qp_num);
        }
    }

    /// How long a transition to RTR blocks before it fails with ETIMEDOUT.
    pub fn get_route_timeout(&self, qp_num: u32) -> Duration {
        let qp = self.qps.get(&qp_num);
        let port = qp.and_then(|qp| self.hcas[qp.hca_index].device.get_port(qp.attributes.port));
        Duration::from_millis(port.map_or(0, |port| port.route_timeout_ms).into())
    }

    /// Raises `event_type` and moves the QP to the error state, for a cause that no CQE reports.
    pub(super) fn fail_qp_with_event(&mut self, qp_num: u32, event_type: ibv_event_type) {
        let config = self.get_qp_mut(qp_num).config;
        self.raise_event(self.pds[&config.pd], Event { event_type, element_id: config.handle });
        self.enter_error_state(qp_num);
    }

    /// Applies `apply_update` to the counters of the QP and of its HCA.
    pub fn update_counters(&mut self, qp_num: u32, apply_update: impl Fn(&mut Counters)) {
        if let Some(qp) = self.qps.get_mut(&qp_num) {
            apply_update(&mut qp.counters);
            apply_update(&mut self.hcas[qp.hca_index].counters);
        }
    }
}
