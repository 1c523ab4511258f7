//! Queries that only NVML answers. It lists the node's GPUs regardless of `CUDA_VISIBLE_DEVICES`.

use std::ffi::{CStr, CString, c_int, c_uint};
use std::ptr;
use std::sync::LazyLock;

use nvml_wrapper_sys::bindings::*;

/// `nvmlShutdown` is never called. NCCL shares the library, whose initialization is
/// reference-counted.
static LIBRARY: LazyLock<Result<Box<NvmlLib>, NvmlError>> = LazyLock::new(|| {
    // SAFETY: NVML's initializers may run on any thread.
    let nvml = unsafe { NvmlLib::new("libnvidia-ml.so.1") }.map_err(|_| NvmlError::NoLibrary)?;
    // SAFETY: the call has no parameters.
    call_symbol("nvmlInit_v2", &nvml.nvmlInit_v2, |function| unsafe { function() })?;
    Ok(Box::new(nvml))
});

const NOT_SUPPORTED: c_int = nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as c_int;
/// Less than the memory that any CUDA context uses.
const MAX_IDLE_USED_BYTES: u64 = 64 << 20;

/// Why an NVML query failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NvmlError {
    /// `dlopen` failed.
    #[error("libnvidia-ml.so.1 cannot be loaded")]
    NoLibrary,
    /// The library does not export this function.
    #[error("NVML is too old: it does not export {0}")]
    MissingSymbol(&'static str),
    /// A function returned an error.
    #[error("{call_name} failed with error {code}")]
    Failed {
        /// The function's name.
        call_name: &'static str,
        /// Its `nvmlReturn_t`.
        code: c_int,
    },
}

fn get_library() -> Result<&'static NvmlLib, NvmlError> {
    LIBRARY.as_deref().map_err(Clone::clone)
}

/// Passes the function in `symbol`, a field of `NvmlLib`, to `call_function`. `call_name` is its
/// name for errors.
/// The methods of `NvmlLib` are not used, because they panic if the symbol is missing.
fn call_symbol<F: Copy, E>(
    call_name: &'static str,
    symbol: &Result<F, E>,
    call_function: impl FnOnce(F) -> nvmlReturn_t,
) -> Result<(), NvmlError> {
    match call_function(*symbol.as_ref().map_err(|_| NvmlError::MissingSymbol(call_name))?) {
        0 => Ok(()),
        code => Err(NvmlError::Failed { call_name, code: code as c_int }),
    }
}

/// The BAR1 aperture, through which a NIC accesses a GPU's memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bar1Info {
    /// Its size in bytes.
    pub total_bytes: u64,
    /// The bytes that are not mapped.
    pub free_bytes: u64,
}

/// The state of a GPU's registration with Fabric Manager. Success does not prove that multicast
/// works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FabricState {
    /// `NVML_GPU_FABRIC_STATE_NOT_SUPPORTED`.
    #[error("is not on an NVSwitch fabric")]
    Absent,
    /// `NVML_GPU_FABRIC_STATE_NOT_STARTED`.
    #[error("has not begun to register with Fabric Manager")]
    NotStarted,
    /// `NVML_GPU_FABRIC_STATE_IN_PROGRESS`.
    #[error("is still registering with Fabric Manager")]
    InProgress,
    /// Registration completed with this error status.
    #[error("failed to register with Fabric Manager (NVML status {0})")]
    Failed(c_int),
    /// Registered, with `ROUTE_UNHEALTHY` in the health mask.
    #[error("has an unhealthy NVLink route")]
    Unhealthy,
    /// Registered, with `DEGRADED_BW` in the health mask.
    #[error("has degraded NVLink bandwidth")]
    Degraded,
    /// Registered, with neither of those flags.
    #[error("is registered with Fabric Manager")]
    Registered,
}

impl FabricState {
    /// Whether the state indicates that the GPU cannot use the fabric.
    pub fn is_broken(self) -> bool {
        matches!(self, Self::NotStarted | Self::Failed(_) | Self::Unhealthy)
    }
}

/// Returns the `version` member for the version 2 NVML struct `T`.
const fn encode_version_2<T>() -> c_uint {
    const VERSION_SHIFT: u32 = 24;
    size_of::<T>() as c_uint | 2 << VERSION_SHIFT
}

/// An `nvmlDevice_t`, which stays valid until the process exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NvmlDevice(usize);

impl NvmlDevice {
    fn as_raw(self) -> nvmlDevice_t {
        self.0 as nvmlDevice_t
    }

    /// Lists the GPUs that this process has permission to open.
    pub fn list_devices() -> Result<Vec<Self>, NvmlError> {
        let nvml = get_library()?;
        let get_device = |index| {
            let mut handle = ptr::null_mut();
            call_symbol(
                "nvmlDeviceGetHandleByIndex_v2",
                &nvml.nvmlDeviceGetHandleByIndex_v2,
                // SAFETY: the call writes one handle.
                |function| unsafe { function(index, &raw mut handle) },
            )
            .map(|()| Self(handle as usize))
        };
        let mut device_count = 0;
        // SAFETY: the call writes one integer.
        call_symbol("nvmlDeviceGetCount_v2", &nvml.nvmlDeviceGetCount_v2, |function| unsafe {
            function(&raw mut device_count)
        })?;
        Ok((0..device_count).flat_map(get_device).collect())
    }

    /// Finds the GPU at `pci_address`, such as `0000:3b:00.0`.
    pub fn from_pci_address(pci_address: &str) -> Result<Self, NvmlError> {
        let nvml = get_library()?;
        let address = CString::new(pci_address).unwrap_or_default();
        let mut handle = ptr::null_mut();
        call_symbol(
            "nvmlDeviceGetHandleByPciBusId_v2",
            &nvml.nvmlDeviceGetHandleByPciBusId_v2,
            // SAFETY: the call reads a C string and writes one handle.
            |function| unsafe { function(address.as_ptr(), &raw mut handle) },
        )?;
        Ok(Self(handle as usize))
    }

    /// Returns the UUID in the form that `CUDA_VISIBLE_DEVICES` accepts.
    pub fn query_uuid(self) -> Result<String, NvmlError> {
        let nvml = get_library()?;
        let mut uuid_buffer = [0u8; NVML_DEVICE_UUID_V2_BUFFER_SIZE as usize];
        // SAFETY: the call writes no more than the capacity that it is given.
        call_symbol("nvmlDeviceGetUUID", &nvml.nvmlDeviceGetUUID, |function| unsafe {
            function(self.as_raw(), uuid_buffer.as_mut_ptr().cast(), uuid_buffer.len() as c_uint)
        })?;
        Ok(CStr::from_bytes_until_nul(&uuid_buffer)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned())
    }

    /// Calls `nvmlDeviceGetBAR1MemoryInfo`.
    pub fn query_bar1(self) -> Result<Bar1Info, NvmlError> {
        let nvml = get_library()?;
        let mut bar1_info = nvmlBAR1Memory_t { bar1Total: 0, bar1Free: 0, bar1Used: 0 };
        call_symbol(
            "nvmlDeviceGetBAR1MemoryInfo",
            &nvml.nvmlDeviceGetBAR1MemoryInfo,
            // SAFETY: the call writes one struct.
            |function| unsafe { function(self.as_raw(), &raw mut bar1_info) },
        )?;
        Ok(Bar1Info { total_bytes: bar1_info.bar1Total, free_bytes: bar1_info.bar1Free })
    }

    /// Whether the GPU has no CUDA context. This tests the memory in use, because NVML does not
    /// list the processes of other containers.
    pub fn is_idle(self) -> Result<bool, NvmlError> {
        Ok(self.query_memory_info()?.used < MAX_IDLE_USED_BYTES)
    }

    /// Returns the GPU memory that no process has allocated. It needs no CUDA context.
    pub fn query_free_bytes(self) -> Result<u64, NvmlError> {
        Ok(self.query_memory_info()?.free)
    }

    fn query_memory_info(self) -> Result<nvmlMemory_v2_t, NvmlError> {
        let nvml = get_library()?;
        let version = encode_version_2::<nvmlMemory_v2_t>();
        let mut memory_info = nvmlMemory_v2_t { version, total: 0, reserved: 0, free: 0, used: 0 };
        call_symbol(
            "nvmlDeviceGetMemoryInfo_v2",
            &nvml.nvmlDeviceGetMemoryInfo_v2,
            // SAFETY: the call writes one struct.
            |function| unsafe { function(self.as_raw(), &raw mut memory_info) },
        )?;
        Ok(memory_info)
    }

    /// Requests version 2 of the struct, which older drivers also have. The binding declares
    /// version 3.
    fn query_fabric_info(self) -> Result<nvmlGpuFabricInfo_v2_t, NvmlError> {
        let nvml = get_library()?;
        let empty_info = nvmlGpuFabricInfo_v2_t {
            version: encode_version_2::<nvmlGpuFabricInfo_v2_t>(),
            clusterUuid: [0; 16],
            status: 0,
            cliqueId: 0,
            state: 0,
            healthMask: 0,
        };
        let mut fabric_info = empty_info;
        match call_symbol(
            "nvmlDeviceGetGpuFabricInfoV",
            &nvml.nvmlDeviceGetGpuFabricInfoV,
            // SAFETY: the call writes one struct, of the layout that `version` selects.
            |function| unsafe { function(self.as_raw(), (&raw mut fabric_info).cast()) },
        ) {
            Err(NvmlError::Failed { code: NOT_SUPPORTED, .. }) => Ok(empty_info),
            query_result => query_result.map(|()| fabric_info),
        }
    }

    /// Whether the GPU is in a multi-node NVLink domain. NCCL, vLLM and FlashInfer all take a
    /// nonzero cluster UUID to mean that.
    pub fn is_in_multi_node_domain(self) -> Result<bool, NvmlError> {
        Ok(self.query_fabric_info()?.clusterUuid != [0; 16])
    }

    /// Returns the state from `nvmlDeviceGetGpuFabricInfoV`.
    pub fn query_fabric_state(self) -> Result<FabricState, NvmlError> {
        let fabric_info = self.query_fabric_info()?;
        // Each field of the health mask is two bits: 0 for unknown, 1 for true and 2 for false.
        const FIELD_MASK: u32 = 0b11;
        const FIELD_TRUE: u32 = 1;
        let is_set = |shift: u32| (fabric_info.healthMask >> shift) & FIELD_MASK == FIELD_TRUE;
        Ok(match u32::from(fabric_info.state) {
            NVML_GPU_FABRIC_STATE_NOT_SUPPORTED => FabricState::Absent,
            NVML_GPU_FABRIC_STATE_NOT_STARTED => FabricState::NotStarted,
            NVML_GPU_FABRIC_STATE_IN_PROGRESS => FabricState::InProgress,
            _ if fabric_info.status != 0 => FabricState::Failed(fabric_info.status as c_int),
            _ if is_set(NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY) => {
                FabricState::Unhealthy
            }
            _ if is_set(NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_DEGRADED_BW) => FabricState::Degraded,
            _ => FabricState::Registered,
        })
    }
}
