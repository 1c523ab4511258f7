//! Holds copies of completed sends until the receiver acknowledges them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sys::address_range::AddressRange;
use crate::sys::buffer::AnonymousMapping;

/// The limit on the resident replay memory of a process.
const MAX_PROCESS_BYTES: usize = 256 << 20;
/// A buffer takes its share of that in multiples of this size.
const BUDGET_GRANULE_BYTES: usize = 16 << 10;

/// The resident replay memory of all paths.
#[derive(Clone, Default)]
pub struct ReplayBudget {
    used_bytes: Arc<AtomicUsize>,
}

impl ReplayBudget {
    fn try_reserve_bytes(&self, byte_count: usize) -> bool {
        let add_within_limit = |used_bytes| {
            Some(used_bytes + byte_count).filter(|total_bytes| *total_bytes <= MAX_PROCESS_BYTES)
        };
        self.used_bytes.fetch_update(Relaxed, Relaxed, add_within_limit).is_ok()
    }
}

/// The space for one copy.
#[derive(Clone, Copy)]
pub struct ReplaySlot {
    /// Valid until the slot is freed or the buffer is dropped.
    pub range: AddressRange,
    end_position: usize,
}

/// A ring of contiguous slots, which are freed in the order of their allocation.
pub struct ReplayBuffer {
    /// The length of the mapping's prefix that the ring uses.
    capacity_bytes: usize,
    /// Made for the first copy.
    mapping: Option<AnonymousMapping>,
    /// Positions count bytes since the ring was last empty, and do not wrap.
    start_position: usize,
    end_position: usize,
    budget: ReplayBudget,
    /// The length of the mapping's prefix that may be resident.
    reserved_bytes: usize,
}

impl ReplayBuffer {
    /// Returns a buffer that uses no memory yet.
    pub fn new(capacity_bytes: usize, budget: ReplayBudget) -> Self {
        Self {
            capacity_bytes,
            mapping: None,
            start_position: 0,
            end_position: 0,
            budget,
            reserved_bytes: 0,
        }
    }

    /// Changes the ring's size, if it is empty. A smaller ring keeps the larger one's memory.
    #[inline]
    pub fn try_resize_ring(&mut self, capacity_bytes: usize) {
        if capacity_bytes == self.capacity_bytes || self.end_position != 0 {
            return;
        }
        if self.mapping.as_ref().is_some_and(|mapping| mapping.range().len() < capacity_bytes) {
            *self = Self::new(capacity_bytes, self.budget.clone());
        }
        self.capacity_bytes = capacity_bytes;
    }

    /// Returns a slot of `byte_count` bytes, or `None` if the ring, the budget or memory is exhausted.
    #[inline]
    pub fn allocate_slot(&mut self, byte_count: usize) -> Option<ReplaySlot> {
        if byte_count == 0 {
            return Some(ReplaySlot { range: AddressRange::default(), end_position: 0 });
        }
        let (mut position, mut offset) =
            (self.end_position, self.end_position % self.capacity_bytes);
        if offset + byte_count > self.capacity_bytes {
            (position, offset) = (position.next_multiple_of(self.capacity_bytes), 0);
        }
        let end_position = position + byte_count;
        if end_position - self.start_position > self.capacity_bytes {
            return None;
        }
        if offset + byte_count > self.reserved_bytes {
            self.grow_buffer(offset + byte_count)?;
        }
        let range = self.mapping.as_ref()?.range().get_subrange(offset, byte_count);
        self.end_position = end_position;
        Some(ReplaySlot { range, end_position })
    }

    #[cold]
    fn grow_buffer(&mut self, min_bytes: usize) -> Option<()> {
        if self.mapping.is_none() {
            self.mapping = Some(AnonymousMapping::new(self.capacity_bytes).ok()?);
        }
        let reserved_bytes = min_bytes.next_multiple_of(BUDGET_GRANULE_BYTES);
        self.budget
            .try_reserve_bytes(reserved_bytes - self.reserved_bytes)
            .then(|| self.reserved_bytes = reserved_bytes)
    }

    /// Frees `slot`, which must be the oldest.
    #[inline]
    pub fn free_slot(&mut self, slot: ReplaySlot) {
        if slot.range.is_empty() {
            return;
        }
        self.start_position = slot.end_position;
        // Starting over keeps the used pages few and cached.
        if self.start_position == self.end_position {
            (self.start_position, self.end_position) = (0, 0);
        }
    }

    /// Unmaps an empty buffer if more than half of the budget is in use.
    pub fn release_under_memory_pressure(&mut self) {
        if self.end_position == 0 && self.budget.used_bytes.load(Relaxed) > MAX_PROCESS_BYTES / 2 {
            *self = Self::new(self.capacity_bytes, self.budget.clone());
        }
    }
}

impl Drop for ReplayBuffer {
    fn drop(&mut self) {
        self.budget.used_bytes.fetch_sub(self.reserved_bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn live_slots_never_overlap() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut buffer = ReplayBuffer::new(1000, ReplayBudget::default());
        let (mut live_slots, mut allocation_count) = (VecDeque::<ReplaySlot>::new(), 0);
        for _ in 0..20_000 {
            if rng.bool() {
                live_slots.pop_front().into_iter().for_each(|slot| buffer.free_slot(slot));
                continue;
            }
            buffer.try_resize_ring([400, 1000, 9000][rng.usize(..3)]);
            let byte_count = rng.usize(..300);
            let Some(slot) = buffer.allocate_slot(byte_count) else { continue };
            assert_eq!(slot.range.len(), byte_count);
            assert!(live_slots.iter().all(|other_slot| {
                other_slot.range.end() <= slot.range.start()
                    || slot.range.end() <= other_slot.range.start()
            }));
            live_slots.push_back(slot);
            allocation_count += 1;
        }
        assert!(allocation_count > 5000, "only {allocation_count} allocations succeeded");
    }

    #[test]
    fn exhausted_budget_refuses_until_memory_is_released() {
        let budget = ReplayBudget::default();
        let mut large_buffer = ReplayBuffer::new(MAX_PROCESS_BYTES, budget.clone());
        let mut small_buffer = ReplayBuffer::new(1 << 20, budget);
        let slot = large_buffer.allocate_slot(MAX_PROCESS_BYTES).unwrap();
        large_buffer.release_under_memory_pressure();
        assert!(small_buffer.allocate_slot(1).is_none());
        large_buffer.free_slot(slot);
        large_buffer.release_under_memory_pressure();
        assert!(small_buffer.allocate_slot(1).is_some());
    }
}
