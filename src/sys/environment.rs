//! Changes the environment while other threads read and write it.
//!
//! Only glibc's own functions take the lock that orders writers, so they make every change. But
//! `getenv` takes no lock, and two of their operations can break a concurrent call of it: adding a
//! variable frees the old `environ` array (before glibc 2.41), and removing one shifts the later
//! entries. So [`set_variables`] first publishes an array in which neither is necessary.

use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;
use std::{env, iter, ptr, thread};

use itertools::Itertools;
use parking_lot::Mutex;

/// A `NAME=value` string. glibc never frees one.
type Entry = *mut c_char;

unsafe extern "C" {
    static environ: AtomicPtr<Entry>;
}

/// The array counts as stable when this many consecutive samples have its address and length.
const STABLE_SAMPLE_COUNT: usize = 8;
const MAX_SAMPLE_COUNT: usize = 64;
const SAMPLE_INTERVAL: Duration = Duration::from_micros(100);

/// Sets, or with `None` removes, variables. A name or value that `setenv` rejects is skipped.
///
/// No concurrent `setenv` can discard these changes. If another thread keeps adding or removing
/// variables, they are plain `setenv` and `unsetenv` calls: that thread has made `getenv` unsafe
/// already, and replacing the array could discard its updates.
pub fn set_variables(changes: &[(&str, Option<&str>)]) {
    static WRITER_LOCK: Mutex<()> = Mutex::new(());
    let is_valid = |(name, value): &(&str, Option<&str>)| {
        !name.is_empty()
            && !name.contains(['=', '\0'])
            && !value.is_some_and(|value| value.contains('\0'))
    };
    let changes: Vec<_> = changes.iter().copied().filter(is_valid).collect();
    let _writer_guard = WRITER_LOCK.lock();
    // No entry is dereferenced before the array is stable, so `getenv` cannot be used here.
    if !changes.is_empty()
        && let Some(snapshot) = wait_for_stable_array()
    {
        replace_array(&snapshot, &changes);
    }
    for (name, value) in changes {
        // SAFETY: `setenv` overwrites one pointer of the prepared array, and `unsetenv` truncates
        // it. The array is unprepared only if another thread is making these same calls.
        unsafe {
            match value {
                Some(value) => env::set_var(name, value),
                None => env::remove_var(name),
            }
        }
    }
}

/// The address and the entries of an `environ` array.
struct Snapshot {
    environ_array: *mut Entry,
    entries: Vec<Entry>,
}

impl Snapshot {
    /// The entries are meaningless if a concurrent `setenv` has freed the array meanwhile.
    fn capture_environment() -> Self {
        wait_for_writers();
        let environ_array = get_environ().load(Ordering::Acquire);
        Self { environ_array, entries: read_entries(environ_array) }
    }
}

fn get_environ() -> &'static AtomicPtr<Entry> {
    // SAFETY: libc defines `environ` as a pointer, which has the layout of `AtomicPtr`.
    unsafe { &environ }
}

/// Returns when any `setenv` or `unsetenv` in progress has, by taking glibc's lock.
fn wait_for_writers() {
    // SAFETY: the argument is a C string. No variable has this name, so nothing is modified.
    unsafe { libc::unsetenv(c"rustnet environ barrier".as_ptr()) };
}

fn read_entries(environ_array: *mut Entry) -> Vec<Entry> {
    if environ_array.is_null() {
        return Vec::new();
    }
    // SAFETY: the array is null-terminated, and is read as `getenv` reads it.
    let read_entry =
        |index| unsafe { AtomicPtr::from_ptr(environ_array.add(index)).load(Ordering::Acquire) };
    (0..).map(read_entry).take_while(|entry| !entry.is_null()).collect()
}

/// Returns `None` if another thread keeps adding or removing variables.
fn wait_for_stable_array() -> Option<Snapshot> {
    let (mut previous_snapshot, mut stable_count) = (Snapshot::capture_environment(), 0);
    for _ in 0..MAX_SAMPLE_COUNT {
        thread::sleep(SAMPLE_INTERVAL);
        let current_snapshot = Snapshot::capture_environment();
        let is_unchanged = current_snapshot.environ_array == previous_snapshot.environ_array
            && current_snapshot.entries.len() == previous_snapshot.entries.len();
        stable_count = if is_unchanged { stable_count + 1 } else { 0 };
        if stable_count == STABLE_SAMPLE_COUNT {
            // The later sample shows that the array was not freed while this one was read.
            return Some(previous_snapshot);
        }
        previous_snapshot = current_snapshot;
    }
    None
}

/// Publishes a copy of `snapshot` that ends with the variables to remove and those to add, if any.
fn replace_array(snapshot: &Snapshot, changes: &[(&str, Option<&str>)]) {
    // SAFETY: the entries of a stable snapshot are C strings.
    let has_name = |entry: Entry, name: &str| unsafe { get_name(entry) == name.as_bytes() };
    let is_removed = |&entry: &Entry| {
        changes.iter().any(|(name, value)| value.is_none() && has_name(entry, name))
    };
    let (removed_entries, kept_entries): (Vec<_>, Vec<_>) =
        snapshot.entries.iter().copied().partition(is_removed);
    let added_entries = changes
        .iter()
        .filter(|(name, _)| !snapshot.entries.iter().any(|&entry| has_name(entry, name)))
        .unique_by(|(name, _)| name)
        .filter_map(|(name, value)| CString::new(format!("{name}={}", (*value)?)).ok())
        .map(CString::into_raw)
        .collect_vec();
    if added_entries.is_empty() && removed_entries.is_empty() {
        return;
    }
    // A `setenv` that has counted the old entries copies that many from the new array. So the old
    // entries all come first.
    let entries = kept_entries
        .into_iter()
        .chain(removed_entries)
        .chain(added_entries)
        .chain(iter::once(ptr::null_mut()));
    // Never freed: `getenv` may be reading it at any time, and glibc frees only its own arrays.
    let new_array = entries.collect::<Vec<_>>().leak().as_mut_ptr();

    let latest_snapshot = Snapshot::capture_environment();
    if latest_snapshot.environ_array != snapshot.environ_array
        || latest_snapshot.entries.len() != snapshot.entries.len()
    {
        return;
    }
    let ordering = Ordering::AcqRel;
    if get_environ()
        .compare_exchange(latest_snapshot.environ_array, new_array, ordering, Ordering::Acquire)
        .is_ok()
    {
        replay_late_writes(snapshot, new_array);
    }
}

/// Repeats what other threads wrote to the old array between `snapshot` and its replacement.
fn replay_late_writes(snapshot: &Snapshot, new_array: *mut Entry) {
    wait_for_writers();
    let old_entries = read_entries(snapshot.environ_array);
    let current_snapshot = Snapshot::capture_environment();
    if current_snapshot.environ_array != new_array || old_entries == snapshot.entries {
        // In the first case glibc has reallocated the old array, and `old_entries` is invalid.
        return;
    }
    // SAFETY: neither array was freed, so every entry is a C string, and glibc never frees one.
    // `putenv` and `unsetenv` repeat calls that another thread has just made.
    unsafe {
        let find_entry = |entries: &[Entry], name: &[u8]| {
            entries.iter().copied().find(|&entry| get_name(entry) == name)
        };
        let late_writes = old_entries.iter().filter(|entry| !snapshot.entries.contains(entry));
        let overwritten_entries =
            snapshot.entries.iter().filter(|entry| !old_entries.contains(entry));
        for name in late_writes.chain(overwritten_entries).map(|&entry| get_name(entry)) {
            // A write to the new array is later still, and takes precedence.
            if find_entry(&read_entries(new_array), name) == find_entry(&snapshot.entries, name) {
                match find_entry(&old_entries, name) {
                    Some(entry) => _ = libc::putenv(entry),
                    None => _ = CString::new(name).map(|name| libc::unsetenv(name.as_ptr())),
                }
            }
        }
    }
}

/// # Safety
/// `entry` must be a C string that outlives the result.
unsafe fn get_name<'a>(entry: Entry) -> &'a [u8] {
    // SAFETY: the caller guarantees that `entry` is a C string.
    let text = unsafe { CStr::from_ptr(entry) }.to_bytes();
    text.split(|&byte| byte == b'=').next().unwrap_or(text)
}
