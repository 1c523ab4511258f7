//! NVML for the same GPUs, used when this library is also loaded as `libnvidia-ml.so.1`.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MOCK_NVML_BUSY` | The PCI addresses of GPUs that are running jobs. |
//! | `MOCK_NVML_FREE` | Each GPU's free MiB. The default is all that is not in use. |
//! | `MOCK_NVML_FABRIC` | Each GPU's state, status and health mask. Unset means no fabric. |
//! | `MOCK_NVML_CLUSTER` | The last word of the fabric's cluster UUID. Nonzero means multi-node
//! NVLink. |
//! | `MOCK_NVML_BAR1` | Total and free MiB. The default is 128 GiB, with 1 MiB used. |

use std::ffi::{CStr, c_char};

use crate::device::{format_uuid, list_host_gpus, write_c_string};
use crate::{Status, read_env_list};

const INVALID_ARGUMENT: Status = 2;
const NOT_SUPPORTED: Status = 3;
const NOT_FOUND: Status = 6;
const VERSION_MISMATCH: Status = 25;

fn read_env_integers<const N: usize>(variable: &str) -> Option<[u32; N]> {
    let values: Vec<_> =
        read_env_list(variable).iter().map(|entry| entry.parse().unwrap()).collect();
    values.try_into().ok()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(device_count: &mut u32) -> Status {
    *device_count = list_host_gpus().len() as u32;
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut usize) -> Status {
    *device = index as usize;
    if *device < list_host_gpus().len() { 0 } else { INVALID_ARGUMENT }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(
    id: *const c_char,
    device: &mut usize,
) -> Status {
    // SAFETY: the caller passes a C string.
    let id = unsafe { CStr::from_ptr(id) }.to_string_lossy();
    let gpu_index = list_host_gpus().iter().position(|address| address.eq_ignore_ascii_case(&id));
    gpu_index.map_or(NOT_FOUND, |index| nvmlDeviceGetHandleByIndex_v2(index as u32, device))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(device: usize, text: *mut u8, capacity: u32) -> Status {
    // SAFETY: `text` is writable for `capacity` bytes.
    unsafe { write_c_string(&format_uuid(&list_host_gpus()[device]), text, capacity as i32) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetBAR1MemoryInfo(_device: usize, bytes: &mut [u64; 3]) -> Status {
    let [total_mib, free_mib] = read_env_integers("MOCK_NVML_BAR1").unwrap_or([131072, 131071]);
    *bytes = [total_mib, free_mib, total_mib - free_mib].map(|size_mib| u64::from(size_mib) << 20);
    0
}

/// `words` is `nvmlMemory_v2_t`: the version, then total, reserved, free and used bytes.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: usize, words: &mut [u64; 5]) -> Status {
    let used_mib =
        if read_env_list("MOCK_NVML_BUSY").contains(&list_host_gpus()[device]) { 500 } else { 1 };
    let free_mib =
        read_env_integers("MOCK_NVML_FREE").map_or(81440 - used_mib, |[size_mib]| size_mib.into());
    words[1..].copy_from_slice(&[81920, 480, free_mib, used_mib].map(|size_mib| size_mib << 20));
    if words[0] as u32 == 0x0200_0028 { 0 } else { VERSION_MISMATCH }
}

/// `words` is `nvmlGpuFabricInfo_v2_t`: the version, four words of cluster UUID, status, clique ID,
/// state and health mask.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfoV(_device: usize, words: &mut [u32; 9]) -> Status {
    let Some([fabric_state, status, health_mask]) = read_env_integers("MOCK_NVML_FABRIC") else {
        return NOT_SUPPORTED;
    };
    let [cluster_uuid_word] = read_env_integers("MOCK_NVML_CLUSTER").unwrap_or([0]);
    words[1..].copy_from_slice(&[0, 0, 0, cluster_uuid_word, status, 0, fabric_state, health_mask]);
    if words[0] == 0x0200_0024 { 0 } else { VERSION_MISMATCH }
}
