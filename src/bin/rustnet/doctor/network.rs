//! The IP interfaces: the plugin's choice, NCCL's choice for its bootstrap, and their egress.

use itertools::Itertools;
use rustnet::config::{AddressFamily, DeviceFilter, get_settings};
use rustnet::netif::egress::EgressFault;
use rustnet::netif::{
    Interface, InterfaceClass, InterfaceConfig, InterfaceDiscovery, SubnetSharing,
};

use super::report::{Finding, Report};

/// Adds the findings about the interfaces, the bootstrap address, ARP and routing.
pub fn run_checks(report: &mut Report) {
    let config = &InterfaceConfig::from_settings(get_settings());
    let InterfaceDiscovery { usable_interfaces, warnings, .. } =
        InterfaceDiscovery::discover_interfaces(config);
    for warning in &warnings {
        report.add_finding(
            Finding::new_warning("NCCL_SOCKET_IFNAME", warning).with_fix(warning.get_remedy()),
        );
    }
    let Some(best_interface) = usable_interfaces.first() else {
        let fix = "Correct NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY, or bring an interface up.";
        return report
            .add_finding(Finding::new_failure("interfaces", "none is usable").with_fix(fix));
    };
    let interface_list = usable_interfaces
        .iter()
        .map(|interface| format!("{} {}", interface.name, interface.subnet))
        .join(", ");
    report.add_finding(if is_routable(best_interface) {
        Finding::new_ok("interfaces", interface_list)
    } else {
        let evidence = format!("{interface_list} may reach no other host");
        Finding::new_warning("interfaces", evidence)
            .with_fix(build_advice(config, &usable_interfaces))
    });
    report.add_finding(check_bootstrap(config, &usable_interfaces));
    check_egress(&usable_interfaces, report);
}

fn is_routable(interface: &Interface) -> bool {
    interface.class <= InterfaceClass::NodeAddress
}

fn check_bootstrap(config: &InterfaceConfig, usable_interfaces: &[Interface]) -> Finding {
    let root_fix = "NCCL_COMM_ID overrides NCCL_SOCKET_IFNAME here. Give it an address on a subnet \
                    that every node is on, or unset it.";
    let Some(bootstrap) = InterfaceDiscovery::find_nccl_bootstrap(config) else {
        return match config.resolve_root_address() {
            Some(root_address) => Finding::new_failure(
                "bootstrap",
                format!("NCCL finds no interface on the subnet of {root_address}"),
            )
            .with_fix(root_fix),
            None => Finding::new_failure("bootstrap", "NCCL finds no interface")
                .with_fix(build_advice(config, usable_interfaces)),
        };
    };
    let evidence = format!("NCCL itself selects {} {}", bootstrap.name, bootstrap.address());
    let has_usable_class =
        usable_interfaces.iter().any(|interface| bootstrap.class <= interface.class);
    if bootstrap.class != InterfaceClass::Loopback && has_usable_class {
        return Finding::new_ok("bootstrap", evidence);
    }
    Finding::new_warning(
        "bootstrap",
        format!("{evidence}, so jobs on several nodes can hang as they start"),
    )
    .with_fix(if config.resolve_root_address().is_some() {
        root_fix.into()
    } else {
        build_advice(config, usable_interfaces)
    })
}

/// Returns how to put both NCCL and the plugin on a routable address. Settings are advised only if
/// NCCL's rules, applied to them, give such an address.
fn build_advice(config: &InterfaceConfig, usable_interfaces: &[Interface]) -> String {
    let family = config.family;
    let candidates = [
        usable_interfaces.to_vec(),
        InterfaceDiscovery::discover_interfaces(
            &config.with_selection(DeviceFilter::default(), family),
        )
        .usable_interfaces,
        InterfaceDiscovery::discover_interfaces(
            &config.with_selection(DeviceFilter::default(), None),
        )
        .usable_interfaces,
    ];
    let Some(routable_interfaces) =
        candidates.iter().find(|interfaces| interfaces.first().is_some_and(is_routable))
    else {
        return "For jobs on several nodes, give an interface a routable address.".into();
    };
    let names = routable_interfaces
        .iter()
        .filter(|interface| is_routable(interface))
        .map(Interface::device_name);
    let filter = DeviceFilter::from_exact_names(names.unique());
    let filter_text = filter.text();
    let selects_routable_interface = |family: &Option<AddressFamily>| {
        InterfaceDiscovery::find_nccl_socket(&config.with_selection(filter.clone(), *family))
            .as_ref()
            .is_some_and(is_routable)
    };
    match [family, Some(AddressFamily::V4), Some(AddressFamily::V6)]
        .into_iter()
        .find(selects_routable_interface)
    {
        Some(family) => format!("Set NCCL_SOCKET_IFNAME={filter_text}{}", describe_family(family)),
        None => advise_second_address(config, &routable_interfaces[0]),
    }
}

/// Returns the assignment to advise, if `family` is not the current `NCCL_SOCKET_FAMILY`.
fn describe_family(family: Option<AddressFamily>) -> &'static str {
    match family {
        _ if family == get_settings().socket_family => "",
        Some(AddressFamily::V6) => " NCCL_SOCKET_FAMILY=AF_INET6",
        _ => " NCCL_SOCKET_FAMILY=AF_INET",
    }
}

/// For an address that is not its interface's first, such as a /32 on `lo`. No setting makes NCCL
/// use it, until it is the first under some other name.
fn advise_second_address(config: &InterfaceConfig, routable_interface: &Interface) -> String {
    let (addresses, address) =
        (InterfaceDiscovery::list_addresses(None), routable_interface.address());
    let has_ipv4 = |name| {
        addresses.iter().any(|interface| interface.name == name && interface.address().is_ipv4())
    };
    let uplinks = addresses.iter().filter(|interface| interface.class == InterfaceClass::LinkLocal);
    let uplink = uplinks.map(Interface::device_name).min_by_key(|name| has_ipv4(*name));
    let (command, value) = match uplink {
        Some(name) if !has_ipv4(name) => {
            (format!("ip address add {address}/32 dev {name}"), format!("={name}"))
        }
        // A label has a colon, so NCCL_SOCKET_IFNAME can select it only by excluding the rest.
        Some(name) => (
            format!("ip address add {address}/32 dev {name} label {name}:n"),
            format!("^={}", addresses.iter().map(|interface| &interface.name).unique().join(",")),
        ),
        None => (
            format!("ip link add nccl0 up type dummy && ip address add {address}/32 dev nccl0"),
            "=nccl0".into(),
        ),
    };
    let family = config.family.map(|_| AddressFamily::V4);
    format!(
        "NCCL uses only an interface's first address, never {address} on {}. As root, run \
         `{command}`, and likewise on each node. Set NCCL_SOCKET_IFNAME={value}{}",
        routable_interface.name,
        describe_family(family)
    )
}

/// Reports the faults that a job would warn about.
fn check_egress(usable_interfaces: &[Interface], report: &mut Report) {
    let subnets = usable_interfaces.iter().into_group_map_by(|interface| interface.subnet.trunc());
    for (subnet, interfaces) in subnets.into_iter().sorted_by_key(|(subnet, _)| *subnet) {
        let (arp_check_name, routing_check_name) =
            (format!("ARP on {subnet}"), format!("routing on {subnet}"));
        let faults = interfaces.iter().flat_map(|interface| interface.find_egress_faults());
        let faults = faults.dedup().collect_vec();
        for fault in &faults {
            let check_name = if matches!(fault, EgressFault::ArpFlux(_)) {
                &arp_check_name
            } else {
                &routing_check_name
            };
            report
                .add_finding(Finding::new_warning(check_name, fault).with_fix(fault.get_remedy()));
        }
        let is_shared =
            interfaces.iter().any(|interface| interface.subnet_sharing != SubnetSharing::Exclusive);
        if is_shared && faults.is_empty() {
            report.add_finding(Finding::new_ok(
                arp_check_name,
                "each interface answers only for itself",
            ));
            report.add_finding(Finding::new_ok(
                routing_check_name,
                "each interface carries its own TCP traffic",
            ));
        }
    }
}
