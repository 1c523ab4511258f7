//! The settings of the control plane.

use std::time::Duration;

use super::retry::RetryConfig;
use super::session::SessionConfig;
use crate::config::Settings;
use crate::netif::InterfaceConfig;
use crate::wire::control::compute_connect_timeout;

/// The settings of a [`ControlPlane`](super::ControlPlane).
pub struct ControlConfig {
    /// Selects the interface of NCCL's Socket transport, which gets a fallback listener.
    pub interface: InterfaceConfig,
    /// Applies to every socket, payload streams included.
    pub socket: SocketConfig,
    /// Applies to every session.
    pub session: SessionConfig,
}

/// Socket options.
#[derive(Clone, Copy, Debug)]
pub struct SocketConfig {
    /// How long keepalive probes of a payload stream may go unanswered.
    pub keepalive_timeout: Duration,
    /// How long the first connect of a payload stream waits for an outage to end.
    pub connect_timeout: Duration,
    /// `SO_SNDBUF`. `None` keeps the kernel's automatic sizing.
    pub send_buffer_bytes: Option<usize>,
    /// `SO_RCVBUF`. `None` keeps the kernel's automatic sizing.
    pub recv_buffer_bytes: Option<usize>,
    /// `TCP_MAXSEG`. `None` keeps the MSS of the route.
    pub max_segment_bytes: Option<u16>,
}

impl ControlConfig {
    /// Reads `NCCL_SOCKET_*` and the peer timeout from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            interface: InterfaceConfig::from_settings(settings),
            socket: SocketConfig {
                keepalive_timeout: settings.peer_timeout,
                connect_timeout: compute_connect_timeout(settings),
                send_buffer_bytes: settings.socket_sndbuf,
                recv_buffer_bytes: settings.socket_rcvbuf,
                max_segment_bytes: None,
            },
            session: SessionConfig {
                retry_config: RetryConfig::from_settings(settings),
                linger_timeout: settings.peer_timeout,
            },
        }
    }
}
