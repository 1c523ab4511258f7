//! Hash maps whose keys are the vendor's opaque pointers.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::mem;

const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
const SLOT_INDEX_BITS: u32 = 10;
const SLOT_COUNT: usize = 1 << SLOT_INDEX_BITS;

/// Maps an address to a `V`, with one multiplication as the hash.
pub type PointerMap<V> = HashMap<usize, V, BuildHasherDefault<PointerHasher>>;

/// Fibonacci hashing. No key comes from the network, so collisions cannot be provoked.
#[derive(Default)]
pub struct PointerHasher(u64);

impl Hasher for PointerHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(byte.into()));
    }

    #[inline]
    fn write_usize(&mut self, address: usize) {
        self.0 = (self.0 ^ address as u64).wrapping_mul(HASH_MULTIPLIER);
    }

    /// The map takes its index from the low bits, which are zero in a product of aligned addresses.
    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}

/// A [`PointerMap`] for the data path. Each key has one slot, and only a collision is probed for.
pub struct DirectMap<V> {
    slots: Box<[Option<(usize, V)>; SLOT_COUNT]>,
    overflow: PointerMap<V>,
}

impl<V> Default for DirectMap<V> {
    fn default() -> Self {
        Self { slots: Box::new([const { None }; SLOT_COUNT]), overflow: PointerMap::default() }
    }
}

#[inline(always)]
fn get_slot_index(key: usize) -> usize {
    ((key as u64).wrapping_mul(HASH_MULTIPLIER) >> (u64::BITS - SLOT_INDEX_BITS)) as usize
}

/// Keeps `operation` out of the caller's code.
#[cold]
#[inline(never)]
fn run_cold<T>(operation: impl FnOnce() -> T) -> T {
    operation()
}

impl<V> DirectMap<V> {
    #[inline(always)]
    pub fn get(&self, key: usize) -> Option<&V> {
        match &self.slots[get_slot_index(key)] {
            Some((slot_key, value)) if *slot_key == key => Some(value),
            _ => run_cold(|| self.overflow.get(&key)),
        }
    }

    /// May return an earlier value of `key`. If it does not, `remove` returns that value later.
    #[inline(always)]
    pub fn insert(&mut self, key: usize, value: V) -> Option<V> {
        match &mut self.slots[get_slot_index(key)] {
            slot @ None => {
                *slot = Some((key, value));
                None
            }
            Some((slot_key, old_value)) if *slot_key == key => Some(mem::replace(old_value, value)),
            Some(_) => run_cold(|| self.overflow.insert(key, value)),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, key: usize) -> Option<V> {
        match self.slots[get_slot_index(key)].take_if(|(slot_key, _)| *slot_key == key) {
            Some((_, value)) => Some(value),
            None => run_cold(|| self.overflow.remove(&key)),
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(&V) -> bool) {
        self.slots.iter_mut().for_each(|slot| drop(slot.take_if(|(_, value)| !is_kept(value))));
        self.overflow.retain(|_, value| is_kept(value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colliding_keys_keep_their_values() {
        let (mut map, keys) = (DirectMap::default(), 0..3 * SLOT_COUNT);
        keys.clone().for_each(|key| assert_eq!(map.insert(key, key), None));
        map.retain(|value| value % 2 == 0);
        for key in keys {
            let expected_value = (key % 2 == 0).then_some(key);
            assert_eq!(map.get(key).copied(), expected_value);
            assert_eq!((map.remove(key), map.remove(key)), (expected_value, None));
        }
    }
}
