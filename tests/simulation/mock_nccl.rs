//! Makes NCCL's calls: leases buffers from the pool, verifies each byte, and reuses buffers at
//! once.

use std::collections::VecDeque;

use rustnet::connection::{Comm, RecvBuffer, RecvComm, SendComm};
use rustnet::error::{Error, Result};
use rustnet::memory::MrHandle;
use rustnet::transport::MAX_INFLIGHT;

use crate::buffer_pool::{POISON_BYTE, SLOT_BYTES};
use crate::schedule::{Message, Workload};
use crate::simulator::{RECEIVER, SENDER, SharedSimulator, Side};

/// The data-path calls of either kind of comm.
pub trait NcclComm: Comm + 'static {
    const SIDE: Side;
    /// Calls `isend` or `irecv`, and returns the request id.
    fn post_request(&mut self, buffers: &[RecvBuffer]) -> Result<Option<u32>>;
    /// Calls `test`, and returns the size of each message if the request is complete.
    fn test_request(&mut self, request_id: u32) -> Result<Option<Vec<usize>>>;
}

impl NcclComm for SendComm {
    const SIDE: Side = SENDER;

    fn post_request(&mut self, buffers: &[RecvBuffer]) -> Result<Option<u32>> {
        self.isend(buffers[0].mr_handle, buffers[0].range, buffers[0].tag)
    }

    fn test_request(&mut self, request_id: u32) -> Result<Option<Vec<usize>>> {
        Ok(self.test(request_id)?.map(|size_bytes| vec![size_bytes]))
    }
}

impl NcclComm for RecvComm {
    const SIDE: Side = RECEIVER;

    fn post_request(&mut self, buffers: &[RecvBuffer]) -> Result<Option<u32>> {
        self.irecv(buffers, false)
    }

    fn test_request(&mut self, request_id: u32) -> Result<Option<Vec<usize>>> {
        let mut sizes = Vec::new();
        Ok(self.test(request_id, |size_bytes| sizes.push(size_bytes))?.then_some(sizes))
    }
}

struct PostedRequest {
    id: u32,
    /// Each message with its slot in the buffer pool.
    messages: Vec<(usize, Message)>,
}

pub struct MockNccl {
    simulator: SharedSimulator,
    pub mr_handle: MrHandle,
    unposted_requests: VecDeque<Vec<Message>>,
    max_posted_count: usize,
    reorder_window: usize,
    free_slot_indices: Vec<usize>,
    next_seq: u32,
    posted_requests: Vec<PostedRequest>,
    /// Set once the connection is established, and cleared at deregistration.
    pub is_active: bool,
    pub error: Option<Error>,
}

impl MockNccl {
    pub fn new(simulator: SharedSimulator, mr_handle: MrHandle, workload: Workload) -> Self {
        Self {
            simulator,
            mr_handle,
            unposted_requests: workload.requests.into(),
            max_posted_count: workload.max_posted_count,
            reorder_window: workload.reorder_window,
            free_slot_indices: (0..MAX_INFLIGHT).collect(),
            next_seq: 0,
            posted_requests: Vec::new(),
            is_active: false,
            error: None,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.unposted_requests.is_empty() && self.posted_requests.is_empty()
    }

    /// Posts a request, tests one, or both. Returns whether a call made progress or failed.
    pub fn post_and_test_requests<C: NcclComm>(&mut self, comm: &mut C) -> bool {
        if !self.is_active || self.error.is_some() {
            return false;
        }
        let poll_result = self.post_next_request(comm).and_then(|has_posted| {
            let skips_test = has_posted && !self.simulator.lock().sample_one_in(4);
            Ok(skips_test || self.test_one_request(comm)? || has_posted)
        });
        poll_result.unwrap_or_else(|error| {
            self.error = Some(error);
            true
        })
    }

    /// Returns the position of the next request to post. Sends with one tag keep their order.
    fn choose_next_request(&self) -> usize {
        let (requests, rng) = (&self.unposted_requests, &mut self.simulator.lock().rng);
        if self.reorder_window == 1 || rng.bool() {
            return 0;
        }
        let tag = requests[rng.usize(..requests.len().min(self.reorder_window))][0].tag;
        requests.iter().position(|messages| messages[0].tag == tag).unwrap()
    }

    fn post_next_request<C: NcclComm>(&mut self, comm: &mut C) -> Result<bool> {
        if self.unposted_requests.is_empty() || self.posted_requests.len() >= self.max_posted_count
        {
            return Ok(false);
        }
        let request_index = self.choose_next_request();
        let messages = &self.unposted_requests[request_index];
        let first_slot_offset = self.free_slot_indices.len() - messages.len();
        let slot_indices = &self.free_slot_indices[first_slot_offset..];
        let mut buffers = Vec::new();
        for ((&slot_index, message), seq) in slot_indices.iter().zip(messages).zip(self.next_seq..)
        {
            let pool = &mut self.simulator.lock().hosts[C::SIDE].buffers;
            pool.lease_slot(slot_index, seq);
            let buffer_bytes = if C::SIDE == SENDER {
                let payload = message.generate_payload();
                pool.get_slot_bytes(slot_index)[..payload.len()].copy_from_slice(&payload);
                message.send_bytes
            } else {
                message.capacity_bytes
            };
            let range = pool.get_slot_range(slot_index).get_subrange(0, buffer_bytes);
            buffers.push(RecvBuffer { mr_handle: Some(self.mr_handle), range, tag: message.tag });
        }
        let Some(id) = comm.post_request(&buffers)? else {
            let pool = &mut self.simulator.lock().hosts[C::SIDE].buffers;
            slot_indices.iter().for_each(|slot_index| pool.release_slot(*slot_index));
            return Ok(false);
        };
        self.next_seq += messages.len() as u32;
        let slot_indices = self.free_slot_indices.drain(first_slot_offset..);
        let messages =
            slot_indices.zip(self.unposted_requests.remove(request_index).unwrap()).collect();
        self.posted_requests.push(PostedRequest { id, messages });
        Ok(true)
    }

    /// Tests the oldest request or, at times, a random one. Returns whether it was complete.
    fn test_one_request<C: NcclComm>(&mut self, comm: &mut C) -> Result<bool> {
        if self.posted_requests.is_empty() {
            return Ok(false);
        }
        let is_random = self.simulator.lock().sample_one_in(4);
        let candidate_count = if is_random { self.posted_requests.len() } else { 1 };
        let request_index = self.simulator.lock().rng.usize(..candidate_count);
        let Some(sizes) = comm.test_request(self.posted_requests[request_index].id)? else {
            return Ok(false);
        };
        let PostedRequest { id, messages } = self.posted_requests.remove(request_index);
        let expected_sizes =
            Vec::from_iter(messages.iter().map(|(_, message)| message.get_delivered_bytes()));
        assert_eq!(sizes, expected_sizes, "request {id} has incorrect sizes");
        let mut simulator = self.simulator.lock();
        for (slot_index, message) in messages {
            let pool = &mut simulator.hosts[C::SIDE].buffers;
            let (payload, trailing_bytes) =
                pool.get_slot_bytes(slot_index).split_at(message.get_delivered_bytes());
            assert!(
                message.generate_payload().starts_with(payload),
                "request {id} has incorrect bytes"
            );
            let is_tail_intact =
                C::SIDE == SENDER || [POISON_BYTE; SLOT_BYTES].starts_with(trailing_bytes);
            assert!(is_tail_intact, "request {id} was written beyond its size");
            pool.release_slot(slot_index);
            self.free_slot_indices.push(slot_index);
            if C::SIDE == RECEIVER {
                simulator.record_coverage("message: verified");
            } else if !simulator.completed_seqs.contains(&id) {
                simulator.record_coverage("send: delivered without a send completion");
            }
        }
        Ok(true)
    }
}
