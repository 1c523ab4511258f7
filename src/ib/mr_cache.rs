//! The reference-counted cache of an HCA's memory regions (MRs).

use std::collections::BTreeMap;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::gpu_memory::ValidatedRange;
use crate::sys::address_range::AddressRange;
use crate::sys::verbs::{AccessFlags, MemoryRegion};

/// A lookup examines this many entries at or below its address, which bounds the cost of a miss.
const MAX_LOOKUP_CANDIDATES: usize = 8;

/// A dma-buf file descriptor, and the buffer's offset in it in bytes.
pub type DmaBuf<'a> = (BorrowedFd<'a>, u64);

/// The live MRs of one protection domain.
#[derive(Default)]
pub(super) struct MrCache(Mutex<CacheEntries>);

#[derive(Default)]
struct CacheEntries {
    entries: BTreeMap<CacheKey, CacheEntry>,
    insert_count: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CacheKey {
    start_address: usize,
    /// Distinguishes MRs with the same start address.
    serial_number: u64,
}

struct CacheEntry {
    range: AddressRange,
    access_flags: AccessFlags,
    gpu_range: Option<ValidatedRange>,
    mr: Weak<CachedMr>,
}

/// A shared MR, which is deregistered when its last user drops it.
pub struct CachedMr {
    mr: MemoryRegion,
    key: CacheKey,
    cache: Arc<MrCache>,
}

/// Adds `RELAXED_ORDERING`, for a payload buffer whose writes need no order among themselves. The
/// HCA ignores the flag if `NCCL_IB_PCI_RELAXED_ORDERING=0`.
pub fn with_relaxed_ordering(access_flags: AccessFlags) -> AccessFlags {
    access_flags | AccessFlags::RELAXED_ORDERING
}

impl MrCache {
    /// Returns a cached MR that covers `range` with `access_flags`, or caches the result of
    /// `register_mr`. `gpu_range` is `None` for host memory.
    pub fn get_or_register_mr<E>(
        self: &Arc<Self>,
        range: AddressRange,
        access_flags: AccessFlags,
        gpu_range: Option<&ValidatedRange>,
        register_mr: impl FnOnce() -> Result<MemoryRegion, E>,
    ) -> Result<Arc<CachedMr>, E> {
        if let Some(mr) = self.0.lock().find_mr(range, access_flags, gpu_range) {
            return Ok(mr);
        }
        // Pinning can take milliseconds, so it runs without the lock that other comms need.
        let mr = register_mr()?;
        let mut cache = self.0.lock();
        cache.insert_count += 1;
        let key = CacheKey { start_address: range.start(), serial_number: cache.insert_count };
        let mr = Arc::new(CachedMr { mr, key, cache: self.clone() });
        let gpu_range = gpu_range.cloned();
        let entry = CacheEntry { range, access_flags, gpu_range, mr: Arc::downgrade(&mr) };
        cache.entries.insert(key, entry);
        Ok(mr)
    }
}

impl CacheEntries {
    fn find_mr(
        &self,
        range: AddressRange,
        access_flags: AccessFlags,
        gpu_range: Option<&ValidatedRange>,
    ) -> Option<Arc<CachedMr>> {
        let last_key = CacheKey { start_address: range.start(), serial_number: u64::MAX };
        let candidates = self.entries.range(..=last_key).rev().take(MAX_LOOKUP_CANDIDATES);
        candidates
            .filter(|(_, entry)| entry.satisfies_request(range, access_flags, gpu_range))
            .find_map(|(_, entry)| entry.mr.upgrade())
    }
}

impl CacheEntry {
    fn satisfies_request(
        &self,
        range: AddressRange,
        access_flags: AccessFlags,
        gpu_range: Option<&ValidatedRange>,
    ) -> bool {
        // CUDA reuses addresses, so an address alone could match a freed buffer's pages.
        let is_same_memory = match (&self.gpu_range, gpu_range) {
            (Some(registered_range), Some(requested_range)) => {
                registered_range.has_same_allocations(requested_range)
            }
            (registered_range, requested_range) => {
                registered_range.is_none() && requested_range.is_none()
            }
        };
        let has_same_ordering =
            !(self.access_flags ^ access_flags).contains(AccessFlags::RELAXED_ORDERING);
        self.range.contains(range)
            && self.access_flags.contains(access_flags)
            && has_same_ordering
            && is_same_memory
    }
}

impl Deref for CachedMr {
    type Target = MemoryRegion;

    fn deref(&self) -> &MemoryRegion {
        &self.mr
    }
}

impl Drop for CachedMr {
    fn drop(&mut self) {
        self.cache.0.lock().entries.remove(&self.key);
    }
}
