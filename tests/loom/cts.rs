//! A NIC may write the words of a CTS in any order, over an older CTS in the same FIFO slot.

use std::sync::Arc;

use loom::sync::atomic::AtomicU64;
use rustnet::loom_exports::CtsCodec;
use rustnet::transport::{Cts, MAX_INFLIGHT, MAX_RAILS};

use crate::{check_model, spawn_thread};

const SALT: u64 = 0x1234_5678_9abc_def0;
const FIFO_POSITION: u32 = MAX_INFLIGHT as u32 + 5;
const OLD_CTS: Cts =
    Cts { seq: 5, tag: 7, ends_group: false, capacity_bytes: 64, address: 4096, rkeys: [1; _] };
const NEW_CTS: Cts = Cts {
    seq: 9,
    tag: -3,
    ends_group: true,
    capacity_bytes: 1 << 30,
    address: 8192,
    rkeys: [2; _],
};

/// Asserts that a read during the overwrite yields `NEW_CTS` or nothing.
fn assert_overwrite_is_atomic(old_salt: u64, old_position: u32) {
    for rail_count in [2, MAX_RAILS] {
        let mut expected_cts = NEW_CTS;
        expected_cts.rkeys[rail_count..].fill(0);
        check_model(move || {
            let (codec, slot) = (CtsCodec::new(SALT), Arc::new([0; 8].map(AtomicU64::new)));
            CtsCodec::new(old_salt).encode_cts(old_position, &OLD_CTS, rail_count, &*slot);
            let nic_slot = slot.clone();
            let nic_thread = spawn_thread(move || {
                codec.encode_cts(FIFO_POSITION, &NEW_CTS, rail_count, &*nic_slot)
            });
            let sender_slot = slot.clone();
            let sender_thread =
                spawn_thread(move || codec.decode_cts(FIFO_POSITION, rail_count, &*sender_slot));
            assert!(sender_thread.join().unwrap().is_none_or(|cts| cts == expected_cts));
            nic_thread.join().unwrap();
            assert_eq!(codec.decode_cts(FIFO_POSITION, rail_count, &*slot), Some(expected_cts));
        });
    }
}

#[test]
fn cts_written_after_fifo_wraparound_is_never_torn() {
    assert_overwrite_is_atomic(SALT, FIFO_POSITION - MAX_INFLIGHT as u32);
}

#[test]
fn cts_written_over_that_of_previous_qp_set_is_never_torn() {
    assert_overwrite_is_atomic(1, FIFO_POSITION);
}
