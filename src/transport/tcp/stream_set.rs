//! The streams that a path has at one time, and the detection of their failure.

use std::io;
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::byte_stream::{ByteStream, PROBE_INTERVAL, StreamStatus};
use super::data_stream::DataStream;
use super::stream_state::StreamWorkers;
use crate::os_error::OsError;
use crate::wire::control::Role;

/// How long the kernel may retransmit with no answer before a stream counts as stalled.
pub const STALL_TIMEOUT: Duration = Duration::from_millis(500);

/// Why a set of streams has to be replaced.
#[derive(Debug, thiserror::Error)]
pub enum StreamFailure {
    /// A stream reached end of file, or the kernel has closed it.
    #[error("a stream was closed or reset")]
    Closed,
    /// A socket call failed.
    #[error("{0}")]
    Socket(OsError),
    /// The kernel's retransmissions are not answered.
    #[error("a stream's retransmissions were not acknowledged")]
    Stalled,
}

impl From<&io::Error> for StreamFailure {
    #[cold]
    fn from(error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Closed,
            _ => Self::Socket(OsError::new(error)),
        }
    }
}

impl From<io::Error> for StreamFailure {
    fn from(error: io::Error) -> Self {
        Self::from(&error)
    }
}

/// The result of [`StreamSet::check_health`].
#[derive(Clone, Copy, Debug, Default)]
pub struct SetStatus {
    /// The kernel has closed a stream.
    pub has_closed_stream: bool,
    /// Whether the kernel is retransmitting on any stream, for however short a time.
    pub is_retransmitting: bool,
    /// The status of a stream that has had no answer for the stall timeout.
    pub stalled_stream: Option<StreamStatus>,
    /// The time since the last segment from the peer on any stream.
    pub recv_idle_duration: Duration,
}

/// A main stream and its data streams. Once it has been dropped, nothing accesses their buffers.
pub struct StreamSet<W: StreamWorkers> {
    /// Carries the headers, the small payloads and the receiver's feedback.
    pub main_stream: W::Stream,
    /// In no particular order.
    pub data_streams: Vec<DataStream<W>>,
    retransmitting_since: Option<Instant>,
    /// How many streams had their keepalive probes started.
    probing_count: usize,
}

impl<W: StreamWorkers> StreamSet<W> {
    /// Returns a set with no data stream.
    pub fn new(main_stream: W::Stream) -> Self {
        Self { main_stream, data_streams: Vec::new(), retransmitting_since: None, probing_count: 0 }
    }

    fn iter_streams(&self) -> impl Iterator<Item = &W::Stream> {
        self.data_streams.iter().map(DataStream::stream).chain([&self.main_stream])
    }

    /// Returns the data stream that has bit `stream_index` in a header's mask.
    pub fn find_data_stream(&mut self, stream_index: usize) -> Option<&mut DataStream<W>> {
        self.data_streams.iter_mut().find(|stream| stream.index == stream_index)
    }

    /// Returns the sorted, distinct names of the interfaces that carry the payload.
    pub fn find_interfaces(&self, role: Role) -> Vec<String> {
        self.iter_streams()
            .filter_map(|stream| stream.find_interface(role))
            .sorted()
            .dedup()
            .collect()
    }

    /// Whether `predicate` holds for the status of any stream.
    pub fn has_stream_with(&self, predicate: impl Fn(StreamStatus) -> bool) -> bool {
        self.iter_streams().any(|stream| predicate(stream.query_status()))
    }

    /// Queries each stream, if this end `is_waiting` for the peer. Silent streams are probed, because
    /// the segment that this end waits for may be lost at the peer, whose retries can take minutes.
    pub fn check_health(
        &mut self,
        is_waiting: bool,
        stall_timeout: Duration,
        now: Instant,
    ) -> SetStatus {
        if !is_waiting {
            self.retransmitting_since = None;
            self.set_probing(false);
            return SetStatus::default();
        }
        let mut set_status =
            SetStatus { recv_idle_duration: Duration::MAX, ..SetStatus::default() };
        let mut has_idle_stream = false;
        for stream_status in self.iter_streams().map(ByteStream::query_status) {
            set_status.has_closed_stream |= stream_status.is_closed;
            set_status.is_retransmitting |= stream_status.is_retransmitting;
            set_status.recv_idle_duration =
                set_status.recv_idle_duration.min(stream_status.recv_idle_duration);
            has_idle_stream |= stream_status.recv_idle_duration >= PROBE_INTERVAL;
            if stream_status.is_retransmitting && stream_status.recv_idle_duration >= stall_timeout
            {
                set_status.stalled_stream = Some(stream_status);
            }
        }
        if has_idle_stream {
            self.set_probing(true);
        }
        // A stream that was idle has been silent for long before its first retransmission.
        if !set_status.is_retransmitting {
            self.retransmitting_since = None;
        } else if now < *self.retransmitting_since.get_or_insert(now) + stall_timeout {
            set_status.stalled_stream = None;
        }
        set_status
    }

    fn set_probing(&mut self, is_probing: bool) {
        let probing_count = if is_probing { self.data_streams.len() + 1 } else { 0 };
        if probing_count != self.probing_count {
            self.iter_streams().for_each(|stream| stream.set_probing(is_probing));
            self.probing_count = probing_count;
        }
    }
}
