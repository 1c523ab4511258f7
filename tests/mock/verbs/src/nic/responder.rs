//! The responder side of a QP.

use std::collections::VecDeque;
use std::mem;

use rustix::io::Errno;
use rustnet_bindings::verbs::*;

use super::Nic;
use super::completion::ReleasedSlots;
use super::dma::{self, Extent};
use super::memory::AccessError;
use super::reordering::ReorderBuffer;
use super::wire::{Operation, Packet, Response};
use crate::description::Port;

const PSN_SPACE: u32 = 1 << 24;

/// A posted receive WR.
struct RecvWr {
    wr_id: u64,
    sg_list: Vec<ibv_sge>,
}

/// The receive queue and PSN state of a QP.
#[derive(Default)]
pub struct Responder {
    recv_queue: VecDeque<RecvWr>,
    pub(super) used_slot_count: u32,
    accepted_fragment_count: u32,
    pub(super) reorder_buffer: ReorderBuffer,
}

/// An error that moves both QPs to the error state.
struct ProtocolError {
    /// The status of the requester's CQE.
    status: ibv_wc_status,
    /// The verbs usage error, or `None` for an injected fault.
    usage_error: Option<String>,
}

impl ProtocolError {
    fn from_invalid_request(reason: impl Into<String>) -> Self {
        Self { status: IBV_WC_REM_INV_REQ_ERR, usage_error: Some(reason.into()) }
    }

    fn from_access_error(status: ibv_wc_status, error: AccessError) -> Self {
        match error {
            AccessError::Violation(reason) => Self { status, usage_error: Some(reason) },
            AccessError::GpuUnreachable => Self { status: IBV_WC_LOC_PROT_ERR, usage_error: None },
        }
    }
}

impl Nic {
    pub fn post_recv(
        &mut self,
        qp_num: u32,
        wr_id: u64,
        sg_list: Vec<ibv_sge>,
    ) -> Result<(), Errno> {
        let qp = self.get_usable_qp(qp_num)?;
        let capabilities = qp.config.capabilities;
        if qp.state == IBV_QPS_RESET || sg_list.len() > capabilities.max_recv_sge as usize {
            return self.reject_call(
                Errno::INVAL,
                format!(
                    "ibv_post_recv: QP {qp_num} is in RESET, or num_sge={} exceeds max_recv_sge",
                    sg_list.len()
                ),
            );
        }
        if qp.responder.used_slot_count >= capabilities.max_recv_wr {
            return self.reject_call(
                Errno::NOMEM,
                format!("ibv_post_recv: the receive queue of QP {qp_num} is full"),
            );
        }
        qp.responder.used_slot_count += 1;
        qp.responder.recv_queue.push_back(RecvWr { wr_id, sg_list });
        if qp.state == IBV_QPS_ERR {
            self.flush_wrs_if_due(qp_num);
        }
        self.update_counters(qp_num, |counters| counters.recv_wr_count += 1);
        Ok(())
    }

    pub(super) fn flush_receives(&mut self, qp_num: u32) {
        for RecvWr { wr_id, .. } in mem::take(&mut self.get_qp_mut(qp_num).responder.recv_queue) {
            self.push_completion(
                qp_num,
                ibv_wc { wr_id, status: IBV_WC_WR_FLUSH_ERR, ..ibv_wc::default() },
                ReleasedSlots::Recv,
            );
        }
    }

    /// Returns the port that receives `packet`, or `None` for loopback within one port.
    pub(super) fn get_ingress_port(&self, packet: &Packet) -> Option<&Port> {
        let qp = self.qps.get(&packet.dest_qp_num)?;
        let source_qp = self.qps.get(&packet.packet_id.source_qp_num);
        let is_loopback = source_qp.is_some_and(|source_qp| {
            (source_qp.hca_index, source_qp.attributes.port) == (qp.hca_index, qp.attributes.port)
        });
        self.hcas[qp.hca_index].device.get_port(qp.attributes.port).filter(|_| !is_loopback)
    }

    /// Executes `packet`, and queues its reply.
    pub(super) fn handle_packet(&mut self, packet: Packet) {
        let (qp_num, packet_id) = (packet.dest_qp_num, packet.packet_id);
        // A packet does not carry its sender's QP number, and the reply goes to the connected peer.
        let is_from_peer = self
            .qps
            .get(&qp_num)
            .is_some_and(|qp| qp.attributes.peer_qp_num == packet_id.source_qp_num);
        let loses_acks =
            !is_from_peer || self.get_ingress_port(&packet).is_some_and(|port| port.loses_acks);
        let response =
            self.execute_packet(packet).unwrap_or_else(|ProtocolError { status, usage_error }| {
                self.drain_reorder_buffer(qp_num);
                if let Some(reason) = usage_error {
                    self.record_violation(format!(
                        "incoming request on QP {qp_num} failed with status {status}: {reason}"
                    ));
                } else {
                    self.consume_transfer_fault(qp_num);
                }
                let event_type = if status == IBV_WC_REM_INV_REQ_ERR {
                    IBV_EVENT_QP_REQ_ERR
                } else {
                    IBV_EVENT_QP_ACCESS_ERR
                };
                self.fail_qp_with_event(qp_num, event_type);
                Response::Nak(status)
            });
        let response = if loses_acks { Response::Lost } else { response };
        self.reply_in_order(qp_num, packet_id, response);
    }

    fn execute_packet(&mut self, packet: Packet) -> Result<Response, ProtocolError> {
        let Packet { dest_qp_num: qp_num, operation, offset, .. } = packet;
        let Some((remote_endpoint, local_endpoint)) = packet.source.zip(self.get_endpoint(qp_num))
        else {
            return Ok(Response::Lost);
        };
        let qp = &self.qps[&qp_num];
        let expected_psn =
            qp.attributes.receive_psn.wrapping_add(qp.responder.accepted_fragment_count);
        let psn_lag = expected_psn.wrapping_sub(packet.psn) % PSN_SPACE;
        let can_receive = matches!(qp.state, IBV_QPS_RTR | IBV_QPS_RTS);
        if !can_receive
            || psn_lag > PSN_SPACE / 2
            || !remote_endpoint.can_deliver(&local_endpoint, operation.length_bytes)
        {
            return Ok(Response::Lost);
        }
        if remote_endpoint.path_mtu != local_endpoint.path_mtu
            && operation.length_bytes > remote_endpoint.path_mtu.min(local_endpoint.path_mtu)
        {
            let reason = format!(
                "path MTU mismatch: remote {}, local {}",
                remote_endpoint.path_mtu, local_endpoint.path_mtu
            );
            return Err(ProtocolError::from_invalid_request(reason));
        }
        let (_, length_bytes) = operation.get_fragment_range(offset);
        let is_last_fragment = offset + length_bytes == operation.length_bytes as usize;
        let bytes = match operation.opcode {
            IBV_WR_RDMA_READ => self.execute_read(qp_num, operation, offset)?,
            // A duplicate PSN is acknowledged and has no effect, even if the packet carries new
            // data.
            _ if psn_lag > 0 => Vec::new(),
            IBV_WR_RDMA_WRITE => self.execute_write(packet)?,
            IBV_WR_RDMA_WRITE_WITH_IMM if !is_last_fragment => self.execute_write(packet)?,
            _ if qp.responder.recv_queue.is_empty() => {
                return Ok(Response::RnrNak { timer: qp.attributes.min_rnr_timer });
            }
            _ => self.execute_receive(packet, is_last_fragment)?,
        };
        let responder = &mut self.get_qp_mut(qp_num).responder;
        responder.accepted_fragment_count =
            responder.accepted_fragment_count.wrapping_add((psn_lag == 0).into());
        Ok(Response::Ack(bytes))
    }

    fn resolve_remote_memory(
        &self,
        qp_num: u32,
        operation: Operation,
        offset: usize,
        required_access: u32,
    ) -> Result<Vec<Extent>, ProtocolError> {
        let qp = &self.qps[&qp_num];
        if qp.attributes.access_flags & required_access == 0
            || (required_access == IBV_ACCESS_REMOTE_READ && qp.attributes.max_dest_rd_atomic == 0)
        {
            return Err(ProtocolError::from_invalid_request(
                "qp_access_flags or max_dest_rd_atomic forbids the operation",
            ));
        }
        let target = ibv_sge {
            addr: operation.address,
            length: operation.length_bytes,
            lkey: operation.key,
        };
        let is_empty_write =
            operation.length_bytes == 0 && required_access == IBV_ACCESS_REMOTE_WRITE;
        if is_empty_write && self.hcas[qp.hca_index].device.checks_empty_writes {
            self.resolve_sge(qp.config.pd, target, required_access)
                .map_err(|error| ProtocolError::from_access_error(IBV_WC_REM_ACCESS_ERR, error))?;
        }
        self.resolve_sg_list(
            qp.config.pd,
            &[target],
            required_access,
            operation.get_fragment_range(offset),
        )
        .map_err(|error| ProtocolError::from_access_error(IBV_WC_REM_ACCESS_ERR, error))
    }

    fn execute_read(
        &mut self,
        qp_num: u32,
        operation: Operation,
        offset: usize,
    ) -> Result<Vec<u8>, ProtocolError> {
        let extents =
            self.resolve_remote_memory(qp_num, operation, offset, IBV_ACCESS_REMOTE_READ)?;
        let Some(extent) = extents.first() else { return Ok(Vec::new()) };
        self.place_pending_writes(qp_num);
        self.drain_reorder_buffer(qp_num);
        if extent.gpu_pages.is_some() {
            self.write_batch.append(&mut self.hcas[self.qps[&qp_num].hca_index].unflushed_writes);
        }
        self.commit_writes();
        self.record_sent_bytes(qp_num, extent.length_bytes, &extents);
        Ok(dma::read_extents(&[extent]).swap_remove(0))
    }

    fn execute_write(&mut self, packet: Packet) -> Result<Vec<u8>, ProtocolError> {
        let qp_num = packet.dest_qp_num;
        let mut extents = self.resolve_remote_memory(
            qp_num,
            packet.operation,
            packet.offset,
            IBV_ACCESS_REMOTE_WRITE,
        )?;
        let is_reordered = self.get_ingress_port(&packet).is_some()
            && self.hcas[self.qps[&qp_num].hca_index].device.has_adaptive_routing;
        if is_reordered {
            self.place_pending_writes(qp_num);
            self.buffer_write(qp_num, extents, packet.payload);
        } else {
            self.drain_reorder_buffer(qp_num);
            // An RDMA write has one remote range, or none if it is empty.
            if let Some(extent) = extents.pop() {
                self.place_after_delay(qp_num, extent, packet.payload);
            }
        }
        Ok(Vec::new())
    }

    /// Executes a fragment of a send, or the last fragment of a write with immediate data.
    fn execute_receive(
        &mut self,
        packet: Packet,
        is_last_fragment: bool,
    ) -> Result<Vec<u8>, ProtocolError> {
        let Packet { dest_qp_num: qp_num, operation, offset, .. } = packet;
        let is_write = operation.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        let extents = match is_write {
            true => {
                self.resolve_remote_memory(qp_num, operation, offset, IBV_ACCESS_REMOTE_WRITE)?
            }
            false => self.resolve_recv_buffer(qp_num, operation, offset)?,
        };
        self.place_pending_writes(qp_num);
        self.drain_reorder_buffer(qp_num);
        self.place_payload(qp_num, extents, packet.payload);
        if is_last_fragment {
            let mut completion = ibv_wc { byte_len: operation.length_bytes, ..ibv_wc::default() };
            completion.opcode = if is_write { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV };
            if operation.opcode != IBV_WR_SEND {
                (completion.wc_flags, completion.__bindgen_anon_1.imm_data) =
                    (IBV_WC_WITH_IMM, operation.imm_data);
            }
            self.complete_recv_wr(qp_num, completion);
        }
        Ok(Vec::new())
    }

    fn resolve_recv_buffer(
        &mut self,
        qp_num: u32,
        operation: Operation,
        offset: usize,
    ) -> Result<Vec<Extent>, ProtocolError> {
        let qp = &self.qps[&qp_num];
        let sg_list = &qp.responder.recv_queue[0].sg_list;
        let capacity_bytes: u64 = sg_list.iter().map(|entry| u64::from(entry.length)).sum();
        let byte_range = operation.get_fragment_range(offset);
        let (status, error) =
            match self.resolve_sg_list(qp.config.pd, sg_list, IBV_ACCESS_LOCAL_WRITE, byte_range) {
                Ok(extents) if capacity_bytes >= operation.length_bytes.into() => {
                    return Ok(extents);
                }
                Ok(_) => (
                    IBV_WC_LOC_LEN_ERR,
                    ProtocolError::from_invalid_request(format!(
                        "a send of {} bytes exceeds the receive buffer of {capacity_bytes} bytes",
                        operation.length_bytes
                    )),
                ),
                Err(error) => (
                    IBV_WC_LOC_PROT_ERR,
                    ProtocolError::from_access_error(IBV_WC_REM_OP_ERR, error),
                ),
            };
        self.complete_recv_wr(qp_num, ibv_wc { status, ..ibv_wc::default() });
        Err(error)
    }

    fn complete_recv_wr(&mut self, qp_num: u32, completion: ibv_wc) {
        let RecvWr { wr_id, .. } =
            self.get_qp_mut(qp_num).responder.recv_queue.pop_front().expect("a posted receive");
        self.push_completion(qp_num, ibv_wc { wr_id, ..completion }, ReleasedSlots::Recv);
    }
}
