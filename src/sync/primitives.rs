//! What [`BiasedMutex`](super::BiasedMutex) is built from. `loom_primitives.rs` has loom's versions.

pub use std::cell::UnsafeCell;
pub use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

pub use parking_lot::{Condvar, Mutex, MutexGuard};

pub use crate::sys::barrier;

/// How long a thread that has retained a lock gets to make its next call. NCCL's progress thread
/// passes over all of its requests in microseconds.
pub const HANDOFF_TIMEOUT: Duration = Duration::from_micros(100);
/// Enough that the several locks of one poll by the connection worker need one handoff.
pub const REBIAS_CALL_COUNT: u32 = 8;

/// Whether it is `deadline` or later.
pub fn is_deadline_expired(deadline: Instant) -> bool {
    Instant::now() >= deadline
}

/// Pauses between two reads of a lock's owner, after `waited_duration` of waiting. It sleeps only for
/// a long call: on a busy host, a sleep for each of many comms would delay a failover by seconds.
pub fn wait_for_owner(waited_duration: Duration) {
    const MAX_SLEEP_DURATION: Duration = Duration::from_millis(1);
    if waited_duration < HANDOFF_TIMEOUT {
        (0..16).for_each(|_| std::hint::spin_loop());
    } else {
        thread::sleep((waited_duration / 2).min(MAX_SLEEP_DURATION));
    }
}
