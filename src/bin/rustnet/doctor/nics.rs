//! The RDMA ports that the plugin would use, and those that it would not.

use rustnet::config::get_settings;
use rustnet::ib::config::IbConfig;
use rustnet::ib::discovery::PortDiscovery;
use rustnet::ib::excluded_port::ExcludedPort;
use rustnet::ib::port::IbPort;
use rustnet::sys::rlimit;
use rustnet::wire::address::{LinkLayer, PortInfo, mtu_to_bytes};

use super::report::{Finding, Report};
use super::sysroot::Sysroot;

const MAX_MTU_BYTES: usize = 4096;

/// Adds a finding for each port, and one for `--expect-nics` if `expected_nic_count` is given.
pub fn run_checks(sysroot: &Sysroot, expected_nic_count: Option<usize>, report: &mut Report) {
    rlimit::raise_memlock();
    let discovery = PortDiscovery::discover_ports(&IbConfig::from_settings(get_settings()));
    for port in &discovery.usable_ports {
        report.add_finding(match port.query_port_info() {
            Ok(port_info) => check_usable_port(port, &port_info),
            Err(error) => check_excluded_port(&ExcludedPort::from_port(port, error)),
        });
        for warning in port.address_warnings() {
            report.add_finding(Finding::new_warning(port, warning).with_fix(warning.get_remedy()));
        }
    }
    for excluded_port in &discovery.excluded_ports {
        report.add_finding(check_excluded_port(excluded_port));
    }
    for warning in &discovery.warnings {
        report.add_finding(
            Finding::new_warning("NCCL_IB_HCA", warning).with_fix(warning.get_remedy()),
        );
    }
    if discovery.usable_ports.is_empty() {
        report.add_finding(check_tcp_fallback(sysroot, &discovery));
    }
    if let Some(expected_nic_count) = expected_nic_count {
        let evidence =
            format!("{} usable, and {expected_nic_count} expected", discovery.usable_ports.len());
        report.add_finding(if discovery.usable_ports.len() >= expected_nic_count {
            Finding::new_ok("count", evidence)
        } else {
            Finding::new_failure("count", evidence)
                .with_fix("See the findings of the excluded ports, or else `lspci`.")
        });
    }
}

fn check_usable_port(port: &IbPort, port_info: &PortInfo) -> Finding {
    let address = match port_info.link_layer {
        LinkLayer::InfiniBand => format!("LID {}", port_info.lid),
        LinkLayer::Roce => port_info.gids[0].to_string(),
    };
    let (speed_gbps, mtu_bytes) =
        (f64::from(port.speed_mbps) / 1000.0, mtu_to_bytes(port_info.mtu));
    let evidence =
        format!("{}, {speed_gbps} Gb/s, MTU {mtu_bytes}, {address}", port_info.link_layer);
    let gid = port_info.gids[0];
    let fix = if port_info.link_layer == LinkLayer::Roce
        && (gid.roce_version < 2 || gid.is_link_local())
    {
        "This GID does not cross a router. Give the port's interface an IP address, and unset NCCL_IB_GID_INDEX."
    } else if mtu_bytes < MAX_MTU_BYTES {
        "An MTU under 4096 costs bandwidth. Raise it on the switches and on every host: RoCE needs 4200 on the interface."
    } else {
        return Finding::new_ok(port, evidence);
    };
    Finding::new_warning(port, evidence).with_fix(fix)
}

fn check_excluded_port(excluded_port: &ExcludedPort) -> Finding {
    const DEFAULT_REMEDY: &str =
        "If jobs should use it, correct that. If not, exclude it with NCCL_IB_HCA.";
    let evidence = format!("excluded: {}", excluded_port.describe_problem());
    if get_settings().ib_hca.allows_device(&excluded_port.device_name, excluded_port.port_num) {
        Finding::new_warning(excluded_port, evidence)
            .with_fix(excluded_port.rejection.get_remedy().unwrap_or(DEFAULT_REMEDY))
    } else {
        Finding::new_ok(excluded_port, evidence)
    }
}

fn check_tcp_fallback(sysroot: &Sysroot, discovery: &PortDiscovery) -> Finding {
    const DEFAULT_REMEDY: &str = "Install libibverbs1 and ibverbs-providers, and give a container \
                                  `--device /dev/infiniband`.";
    let (cause, fix) = match &discovery.list_error {
        Some(error) => (error.to_string(), error.get_remedy().unwrap_or(DEFAULT_REMEDY)),
        None => ("every port was excluded".into(), "See each port's finding."),
    };
    if get_settings().require_rdma {
        return Finding::new_failure(
            "RDMA",
            format!("NCCL_RUSTNET_REQUIRE_RDMA is set, but {cause}"),
        )
        .with_fix(fix);
    }
    let evidence = format!("jobs will use TCP: {cause}");
    match sysroot.list_rdma_devices() {
        _ if get_settings().ib_disable => Finding::new_ok("RDMA", evidence),
        _ if discovery.has_enabled_hardware() => {
            Finding::new_warning("RDMA", evidence).with_fix(fix)
        }
        Ok(_) => Finding::new_ok("RDMA", format!("the kernel has no RDMA device, so {evidence}")),
        Err(error) => Finding::new_unknown("RDMA", format!("{evidence}; {error}")),
    }
}
