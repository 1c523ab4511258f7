//! Detects that a path has failed or stalled, and fences it.

use std::thread;
use std::time::{Duration, Instant};

use rustnet_bindings::verbs::*;

use super::{AnyQps, QpEvent, QpSet, Rail};
use crate::error::error;
use crate::sys::verbs::{QueueContextId, WcError};
use crate::transport::fault::{PathFault, RdmaFault, RdmaFaultKind};
use crate::transport::rdma::control_buffer::ControlBuffer;

/// How long a QP in the error state has to flush its receive WRs. A failed HCA never does.
const QP_FLUSH_TIMEOUT: Duration = Duration::from_millis(2);
const QP_FLUSH_POLL_INTERVAL: Duration = Duration::from_micros(100);

impl QpSet {
    /// Polls each CQ until it is empty, and ignores error CQEs.
    pub(in crate::transport::rdma) fn drain_cqs(
        &mut self,
        mut on_event: impl FnMut(&ControlBuffer, QpEvent),
    ) {
        for rail_index in 0..self.rails.len() {
            while !matches!(
                self.poll_cq::<AnyQps>(rail_index, &mut on_event),
                Ok(0) | Err(WcError { status: IBV_WC_FATAL_ERR, .. })
            ) {}
        }
    }

    /// Moves every QP to the error state, and reports each message that arrived before that. The
    /// sender must have stopped, so that it sees no ACK for a message that arrives meanwhile.
    pub(in crate::transport::rdma) fn fence_qps(
        &mut self,
        mut on_event: impl FnMut(&ControlBuffer, QpEvent),
    ) {
        // On ionic, the error state turns unpolled successful CQEs into flush errors.
        self.drain_cqs(&mut on_event);
        for (qp_index, qp_state) in self.qps.iter().enumerate() {
            qp_state.qp.modify_to_error();
            let (port, qp_num) = (&self.get_rail(qp_index).port, qp_state.qp.qp_num());
            tracing::debug!(%port, qp_num, "QP modified to ERR");
        }
        // An HCA flushes asynchronously, so an empty CQ does not show that no CQE will follow.
        let deadline = Instant::now() + QP_FLUSH_TIMEOUT;
        loop {
            let is_last_pass = self.qps.iter().all(|qp_state| qp_state.posted_recv_count == 0)
                || Instant::now() > deadline;
            self.drain_cqs(&mut on_event);
            if is_last_pass {
                return;
            }
            thread::sleep(QP_FLUSH_POLL_INTERVAL);
        }
    }

    /// Implements [`Path::check_health`](crate::transport::Path::check_health).
    pub(in crate::transport::rdma) fn check_health(
        &mut self,
        now: Instant,
        should_probe_peer: bool,
    ) -> Result<Duration, PathFault> {
        for rail in &mut self.rails {
            rail.check_async_events(self.queue_context)?;
        }
        let mut max_unacked_time = Duration::ZERO;
        for qp_index in 0..self.qps.len() {
            let qp_state = &self.qps[qp_index];
            // Only the CQE of a signaled WR shows that the WRs before it were acknowledged.
            let has_signaled_wr = qp_state.in_flight_count != qp_state.unsignaled_count;
            if !has_signaled_wr && (qp_state.unsignaled_count > 0 || should_probe_peer) {
                self.write_control_buffer::<AnyQps>(qp_index, 0, 0, true)?;
            }
            let qp_state = &mut self.qps[qp_index];
            if qp_state.in_flight_count > 0 {
                let unacked_since = *qp_state.unacked_since.get_or_insert(now);
                max_unacked_time =
                    max_unacked_time.max(now.saturating_duration_since(unacked_since));
            }
        }
        for rail in &mut self.rails {
            rail.check_port_recovery(max_unacked_time)?;
        }
        Ok(max_unacked_time)
    }

    /// Adds the state of a rail's local port to `kind`.
    #[cold]
    pub(super) fn make_path_fault(&self, rail_index: usize, kind: RdmaFaultKind) -> PathFault {
        let port = &self.rails[rail_index].port;
        // The async event behind a failed call is more specific, and may not have been read yet.
        port.hca.read_async_events();
        let port_rejection = port.query_port_info().err();
        let outages = port.hca.get_repeated_outages(port.port_num);
        RdmaFault { kind, port_rejection, outages }.into()
    }

    /// Decides from a CQE's status whether another path could succeed.
    #[cold]
    pub(super) fn classify_wc_error(&self, rail_index: usize, wc_error: WcError) -> PathFault {
        let port = &self.rails[rail_index].port;
        let make_error =
            |hint: &str| error!(System, "work completion error on {port}: {wc_error}. {hint}");
        match wc_error.status {
            IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_LEN_ERR | IBV_WC_LOC_ACCESS_ERR => {
                PathFault::Fatal(make_error(
                    "The NIC could not access the buffer. With GPU memory, PCIe ACS or an IOMMU is \
                     the usual cause, and `rustnet doctor` checks for it; otherwise report it as a bug",
                ))
            }
            IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => {
                PathFault::Rejected(make_error("The peer's NIC rejected the RDMA write"))
            }
            _ => {
                let (port_name, counters) = (port.to_string(), port.describe_error_counters());
                let kind = RdmaFaultKind::WorkCompletion { port_name, wc_error, counters };
                self.make_path_fault(rail_index, kind)
            }
        }
    }
}

impl Rail {
    /// If the HCA has had async events since the last call, checks whether they affect this rail.
    fn check_async_events(&mut self, queue_context: QueueContextId) -> Result<(), PathFault> {
        let hca = &self.port.hca;
        let event_count = hca.event_count();
        if self.last_event_count.replace(event_count) == Some(event_count) {
            return Ok(());
        }
        let make_fault = |kind| {
            let outages = hca.get_repeated_outages(self.port.port_num);
            PathFault::from(RdmaFault { kind, port_rejection: None, outages })
        };
        if let Some(event) = hca.take_fatal_queue_event(queue_context) {
            return Err(make_fault(RdmaFaultKind::AsyncEvent {
                device_name: hca.name.clone(),
                event,
            }));
        }
        if let Err(stale_path) = self.port.validate_path(&self.path) {
            self.port_fault = Some(make_fault(RdmaFaultKind::StalePath(stale_path)));
        }
        Ok(())
    }

    /// Returns `port_fault` until the port is valid again and no WR waits for a retransmission.
    fn check_port_recovery(&mut self, unacked_time: Duration) -> Result<(), PathFault> {
        self.port_fault
            .take_if(|_| unacked_time.is_zero() && self.port.validate_path(&self.path).is_ok());
        self.port_fault.clone().map_or(Ok(()), Err)
    }
}
