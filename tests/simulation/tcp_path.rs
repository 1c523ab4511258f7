//! Creates the product's TCP paths, in a wrapper that reports their posts and completions.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustnet::config::{CompressionMode, get_settings};
use rustnet::sys::address_range::AddressRange;
use rustnet::transport::tcp::{
    CompressionConfig, ReplayConfig, ReplayLimits, StreamTarget, TcpConfig, TcpRecvPath,
    TcpSendPath, TcpTransport,
};
use rustnet::transport::{
    Cts, DeliveryState, Path, PathFault, PathInfo, RecvCallback, RecvDescriptor, RecvPath,
    SendDescriptor, SendPath, TransportEvent,
};
use rustnet::wire::handle::StreamId;

use crate::control::SimulatedEndpoint;
use crate::schedule::TcpMode;
use crate::simulator::{RECEIVER, SENDER, SharedSimulator};
use crate::tcp_stream::{SimulatedStream, SimulatedWorkers};

pub type SimulatedTransport = TcpTransport<SimulatedWorkers>;

/// Scales the thresholds down to the simulation's message sizes.
pub fn create_transport(
    workers: &Arc<SimulatedWorkers>,
    mode: CompressionMode,
) -> SimulatedTransport {
    let config = TcpConfig {
        min_stripe_bytes: 64,
        max_unexpected_bytes: 8 << 10,
        replay_config: ReplayConfig {
            fast_ack_limits: ReplayLimits {
                message_bytes: 128,
                capacity_bytes: 1 << 10,
                ack_interval_bytes: 512,
                uses_reports: false,
            },
            slow_ack_limits: ReplayLimits {
                message_bytes: 256,
                capacity_bytes: 2 << 10,
                ack_interval_bytes: 512,
                uses_reports: true,
            },
        },
        compression: CompressionConfig { mode, interface_mbps: 0 },
        ..TcpConfig::from_settings(get_settings(), 0)
    };
    TcpTransport::with_workers(config, workers.clone())
}

/// Returns the route over interface `device_index`.
pub fn get_stream_target(device_index: usize) -> StreamTarget {
    let unused_address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into();
    StreamTarget { device_index, address: unused_address }
}

pub fn create_send_path(
    transport: &SimulatedTransport,
    endpoint: &SimulatedEndpoint,
    stream: SimulatedStream,
    attempt_number: u32,
    uses_cts: bool,
) -> impl SendPath + use<> {
    let simulator = &endpoint.simulator;
    let routes = (0..simulator.lock().route_count).map(get_stream_target).collect();
    let data_stream_count = simulator.lock().data_stream_count;
    let path = TcpSendPath::new(
        transport.clone(),
        endpoint.clone(),
        stream,
        attempt_number,
        uses_cts,
        routes,
        data_stream_count,
    );
    MonitoredPath::new(path, simulator, |path| {
        (path.get_delivery_state() != DeliveryState::Delivered)
            .then_some("tcp: sender resumed with unacknowledged frames")
    })
}

pub fn create_recv_path(
    transport: &SimulatedTransport,
    endpoint: &SimulatedEndpoint,
    stream: SimulatedStream,
    attempt_number: u32,
    uses_cts: bool,
) -> impl RecvPath + use<> {
    let path =
        TcpRecvPath::new(transport.clone(), endpoint.clone(), stream, attempt_number, uses_cts);
    MonitoredPath::new(path, &endpoint.simulator, |path| {
        path.has_partial_message().then_some("tcp: receiver resumed within a message")
    })
}

/// Forwards every call, and asserts that each buffer completes once and within its lease.
struct MonitoredPath<P> {
    path: P,
    simulator: SharedSimulator,
    /// The sequence number and buffer of each incomplete post, oldest first.
    posted_buffers: VecDeque<(u32, AddressRange)>,
    /// Returns the coverage counter for a reconnect in the path's present state.
    classify_reconnect: fn(&P) -> Option<&'static str>,
}

impl<P> MonitoredPath<P> {
    fn new(
        path: P,
        simulator: &SharedSimulator,
        classify_reconnect: fn(&P) -> Option<&'static str>,
    ) -> Self {
        Self {
            path,
            simulator: simulator.clone(),
            posted_buffers: VecDeque::new(),
            classify_reconnect,
        }
    }
}

impl<P: Path> Path for MonitoredPath<P> {
    fn path_info(&self) -> &PathInfo {
        self.path.path_info()
    }

    fn describe_path(&self) -> String {
        self.path.describe_path()
    }

    fn check_health(
        &mut self,
        now: Instant,
        should_probe_peer: bool,
    ) -> Result<Duration, PathFault> {
        self.path.check_health(now, should_probe_peer)
    }

    fn is_quiescent(&self) -> bool {
        self.path.is_quiescent()
    }

    fn has_open_streams(&self) -> bool {
        self.path.has_open_streams()
    }

    fn is_degraded(&self) -> bool {
        self.path.is_degraded()
    }

    fn handle_event(&mut self, event: TransportEvent) {
        if let TransportEvent::StreamReady(StreamId { stream_index: 0, .. }) = event
            && self.simulator.lock().hosts.iter().any(|host| host.endpoint.ready_stream.is_some())
            && let Some(counter) = (self.classify_reconnect)(&self.path)
        {
            let mut simulator = self.simulator.lock();
            simulator.record_coverage(counter);
            if simulator.tcp_mode == TcpMode::Fallback {
                simulator.record_coverage("tcp: resumed in CTS mode");
            } else if self.posted_buffers.is_empty() {
                simulator.record_coverage("tcp: resumed with only replay copies");
            }
        }
        self.path.handle_event(event);
    }
}

impl<P: SendPath> SendPath for MonitoredPath<P> {
    fn needs_cts(&self) -> bool {
        self.path.needs_cts()
    }

    fn poll_cts(&mut self) -> Option<Cts> {
        self.path.poll_cts()
    }

    fn has_capacity(&self) -> bool {
        self.path.has_capacity()
    }

    fn is_tag_paused(&self, tag: i32) -> bool {
        self.path.is_tag_paused(tag)
    }

    fn has_unacked_data(&self, is_posted: bool) -> bool {
        self.path.has_unacked_data(is_posted)
    }

    fn get_delivery_state(&self) -> DeliveryState {
        self.path.get_delivery_state()
    }

    unsafe fn post_send(&mut self, message: &SendDescriptor) -> Result<(), PathFault> {
        self.simulator.lock().record_posted_send(message.seq);
        self.posted_buffers.push_back((message.seq, message.buffer));
        // SAFETY: the contracts are the same.
        unsafe { self.path.post_send(message) }
    }

    fn poll(&mut self, on_sent: &mut dyn FnMut(u32)) -> Result<(), PathFault> {
        let saved_bytes = self.path.saved_bytes();
        let poll_result = self.path.poll(&mut |seq| {
            let buffer_index =
                self.posted_buffers.iter().position(|(posted_seq, _)| *posted_seq == seq);
            let (_, buffer) =
                self.posted_buffers.remove(buffer_index.expect("send was not posted")).unwrap();
            self.simulator.lock().hosts[SENDER].buffers.access_range(buffer, seq);
            self.simulator.lock().completed_seqs.insert(seq);
            on_sent(seq);
        });
        if self.path.saved_bytes() > saved_bytes {
            self.simulator.lock().record_coverage("tcp: payload compressed");
        }
        poll_result
    }
}

impl<P: RecvPath> RecvPath for MonitoredPath<P> {
    unsafe fn post_recv(&mut self, buffers: &[RecvDescriptor]) -> Result<(), PathFault> {
        self.posted_buffers
            .extend(buffers.iter().map(|descriptor| (descriptor.cts.seq, descriptor.buffer)));
        // SAFETY: the contracts are the same.
        unsafe { self.path.post_recv(buffers) }
    }

    fn poll(&mut self, on_received: RecvCallback<'_>) -> Result<(), PathFault> {
        self.path.poll(&mut |slot_index, message_bytes| {
            let buffer_index =
                self.posted_buffers.iter().position(|(seq, _)| *seq as u8 == slot_index);
            let buffer_index = buffer_index.expect("receive was not posted");
            let (seq, buffer) = self.posted_buffers.remove(buffer_index).unwrap();
            self.simulator.lock().hosts[RECEIVER].buffers.access_range(buffer, seq);
            // Within one group, the order of the sends would explain it.
            if buffer_index >= rustnet::transport::MAX_RECVS {
                self.simulator.lock().record_coverage("tcp: receives completed out of order");
            }
            on_received(slot_index, message_bytes);
        })
    }

    fn has_partial_message(&self) -> bool {
        self.path.has_partial_message()
    }

    fn delivers_after_peer_close(&self) -> bool {
        self.path.delivers_after_peer_close()
    }

    fn fence_writes(&mut self, on_received: RecvCallback<'_>) {
        self.path.fence_writes(on_received);
    }
}
