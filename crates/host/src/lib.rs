//! Loads a net plugin and calls it as NCCL does, in any ABI version from 6 to 12.
//!
//! [`Plugin::load_library`] finds a table and [`Plugin::init`] returns a [`NetContext`], whose methods are
//! the table's functions. Every call also checks NCCL's implicit contract, such as that `*request`
//! is written, and reports a violation as [`Status::ContractViolation`]. [`Poller`] and [`Burst`]
//! build blocking operations on these calls.
//!
//! Comms, memory handles and requests are plain copies of the plugin's values. A stale one is
//! passed through, for the plugin to reject.

mod blocking;
mod channel;
mod data;
mod error;
pub mod log;
mod memory;
mod nccl_internal;
mod plugin;
mod properties;
mod setup;
mod statistics;

pub use blocking::{Burst, ConnectedComms, MAX_IN_FLIGHT, Poller};
pub use channel::BootstrapChannel;
pub use data::{MAX_RECVS, RegisteredBuffer, Request, Sizes};
pub use error::{Error, Result, Status};
pub use memory::{Buffer, MemoryType, Mismatch};
pub use nccl_internal::InternalTransport;
pub use plugin::{ABI_VERSIONS, LoadError, NetContext, Plugin};
pub use properties::Properties;
pub use setup::{Comm, Handle, Listener};
pub use statistics::compute_median;
