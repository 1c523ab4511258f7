//! Why an established path failed.

use std::fmt;
use std::sync::Arc;

use rustnet_bindings::verbs::IBV_WC_RETRY_EXC_ERR;

use crate::error::{Error, error};
use crate::ib::hca::PortOutages;
use crate::os_error::OsError;
use crate::sys::verbs::WcError;
use crate::wire::port_error::{PortRejection, StalePath};

/// A path's failure, classified by how the connection can recover. Each cause is behind a pointer,
/// so that results stay small on the data path.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PathFault {
    /// An RDMA path failed. Every incomplete message can be sent again on another path.
    #[error(transparent)]
    Rdma(Arc<RdmaFault>),
    /// The peer's HCA rejected a WR. It also does so while its process exits, so the error is
    /// reported only if the peer turns out to be alive.
    #[error(transparent)]
    Rejected(Error),
    /// Another path would fail too.
    #[error(transparent)]
    Fatal(Error),
}

const _: () = assert!(size_of::<Result<(), PathFault>>() <= 2 * size_of::<usize>());

impl PathFault {
    /// Whether the path's QPs are still in RTS, so that their retransmissions may yet succeed.
    pub fn is_recoverable(&self) -> bool {
        matches!(self, Self::Rdma(fault) if matches!(fault.kind, RdmaFaultKind::StalePath(_)))
    }

    /// Whether the fabric did not deliver packets between two RDMA ports.
    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Rdma(fault) if fault.is_retry_exceeded())
    }
}

/// Returns the error for a send of `send_bytes` that matched a smaller receive buffer.
pub fn make_truncation_error(send_bytes: usize, capacity: usize) -> Error {
    error!(
        InvalidUsage,
        "a send of {send_bytes} bytes is larger than its receive of {capacity}. The ranks probably \
         disagree on a count, a data type or a setting such as NCCL_PROTO"
    )
}

/// Why an RDMA path failed, with the state of its local port.
#[derive(Debug, thiserror::Error)]
pub struct RdmaFault {
    /// What was observed.
    pub kind: RdmaFaultKind,
    /// Why the local port is unusable, if it is and `kind` does not say so.
    pub port_rejection: Option<PortRejection>,
    /// The local port's outages, if it has had several.
    pub outages: Option<PortOutages>,
}

/// How the failure of an RDMA path was detected.
#[derive(Debug, thiserror::Error)]
pub enum RdmaFaultKind {
    /// A CQE had an error status.
    #[error("work completion error on {port_name}: {wc_error}{counters}")]
    WorkCompletion {
        /// The name of the local port.
        port_name: String,
        /// The CQE's status and vendor error.
        wc_error: WcError,
        /// The port's packet loss counters, only for display.
        counters: String,
    },
    /// `ibv_post_send` failed.
    #[error("ibv_post_send failed: {0}")]
    PostSendFailed(OsError),
    /// `ibv_post_recv` failed.
    #[error("ibv_post_recv failed: {0}")]
    PostRecvFailed(OsError),
    /// A QP or CQ of the path had a fatal async event.
    #[error("fatal async event on {device_name}: {event}")]
    AsyncEvent {
        /// The name of the HCA.
        device_name: String,
        /// The name that libibverbs gives the event.
        event: String,
    },
    /// The local port went down, or its address changed.
    #[error(transparent)]
    StalePath(StalePath),
    /// A buffer could not be registered while a port of the path was down.
    #[error(transparent)]
    RegistrationFailed(Error),
}

impl RdmaFault {
    /// Whether the HCA exhausted its retransmissions with no ACK from the peer.
    pub fn is_retry_exceeded(&self) -> bool {
        matches!(
            &self.kind,
            RdmaFaultKind::WorkCompletion { wc_error, .. } if wc_error.status == IBV_WC_RETRY_EXC_ERR
        )
    }
}

impl From<RdmaFault> for PathFault {
    fn from(fault: RdmaFault) -> Self {
        Self::Rdma(Arc::new(fault))
    }
}

impl From<RdmaFaultKind> for PathFault {
    fn from(kind: RdmaFaultKind) -> Self {
        RdmaFault { kind, port_rejection: None, outages: None }.into()
    }
}

impl fmt::Display for RdmaFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(rejection) = &self.port_rejection {
            write!(f, "; {rejection}")?;
        }
        if let Some(outages) = &self.outages {
            write!(f, ". {outages}")?;
        }
        Ok(())
    }
}

/// What path selection keeps of a local or remote failure.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailureSummary {
    /// The failure as text, only for display.
    pub description: String,
    /// Whether the fabric did not deliver packets, so that advice on routing applies.
    pub is_unreachable: bool,
}

impl FailureSummary {
    /// Summarizes a failure that says nothing about reachability.
    pub fn new(description: impl fmt::Display) -> Self {
        Self { description: description.to_string(), is_unreachable: false }
    }

    /// Returns a copy whose description begins with `prefix`.
    #[must_use]
    pub fn with_prefix(&self, prefix: impl fmt::Display) -> Self {
        Self { description: format!("{prefix}{self}"), ..*self }
    }
}

impl From<&PathFault> for FailureSummary {
    fn from(fault: &PathFault) -> Self {
        Self { description: fault.to_string(), is_unreachable: fault.is_unreachable() }
    }
}

impl fmt::Display for FailureSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
