//! The profiler's part of a snapshot: the state of one rank of one communicator. The JSON keys are
//! a stable interface.

use serde::{Deserialize, Serialize};

use super::operation::{DataType, Function, Operation, Sequence, Stage};
use crate::config::ProfilerEvents;

/// One rank of one communicator.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CommunicatorState {
    /// NCCL's `commHash`, from [`format_communicator_id`].
    pub id: String,
    /// The `commName` of its configuration.
    pub name: Option<String>,
    /// This rank.
    pub rank: u32,
    /// The size of the communicator.
    #[serde(rename = "ranks")]
    pub rank_count: u32,
    /// The number of nodes that it spans.
    #[serde(rename = "nodes")]
    pub node_count: u32,
    /// Whether this rank has destroyed or aborted it.
    #[serde(rename = "closed")]
    pub is_closed: bool,
    /// `NCCL_RUSTNET_PROFILER_EVENTS`.
    pub events: ProfilerEvents,
    /// `NCCL_RUSTNET_STALL_TIMEOUT`.
    pub stall_timeout_seconds: f64,
    /// The time with no progress. While an operation is running, a new call is not progress.
    pub idle_seconds: f64,
    /// The number of operations in [`Sequence::Call`], or `None` if NCCL has no API events.
    #[serde(rename = "calls")]
    pub call_count: Option<u64>,
    /// The number of operations in [`Sequence::Launch`].
    #[serde(rename = "launches")]
    pub launch_count: u64,
    /// The last operations of each sequence, and those around the oldest running one, in order.
    pub operations: Vec<Operation>,
    /// The peers of the running network receives, or if there are none, of the sends.
    pub awaited_ranks: Vec<u32>,
    /// Statistics for each function and size class.
    pub size_classes: Vec<SizeClassStats>,
    /// A sample of the recent synchronizing collectives. Every rank selects the same ones.
    pub timings: Vec<Timing>,
}

/// The operations of one function whose sizes round up to the same power of two.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SizeClassStats {
    /// The function.
    pub function: Function,
    /// That power of two. See [`Function::compute_size_bytes`].
    pub max_bytes: u64,
    /// The number of operations since the communicator was created.
    pub count: u64,
    /// The exact size of the last sampled operation.
    pub last_bytes: Option<u64>,
    /// The data types of the sampled operations.
    pub data_types: Vec<DataType>,
    /// `None` if the end of no operation has been seen.
    pub latency: Option<CollectiveLatency>,
}

/// The durations of the last timed operations of a size class, in seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CollectiveLatency {
    /// The median.
    pub p50: f64,
    /// The 90th percentile.
    pub p90: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// Their bus bandwidth.
    pub bus_bytes_per_second: f64,
}

/// How long one collective took on one rank. Each duration comes from a single clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    /// The sequence that `seq` counts in.
    pub sequence: Sequence,
    /// As in [`Operation::seq`].
    pub seq: u64,
    /// From the first network or kernel event to the last.
    pub host_us: u64,
    /// From the GPU's arrival to the end, if events show the arrival.
    pub gpu_us: Option<u64>,
}

/// A communicator that has ranks in the processes at both ends of a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedCommunicator {
    /// As in [`CommunicatorState::id`].
    pub id: String,
    /// The rank of the local process.
    pub rank: u32,
    /// The rank of the peer process.
    pub peer_rank: u32,
}

/// Formats a `commHash` as NCCL's log does. It is text in JSON, where many readers round a `u64`.
pub fn format_communicator_id(comm_hash: u64) -> String {
    format!("{comm_hash:#x}")
}

impl CommunicatorState {
    /// Returns a copy with only what a diagnosis needs.
    pub fn copy_without_statistics(&self) -> Self {
        Self { size_classes: Vec::new(), timings: Vec::new(), ..self.clone() }
    }

    /// Returns how many operations of `sequence` this rank has entered, if that can be compared
    /// with other ranks. A graph replay emits events only on a rank that has proxy work, which
    /// every rank has if kernel events are on or if each is alone on its node.
    pub fn get_comparable_count(&self, sequence: Sequence) -> Option<u64> {
        let records_every_launch =
            self.events == ProfilerEvents::Kernel || self.node_count == self.rank_count;
        match sequence {
            Sequence::Call => self.call_count,
            Sequence::Launch => records_every_launch.then_some(self.launch_count),
            Sequence::P2p => None,
        }
    }

    /// Returns operation `seq` of `sequence`, if it is among the published ones.
    pub fn find_operation(&self, sequence: Sequence, seq: u64) -> Option<&Operation> {
        self.operations
            .iter()
            .find(|operation| (operation.sequence, operation.seq) == (sequence, seq))
    }

    /// Returns the newest operation of `sequence`.
    pub fn find_last_operation(&self, sequence: Sequence) -> Option<&Operation> {
        self.operations.iter().rfind(|operation| operation.sequence == sequence)
    }

    /// Returns the published operations that are in [`Stage::Running`].
    pub fn iter_running_operations(&self) -> impl Iterator<Item = &Operation> {
        self.operations.iter().filter(|operation| operation.stage == Stage::Running)
    }
}
