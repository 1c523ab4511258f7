//! The device list that NCCL sees: the RDMA ports if there are any, or else the IP interfaces,
//! followed by the devices that NCCL fuses from them.

use std::collections::HashMap;
use std::ffi::CStr;
use std::mem;
use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;

use super::config::DeviceConfig;
use super::net_device::{DISTINCT_SUFFIX, NetDevice, describe_ports, has_multiport_hca};
use crate::error::{Result, bail, error};
use crate::ib::discovery::PortDiscovery;
use crate::ib::port::IbPort;
use crate::netif::Interface;
use crate::safety::gpudirect;
use crate::sys::verbs;

const MAX_FUSED_DEVICES: usize = 256;

/// The properties of a device that depend on the GPUDirect self-tests of all ranks of the host.
#[derive(Clone, Copy)]
pub struct AgreedProperties {
    /// `name`.
    pub name: &'static CStr,
    /// Whether `ptrSupport` has `NCCL_PTR_CUDA`.
    pub supports_gpudirect: bool,
    /// Whether `ptrSupport` has `NCCL_PTR_DMABUF`.
    pub supports_dmabuf: bool,
}

/// The physical and fused devices, by the index that NCCL uses.
pub struct DeviceList {
    /// The port of each physical device, followed by the [spare](PortDiscovery::spare_ports) ports.
    /// Empty if the devices are interfaces.
    pub ports: Vec<Arc<IbPort>>,
    /// The physical devices, which have the lowest indexes.
    pub physical_devices: &'static [NetDevice],
    config: DeviceConfig,
    /// Whether NCCL may add its own IB devices to the topology too, where equal names share a node.
    shares_topology: bool,
    /// How the list of NCCL's IB transport differs from this one, apart from GPUDirect.
    list_difference: Option<&'static str>,
    fused_devices: Mutex<FusedDevices>,
}

#[derive(Default)]
struct FusedDevices {
    listed_devices: Vec<&'static NetDevice>,
    /// No communicator uses `listed_devices` any more.
    is_invalidated: bool,
    /// Every fused device ever created, by its members, so that fusing them again leaks nothing.
    devices_by_members: HashMap<Vec<usize>, &'static NetDevice>,
}

impl DeviceList {
    /// Lists the usable ports of `discovery`, or `interfaces` if it has none. `shares_topology` is
    /// whether NCCL may add its own IB devices to the same topology.
    pub fn new(
        config: DeviceConfig,
        discovery: &PortDiscovery,
        interfaces: &[Interface],
        shares_topology: bool,
    ) -> Self {
        let physical_devices = if discovery.usable_ports.is_empty() {
            let interfaces = interfaces.iter().enumerate();
            interfaces
                .map(|(index, interface)| NetDevice::from_interface(index, interface))
                .collect()
        } else {
            describe_ports(&discovery.usable_ports, config)
        };
        Self {
            ports: [&discovery.usable_ports[..], &discovery.spare_ports].concat(),
            physical_devices: physical_devices.leak(),
            config,
            shares_topology,
            list_difference: find_list_difference(discovery, config),
            fused_devices: Mutex::default(),
        }
    }

    /// The ports that are reported to NCCL, which excludes the spare ones.
    pub fn listed_ports(&self) -> &[Arc<IbPort>] {
        &self.ports[..self.ports.len().min(self.physical_devices.len())]
    }

    /// The number of physical devices and valid fused devices.
    pub fn device_count(&self) -> usize {
        let fused_devices = self.fused_devices.lock();
        self.physical_devices.len()
            + if fused_devices.is_invalidated { 0 } else { fused_devices.listed_devices.len() }
    }

    /// Returns the device that NCCL calls `device_index`, even if it is invalidated.
    pub fn get(&self, device_index: i32) -> Result<&'static NetDevice> {
        let fused_devices = self.fused_devices.lock();
        let mut devices =
            self.physical_devices.iter().chain(fused_devices.listed_devices.iter().copied());
        let device = usize::try_from(device_index).ok().and_then(|index| devices.nth(index));
        let max_index = self.physical_devices.len() + fused_devices.listed_devices.len() - 1;
        device.ok_or_else(|| {
            error!(
                InvalidArgument,
                "there is no device {device_index}: the range is 0 to {max_index}"
            )
        })
    }

    /// The result is the same in all ranks of this host, once each has returned from init.
    pub fn get_agreed_properties(&self, device: &'static NetDevice) -> AgreedProperties {
        let name = match self.needs_distinct_names() {
            true => &device.distinct_name,
            false => &device.unsuffixed_name,
        };
        let ports =
            device.member_indexes.iter().filter_map(|index| self.ports.get(*index)).collect_vec();
        // Where the topology file forces GPUDirect, a rank that withheld dma-buf would be the only
        // one to skip the registration of a user buffer that has several segments.
        let supports_gpudirect = !ports.is_empty()
            && (ports.iter().all(|port| gpudirect::is_offered(port))
                || ports[0].hca.topology().is_gdr_forced(&name.to_string_lossy()));
        let supports_dmabuf =
            supports_gpudirect && ports.iter().all(|port| port.hca.supports_dmabuf());
        AgreedProperties { name, supports_gpudirect, supports_dmabuf }
    }

    fn needs_distinct_names(&self) -> bool {
        if self.ports.is_empty() || !self.shares_topology {
            return false;
        }
        let list_difference = match self.list_difference {
            Some(list_difference) => list_difference,
            None if self.listed_ports().iter().any(|port| gpudirect::is_withdrawn(port)) => {
                "it would use GPUDirect where rustnet does not"
            }
            None => return false,
        };
        tracing::warn!(
            "device names end in {DISTINCT_SUFFIX}, so that NCCL does not confuse them with its own \
             IB transport's: {list_difference}. Topology files and NCCL_NET_FORCE_MERGE need these names"
        );
        true
    }

    /// Implements `makeVDevice`, and returns the fused device's index. `members` has physical
    /// device indexes; NCCL 2.24 also passes a single one.
    pub fn fuse_devices(&self, members: &[i32]) -> Result<usize> {
        let member_indexes = self.validate_members(members)?;
        let FusedDevices { listed_devices, is_invalidated, devices_by_members } =
            &mut *self.fused_devices.lock();
        if mem::take(is_invalidated) {
            listed_devices.clear();
        }
        if let Some(fused_index) =
            listed_devices.iter().position(|device| device.member_indexes == member_indexes)
        {
            return Ok(self.physical_devices.len() + fused_index);
        }
        if listed_devices.len() == MAX_FUSED_DEVICES {
            bail!(InvalidUsage, "there are {MAX_FUSED_DEVICES} fused devices already");
        }
        let device_index = self.physical_devices.len() + listed_devices.len();
        listed_devices.push(devices_by_members.entry(member_indexes).or_insert_with_key(
            |member_indexes| {
                Box::leak(NetDevice::from_members(self.physical_devices, member_indexes).into())
            },
        ));
        tracing::debug!(device_index, ?members, "created a fused device");
        Ok(device_index)
    }

    fn validate_members(&self, members: &[i32]) -> Result<Vec<usize>> {
        let physical_device_count = self.physical_devices.len();
        let member_indexes = members
            .iter()
            .filter_map(|member| usize::try_from(*member).ok())
            .filter(|index| *index < physical_device_count)
            .unique()
            .collect_vec();
        if members.is_empty() || member_indexes.len() != members.len() {
            bail!(
                InvalidUsage,
                "cannot fuse {members:?}: makeVDevice needs distinct indexes of the \
                 {physical_device_count} physical devices"
            );
        }
        if members.len() == 1 {
            return Ok(member_indexes);
        }
        if !self.config.allows_fusion {
            let error = error!(InvalidUsage, "NCCL_IB_MERGE_NICS=0 forbids fusing NICs");
            return Err(error.mark_logged());
        }
        // NCCL treats all interfaces that are on no PCI bus as ports of one NIC, whatever their
        // speeds and networks. With InvalidUsage, 2.24 and 2.25 would fail instead of continuing
        // unfused.
        let is_virtual =
            self.ports.is_empty() && !self.physical_devices[member_indexes[0]].is_on_pci();
        if is_virtual && !self.config.has_forced_fusion {
            let error = error!(
                InvalidArgument,
                "virtual interfaces are fused only by NCCL_NET_FORCE_MERGE"
            );
            return Err(error.mark_logged());
        }
        Ok(member_indexes)
    }

    /// Excludes the fused devices from [`Self::device_count`]. After a reload, NCCL treats every
    /// counted device as physical, and fuses again. If it has kept the library loaded, it does
    /// neither and continues to use the old indexes, which therefore stay valid until the next
    /// [`Self::fuse_devices`].
    pub fn invalidate_fused_devices(&self) {
        self.fused_devices.lock().is_invalidated = true;
    }
}

/// Returns how the device list of NCCL's IB transport differs from that of `discovery`, if it does.
fn find_list_difference(discovery: &PortDiscovery, config: DeviceConfig) -> Option<&'static str> {
    let has_data_direct =
        config.is_data_direct_enabled && warn_about_data_direct(&discovery.usable_ports);
    if discovery.differs_from_nccl || has_multiport_hca(&discovery.usable_ports) {
        Some("it lists other ports")
    } else if has_data_direct {
        Some("it lists data-direct devices")
    } else {
        None
    }
}

/// Warns about each of `ports` that has a data-direct link, and returns whether any has one.
fn warn_about_data_direct(ports: &[Arc<IbPort>]) -> bool {
    let mut has_data_direct = false;
    for port in ports {
        let Some(path) = verbs::query_data_direct_path(&port.hca.context) else { continue };
        has_data_direct = true;
        tracing::warn!(
            "{port} has a data-direct link to a GPU ({}), which rustnet does not use. NCCL's own \
             transport does, and may be faster here: NCCL_RUSTNET_CHECKS_ONLY=1 leaves traffic to it",
            path.display()
        );
    }
    has_data_direct
}
