//! The receiving half of a TCP path. It reads a header only while a receive is posted, so TCP's own
//! flow control holds back the sender of a slow receiver.

#![allow(unsafe_code)]

use std::borrow::Borrow;
use std::time::{Duration, Instant};
use std::{io, mem};

use super::byte_stream::ByteStream;
use super::data_stream::DataStream;
use super::feedback::FeedbackWriter;
use super::frame::{
    Feedback, FrameHeader, MAX_DATA_STREAMS, SavedBytes, StreamMask, get_stream_bit,
    split_into_stripes,
};
use super::frame_reader::{FrameReader, IoTask};
use super::matching::MessageMatcher;
use super::recv_queue::RecvQueue;
use super::stream_set::{STALL_TIMEOUT, StreamFailure, StreamSet};
use super::stream_state::{StreamIo, StreamWorkers};
use super::{MAX_MAIN_STREAM_POLL_BYTES, TcpTransport};
use crate::error::error;
use crate::transport::{
    Path, PathFault, PathInfo, RecvCallback, RecvDescriptor, RecvPath, TransportEvent,
};
use crate::wire::control::{ConnectedStream, Role, StreamProvider};
use crate::wire::message::{ControlMessage, StreamHealth, StreamReport};

/// Frames that requested no acknowledgement get one once no other has arrived for this long. A
/// report wakes three threads, so the pause between two training steps should not cause one.
const IDLE_ACK_DELAY: Duration = Duration::from_millis(500);
/// The kernel of a sender that has exited still delivers what it holds. A receive that has got
/// nothing for this long does not wait for that any more.
const DELIVERY_TIMEOUT: Duration = Duration::from_millis(400);
/// The same if the kernel does not say when the last segment arrived.
const MAX_DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);

/// The receiver's end of a TCP path, over control endpoint `C` and the streams of workers `W`.
pub struct TcpRecvPath<C, W: StreamWorkers> {
    /// `None` while disconnected. It writes to the destinations in `queue`, so it is dropped first.
    streams: Option<RecvStreams<W>>,
    queue: RecvQueue,
    control: C,
    transport: TcpTransport<W>,
    /// As in [`StreamId`](crate::wire::handle::StreamId). `generation` is that of the newest streams.
    attempt_number: u32,
    generation: u32,
    reconnect_count: u64,
    saved_bytes: SavedBytes,
    uses_cts: bool,
    /// What the sender was last told, in the stream or in a report.
    acked_seq: u32,
    reported_health: StreamHealth,
    unhealthy_since: Option<Instant>,
    /// What the health checks have seen, and since when.
    observed_progress: Option<(Progress, Instant)>,
    /// The `arrived_seq` at which a receive had got nothing for [`DELIVERY_TIMEOUT`].
    timed_out_seq: Option<u32>,
    is_peer_closed: bool,
    route: String,
}

#[derive(Clone, Copy, PartialEq)]
struct Progress {
    arrived_seq: u32,
    has_pending_recv: bool,
}

struct RecvStreams<W: StreamWorkers> {
    stream_set: StreamSet<W>,
    /// The data streams in `stream_set`.
    open_stream_mask: StreamMask,
    reader: FrameReader,
    read_state: ReadState,
    feedback: FeedbackWriter,
}

/// What the main stream's next bytes are.
#[derive(Clone, Copy)]
enum ReadState {
    Header,
    /// The header may name a data stream that the control plane has not delivered yet.
    AwaitingStreams(FrameHeader),
    Payload {
        task: IoTask,
        frame_seq: u32,
    },
    /// The stream has ended. A sender that has exited may still have stripes in flight.
    Ended,
}

/// Why the streams cannot be read any further.
enum ReadError {
    Stream(StreamFailure),
    Fatal(PathFault),
}

impl<IoError: Borrow<io::Error>> From<IoError> for ReadError {
    #[cold]
    fn from(error: IoError) -> Self {
        let error = error.borrow();
        if error.kind() == io::ErrorKind::InvalidData {
            Self::Fatal(PathFault::Fatal(error!(Remote, "invalid TCP payload: {error}")))
        } else {
            Self::Stream(error.into())
        }
    }
}

impl<W: StreamWorkers> RecvStreams<W> {
    fn new(main_stream: W::Stream, saved_bytes: &SavedBytes) -> Self {
        Self {
            stream_set: StreamSet::new(main_stream),
            open_stream_mask: 0,
            reader: FrameReader::new(saved_bytes.clone()),
            read_state: ReadState::Header,
            feedback: FeedbackWriter::default(),
        }
    }

    #[inline]
    fn read_main_stream(
        &mut self,
        queue: &mut RecvQueue,
        control: &impl StreamProvider,
        on_received: RecvCallback<'_>,
    ) -> Result<(), ReadError> {
        loop {
            self.read_state = match self.read_state {
                ReadState::Header => {
                    queue
                        .matcher
                        .match_unexpected_messages(control, on_received)
                        .map_err(ReadError::Fatal)?;
                    let Some(is_gpu_polled) = queue.predict_gpu_polling() else { return Ok(()) };
                    match self.reader.read_header(&self.stream_set.main_stream, is_gpu_polled) {
                        Ok(Some(header)) => ReadState::AwaitingStreams(header),
                        Ok(None) => return Ok(()),
                        Err(_) => ReadState::Ended,
                    }
                }
                ReadState::AwaitingStreams(header)
                    if header.stream_mask.get() & !self.open_stream_mask != 0 =>
                {
                    return Ok(());
                }
                ReadState::AwaitingStreams(header) => {
                    let task = queue.begin_frame(header, control).map_err(ReadError::Fatal)?;
                    self.submit_parts(header, task)?
                }
                ReadState::Payload { mut task, frame_seq } => {
                    let min_remaining_bytes =
                        task.buffer.len().saturating_sub(MAX_MAIN_STREAM_POLL_BYTES);
                    while task.buffer.len() > min_remaining_bytes {
                        // SAFETY: the part is incomplete, so the queue keeps its destination.
                        if !unsafe {
                            self.reader.read_payload(&self.stream_set.main_stream, &mut task)
                        }? {
                            break;
                        }
                    }
                    if !task.buffer.is_empty() {
                        self.read_state = ReadState::Payload { task, frame_seq };
                        return Ok(());
                    }
                    self.read_state = ReadState::Header;
                    // SAFETY: the whole payload has been read.
                    let has_completed = unsafe { queue.complete_part(frame_seq, on_received) };
                    // Return a completed receive to the caller before the next system call.
                    if has_completed && !self.reader.has_header() {
                        return Ok(());
                    }
                    ReadState::Header
                }
                ReadState::Ended if self.has_pending_stripes() => return Ok(()),
                ReadState::Ended => return Err(ReadError::Stream(StreamFailure::Closed)),
            };
        }
    }

    /// Submits the stripes of `task`, and returns what follows `header` on the main stream.
    #[inline]
    fn submit_parts(&mut self, header: FrameHeader, task: IoTask) -> io::Result<ReadState> {
        let (frame_seq, stream_mask) = (header.seq.get(), header.stream_mask.get());
        if stream_mask == 0 {
            return Ok(ReadState::Payload { task, frame_seq });
        }
        for (stream_index, buffer) in split_into_stripes(task.buffer, stream_mask) {
            if let Some(stream) = self.stream_set.find_data_stream(stream_index) {
                // SAFETY: the queue keeps the destination until this stripe is reported, and the
                // streams are dropped before the queue.
                unsafe { stream.submit_task(IoTask { buffer, ..task }, frame_seq) }?;
            }
        }
        Ok(ReadState::Header)
    }

    fn has_pending_stripes(&self) -> bool {
        self.stream_set.data_streams.iter().any(|stream| stream.pending_count() > 0)
    }

    #[inline]
    fn poll(
        &mut self,
        queue: &mut RecvQueue,
        control: &impl StreamProvider,
        on_received: RecvCallback<'_>,
    ) -> Result<(), ReadError> {
        self.feedback.flush_records(&self.stream_set.main_stream);
        self.read_main_stream(queue, control, on_received)?;
        for stream in &mut self.stream_set.data_streams {
            // SAFETY: a stream reports only a task that its worker has finished.
            stream.poll(|frame_seq| _ = unsafe { queue.complete_part(frame_seq, on_received) })?;
        }
        Ok(())
    }
}

impl<W: StreamWorkers> Drop for RecvStreams<W> {
    fn drop(&mut self) {
        self.feedback.flush_records(&self.stream_set.main_stream);
        _ = self.reader.discard_peeked_bytes(&self.stream_set.main_stream);
    }
}

impl<C: StreamProvider<Stream = W::Stream>, W: StreamWorkers> TcpRecvPath<C, W> {
    /// `main_stream` is stream 0 of `attempt_number`. With `uses_cts`, the path sends a CTS for
    /// each posted buffer.
    pub fn new(
        transport: TcpTransport<W>,
        control: C,
        main_stream: W::Stream,
        attempt_number: u32,
        uses_cts: bool,
    ) -> Self {
        tracing::debug!(attempt = attempt_number, uses_cts, "TCP receive path created");
        let saved_bytes = SavedBytes::default();
        Self {
            route: main_stream.describe_route(Role::Receiver),
            streams: Some(RecvStreams::new(main_stream, &saved_bytes)),
            saved_bytes,
            queue: RecvQueue::new(MessageMatcher::new(transport.config.max_unexpected_bytes)),
            control,
            transport,
            attempt_number,
            generation: 0,
            reconnect_count: 0,
            uses_cts,
            acked_seq: 0,
            reported_health: StreamHealth::Healthy,
            unhealthy_since: None,
            observed_progress: None,
            timed_out_seq: None,
            is_peer_closed: false,
        }
    }

    /// Tells the sender the state of the streams, and what has arrived.
    fn send_report(&mut self, health: StreamHealth) {
        (self.reported_health, self.acked_seq) = (health, self.queue.arrived_seq());
        self.queue.is_report_due = false;
        self.control.send_message(ControlMessage::StreamReport(StreamReport {
            attempt_number: self.attempt_number,
            generation: self.generation,
            arrived_seq: self.acked_seq,
            health,
        }));
    }

    /// Input would make the kernel of a sender that has exited discard what it has yet to deliver.
    #[inline]
    fn send_due_ack(&mut self) {
        if mem::take(&mut self.queue.is_ack_due)
            && !self.is_peer_closed
            && let Some(streams) = &mut self.streams
        {
            self.acked_seq = self.queue.arrived_seq();
            streams.feedback.push(Feedback::Ack(self.acked_seq));
            streams.feedback.flush_records(&streams.stream_set.main_stream);
        }
    }

    /// Stops the streams. Only the sender reconnects, and it may not have noticed.
    #[cold]
    fn disconnect_streams(&mut self, failure: &StreamFailure) {
        let (attempt_number, generation) = (self.attempt_number, self.generation);
        tracing::debug!(
            attempt = attempt_number, generation, %failure,
            "TCP receive path disconnected"
        );
        self.streams = None;
        self.send_report(StreamHealth::Closed);
    }

    /// Takes the control endpoint's ready stream as the main stream, and says where to resume.
    fn replace_streams(&mut self, generation: u32) {
        let Some(Ok(ConnectedStream { stream, .. })) = self.control.take_stream() else { return };
        // This is the fence: no worker writes to a destination after it.
        self.streams = None;
        self.queue.rewind_frames();
        (self.generation, self.route) = (generation, stream.describe_route(Role::Receiver));
        self.reconnect_count += 1;
        let streams = self.streams.insert(RecvStreams::new(stream, &self.saved_bytes));
        streams.feedback.push(Feedback::Ack(self.queue.arrived_seq()));
        if self.uses_cts {
            let unconfirmed_cts = self.queue.matcher.iter_unconfirmed_cts();
            unconfirmed_cts.for_each(|cts| streams.feedback.push(Feedback::Cts(cts)));
        }
        streams.feedback.flush_records(&streams.stream_set.main_stream);
        // It also wakes a sender that NCCL is not polling.
        self.send_report(StreamHealth::Healthy);
    }

    /// Takes the control endpoint's ready stream, unless `bit_index` is out of range or in use.
    fn add_data_stream(&mut self, bit_index: usize) {
        let Some(streams) = &mut self.streams else { return };
        if bit_index >= MAX_DATA_STREAMS || streams.stream_set.find_data_stream(bit_index).is_some()
        {
            return;
        }
        let Some(Ok(ConnectedStream { stream, .. })) = self.control.take_stream() else { return };
        let stream_io = StreamIo::Reader(FrameReader::new(self.saved_bytes.clone()));
        let data_stream = DataStream::new(&*self.transport.workers, stream, bit_index, stream_io);
        streams.stream_set.data_streams.push(data_stream);
        streams.open_stream_mask |= get_stream_bit(bit_index);
    }

    /// Returns for how long the health checks have seen no arrival, post or completion.
    fn measure_idle_duration(&mut self, now: Instant) -> Duration {
        let progress = Progress {
            arrived_seq: self.queue.arrived_seq(),
            has_pending_recv: self.queue.matcher.has_pending_recv(),
        };
        self.observed_progress.take_if(|(observed_progress, _)| *observed_progress != progress);
        now - self.observed_progress.get_or_insert((progress, now)).1
    }
}

impl<C: StreamProvider<Stream = W::Stream> + Send, W: StreamWorkers> Path for TcpRecvPath<C, W> {
    fn path_info(&self) -> &PathInfo {
        PathInfo::TCP
    }

    fn describe_path(&self) -> String {
        self.route.clone()
    }

    fn find_interfaces(&self) -> Vec<String> {
        self.streams
            .iter()
            .flat_map(|streams| streams.stream_set.find_interfaces(Role::Receiver))
            .collect()
    }

    fn check_health(
        &mut self,
        now: Instant,
        should_probe_peer: bool,
    ) -> Result<Duration, PathFault> {
        self.send_due_ack();
        let idle_duration = self.measure_idle_duration(now);
        let has_pending_recv = self.queue.matcher.has_pending_recv();
        let mut health = StreamHealth::Closed;
        if let Some(streams) = &mut self.streams {
            streams.feedback.flush_records(&streams.stream_set.main_stream);
            let set_status = streams.stream_set.check_health(
                has_pending_recv || should_probe_peer,
                STALL_TIMEOUT,
                now,
            );
            let has_delivery_timed_out = has_pending_recv
                && (idle_duration.min(set_status.recv_idle_duration) >= DELIVERY_TIMEOUT
                    || idle_duration >= MAX_DELIVERY_TIMEOUT);
            self.timed_out_seq = has_delivery_timed_out.then(|| self.queue.arrived_seq());
            health = match set_status.stalled_stream {
                Some(_) => StreamHealth::Stalled,
                None => StreamHealth::Healthy,
            };
        }
        let is_ack_due =
            self.acked_seq != self.queue.arrived_seq() && idle_duration >= IDLE_ACK_DELAY;
        if health != self.reported_health || is_ack_due || self.queue.is_report_due {
            self.send_report(health);
        }
        if health == StreamHealth::Healthy || !should_probe_peer {
            // While the control channel works, the sender decides when to give up.
            self.unhealthy_since = None;
            return Ok(Duration::ZERO);
        }
        Ok(now - *self.unhealthy_since.get_or_insert(now))
    }

    fn is_quiescent(&self) -> bool {
        let is_flushed = |streams: &RecvStreams<W>| !streams.feedback.has_unsent_records();
        self.is_peer_closed
            || (self.acked_seq == self.queue.arrived_seq() && self.streams.iter().all(is_flushed))
    }

    fn has_open_streams(&self) -> bool {
        self.streams.is_some()
    }

    fn is_degraded(&self) -> bool {
        !self.is_peer_closed && self.reported_health != StreamHealth::Healthy
    }

    fn reconnect_count(&self) -> u64 {
        self.reconnect_count
    }

    fn saved_bytes(&self) -> u64 {
        self.saved_bytes.get()
    }

    fn handle_event(&mut self, event: TransportEvent) {
        match event {
            TransportEvent::StreamReady(stream_id)
                if stream_id.attempt_number == self.attempt_number =>
            {
                match stream_id.stream_index.checked_sub(1) {
                    None if stream_id.generation > self.generation => {
                        self.replace_streams(stream_id.generation)
                    }
                    Some(bit_index) if stream_id.generation == self.generation => {
                        self.add_data_stream(bit_index.into())
                    }
                    _ => {}
                }
            }
            TransportEvent::PeerClosed => self.is_peer_closed = true,
            _ => {}
        }
    }
}

impl<C: StreamProvider<Stream = W::Stream> + Send, W: StreamWorkers> RecvPath
    for TcpRecvPath<C, W>
{
    unsafe fn post_recv(&mut self, buffers: &[RecvDescriptor]) -> Result<(), PathFault> {
        // SAFETY: the contracts are the same.
        unsafe { self.queue.matcher.post_buffers(buffers) };
        if let (true, Some(streams)) = (self.uses_cts, &mut self.streams) {
            buffers
                .iter()
                .for_each(|descriptor| streams.feedback.push(Feedback::Cts(descriptor.cts)));
            streams.feedback.flush_records(&streams.stream_set.main_stream);
        }
        Ok(())
    }

    fn poll(&mut self, on_received: RecvCallback<'_>) -> Result<(), PathFault> {
        let Some(streams) = &mut self.streams else {
            return self.queue.matcher.match_unexpected_messages(&self.control, on_received);
        };
        let RecvQueue { is_ack_due: was_ack_due, is_report_due: was_report_due, .. } = self.queue;
        match streams.poll(&mut self.queue, &self.control, on_received) {
            // If another poll will follow, the caller handles what has arrived first. No longer: NCCL
            // yields after a poll with no progress, which costs a time slice on a busy CPU.
            Ok(()) if !was_ack_due && self.queue.matcher.has_pending_recv() => {}
            Ok(()) => self.send_due_ack(),
            Err(ReadError::Stream(failure)) => self.disconnect_streams(&failure),
            Err(ReadError::Fatal(fault)) => return Err(fault),
        }
        if self.queue.is_report_due && !was_report_due {
            self.control.wake_manager();
        }
        Ok(())
    }

    fn has_partial_message(&self) -> bool {
        self.queue.has_partial_frame()
    }

    fn delivers_after_peer_close(&self) -> bool {
        // An unexpected message may still match a later receive.
        !self.queue.matcher.has_pending_recv()
            || (self.streams.is_some() && self.timed_out_seq != Some(self.queue.arrived_seq()))
    }
}
