//! Pointer attribute queries, and dma-buf export.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::CUpointer_attribute::{self, *};
use cudarc::driver::sys::{CUdeviceptr, CUmemRangeFlags, CUmemRangeHandleType, CUmemorytype};
use rustix::io::{FdFlags, fcntl_setfd};

use super::driver::{CudaError, call_with_output, declare_entry_points};
use super::{Gpu, PrimaryContext};
use crate::sys::address_range::AddressRange;

declare_entry_points! {
    fn cuPointerGetAttributes(
        attribute_count: c_uint, attributes: *const CUpointer_attribute, values: *const *mut c_void,
        address: CUdeviceptr,
    );
    fn cuMemGetHandleForAddressRange(
        handle: *mut c_int, address: CUdeviceptr, len: usize, handle_type: CUmemRangeHandleType,
        flags: u64,
    );
}

/// Integers, because the driver writes the value that they are compared with.
const HOST_MEMORY: c_uint = CUmemorytype::CU_MEMORYTYPE_HOST as c_uint;
const DEVICE_MEMORY: c_uint = CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint;

/// The `CU_POINTER_ATTRIBUTE_BUFFER_ID` of one allocation or virtual memory mapping. Unlike an
/// address, it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BufferId(NonZeroU64);

/// The kind of a CUDA allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// GPU memory.
    Device {
        /// The GPU that holds the memory.
        gpu: Gpu,
        /// `CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE`.
        is_rdma_capable: bool,
    },
    /// Unified memory, whose pages can migrate.
    Managed,
    /// Host memory that CUDA has allocated or registered.
    PinnedHost,
}

/// The attributes of the allocation that contains an address.
#[derive(Clone, Copy, Debug)]
pub struct PointerInfo {
    /// The allocation's id.
    pub id: BufferId,
    /// The allocation's kind.
    pub kind: MemoryKind,
}

/// Returns `None` if `address` is in no CUDA allocation: freed, unmapped and pageable host memory
/// are indistinguishable.
pub fn query_pointer(address: usize) -> Result<Option<PointerInfo>, CudaError> {
    let [id, memory_type, is_managed, ordinal, is_rdma_capable] = query_attributes(
        address,
        [
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
        ],
    )?;
    let kind = match memory_type as c_uint {
        _ if is_managed != 0 => MemoryKind::Managed,
        HOST_MEMORY => MemoryKind::PinnedHost,
        DEVICE_MEMORY => {
            MemoryKind::Device { gpu: Gpu(ordinal as c_int), is_rdma_capable: is_rdma_capable != 0 }
        }
        _ => return Ok(None),
    };
    Ok(NonZeroU64::new(id).map(|id| PointerInfo { id: BufferId(id), kind }))
}

/// Returns only the id of the allocation at `address`. This is the cheapest query, for use on every
/// message.
#[inline]
pub fn query_buffer_id(address: usize) -> Option<BufferId> {
    let [id] = query_attributes(address, [CU_POINTER_ATTRIBUTE_BUFFER_ID]).ok()?;
    NonZeroU64::new(id).map(BufferId)
}

/// Calls `cuPointerGetAttributes`, which needs no context and is allowed during a graph capture.
fn query_attributes<const N: usize>(
    address: usize,
    attributes: [CUpointer_attribute; N],
) -> Result<[u64; N], CudaError> {
    // The driver writes from one to eight bytes of each, and CUDA's hosts are little-endian.
    let mut values = [0u64; N];
    let value_pointers = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    let address = address as CUdeviceptr;
    // SAFETY: each attribute has an output value that is large enough for any of them.
    unsafe {
        cuPointerGetAttributes(N as c_uint, attributes.as_ptr(), value_pointers.as_ptr(), address)
    }?;
    Ok(values)
}

/// Whether the CPU can read `address`, or `None` if the pipe for the test cannot be created.
pub fn is_cpu_readable(address: usize) -> Option<bool> {
    let (_reader, writer) = io::pipe().ok()?;
    // SAFETY: the kernel reads the byte, and returns `EFAULT` for an invalid address.
    Some(unsafe { libc::write(writer.as_raw_fd(), address as *const c_void, 1) } == 1)
}

/// The path by which a NIC reaches exported memory, as flags of `cuMemGetHandleForAddressRange`.
#[derive(Clone, Copy, Debug)]
pub enum DmaBufMapping {
    /// C2C where the GPU has that link.
    Default = 0,
    /// PCIe through BAR1, even if the GPU has a C2C link.
    Pcie = CUmemRangeFlags::CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE as isize,
}

/// Exports the pages that contain `range` as a dma-buf, whose offset 0 is the start of the first
/// page.
pub fn export_dmabuf(
    gpu: Gpu,
    range: AddressRange,
    mapping: DmaBufMapping,
) -> Result<OwnedFd, CudaError> {
    let range = range.align_to_pages();
    let fd = PrimaryContext::retain_existing_context(gpu)?.run_in_context(|| {
        // SAFETY: the call writes one descriptor, and checks the range itself.
        call_with_output(|fd| unsafe {
            cuMemGetHandleForAddressRange(
                fd,
                range.start() as CUdeviceptr,
                range.len(),
                CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                mapping as u64,
            )
        })
    })??;
    // SAFETY: the descriptor is new, and has no other owner.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    // The driver does not guarantee close-on-exec. Setting it cannot fail on an open descriptor.
    let _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
    Ok(fd)
}
