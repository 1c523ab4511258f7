//! A directory through which the ranks that start together on a host share one computed result.
//!
//! Only their user can write to it. The first rank to `flock` a file there computes the result and
//! writes it into the file. A file is valid only if it was written recently and during the reader's
//! lifetime, so nothing is inherited from an earlier job.

use std::fs::{self, DirBuilder, File, Metadata};
use std::hash::Hash;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};
use std::{env, io, thread};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::{compute_stable_hash, get_host_name};

/// The maximum time between the starts of two ranks that share a result.
const MAX_START_SKEW: Duration = Duration::from_secs(10);
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);
const MARKER_PREFIX: &str = "starting-";

/// An open shared directory.
pub struct SharedDirectory {
    path: PathBuf,
    /// Files that were modified before this time are stale.
    min_modified_time: SystemTime,
}

/// A newly computed result, and whether other ranks may use it.
pub enum Computed<T> {
    /// Stored for the other ranks.
    Shared(T),
    /// Not stored, so the next rank computes its own.
    Private(T),
}

impl<T> Computed<T> {
    /// Returns the result, shared or not.
    pub fn into_inner(self) -> T {
        let (Self::Shared(value) | Self::Private(value)) = self;
        value
    }
}

impl SharedDirectory {
    /// Opens or creates `$TMPDIR/rustnet-<purpose>-<uid>-<host hash>`. Returns `None` unless that
    /// is a directory that only this user can access.
    pub fn open_directory(purpose: &str) -> Option<Self> {
        let min_modified_time = SystemTime::now() - read_process_age()?.min(MAX_START_SKEW);
        let uid = rustix::process::geteuid().as_raw();
        // TMPDIR may be shared between hosts.
        let host_hash = format_hash(&get_host_name());
        let path = env::temp_dir().join(format!("rustnet-{purpose}-{uid}-{host_hash}"));
        _ = DirBuilder::new().mode(0o700).create(&path);
        let metadata = fs::symlink_metadata(&path).ok()?;
        let is_private = metadata.is_dir() && metadata.uid() == uid && metadata.mode() & 0o077 == 0;
        is_private.then_some(Self { path, min_modified_time })
    }

    /// Makes `name`, which must be valid in a file name, appear in [`Self::list_markers`].
    pub fn publish_marker(&self, name: &str) {
        _ = fs::write(self.path.join(format!("{MARKER_PREFIX}{name}")), name);
    }

    /// Returns the names that starting ranks have published, this rank's included.
    pub fn list_markers(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.filter(|entry| self.is_recently_modified(entry.metadata())).filter_map(|entry| {
            Some(entry.file_name().to_str()?.strip_prefix(MARKER_PREFIX)?.into())
        })
    }

    /// Returns the result that another rank stored for `key`, or else that of `compute_result`.
    /// Returns `None` if another rank is still computing it at `deadline`.
    pub fn get_or_compute_value<T: Serialize + DeserializeOwned>(
        &self,
        key: &impl Hash,
        deadline: Instant,
        compute_result: impl FnOnce() -> Computed<T>,
    ) -> Option<T> {
        let path = self.path.join(format_hash(key));
        let Ok(file) = File::options().append(true).create(true).open(&path) else {
            return Some(compute_result().into_inner());
        };
        // Any other error means a file system without locks, where ranks compute concurrently.
        while flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            if Instant::now() >= deadline {
                return None;
            }
            thread::sleep(LOCK_RETRY_DELAY);
        }
        let stored_json =
            fs::read(&path).ok().filter(|_| self.is_recently_modified(file.metadata()));
        let stored_result = stored_json.and_then(|json| serde_json::from_slice(&json).ok());
        let shared_result = stored_result.unwrap_or_else(|| {
            let computed_result = compute_result();
            if let Computed::Shared(computed_value) = &computed_result
                && let Ok(json) = serde_json::to_vec(computed_value)
            {
                _ = fs::write(&path, json);
            }
            computed_result.into_inner()
        });
        // Closing would not release the lock while a forked child also has the file open.
        _ = flock(&file, FlockOperation::Unlock);
        Some(shared_result)
    }

    fn is_recently_modified(&self, metadata: io::Result<Metadata>) -> bool {
        let modified_time = metadata.and_then(|metadata| metadata.modified());
        modified_time.is_ok_and(|modified_time| {
            (self.min_modified_time..=SystemTime::now()).contains(&modified_time)
        })
    }
}

fn format_hash(value: &(impl Hash + ?Sized)) -> String {
    format!("{:016x}", compute_stable_hash(value))
}

/// Rounded down, so that no file from before the process started is taken as fresh.
fn read_process_age() -> Option<Duration> {
    let stat_text = fs::read_to_string("/proc/self/stat").ok()?;
    // `starttime` is the twentieth field after `comm`, which may contain any character.
    let start_ticks: u64 =
        stat_text.rsplit(')').next()?.split_whitespace().nth(19)?.parse().ok()?;
    let start_time =
        Duration::from_millis((start_ticks + 1) * 1000 / rustix::param::clock_ticks_per_second());
    Some(Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?.saturating_sub(start_time))
}
