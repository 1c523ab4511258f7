//! The address that NCCL's own sockets use, by the rules of its `ncclFindInterfaces`.

use super::{Interface, InterfaceConfig, InterfaceDiscovery};

/// NCCL selects interfaces with these name prefixes last, in this order.
const FALLBACK_PREFIXES: [&str; 3] = ["docker", "lo", "virbr"];

impl InterfaceDiscovery {
    /// Returns the first device of NCCL's Socket transport under `config`. NCCL uses an interface's
    /// first address.
    pub fn find_nccl_socket(config: &InterfaceConfig) -> Option<Interface> {
        let mut interfaces = Self::list_addresses(config.family);
        interfaces.retain(|interface| interface.address() != std::net::Ipv6Addr::LOCALHOST);
        let find_interface_by_name = |is_match: &dyn Fn(&str) -> bool| {
            interfaces.iter().find(|interface| is_match(&interface.name)).cloned()
        };
        if config.filter.is_set() {
            return find_interface_by_name(&|name| config.filter.allows_device(name, None));
        }
        let find_interface_by_prefix =
            |prefix| find_interface_by_name(&|name| name.starts_with(prefix));
        let is_fallback =
            |name: &str| FALLBACK_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        find_interface_by_prefix("ib")
            .or_else(|| find_root_subnet_interface(config))
            .or_else(|| find_interface_by_name(&|name| !is_fallback(name)))
            .or_else(|| FALLBACK_PREFIXES.into_iter().find_map(find_interface_by_prefix))
    }

    /// Returns the interface of NCCL's bootstrap network, which no plugin replaces.
    pub fn find_nccl_bootstrap(config: &InterfaceConfig) -> Option<Interface> {
        match config.resolve_root_address() {
            Some(_) => find_root_subnet_interface(config),
            None => Self::find_nccl_socket(config),
        }
    }
}

/// Returns the first interface on the subnet of `NCCL_COMM_ID`. NCCL applies neither
/// `NCCL_SOCKET_IFNAME` nor `NCCL_SOCKET_FAMILY` to this search.
fn find_root_subnet_interface(config: &InterfaceConfig) -> Option<Interface> {
    let root_address = config.resolve_root_address()?;
    let interfaces = InterfaceDiscovery::list_addresses(None);
    interfaces.into_iter().find(|interface| interface.subnet.contains(&root_address))
}
