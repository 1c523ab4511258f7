//! Creates and connects the QPs of a path, and probes that they carry packets.

use std::io;
use std::sync::Arc;

use itertools::Itertools;

use super::{AnyQps, QpSet, QpState, Rail};
use crate::ib::port::IbPort;
use crate::ib::qp::{ModifyQpError, connect_qp, create_qp};
use crate::os_error::OsError;
use crate::sys;
use crate::sys::verbs::{
    AccessFlags, CompletionQueue, QpCapabilities, QueueContextId, RemoteAddress,
};
use crate::transport::fault::PathFault;
use crate::transport::path::{PathInfo, PathKind};
use crate::transport::rdma::config::RdmaConfig;
use crate::transport::rdma::control_buffer::{CTS_BYTES, ControlBuffer};
use crate::transport::rdma::cts_codec::CtsCodec;
use crate::wire::address::{LinkLayer, PathRecord, mtu_to_bytes};
use crate::wire::cts::{MAX_INFLIGHT, MAX_RAILS};
use crate::wire::qp_connect::{
    ConnectError, ConnectErrorKind, ConnectReply, ConnectRequest, QosParams, QpInfo,
};

/// The limit for one path, as NCCL's `NCCL_IB_MAX_QPS`.
const MAX_QPS: usize = 128;
/// A ConnectX pins its queues, rounds each up to a power of two, and gives a WR 192 bytes besides
/// its inline data. These sizes just fit a 32 KiB send queue and an 8 KiB CQ.
const SENDER_QP_CAPABILITIES: QpCapabilities =
    QpCapabilities { max_send_wr: 126, max_recv_wr: 1, max_inline_data: 60 };
const RECEIVER_QP_CAPABILITIES: QpCapabilities =
    QpCapabilities { max_send_wr: 32, max_recv_wr: MAX_INFLIGHT, max_inline_data: 4 * CTS_BYTES };

/// The parameters of a `QpSet` that differ between the sender and the receiver.
struct QpSetParams {
    qp_count: usize,
    capabilities: QpCapabilities,
    qos: QosParams,
    cts_salt: u64,
}

impl QpSet {
    /// Creates the sender's QPs in the INIT state. Each of `rail_paths` is an index in `ports`, and the
    /// path from that port. Pass the receiver's reply to [`connect_qps`](Self::connect_qps).
    pub fn create_initiator(
        ports: &[Arc<IbPort>],
        rail_paths: &[(usize, PathRecord)],
        qos: QosParams,
        config: RdmaConfig,
    ) -> Result<(Self, ConnectRequest), ConnectError> {
        let qp_count = rail_paths.len() * config.qps_per_rail.min(MAX_QPS / rail_paths.len());
        let cts_salt = sys::generate_random();
        let params = QpSetParams { qp_count, capabilities: SENDER_QP_CAPABILITIES, qos, cts_salt };
        let qp_set = Self::create_qps(ports, rail_paths, params, config)?;
        let sender = qp_set.build_connect_reply(|_| config.uses_ece);
        let paths = rail_paths.iter().map(|(_, path)| path.clone()).collect();
        Ok((qp_set, ConnectRequest { paths, sender, qos, cts_salt }))
    }

    /// Creates the receiver's QPs on the `ports` that `request` names, and moves them to RTS.
    pub fn create_responder(
        request: &ConnectRequest,
        ports: &[Arc<IbPort>],
        config: RdmaConfig,
    ) -> Result<(Self, ConnectReply), ConnectError> {
        let mut rail_paths = Vec::new();
        for sender_path in &request.paths {
            let path = sender_path.clone().swap_endpoints();
            rail_paths.push((find_local_port(ports, &path)?, path));
        }
        let is_roce =
            rail_paths.first().is_some_and(|(_, path)| path.link_layer == LinkLayer::Roce);
        let params = QpSetParams {
            qp_count: request.sender.qps.len(),
            capabilities: RECEIVER_QP_CAPABILITIES,
            qos: config.resolve_receiver_qos(request.qos, is_roce),
            cts_salt: request.cts_salt,
        };
        let mut qp_set = Self::create_qps(ports, &rail_paths, params, config)?;
        let accepted_ece = qp_set.connect_qps(&request.sender)?;
        let reply = qp_set.build_connect_reply(|qp_index| accepted_ece[qp_index]);
        Ok((qp_set, reply))
    }

    fn create_qps(
        ports: &[Arc<IbPort>],
        rail_paths: &[(usize, PathRecord)],
        params: QpSetParams,
        config: RdmaConfig,
    ) -> Result<Self, ConnectErrorKind> {
        let QpSetParams { qp_count, mut capabilities, qos, cts_salt } = params;
        let rail_count = rail_paths.len();
        if !(1..=MAX_RAILS).contains(&rail_count) || !(rail_count..=MAX_QPS).contains(&qp_count) {
            return Err(ConnectErrorKind::QpCountOutOfRange { qp_count, rail_count });
        }
        let port_indices = rail_paths.iter().map(|(port_index, _)| *port_index).collect_vec();
        if !port_indices.iter().all(|&index| ports[index].uses_inline_data()) {
            capabilities.max_inline_data = 0;
        }
        let control_buffer = ControlBuffer::allocate_for_hca(&ports[port_indices[0]].hca)
            .map_err(|error| ConnectErrorKind::AllocationFailed(OsError::new(&error)))?;
        let queue_context = QueueContextId::generate_id();
        let cqe_count =
            qp_count.div_ceil(rail_count) * (capabilities.max_send_wr + capabilities.max_recv_wr);
        let rails: Vec<_> = rail_paths
            .iter()
            .map(|(port_index, path)| {
                Rail::new(&ports[*port_index], path, &control_buffer, cqe_count, queue_context)
            })
            .try_collect()?;
        let qp_rails = rails.iter().cycle().take(qp_count);
        let qps = qp_rails.map(|rail| QpState::new(rail, capabilities)).try_collect()?;
        Ok(Self {
            qps,
            rails,
            control_buffer,
            cts_codec: CtsCodec::new(cts_salt),
            path_info: PathInfo { kind: PathKind::Rdma, port_indices },
            config,
            qos,
            queue_context,
            send_queue_depth: capabilities.max_send_wr - 1,
        })
    }

    /// Describes this end to the peer. `uses_ece` is called with each QP index.
    fn build_connect_reply(&self, uses_ece: impl Fn(usize) -> bool) -> ConnectReply {
        let qps = self.qps.iter().enumerate().map(|(qp_index, QpState { qp, .. })| QpInfo {
            qp_num: qp.qp_num(),
            initial_psn: qp.initial_psn(),
            ece: if uses_ece(qp_index) { qp.query_ece() } else { None },
        });
        let buffer_start = self.control_buffer.get_subrange(0, 0);
        let control_buffers =
            self.rails.iter().map(|rail| rail.control_mr.make_remote_address(buffer_start));
        ConnectReply { qps: qps.collect(), control_buffers: control_buffers.collect() }
    }

    /// Moves each QP through RTR to RTS, connected to the QP of `peer` with the same index. Returns
    /// for each QP whether it accepted the peer's ECE options.
    pub fn connect_qps(&mut self, peer: &ConnectReply) -> Result<Vec<bool>, ConnectError> {
        let (local_count, remote_count) = (self.qps.len(), peer.qps.len());
        if remote_count != local_count || peer.control_buffers.len() != self.rails.len() {
            return Err(ConnectErrorKind::QpCountMismatch { local_count, remote_count }.into());
        }
        for (rail, address) in self.rails.iter_mut().zip(&peer.control_buffers) {
            rail.remote_control_buffer = *address;
        }
        let mut accepted_ece = Vec::new();
        for (qp_index, remote) in peer.qps.iter().enumerate() {
            let (qp, Rail { port, path, .. }) = (&self.qps[qp_index].qp, self.get_rail(qp_index));
            accepted_ece.push(remote.ece.is_some_and(|ece| qp.set_ece(ece).is_ok()));
            if let Err(ModifyQpError { target_state, error }) =
                connect_qp(port, path, qp, remote, self.qos)
            {
                let is_retryable = error.kind() == io::ErrorKind::TimedOut
                    || self.config.retries_all_modify_errors;
                let (port, error) = (port.to_string(), OsError::new(&error));
                let reason = ConnectErrorKind::ModifyQpFailed { target_state, port, error };
                return Err(ConnectError { reason, is_retryable });
            }
        }
        Ok(accepted_ece)
    }

    /// Posts `write_count` RDMA writes of one MTU on each QP, of which the last is signaled.
    pub fn post_probe(&mut self, write_count: usize) -> Result<(), PathFault> {
        for qp_index in 0..self.qps.len() {
            let mtu_bytes = mtu_to_bytes(self.get_rail(qp_index).path.mtu);
            for write_number in 1..=write_count {
                self.write_control_buffer::<AnyQps>(
                    qp_index,
                    0,
                    mtu_bytes,
                    write_number == write_count,
                )?;
            }
        }
        Ok(())
    }

    /// Whether no QP has a send WR in flight.
    pub fn is_idle(&self) -> bool {
        self.qps.iter().all(|qp_state| qp_state.in_flight_count == 0)
    }

    /// Polls the CQs, and returns whether every write of [`post_probe`](Self::post_probe) is complete.
    pub fn poll_probe(&mut self) -> Result<bool, PathFault> {
        self.poll::<AnyQps>(|_, _| {})?;
        Ok(self.is_idle())
    }
}

/// Returns the index in `ports` of the port that has the address `path.local`.
fn find_local_port(ports: &[Arc<IbPort>], path: &PathRecord) -> Result<usize, ConnectErrorKind> {
    let port_name = &path.local.port_name;
    let Some(port_index) = ports.iter().position(|port| port.to_string() == *port_name) else {
        return Err(ConnectErrorKind::UnknownPort { port: port_name.clone() });
    };
    ports[port_index].validate_path(path).map_err(ConnectErrorKind::StalePath)?;
    Ok(port_index)
}

impl Rail {
    /// Creates a CQ of `cqe_count` entries, and registers `control_buffer` with the port's HCA.
    fn new(
        port: &Arc<IbPort>,
        path: &PathRecord,
        control_buffer: &ControlBuffer,
        cqe_count: usize,
        queue_context: QueueContextId,
    ) -> Result<Self, ConnectErrorKind> {
        let hca = &port.hca;
        let cq = CompletionQueue::new(&hca.context, cqe_count, queue_context).map_err(|error| {
            let error = OsError::from_pinning(&error);
            ConnectErrorKind::CreateCqFailed { port: port.to_string(), error }
        })?;
        let control_mr = hca
            .register_pages(control_buffer.slab_mapping(), AccessFlags::REMOTE_WRITE)
            .map_err(|error| ConnectErrorKind::RegistrationFailed { reason: error.to_string() })?;
        Ok(Self {
            port: port.clone(),
            path: path.clone(),
            cq,
            control_mr,
            remote_control_buffer: RemoteAddress::default(),
            last_event_count: None,
            port_fault: None,
        })
    }
}

impl QpState {
    /// Creates a QP on `rail`, in the INIT state.
    fn new(rail: &Rail, capabilities: QpCapabilities) -> Result<Self, ConnectErrorKind> {
        let Rail { port, path, cq, .. } = rail;
        let qp = create_qp(port, path, cq, capabilities, AccessFlags::REMOTE_WRITE).map_err(
            |error| {
                let error = OsError::from_pinning(&error);
                ConnectErrorKind::CreateQpFailed { port: port.to_string(), error }
            },
        )?;
        Ok(Self {
            qp,
            in_flight_count: 0,
            unsignaled_count: 0,
            posted_recv_count: 0,
            unacked_since: None,
        })
    }
}
