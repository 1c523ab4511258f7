//! The messages that connect the QPs of an RDMA path, like NCCL's `ncclIbConnectionMetadata`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::address::PathRecord;
use super::port_error::StalePath;
use crate::os_error::OsError;
use crate::sys::verbs::{Ece, RemoteAddress};

/// The sender's request that the receiver create QPs and connect them to the sender's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectRequest {
    /// The path of each rail, with the sender as its `local` end.
    pub paths: Vec<PathRecord>,
    /// The sender's QPs and control buffer.
    pub sender: ConnectReply,
    /// The QoS parameters of the sender's QPs.
    pub qos: QosParams,
    /// The random salt of the checksum in each CTS.
    pub cts_salt: u64,
}

/// One end's QPs and control buffer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectReply {
    /// The QPs in order. QP `i` is on rail `i` modulo the rail count.
    pub qps: Vec<QpInfo>,
    /// The address of the control buffer, with its rkey on each rail.
    pub control_buffers: Vec<RemoteAddress>,
}

/// What the peer needs to move its QP to RTR.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QpInfo {
    /// The QP number, which is the peer's `dest_qp_num`.
    pub qp_num: u32,
    /// The first PSN that this QP sends, which is the peer's `rq_psn`.
    pub initial_psn: u32,
    /// The enhanced connection establishment options, if they are enabled and supported.
    pub ece: Option<Ece>,
}

/// The quality-of-service fields of a QP's address vector.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QosParams {
    /// The service level (SL), of which only the low 4 bits are valid.
    pub service_level: u8,
    /// The traffic class in the GRH.
    pub traffic_class: u8,
}

/// Why QPs could not be created or connected. The receiver sends it in a `ConnectReject`.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct ConnectError {
    /// The step that failed.
    pub reason: ConnectErrorKind,
    /// Whether a retry may succeed. Address resolution times out when many ranks start at once.
    pub is_retryable: bool,
}

impl From<ConnectErrorKind> for ConnectError {
    fn from(reason: ConnectErrorKind) -> Self {
        Self { reason, is_retryable: false }
    }
}

/// A state to which a QP moves when it is connected.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum QpTargetState {
    /// Ready to receive. On RoCE, this transition resolves the destination's MAC address.
    Rtr,
    /// Ready to send.
    Rts,
}

impl fmt::Display for QpTargetState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rtr => "RTR",
            Self::Rts => "RTS",
        })
    }
}

/// The step of QP setup that failed.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum ConnectErrorKind {
    /// The request names a port that the receiver does not have.
    #[error("the connect request names the unknown port {port}")]
    UnknownPort {
        /// The requested port name.
        port: String,
    },
    /// The receiver's port no longer has the requested address.
    #[error(transparent)]
    StalePath(StalePath),
    /// There are too many QPs or rails, or a rail has no QP.
    #[error("invalid connect request: qp_count={qp_count} rail_count={rail_count}")]
    QpCountOutOfRange {
        /// The requested number of QPs.
        qp_count: usize,
        /// The requested number of rails.
        rail_count: usize,
    },
    /// The two ends have different numbers of QPs or rails.
    #[error(
        "QP or rail count mismatch: local qp_count={local_count}, remote qp_count={remote_count}"
    )]
    QpCountMismatch {
        /// The number of QPs at the end that reports the error.
        local_count: usize,
        /// The number of QPs at the other end.
        remote_count: usize,
    },
    /// `mmap` of the control buffer failed.
    #[error(transparent)]
    AllocationFailed(OsError),
    /// `ibv_reg_mr` of the control buffer failed.
    #[error("{reason}")]
    RegistrationFailed {
        /// The error, only for display.
        reason: String,
    },
    /// `ibv_create_cq` failed.
    #[error("ibv_create_cq failed on {port}: {error}")]
    CreateCqFailed {
        /// The name of the port.
        port: String,
        /// The error of the call.
        error: OsError,
    },
    /// `ibv_create_qp`, or `ibv_modify_qp` to INIT, failed.
    #[error("QP creation failed on {port}: {error}")]
    CreateQpFailed {
        /// The name of the port.
        port: String,
        /// The error of the call.
        error: OsError,
    },
    /// `ibv_modify_qp` to RTR or RTS failed.
    #[error("ibv_modify_qp to {target_state} failed on {port}: {error}; check the GID and routing")]
    ModifyQpFailed {
        /// The state that the QP did not reach.
        target_state: QpTargetState,
        /// The name of the port.
        port: String,
        /// The error of the call.
        error: OsError,
    },
}
