//! Lists the usable RDMA ports, and records why each other port is excluded.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use itertools::Itertools;
use rustnet_bindings::verbs::*;

use super::config::IbConfig;
use super::excluded_port::{DeviceListError, ExcludedPort, HcaWarning};
use super::hca::Hca;
use super::port::IbPort;
use crate::config::DeviceFilter;
use crate::os_error::OsError;
use crate::sys::verbs::{
    self, CompletionQueue, DeviceEntry, QpCapabilities, QueueContextId, QueuePair,
};
use crate::wire::address::LinkLayer;
use crate::wire::port_error::PortRejection;

/// The limit of NCCL's own IB transport, `MAX_IB_DEVS`.
const MAX_LISTED_PORTS: usize = 32;
/// The listed and the spare ports must together fit in one control frame.
const MAX_SPARE_PORTS: usize = 64;

/// The RDMA ports of this host, as found at init.
#[derive(Default)]
pub struct PortDiscovery {
    /// The ports that are reported to NCCL.
    pub usable_ports: Vec<Arc<IbPort>>,
    /// Working ports that the user allows but that are not reported to NCCL. They are used for a
    /// peer that `usable_ports` cannot reach, such as a host whose main link layer is the other
    /// one.
    pub spare_ports: Vec<Arc<IbPort>>,
    /// Each device or port that is not in `usable_ports`, with the reason.
    pub excluded_ports: Vec<ExcludedPort>,
    /// Why no device could be listed.
    pub list_error: Option<DeviceListError>,
    /// Probable mistakes in `NCCL_IB_HCA`.
    pub warnings: Vec<HcaWarning>,
    /// Whether NCCL's own IB transport would list a port that is not in `usable_ports`.
    pub differs_from_nccl: bool,
}

impl PortDiscovery {
    /// Loads libibverbs, opens each device, and checks each port.
    pub fn discover_ports(config: &IbConfig) -> Self {
        let mut discovery = Self::default();
        match list_devices(config) {
            Ok(devices) => discovery.add_devices(&devices, config),
            Err(error) => discovery.list_error = Some(error),
        }
        discovery
    }

    /// Why there is no usable port, or `None` if there is one.
    pub fn describe_no_rdma_reason(&self) -> Option<String> {
        if !self.usable_ports.is_empty() {
            return None;
        }
        Some(match &self.list_error {
            Some(error) => error.format_message(),
            None => self.excluded_ports.iter().map(ExcludedPort::format_message).join("; "),
        })
    }

    /// Whether the host has RDMA hardware, usable or not, and `NCCL_IB_DISABLE` is not set.
    pub fn has_enabled_hardware(&self) -> bool {
        let has_hardware = !self.usable_ports.is_empty()
            || !self.excluded_ports.is_empty()
            || !list_sysfs_devices().is_empty();
        has_hardware && !matches!(self.list_error, Some(DeviceListError::Disabled))
    }

    fn add_devices(&mut self, devices: &[DeviceEntry], config: &IbConfig) {
        let mut present_ports = Vec::new();
        for device in devices {
            match device.open_device() {
                Ok(context) => {
                    let hca = Arc::new(Hca::new(device, context, config.clone()));
                    for port_num in 1..=hca.context.attributes().phys_port_cnt {
                        present_ports.push((device.name.as_str(), Some(port_num)));
                        if let Err(rejection) = self.add_port(&hca, port_num) {
                            let excluded_port =
                                ExcludedPort::new(&hca.name, Some(port_num), rejection);
                            self.excluded_ports.push(excluded_port);
                        }
                    }
                }
                Err(error) => {
                    present_ports.push((&device.name, None));
                    let rejection = make_open_rejection(&error);
                    self.excluded_ports.push(ExcludedPort::new(&device.name, None, rejection));
                }
            }
        }
        let filter_warnings = config.hca_filter.check_entries("NCCL_IB_HCA", &present_ports);
        self.warnings.extend(filter_warnings.into_iter().map(HcaWarning::Filter));
        self.keep_main_link_layer();
        self.limit_port_count();
        self.warn_about_excluded_ports(&config.hca_filter);
        if config.sorts_by_pci_address {
            sort_by_pci_address(&mut self.usable_ports);
            sort_by_pci_address(&mut self.spare_ports);
        }
    }

    /// Appends the port to `usable_ports`, or returns why it is excluded.
    fn add_port(&mut self, hca: &Arc<Hca>, port_num: u8) -> Result<(), PortRejection> {
        // The device list never changes, so one transient failure must not exclude the port.
        let query_port = || hca.context.query_port(port_num);
        let attributes = query_port()
            .or_else(|_| query_port())
            .map_err(|error| PortRejection::QueryFailed(OsError::new(&error)))?;
        let (port_state, link_layer) =
            (attributes.port_attr.state, attributes.port_attr.link_layer.into());
        let hca_filter = &hca.config.hca_filter;
        if !hca_filter.allows_device(&hca.name, Some(port_num)) {
            return Err(PortRejection::NotSelected { selector: hca_filter.text().to_string() });
        }
        if port_state != IBV_PORT_ACTIVE {
            return Err(PortRejection::NotActive { state: port_state });
        }
        if !matches!(link_layer, IBV_LINK_LAYER_INFINIBAND | IBV_LINK_LAYER_ETHERNET) {
            return Err(PortRejection::UnsupportedLinkLayer { link_layer });
        }
        // NCCL makes only the checks above.
        let port = IbPort::new(hca.clone(), port_num, &attributes);
        if let Err(rejection) = port.query_port_info().and_then(|_| check_rc_support(&port)) {
            self.differs_from_nccl = true;
            return Err(rejection);
        }
        self.usable_ports.push(port.into());
        Ok(())
    }

    /// Keeps only the link layer with the most bandwidth in `usable_ports`. Otherwise NCCL could
    /// pair an InfiniBand port with a peer's RoCE port.
    fn keep_main_link_layer(&mut self) {
        let sum_speeds = |link_layer| {
            let ports = self.usable_ports.iter().filter(|port| port.link_layer == link_layer);
            // A port can report a speed of 0, and must still outweigh a link layer with no ports.
            ports.map(|port| u64::from(port.speed_mbps.max(1))).sum::<u64>()
        };
        let is_roce = sum_speeds(LinkLayer::Roce) > sum_speeds(LinkLayer::InfiniBand);
        let main_link_layer = if is_roce { LinkLayer::Roce } else { LinkLayer::InfiniBand };
        let other_ports =
            self.usable_ports.extract_if(.., |port| port.link_layer != main_link_layer);
        for port in other_ports.collect_vec() {
            let link_layer = port.link_layer;
            self.add_spare_port(
                port,
                PortRejection::MinorityLinkLayer { link_layer, main_link_layer },
            );
            self.differs_from_nccl = true;
        }
    }

    /// Like NCCL, keeps the first ports in libibverbs' order, before any sorting.
    fn limit_port_count(&mut self) {
        for port in self.usable_ports.split_off(self.usable_ports.len().min(MAX_LISTED_PORTS)) {
            let rejection = PortRejection::PortLimitExceeded { max_port_count: MAX_LISTED_PORTS };
            self.add_spare_port(port, rejection);
        }
    }

    /// Records `port` as excluded, and appends it to `spare_ports` unless that is full.
    fn add_spare_port(&mut self, port: Arc<IbPort>, rejection: PortRejection) {
        let is_spare = self.spare_ports.len() < MAX_SPARE_PORTS;
        self.excluded_ports
            .push(ExcludedPort { is_spare, ..ExcludedPort::from_port(&port, rejection) });
        if is_spare {
            self.spare_ports.push(port);
        }
    }

    /// Warns about devices that `hca_filter` names exactly but that have no usable port. If no port
    /// at all is usable, the caller logs a warning of its own.
    fn warn_about_excluded_ports(&mut self, hca_filter: &DeviceFilter) {
        let is_named_but_unused = |excluded_port: &&ExcludedPort| {
            let device = excluded_port.device_name.as_str();
            let is_used = self.usable_ports.iter().any(|port| port.hca.name == device);
            hca_filter.has_exact_entry(device) && !is_used && !excluded_port.is_deselected()
        };
        let unused_ports =
            self.excluded_ports.iter().filter(is_named_but_unused).cloned().collect_vec();
        if !unused_ports.is_empty() && !self.usable_ports.is_empty() {
            self.warnings.push(HcaWarning::NamedPortsExcluded(unused_ports));
        }
    }
}

/// Devices with no PCI address go last, in libibverbs' order.
fn sort_by_pci_address(ports: &mut [Arc<IbPort>]) {
    ports.sort_by_key(|port| {
        let pci_path = port.hca.pci_path.as_deref();
        (pci_path.is_none(), pci_path.and_then(Path::file_name).map(PathBuf::from))
    });
}

fn list_devices(config: &IbConfig) -> Result<Vec<DeviceEntry>, DeviceListError> {
    if config.is_disabled {
        return Err(DeviceListError::Disabled);
    }
    let kernel_devices = list_sysfs_devices();
    let devices = verbs::load_library(config.library_name.as_deref())
        .map(|library| verbs::list_devices(library).unwrap_or_default())
        .map_err(ToString::to_string);
    match devices {
        Ok(devices) if !devices.is_empty() => Ok(devices),
        Ok(_) if kernel_devices.is_empty() => Err(DeviceListError::NoDevice),
        Ok(_) => Err(DeviceListError::DevicesWithoutProvider { kernel_devices }),
        Err(reason) if kernel_devices.is_empty() => Err(DeviceListError::NoLibrary { reason }),
        Err(reason) => Err(DeviceListError::DevicesWithoutLibrary { kernel_devices, reason }),
    }
}

fn list_sysfs_devices() -> Vec<String> {
    let directory = crate::sys::get_sysfs_root().join("class/infiniband");
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into()).sorted().collect()
}

fn make_open_rejection(error: &io::Error) -> PortRejection {
    let remedy = match error.kind() {
        io::ErrorKind::NotFound => Some(
            "Its node in /dev/infiniband is missing: give a container `--device /dev/infiniband`, \
             or a pod an RDMA resource"
                .into(),
        ),
        io::ErrorKind::PermissionDenied => Some(
            "Its node in /dev/infiniband exists, but access is denied: check its mode, and pass it to a \
             container with `--device /dev/infiniband` rather than as a volume"
                .into(),
        ),
        _ => crate::sys::rlimit::find_remedy(error),
    };
    PortRejection::OpenFailed(OsError { remedy, ..OsError::new(error) })
}

/// Checks that the port can create an RC QP which user space can connect.
fn check_rc_support(port: &IbPort) -> Result<(), PortRejection> {
    // An iWARP port looks like RoCE and creates RC QPs, but only the kernel can connect them.
    if port.hca.context.is_iwarp() {
        return Err(PortRejection::Iwarp);
    }
    let capabilities = QpCapabilities { max_send_wr: 1, max_recv_wr: 1, max_inline_data: 0 };
    let cq = CompletionQueue::new(&port.hca.context, 2, QueueContextId::generate_id());
    match cq.and_then(|cq| QueuePair::new(&cq, port.port_num, capabilities)) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::Unsupported => {
            Err(PortRejection::RcUnsupported)
        }
        Err(error) => Err(PortRejection::CreateQpFailed(OsError::from_pinning(&error))),
    }
}
