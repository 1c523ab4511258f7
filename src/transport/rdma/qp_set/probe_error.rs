//! Why a candidate RDMA path could not be connected, or did not carry its probe.

use std::time::Duration;

use crate::transport::fault::PathFault;
use crate::wire::qp_connect::{ConnectError, ConnectErrorKind};

/// Why a candidate did not become a working path.
#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    /// The local QPs could not be created or connected.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// The peer answered with a `ConnectReject`.
    #[error("on {host_name}, {error}")]
    RejectedByPeer {
        /// The peer's host name.
        host_name: Box<str>,
        /// The peer's error.
        error: ConnectError,
    },
    /// A probe write did not complete in time.
    #[error("path probe timed out after {} ms ({packet_bytes}-byte RDMA write)", .timeout.as_millis())]
    Timeout {
        /// How long the write had to complete.
        timeout: Duration,
        /// The size of the write, which is the path MTU.
        packet_bytes: usize,
    },
    /// A probe write failed.
    #[error(transparent)]
    Path(#[from] PathFault),
}

impl ProbeError {
    /// Whether another attempt on the same path may succeed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connect(error) | Self::RejectedByPeer { error, .. } => error.is_retryable,
            Self::Timeout { .. } | Self::Path(_) => false,
        }
    }

    /// Whether an outage of a link, a port or a route explains the error.
    pub fn can_be_outage(&self) -> bool {
        match self {
            Self::Connect(error) | Self::RejectedByPeer { error, .. } => match &error.reason {
                ConnectErrorKind::StalePath(_) => true,
                ConnectErrorKind::ModifyQpFailed { error, .. } => matches!(
                    error.errno,
                    Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN)
                ),
                _ => false,
            },
            Self::Timeout { .. } => true,
            Self::Path(fault) => matches!(fault, PathFault::Rdma(_)),
        }
    }

    /// Whether the fabric did not deliver packets between the two ports.
    pub fn is_unreachable(&self) -> bool {
        match self {
            Self::Connect(error) | Self::RejectedByPeer { error, .. } => {
                matches!(error.reason, ConnectErrorKind::ModifyQpFailed { .. })
            }
            Self::Timeout { .. } => true,
            Self::Path(fault) => fault.is_unreachable(),
        }
    }
}
