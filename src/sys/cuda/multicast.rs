//! Multicast objects, on which NVLS is built.

use std::ffi::c_uint;

use cudarc::driver::sys::CUmulticastGranularity_flags::{self, *};
use cudarc::driver::sys::{
    CUdevice, CUmemAllocationHandleType, CUmemGenericAllocationHandle, CUmulticastObjectProp,
};

use super::Gpu;
use super::driver::{CudaError, call_with_output, declare_entry_points};
use super::scratch::{self, cuMemCreate, cuMemRelease};

declare_entry_points! {
    fn cuMulticastGetGranularity(
        granularity_bytes: *mut usize, properties: *const CUmulticastObjectProp,
        option: CUmulticastGranularity_flags,
    );
    fn cuMulticastCreate(
        object: *mut CUmemGenericAllocationHandle, properties: *const CUmulticastObjectProp,
    );
    fn cuMulticastAddDevice(object: CUmemGenericAllocationHandle, device: CUdevice);
    fn cuMulticastBindMem(
        object: CUmemGenericAllocationHandle, object_offset: usize,
        memory: CUmemGenericAllocationHandle, memory_offset: usize, len: usize, flags: u64,
    );
    fn cuMulticastUnbind(
        object: CUmemGenericAllocationHandle, device: CUdevice, object_offset: usize, len: usize,
    );
}

/// The kind of shareable handle that NCCL uses within a node.
const POSIX_FD_HANDLE_TYPE: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A multicast object and the memory that is allocated for it. Dropping it releases both.
pub struct Multicast {
    handle: CUmemGenericAllocationHandle,
    bind_len: usize,
    members: Vec<Member>,
}

struct Member {
    gpu: Gpu,
    memory: CUmemGenericAllocationHandle,
    is_bound: bool,
}

/// Identifies memory from [`Multicast::allocate_memory`].
#[derive(Clone, Copy)]
pub struct MemberId(usize);

impl Multicast {
    /// Calls `cuMulticastCreate` for `gpu_count` devices.
    pub fn new(gpu_count: usize) -> Result<Self, CudaError> {
        let mut properties = CUmulticastObjectProp {
            numDevices: gpu_count as c_uint,
            size: 2 << 20,
            handleTypes: POSIX_FD_HANDLE_TYPE.0.into(),
            flags: 0,
        };
        let query_granularity = |option| {
            // SAFETY: the call reads the properties and writes one size.
            call_with_output(|len| unsafe { cuMulticastGetGranularity(len, &properties, option) })
        };
        // The object has the size that NCCL would round to, but only the minimum is bound.
        let bind_len = query_granularity(CU_MULTICAST_GRANULARITY_MINIMUM)?;
        properties.size = query_granularity(CU_MULTICAST_GRANULARITY_RECOMMENDED)?;
        // SAFETY: the call reads the properties and writes one handle.
        let handle = call_with_output(|handle| unsafe { cuMulticastCreate(handle, &properties) })?;
        Ok(Self { handle, bind_len, members: Vec::new() })
    }

    /// Calls `cuMulticastAddDevice`. Every device must be added before memory is bound.
    pub fn add_device(&self, gpu: Gpu) -> Result<(), CudaError> {
        // SAFETY: takes no pointers.
        unsafe { cuMulticastAddDevice(self.handle, gpu.0) }
    }

    /// Allocates memory of the minimum multicast granularity on `gpu`.
    pub fn allocate_memory(&mut self, gpu: Gpu) -> Result<MemberId, CudaError> {
        let properties = scratch::make_allocation_properties(gpu, POSIX_FD_HANDLE_TYPE, false);
        // SAFETY: the call reads the properties and writes one handle.
        let memory = call_with_output(|memory| unsafe {
            cuMemCreate(memory, self.bind_len, &properties, 0)
        })?;
        self.members.push(Member { gpu, memory, is_bound: false });
        Ok(MemberId(self.members.len() - 1))
    }

    /// Calls `cuMulticastBindMem` for the memory of `member_id`.
    pub fn bind_memory(&mut self, member_id: MemberId) -> Result<(), CudaError> {
        let member = &mut self.members[member_id.0];
        // SAFETY: takes no pointers.
        unsafe { cuMulticastBindMem(self.handle, 0, member.memory, 0, self.bind_len, 0) }?;
        member.is_bound = true;
        Ok(())
    }
}

impl Drop for Multicast {
    fn drop(&mut self) {
        // SAFETY: nothing was mapped, so nothing can be using the memory or the object.
        unsafe {
            for member in self.members.iter().filter(|member| member.is_bound) {
                let _ = cuMulticastUnbind(self.handle, member.gpu.0, 0, self.bind_len);
            }
            for handle in self.members.iter().map(|member| member.memory).chain([self.handle]) {
                let _ = cuMemRelease(handle);
            }
        }
    }
}
