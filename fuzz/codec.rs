//! Decodes arbitrary bytes, and round-trips them at both levels. `docs/compression.md` has the
//! command.

#![no_main]

#[path = "../crates/codec/src/tests/reference.rs"]
mod reference;

use std::cell::RefCell;

use rustnet_codec::{Decoder, Encoder, Level, MAX_BLOCK_BYTES};

thread_local! {
    // Reused, so that bytes of an earlier block would show in the output.
    static CODEC: RefCell<(Encoder, Decoder)> = RefCell::default();
}

fn decode_block(decoder: &mut Decoder, encoded: &[u8], decoded_bytes: usize) -> Option<Vec<u8>> {
    let mut output = vec![0xa5; decoded_bytes];
    let decoded = decoder.decode_block(encoded, &mut output).ok().map(|()| output);
    assert!(decoded == reference::decode_block(encoded, decoded_bytes), "the decoders differ");
    decoded
}

fn check_input(encoder: &mut Encoder, decoder: &mut Decoder, input: &[u8]) {
    let Some((&[low, high, shift, xor_mask], bytes)) = input.split_first_chunk() else { return };
    let parameter = usize::from(u16::from_le_bytes([low, high]));
    decode_block(decoder, bytes, ((parameter * 4) >> (shift % 16)).min(MAX_BLOCK_BYTES + 1));

    for level in [Level::Fast, Level::Dense] {
        let mut encoded = vec![0; bytes.len()];
        let Some(encoded_bytes) = encoder.encode_block(bytes, level, &mut encoded) else {
            continue;
        };
        encoded.truncate(encoded_bytes);
        assert!(decode_block(decoder, &encoded, bytes.len()).as_deref() == Some(bytes));
        // A nearly valid block reaches checks that arbitrary bytes seldom do.
        encoded[parameter % encoded_bytes] ^= xor_mask;
        decode_block(decoder, &encoded, bytes.len());
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    CODEC.with_borrow_mut(|(encoder, decoder)| check_input(encoder, decoder, input));
});
