//! TCP between off-link hosts uses the egress interface that NCCL selected, if routing allows it.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use rustnet_test::{Host, TestCase, wait_until};
use serde_json::Value;

use crate::namespaces::{InterfaceSpec, Network, run_shell};
use crate::pair::*;

const MIB: usize = 1 << 20;
const IPV4_INTERFACES: &[InterfaceSpec] =
    &[("eth0", 0, "198.18.#0.1/24"), ("eth1", 1, "198.18.#1.1/24")];
const IPV6_INTERFACES: &[InterfaceSpec] =
    &[("eth0", 0, "2001:db8:#0::1/64"), ("eth1", 1, "2001:db8:#1::1/64")];
const UNNUMBERED_INTERFACES: &[InterfaceSpec] =
    &[("eth0", 0, "fe80::#/64"), ("eth1", 1, "fe80::#/64")];

/// Makes the switch a router, with a gateway address on each subnet.
const ROUTER_SCRIPT: &str =
    "cd /proc/sys/net; echo 1 | tee ipv4/ip_forward >ipv6/conf/all/forwarding
    echo 0 | tee ipv4/conf/*/rp_filter ipv4/conf/*/send_redirects >/dev/null
    for lan in 0 1; do
        ip address add fe80::fe/64 dev lan$lan nodad
        for n in 1 2; do
            ip address add 198.18.$n$lan.254/24 dev lan$lan
            ip address add 2001:db8:$n$lan::fe/64 dev lan$lan nodad
        done
    done
    for n in 1 2; do ip route add 198.19.0.$n via inet6 fe80::$n dev lan1; done";

/// Prefixes a node's script with IPv4 default routes, of which eth0's has the lower metric.
macro_rules! with_default_routes {
    ($script:literal) => {
        concat!(
            "echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null
             for i in 0 1; do ip route add default via 198.18.$n$i.254 metric 1$i; done\n",
            $script
        )
    };
}

fn build_network(interfaces: &'static [InterfaceSpec], script: &'static str) -> Network {
    let network = Network { switch_script: ROUTER_SCRIPT, ..Network::new(interfaces) };
    network.with_script(script).set("NCCL_SOCKET_NTHREADS", 2)
}

fn read_counter(interface: &str, name: &str) -> usize {
    let path = format!("/sys/class/net/{interface}/statistics/{name}");
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Returns the interfaces to which `rustnet top` attributes this process's payload in `direction`.
fn get_reported_interfaces(direction: &str) -> Option<BTreeSet<String>> {
    thread::sleep(Duration::from_millis(200));
    let output = Command::new(env!("CARGO_BIN_EXE_rustnet")).args(["top", "--json"]).output();
    let report: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    let snapshot =
        report["processes"].as_array()?.iter().find(|entry| entry["pid"] == process::id())?;
    let links = snapshot["links"].as_array()?.iter();
    let links = links.filter(|link| link["direction"] == direction && link["bytes"] != 0);
    let names = links.flat_map(|link| link["nics"].as_array().unwrap());
    Some(BTreeSet::from_iter(names.map(|name| name.as_str().unwrap().into())))
        .filter(|names| !names.is_empty())
}

/// Sends 6 MiB each way on `device`. Asserts that this host's payload leaves by
/// `expected_interface` alone, and that `top` agrees. Returns how many packets the other interface
/// sent meanwhile.
fn assert_egress(host: &Host, device: i32, expected_interface: &str) -> usize {
    let (net, other_interface) =
        (init_plugin(host), if expected_interface == "eth0" { "eth1" } else { "eth0" });
    let comms = [0, 1]
        .map(|sender_index| open_comm(&net, device, host.peer(), host.index() == sender_index));
    let packet_count = read_counter(other_interface, "tx_packets");
    for seed in 0..6 {
        comms
            .iter()
            .for_each(|comm| comm.transfer_and_verify_message(comm.allocate_region(MIB, 0), seed));
    }
    host.peer().wait_at_barrier("transferred");
    let packet_count = read_counter(other_interface, "tx_packets") - packet_count;
    assert!(
        read_counter(expected_interface, "tx_bytes") > 6 * MIB,
        "{expected_interface} did not carry the payload"
    );
    assert!(
        read_counter(other_interface, "tx_bytes") < MIB / 4,
        "{other_interface} carried payload"
    );
    let ingress_interface =
        ["eth0", "eth1"].into_iter().find(|name| read_counter(name, "rx_bytes") > MIB);
    for (direction, interface) in
        [("send", expected_interface), ("receive", ingress_interface.unwrap())]
    {
        let reported_interfaces = wait_until("a snapshot", || get_reported_interfaces(direction));
        assert_eq!(Vec::from_iter(reported_interfaces), [interface], "top's {direction} interface");
    }
    host.peer().wait_at_barrier("checked");
    packet_count
}

/// Makes `SO_BINDTODEVICE` fail with `EPERM`, as it does without `CAP_NET_RAW` before Linux 5.7.
fn forbid_device_binding() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    let create_instruction = |code: u32, jump_if_false, operand| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: jump_if_false,
        k: operand,
    };
    // Offsets in `seccomp_data`: 0 is the system call's number, and 32 its third argument.
    let mut filter = [
        create_instruction(BPF_LD | BPF_ABS, 0, 0),
        create_instruction(BPF_JMP | BPF_JEQ, 3, libc::SYS_setsockopt as u32),
        create_instruction(BPF_LD | BPF_ABS, 0, 32),
        create_instruction(BPF_JMP | BPF_JEQ, 1, libc::SO_BINDTODEVICE as u32),
        create_instruction(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        create_instruction(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: `program` points to `filter`, and the kernel copies both during the call.
    let return_code =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(return_code, 0);
}

pub fn list_cases() -> Vec<TestCase> {
    [build_binding_cases(), build_fallback_cases(), build_node_address_cases()]
        .into_iter()
        .flatten()
        .collect()
}

fn build_binding_cases() -> Vec<TestCase> {
    // The other interface must not carry the ACKs either.
    let expect_egress = |name: &str, network: Network, device, expected_interface| {
        network.create_case(&format!("egress_{name}"), move |host| {
            assert!(assert_egress(host, device, expected_interface) < 15);
            assert_eq!(count_log_lines(&["after trying"]) + count_log_lines(&["leaves by"]), 0);
        })
    };
    let build_two_route_network = || build_network(IPV4_INTERFACES, with_default_routes!(""));
    let ipv6_script = "for i in 0 1; do ip address add fe80::$n/64 dev eth$i nodad
                ip route add default via 2001:db8:$n$i::fe metric 1$i; done";
    let multipath_script = with_default_routes!(
        "ip route add default nexthop via 198.18.${n}0.254 nexthop via 198.18.${n}1.254 || exit 77
         echo 1 | tee /proc/sys/net/ipv4/fib_multipath_hash_policy >/dev/null"
    );
    let source_rules_script = with_default_routes!(
        "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
         ip route add default via 198.18.${n}1.254 table 101
         ip rule add from 198.18.${n}1.1 table 101"
    );
    let single_homed_script = with_default_routes!("[ $n = 2 ] || ip address flush dev eth0");
    vec![
        expect_egress("uses_first_default_route", build_two_route_network(), 0, "eth0"),
        expect_egress("uses_second_default_route", build_two_route_network(), 1, "eth1"),
        expect_egress(
            "uses_named_interface",
            build_two_route_network().set("NCCL_SOCKET_IFNAME", "eth1"),
            0,
            "eth1",
        ),
        expect_egress("is_bound_over_ipv6", build_network(IPV6_INTERFACES, ipv6_script), 1, "eth1"),
        expect_egress(
            "is_bound_with_multipath_route",
            build_network(IPV4_INTERFACES, multipath_script),
            1,
            "eth1",
        ),
        expect_egress(
            "is_bound_with_source_rules",
            build_network(IPV4_INTERFACES, source_rules_script),
            1,
            "eth1",
        ),
        expect_egress(
            "is_bound_to_single_homed_peer",
            build_network(IPV4_INTERFACES, single_homed_script).set("NCCL_SOCKET_IFNAME", "eth1"),
            0,
            "eth1",
        ),
    ]
}

/// In each case, NCCL's unbound socket connects, and a socket bound to eth1 does not.
fn build_fallback_cases() -> Vec<TestCase> {
    // Only node1 has the fault, and sends by eth0.
    let expect_fallback = |name: &str, script, warning: &'static str| {
        let network = build_network(IPV4_INTERFACES, script).set("NCCL_SOCKET_IFNAME", "eth1");
        network.create_case(&format!("egress_{name}"), move |host| {
            assert_egress(host, 0, ["eth0", "eth1"][host.index()]);
            assert!(
                host.index() == 1 || count_log_lines(&[warning]) > 0,
                "no log record contains {warning:?}"
            );
        })
    };
    let unreachable_gateway_script = with_default_routes!(
        "[ $n = 2 ] || ip neighbour add 198.18.11.254 lladdr 02:00:00:00:00:99 dev eth1"
    );
    let no_route_script = with_default_routes!("[ $n = 2 ] || ip route delete default dev eth1");
    let strict_filter_script =
        with_default_routes!("[ $n = 2 ] || echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter");
    let build_two_route_network = || build_network(IPV4_INTERFACES, with_default_routes!(""));
    vec![
        expect_fallback(
            "falls_back_with_unreachable_gateway",
            unreachable_gateway_script,
            "Routing now chooses the interfaces",
        ),
        expect_fallback("falls_back_without_route", no_route_script, "eth1 has no route to a peer"),
        build_network(IPV4_INTERFACES, strict_filter_script).create_case(
            "egress_falls_back_with_strict_rp_filter",
            |host| {
                let (net, start_time) = (init_plugin(host), Instant::now());
                connect_and_transfer_message(&net, 1, host.peer(), host.index() == 0);
                if host.index() == 0 {
                    assert!(start_time.elapsed() < Duration::from_secs(8), "an attempt timed out");
                    assert_logged(&["connected to", "198.18.10.1 to 198.18.21.1"]);
                    assert_logged(&["eth1 has no source rule", "rp_filter=1", "from 198.18.11.1"]);
                    assert_eq!(count_log_lines(&["after trying"]), 0);
                }
            },
        ),
        build_two_route_network().create_case("egress_falls_back_without_cap_net_raw", |host| {
            forbid_device_binding();
            assert_egress(host, 1, "eth0");
            assert_logged(&["eth1 (device-bound): Operation not permitted"]);
        }),
        // A VRF's address is unavailable to other processes in the same way.
        build_two_route_network().create_case(
            "egress_falls_back_with_unavailable_address",
            |host| {
                init_plugin(host);
                run_shell("ip address flush dev eth1");
                assert_egress(host, 1, "eth0");
                assert_logged(&["cannot listen on eth1"]);
            },
        ),
    ]
}

fn build_node_address_cases() -> Vec<TestCase> {
    let build_routed_network = || {
        let script = "echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null
                      ip address add 198.19.0.$n/32 dev lo
                      ip route add 0.0.0.0/0 via inet6 fe80::fe dev eth0 || exit 77";
        build_network(UNNUMBERED_INTERFACES, script)
    };
    let expect_path =
        |name, network: Network, expected_interfaces: &'static [&str], path: &'static str| {
            network.create_case(name, move |host| {
                let net = init_plugin(host);
                assert_eq!(list_device_names(&net), expected_interfaces);
                connect_and_transfer_message(&net, 0, host.peer(), host.index() == 0);
                assert_logged(&["connected to", path]);
            })
        };
    // In these, packets leave by eth0 and arrive on eth1.
    vec![
        build_routed_network().create_case("node_address_on_lo_is_used", |host| {
            assert_egress(host, 0, "eth0");
            assert_logged(&["connected to", "198.19.0.1 to 198.19.0.2"]);
        }),
        build_routed_network().set("NCCL_SOCKET_IFNAME", "=eth1").create_case("node_address_on_uplink_is_used", |host| {
            run_shell(&format!("ip address add 198.19.0.{}/32 dev eth1", host.index() + 1));
            assert_egress(host, 0, "eth0");
            assert_eq!(count_log_lines(&["after trying"]) + count_log_lines(&["leaves by"]), 0);
        }),
        expect_path(
            "labeled_node_address_is_used",
            Network::new(&[("eth0", 0, "fe80::#/64")])
                .with_script(
                    "ip address add 198.19.0.$n/32 dev lo label lo:n; ip route add default dev eth0",
                )
                .set("NCCL_SOCKET_IFNAME", "^=lo,eth0"),
            &["lo:n"],
            "198.19.0.1 to 198.19.0.2",
        ),
        expect_path(
            "unrouted_node_address_falls_back_to_nccl_selection",
            Network::new(UNNUMBERED_INTERFACES).with_script("ip address add 198.19.0.$n/32 dev lo"),
            &["lo"],
            "fe80::1 to fe80::2",
        ),
        expect_path(
            "virtual_ip_on_lo_is_not_a_device",
            Network::new(&[("eth0", 0, "198.18.0.#/24")])
                .with_script("ip address add 198.19.0.100/32 dev lo"),
            &["eth0"],
            "198.18.0.1 to 198.18.0.2",
        ),
    ]
}
