//! The plugin's handling of `fork` and `exit`.
//!
//! A forked child that kept the plugin's sockets would hide its parent's death from the peers. One
//! that kept a verbs descriptor could be the last to close it, which causes nvidia-peermem's
//! "invalid context" error. So a child closes each of the plugin's descriptors, and does nothing
//! else. `verbs::fork_guard` handles the mappings that would also hold a verbs file open.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

const MAX_FD_COUNT: usize = 1 << 20;
const WORD_BITS: usize = u64::BITS as usize;

/// One bit for each descriptor, since a fork handler cannot take a lock.
static CLOSE_ON_FORK_BITMAP: [AtomicU64; MAX_FD_COUNT / WORD_BITS] =
    [const { AtomicU64::new(0) }; _];
static USED_WORD_COUNT: AtomicUsize = AtomicUsize::new(0);
static IS_FORKED_CHILD: AtomicBool = AtomicBool::new(false);

/// Whether this is a forked child, in which the plugin's threads, QPs and sockets do not exist.
pub fn is_forked_child() -> bool {
    IS_FORKED_CHILD.load(Relaxed)
}

/// Registers `handler` with `atexit`.
pub fn register_exit_handler(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays callable.
    unsafe { libc::atexit(handler) };
}

/// Exits with status 1 and runs no exit handler, since CUDA's would wait for a spinning kernel.
pub fn exit_process_immediately() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

/// While this exists, forked children close its descriptor. Drop it before closing the descriptor.
pub struct ForkGuard(usize);

impl ForkGuard {
    /// Registers `fd`. The first call installs the fork handler.
    pub fn new(fd: RawFd) -> Self {
        static INSTALL_HANDLER: Once = Once::new();
        INSTALL_HANDLER.call_once(|| {
            // SAFETY: the handler makes only async-signal-safe calls, and is never unloaded.
            _ = unsafe { libc::pthread_atfork(None, None, Some(close_registered_fds)) }
        });
        let index = fd as usize;
        if let Some(word) = CLOSE_ON_FORK_BITMAP.get(index / WORD_BITS) {
            USED_WORD_COUNT.fetch_max(index / WORD_BITS + 1, SeqCst);
            word.fetch_or(1 << (index % WORD_BITS), SeqCst);
        }
        Self(index)
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        if let Some(word) = CLOSE_ON_FORK_BITMAP.get(self.0 / WORD_BITS) {
            word.fetch_and(!(1 << (self.0 % WORD_BITS)), SeqCst);
        }
    }
}

/// Whether `fd` has a [`ForkGuard`].
pub fn is_closed_on_fork(fd: RawFd) -> bool {
    let index = fd as usize;
    CLOSE_ON_FORK_BITMAP
        .get(index / WORD_BITS)
        .is_some_and(|word| word.load(SeqCst) >> (index % WORD_BITS) & 1 == 1)
}

extern "C" fn close_registered_fds() {
    IS_FORKED_CHILD.store(true, Relaxed);
    for (index, word) in CLOSE_ON_FORK_BITMAP.iter().enumerate().take(USED_WORD_COUNT.load(SeqCst))
    {
        let word_bits = word.swap(0, SeqCst);
        for bit_index in (0..WORD_BITS).filter(|bit| word_bits >> bit & 1 == 1) {
            // SAFETY: the plugin owns the descriptor, and its code never runs in a forked child.
            unsafe { libc::close((index * WORD_BITS + bit_index) as RawFd) };
        }
    }
}

/// An open descriptor that forked children close.
pub struct CloseOnFork<T> {
    _fork_guard: ForkGuard,
    inner: T,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// Takes ownership of `inner`, and registers its descriptor.
    pub fn new(inner: T) -> Self {
        Self { _fork_guard: ForkGuard::new(inner.as_raw_fd()), inner }
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for CloseOnFork<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}
