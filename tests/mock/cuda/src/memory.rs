//! Memory allocation and pointer attributes. The results match those of driver 580 on an H100.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;
use std::slice;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::address_space::{Buffer, GRANULARITY_BYTES, MemoryKind};
use crate::backing::Backing;
use crate::device::{DMA_BUF, GPU_DIRECT_RDMA, RDMA_ON_VIRTUAL_MEMORY};
use crate::{
    CudaResult, Driver, INVALID_DEVICE, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Status,
    call_driver, ensure_condition,
};

const ATTRIBUTE_CONTEXT: c_int = 1;
const ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const ATTRIBUTE_BUFFER_ID: c_int = 7;
const ATTRIBUTE_IS_MANAGED: c_int = 8;
const ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const ATTRIBUTE_RANGE_START: c_int = 11;
const ATTRIBUTE_RANGE_SIZE: c_int = 12;
const ATTRIBUTE_IS_RDMA_CAPABLE: c_int = 15;
const TOTAL_MEMORY_BYTES: usize = 80 << 30;

/// An allocation from `cuMemCreate`.
#[derive(Clone)]
pub struct PhysicalAllocation {
    pub device: c_int,
    pub is_rdma_capable: bool,
    pub handle_types: c_int,
    pub backing: Arc<Backing>,
}

/// The leading fields of `CUmemAllocationProp`.
#[repr(C)]
struct AllocationProperties {
    kind: c_int,
    handle_types: c_int,
    location_type: c_int,
    device: c_int,
    win32_metadata: usize,
    compression: u8,
    is_rdma_capable: u8,
}

impl Driver {
    fn allocate_buffer(&mut self, name: &str, len: usize, kind: MemoryKind) -> CudaResult<usize> {
        let (context, device) = self.get_required_context(name)?;
        self.streams.ensure_not_capturing()?;
        ensure_condition(len > 0, INVALID_VALUE)?;
        let backing = Backing::allocate_zeroed(len)?;
        let address = match kind {
            MemoryKind::Managed | MemoryKind::PinnedHost => backing.as_ptr() as usize,
            _ => self.address_space.find_free_address(len)?,
        };
        let context = if kind == MemoryKind::Pool { 0 } else { context };
        let id = self.allocate_handle();
        let buffer = Buffer { id, len, kind, device, context, backing, is_accessible: true };
        self.address_space.buffers.insert(address, buffer);
        Ok(address)
    }

    fn get_pointer_attribute(&self, attribute: c_int, address: usize) -> CudaResult<usize> {
        let Some((start_address, buffer)) = self.address_space.find_buffer(address) else {
            return Ok(0);
        };
        let range =
            self.address_space.find_reservation(address).unwrap_or((start_address, buffer.len));
        Ok(match attribute {
            ATTRIBUTE_CONTEXT => buffer.context,
            ATTRIBUTE_MEMORY_TYPE if buffer.kind == MemoryKind::PinnedHost => 1,
            ATTRIBUTE_MEMORY_TYPE => 2,
            ATTRIBUTE_BUFFER_ID => buffer.id,
            ATTRIBUTE_IS_MANAGED => (buffer.kind == MemoryKind::Managed).into(),
            ATTRIBUTE_DEVICE_ORDINAL => buffer.device as usize,
            ATTRIBUTE_RANGE_START => range.0,
            ATTRIBUTE_RANGE_SIZE => range.1,
            ATTRIBUTE_IS_RDMA_CAPABLE => {
                (matches!(
                    buffer.kind,
                    MemoryKind::Device | MemoryKind::Virtual { is_rdma_capable: true, .. }
                ) && self.get_gpu(buffer.device)?.has_attribute(GPU_DIRECT_RDMA))
                .into()
            }
            _ => return Err(INVALID_VALUE),
        })
    }
}

fn allocate_buffer(name: &str, address: &mut usize, len: usize, kind: MemoryKind) -> Status {
    call_driver(name, |driver| {
        driver.allocate_buffer(name, len, kind).map(|start_address| *address = start_address)
    })
}

fn free_buffer(name: &str, address: usize) -> Status {
    call_driver(name, |driver| {
        driver.synchronize_device(name)?;
        ensure_condition(driver.address_space.buffers.remove(&address).is_some(), INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut usize, len: usize) -> Status {
    allocate_buffer("cuMemAlloc_v2", address, len, MemoryKind::Device)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: &mut usize, len: usize, _stream: usize) -> Status {
    allocate_buffer("cuMemAllocAsync", address, len, MemoryKind::Pool)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: &mut usize, len: usize, _flags: u32) -> Status {
    allocate_buffer("cuMemAllocManaged", address, len, MemoryKind::Managed)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: &mut usize, len: usize, _flags: u32) -> Status {
    crate::forbidden_calls::forbid_device_sync("cuMemHostAlloc");
    allocate_buffer("cuMemHostAlloc", address, len, MemoryKind::PinnedHost)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: usize) -> Status {
    free_buffer("cuMemFree_v2", address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: usize) -> Status {
    free_buffer("cuMemFreeHost", address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    len: &mut usize,
    _: &AllocationProperties,
    _: c_int,
) -> Status {
    *len = GRANULARITY_BYTES;
    call_driver("cuMemGetAllocationGranularity", |_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    handle: &mut usize,
    len: usize,
    properties: &AllocationProperties,
    _: u64,
) -> Status {
    call_driver("cuMemCreate", |driver| {
        let (device, is_rdma_capable) = (properties.device, properties.is_rdma_capable != 0);
        ensure_condition(properties.kind == 1 && properties.location_type == 1, INVALID_VALUE)?;
        ensure_condition(len > 0 && len.is_multiple_of(GRANULARITY_BYTES), INVALID_VALUE)?;
        ensure_condition(
            driver.get_gpu(device)?.has_attribute(RDMA_ON_VIRTUAL_MEMORY) || !is_rdma_capable,
            INVALID_DEVICE,
        )?;
        *handle = driver.allocate_handle();
        driver.physical_allocations.insert(
            *handle,
            PhysicalAllocation {
                device,
                is_rdma_capable,
                handle_types: properties.handle_types,
                backing: Backing::allocate_zeroed(len)?,
            },
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: usize) -> Status {
    call_driver("cuMemRelease", |driver| {
        let was_allocation = driver.physical_allocations.remove(&handle).is_some();
        ensure_condition(
            was_allocation || driver.multicast_objects.remove(&handle).is_some(),
            INVALID_VALUE,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    address: &mut usize,
    len: usize,
    _alignment: usize,
    _hint: usize,
    _flags: u64,
) -> Status {
    call_driver("cuMemAddressReserve", |driver| {
        ensure_condition(len > 0 && len.is_multiple_of(GRANULARITY_BYTES), INVALID_VALUE)?;
        *address = driver.address_space.find_free_address(len)?;
        driver.address_space.reservations.insert(*address, len);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: usize, len: usize) -> Status {
    call_driver("cuMemAddressFree", |Driver { address_space, .. }| {
        ensure_condition(
            address_space.buffers.range(address..address + len).next().is_none(),
            INVALID_VALUE,
        )?;
        ensure_condition(address_space.reservations.remove(&address) == Some(len), INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: usize, len: usize, offset: usize, handle: usize, _: u64) -> Status {
    call_driver("cuMemMap", |driver| {
        let PhysicalAllocation { device, is_rdma_capable, handle_types, backing } =
            driver.physical_allocations.get(&handle).ok_or(INVALID_VALUE)?.clone();
        let (start_address, reserved_len) =
            driver.address_space.find_reservation(address).ok_or(INVALID_VALUE)?;
        ensure_condition(offset == 0 && len == backing.len(), NOT_SUPPORTED)?;
        let mut granule_addresses = (address..address + len).step_by(GRANULARITY_BYTES);
        let is_unmapped = granule_addresses
            .all(|granule_address| driver.address_space.find_buffer(granule_address).is_none());
        ensure_condition(
            is_unmapped && address + len <= start_address + reserved_len,
            INVALID_VALUE,
        )?;
        let (id, kind) =
            (driver.allocate_handle(), MemoryKind::Virtual { is_rdma_capable, handle_types });
        let buffer = Buffer { id, len, kind, device, context: 0, backing, is_accessible: false };
        driver.address_space.buffers.insert(address, buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(address: usize, len: usize, _: *const c_void, _: usize) -> Status {
    call_driver("cuMemSetAccess", |Driver { address_space, .. }| {
        for start_address in address_space.list_mappings(address, len)? {
            address_space
                .buffers
                .entry(start_address)
                .and_modify(|buffer| buffer.is_accessible = true);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: usize, len: usize) -> Status {
    call_driver("cuMemUnmap", |Driver { address_space, .. }| {
        for start_address in address_space.list_mappings(address, len)? {
            address_space.buffers.remove(&start_address);
        }
        Ok(())
    })
}

/// Counts only GPU memory, so that a test can detect allocations that the plugin leaks.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free_bytes: &mut usize, total_bytes: &mut usize) -> Status {
    call_driver("cuMemGetInfo_v2", |driver| {
        let buffers = driver
            .address_space
            .buffers
            .values()
            .filter(|buffer| buffer.kind != MemoryKind::PinnedHost);
        let mut used_allocations: Vec<_> = buffers.map(|buffer| &buffer.backing).collect();
        used_allocations
            .extend(driver.physical_allocations.values().map(|allocation| &allocation.backing));
        used_allocations.sort_by_key(|backing| backing.as_ptr());
        used_allocations.dedup_by_key(|backing| backing.as_ptr());
        *total_bytes = TOTAL_MEMORY_BYTES;
        *free_bytes =
            *total_bytes - used_allocations.iter().map(|backing| backing.len()).sum::<usize>();
        Ok(())
    })
}

thread_local!(static POINTER_QUERY_COUNT: Cell<Option<usize>> = const { Cell::new(None) });

/// Returns how often the plugin has called `cuPointerGetAttributes` on this thread, since the first
/// call of this function. Finding the caller is too slow to do always.
#[unsafe(no_mangle)]
extern "C" fn mockGetPointerQueryCount(query_count: &mut usize) -> Status {
    *query_count = POINTER_QUERY_COUNT.get().unwrap_or(0);
    POINTER_QUERY_COUNT.set(Some(*query_count));
    0
}

/// For an unknown address, it succeeds and writes zeros.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    attribute_count: u32,
    attributes: *const c_int,
    values: *const *mut c_void,
    address: usize,
) -> Status {
    if let Some(query_count) = POINTER_QUERY_COUNT.get()
        && crate::forbidden_calls::is_called_by_plugin()
    {
        POINTER_QUERY_COUNT.set(Some(query_count + 1));
    }
    call_driver("cuPointerGetAttributes", |driver| {
        // SAFETY: both arrays have `attribute_count` entries, and each value is writable for its
        // attribute's size.
        unsafe {
            let value_pointers = slice::from_raw_parts(values, attribute_count as usize);
            for (&attribute, value_pointer) in
                slice::from_raw_parts(attributes, attribute_count as usize)
                    .iter()
                    .zip(value_pointers)
            {
                let value = driver.get_pointer_attribute(attribute, address)?;
                match attribute {
                    ATTRIBUTE_CONTEXT
                    | ATTRIBUTE_BUFFER_ID
                    | ATTRIBUTE_RANGE_START
                    | ATTRIBUTE_RANGE_SIZE => value_pointer.cast::<usize>().write(value),
                    _ => value_pointer.cast::<u32>().write(value as u32),
                }
            }
        }
        Ok(())
    })
}

/// Exports a memfd with the range's size and no contents: the mock NIC uses the address. The
/// memfd's name contains `flags`, which that NIC reports as `Registration::dma_buf_flags`.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    descriptor: &mut c_int,
    address: usize,
    len: usize,
    _handle_type: c_int,
    flags: u64,
) -> Status {
    let name = "cuMemGetHandleForAddressRange";
    call_driver(name, |driver| {
        let (_, device) = driver.get_required_context(name)?;
        ensure_condition(driver.get_gpu(device)?.has_attribute(DMA_BUF), NOT_SUPPORTED)?;
        let page_bytes = rustix::param::page_size();
        ensure_condition(
            len > 0 && address.is_multiple_of(page_bytes) && len.is_multiple_of(page_bytes),
            INVALID_VALUE,
        )?;
        for start_address in (address..address + len).step_by(page_bytes) {
            let (buffer_start_address, buffer) = driver
                .address_space
                .buffers
                .range(..start_address + page_bytes)
                .next_back()
                .ok_or(INVALID_VALUE)?;
            let is_on_gpu = !matches!(buffer.kind, MemoryKind::Managed | MemoryKind::PinnedHost);
            ensure_condition(
                is_on_gpu && buffer_start_address + buffer.len > start_address,
                INVALID_VALUE,
            )?;
        }
        let file = memfd_create(format!("dmabuf-flags-{flags}"), MemfdFlags::CLOEXEC)
            .map_err(|_| OUT_OF_MEMORY)?;
        ftruncate(&file, len as u64).map_err(|_| OUT_OF_MEMORY)?;
        *descriptor = file.into_raw_fd();
        Ok(())
    })
}
