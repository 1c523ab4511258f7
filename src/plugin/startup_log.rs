//! The messages that are logged when the plugin starts.

use itertools::Itertools;

use crate::compat::get_quirks;
use crate::compat::vendor_plugin::find_shadowed_plugin;
use crate::compat::wrap_decision::{NativeReason, WrapDecision, decide_wrapping};
use crate::config::{get_other_network, get_settings};
use crate::device::{AgreedProperties, DeviceList};
use crate::ib::discovery::PortDiscovery;
use crate::netif::InterfaceDiscovery;
use crate::sys::encryption::{SocketEncryption, get_socket_encryption};
use crate::sys::get_host_name;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Logs the startup line, which `NCCL_RUSTNET_QUIET` demotes to INFO.
pub fn log_version_line(text: &str) {
    let line = format!("version {VERSION} on {}: {text}", get_host_name());
    if get_settings().quiet { tracing::info!("{line}") } else { tracing::warn!("{line}") }
}

/// Warns if `NCCL_NET` selects another network, and returns whether it does. Up to 2.28.3 NCCL
/// calls `init` first. From 2.28.7 it only loads the library, so the constructor calls this too.
pub fn warn_if_bypassed() -> bool {
    let Some(network) = get_other_network().filter(|_| !get_settings().checks_only) else {
        return false;
    };
    crate::log::install_logger(None);
    tracing::warn!(
        "version {VERSION} is loaded on {} but carries no traffic, because NCCL_NET={network:?} names \
         another network. Unset NCCL_NET, which may come from the image or from nccl.conf",
        get_host_name()
    );
    true
}

/// Logs the startup line under `NCCL_RUSTNET_CHECKS_ONLY`.
pub fn log_checks_only() {
    log_version_line(
        "checks only. NCCL's own transport or a vendor's carries the traffic, so registrations are not validated",
    );
}

/// Logs why the plugin does not start on a host with `ncclSetEncryption` and no RDMA.
pub fn log_unencrypted_tcp_refusal(no_rdma_reason: &str) {
    let consequence = if std::env::var_os("NCCL_NET").is_some() && get_other_network().is_none() {
        "NCCL_NET=rustnet leaves NCCL no other network. To use its encrypted transport, set \
         NCCL_NET=Socket on every rank, and start the job without `rustnet run`"
    } else {
        "NCCL's own transport is used instead. If other hosts have RDMA, set NCCL_NET=Socket on \
         every rank"
    };
    tracing::warn!(
        "version {VERSION} on {} carries no traffic, because ncclSetEncryption is on, rustnet does \
         not encrypt TCP, and there is no RDMA ({no_rdma_reason}). {consequence}",
        get_host_name()
    );
}

/// Logs the devices, transport and GPUDirect state, and what was excluded.
pub fn log_startup(
    device_list: &DeviceList,
    ports: &PortDiscovery,
    interfaces: &InterfaceDiscovery,
) {
    if warn_if_bypassed() {
        return;
    }
    for warning in &ports.warnings {
        tracing::warn!("{warning}. {}", warning.get_remedy());
    }
    for excluded_port in &ports.excluded_ports {
        tracing::info!("not using {}", excluded_port.format_message());
    }
    for interface in &interfaces.excluded_interfaces {
        tracing::info!("not using {}: {}", interface.name, interface.reason);
    }
    let devices: Vec<_> = device_list
        .physical_devices
        .iter()
        .map(|device| device_list.get_agreed_properties(device))
        .collect();
    let join_names = |is_included: fn(&&AgreedProperties) -> bool| {
        devices.iter().filter(is_included).map(|device| device.name.to_string_lossy()).join(", ")
    };
    let transport = match (device_list.ports.first(), ports.describe_no_rdma_reason()) {
        (Some(port), _) => format!("RDMA ({})", port.link_layer),
        (None, reason) => format!("TCP (no RDMA: {})", reason.unwrap_or_default()),
    };
    let gpudirect_status =
        match devices.iter().map(|device| device.supports_gpudirect).all_equal_value() {
            Ok(true) => "on".into(),
            Ok(false) => "off".into(),
            Err(_) => format!("on, except for {}", join_names(|device| !device.supports_gpudirect)),
        };
    log_version_line(&format!(
        "{} over {transport}, GPUDirect {gpudirect_status}{}",
        join_names(|_| true),
        describe_lost_features(device_list)
    ));
    if let Some(reason) = ports
        .describe_no_rdma_reason()
        .filter(|_| ports.has_enabled_hardware() || get_settings().require_rdma)
    {
        let consequence = if get_settings().require_rdma {
            "NCCL_RUSTNET_REQUIRE_RDMA will fail every connection"
        } else {
            "Using TCP, which is much slower"
        };
        tracing::warn!("no RDMA on {}: {reason}. {consequence}", get_host_name());
    }
}

/// Returns a sentence for each feature that the job loses by using rustnet.
fn describe_lost_features(device_list: &DeviceList) -> String {
    let mut text = String::new();
    if !device_list.ports.is_empty() && get_quirks().disables_gin {
        text += ". This NCCL has no GIN while a plugin is on";
    }
    text += match get_socket_encryption() {
        SocketEncryption::Disabled => "",
        SocketEncryption::Enabled => {
            ". ncclSetEncryption is on, so no payload goes over TCP, even in a failover. RDMA and \
             rustnet's control channel are not encrypted"
        }
        SocketEncryption::Unknown => {
            ". Whether ncclSetEncryption is on cannot be read from this libnccl. If it is, set \
             NCCL_RUSTNET_REQUIRE_RDMA=1 or NCCL_NET=Socket, since rustnet does not encrypt TCP"
        }
    };
    let WrapDecision::Native(reason) = decide_wrapping(get_settings()) else { return text };
    if let Ok(Some(vendor_path)) = find_shadowed_plugin() {
        text += &format!(
            ". It shadows {}, which is not wrapped because {reason}",
            vendor_path.display()
        );
    } else if matches!(reason, NativeReason::NoPlugin(_)) {
        text += &format!(". Nothing is wrapped: {reason}");
    }
    text
}
