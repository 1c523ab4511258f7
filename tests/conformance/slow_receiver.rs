//! A TCP sender stops waiting for a receiver whose acknowledgements are slow.

use std::thread;
use std::time::Duration;

use rustnet_test::{TestCase, fill_buffer, verify_buffer};

use crate::fixture::{Fixture, HostContext, KIB};
use crate::traffic::SENTINEL_SEED;

/// Too large to be copied while acknowledgements are fast, and small enough for a socket's buffer.
const MESSAGE_BYTES: usize = 64 * KIB;

pub fn list_cases() -> Vec<TestCase> {
    let name = "large_send_completes_before_its_slow_receive";
    vec![Fixture::new_tcp().make_two_host_case(name, large_send_completes_before_its_slow_receive)]
}

fn large_send_completes_before_its_slow_receive(context: &HostContext) {
    let connection = context.connect_comm();
    let region = connection.allocate_region(MESSAGE_BYTES, SENTINEL_SEED);
    for seed in 0..8 {
        context.wait_at_barrier("next message");
        if !context.is_sender {
            thread::sleep(Duration::from_millis(50));
        }
        connection.transfer_and_verify_message(region, seed);
    }
    if context.is_sender {
        connection.transfer_and_verify_message(region, 100);
        fill_buffer(region.buffer, SENTINEL_SEED);
    }
    context.wait_at_barrier("send completed");
    if !context.is_sender {
        assert_eq!(connection.try_transfer(region).unwrap(), MESSAGE_BYTES);
        verify_buffer(region.buffer, 100).unwrap();
    }
    context.close_after_barrier(connection);
}
