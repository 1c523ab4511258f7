//! The listening sockets of each IP interface.

use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::address_book::AddressBook;
use super::config::{ControlConfig, SocketConfig};
use super::reactor::Reactor;
use super::socket;
use crate::error::{IoContext, Result};
use crate::netif::egress::Binding;
use crate::netif::{Interface, InterfaceClass, InterfaceDiscovery};
use crate::sys::socket::Socket;
use crate::wire::frame::ListenerInfo;
use crate::wire::handle::ListenerIdentity;

/// A handle holds three addresses, and the fallback listener's must be one of them.
const MAX_ADDRESSES_BEFORE_FALLBACK: usize = 2;

/// Every listener of this process.
pub struct InterfaceListeners {
    device_listeners: Vec<InterfaceListener>,
    /// For each interface that is a device, its index in `device_listeners`.
    listener_indexes: Vec<usize>,
    /// The listener on the address that NCCL's Socket transport would use, if no device has it.
    fallback_listener: Option<InterfaceListener>,
}

impl InterfaceListeners {
    /// Listens on each of `interfaces`, and appends the sockets to `sockets`.
    pub fn open_listeners(
        interfaces: &[Interface],
        config: &ControlConfig,
        sockets: &mut Vec<Socket>,
    ) -> Result<Self> {
        let (mut device_listeners, mut listener_indexes) = (Vec::new(), Vec::new());
        for (index, interface) in interfaces.iter().enumerate() {
            let name = &interface.name;
            let has_alternative = !device_listeners.is_empty() || index + 1 < interfaces.len();
            match InterfaceListener::open_listeners(interface, &config.socket, sockets) {
                // The address is in another VRF, is tentative, or has been removed since init.
                Err(error)
                    if error.kind() == io::ErrorKind::AddrNotAvailable && has_alternative =>
                {
                    tracing::warn!(
                        "cannot listen on {name} ({}): {error}. Using another interface",
                        interface.address()
                    );
                    listener_indexes.push(0);
                }
                listen_result => {
                    listener_indexes.push(device_listeners.len());
                    device_listeners.push(listen_result.context(format_args!("listen on {name}"))?);
                }
            }
        }
        let is_device_address =
            |address| interfaces.iter().any(|device| device.address() == address);
        let fallback_listener = InterfaceDiscovery::find_nccl_socket(&config.interface)
            .filter(|interface| interface.class != InterfaceClass::Loopback)
            .filter(|interface| !is_device_address(interface.address()))
            .and_then(|interface| {
                InterfaceListener::open_listeners(&interface, &config.socket, sockets).ok()
            });
        Ok(Self { device_listeners, listener_indexes, fallback_listener })
    }

    /// Returns the listener for the TCP payload of `device_index`.
    pub fn get_device_listener(&self, device_index: usize) -> &InterfaceListener {
        &self.device_listeners[self.listener_indexes[device_index % self.listener_indexes.len()]]
    }

    /// Returns the addresses of the devices' listeners, and then of the fallback.
    pub fn build_address_book(&self, identity: &ListenerIdentity) -> AddressBook {
        let listeners = self.device_listeners.iter().chain(&self.fallback_listener);
        let (addresses, interfaces) =
            listeners.map(|listener| (listener.address, listener.interface.clone())).unzip();
        AddressBook {
            listener: ListenerInfo { id: identity.id, boot_id: identity.boot_id, addresses },
            interfaces,
            interface_indexes: self.listener_indexes.clone(),
        }
    }

    /// Returns the addresses to publish in a connect handle, in order of preference.
    pub fn list_handle_addresses(&self) -> Vec<SocketAddr> {
        let max_address_count = if self.fallback_listener.is_some() {
            MAX_ADDRESSES_BEFORE_FALLBACK
        } else {
            usize::MAX
        };
        let listeners =
            self.device_listeners.iter().take(max_address_count).chain(&self.fallback_listener);
        listeners.map(|listener| listener.address).collect()
    }
}

/// The listening addresses of one interface. The reactor owns the sockets.
pub struct InterfaceListener {
    /// The interface whose IP address the sockets are bound to.
    pub interface: Interface,
    /// The address of the socket without `SO_BINDTODEVICE`.
    pub address: SocketAddr,
    device_bound_port: OnceLock<Option<u16>>,
}

impl InterfaceListener {
    fn open_listeners(
        interface: &Interface,
        config: &SocketConfig,
        sockets: &mut Vec<Socket>,
    ) -> io::Result<Self> {
        let (socket, address) = socket::listen_on_address(interface, Binding::Address, config)?;
        sockets.push(socket);
        tracing::debug!(interface = %interface.name, %address, "control listener opened");
        Ok(Self { interface: interface.clone(), address, device_bound_port: OnceLock::new() })
    }

    /// Returns the port of the socket with `SO_BINDTODEVICE`, which the first call opens, or `None`
    /// if that failed.
    pub fn get_device_bound_port(
        &self,
        config: &SocketConfig,
        reactor: &Mutex<Reactor>,
    ) -> Option<u16> {
        *self.device_bound_port.get_or_init(|| {
            let (socket, address) =
                socket::listen_on_address(&self.interface, Binding::Device, config).ok()?;
            reactor.lock().add_listener(socket).ok()?;
            Some(address.port())
        })
    }
}
