//! The number of CPUs that this rank can use, given the busy ranks that share its affinity or cgroup.
//!
//! A rank is busy while it moves messages that are large enough for data streams. Until this rank has
//! been busy for one measurement, every rank counts.

use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, thread};

use parking_lot::Mutex;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::host::presence::Presence;
use crate::sys::compute_stable_hash;

/// The rank's own thread and NCCL's proxy thread both spin.
const SPINNING_THREADS_PER_RANK: usize = 2;
/// A ring has two connections in each direction, and a data stream keeps about one CPU busy.
const CONNECTIONS_PER_RANK: usize = 4;
const MAX_DEFAULT_DATA_STREAMS: usize = 4;
/// Ranks start at about the same time, so an early count may be too low.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(1);
const MEASUREMENT_INTERVAL: Duration = Duration::from_millis(200);
/// A rank stops being busy after this many intervals with no large message.
const IDLE_INTERVAL_COUNT: u32 = 2;

/// This rank's registration among the ranks of its host.
pub struct CpuQuota {
    /// The hashes that name two groups: the ranks with this affinity mask, and those in this cgroup.
    group_hashes: [u64; 2],
    presence: Presence<2>,
    affinity_cpu_count: usize,
    /// `usize::MAX` if the cgroup's quota is not below the affinity.
    cgroup_cpu_count: usize,
    cpus_per_rank: AtomicUsize,
    /// When all ranks were last counted. `None` once the busy ones have been.
    last_count_time: Mutex<Option<Instant>>,
    /// Whether a large message has been posted since the monitor last looked.
    has_activity: AtomicBool,
    monitor_thread: OnceLock<thread::Thread>,
}

fn compute_stream_count(cpu_count: usize) -> usize {
    match cpu_count {
        ..=SPINNING_THREADS_PER_RANK => 0,
        _ => (cpu_count / CONNECTIONS_PER_RANK).clamp(1, MAX_DEFAULT_DATA_STREAMS),
    }
}

fn join_groups(prefix: &str, [affinity_hash, cgroup_hash]: [u64; 2]) -> Presence<2> {
    Presence::join_groups([
        format!("{prefix}cores-{affinity_hash:x}"),
        format!("{prefix}quota-{cgroup_hash:x}"),
    ])
}

impl CpuQuota {
    /// Makes this rank count for the others. If it has enough CPUs for a data stream, starts a thread
    /// that sleeps until [`record_activity`](Self::record_activity) is called.
    pub fn register_process() -> Arc<Self> {
        let affinity = sched_getaffinity(None).unwrap_or_default();
        let cpu_indices: Vec<_> =
            (0..CpuSet::MAX_CPU).filter(|cpu_index| affinity.is_set(*cpu_index)).collect();
        // This is the affinity, or the cgroup's quota where that is less.
        let cpu_count = thread::available_parallelism().map_or(1, usize::from);
        let cgroup = fs::read("/proc/self/cgroup").unwrap_or_default();
        let group_hashes = [compute_stable_hash(&cpu_indices), compute_stable_hash(cgroup)];
        let quota = Arc::new(Self {
            group_hashes,
            presence: join_groups("", group_hashes),
            affinity_cpu_count: cpu_indices.len(),
            cgroup_cpu_count: if cpu_count < cpu_indices.len() { cpu_count } else { usize::MAX },
            cpus_per_rank: AtomicUsize::new(0),
            last_count_time: Mutex::new(Some(Instant::now())),
            has_activity: AtomicBool::new(false),
            monitor_thread: OnceLock::new(),
        });
        quota.update_share(&quota.presence);
        if quota.get_max_stream_count() > 0 {
            let monitored_quota = quota.clone();
            // Without the thread, the count of all ranks stays in use.
            _ = crate::thread::spawn_loop("rustnet-load", move || {
                monitored_quota.monitor_busy_period()
            });
        }
        quota
    }

    /// Returns how many data streams a connection uses if no other rank is busy.
    pub fn get_max_stream_count(&self) -> usize {
        compute_stream_count(self.affinity_cpu_count.min(self.cgroup_cpu_count))
    }

    /// Returns how many data streams a connection should use now.
    #[inline]
    pub fn get_stream_count(&self) -> usize {
        compute_stream_count(self.cpus_per_rank())
    }

    /// This rank's share of the CPUs, rounded down.
    pub fn cpus_per_rank(&self) -> usize {
        self.cpus_per_rank.load(Relaxed)
    }

    /// Counts all ranks again, unless that is recent or the busy ones have been counted.
    pub fn recount_ranks(&self) {
        if let Some(last_count_time) = &mut *self.last_count_time.lock()
            && last_count_time.elapsed() > RECOUNT_INTERVAL
        {
            *last_count_time = Instant::now();
            self.update_share(&self.presence);
        }
    }

    /// Marks this rank as busy.
    #[inline]
    pub fn record_activity(&self) {
        if !self.has_activity.load(Relaxed) {
            self.has_activity.swap(true, SeqCst);
            self.monitor_thread.get().inspect(|monitor_thread| monitor_thread.unpark());
        }
    }

    fn update_share(&self, presence: &Presence<2>) {
        let [affinity_rank_count, cgroup_rank_count] = presence.count_members();
        let affinity_share = self.affinity_cpu_count / affinity_rank_count;
        self.cpus_per_rank
            .store(affinity_share.min(self.cgroup_cpu_count / cgroup_rank_count), Relaxed);
    }

    /// Waits until this rank is busy, and then counts the busy ranks until it is idle again.
    fn monitor_busy_period(&self) {
        self.monitor_thread.get_or_init(thread::current);
        while !self.has_activity.load(SeqCst) {
            thread::park();
        }
        let busy_presence = join_groups("busy_", self.group_hashes);
        let mut idle_interval_count = 0;
        while idle_interval_count < IDLE_INTERVAL_COUNT {
            thread::sleep(MEASUREMENT_INTERVAL);
            idle_interval_count += 1;
            if self.has_activity.swap(false, Relaxed) {
                idle_interval_count = 0;
                *self.last_count_time.lock() = None;
                self.update_share(&busy_presence);
            }
        }
    }
}
