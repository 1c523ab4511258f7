//! Chooses the address pairs over which this process connects to a peer.

use std::iter;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;

use super::address_pair::AddressPair;
use crate::netif::Interface;
use crate::wire::frame::ListenerInfo;
use crate::wire::message::StreamAddress;

/// The interfaces and addresses on which this process listens.
pub struct AddressBook {
    /// What peers are told.
    pub listener: ListenerInfo,
    /// The interface of each of `listener.addresses`.
    pub interfaces: Vec<Interface>,
    /// For each device, its index in `interfaces`.
    pub interface_indexes: Vec<usize>,
}

impl AddressBook {
    /// Returns the interface on the subnet of `peer_ip` if there is one, else that of `device_index`.
    pub fn select_source_interface(&self, device_index: usize, peer_ip: IpAddr) -> &Interface {
        let interface_index = self.interface_indexes[device_index % self.interface_indexes.len()];
        let device_interface = &self.interfaces[interface_index];
        iter::once(device_interface)
            .chain(&self.interfaces)
            .find(|interface| interface.subnet.contains(&peer_ip))
            .unwrap_or(device_interface)
    }

    /// Returns the pairs from `device_index` to `remote_address`, one for each binding.
    pub fn list_device_pairs(
        &self,
        device_index: usize,
        remote_address: StreamAddress,
    ) -> Vec<AddressPair> {
        let local_interface =
            self.select_source_interface(device_index, remote_address.address.ip());
        AddressPair::list_candidates(local_interface, remote_address)
    }

    /// Returns the pairs of a first connect, in order: those for `preferred_address`, which is a
    /// local device index and a remote address, and then those for each address of `peer`.
    pub fn list_pairs(
        &self,
        peer: &ListenerInfo,
        preferred_address: Option<(usize, StreamAddress)>,
    ) -> Vec<AddressPair> {
        let peer_addresses = peer.addresses.iter().copied().map(StreamAddress::from);
        // The preferred address is usually one of the others, and its pairs cost route look-ups.
        let get_key = |(device_index, remote_address): &(usize, StreamAddress)| {
            let peer_ip = remote_address.address.ip();
            let local_interface = self.select_source_interface(*device_index, peer_ip);
            (local_interface.index, local_interface.address(), peer_ip)
        };
        preferred_address
            .into_iter()
            .chain(peer_addresses.enumerate())
            .unique_by(get_key)
            .filter(|(_, remote_address)| self.can_reach(peer, remote_address.address))
            .flat_map(|(device_index, remote_address)| {
                self.list_device_pairs(device_index, remote_address)
            })
            .unique_by(AddressPair::key)
            .collect()
    }

    /// As [`Self::list_pairs`], followed by pairs for the local interfaces that those do not use,
    /// which matter when the peer has fewer.
    pub fn list_reconnect_pairs(
        &self,
        peer: &ListenerInfo,
        preferred_address: Option<(usize, StreamAddress)>,
    ) -> Vec<AddressPair> {
        let mut pairs = self.list_pairs(peer, preferred_address);
        let peer_addresses =
            peer.addresses.iter().filter(|address| self.can_reach(peer, **address));
        for local_interface in &self.interfaces {
            let is_on_link = |address: &&SocketAddr| local_interface.subnet.contains(&address.ip());
            let reachable_address =
                peer_addresses.clone().find(is_on_link).or(peer_addresses.clone().next());
            if let Some(reachable_address) = reachable_address
                && pairs.iter().all(|pair| pair.local_interface.index != local_interface.index)
            {
                pairs.extend(AddressPair::list_candidates(
                    local_interface,
                    (*reachable_address).into(),
                ));
            }
        }
        pairs.into_iter().unique_by(AddressPair::key).collect()
    }

    fn can_reach(&self, peer: &ListenerInfo, address: SocketAddr) -> bool {
        peer.boot_id == self.listener.boot_id || !address.ip().is_loopback()
    }
}
