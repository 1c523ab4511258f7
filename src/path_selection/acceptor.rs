//! The receiver's side of path selection: creates its half of each path that the sender probes.

use std::sync::Arc;

use super::LocalDevices;
use super::pending_stream::PendingStream;
use crate::connection::responder::PathAcceptor;
use crate::control::ControlEndpoint;
use crate::transport::RecvPath;
use crate::transport::rdma::qp_set::QpSet;
use crate::transport::{rdma, tcp};
use crate::wire::control::{ControlEvent, ControlIo, StreamProvider};
use crate::wire::handle::StreamId;
use crate::wire::message::{ControlMessage, PathId, PathInfoReply};
use crate::wire::peer_info::PeerInfo;
use crate::wire::qp_connect::ConnectRequest;

/// The [`PathAcceptor`] of one real connection.
pub struct Acceptor {
    control: Arc<ControlEndpoint>,
    local_devices: LocalDevices,
    /// The QPs of the last `ConnectRequest`.
    qp_set: Option<QpSet>,
    /// A `ConnectRequest` that has no QPs yet.
    pending_request: Option<ConnectRequest>,
    /// QPs that the sender did not select, and that have yet to be destroyed.
    discarded_qp_sets: Vec<QpSet>,
    stream: PendingStream,
}

impl Acceptor {
    /// Returns an acceptor for the connection on `control`.
    pub fn new(control: Arc<ControlEndpoint>, local_devices: LocalDevices) -> Self {
        Self {
            control,
            local_devices,
            qp_set: None,
            pending_request: None,
            discarded_qp_sets: Vec::new(),
            stream: PendingStream::default(),
        }
    }
}

impl PathAcceptor for Acceptor {
    fn build_path_info(&mut self, peer_info: PeerInfo) -> PathInfoReply {
        PathInfoReply {
            peer_info,
            ports: self
                .local_devices
                .query_port_infos()
                .into_iter()
                .map(|port| port.map(Arc::unwrap_or_clone))
                .collect(),
            primary_ports: self
                .local_devices
                .list_primary_ports()
                .iter()
                .map(|index| *index as u8)
                .collect(),
            port_distances: self.local_devices.list_port_distances(),
            stream_addresses: self
                .local_devices
                .primary_devices
                .iter()
                .map(|device| self.control.get_stream_address(*device))
                .collect(),
            data_stream_count: self.local_devices.tcp.get_data_stream_count(),
        }
    }

    fn handle_event(&mut self, event: ControlEvent) -> Option<ControlEvent> {
        match event {
            ControlEvent::Message(ControlMessage::ConnectRequest(request)) => {
                self.discarded_qp_sets.extend(self.qp_set.take());
                self.pending_request = Some(request);
            }
            ControlEvent::Message(ControlMessage::CancelMigration) => {
                self.discarded_qp_sets.extend(self.qp_set.take());
                self.pending_request = None;
                self.stream.handle_cancel();
            }
            ControlEvent::StreamReady(StreamId {
                attempt_number,
                generation: 0,
                stream_index: 0,
            }) => {
                if let Some(Ok(connected_stream)) = self.control.take_stream() {
                    self.stream.insert(attempt_number, connected_stream.stream);
                }
            }
            event => return Some(event),
        }
        None
    }

    fn has_pending_verbs(&self) -> bool {
        self.pending_request.is_some() || !self.discarded_qp_sets.is_empty()
    }

    fn run_pending_verbs(&mut self) {
        self.discarded_qp_sets = Vec::new();
        let Some(request) = self.pending_request.take() else { return };
        let LocalDevices { ports, rdma_config, .. } = &self.local_devices;
        self.control.send_message(match QpSet::create_responder(&request, ports, *rdma_config) {
            Ok((qp_set, reply)) => {
                self.qp_set = Some(qp_set);
                ControlMessage::ConnectReply(reply)
            }
            Err(error) => ControlMessage::ConnectReject(error),
        });
    }

    fn take_path(&mut self, path_id: PathId) -> Option<Box<dyn RecvPath>> {
        match (path_id, self.qp_set.take(), self.stream.take()) {
            (PathId::Rdma, Some(qp_set), _) => Some(rdma::receive::create_recv_path(qp_set)),
            (PathId::Tcp { attempt_number, uses_cts }, _, Some((stream_attempt, socket)))
                if stream_attempt == attempt_number =>
            {
                Some(Box::new(tcp::TcpRecvPath::new(
                    self.local_devices.tcp.clone(),
                    self.control.clone(),
                    socket,
                    attempt_number,
                    uses_cts,
                )))
            }
            _ => None,
        }
    }
}
