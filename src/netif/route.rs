//! Route look-ups in the kernel, as `ip route get` makes them. They need no privilege and send no
//! packet, and they follow routing rules, VRFs and multipath routes.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sys::process::CloseOnFork;

// From linux/rtnetlink.h.
const RTM_F_FIB_MATCH: u32 = 0x2000;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
const ATTRIBUTE_ALIGN_BYTES: usize = 4;
const MAX_REPLY_BYTES: usize = 8192;

/// The socket of every look-up after [`open_shared_socket`].
static SHARED_SOCKET: Mutex<Option<CloseOnFork<Socket>>> = Mutex::new(None);

/// `struct nlmsghdr`, then `struct rtmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    message_type: u16,
    message_flags: u16,
    seq: u32,
    port_id: u32,
    family: u8,
    destination_prefix_len: u8,
    source_prefix_len: u8,
    tos: u8,
    table: u8,
    protocol: u8,
    scope: u8,
    route_type: u8,
    route_flags: u32,
}

/// The kernel's reply to a [`RouteQuery`].
pub struct Route {
    /// Whether the destination is an address of this network namespace.
    pub is_local: bool,
    /// `None` for a routing table entry with several next hops.
    pub interface_index: Option<u32>,
    /// The source address that the kernel gives to an unbound socket.
    pub preferred_source: Option<IpAddr>,
}

/// A builder for an `RTM_GETROUTE` request.
pub struct RouteQuery {
    header: Header,
    attributes: Vec<u8>,
}

impl RouteQuery {
    /// Starts a query for the route to `destination`.
    pub fn new(destination: IpAddr) -> Self {
        let header = Header {
            message_type: libc::RTM_GETROUTE,
            message_flags: libc::NLM_F_REQUEST as u16,
            family: if destination.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8,
            destination_prefix_len: get_max_prefix_len(destination),
            ..Header::default()
        };
        Self { header, attributes: Vec::new() }.with_address(libc::RTA_DST, destination)
    }

    /// Sets the source address, which routing rules can match.
    pub fn with_source(mut self, source: IpAddr) -> Self {
        self.header.source_prefix_len = get_max_prefix_len(source);
        self.with_address(libc::RTA_SRC, source)
    }

    /// Restricts the look-up to one interface or VRF. With an IPv6 source as well, the kernel takes
    /// the interface only as a preference.
    pub fn with_interface(self, index: Option<u32>) -> Self {
        match index {
            Some(index) => self.with_attribute(libc::RTA_OIF, index.as_bytes()),
            None => self,
        }
    }

    /// Adds what a multipath hash or a routing rule may read from a TCP connection.
    pub fn with_tcp_ports(self, local_address: SocketAddr, peer_address: SocketAddr) -> Self {
        self.with_attribute(RTA_IP_PROTO, &[libc::IPPROTO_TCP as u8])
            .with_attribute(RTA_SPORT, &local_address.port().to_be_bytes())
            .with_attribute(RTA_DPORT, &peer_address.port().to_be_bytes())
    }

    fn with_address(self, attribute_type: u16, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.with_attribute(attribute_type, &address.octets()),
            IpAddr::V6(address) => self.with_attribute(attribute_type, &address.octets()),
        }
    }

    fn with_attribute(mut self, attribute_type: u16, value: &[u8]) -> Self {
        let len = (ATTRIBUTE_HEADER_BYTES + value.len()) as u16;
        self.attributes.extend([len.as_bytes(), attribute_type.as_bytes(), value].concat());
        self.attributes.resize(self.attributes.len().next_multiple_of(ATTRIBUTE_ALIGN_BYTES), 0);
        self
    }

    /// Returns the routing table entry that matches, with all of its next hops. Unlike
    /// [`Self::resolve_route`], it does not assume that an IPv4 destination with no route is
    /// on-link.
    pub fn find_table_entry(mut self) -> Option<Route> {
        self.header.route_flags |= RTM_F_FIB_MATCH;
        self.resolve_route()
    }

    /// Returns the route that a packet would take. `None` if there is none, or if the kernel does
    /// not answer such queries, as in some sandboxes.
    pub fn resolve_route(mut self) -> Option<Route> {
        self.header.len = (size_of::<Header>() + self.attributes.len()) as u32;
        let request = [self.header.as_bytes(), &self.attributes].concat();
        match &*SHARED_SOCKET.lock() {
            Some(socket) => send_request(socket, &request),
            None => send_request(&create_socket()?, &request),
        }
    }
}

/// Makes later look-ups use one socket, which stays open. Each connection makes several, and a
/// socket costs more than its look-up.
pub fn open_shared_socket() {
    *SHARED_SOCKET.lock() = create_socket().map(CloseOnFork::new);
}

fn create_socket() -> Option<Socket> {
    let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_ROUTE.into());
    Socket::new(domain, Type::DGRAM.nonblocking(), Some(protocol)).ok()
}

/// The kernel queues its one reply before `send` returns.
fn send_request(mut socket: &Socket, request: &[u8]) -> Option<Route> {
    socket.send(request).ok()?;
    let mut reply = [0; MAX_REPLY_BYTES];
    let reply_bytes = socket.read(&mut reply).ok()?;
    parse_reply(&reply[..reply_bytes])
}

fn get_max_prefix_len(address: IpAddr) -> u8 {
    ipnet::IpNet::from(address).max_prefix_len()
}

fn parse_reply(reply: &[u8]) -> Option<Route> {
    let (header, mut attributes) = Header::read_from_prefix(reply).ok()?;
    let is_local = header.route_type == libc::RTN_LOCAL;
    if header.message_type != libc::RTM_NEWROUTE
        || !(is_local || header.route_type == libc::RTN_UNICAST)
    {
        return None;
    }
    let mut route = Route { is_local, interface_index: None, preferred_source: None };
    while let Ok(([len, attribute_type], _)) = <[u16; 2]>::read_from_prefix(attributes) {
        let value = attributes.get(ATTRIBUTE_HEADER_BYTES..len.into())?;
        match attribute_type {
            libc::RTA_OIF => route.interface_index = u32::read_from_bytes(value).ok(),
            libc::RTA_PREFSRC => {
                let ipv4_address = <[u8; 4]>::try_from(value).map(IpAddr::from);
                route.preferred_source =
                    ipv4_address.or(<[u8; 16]>::try_from(value).map(IpAddr::from)).ok();
            }
            _ => {}
        }
        attributes = attributes
            .get(usize::from(len).next_multiple_of(ATTRIBUTE_ALIGN_BYTES)..)
            .unwrap_or_default();
    }
    Some(route)
}
