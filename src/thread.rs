//! Panic containment, for plugin calls and background threads.

use std::panic::{self, AssertUnwindSafe};
use std::{io, thread};

use crate::error::{Result, error};

/// Runs `operation`, and converts a panic to an `Internal` error.
#[inline(always)]
pub fn catch_panic<T>(operation: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(operation)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message =
            message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("panic with no message");
        Err(error!(Internal, "a bug in rustnet caused a panic, please report it: {message}"))
    })
}

/// Spawns a thread that calls `run_iteration` until the process exits. A panic is logged, and ends
/// only that iteration.
pub fn spawn_loop(name: &str, mut run_iteration: impl FnMut() + Send + 'static) -> io::Result<()> {
    let run_loop = move || {
        loop {
            let iteration_result = catch_panic(|| {
                run_iteration();
                Ok(())
            });
            if let Err(error) = iteration_result {
                error.log_error_once();
            }
        }
    };
    thread::Builder::new().name(name.into()).spawn(run_loop).map(drop)
}
