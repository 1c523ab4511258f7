//! Multicast objects, which exist if `MOCK_CUDA_NVSWITCH` is set.
//!
//! Its value is `healthy`, `stalls=SECONDS` (binds fail with error 802 for that long),
//! `delay-ms=MILLISECONDS` (the duration of each successful create, add or bind) or
//! `needs-context=CODE` (a bind with no context fails with that error). Each bind and unbind is
//! appended to the file `MOCK_CUDA_JOURNAL`, with the process ID and the GPU's PCI address.

use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use crate::{
    CudaResult, Driver, INVALID_VALUE, NOT_SUPPORTED, Status, call_driver, ensure_condition,
    read_env_list,
};

const NOT_READY: Status = 802;
const MIN_GRANULARITY_BYTES: usize = 2 << 20;
const RECOMMENDED_GRANULARITY_BYTES: usize = 512 << 20;

pub struct MulticastObject {
    device_count: usize,
    members: Vec<c_int>,
}

#[repr(C)]
struct MulticastProperties {
    device_count: u32,
    len: usize,
    handle_types: u64,
    flags: u64,
}

pub fn has_nvswitch() -> bool {
    !read_env_list("MOCK_CUDA_NVSWITCH").is_empty()
}

fn get_nvswitch_option(name: &str) -> Option<i32> {
    let parse_value = |entry: &String| entry.strip_prefix(name)?.strip_prefix('=')?.parse().ok();
    read_env_list("MOCK_CUDA_NVSWITCH").iter().find_map(parse_value)
}

/// Like `call_driver`, then sleeps as if for Fabric Manager, with the driver unlocked.
fn call_with_delay(name: &str, body: impl FnOnce(&mut Driver) -> CudaResult) -> Status {
    let status = call_driver(name, body);
    if status == 0 {
        thread::sleep(Duration::from_millis(get_nvswitch_option("delay-ms").unwrap_or(0) as u64));
    }
    status
}

impl Driver {
    fn append_to_journal(&self, event: &str, device: c_int) -> CudaResult {
        let line = format!("{} {event} {}\n", process::id(), self.get_gpu(device)?.pci_address);
        if let Some(path) = env::var_os("MOCK_CUDA_JOURNAL") {
            let mut log_file = File::options().append(true).create(true).open(path).unwrap();
            log_file.write_all(line.as_bytes()).unwrap();
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastGetGranularity(
    len: &mut usize,
    _: &MulticastProperties,
    option: c_int,
) -> Status {
    call_driver("cuMulticastGetGranularity", |_| {
        *len = if option == 0 { MIN_GRANULARITY_BYTES } else { RECOMMENDED_GRANULARITY_BYTES };
        ensure_condition(has_nvswitch(), NOT_SUPPORTED)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastCreate(handle: &mut usize, properties: &MulticastProperties) -> Status {
    call_with_delay("cuMulticastCreate", |driver| {
        ensure_condition(
            properties.device_count > 1 && properties.len.is_multiple_of(MIN_GRANULARITY_BYTES),
            INVALID_VALUE,
        )?;
        *handle = driver.allocate_handle();
        let object =
            MulticastObject { device_count: properties.device_count as usize, members: Vec::new() };
        driver.multicast_objects.insert(*handle, object);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastAddDevice(handle: usize, device: c_int) -> Status {
    call_with_delay("cuMulticastAddDevice", |driver| {
        driver.get_gpu(device)?;
        let object = driver.multicast_objects.get_mut(&handle).ok_or(INVALID_VALUE)?;
        ensure_condition(!object.members.contains(&device), INVALID_VALUE)?;
        object.members.push(device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastBindMem(
    handle: usize,
    _multicast_offset: usize,
    memory_handle: usize,
    _memory_offset: usize,
    len: usize,
    _flags: u64,
) -> Status {
    static FIRST_BIND_TIME: LazyLock<Instant> = LazyLock::new(Instant::now);
    call_with_delay("cuMulticastBindMem", |driver| {
        let object = driver.multicast_objects.get(&handle).ok_or(INVALID_VALUE)?;
        let device = driver.physical_allocations.get(&memory_handle).ok_or(INVALID_VALUE)?.device;
        assert_eq!(
            object.members.len(),
            object.device_count,
            "cuMulticastBindMem would block: not all devices have been added"
        );
        ensure_condition(
            object.members.contains(&device) && len.is_multiple_of(MIN_GRANULARITY_BYTES),
            INVALID_VALUE,
        )?;
        let stall_seconds = get_nvswitch_option("stalls").unwrap_or(0);
        ensure_condition(FIRST_BIND_TIME.elapsed().as_secs() >= stall_seconds as u64, NOT_READY)?;
        if let Some(code) = get_nvswitch_option("needs-context") {
            ensure_condition(!driver.contexts.is_empty(), code)?;
        }
        driver.append_to_journal("bind", device)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastUnbind(
    handle: usize,
    device: c_int,
    _multicast_offset: usize,
    _len: usize,
) -> Status {
    call_driver("cuMulticastUnbind", |driver| {
        ensure_condition(driver.multicast_objects.contains_key(&handle), INVALID_VALUE)?;
        driver.append_to_journal("unbind", device)
    })
}
