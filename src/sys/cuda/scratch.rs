//! Small GPU allocations that the plugin owns, for self-tests.

use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::CUmemAllocationGranularity_flags::{
    self, CU_MEM_ALLOC_GRANULARITY_MINIMUM,
};
use cudarc::driver::sys::{
    CUdeviceptr, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType,
    CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1 as AllocationFlags,
    CUmemAllocationType, CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType,
};

use super::driver::{CudaError, call_with_output, declare_entry_points};
use super::stream::Stream;
use super::{CopyDirection, CopyRequest, DeviceAttribute, Gpu, PrimaryContext};
use crate::sys::address_range::AddressRange;

declare_entry_points! {
    fn cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    fn cuMemGetAllocationGranularity(
        len: *mut usize, properties: *const CUmemAllocationProp,
        option: CUmemAllocationGranularity_flags,
    );
    pub(super) fn cuMemCreate(
        memory: *mut CUmemGenericAllocationHandle, len: usize,
        properties: *const CUmemAllocationProp, flags: u64,
    );
    pub(super) fn cuMemRelease(memory: CUmemGenericAllocationHandle);
    pub(super) fn cuMemAddressReserve(
        address: *mut CUdeviceptr, len: usize, align: usize, hint: CUdeviceptr, flags: u64,
    );
    pub(super) fn cuMemAddressFree(address: CUdeviceptr, len: usize);
    pub(super) fn cuMemMap(
        address: CUdeviceptr, len: usize, offset: usize, memory: CUmemGenericAllocationHandle,
        flags: u64,
    );
    pub(super) fn cuMemSetAccess(
        address: CUdeviceptr, len: usize, access_descriptor: *const CUmemAccessDesc, count: usize,
    );
    pub(super) fn cuMemUnmap(address: CUdeviceptr, len: usize);
}

/// An allocation of this size shares no GPU page with another.
const MIN_ALLOCATION_BYTES: usize = 2 << 20;

/// Returns the `cuMemCreate` properties of pinned device memory on `gpu`.
pub(super) fn make_allocation_properties(
    gpu: Gpu,
    handle_types: CUmemAllocationHandleType,
    is_rdma_capable: bool,
) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handle_types,
        location: CUmemLocation {
            type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: gpu.0,
        },
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: AllocationFlags {
            compressionType: 0,
            gpuDirectRDMACapable: is_rdma_capable.into(),
            usage: 0,
            reserved: [0; 4],
        },
    }
}

/// GPU memory of the kind that NCCL uses for its own buffers. Only the thread that allocated it can
/// use it.
pub struct ScratchBuffer {
    range: AddressRange,
    stream: Stream,
    is_virtual: bool,
    _not_send: PhantomData<*const ()>,
}

impl ScratchBuffer {
    /// Runs `operation` with a buffer of at least 2 MiB on `gpu`. The buffer comes from
    /// `cuMemCreate` if a NIC can access such memory. Otherwise it comes from `cuMemAlloc` and is
    /// leaked, because `cuMemFree` waits for every running kernel.
    pub fn with_allocation<T>(
        gpu: Gpu,
        operation: impl FnOnce(&Self) -> T,
    ) -> Result<T, CudaError> {
        PrimaryContext::retain_existing_context(gpu)?
            .run_in_context(|| Self::allocate_on_gpu(gpu).map(|scratch| operation(&scratch)))?
    }

    fn allocate_on_gpu(gpu: Gpu) -> Result<Self, CudaError> {
        let stream = Stream::new()?;
        let is_virtual = gpu.supports_attribute(DeviceAttribute::RdmaOnVirtualMemory);
        let make_buffer = |address: CUdeviceptr, len| {
            let range = AddressRange::new(address as usize, len).unwrap_or_default();
            Self { range, stream, is_virtual, _not_send: PhantomData }
        };
        let properties = make_allocation_properties(
            gpu,
            CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            true,
        );
        let access_descriptor = CUmemAccessDesc {
            location: properties.location,
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: each call reads its descriptors and writes one value, in a range reserved here.
        unsafe {
            if !is_virtual {
                return Ok(make_buffer(
                    call_with_output(|address| cuMemAlloc_v2(address, MIN_ALLOCATION_BYTES))?,
                    MIN_ALLOCATION_BYTES,
                ));
            }
            let granularity = call_with_output(|len| {
                cuMemGetAllocationGranularity(len, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM)
            })?;
            let len = MIN_ALLOCATION_BYTES.next_multiple_of(granularity.max(1));
            let address = call_with_output(|address| cuMemAddressReserve(address, len, 0, 0, 0))?;
            let scratch = make_buffer(address, len);
            let memory = call_with_output(|memory| cuMemCreate(memory, len, &properties, 0))?;
            // After `cuMemRelease`, only the mapping holds a reference to the memory.
            cuMemMap(address, len, 0, memory, 0).and(cuMemRelease(memory))?;
            cuMemSetAccess(address, len, &access_descriptor, 1)?;
            Ok(scratch)
        }
    }

    /// The buffer's GPU addresses.
    pub fn range(&self) -> AddressRange {
        self.range
    }

    /// Copies `bytes` into the buffer at `offset`, and waits for the copy.
    pub fn write_bytes(&self, offset: usize, bytes: &[u8]) -> Result<(), CudaError> {
        // SAFETY: `bytes` is borrowed, and only read, until the copy is done.
        unsafe {
            self.copy_bytes(CopyDirection::ToGpu, offset, bytes.as_ptr() as usize, bytes.len())
        }
    }

    /// Returns a copy of `len` bytes at `offset`.
    pub fn read_bytes(&self, offset: usize, len: usize) -> Result<Vec<u8>, CudaError> {
        let mut bytes = vec![0; len];
        // SAFETY: `bytes` has no other reference until the copy is done.
        unsafe {
            self.copy_bytes(CopyDirection::FromGpu, offset, bytes.as_mut_ptr() as usize, len)
        }?;
        Ok(bytes)
    }

    /// # Safety
    /// `len` bytes at `host_address` must be valid, and otherwise unused, during the call.
    unsafe fn copy_bytes(
        &self,
        direction: CopyDirection,
        offset: usize,
        host_address: usize,
        len: usize,
    ) -> Result<(), CudaError> {
        let request = CopyRequest {
            direction,
            gpu_range: self.range.get_subrange(offset, len),
            host_address,
            is_ordered: false,
        };
        // SAFETY: the caller guarantees that the host range is valid.
        unsafe { self.stream.execute_copy(request) }
    }
}

impl Drop for ScratchBuffer {
    fn drop(&mut self) {
        if self.is_virtual {
            // SAFETY: `self` owns the range, and no copy is using it.
            unsafe {
                let _ = cuMemUnmap(self.range.start() as CUdeviceptr, self.range.len());
                let _ = cuMemAddressFree(self.range.start() as CUdeviceptr, self.range.len());
            }
        }
    }
}

/// Allocates `len` bytes with `cuMemAlloc` in the current context. They are never freed.
pub fn allocate_leaked_range(len: usize) -> Result<AddressRange, CudaError> {
    // SAFETY: the call writes one address.
    let start_address = call_with_output(|address| unsafe { cuMemAlloc_v2(address, len) })?;
    Ok(AddressRange::new(start_address as usize, len).expect("an allocation does not wrap around"))
}
