//! Loom's versions of the items in `primitives.rs`.

use std::time::{Duration, Instant};

pub use loom::sync::atomic::{AtomicBool, AtomicUsize};

pub use super::loom_locks::{Condvar, Mutex, MutexGuard};

/// Loom has no clock, so every handoff from a retained lock is forced.
pub const HANDOFF_TIMEOUT: Duration = Duration::ZERO;
/// Small enough that a model reaches both outcomes.
pub const REBIAS_CALL_COUNT: u32 = 2;

/// A model must not depend on the clock, so every timeout has expired.
pub fn is_deadline_expired(_deadline: Instant) -> bool {
    true
}

pub fn wait_for_owner(_waited_duration: Duration) {
    loom::thread::yield_now();
}

/// A cell that makes loom report two accesses with no order between them.
pub struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    pub fn get(&self) -> *mut T {
        self.0.with_mut(|pointer| pointer)
    }
}

/// Each side of the asymmetric barrier is the `SeqCst` fence that `membarrier` makes of it.
pub mod barrier {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use loom::sync::atomic::fence;

    pub fn start_registration() {}

    pub fn is_available() -> bool {
        true
    }

    pub fn run_light_barrier() {
        fence(Ordering::SeqCst);
    }

    pub fn run_heavy_barrier() {
        fence(Ordering::SeqCst);
    }

    pub fn get_thread_id() -> usize {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(2);
        loom::thread_local!(static THREAD_ID: usize = NEXT_ID.fetch_add(2, Ordering::Relaxed));
        THREAD_ID.with(|thread_id| *thread_id)
    }
}
