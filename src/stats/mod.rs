//! The metrics that `rustnet top` shows. `docs/monitoring.md` defines each.
//!
//! A connection counts in its own `CommCounters`, under the lock that a data call already holds.
//! The connection worker adds those counts to the [`LinkRegistry`], and the publisher thread of
//! [`Stats`] writes the registry to a snapshot file in the statistics [`directory`]. Only that
//! thread does file I/O, and it takes no connection's lock.

pub mod communicator;
pub mod directory;
mod nic_counters;
pub mod operation;
mod publisher;
mod reader;
mod registry;
pub mod snapshot;

pub use nic_counters::{CONGESTION_COUNTERS, RETRY_COUNTERS};
pub use publisher::{CommunicatorSource, Stats, StatsConfig};
pub use reader::{infer_process_state, read_node_snapshots};
pub use registry::{
    ActivityFlags, ConnectionStatus, CounterDelta, DegradedFlags, LinkRecorder, LinkRegistry,
    TransportUsage,
};
