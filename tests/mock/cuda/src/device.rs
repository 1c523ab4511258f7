//! Device enumeration and attributes.

use std::ffi::c_int;
use std::{env, slice};

use crate::{
    CudaResult, Driver, INVALID_DEVICE, INVALID_VALUE, Status, call_driver, read_env_list,
};

const COMPUTE_MODE: c_int = 20;
pub const RDMA_ON_VIRTUAL_MEMORY: c_int = 110;
pub const GPU_DIRECT_RDMA: c_int = 116;
pub const DMA_BUF: c_int = 124;
const MULTICAST: c_int = 132;

pub struct Gpu {
    pub pci_address: String,
    unsupported_attributes: Vec<String>,
}

impl Gpu {
    /// Whether the boolean device attribute `attribute` is 1.
    pub fn has_attribute(&self, attribute: c_int) -> bool {
        !self.unsupported_attributes.contains(&attribute.to_string())
    }
}

/// Returns the PCI addresses of all GPUs, ignoring `CUDA_VISIBLE_DEVICES`.
pub fn list_host_gpus() -> Vec<String> {
    let mut addresses = read_env_list("MOCK_CUDA_GPUS");
    if addresses.is_empty() {
        addresses.push("0000:F0:00.0".into());
    }
    addresses
}

pub fn format_uuid(pci_address: &str) -> String {
    format!("GPU-{pci_address}")
}

/// Returns the GPUs that `CUDA_VISIBLE_DEVICES` selects by index or UUID.
pub fn list_visible_gpus() -> Vec<Gpu> {
    let mut addresses = list_host_gpus();
    if env::var_os("CUDA_VISIBLE_DEVICES").is_some() {
        let find_address = |entry: &String| match entry.parse::<usize>() {
            Ok(index) => addresses.get(index).cloned(),
            Err(_) => addresses.iter().find(|address| format_uuid(address) == *entry).cloned(),
        };
        addresses = read_env_list("CUDA_VISIBLE_DEVICES").iter().map_while(find_address).collect();
    }
    let create_gpu = |pci_address| Gpu {
        pci_address,
        unsupported_attributes: read_env_list("MOCK_CUDA_UNSUPPORTED"),
    };
    addresses.into_iter().map(create_gpu).collect()
}

fn get_configured_attribute(attribute: c_int) -> Option<c_int> {
    let prefix = format!("{attribute}=");
    let attribute_entries = read_env_list("MOCK_CUDA_ATTRIBUTES");
    let value = attribute_entries.iter().find_map(|entry| entry.strip_prefix(&prefix))?;
    Some(value.parse().expect("MOCK_CUDA_ATTRIBUTES takes attribute=integer"))
}

impl Driver {
    pub fn get_gpu(&self, device: c_int) -> CudaResult<&Gpu> {
        self.gpus.get(device as usize).ok_or(INVALID_DEVICE)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(device_count: &mut c_int) -> Status {
    call_driver("cuDeviceGetCount", |driver| {
        *device_count = driver.gpus.len() as c_int;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut c_int, ordinal: c_int) -> Status {
    call_driver("cuDeviceGet", |driver| driver.get_gpu(ordinal).map(|_| *device = ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int) -> Status {
    let configured_value = get_configured_attribute(attribute);
    call_driver("cuDeviceGetAttribute", |driver| match attribute {
        _ if configured_value.is_some() => {
            driver.get_gpu(device).map(|_| *value = configured_value.unwrap_or_default())
        }
        MULTICAST if !crate::multicast::has_nvswitch() => {
            driver.get_gpu(device).map(|_| *value = 0)
        }
        RDMA_ON_VIRTUAL_MEMORY | GPU_DIRECT_RDMA | DMA_BUF | MULTICAST => {
            driver.get_gpu(device).map(|gpu| *value = gpu.has_attribute(attribute).into())
        }
        COMPUTE_MODE => driver.get_gpu(device).map(|gpu| {
            *value =
                if read_env_list("MOCK_CUDA_EXCLUSIVE").contains(&gpu.pci_address) { 3 } else { 0 };
        }),
        _ => Err(INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: c_int, device: c_int) -> Status {
    call_driver("cuDeviceGetName", |driver| {
        // SAFETY: `name` is writable for `capacity` bytes.
        driver.get_gpu(device).map(|_| unsafe { write_c_string("Mock GPU", name, capacity) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut u8, capacity: c_int, device: c_int) -> Status {
    call_driver("cuDeviceGetPCIBusId", |driver| {
        let address = driver.get_gpu(device)?.pci_address.to_uppercase();
        // SAFETY: `id` is writable for `capacity` bytes.
        unsafe { write_c_string(&address, id, capacity) };
        Ok(())
    })
}

/// Writes `text`, truncated if necessary, and a NUL terminator.
///
/// # Safety
/// `output` must be writable for `capacity` bytes.
pub unsafe fn write_c_string(text: &str, output: *mut u8, capacity: c_int) {
    // SAFETY: the caller guarantees `capacity` bytes.
    let output = unsafe { slice::from_raw_parts_mut(output, capacity as usize) };
    let len = text.len().min(output.len() - 1);
    output[..len].copy_from_slice(&text.as_bytes()[..len]);
    output[len] = 0;
}
