//! Reachability between the endpoints of a connection.

use std::net::IpAddr;
use std::path::Path;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Nic;
use crate::description::{Description, Gid, Loopback, Port};
use crate::fabric;
use crate::report::Attributes;

const FULL_MEMBER: u16 = 0x8000;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Address {
    Lid(u16),
    Roce { address: IpAddr, is_v2: bool },
}

/// A QP's position in the fabric, and the destination address of its path.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Attachment {
    address: Address,
    peer: Address,
    network: u32,
    segment: u32,
    crosses_routers: bool,
}

impl Attachment {
    /// Returns `None` if `port` cannot transmit to that peer.
    fn new(port: &Port, attributes: &Attributes) -> Option<Self> {
        let (address, peer, crosses_routers) = if port.is_ethernet {
            let (gid, peer) = (port.gids.get(&attributes.gid_index)?, attributes.peer_gid?);
            if port.unreachable_ips.contains(&peer) {
                return None;
            }
            let to_roce_address = |address: IpAddr| Address::Roce {
                address: address.to_canonical(),
                is_v2: gid.is_v2,
            };
            (
                to_roce_address(gid.address),
                to_roce_address(peer),
                gid.is_v2 && !gid.is_link_local() && attributes.hop_limit > 1,
            )
        } else {
            (Address::Lid(port.lid), Address::Lid(attributes.peer_lid), false)
        };
        port.is_active.then_some(Self {
            address,
            peer,
            network: port.network,
            segment: port.segment,
            crosses_routers,
        })
    }

    fn can_reach(&self, other: &Self) -> bool {
        self.peer == other.address
            && self.network == other.network
            && (self.segment == other.segment || self.crosses_routers)
    }

    fn is_mutually_reachable(&self, other: &Self) -> bool {
        self.can_reach(other) && other.can_reach(self)
    }
}

/// Identifies a port within the fabric.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct PortId {
    process_index: u32,
    hca_index: usize,
    port_num: u8,
}

/// The state of one endpoint of a connection, sampled for one packet.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Endpoint {
    attachment: Attachment,
    port: PortId,
    pkey: u16,
    pub path_mtu: u32,
    wire_mtu: u32,
    drops_packet: bool,
}

impl Endpoint {
    pub fn has_same_port(&self, other: &Self) -> bool {
        self.port == other.port
    }

    /// Whether a message of `length_bytes` is delivered between `self` and `other`.
    pub fn can_deliver(&self, other: &Self, length_bytes: u32) -> bool {
        let partition = self.pkey & !FULL_MEMBER;
        let is_same_partition = partition != 0 && partition == other.pkey & !FULL_MEMBER;
        let can_pass_link = |endpoint: &Self| {
            !endpoint.drops_packet && length_bytes.min(self.path_mtu) <= endpoint.wire_mtu
        };
        self.attachment.is_mutually_reachable(&other.attachment)
            && is_same_partition
            && (self.pkey | other.pkey) & FULL_MEMBER != 0
            && (self.has_same_port(other) || (can_pass_link(self) && can_pass_link(other)))
    }
}

impl Nic {
    /// Samples the QP's endpoint, and random loss, for one packet. Returns `None` if it cannot
    /// transmit.
    pub(super) fn get_endpoint(&mut self, qp_num: u32) -> Option<Endpoint> {
        let qp = self.qps.get(&qp_num)?;
        let (hca, attributes) = (&self.hcas[qp.hca_index], &qp.attributes);
        let port = hca.device.get_port(attributes.port).filter(|_| !hca.device.is_fatal)?;
        if is_lost_in_loopback(port, attributes) {
            return None;
        }
        let is_loss_active =
            hca.counters.bytes_sent + hca.counters.bytes_received >= port.loss_after_bytes;
        Some(Endpoint {
            attachment: Attachment::new(port, attributes)?,
            port: PortId {
                process_index: self.wire.process_index,
                hca_index: qp.hca_index,
                port_num: attributes.port,
            },
            pkey: *port.pkeys.get(usize::from(attributes.pkey_index))?,
            path_mtu: attributes.mtu,
            wire_mtu: port.mtu.min(port.wire_mtu.unwrap_or(u32::MAX)),
            drops_packet: is_flow_lost(port, [qp_num, attributes.peer_qp_num])
                || (is_loss_active
                    && port.loss_percent > 0
                    && self.loss_rng.u8(..100) < port.loss_percent),
        })
    }
}

/// The hash is symmetric in `qp_nums`, like the UDP source port that RoCE v2 derives from them.
fn is_flow_lost(port: &Port, qp_nums: [u32; 2]) -> bool {
    let flow_label = u64::from(qp_nums[0]) * u64::from(qp_nums[1]);
    qp_nums.iter().any(|qp_num| port.blackholed_qps.contains(qp_num))
        || fastrand::Rng::with_seed(flow_label).u8(..100) < port.flow_loss_percent
}

fn is_lost_in_loopback(port: &Port, attributes: &Attributes) -> bool {
    let is_peer = |gid: &Gid| Some(gid.address.to_canonical()) == attributes.peer_gid;
    let is_loopback = if port.is_ethernet {
        port.gids.values().any(is_peer)
    } else {
        attributes.peer_lid == port.lid
    };
    let is_link_local_v1 = |gid: &Gid| gid.is_link_local() && !gid.is_v2;
    match port.loopback {
        Loopback::Enabled => false,
        Loopback::LinkLocalV1Only => {
            is_loopback && !port.gids.get(&attributes.gid_index).is_some_and(is_link_local_v1)
        }
        Loopback::Disabled => is_loopback,
    }
}

/// Emulates the kernel's route resolution during the transition to RTR.
pub fn resolve_route(port: &Port, attributes: &Attributes, host_file: &Path) -> Result<(), Errno> {
    let local_address =
        port.gids.get(&attributes.gid_index).ok_or(Errno::NODATA)?.address.to_canonical();
    if port.is_ethernet
        && attributes.peer_gid.is_some_and(|peer| peer.is_ipv4() != local_address.is_ipv4())
    {
        return Err(Errno::INVAL);
    }
    if !(port.is_ethernet && port.resolves_routes) {
        return Ok(());
    }
    let local_attachment = Attachment::new(port, attributes).ok_or(Errno::TIMEDOUT)?;
    let is_reachable = |remote_port: &Port| {
        let create_return_path = |&gid_index| {
            Attachment::new(
                remote_port,
                &Attributes { gid_index, peer_gid: Some(local_address), ..*attributes },
            )
        };
        remote_port
            .gids
            .keys()
            .filter_map(create_return_path)
            .any(|remote_attachment| local_attachment.is_mutually_reachable(&remote_attachment))
    };
    let host_descriptions = fabric::list_files(host_file, "json")
        .into_iter()
        .filter_map(|description_path| Description::read_file(&description_path).ok());
    let has_route = host_descriptions
        .flat_map(|host| host.devices)
        .any(|device| device.ports.iter().any(is_reachable));
    if has_route { Ok(()) } else { Err(Errno::TIMEDOUT) }
}
