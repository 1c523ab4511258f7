//! The CUDA query at each message, which is skipped only for an allocation that has a request in
//! flight. The cases use receives, which stay in flight until the test sends.

use rustnet_host::{RegisteredBuffer, Request};
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{TestCase, cu, verify_buffer};

use crate::assert_contains;
use crate::comm_pair::{self, CommPair, make_healthy_env};

const MESSAGE_BYTES: usize = 4096;
const SEED: usize = 7;

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, body: fn(&Segments)| {
        let name = format!("mapping_queries::{name}");
        comm_pair::make_comm_pair_case(&name, make_healthy_env(), move |pair| {
            body(&Segments::new(pair))
        })
    };
    vec![
        make_case("busy_allocation_is_not_queried", check_query_counts)
            .ignore_if(gpu::is_real_gpu(), "only the mock driver counts its calls"),
        make_case("remap_after_skipped_queries_is_detected", check_remap_after_burst),
        make_case("unmap_of_another_segment_is_detected", |segments| {
            segments.post_recv(0);
            segments.assert_unmap_is_detected(1, &[segments.slice_message(1)]);
        }),
        make_case("unmap_under_the_end_of_a_message_is_detected", |segments| {
            segments.post_recv(0);
            let message = segments.destination.slice(SEGMENT_BYTES - 1, 2);
            segments.assert_unmap_is_detected(1, &[message]);
        }),
        make_case("unmap_of_a_segment_that_was_busy_is_detected", |segments| {
            let [first_request, _] = [0, 1].map(|index| segments.post_recv(index));
            segments.complete_recv(first_request, 0);
            segments.assert_unmap_is_detected(0, &[segments.slice_message(0)]);
        }),
        make_case("unmap_after_an_out_of_order_completion_is_detected", check_out_of_order),
        make_case("unmap_before_a_grouped_receive_is_detected", |segments| {
            segments.complete_recv(segments.post_recv(0), 0);
            segments.assert_unmap_is_detected(0, &[segments.slice_message(0); 2]);
        }),
    ]
}

/// A receive buffer of two mappings, whose keys the comm has cached.
struct Segments<'a> {
    pair: &'a CommPair<'a>,
    source: RegisteredBuffer,
    destination: RegisteredBuffer,
}

impl<'a> Segments<'a> {
    fn new(pair: &'a CommPair<'a>) -> Self {
        let source = pair.sender.allocate_region(MESSAGE_BYTES, SEED);
        let destination = pair.receiver.register_buffer(gpu::alloc_segments(2));
        let segments = Self { pair, source, destination };
        segments.complete_recv(segments.post_recv(0), 0);
        segments
    }

    fn slice_message(&self, segment_index: usize) -> RegisteredBuffer {
        self.destination.slice(segment_index * SEGMENT_BYTES, MESSAGE_BYTES)
    }

    fn post_recv(&self, segment_index: usize) -> Request {
        self.pair.receiver.post_request(self.slice_message(segment_index), 0)
    }

    fn send_message(&self, tag: i32) {
        self.pair.sender.wait_for_request(self.pair.sender.post_request(self.source, tag));
    }

    /// `request` must be the oldest receive.
    fn complete_recv(&self, request: Request, segment_index: usize) {
        let message = self.slice_message(segment_index);
        self.send_message(0);
        self.pair.receiver.wait_for_request(request);
        self.pair.receiver.flush_regions(&[message]);
        verify_buffer(message.buffer, SEED).unwrap();
    }

    /// Unmaps a segment, and expects an `irecv` of `messages` to fail.
    #[track_caller]
    fn assert_unmap_is_detected(&self, segment_index: usize, messages: &[RegisteredBuffer]) {
        gpu::unmap_range(
            self.destination.buffer.slice(segment_index * SEGMENT_BYTES, SEGMENT_BYTES),
        );
        let group = Vec::from_iter(messages.iter().copied().zip(0..));
        let error = self.pair.net.irecv(self.pair.receiver.comm, &group).unwrap_err();
        assert_contains(error, "refused");
    }
}

fn check_query_counts(segments: &Segments) {
    let post_and_count_queries = || {
        let initial_count = cu!(mockGetPointerQueryCount(out));
        (segments.post_recv(0), cu!(mockGetPointerQueryCount(out)) - initial_count)
    };
    for _ in 0..2 {
        let [(first_request, first_count), (second_request, second_count)] =
            [(); 2].map(|()| post_and_count_queries());
        segments.complete_recv(first_request, 0);
        let (third_request, third_count) = post_and_count_queries();
        assert_eq!([first_count, second_count, third_count], [1, 0, 0]);
        segments.complete_recv(second_request, 0);
        segments.complete_recv(third_request, 0);
    }
}

fn check_remap_after_burst(segments: &Segments) {
    for _ in 0..3 {
        for request in [0; 3].map(|index| segments.post_recv(index)) {
            segments.complete_recv(request, 0);
        }
        gpu::remap_range(segments.destination.buffer.slice(0, SEGMENT_BYTES));
    }
}

/// The later buffer of a group completes, while the earlier one keeps the registration in use.
fn check_out_of_order(segments: &Segments) {
    let CommPair { net, receiver, .. } = segments.pair;
    let request =
        receiver.post_group(&[(segments.slice_message(0), 0), (segments.slice_message(1), 1)]);
    segments.send_message(1);
    assert!(net.test(request).unwrap().is_none());
    segments.assert_unmap_is_detected(1, &[segments.slice_message(1)]);
}
