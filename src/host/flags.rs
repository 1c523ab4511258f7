//! Host-wide flags: shared locks on single bytes of the directory `/dev/shm`.
//!
//! Nothing is written, and a flag is cleared when its process exits. Without `/dev/shm`, a process
//! sees only its own flags.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::sys::process::CloseOnFork;
use crate::sys::range_lock;

/// The first offset of the tuner's flags, which occupy 62 bits.
pub const TUNER_BASE_OFFSET: i64 = 0;
/// The first offset of the GPUDirect flags, which occupy 61 bits.
pub const GPUDIRECT_BASE_OFFSET: i64 = 1 << 62;

// Both are global because a flag belongs to the process: on a second file description, this
// process's flags would appear to be another's.
static LOCK_FILE: LazyLock<Option<CloseOnFork<File>>> =
    LazyLock::new(|| File::open("/dev/shm").ok().map(CloseOnFork::new));
/// The offsets that this process has set. The kernel reports only the locks of other processes.
static LOCAL_FLAGS: Mutex<BTreeSet<i64>> = Mutex::new(BTreeSet::new());

/// Sets this process's flag at `offset`. Returns false if it was set already.
pub fn set_flag(offset: i64) -> bool {
    let mut local_flags = LOCAL_FLAGS.lock();
    let is_new = local_flags.insert(offset);
    if is_new && let Some(file) = &*LOCK_FILE {
        _ = range_lock::lock_shared(file, offset..offset + 1);
    }
    is_new
}

/// Clears this process's flag at `offset`.
pub fn clear_flag(offset: i64) {
    let mut local_flags = LOCAL_FLAGS.lock();
    if local_flags.remove(&offset)
        && let Some(file) = &*LOCK_FILE
    {
        _ = range_lock::unlock_range(file, offset..offset + 1);
    }
}

/// Whether any process of the host, this one included, has set the flag at `offset`.
pub fn is_flag_set(offset: i64) -> bool {
    let is_set_locally = LOCAL_FLAGS.lock().contains(&offset);
    is_set_locally || is_any_set_by_other_process(offset..offset + 1)
}

/// Whether another process has set a flag at any of `offsets`.
pub fn is_any_set_by_other_process(offsets: Range<i64>) -> bool {
    let Some(file) = &*LOCK_FILE else { return false };
    range_lock::is_locked_by_other(file, offsets).unwrap_or(false)
}
