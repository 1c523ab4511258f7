//! `NCCL_RUSTNET_EXIT_AFTER_ERROR`. Some frameworks never call `ncclCommGetAsyncError`, so their
//! kernels spin forever after a connection has failed.

use std::time::{Duration, Instant};

use crate::connection::{Comm, ConnectionManager, PollInterval};
use crate::sync::BiasedMutex;
use crate::sys::process;

/// Wraps a connection manager, and exits the process if its comm stays open for `timeout` after an
/// error has been returned to NCCL.
pub struct ExitWatchdog<M> {
    manager: M,
    /// `None` disables the watchdog.
    timeout: Option<Duration>,
    error_return_time: Option<Instant>,
}

impl<M> ExitWatchdog<M> {
    /// Wraps `manager`.
    pub fn new(manager: M, timeout: Option<Duration>) -> Self {
        Self { manager, timeout, error_return_time: None }
    }

    fn check_timeout(&mut self, comm: &BiasedMutex<impl Comm>, now: Instant) {
        // An error is logged when a call first returns it.
        if let Some(timeout) = self.timeout
            && comm.lock().base_mut().ensure_not_failed().is_err_and(|error| error.is_logged())
            && now >= *self.error_return_time.get_or_insert(now) + timeout
        {
            tracing::error!(
                "exiting this process: the communicator was not aborted within {timeout:?} of its \
                 error (NCCL_RUSTNET_EXIT_AFTER_ERROR)"
            );
            process::exit_process_immediately();
        }
    }
}

impl<C: Comm, M: ConnectionManager<C>> ConnectionManager<C> for ExitWatchdog<M> {
    fn poll(&mut self, comm: &BiasedMutex<C>, now: Instant) -> PollInterval {
        self.manager.poll(comm, now)
    }

    fn poll_nonblocking(&mut self, comm: &BiasedMutex<C>, now: Instant) -> PollInterval {
        self.check_timeout(comm, now);
        self.manager.poll_nonblocking(comm, now)
    }

    fn is_connected(&self) -> bool {
        self.manager.is_connected()
    }

    fn close_comm(&self, comm: &mut C) {
        self.manager.close_comm(comm);
    }
}
