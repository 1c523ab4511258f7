//! The addresses of an InfiniBand or RoCE port, and the path record that joins two ports.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::sys::verbs::GlobalRoute;

/// The link layer of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LinkLayer {
    /// `IBV_LINK_LAYER_INFINIBAND`.
    InfiniBand,
    /// `IBV_LINK_LAYER_ETHERNET`.
    Roce,
}

/// A variable that selects among a port's GIDs or P_Keys. `Display` gives its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AddressSetting {
    /// `NCCL_IB_GID_INDEX`.
    GidIndex,
    /// `NCCL_IB_ADDR_FAMILY`.
    AddressFamily,
    /// `NCCL_IB_ADDR_RANGE`.
    AddressRange,
    /// `NCCL_IB_ROCE_VERSION_NUM`.
    RoceVersion,
    /// `NCCL_IB_PKEY_VALUE`.
    PkeyValue,
    /// `NCCL_IB_PKEY`.
    PkeyIndex,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gid {
    /// The index in the table.
    pub index: u8,
    /// The 128-bit value. On RoCE it is an IPv6 or IPv4-mapped address.
    pub address: Ipv6Addr,
    /// 1 or 2.
    pub roce_version: u8,
    /// The prefix length of the IP address, if an interface in this network namespace has it.
    pub prefix_len: Option<u8>,
    /// The variable that selects other GIDs of the port, which makes this one a fallback.
    pub deselecting_setting: Option<AddressSetting>,
}

/// Two RoCE GIDs can communicate only if their classes are equal. Lower classes are preferred, so
/// routable RoCE v2 over IPv4 sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GidClass {
    pub is_link_local: bool,
    pub roce_version: Reverse<u8>,
    pub is_ipv6: bool,
}

/// An entry of a port's partition key (P_Key) table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pkey {
    /// The index in the table.
    pub index: u16,
    /// The key, including the membership bit.
    pub value: u16,
    /// The variable that selects another P_Key, which makes this one a fallback.
    pub deselecting_setting: Option<AddressSetting>,
}

/// What a peer needs to address a port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortInfo {
    /// The device name, followed by `:port_num` on a multi-port HCA.
    pub name: String,
    /// The link layer.
    pub link_layer: LinkLayer,
    /// The active MTU as an `ibv_mtu` code; see [`mtu_to_bytes`].
    pub mtu: u32,
    /// The LID, on InfiniBand.
    pub lid: u16,
    /// Whether every packet needs a GRH (`IBV_QPF_GRH_REQUIRED`).
    pub is_grh_required: bool,
    /// The GIDs, in order of preference.
    pub gids: Vec<Gid>,
    /// The P_Keys, in order of preference.
    pub pkeys: Vec<Pkey>,
}

/// One end of a [`PathRecord`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PortAddress {
    /// As in [`PortInfo::name`].
    pub port_name: String,
    /// The GID that this end uses.
    pub gid: Gid,
    /// The LID, on InfiniBand.
    pub lid: u16,
    /// The P_Key that this end uses.
    pub pkey: Pkey,
}

/// The addresses and parameters on which the QPs of two ports must agree.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PathRecord {
    /// The end that holds this record.
    pub local: PortAddress,
    /// The other end.
    pub remote: PortAddress,
    /// The link layer of both ports.
    pub link_layer: LinkLayer,
    /// The path MTU as an `ibv_mtu` code.
    pub mtu: u32,
    /// Whether either port requires a GRH.
    pub is_grh_required: bool,
}

/// The fields of a QP's address vector that depend on the destination.
pub struct NextHop {
    /// The destination LID, which is 0 on RoCE.
    pub dlid: u16,
    /// The global route header, if packets need one.
    pub grh: Option<GlobalRoute>,
}

/// Converts an `ibv_mtu` code to bytes. A code out of range is clamped.
pub fn mtu_to_bytes(mtu_code: u32) -> usize {
    128 << mtu_code.clamp(1, 5)
}

impl Gid {
    pub(crate) fn ip(self) -> IpAddr {
        self.address.to_canonical()
    }

    pub(crate) fn class(self) -> GidClass {
        GidClass {
            is_link_local: self.is_link_local(),
            roce_version: Reverse(self.roce_version),
            is_ipv6: self.ip().is_ipv6(),
        }
    }

    /// Whether the address is in 169.254.0.0/16 or fe80::/10, which routers do not forward.
    pub fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    /// Whether `other` is in this GID's IP subnet, taken as /24 or /64 if `prefix_len` is unknown.
    pub(crate) fn shares_subnet(self, other: Self) -> bool {
        let (mapping_prefix_len, default_prefix_len) =
            if self.ip().is_ipv4() { (96, 24) } else { (0, 64) };
        let common_prefix_len = (self.address.to_bits() ^ other.address.to_bits()).leading_zeros();
        common_prefix_len
            >= mapping_prefix_len + u32::from(self.prefix_len.unwrap_or(default_prefix_len))
    }

    /// The floating LID by which other InfiniBand subnets reach this port, or 0 if it has none.
    pub(crate) fn flid(self) -> u16 {
        self.address.segments()[2]
    }

    /// The low 16 bits of an InfiniBand GID's subnet prefix.
    fn local_subnet_prefix(self) -> u16 {
        self.address.segments()[3]
    }
}

impl Pkey {
    pub(crate) const FULL_MEMBER_BIT: u16 = 0x8000;
    /// The only P_Key of a RoCE port.
    pub(crate) const DEFAULT: Self = Self { index: 0, value: u16::MAX, deselecting_setting: None };

    /// Whether the value equals `key`, ignoring the membership bit.
    pub(crate) fn has_key(self, key: u16) -> bool {
        (self.value ^ key) & !Self::FULL_MEMBER_BIT == 0
    }

    pub(crate) fn is_full_member(self) -> bool {
        self.value & Self::FULL_MEMBER_BIT != 0
    }

    /// Whether both are in one partition, and at least one is a full member of it.
    pub(crate) fn can_communicate_with(self, other: Self) -> bool {
        self.has_key(other.value) && (self.is_full_member() || other.is_full_member())
    }
}

impl PortAddress {
    /// The variable under which this end would use another GID or P_Key.
    pub fn deselecting_setting(&self) -> Option<AddressSetting> {
        self.gid.deselecting_setting.or(self.pkey.deselecting_setting)
    }
}

impl PathRecord {
    /// Whether either end uses an address other than those that its settings select.
    pub fn is_fallback(&self) -> bool {
        self.local.deselecting_setting().is_some() || self.remote.deselecting_setting().is_some()
    }

    /// Returns the same path with `local` and `remote` swapped.
    #[must_use]
    pub fn swap_endpoints(self) -> Self {
        Self { local: self.remote, remote: self.local, ..self }
    }

    /// Whether this is a RoCE path that needs no IP router.
    pub fn is_within_subnet(&self) -> bool {
        self.link_layer == LinkLayer::Roce && self.local.gid.shares_subnet(self.remote.gid)
    }

    /// Returns the DLID and the GRH with which packets reach `remote`.
    pub fn get_next_hop(&self, traffic_class: u8) -> NextHop {
        let (sgid, dgid) = (self.local.gid, self.remote.gid);
        let grh =
            GlobalRoute { sgid_index: sgid.index, dgid: dgid.address.octets(), traffic_class };
        if self.link_layer == LinkLayer::Roce {
            NextHop { dlid: 0, grh: Some(grh) }
        } else if sgid.local_subnet_prefix() == dgid.local_subnet_prefix() {
            NextHop { dlid: self.remote.lid, grh: self.is_grh_required.then_some(grh) }
        } else if dgid.flid() == 0 {
            NextHop { dlid: self.remote.lid, grh: Some(grh) }
        } else {
            NextHop { dlid: dgid.flid(), grh: Some(grh) }
        }
    }
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Roce { "RoCE" } else { "InfiniBand" })
    }
}

impl fmt::Display for AddressSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GidIndex => "NCCL_IB_GID_INDEX",
            Self::AddressFamily => "NCCL_IB_ADDR_FAMILY",
            Self::AddressRange => "NCCL_IB_ADDR_RANGE",
            Self::RoceVersion => "NCCL_IB_ROCE_VERSION_NUM",
            Self::PkeyValue => "NCCL_IB_PKEY_VALUE",
            Self::PkeyIndex => "NCCL_IB_PKEY",
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} {} v{}", self.index, self.ip(), self.roce_version)
    }
}

impl fmt::Display for Pkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "P_Key {} {:#06x}", self.index, self.value)
    }
}

impl fmt::Display for PathRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_address =
            |PortAddress { port_name, gid, lid, pkey }: &PortAddress| match self.link_layer {
                LinkLayer::Roce => format!("{port_name} ({gid})"),
                LinkLayer::InfiniBand => format!("{port_name} (LID {lid}, {pkey})"),
            };
        write!(f, "{} to {}", format_address(&self.local), format_address(&self.remote))
    }
}
