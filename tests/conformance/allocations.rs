//! Counts the plugin's allocations. The test binary interposes `malloc`, `calloc` and `realloc`,
//! and forwards each call to glibc.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

thread_local! {
    /// `None` while not counting.
    static ALLOCATION_COUNT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Returns the number of allocations by `librustnet.so` on this thread during `run_workload`.
pub fn count_plugin_allocations(run_workload: impl FnOnce()) -> usize {
    ALLOCATION_COUNT.set(Some(0));
    run_workload();
    ALLOCATION_COUNT.take().unwrap()
}

#[inline(never)]
fn record_allocation() {
    // Taking the count also keeps allocations by `backtrace` from recursing.
    let Some(allocation_count) = ALLOCATION_COUNT.take() else { return };
    // This function, the allocator's entry point, and its caller.
    let mut frames = [null_mut(); 3];
    // SAFETY: both calls write only within their arguments, and `dli_fname` is a valid C string
    // after `dladdr` succeeds.
    let is_plugin_caller = unsafe {
        let mut symbol_info = std::mem::zeroed();
        libc::backtrace(frames.as_mut_ptr(), 3);
        libc::dladdr(frames[2], &mut symbol_info) != 0
            && CStr::from_ptr(symbol_info.dli_fname).to_bytes().ends_with(b"librustnet.so")
    };
    ALLOCATION_COUNT.set(Some(allocation_count + usize::from(is_plugin_caller)));
}

macro_rules! interpose_function {
    ($($name:ident => $libc_function:ident($($argument:ident: $type:ty),+);)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),+) -> *mut c_void {
            unsafe extern "C" {
                fn $libc_function($($argument: $type),+) -> *mut c_void;
            }
            record_allocation();
            // SAFETY: the caller's arguments are forwarded to glibc's implementation.
            unsafe { $libc_function($($argument),+) }
        }
    )+};
}

interpose_function! {
    malloc => __libc_malloc(size_bytes: usize);
    calloc => __libc_calloc(item_count: usize, size_bytes: usize);
    realloc => __libc_realloc(old_pointer: *mut c_void, size_bytes: usize);
}
