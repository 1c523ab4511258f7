//! The thread that writes this process's snapshot. Its failures do not affect the job.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, io};

use itertools::Itertools;
use parking_lot::{Condvar, Mutex};

use super::communicator::CommunicatorState;
use super::directory::SnapshotFile;
use super::nic_counters::NicCounters;
use super::registry::LinkRegistry;
use super::snapshot::{
    Direction, FORMAT_VERSION, HostNamespace, LinkStats, ProcessInfo, ProcessState, Snapshot,
    get_unix_time,
};
use crate::config::Settings;
use crate::error::Error;
use crate::thread;

const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);
/// How long [`Stats::publish_snapshot_now`] waits for the snapshot to be written.
const PUBLISH_TIMEOUT: Duration = Duration::from_millis(500);
/// An error within this period of the recorded one is assumed to be its consequence.
const ERROR_BURST_PERIOD: Duration = Duration::from_secs(10);

/// The `NCCL_RUSTNET_STATS*` settings.
#[derive(Clone, Debug)]
pub struct StatsConfig {
    /// Whether snapshots are written. The [`LinkRegistry`] counts in either case.
    pub is_enabled: bool,
    /// The absolute path of the snapshot directory.
    pub directory: PathBuf,
    /// The name or GID of a group that may read the snapshot.
    pub group: Option<String>,
    /// Whether the snapshot remains after an exit with no error.
    pub keeps_after_exit: bool,
}

impl StatsConfig {
    /// Copies the values from `settings`, and resolves the directory.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            is_enabled: settings.stats,
            directory: settings.resolve_stats_directory(),
            group: settings.stats_group.clone(),
            keeps_after_exit: settings.stats_keep,
        }
    }
}

/// A process has one snapshot file, whichever of the net plugin and the profiler starts first.
static RUNNING_STATS: OnceLock<Stats> = OnceLock::new();

/// Supplies the profiler's part of each snapshot.
pub trait CommunicatorSource: Sync {
    /// Returns the state of each communicator, and fills in [`LinkStats::communicators`].
    fn collect_states(&self, links: &mut [LinkStats]) -> Vec<CommunicatorState>;
}

/// A process's statistics: the link registry, and the handle of the thread that publishes it.
#[derive(Clone)]
pub struct Stats {
    links: LinkRegistry,
    shared_state: Arc<SharedState>,
}

/// The state that [`Stats`] shares with the publisher thread.
struct SharedState {
    state: Mutex<PublishState>,
    state_condvar: Condvar,
}

#[derive(Clone)]
struct PublishState {
    requested_count: u64,
    published_count: u64,
    /// The thread is running, and has served every request since a caller last timed out.
    is_responsive: bool,
    process_state: ProcessState,
    error: Option<RecordedError>,
    communicator_source: Option<&'static dyn CommunicatorSource>,
}

#[derive(Clone)]
struct RecordedError {
    record_time: Instant,
    error: Error,
}

impl Stats {
    /// Starts the publisher thread if `config` enables it, and waits for the first snapshot.
    /// `nic_directories` maps each NIC's name to its sysfs directory. A later call returns the same
    /// statistics, and ignores its arguments.
    pub fn start_publisher(
        config: StatsConfig,
        nic_directories: BTreeMap<String, PathBuf>,
    ) -> Self {
        RUNNING_STATS.get_or_init(|| Self::new(config, nic_directories)).clone()
    }

    /// Returns the statistics, if [`Self::start_publisher`] has been called.
    pub fn get_running() -> Option<&'static Self> {
        RUNNING_STATS.get()
    }

    /// Makes each later snapshot include the communicators of `source`.
    pub fn set_communicator_source(&self, source: &'static dyn CommunicatorSource) {
        self.shared_state.state.lock().communicator_source = Some(source);
    }

    fn new(config: StatsConfig, nic_directories: BTreeMap<String, PathBuf>) -> Self {
        let publish_state = PublishState {
            requested_count: 0,
            published_count: 0,
            is_responsive: false,
            process_state: ProcessState::Running,
            error: None,
            communicator_source: None,
        };
        let shared_state =
            Arc::new(SharedState { state: publish_state.into(), state_condvar: Condvar::new() });
        let stats = Self { links: LinkRegistry::default(), shared_state };
        if config.is_enabled {
            stats.spawn_publisher(config, nic_directories);
            stats.publish_snapshot_now();
        }
        stats
    }

    fn spawn_publisher(&self, config: StatsConfig, nic_directories: BTreeMap<String, PathBuf>) {
        let mut publisher = Publisher {
            start_unix_time: get_unix_time(),
            config,
            process: ProcessInfo::get_current(),
            links: self.links.clone(),
            nic_counters: NicCounters::new(nic_directories),
            file: None,
            namespace: None,
        };
        let shared_state = self.shared_state.clone();
        let run_iteration = move || {
            let request = shared_state.wait_for_request();
            publisher.publish_snapshot(&request);
            shared_state.complete_request(&request);
        };
        match thread::spawn_loop("rustnet-stats", run_iteration) {
            Ok(()) => self.shared_state.state.lock().is_responsive = true,
            Err(error) => {
                tracing::warn!(
                    "`rustnet top` will not show this job: cannot start a thread: {error}"
                )
            }
        }
    }

    /// The registry in which this process's connections count.
    pub fn links(&self) -> &LinkRegistry {
        &self.links
    }

    /// Requests a snapshot and waits up to 500 ms for it, since the process may end without notice.
    /// The caller must not be the connection worker, or hold a connection's lock.
    pub fn publish_snapshot_now(&self) {
        let mut publish_state = self.shared_state.state.lock();
        publish_state.requested_count += 1;
        let request_seq = publish_state.requested_count;
        self.shared_state.state_condvar.notify_all();
        if publish_state.is_responsive {
            let is_pending =
                |publish_state: &mut PublishState| publish_state.published_count < request_seq;
            let wait_result = self.shared_state.state_condvar.wait_while_for(
                &mut publish_state,
                is_pending,
                PUBLISH_TIMEOUT,
            );
            if wait_result.timed_out() {
                publish_state.is_responsive = false;
            }
        }
    }

    /// Publishes `error`, which a call returns to NCCL, unless it follows another within 10 s.
    pub fn record_error(&self, error: &Error) {
        let mut publish_state = self.shared_state.state.lock();
        if publish_state
            .error
            .as_ref()
            .is_none_or(|last_error| last_error.record_time.elapsed() > ERROR_BURST_PERIOD)
        {
            publish_state.error =
                Some(RecordedError { record_time: Instant::now(), error: error.clone() });
            drop(publish_state);
            self.publish_snapshot_now();
        }
    }

    /// Publishes the final snapshot, or removes the file after an exit with no error.
    pub fn publish_exit(&self) {
        self.shared_state.state.lock().process_state = ProcessState::Exited;
        self.publish_snapshot_now();
    }
}

impl SharedState {
    /// Waits for a request or for [`PUBLISH_INTERVAL`]. After the exit handler only a request ends
    /// the wait, since the process could terminate during a periodic write.
    fn wait_for_request(&self) -> PublishState {
        let mut publish_state = self.state.lock();
        let is_idle = |publish_state: &mut PublishState| {
            publish_state.published_count == publish_state.requested_count
        };
        self.state_condvar.wait_while_for(&mut publish_state, is_idle, PUBLISH_INTERVAL);
        self.state_condvar.wait_while(&mut publish_state, |publish_state| {
            is_idle(publish_state) && publish_state.process_state == ProcessState::Exited
        });
        publish_state.clone()
    }

    fn complete_request(&self, request: &PublishState) {
        let mut publish_state = self.state.lock();
        publish_state.published_count = request.requested_count;
        publish_state.is_responsive |=
            publish_state.published_count == publish_state.requested_count;
        self.state_condvar.notify_all();
    }
}

/// The state that only the publisher thread uses.
struct Publisher {
    start_unix_time: f64,
    config: StatsConfig,
    process: &'static ProcessInfo,
    links: LinkRegistry,
    nic_counters: NicCounters,
    /// Created on the publisher thread, because resolving the group can block on a name service.
    file: Option<SnapshotFile>,
    /// Read on the publisher thread too.
    namespace: Option<HostNamespace>,
}

impl Publisher {
    fn publish_snapshot(&mut self, request: &PublishState) {
        let is_clean_exit =
            request.process_state == ProcessState::Exited && request.error.is_none();
        if is_clean_exit && !self.config.keeps_after_exit {
            self.get_or_create_file().remove_file();
        } else if let Err(error) = self.write_snapshot(request) {
            tracing::warn!(
                "`rustnet top` will not show this job, which is otherwise unaffected: cannot \
                 write to {} (NCCL_RUSTNET_STATS_DIR): {error}",
                self.config.directory.display()
            );
        }
    }

    fn write_snapshot(&mut self, request: &PublishState) -> io::Result<()> {
        // This can block, so it precedes the snapshot's timestamp.
        self.get_or_create_file();
        let json = serde_json::to_vec(&self.build_snapshot(request))?;
        self.get_or_create_file().replace_content(&json)
    }

    fn get_or_create_file(&mut self) -> &mut SnapshotFile {
        self.file.get_or_insert_with(|| {
            let gid = self.config.group.as_deref().and_then(resolve_group);
            SnapshotFile::new(self.config.directory.clone(), &self.process.id, gid)
        })
    }

    fn build_snapshot(&mut self, request: &PublishState) -> Snapshot {
        let (mut links, max_sample_age) = self.links.collect_links();
        let communicators =
            request.communicator_source.map(|source| source.collect_states(&mut links));
        let sum_bytes = |direction| {
            links
                .iter()
                .filter(|link| link.key.direction == direction)
                .map(|link| link.byte_count)
                .sum()
        };
        let nic_names = links.iter().flat_map(|link| &link.key.nics).unique();
        Snapshot {
            format_version: FORMAT_VERSION,
            process: self.process.clone(),
            command: fs::read_to_string("/proc/self/comm").unwrap_or_default().trim().into(),
            namespace: self.namespace.get_or_insert_with(HostNamespace::read_current).clone(),
            state: request.process_state,
            error: request.error.as_ref().map(|recorded_error| recorded_error.error.to_string()),
            unix_time: get_unix_time(),
            start_unix_time: Some(self.start_unix_time),
            max_sample_age_seconds: max_sample_age.as_secs_f64(),
            sent_bytes: sum_bytes(Direction::Send),
            received_bytes: sum_bytes(Direction::Receive),
            nics: nic_names
                .map(|name| (name.clone(), self.nic_counters.read_counters(name)))
                .collect(),
            links,
            communicators: communicators.unwrap_or_default(),
        }
    }
}

/// Returns the GID for `group`, which is a number or a group's name.
fn resolve_group(group: &str) -> Option<u32> {
    let resolve_group_name = || Some(nix::unistd::Group::from_name(group).ok()??.gid.as_raw());
    let gid = group.parse().ok().filter(|gid| *gid != u32::MAX).or_else(resolve_group_name);
    if gid.is_none() {
        tracing::warn!(
            "only this user can read the job's metrics: NCCL_RUSTNET_STATS_GROUP={group} is not a \
             known group name. In a container, use the numeric GID"
        );
    }
    gid
}
