//! A path that takes no more requests, and whose QPs have yet to be stopped and destroyed.
//!
//! Those verbs are firmware commands, so the connection's manager runs them with the comm unlocked.
//! The path has a lock of its own for that time, on which only an abort or a close waits.

use std::sync::Arc;

use parking_lot::Mutex;

/// A shared handle on a retired path of type `P`.
pub(super) struct RetiredPath<P: ?Sized>(Arc<Mutex<Option<Box<P>>>>);

impl<P: ?Sized> Clone for RetiredPath<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: ?Sized> RetiredPath<P> {
    pub(super) fn new(path: Box<P>) -> Self {
        Self(Arc::new(Mutex::new(Some(path))))
    }

    /// Calls `poll_path`, unless the path has been or is being destroyed.
    pub(super) fn try_poll(&self, poll_path: impl FnOnce(&mut P)) {
        if let Some(mut path) = self.0.try_lock()
            && let Some(path) = &mut *path
        {
            poll_path(path);
        }
    }

    /// Calls `fence_path` and destroys the path, or waits for the thread that is doing so. The path
    /// accesses no buffer after this returns.
    pub(super) fn destroy_path(&self, fence_path: impl FnOnce(&mut P)) {
        let mut slot = self.0.lock();
        if let Some(mut path) = slot.take() {
            fence_path(&mut path);
        }
    }
}
