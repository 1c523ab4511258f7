//! Exports a GPU allocation from one process, and imports it into another.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::{
    CUdeviceptr, CUipcMem_flags, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType,
    CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType,
};
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};

use super::device::{Gpu, PrimaryContext};
use super::driver::{CudaError, call_with_output, declare_entry_points};
use super::memory::{BufferId, query_buffer_id};
use super::scratch::{
    cuMemAddressFree, cuMemAddressReserve, cuMemMap, cuMemRelease, cuMemSetAccess, cuMemUnmap,
};
use crate::sys::address_range::AddressRange;
use crate::sys::process::CloseOnFork;

declare_entry_points! {
    fn cuMemGetAddressRange_v2(base_address: *mut CUdeviceptr, len: *mut usize, address: CUdeviceptr);
    fn cuIpcGetMemHandle(handle: *mut OpaqueHandle, address: CUdeviceptr);
    fn cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: OpaqueHandle, flags: c_uint);
    fn cuIpcCloseMemHandle(address: CUdeviceptr);
    fn cuMemRetainAllocationHandle(memory: *mut CUmemGenericAllocationHandle, address: CUdeviceptr);
    fn cuMemExportToShareableHandle(
        handle: *mut c_void, memory: CUmemGenericAllocationHandle,
        handle_type: CUmemAllocationHandleType, flags: u64,
    );
    fn cuMemImportFromShareableHandle(
        memory: *mut CUmemGenericAllocationHandle, handle: *const c_void,
        handle_type: CUmemAllocationHandleType,
    );
}

const POSIX_FD: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const FABRIC: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC;
const LAZY_ENABLE_PEER_ACCESS: c_uint =
    CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;

/// The 64 bytes of a `CUipcMemHandle` or a `CUmemFabricHandle`.
#[repr(C)]
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct OpaqueHandle([u64; 8]);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum ShareableHandle {
    /// Memory from `cuMemAlloc`.
    Ipc(OpaqueHandle),
    /// Memory from `cuMemCreate`. The descriptor is passed separately.
    PosixFd,
    /// Memory from `cuMemCreate` without POSIX handles, as NCCL allocates with multi-node NVLink.
    Fabric(OpaqueHandle),
}

/// What the importing process needs, besides any descriptor.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ExportDescription {
    /// The allocation's address in the exporting process.
    start_address: usize,
    len: usize,
    handle: ShareableHandle,
}

/// Why an allocation has no [`Export`].
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum ExportError {
    #[error(transparent)]
    Cuda(#[from] CudaError),
    #[error("the memory was freed or remapped")]
    Stale,
}

/// An exported allocation. A descriptor keeps the physical memory allocated.
pub(super) struct Export {
    pub description: ExportDescription,
    fd: Option<CloseOnFork<OwnedFd>>,
}

impl Export {
    /// Exports the allocation or mapping `buffer_id`, which contains `address`. This may block behind
    /// another thread's CUDA call.
    pub fn new(gpu: Gpu, address: usize, buffer_id: BufferId) -> Result<Self, ExportError> {
        let export = PrimaryContext::retain_existing_context(gpu)?
            .run_in_context(|| Self::export_allocation(address))??;
        let ExportDescription { start_address, len, .. } = export.description;
        let is_same_buffer = |address| query_buffer_id(address) == Some(buffer_id);
        if len > 0 && is_same_buffer(start_address) && is_same_buffer(start_address + len - 1) {
            Ok(export)
        } else {
            Err(ExportError::Stale)
        }
    }

    fn export_allocation(address: usize) -> Result<Self, CudaError> {
        let mut len = 0;
        // SAFETY: the call writes one address and one size. For virtual memory they are those of one
        // mapping.
        let start_address = call_with_output(|start_address| unsafe {
            cuMemGetAddressRange_v2(start_address, &raw mut len, address as CUdeviceptr)
        })?;
        // SAFETY: the call writes one handle. It fails unless the memory is from `cuMemCreate`.
        let retain_result = call_with_output(|memory| unsafe {
            cuMemRetainAllocationHandle(memory, start_address)
        });
        let (handle, fd) = match retain_result {
            Ok(memory) => {
                let export_result = export_virtual_memory(memory);
                // SAFETY: releases only the reference that was retained above.
                _ = unsafe { cuMemRelease(memory) };
                export_result?
            }
            Err(_) => {
                // SAFETY: the call writes one handle.
                let handle =
                    call_with_output(|handle| unsafe { cuIpcGetMemHandle(handle, start_address) })?;
                (ShareableHandle::Ipc(handle), None)
            }
        };
        let description = ExportDescription { start_address: start_address as usize, len, handle };
        Ok(Self { description, fd: fd.map(CloseOnFork::new) })
    }

    /// The descriptor to pass with the description, if its handle type has one.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(|fd| fd.as_fd())
    }
}

fn export_virtual_memory(
    memory: CUmemGenericAllocationHandle,
) -> Result<(ShareableHandle, Option<OwnedFd>), CudaError> {
    // SAFETY: the call writes one descriptor.
    match call_with_output(|fd: *mut c_int| unsafe {
        cuMemExportToShareableHandle(fd.cast(), memory, POSIX_FD, 0)
    }) {
        Ok(fd) => {
            // SAFETY: the descriptor is new, and has no other owner.
            let fd = unsafe { OwnedFd::from_raw_fd(fd) };
            _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
            Ok((ShareableHandle::PosixFd, Some(fd)))
        }
        // SAFETY: the call writes one fabric handle.
        Err(posix_error) => call_with_output(|handle: *mut OpaqueHandle| unsafe {
            cuMemExportToShareableHandle(handle.cast(), memory, FABRIC, 0)
        })
        .map(|handle| (ShareableHandle::Fabric(handle), None))
        .map_err(|_| posix_error),
    }
}

/// Another process's allocation, mapped into this one. It must be created and dropped with a context
/// current.
pub(super) struct Import {
    description: ExportDescription,
    local_start_address: CUdeviceptr,
}

impl Import {
    /// Maps the allocation for `gpu`. `fd` is the exporter's [`Export::fd`].
    pub fn new(
        gpu: Gpu,
        description: ExportDescription,
        fd: Option<&OwnedFd>,
    ) -> Result<Self, CudaError> {
        let (handle_pointer, handle_type): (*const c_void, _) = match &description.handle {
            ShareableHandle::Ipc(handle) => {
                // SAFETY: the call writes one address, and validates the handle.
                let local_start_address = call_with_output(|address| unsafe {
                    cuIpcOpenMemHandle_v2(address, *handle, LAZY_ENABLE_PEER_ACCESS)
                })?;
                return Ok(Self { description, local_start_address });
            }
            // The descriptor's number is passed in place of a pointer.
            ShareableHandle::PosixFd => (fd.map_or(-1, AsRawFd::as_raw_fd) as _, POSIX_FD),
            ShareableHandle::Fabric(handle) => (std::ptr::from_ref(handle).cast(), FABRIC),
        };
        // SAFETY: the call writes one handle, and `handle_pointer` has the form for `handle_type`.
        let memory = call_with_output(|memory| unsafe {
            cuMemImportFromShareableHandle(memory, handle_pointer, handle_type)
        })?;
        let map_result = Self::map_virtual_memory(gpu, description, memory);
        // SAFETY: a mapping holds a reference of its own.
        _ = unsafe { cuMemRelease(memory) };
        map_result
    }

    fn map_virtual_memory(
        gpu: Gpu,
        description: ExportDescription,
        memory: CUmemGenericAllocationHandle,
    ) -> Result<Self, CudaError> {
        let len = description.len;
        let access_descriptor = CUmemAccessDesc {
            location: CUmemLocation {
                type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: gpu.0,
            },
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the calls use only the new reservation, which `import` frees if one fails.
        unsafe {
            let local_start_address =
                call_with_output(|start_address| cuMemAddressReserve(start_address, len, 0, 0, 0))?;
            let import = Self { description, local_start_address };
            cuMemMap(local_start_address, len, 0, memory, 0)?;
            cuMemSetAccess(local_start_address, len, &access_descriptor, 1)?;
            Ok(import)
        }
    }

    /// Translates `len` bytes at the exporter's `address`. `None` if they exceed the allocation.
    pub fn translate_range(&self, address: usize, len: usize) -> Option<AddressRange> {
        let offset = address.checked_sub(self.description.start_address)?;
        let local_range =
            AddressRange::new(self.local_start_address as usize, self.description.len)?;
        Some(local_range.get_subrange(offset, len)).filter(|range| range.len() == len)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and no copy outlives its borrow of `self`.
        unsafe {
            if let ShareableHandle::Ipc(_) = self.description.handle {
                _ = cuIpcCloseMemHandle(self.local_start_address);
            } else {
                _ = cuMemUnmap(self.local_start_address, self.description.len);
                _ = cuMemAddressFree(self.local_start_address, self.description.len);
            }
        }
    }
}
