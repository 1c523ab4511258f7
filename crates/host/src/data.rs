//! Registering memory and transferring messages. Nothing here allocates unless it fails.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;

use arrayvec::ArrayVec;
use rustnet_bindings::nccl;

use crate::error::ensure_contract;
use crate::plugin::{call_plugin, to_pointer};
use crate::{Buffer, Comm, Error, NetContext, Result};

/// The maximum number of buffers that NCCL passes to one `irecv`.
pub const MAX_RECVS: usize = 8;
/// More than that, so that a test can exceed a plugin's limit.
const MAX_TEST_RECVS: usize = 2 * MAX_RECVS;
/// The value of `*request` on entry. NCCL leaves a stale pointer from an earlier step there.
const POISON_REQUEST: usize = 0x57a1e;
/// The value of `*done` and of each size on entry to `test`.
const POISON_SIZE: i32 = -77;

/// The size in bytes of each message of a completed request.
pub type Sizes = ArrayVec<i32, MAX_TEST_RECVS>;

/// A registered buffer, or a slice of one.
#[derive(Clone, Copy, Debug)]
pub struct RegisteredBuffer {
    /// The memory.
    pub buffer: Buffer,
    /// The plugin's memory handle.
    pub handle: usize,
}

impl RegisteredBuffer {
    /// Returns `len` bytes from `offset`, with the same memory handle.
    pub fn slice(self, offset: usize, len: usize) -> Self {
        Self { buffer: self.buffer.slice(offset, len), ..self }
    }
}

/// A pending `isend`, `irecv` or `iflush`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The plugin's request pointer.
    pub id: usize,
    /// How many sizes `test` reports. With 0 it is given a null array.
    pub buffer_count: usize,
}

impl NetContext {
    /// Calls `regMr`.
    pub fn reg_mr(&self, comm: Comm, buffer: Buffer) -> Result<RegisteredBuffer> {
        let (comm, buffer_pointer, memory_type) =
            (to_pointer(comm.0), to_pointer(buffer.address()), buffer.memory_type() as i32);
        let mut handle = null_mut();
        call_plugin!(self.plugin, regMr {
            V6 | V7 => (comm, buffer_pointer, get_c_int_len(buffer)?, memory_type, &mut handle),
            V8 | V9 | V10 | V11 | V12 => (comm, buffer_pointer, buffer.len(), memory_type, &mut handle),
        })?;
        Ok(RegisteredBuffer { buffer, handle: handle.expose_provenance() })
    }

    /// Calls `regMrDmaBuf`. `dmabuf` starts at the buffer. NCCL closes it as soon as this returns.
    pub fn reg_mr_dmabuf(
        &self,
        comm: Comm,
        buffer: Buffer,
        dmabuf: BorrowedFd,
    ) -> Result<RegisteredBuffer> {
        let (comm, buffer_pointer, memory_type) =
            (to_pointer(comm.0), to_pointer(buffer.address()), buffer.memory_type() as i32);
        let (fd, mut handle) = (dmabuf.as_raw_fd(), null_mut());
        call_plugin!(
            self.plugin,
            regMrDmaBuf(comm, buffer_pointer, buffer.len(), memory_type, 0, fd, &mut handle)
        )?;
        Ok(RegisteredBuffer { buffer, handle: handle.expose_provenance() })
    }

    /// Calls `deregMr`.
    pub fn dereg_mr(&self, comm: Comm, buffer: RegisteredBuffer) -> Result<()> {
        call_plugin!(self.plugin, deregMr(to_pointer(comm.0), to_pointer(buffer.handle)))
    }

    /// Posts a send. Returns `None` if the caller must retry.
    pub fn isend(
        &self,
        comm: Comm,
        message: RegisteredBuffer,
        tag: i32,
    ) -> Result<Option<Request>> {
        let RegisteredBuffer { buffer, handle } = message;
        let (comm, buffer_pointer, mhandle) =
            (to_pointer(comm.0), to_pointer(buffer.address()), to_pointer(handle));
        let mut request = to_pointer(POISON_REQUEST);
        call_plugin!(self.plugin, isend {
            V6 | V7 | V8 => (comm, buffer_pointer, get_c_int_len(buffer)?, tag, mhandle, &mut request),
            V9 => (comm, buffer_pointer, buffer.len(), tag, mhandle, &mut request),
            V10 | V11 | V12 => (comm, buffer_pointer, buffer.len(), tag, mhandle, null_mut(), &mut request),
        })?;
        check_request("isend", request, POISON_REQUEST, 1)
    }

    /// Posts one receive of several buffers, each with its tag. Returns `None` if the caller must
    /// retry.
    pub fn irecv(&self, comm: Comm, group: &[(RegisteredBuffer, i32)]) -> Result<Option<Request>> {
        self.post_recv(comm, group, POISON_REQUEST)
    }

    /// Posts a receive as for LL and LL128, where a kernel polls the buffer and the plugin may
    /// finish the request early. Before version 9 it is an ordinary receive.
    pub fn irecv_polled(
        &self,
        comm: Comm,
        buffer: RegisteredBuffer,
        tag: i32,
    ) -> Result<Option<Request>> {
        let initial_request = if self.plugin.version() >= 9 {
            nccl::NCCL_NET_OPTIONAL_RECV_COMPLETION as usize
        } else {
            POISON_REQUEST
        };
        self.post_recv(comm, &[(buffer, tag)], initial_request)
    }

    fn post_recv(
        &self,
        comm: Comm,
        group: &[(RegisteredBuffer, i32)],
        initial_request: usize,
    ) -> Result<Option<Request>> {
        let mut recv_arrays = RecvArrays::from_buffers(group.iter().copied())?;
        let (comm, buffer_count, mut request) =
            (to_pointer(comm.0), group.len() as i32, to_pointer(initial_request));
        let (buffer_pointers, tags) =
            (recv_arrays.buffer_pointers.as_mut_ptr(), recv_arrays.tags.as_mut_ptr());
        let (int_sizes, sizes) =
            (recv_arrays.int_sizes.as_mut_ptr(), recv_arrays.sizes.as_mut_ptr());
        let mhandles = recv_arrays.mhandles.as_mut_ptr();
        call_plugin!(self.plugin, irecv {
            V6 | V7 | V8 => (comm, buffer_count, buffer_pointers, int_sizes, tags, mhandles, &mut request),
            V9 => (comm, buffer_count, buffer_pointers, sizes, tags, mhandles, &mut request),
            V10 | V11 | V12 => (comm, buffer_count, buffer_pointers, sizes, tags, mhandles, null_mut(), &mut request),
        })?;
        check_request("irecv", request, initial_request, group.len())
    }

    /// Posts a flush of `received_buffers`. Returns `None` if none is needed.
    pub fn iflush(
        &self,
        comm: Comm,
        received_buffers: &[RegisteredBuffer],
    ) -> Result<Option<Request>> {
        let mut recv_arrays =
            RecvArrays::from_buffers(received_buffers.iter().map(|&buffer| (buffer, 0)))?;
        let (comm, buffer_count, mut request) =
            (to_pointer(comm.0), received_buffers.len() as i32, to_pointer(POISON_REQUEST));
        let (buffer_pointers, sizes) =
            (recv_arrays.buffer_pointers.as_mut_ptr(), recv_arrays.int_sizes.as_mut_ptr());
        let mhandles = recv_arrays.mhandles.as_mut_ptr();
        call_plugin!(
            self.plugin,
            iflush(comm, buffer_count, buffer_pointers, sizes, mhandles, &mut request)
        )?;
        check_request("iflush", request, POISON_REQUEST, 0)
    }

    /// Returns the sizes once `request` has completed, which frees it.
    pub fn test(&self, request: Request) -> Result<Option<Sizes>> {
        let (mut done_flag, mut sizes) = (POISON_SIZE, [POISON_SIZE; MAX_TEST_RECVS]);
        let sizes_pointer = if request.buffer_count == 0 { null_mut() } else { sizes.as_mut_ptr() };
        call_plugin!(self.plugin, test(to_pointer(request.id), &mut done_flag, sizes_pointer))?;
        ensure_contract("test", done_flag != POISON_SIZE, "*done must always be written")?;
        if done_flag == 0 {
            return Ok(None);
        }
        let (sizes, unused_sizes) = sizes.split_at(request.buffer_count);
        let has_exact_count = !sizes.contains(&POISON_SIZE)
            && unused_sizes.iter().all(|&size_bytes| size_bytes == POISON_SIZE);
        ensure_contract(
            "test",
            has_exact_count,
            "one size must be written for each message, and no more",
        )?;
        Ok(Some(sizes.iter().copied().collect()))
    }
}

/// A group of buffers as the parallel arrays that the ABI takes.
#[derive(Default)]
struct RecvArrays {
    buffer_pointers: [*mut c_void; MAX_TEST_RECVS],
    int_sizes: [i32; MAX_TEST_RECVS],
    sizes: [usize; MAX_TEST_RECVS],
    tags: [i32; MAX_TEST_RECVS],
    mhandles: [*mut c_void; MAX_TEST_RECVS],
}

impl RecvArrays {
    fn from_buffers(group: impl Iterator<Item = (RegisteredBuffer, i32)>) -> Result<Self> {
        let mut recv_arrays = Self::default();
        for (index, (RegisteredBuffer { buffer, handle }, tag)) in group.enumerate() {
            recv_arrays.buffer_pointers[index] = to_pointer(buffer.address());
            recv_arrays.int_sizes[index] = get_c_int_len(buffer)?;
            recv_arrays.sizes[index] = buffer.len();
            recv_arrays.tags[index] = tag;
            recv_arrays.mhandles[index] = to_pointer(handle);
        }
        Ok(recv_arrays)
    }
}

fn get_c_int_len(buffer: Buffer) -> Result<i32> {
    buffer.len().try_into().map_err(|_| Error::new_unsupported("passing 2 GiB or more as an int"))
}

fn check_request(
    call_name: &'static str,
    request: *mut c_void,
    initial_request: usize,
    buffer_count: usize,
) -> Result<Option<Request>> {
    let id = request.expose_provenance();
    ensure_contract(call_name, id != initial_request, "*request must always be written")?;
    Ok((id != 0).then_some(Request { id, buffer_count }))
}
