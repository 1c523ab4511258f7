//! The C ABI. Callers follow libibverbs' rules for pointers, and a panic here aborts the process.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::io::Errno;

use crate::nic::{self, Handle, Nic};

/// Defines functions with a symbol version.
macro_rules! export_entry_points {
    ($($version:literal fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? $body
        std::arch::global_asm!(concat!(".symver ", stringify!($name), ", ", stringify!($name), "@@", $version));
    )*};
}

mod device;
mod memory;
mod queues;

fn set_errno(errno: Errno) -> c_int {
    // SAFETY: `__errno_location` returns this thread's errno.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    errno.raw_os_error()
}

/// Runs `verb` with the NIC locked. Returns 0 or the errno, which it also sets.
fn call_verb(verb: impl FnOnce(&mut Nic) -> Result<(), Errno>) -> c_int {
    let verb_result = verb(&mut nic::lock());
    verb_result.map_or_else(set_errno, |()| 0)
}

/// Sleeps for the latency of a firmware command, with the NIC unlocked. `owner_handle` is a context
/// or a PD.
fn wait_for_firmware(owner_handle: Handle) {
    if nic::device::HAS_VERB_LATENCY.load(Ordering::Relaxed) {
        let latency = nic::lock().start_slow_verb(owner_handle);
        std::thread::sleep(latency);
    }
}

/// Converts `status` for the verbs that return -1 on failure.
fn to_minus_one(status: c_int) -> c_int {
    if status == 0 { 0 } else { -1 }
}

/// Allocates a C structure, whose address is its handle. Returns null if `initialize_object` fails.
fn create_object<T: Default>(
    initialize_object: impl FnOnce(&mut Nic, &mut T, Handle) -> Result<(), Errno>,
) -> *mut T {
    let mut object = Box::<T>::default();
    let handle = &raw mut *object as Handle;
    let init_result = initialize_object(&mut nic::lock(), &mut object, handle);
    match init_result {
        Ok(()) => Box::into_raw(object),
        Err(errno) => {
            drop(object);
            set_errno(errno);
            ptr::null_mut()
        }
    }
}

/// Frees an object from `create_object` if `release_object` succeeds. Like libibverbs, it blocks
/// until the object's async events are acknowledged.
///
/// # Safety
/// `release_object` must succeed only for a live object.
unsafe fn destroy_object<T>(
    object: *mut T,
    release_object: impl FnOnce(&mut Nic) -> Result<(), Errno>,
) -> c_int {
    let status = call_verb(release_object);
    if status == 0 {
        while nic::lock().has_unacked_event(object as Handle) {
            std::thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: `create_object` allocated `object`, and the NIC no longer refers to it.
        drop(unsafe { Box::from_raw(object) });
    }
    status
}
