//! Posts work requests (WRs) and polls for their completions (CQEs).
//!
//! The device checks each registered address against a [`MemoryRegion`](super::MemoryRegion), so a
//! stale key results in an error CQE. The CPU reads inline data, with no such check.

use std::mem::MaybeUninit;
use std::{fmt, io, ptr};

use rustnet_bindings::verbs::*;
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use super::context::read_c_string;
use super::{CompletionQueue, QueuePair, check_errno};
use crate::sys::address_range::AddressRange;

/// The maximum number of WRs or CQEs in one `ibv_post_recv` or `ibv_poll_cq`.
const BATCH_SIZE: usize = 16;

/// A scatter/gather element: the local buffer of a WR.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sge {
    /// The buffer.
    pub range: AddressRange,
    /// The lkey of an MR that covers `range`.
    pub lkey: u32,
}

/// The remote buffer of an RDMA write or read.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RemoteAddress {
    /// The virtual address in the peer's process.
    pub address: u64,
    /// The rkey of the peer's MR.
    pub rkey: u32,
}

impl RemoteAddress {
    /// Returns the address `offset_bytes` further on, in the same MR.
    #[must_use]
    pub fn add_offset(self, offset_bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(offset_bytes as u64), ..self }
    }
}

/// The local data of a send WR.
#[derive(Clone, Copy)]
pub enum SendData {
    /// The device accesses the buffer when it processes the WR.
    Registered(Sge),
    /// The CPU copies the data into the WR, which saves the device a PCIe read. The data must be in
    /// host memory.
    Inline(AddressRange),
}

/// The operation of a send WR.
#[derive(Clone, Copy)]
pub enum Opcode {
    /// `IBV_WR_RDMA_WRITE`.
    Write,
    /// `IBV_WR_RDMA_WRITE_WITH_IMM`, which also gives the peer a CQE with this immediate data.
    WriteWithImm(u32),
    /// `IBV_WR_RDMA_READ`.
    Read,
}

/// An `ibv_send_wr` with at most one SGE.
#[derive(Clone, Copy)]
pub struct SendWr {
    /// The operation.
    pub opcode: Opcode,
    /// The source of a write, or the destination of a read.
    pub local_data: SendData,
    /// The destination of a write, or the source of a read.
    pub remote_address: RemoteAddress,
    /// The id for the CQE. With `None` the WR is unsignaled.
    pub wr_id: Option<u64>,
}

/// A CQE.
pub enum WorkCompletion {
    /// A signaled send WR with this `wr_id` has succeeded.
    SendComplete(u64),
    /// The peer's RDMA write with immediate data has arrived.
    RecvImm {
        /// The `wr_id` of the receive WR that was consumed.
        wr_id: u64,
        /// The immediate data, in host byte order.
        imm_data: u32,
    },
    /// The WR with this `wr_id` has failed or was flushed.
    Failed(u64),
}

/// An error CQE. Its opcode and length are undefined, so they are not kept.
#[derive(Debug)]
pub struct WcError {
    /// The CQE's status.
    pub status: ibv_wc_status,
    vendor_err: u32,
    /// The result of `ibv_wc_status_str`.
    description: String,
}

impl fmt::Display for WcError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, vendor_err, description } = self;
        let name = get_status_name(*status);
        write!(f, "status={name}({status}) vendor_err={vendor_err:#x} ({description})")
    }
}

/// Returns the name of a status that an RC QP can report, as in `verbs.h`.
fn get_status_name(status: ibv_wc_status) -> &'static str {
    macro_rules! match_names {
        ($($name:ident),+) => {
            match status {
                $($name => stringify!($name),)+
                _ => "unknown",
            }
        };
    }
    match_names! {
        IBV_WC_SUCCESS,
        IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_QP_OP_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR,
        IBV_WC_BAD_RESP_ERR, IBV_WC_LOC_ACCESS_ERR, IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_ACCESS_ERR,
        IBV_WC_REM_OP_ERR, IBV_WC_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_REM_ABORT_ERR,
        IBV_WC_FATAL_ERR, IBV_WC_RESP_TIMEOUT_ERR, IBV_WC_GENERAL_ERR
    }
}

/// Logs each CQE at the TRACE level.
///
/// # Safety
/// `ibv_poll_cq` must have filled each of `cqes`.
#[cold]
#[inline(never)]
unsafe fn trace_cqes(cqes: &[MaybeUninit<ibv_wc>]) {
    for cqe in cqes.iter().map(MaybeUninit::as_ptr) {
        // SAFETY: only the fields that are defined for the CQE's status and opcode are read.
        let (qp_num, wr_id, status, opcode, imm_data) = unsafe {
            let opcode = ((*cqe).status == IBV_WC_SUCCESS).then(|| (*cqe).opcode);
            let imm_data = (opcode == Some(IBV_WC_RECV_RDMA_WITH_IMM))
                .then(|| u32::from_be((*cqe).__bindgen_anon_1.imm_data));
            ((*cqe).qp_num, (*cqe).wr_id, (*cqe).status, opcode, imm_data)
        };
        tracing::trace!(
            qp_num,
            wr_id = format_args!("{wr_id:#x}"),
            status = format_args!("{}({status})", get_status_name(status)),
            opcode,
            imm_data,
            "work completion"
        );
    }
}

impl QueuePair {
    /// Posts `wrs`, at most `N`, in order with one `ibv_post_send`, and so one doorbell.
    ///
    /// # Safety
    /// Each [`SendData::Inline`] must be readable host memory.
    #[inline(always)]
    pub unsafe fn post_send<const N: usize>(&self, wrs: &[SendWr]) -> io::Result<()> {
        assert!(wrs.len() <= N);
        let mut sges = [const { MaybeUninit::<ibv_sge>::uninit() }; N];
        let mut raw_wrs = [const { MaybeUninit::<ibv_send_wr>::uninit() }; N];
        let mut list_head = ptr::null_mut();
        for ((wr, sge), raw_wr) in wrs.iter().zip(&mut sges).zip(&mut raw_wrs).rev() {
            let (start_address, len, lkey, inline_flag) = match wr.local_data {
                SendData::Registered(Sge { range, lkey }) => (range.start(), range.len(), lkey, 0),
                SendData::Inline(range) => {
                    assert!(!matches!(wr.opcode, Opcode::Read));
                    (range.start(), range.len(), 0, IBV_SEND_INLINE)
                }
            };
            let (opcode, imm_data) = match wr.opcode {
                Opcode::Write => (IBV_WR_RDMA_WRITE, 0),
                Opcode::WriteWithImm(imm_data) => (IBV_WR_RDMA_WRITE_WITH_IMM, imm_data),
                Opcode::Read => (IBV_WR_RDMA_READ, 0),
            };
            let raw_wr = raw_wr.as_mut_ptr();
            // SAFETY: these are the fields of `raw_wr` that an RDMA WR on an RC QP defines. The rest
            // are unions, which may stay uninitialized.
            unsafe {
                (*raw_wr).wr_id = wr.wr_id.unwrap_or(0);
                (*raw_wr).next = list_head;
                (*raw_wr).sg_list =
                    sge.write(ibv_sge { addr: start_address as u64, length: len as u32, lkey });
                // To some devices an SGE of length 0 means 2 GiB.
                (*raw_wr).num_sge = (len > 0).into();
                (*raw_wr).opcode = opcode;
                (*raw_wr).send_flags = inline_flag | wr.wr_id.map_or(0, |_| IBV_SEND_SIGNALED);
                (*raw_wr).__bindgen_anon_1.imm_data = imm_data.to_be();
                (*raw_wr).wr.rdma.remote_addr = wr.remote_address.address;
                (*raw_wr).wr.rdma.rkey = wr.remote_address.rkey;
            }
            list_head = raw_wr;
        }
        // SAFETY: the QP is alive, the WR list outlives the call, and the caller guarantees that
        // the inline data is readable.
        unsafe {
            let post_wrs = (*(*self.raw.as_ptr()).context).ops.post_send;
            check_errno(post_wrs.ok_or(io::ErrorKind::Unsupported)?(
                self.raw.as_ptr(),
                list_head,
                &mut list_head,
            ))
        }
    }

    /// Posts `wr_count` receive WRs with no SGE, one for each expected RDMA write with immediate data.
    /// Their CQEs carry `wr_id`.
    pub fn post_recv(&self, mut wr_count: usize, wr_id: u64) -> io::Result<()> {
        while wr_count > 0 {
            let mut raw_wrs = [const { MaybeUninit::uninit() }; BATCH_SIZE];
            let mut list_head = ptr::null_mut();
            for raw_wr in &mut raw_wrs[..wr_count.min(BATCH_SIZE)] {
                list_head =
                    raw_wr.write(ibv_recv_wr { wr_id, next: list_head, ..Default::default() });
            }
            // SAFETY: the QP is alive, and the WR list outlives the call.
            unsafe {
                let post_wrs = (*(*self.raw.as_ptr()).context).ops.post_recv;
                check_errno(post_wrs.ok_or(io::ErrorKind::Unsupported)?(
                    self.raw.as_ptr(),
                    list_head,
                    &mut list_head,
                ))?;
            }
            wr_count = wr_count.saturating_sub(BATCH_SIZE);
        }
        Ok(())
    }
}

impl CompletionQueue {
    /// Polls one batch of CQEs, passes each to `on_completion`, and returns their number. An error
    /// CQE means that its QP is in ERR. The first one is returned after the whole batch has been
    /// passed on.
    #[inline(always)]
    pub fn poll(&self, mut on_completion: impl FnMut(WorkCompletion)) -> Result<usize, WcError> {
        let mut cqes = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH_SIZE];
        // SAFETY: the CQ is alive, and `cqes` has `BATCH_SIZE` entries.
        let cqe_count = unsafe {
            let poll_cq = (*(*self.raw.as_ptr()).context).ops.poll_cq;
            poll_cq.map_or(-1, |poll_cq| {
                poll_cq(self.raw.as_ptr(), BATCH_SIZE as _, cqes.as_mut_ptr().cast())
            })
        };
        if cqe_count == 0 {
            return Ok(0);
        }
        let Some(cqes) = cqes.get(..cqe_count as usize) else {
            return Err(self.make_wc_error(IBV_WC_FATAL_ERR, 0));
        };
        if LevelFilter::current() == LevelFilter::TRACE {
            // SAFETY: the library filled these CQEs.
            unsafe { trace_cqes(cqes) };
        }
        let mut first_error = None;
        for cqe in cqes.iter().map(MaybeUninit::as_ptr) {
            // SAFETY: the library filled this CQE. Only fields that are defined for its status
            // and opcode are read.
            unsafe {
                let wr_id = (*cqe).wr_id;
                if (*cqe).status != IBV_WC_SUCCESS {
                    first_error.get_or_insert(((*cqe).status, (*cqe).vendor_err));
                    on_completion(WorkCompletion::Failed(wr_id));
                } else if (*cqe).opcode == IBV_WC_RECV_RDMA_WITH_IMM {
                    let imm_data = u32::from_be((*cqe).__bindgen_anon_1.imm_data);
                    on_completion(WorkCompletion::RecvImm { wr_id, imm_data });
                } else {
                    on_completion(WorkCompletion::SendComplete(wr_id));
                }
            }
        }
        match first_error {
            Some((status, vendor_err)) => Err(self.make_wc_error(status, vendor_err)),
            None => Ok(cqes.len()),
        }
    }

    #[cold]
    #[inline(never)]
    fn make_wc_error(&self, status: ibv_wc_status, vendor_err: u32) -> WcError {
        // SAFETY: the library returns a static string for any status.
        let description = unsafe { read_c_string((self.context.verbs.ibv_wc_status_str)(status)) };
        WcError { status, vendor_err, description }
    }
}
