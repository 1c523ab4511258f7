//! The TCP of both kernels, segment by segment: windows, retransmission with backoff, keepalive,
//! FIN and RST.
//!
//! A segment that arrives out of order is dropped, and there is no congestion control.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::time::Duration;

use rustnet::transport::tcp::StreamStatus;

use crate::simulator::{Side, Simulator, from_millis, get_peer_side};

/// The capacity of a send buffer, and of a receive buffer: about six messages.
pub const SOCKET_BUFFER_BYTES: usize = 384;
/// The MTU of every route.
const ROUTE_MTU: usize = 9000;
const PACKET_HEADER_BYTES: usize = 60;
/// The size on the wire of each byte that a TCP send path writes, since messages are scaled down.
const PAYLOAD_SCALE: usize = 32;
const MIN_RETRANSMIT_TIMEOUT: Duration = from_millis(200);
const MAX_RETRANSMIT_TIMEOUT: Duration = from_millis(120_000);
/// `tcp_retries2`.
const MAX_RETRANSMIT_COUNT: u32 = 15;
/// `tcp_orphan_retries`.
const MAX_ORPHAN_RETRANSMIT_COUNT: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketId {
    pub flow_index: usize,
    pub side: Side,
}

impl SocketId {
    pub fn to_remote(self) -> Self {
        Self { side: get_peer_side(self.side), ..self }
    }
}

/// One TCP connection.
pub struct Flow {
    pub interface_index: usize,
    pub is_control: bool,
    /// No packet passes before this time.
    pub black_hole_end_time: Duration,
    /// A proxy has closed the flow, and answers each segment with an RST.
    pub is_closed_by_proxy: bool,
    max_segment_bytes: usize,
    pub sockets: [Socket; 2],
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum SocketState {
    /// No SYN has arrived.
    #[default]
    Absent,
    Connecting,
    Established,
    Failed(ErrorKind),
}

/// `TCP_KEEPIDLE`, `TCP_KEEPINTVL` and `TCP_KEEPCNT`.
#[derive(Clone, Copy)]
pub struct Keepalive {
    pub idle_seconds: u64,
    pub interval_seconds: u64,
    pub max_probe_count: u32,
}

#[derive(Default)]
pub struct Socket {
    pub state: SocketState,
    /// Whether the process has a descriptor. Without one, the kernel still delivers `send_buffer`.
    pub is_open: bool,
    /// The socket belongs to a TCP path, so its events do not wake the reactor.
    pub is_payload: bool,
    /// Whether [`PAYLOAD_SCALE`] applies to what it sends.
    pub is_scaled: bool,
    /// The bytes from `acked_seq` on.
    pub send_buffer: VecDeque<u8>,
    acked_seq: usize,
    next_send_seq: usize,
    send_window_end: usize,
    acked_wire_bytes: usize,
    is_fin_sent: bool,
    is_fin_acked: bool,
    pub recv_buffer: VecDeque<u8>,
    next_recv_seq: usize,
    advertised_window_end: usize,
    pub has_received_fin: bool,
    pub last_ack_time: Duration,
    /// The segments that it sends are not reordered, so none arrives before this time.
    last_arrival_time: Duration,
    retransmit_time: Option<Duration>,
    backoff_exponent: u32,
    pub retransmit_count: u32,
    unanswered_probe_count: u32,
    keepalive: Option<(Keepalive, Duration)>,
}

enum Packet {
    Syn,
    Reset,
    /// A keepalive or window probe.
    Probe,
    Segment(TcpSegment),
}

struct TcpSegment {
    seq: usize,
    bytes: Vec<u8>,
    is_fin: bool,
    ack_seq: usize,
    is_fin_acked: bool,
    window_end_seq: usize,
}

impl Socket {
    fn get_scale(&self) -> usize {
        if self.is_scaled { PAYLOAD_SCALE } else { 1 }
    }

    fn has_segments_in_flight(&self) -> bool {
        self.next_send_seq > self.acked_seq || (self.is_fin_sent && !self.is_fin_acked)
    }

    fn get_recv_window_end(&self) -> usize {
        self.next_recv_seq + SOCKET_BUFFER_BYTES - self.recv_buffer.len()
    }
}

impl Simulator {
    pub fn get_socket(&mut self, id: SocketId) -> &mut Socket {
        &mut self.network.flows[id.flow_index].sockets[id.side]
    }

    /// Sends one SYN from `side`. A connect gives up before the kernel would repeat it.
    pub fn connect_socket(
        &mut self,
        side: Side,
        interface_index: usize,
        is_control: bool,
        max_segment_bytes: Option<u16>,
    ) -> SocketId {
        let id = SocketId { flow_index: self.network.flows.len(), side };
        self.network.flows.push(Flow {
            interface_index,
            is_control,
            black_hole_end_time: Duration::ZERO,
            is_closed_by_proxy: false,
            max_segment_bytes: max_segment_bytes
                .map_or(ROUTE_MTU - PACKET_HEADER_BYTES, usize::from),
            sockets: Default::default(),
        });
        self.open_socket(id, SocketState::Connecting);
        self.send_tcp_packet(id, Packet::Syn);
        id
    }

    fn open_socket(&mut self, id: SocketId, state: SocketState) {
        let (last_ack_time, send_window_end) = (self.now, SOCKET_BUFFER_BYTES);
        *self.get_socket(id) =
            Socket { state, is_open: true, last_ack_time, send_window_end, ..Socket::default() };
    }

    /// As `send(2)`.
    pub fn write_socket(&mut self, id: SocketId, bytes: &[u8]) -> io::Result<usize> {
        let socket = self.get_socket(id);
        if let SocketState::Failed(error_kind) = socket.state {
            return Err(error_kind.into());
        }
        let byte_count = bytes.len().min(SOCKET_BUFFER_BYTES - socket.send_buffer.len());
        if byte_count == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        socket.send_buffer.extend(&bytes[..byte_count]);
        self.transmit_segments(id);
        Ok(byte_count)
    }

    /// As `recv(2)` with `MSG_PEEK`. Input that arrived before an error is returned first.
    pub fn peek_socket(&mut self, id: SocketId, target: &mut [u8]) -> io::Result<usize> {
        let socket = self.get_socket(id);
        if socket.recv_buffer.is_empty() {
            return match socket.state {
                _ if socket.has_received_fin => Ok(0),
                SocketState::Failed(error_kind) => Err(error_kind.into()),
                _ => Err(ErrorKind::WouldBlock.into()),
            };
        }
        let byte_count = socket.recv_buffer.len().min(target.len());
        target[..byte_count].copy_from_slice(&socket.recv_buffer.make_contiguous()[..byte_count]);
        Ok(byte_count)
    }

    /// Removes `byte_count` bytes of input, and advertises a window that has opened by half.
    pub fn discard_input(&mut self, id: SocketId, byte_count: usize) {
        let socket = self.get_socket(id);
        socket.recv_buffer.drain(..byte_count);
        if socket.state == SocketState::Established
            && socket.get_recv_window_end()
                >= socket.advertised_window_end + SOCKET_BUFFER_BYTES / 2
        {
            self.send_segment(id, 0, false);
        }
    }

    /// As `recv(2)`.
    pub fn read_socket(&mut self, id: SocketId, target: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.peek_socket(id, target)?;
        self.discard_input(id, byte_count);
        Ok(byte_count)
    }

    /// As `close(2)`: unread input causes an RST, which discards the unsent output.
    pub fn close_socket(&mut self, id: SocketId) {
        let socket = self.get_socket(id);
        if !socket.is_open {
            return;
        }
        (socket.is_open, socket.keepalive) = (false, None);
        match socket.state {
            SocketState::Established if socket.recv_buffer.is_empty() => self.transmit_segments(id),
            SocketState::Established => self.reset_socket(id),
            _ => self.fail_socket(id, ErrorKind::NotConnected),
        }
    }

    /// Fails socket `id`, and sends an RST.
    pub fn reset_socket(&mut self, id: SocketId) {
        let socket = self.get_socket(id);
        if !socket.is_open && !socket.send_buffer.is_empty() {
            self.record_coverage("kernel: a closed socket discarded its output");
        }
        self.fail_socket(id, ErrorKind::ConnectionReset);
        self.send_tcp_packet(id, Packet::Reset);
    }

    /// Discards the output of socket `id`, and tells its peer nothing.
    pub fn fail_socket(&mut self, id: SocketId, error_kind: ErrorKind) {
        let socket = self.get_socket(id);
        socket.state = SocketState::Failed(error_kind);
        socket.send_buffer.clear();
        (socket.retransmit_time, socket.keepalive) = (None, None);
        self.notify_reactor(id);
    }

    pub fn notify_reactor(&mut self, id: SocketId) {
        let socket = self.get_socket(id);
        if socket.is_open && !socket.is_payload {
            let wake_time = self.sample_time(2);
            self.wake_reactor(id.side, wake_time);
        }
    }

    /// As `TCP_INFO`, for which a failed socket has nothing in flight.
    pub fn query_socket(&self, id: SocketId) -> StreamStatus {
        let flow = &self.network.flows[id.flow_index];
        let socket = &flow.sockets[id.side];
        let is_established = socket.state == SocketState::Established;
        let has_retransmitted = is_established && socket.retransmit_count > 0;
        let in_flight_wire_bytes = (socket.next_send_seq - socket.acked_seq) * socket.get_scale();
        StreamStatus {
            is_closed: !is_established || socket.has_received_fin,
            is_retransmitting: has_retransmitted || socket.unanswered_probe_count > 1,
            has_unacked_segments: has_retransmitted
                || (is_established && in_flight_wire_bytes > flow.max_segment_bytes),
            has_segments_in_flight: is_established && socket.has_segments_in_flight(),
            recv_idle_duration: self.now - socket.last_ack_time,
            mtu: ROUTE_MTU as u32,
            has_delivered_full_segment: socket.acked_wire_bytes > flow.max_segment_bytes,
            ..StreamStatus::default()
        }
    }

    pub fn set_keepalive(&mut self, id: SocketId, keepalive: Option<Keepalive>) {
        let socket = self.get_socket(id);
        socket.keepalive = None;
        if let (Some(keepalive), SocketState::Established) = (keepalive, socket.state) {
            let probe_time = socket.last_ack_time + Duration::from_secs(keepalive.idle_seconds);
            self.start_keepalive_timer(id, keepalive, probe_time.max(self.now));
        }
    }

    fn start_keepalive_timer(&mut self, id: SocketId, keepalive: Keepalive, expiry_time: Duration) {
        self.get_socket(id).keepalive = Some((keepalive, expiry_time));
        self.schedule_event(expiry_time, move |simulator| {
            let timer = simulator
                .get_socket(id)
                .keepalive
                .take_if(|(_, due_time)| *due_time == expiry_time);
            if let Some((keepalive, _)) = timer {
                simulator.handle_keepalive_timeout(id, keepalive);
            }
        });
    }

    fn handle_keepalive_timeout(&mut self, id: SocketId, keepalive: Keepalive) {
        let (now, idle_duration) = (self.now, Duration::from_secs(keepalive.idle_seconds));
        let socket = self.get_socket(id);
        let next_expiry_time = if !socket.send_buffer.is_empty() {
            now + idle_duration
        } else if now < socket.last_ack_time + idle_duration {
            socket.last_ack_time + idle_duration
        } else if socket.unanswered_probe_count >= keepalive.max_probe_count {
            self.record_coverage("kernel: keepalive expired");
            self.fail_socket(id, ErrorKind::TimedOut);
            return self.send_tcp_packet(id, Packet::Reset);
        } else {
            socket.unanswered_probe_count += 1;
            self.send_tcp_packet(id, Packet::Probe);
            now + Duration::from_secs(keepalive.interval_seconds)
        };
        self.start_keepalive_timer(id, keepalive, next_expiry_time);
    }

    /// Sends what the window allows, and then the FIN of a closed socket. Segments are split at
    /// random, to vary the reads, except where that would get them past a small MTU.
    fn transmit_segments(&mut self, id: SocketId) {
        let max_wire_bytes = self.network.flows[id.flow_index].max_segment_bytes;
        loop {
            let socket = self.get_socket(id);
            let end_seq = socket.acked_seq + socket.send_buffer.len();
            let window_bytes = end_seq.min(socket.send_window_end) - socket.next_send_seq;
            let mut byte_count = window_bytes.min(max_wire_bytes / socket.get_scale());
            if byte_count == 0 {
                if !socket.is_open && !socket.is_fin_sent && socket.next_send_seq == end_seq {
                    socket.is_fin_sent = true;
                    self.send_segment(id, 0, true);
                }
                break;
            }
            if !self.has_reduced_path_mtu(id) && self.sample_one_in(4) {
                byte_count = self.rng.usize(1..=byte_count);
            }
            self.send_segment(id, byte_count, false);
        }
        self.start_retransmit_timer(id);
    }

    fn start_retransmit_timer(&mut self, id: SocketId) {
        let now = self.now;
        let socket = self.get_socket(id);
        let has_output = !socket.send_buffer.is_empty() || socket.has_segments_in_flight();
        if !has_output || socket.retransmit_time.is_some() {
            return;
        }
        let timeout = MIN_RETRANSMIT_TIMEOUT * (1 << socket.backoff_exponent.min(10));
        let expiry_time = *socket.retransmit_time.insert(now + timeout.min(MAX_RETRANSMIT_TIMEOUT));
        self.schedule_event(expiry_time, move |simulator| {
            let retransmit_time = &mut simulator.get_socket(id).retransmit_time;
            if retransmit_time.take_if(|due_time| *due_time == expiry_time).is_some() {
                simulator.handle_retransmit_timeout(id);
            }
        });
    }

    fn handle_retransmit_timeout(&mut self, id: SocketId) {
        let socket = self.get_socket(id);
        let max_retransmit_count =
            if socket.is_open { MAX_RETRANSMIT_COUNT } else { MAX_ORPHAN_RETRANSMIT_COUNT };
        if socket.retransmit_count.max(socket.unanswered_probe_count) >= max_retransmit_count {
            return self.fail_socket(id, ErrorKind::TimedOut);
        }
        socket.backoff_exponent += 1;
        if socket.has_segments_in_flight() {
            socket.retransmit_count += 1;
            (socket.next_send_seq, socket.is_fin_sent) = (socket.acked_seq, false);
        } else {
            socket.unanswered_probe_count += 1;
            self.send_tcp_packet(id, Packet::Probe);
        }
        self.transmit_segments(id);
    }

    /// Sends the next `byte_count` bytes, with an acknowledgement and the window.
    fn send_segment(&mut self, id: SocketId, byte_count: usize, is_fin: bool) {
        let socket = self.get_socket(id);
        let offset = socket.next_send_seq - socket.acked_seq;
        socket.advertised_window_end = socket.get_recv_window_end();
        let segment = TcpSegment {
            seq: socket.next_send_seq,
            bytes: socket.send_buffer.make_contiguous()[offset..offset + byte_count].to_vec(),
            is_fin,
            ack_seq: socket.next_recv_seq,
            is_fin_acked: socket.has_received_fin,
            window_end_seq: socket.advertised_window_end,
        };
        socket.next_send_seq += byte_count;
        self.send_tcp_packet(id, Packet::Segment(segment));
    }

    fn send_tcp_packet(&mut self, id: SocketId, packet: Packet) {
        let payload_bytes = match &packet {
            Packet::Segment(segment) => segment.bytes.len() * self.get_socket(id).get_scale(),
            _ => 0,
        };
        if self.is_packet_dropped(id, PACKET_HEADER_BYTES + payload_bytes) {
            return;
        }
        let arrival_time = self.sample_time(20).max(self.get_socket(id).last_arrival_time);
        self.get_socket(id).last_arrival_time = arrival_time;
        self.schedule_event(arrival_time, move |simulator| {
            simulator.receive_tcp_packet(id.to_remote(), packet);
        });
    }

    fn receive_tcp_packet(&mut self, id: SocketId, packet: Packet) {
        let is_closed_by_proxy = self.network.flows[id.flow_index].is_closed_by_proxy;
        match (packet, self.get_socket(id).state) {
            (Packet::Reset, SocketState::Connecting) => {
                self.fail_socket(id, ErrorKind::ConnectionRefused);
            }
            (Packet::Reset, SocketState::Established) => {
                self.fail_socket(id, ErrorKind::ConnectionReset);
            }
            (Packet::Reset, _) => {}
            (Packet::Syn, _) if !self.hosts[id.side].has_exited => {
                self.open_socket(id, SocketState::Established);
                self.network.accept_queues[id.side].push(id);
                self.notify_reactor(id);
                self.send_segment(id, 0, false);
            }
            (Packet::Probe, SocketState::Established) if !is_closed_by_proxy => {
                self.send_segment(id, 0, false);
            }
            (Packet::Segment(segment), SocketState::Connecting | SocketState::Established)
                if !is_closed_by_proxy =>
            {
                self.receive_segment(id, &segment);
            }
            _ => self.send_tcp_packet(id, Packet::Reset),
        }
    }

    fn receive_segment(&mut self, id: SocketId, segment: &TcpSegment) {
        let now = self.now;
        let socket = self.get_socket(id);
        let end_seq = segment.seq + segment.bytes.len();
        let has_new_bytes = (segment.seq..end_seq).contains(&socket.next_recv_seq);
        if has_new_bytes && !socket.is_open {
            return self.reset_socket(id);
        }
        let was_connecting = socket.state == SocketState::Connecting;
        (socket.state, socket.last_ack_time) = (SocketState::Established, now);
        socket.unanswered_probe_count = 0;
        let acked_bytes = segment.ack_seq - socket.acked_seq;
        let has_window_opened =
            segment.window_end_seq > socket.send_window_end && !socket.has_segments_in_flight();
        if acked_bytes > 0 || has_window_opened {
            socket.send_buffer.drain(..acked_bytes);
            socket.acked_wire_bytes += acked_bytes * socket.get_scale();
            socket.acked_seq = segment.ack_seq;
            socket.next_send_seq = socket.next_send_seq.max(segment.ack_seq);
            (socket.retransmit_time, socket.retransmit_count) = (None, 0);
            socket.backoff_exponent = 0;
        }
        socket.send_window_end = segment.window_end_seq;
        socket.is_fin_acked = segment.is_fin_acked;
        if has_new_bytes {
            socket.recv_buffer.extend(&segment.bytes[socket.next_recv_seq - segment.seq..]);
            socket.next_recv_seq = end_seq;
        }
        socket.has_received_fin |= segment.is_fin && segment.seq == socket.next_recv_seq;
        if segment.is_fin || !segment.bytes.is_empty() {
            self.send_segment(id, 0, false);
        }
        self.transmit_segments(id);
        if was_connecting || has_new_bytes || acked_bytes > 0 || segment.is_fin {
            self.notify_reactor(id);
        }
    }
}
