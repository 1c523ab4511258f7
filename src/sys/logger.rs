//! NCCL's logging function.

use std::ffi::{CString, c_int, c_ulong};

use rustnet_bindings::nccl;

/// The non-null `ncclDebugLogger_t` that NCCL passes to `init`.
#[derive(Clone, Copy)]
pub struct NcclLogger(nccl::ncclDebugLogger_t);

impl NcclLogger {
    /// Returns `None` if `function` is null.
    ///
    /// # Safety
    /// `function` must stay callable, from any thread, until another logger replaces it.
    pub unsafe fn new(function: nccl::ncclDebugLogger_t) -> Option<Self> {
        function.map(|_| Self(function))
    }

    /// Logs `text` at the `NCCL_LOG_*` `level`, for the `subsystems` mask. Text that contains NUL
    /// is dropped.
    pub fn write_message(self, level: c_int, subsystems: c_ulong, text: &str) {
        if let (Some(log_message), Ok(text)) = (self.0, CString::new(text)) {
            // SAFETY: the strings outlive the call, and the format takes exactly one of them.
            unsafe {
                log_message(
                    level,
                    subsystems,
                    c"rustnet".as_ptr(),
                    0,
                    c"%s".as_ptr(),
                    text.as_ptr(),
                )
            }
        }
    }
}
