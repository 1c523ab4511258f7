//! Continuous traffic on one connection, with every byte verified.

use std::collections::VecDeque;

use rustnet_host::{Buffer, Error, MemoryType, RegisteredBuffer, Request};
use rustnet_test::{TestComm, cu};

/// Rounds in flight. An equal number of rounds' buffers stay idle, to detect late writes.
pub const MAX_INFLIGHT_ROUNDS: usize = 4;
const IDLE_SEED: usize = 0;

#[derive(Clone, Copy)]
pub struct TrafficConfig {
    /// Messages in a round, which is one receive.
    pub group_size: usize,
    pub max_message_bytes: usize,
    pub memory_type: MemoryType,
    /// As for LL and LL128: no flush, and the receive may complete before its data is placed.
    pub is_gpu_polled: bool,
    /// NCCL calls `iflush` after a receive only before Hopper.
    pub needs_flush: bool,
}

/// Both sides derive each message's size and contents from its sequence number.
/// A round of empty messages ends the stream.
pub struct Stream {
    pub comm: TestComm,
    traffic: TrafficConfig,
    slots: RegisteredBuffer,
    /// Host memory in which the contents of a GPU buffer are generated and verified.
    staging_buffer: Buffer,
    /// Outstanding requests, each with the sequence number of its first message.
    requests: VecDeque<(usize, Request)>,
    /// The first sequence number of a completed polled receive whose data is not yet visible.
    unplaced_seq: Option<usize>,
    posted_count: usize,
    completed_count: usize,
    /// The first sequence number of the sender's empty round, set by `stop_posting`.
    end_seq: Option<usize>,
    pub has_ended: bool,
}

impl Stream {
    pub fn new(mut comm: TestComm, traffic: TrafficConfig) -> Self {
        comm.memory_type = traffic.memory_type;
        let slots = comm.register_buffer(comm.allocate_buffer(
            2 * MAX_INFLIGHT_ROUNDS * traffic.group_size * traffic.max_message_bytes,
        ));
        let stream = Self {
            comm,
            traffic,
            slots,
            staging_buffer: Buffer::allocate_host(traffic.max_message_bytes).unwrap(),
            requests: VecDeque::new(),
            unplaced_seq: None,
            posted_count: 0,
            completed_count: 0,
            end_seq: None,
            has_ended: false,
        };
        (0..2 * MAX_INFLIGHT_ROUNDS * traffic.group_size)
            .for_each(|slot_index| stream.fill_region(stream.get_slot(slot_index), IDLE_SEED));
        stream
    }

    pub fn round_count(&self) -> usize {
        self.completed_count / self.traffic.group_size
    }

    pub fn stop_posting(&mut self) {
        self.end_seq.get_or_insert(self.posted_count.next_multiple_of(self.traffic.group_size));
    }

    /// Makes progress without blocking. If `should_post` is false, posts no new requests.
    pub fn advance_stream(&mut self, should_post: bool) -> Result<(), Error> {
        if self.comm.is_sender { self.poll_sends() } else { self.poll_receives() }?;
        while should_post
            && !self.has_ended
            && self.posted_count - self.completed_count
                < MAX_INFLIGHT_ROUNDS * self.traffic.group_size
        {
            let request = if self.comm.is_sender { self.post_send() } else { self.post_receive() }?;
            let Some(request) = request else { break };
            self.requests.push_back((self.posted_count, request));
            self.posted_count += request.buffer_count;
        }
        Ok(())
    }

    fn get_slot(&self, seq: usize) -> RegisteredBuffer {
        let TrafficConfig { group_size, max_message_bytes, .. } = self.traffic;
        self.slots.slice(
            seq % (2 * MAX_INFLIGHT_ROUNDS * group_size) * max_message_bytes,
            max_message_bytes,
        )
    }

    fn get_message(&self, seq: usize) -> RegisteredBuffer {
        let len =
            [self.traffic.max_message_bytes, 8, self.traffic.max_message_bytes / 3, 1000, 129]
                [seq % 5];
        self.get_slot(seq).slice(0, len)
    }

    fn get_tag(&self, seq: usize) -> i32 {
        (seq % self.traffic.group_size) as i32
    }

    fn post_send(&self) -> Result<Option<Request>, Error> {
        let mut message = self.get_message(self.posted_count);
        match self.end_seq {
            Some(end_seq) if self.posted_count == end_seq + self.traffic.group_size => {
                return Ok(None);
            }
            Some(end_seq) if self.posted_count >= end_seq => message = message.slice(0, 0),
            _ => self.fill_region(message, 1 + self.posted_count),
        }
        self.comm.net.isend(self.comm.comm, message, self.get_tag(self.posted_count))
    }

    fn poll_sends(&mut self) -> Result<(), Error> {
        while let Some(&(seq, request)) = self.requests.front()
            && self.comm.net.test(request)?.is_some()
        {
            self.requests.pop_front();
            self.fill_region(self.get_message(seq), IDLE_SEED);
            self.completed_count += 1;
        }
        self.has_ended = self
            .end_seq
            .is_some_and(|end_seq| self.completed_count == end_seq + self.traffic.group_size);
        Ok(())
    }

    /// Returns a round's sequence numbers in reverse send order, so that only tags can match
    /// buffers to sends.
    fn list_round_seqs(&self, first_seq: usize) -> impl Iterator<Item = usize> + use<> {
        (first_seq..first_seq + self.traffic.group_size).rev()
    }

    fn post_receive(&self) -> Result<Option<Request>, Error> {
        let buffers: Vec<_> = self
            .list_round_seqs(self.posted_count)
            .map(|seq| (self.get_slot(seq), self.get_tag(seq)))
            .collect();
        for (slot, _) in &buffers {
            self.copy_to_host(*slot)
                .verify_pattern(IDLE_SEED)
                .expect("an idle buffer must not be written");
        }
        match self.traffic.is_gpu_polled {
            true => self.comm.net.irecv_polled(self.comm.comm, buffers[0].0, 0),
            false => self.comm.net.irecv(self.comm.comm, &buffers),
        }
    }

    fn poll_receives(&mut self) -> Result<(), Error> {
        while !self.has_ended {
            let Some(first_seq) = self
                .unplaced_seq
                .take()
                .map_or_else(|| self.complete_oldest_receive(), |seq| Ok(Some(seq)))?
            else {
                break;
            };
            for seq in self.list_round_seqs(first_seq) {
                match self.copy_to_host(self.get_message(seq)).verify_pattern(1 + seq) {
                    Ok(()) => self.fill_region(self.get_message(seq), IDLE_SEED),
                    Err(_) if self.traffic.is_gpu_polled => {
                        self.unplaced_seq = Some(first_seq);
                        return Ok(());
                    }
                    Err(mismatch) => panic!("in message {seq}, {mismatch}"),
                }
            }
            self.completed_count += self.traffic.group_size;
        }
        Ok(())
    }

    /// Completes the oldest receive, flushes it if NCCL would, and returns its first sequence
    /// number.
    fn complete_oldest_receive(&mut self) -> Result<Option<usize>, Error> {
        let Some(&(first_seq, request)) = self.requests.front() else { return Ok(None) };
        let Some(sizes) = self.comm.net.test(request)? else { return Ok(None) };
        self.requests.pop_front();
        self.has_ended = sizes.iter().all(|size_bytes| *size_bytes == 0);
        if self.has_ended {
            return Ok(None);
        }
        let messages: Vec<_> =
            self.list_round_seqs(first_seq).map(|seq| self.get_message(seq)).collect();
        let expected_sizes: Vec<_> =
            messages.iter().map(|message| message.buffer.len() as i32).collect();
        assert_eq!(sizes[..], expected_sizes, "received sizes of the round at seq {first_seq}");
        if self.traffic.needs_flush && !self.traffic.is_gpu_polled {
            self.comm.flush_regions(&messages);
        }
        Ok(Some(first_seq))
    }

    /// Returns the contents of every buffer.
    pub fn read_all_buffers(&self) -> Vec<Vec<u8>> {
        (0..2 * MAX_INFLIGHT_ROUNDS * self.traffic.group_size)
            .map(|slot_index| self.copy_to_host(self.get_slot(slot_index)).read_bytes())
            .collect()
    }

    fn fill_region(&self, RegisteredBuffer { buffer, .. }: RegisteredBuffer, seed: usize) {
        if buffer.memory_type() == MemoryType::Host {
            return buffer.fill_pattern(seed);
        }
        self.staging_buffer.slice(0, buffer.len()).fill_pattern(seed);
        cu!(cuMemcpyHtoD_v2(buffer.address(), self.staging_buffer.address(), buffer.len()));
    }

    fn copy_to_host(&self, RegisteredBuffer { buffer, .. }: RegisteredBuffer) -> Buffer {
        if buffer.memory_type() == MemoryType::Host {
            return buffer;
        }
        cu!(cuMemcpyDtoH_v2(self.staging_buffer.address(), buffer.address(), buffer.len()));
        self.staging_buffer.slice(0, buffer.len())
    }
}
