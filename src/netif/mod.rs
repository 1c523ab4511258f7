//! Selects the IP interfaces that carry control traffic and TCP payload.

pub mod egress;
pub mod nccl_interface;
pub mod route;

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use if_addrs::IfAddr;
use ipnet::IpNet;
use itertools::Itertools;

use crate::config::{AddressFamily, DeviceFilter, FilterWarning, Settings};
use crate::sys;
use route::RouteQuery;

const MAX_INTERFACES: usize = 16;
/// NCCL's default for an interface whose driver reports no speed.
const DEFAULT_SPEED_MBPS: u32 = 10_000;
/// The name prefixes of the bridges that container runtimes and libvirt create.
const CONTAINER_BRIDGE_PREFIXES: [&str; 7] =
    ["docker", "virbr", "br-", "cni", "podman", "lxcbr", "lxdbr"];
/// The index of `lo` in every network namespace.
const LOOPBACK_INDEX: u32 = 1;

/// The settings that select IP interfaces.
#[derive(Clone, Debug)]
pub struct InterfaceConfig {
    /// `NCCL_SOCKET_IFNAME`.
    pub filter: DeviceFilter,
    /// `NCCL_SOCKET_FAMILY`.
    pub family: Option<AddressFamily>,
    /// `NCCL_COMM_ID`.
    comm_id: Option<String>,
    /// The result of resolving `comm_id`, which clones share.
    root_address: Arc<OnceLock<Option<IpAddr>>>,
}

impl InterfaceConfig {
    /// Copies the values from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            filter: settings.socket_ifname.clone(),
            family: settings.socket_family,
            comm_id: settings.comm_id.clone(),
            root_address: Arc::default(),
        }
    }

    /// Returns a copy with other values of `NCCL_SOCKET_IFNAME` and `NCCL_SOCKET_FAMILY`.
    pub fn with_selection(&self, filter: DeviceFilter, family: Option<AddressFamily>) -> Self {
        Self { filter, family, ..self.clone() }
    }

    /// Returns the address in `NCCL_COMM_ID`, if that is set and resolves. The first call may block
    /// on DNS.
    pub fn resolve_root_address(&self) -> Option<IpAddr> {
        let resolve_address = || Some(self.comm_id.as_ref()?.to_socket_addrs().ok()?.next()?.ip());
        *self.root_address.get_or_init(resolve_address)
    }
}

/// One address of a running IP interface.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The label of the address, such as `eth0` or `eth0:1`.
    pub name: String,
    /// The kernel's interface index.
    pub index: u32,
    /// The address, with its prefix length.
    pub subnet: IpNet,
    /// How likely the interface is to reach other hosts.
    pub class: InterfaceClass,
    /// How the interface shares its subnet with others of this host.
    pub subnet_sharing: SubnetSharing,
    /// The address is on `lo` or on several interfaces, so its packets may use any uplink.
    pub is_node_address: bool,
    /// Whether the address is IPv4 and `rp_filter` is 1.
    pub has_strict_rp_filter: bool,
}

/// Whether another interface is on the same subnet, and if so, which answers ARP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubnetSharing {
    /// No other interface is on the subnet.
    Exclusive,
    /// Each interface answers and announces only its own address, as always with IPv6.
    StrictArp,
    /// The interface that routing would reply through answers.
    ArpFilter,
    /// Any interface may answer.
    ArpFlux,
}

/// How likely an interface is to reach other hosts, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InterfaceClass {
    /// An interface with a default route, or one in no other class.
    Routable,
    /// A bridge with no default route.
    Bridge,
    /// A routable address on `lo`. Beside a routable interface, it may be a virtual IP that every
    /// node has.
    NodeAddress,
    /// An IP-in-IP, SIT, GRE, TUN, WireGuard, VXLAN or Geneve interface.
    Tunnel,
    /// An interface with a link-local address.
    LinkLocal,
    /// A bridge of a container runtime or of libvirt, with no default route.
    ContainerBridge,
    /// A loopback address.
    Loopback,
}

/// A running interface that is not selected.
pub struct ExcludedInterface {
    /// The interface's name or address label.
    pub name: String,
    /// The reason, for the log.
    pub reason: String,
}

/// The result of [`InterfaceDiscovery::discover_interfaces`].
#[derive(Default)]
pub struct InterfaceDiscovery {
    /// The selected interfaces. The first carries control traffic.
    pub usable_interfaces: Vec<Interface>,
    /// Each interface that is not used, with the reason.
    pub excluded_interfaces: Vec<ExcludedInterface>,
    /// The entries of `NCCL_SOCKET_IFNAME` that are probably mistakes.
    pub warnings: Vec<FilterWarning>,
}

impl Interface {
    /// The IP address.
    pub fn address(&self) -> IpAddr {
        self.subnet.addr()
    }

    /// The name of the network device, without an address label's suffix.
    pub fn device_name(&self) -> &str {
        strip_label(&self.name)
    }

    /// Whether the address is link-local.
    pub fn is_link_local(&self) -> bool {
        self.class == InterfaceClass::LinkLocal
    }

    /// The network device's directory in sysfs.
    pub fn sysfs_path(&self) -> PathBuf {
        get_sysfs_directory(&self.name)
    }

    /// The canonical sysfs path of the underlying device. `None` for a virtual interface.
    pub fn pci_path(&self) -> Option<PathBuf> {
        fs::canonicalize(self.sysfs_path().join("device")).ok()
    }

    /// The link speed, or NCCL's default of 10 Gbit/s if the driver reports none.
    pub fn speed_mbps(&self) -> u32 {
        let speed = fs::read_to_string(self.sysfs_path().join("speed")).ok();
        speed
            .and_then(|speed| speed.trim().parse().ok())
            .filter(|speed| *speed > 0)
            .unwrap_or(DEFAULT_SPEED_MBPS)
    }
}

fn strip_label(name: &str) -> &str {
    name.split_once(':').map_or(name, |(device, _)| device)
}

/// Returns the sysfs directory of the interface `name`, which may be an address label.
pub fn get_sysfs_directory(name: &str) -> PathBuf {
    sys::get_sysfs_root().join("class/net").join(strip_label(name))
}

/// Returns the names of the interfaces that have an IPv4 or IPv6 default route.
fn read_default_route_interfaces() -> Vec<String> {
    let mut names = read_default_route_interfaces_from("/proc/net/route", 0, 7);
    names.extend(read_default_route_interfaces_from("/proc/net/ipv6_route", 9, 1));
    names
}

/// Returns column `name_column` of each row whose netmask or prefix length, in `prefix_column`, is
/// 0.
fn read_default_route_interfaces_from(
    path: &str,
    name_column: usize,
    prefix_column: usize,
) -> Vec<String> {
    let table = fs::read_to_string(path).unwrap_or_default();
    let parse_row = |row: &str| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let is_default = fields.get(prefix_column)?.bytes().all(|digit| digit == b'0');
        if is_default { fields.get(name_column).map(ToString::to_string) } else { None }
    };
    table.lines().filter_map(parse_row).collect()
}

fn classify_interface(
    interface: &if_addrs::Interface,
    index: u32,
    default_route_interfaces: &[String],
) -> InterfaceClass {
    // The ARPHRD numbers of IP-in-IP, IPv6 tunnels, SIT, GRE, and TUN or WireGuard.
    const TUNNEL_TYPES: [&str; 5] = ["768", "769", "776", "778", "65534"];
    let read_attribute = |file_name| {
        fs::read_to_string(get_sysfs_directory(&interface.name).join(file_name)).unwrap_or_default()
    };
    let has_devtype = |devtype| {
        read_attribute("uevent").lines().any(|line| line.strip_prefix("DEVTYPE=") == Some(devtype))
    };
    let has_prefix = |prefix| interface.name.starts_with(prefix);
    if interface.is_loopback() {
        InterfaceClass::Loopback
    } else if interface.is_link_local() {
        InterfaceClass::LinkLocal
    } else if index == LOOPBACK_INDEX {
        InterfaceClass::NodeAddress
    } else if TUNNEL_TYPES.contains(&read_attribute("type").trim())
        || has_devtype("vxlan")
        || has_devtype("geneve")
    {
        InterfaceClass::Tunnel
    } else if default_route_interfaces.iter().any(|name| name == strip_label(&interface.name)) {
        InterfaceClass::Routable
    } else if CONTAINER_BRIDGE_PREFIXES.into_iter().any(has_prefix) {
        InterfaceClass::ContainerBridge
    } else if has_devtype("bridge") {
        InterfaceClass::Bridge
    } else {
        InterfaceClass::Routable
    }
}

/// Returns the value of `net.ipv4.conf.*.{setting}` that applies to the interface `name`.
fn read_ipv4_sysctl(name: &str, setting: &str) -> u8 {
    let read_value =
        |scope| fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{setting}"));
    let sysctl_values =
        ["all", strip_label(name)].map(|scope| read_value(scope).ok()?.trim().parse().ok());
    sysctl_values.into_iter().flatten().max().unwrap_or(0)
}

fn find_subnet_sharing(
    interface: &if_addrs::Interface,
    interfaces: &[if_addrs::Interface],
) -> SubnetSharing {
    let read_sysctl = |setting| read_ipv4_sysctl(&interface.name, setting);
    let shares_subnet = |other_interface: &if_addrs::Interface| {
        other_interface.index != interface.index
            && other_interface.ip() != interface.ip()
            && get_subnet(other_interface).contains(&interface.ip())
    };
    if interface.is_link_local() || !interfaces.iter().any(shares_subnet) {
        SubnetSharing::Exclusive
    } else if interface.ip().is_ipv6()
        || (matches!(read_sysctl("arp_ignore"), 1 | 2) && read_sysctl("arp_announce") == 2)
    {
        SubnetSharing::StrictArp
    } else if read_sysctl("arp_filter") > 0 {
        SubnetSharing::ArpFilter
    } else {
        SubnetSharing::ArpFlux
    }
}

fn get_subnet(interface: &if_addrs::Interface) -> IpNet {
    let prefix_len = match &interface.addr {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    IpNet::new(interface.ip(), prefix_len).unwrap_or(interface.ip().into())
}

/// Returns an entry for each address of each running interface.
fn list_running_interfaces() -> Vec<if_addrs::Interface> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.into_iter().filter(if_addrs::Interface::is_oper_up).collect()
}

/// Whether the interface with `interface_index` is up, and has a carrier and an address.
pub fn is_interface_running(interface_index: u32) -> bool {
    list_running_interfaces().iter().any(|interface| interface.index == Some(interface_index))
}

/// Returns this host's addresses, each with its prefix length.
pub fn list_local_addresses() -> HashMap<IpAddr, u8> {
    list_running_interfaces()
        .iter()
        .map(|interface| (interface.ip(), get_subnet(interface).prefix_len()))
        .collect()
}

impl InterfaceDiscovery {
    /// Returns an entry for each address in `family`, in the order of `getifaddrs`.
    pub fn list_addresses(family: Option<AddressFamily>) -> Vec<Interface> {
        let (mut interfaces, default_route_interfaces) =
            (list_running_interfaces(), read_default_route_interfaces());
        interfaces.retain(|interface| {
            family.is_none_or(|family| family == AddressFamily::from_address(interface.ip()))
        });
        for interface in interfaces.iter_mut().filter(|interface| interface.index.is_none()) {
            // A label need not begin with its device's name.
            let route = RouteQuery::new(interface.ip()).find_table_entry();
            interface.index = route.and_then(|route| route.interface_index);
        }
        let make_interface = |interface: &if_addrs::Interface| {
            let index = interface.index?;
            let is_duplicate = |other_interface: &if_addrs::Interface| {
                other_interface.ip() == interface.ip() && other_interface.index != interface.index
            };
            Some(Interface {
                name: interface.name.clone(),
                index,
                subnet: get_subnet(interface),
                class: classify_interface(interface, index, &default_route_interfaces),
                subnet_sharing: find_subnet_sharing(interface, &interfaces),
                is_node_address: index == LOOPBACK_INDEX || interfaces.iter().any(is_duplicate),
                has_strict_rp_filter: interface.ip().is_ipv4()
                    && read_ipv4_sysctl(&interface.name, "rp_filter") == 1,
            })
        };
        interfaces.iter().filter_map(make_interface).collect()
    }

    /// Selects the interfaces that `config` allows, and keeps the best class of them.
    pub fn discover_interfaces(config: &InterfaceConfig) -> Self {
        let filter = &config.filter;
        let mut usable_interfaces = Self::list_addresses(config.family);
        usable_interfaces.sort_by_key(|interface| (interface.class, interface.address().is_ipv6()));
        let usable_interfaces: Vec<_> =
            usable_interfaces.into_iter().unique_by(|interface| interface.name.clone()).collect();

        let device_names: Vec<_> =
            usable_interfaces.iter().map(|interface| (interface.name.as_str(), None)).collect();
        let warnings = filter.check_entries("NCCL_SOCKET_IFNAME", &device_names);
        let mut discovery = Self { usable_interfaces, excluded_interfaces: Vec::new(), warnings };
        let filter_reason = format!("not selected by NCCL_SOCKET_IFNAME={}", filter.text());
        discovery.exclude_matching_interfaces(&filter_reason, |interface| {
            !filter.allows_device(&interface.name, None)
        });
        discovery.usable_interfaces = discovery
            .usable_interfaces
            .into_iter()
            .unique_by(|interface| interface.index)
            .collect();
        if !filter.is_set() {
            discovery.prefer_matching_interfaces("IP over InfiniBand is preferred", |interface| {
                interface.name.starts_with("ib") && interface.class == InterfaceClass::Routable
            });
            if !discovery.usable_interfaces.iter().all(|interface| interface.name.starts_with("ib"))
            {
                let root_address = config.resolve_root_address();
                discovery.prefer_matching_interfaces("not on NCCL_COMM_ID's subnet", |interface| {
                    root_address.is_some_and(|address| interface.subnet.contains(&address))
                });
            }
        }
        if filter.selects_by_name() {
            discovery.prefer_matching_interfaces("loopback reaches no other host", |interface| {
                interface.class != InterfaceClass::Loopback
            });
        } else if let Some(best_class) =
            discovery.usable_interfaces.first().map(|interface| interface.class)
        {
            discovery.prefer_matching_interfaces(
                "a bridge, tunnel, link-local or loopback interface, and a better class exists",
                |interface| interface.class == best_class,
            );
        }
        discovery.usable_interfaces.truncate(MAX_INTERFACES);
        discovery
    }

    fn exclude_matching_interfaces(
        &mut self,
        reason: &str,
        mut is_excluded: impl FnMut(&Interface) -> bool,
    ) {
        let removed_interfaces =
            self.usable_interfaces.extract_if(.., |interface| is_excluded(interface));
        self.excluded_interfaces.extend(
            removed_interfaces
                .map(|interface| ExcludedInterface { name: interface.name, reason: reason.into() }),
        );
    }

    /// If any interface satisfies `is_preferred`, excludes the others.
    fn prefer_matching_interfaces(
        &mut self,
        exclusion_reason: &str,
        is_preferred: impl Fn(&Interface) -> bool,
    ) {
        if self.usable_interfaces.iter().any(&is_preferred) {
            self.exclude_matching_interfaces(exclusion_reason, |interface| {
                !is_preferred(interface)
            });
        }
    }
}
