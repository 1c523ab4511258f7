//! The settings of the TCP transport.

use super::compression_policy::CompressionConfig;
use super::frame::MAX_DATA_STREAMS;
use super::replay_policy::ReplayConfig;
use crate::config::Settings;
use crate::sys::buffer::LL128_LINE_BYTES;

/// Stripes are whole LL128 lines, so with a lower minimum the last stripe could be empty.
const MIN_STRIPE_BYTES: usize = MAX_DATA_STREAMS * LL128_LINE_BYTES;
const MAX_UNEXPECTED_BYTES: usize = 8 << 20;

/// The settings of a [`TcpTransport`](super::TcpTransport).
#[derive(Clone, Copy, Debug)]
pub struct TcpConfig {
    /// `NCCL_SOCKET_NTHREADS`.
    pub thread_count: Option<usize>,
    /// `NCCL_NSOCKS_PERTHREAD`.
    pub sockets_per_thread: Option<usize>,
    /// A message gets one stripe for each multiple of this size, and a smaller one uses the main
    /// stream. Must not be 0.
    pub min_stripe_bytes: usize,
    /// Above this total size of unexpected messages, the receiver pauses their tags.
    pub max_unexpected_bytes: usize,
    /// Which sends a path copies.
    pub replay_config: ReplayConfig,
    /// When payloads are compressed.
    pub compression: CompressionConfig,
}

impl TcpConfig {
    /// Reads NCCL's socket variables and the compression mode from `settings`. `interface_mbps`
    /// is the speed of the fastest interface in use.
    pub fn from_settings(settings: &Settings, interface_mbps: u32) -> Self {
        Self {
            thread_count: settings.socket_nthreads,
            sockets_per_thread: settings.nsocks_perthread,
            min_stripe_bytes: settings.socket_min_tasksize.max(MIN_STRIPE_BYTES),
            max_unexpected_bytes: MAX_UNEXPECTED_BYTES,
            replay_config: ReplayConfig::STANDARD,
            compression: CompressionConfig { mode: settings.compression, interface_mbps },
        }
    }
}
