//! The sending half of a TCP path. It replaces streams that fail, and resends what has not arrived.

#![allow(unsafe_code)]

use std::mem;
use std::time::{Duration, Instant};

use super::byte_stream::ByteStream;
use super::data_stream::DataStream;
use super::feedback::{CtsQueue, FeedbackReader};
use super::frame::{Feedback, SavedBytes, StreamMask, get_stream_bit, split_into_stripes};
use super::frame_reader::IoTask;
use super::frame_writer::FrameWriter;
use super::reconnect::{Observation, ReconnectPolicy, ReducedMtu, Round};
use super::replay_policy::{ReplayConfig, ReplayPolicy};
use super::send_queue::SendQueue;
use super::stream_set::{StreamFailure, StreamSet};
use super::stream_state::{StreamIo, StreamWorkers};
use super::stream_targets::{StreamTarget, StreamTargets};
use super::{MAX_MAIN_STREAM_POLL_BYTES, TcpTransport};
use crate::sys::address_range::AddressRange;
use crate::transport::{
    Cts, DeliveryState, Path, PathFault, PathInfo, SendDescriptor, SendPath, TransportEvent,
};
use crate::wire::control::{ConnectPolicy, ConnectedStream, Role, StreamProvider, StreamRequest};
use crate::wire::handle::StreamId;
use crate::wire::message::{StreamHealth, StreamReport};

/// After an outage of this length, an exit no longer waits for the network.
const MAX_TRANSIT_OUTAGE_DURATION: Duration = Duration::from_secs(10);

/// The sender's end of a TCP path, over control endpoint `C` and the streams of workers `W`.
pub struct TcpSendPath<C, W: StreamWorkers> {
    /// `None` while disconnected. It reads the payloads in `queue`, so it is dropped first.
    streams: Option<SendStreams<W>>,
    queue: SendQueue,
    replay_policy: ReplayPolicy,
    was_last_message_empty: bool,
    control: C,
    transport: TcpTransport<W>,
    /// As in [`StreamId`]. `generation` is that of the newest streams.
    attempt_number: u32,
    generation: u32,
    targets: StreamTargets,
    /// `None` if the receiver does the matching.
    cts_queue: Option<CtsQueue>,
    paused_tags: Vec<i32>,
    reconnect_policy: ReconnectPolicy,
    reconnect_count: u64,
    /// As of the last health check.
    outage_duration: Duration,
    saved_bytes: SavedBytes,
    /// The receiver's last report, until it has been applied.
    reported_seq: Option<u32>,
    is_stalled_at_receiver: bool,
    is_peer_closed: bool,
    /// For the log: the newest main stream, and why the one before it was replaced.
    route: String,
    failure: Option<String>,
    logged_mtu: Option<ReducedMtu>,
}

struct SendStreams<W: StreamWorkers> {
    stream_set: StreamSet<W>,
    writer: FrameWriter,
    feedback: FeedbackReader,
    /// False until the receiver has said where to resume. Nothing is written before that.
    is_resumed: bool,
}

impl<W: StreamWorkers> SendStreams<W> {
    fn new(main_stream: W::Stream, writer: FrameWriter, is_resumed: bool) -> Self {
        let feedback = FeedbackReader::default();
        Self { stream_set: StreamSet::new(main_stream), writer, feedback, is_resumed }
    }

    /// Writes until the kernel takes no more. NCCL yields its CPU after a poll that completes nothing,
    /// and does not poll at all for a send that has completed.
    #[inline]
    fn flush_frames(&mut self, queue: &mut SendQueue) -> Result<(), StreamFailure> {
        let mut total_bytes = 0;
        while total_bytes < MAX_MAIN_STREAM_POLL_BYTES {
            match self.writer.flush_frames(&self.stream_set.main_stream, |frame_seq| {
                queue.complete_part(frame_seq)
            })? {
                0 => break,
                written_bytes => total_bytes += written_bytes,
            }
        }
        Ok(())
    }
}

impl<C: StreamProvider<Stream = W::Stream>, W: StreamWorkers> TcpSendPath<C, W> {
    /// `main_stream` is stream 0 of `attempt_number`, and goes to the first of `routes`. The data
    /// streams are spread over all of them. With `uses_cts`, each send waits for a CTS, and
    /// completes only when it is acknowledged, so that the connection can migrate at any time.
    pub fn new(
        transport: TcpTransport<W>,
        control: C,
        main_stream: W::Stream,
        attempt_number: u32,
        uses_cts: bool,
        routes: Vec<StreamTarget>,
        data_stream_count: usize,
    ) -> Self {
        tracing::debug!(
            attempt = attempt_number,
            uses_cts,
            data_stream_count,
            "TCP send path created"
        );
        let replay_config =
            if uses_cts { ReplayConfig::default() } else { transport.config.replay_config };
        let replay_policy = ReplayPolicy::new(
            replay_config,
            transport.traffic_counter.clone(),
            main_stream.query_status().min_rtt,
        );
        let saved_bytes = SavedBytes::default();
        let writer = FrameWriter::new(transport.config.compression, saved_bytes.clone());
        Self {
            saved_bytes,
            route: main_stream.describe_route(Role::Sender),
            streams: Some(SendStreams::new(main_stream, writer, true)),
            queue: SendQueue::new(transport.replay_budget.clone()),
            replay_policy,
            was_last_message_empty: false,
            control,
            transport,
            attempt_number,
            generation: 0,
            targets: StreamTargets::new(routes, data_stream_count),
            cts_queue: uses_cts.then(CtsQueue::default),
            paused_tags: Vec::new(),
            reconnect_policy: ReconnectPolicy::default(),
            reconnect_count: 0,
            outage_duration: Duration::ZERO,
            reported_seq: None,
            is_stalled_at_receiver: false,
            is_peer_closed: false,
            failure: None,
            logged_mtu: None,
        }
    }

    fn create_writer(&self) -> FrameWriter {
        FrameWriter::new(self.transport.config.compression, self.saved_bytes.clone())
    }

    /// Whether there are streams that frames may be written to.
    fn is_resumed(&self) -> bool {
        self.streams.as_ref().is_some_and(|streams| streams.is_resumed)
    }

    fn connect_stream(&self, generation: u32, stream_index: u8, policy: ConnectPolicy) {
        let StreamTarget { device_index, address } = self.targets.get_target(stream_index, policy);
        self.control.connect_stream(StreamRequest {
            id: StreamId { attempt_number: self.attempt_number, generation, stream_index },
            device_index,
            address,
            policy,
            max_segment_bytes: self.reconnect_policy.get_max_segment_bytes(),
        });
    }

    fn connect_main_stream(&self, round: Option<Round>) {
        if let Some(Round { generation, policy, .. }) = round {
            tracing::debug!(
                attempt = self.attempt_number,
                generation,
                ?policy,
                "TCP path reconnecting"
            );
            self.connect_stream(generation, 0, policy);
        }
    }

    /// Returns the least busy data streams, one for each stripe of a message of `message_bytes`.
    #[inline]
    fn select_streams(&mut self, message_bytes: usize) -> StreamMask {
        let min_stripe_bytes = self.transport.config.min_stripe_bytes;
        if message_bytes < min_stripe_bytes || !self.is_resumed() {
            return 0;
        }
        let usable_mask =
            self.targets.get_usable_mask(self.transport.workers.record_large_message());
        while let Some(stream_index) = self.targets.take_unconnected_index(usable_mask) {
            self.connect_stream(self.generation, stream_index, ConnectPolicy::AnyAddress);
        }
        let Some(SendStreams { stream_set, .. }) = &mut self.streams else { return 0 };
        stream_set
            .data_streams
            .sort_unstable_by_key(|stream| (stream.pending_count(), stream.index));
        let stream_bits = stream_set.data_streams.iter().map(|stream| get_stream_bit(stream.index));
        stream_bits
            .filter(|bit| bit & usable_mask != 0)
            .take(message_bytes / min_stripe_bytes)
            .sum()
    }

    /// Whether another message will probably be posted before the next poll, and can share this one's
    /// system call. NCCL follows each small Simple message with an empty one, and posts large ones
    /// in bursts.
    fn should_coalesce(&mut self, message_bytes: usize, stream_mask: StreamMask) -> bool {
        let follows_empty_message =
            mem::replace(&mut self.was_last_message_empty, message_bytes == 0) && message_bytes > 0;
        if stream_mask == 0 { follows_empty_message } else { self.queue.is_writing() }
    }

    /// Queues `message` and hands it to the streams. While there are none, it is only queued.
    ///
    /// # Safety
    /// As for [`SendPath::post_send`].
    #[inline]
    unsafe fn write_message(&mut self, message: &SendDescriptor) -> Result<(), StreamFailure> {
        let stream_mask = self.select_streams(message.buffer.len());
        let defers_flush = self.should_coalesce(message.buffer.len(), stream_mask);
        let replay_limits = self.replay_policy.select_limits(message.buffer.len());
        // SAFETY: `poll` reports only what the queue has, and dropping the path drops the queue.
        let header = unsafe { self.queue.push(message, stream_mask, replay_limits) };
        let Some(streams @ SendStreams { is_resumed: true, .. }) = &mut self.streams else {
            return Ok(());
        };
        for (stream_index, buffer) in split_into_stripes(message.buffer, stream_mask) {
            if let Some(stream) = streams.stream_set.find_data_stream(stream_index) {
                // SAFETY: the send completes only after this stripe, or after the streams are dropped.
                unsafe {
                    stream.submit_task(IoTask { buffer, is_gpu_polled: false }, header.seq.get())
                }?;
            }
        }
        let payload = if stream_mask == 0 { message.buffer } else { AddressRange::default() };
        // SAFETY: the send completes only after this frame, or after the streams are dropped.
        unsafe { streams.writer.push(Some(header), payload) };
        if defers_flush { Ok(()) } else { streams.flush_frames(&mut self.queue) }
    }

    #[inline]
    fn poll_streams(&mut self) -> Result<(), StreamFailure> {
        let Some(streams) = &mut self.streams else { return Ok(()) };
        streams.flush_frames(&mut self.queue)?;
        for stream in &mut streams.stream_set.data_streams {
            stream.poll(|frame_seq| self.queue.complete_part(frame_seq))?;
        }
        Ok(())
    }

    /// Applies what the receiver has written to the main stream.
    fn read_feedback(&mut self) -> Result<(), PathFault> {
        let Some(streams) = &mut self.streams else { return Ok(()) };
        if self.queue.is_awaiting_ack() {
            self.replay_policy.record_wait(|| streams.stream_set.main_stream.read_clock());
        }
        let read_result = streams.feedback.fill_buffer(&streams.stream_set.main_stream);
        let was_resumed = streams.is_resumed;
        while let Some(feedback) = streams.feedback.pop() {
            match (feedback, &mut self.cts_queue) {
                (Feedback::Cts(cts), Some(cts_queue)) => cts_queue.push(cts)?,
                (Feedback::Cts(_), None) => {}
                (Feedback::Ack(acked_seq), _) => {
                    let acked_bytes = self.queue.handle_ack(acked_seq)?;
                    self.replay_policy
                        .record_ack(acked_bytes, || streams.stream_set.main_stream.read_clock());
                    if mem::replace(&mut streams.is_resumed, true) {
                        self.reconnect_policy.handle_progress();
                        continue;
                    }
                    // SAFETY: the queue keeps each payload until the writer reports its frame.
                    self.queue.rewind_frames(|header, payload| unsafe {
                        streams.writer.push(Some(header), payload)
                    });
                }
            }
        }
        let has_resumed = streams.is_resumed && !was_resumed;
        if has_resumed {
            self.log_reconnect();
        }
        let write_result = if has_resumed { self.poll_streams() } else { Ok(()) };
        if let Err(failure) = read_result.map_err(StreamFailure::from).and(write_result) {
            self.disconnect_streams(&failure);
        }
        Ok(())
    }

    /// Drops the streams, and starts to connect new ones.
    #[cold]
    fn disconnect_streams(&mut self, failure: &StreamFailure) {
        self.record_failure(failure);
        self.drop_streams();
        if !self.is_peer_closed {
            let round = self.reconnect_policy.handle_disconnect();
            self.connect_main_stream(round);
        }
    }

    fn drop_streams(&mut self) {
        self.streams = None;
        self.queue.rewind_frames(|_, _| {});
    }

    fn record_failure(&mut self, failure: &StreamFailure) {
        self.failure.get_or_insert_with(|| format!("path {} failed: {failure}", self.route));
    }

    #[cold]
    fn log_reconnect(&mut self) {
        self.reconnect_count += 1;
        let (route, generation, resume_seq) =
            (&self.route, self.generation, self.queue.acked_seq());
        tracing::info!("TCP path reconnected: {route}, generation={generation} seq={resume_seq}");
        match self.failure.take() {
            Some(failure) => {
                tracing::warn!("{failure}; reconnected over {route} with no data loss")
            }
            None => tracing::warn!("failback: reconnected over {route}"),
        }
    }

    /// Takes the control endpoint's ready stream, which ends the round of `generation`.
    fn replace_streams(&mut self, generation: u32) {
        let Some(round) = self.reconnect_policy.take_round(generation) else { return };
        let ConnectedStream { stream, is_preferred } = match self.control.take_stream() {
            Some(Ok(connected_stream)) => connected_stream,
            connect_result => {
                let error = connect_result.and_then(Result::err).map(|error| error.to_string());
                tracing::debug!(generation, error, "TCP reconnect failed");
                return self.reconnect_policy.handle_round_failure(round);
            }
        };
        self.drop_streams();
        let previous_route = mem::replace(&mut self.route, stream.describe_route(Role::Sender));
        self.reconnect_policy.handle_connected(round, self.route == previous_route);
        if round.policy == ConnectPolicy::PreferredAddress {
            self.failure = None;
        }
        self.targets.reset_targets(is_preferred);
        (self.generation, self.is_stalled_at_receiver) = (generation, false);
        self.streams = Some(SendStreams::new(stream, self.create_writer(), false));
    }

    /// Takes the control endpoint's ready stream. After a failure the path continues without it.
    fn add_data_stream(&mut self, stream_index: u8) {
        let stream_io = StreamIo::Writer(self.create_writer());
        let Some(SendStreams { stream_set, .. }) = &mut self.streams else { return };
        match self.control.take_stream() {
            None => {}
            Some(Err(error)) => {
                self.targets.mark_failed(stream_index);
                tracing::warn!("cannot add a TCP data stream, so throughput may be lower: {error}");
            }
            Some(Ok(ConnectedStream { stream, is_preferred })) => {
                // An interface that the first streams could not use may never work.
                if !is_preferred && self.generation > 0 {
                    self.targets.mark_off_route(stream_index);
                }
                let bit_index = usize::from(stream_index - 1);
                let workers = &*self.transport.workers;
                stream_set
                    .data_streams
                    .push(DataStream::new(workers, stream, bit_index, stream_io));
            }
        }
    }

    fn handle_report(&mut self, report: StreamReport) {
        self.reported_seq = Some(report.arrived_seq);
        self.queue.record_report();
        if report.generation == self.generation {
            self.is_stalled_at_receiver = report.health == StreamHealth::Stalled;
        }
        // A later generation is from a round that succeeded only at the receiver.
        let has_lost_streams = if report.generation > self.generation {
            !self.reconnect_policy.is_round_pending(report.generation)
        } else {
            report.generation == self.generation && report.health == StreamHealth::Closed
        };
        if has_lost_streams && self.streams.is_some() {
            self.disconnect_streams(&StreamFailure::Closed);
        }
    }

    /// A send that waits is left to the acknowledgement in the stream, which must not stay unread.
    fn apply_reported_seq(&mut self) -> Result<(), PathFault> {
        let is_applicable = !self.queue.is_awaiting_ack() || self.streams.is_none();
        let Some(arrived_seq) = self.reported_seq.take_if(|_| is_applicable) else { return Ok(()) };
        let previous_acked_seq = self.queue.acked_seq();
        self.queue.handle_ack(arrived_seq)?;
        if !self.is_resumed() {
            self.queue.rewind_frames(|_, _| {});
        } else if self.queue.acked_seq() != previous_acked_seq {
            self.reconnect_policy.handle_progress();
        }
        Ok(())
    }

    /// The receiver discards the old streams when a round succeeds, so that counts too.
    fn is_in_transit(&self) -> bool {
        let has_segments_in_flight = |streams: &SendStreams<W>| {
            streams.stream_set.has_stream_with(|stream_status| stream_status.has_segments_in_flight)
        };
        self.queue.has_unwritten_copies()
            || self.reconnect_policy.has_pending_round()
            || self.streams.as_ref().is_none_or(has_segments_in_flight)
    }

    fn observe_streams(&mut self, should_probe_peer: bool, now: Instant) -> Observation {
        let Some(streams) = &mut self.streams else { return Observation::Disconnected };
        let is_waiting = should_probe_peer || !streams.is_resumed || !self.queue.is_empty();
        let set_status =
            streams.stream_set.check_health(is_waiting, self.reconnect_policy.stall_timeout(), now);
        if set_status.has_closed_stream {
            self.disconnect_streams(&StreamFailure::Closed);
            return Observation::Disconnected;
        }
        let observation = match set_status.stalled_stream {
            Some(stream_status) => Observation::Stalled(stream_status),
            None if self.is_stalled_at_receiver => Observation::StalledAtReceiver,
            None if set_status.is_retransmitting => return Observation::Retransmitting,
            None => return Observation::Healthy,
        };
        self.record_failure(&StreamFailure::Stalled);
        observation
    }
}

impl<C, W: StreamWorkers> TcpSendPath<C, W> {
    /// Warns once the smaller segments have been seen to get through.
    fn log_reduced_mtu(&mut self) {
        let Some(reduced_mtu @ ReducedMtu { route_mtu, mtu }) = self.reconnect_policy.reduced_mtu()
        else {
            return;
        };
        if self.logged_mtu != Some(reduced_mtu)
            && let Some(streams) = &self.streams
            && streams.stream_set.main_stream.query_status().has_delivered_full_segment
        {
            self.logged_mtu = Some(reduced_mtu);
            tracing::warn!(
                "path {} drops packets of the route's MTU of {route_mtu} bytes with no ICMP error. \
                 Sending packets of at most {mtu} bytes. Give the interfaces, and the switches and \
                 tunnels between them, the same MTU",
                self.route
            );
        }
    }
}

impl<C, W: StreamWorkers> Drop for TcpSendPath<C, W> {
    fn drop(&mut self) {
        self.log_reduced_mtu();
    }
}

impl<C: StreamProvider<Stream = W::Stream> + Send, W: StreamWorkers> Path for TcpSendPath<C, W> {
    fn path_info(&self) -> &PathInfo {
        PathInfo::TCP
    }

    fn describe_path(&self) -> String {
        self.route.clone()
    }

    fn find_interfaces(&self) -> Vec<String> {
        self.streams
            .iter()
            .flat_map(|streams| streams.stream_set.find_interfaces(Role::Sender))
            .collect()
    }

    fn check_health(
        &mut self,
        now: Instant,
        should_probe_peer: bool,
    ) -> Result<Duration, PathFault> {
        self.apply_reported_seq()?;
        if self.is_peer_closed {
            return Ok(Duration::ZERO);
        }
        if self.queue.has_unwritten_copies()
            && let Err(failure) = self.poll_streams()
        {
            self.disconnect_streams(&failure);
        }
        self.queue.release_memory_under_pressure();
        self.targets.schedule_retries(now);
        let observation = self.observe_streams(should_probe_peer, now);
        let round =
            self.reconnect_policy.handle_observation(observation, self.targets.is_off_route(), now);
        self.connect_main_stream(round);
        self.outage_duration = self.reconnect_policy.get_outage_duration(now);
        if !matches!(observation, Observation::Healthy) {
            return Ok(self.outage_duration);
        }
        if self.is_resumed() && !self.reconnect_policy.is_reconnecting() {
            self.failure = None;
        }
        self.log_reduced_mtu();
        Ok(Duration::ZERO)
    }

    fn is_quiescent(&self) -> bool {
        self.is_peer_closed
            || (self.is_resumed() && self.queue.is_empty() && !self.reconnect_policy.is_failing())
    }

    fn has_open_streams(&self) -> bool {
        self.streams.is_some()
    }

    fn is_degraded(&self) -> bool {
        !self.is_peer_closed
            && (self.streams.is_none()
                || self.reconnect_policy.is_failing()
                || self.reconnect_policy.reduced_mtu().is_some()
                || self.targets.is_off_route())
    }

    fn reconnect_count(&self) -> u64 {
        self.reconnect_count
    }

    fn saved_bytes(&self) -> u64 {
        self.saved_bytes.get()
    }

    fn handle_event(&mut self, event: TransportEvent) {
        match event {
            TransportEvent::PauseTag { tag, is_paused: true } => self.paused_tags.push(tag),
            TransportEvent::PauseTag { tag, is_paused: false } => {
                self.paused_tags.retain(|paused_tag| *paused_tag != tag)
            }
            TransportEvent::StreamReady(stream_id)
                if stream_id.attempt_number == self.attempt_number =>
            {
                if stream_id.stream_index == 0 {
                    self.replace_streams(stream_id.generation);
                } else if stream_id.generation == self.generation {
                    self.add_data_stream(stream_id.stream_index);
                }
            }
            TransportEvent::StreamReport(report)
                if report.attempt_number == self.attempt_number =>
            {
                self.handle_report(report)
            }
            TransportEvent::PeerClosed => self.is_peer_closed = true,
            TransportEvent::StreamReady(_) | TransportEvent::StreamReport(_) => {}
        }
    }
}

impl<C: StreamProvider<Stream = W::Stream> + Send, W: StreamWorkers> SendPath
    for TcpSendPath<C, W>
{
    fn needs_cts(&self) -> bool {
        self.cts_queue.is_some()
    }

    fn poll_cts(&mut self) -> Option<Cts> {
        // NCCL only retries `isend`, so the next poll returns a fault.
        if self.cts_queue.as_ref()?.is_empty()
            && let Err(fault) = self.read_feedback()
        {
            self.cts_queue.as_mut()?.fault = Some(fault);
        }
        self.cts_queue.as_mut()?.pop()
    }

    fn is_tag_paused(&self, tag: i32) -> bool {
        self.paused_tags.contains(&tag)
    }

    /// Asks the kernel, which keeps some sends only because the receiver is slow.
    fn has_unacked_data(&self, _: bool) -> bool {
        !self.is_peer_closed
            && !self.queue.is_empty()
            && self.streams.as_ref().is_none_or(|streams| {
                streams
                    .stream_set
                    .has_stream_with(|stream_status| stream_status.has_unacked_segments)
            })
    }

    fn get_delivery_state(&self) -> DeliveryState {
        if self.is_peer_closed || self.queue.is_empty() {
            DeliveryState::Delivered
        } else if self.outage_duration < MAX_TRANSIT_OUTAGE_DURATION && self.is_in_transit() {
            DeliveryState::InTransit
        } else {
            DeliveryState::Unacknowledged
        }
    }

    unsafe fn post_send(&mut self, message: &SendDescriptor) -> Result<(), PathFault> {
        // SAFETY: the contracts are the same.
        if let Err(failure) = unsafe { self.write_message(message) } {
            self.disconnect_streams(&failure);
        }
        Ok(())
    }

    fn poll(&mut self, on_sent: &mut dyn FnMut(u32)) -> Result<(), PathFault> {
        if let Err(failure) = self.poll_streams() {
            self.disconnect_streams(&failure);
        }
        let is_resuming = self.streams.as_ref().is_some_and(|streams| !streams.is_resumed);
        if self.queue.is_awaiting_ack() || is_resuming {
            self.read_feedback()?;
        }
        self.queue.drain_completed(on_sent);
        self.cts_queue.as_mut().and_then(|cts_queue| cts_queue.fault.take()).map_or(Ok(()), Err)
    }
}
