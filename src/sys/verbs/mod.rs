//! libibverbs, loaded at run time. Each object holds a reference to the objects that it depends on.

mod context;
mod fork_guard;
mod library;
mod memory_region;
mod queue_pair;
mod work_request;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub use context::{
    AsyncEvent, DeviceContext, DeviceEntry, PortAttributes, QueueContextId, list_devices,
};
pub use library::{LoadError, load_library, query_data_direct_path};
pub use memory_region::{AccessFlags, MemoryRegion};
pub use queue_pair::{CompletionQueue, Ece, GlobalRoute, QpCapabilities, QueuePair, RemoteQpInfo};
pub use work_request::{Opcode, RemoteAddress, SendData, SendWr, Sge, WcError, WorkCompletion};

/// Converts a verb's result. Most verbs return an errno; a few return it negated, or -1 with
/// `errno` set.
#[inline(always)]
fn check_errno(return_code: c_int) -> io::Result<()> {
    #[cold]
    fn make_error(return_code: c_int) -> io::Error {
        match return_code {
            -1 => io::Error::last_os_error(),
            errno => io::Error::from_raw_os_error(errno.abs()),
        }
    }
    if return_code == 0 { Ok(()) } else { Err(make_error(return_code)) }
}

/// Converts the result of a verb that returns null and sets `errno` on failure.
fn check_non_null<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Logs a failed destroy verb, since `Drop` cannot return it. Such verbs fail after a fatal device
/// error.
fn log_destroy_error(verb: &str, return_code: c_int) {
    if let Err(error) = check_errno(return_code) {
        tracing::warn!("{verb} failed, so the object is leaked: {error}");
    }
}
