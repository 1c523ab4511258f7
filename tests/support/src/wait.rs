//! Polling with a timeout and with sleeps between attempts.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// Calls `poll_value` until it returns a value. Returns `None` after `timeout`.
pub fn poll_with_timeout<T>(
    timeout: Duration,
    mut poll_value: impl FnMut() -> Option<T>,
) -> Option<T> {
    let start_time = Instant::now();
    loop {
        let elapsed_time = start_time.elapsed();
        if let Some(value) = poll_value() {
            return Some(value);
        } else if elapsed_time > timeout {
            return None;
        }
        thread::sleep((elapsed_time / 16).min(Duration::from_micros(500)));
    }
}

/// Calls `poll_value` until it returns a value. Panics with `description` after 40 s.
#[track_caller]
pub fn wait_until<T>(description: &str, poll_value: impl FnMut() -> Option<T>) -> T {
    const WAIT_TIMEOUT: Duration = Duration::from_secs(40);
    match poll_with_timeout(WAIT_TIMEOUT, poll_value) {
        Some(value) => value,
        None => panic!("waited {WAIT_TIMEOUT:?} for {description}"),
    }
}

/// Calls `poll_value` for 30 ms, and panics if it returns a value.
#[track_caller]
pub fn assert_never<T: Debug>(description: &str, poll_value: impl FnMut() -> Option<T>) {
    if let Some(value) = poll_with_timeout(Duration::from_millis(30), poll_value) {
        panic!("did not expect {description}: {value:?}");
    }
}
