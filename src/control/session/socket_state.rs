//! The buffers of one control socket, and the detection of its stalls.

use std::time::{Duration, Instant};

use super::event::SocketId;
use super::replay::ReplayBuffer;

/// A socket is stalled when sent bytes have had no TCP acknowledgement for this long.
const STALL_TIMEOUT: Duration = Duration::from_millis(400);
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// What a check of a socket's TCP acknowledgements has found.
pub enum SocketHealth {
    /// The remote kernel has acknowledged bytes since the last check.
    Acknowledged,
    /// It is too early to tell.
    Waiting,
    /// Nothing has been acknowledged since this time.
    Stalled(Instant),
}

/// One authenticated socket of a session.
pub struct SocketState {
    pub id: SocketId,
    /// The bytes of a frame that is incomplete.
    pub recv_buffer: Vec<u8>,
    /// The number of the next numbered frame to arrive. `None` until the peer's `Resume`.
    pub next_recv_seq: Option<u64>,
    /// The bytes that the driver has yet to write.
    pub send_buffer: Vec<u8>,
    /// The number of the next frame to append to `send_buffer`.
    pub next_send_seq: u64,
    /// `None` while every written byte is known to be acknowledged.
    pub check_time: Option<Instant>,
    /// The unacknowledged bytes at the last check, and those written since.
    max_unacked_bytes: usize,
    last_progress_time: Instant,
}

impl SocketState {
    pub fn new(id: SocketId, now: Instant) -> Self {
        Self {
            id,
            recv_buffer: Vec::new(),
            next_recv_seq: None,
            send_buffer: Vec::new(),
            next_send_seq: 0,
            check_time: None,
            max_unacked_bytes: 0,
            last_progress_time: now,
        }
    }

    /// Whether TCP is known to have acknowledged every byte for this socket.
    pub fn is_output_acknowledged(&self) -> bool {
        self.send_buffer.is_empty() && self.max_unacked_bytes == 0
    }

    /// Appends the next frame of `replay` to `send_buffer`. Returns false if there is none.
    pub fn append_frame(&mut self, replay: &mut ReplayBuffer) -> bool {
        let Some(frame) = replay.transmit_frame(self.next_send_seq) else { return false };
        self.send_buffer.extend(frame);
        self.next_send_seq += 1;
        true
    }

    /// Removes `sent_bytes` from the front of `send_buffer`, and schedules a check.
    pub fn record_sent(&mut self, sent_bytes: usize, now: Instant) {
        self.send_buffer.drain(..sent_bytes);
        if self.max_unacked_bytes == 0 {
            self.last_progress_time = now;
        }
        self.max_unacked_bytes += sent_bytes;
        self.check_time.get_or_insert(now + MIN_CHECK_INTERVAL);
    }

    /// Records that `unacked_bytes` have no TCP acknowledgement, and schedules the next check.
    pub fn record_check(&mut self, unacked_bytes: usize, now: Instant) -> SocketHealth {
        let has_progressed = unacked_bytes < self.max_unacked_bytes || unacked_bytes == 0;
        self.max_unacked_bytes = unacked_bytes;
        if has_progressed {
            self.last_progress_time = now;
        }
        let stall_duration = now.saturating_duration_since(self.last_progress_time);
        let check_interval = (stall_duration / 4).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL);
        self.check_time = (unacked_bytes > 0).then(|| now + check_interval);
        if has_progressed {
            SocketHealth::Acknowledged
        } else if stall_duration >= STALL_TIMEOUT {
            SocketHealth::Stalled(self.last_progress_time)
        } else {
            SocketHealth::Waiting
        }
    }
}
