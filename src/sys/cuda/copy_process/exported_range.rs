//! The allocations under a registered buffer, and their exports to the copy process.
//!
//! An export may block behind the same calls as a copy, so it is made at registration. Like an MR,
//! it is shared by all registrations of an allocation, and released with the last.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::protocol::ControlRequest;
use super::supervisor::{CopyProcess, CopyProcessError, RESPONSE_TIMEOUT};
use crate::sys::address_range::AddressRange;
use crate::sys::cuda::ipc::{Export, ExportError};
use crate::sys::cuda::{BufferId, CudaError, Gpu, query_buffer_id};

/// Exports keep at most this many descriptors, and at most an eighth of `RLIMIT_NOFILE`.
const MAX_FD_COUNT: usize = 1024;
/// Bounds the time that one registration spends on exports.
const MAX_EXPORTS_PER_REGISTRATION: usize = 64;
/// How long memory that is freed while it is registered can stay allocated.
const STALE_CHECK_INTERVAL: Duration = Duration::from_millis(500);

static ALLOCATIONS: Mutex<BTreeMap<BufferId, Weak<Allocation>>> = Mutex::new(BTreeMap::new());
static STALE_CHECK: Mutex<StaleCheck> =
    Mutex::new(StaleCheck { allocations: BTreeMap::new(), has_thread: false });
static FD_COUNT: AtomicUsize = AtomicUsize::new(0);
static NEXT_IMPORT_ID: AtomicU64 = AtomicU64::new(0);

/// The allocations whose physical memory a descriptor or an import keeps allocated.
struct StaleCheck {
    /// By import id.
    allocations: BTreeMap<u64, Weak<Allocation>>,
    has_thread: bool,
}

/// The allocations under one GPU address range.
#[derive(Clone)]
pub struct ExportedRange {
    gpu: Gpu,
    /// In address order.
    segments: Arc<[(AddressRange, Arc<Allocation>)]>,
}

/// One allocation, or one mapping of virtual memory.
pub(super) struct Allocation {
    gpu: Gpu,
    buffer_id: BufferId,
    /// Any address inside it.
    address: usize,
    pub import_id: u64,
    pci_address: OnceLock<Result<String, CudaError>>,
    /// Held across CUDA calls and requests, so never taken on the data path.
    sharing_state: Mutex<SharingState>,
}

#[derive(Default)]
struct SharingState {
    export: Option<Result<Export, ExportError>>,
    importer: Weak<CopyProcess>,
}

impl ExportedRange {
    /// `segments` are the parts of the range in each allocation. This makes no CUDA call.
    pub fn new(gpu: Gpu, segments: impl Iterator<Item = (AddressRange, BufferId)>) -> Self {
        let find_allocation = |(range, buffer_id): (AddressRange, _)| {
            (range, Allocation::get_or_create_export(gpu, range.start(), buffer_id))
        };
        Self { gpu, segments: segments.map(find_allocation).collect() }
    }

    /// Exports the allocations, within the limits on time and descriptors. Any other is exported at
    /// its first copy.
    pub fn export_allocations(&self) {
        for (_, allocation) in self.segments.iter().take(MAX_EXPORTS_PER_REGISTRATION) {
            if FD_COUNT.load(Relaxed) >= get_max_fd_count() {
                return tracing::debug!(
                    "exports are deferred: they hold their limit of descriptors"
                );
            }
            // Another thread that holds the lock is exporting or importing the allocation.
            if let Some(mut sharing_state) = allocation.sharing_state.try_lock() {
                _ = allocation.get_or_export_handle(&mut sharing_state);
            }
        }
    }

    /// Exports the allocations under `range` that are not exported or imported yet, and returns the
    /// PCI address of their GPU. This may block behind the job's CUDA calls.
    pub(in crate::sys::cuda) fn prepare_copy(
        &self,
        gpu: Gpu,
        range: AddressRange,
    ) -> Result<&str, CopyProcessError> {
        if gpu != self.gpu {
            return Err(CopyProcessError::OtherGpu(self.gpu));
        }
        let mut pci_address = Err(ExportError::Stale);
        for (_, allocation) in self.list_segments(range) {
            let mut sharing_state = allocation.sharing_state.lock();
            if sharing_state.importer.strong_count() == 0 {
                allocation.get_or_export_handle(&mut sharing_state)?;
            }
            pci_address = allocation.get_pci_address();
        }
        Ok(pci_address?)
    }

    /// Returns the part of `range` in each allocation.
    pub(super) fn list_segments(
        &self,
        range: AddressRange,
    ) -> impl Iterator<Item = (AddressRange, &Arc<Allocation>)> {
        let first_index =
            self.segments.partition_point(|(segment, _)| segment.end() <= range.start());
        self.segments[first_index..].iter().map_while(move |(segment, allocation)| {
            let start_address = segment.start().max(range.start());
            let len =
                segment.end().min(range.end()).checked_sub(start_address).filter(|&len| len > 0)?;
            Some((range.get_subrange(start_address - range.start(), len), allocation))
        })
    }
}

impl Allocation {
    fn get_or_create_export(gpu: Gpu, address: usize, buffer_id: BufferId) -> Arc<Self> {
        let mut allocations = ALLOCATIONS.lock();
        allocations.get(&buffer_id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let allocation = Arc::new(Self {
                gpu,
                buffer_id,
                address,
                import_id: NEXT_IMPORT_ID.fetch_add(1, Relaxed),
                pci_address: OnceLock::new(),
                sharing_state: Mutex::default(),
            });
            allocations.insert(buffer_id, Arc::downgrade(&allocation));
            allocation
        })
    }

    fn get_pci_address(&self) -> Result<&str, ExportError> {
        let pci_address = self.pci_address.get_or_init(|| self.gpu.query_pci_address());
        pci_address.as_deref().map_err(|error| error.clone().into())
    }

    fn get_or_export_handle<'a>(
        self: &Arc<Self>,
        sharing_state: &'a mut SharingState,
    ) -> Result<&'a Export, ExportError> {
        let export_result = sharing_state.export.get_or_insert_with(|| {
            let (gpu, address) = (self.gpu, self.address);
            self.get_pci_address()?;
            let export = Export::new(gpu, address, self.buffer_id).inspect_err(|error| {
                tracing::debug!(%gpu, %error, "cannot export the allocation at {address:#x}");
            })?;
            let has_fd = export.fd().is_some();
            tracing::debug!(%gpu, has_fd, "exported the allocation at {address:#x}");
            if has_fd {
                FD_COUNT.fetch_add(1, Relaxed);
                self.start_stale_check();
            }
            Ok(export)
        });
        export_result.as_ref().map_err(Clone::clone)
    }

    /// Makes `process` import the allocation, unless it has done so.
    pub fn import_into(
        self: &Arc<Self>,
        process: &Arc<CopyProcess>,
    ) -> Result<(), CopyProcessError> {
        let sharing_state = &mut *self.sharing_state.lock();
        if sharing_state.importer.as_ptr() == Arc::as_ptr(process) {
            return Ok(());
        }
        let export = self.get_or_export_handle(sharing_state)?;
        let request =
            ControlRequest::Import { import_id: self.import_id, description: export.description };
        process.send_request(&request, export.fd().as_slice())?;
        tracing::debug!("the copy process imported the allocation at {:#x}", self.address);
        sharing_state.importer = Arc::downgrade(process);
        self.start_stale_check();
        if FD_COUNT.load(Relaxed) > get_max_fd_count() {
            sharing_state.close_descriptor();
        }
        Ok(())
    }

    fn start_stale_check(self: &Arc<Self>) {
        let mut stale_check = STALE_CHECK.lock();
        stale_check.allocations.insert(self.import_id, Arc::downgrade(self));
        if !stale_check.has_thread {
            let builder = thread::Builder::new().name("rustnet-export".into());
            stale_check.has_thread = builder.spawn(release_stale_allocations).is_ok();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.sharing_state.get_mut().release_memory(self.import_id);
        let mut allocations = ALLOCATIONS.lock();
        if allocations.get(&self.buffer_id).is_some_and(|entry| entry.strong_count() == 0) {
            allocations.remove(&self.buffer_id);
        }
    }
}

impl SharingState {
    fn close_descriptor(&mut self) {
        let has_fd = |export: &mut Result<Export, _>| {
            export.as_ref().is_ok_and(|export| export.fd().is_some())
        };
        if self.export.take_if(has_fd).is_some() {
            FD_COUNT.fetch_sub(1, Relaxed);
        }
    }

    /// Waits for the copy process to unmap the memory, which CUDA requires before `cuMemFree`.
    fn release_memory(&mut self, import_id: u64) {
        STALE_CHECK.lock().allocations.remove(&import_id);
        self.close_descriptor();
        if let Some(process) = std::mem::take(&mut self.importer).upgrade()
            && process.send_request(&ControlRequest::Unmap { import_id }, &[]).is_err()
        {
            process.wait_for_exit(RESPONSE_TIMEOUT);
        }
    }
}

fn get_max_fd_count() -> usize {
    let fd_limit = getrlimit(Resource::Nofile).current;
    fd_limit.map_or(MAX_FD_COUNT, |fd_limit| MAX_FD_COUNT.min(fd_limit as usize / 8))
}

/// Releases memory that the job has freed or unmapped without deregistering it, as an inference
/// server's sleep mode does. Returns when no allocation is left to check.
fn release_stale_allocations() {
    loop {
        thread::sleep(STALE_CHECK_INTERVAL);
        let mut stale_check = STALE_CHECK.lock();
        if stale_check.allocations.is_empty() {
            stale_check.has_thread = false;
            return;
        }
        let allocations = Vec::from_iter(stale_check.allocations.values().cloned());
        drop(stale_check);
        for allocation in allocations.iter().filter_map(Weak::upgrade) {
            if query_buffer_id(allocation.address) != Some(allocation.buffer_id)
                && let Some(mut sharing_state) = allocation.sharing_state.try_lock()
            {
                tracing::debug!("releasing the freed allocation at {:#x}", allocation.address);
                sharing_state.release_memory(allocation.import_id);
            }
        }
    }
}
