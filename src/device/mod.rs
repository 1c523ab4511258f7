//! The devices that the plugin reports to NCCL, and their properties.

mod config;
mod list;
mod net_device;

pub use config::DeviceConfig;
pub use list::{AgreedProperties, DeviceList};
pub use net_device::NetDevice;
