//! Memory registration and the data path. The suffix of a function is the ABI version that
//! introduced its signature.

use std::ffi::c_int;
use std::fmt::Display;
use std::os::fd::BorrowedFd;

use rustnet_bindings::nccl::*;

use super::{VoidPtr, guard_ffi_call, read_arg, return_handle, to_handle, write_output_parameter};
use crate::config::get_settings;
use crate::error::{Error, Result, bail, error};
use crate::ib::mr_cache::DmaBuf;
use crate::memory::MemoryType;
use crate::plugin::comm::{self, BufferArg};
use crate::plugin::handle::OpaqueHandle;
use crate::sys::address_range::AddressRange;
use crate::transport::MAX_RECVS;

/// The type of a size parameter: `int` in older ABI versions, and `size_t` in newer ones.
pub trait AbiSize: Copy + Display + TryInto<usize> {}
impl AbiSize for c_int {}
impl AbiSize for usize {}

/// Rejects a negative `size_bytes`, a range that wraps around, and a null `buffer_pointer` with a
/// nonzero `size_bytes`.
#[inline(always)]
fn make_range(buffer_pointer: VoidPtr, size_bytes: impl AbiSize) -> Result<AddressRange> {
    let range = size_bytes
        .try_into()
        .ok()
        .and_then(|len| AddressRange::new(buffer_pointer.expose_provenance(), len));
    let range = range.filter(|range| range.is_empty() || !buffer_pointer.is_null());
    range.ok_or_else(|| make_range_error(buffer_pointer, size_bytes))
}

#[cold]
#[inline(never)]
fn make_range_error(buffer_pointer: VoidPtr, size_bytes: impl AbiSize) -> Error {
    error!(InvalidArgument, "invalid buffer: data={buffer_pointer:p} size={size_bytes}")
}

#[cold]
#[inline(never)]
fn make_buffer_count_error(buffer_count: c_int) -> Error {
    error!(InvalidArgument, "irecv or iflush: n={buffer_count} is outside 1 to {MAX_RECVS}")
}

/// # Safety
/// `range` must stay mapped until it is deregistered.
unsafe fn register_range(
    comm: VoidPtr,
    range: AddressRange,
    memory_type: c_int,
    dmabuf: Option<DmaBuf<'_>>,
) -> Result<Option<OpaqueHandle>> {
    let memory_type = match memory_type {
        NCCL_PTR_HOST => MemoryType::Host,
        NCCL_PTR_CUDA => MemoryType::Gpu,
        _ => bail!(
            InvalidArgument,
            "regMr: type={memory_type} is not NCCL_PTR_HOST or NCCL_PTR_CUDA"
        ),
    };
    // SAFETY: guaranteed by the caller.
    unsafe { comm::reg_mr(to_handle(comm), range, memory_type, dmabuf) }.map(Some)
}

/// `regMr`.
pub unsafe extern "C" fn reg_mr<S: AbiSize>(
    comm: VoidPtr,
    buffer_pointer: VoidPtr,
    size_bytes: S,
    memory_type: c_int,
    mr_handle: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's pointer is valid, and it frees no memory that is registered.
    unsafe {
        return_handle(mr_handle, || {
            register_range(comm, make_range(buffer_pointer, size_bytes)?, memory_type, None)
        })
    }
}

/// `regMrDmaBuf`. With a negative `dmabuf_fd` it is the same as `regMr`.
pub unsafe extern "C" fn reg_mr_dmabuf(
    comm: VoidPtr,
    buffer_pointer: VoidPtr,
    size_bytes: usize,
    memory_type: c_int,
    offset: u64,
    dmabuf_fd: c_int,
    mr_handle: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: as for `reg_mr`, and NCCL closes `dmabuf_fd` only after this call has returned.
    unsafe {
        let dmabuf = (dmabuf_fd >= 0).then(|| (BorrowedFd::borrow_raw(dmabuf_fd), offset));
        return_handle(mr_handle, || {
            register_range(comm, make_range(buffer_pointer, size_bytes)?, memory_type, dmabuf)
        })
    }
}

/// `deregMr`.
pub extern "C" fn dereg_mr(comm: VoidPtr, mr_handle: VoidPtr) -> ncclResult_t {
    guard_ffi_call(|| comm::dereg_mr(to_handle(comm), to_handle(mr_handle)))
}

/// `isend` of v6 to v9. `request` is set to null if NCCL has to call again.
#[inline(never)]
pub unsafe extern "C" fn isend_v6<S: AbiSize>(
    comm: VoidPtr,
    buffer_pointer: VoidPtr,
    size_bytes: S,
    tag: c_int,
    mr_handle: VoidPtr,
    request: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's pointer is valid.
    unsafe {
        return_handle(
            request,
            #[inline(always)]
            || {
                let range = make_range(buffer_pointer, size_bytes)?;
                comm::isend(
                    to_handle(comm),
                    BufferArg { mr_handle: to_handle(mr_handle), range, tag },
                )
            },
        )
    }
}

/// `isend` from v10.
pub unsafe extern "C" fn isend_v10(
    comm: VoidPtr,
    buffer_pointer: VoidPtr,
    size_bytes: usize,
    tag: c_int,
    mr_handle: VoidPtr,
    _profiler_handle: VoidPtr,
    request: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: the callee has the same safety contract.
    unsafe { isend_v6(comm, buffer_pointer, size_bytes, tag, mr_handle, request) }
}

/// Reads the parallel arrays of `irecv` or `iflush`. The latter has no `tags`.
///
/// # Safety
/// Each array that is not null must have `buffer_count` items for as long as the iterator lives.
#[inline(always)]
unsafe fn read_buffer_args<S: AbiSize>(
    buffer_count: c_int,
    buffer_pointers: *const VoidPtr,
    sizes: *const S,
    tags: Option<*const c_int>,
    mr_handles: *const VoidPtr,
) -> Result<impl ExactSizeIterator<Item = Result<BufferArg>>> {
    if !(1..=MAX_RECVS as c_int).contains(&buffer_count) {
        return Err(make_buffer_count_error(buffer_count));
    }
    // SAFETY: guaranteed by the caller. A null array fails at its first item, before any offset.
    Ok((0..buffer_count as usize).map(
        #[inline(always)]
        move |index| unsafe {
            let range = make_range(
                read_arg(buffer_pointers.wrapping_add(index))?,
                read_arg(sizes.wrapping_add(index))?,
            )?;
            let tag = tags.map_or(Ok(0), |tags| read_arg(tags.wrapping_add(index)))?;
            let mr_handle = to_handle(read_arg(mr_handles.wrapping_add(index))?);
            Ok(BufferArg { mr_handle, range, tag })
        },
    ))
}

/// `irecv` of v6 to v8. These versions do not identify the protocol, so a kernel may be polling any
/// buffer.
pub unsafe extern "C" fn irecv_v6(
    comm: VoidPtr,
    buffer_count: c_int,
    buffer_pointers: *mut VoidPtr,
    sizes: *mut c_int,
    tags: *mut c_int,
    mr_handles: *mut VoidPtr,
    request: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's arrays have `buffer_count` items, and `request` is valid.
    unsafe {
        return_handle(
            request,
            #[inline(always)]
            || {
                comm::irecv(
                    to_handle(comm),
                    read_buffer_args(buffer_count, buffer_pointers, sizes, Some(tags), mr_handles)?,
                    true,
                )
            },
        )
    }
}

/// `irecv` of v9. `request` is set to null if NCCL has to call again.
#[inline(never)]
pub unsafe extern "C" fn irecv_v9(
    comm: VoidPtr,
    buffer_count: c_int,
    buffer_pointers: *mut VoidPtr,
    sizes: *mut usize,
    tags: *mut c_int,
    mr_handles: *mut VoidPtr,
    request: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's arrays have `buffer_count` items, and `request` is valid.
    unsafe {
        let is_completion_optional = request.as_ref().is_some_and(|initial_value| {
            initial_value.addr() == NCCL_NET_OPTIONAL_RECV_COMPLETION as usize
        });
        return_handle(
            request,
            #[inline(always)]
            || {
                // NCCL marks the receives of LL and LL128 as optional, but only those of a single
                // buffer, and only while NCCL_NET_OPTIONAL_RECV_COMPLETION is on.
                let is_gpu_polled = is_completion_optional
                    || buffer_count > 1
                    || !get_settings().net_optional_recv_completion;
                comm::irecv(
                    to_handle(comm),
                    read_buffer_args(buffer_count, buffer_pointers, sizes, Some(tags), mr_handles)?,
                    is_gpu_polled,
                )
            },
        )
    }
}

/// `irecv` from v10.
#[allow(clippy::too_many_arguments)]
pub unsafe extern "C" fn irecv_v10(
    comm: VoidPtr,
    buffer_count: c_int,
    buffer_pointers: *mut VoidPtr,
    sizes: *mut usize,
    tags: *mut c_int,
    mr_handles: *mut VoidPtr,
    _profiler_handles: *mut VoidPtr,
    request: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: the callee has the same safety contract.
    unsafe { irecv_v9(comm, buffer_count, buffer_pointers, sizes, tags, mr_handles, request) }
}

/// `iflush`. `request` is set to null if no flush is needed.
pub unsafe extern "C" fn iflush(
    comm: VoidPtr,
    buffer_count: c_int,
    buffer_pointers: *mut VoidPtr,
    sizes: *mut c_int,
    mr_handles: *mut VoidPtr,
    request: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's arrays have `buffer_count` items, and `request` is valid.
    unsafe {
        return_handle(
            request,
            #[inline(always)]
            || {
                comm::iflush(
                    to_handle(comm),
                    read_buffer_args(buffer_count, buffer_pointers, sizes, None, mr_handles)?,
                )
            },
        )
    }
}

/// `test`. Once the request is done, writes the size of each of its messages to `sizes`, unless
/// that is null.
pub unsafe extern "C" fn test(
    request: VoidPtr,
    done_flag: *mut c_int,
    sizes: *mut c_int,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid, and `sizes` has an item for each buffer of the request.
    guard_ffi_call(|| unsafe {
        write_output_parameter(done_flag, 0)?;
        let mut next_size = sizes;
        let is_done = comm::test(to_handle(request), move |size_bytes| {
            if !next_size.is_null() {
                next_size.write(size_bytes as c_int);
                next_size = next_size.add(1);
            }
        })?;
        write_output_parameter(done_flag, is_done.into())
    })
}
