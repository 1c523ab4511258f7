//! Reading the snapshots that other processes publish.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use super::directory;
use super::publisher::StatsConfig;
use super::snapshot::{FORMAT_VERSION, HostNamespace, ProcessState, Snapshot};
use crate::sys::get_host_name;

/// A process publishes each second, so one with an older snapshot is not being scheduled.
const MAX_RUNNING_AGE_SECONDS: f64 = 5.0;
/// With more files, many nodes share the directory, and a job's ranks would each read all of them.
const MAX_NODE_FILE_COUNT: usize = 256;
const MAX_NODE_FILE_BYTES: u64 = 8 << 20;

/// Whether the writer of `snapshot` runs on this node.
fn is_local(snapshot: &Snapshot, local_namespace: &HostNamespace) -> bool {
    snapshot.namespace.boot_id == local_namespace.boot_id
        || snapshot.process.host == get_host_name()
}

/// Detects that the writer of `snapshot`, which was read from `file`, is killed or stopped. The file
/// locks and the clock of another node cannot be checked here, so its snapshots keep their state.
pub fn infer_process_state(snapshot: &mut Snapshot, file: &File, local_namespace: &HostNamespace) {
    if snapshot.state == ProcessState::Running && is_local(snapshot, local_namespace) {
        if !directory::has_writer(file) {
            snapshot.state = ProcessState::Killed;
        } else if snapshot.age_seconds() > MAX_RUNNING_AGE_SECONDS {
            snapshot.state = ProcessState::Stopped;
        }
    }
}

/// Returns the readable snapshots of this user's processes on this node, without a previous run's.
pub fn read_node_snapshots(config: &StatsConfig) -> Vec<Snapshot> {
    let paths = directory::list_snapshots(&config.directory).unwrap_or_default();
    if !config.is_enabled || paths.len() > MAX_NODE_FILE_COUNT {
        return Vec::new();
    }
    let local_namespace = HostNamespace::read_current();
    let read_snapshot = |path: &PathBuf| {
        let file = directory::open_snapshot(path).ok()?;
        file.metadata().ok().filter(directory::is_owned_by_current_user)?;
        let mut bytes = Vec::new();
        (&*file).take(MAX_NODE_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        let mut snapshot: Snapshot = serde_json::from_slice(&bytes).ok()?;
        infer_process_state(&mut snapshot, &file, &local_namespace);
        (snapshot.format_version == FORMAT_VERSION && is_local(&snapshot, &local_namespace))
            .then_some(snapshot)
    };
    let snapshots = Vec::from_iter(paths.iter().filter_map(read_snapshot));
    snapshots
        .iter()
        .filter(|snapshot| !snapshot.is_from_previous_run(&snapshots))
        .cloned()
        .collect()
}
