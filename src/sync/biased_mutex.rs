//! A mutex that is biased towards the thread that polls it.
//!
//! A data call takes `owner`, and may *retain* it when it returns. That thread's next call then needs
//! only loads and stores. Every other access takes `mutex` and *revokes* the bias, after which data
//! calls take `mutex` too, until [`REBIAS_CALL_COUNT`] of them have passed with no other access.
//!
//! | `owner` | Meaning | Who may change it |
//! |---|---|---|
//! | 0 | free | any thread, by compare-and-swap |
//! | a thread id | retained between calls | that thread |
//! | a thread id plus [`IN_CALL`] | held | that thread |
//!
//! A thread that keeps polling sees a revocation at its next call, and frees `owner`. Only for one
//! that makes no call within [`HANDOFF_TIMEOUT`] does the revoking thread run the heavy barrier. After
//! that, either `IN_CALL` is visible, or the owner's next call sees the revocation.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::primitives::{
    AtomicBool, AtomicUsize, HANDOFF_TIMEOUT, Mutex, MutexGuard, REBIAS_CALL_COUNT, UnsafeCell,
    barrier, is_deadline_expired, wait_for_owner,
};

const IN_CALL: usize = 1;

/// A mutex for one comm. Data calls use [`Self::lock_biased`], and all else uses [`Self::lock`].
#[repr(C)]
pub struct BiasedMutex<T> {
    owner: AtomicUsize,
    /// Sends each data call to `mutex`. It is cleared only by a thread that holds both locks.
    is_revoked: AtomicBool,
    mutex: Mutex<Revocation>,
    /// How many threads have released `mutex` to wait for `owner`. They prevent a new bias.
    waiter_count: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: a guard gives exclusive access, as the module's documentation explains.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

#[derive(Default)]
struct Revocation {
    /// No thread can access the value through `owner` until `is_revoked` is cleared.
    is_complete: bool,
    /// How many more data calls take the mutex before one restores the bias.
    remaining_call_count: u32,
}

/// Exclusive access to the value of a [`BiasedMutex`].
pub struct BiasedGuard<'a, T> {
    lock: &'a BiasedMutex<T>,
    /// `None` if this thread holds `owner` instead.
    mutex_guard: Option<MutexGuard<'a, Revocation>>,
    /// What `owner` is set to at the drop.
    next_owner: usize,
    /// Only the thread whose id is in `owner` may change it.
    _not_send: PhantomData<*mut T>,
}

impl<T> BiasedMutex<T> {
    /// Returns an unlocked mutex that holds `value`.
    pub fn new(value: T) -> Self {
        Self {
            owner: AtomicUsize::new(0),
            is_revoked: AtomicBool::new(false),
            mutex: Mutex::default(),
            waiter_count: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes `owner`, unless another thread has it or the bias is revoked. It needs no atomic
    /// read-modify-write if this thread has retained the lock, and one if the lock is free.
    #[inline(always)]
    pub fn try_lock_biased(&self) -> Option<BiasedGuard<'_, T>> {
        let thread_id = barrier::get_thread_id();
        if self.owner.load(Relaxed) == thread_id {
            self.owner.store(thread_id + IN_CALL, Relaxed);
            barrier::run_light_barrier();
        } else if !self.try_take_owner(thread_id) {
            return None;
        }
        if self.is_revoked.load(Relaxed) {
            self.owner.store(0, Release);
            return None;
        }
        Some(self.make_guard(None))
    }

    /// Locks for a data call. No other method restores a revoked bias.
    #[inline(always)]
    pub fn lock_biased(&self) -> BiasedGuard<'_, T> {
        if !self.is_revoked.load(Relaxed)
            && let Some(guard) = self.try_lock_biased()
        {
            return guard;
        }
        self.make_guard(self.lock_after_revocation())
    }

    #[inline(always)]
    fn try_take_owner(&self, thread_id: usize) -> bool {
        self.owner.compare_exchange(0, thread_id + IN_CALL, Acquire, Relaxed).is_ok()
    }

    #[inline(always)]
    fn make_guard<'a>(
        &'a self,
        mutex_guard: Option<MutexGuard<'a, Revocation>>,
    ) -> BiasedGuard<'a, T> {
        BiasedGuard { lock: self, mutex_guard, next_owner: 0, _not_send: PhantomData }
    }

    /// Returns the mutex's guard, or `None` if this thread has restored the bias and holds `owner`.
    #[cold]
    #[inline(never)]
    fn lock_after_revocation(&self) -> Option<MutexGuard<'_, Revocation>> {
        let mut revocation = self.lock_mutex();
        revocation.remaining_call_count = revocation.remaining_call_count.saturating_sub(1);
        if revocation.remaining_call_count > 0
            || self.waiter_count.load(Relaxed) > 0
            || !self.try_take_owner(barrier::get_thread_id())
        {
            return Some(revocation);
        }
        revocation.is_complete = false;
        self.is_revoked.store(false, Relaxed);
        None
    }

    /// Blocks until the mutex is acquired. It needs no call from a thread that has retained it.
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let mut revocation = self.lock_mutex();
        revocation.remaining_call_count = REBIAS_CALL_COUNT;
        self.make_guard(Some(revocation))
    }

    /// As [`Self::lock`], but returns `None` if the mutex is held for all of `timeout`.
    pub fn try_lock_for(&self, timeout: Duration) -> Option<BiasedGuard<'_, T>> {
        let mut revocation = self.revoke_bias(Some(Instant::now() + timeout))?;
        revocation.remaining_call_count = REBIAS_CALL_COUNT;
        Some(self.make_guard(Some(revocation)))
    }

    /// Asks a polling thread to free the lock at its next call, so that a later [`Self::lock`] need
    /// not wait for that.
    pub fn request_handoff(&self) {
        self.is_revoked.store(true, Relaxed);
    }

    #[inline(always)]
    fn lock_mutex(&self) -> MutexGuard<'_, Revocation> {
        self.revoke_bias(None).expect("a lock with no deadline does not time out")
    }

    /// Takes `mutex`, and completes a revocation. Returns `None` if that is not done by `deadline`.
    #[inline(always)]
    fn revoke_bias(&self, deadline: Option<Instant>) -> Option<MutexGuard<'_, Revocation>> {
        // A thread must not wait for a handoff from itself.
        if self.owner.load(Relaxed) == barrier::get_thread_id() {
            self.owner.store(0, Release);
        }
        let mut revocation = self.lock_mutex_until(deadline)?;
        if self.try_complete_revocation(&mut revocation, false) {
            return Some(revocation);
        }
        // The owner's next call needs `mutex`, and must not wait while this thread sleeps.
        self.waiter_count.fetch_add(1, Relaxed);
        drop(revocation);
        let revocation = self.wait_for_handoff(deadline);
        self.waiter_count.fetch_sub(1, Relaxed);
        revocation
    }

    #[cold]
    fn wait_for_handoff(&self, deadline: Option<Instant>) -> Option<MutexGuard<'_, Revocation>> {
        let (start_time, mut has_run_barrier) = (Instant::now(), false);
        loop {
            let (waited_duration, owner) = (start_time.elapsed(), self.owner.load(Relaxed));
            let is_retained = owner != 0 && owner & IN_CALL == 0;
            if is_retained && !has_run_barrier && waited_duration >= HANDOFF_TIMEOUT {
                barrier::run_heavy_barrier();
                has_run_barrier = true;
            } else {
                wait_for_owner(waited_duration);
            }
            let mut revocation = self.lock_mutex_until(deadline)?;
            if self.try_complete_revocation(&mut revocation, has_run_barrier) {
                return Some(revocation);
            }
            // However late this thread runs, it gives up only on a call, never on a retained lock.
            if deadline.is_some_and(is_deadline_expired) && self.owner.load(Relaxed) & IN_CALL != 0
            {
                return None;
            }
        }
    }

    #[inline(always)]
    fn lock_mutex_until(&self, deadline: Option<Instant>) -> Option<MutexGuard<'_, Revocation>> {
        match deadline {
            None => Some(self.mutex.lock()),
            Some(deadline) => {
                self.mutex.try_lock_for(deadline.saturating_duration_since(Instant::now()))
            }
        }
    }

    /// `has_run_barrier` says that this thread has run the heavy barrier since it set `is_revoked`.
    fn try_complete_revocation(&self, revocation: &mut Revocation, has_run_barrier: bool) -> bool {
        if !revocation.is_complete {
            self.is_revoked.store(true, Relaxed);
            revocation.remaining_call_count = REBIAS_CALL_COUNT;
            // This writes a free `owner`, so whichever thread takes it next sees `is_revoked`.
            revocation.is_complete = match self.owner.compare_exchange(0, 0, AcqRel, Acquire) {
                Ok(_) => true,
                Err(owner) => has_run_barrier && owner & IN_CALL == 0,
            };
        }
        revocation.is_complete
    }
}

impl<T> From<T> for BiasedMutex<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T: Default> Default for BiasedMutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> BiasedGuard<'_, T> {
    /// Whether the bias is in force. If so, [`BiasedMutex::try_lock_biased`] fails after any later
    /// [`BiasedMutex::lock`], until the next [`BiasedMutex::lock_biased`].
    #[inline(always)]
    pub fn is_biased(&self) -> bool {
        self.mutex_guard.is_none()
    }

    /// Unlocks. With `will_call_again`, which promises another data call from this thread soon, the
    /// lock is retained. A broken promise costs one heavy barrier.
    #[inline(always)]
    pub fn unlock(mut self, will_call_again: bool) {
        if will_call_again && barrier::is_available() {
            self.next_owner = barrier::get_thread_id();
        }
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard has exclusive access.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard has exclusive access.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.mutex_guard.is_none() {
            self.lock.owner.store(self.next_owner, Release);
        }
    }
}
