//! Unfinished requests, which get consecutive sequence numbers and finish in any order.

const MIN_CAPACITY: usize = 8;

/// A ring that grows on demand, so it allocates only while a connection warms up.
pub struct RequestRing<T> {
    first_seq: u32,
    next_seq: u32,
    /// How many items after the oldest have been removed.
    gap_count: u32,
    /// Its length is 0 or a power of two. Each item is stored with its sequence number.
    slots: Box<[Option<(u32, T)>]>,
}

impl<T> Default for RequestRing<T> {
    fn default() -> Self {
        Self { first_seq: 0, next_seq: 0, gap_count: 0, slots: Box::default() }
    }
}

impl<T> RequestRing<T> {
    /// Returns the distance from the oldest item to the next sequence number, which includes gaps.
    pub fn occupied_len(&self) -> usize {
        self.next_seq.wrapping_sub(self.first_seq) as usize
    }

    /// Whether the next [`Self::push`] has to allocate.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.occupied_len() == self.slots.len()
    }

    /// Returns the sequence number that the next item will get.
    pub fn next_seq(&self) -> u32 {
        self.next_seq
    }

    /// Returns the sequence number of the oldest item, or [`Self::next_seq`] if there is none.
    pub fn first_seq(&self) -> u32 {
        self.first_seq
    }

    fn get_slot_index(&self, seq: u32) -> usize {
        seq as usize & self.slots.len().wrapping_sub(1)
    }

    /// Appends `item`, and returns its sequence number.
    #[inline(always)]
    pub fn push(&mut self, item: T) -> u32 {
        if self.is_full() {
            self.grow_slots();
        }
        self.push_within_capacity(item)
    }

    /// As [`Self::push`], for a caller that has checked [`Self::is_full`].
    #[inline(always)]
    pub fn push_within_capacity(&mut self, item: T) -> u32 {
        debug_assert!(!self.is_full());
        let (seq, slot_index) = (self.next_seq, self.get_slot_index(self.next_seq));
        self.next_seq = seq.wrapping_add(1);
        self.slots[slot_index] = Some((seq, item));
        seq
    }

    #[cold]
    #[inline(never)]
    fn grow_slots(&mut self) {
        let capacity = (2 * self.slots.len()).max(MIN_CAPACITY);
        let mut new_slots = Box::from_iter((0..capacity).map(|_| None));
        for seq in (0..self.occupied_len() as u32).map(|offset| self.first_seq.wrapping_add(offset))
        {
            let slot_index = self.get_slot_index(seq);
            new_slots[seq as usize % capacity] = self.slots[slot_index].take();
        }
        self.slots = new_slots;
    }

    /// Returns the slot that holds the item `seq`.
    #[inline(always)]
    fn find_slot(&mut self, seq: u32) -> Option<&mut Option<(u32, T)>> {
        let slot = self.slots.get_mut(self.get_slot_index(seq))?;
        if matches!(slot, Some((item_seq, _)) if *item_seq == seq) { Some(slot) } else { None }
    }

    /// Returns the item `seq`, unless it has been removed or was never added.
    #[inline(always)]
    pub fn get_mut(&mut self, seq: u32) -> Option<&mut T> {
        self.find_slot(seq)?.as_mut().map(|(_, item)| item)
    }

    /// Removes the item `seq`, if it is present.
    #[inline(always)]
    pub fn remove(&mut self, seq: u32) {
        if let Some(slot) = self.find_slot(seq) {
            *slot = None;
            if seq == self.first_seq && self.gap_count == 0 {
                self.first_seq = seq.wrapping_add(1);
            } else {
                self.gap_count += 1;
                self.skip_leading_gaps();
            }
        }
    }

    #[inline(never)]
    fn skip_leading_gaps(&mut self) {
        while self.gap_count > 0 && self.find_slot(self.first_seq).is_none() {
            self.first_seq = self.first_seq.wrapping_add(1);
            self.gap_count -= 1;
        }
    }

    /// Yields each item with its sequence number, oldest first.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        let first_index = self.get_slot_index(self.first_seq).min(self.slots.len());
        let (wrapped_slots, leading_slots) = self.slots.split_at_mut(first_index);
        leading_slots.iter_mut().chain(wrapped_slots).flatten().map(|(seq, item)| (*seq, item))
    }
}
