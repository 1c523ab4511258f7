//! The errors of calls into a plugin.

use rustnet_bindings::nccl;

use crate::log;

/// The result of a call into a plugin.
pub type Result<T> = std::result::Result<T, Error>;

/// A failed call into a plugin.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call_name} failed with {status:?}: {reason}")]
pub struct Error {
    /// The function's name in the table.
    pub call_name: &'static str,
    /// The kind of failure.
    pub status: Status,
    /// The plugin's latest warning, or the rule that it violated.
    pub reason: String,
}

/// The failure values of `ncclResult_t`, and the failures that this crate detects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// `ncclUnhandledCudaError`.
    CudaError,
    /// `ncclSystemError`.
    SystemError,
    /// `ncclInternalError`.
    InternalError,
    /// `ncclInvalidArgument`.
    InvalidArgument,
    /// `ncclInvalidUsage`.
    InvalidUsage,
    /// `ncclRemoteError`.
    RemoteError,
    /// This table has no such function, or cannot express the arguments.
    Unsupported,
    /// The plugin violated a rule on which NCCL relies.
    ContractViolation,
    /// A blocking operation of [`crate::Poller`] made no progress.
    Timeout,
}

impl Error {
    pub(crate) fn new_unsupported(call_name: &'static str) -> Self {
        Self {
            call_name,
            status: Status::Unsupported,
            reason: "not supported by this table".into(),
        }
    }
}

pub(crate) fn check_result(call_name: &'static str, code: nccl::ncclResult_t) -> Result<()> {
    let status = match code {
        nccl::ncclSuccess => return Ok(()),
        nccl::ncclUnhandledCudaError => Status::CudaError,
        nccl::ncclSystemError => Status::SystemError,
        nccl::ncclInternalError => Status::InternalError,
        nccl::ncclInvalidArgument => Status::InvalidArgument,
        nccl::ncclInvalidUsage => Status::InvalidUsage,
        nccl::ncclRemoteError => Status::RemoteError,
        _ => return ensure_contract(call_name, false, "the result must be one that NCCL expects"),
    };
    let reason = log::get_last_warning().unwrap_or("no reason logged".into());
    Err(Error { call_name, status, reason })
}

pub(crate) fn ensure_contract(
    call_name: &'static str,
    is_satisfied: bool,
    rule: &str,
) -> Result<()> {
    if is_satisfied {
        Ok(())
    } else {
        Err(Error { call_name, status: Status::ContractViolation, reason: rule.into() })
    }
}
