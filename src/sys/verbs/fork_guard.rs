//! Keeps the plugin's uverbs mappings out of forked children.
//!
//! Providers map doorbells and queues from `cmd_fd`. An inherited mapping holds that file open, and
//! with it every QP and MR of a parent that has died. So they get `MADV_DONTFORK`.
//!
//! No verb returns their addresses, and `/proc/self/maps` does not say which context a mapping
//! belongs to. The plugin's are those that appear between a scan before its verbs and one after
//! them. A scan is linear in the number of mappings, so scans have a CPU budget. When it is spent,
//! one batch covers many verbs, and a background thread makes its closing scan.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{fs, ptr, thread};

use once_cell::sync::OnceCell;
use parking_lot::{Condvar, Mutex};
use rustix::time::{ClockId, clock_gettime};

use crate::sys::process;

/// Scans take at most one part in this many of the elapsed time, after an initial burst.
const SCAN_TIME_DIVISOR: u32 = 50;
/// Verbs wait for a scan, so a burst adds up to this much to a failover at each end.
const MAX_SCAN_BURST: Duration = Duration::from_millis(50);
const RETRY_DELAY: Duration = Duration::from_millis(10);

static GUARD_STATE: Mutex<State> = Mutex::new(State {
    batch: None,
    active_call_count: 0,
    marked_mappings: Vec::new(),
    budget_refill_time: None,
});
static DEFERRED_BATCH_CONDVAR: Condvar = Condvar::new();

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Mapping {
    start_address: usize,
    len: usize,
    file_offset: usize,
}

/// The verbs calls between two scans.
struct Batch {
    baseline_mappings: HashSet<Mapping>,
    /// Growth of the address space during those calls: an upper bound on what they mapped.
    grown_bytes: usize,
    has_unmapped: bool,
}

struct State {
    batch: Option<Batch>,
    active_call_count: usize,
    marked_mappings: Vec<Mapping>,
    /// When the scan budget will be full again.
    budget_refill_time: Option<Instant>,
}

/// Runs a verb that may map `cmd_fd`, and excludes its mappings from forked children.
pub(super) fn track_mapping<T>(call_verb: impl FnOnce() -> T) -> T {
    static THREAD_SPAWN_ONCE: Once = Once::new();
    // Without the thread, a deferred batch is closed by a later verb.
    THREAD_SPAWN_ONCE.call_once(|| {
        _ = thread::Builder::new().name("rustnet-fork".into()).spawn(close_deferred_batches);
    });
    {
        let mut guard_state = GUARD_STATE.lock();
        guard_state.open_batch();
        guard_state.active_call_count += 1;
    }
    let initial_bytes = read_address_space_bytes();
    let verb_result = call_verb();
    let address_space_sizes = initial_bytes.zip(read_address_space_bytes());
    let grown_bytes =
        address_space_sizes.map_or(0, |(old_bytes, new_bytes)| new_bytes.saturating_sub(old_bytes));
    finish_call(|batch| batch.grown_bytes += grown_bytes);
    verb_result
}

/// Runs a verb that may unmap `cmd_fd`. No batch closes meanwhile: an address from its scan could
/// be reused for the job's own memory before `madvise`, and a child would then lack that memory.
pub(super) fn track_unmapping<T>(call_verb: impl FnOnce() -> T) -> T {
    GUARD_STATE.lock().active_call_count += 1;
    let verb_result = call_verb();
    finish_call(|batch| batch.has_unmapped = true);
    verb_result
}

fn finish_call(update_batch: impl FnOnce(&mut Batch)) {
    let mut guard_state = GUARD_STATE.lock();
    guard_state.active_call_count -= 1;
    if let Some(batch) = &mut guard_state.batch {
        update_batch(batch);
    }
    if guard_state.try_close_batch().is_some() {
        DEFERRED_BATCH_CONDVAR.notify_one();
    }
}

fn close_deferred_batches() {
    loop {
        let mut guard_state = GUARD_STATE.lock();
        let Some(delay) = guard_state.try_close_batch() else {
            DEFERRED_BATCH_CONDVAR.wait(&mut guard_state);
            continue;
        };
        drop(guard_state);
        thread::sleep(delay);
    }
}

impl State {
    fn open_batch(&mut self) {
        if self.batch.is_none() {
            self.charge_budget(|guard_state| {
                let baseline_mappings = read_uverbs_mappings();
                guard_state.marked_mappings.retain(|mapping| baseline_mappings.contains(mapping));
                guard_state.batch =
                    Some(Batch { baseline_mappings, grown_bytes: 0, has_unmapped: false });
            });
        }
    }

    /// Returns the time to wait if a batch has to stay open.
    fn try_close_batch(&mut self) -> Option<Duration> {
        self.batch.as_ref()?;
        let time_to_refill = self.budget_refill_time?.saturating_duration_since(Instant::now());
        let delay = time_to_refill.saturating_sub(MAX_SCAN_BURST * SCAN_TIME_DIVISOR);
        if self.active_call_count > 0 || !delay.is_zero() {
            return Some(delay.max(RETRY_DELAY));
        }
        let batch = self.batch.take()?;
        self.charge_budget(|guard_state| guard_state.mark_new_mappings(&batch));
        None
    }

    fn mark_new_mappings(&mut self, batch: &Batch) {
        let current_mappings = read_uverbs_mappings();
        self.marked_mappings.retain(|mapping| current_mappings.contains(mapping));
        let added_mappings: Vec<_> =
            current_mappings.difference(&batch.baseline_mappings).copied().collect();
        let added_bytes: usize = added_mappings.iter().map(|mapping| mapping.len).sum();
        if added_bytes > batch.grown_bytes && has_foreign_context() {
            tracing::debug!(
                added_bytes,
                batch.grown_bytes,
                "another libibverbs user may own new uverbs mappings; skipping MADV_DONTFORK"
            );
            return;
        }
        // A new queue can have the address and file offset of one that was destroyed.
        let first_index = if batch.has_unmapped { 0 } else { self.marked_mappings.len() };
        self.marked_mappings.extend(added_mappings);
        for mapping in &self.marked_mappings[first_index..] {
            let start_address = ptr::without_provenance_mut(mapping.start_address);
            // SAFETY: the advice changes no memory of this process. The range is a uverbs mapping,
            // and the plugin unmaps none while the lock is held and no call is active.
            unsafe { libc::madvise(start_address, mapping.len, libc::MADV_DONTFORK) };
        }
    }

    fn charge_budget(&mut self, scan_mappings: impl FnOnce(&mut Self)) {
        let get_cpu_time =
            || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let (now, initial_cpu_time) = (Instant::now(), get_cpu_time());
        scan_mappings(self);
        let scan_duration = get_cpu_time().saturating_sub(initial_cpu_time) * SCAN_TIME_DIVISOR;
        self.budget_refill_time = Some(
            self.budget_refill_time.map_or(now, |refill_time| refill_time.max(now)) + scan_duration,
        );
    }
}

fn is_uverbs_device(path: &Path) -> bool {
    let path_bytes = path.as_os_str().as_encoded_bytes();
    let digit_count = path_bytes.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    digit_count > 0 && path_bytes[..path_bytes.len() - digit_count].ends_with(b"/infiniband/uverbs")
}

/// Empty if `/proc` is not mounted.
fn read_uverbs_mappings() -> HashSet<Mapping> {
    let parse_hex = |text| usize::from_str_radix(text, 16).ok();
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8(maps)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
    let lines = maps.lines().filter(|line| is_uverbs_device(Path::new(line)));
    let mappings = lines.filter_map(|line| {
        let mut fields = line.split(' ');
        let (start_address, end_address) = fields.next()?.split_once('-')?;
        let (start_address, end_address) = (parse_hex(start_address)?, parse_hex(end_address)?);
        Some(Mapping {
            start_address,
            len: end_address.checked_sub(start_address)?,
            file_offset: parse_hex(fields.nth(1)?)?,
        })
    });
    mappings.collect()
}

/// Takes constant time, unlike a scan.
fn read_address_space_bytes() -> Option<usize> {
    // An open costs several times more than a read, and a failover makes four reads for each QP.
    static STATM_FILE: OnceCell<File> = OnceCell::new();
    let statm_file = STATM_FILE.get_or_try_init(|| File::open("/proc/self/statm")).ok()?;
    let mut buffer = [0; 32];
    let read_bytes = statm_file.read_at(&mut buffer, 0).ok()?;
    let statm = str::from_utf8(&buffer[..read_bytes]).ok()?;
    let page_count: usize = statm.split(' ').next()?.parse().ok()?;
    Some(page_count * rustix::param::page_size())
}

/// Whether other code in this process, such as NCCL's GIN or UCX, has a uverbs device open.
fn has_foreign_context() -> bool {
    let Ok(entries) = fs::read_dir("/proc/self/fd") else { return true };
    entries.flatten().any(|entry| {
        let descriptor = entry.file_name().to_str().and_then(|name| name.parse().ok());
        !descriptor.is_some_and(process::is_closed_on_fork)
            && fs::read_link(entry.path()).is_ok_and(|target| is_uverbs_device(&target))
    })
}
