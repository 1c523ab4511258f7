//! Why a port is unusable, and why a path record is no longer valid.

use rustnet_bindings::verbs::*;
use serde::{Deserialize, Serialize};

use super::address::LinkLayer;
use crate::os_error::OsError;

/// Why a device or port is not used. `Display` omits the [remedy](Self::get_remedy).
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum PortRejection {
    /// `ibv_open_device`, or the setup that follows it, failed.
    #[error("cannot open the device: {}", .0.description)]
    OpenFailed(OsError),
    /// The device has raised `IBV_EVENT_DEVICE_FATAL`.
    #[error("the device has failed (IBV_EVENT_DEVICE_FATAL)")]
    DeviceFailed,
    /// `ibv_query_port` failed.
    #[error("ibv_query_port failed: {0}")]
    QueryFailed(OsError),
    /// `NCCL_IB_HCA` excludes the port.
    #[error("not selected by NCCL_IB_HCA={selector}")]
    NotSelected {
        /// The value of the variable.
        selector: String,
    },
    /// The port's state is not `IBV_PORT_ACTIVE`.
    #[error("the port is not active: state={}({state})", get_state_name(*.state))]
    NotActive {
        /// The state that `ibv_query_port` reported.
        state: ibv_port_state,
    },
    /// The link layer is neither InfiniBand nor Ethernet.
    #[error("link_layer={link_layer} is neither InfiniBand nor Ethernet")]
    UnsupportedLinkLayer {
        /// The link layer that `ibv_query_port` reported.
        link_layer: u32,
    },
    /// The GID table has no entry that this network namespace can read.
    #[error("the port has no GID in this network namespace")]
    NoGid,
    /// The P_Key table has no valid entry.
    #[error("the port has no P_Key")]
    NoPkey,
    /// The device's transport is iWARP.
    #[error("iWARP is not supported")]
    Iwarp,
    /// The device does not support RC QPs.
    #[error("RC queue pairs are not supported")]
    RcUnsupported,
    /// `ibv_create_cq` or `ibv_create_qp` failed for another reason.
    #[error("QP creation failed: {}", .0.description)]
    CreateQpFailed(OsError),
    /// The host has both link layers, and NCCL is given only the one with more bandwidth.
    #[error(
        "the link layer is {link_layer}, but most of this host's bandwidth is {main_link_layer}"
    )]
    MinorityLinkLayer {
        /// The link layer of this port.
        link_layer: LinkLayer,
        /// The link layer of the ports that NCCL is given.
        main_link_layer: LinkLayer,
    },
    /// The host has more ports than NCCL accepts.
    #[error("NCCL lists at most {max_port_count} ports")]
    PortLimitExceeded {
        /// NCCL's limit.
        max_port_count: usize,
    },
}

impl PortRejection {
    /// What the user can do about it, if there is advice.
    pub fn get_remedy(&self) -> Option<&str> {
        match self {
            Self::OpenFailed(error) | Self::CreateQpFailed(error) => error.remedy.as_deref(),
            Self::UnsupportedLinkLayer { .. } | Self::RcUnsupported => {
                Some("On EFA, use aws-ofi-nccl")
            }
            Self::Iwarp => Some("Switch the NIC to RoCE if it has that mode"),
            _ => None,
        }
    }
}

fn get_state_name(state: ibv_port_state) -> &'static str {
    match state {
        IBV_PORT_DOWN => "IBV_PORT_DOWN",
        IBV_PORT_INIT => "IBV_PORT_INIT",
        IBV_PORT_ARMED => "IBV_PORT_ARMED",
        IBV_PORT_ACTIVE_DEFER => "IBV_PORT_ACTIVE_DEFER",
        _ => "unknown",
    }
}

/// Why a port no longer has the address that a path record gives it.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum StalePath {
    /// The port cannot be used at all.
    #[error("{port}: {rejection}")]
    PortUnusable {
        /// The name of the port.
        port: String,
        /// Why it cannot be used.
        rejection: PortRejection,
    },
    /// The port is active, with another GID, LID or P_Key, or a smaller MTU.
    #[error("{port} has changed its GID, LID, P_Key or MTU")]
    AddressChanged {
        /// The name of the port.
        port: String,
    },
}
