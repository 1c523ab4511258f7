//! One host's message buffers. A path may access a buffer only while it is leased to that message.

use std::{ptr, slice};

use rustnet::sys::address_range::AddressRange;
use rustnet::sys::buffer::AnonymousMapping;
use rustnet::transport::MAX_INFLIGHT;

/// More than the 512 bytes from which a payload is compressed.
pub const SLOT_BYTES: usize = 768;
/// The contents of every slot that is not leased.
pub const POISON_BYTE: u8 = 0xdb;

pub struct BufferPool {
    mapping: AnonymousMapping,
    /// For each slot, the sequence number of the send or receive buffer that holds it.
    leases: [Option<u32>; MAX_INFLIGHT],
}

impl Default for BufferPool {
    fn default() -> Self {
        let mut mapping = AnonymousMapping::new(MAX_INFLIGHT * SLOT_BYTES).unwrap();
        mapping.write_bytes(&[POISON_BYTE; MAX_INFLIGHT * SLOT_BYTES]);
        Self { mapping, leases: [None; _] }
    }
}

/// # Safety
/// `range` must be valid memory that nothing else accesses while the slice is in use.
pub unsafe fn borrow_range<'a>(range: AddressRange) -> &'a mut [u8] {
    if range.is_empty() {
        return &mut [];
    }
    // SAFETY: the caller guarantees validity and exclusive access.
    unsafe {
        slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(range.start()), range.len())
    }
}

impl BufferPool {
    /// The whole pool, which the comm registers.
    pub fn range(&self) -> AddressRange {
        self.mapping.range()
    }

    pub fn get_slot_range(&self, slot_index: usize) -> AddressRange {
        self.range().get_subrange(slot_index * SLOT_BYTES, SLOT_BYTES)
    }

    pub fn get_slot_bytes(&mut self, slot_index: usize) -> &mut [u8] {
        // SAFETY: the slot is in `mapping`, and the simulation has one thread.
        unsafe { borrow_range(self.get_slot_range(slot_index)) }
    }

    pub fn lease_slot(&mut self, slot_index: usize, seq: u32) {
        self.assert_poisoned(slot_index);
        self.leases[slot_index] = Some(seq);
    }

    pub fn release_slot(&mut self, slot_index: usize) {
        self.get_slot_bytes(slot_index).copy_from_slice(&[POISON_BYTE; SLOT_BYTES]);
        self.leases[slot_index] = None;
    }

    /// Releases each leased slot, and asserts that no other was written.
    pub fn release_all_slots(&mut self) {
        for slot_index in 0..MAX_INFLIGHT {
            match self.leases[slot_index] {
                Some(_) => self.release_slot(slot_index),
                None => self.assert_poisoned(slot_index),
            }
        }
    }

    fn assert_poisoned(&mut self, slot_index: usize) {
        let is_poisoned = *self.get_slot_bytes(slot_index) == [POISON_BYTE; SLOT_BYTES];
        assert!(is_poisoned, "slot {slot_index} was written while it was not leased");
    }

    fn get_lease(&self, range: AddressRange) -> Option<u32> {
        self.leases[(range.start() - self.range().start()) / SLOT_BYTES]
    }

    pub fn is_leased_to(&self, range: AddressRange, seq: u32) -> bool {
        range.is_empty() || self.get_lease(range) == Some(seq)
    }

    /// Whether `range` is in a slot that no message holds.
    pub fn is_released(&self, range: AddressRange) -> bool {
        !range.is_empty() && self.range().contains(range) && self.get_lease(range).is_none()
    }

    /// Returns the bytes of `range`, after asserting that it is leased to `seq`.
    pub fn access_range(&mut self, range: AddressRange, seq: u32) -> &mut [u8] {
        assert!(self.is_leased_to(range, seq), "buffer {seq} was accessed after its lease");
        assert!(
            range.is_empty() || self.range().contains(range),
            "buffer {seq} is outside the pool"
        );
        // SAFETY: the range is in `mapping`, and the simulation has one thread.
        unsafe { borrow_range(range) }
    }
}
