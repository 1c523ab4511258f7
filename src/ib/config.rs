//! The settings that apply to HCAs and their ports.

use std::sync::Arc;

use ipnet::IpNet;

use super::topology::{HostTopology, TopologyConfig};
use crate::config::{AddressFamily, DeviceFilter, Settings};

/// The settings of device discovery, memory registration and QP attributes. Each HCA has a copy.
#[derive(Clone)]
pub struct IbConfig {
    /// `NCCL_IB_DISABLE`.
    pub is_disabled: bool,
    /// `NCCL_IBVERBS_LIB`.
    pub library_name: Option<String>,
    /// `NCCL_IB_HCA`.
    pub hca_filter: DeviceFilter,
    /// `NCCL_IB_DEVICE_PCI_ORDER`.
    pub sorts_by_pci_address: bool,
    /// `NCCL_IB_QUERY_PORT_SPEED`.
    pub queries_port_speed: bool,
    /// The variables that select GIDs and P_Keys.
    pub addresses: AddressConfig,
    /// `NCCL_IB_TIMEOUT`: a QP's ACK timeout is 4.096 µs × 2^`timeout_exponent`.
    pub timeout_exponent: u8,
    /// `NCCL_IB_RETRY_CNT`.
    pub retry_count: u8,
    /// `NCCL_IB_SL`.
    pub service_level: Option<u8>,
    /// `NCCL_IB_TC`.
    pub traffic_class: Option<u8>,
    /// `NCCL_IB_ADAPTIVE_ROUTING`.
    pub uses_adaptive_routing: Option<bool>,
    /// `NCCL_IB_USE_INLINE`.
    pub uses_inline: Option<bool>,
    /// Whether `NCCL_IB_PCI_RELAXED_ORDERING` is not 0.
    pub allows_relaxed_ordering: bool,
    /// `NCCL_DMABUF_ENABLE`.
    pub allows_dmabuf: bool,
    /// `NCCL_IB_RETURN_ASYNC_EVENTS`. If false, fatal device and queue events are only logged.
    pub returns_async_events: bool,
    /// The host's PCI topology. All copies share it, so that the topology file is parsed once.
    pub topology: Arc<HostTopology>,
}

/// The variables that select among a port's GIDs and P_Keys. `None` means unset.
#[derive(Clone, Copy)]
pub struct AddressConfig {
    /// `NCCL_IB_GID_INDEX`.
    pub gid_index: Option<u8>,
    /// `NCCL_IB_ADDR_FAMILY`.
    pub family: Option<AddressFamily>,
    /// `NCCL_IB_ADDR_RANGE`.
    pub range: Option<IpNet>,
    /// `NCCL_IB_ROCE_VERSION_NUM`.
    pub roce_version: Option<u8>,
    /// `NCCL_IB_ROUTABLE_FLID_GID_INDEX`.
    pub routable_flid_gid_index: u8,
    /// `NCCL_IB_PKEY`.
    pub pkey_index: Option<u16>,
    /// `NCCL_IB_PKEY_VALUE`.
    pub pkey_value: Option<u16>,
}

impl IbConfig {
    /// Copies the relevant values from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            is_disabled: settings.ib_disable,
            library_name: settings.ibverbs_lib.clone(),
            hca_filter: settings.ib_hca.clone(),
            sorts_by_pci_address: settings.ib_device_pci_order,
            queries_port_speed: settings.ib_query_port_speed,
            addresses: AddressConfig {
                gid_index: settings.ib_gid_index,
                family: settings.ib_addr_family,
                range: settings.ib_addr_range,
                roce_version: settings.ib_roce_version_num,
                routable_flid_gid_index: settings.ib_routable_flid_gid_index,
                pkey_index: settings.ib_pkey_index,
                pkey_value: settings.ib_pkey_value,
            },
            timeout_exponent: settings.ib_timeout,
            retry_count: settings.ib_retry_cnt,
            service_level: settings.ib_sl,
            traffic_class: settings.ib_tc,
            uses_adaptive_routing: settings.ib_adaptive_routing,
            uses_inline: settings.ib_use_inline,
            allows_relaxed_ordering: settings.ib_pci_relaxed_ordering != 0,
            allows_dmabuf: settings.dmabuf_enable,
            returns_async_events: settings.ib_return_async_events,
            topology: Arc::new(HostTopology::new(TopologyConfig::from_settings(settings))),
        }
    }
}
