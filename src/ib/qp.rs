//! Creates an RC QP and takes it through INIT, RTR and RTS, with a debug event for each step.

use std::io;
use std::sync::Arc;

use super::port::IbPort;
use crate::sys::verbs::{AccessFlags, CompletionQueue, QpCapabilities, QueuePair, RemoteQpInfo};
use crate::wire::address::{NextHop, PathRecord, mtu_to_bytes};
use crate::wire::qp_connect::{QosParams, QpInfo, QpTargetState};

/// A failed `ibv_modify_qp`.
pub struct ModifyQpError {
    /// The state that the QP did not reach.
    pub target_state: QpTargetState,
    /// The error of the call.
    pub error: io::Error,
}

/// Creates a QP on `port` and moves it to INIT, with the local P_Key of `path`. `access_flags` are
/// the operations that the peer may request.
pub fn create_qp(
    port: &IbPort,
    path: &PathRecord,
    cq: &Arc<CompletionQueue>,
    capabilities: QpCapabilities,
    access_flags: AccessFlags,
) -> io::Result<QueuePair> {
    let qp = QueuePair::new(cq, port.port_num, capabilities)?;
    let (qp_num, pkey_index) = (qp.qp_num(), path.local.pkey.index);
    tracing::debug!(
        %port,
        qp_num,
        max_send_wr = capabilities.max_send_wr,
        max_recv_wr = capabilities.max_recv_wr,
        max_inline_data = qp.max_inline_data(),
        "QP created"
    );
    qp.modify_to_init(pkey_index, access_flags)?;
    tracing::debug!(%port, qp_num, pkey_index, "QP modified to INIT");
    Ok(qp)
}

/// Moves `qp` from INIT to RTR and then to RTS, connected to the QP `remote` over `path`.
pub fn connect_qp(
    port: &IbPort,
    path: &PathRecord,
    qp: &QueuePair,
    remote: &QpInfo,
    qos: QosParams,
) -> Result<(), ModifyQpError> {
    let NextHop { dlid, grh } = path.get_next_hop(qos.traffic_class);
    qp.modify_to_rtr(RemoteQpInfo {
        qp_num: remote.qp_num,
        initial_psn: remote.initial_psn,
        mtu: path.mtu,
        service_level: qos.service_level,
        lid: dlid,
        grh,
    })
    .map_err(|error| ModifyQpError { target_state: QpTargetState::Rtr, error })?;
    let qp_num = qp.qp_num();
    tracing::debug!(
        %port,
        qp_num,
        dest_qp_num = remote.qp_num,
        rq_psn = remote.initial_psn,
        mtu = mtu_to_bytes(path.mtu),
        sgid_index = path.local.gid.index,
        sgid = %path.local.gid.address,
        dgid = %path.remote.gid.address,
        dlid,
        sl = qos.service_level,
        tc = qos.traffic_class,
        "QP modified to RTR"
    );
    let (timeout, retry_cnt) = (port.hca.config.timeout_exponent, port.hca.config.retry_count);
    qp.modify_to_rts(timeout, retry_cnt)
        .map_err(|error| ModifyQpError { target_state: QpTargetState::Rts, error })?;
    let sq_psn = qp.initial_psn();
    tracing::debug!(%port, qp_num, sq_psn, timeout, retry_cnt, "QP modified to RTS");
    Ok(())
}
