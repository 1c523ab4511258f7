//! The connection handle that NCCL's bootstrap carries, and the ids of processes and streams.

use std::hash::Hasher;
use std::net::{IpAddr, SocketAddr};

use arrayvec::ArrayVec;
use fnv::FnvHasher;
use rustnet_bindings::nccl::NCCL_NET_HANDLE_MAXSIZE;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Result, bail};
use crate::sys::{self, get_host_name};

pub(super) const MAGIC: [u8; 8] = *b"rustnet\0";
/// Must change with any type that crosses the network. In a handle, `magic`, `version` and
/// `host_name_prefix` keep their offsets, so that any two versions can report a mismatch by host name.
pub(super) const WIRE_VERSION: u16 = 6;

const HOST_NAME_PREFIX_BYTES: usize = 24;
const MAX_ADDRESSES: usize = 3;
/// The capacity for three IPv6 addresses and their ports.
const TRAILER_BYTES: usize = MAX_ADDRESSES * 18;
/// The values of one 2-bit field of `address_families`. Any other ends the list.
const FAMILY_IPV4: u8 = 1;
const FAMILY_IPV6: u8 = 2;
const FAMILY_BITS: usize = 2;
const FAMILY_MASK: u8 = (1 << FAMILY_BITS) - 1;

/// The buffer that NCCL passes to `listen` and `connect`.
pub type ConnectHandleBytes = [u8; NCCL_NET_HANDLE_MAXSIZE as usize];

/// A random id for one load of the library, since containers make host names and PIDs ambiguous.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
pub struct PeerId([u8; 8]);

/// A hash of the kernel's boot id, which is the same for all processes of a host.
pub type BootId = [u8; 5];

/// Identifies a listening process, and holds the secret from which the keys of its sessions derive.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ListenerIdentity {
    /// The listening process.
    pub id: PeerId,
    pub(super) secret: [u8; 16],
    /// Its host.
    pub boot_id: BootId,
}

/// What `listen` gives NCCL, and NCCL gives the peer's `connect`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConnectHandle {
    magic: [u8; 8],
    version: U16,
    /// The start of the host name, padded with zeros.
    host_name_prefix: [u8; HOST_NAME_PREFIX_BYTES],
    /// The process that listens.
    pub identity: ListenerIdentity,
    token: U64,
    /// Zero, except in the caller's copy while `connect` is in progress on it.
    connect_id: U16,
    address_families: u8,
    /// Each address and its port, and then the rest of the host name.
    trailer: [u8; TRAILER_BYTES],
}

/// Identifies a TCP stream within its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId {
    /// Numbers the TCP paths that the sender has tried for this connection.
    pub attempt_number: u32,
    /// 0 for a path's first set of streams. Each reconnect raises it.
    pub generation: u32,
    /// 0 for the main stream, and from 1 for the data streams.
    pub stream_index: u8,
}

impl ListenerIdentity {
    /// Makes an identity with a random id and secret.
    pub fn generate_identity() -> Self {
        let boot_uuid = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let mut hasher = FnvHasher::default();
        hasher.write(&boot_uuid);
        let [boot_id @ .., _, _, _] = hasher.finish().to_le_bytes();
        Self { id: sys::generate_random(), secret: sys::generate_random(), boot_id }
    }
}

/// Whether `bytes` are a handle of rustnet's own transport, of any wire version.
pub fn has_rustnet_magic(bytes: ConnectHandleBytes) -> bool {
    bytes.starts_with(&MAGIC)
}

impl ConnectHandle {
    /// Makes the handle of the listener `token`. It holds the first three of `addresses`, and as
    /// much of `host_name` as fits.
    pub fn new(
        identity: ListenerIdentity,
        token: u64,
        host_name: &str,
        addresses: &[SocketAddr],
    ) -> Self {
        let (mut address_families, mut trailer) = (0, Vec::new());
        for (index, address) in addresses.iter().take(MAX_ADDRESSES).enumerate() {
            let (family, octets) = match address.ip() {
                IpAddr::V4(ip) => (FAMILY_IPV4, ip.octets().to_vec()),
                IpAddr::V6(ip) => (FAMILY_IPV6, ip.octets().to_vec()),
            };
            address_families |= family << (FAMILY_BITS * index);
            trailer.extend(octets.into_iter().chain(address.port().to_le_bytes()));
        }
        let host =
            abbreviate_host(host_name, HOST_NAME_PREFIX_BYTES + TRAILER_BYTES - trailer.len());
        trailer.extend(host.iter().skip(HOST_NAME_PREFIX_BYTES));
        Self {
            magic: MAGIC,
            version: WIRE_VERSION.into(),
            host_name_prefix: pad_with_zeros(&host),
            identity,
            token: token.into(),
            connect_id: 0.into(),
            address_families,
            trailer: pad_with_zeros(&trailer),
        }
    }

    /// Validates the bytes that NCCL passed to `connect`.
    pub fn parse(bytes: ConnectHandleBytes) -> Result<Self> {
        let handle: Self = zerocopy::transmute!(bytes);
        if handle.magic != MAGIC {
            bail!(
                InvalidArgument,
                "{} uses rustnet, but the peer's handle (magic={:02x?}) is not rustnet's. That \
                 rank probably runs without the plugin: give every rank the same NCCL_NET_PLUGIN, \
                 and check that each host has the library. If it logs \"Message truncated\", hosts \
                 with different NICs chose different channel counts: set NCCL_NCHANNELS_PER_NET_PEER=2",
                get_host_name(),
                handle.magic
            );
        }
        if handle.version != WIRE_VERSION {
            bail!(
                InvalidUsage,
                "protocol version mismatch: local {WIRE_VERSION} on {}, remote {} on {}. Install the \
                 same rustnet release on every host",
                get_host_name(),
                handle.version,
                handle.decode_host_name()
            );
        }
        if handle.token == 0 || handle.iter_addresses().next().is_none() {
            bail!(
                InvalidArgument,
                "invalid connection handle from {}: no token or address",
                handle.decode_host_name()
            );
        }
        Ok(handle)
    }

    /// Returns the bytes to give NCCL.
    pub fn to_bytes(self) -> ConnectHandleBytes {
        zerocopy::transmute!(self)
    }

    /// Identifies the listener within its process.
    pub fn token(&self) -> u64 {
        self.token.get()
    }

    /// Identifies the `connect` in progress on this copy of the handle, or is 0 if there is none.
    pub fn connect_id(&self) -> u16 {
        self.connect_id.get()
    }

    /// Returns a copy with another [`connect_id`](Self::connect_id).
    pub fn with_connect_id(self, connect_id: u16) -> Self {
        Self { connect_id: connect_id.into(), ..self }
    }

    /// The listener's host name, which may be abbreviated.
    pub fn decode_host_name(&self) -> String {
        let bytes = self.host_name_prefix.iter().chain(self.split_trailer().1).copied();
        String::from_utf8_lossy(&Vec::from_iter(bytes.take_while(|byte| *byte != 0))).into()
    }

    /// The socket addresses of the listener, in order of preference.
    pub fn iter_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.split_trailer().0.into_iter().filter(|address| address.port() != 0)
    }

    /// Returns the addresses, and the bytes that follow them.
    fn split_trailer(&self) -> (ArrayVec<SocketAddr, MAX_ADDRESSES>, &[u8]) {
        let (mut addresses, mut unread_bytes) = (ArrayVec::new(), &self.trailer[..]);
        for index in 0..MAX_ADDRESSES {
            let parsed_address =
                match (self.address_families >> (FAMILY_BITS * index)) & FAMILY_MASK {
                    FAMILY_IPV4 => split_address::<4>(unread_bytes),
                    FAMILY_IPV6 => split_address::<16>(unread_bytes),
                    _ => None,
                };
            let Some((address, remaining_bytes)) = parsed_address else { break };
            addresses.push(address);
            unread_bytes = remaining_bytes;
        }
        (addresses, unread_bytes)
    }
}

/// Parses an IP address and a port from the front of `bytes`, and returns the bytes after them.
fn split_address<const IP_BYTES: usize>(bytes: &[u8]) -> Option<(SocketAddr, &[u8])>
where
    IpAddr: From<[u8; IP_BYTES]>,
{
    let (ip, remaining_bytes) = bytes.split_first_chunk::<IP_BYTES>()?;
    let (port, remaining_bytes) = remaining_bytes.split_first_chunk()?;
    Some((
        SocketAddr::new(IpAddr::from(*ip).to_canonical(), u16::from_le_bytes(*port)),
        remaining_bytes,
    ))
}

fn pad_with_zeros<const LEN: usize>(bytes: &[u8]) -> [u8; LEN] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

/// Fits `host_name` into `max_bytes`. The domain is dropped first, and then the middle, since the
/// pods of one job differ in the end of their first label.
fn abbreviate_host(host_name: &str, max_bytes: usize) -> Vec<u8> {
    const ELLIPSIS: &[u8] = b"...";
    let first_label = host_name.split('.').next().unwrap_or(host_name).as_bytes();
    if let Some(name) =
        [host_name.as_bytes(), first_label].iter().find(|name| name.len() <= max_bytes)
    {
        return name.to_vec();
    }
    let head_len = max_bytes / 4;
    let tail_start_offset = first_label.len() - (max_bytes - head_len - ELLIPSIS.len());
    [&first_label[..head_len], ELLIPSIS, &first_label[tail_start_offset..]].concat()
}
