//! The numbered frames that the peer has not acknowledged.

use std::collections::{HashMap, VecDeque};

use super::event::ProtocolError;

/// Encoded frames, oldest first.
#[derive(Default)]
pub struct ReplayBuffer {
    frames: VecDeque<Vec<u8>>,
    size_bytes: usize,
    /// The number of the oldest frame.
    first_seq: u64,
    /// The number of the first frame that no socket has had.
    first_unsent_seq: u64,
    /// For each connection whose last frame is replaceable, the number of that frame.
    replaceable_seqs: HashMap<u64, u64>,
}

impl ReplayBuffer {
    pub fn first_seq(&self) -> u64 {
        self.first_seq
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Appends `frame`. If it and the previous frame of `connection_id` are both replaceable, and
    /// that one is still unsent, it overwrites that one. Returns the frame's number.
    pub fn push(&mut self, connection_id: u64, frame: Vec<u8>, is_replaceable: bool) -> u64 {
        self.size_bytes += frame.len();
        let previous_seq = self.replaceable_seqs.remove(&connection_id);
        let seq = match previous_seq.filter(|seq| is_replaceable && *seq >= self.first_unsent_seq) {
            Some(seq) => {
                let previous_frame = &mut self.frames[(seq - self.first_seq) as usize];
                self.size_bytes -= previous_frame.len();
                *previous_frame = frame;
                seq
            }
            None => {
                self.frames.push_back(frame);
                self.first_seq + self.frames.len() as u64 - 1
            }
        };
        if is_replaceable {
            self.replaceable_seqs.insert(connection_id, seq);
        }
        seq
    }

    /// Returns frame `seq` for a socket, if it is in the buffer.
    pub fn transmit_frame(&mut self, seq: u64) -> Option<&[u8]> {
        let frame = self.frames.get(seq.checked_sub(self.first_seq)? as usize)?;
        self.first_unsent_seq = self.first_unsent_seq.max(seq + 1);
        Some(frame)
    }

    /// Fails unless `acked_count` frames have been given to a socket.
    pub fn ensure_sent(&self, acked_count: u64) -> Result<(), ProtocolError> {
        if acked_count > self.first_unsent_seq {
            Err(ProtocolError::InvalidAck(acked_count))
        } else {
            Ok(())
        }
    }

    /// Drops the frames whose number is below `acked_count`.
    pub fn handle_ack(&mut self, acked_count: u64) -> Result<(), ProtocolError> {
        self.ensure_sent(acked_count)?;
        let frame_count = acked_count.saturating_sub(self.first_seq);
        self.size_bytes -=
            self.frames.drain(..frame_count as usize).map(|frame| frame.len()).sum::<usize>();
        self.first_seq += frame_count;
        Ok(())
    }
}
