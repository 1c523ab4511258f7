//! The network calls of NCCL's proxy thread during a ring all-reduce.
//!
//! Each rank forwards what it has received, so one that polls late or completes a send late delays
//! all the others. As in NCCL, the thread yields only after a pass with no progress.

use std::collections::VecDeque;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use rustnet_host::{NetContext, Poller, Request};

use crate::mesh::{Endpoint, Mesh};

/// The Simple protocol moves a chunk as two messages, and a connection's buffer holds two chunks.
const MESSAGES_PER_CHUNK: usize = 2;
const MAX_IN_FLIGHT: usize = 2 * MESSAGES_PER_CHUNK;

/// The requests of one all-reduce on one comm.
struct RequestWindow {
    endpoint: Endpoint,
    requests: VecDeque<Request>,
    completed_count: usize,
}

impl RequestWindow {
    /// Posts a request if fewer than `ready_count` have been, and else tests the oldest. Returns
    /// whether that made progress.
    fn poll(&mut self, net: &NetContext, ready_count: usize) -> Result<bool> {
        if self.completed_count + self.requests.len() < ready_count
            && self.requests.len() < MAX_IN_FLIGHT
            && let Some(request) = self.endpoint.post_request(net)?
        {
            self.requests.push_back(request);
            return Ok(true);
        }
        let Some(&oldest_request) = self.requests.front() else { return Ok(false) };
        let is_complete = net.test(oldest_request)?.is_some();
        if is_complete {
            self.requests.pop_front();
            self.completed_count += 1;
        }
        Ok(is_complete)
    }
}

/// Runs one all-reduce among `rank_count` ranks over the ring connections of `mesh`.
pub fn run_all_reduce(mesh: &Mesh, rank_count: usize) -> Result<()> {
    let message_count = 2 * (rank_count - 1) * MESSAGES_PER_CHUNK;
    let create_window =
        |&endpoint| RequestWindow { endpoint, requests: VecDeque::new(), completed_count: 0 };
    let (send_windows, recv_windows) =
        (mesh.senders.iter().map(create_window), mesh.receivers.iter().map(create_window));
    let mut channels = Vec::from_iter(send_windows.zip(recv_windows));
    let deadline = Instant::now() + Poller::YIELDING.timeout;
    while channels.iter().any(|(send_window, recv_window)| {
        send_window.completed_count.min(recv_window.completed_count) < message_count
    }) {
        let mut has_progressed = false;
        for (send_window, recv_window) in &mut channels {
            has_progressed |= recv_window.poll(&mesh.net, message_count)?;
            let ready_count = message_count.min(recv_window.completed_count + MESSAGES_PER_CHUNK);
            has_progressed |= send_window.poll(&mesh.net, ready_count)?;
        }
        if !has_progressed {
            ensure!(Instant::now() < deadline, "an all-reduce has timed out");
            thread::yield_now();
        }
    }
    Ok(())
}
