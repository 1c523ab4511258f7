//! Which local device and remote address each stream of a path uses.

use std::mem;
use std::num::NonZero;
use std::time::{Duration, Instant};

use super::frame::{MAX_DATA_STREAMS, StreamMask, get_stream_bit};
use crate::wire::control::ConnectPolicy;
use crate::wire::message::StreamAddress;

/// How long after its connect has failed a data stream is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// The two ends of a stream.
#[derive(Clone, Copy)]
pub struct StreamTarget {
    /// The local device whose interface is the source.
    pub device_index: usize,
    /// The receiver's listener.
    pub address: StreamAddress,
}

/// The routes of one path, and the data streams that have yet to be connected on them.
pub struct StreamTargets {
    /// Stream `n` uses route `n` modulo their number.
    routes: Vec<StreamTarget>,
    data_stream_mask: StreamMask,
    /// The next large message connects these.
    unconnected_mask: StreamMask,
    failed_mask: StreamMask,
    retry_time: Option<Instant>,
    /// A stream that had to use another interface than its route's.
    off_route_stream_index: Option<u8>,
}

/// Several routes get an equal number of data streams, and at least one each, so that their rates add up.
fn compute_stream_mask(route_count: usize, stream_count: usize) -> StreamMask {
    let min_stream_count = usize::from(route_count > 1);
    let stream_count =
        stream_count.clamp(min_stream_count, MAX_DATA_STREAMS).next_multiple_of(route_count);
    ((1_u32 << stream_count.min(MAX_DATA_STREAMS)) - 1) as StreamMask
}

impl StreamTargets {
    /// `routes` must not be empty.
    pub fn new(routes: Vec<StreamTarget>, max_stream_count: usize) -> Self {
        let data_stream_mask = compute_stream_mask(routes.len(), max_stream_count);
        Self {
            routes,
            data_stream_mask,
            unconnected_mask: data_stream_mask,
            failed_mask: 0,
            retry_time: None,
            off_route_stream_index: None,
        }
    }

    /// Returns the target of stream `stream_index`. A failback tests the route that was left.
    pub fn get_target(&self, stream_index: u8, policy: ConnectPolicy) -> StreamTarget {
        let failback_index =
            self.off_route_stream_index.filter(|_| policy == ConnectPolicy::PreferredAddress);
        self.routes[usize::from(failback_index.unwrap_or(stream_index)) % self.routes.len()]
    }

    /// Returns the data streams to use while there are CPUs for `stream_count`.
    #[inline]
    pub fn get_usable_mask(&self, stream_count: usize) -> StreamMask {
        compute_stream_mask(self.routes.len(), stream_count) & self.data_stream_mask
    }

    /// Returns the index of a data stream in `usable_mask` to connect now.
    #[inline]
    pub fn take_unconnected_index(&mut self, usable_mask: StreamMask) -> Option<u8> {
        let bit_index = NonZero::new(self.unconnected_mask & usable_mask)?.trailing_zeros();
        self.unconnected_mask &= !get_stream_bit(bit_index as usize);
        Some(bit_index as u8 + 1)
    }

    /// Starts over with a new main stream, which `is_preferred` if it is on its route.
    pub fn reset_targets(&mut self, is_preferred: bool) {
        (self.unconnected_mask, self.failed_mask) = (self.data_stream_mask, 0);
        self.off_route_stream_index = (!is_preferred).then_some(0);
    }

    /// Records that stream `stream_index` is not on its route.
    pub fn mark_off_route(&mut self, stream_index: u8) {
        self.off_route_stream_index.get_or_insert(stream_index);
    }

    /// Whether a stream is not on its route.
    pub fn is_off_route(&self) -> bool {
        self.off_route_stream_index.is_some()
    }

    /// Records that data stream `stream_index` could not be connected.
    pub fn mark_failed(&mut self, stream_index: u8) {
        self.failed_mask |= get_stream_bit(usize::from(stream_index - 1));
    }

    /// Has the next large message connect the failed data streams again, if that is due.
    pub fn schedule_retries(&mut self, now: Instant) {
        if self.failed_mask != 0 && now >= *self.retry_time.get_or_insert(now + RETRY_DELAY) {
            self.unconnected_mask |= mem::take(&mut self.failed_mask);
            self.retry_time = None;
        }
    }
}
