//! The combinations of local interface, socket binding and remote address that a connect tries.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;

use crate::netif::egress::{Binding, find_egress_index};
use crate::netif::{Interface, SubnetSharing};
use crate::wire::message::StreamAddress;

/// The parameters of one TCP connect attempt.
#[derive(Clone)]
pub struct AddressPair {
    /// The source interface.
    pub local_interface: Interface,
    /// The address of the peer's listener.
    pub remote: SocketAddr,
    /// How the socket is bound to `local_interface`.
    pub binding: Binding,
    /// The peer's listener has `SO_BINDTODEVICE`.
    pub is_peer_device_bound: bool,
}

/// What the reachability of an [`AddressPair`] depends on. It omits the remote port, which differs
/// between the processes of a host.
#[derive(PartialEq, Eq, Hash)]
pub struct AddressPairKey {
    interface_index: u32,
    peer_ip: IpAddr,
    binding: Binding,
    is_peer_device_bound: bool,
}

impl AddressPair {
    /// Returns the pairs from `local` to `remote`. The first keeps both directions on the chosen
    /// interfaces. One equals the socket that NCCL would create, so we connect wherever NCCL does.
    pub fn list_candidates(local: &Interface, remote: StreamAddress) -> Vec<Self> {
        let peer_ip = remote.address.ip();
        let is_same_family = local.address().is_ipv4() == peer_ip.is_ipv4();
        let is_scoped = local.is_link_local() && peer_ip.is_ipv6() && is_same_family;
        // Where `Unbound` is equivalent to `Address`, merging them avoids a second attempt.
        let is_unbound_redundant = is_scoped || local.is_default_source(peer_ip);
        let normalize_binding = |binding| match binding {
            Binding::Unbound if is_unbound_redundant => Binding::Address,
            Binding::Address if !is_same_family => Binding::Unbound,
            other_binding => other_binding,
        };
        let bindings = [local.plan_egress(peer_ip).binding, Binding::Unbound, Binding::Address]
            .map(normalize_binding);
        let [preferred_binding, ..] = bindings;
        let build_pair = |binding| Self {
            local_interface: local.clone(),
            remote: remote.address,
            binding,
            is_peer_device_bound: false,
        };
        // On a subnet with only one local interface, the peer's routing needs no device binding.
        let is_peer_routed =
            local.subnet.contains(&peer_ip) && local.subnet_sharing == SubnetSharing::Exclusive;
        let mut pairs = Vec::new();
        if let Some(port) = remote.device_bound_port
            && !is_peer_routed
        {
            pairs.push(Self {
                remote: (peer_ip, port).into(),
                is_peer_device_bound: true,
                ..build_pair(preferred_binding)
            });
        }
        pairs.extend(bindings.into_iter().unique().map(build_pair));
        pairs
    }

    /// Returns the index of the interface by which a socket of this pair would leave now.
    pub fn find_egress_index(&self) -> Option<u32> {
        match self.binding {
            Binding::Device => Some(self.local_interface.index),
            Binding::Address => {
                find_egress_index(Some(self.local_interface.address()), self.remote.ip())
            }
            Binding::Unbound => find_egress_index(None, self.remote.ip()),
        }
    }

    /// Returns the key under which a failure of this pair is recorded.
    pub fn key(&self) -> AddressPairKey {
        AddressPairKey {
            interface_index: self.local_interface.index,
            peer_ip: self.remote.ip(),
            binding: self.binding,
            is_peer_device_bound: self.is_peer_device_bound,
        }
    }
}

impl fmt::Debug for AddressPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for AddressPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let remote_suffix = if self.is_peer_device_bound { " (device-bound)" } else { "" };
        write!(f, "{}{remote_suffix} from ", self.remote)?;
        match self.binding {
            Binding::Device => write!(f, "{} (device-bound)", self.local_interface.name),
            Binding::Address => f.write_str(&self.local_interface.name),
            Binding::Unbound => f.write_str("any interface"),
        }
    }
}
