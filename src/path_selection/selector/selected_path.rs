//! Turns connected QPs or a TCP stream into the path that a round returns, with its warnings.

use super::ProbingSelector;
use crate::connection::initiator::{PathPriority, SelectedPath, SelectionResult};
use crate::path_selection::candidate::{Candidate, CandidateRail};
use crate::path_selection::round::SelectionRound;
use crate::sys::socket::Socket;
use crate::transport::rdma::qp_set::QpSet;
use crate::transport::rdma::send::create_send_path;
use crate::transport::tcp::{StreamTarget, TcpSendPath};
use crate::wire::address::{PathRecord, PortInfo, mtu_to_bytes};
use crate::wire::message::{PathId, PathInfoReply};

impl ProbingSelector {
    pub(super) fn select_rdma_path(
        &mut self,
        round: &SelectionRound,
        candidate: Candidate,
        qp_set: QpSet,
    ) -> SelectionResult {
        let mut backoff = self.shared_state.backoff.lock();
        backoff.record_probe_success(self.devices.peer, &candidate);
        let address_history = backoff.get_address_history(&self.devices);
        if candidate.priority == PathPriority::Primary && !candidate.is_fallback() {
            address_history.record_success();
        }
        self.address_settings.record_selection(candidate.is_fallback(), address_history);
        drop(backoff);
        for rail in &candidate.rails {
            self.warn_if_fallback(&rail.path, &round.path_info.peer_info.host);
            self.warn_if_mtu_differs(rail, &round.path_info);
        }
        let mut priority = candidate.priority;
        let reason = (priority != PathPriority::Primary).then(|| round.describe_failures());
        if candidate.is_fallback() && self.address_settings.is_retesting() {
            priority = priority.max(PathPriority::DeselectedAddress);
        }
        (self.selected_candidate, self.replaces_qps) = (Some(candidate), round.is_reprobe);
        SelectionResult::Selected(SelectedPath {
            path: create_send_path(qp_set),
            path_id: PathId::Rdma,
            priority,
            reason,
        })
    }

    fn warn_if_fallback(&self, path: &PathRecord, peer_host: &str) {
        let local_host = self.local_devices.peer_info.host.as_str();
        for (address, host_name) in [(&path.local, local_host), (&path.remote, peer_host)] {
            if let Some(setting) = address.deselecting_setting() {
                tracing::warn!(
                    "RDMA to {peer_host} uses {path}, which is outside {setting} on {host_name}, \
                     because the addresses that it selects do not connect. Correct it or unset it"
                );
            }
        }
    }

    fn warn_if_mtu_differs(&self, rail: &CandidateRail, path_info: &PathInfoReply) {
        let path = &rail.path;
        let (local_name, remote_name) = (&path.local.port_name, &path.remote.port_name);
        let local_port = self.local_devices.ports[rail.port_index].query_port_info();
        let remote_port = path_info.ports.iter().flatten().find(|port| port.name == *remote_name);
        let local_mtu = local_port.map_or(path.mtu, |port| port.mtu);
        let remote_mtu = remote_port.map_or(path.mtu, |port| port.mtu);
        if local_mtu.max(remote_mtu) != path.mtu {
            let [local_mtu_bytes, remote_mtu_bytes, path_mtu_bytes] =
                [local_mtu, remote_mtu, path.mtu].map(mtu_to_bytes);
            tracing::warn!(
                "{local_name} has MTU {local_mtu_bytes} and {remote_name} on {} has {remote_mtu_bytes}; \
                 packets between them are {path_mtu_bytes} bytes. Give the ports, and the switches \
                 between, the same MTU",
                path_info.peer_info.host
            );
        }
    }

    /// Whether RDMA to `remote_port` could ever work. The link layer of a port that is down is
    /// unknown.
    fn may_reach_port(&self, remote_port: &Result<PortInfo, String>) -> bool {
        match remote_port {
            Ok(remote_port_info) => self
                .local_devices
                .ports
                .iter()
                .any(|port| port.link_layer == remote_port_info.link_layer),
            Err(_) => !self.local_devices.ports.is_empty(),
        }
    }

    pub(super) fn select_tcp_path(
        &mut self,
        round: &SelectionRound,
        socket: Socket,
    ) -> SelectionResult {
        let path_info = &round.path_info;
        let may_fail_back = self.config.is_failover_enabled
            && path_info.ports.iter().any(|port| self.may_reach_port(port));
        // Only a path that sends nothing without a CTS can be left at any time.
        let uses_cts = may_fail_back || self.is_reg_global;
        let attempt_number = self.tcp_attempt_count;
        let (devices, addresses) =
            (&self.local_devices.primary_devices, &path_info.stream_addresses);
        let stream_targets = (devices.iter().cycle().zip(addresses.iter().cycle()))
            .take(devices.len().max(addresses.len()))
            .map(|(&device_index, &address)| StreamTarget { device_index, address })
            .collect();
        let stream_count =
            path_info.data_stream_count.min(self.local_devices.tcp.get_data_stream_count());
        (self.selected_candidate, self.replaces_qps) = (None, false);
        SelectionResult::Selected(SelectedPath {
            path: Box::new(TcpSendPath::new(
                self.local_devices.tcp.clone(),
                self.control.clone(),
                socket,
                attempt_number,
                uses_cts,
                stream_targets,
                stream_count.into(),
            )),
            path_id: PathId::Tcp { attempt_number, uses_cts },
            priority: if may_fail_back { PathPriority::TcpFallback } else { PathPriority::Primary },
            reason: Some(round.describe_failures()),
        })
    }
}
