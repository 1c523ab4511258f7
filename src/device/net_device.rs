//! The fixed properties of one device: an RDMA port, an IP interface, or a fusion of either.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;

use super::config::DeviceConfig;
use crate::ib::port::IbPort;
use crate::netif::Interface;

/// Appended to every name where NCCL must not identify these devices with its IB transport's.
pub(super) const DISTINCT_SUFFIX: &str = "_rn";
/// The `maxComms` of NCCL's Socket transport.
const MAX_SOCKET_COMMS: i32 = 65_536;
/// The bit that marks a fused plane id. Each lower bit stands for one physical plane.
const FUSED_PLANE_BIT: usize = 14;

/// One device. It is never freed, because NCCL keeps pointers to its strings.
#[derive(Clone, Default)]
pub struct NetDevice {
    pub(super) unsuffixed_name: CString,
    /// The name with [`DISTINCT_SUFFIX`] after each member's.
    pub(super) distinct_name: CString,
    /// `pciPath`: the sysfs path of the first PCI function. A software device has none.
    pub pci_path: Option<CString>,
    /// `guid`: the HCA's system image GUID, or the interface's index in the list.
    pub guid: u64,
    /// `port`: the port number, made unique among the ports that have one `pci_path`.
    pub port: i32,
    /// `speed`: the sum over the members.
    pub speed_mbps: u32,
    /// `maxComms`.
    pub max_comm_count: i32,
    /// `vProps`: the indexes of the physical devices that this device consists of.
    pub member_indexes: Vec<usize>,
    /// `railId`, from `NCCL_IB_HCA`.
    pub rail_id: Option<i16>,
    /// `planeId`, from `NCCL_IB_HCA`.
    pub plane_id: Option<i16>,
}

impl NetDevice {
    /// False for bonds, VLANs, a container's interfaces, virtio and Soft-RoCE.
    pub(super) fn is_on_pci(&self) -> bool {
        let path = self.pci_path.as_ref().map(CString::as_bytes);
        matches!(path, Some([.., b':', _, _, b'.', _]))
    }

    pub(super) fn from_interface(index: usize, interface: &Interface) -> Self {
        Self {
            unsuffixed_name: to_c_string(interface.name.as_str()),
            pci_path: interface.pci_path().map(|path| to_c_string(path.as_os_str().as_bytes())),
            guid: index as u64,
            speed_mbps: interface.speed_mbps(),
            max_comm_count: MAX_SOCKET_COMMS,
            member_indexes: vec![index],
            ..Self::default()
        }
    }

    /// Returns the fusion of the `physical_devices` at `member_indexes`, which must not be empty.
    pub(super) fn from_members(physical_devices: &[Self], member_indexes: &[usize]) -> Self {
        let members = member_indexes.iter().map(|index| &physical_devices[*index]).collect_vec();
        let first_member = members[0];
        // NCCL fuses all NICs that are on no PCI bus, and then loses the result from its topology,
        // unless it has the name of a device that is already there.
        let is_on_pci = members.iter().all(|member| member.is_on_pci());
        let named_members = if is_on_pci { &members[..] } else { &members[..1] };
        let join_names = |get_name: fn(&Self) -> &CString| {
            let mut names = named_members.iter().map(|member| get_name(member).to_string_lossy());
            to_c_string(names.join("+"))
        };
        let has_one_rail = members.iter().all(|member| member.rail_id == first_member.rail_id);
        Self {
            unsuffixed_name: join_names(|member| &member.unsuffixed_name),
            distinct_name: join_names(|member| &member.distinct_name),
            speed_mbps: members.iter().map(|member| member.speed_mbps).sum(),
            member_indexes: member_indexes.into(),
            rail_id: if has_one_rail { first_member.rail_id } else { None },
            plane_id: match members.len() {
                1 => first_member.plane_id,
                _ => Some(compute_fused_plane(physical_devices, &members)),
            },
            ..first_member.clone()
        }
    }
}

/// As in NCCL: [`FUSED_PLANE_BIT`], and a bit for the index of each member's plane among all
/// planes.
fn compute_fused_plane(physical_devices: &[NetDevice], members: &[&NetDevice]) -> i16 {
    let physical_planes = physical_devices.iter().map(|device| device.plane_id);
    let planes = [None].into_iter().chain(physical_planes).unique().collect_vec();
    members.iter().fold(1 << FUSED_PLANE_BIT, |fused_plane, member| {
        let plane_index = planes.iter().position(|plane| *plane == member.plane_id).unwrap_or(0);
        fused_plane | 1 << plane_index.min(FUSED_PLANE_BIT - 1)
    })
}

/// Whether two of `ports` are on one HCA. NCCL's IB transport gives such ports the same name.
pub(super) fn has_multiport_hca(ports: &[Arc<IbPort>]) -> bool {
    !ports.iter().map(|port| &port.hca.name).all_unique()
}

/// Returns one physical device for each of `ports`, in the same order.
pub(super) fn describe_ports(ports: &[Arc<IbPort>], config: DeviceConfig) -> Vec<NetDevice> {
    let needs_port_suffix = has_multiport_hca(ports);
    let mut devices: Vec<NetDevice> = Vec::new();
    for (index, port) in ports.iter().enumerate() {
        let hca = &port.hca;
        let filter_entry = hca.config.hca_filter.find_entry(&hca.name, Some(port.port_num));
        let pci_path = hca.pci_path.as_deref().map(|path| get_first_function_path(path, config));
        let has_same_path = |device: &&NetDevice| pci_path.is_some() && device.pci_path == pci_path;
        let earlier_port_count = devices.iter().filter(has_same_path).count();
        let name = if needs_port_suffix { port.to_string() } else { hca.name.clone() };
        devices.push(NetDevice {
            unsuffixed_name: to_c_string(name.as_str()),
            distinct_name: to_c_string(name + DISTINCT_SUFFIX),
            pci_path,
            guid: hca.context.attributes().sys_image_guid,
            port: i32::from(port.port_num) + earlier_port_count as i32,
            speed_mbps: port.speed_mbps,
            max_comm_count: hca.context.attributes().max_qp,
            member_indexes: vec![index],
            rail_id: filter_entry.and_then(|entry| entry.rail),
            plane_id: filter_entry.and_then(|entry| entry.plane),
        });
    }
    devices
}

/// Returns the path of PCI function 0, so that NCCL treats an HCA's ports and virtual functions as
/// one device.
fn get_first_function_path(pci_path: &Path, config: DeviceConfig) -> CString {
    let mut path_bytes = pci_path.as_os_str().as_bytes().to_vec();
    if let [.., b':', slot_high_digit, slot_low_digit, b'.', function_digit] =
        path_bytes.as_mut_slice()
    {
        *function_digit = b'0';
        if config.merges_vfs {
            (*slot_high_digit, *slot_low_digit) = (b'0', b'0');
        }
    }
    to_c_string(path_bytes)
}

fn to_c_string(bytes: impl Into<Vec<u8>>) -> CString {
    CString::new(bytes).unwrap_or_default()
}
