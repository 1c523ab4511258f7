//! Emulates GPUDirect RDMA with CUDA copies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;
use std::{process, thread};

use parking_lot::Mutex;

use super::copy_process::SharedAllocation;
use super::cuda::{Allocation, Copier, CudaError, Driver};
use super::dma::{Extent, Write};
use super::memory::is_cpu_readable;
use super::requester::FRAGMENT_BYTES;

/// Processes are time-sliced on a GPU, so stream synchronization is slow. A batch of this size
/// needs only one.
pub const BATCH_BYTES: usize = 8 << 20;
/// The smallest mapping of virtual memory.
const SEGMENT_BYTES: u64 = 2 << 20;
/// Every `cuMemAlloc` allocation starts at a multiple of this.
const ALLOCATION_ALIGNMENT: u64 = 256;
/// NCCL's LL128 protocol reads a 128-byte line once it observes the flag in the last 8 bytes.
const LINE_BYTES: usize = 128;
const FLAG_BYTES: usize = 8;
/// The value read from pages that are no longer mapped at the registered address.
const STALE_BYTE: u8 = 0xdb;

static COPIERS: Mutex<BTreeMap<i32, Copier>> = Mutex::new(BTreeMap::new());

/// An address range within one GPU buffer.
struct BufferRange {
    range: Range<u64>,
    buffer_id: u64,
}

/// The GPU pages behind an MR. The NIC keeps using them even if the address is remapped.
pub struct GpuPages {
    ordinal: i32,
    buffer_ranges: Vec<BufferRange>,
    /// The range has no unmapped gap, except what rounding to pages adds at its ends.
    pub is_contiguous: bool,
    pub is_rdma_capable: bool,
    shared_allocation: Option<SharedAllocation>,
}

impl GpuPages {
    /// Returns `None` for host memory. This may block in the driver, so the NIC must not be locked.
    pub fn query_range(start_address: u64, length_bytes: u64) -> Option<Self> {
        let (driver, end_address) =
            (Driver::find_loaded()?, start_address.checked_add(length_bytes)?);
        let page_bytes = rustix::param::page_size() as u64;
        let mut pages = Self {
            ordinal: 0,
            buffer_ranges: Vec::new(),
            is_contiguous: true,
            is_rdma_capable: true,
            shared_allocation: None,
        };
        let mut address = start_address;
        while address < end_address && pages.is_contiguous {
            if let Some(allocation) = find_gpu_allocation(driver, address) {
                let range_end_address = allocation
                    .end_address
                    .clamp(address + 1, (address + 1).next_multiple_of(SEGMENT_BYTES));
                pages.buffer_ranges.push(BufferRange {
                    range: address..range_end_address,
                    buffer_id: allocation.id,
                });
                pages.ordinal = allocation.ordinal;
                pages.is_rdma_capable &= allocation.is_rdma_capable;
                address = range_end_address;
            } else {
                pages.is_contiguous = address / page_bytes == start_address / page_bytes
                    || (address / page_bytes == (end_address - 1) / page_bytes
                        && !address.is_multiple_of(page_bytes));
                address = (address + 1).next_multiple_of(ALLOCATION_ALIGNMENT);
            }
        }
        let first_range = pages.buffer_ranges.first()?;
        with_copier(pages.ordinal, |_| ());
        if pages
            .buffer_ranges
            .iter()
            .all(|buffer_range| buffer_range.buffer_id == first_range.buffer_id)
        {
            pages.shared_allocation = driver
                .query_allocation(first_range.range.start)
                .as_ref()
                .and_then(SharedAllocation::new);
        }
        Some(pages)
    }
}

fn with_copier<T>(ordinal: i32, operation: impl FnOnce(&mut Copier) -> T) -> T {
    let create_copier = || {
        Copier::new(
            Driver::find_loaded().expect("the CUDA driver"),
            ordinal,
            BATCH_BYTES + FRAGMENT_BYTES,
        )
        .expect("a CUDA stream and pinned memory")
    };
    operation(COPIERS.lock().entry(ordinal).or_insert_with(create_copier))
}

/// Runs `call_driver` in the primary context of the GPU `ordinal`.
pub(super) fn call_in_context(
    ordinal: i32,
    call_driver: impl FnOnce() -> Result<(), CudaError>,
) -> Result<(), CudaError> {
    with_copier(ordinal, |copier| copier.run_in_context(|_| call_driver()))
}

fn get_shared_allocation(extent: &Extent) -> Option<&SharedAllocation> {
    extent.gpu_pages.as_ref()?.shared_allocation.as_ref().filter(|_| extent.length_bytes > 0)
}

/// The driver may report host memory from `cuMemCreate` as device memory, so CPU readability
/// decides.
fn find_gpu_allocation(driver: &Driver, address: u64) -> Option<Allocation> {
    driver
        .query_allocation(address)
        .filter(|allocation| allocation.is_managed || !is_cpu_readable(address))
}

/// Aborts with a message if `address` is GPU memory, where the inline copy would segfault.
pub fn abort_if_gpu_inline(address: u64) {
    if Driver::get_cached().is_some_and(|driver| find_gpu_allocation(driver, address).is_some()) {
        eprintln!("mock-verbs: inline data was taken from GPU memory at {address:#x}");
        process::abort();
    }
}

/// A range of an extent whose pages are still mapped, and its offset in the pinned buffer.
struct Chunk {
    extent_index: usize,
    byte_range: Range<usize>,
    address: u64,
    pinned_offset: usize,
}

/// Calls `copy_chunks` on the mapped chunks of the extents that are not shared with the copy
/// process, in batches that fit one GPU's pinned buffer.
fn copy_in_batches(
    extents: &[&Extent],
    mut copy_chunks: impl FnMut(&mut Copier, &[Chunk]) -> Result<(), CudaError>,
) {
    let Some(driver) = Driver::get_cached().filter(|_| !extents.is_empty()) else { return };
    for (&ordinal, copier) in COPIERS.lock().iter_mut() {
        let mut copy_batch = |chunks: &[Chunk]| {
            if let Err(error) = copier.run_in_context(|copier| copy_chunks(copier, chunks)) {
                eprintln!("mock-verbs: GPU transfer dropped: {error}");
            }
        };
        let (mut chunks, mut used_bytes) = (Vec::new(), 0);
        for (index, extent) in extents.iter().enumerate() {
            let is_copied_in_process =
                |pages: &&GpuPages| pages.ordinal == ordinal && pages.shared_allocation.is_none();
            let Some(pages) = extent.gpu_pages.as_deref().filter(is_copied_in_process) else {
                continue;
            };
            for BufferRange { range, buffer_id } in &pages.buffer_ranges {
                let (start_address, end_address) = (
                    range.start.max(extent.address),
                    range.end.min(extent.address + extent.length_bytes as u64),
                );
                if start_address >= end_address
                    || driver
                        .query_allocation(start_address)
                        .is_none_or(|current_allocation| current_allocation.id != *buffer_id)
                {
                    continue;
                }
                if used_bytes > BATCH_BYTES {
                    copy_batch(&std::mem::take(&mut chunks));
                    used_bytes = 0;
                }
                let byte_range = (start_address - extent.address) as usize
                    ..(end_address - extent.address) as usize;
                let pinned_offset = used_bytes;
                used_bytes += byte_range.len().next_multiple_of(LINE_BYTES);
                chunks.push(Chunk {
                    extent_index: index,
                    byte_range,
                    address: start_address,
                    pinned_offset,
                });
            }
        }
        if !chunks.is_empty() {
            copy_batch(&chunks);
        }
    }
}

/// Returns the contents of each extent of GPU memory.
pub fn read_extents(extents: &[&Extent]) -> Vec<Vec<u8>> {
    let read_shared_extent = |extent: &&Extent| {
        get_shared_allocation(extent).map_or_else(
            || vec![STALE_BYTE; extent.length_bytes],
            |shared_allocation| shared_allocation.read_extent(extent),
        )
    };
    let mut payloads: Vec<_> = extents.iter().map(read_shared_extent).collect();
    copy_in_batches(extents, |copier, chunks| {
        chunks.iter().try_for_each(|chunk| {
            copier.enqueue_download(chunk.pinned_offset, chunk.address, chunk.byte_range.len())
        })?;
        copier.synchronize_stream()?;
        for chunk in chunks {
            payloads[chunk.extent_index][chunk.byte_range.clone()].copy_from_slice(
                &copier.pinned_buffer[chunk.pinned_offset..][..chunk.byte_range.len()],
            );
        }
        Ok(())
    });
    payloads
}

/// Stores each write in GPU memory.
pub fn write_extents(writes: &[Write]) {
    for write in writes {
        if let Some(shared_allocation) = get_shared_allocation(&write.extent) {
            shared_allocation.write_extent(write);
        }
    }
    let extents: Vec<_> = writes.iter().map(|write| &write.extent).collect();
    copy_in_batches(&extents, |copier, chunks| {
        for chunk in chunks {
            let write = &writes[chunk.extent_index];
            copier.pinned_buffer[chunk.pinned_offset..][..chunk.byte_range.len()]
                .copy_from_slice(&write.bytes[chunk.byte_range.clone()]);
            if write.extent.tears_writes {
                upload_flags(copier, chunk)?;
                copier.synchronize_stream()?;
                thread::sleep(Duration::from_millis(1));
                upload_data(copier, chunk)?;
            } else {
                // The bytes of one copy arrive in no guaranteed order, but the copies of a stream
                // are ordered.
                upload_data(copier, chunk)?;
                upload_flags(copier, chunk)?;
            }
        }
        copier.synchronize_stream()
    });
}

/// How a chunk divides into 128-byte lines.
struct LineLayout {
    /// The bytes that complete a line which starts before the chunk.
    head_bytes: usize,
    line_count: usize,
    /// The bytes after the last whole line.
    tail_bytes: usize,
}

impl Chunk {
    fn get_line_layout(&self) -> LineLayout {
        let head_bytes = (self.address.wrapping_neg() % LINE_BYTES as u64) as usize;
        match self.byte_range.len().checked_sub(head_bytes) {
            Some(remaining_bytes) => LineLayout {
                head_bytes,
                line_count: remaining_bytes / LINE_BYTES,
                tail_bytes: remaining_bytes % LINE_BYTES,
            },
            None => LineLayout { head_bytes: 0, line_count: 0, tail_bytes: self.byte_range.len() },
        }
    }

    fn enqueue_upload(
        &self,
        copier: &Copier,
        offset: usize,
        width: usize,
        row_count: usize,
    ) -> Result<(), CudaError> {
        copier.enqueue_upload(
            self.pinned_offset + offset,
            self.address + offset as u64,
            width,
            row_count,
            LINE_BYTES,
        )
    }
}

fn upload_data(copier: &Copier, chunk: &Chunk) -> Result<(), CudaError> {
    let LineLayout { head_bytes, line_count, tail_bytes } = chunk.get_line_layout();
    chunk.enqueue_upload(copier, 0, head_bytes.saturating_sub(FLAG_BYTES), 1)?;
    chunk.enqueue_upload(copier, head_bytes, LINE_BYTES - FLAG_BYTES, line_count)?;
    chunk.enqueue_upload(copier, head_bytes + line_count * LINE_BYTES, tail_bytes, 1)
}

fn upload_flags(copier: &Copier, chunk: &Chunk) -> Result<(), CudaError> {
    let LineLayout { head_bytes, line_count, .. } = chunk.get_line_layout();
    chunk.enqueue_upload(
        copier,
        head_bytes.saturating_sub(FLAG_BYTES),
        head_bytes.min(FLAG_BYTES),
        1,
    )?;
    chunk.enqueue_upload(copier, head_bytes + LINE_BYTES - FLAG_BYTES, FLAG_BYTES, line_count)
}
