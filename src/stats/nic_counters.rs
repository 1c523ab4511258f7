//! The retry and congestion counters that NICs export in sysfs. Each driver has a subset.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::snapshot::NicCounter;
use crate::netif::get_sysfs_directory;
use crate::sys::process::CloseOnFork;

/// Counters of lost, corrupted or retransmitted packets. Each path is relative to the sysfs
/// directory of an RDMA port or an IP interface.
pub const RETRY_COUNTERS: &[&str] = &[
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
    "hw_counters/out_of_sequence",
    "hw_counters/implied_nak_seq_err",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/roce_adp_retrans",
    "hw_counters/completer_retry_err",
    "hw_counters/retry_exceeded_err",
    "counters/port_rcv_errors",
    "statistics/rx_errors",
    "statistics/tx_errors",
];

/// Counters of ECN marks, CNPs, transmit stalls and drops, with paths as for [`RETRY_COUNTERS`].
pub const CONGESTION_COUNTERS: &[&str] = &[
    "hw_counters/np_ecn_marked_roce_packets",
    "hw_counters/np_cnp_sent",
    "hw_counters/rp_cnp_handled",
    "counters/port_xmit_wait",
    "counters/port_xmit_discards",
    "statistics/rx_dropped",
    "statistics/tx_dropped",
    "statistics/rx_missed_errors",
];

/// Reads the counters of NICs, and remembers the first value of each.
pub struct NicCounters {
    directories: BTreeMap<String, PathBuf>,
    initial_values: BTreeMap<PathBuf, u64>,
}

impl NicCounters {
    /// `directories` maps each NIC's name to its sysfs directory.
    pub fn new(directories: BTreeMap<String, PathBuf>) -> Self {
        Self { directories, initial_values: BTreeMap::new() }
    }

    /// Returns the counters that the NIC has, by file name.
    pub fn read_counters(&mut self, nic_name: &str) -> BTreeMap<String, NicCounter> {
        // Routing can send TCP through an interface that is not one of NCCL's devices.
        let directory = self.directories.get(nic_name).cloned();
        let directory = directory.unwrap_or_else(|| get_sysfs_directory(nic_name));
        let read_entry = |relative_path: &&str| {
            let path = directory.join(relative_path);
            let (name, total_count) = (path.file_name()?.to_str()?.into(), read_counter(&path)?);
            let count_delta =
                total_count.saturating_sub(*self.initial_values.entry(path).or_insert(total_count));
            Some((name, NicCounter { total_count, count_delta }))
        };
        RETRY_COUNTERS.iter().chain(CONGESTION_COUNTERS).filter_map(read_entry).collect()
    }
}

fn read_counter(path: &Path) -> Option<u64> {
    let file = CloseOnFork::new(File::open(path).ok()?);
    io::read_to_string(&*file).ok()?.trim().parse().ok()
}
