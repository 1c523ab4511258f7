//! The snapshot that a process publishes. Its JSON keys are a stable interface, so a field whose
//! Rust name differs from its key has `#[serde(rename)]`.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::SystemTime;
use std::{fs, process};

use serde::{Deserialize, Serialize};

use super::communicator::{CommunicatorState, SharedCommunicator};
use crate::launcher;
use crate::sys::{self, get_host_name};

/// Incremented when a JSON key is removed or changes its meaning.
pub const FORMAT_VERSION: u32 = 1;

/// One process's metrics at one time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// The writer's [`FORMAT_VERSION`].
    #[serde(rename = "format")]
    pub format_version: u32,
    /// The process that wrote the snapshot.
    #[serde(flatten)]
    pub process: ProcessInfo,
    /// The process's name, from `/proc/self/comm`.
    pub command: String,
    /// The kernel and PID namespace in which the process runs.
    #[serde(rename = "place")]
    pub namespace: HostNamespace,
    /// Whether the process is running.
    pub state: ProcessState,
    /// An error that a call returned to NCCL. Of a burst of errors, it is the first.
    pub error: Option<String>,
    /// When the snapshot was written, in seconds since the Unix epoch.
    #[serde(rename = "time")]
    pub unix_time: f64,
    /// When the process began to publish, in seconds since the Unix epoch.
    #[serde(rename = "start_time", default, skip_serializing_if = "Option::is_none")]
    pub start_unix_time: Option<f64>,
    /// The longest time since the connection worker last sampled an open connection.
    #[serde(rename = "unattended_seconds")]
    pub max_sample_age_seconds: f64,
    /// The sum of `bytes` over the send links.
    pub sent_bytes: u64,
    /// The sum of `bytes` over the receive links.
    pub received_bytes: u64,
    /// One entry for each [`LinkKey`].
    pub links: Vec<LinkStats>,
    /// Hardware counters, by NIC and then by the counter's name in sysfs.
    pub nics: BTreeMap<String, BTreeMap<String, NicCounter>>,
    /// The process's ranks, if NCCL has loaded the profiler.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub communicators: Vec<CommunicatorState>,
}

/// The identity of a process.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessInfo {
    /// 16 random hexadecimal digits, since `host` and `pid` are ambiguous between containers.
    pub id: String,
    /// The host name.
    pub host: String,
    /// The PID in the process's own PID namespace.
    pub pid: u32,
    /// The rank that the launcher exported, if any.
    pub rank: Option<u32>,
}

/// Identifies the kernel and the container in which a process runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostNamespace {
    /// The content of `/proc/sys/kernel/random/boot_id`.
    #[serde(rename = "boot")]
    pub boot_id: String,
    /// The target of the link `/proc/self/ns/pid`.
    pub pid_namespace: String,
}

/// A process writes `Running` or `Exited`. A reader infers the other two states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProcessState {
    /// The process is updating its snapshot.
    Running,
    /// The process exists, but has stopped updating its snapshot.
    Stopped,
    /// The process has run its exit handler.
    Exited,
    /// The process has terminated without running its exit handler.
    Killed,
}

/// The totals of a process's connections, open or closed, that have the same [`LinkKey`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkStats {
    /// The peer, direction and path of the connections.
    #[serde(flatten)]
    pub key: LinkKey,
    /// How their buffers have reached the path.
    pub memory: MemoryPath,
    /// The number of open connections.
    #[serde(rename = "connections")]
    pub connection_count: usize,
    /// The number of open connections that have failed.
    #[serde(rename = "failed_connections")]
    pub failed_connection_count: usize,
    /// The payload bytes transferred.
    #[serde(rename = "bytes")]
    pub byte_count: u64,
    /// The number of messages transferred.
    #[serde(rename = "messages")]
    pub message_count: u64,
    /// The number of failovers away from this path.
    #[serde(rename = "failovers")]
    pub failover_count: u64,
    /// How many times a TCP path has reconnected.
    #[serde(rename = "reconnects", default)]
    pub reconnect_count: u64,
    /// How many of `byte_count` compression has kept off the wire.
    #[serde(default)]
    pub saved_bytes: u64,
    /// One entry for each cause that affects an open connection. Empty for a healthy link.
    #[serde(rename = "degraded", default)]
    pub degradations: Vec<Degradation>,
    /// The error of the connection that failed last.
    pub error: Option<String>,
    /// The oldest unfinished request of the open connections.
    #[serde(rename = "waiting")]
    pub oldest_request: Option<OldestRequest>,
    /// The activity of about the last 5 s.
    #[serde(rename = "recent")]
    pub window: WindowStats,
    /// The latency of the sampled requests.
    pub latency: LatencyStats,
    /// The open communicators that have a rank at each end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub communicators: Vec<SharedCommunicator>,
}

/// The connections of a link that work, but are slower or less protected for one cause.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Degradation {
    /// What is wrong.
    pub cause: DegradationCause,
    /// The number of open connections that it affects.
    #[serde(rename = "connections")]
    pub connection_count: usize,
    /// Why one of them is not on its primary path, if that is known. Only for display.
    pub reason: Option<String>,
}

/// How a link is degraded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DegradationCause {
    /// It uses TCP, although at least one of its hosts has RDMA.
    TcpFallback,
    /// It uses RDMA, but not exactly the ports that NCCL chose.
    AlternateNic,
    /// Its TCP path is reconnecting, off its preferred interface, or limited to a reduced MSS.
    TcpDegraded,
    /// It has no control channel, so it cannot fail over.
    NoControlChannel,
}

/// The attributes by which connections are grouped into links.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LinkKey {
    /// The remote process.
    pub peer: ProcessInfo,
    /// Whether this process sends or receives.
    pub direction: Direction,
    /// The transport that carries the payload.
    pub transport: TransportKind,
    /// The local RDMA ports or IP interfaces. Empty if they are unknown.
    pub nics: Vec<String>,
    /// The path's description, as in the log.
    pub path: String,
}

/// The direction of a connection's payload, as seen by the local process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// A send comm.
    #[default]
    Send,
    /// A receive comm.
    Receive,
}

/// The transport of a path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TransportKind {
    /// TCP sockets.
    #[default]
    Tcp,
    /// RC QPs.
    Rdma,
    /// That of a wrapped plugin.
    Vendor,
}

/// How buffers reach a path. A link that has used several reports the last in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemoryPath {
    /// The buffers are in host memory.
    #[default]
    Host,
    /// The NIC accesses GPU memory directly.
    GpuDirect,
    /// The payload is copied through a bounce buffer.
    Staged,
}

/// The oldest unfinished request of a link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OldestRequest {
    /// The time since the request was first sampled.
    #[serde(rename = "seconds")]
    pub age_seconds: f64,
    /// What the request waits for.
    #[serde(rename = "on")]
    pub blocked_on: BlockedOn,
}

/// What an unfinished request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BlockedOn {
    /// The peer's matching `isend` or `irecv`.
    Peer,
    /// The delivery of data that is in flight.
    Network,
    /// A copy to or from GPU memory, or a flush.
    Gpu,
}

/// A link's activity during a sliding window.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WindowStats {
    /// The length of the window.
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
    /// The payload bytes transferred.
    #[serde(rename = "bytes")]
    pub byte_count: u64,
    /// The number of messages transferred.
    #[serde(rename = "messages")]
    pub message_count: u64,
    /// For sends, the time with data in flight. For receives, the time with a buffer unfilled.
    pub busy_seconds: f64,
    /// For receives over TCP, the time during which only part of a message had arrived.
    #[serde(rename = "arriving_seconds")]
    pub partial_message_seconds: f64,
}

/// The time from post to completion, in seconds, for a sample of requests.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LatencyStats {
    /// The median of the samples in the window, if there are any.
    pub p50: Option<f64>,
    /// The 90th percentile of the same samples.
    pub p90: Option<f64>,
    /// The 99th percentile of the same samples.
    pub p99: Option<f64>,
    /// The number of samples since the link was created.
    #[serde(rename = "count")]
    pub sample_count: u64,
    /// The sum of those samples.
    #[serde(rename = "sum")]
    pub sum_seconds: f64,
}

/// A hardware counter, which includes the traffic of every user of the NIC.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NicCounter {
    /// The current value.
    #[serde(rename = "total")]
    pub total_count: u64,
    /// The increase since this process first used the NIC.
    #[serde(rename = "rise")]
    pub count_delta: u64,
}

/// Returns the seconds since the Unix epoch.
pub fn get_unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Snapshot {
    /// The time since the snapshot was written, by this host's clock.
    pub fn age_seconds(&self) -> f64 {
        get_unix_time() - self.unix_time
    }

    /// Whether it was last written before any of the running processes of `snapshots` started that
    /// share its host and a communicator id. With `NCCL_COMM_ID`, each run has the same ids.
    pub fn is_from_previous_run(&self, snapshots: &[Self]) -> bool {
        let has_communicator = |state: &CommunicatorState| {
            self.communicators.iter().any(|own_state| own_state.id == state.id)
        };
        let running_peers = snapshots.iter().filter(|peer| {
            peer.state == ProcessState::Running
                && (peer.process.host == self.process.host
                    || peer.namespace.boot_id == self.namespace.boot_id)
                && peer.communicators.iter().any(has_communicator)
        });
        let start_times = running_peers.filter_map(|peer| peer.start_unix_time);
        self.state != ProcessState::Running
            && start_times.reduce(f64::min).is_some_and(|start_time| self.unix_time < start_time)
    }
}

impl ProcessState {
    /// Whether the process still exists.
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Running | Self::Stopped)
    }
}

impl ProcessInfo {
    /// The `id` of a wrapped plugin's peers.
    const UNIDENTIFIED_ID: &str = "unidentified";

    /// Stands for all peers of a wrapped plugin, whose handles do not say who they are.
    pub fn make_unidentified() -> Self {
        Self { id: Self::UNIDENTIFIED_ID.into(), ..Self::default() }
    }

    /// Whether this is the value of [`Self::make_unidentified`].
    pub fn is_unidentified(&self) -> bool {
        self.id == Self::UNIDENTIFIED_ID
    }

    /// Returns this process's identity, which is fixed at the first call.
    pub fn get_current() -> &'static Self {
        static CURRENT: LazyLock<ProcessInfo> = LazyLock::new(|| ProcessInfo {
            id: format!("{:016x}", sys::generate_random::<u64>()),
            host: get_host_name(),
            pid: process::id(),
            rank: launcher::read_rank(),
        });
        &CURRENT
    }
}

impl HostNamespace {
    /// Reads this process's values. One that cannot be read is empty.
    pub fn read_current() -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let pid_namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        Self { boot_id: boot_id.trim().into(), pid_namespace: pid_namespace.display().to_string() }
    }
}
