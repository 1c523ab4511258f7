//! Runs a schedule of messages as NCCL's proxy thread would, and verifies every byte.
//!
//! Each message has a separate slot at an odd address: guard bytes, its buffer, and guard bytes.

use std::collections::VecDeque;

use rustnet_host::{RegisteredBuffer, Request, Sizes};
use rustnet_test::{TestComm, fill_buffer, verify_buffer, wait_until};

const GUARD_BYTES: usize = 67;
/// Fill seed of bytes that no message may write, and of a send buffer after completion.
pub const SENTINEL_SEED: usize = 0;
/// Number of incomplete receives that a comm must accept.
pub const MAX_INFLIGHT_RECVS: usize = 32;

#[derive(Clone, Debug)]
pub struct Message {
    pub size_bytes: usize,
    /// Bytes by which the receive buffer exceeds `size_bytes`.
    pub extra_bytes: usize,
}

impl Message {
    fn get_footprint_bytes(&self) -> usize {
        self.size_bytes + self.extra_bytes + 2 * GUARD_BYTES
    }
}

/// Returns the bytes of memory that `schedule` needs.
pub fn get_footprint_bytes(schedule: &[Group]) -> usize {
    schedule.iter().flat_map(|group| &group.messages).map(Message::get_footprint_bytes).sum()
}

/// One receive, and the sends that fill it. A message's tag is its index, plus an offset.
#[derive(Clone, Debug)]
pub struct Group {
    pub messages: Vec<Message>,
    /// The indexes of the messages, in the order in which they are sent.
    pub send_order: Vec<usize>,
    /// Whether a GPU kernel polls the buffer, which makes the completion optional.
    pub is_gpu_polled: bool,
}

impl Group {
    pub fn from_sizes(message_sizes: &[usize]) -> Self {
        let messages = message_sizes
            .iter()
            .map(|&size_bytes| Message { size_bytes, extra_bytes: 0 })
            .collect();
        Self { messages, send_order: (0..message_sizes.len()).collect(), is_gpu_polled: false }
    }

    pub fn new_gpu_polled(size_bytes: usize) -> Self {
        Self { is_gpu_polled: true, ..Self::from_sizes(&[size_bytes]) }
    }

    pub fn with_extra_bytes(mut self, extra_bytes: usize) -> Self {
        self.messages.iter_mut().for_each(|message| message.extra_bytes = extra_bytes);
        self
    }
}

pub fn make_single_groups(message_sizes: &[usize]) -> Vec<Group> {
    message_sizes.iter().map(|&size_bytes| Group::from_sizes(&[size_bytes])).collect()
}

struct Slot {
    region: RegisteredBuffer,
    message: Message,
    seed: usize,
    tag: i32,
}

impl Slot {
    fn payload(&self) -> RegisteredBuffer {
        self.region.slice(GUARD_BYTES, self.message.size_bytes)
    }

    fn recv_buffer(&self) -> RegisteredBuffer {
        self.region.slice(GUARD_BYTES, self.message.size_bytes + self.message.extra_bytes)
    }

    fn guard_regions(&self) -> [RegisteredBuffer; 2] {
        let Message { size_bytes, extra_bytes } = self.message;
        [
            self.region.slice(0, GUARD_BYTES),
            self.region.slice(GUARD_BYTES + size_bytes, extra_bytes + GUARD_BYTES),
        ]
    }
}

/// A schedule, laid out in one comm's registered memory.
pub struct Traffic<'a> {
    connection: &'a TestComm,
    /// The slots of each request, and whether the request is GPU-polled.
    requests: Vec<(Vec<Slot>, bool)>,
    posted_count: usize,
    in_flight_requests: VecDeque<Request>,
}

impl<'a> Traffic<'a> {
    pub fn new(connection: &'a TestComm, schedule: &[Group]) -> Self {
        Self::with_arena(
            connection,
            connection.register_buffer(connection.allocate_buffer(get_footprint_bytes(schedule))),
            schedule,
        )
    }

    pub fn with_arena(
        connection: &'a TestComm,
        arena: RegisteredBuffer,
        schedule: &[Group],
    ) -> Self {
        let (mut requests, mut offset, mut seed) = (Vec::new(), 0, SENTINEL_SEED);
        for group in schedule {
            let mut slots = Vec::new();
            for (tag, message) in (100..).zip(&group.messages) {
                let region = arena.slice(offset, message.get_footprint_bytes());
                (offset, seed) = (offset + message.get_footprint_bytes(), seed + 1);
                let slot = Slot { region, message: message.clone(), seed, tag };
                fill_buffer(
                    slot.payload().buffer,
                    if connection.is_sender { seed } else { SENTINEL_SEED },
                );
                slot.guard_regions()
                    .iter()
                    .for_each(|guard| fill_buffer(guard.buffer, SENTINEL_SEED));
                slots.push(Some(slot));
            }
            if connection.is_sender {
                let take_send_request =
                    |&index: &usize| (Vec::from_iter(slots[index].take()), false);
                requests.extend(group.send_order.iter().map(take_send_request));
            } else {
                requests.push((slots.into_iter().flatten().collect(), group.is_gpu_polled));
            }
        }
        Self { connection, requests, posted_count: 0, in_flight_requests: VecDeque::new() }
    }

    /// Tries to post the next request. Returns whether the plugin accepted it.
    pub fn post_next_request(&mut self) -> bool {
        let TestComm { net, comm, is_sender, .. } = self.connection;
        let Some((slots, is_gpu_polled)) = self.requests.get(self.posted_count) else {
            return false;
        };
        let request = match (is_sender, is_gpu_polled) {
            (true, _) => net.isend(*comm, slots[0].payload(), slots[0].tag),
            (false, true) => net.irecv_polled(*comm, slots[0].recv_buffer(), slots[0].tag),
            (false, false) => net.irecv(
                *comm,
                &Vec::from_iter(slots.iter().map(|slot| (slot.recv_buffer(), slot.tag))),
            ),
        };
        let Some(request) = request.unwrap() else { return false };
        self.in_flight_requests.push_back(request);
        self.posted_count += 1;
        true
    }

    /// Posts every request, and tests none.
    pub fn post_all_groups(&mut self) {
        while self.posted_count < self.requests.len() {
            wait_until("the plugin to accept a request", || self.post_next_request().then_some(()));
        }
    }

    /// Tests the oldest request. Returns whether it completed.
    pub fn test_oldest_request(&mut self) -> bool {
        let Some(&oldest_request) = self.in_flight_requests.front() else { return false };
        let Some(message_sizes) = self.connection.net.test(oldest_request).unwrap() else {
            return false;
        };
        self.verify_completion(self.posted_count - self.in_flight_requests.len(), message_sizes);
        self.in_flight_requests.pop_front();
        true
    }

    fn verify_completion(&self, request_index: usize, message_sizes: Sizes) {
        let (slots, is_gpu_polled) = &self.requests[request_index];
        if *is_gpu_polled {
            // The request may complete before its data has arrived.
            return;
        }
        let expected_sizes =
            Vec::from_iter(slots.iter().map(|slot| slot.message.size_bytes as i32));
        assert_eq!(message_sizes[..], expected_sizes, "the sizes of request {request_index}");
        if self.connection.is_sender {
            // NCCL reuses the buffer as soon as the send is done.
            return fill_buffer(slots[0].payload().buffer, SENTINEL_SEED);
        }
        self.connection.flush_regions(&Vec::from_iter(slots.iter().map(Slot::payload)));
        for slot in slots {
            let verify_result = verify_buffer(slot.payload().buffer, slot.seed);
            verify_result.unwrap_or_else(|mismatch| {
                panic!("receive {request_index}, tag {}: {mismatch}", slot.tag)
            });
        }
    }

    /// Posts and tests once, with at most `max_in_flight_count` requests in flight. Returns whether
    /// either made progress.
    pub fn poll_requests_once(&mut self, max_in_flight_count: usize) -> bool {
        let has_posted =
            self.in_flight_requests.len() < max_in_flight_count && self.post_next_request();
        self.test_oldest_request() || has_posted
    }

    pub fn is_done(&self) -> bool {
        self.posted_count == self.requests.len() && self.in_flight_requests.is_empty()
    }

    /// Runs the rest of the schedule, then verifies GPU-polled messages and all guard bytes.
    pub fn finish_transfers(mut self, max_in_flight_count: usize) {
        while !self.is_done() {
            wait_until("traffic to make progress", || {
                self.poll_requests_once(max_in_flight_count).then_some(())
            });
        }
        for (index, (slots, is_gpu_polled)) in self.requests.iter().enumerate() {
            for slot in slots {
                if *is_gpu_polled {
                    wait_until("a polled message", || {
                        verify_buffer(slot.payload().buffer, slot.seed).ok()
                    });
                }
                for guard in slot.guard_regions() {
                    let verify_result = verify_buffer(guard.buffer, SENTINEL_SEED);
                    verify_result.unwrap_or_else(|mismatch| {
                        panic!("guard bytes of request {index}: {mismatch}")
                    });
                }
            }
        }
    }
}

/// Runs `schedule` with NCCL's usual eight requests in flight.
pub fn run_schedule(connection: &TestComm, schedule: &[Group]) {
    Traffic::new(connection, schedule).finish_transfers(8);
}

/// Returns a short schedule that covers each kind of message.
pub fn make_sample_schedule() -> Vec<Group> {
    let mut schedule = make_single_groups(&[1, 0, 4097, 8192, 8193, 200_003]);
    schedule.extend([
        Group::new_gpu_polled(4096),
        Group::from_sizes(&[70_001, 0, 129]),
        Group::new_gpu_polled(65536),
    ]);
    schedule.push(Group::from_sizes(&[33_333]).with_extra_bytes(1000));
    schedule
}
