//! Path selection between two real hosts: ranks, probes and backs off candidate paths for the
//! protocol in [`connection`](crate::connection).

mod acceptor;
mod address_settings;
mod backoff;
pub mod candidate;
mod config;
mod pending_stream;
mod probe;
mod retry;
mod round;
mod route;
mod selector;

use std::sync::Arc;

pub use acceptor::Acceptor;
use backoff::PathBackoff;
pub use config::SelectionConfig;
pub use probe::PathProbe;
use route::RouteTable;
pub use selector::ProbingSelector;

use crate::ib::port::IbPort;
use crate::memory::NicAccessPolicy;
use crate::safety::gpudirect::GdrTester;
use crate::sync::Mutex;
use crate::transport::rdma::RdmaConfig;
use crate::transport::tcp::TcpTransport;
use crate::wire::address::PortInfo;
use crate::wire::peer_info::PeerInfo;

/// What the selectors of a process share.
#[derive(Default)]
pub struct SharedSelectionState {
    backoff: Mutex<PathBackoff>,
    routes: RouteTable,
}

/// This host's devices, as one connection uses them.
#[derive(Clone)]
pub struct LocalDevices {
    /// The listed ports, and then the spare ones.
    pub ports: Vec<Arc<IbPort>>,
    /// The physical devices that NCCL chose: indexes into `ports`, or of interfaces if that is empty.
    pub primary_devices: Vec<usize>,
    /// What the peer is told about this process.
    pub peer_info: PeerInfo,
    /// The settings of the RDMA paths that are created on `ports`.
    pub rdma_config: RdmaConfig,
    /// The settings and the workers of TCP paths.
    pub tcp: TcpTransport,
}

impl LocalDevices {
    /// Returns the current state of each port, or why it is unusable.
    fn query_port_infos(&self) -> Vec<Result<Arc<PortInfo>, String>> {
        let host_name = &self.peer_info.host;
        self.ports
            .iter()
            .map(|port| {
                port.query_port_info().map_err(|error| format!("{port} on {host_name}: {error}"))
            })
            .collect()
    }

    fn list_primary_ports(&self) -> Vec<usize> {
        if self.ports.is_empty() { Vec::new() } else { self.primary_devices.clone() }
    }

    /// Returns each port's PCI distance from the nearest primary port, which stands for the GPU and
    /// the NUMA node of the connection's buffers.
    fn list_port_distances(&self) -> Vec<u8> {
        let find_distance = |port: &Arc<IbPort>| {
            let primary_ports = self.primary_devices.iter().map(|index| &self.ports[*index]);
            let distances = primary_ports
                .map(|primary_port| port.hca.topology().find_distance(primary_port.hca.topology()));
            distances.min().map_or(u8::MAX, |distance| distance as u8)
        };
        self.ports.iter().map(find_distance).collect()
    }

    /// Returns the GPU access policy of a sender that has no path yet.
    pub fn make_access_policy(&self, gdr_tester: Arc<GdrTester>) -> NicAccessPolicy {
        let primary_ports =
            self.list_primary_ports().iter().map(|index| self.ports[*index].clone()).collect();
        NicAccessPolicy {
            primary_ports,
            all_ports: self.ports.clone(),
            gdr_tester,
            ..NicAccessPolicy::default()
        }
    }
}
