//! Makes TCP leave by the interface that NCCL selected, and finds the interface that it actually
//! uses.
//!
//! Linux routes by destination, regardless of a socket's source address. `SO_BINDTODEVICE`
//! overrides that, but the socket is then reset by any packet that arrives on another interface. So
//! it is used only where routing would select another interface and replies are expected on this
//! one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;
use std::sync::LazyLock;

use ipnet::IpNet;
use socket2::{Domain, Socket, Type};

use super::route::RouteQuery;
use super::{Interface, SubnetSharing};
use crate::sys::socket::get_ingress_index;

/// The VRF that this process's sockets start in, as under `ip vrf exec`.
static VRF_INDEX: LazyLock<Option<u32>> =
    LazyLock::new(|| get_bound_index(&Socket::new(Domain::IPV4, Type::STREAM, None).ok()?));

/// What a socket is bound to before it connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binding {
    /// The interface's address, and with `SO_BINDTODEVICE` the interface itself.
    Device,
    /// Only the interface's address.
    Address,
    /// Nothing, like a socket of NCCL's.
    Unbound,
}

/// Why an interface does not carry its own TCP traffic.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EgressFault {
    /// Several interfaces are on this subnet, and each answers ARP for all of their addresses.
    #[error("several interfaces are on {}, and any answers ARP for all, so Linux can put all their \
             TCP on one", .0)]
    ArpFlux(IpNet),
    /// No routing rule selects the interface for its source address, and `SO_BINDTODEVICE` would
    /// lose the replies.
    #[error("{name} has no source rule, so with {sysctl} its TCP leaves by another interface")]
    NoSourceRule {
        /// The interface's name.
        name: String,
        /// The interface's address.
        address: IpAddr,
        /// The sysctl assignment that makes the rule necessary.
        sysctl: &'static str,
    },
    /// The interface of this name has no route to the peer.
    #[error("{0} has no route to a peer, so its TCP leaves by another interface")]
    NoRoute(String),
}

impl EgressFault {
    /// The configuration change that corrects the fault.
    pub fn get_remedy(&self) -> String {
        match self {
            Self::ArpFlux(_) => "To use each, run on every host `sysctl -w \
                net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2 \
                net.ipv4.conf.all.rp_filter=2`"
                .into(),
            Self::NoSourceRule { name, address, .. } => format!(
                "Copy the routes of {name} to a table of its own, and select it as in \
                 `ip rule add from {address} table 101`"
            ),
            Self::NoRoute(name) => {
                format!("Add a route through {name}, or remove it from NCCL_SOCKET_IFNAME")
            }
        }
    }
}

/// How to connect to one peer from one interface.
pub struct Egress {
    /// What to bind the socket to.
    pub binding: Binding,
    /// Set if the traffic may still use another interface.
    pub fault: Option<EgressFault>,
}

impl Interface {
    /// Selects the binding for a connection from this interface to `peer`, by route look-ups.
    pub fn plan_egress(&self, peer: IpAddr) -> Egress {
        let make_egress = |binding| Egress { binding, fault: None };
        if self.address().is_ipv4() != peer.is_ipv4() {
            return make_egress(Binding::Unbound);
        }
        let query = query_route(peer).with_source(self.address());
        let route = query.find_table_entry();
        let is_local = route.as_ref().is_some_and(|route| route.is_local);
        if is_local || self.is_node_address || self.is_link_local() {
            return make_egress(Binding::Address);
        }
        // If the look-up fails, connecting shows whether there is a route.
        let routed_index = route.map_or(Some(self.index), |route| route.interface_index);
        let is_routed = routed_index == Some(self.index);
        let has_route =
            || RouteQuery::new(peer).with_interface(Some(self.index)).find_table_entry().is_some();
        let (name, address) = (self.device_name().into(), self.address());
        let fault = if self.subnet_sharing == SubnetSharing::ArpFlux {
            EgressFault::ArpFlux(self.subnet.trunc())
        } else if is_routed {
            return make_egress(Binding::Address);
        } else if !has_route() {
            if self.subnet.prefix_len() == self.subnet.max_prefix_len() {
                // A node's address on a dummy interface, which is not meant to carry packets.
                return make_egress(Binding::Address);
            }
            EgressFault::NoRoute(name)
        } else if self.subnet_sharing == SubnetSharing::ArpFilter {
            EgressFault::NoSourceRule { name, address, sysctl: "arp_filter=1" }
        } else if self.has_strict_rp_filter && routed_index.is_some() {
            // The filter would drop the replies. It accepts any next hop of a multipath route.
            EgressFault::NoSourceRule { name, address, sysctl: "rp_filter=1" }
        } else {
            return make_egress(Binding::Device);
        };
        let binding = if is_routed { Binding::Address } else { Binding::Unbound };
        Egress { binding, fault: Some(fault) }
    }

    /// Returns the faults that connections would report, to a peer on this interface's subnet and
    /// to one behind its default route.
    pub fn find_egress_faults(&self) -> Vec<EgressFault> {
        let is_remote =
            |peer: &IpAddr| query_route(*peer).resolve_route().is_some_and(|route| !route.is_local);
        let on_link_peer = self.subnet.hosts().skip(1).take(64).find(is_remote);
        // Documentation addresses, which are only looked up.
        let off_link_peer = match self.address() {
            IpAddr::V4(_) => IpAddr::from(Ipv4Addr::new(192, 0, 2, 1)),
            IpAddr::V6(_) => Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1).into(),
        };
        let peers = on_link_peer.into_iter().chain([off_link_peer]);
        let mut faults = Vec::from_iter(peers.filter_map(|peer| self.plan_egress(peer).fault));
        // An interface needs no default route if its peers are on-link.
        faults.retain(|fault| !matches!(fault, EgressFault::NoRoute(_)));
        faults.dedup();
        faults
    }

    /// Whether an unbound socket would have this interface's address as its source.
    pub fn is_default_source(&self, peer: IpAddr) -> bool {
        let route = query_route(peer).resolve_route();
        route.is_some_and(|route| route.is_local || route.preferred_source == Some(self.address()))
    }
}

/// Starts a look-up in [`VRF_INDEX`].
fn query_route(destination: IpAddr) -> RouteQuery {
    RouteQuery::new(destination).with_interface(*VRF_INDEX)
}

/// Returns the interface by which a socket with the address `source`, or an unbound one, reaches
/// `peer`. `None` if there is no route, or if it has several next hops.
pub fn find_egress_index(source: Option<IpAddr>, peer: IpAddr) -> Option<u32> {
    let query = source.into_iter().fold(query_route(peer), RouteQuery::with_source);
    query.find_table_entry()?.interface_index
}

/// As [`find_egress_index`], for a `socket` that is connected to `peer`.
pub fn find_socket_egress_index(socket: &Socket, peer: IpAddr) -> Option<u32> {
    let source = socket.local_addr().ok()?.as_socket()?.ip();
    get_bound_index(socket)
        .filter(|index| Some(*index) != *VRF_INDEX)
        .or_else(|| find_egress_index(Some(source), peer))
}

fn get_bound_index(socket: &Socket) -> Option<u32> {
    socket.device_index_v4().ok()?.map(NonZeroU32::get)
}

/// Returns the name of the interface that carries a connected socket's payload: the egress
/// interface for a sender, and the ingress interface for a receiver, whose socket was accepted.
pub fn find_payload_interface(socket: &Socket, is_sender: bool) -> Option<String> {
    let local_address = socket.local_addr().ok()?.as_socket()?;
    let peer = socket.peer_addr().ok()?.as_socket()?;
    let query = match get_bound_index(socket) {
        Some(index) => RouteQuery::new(peer.ip()).with_interface(Some(index)),
        None => RouteQuery::new(peer.ip())
            .with_source(local_address.ip())
            .with_tcp_ports(local_address, peer),
    };
    let route = query.resolve_route();
    if route.as_ref().map_or(peer.ip() == local_address.ip(), |route| route.is_local) {
        return Some("lo".into());
    }
    let query_ingress_index =
        || get_ingress_index(socket, local_address.is_ipv4()).filter(|_| !is_sender);
    let index = query_ingress_index().or_else(|| route?.interface_index)?;
    rustix::net::netdevice::index_to_name(socket, index).ok()
}
