//! Connects the payload streams that senders request.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;

use super::queues::{EndpointId, QueuedEvent};
use super::{Key, Reactor, register_source};
use crate::control::address_pair::AddressPair;
use crate::control::config::SocketConfig;
use crate::control::connector::{ConnectEvent, ConnectTarget, Connector, RoundKind};
use crate::control::error::TcpConnectError;
use crate::control::retry::{FailureKind, RetrySchedule, RoundPriority};
use crate::control::socket;
use crate::sys::socket::Socket;
use crate::wire::control::{ConnectPolicy, ConnectedStream, ControlEvent, StreamRequest};
use crate::wire::handle::StreamId;
use crate::wire::handshake::SocketPurpose;

/// How long the reconnect of a main stream may be queued. Its path takes a round that lasts much
/// longer to mean that the peer's kernel has answered.
const RECONNECT_QUEUE_TIMEOUT: Duration = Duration::from_secs(2);

/// The connect of one payload stream.
pub(super) struct StreamConnect {
    endpoint_id: EndpointId,
    request: StreamRequest,
    /// The index of the requested local interface, and the requested remote address.
    preferred_route: Option<(u32, IpAddr)>,
    connector: Connector,
    retry_schedule: RetrySchedule,
    start_time: Instant,
    round_count: u64,
    round_start_time: Instant,
    /// When to queue the next round.
    retry_time: Option<Instant>,
    /// When to give up a round that is still queued.
    queue_deadline: Option<Instant>,
    timer: Option<Instant>,
}

impl Reactor {
    /// Queues the connect of `request` over `pairs`, whose first is on the requested interfaces.
    pub fn connect_stream(
        &mut self,
        endpoint_id: EndpointId,
        request: StreamRequest,
        mut pairs: Vec<AddressPair>,
        now: Instant,
    ) {
        let key = self.allocate_key();
        let Some(endpoint) = self.endpoints.get_mut(&endpoint_id) else { return };
        let preferred_route =
            pairs.first().map(|pair| (pair.local_interface.index, pair.remote.ip()));
        self.pair_history.sort_pairs(&mut pairs, now);
        let connection_id = endpoint_id.connection_id;
        let target = ConnectTarget {
            peer_id: endpoint.peer_id,
            credentials: endpoint.credentials,
            purpose: SocketPurpose::Stream { connection_id, stream_id: request.id },
            known_ips: Vec::new(),
            preferred_ip: preferred_route.map(|(_, ip)| ip),
            config: SocketConfig {
                max_segment_bytes: request.max_segment_bytes,
                ..self.socket_config
            },
        };
        endpoint.stream_connect_keys.push(key);
        self.deadlines.insert((now, key));
        let stream_connect = StreamConnect {
            endpoint_id,
            request,
            preferred_route,
            connector: Connector::new(target, pairs),
            retry_schedule: RetrySchedule::default(),
            start_time: now,
            round_count: 0,
            round_start_time: now,
            retry_time: Some(now),
            queue_deadline: None,
            timer: Some(now),
        };
        self.stream_connects.insert(key, stream_connect);
    }

    /// Starts the queued round of `key`, if that is a stream's connect.
    pub(super) fn start_stream_round(&mut self, key: Key, now: Instant) {
        let Some(connect) = self.stream_connects.get_mut(&key) else { return };
        connect.round_count += 1;
        (connect.round_start_time, connect.queue_deadline) = (now, None);
        let kind =
            RoundKind::new(connect.request.policy == ConnectPolicy::Retry, connect.round_count);
        connect.connector.start_round(kind, now);
        self.poll_stream_connect(key, now);
    }

    fn queue_stream_round(&mut self, key: Key, connect: &mut StreamConnect, now: Instant) {
        let StreamRequest { id, policy, .. } = connect.request;
        let priority = match policy {
            ConnectPolicy::Retry | ConnectPolicy::AnyAddress => RoundPriority::Normal,
            ConnectPolicy::PreferredAddress => RoundPriority::Background,
        };
        let is_reconnect = id.generation > 0 && id.stream_index == 0;
        connect.queue_deadline = is_reconnect.then(|| now + RECONNECT_QUEUE_TIMEOUT);
        if self.round_queue.push(key, priority, connect.connector.pair_count()) {
            connect.connector.close_unanswered_attempts();
        }
    }

    pub(super) fn poll_stream_connect(&mut self, key: Key, now: Instant) {
        let Some(mut connect) = self.stream_connects.remove(&key) else { return };
        let Some(connect_result) = self.advance_stream_connect(key, &mut connect, now) else {
            let deadlines =
                [connect.connector.get_deadline(), connect.retry_time, connect.queue_deadline];
            self.set_deadline(key, &mut connect.timer, deadlines.into_iter().flatten().min());
            self.round_queue.set_reservation(key, connect.connector.count_reserved_sockets());
            self.stream_connects.insert(key, connect);
            return;
        };
        self.set_deadline(key, &mut connect.timer, None);
        self.round_queue.remove_connector(key);
        if let Some(endpoint) = self.endpoints.get_mut(&connect.endpoint_id) {
            endpoint.stream_connect_keys.retain(|connect_key| *connect_key != key);
        }
        self.deliver_stream(connect.endpoint_id, connect.request.id, connect_result);
    }

    /// Returns `None` while `connect` is in progress.
    fn advance_stream_connect(
        &mut self,
        key: Key,
        connect: &mut StreamConnect,
        now: Instant,
    ) -> Option<Result<ConnectedStream<Socket>, TcpConnectError>> {
        if connect.retry_time.take_if(|retry_time| now >= *retry_time).is_some() {
            self.queue_stream_round(key, connect, now);
        }
        if connect.queue_deadline.is_some_and(|deadline| now >= deadline) {
            return Some(Err(connect.connector.build_not_started_error()));
        }
        let can_retry = connect.request.policy == ConnectPolicy::Retry;
        match connect
            .connector
            .poll(now, |socket| register_source(&self.registry, &**socket, key))?
        {
            ConnectEvent::Connected { socket, pair, skipped_attempts } => {
                self.pair_history.record_success(&pair);
                if can_retry && connect.round_count == 1 {
                    self.pair_history.record_fallback(&pair, &skipped_attempts, now);
                }
                socket::configure_stream(&socket, &self.socket_config);
                let is_preferred =
                    connect.preferred_route == Some((pair.local_interface.index, pair.remote.ip()));
                Some(Ok(ConnectedStream { stream: socket, is_preferred }))
            }
            ConnectEvent::KernelAccepted => None,
            ConnectEvent::RoundFailed(error) => {
                let kind = error.get_kind();
                let has_timed_out = kind == FailureKind::Unreachable
                    && connect.round_start_time
                        >= connect.start_time + self.socket_config.connect_timeout;
                let retry_config = &self.session_config.retry_config;
                let retry_time = connect.retry_schedule.schedule_retry(
                    retry_config,
                    kind,
                    connect.round_start_time,
                    now,
                );
                connect.retry_time = retry_time.filter(|_| can_retry && !has_timed_out);
                connect.retry_time.is_none().then_some(Err(error))
            }
        }
    }

    /// Passes an authenticated stream, or a connect error, to the endpoint `id` if it still exists.
    pub(super) fn deliver_stream(
        &self,
        id: EndpointId,
        stream_id: StreamId,
        connect_result: Result<ConnectedStream<Socket>, TcpConnectError>,
    ) {
        if let Ok(ConnectedStream { stream, .. }) = &connect_result {
            _ = self.registry.deregister(&mut SourceFd(&stream.as_raw_fd()));
        }
        if let Some(endpoint) = self.endpoints.get(&id) {
            let event = ControlEvent::StreamReady(stream_id);
            endpoint.event_queue.push(QueuedEvent { event, stream: Some(connect_result) });
        }
    }
}
