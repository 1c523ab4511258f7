//! The directory of snapshots, which other users and other containers may share.
//!
//! Its content is untrusted. A snapshot is written to a temporary file with a random name, and then
//! renamed atomically. The writer holds a `flock` on it, which shows across PID namespaces that the
//! writer is alive.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Resource, geteuid, getrlimit};

use crate::sys::process::CloseOnFork;

const FILE_PREFIX: &str = "rustnet-";
const FILE_SUFFIX: &str = ".json";
/// The number of hexadecimal digits in a process id.
const ID_LEN: usize = 16;
/// A temporary file has this many random letters or digits instead of [`FILE_SUFFIX`].
const TEMP_SUFFIX_LEN: usize = 6;

/// Limits on the files of each user's terminated processes. NCCL needs space in `/dev/shm` too.
const MAX_STALE_FILES: usize = 64;
const MAX_STALE_BYTES: u64 = 8 << 20;
const MAX_STALE_AGE: Duration = Duration::from_secs(24 * 3600);
/// A younger temporary file may belong to a writer that has not yet locked it.
const MIN_STALE_TEMP_FILE_AGE: Duration = Duration::from_secs(60);

/// This process's snapshot file.
pub(super) struct SnapshotFile {
    directory: PathBuf,
    stem: String,
    gid: Option<u32>,
    locked_file: Option<CloseOnFork<File>>,
}

impl SnapshotFile {
    /// Creates no file yet. The group `gid`, if any, may read each snapshot.
    pub fn new(directory: PathBuf, process_id: &str, gid: Option<u32>) -> Self {
        Self { directory, stem: format!("{FILE_PREFIX}{process_id}"), gid, locked_file: None }
    }

    fn path(&self) -> PathBuf {
        self.directory.join(format!("{}{FILE_SUFFIX}", self.stem))
    }

    /// Replaces the snapshot with `content`. On failure it removes the previous snapshot, since an
    /// outdated one would make the process appear stopped.
    pub fn replace_content(&mut self, content: &[u8]) -> io::Result<()> {
        let file = self.write_file(content).inspect_err(|_| self.remove_file())?;
        if self.locked_file.replace(file).is_none() {
            remove_stale_files(&self.directory);
        }
        Ok(())
    }

    /// Deletes the snapshot, if one was written.
    pub fn remove_file(&mut self) {
        if self.locked_file.is_some() {
            _ = fs::remove_file(self.path());
            self.locked_file = None;
        }
    }

    fn write_file(&self, content: &[u8]) -> io::Result<CloseOnFork<File>> {
        // Exceeding RLIMIT_FSIZE would terminate the job with SIGXFSZ.
        if getrlimit(Resource::Fsize)
            .current
            .is_some_and(|limit_bytes| content.len() as u64 > limit_bytes)
        {
            return Err(io::Error::other("the snapshot exceeds RLIMIT_FSIZE (`ulimit -f`)"));
        }
        self.prepare_directory()?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(&self.stem).rand_bytes(TEMP_SUFFIX_LEN);
        // `tempfile_in` would put the random name in its error, and defeat the log's deduplication.
        let create_file = |path: &Path| {
            File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
        };
        let (file, temp_path) = builder.make_in(&self.directory, create_file)?.into_parts();
        let mut file = CloseOnFork::new(file);
        file.try_lock()?;
        if self.share_with_group(&file) {
            // A default ACL of the directory would give access to others besides the group.
            _ = rustix::fs::fremovexattr(&*file, "system.posix_acl_access");
            file.set_permissions(Permissions::from_mode(0o640))?;
        }
        file.write_all(content)?;
        temp_path.persist(self.path())?;
        Ok(file)
    }

    fn prepare_directory(&self) -> io::Result<()> {
        match fs::symlink_metadata(&self.directory) {
            Ok(metadata)
                if metadata.is_symlink()
                    && metadata.uid() != 0
                    && !is_owned_by_current_user(&metadata) =>
            {
                Err(io::Error::other("the directory is another user's symbolic link"))
            }
            Ok(_) => Ok(()),
            Err(_) => self.create_directory(),
        }
    }

    /// File names are not secret, and the group needs search permission whatever the umask.
    fn create_directory(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o755).create(&self.directory)?;
        if self.gid.is_some() {
            let flags = libc::O_NOFOLLOW | libc::O_DIRECTORY;
            let directory = File::options().read(true).custom_flags(flags).open(&self.directory)?;
            _ = directory
                .set_permissions(Permissions::from_mode(directory.metadata()?.mode() | 0o055));
        }
        Ok(())
    }

    fn share_with_group(&self, file: &File) -> bool {
        let Some(gid) = self.gid else { return false };
        let log_error = |error: &io::Error| {
            tracing::warn!(
                "only this user can read the job's metrics: fchown to GID {gid} \
                 (NCCL_RUSTNET_STATS_GROUP) failed: {error}. The job must be a member of that group"
            )
        };
        fchown(file, None, Some(gid)).inspect_err(log_error).is_ok()
    }
}

/// Whether the file's owner is this process's effective user.
pub fn is_owned_by_current_user(metadata: &Metadata) -> bool {
    metadata.uid() == geteuid().as_raw()
}

/// Whether `name` is that of a snapshot or of its temporary file.
fn is_snapshot_file_name(name: &str) -> bool {
    let id_and_suffix = name
        .strip_prefix(FILE_PREFIX)
        .and_then(|unprefixed_name| unprefixed_name.split_at_checked(ID_LEN));
    let Some((process_id, suffix)) = id_and_suffix else { return false };
    let is_temp_suffix =
        suffix.len() == TEMP_SUFFIX_LEN && suffix.bytes().all(|byte| byte.is_ascii_alphanumeric());
    process_id.bytes().all(|byte| byte.is_ascii_hexdigit())
        && (suffix == FILE_SUFFIX || is_temp_suffix)
}

/// Lists the snapshots and their temporary files in `directory`.
fn list_entries(directory: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    let is_match =
        |entry: &fs::DirEntry| entry.file_name().to_str().is_some_and(is_snapshot_file_name);
    Ok(fs::read_dir(directory)?.flatten().filter(is_match).map(|entry| entry.path()))
}

fn is_temp_file(path: &Path) -> bool {
    path.extension().is_none()
}

/// Lists the snapshot files in `directory`, by name alone.
pub fn list_snapshots(directory: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(list_entries(directory)?.filter(|path| !is_temp_file(path)).collect())
}

/// Opens a listed file for reading. If a symbolic link or a FIFO has replaced it, this fails
/// without following the link or blocking.
pub fn open_snapshot(path: &Path) -> io::Result<CloseOnFork<File>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = CloseOnFork::new(File::options().read(true).custom_flags(flags).open(path)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a regular file")) }
}

/// Whether the snapshot's writer is alive. A writer unlocks a file only after replacing it, so an
/// unlinked file counts too.
pub fn has_writer(file: &File) -> bool {
    file.try_lock_shared().is_err() || file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
}

/// A file of the current user that has no writer. Sorting puts the newest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StaleFile {
    age: Duration,
    size_bytes: u64,
    path: PathBuf,
}

impl StaleFile {
    fn from_path(path: PathBuf) -> Option<Self> {
        let metadata = fs::symlink_metadata(&path).ok().filter(is_owned_by_current_user)?;
        let age = metadata.modified().ok()?.elapsed().unwrap_or_default();
        let is_new_temp_file = is_temp_file(&path) && age <= MIN_STALE_TEMP_FILE_AGE;
        if is_new_temp_file || has_writer(&*open_snapshot(&path).ok()?) {
            return None;
        }
        Some(Self { age, size_bytes: metadata.len(), path })
    }
}

/// Removes the files of this user's terminated processes, except for the newest snapshots.
fn remove_stale_files(directory: &Path) {
    let paths = list_entries(directory).into_iter().flatten();
    let mut stale_files = Vec::from_iter(paths.filter_map(StaleFile::from_path));
    stale_files.sort();
    let mut total_bytes = 0;
    for (index, file) in stale_files.into_iter().enumerate() {
        total_bytes += file.size_bytes;
        if is_temp_file(&file.path)
            || index >= MAX_STALE_FILES
            || total_bytes > MAX_STALE_BYTES
            || file.age > MAX_STALE_AGE
        {
            _ = fs::remove_file(file.path);
        }
    }
}
