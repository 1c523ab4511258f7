//! The JSON description of one host's devices. All fields but names and paths may change at run
//! time.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

pub(crate) const MELLANOX_VENDOR_ID: u32 = 0x02c9;

/// The contents of a host file.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Description {
    pub devices: Vec<Device>,
    /// The path of `mock-copier`. If set, that process copies all memory from `cuMemAlloc`.
    pub gpu_copier: Option<PathBuf>,
}

impl Description {
    /// Parses the host file `file`.
    pub fn read_file(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }
}

/// One HCA. The default is an InfiniBand HCA with vendor ID 0, which NCCL's IB transport accepts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Device {
    pub name: String,
    pub guid: u64,
    pub vendor_id: u32,
    /// The target of the sysfs link `device`. A relative path is created under the fabric's
    /// `devices` directory.
    pub pci_path: Option<PathBuf>,
    /// The result of `mlx5dv_get_data_direct_sysfs_path`.
    pub data_direct_path: Option<String>,
    pub ports: Vec<Port>,
    /// If set, `ibv_open_device` fails with this errno.
    pub open_errno: Option<i32>,
    /// Whether RC QPs can be created.
    #[serde(rename = "reliable_connections")]
    pub supports_rc: bool,
    /// Changes only the transport that the device reports.
    #[serde(rename = "iwarp")]
    pub is_iwarp: bool,
    /// The largest `max_inline_data` that `ibv_create_qp` accepts, in bytes.
    #[serde(rename = "max_inline")]
    pub max_inline_bytes: u32,
    #[serde(rename = "max_queue_pairs")]
    pub max_qp_count: u32,
    /// The options of enhanced connection establishment, if it is supported.
    pub ece: Option<u32>,
    /// The device has had a fatal error: it generates no CQEs, and verbs fail with EIO.
    #[serde(rename = "fatal")]
    pub is_fatal: bool,
    /// `ibv_reg_mr` accepts GPU memory, as with nvidia-peermem loaded.
    #[serde(rename = "peer_memory")]
    pub has_peer_memory: bool,
    pub dma_buf: DmaBuf,
    /// The most GPU memory that can be registered at once.
    pub bar1_bytes: Option<u64>,
    /// Registered host memory is charged to the process's `RLIMIT_MEMLOCK`.
    #[serde(rename = "memlock")]
    pub enforces_memlock: bool,
    pub gpu_fault: Option<GpuFault>,
    /// Incoming plain RDMA writes are placed in reverse order, until any other operation on their
    /// QP.
    #[serde(rename = "adaptive_routing")]
    pub has_adaptive_routing: bool,
    /// Writes into GPU memory stay invisible until this device reads GPU memory, or is down.
    pub needs_flush: bool,
    /// The last 8 bytes of each 128-byte line of GPU memory are written before the other 120.
    pub tears_lines: bool,
    /// A plain RDMA write into GPU memory is acknowledged at once and placed this much later, unless
    /// a read or a receive completion on its QP follows it. Lowering it releases pending writes.
    pub gpu_placement_delay_ms: u32,
    /// The same for host memory. The default is 0, since CTS writes would wait for it.
    pub host_placement_delay_ms: u32,
    /// The rkey and address of a zero-length RDMA write are validated.
    pub checks_empty_writes: bool,
    /// Each process counts these separately, and resets its counts when the list changes.
    pub transient_faults: Vec<TransientFault>,
    /// The time before a verb that creates, modifies or destroys a QP, CQ or MR takes effect.
    pub verb_latency_us: u32,
    /// The time from a QP's entry into the error state to its flush completions.
    pub flush_delay_ms: u32,
    /// As on ionic, the error state turns a QP's unpolled successful completions into flush errors.
    #[serde(rename = "error_state_drops_completions")]
    pub drops_completions_in_error_state: bool,
    /// A new QP gets the lowest free number.
    pub reuses_qp_numbers: bool,
    /// As on rxe, each CQ and QP is a mapping of `cmd_fd`. Doorbells are mapped in any case.
    pub maps_each_queue: bool,
}

/// The first `failure_count` operations at `fault_point` fail.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TransientFault {
    #[serde(rename = "point")]
    pub fault_point: FaultPoint,
    #[serde(rename = "count")]
    pub failure_count: u32,
    pub errno: i32,
    /// Operations succeed until the process has registered GPU memory on this device.
    #[serde(default)]
    #[serde(rename = "after_gpu_registration")]
    pub is_after_gpu_registration: bool,
}

impl TransientFault {
    /// One failure with ENOMEM.
    pub fn new_single(fault_point: FaultPoint) -> Self {
        Self {
            fault_point,
            failure_count: 1,
            errno: libc::ENOMEM,
            is_after_gpu_registration: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultPoint {
    QueryPort,
    CreateQp,
    RegisterHost,
    RegisterGpu,
    /// A WR that accesses GPU memory completes with `IBV_WC_LOC_PROT_ERR`; `errno` is unused.
    GpuTransfer,
}

/// Which packets from a port to one of its own addresses are delivered. The others are dropped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loopback {
    Enabled,
    /// RoCE in a VRF: only a link-local RoCE v1 GID bypasses the kernel's route lookup.
    LinkLocalV1Only,
    Disabled,
}

/// A device's support for `ibv_reg_dmabuf_mr`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DmaBuf {
    Supported,
    Unsupported,
    /// A probe with descriptor -1 indicates support, but valid descriptors fail with EOPNOTSUPP.
    ProbeOnly,
}

/// The effect of PCIe ACS or an IOMMU on transfers of successfully registered GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuFault {
    ProtectionError,
    DataCorruption,
}

/// One port and its link. Loss, delay and `wire_mtu` do not affect traffic from a port to itself
/// within one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Port {
    #[serde(rename = "ethernet")]
    pub is_ethernet: bool,
    #[serde(rename = "active")]
    pub is_active: bool,
    /// Whether `IBV_EVENT_PORT_ACTIVE` is raised when the port comes up.
    pub raises_active_event: bool,
    pub loopback: Loopback,
    pub lid: u16,
    /// The `active_speed` code: 32 is 25 Gb/s per lane, 64 is 50 Gb/s, and so on.
    #[serde(rename = "speed")]
    pub speed_code: u32,
    /// The result of `ibv_query_port_speed`, in units of 100 Mb/s. `None` makes that verb fail.
    #[serde(rename = "effective_speed")]
    pub effective_speed_100_mbps: Option<u64>,
    /// The `active_width` code: 2 is 4X.
    #[serde(rename = "width")]
    pub width_code: u8,
    /// The active MTU in bytes.
    pub mtu: u32,
    pub gids: BTreeMap<u8, Gid>,
    pub gid_table_length: u16,
    /// The top bit marks full membership.
    pub pkeys: Vec<u16>,
    /// Ports on different networks cannot reach each other.
    pub network: u32,
    /// Segments are joined by a router, which forwards only routable RoCE v2.
    pub segment: u32,
    /// Peer addresses that this port cannot reach, whatever their network and segment.
    #[serde(rename = "unreachable")]
    pub unreachable_ips: Vec<IpAddr>,
    /// An unreachable RoCE peer fails the transition to RTR with ETIMEDOUT, instead of losing
    /// packets later.
    pub resolves_routes: bool,
    /// How long that transition blocks before it fails. The kernel waits one second for ARP.
    pub route_timeout_ms: u32,
    /// The switch drops packets with a longer payload.
    pub wire_mtu: Option<u32>,
    /// Packet loss in both directions, once the device has transferred `loss_after_bytes`.
    pub loss_percent: u8,
    pub loss_after_bytes: u64,
    /// Failed ECMP paths: this percentage of flows, by a hash of the two QP numbers, loses every
    /// packet.
    pub flow_loss_percent: u8,
    /// The flows of these QPs lose every packet.
    pub blackholed_qps: Vec<u32>,
    /// Incoming packets are executed, but their ACKs are dropped.
    pub loses_acks: bool,
    /// The delay of incoming packets. Lowering it releases packets that are already delayed.
    pub delay_ms: u32,
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gid {
    pub address: IpAddr,
    #[serde(default, rename = "v2")]
    pub is_v2: bool,
}

impl Gid {
    /// An InfiniBand or RoCE v1 entry.
    pub fn new_v1(address: &str) -> Self {
        Self { address: address.parse().expect("a GID is an IP address"), is_v2: false }
    }

    /// A RoCE v2 entry.
    pub fn new_v2(address: &str) -> Self {
        Self { is_v2: true, ..Self::new_v1(address) }
    }

    pub(crate) fn is_link_local(self) -> bool {
        matches!(self.address, IpAddr::V6(address) if address.is_unicast_link_local())
    }

    pub(crate) fn octets(self) -> [u8; 16] {
        match self.address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        }
    }
}

impl Device {
    /// A ConnectX-like HCA, whose PCI address, GUID and LID are derived from `index`.
    pub fn new_infiniband(name: &str, index: u8) -> Self {
        let lid = u16::from(index) + 1;
        let gid =
            Gid { address: Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, lid).into(), is_v2: false };
        Self {
            name: name.into(),
            guid: lid.into(),
            vendor_id: MELLANOX_VENDOR_ID,
            pci_path: Some(format!("pci0000:00/0000:00:{lid:02x}.0/0000:{lid:02x}:00.0").into()),
            ports: vec![Port { lid, gids: [(0, gid)].into(), ..Port::default() }],
            ..Self::default()
        }
    }

    /// The same HCA on Ethernet, with the usual GID table: link-local v1 and v2, then `address` v1
    /// and v2.
    pub fn new_roce(name: &str, index: u8, address: &str) -> Self {
        let hca = Self::new_infiniband(name, index);
        let link_local_gid = hca.ports[0].gids[&0];
        let gids = (0..).zip([
            link_local_gid,
            Gid { is_v2: true, ..link_local_gid },
            Gid::new_v1(address),
            Gid::new_v2(address),
        ]);
        Self {
            ports: vec![Port {
                is_ethernet: true,
                lid: 0,
                gids: gids.collect(),
                ..Port::default()
            }],
            ..hca
        }
    }

    /// Returns the port `port_num`, which starts at 1.
    pub(crate) fn get_port(&self, port_num: u8) -> Option<&Port> {
        self.ports.get(usize::from(port_num).checked_sub(1)?)
    }
}

impl Default for Device {
    fn default() -> Self {
        Self {
            name: "mock0".into(),
            guid: 1,
            vendor_id: 0,
            pci_path: None,
            data_direct_path: None,
            ports: vec![Port::default()],
            open_errno: None,
            supports_rc: true,
            is_iwarp: false,
            max_inline_bytes: 512,
            max_qp_count: 32768,
            ece: None,
            is_fatal: false,
            has_peer_memory: true,
            dma_buf: DmaBuf::Supported,
            bar1_bytes: None,
            enforces_memlock: false,
            gpu_fault: None,
            has_adaptive_routing: false,
            needs_flush: false,
            tears_lines: false,
            gpu_placement_delay_ms: 20,
            host_placement_delay_ms: 0,
            checks_empty_writes: false,
            transient_faults: Vec::new(),
            verb_latency_us: 0,
            flush_delay_ms: 0,
            drops_completions_in_error_state: false,
            reuses_qp_numbers: false,
            maps_each_queue: false,
        }
    }
}

impl Default for Port {
    fn default() -> Self {
        Self {
            is_ethernet: false,
            is_active: true,
            raises_active_event: true,
            loopback: Loopback::Enabled,
            lid: 1,
            speed_code: 64,
            effective_speed_100_mbps: None,
            width_code: 2,
            mtu: 4096,
            gids: [(0, Gid::new_v1("fe80::1"))].into(),
            gid_table_length: 16,
            pkeys: vec![0xffff],
            network: 0,
            segment: 0,
            unreachable_ips: Vec::new(),
            resolves_routes: false,
            route_timeout_ms: 1000,
            wire_mtu: None,
            loss_percent: 0,
            loss_after_bytes: 0,
            flow_loss_percent: 0,
            blackholed_qps: Vec::new(),
            loses_acks: false,
            delay_ms: 0,
        }
    }
}
