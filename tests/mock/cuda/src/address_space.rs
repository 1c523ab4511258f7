//! The GPU virtual address space.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use crate::backing::Backing;
use crate::{CudaResult, INVALID_VALUE, OUT_OF_MEMORY};

const ADDRESS_SPACE_BYTES: usize = 16 << 30;
/// Virtual memory is mapped in multiples of this size.
pub const GRANULARITY_BYTES: usize = 2 << 20;

/// The API that allocated a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum MemoryKind {
    Device,
    Pool,
    Virtual { is_rdma_capable: bool, handle_types: c_int },
    Managed,
    PinnedHost,
}

/// An allocation, or one mapping of virtual memory.
pub struct Buffer {
    pub id: usize,
    pub len: usize,
    pub kind: MemoryKind,
    pub device: c_int,
    /// Zero if no context owns it.
    pub context: usize,
    pub backing: Arc<Backing>,
    /// False for a mapping until `cuMemSetAccess`.
    pub is_accessible: bool,
}

/// All buffers and reservations of the process.
pub struct AddressSpace {
    /// The start of a `PROT_NONE` range, so that CPU access to GPU memory faults.
    base_address: usize,
    pub buffers: BTreeMap<usize, Buffer>,
    /// The lengths of ranges reserved for virtual memory, by their start.
    pub reservations: BTreeMap<usize, usize>,
}

impl Default for AddressSpace {
    fn default() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: an anonymous mapping at an address that the kernel chooses.
        let base_address = unsafe {
            libc::mmap(
                ptr::null_mut(),
                ADDRESS_SPACE_BYTES + GRANULARITY_BYTES,
                libc::PROT_NONE,
                flags,
                -1,
                0,
            )
        };
        assert_ne!(
            base_address,
            libc::MAP_FAILED,
            "mmap of {ADDRESS_SPACE_BYTES} bytes for GPU addresses failed"
        );
        let base_address = (base_address as usize).next_multiple_of(GRANULARITY_BYTES);
        Self { base_address, buffers: BTreeMap::new(), reservations: BTreeMap::new() }
    }
}

impl AddressSpace {
    /// Returns the lowest free address, so that a freed address is reused immediately, as in CUDA.
    /// Small allocations share pages.
    pub fn find_free_address(&self, len: usize) -> CudaResult<usize> {
        let alignment = if len < GRANULARITY_BYTES / 2 { 512 } else { GRANULARITY_BYTES };
        let mut used_ranges = self.reservations.clone();
        for (&start_address, buffer) in
            self.buffers.range(self.base_address..self.base_address + ADDRESS_SPACE_BYTES)
        {
            used_ranges.entry(start_address).or_insert(buffer.len);
        }
        let mut address = self.base_address;
        for (start_address, used_len) in used_ranges {
            if address + len <= start_address {
                break;
            }
            address = address.max((start_address + used_len).next_multiple_of(alignment));
        }
        if address + len <= self.base_address + ADDRESS_SPACE_BYTES {
            Ok(address)
        } else {
            Err(OUT_OF_MEMORY)
        }
    }

    /// Returns the start of the buffer that contains `address`, and the buffer.
    pub fn find_buffer(&self, address: usize) -> Option<(usize, &Buffer)> {
        let (&start_address, buffer) = self.buffers.range(..=address).next_back()?;
        (address < start_address + buffer.len).then_some((start_address, buffer))
    }

    /// Returns the start and length of the reservation that contains `address`.
    pub fn find_reservation(&self, address: usize) -> Option<(usize, usize)> {
        let (&start_address, &len) = self.reservations.range(..=address).next_back()?;
        (address < start_address + len).then_some((start_address, len))
    }

    /// Returns the start addresses of the mappings that cover exactly `start_address..start_address + len`.
    pub fn list_mappings(&self, start_address: usize, len: usize) -> CudaResult<Vec<usize>> {
        let (mut segment_starts, mut next_address) = (Vec::new(), start_address);
        while next_address < start_address + len {
            segment_starts.push(next_address);
            next_address += self.buffers.get(&next_address).ok_or(INVALID_VALUE)?.len;
        }
        if next_address == start_address + len { Ok(segment_starts) } else { Err(INVALID_VALUE) }
    }

    /// Translates a GPU range to host pointers and lengths. It may cross mappings, but not
    /// allocations.
    pub fn resolve_range(
        &self,
        mut address: usize,
        len: usize,
    ) -> CudaResult<Vec<(*mut u8, usize)>> {
        let (mut segments, end_address) = (Vec::new(), address + len);
        while address < end_address {
            let (start_address, buffer) = self.find_buffer(address).ok_or(INVALID_VALUE)?;
            let segment_end_address = end_address.min(start_address + buffer.len);
            if !buffer.is_accessible
                || (segment_end_address < end_address
                    && !matches!(buffer.kind, MemoryKind::Virtual { .. }))
            {
                return Err(INVALID_VALUE);
            }
            segments.push((
                buffer.backing.as_mut_ptr().wrapping_add(address - start_address),
                segment_end_address - address,
            ));
            address = segment_end_address;
        }
        Ok(segments)
    }
}
