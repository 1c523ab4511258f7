//! The locks and atomics of the code that `tests/loom` models. Under `--cfg loom` they are loom's,
//! and work only inside a model.

mod biased_mutex;
#[cfg(loom)]
mod loom_locks;
#[cfg_attr(loom, path = "loom_primitives.rs")]
mod primitives;

use std::sync::atomic::Ordering;

pub use biased_mutex::{BiasedGuard, BiasedMutex};
pub use primitives::{AtomicUsize, Condvar, Mutex, MutexGuard, barrier};

/// A 64-bit word that a NIC writes. Loom's atomics cannot be placed in registered memory, so code
/// that reads such words is generic over this trait.
pub trait AtomicWord {
    /// Reads the word with the given memory `ordering`.
    fn load(&self, ordering: Ordering) -> u64;
    /// Writes the word with the given memory `ordering`.
    fn store(&self, value: u64, ordering: Ordering);
}

impl AtomicWord for std::sync::atomic::AtomicU64 {
    #[inline(always)]
    fn load(&self, ordering: Ordering) -> u64 {
        Self::load(self, ordering)
    }

    #[inline(always)]
    fn store(&self, value: u64, ordering: Ordering) {
        Self::store(self, value, ordering)
    }
}

#[cfg(loom)]
impl AtomicWord for loom::sync::atomic::AtomicU64 {
    fn load(&self, ordering: Ordering) -> u64 {
        Self::load(self, ordering)
    }

    #[inline(always)]
    fn store(&self, value: u64, ordering: Ordering) {
        Self::store(self, value, ordering)
    }
}
