//! Checks that only the constructors allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rustnet_codec::{Decoder, Encoder, Level, MAX_BLOCK_BYTES};

thread_local! {
    static ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
}

struct CountingAllocator;

// SAFETY: Both methods forward to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        // SAFETY: The caller meets the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System.alloc` with this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn encoding_and_decoding_do_not_allocate() {
    let mut rng = fastrand::Rng::with_seed(0);
    // LL lines of fp32 values, half of which are zero, take every step.
    let block: Vec<u8> = (0..MAX_BLOCK_BYTES / 8)
        .flat_map(|_| [(rng.f32() - 0.5).max(0.0).to_bits(), 1])
        .flat_map(u32::to_le_bytes)
        .collect();
    let (mut encoded_block, mut decoded_block) = (vec![0; block.len()], vec![0; block.len()]);
    let (mut encoder, mut decoder) = (Encoder::new(), Decoder::new());

    let initial_count = ALLOCATION_COUNT.get();
    for level in [Level::Fast, Level::Dense] {
        let encoded_bytes = encoder.encode_block(&block, level, &mut encoded_block).unwrap();
        decoder.decode_block(&encoded_block[..encoded_bytes], &mut decoded_block).unwrap();
        assert!(decoded_block == block);
    }
    assert_eq!(ALLOCATION_COUNT.get(), initial_count);
}
