//! The TCP transport.
//!
//! A path has one main stream, which the calling thread reads and writes. It carries a header for
//! each message, and the payload of small messages. A large message is split into stripes, which go
//! over data streams that a pool of worker threads serves. Each payload or stripe is a series of
//! chunks, raw or compressed.
//!
//! A path outlives its streams. Frames are numbered and acknowledged, and when a stream is reset or
//! stalls, the sender connects a new set and resends what has not arrived.
//!
//! The paths are generic over the control endpoint, the [`ByteStream`] and the [`StreamWorkers`], so
//! the simulation runs them unchanged.

mod byte_stream;
mod compression_policy;
mod config;
mod cpu_quota;
mod data_stream;
mod feedback;
mod frame;
mod frame_reader;
mod frame_writer;
mod matching;
mod receive;
mod reconnect;
mod recv_queue;
mod replay_buffer;
mod replay_policy;
mod send;
mod send_queue;
mod stream_set;
mod stream_state;
mod stream_targets;
pub(crate) mod task_queue;
mod worker_pool;

use std::sync::Arc;

pub use byte_stream::{ByteStream, Segment, SendBacklog, StreamStatus};
pub use compression_policy::CompressionConfig;
pub use config::TcpConfig;
use frame::MAX_DATA_STREAMS;
pub use receive::TcpRecvPath;
use replay_buffer::ReplayBudget;
use replay_policy::TrafficCounter;
pub use replay_policy::{ReplayConfig, ReplayLimits};
pub use send::TcpSendPath;
pub use stream_state::{StreamState, StreamWorkers};
pub use stream_targets::StreamTarget;
pub use worker_pool::WorkerPool;

/// One poll moves about this much on a main stream at most, so that other connections get theirs.
const MAX_MAIN_STREAM_POLL_BYTES: usize = 16 << 20;

/// What all TCP paths of a process share. Clones use the same workers.
pub struct TcpTransport<W = WorkerPool> {
    config: TcpConfig,
    workers: Arc<W>,
    replay_budget: ReplayBudget,
    traffic_counter: TrafficCounter,
}

impl<W> Clone for TcpTransport<W> {
    fn clone(&self) -> Self {
        Self {
            config: self.config,
            workers: self.workers.clone(),
            replay_budget: self.replay_budget.clone(),
            traffic_counter: self.traffic_counter.clone(),
        }
    }
}

impl<W: StreamWorkers> TcpTransport<W> {
    /// Returns a transport whose data streams `workers` serves.
    pub fn with_workers(config: TcpConfig, workers: Arc<W>) -> Self {
        Self {
            config,
            workers,
            replay_budget: ReplayBudget::default(),
            traffic_counter: TrafficCounter::default(),
        }
    }
}

impl TcpTransport {
    /// Returns a transport over kernel sockets. It has no thread or descriptor until first use.
    pub fn new(config: TcpConfig) -> Self {
        Self::with_workers(config, Arc::new(WorkerPool::new(&config)))
    }

    /// Returns the most data streams that a connection of this process would use.
    pub fn get_data_stream_count(&self) -> u8 {
        self.workers.get_max_stream_count().min(MAX_DATA_STREAMS) as u8
    }
}
