//! Emulates an application thread that holds the context's lock while it waits for a kernel, as in
//! `cudaFree`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::{Status, forbidden_calls};

/// Copies and allocations wait on an H100. The calls that export memory are assumed to.
const BLOCKING_CALL_PREFIXES: [&str; 8] = [
    "cuStream",
    "cuMemcpy",
    "cuMemAlloc",
    "cuMemCreate",
    "cuIpc",
    "cuMemExport",
    "cuMemRetain",
    "cuMemGetAddressRange",
];

static IS_BLOCKED: AtomicBool = AtomicBool::new(false);
static BLOCKED_CALL_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Delays the plugin's call `name` while the context is blocked. Tests and the mock NIC are exempt.
pub fn wait_until_unblocked(name: &str) {
    if IS_BLOCKED.load(SeqCst)
        && BLOCKING_CALL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        && forbidden_calls::is_called_by_plugin()
    {
        BLOCKED_CALL_COUNT.fetch_add(1, SeqCst);
        while IS_BLOCKED.load(SeqCst) {
            thread::sleep(Duration::from_millis(1));
        }
        BLOCKED_CALL_COUNT.fetch_sub(1, SeqCst);
    }
}

#[unsafe(no_mangle)]
extern "C" fn mockSetContextBlocked(is_blocked: usize) -> Status {
    IS_BLOCKED.store(is_blocked != 0, SeqCst);
    0
}

#[unsafe(no_mangle)]
extern "C" fn mockGetBlockedCallCount(call_count: &mut usize) -> Status {
    *call_count = BLOCKED_CALL_COUNT.load(SeqCst);
    0
}
