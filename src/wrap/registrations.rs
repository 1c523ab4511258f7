//! Validation of the GPU memory that is registered with the vendor's plugin.

use std::collections::hash_map::Entry;

use super::pointer_map::PointerMap;
use crate::error::{Result, bail};
use crate::gpu_memory::{self, ValidatedRange, ValidationError, ValidationErrorKind};
use crate::sys::address_range::AddressRange;
use crate::sys::cuda;

/// The interval at which a page is searched for an allocation. CUDA aligns each to 256 bytes.
const PROBE_STRIDE_BYTES: usize = 256;

/// Memory that may be passed to the vendor's `regMr`.
pub struct PendingRegistration {
    range: AddressRange,
    /// `None` for host memory. An error is one that some transport may tolerate.
    validation: Option<Result<ValidatedRange, ValidationError>>,
}

impl PendingRegistration {
    /// Fails only if no transport could use `range`. NCCL sends a registered user buffer whole and
    /// any other in chunks, so a refusal that the peer does not make would corrupt the job.
    pub fn validate_range(range: AddressRange, is_gpu_memory: bool) -> Result<Self> {
        let validation =
            (is_gpu_memory && !range.is_empty()).then(|| gpu_memory::validate_gpu_range(range));
        if let Some(Err(error)) = &validation {
            let gap_address = match error.kind {
                ValidationErrorKind::NotLive => Some(range.start()),
                ValidationErrorKind::PartlyMapped(address) => Some(address),
                _ => None,
            };
            // NCCL passes every user buffer as GPU memory, and a NIC can use pageable host memory.
            if gap_address.is_some_and(|address| cuda::is_cpu_readable(address) == Some(false)) {
                bail!(InvalidArgument, "{error}");
            }
        }
        Ok(Self { range, validation })
    }

    /// Logs what validation has found, after the vendor's `regMr` has failed.
    pub fn explain_failure(&self) {
        let error = match &self.validation {
            Some(Ok(gpu_range)) => gpu_range.ensure_rdma_capable().err(),
            Some(Err(error)) => Some(error.clone()),
            None => None,
        };
        if let Some(ValidationError { range, kind }) = error {
            tracing::warn!(
                "the wrapped plugin could not register {range}, probably because {kind}"
            );
        }
    }

    /// The validated range, if this is GPU memory that can be checked for a remap.
    pub(super) fn gpu_range(&self) -> Option<&ValidatedRange> {
        self.validation.as_ref()?.as_ref().ok()
    }
}

/// A live registration whose memory has been replaced by that of a new one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RegistrationConflict {
    /// The vendor returned another handle, which may still share a cached MR.
    OtherHandle,
    /// The vendor returned the same handle, so the new registration refers to the old memory.
    SameHandle,
}

/// One comm's registrations, by the vendor's memory handle. A vendor may return one handle for
/// several ranges, from a cache, or null for all of them.
#[derive(Default)]
pub struct Registrations(PointerMap<MrHandleRecord>);

#[derive(Default)]
struct MrHandleRecord {
    reference_count: usize,
    gpu_ranges: Vec<RegisteredRange>,
    /// Whether a `deregMr` has ended one of several registrations. The call does not say which.
    may_have_deregistered_ranges: bool,
}

struct RegisteredRange {
    validated_range: ValidatedRange,
    /// See [`RegistrationConflict::SameHandle`].
    has_stale_mr: bool,
}

impl Registrations {
    /// Compares `new_range`, which the vendor has just registered as `mr_handle`, with the ranges
    /// that contain it.
    pub fn find_conflict(
        &self,
        mr_handle: usize,
        new_range: &ValidatedRange,
    ) -> Option<RegistrationConflict> {
        // NCCL extends a range to page boundaries, so its outer pages may hold other allocations.
        let (range, page_bytes) = (new_range.range(), rustix::param::page_size());
        let inner_range = range.get_subrange(page_bytes, range.len().checked_sub(2 * page_bytes)?);
        let is_replaced = |RegisteredRange { validated_range: old_range, .. }: &RegisteredRange| {
            old_range.range().contains(range)
                && !old_range.has_same_allocations(new_range)
                && !old_range.is_still_mapped(inner_range)
        };
        self.0
            .iter()
            .filter(|(_, handle_record)| {
                !handle_record.may_have_deregistered_ranges
                    && handle_record.gpu_ranges.iter().any(is_replaced)
            })
            .map(|(&handle, _)| match handle == mr_handle && handle != 0 {
                true => RegistrationConflict::SameHandle,
                false => RegistrationConflict::OtherHandle,
            })
            .max()
    }

    /// Records a successful `regMr`.
    pub fn insert(
        &mut self,
        mr_handle: usize,
        registration: &PendingRegistration,
        has_stale_mr: bool,
    ) {
        let (handle_record, range) = (self.0.entry(mr_handle).or_default(), registration.range);
        handle_record.reference_count += 1;
        let gpu_range = registration.gpu_range();
        let is_covering = |old_range: &RegisteredRange| {
            gpu_range
                .is_some_and(|gpu_range| old_range.validated_range.has_same_allocations(gpu_range))
        };
        if handle_record.gpu_ranges.iter().any(is_covering) {
            return;
        }
        if handle_record.may_have_deregistered_ranges {
            handle_record.gpu_ranges.retain(|old_range| {
                let old_range = old_range.validated_range.range();
                old_range.end() <= range.start() || range.end() <= old_range.start()
            });
        }
        let make_entry = |validated_range| RegisteredRange { validated_range, has_stale_mr };
        handle_record.gpu_ranges.extend(gpu_range.cloned().map(make_entry));
    }

    /// Records a `deregMr`.
    pub fn remove(&mut self, mr_handle: usize) {
        let Entry::Occupied(mut entry) = self.0.entry(mr_handle) else { return };
        let handle_record = entry.get_mut();
        handle_record.reference_count -= 1;
        handle_record.may_have_deregistered_ranges = true;
        if handle_record.reference_count == 0 {
            entry.remove();
        }
    }

    /// Whether `message_range` is GPU memory that has been freed or remapped since it was
    /// registered as `mr_handle`.
    pub fn is_stale(&self, mr_handle: usize, message_range: AddressRange) -> bool {
        let gpu_ranges =
            self.0.get(&mr_handle).into_iter().flat_map(|handle_record| &handle_record.gpu_ranges);
        let mut is_registered = false;
        for RegisteredRange { validated_range, has_stale_mr } in gpu_ranges {
            if validated_range.range().contains(message_range) {
                if !has_stale_mr
                    && (validated_range.is_still_mapped(message_range)
                        || is_in_retained_page(validated_range, message_range))
                {
                    return false;
                }
                is_registered = true;
            }
        }
        is_registered
    }
}

/// Whether `message_range` is live memory within one page, in which an allocation that
/// `validated_range` has recorded is still live. The page then has the physical memory that was
/// registered. NCCL registers whole pages, and reuses the handle for a later buffer in one of them.
#[cold]
fn is_in_retained_page(validated_range: &ValidatedRange, message_range: AddressRange) -> bool {
    let page = message_range.align_to_pages();
    let is_retained = |offset| validated_range.is_still_mapped(page.get_subrange(offset, 1));
    page.len() == rustix::param::page_size()
        && (0..page.len()).step_by(PROBE_STRIDE_BYTES).any(is_retained)
        && gpu_memory::validate_gpu_range(message_range)
            .is_ok_and(|live_range| live_range.is_still_mapped(message_range))
}
