//! Predicts NCCL's GPUDirect decisions for a GPU and a NIC, from the PCI path between them.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::topology_file::{PciLocation, TopologyFile};
use crate::compat::get_quirks;
use crate::config::{GdrLevel, Settings};
use crate::sys::cuda::{self, DeviceAttribute, DmaBufMapping, Gpu};
use crate::sys::get_sysfs_root;

/// The first CUDA driver version, 12.8, that supports [`DmaBufMapping::Pcie`].
const MIN_DRIVER_WITH_PCIE_MAPPING: i32 = 12080;
/// The major compute capability from which a GPU orders a NIC's writes without a flush.
const HOPPER_MAJOR: i32 = 9;

/// The settings from which NCCL decides where to use GPUDirect and when to flush.
#[derive(Clone)]
pub struct TopologyConfig {
    /// `NCCL_TOPO_FILE`.
    file_path: Option<String>,
    /// `NCCL_NET_GDR_LEVEL`, or its default.
    max_gdr_level: GdrLevel,
    /// `NCCL_NET_FORCE_FLUSH`.
    is_flush_forced: bool,
    /// `NCCL_GDR_FLUSH_DISABLE`.
    is_flush_disabled: bool,
    /// As in [`Quirks`](crate::compat::Quirks).
    has_pcie_dmabuf_mapping: bool,
}

impl TopologyConfig {
    /// Copies the relevant values from `settings` and from NCCL's quirks.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            file_path: settings.topo_file.clone(),
            max_gdr_level: settings.net_gdr_level.unwrap_or(GdrLevel::P2c),
            is_flush_forced: settings.net_force_flush,
            is_flush_disabled: settings.gdr_flush_disable,
            has_pcie_dmabuf_mapping: get_quirks().has_pcie_dmabuf_mapping,
        }
    }
}

/// The host's PCI tree as NCCL sees it: sysfs, overridden by the topology file.
pub struct HostTopology {
    config: TopologyConfig,
    file: OnceLock<TopologyFile>,
    /// By sysfs path. Each connection ranks every NIC.
    nic_locations: Mutex<HashMap<PathBuf, Arc<PciLocation>>>,
}

impl HostTopology {
    /// Reads no file: the topology file is loaded at its first use.
    pub fn new(config: TopologyConfig) -> Self {
        Self { config, file: OnceLock::new(), nic_locations: Mutex::default() }
    }

    fn get_topology_file(&self) -> &TopologyFile {
        self.file.get_or_init(|| TopologyFile::load_file(self.config.file_path.as_deref()))
    }

    /// As NCCL does, follows sysfs upwards from `device_path` only until it reaches a device that the
    /// topology file lists.
    fn find_location(&self, device_path: &Path) -> PciLocation {
        let get_bus_id =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into();
        let mut switches: Vec<String> = Vec::new();
        // A switch is two bridges deep: a downstream port, and then its upstream port.
        let mut upstream_ports = list_bridges(device_path).skip(1).step_by(2);
        let mut bus_id: String = get_bus_id(device_path);
        loop {
            if let Some(file_location) = self.get_topology_file().find_location(&bus_id) {
                switches.extend_from_slice(&file_location.switches);
                return PciLocation { switches, numa_node: file_location.numa_node.clone() };
            }
            let Some(upstream_port) = upstream_ports.next() else { break };
            bus_id = get_bus_id(upstream_port);
            switches.push(bus_id.clone());
        }
        let numa_node = fs::read_to_string(device_path.join("numa_node")).ok();
        PciLocation { switches, numa_node: numa_node.map(|text| text.trim().into()) }
    }
}

/// One NIC's position in a [`HostTopology`].
#[derive(Clone, Copy)]
pub struct NicTopology<'a> {
    /// The topology of the NIC's host.
    pub host: &'a HostTopology,
    /// The canonical sysfs path of the NIC's PCI function. A software device has none.
    pub pci_path: Option<&'a Path>,
}

impl NicTopology<'_> {
    /// Returns the type of the PCI path to the NIC `other`. An unknown one counts as
    /// [`GdrLevel::Phb`].
    pub fn find_distance(self, other: Self) -> GdrLevel {
        let locations = self.get_cached_location().zip(other.get_cached_location());
        locations.map_or(GdrLevel::Phb, |(location, other_location)| {
            classify_path(&location, &other_location)
        })
    }

    fn get_cached_location(self) -> Option<Arc<PciLocation>> {
        let (pci_path, mut locations) = (self.pci_path?, self.host.nic_locations.lock());
        let location = locations.entry(pci_path.into());
        Some(location.or_insert_with(|| self.host.find_location(pci_path).into()).clone())
    }

    /// Returns the type of the PCI path to `gpu`, or `None` unless sysfs shows both devices.
    fn find_path_type(self, gpu: Gpu) -> Option<GdrLevel> {
        let gpu_path = get_sysfs_root().join("bus/pci/devices").join(gpu.query_pci_address().ok()?);
        let gpu_location = self.host.find_location(&gpu_path.canonicalize().ok()?);
        let nic_location = self.host.find_location(self.pci_path?);
        Some(match classify_path(&gpu_location, &nic_location) {
            GdrLevel::Phb if has_c2c_link(gpu) => GdrLevel::P2c,
            path_type => path_type,
        })
    }

    /// Whether the path to `gpu` is within `NCCL_NET_GDR_LEVEL`, so that NCCL would use GPUDirect on
    /// it. An unknown path counts as [`GdrLevel::Pix`].
    pub fn is_within_gdr_level(self, gpu: Gpu) -> bool {
        self.find_path_type(gpu).unwrap_or(GdrLevel::Pix) <= self.host.config.max_gdr_level
    }

    /// Whether the topology file makes NCCL use GPUDirect on `device_name`, whatever that device's
    /// properties are.
    pub fn is_gdr_forced(self, device_name: &str) -> bool {
        self.host.get_topology_file().has_gdr_attribute(device_name)
    }

    /// Whether NCCL would call `iflush` after a receive into `gpu`, and a loopback read would follow.
    pub fn needs_flush(self, gpu: Gpu) -> bool {
        let is_before_hopper =
            gpu.query_compute_capability_major().is_ok_and(|major| major < HOPPER_MAJOR);
        let bypasses_c2c = has_c2c_link(gpu) && self.shares_switch(gpu);
        let config = &self.host.config;
        (is_before_hopper || bypasses_c2c || config.is_flush_forced) && !config.is_flush_disabled
    }

    /// Returns the dma-buf mapping that NCCL would request for `gpu`. C2C and PCIe are separate
    /// ordering domains, and NCCL has planned its flushes for one of them.
    pub fn select_dmabuf_mapping(self, gpu: Gpu) -> DmaBufMapping {
        let is_pcie = has_c2c_link(gpu)
            && self.find_path_type(gpu).is_some_and(|path_type| path_type != GdrLevel::P2c)
            && self.host.config.has_pcie_dmabuf_mapping
            && cuda::get_driver_version()
                .is_ok_and(|version| version >= MIN_DRIVER_WITH_PCIE_MAPPING);
        if is_pcie { DmaBufMapping::Pcie } else { DmaBufMapping::Default }
    }

    /// Whether the NIC is known to reach `gpu` through PCIe switches alone, which never split a
    /// 128-byte LL128 write.
    pub fn shares_switch(self, gpu: Gpu) -> bool {
        self.find_path_type(gpu).is_some_and(|path_type| path_type <= GdrLevel::Pxb)
    }
}

fn classify_path(source: &PciLocation, target: &PciLocation) -> GdrLevel {
    if source.switches.iter().any(|switch| target.switches.contains(switch)) {
        if source.switches[0] == target.switches[0] { GdrLevel::Pix } else { GdrLevel::Pxb }
    } else if source.numa_node != target.numa_node {
        GdrLevel::Sys
    } else {
        GdrLevel::Phb
    }
}

fn has_c2c_link(gpu: Gpu) -> bool {
    gpu.supports_attribute(DeviceAttribute::SharesHostPageTables)
}

/// Returns the sysfs paths of the PCI bridges above `device_path`, nearest first.
pub fn list_bridges(device_path: &Path) -> impl Iterator<Item = &Path> {
    let is_bridge = |path: &&Path| {
        path.file_name().is_some_and(|name| name.to_string_lossy().matches(':').count() == 2)
    };
    device_path.ancestors().skip(1).take_while(is_bridge)
}
