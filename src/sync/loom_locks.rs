//! Loom's locks, with the interface of `parking_lot`.

use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// A mutex that creates loom's at the first use, since `new` has to be `const`.
pub struct Mutex<T> {
    initial_value: std::sync::Mutex<Option<T>>,
    inner: OnceLock<loom::sync::Mutex<T>>,
}

/// The guard of a [`Mutex`]. It is empty only during [`Condvar::wait`].
pub struct MutexGuard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>);

/// A condition variable whose waits never time out.
#[derive(Default)]
pub struct Condvar(loom::sync::Condvar);

impl<T> Mutex<T> {
    /// Returns an unlocked mutex that holds `value`.
    pub const fn new(value: T) -> Self {
        Self { initial_value: std::sync::Mutex::new(Some(value)), inner: OnceLock::new() }
    }

    fn get_or_init_inner(&self) -> &loom::sync::Mutex<T> {
        self.inner.get_or_init(|| self.initial_value.lock().unwrap().take().unwrap().into())
    }

    /// Blocks until the mutex is acquired.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.get_or_init_inner().lock().unwrap()))
    }

    /// Returns `None` at once if the mutex is held, since loom has no clock.
    pub fn try_lock_for(&self, _timeout: Duration) -> Option<MutexGuard<'_, T>> {
        self.get_or_init_inner().try_lock().ok().map(|guard| MutexGuard(Some(guard)))
    }
}

impl<T> From<T> for Mutex<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

impl Condvar {
    /// Wakes one waiting thread.
    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    /// Releases `guard`'s mutex, blocks until notified, and acquires the mutex again.
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.0 = guard.0.take().map(|inner_guard| self.0.wait(inner_guard).unwrap());
    }

    /// Ignores the deadline, so that a missed wakeup is a deadlock, which loom reports.
    pub fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, _deadline: Instant) -> Option<()> {
        self.wait(guard);
        None
    }
}
