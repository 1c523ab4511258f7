//! The error of a plugin call: NCCL's result code, and a message for the user.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use crate::sys::rlimit;

/// The result of a plugin call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The `ncclResult_t` that an error is reported as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// `ncclUnhandledCudaError`: a CUDA call failed.
    Cuda,
    /// `ncclSystemError`: a system call or a verb failed.
    System,
    /// `ncclInternalError`: a bug in the plugin.
    Internal,
    /// `ncclInvalidArgument`: an argument or a setting is invalid.
    InvalidArgument,
    /// `ncclInvalidUsage`: the call is not allowed in this state.
    InvalidUsage,
    /// `ncclRemoteError`: the peer or the network failed.
    Remote,
}

/// An [`ErrorKind`] and a message. It is one pointer wide, so that results are cheap on the data
/// path. Clones share the state of [`is_logged`](Self::is_logged).
#[derive(Clone, Debug)]
pub struct Error(Arc<ErrorDetails>);

#[derive(Debug)]
struct ErrorDetails {
    kind: ErrorKind,
    message: String,
    is_logged: AtomicBool,
}

impl Error {
    /// Creates an error that has not been logged.
    #[cold]
    pub fn new(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self(Arc::new(ErrorDetails { kind, message: message.to_string(), is_logged: false.into() }))
    }

    /// The result code for NCCL.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns a new error whose message is prefixed with `context`.
    #[must_use]
    pub fn with_context(&self, context: impl fmt::Display) -> Self {
        Self::new(self.kind(), format_args!("{context}: {self}"))
    }

    /// Suppresses logging, for a failure that the user requested or that has already been logged.
    #[must_use]
    pub fn mark_logged(self) -> Self {
        self.0.is_logged.store(true, Ordering::Relaxed);
        self
    }

    /// Whether [`log_error_once`](Self::log_error_once) or [`mark_logged`](Self::mark_logged) has been called.
    pub fn is_logged(&self) -> bool {
        self.0.is_logged.load(Ordering::Relaxed)
    }

    /// Logs the error, once however many calls return it.
    pub fn log_error_once(&self) {
        if !self.0.is_logged.swap(true, Ordering::Relaxed) {
            tracing::error!("{self}");
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// Creates an [`Error`] from an [`ErrorKind`] variant and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns early with an [`Error`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

pub(crate) use {bail, error};

/// Converts an `io::Result` to a [`Result`] of kind [`ErrorKind::System`].
pub trait IoContext<T> {
    /// Formats the error as "cannot `action`: ...", with the resource limit if the errno indicates
    /// one.
    fn context(self, action: impl fmt::Display) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn context(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| error!(System, "cannot {action}: {}", rlimit::describe_errno(&error)))
    }
}
