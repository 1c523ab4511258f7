//! LL and LL128 kernels poll the receive buffer itself, so a flag must never be visible before its
//! data. A polling thread emulates the kernel.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rustnet_host::{Buffer, MemoryType};
use rustnet_test::{TestCase, cu, fill_buffer, gpu, wait_until};

use crate::fixture::{Fixture, HostContext, KIB, Path};
use crate::traffic::SENTINEL_SEED;

const LL128_LINE_BYTES: usize = 128;
const MESSAGE_BYTES: usize = 256 * KIB;

pub fn list_cases(fixture: &Fixture) -> Vec<TestCase> {
    // ABI version 8 has no hint that distinguishes GPU-polled receives from others.
    let name = "flags_are_written_after_data";
    Vec::from(
        [fixture.clone(), fixture.with_version(8)]
            .map(|fixture| fixture.make_two_host_case(name, flags_are_written_after_data)),
    )
}

pub fn flags_are_written_after_data(context: &HostContext) {
    assert_eq!(count_torn_messages(context), 0);
}

/// Returns the number of messages in which the polling thread saw a flag before its data.
pub fn count_torn_messages(context: &HostContext) -> usize {
    let step_count = if context.fixture.is_soft_roce() { 8 } else { 40 };
    let connection = context.connect_comm();
    let region = connection.allocate_region(MESSAGE_BYTES, SENTINEL_SEED);
    let expected_buffer = Buffer::allocate_host(MESSAGE_BYTES).unwrap();
    // NCCL uses LL128 only with GPUDirect. LL needs each 8 bytes written atomically, on any path.
    let unit_bytes =
        if connection.memory_type == MemoryType::Cuda || context.fixture.path == Path::Rdma {
            LL128_LINE_BYTES
        } else {
            8
        };
    let mut torn_count = 0;
    for step_number in 1..=step_count {
        if context.is_sender {
            fill_buffer(region.buffer, step_number);
            context.wait_at_barrier("polling");
            connection.try_transfer(region).unwrap();
            continue;
        }
        expected_buffer.fill_pattern(step_number);
        let offset = step_number * 379 * LL128_LINE_BYTES % MESSAGE_BYTES;
        let (polled_unit, expected_buffer) =
            (region.buffer.slice(offset, unit_bytes), expected_buffer.slice(offset, unit_bytes));
        let request = wait_until("a request", || {
            context.net.irecv_polled(connection.comm, region, 0).unwrap()
        });
        thread::scope(|scope| {
            let (ready_sender, ready_receiver) = mpsc::channel();
            let polling_thread = scope.spawn(move || {
                if polled_unit.memory_type() == MemoryType::Cuda {
                    gpu::init_cuda();
                }
                ready_sender.send(()).unwrap();
                is_torn(polled_unit, &expected_buffer.read_bytes())
            });
            ready_receiver.recv().unwrap();
            context.wait_at_barrier("polling");
            connection.wait_for_request(request);
            torn_count += usize::from(polling_thread.join().unwrap());
        });
        wait_until("the whole message", || {
            rustnet_test::verify_buffer(region.buffer, step_number).ok()
        });
    }
    context.close_after_barrier(connection);
    torn_count
}

/// Spins until the flag at the end of `polled_unit` is visible, then checks the data before it.
fn is_torn(polled_unit: Buffer, expected_bytes: &[u8]) -> bool {
    let words =
        Vec::from_iter(expected_bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    let last_index = words.len() - 1;
    // LL's flag is the upper half of its only word.
    let extract_flag = |word: u64| if last_index == 0 { word >> 32 } else { word };
    let start_time = Instant::now();
    loop {
        let observed_word = load_word(polled_unit, last_index);
        if extract_flag(observed_word) == extract_flag(words[last_index]) {
            return observed_word != words[last_index]
                || (0..last_index).any(|index| load_word(polled_unit, index) != words[index]);
        }
        assert!(
            start_time.elapsed() < Duration::from_secs(40),
            "timed out after 40 s waiting for the flag"
        );
        thread::yield_now();
    }
}

fn load_word(buffer: Buffer, word_index: usize) -> u64 {
    let address = buffer.slice(8 * word_index, 8).address();
    if buffer.memory_type() == MemoryType::Cuda {
        let mut word = 0_u64;
        cu!(cuMemcpyDtoH_v2(&raw mut word, address, 8));
        return word;
    }
    // SAFETY: the word is aligned and mapped.
    unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(address)) }
        .load(Ordering::Acquire)
}
