//! The calls on an open comm: each resolves NCCL's handles, and locks the comm that they name.
//!
//! `isend`, `irecv` and `test` first try the comm's fast path, which is inlined into the ABI's entry
//! point and returns no error. Whatever it declines is repeated in the call's general form.

#![allow(unsafe_code)]

use std::iter;

use arrayvec::ArrayVec;

use super::comm_table::CommTable;
use super::handle::{HandleKind, OpaqueHandle};
use super::{RECV_COMMS, SEND_COMMS, get_plugin};
use crate::connection::{Comm, FastPathResult, RecvBuffer, RecvComm};
use crate::error::{Result, bail};
use crate::ib::mr_cache::DmaBuf;
use crate::memory::{MemoryType, MrHandle, RegisteredBuffer};
use crate::sys::address_range::AddressRange;
use crate::transport::MAX_RECVS;

/// Calls a function that is generic over the comm type, with the table that holds `$comm`.
macro_rules! call_with_table {
    ($function:ident($comm:expr $(, $argument:expr)*)) => {
        if $comm.has_kind(HandleKind::SendComm) {
            $function(&SEND_COMMS, $comm $(, $argument)*)
        } else {
            $function(&RECV_COMMS, $comm.ensure_kind(HandleKind::RecvComm)? $(, $argument)*)
        }
    };
}

/// Registers `range` with `comm`. The comm is not locked during `ibv_reg_mr`, so its transfers
/// continue.
///
/// # Safety
/// As for [`RegisteredBuffer::validate_range`].
pub unsafe fn reg_mr(
    comm: OpaqueHandle,
    range: AddressRange,
    memory_type: MemoryType,
    dmabuf: Option<DmaBuf<'_>>,
) -> Result<OpaqueHandle> {
    fn register_buffer<F: Comm>(
        table: &CommTable<F>,
        comm: OpaqueHandle,
        mut buffer: RegisteredBuffer,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<OpaqueHandle> {
        let access_policy = table.lock(comm.comm_id())?.base_mut().memory.policy();
        buffer.register_buffer(&access_policy, dmabuf)?;
        let MrHandle(mr_id) = table.lock(comm.comm_id())?.base_mut().memory.insert(buffer)?;
        Ok(OpaqueHandle::new(HandleKind::Mr, comm.comm_id(), mr_id))
    }
    // SAFETY: guaranteed by the caller.
    let buffer = unsafe { RegisteredBuffer::validate_range(range, memory_type) }?;
    call_with_table!(register_buffer(comm, buffer, dmabuf))
}

/// Deregisters `mr_handle`, which may be null. The MR is released after the comm has been unlocked.
pub fn dereg_mr(comm: OpaqueHandle, mr_handle: OpaqueHandle) -> Result<()> {
    fn deregister_buffer<F: Comm>(
        table: &CommTable<F>,
        comm: OpaqueHandle,
        mr_handle: MrHandle,
    ) -> Result<RegisteredBuffer> {
        table.lock(comm.comm_id())?.deregister_buffer(mr_handle)
    }
    // NCCL passes the null handles that a failed connect left.
    let Some(mr_handle) = resolve_mr_handle(comm, mr_handle)? else { return Ok(()) };
    call_with_table!(deregister_buffer(comm, mr_handle)).map(drop)
}

/// Closes `comm`, which must be a handle of `kind`.
pub fn close_comm(comm: OpaqueHandle, kind: HandleKind) -> Result<()> {
    fn close_comm<F: Comm>(table: &CommTable<F>, comm: OpaqueHandle) -> Result<()> {
        table.close_comm(comm.comm_id())
    }
    comm.ensure_kind(kind)?;
    call_with_table!(close_comm(comm))?;
    // Python's multiprocessing ends a worker without its exit handlers.
    if SEND_COMMS.is_empty() && RECV_COMMS.is_empty() {
        get_plugin()?.stats.publish_snapshot_now();
    }
    Ok(())
}

/// Returns `None` for a null handle, and an error for one that belongs to another comm.
#[inline(always)]
fn resolve_mr_handle(comm: OpaqueHandle, mr_handle: OpaqueHandle) -> Result<Option<MrHandle>> {
    if mr_handle.0 == 0 {
        return Ok(None);
    }
    if mr_handle.ensure_kind(HandleKind::Mr)?.comm_id() != comm.comm_id() {
        bail!(InvalidArgument, "mhandle was registered on another comm");
    }
    Ok(Some(MrHandle(mr_handle.object_id())))
}

/// One buffer of `isend`, `irecv` or `iflush`.
pub struct BufferArg {
    /// The handle from `regMr`, or null.
    pub mr_handle: OpaqueHandle,
    /// The buffer's address and size.
    pub range: AddressRange,
    /// The tag that matches a send to a receive buffer.
    pub tag: i32,
}

/// Gives the fast path the registers. A `#[cold]` general form would also be optimized for size.
#[cold]
fn mark_branch_cold() {}

/// Starts a send, and returns its request, or `None` if NCCL has to call again.
#[inline(always)]
pub fn isend(
    comm: OpaqueHandle,
    BufferArg { mr_handle, range, tag }: BufferArg,
) -> Result<Option<OpaqueHandle>> {
    let comm_id = comm.comm_id();
    if comm.has_kind(HandleKind::SendComm)
        && mr_handle.belongs_to(HandleKind::Mr, comm_id)
        && let Some(mut sender) = SEND_COMMS.try_lock_for_fast_path(comm_id)
    {
        let send_result = sender.try_isend(MrHandle(mr_handle.object_id()), range, tag);
        sender.unlock(true);
        match send_result {
            FastPathResult::Ready(seq) => {
                return Ok(Some(OpaqueHandle::new(HandleKind::SendRequest, comm_id, seq)));
            }
            FastPathResult::Pending => return Ok(None),
            FastPathResult::Declined => {}
        }
    }
    mark_branch_cold();
    run_general_isend(comm, mr_handle, range, tag)
}

#[inline(never)]
fn run_general_isend(
    comm: OpaqueHandle,
    mr_handle: OpaqueHandle,
    range: AddressRange,
    tag: i32,
) -> Result<Option<OpaqueHandle>> {
    let mr_handle = resolve_mr_handle(comm.ensure_kind(HandleKind::SendComm)?, mr_handle)?;
    let seq = SEND_COMMS.run_data_call(
        comm.comm_id(),
        #[inline(always)]
        |sender| sender.isend(mr_handle, range, tag),
    )?;
    Ok(seq.map(|seq| OpaqueHandle::new(HandleKind::SendRequest, comm.comm_id(), seq)))
}

/// Resolves `buffers`, runs `start_request` with the receive comm locked, and returns a handle of
/// `kind` for the request that it has started.
#[inline(always)]
fn call_with_recv_buffers(
    comm: OpaqueHandle,
    buffers: impl Iterator<Item = Result<BufferArg>>,
    kind: HandleKind,
    start_request: impl FnOnce(&mut RecvComm, &[RecvBuffer]) -> Result<Option<u32>>,
) -> Result<Option<OpaqueHandle>> {
    comm.ensure_kind(HandleKind::RecvComm)?;
    let mut recv_buffers = ArrayVec::<_, MAX_RECVS>::new();
    for buffer in buffers {
        let BufferArg { mr_handle, range, tag } = buffer?;
        recv_buffers.push(RecvBuffer {
            mr_handle: resolve_mr_handle(comm, mr_handle)?,
            range,
            tag,
        });
    }
    let seq = RECV_COMMS.run_data_call(
        comm.comm_id(),
        #[inline(always)]
        |receiver| start_request(receiver, &recv_buffers),
    )?;
    Ok(seq.map(|seq| OpaqueHandle::new(kind, comm.comm_id(), seq)))
}

/// Posts a receive, and returns its request, or `None` if NCCL has to call again. `is_gpu_polled`
/// says that a kernel may be polling the buffers.
#[inline(always)]
pub fn irecv(
    comm: OpaqueHandle,
    mut buffers: impl ExactSizeIterator<Item = Result<BufferArg>>,
    is_gpu_polled: bool,
) -> Result<Option<OpaqueHandle>> {
    if buffers.len() != 1 {
        mark_branch_cold();
        return run_general_irecv(comm, buffers, is_gpu_polled);
    }
    let Some(BufferArg { mr_handle, range, tag }) = buffers.next().transpose()? else {
        return Ok(None);
    };
    let comm_id = comm.comm_id();
    if comm.has_kind(HandleKind::RecvComm)
        && mr_handle.belongs_to(HandleKind::Mr, comm_id)
        && let Some(mut receiver) = RECV_COMMS.try_lock_for_fast_path(comm_id)
    {
        let seq = receiver.try_irecv(MrHandle(mr_handle.object_id()), range, tag, is_gpu_polled);
        receiver.unlock(true);
        if let Some(seq) = seq {
            return Ok(Some(OpaqueHandle::new(HandleKind::RecvRequest, comm_id, seq)));
        }
    }
    mark_branch_cold();
    run_general_irecv(comm, iter::once(Ok(BufferArg { mr_handle, range, tag })), is_gpu_polled)
}

#[inline(never)]
fn run_general_irecv(
    comm: OpaqueHandle,
    buffers: impl Iterator<Item = Result<BufferArg>>,
    is_gpu_polled: bool,
) -> Result<Option<OpaqueHandle>> {
    call_with_recv_buffers(
        comm,
        buffers,
        HandleKind::RecvRequest,
        #[inline(always)]
        |receiver, recv_buffers| receiver.irecv(recv_buffers, is_gpu_polled),
    )
}

/// Starts a GPUDirect flush, and returns its request, or `None` if none is needed.
pub fn iflush(
    comm: OpaqueHandle,
    buffers: impl Iterator<Item = Result<BufferArg>>,
) -> Result<Option<OpaqueHandle>> {
    call_with_recv_buffers(comm, buffers, HandleKind::FlushRequest, RecvComm::iflush)
}

/// Returns whether `request` is done. If so, `report_size` has been called with the size in bytes
/// of each of its messages.
#[inline(always)]
pub fn test(request: OpaqueHandle, mut report_size: impl FnMut(usize)) -> Result<bool> {
    let (comm_id, seq) = (request.comm_id(), request.object_id());
    macro_rules! try_fast_path {
        ($table:ident) => {
            if let Some(mut comm) = $table.try_lock_for_fast_path(comm_id) {
                match comm.try_test(seq) {
                    FastPathResult::Ready(size_bytes) => {
                        let will_call_again = comm.has_requests();
                        comm.unlock(will_call_again);
                        report_size(size_bytes);
                        return Ok(true);
                    }
                    FastPathResult::Pending => {
                        comm.unlock(true);
                        return Ok(false);
                    }
                    FastPathResult::Declined => comm.unlock(true),
                }
            }
        };
    }
    if request.has_kind(HandleKind::RecvRequest) {
        try_fast_path!(RECV_COMMS);
    } else if request.has_kind(HandleKind::SendRequest) {
        try_fast_path!(SEND_COMMS);
    }
    mark_branch_cold();
    run_general_test(request, report_size)
}

#[inline(never)]
fn run_general_test(request: OpaqueHandle, report_size: impl FnMut(usize)) -> Result<bool> {
    let (comm_id, seq) = (request.comm_id(), request.object_id());
    if request.has_kind(HandleKind::RecvRequest) {
        RECV_COMMS.run_data_call(comm_id, |receiver| receiver.test(seq, report_size))
    } else if request.has_kind(HandleKind::SendRequest) {
        Ok(SEND_COMMS.run_data_call(comm_id, |sender| sender.test(seq))?.map(report_size).is_some())
    } else if request.has_kind(HandleKind::FlushRequest) {
        RECV_COMMS.run_data_call(comm_id, |receiver| receiver.test_flush(seq))
    } else {
        bail!(InvalidArgument, "test: {:#x} is not a request", request.0)
    }
}
