//! GPUs and their contexts.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::fmt;

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::{CUcomputemode, CUcontext, CUdevice, CUstreamCaptureMode};

use super::driver::{CudaError, call_with_output, declare_entry_points};

declare_entry_points! {
    fn cuDeviceGetCount(device_count: *mut c_int);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice);
    fn cuDeviceGetPCIBusId(address: *mut c_char, capacity: c_int, device: CUdevice);
    fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, is_active: *mut c_int);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuCtxGetDevice(device: *mut CUdevice);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
}

/// A GPU, by its CUDA device ordinal in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gpu(pub(super) CUdevice);

/// A boolean `CUdevice_attribute`.
#[derive(Clone, Copy, Debug)]
pub enum DeviceAttribute {
    /// The GPU accesses pageable memory through the host's page tables.
    SharesHostPageTables,
    /// GPUDirect RDMA works on memory from `cuMemCreate`.
    RdmaOnVirtualMemory,
    /// The GPU supports GPUDirect RDMA.
    GpuDirectRdma,
    /// GPU memory can be exported as a dma-buf.
    DmaBuf,
    /// The GPU supports multicast objects.
    Multicast,
    /// Contexts on the GPU are shared through an MPS server.
    Mps,
}

impl From<DeviceAttribute> for CUdevice_attribute {
    fn from(attribute: DeviceAttribute) -> Self {
        match attribute {
            DeviceAttribute::SharesHostPageTables => {
                CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES
            }
            DeviceAttribute::RdmaOnVirtualMemory => {
                CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
            }
            DeviceAttribute::GpuDirectRdma => CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
            DeviceAttribute::DmaBuf => CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED,
            DeviceAttribute::Multicast => CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED,
            DeviceAttribute::Mps => CU_DEVICE_ATTRIBUTE_MPS_ENABLED,
        }
    }
}

impl Gpu {
    /// Returns the GPU of this thread's current context, if it has one.
    pub fn get_current() -> Option<Self> {
        // SAFETY: the call writes one integer.
        call_with_output(|device| unsafe { cuCtxGetDevice(device) }).ok().map(Self)
    }

    /// Lists the GPUs that are visible to this process.
    pub fn list_gpus() -> Result<Vec<Self>, CudaError> {
        // SAFETY: the call writes one integer.
        let gpu_count =
            call_with_output(|count_pointer| unsafe { cuDeviceGetCount(count_pointer) })?;
        Ok((0..gpu_count).map(Self).collect())
    }

    fn query_attribute(self, attribute: CUdevice_attribute) -> Result<c_int, CudaError> {
        // SAFETY: the call writes one integer.
        call_with_output(|value| unsafe { cuDeviceGetAttribute(value, attribute, self.0) })
    }

    /// Whether `attribute` is set. False also if the driver is older than the attribute.
    pub fn supports_attribute(self, attribute: DeviceAttribute) -> bool {
        self.query_attribute(attribute.into()).is_ok_and(|value| value != 0)
    }

    /// Whether its compute mode lets several processes have contexts on it.
    pub fn is_shareable(self) -> bool {
        self.query_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
            == Ok(CUcomputemode::CU_COMPUTEMODE_DEFAULT as c_int)
    }

    /// The major compute capability: 9 for Hopper.
    pub fn query_compute_capability_major(self) -> Result<i32, CudaError> {
        self.query_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    }

    /// The product name.
    pub fn query_name(self) -> Result<String, CudaError> {
        self.query_string(cuDeviceGetName)
    }

    /// The PCI address in the format of sysfs: `0000:3b:00.0`.
    pub fn query_pci_address(self) -> Result<String, CudaError> {
        Ok(self.query_string(cuDeviceGetPCIBusId)?.to_ascii_lowercase())
    }

    fn query_string(
        self,
        query_function: unsafe fn(*mut c_char, c_int, c_int) -> Result<(), CudaError>,
    ) -> Result<String, CudaError> {
        let mut text = [0u8; 256];
        // SAFETY: the call writes no more than the capacity that it is given.
        unsafe { query_function(text.as_mut_ptr().cast(), text.len() as c_int - 1, self.0) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.0)
    }
}

/// A reference to a GPU's primary context, which NCCL's threads use.
#[derive(Debug)]
pub struct PrimaryContext {
    gpu: Gpu,
    handle: CUcontext,
}

// SAFETY: `handle` is opaque, and the driver accepts it on any thread.
unsafe impl Send for PrimaryContext {}
// SAFETY: as for `Send`; a context may be current on several threads at once.
unsafe impl Sync for PrimaryContext {}

impl PrimaryContext {
    /// Retains the context only if it is active, since a new one would take hundreds of megabytes
    /// of the job's GPU memory.
    pub fn retain_existing_context(gpu: Gpu) -> Result<Self, CudaError> {
        let mut flags = 0;
        // SAFETY: the call writes two integers.
        match call_with_output(|is_active| unsafe {
            cuDevicePrimaryCtxGetState(gpu.0, &raw mut flags, is_active)
        })? {
            0 => Err(CudaError::NoContext(gpu)),
            _ => Self::retain_for_gpu(gpu),
        }
    }

    /// Retains the context, and creates it if necessary. Only for rustnet's own processes, never
    /// inside a job.
    pub fn retain_for_gpu(gpu: Gpu) -> Result<Self, CudaError> {
        // SAFETY: the call writes one handle.
        let handle = call_with_output(|handle| unsafe { cuDevicePrimaryCtxRetain(handle, gpu.0) })?;
        Ok(Self { gpu, handle })
    }

    /// The context's GPU.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// Runs `operation` with this context current and in relaxed capture mode, where its calls
    /// neither fail during another thread's graph capture nor invalidate it. Then restores the
    /// thread's context and mode.
    pub fn run_in_context<T>(&self, operation: impl FnOnce() -> T) -> Result<T, CudaError> {
        struct ContextGuard {
            capture_mode: c_int,
        }
        impl Drop for ContextGuard {
            fn drop(&mut self) {
                // SAFETY: each call writes one value, and undoes one made below.
                unsafe {
                    let _ = cuThreadExchangeStreamCaptureMode(&raw mut self.capture_mode);
                    let _ = call_with_output(|context| cuCtxPopCurrent_v2(context));
                }
            }
        }
        // SAFETY: `self` holds a reference to the context.
        unsafe { cuCtxPushCurrent_v2(self.handle) }?;
        let mut guard = ContextGuard {
            capture_mode: CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_int,
        };
        // SAFETY: the call swaps one integer.
        unsafe { cuThreadExchangeStreamCaptureMode(&raw mut guard.capture_mode) }?;
        Ok(operation())
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        // SAFETY: releases only the reference of `self`. It fails harmlessly after driver shutdown.
        let _ = unsafe { cuDevicePrimaryCtxRelease_v2(self.gpu.0) };
    }
}
