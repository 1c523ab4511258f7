//! An NCCL net plugin. `docs/architecture.md` explains how the modules fit together.

#![deny(unsafe_code)]
#![warn(missing_docs)]

#[allow(unsafe_code)]
mod abi;
pub mod compat;
pub mod config;
pub mod connection;
pub mod control;
pub mod device;
pub mod error;
pub mod gpu_memory;
mod host;
pub mod ib;
pub mod launcher;
pub mod log;
pub mod memory;
pub mod netif;
pub mod os_error;
pub mod path_selection;
mod plugin;
pub mod profiler;
#[cfg(feature = "cli")]
pub mod rank_driver;
pub mod safety;
pub mod stats;
mod sync;
#[allow(unsafe_code)]
pub mod sys;
mod thread;
pub mod transport;
pub mod tuner;
pub mod wire;
mod wrap;

pub use plugin::find_env_plugin;

/// The private types that `tests/loom` models.
#[cfg(loom)]
pub mod loom_exports {
    pub use crate::plugin::comm_table::CommTable;
    pub use crate::plugin::handle::OpaqueHandle;
    pub use crate::plugin::wake_queue::WakeQueue;
    pub use crate::sync::Mutex;
    pub use crate::transport::rdma::cts_codec::CtsCodec;
    pub use crate::transport::tcp::task_queue::TaskQueue;
}
