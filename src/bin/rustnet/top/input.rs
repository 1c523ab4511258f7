//! Reading snapshots, from the directory where processes publish them or from saved files.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rustnet::stats::snapshot::{FORMAT_VERSION, HostNamespace, Snapshot};
use rustnet::stats::{directory, infer_process_state};
use serde::Deserialize;
use serde_json::Value;

const MAX_FILE_MIB: u64 = 256;
const MAX_FILE_BYTES: u64 = MAX_FILE_MIB << 20;

/// The result of [`load_snapshots`].
#[derive(Default)]
pub struct SnapshotSet {
    /// The newest snapshot of each process: the live ones by rank, and then the others.
    pub snapshots: Vec<Snapshot>,
    /// The files that were skipped in a directory, to which any user may have written.
    pub warnings: Vec<String>,
}

/// Whose files to read in a directory.
#[derive(Clone, Copy)]
pub enum OwnerFilter {
    AnyUser,
    CurrentUser,
}

impl OwnerFilter {
    fn accepts_path(self, path: &Path) -> bool {
        match self {
            Self::AnyUser => true,
            Self::CurrentUser => path
                .symlink_metadata()
                .is_ok_and(|metadata| directory::is_owned_by_current_user(&metadata)),
        }
    }
}

/// Reads each of `paths`, which is a directory of live snapshots or a saved file.
pub fn load_snapshots(paths: &[PathBuf], filter: OwnerFilter) -> Result<SnapshotSet> {
    let (mut snapshots, mut warnings) = (Vec::new(), Vec::new());
    for path in paths {
        let read_result = if path.is_dir() {
            read_directory(path, filter, &mut warnings)
        } else {
            File::open(path).map_err(Into::into).and_then(|file| parse_file(&file))
        };
        snapshots.extend(read_result.with_context(|| format!("cannot read {}", path.display()))?);
    }
    snapshots.sort_by(|a, b| b.unix_time.total_cmp(&a.unix_time));
    let (mut snapshots, terminated_snapshots): (Vec<_>, Vec<_>) = snapshots
        .into_iter()
        .unique_by(|snapshot| snapshot.process.id.clone())
        .partition(|snapshot| snapshot.state.is_alive());
    snapshots
        .sort_by_key(|Snapshot { process, .. }| (process.rank, process.host.clone(), process.pid));
    snapshots.extend(terminated_snapshots);
    Ok(SnapshotSet { snapshots, warnings })
}

/// Returns the live processes, or all if none is alive, so that an earlier job's faults are not
/// attributed to this one. `snapshots` must be in the order of [`SnapshotSet::snapshots`].
pub fn select_current_snapshots(snapshots: &[Snapshot]) -> &[Snapshot] {
    match snapshots.partition_point(|snapshot| snapshot.state.is_alive()) {
        0 => snapshots,
        alive_count => &snapshots[..alive_count],
    }
}

fn read_directory(
    path: &Path,
    filter: OwnerFilter,
    warnings: &mut Vec<String>,
) -> Result<Vec<Snapshot>> {
    let local_namespace = HostNamespace::read_current();
    let (mut snapshots, mut denied_count) = (Vec::new(), 0);
    for file_path in
        directory::list_snapshots(path)?.iter().filter(|file_path| filter.accepts_path(file_path))
    {
        let read_result = match directory::open_snapshot(file_path) {
            Ok(file) => read_live_snapshots(&file, &local_namespace),
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                denied_count += 1;
                continue;
            }
            Err(error) => Err(error.into()),
        };
        match read_result {
            Ok(parsed_snapshots) => snapshots.extend(parsed_snapshots),
            Err(error) => warnings.push(format!("skipped {}: {error:#}", file_path.display())),
        }
    }
    let is_json =
        |entry: fs::DirEntry| entry.path().extension().is_some_and(|extension| extension == "json");
    if directory::list_snapshots(path)?.is_empty() && fs::read_dir(path)?.flatten().any(is_json) {
        warnings.push(format!("to read saved files, name them: {}", path.join("*.json").display()));
    }
    if denied_count > 0 {
        warnings.push(format!(
            "{denied_count} of the snapshots in {} belong to other users. A job shares its \
             snapshots through NCCL_RUSTNET_STATS_GROUP",
            path.display()
        ));
    }
    Ok(snapshots)
}

/// Parses a published file, and detects a killed or stopped writer.
fn read_live_snapshots(file: &File, local_namespace: &HostNamespace) -> Result<Vec<Snapshot>> {
    let mut snapshots = parse_file(file)?;
    for snapshot in &mut snapshots {
        infer_process_state(snapshot, file, local_namespace);
    }
    Ok(snapshots)
}

/// Parses a concatenation of snapshots and outputs of `--json`.
fn parse_file(file: &File) -> Result<Vec<Snapshot>> {
    let mut bytes = Vec::new();
    let byte_count = file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    ensure!((byte_count as u64) < MAX_FILE_BYTES, "the file is larger than {MAX_FILE_MIB} MiB");
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!text.trim().is_empty(), "the file is empty");
    let mut snapshots = Vec::new();
    for document in serde_json::Deserializer::from_str(&text).into_iter::<Value>() {
        let document =
            document.context("invalid JSON, expected the output of `rustnet top --json`")?;
        let entries = match document.get("processes").unwrap_or(&document).as_array() {
            Some(entries) => entries,
            None => slice::from_ref(&document),
        };
        for entry in entries {
            match entry.get("format") {
                Some(format_version) if *format_version == FORMAT_VERSION => {}
                Some(format_version) => {
                    bail!(
                        "the file has format {format_version}, and this rustnet reads {FORMAT_VERSION}"
                    )
                }
                None => bail!("neither a snapshot nor the output of `rustnet top --json`"),
            }
            let snapshot = Snapshot::deserialize(entry)
                .with_context(|| format!("process {} is malformed", snapshots.len() + 1))?;
            snapshots.push(snapshot);
        }
    }
    Ok(snapshots)
}
