//! A QP connected to itself, through which an HCA copies and flushes memory of its own host.

#![allow(unsafe_code)]

mod probe;

use std::sync::Arc;

pub use probe::probe_loopback;

use super::address::list_path_records;
use super::mr_cache::CachedMr;
use super::port::{IbPort, LoopbackSupport};
use super::qp::{ModifyQpError, connect_qp, create_qp};
use crate::error::{Error, IoContext, Result, bail, error};
use crate::sys::buffer::AnonymousMapping;
use crate::sys::verbs::{
    AccessFlags, CompletionQueue, Opcode, QpCapabilities, QueueContextId, QueuePair, RemoteAddress,
    SendData, SendWr, Sge,
};
use crate::wire::address::{Gid, PathRecord, Pkey, PortInfo};
use crate::wire::qp_connect::{QosParams, QpInfo};

/// Operations complete in posting order, and a completed one has placed its data. Dropping the QP
/// stops them.
pub struct LoopbackQp {
    qp: QueuePair,
    cq: Arc<CompletionQueue>,
    /// Declared before `flush_buffer`, so that it is deregistered before that is unmapped.
    flush_mr: Arc<CachedMr>,
    /// The target of flush reads. It is host memory, because mlx5 may scatter them with the CPU.
    flush_buffer: AnonymousMapping,
    port: Arc<IbPort>,
    posted_count: u64,
    completed_count: u64,
}

impl LoopbackQp {
    /// Enough for every buffer and every flush that a comm can have in flight.
    const MAX_OPERATIONS: usize = 256;
    /// A write takes two WRs.
    const MAX_SEND_WRS: usize = 2 * Self::MAX_OPERATIONS;

    /// Connects over the GID that [`probe_loopback`] found, or else the port's preferred one.
    pub fn open_on_port(port: &Arc<IbPort>) -> Result<Self> {
        let port_info = query_port_info(port)?;
        let loopback_support = port.loopback_support.lock().clone();
        let gid = match loopback_support {
            LoopbackSupport::Unsupported(error) => return Err(error),
            // A GID keeps its value, but not its index, when its address is added again.
            LoopbackSupport::OtherGid(probed_gid) => port.query_gids().into_iter().find(|gid| {
                gid.address == probed_gid.address && gid.roce_version == probed_gid.roce_version
            }),
            LoopbackSupport::PreferredGid => None,
        };
        let path = make_path_record(&port_info, gid)?;
        let loopback_qp = Self::create_qp(port, &path)?;
        loopback_qp.connect_qp(&path)?;
        Ok(loopback_qp)
    }

    /// Creates the QP in the INIT state.
    fn create_qp(port: &Arc<IbPort>, path: &PathRecord) -> Result<Self> {
        let create_resources = || {
            let max_send_wr = Self::MAX_SEND_WRS;
            let cq = CompletionQueue::new(
                &port.hca.context,
                max_send_wr,
                QueueContextId::generate_id(),
            )?;
            let capabilities = QpCapabilities { max_send_wr, max_recv_wr: 1, max_inline_data: 0 };
            let access_flags = AccessFlags::REMOTE_WRITE | AccessFlags::REMOTE_READ;
            let qp = create_qp(port, path, &cq, capabilities, access_flags)?;
            Ok((qp, cq, AnonymousMapping::new(1)?))
        };
        let (qp, cq, flush_buffer) =
            create_resources().context(format_args!("create a loopback QP on {port}"))?;
        let flush_mr = port.hca.register_pages(&flush_buffer, AccessFlags::LOCAL_WRITE)?;
        let port = port.clone();
        Ok(Self { qp, cq, flush_mr, flush_buffer, port, posted_count: 0, completed_count: 0 })
    }

    /// Moves the QP to RTS, with itself as the destination.
    fn connect_qp(&self, path: &PathRecord) -> Result<()> {
        let Self { qp, port, .. } = self;
        let qp_info = QpInfo { qp_num: qp.qp_num(), initial_psn: qp.initial_psn(), ece: None };
        let qos = QosParams {
            service_level: port.hca.config.service_level.unwrap_or(0),
            traffic_class: port.hca.config.traffic_class.unwrap_or(0),
        };
        connect_qp(port, path, qp, &qp_info, qos).or_else(
            |ModifyQpError { target_state, error }| {
                Err(error).context(format_args!("modify a loopback QP to {target_state} on {port}"))
            },
        )
    }

    /// The port of the QP.
    pub fn port(&self) -> &Arc<IbPort> {
        &self.port
    }

    /// Posts a copy by RDMA write, and returns its sequence number. It is complete when
    /// [`poll_completed`](Self::poll_completed) reaches that number.
    ///
    /// An HCA may acknowledge a write before it places the data, so the CQE is that of an RDMA read
    /// behind it. The MR of `destination` must therefore allow `REMOTE_READ`.
    pub fn post_write(&mut self, source: Sge, destination: RemoteAddress) -> Result<u64> {
        let write_wr = SendWr {
            opcode: Opcode::Write,
            local_data: SendData::Registered(source),
            remote_address: destination,
            wr_id: None,
        };
        let last_byte_address = destination.add_offset(source.range.len().saturating_sub(1));
        self.post_operation([write_wr, make_read_wr(self.make_flush_sge(), last_byte_address)])
    }

    /// Posts a copy by RDMA read, and returns its sequence number.
    pub fn post_read(&mut self, destination: Sge, source: RemoteAddress) -> Result<u64> {
        self.post_operation([make_read_wr(destination, source)])
    }

    /// Posts an RDMA read of one byte at `address`, and returns its sequence number. PCIe does not
    /// let it pass this HCA's earlier writes to that GPU.
    pub fn post_flush(&mut self, address: RemoteAddress) -> Result<u64> {
        self.post_read(self.make_flush_sge(), address)
    }

    fn make_flush_sge(&self) -> Sge {
        self.flush_mr.make_sge(self.flush_buffer.range())
    }

    /// Posts the WRs of one operation, of which only the last is signaled.
    fn post_operation<const N: usize>(&mut self, wrs: [SendWr; N]) -> Result<u64> {
        if self.posted_count - self.completed_count == Self::MAX_OPERATIONS as u64 {
            let max_operation_count = Self::MAX_OPERATIONS;
            bail!(
                InvalidUsage,
                "more than {max_operation_count} loopback copies and flushes are in flight"
            );
        }
        // SAFETY: no loopback WR is inline.
        unsafe { self.qp.post_send::<N>(&wrs) }.map_err(|error| self.make_transfer_error(error))?;
        self.posted_count += 1;
        Ok(self.posted_count)
    }

    /// Polls the CQ, and returns the number of operations that have completed since creation.
    pub fn poll_completed(&mut self) -> Result<u64> {
        if self.completed_count < self.posted_count {
            self.cq
                .poll(|_| self.completed_count += 1)
                .map_err(|error| self.make_transfer_error(error))?;
        }
        Ok(self.completed_count)
    }

    fn make_transfer_error(&self, cause: impl std::fmt::Display) -> Error {
        error!(System, "loopback transfer failed on {}: {cause}", self.port)
    }
}

/// Makes a signaled RDMA read.
fn make_read_wr(destination: Sge, source: RemoteAddress) -> SendWr {
    let local_data = SendData::Registered(destination);
    SendWr { opcode: Opcode::Read, local_data, remote_address: source, wr_id: Some(0) }
}

fn query_port_info(port: &IbPort) -> Result<Arc<PortInfo>> {
    port.query_port_info().map_err(|rejection| error!(System, "cannot use {port}: {rejection}"))
}

/// Returns the path from a port to itself, over `gid` or else its preferred GID.
fn make_path_record(port_info: &PortInfo, gid: Option<Gid>) -> Result<PathRecord> {
    let mut port_info = port_info.clone();
    if let Some(gid) = gid {
        port_info.gids = vec![gid];
    }
    // Whether a limited member can reach itself depends on the HCA, so the probe decides.
    for pkey in &mut port_info.pkeys {
        pkey.value |= Pkey::FULL_MEMBER_BIT;
    }
    match list_path_records(&port_info, &port_info) {
        Ok(mut paths) => Ok(paths.swap_remove(0)),
        Err(error) => bail!(System, "cannot use {}: {error}", port_info.name),
    }
}
