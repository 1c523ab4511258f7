//! A mock of `libcuda.so.1` for tests. CPU access to its GPU memory faults, and it aborts the
//! process if the plugin makes a call that could deadlock against a running kernel.
//!
//! These variables, each a comma-separated list, describe the host:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MOCK_CUDA_GPUS` | The GPUs' PCI addresses. The default is one GPU. |
//! | `MOCK_CUDA_UNSUPPORTED` | Device attributes that read 0. A GeForce card lacks `110,116,124`. |
//! | `MOCK_CUDA_ATTRIBUTES` | `attribute=value`: what `cuDeviceGetAttribute` returns for every GPU. |
//! | `MOCK_CUDA_FAIL` | `call=code` or `call=hang`. The mock NIC's calls are exempt. |
//! | `MOCK_CUDA_CHILD_FAIL` | The same, only in a process that runs the plugin as its program. |
//! | `MOCK_CUDA_IMPORT_WRITE_LOG` | A file that gets `offset+width` for each copy into imported memory. |
//! | `MOCK_CUDA_EXCLUSIVE` | The PCI addresses of GPUs in the exclusive compute mode. |
//!
//! `multicast.rs` and `nvml.rs` document further variables.

#![allow(non_snake_case)]

mod address_space;
mod backing;
mod blocked_context;
mod context;
mod device;
mod forbidden_calls;
mod ipc;
mod memory;
mod multicast;
mod nvml;
mod stream;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::{env, process, thread};

type Status = c_int;
type CudaResult<T = ()> = Result<T, Status>;

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
const INVALID_CONTEXT: Status = 201;
const INVALID_HANDLE: Status = 400;
const NOT_SUPPORTED: Status = 801;
const CAPTURE_UNSUPPORTED: Status = 900;
const CAPTURE_INVALIDATED: Status = 901;

#[derive(Default)]
struct Driver {
    gpus: Vec<device::Gpu>,
    contexts: BTreeMap<usize, context::Context>,
    address_space: address_space::AddressSpace,
    physical_allocations: BTreeMap<usize, memory::PhysicalAllocation>,
    multicast_objects: BTreeMap<usize, multicast::MulticastObject>,
    streams: stream::Streams,
    last_handle: usize,
}

impl Driver {
    /// Handles and buffer ids are never reused.
    fn allocate_handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }
}

/// The process that called `cuInit`. CUDA does not work in a forked child.
static OWNER_PID: OnceLock<u32> = OnceLock::new();
static DRIVER: LazyLock<Mutex<Driver>> =
    LazyLock::new(|| Mutex::new(Driver { gpus: device::list_visible_gpus(), ..Driver::default() }));

/// Runs `body`, the implementation of the entry point `name`, with the driver locked.
fn call_driver(name: &str, body: impl FnOnce(&mut Driver) -> CudaResult) -> Status {
    if OWNER_PID.get() != Some(&process::id()) {
        return NOT_INITIALIZED;
    }
    blocked_context::wait_until_unblocked(name);
    inject_failure(name).and_then(|()| body(&mut DRIVER.lock().unwrap())).err().unwrap_or(0)
}

/// Fails or blocks forever if `MOCK_CUDA_FAIL` lists the entry point `name`.
fn inject_failure(name: &str) -> CudaResult {
    static INJECTED_FAILURES: LazyLock<Vec<String>> = LazyLock::new(|| {
        let command_line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
        let mut failures = read_env_list("MOCK_CUDA_FAIL");
        if command_line.ends_with(b"librustnet.so\0") {
            failures.extend(read_env_list("MOCK_CUDA_CHILD_FAIL"));
        }
        failures
    });
    match INJECTED_FAILURES.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')) {
        None => Ok(()),
        Some(_) if forbidden_calls::is_nic_thread() => Ok(()),
        Some("hang") => loop {
            thread::park();
        },
        Some(code) => Err(code.parse().expect("MOCK_CUDA_FAIL takes a number or \"hang\"")),
    }
}

fn read_env_list(variable: &str) -> Vec<String> {
    let value = env::var(variable).unwrap_or_default();
    value.split(',').filter(|entry| !entry.is_empty()).map(String::from).collect()
}

fn ensure_condition(is_satisfied: bool, error_status: Status) -> CudaResult {
    if is_satisfied { Ok(()) } else { Err(error_status) }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    OWNER_PID.get_or_init(process::id);
    LazyLock::force(&backing::MEMORY_FILE);
    call_driver("cuInit", |driver| ensure_condition(!driver.gpus.is_empty(), NO_DEVICE))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut c_int) -> Status {
    *version = 12080;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Status, text: &mut *const c_char) -> Status {
    let description: &CStr = match code {
        INVALID_VALUE => c"invalid argument",
        OUT_OF_MEMORY => c"out of memory",
        NOT_INITIALIZED => c"initialization error",
        NO_DEVICE => c"no CUDA-capable device is detected",
        NOT_SUPPORTED => c"operation not supported",
        _ => return INVALID_VALUE,
    };
    *text = description.as_ptr();
    0
}
