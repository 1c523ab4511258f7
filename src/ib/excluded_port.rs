//! The RDMA devices and ports that are not reported to NCCL, each with its reason.

use std::fmt;

use itertools::Itertools;

use super::port::IbPort;
use crate::config::FilterWarning;
use crate::os_error::append_remedy;
use crate::wire::port_error::PortRejection;

/// A device or port that is not reported to NCCL. `Display` gives its name.
#[derive(Clone, Debug)]
pub struct ExcludedPort {
    /// The name of the device.
    pub device_name: String,
    /// The port number, or `None` where the device's name alone identifies it.
    pub port_num: Option<u8>,
    /// Why it is excluded.
    pub rejection: PortRejection,
    /// Whether it is still used for a peer that the listed ports cannot reach.
    pub is_spare: bool,
}

impl ExcludedPort {
    /// Makes an entry that is not a spare.
    pub fn new(device: &str, port_num: Option<u8>, rejection: PortRejection) -> Self {
        Self { device_name: device.into(), port_num, rejection, is_spare: false }
    }

    /// Makes an entry that is not a spare, with the same name as `port`.
    pub fn from_port(port: &IbPort, rejection: PortRejection) -> Self {
        Self::new(&port.hca.name, port.hca.is_multi_port().then_some(port.port_num), rejection)
    }

    /// Whether the user excluded it with `NCCL_IB_HCA`.
    pub fn is_deselected(&self) -> bool {
        matches!(self.rejection, PortRejection::NotSelected { .. })
    }

    /// The reason, without the remedy.
    pub fn describe_problem(&self) -> String {
        let suffix = if self.is_spare { ", so it is only a spare" } else { "" };
        format!("{}{suffix}", self.rejection)
    }

    /// The name, the reason and the remedy.
    pub fn format_message(&self) -> String {
        format!("{self}: {}", self.describe_reason())
    }

    /// The reason, followed by the remedy.
    pub fn describe_reason(&self) -> String {
        append_remedy(self.describe_problem(), self.rejection.get_remedy())
    }
}

impl fmt::Display for ExcludedPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port_num {
            Some(port) => write!(f, "{}:{port}", self.device_name),
            None => f.write_str(&self.device_name),
        }
    }
}

/// A probable mistake in `NCCL_IB_HCA`. `Display` omits the [remedy](Self::get_remedy).
#[derive(Debug, thiserror::Error)]
pub enum HcaWarning {
    /// An entry matches no device, or more devices than it names.
    #[error(transparent)]
    Filter(FilterWarning),
    /// Devices that the variable names exactly have no usable port.
    #[error(
        "NCCL_IB_HCA names NICs that are not used ({})",
        .0.iter().map(ExcludedPort::format_message).join("; ")
    )]
    NamedPortsExcluded(Vec<ExcludedPort>),
}

impl HcaWarning {
    /// What the user can do about it.
    pub fn get_remedy(&self) -> String {
        match self {
            Self::Filter(warning) => warning.get_remedy(),
            Self::NamedPortsExcluded(_) => "Fix these ports or remove them from NCCL_IB_HCA".into(),
        }
    }
}

/// Why no RDMA device could be listed. `Display` omits the [remedy](Self::get_remedy).
#[derive(Debug, thiserror::Error)]
pub enum DeviceListError {
    /// The user has disabled RDMA.
    #[error("NCCL_IB_DISABLE is set")]
    Disabled,
    /// Neither libibverbs nor sysfs has a device.
    #[error("libibverbs lists no device")]
    NoDevice,
    /// libibverbs failed to load, and sysfs has no device.
    #[error("{reason}")]
    NoLibrary {
        /// The load error, only for display.
        reason: String,
    },
    /// sysfs has devices that libibverbs does not list.
    #[error("the kernel has {}, but libibverbs lists no device", .kernel_devices.join(", "))]
    DevicesWithoutProvider {
        /// The names of the devices in sysfs.
        kernel_devices: Vec<String>,
    },
    /// sysfs has devices, but libibverbs failed to load.
    #[error("the kernel has {}, but rustnet {reason}", .kernel_devices.join(", "))]
    DevicesWithoutLibrary {
        /// The names of the devices in sysfs.
        kernel_devices: Vec<String>,
        /// The load error, only for display.
        reason: String,
    },
}

impl DeviceListError {
    /// What the user can do about it, if there is advice.
    pub fn get_remedy(&self) -> Option<&'static str> {
        match self {
            Self::Disabled | Self::NoDevice | Self::NoLibrary { .. } => None,
            Self::DevicesWithoutProvider { .. } => {
                Some("Install ibverbs-providers, and give a container `--device /dev/infiniband`")
            }
            Self::DevicesWithoutLibrary { .. } => Some("Install libibverbs1 and ibverbs-providers"),
        }
    }

    /// The reason, followed by the remedy.
    pub fn format_message(&self) -> String {
        append_remedy(self, self.get_remedy())
    }
}
