//! Validates that an address range is mapped GPU memory.
//!
//! CUDA reuses a freed address immediately, and an MR keeps the pages that it was registered
//! with. So memory is identified by the driver's buffer ids, never by its address.

use std::sync::Arc;

use crate::sys::address_range::AddressRange;
use crate::sys::cuda::{self, BufferId, CudaError, ExportedRange, Gpu, MemoryKind};
use crate::sys::nvml;

/// CUDA starts every allocation at a multiple of this.
const ALLOCATION_ALIGNMENT: usize = 256;

/// A range that must not be registered.
#[derive(Clone, Debug, thiserror::Error)]
#[error("refused {range}: {kind}")]
pub struct ValidationError {
    /// The range that the caller passed.
    pub range: AddressRange,
    /// Why it is rejected.
    pub kind: ValidationErrorKind,
}

/// Why a range is rejected. Each message includes its remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ValidationErrorKind {
    /// The CUDA driver is absent, or the pointer query failed.
    #[error("it was passed as GPU memory, but {0}")]
    NoCuda(#[from] CudaError),
    /// The driver knows no allocation in the range.
    #[error(
        "it is not live GPU memory: it was freed or unmapped, or is host memory passed as GPU \
         memory. Keep a buffer allocated for as long as NCCL has it registered"
    )]
    NotLive,
    /// The range has an unmapped gap that starts at this address.
    #[error(
        "it is only partly mapped, with no GPU memory at {0:#x}. Check its size, and map all of \
         it before registering it"
    )]
    PartlyMapped(usize),
    /// The range is from `cudaMallocManaged`.
    #[error(
        "it is managed memory, which can move while a NIC uses it. Allocate it with ncclMemAlloc \
         or cudaMalloc"
    )]
    Managed,
    /// Pinned host memory was passed as `NCCL_PTR_CUDA`.
    #[error("it is pinned host memory passed as GPU memory. Register it as host memory")]
    PinnedHost,
    /// The range has mappings of both of these GPUs.
    #[error("it spans {0} and {1}. Register each GPU's part separately")]
    SeveralGpus(Gpu, Gpu),
    /// An allocation lacks `CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE`.
    #[error(
        "it was allocated without GPUDirect RDMA support, as by cudaMallocAsync, or cuMemCreate \
         without gpuDirectRDMACapable. Allocate it with ncclMemAlloc or cudaMalloc; in PyTorch, \
         remove expandable_segments and backend:cudaMallocAsync from PYTORCH_CUDA_ALLOC_CONF"
    )]
    NotRdmaCapable,
    /// Memory of this GPU was passed as `NCCL_PTR_HOST`.
    #[error("it is memory of {0} passed as host memory. Register it as GPU memory")]
    NotHost(Gpu),
}

/// A GPU address range, and the CUDA buffer ids that it had when it was validated.
#[derive(Clone, Debug)]
pub struct ValidatedRange {
    range: AddressRange,
    gpu: Gpu,
    is_rdma_capable: bool,
    /// In address order. Only the first and last page can have gaps.
    segments: Arc<[Segment]>,
}

/// The part of a range that lies in one allocation or mapping.
#[derive(Clone, Copy, Debug)]
struct Segment {
    start_address: usize,
    end_address: usize,
    buffer_id: BufferId,
}

/// Validates all of `range`, which is about to be registered as GPU memory.
pub fn validate_gpu_range(range: AddressRange) -> Result<ValidatedRange, ValidationError> {
    walk_segments(range).map_err(|kind| ValidationError { range, kind })
}

/// Validates a registration again after [`ValidatedRange::is_still_mapped`] has returned false for
/// `message_range`. Returns all of `registered_range` if that is mapped, or else `message_range`.
pub fn revalidate_gpu_range(
    registered_range: AddressRange,
    message_range: AddressRange,
) -> Result<ValidatedRange, ValidationError> {
    // A page-aligned range can stay valid after its buffer is freed, through an adjacent allocation.
    match validate_gpu_range(registered_range) {
        Ok(validated_range) if validated_range.is_still_mapped(message_range) => {
            Ok(validated_range)
        }
        _ => validate_gpu_range(message_range),
    }
}

/// Rejects GPU memory that is passed as host memory, on which the CPU would fault.
pub fn validate_host_range(range: AddressRange) -> Result<(), ValidationError> {
    if range.is_empty() {
        return Ok(());
    }
    for address in [range.start(), range.end() - 1] {
        // NCCL maps host memory through CUDA's virtual memory calls too, and the driver may report
        // that as device memory. So a range is rejected only if the CPU cannot read it.
        if let Ok(Some(pointer_info)) = cuda::query_pointer(address)
            && let MemoryKind::Device { gpu, .. } = pointer_info.kind
            && cuda::is_cpu_readable(address) == Some(false)
        {
            return Err(ValidationError { range, kind: ValidationErrorKind::NotHost(gpu) });
        }
    }
    Ok(())
}

/// Describes the BAR1 usage of `gpu`, to append to a registration error. `None` without NVML.
pub fn describe_bar1(gpu: Gpu) -> Option<String> {
    let bar1 = nvml::NvmlDevice::from_pci_address(&gpu.query_pci_address().ok()?)
        .and_then(nvml::NvmlDevice::query_bar1)
        .ok()?;
    let (total_mib, free_mib) = (bar1.total_bytes >> 20, bar1.free_bytes >> 20);
    Some(format!(
        "Registered memory of {gpu} must fit in its BAR1 window, which has {free_mib} of {total_mib} MiB free"
    ))
}

fn walk_segments(range: AddressRange) -> Result<ValidatedRange, ValidationErrorKind> {
    let mut segments = Vec::new();
    let (mut range_gpu, mut are_all_rdma_capable) = (None, true);
    let mut start_address = range.start();
    while start_address < range.end() {
        let Some(pointer_info) = cuda::query_pointer(start_address)? else {
            let next_start_address =
                (start_address + 1).next_multiple_of(ALLOCATION_ALIGNMENT).min(range.end());
            if !may_be_page_padding(range, start_address, next_start_address) {
                let is_fully_unmapped =
                    range_gpu.is_none() && cuda::query_buffer_id(range.end() - 1).is_none();
                return Err(if is_fully_unmapped {
                    ValidationErrorKind::NotLive
                } else {
                    ValidationErrorKind::PartlyMapped(start_address)
                });
            }
            start_address = next_start_address;
            continue;
        };
        match pointer_info.kind {
            MemoryKind::Managed => return Err(ValidationErrorKind::Managed),
            MemoryKind::PinnedHost => return Err(ValidationErrorKind::PinnedHost),
            MemoryKind::Device { gpu, is_rdma_capable } => {
                let first_gpu = *range_gpu.get_or_insert(gpu);
                if gpu != first_gpu {
                    return Err(ValidationErrorKind::SeveralGpus(first_gpu, gpu));
                }
                are_all_rdma_capable &= is_rdma_capable;
            }
        }
        let end_address = find_buffer_end(pointer_info.id, start_address, range.end());
        segments.push(Segment { start_address, end_address, buffer_id: pointer_info.id });
        start_address = end_address;
    }
    let gpu = range_gpu.ok_or(ValidationErrorKind::NotLive)?;
    Ok(ValidatedRange {
        range,
        gpu,
        is_rdma_capable: are_all_rdma_capable,
        segments: segments.into(),
    })
}

/// NCCL extends a user's buffer to page boundaries, which can add unmapped bytes at either end. The
/// buffer itself still includes the first page's last byte and the last page's first.
fn may_be_page_padding(
    range: AddressRange,
    gap_start_address: usize,
    gap_end_address: usize,
) -> bool {
    let page_bytes = rustix::param::page_size();
    range == range.align_to_pages()
        && (gap_end_address < range.start() + page_bytes
            || gap_start_address > range.end() - page_bytes)
}

/// Returns the end address of `buffer_id`, which contains `start_address`, or `search_end_address`
/// if that is lower.
///
/// This bisects because neither of the driver's range queries is usable: one returns a whole
/// reservation, gaps included, and the other needs a context.
fn find_buffer_end(buffer_id: BufferId, start_address: usize, search_end_address: usize) -> usize {
    let (mut last_inside_address, mut first_outside_address) =
        (start_address, search_end_address - 1);
    if cuda::query_buffer_id(first_outside_address) == Some(buffer_id) {
        return search_end_address;
    }
    while first_outside_address - last_inside_address > 1 {
        let middle_address = last_inside_address.midpoint(first_outside_address);
        if cuda::query_buffer_id(middle_address) == Some(buffer_id) {
            last_inside_address = middle_address;
        } else {
            first_outside_address = middle_address;
        }
    }
    first_outside_address
}

impl ValidatedRange {
    /// The validated addresses.
    pub fn range(&self) -> AddressRange {
        self.range
    }

    /// The GPU that owns the memory.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// Returns the range's allocations, for the copy process. It makes no CUDA call.
    pub fn to_exported_range(&self) -> ExportedRange {
        let describe_segment = |&Segment { start_address, end_address, buffer_id }: &Segment| {
            (
                self.range
                    .get_subrange(start_address - self.range.start(), end_address - start_address),
                buffer_id,
            )
        };
        ExportedRange::new(self.gpu, self.segments.iter().map(describe_segment))
    }

    /// Fails unless a NIC may register this memory. CUDA can copy it in either case.
    pub fn ensure_rdma_capable(&self) -> Result<(), ValidationError> {
        let error =
            ValidationError { range: self.range, kind: ValidationErrorKind::NotRdmaCapable };
        if self.is_rdma_capable { Ok(()) } else { Err(error) }
    }

    /// Whether `inner_range` lies in this range with the same buffer ids, so that one MR can
    /// cover both.
    pub fn has_same_allocations(&self, inner_range: &Self) -> bool {
        self.range.contains(inner_range.range)
            && inner_range.segments.iter().all(|segment| {
                self.covers_addresses(segment.start_address, segment.end_address, |_| {
                    Some(segment.buffer_id)
                })
            })
    }

    /// Whether `message_range` lies in this range, and has not been freed or remapped since validation.
    #[inline]
    pub fn is_still_mapped(&self, message_range: AddressRange) -> bool {
        self.range.contains(message_range)
            && self.covers_addresses(
                message_range.start(),
                message_range.end(),
                cuda::query_buffer_id,
            )
    }

    /// Returns the part of this range that is in the same allocation or mapping as all of
    /// `message_range`, if there is one. It makes no CUDA call.
    pub fn find_allocation(&self, message_range: AddressRange) -> Option<AddressRange> {
        let segment_index =
            self.segments.partition_point(|segment| segment.end_address <= message_range.start());
        let Segment { start_address, end_address, .. } = *self.segments.get(segment_index)?;
        AddressRange::new(start_address, end_address - start_address)
            .filter(|range| range.contains(message_range))
    }

    /// Whether the segments cover `start_address..end_address` with no gap, each with the id from
    /// `query_buffer_id`.
    fn covers_addresses(
        &self,
        mut start_address: usize,
        end_address: usize,
        query_buffer_id: impl Fn(usize) -> Option<BufferId>,
    ) -> bool {
        let first_index =
            self.segments.partition_point(|segment| segment.end_address <= start_address);
        for segment in &self.segments[first_index..] {
            if start_address >= end_address
                || start_address < segment.start_address
                || query_buffer_id(start_address) != Some(segment.buffer_id)
            {
                break;
            }
            start_address = segment.end_address;
        }
        start_address >= end_address
    }
}
