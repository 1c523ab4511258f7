//! Warnings at init about settings that do not have the effect that they appear to have.

use std::env;

use crate::config::get_settings;
use crate::ib::discovery::PortDiscovery;
use crate::sys::loader;

/// Warns of each value that was ignored or adjusted, and of an env plugin.
pub fn log_setting_warnings() {
    get_settings()
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}. {}", warning.get_remedy()));
    if let Some(plugin) = find_env_plugin() {
        tracing::warn!(
            "the NCCL env plugin {plugin} is configured, and rustnet does not see the settings that \
             it supplies. Set NCCL_IB_* and NCCL_SOCKET_* variables in the environment or nccl.conf"
        );
    }
}

/// Warns of each GID or partition variable that matches nothing on a port.
pub fn log_unmatched_settings(ports: &PortDiscovery) {
    for warning in ports.usable_ports.iter().flat_map(|port| port.address_warnings()) {
        tracing::warn!("{warning}. {}", warning.get_remedy());
    }
}

/// Returns the name of NCCL's env plugin, if there is one. NCCL loads it before any other plugin,
/// and looks for the default name unless one is set.
pub fn find_env_plugin() -> Option<String> {
    const DEFAULT_NAME: &str = "libnccl-env.so";
    match env::var_os("NCCL_ENV_PLUGIN").filter(|name| !name.is_empty()) {
        Some(name) if name.eq_ignore_ascii_case("none") => None,
        Some(name) => Some(name.to_string_lossy().into()),
        None => loader::is_library_loaded(DEFAULT_NAME).then(|| DEFAULT_NAME.into()),
    }
}
