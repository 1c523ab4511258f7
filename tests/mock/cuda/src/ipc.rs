//! Export and import of GPU memory between processes.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::{mem, ptr};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::address_space::{Buffer, MemoryKind};
use crate::backing::{Backing, BackingLocation};
use crate::memory::PhysicalAllocation;
use crate::{
    INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY, Status, call_driver,
    ensure_condition,
};

const POSIX_FD_HANDLE: c_int = 1;
const FABRIC_HANDLE: c_int = 8;
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
const NOT_FOUND: Status = 500;

/// `CUipcMemHandle` and `CUmemFabricHandle`.
#[repr(C)]
#[derive(Clone, Copy)]
struct OpaqueHandle(BackingLocation, [u64; 4]);

/// For virtual memory, it returns one mapping.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(
    start_address: &mut usize,
    len: &mut usize,
    address: usize,
) -> Status {
    call_driver("cuMemGetAddressRange_v2", |driver| {
        driver.get_required_context("cuMemGetAddressRange_v2")?;
        let (buffer_start_address, buffer) =
            driver.address_space.find_buffer(address).ok_or(NOT_FOUND)?;
        (*start_address, *len) = (buffer_start_address, buffer.len);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: &mut OpaqueHandle, address: usize) -> Status {
    call_driver("cuIpcGetMemHandle", |driver| {
        driver.get_required_context("cuIpcGetMemHandle")?;
        let buffer = driver.address_space.buffers.get(&address).ok_or(INVALID_VALUE)?;
        ensure_condition(buffer.kind == MemoryKind::Device, INVALID_VALUE)?;
        *handle = OpaqueHandle(buffer.backing.location, [0; 4]);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(
    address: &mut usize,
    handle: OpaqueHandle,
    flags: u32,
) -> Status {
    call_driver("cuIpcOpenMemHandle_v2", |driver| {
        let (context, device) = driver.get_required_context("cuIpcOpenMemHandle_v2")?;
        ensure_condition(flags == LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE)?;
        ensure_condition(handle.0.pid != u64::from(std::process::id()), INVALID_CONTEXT)?;
        let backing = Backing::import_allocation(handle.0)?;
        let (id, len, kind) = (driver.allocate_handle(), backing.len(), MemoryKind::Device);
        *address = driver.address_space.find_free_address(len)?;
        let buffer = Buffer { id, len, kind, device, context, backing, is_accessible: true };
        driver.address_space.buffers.insert(*address, buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(address: usize) -> Status {
    call_driver("cuIpcCloseMemHandle", |driver| {
        driver.get_required_context("cuIpcCloseMemHandle")?;
        ensure_condition(driver.address_space.buffers.remove(&address).is_some(), INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: &mut usize, address: usize) -> Status {
    call_driver("cuMemRetainAllocationHandle", |driver| {
        let (_, buffer) = driver.address_space.find_buffer(address).ok_or(INVALID_VALUE)?;
        let MemoryKind::Virtual { is_rdma_capable, handle_types } = buffer.kind else {
            return Err(INVALID_VALUE);
        };
        let (device, backing) = (buffer.device, buffer.backing.clone());
        *handle = driver.allocate_handle();
        let allocation = PhysicalAllocation { device, is_rdma_capable, handle_types, backing };
        driver.physical_allocations.insert(*handle, allocation);
        Ok(())
    })
}

/// A POSIX handle is a memfd named `mock-cuda-export`, which holds the allocation's location.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemExportToShareableHandle(
    output: *mut c_void,
    handle: usize,
    handle_type: c_int,
    _flags: u64,
) -> Status {
    call_driver("cuMemExportToShareableHandle", |driver| {
        let allocation = driver.physical_allocations.get(&handle).ok_or(INVALID_VALUE)?;
        ensure_condition(allocation.handle_types & handle_type != 0, INVALID_VALUE)?;
        let location = allocation.backing.location;
        // SAFETY: `output` has the size for `handle_type`, and a location has no padding.
        unsafe {
            if handle_type == FABRIC_HANDLE {
                output.cast::<OpaqueHandle>().write(OpaqueHandle(location, [0; 4]));
                return Ok(());
            }
            let fd =
                memfd_create("mock-cuda-export", MemfdFlags::empty()).map_err(|_| OUT_OF_MEMORY)?;
            let location_bytes = mem::transmute::<BackingLocation, [u8; 32]>(location);
            rustix::io::write(&fd, &location_bytes).map_err(|_| OUT_OF_MEMORY)?;
            output.cast::<c_int>().write(fd.into_raw_fd());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemImportFromShareableHandle(
    handle: &mut usize,
    shareable_handle: *const c_void,
    handle_type: c_int,
) -> Status {
    call_driver("cuMemImportFromShareableHandle", |driver| {
        // SAFETY: `shareable_handle` is a descriptor or points to a fabric handle, as `handle_type` says.
        let location = unsafe {
            if handle_type == POSIX_FD_HANDLE {
                let (fd, mut location_bytes) =
                    (BorrowedFd::borrow_raw(shareable_handle as c_int), [0; 32]);
                rustix::io::pread(fd, &mut location_bytes, 0).map_err(|_| INVALID_HANDLE)?;
                mem::transmute::<[u8; 32], BackingLocation>(location_bytes)
            } else {
                ptr::read_unaligned(shareable_handle.cast())
            }
        };
        let backing = Backing::import_allocation(location)?;
        *handle = driver.allocate_handle();
        let allocation =
            PhysicalAllocation { device: 0, is_rdma_capable: false, handle_types: 0, backing };
        driver.physical_allocations.insert(*handle, allocation);
        Ok(())
    })
}
