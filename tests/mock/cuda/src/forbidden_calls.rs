//! Detects CUDA calls that the plugin must never make.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::{fs, process, ptr};

/// Aborts the process if the plugin called the entry point `name`. Tests and the mock NIC may call
/// it.
pub fn abort_if_called_by_plugin(name: &str, reason: &str) {
    if is_called_by_plugin() {
        eprintln!("mock-cuda: the plugin called {name}, which {reason}");
        process::abort();
    }
}

/// Aborts the process if the plugin called `name`, which synchronizes the device.
pub fn forbid_device_sync(name: &str) {
    abort_if_called_by_plugin(name, "waits for running kernels");
}

pub fn is_called_by_plugin() -> bool {
    find_calling_object().is_some_and(|object_path| object_path.contains("librustnet"))
}

pub fn is_nic_thread() -> bool {
    fs::read_to_string("/proc/thread-self/comm").is_ok_and(|name| name.trim() == "mock-nic")
}

/// Returns the path of the object file that contains the nearest frame outside this library.
fn find_calling_object() -> Option<String> {
    let mut frames = [ptr::null_mut(); 32];
    // SAFETY: `backtrace` writes at most `frames.len()` entries.
    let frame_count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let mock_path = find_object_path(find_calling_object as *mut c_void)?;
    let object_paths =
        frames[..frame_count as usize].iter().filter_map(|&frame| find_object_path(frame));
    object_paths
        .skip_while(|object_path| *object_path != mock_path)
        .find(|object_path| *object_path != mock_path)
}

fn find_object_path(address: *mut c_void) -> Option<String> {
    let mut symbol_info = MaybeUninit::uninit();
    // SAFETY: on success `dladdr` has filled in `symbol_info`, whose file name is a C string.
    unsafe {
        (libc::dladdr(address, symbol_info.as_mut_ptr()) != 0).then(|| {
            CStr::from_ptr(symbol_info.assume_init().dli_fname).to_string_lossy().into_owned()
        })
    }
}
