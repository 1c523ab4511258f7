//! The commands that a test sends to a process's NICs, and the report that they return.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// One line of JSON on a control socket. The response is a [`Report`], which is empty unless
/// the command asks for it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Command {
    Report,
    Reload,
    FailQueuePair(u32),
    ClearRegistrations,
}

/// The counters and live verbs objects of one process, or their sum over a host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Totals by device name, including those of destroyed QPs.
    pub devices: BTreeMap<String, Counters>,
    pub queue_pairs: Vec<QueuePairRecord>,
    /// The registrations that are still live.
    pub regions: Vec<Registration>,
    /// Every registration attempt, in order.
    pub registrations: Vec<Registration>,
    /// The names of the threads that have waited for a `verb_latency_us`.
    pub slow_verb_threads: BTreeSet<String>,
    pub cq_count: usize,
    pub pd_count: usize,
    pub context_count: usize,
    /// A description of each verbs usage error that was detected.
    pub violations: Vec<String>,
}

impl AddAssign for Report {
    fn add_assign(&mut self, other: Self) {
        for (name, counters) in other.devices {
            *self.devices.entry(name).or_default() += counters;
        }
        self.queue_pairs.extend(other.queue_pairs);
        self.regions.extend(other.regions);
        self.registrations.extend(other.registrations);
        self.slow_verb_threads.extend(other.slow_verb_threads);
        self.cq_count += other.cq_count;
        self.pd_count += other.pd_count;
        self.context_count += other.context_count;
        self.violations.extend(other.violations);
    }
}

macro_rules! declare_counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Event counts of one device or QP.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl AddAssign for Counters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

declare_counters! {
    /// Calls of `ibv_post_send`.
    post_count,
    /// Send WRs. The next three counters are subsets of these.
    send_wr_count,
    signaled_count,
    inline_count,
    read_count,
    /// Receive WRs.
    recv_wr_count,
    completion_count,
    failed_completion_count,
    /// Retransmissions after a loss or an RNR NAK.
    retry_count,
    /// Bytes read from memory, including retransmissions.
    bytes_sent,
    /// Bytes placed in memory.
    bytes_received,
    gpu_bytes_sent,
    gpu_bytes_received,
    /// Operations that a `TransientFault` failed. Counted for devices only.
    injected_fault_count,
}

/// The state of one live QP.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueuePairRecord {
    pub qp_num: u32,
    pub device: String,
    /// An `ibv_qp_state`.
    pub state: u32,
    pub attributes: Attributes,
    pub counters: Counters,
}

/// The attributes of a QP, from `ibv_create_qp` and `ibv_modify_qp`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub send_depth: u32,
    pub receive_depth: u32,
    #[serde(rename = "max_inline")]
    pub max_inline_bytes: u32,
    pub access_flags: u32,
    pub port: u8,
    pub pkey_index: u16,
    /// The path MTU in bytes.
    pub mtu: u32,
    pub peer_qp_num: u32,
    pub peer_lid: u16,
    /// Set if the path has a GRH, as are the next three fields.
    pub peer_gid: Option<IpAddr>,
    pub gid_index: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub service_level: u8,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    /// The options negotiated by `ibv_set_ece`.
    pub ece: Option<u32>,
}

/// The arguments and result of one memory registration.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Registration {
    pub device: String,
    pub address: u64,
    #[serde(rename = "length")]
    pub length_bytes: u64,
    /// `ibv_access_flags`.
    pub access_flags: u32,
    #[serde(rename = "dma_buf")]
    pub is_dma_buf: bool,
    /// The `flags` of `cuMemGetHandleForAddressRange`, if the mock driver exported the dma-buf.
    pub dma_buf_flags: Option<u64>,
    #[serde(rename = "gpu")]
    pub is_gpu: bool,
    pub errno: Option<i32>,
}
