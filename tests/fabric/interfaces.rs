//! IP interface selection, and confinement of payload to the selected interfaces.

use mock_verbs::Gid;
use rustnet_host::NetContext;
use rustnet_test::{Host, TestCase};

use crate::namespaces::{InterfaceSpec, Network, read_tx_bytes, run_shell};
use crate::pair::*;

const MIB: usize = 1 << 20;
const ETH0: InterfaceSpec = ("eth0", 0, "198.18.0.#/24");
const THREE_SUBNETS: &[InterfaceSpec] =
    &[ETH0, ("eth1", 1, "198.18.1.#/24"), ("eth2", 2, "198.18.2.#/24")];
const ONE_SUBNET: &[InterfaceSpec] =
    &[("eth1", 0, "198.18.0.#1/24"), ("eth2", 0, "198.18.0.#2/24")];

pub fn list_cases() -> Vec<TestCase> {
    [list_selection_cases(), list_payload_cases(), list_failure_cases(), vec![create_prefix_case()]]
        .into_iter()
        .flatten()
        .collect()
}

/// Expects `interface` to be the only device, and a connection through it to `peer_address`.
fn expect_interface(
    name: &str,
    network: Network,
    interface: &'static str,
    peer_address: &'static str,
) -> TestCase {
    network.create_case(name, move |host| {
        let net = init_plugin(host);
        assert_eq!(list_device_names(&net), [interface]);
        connect_and_transfer_message(&net, 0, host.peer(), host.index() == 0);
        assert_logged(&["connected to node", &format!(" to {peer_address}")]);
    })
}

fn list_selection_cases() -> Vec<TestCase> {
    let build_docker_network = || Network::new(&[("docker0", 9, "172.17.0.1/16"), ETH0]);
    let container_network = Network::new(&[
        ("veth12ab", 8, "fe80::7/64"),
        ("br-34cd", 9, "172.18.0.1/16"),
        ("ens5", 0, "198.18.0.#/24"),
    ]);
    let ipv6_network =
        Network::new(&[("ip6tnl0", 9, "fe80::9/64"), ("veth0", 0, "2001:db8::#/64")]);
    let bridged_network = Network::new(&[("eth0", 0, ""), ("cni0", 9, "10.244.#.1/24")])
        .with_script(
            "ip link add name br-ex up type bridge; ip link set eth0 master br-ex
         ip address add 198.18.0.$n/24 dev br-ex; ip route add default via 198.18.0.254
         until grep -q up /sys/class/net/br-ex/operstate; do sleep 0.05; done",
        );
    let overlay_network = Network::new(&[ETH0]).with_script(
        "ip link add name flannel.1 up type vxlan id 1 dstport 8472 || exit 77
         ip address add 10.244.$n.0/32 dev flannel.1",
    );
    let build_dual_stack_network =
        || Network::new(&[ETH0]).with_script("ip address add 2001:db8::$n/64 dev eth0 nodad");
    let comm_id_network = Network::new(THREE_SUBNETS).set("NCCL_COMM_ID", "198.18.2.1:29500");
    vec![
        expect_interface("docker_bridge_is_skipped", build_docker_network(), "eth0", "198.18.0.2"),
        expect_interface(
            "exclusion_does_not_select_loopback",
            build_docker_network().set("NCCL_SOCKET_IFNAME", "^docker0"),
            "eth0",
            "198.18.0.2",
        ),
        expect_interface(
            "loopback_in_list_is_skipped",
            build_docker_network().set("NCCL_SOCKET_IFNAME", "lo,eth"),
            "eth0",
            "198.18.0.2",
        ),
        expect_interface(
            "container_interfaces_are_skipped",
            container_network,
            "ens5",
            "198.18.0.2",
        ),
        expect_interface("overlay_interface_is_skipped", overlay_network, "eth0", "198.18.0.2"),
        expect_interface(
            "address_scope_takes_precedence_over_interface_name",
            ipv6_network,
            "veth0",
            "2001:db8::2",
        ),
        expect_interface(
            "bridge_with_default_route_is_selected",
            bridged_network,
            "br-ex",
            "198.18.0.2",
        ),
        expect_interface(
            "link_local_address_is_fallback",
            Network::new(&[("eth0", 0, "fe80::#/64")]),
            "eth0",
            "fe80::2",
        ),
        expect_interface("ipv4_is_preferred", build_dual_stack_network(), "eth0", "198.18.0.2"),
        expect_interface(
            "socket_family_selects_ipv6",
            build_dual_stack_network().set("NCCL_SOCKET_FAMILY", "AF_INET6"),
            "eth0",
            "2001:db8::2",
        ),
        expect_interface("comm_id_subnet_is_preferred", comm_id_network, "eth2", "198.18.2.2"),
        Network::new(THREE_SUBNETS).set("NCCL_SOCKET_IFNAME", "^eth0,^eth1").create_case(
            "repeated_prefix_operator_warns",
            |host| {
                assert_eq!(list_device_names(&init_plugin(host)), ["eth1", "eth2"]);
                assert_logged(&["You probably mean NCCL_SOCKET_IFNAME=^eth0,eth1"]);
            },
        ),
    ]
}

/// Opens a connection in each direction on each of `devices`, and transfers data on all. Returns
/// the interfaces that sent payload.
fn find_payload_interfaces(
    host: &Host,
    net: &NetContext,
    devices: &[i32],
    interfaces: &[InterfaceSpec],
) -> Vec<&'static str> {
    let directions = devices
        .iter()
        .flat_map(|device| [0, 1].map(|sender_index| (*device, host.index() == sender_index)));
    let comms = Vec::from_iter(
        directions.map(|(device, is_sender)| open_comm(net, device, host.peer(), is_sender)),
    );
    // Data streams are connected for the first large message, and used by later ones.
    for seed in 0..6 {
        comms
            .iter()
            .for_each(|comm| comm.transfer_and_verify_message(comm.allocate_region(MIB, 0), seed));
    }
    host.peer().wait_at_barrier("transferred");
    interfaces
        .iter()
        .map(|interface| interface.0)
        .filter(|name| read_tx_bytes(name) > MIB / 4)
        .collect()
}

fn list_payload_cases() -> Vec<TestCase> {
    let build_three_subnet_network = || {
        Network::new(THREE_SUBNETS)
            .set("NCCL_SOCKET_NTHREADS", 2)
            .with_script("ip route add default dev eth0")
    };
    // The settings that the ARP warning recommends.
    let strict_arp_script =
        "cd /proc/sys/net/ipv4/conf/all; echo 1 >arp_ignore; echo 2 | tee arp_announce >rp_filter";
    const ONE_IPV6_SUBNET: &[InterfaceSpec] =
        &[("eth1", 0, "2001:db8::#1/64"), ("eth2", 0, "2001:db8::#2/64")];
    let expect_payload_interfaces =
        |name, network: Network, devices: &'static [i32], expected_interfaces: &'static [&str]| {
            let interfaces = network.interfaces;
            network.create_case(name, move |host| {
                assert_eq!(
                    find_payload_interfaces(host, &init_plugin(host), devices, interfaces),
                    expected_interfaces
                )
            })
        };
    vec![
        expect_payload_interfaces(
            "device_sends_on_its_interface",
            build_three_subnet_network(),
            &[2],
            &["eth2"],
        ),
        expect_payload_interfaces(
            "payload_uses_only_named_interfaces",
            build_three_subnet_network().set("NCCL_SOCKET_IFNAME", "eth1,eth2"),
            &[0, 1],
            &["eth1", "eth2"],
        ),
        expect_payload_interfaces(
            "payload_avoids_excluded_interfaces",
            build_three_subnet_network().set("NCCL_SOCKET_IFNAME", "^eth0,eth2"),
            &[0],
            &["eth1"],
        ),
        expect_payload_interfaces(
            "one_subnet_uses_both_ports",
            Network::new(ONE_SUBNET).with_script(strict_arp_script),
            &[0, 1],
            &["eth1", "eth2"],
        ),
        expect_payload_interfaces(
            "one_subnet_uses_only_named_interface",
            Network::new(ONE_SUBNET)
                .with_script(strict_arp_script)
                .set("NCCL_SOCKET_IFNAME", "eth2"),
            &[0],
            &["eth2"],
        ),
        expect_payload_interfaces(
            "one_ipv6_subnet_uses_both_ports",
            Network::new(ONE_IPV6_SUBNET).with_script(
                "for port in 1 2; do ip address add fe80::$n$port/64 dev eth$port nodad; done",
            ),
            &[0, 1],
            &["eth1", "eth2"],
        ),
        // With default ARP settings, a socket bound to its device would be reset.
        Network::new(ONE_SUBNET).create_case(
            "one_subnet_with_default_arp_connects_and_warns",
            |host| {
                assert!(
                    !find_payload_interfaces(host, &init_plugin(host), &[0, 1], ONE_SUBNET)
                        .is_empty()
                );
                assert_eq!(count_log_lines(&["198.18.0.0/24", "arp_ignore=1"]), 1);
            },
        ),
        build_three_subnet_network().create_case(
            "virtual_interfaces_are_not_fused_by_default",
            |host| {
                let error = init_plugin(host).make_vdevice(&[0, 1, 2]).unwrap_err();
                assert_eq!(error.status, rustnet_host::Status::InvalidArgument);
            },
        ),
        build_three_subnet_network().set("NCCL_NET_FORCE_MERGE", "eth1,eth2").create_case(
            "fused_device_uses_each_member",
            |host| {
                let net = init_plugin(host);
                assert_eq!(
                    find_payload_interfaces(
                        host,
                        &net,
                        &[net.make_vdevice(&[1, 2]).unwrap()],
                        THREE_SUBNETS
                    ),
                    ["eth1", "eth2"]
                );
            },
        ),
        build_three_subnet_network().create_case(
            "different_devices_connect_on_common_subnet",
            |host| {
                connect_and_transfer_message(
                    &init_plugin(host),
                    1 + host.index() as i32,
                    host.peer(),
                    host.index() == 0,
                );
                assert_logged(&["connected to", "198.18.2.1 to 198.18.2.2"]);
            },
        ),
    ]
}

fn list_failure_cases() -> Vec<TestCase> {
    // Each host's packets to the other's eth0 address are dropped, as by a firewall.
    let drop_script = "ip neighbour add 198.18.0.$((3 - n)) lladdr 02:00:00:00:00:99 dev eth0";
    let build_firewalled_network = |interfaces| {
        Network::new(interfaces).with_script(drop_script).set("NCCL_RUSTNET_PEER_TIMEOUT", 3)
    };
    vec![
        build_firewalled_network(THREE_SUBNETS).create_case(
            "unreachable_network_is_tried_once",
            |host| {
                let net = init_plugin(host);
                (0..3).for_each(|_| {
                    connect_and_transfer_message(&net, 0, host.peer(), host.index() == 0)
                });
                assert_eq!(count_log_lines(&["connected to", "198.18.1.1 to 198.18.1.2"]), 3);
                if host.index() == 0 {
                    assert_logged(&["198.18.0.2", "from eth0: timed out", "NCCL_SOCKET_IFNAME"]);
                    let tx_packets =
                        std::fs::read_to_string("/sys/class/net/eth0/statistics/tx_packets")
                            .unwrap();
                    assert!(
                        tx_packets.trim().parse::<u32>().unwrap() < 10,
                        "{tx_packets} packets sent on the unreachable network"
                    );
                }
            },
        ),
        build_firewalled_network(&[ETH0]).set("NCCL_SOCKET_RETRY_CNT", 0).create_case(
            "connect_timeout_suggests_firewall",
            |host| {
                assert_connect_fails(
                    host,
                    &["from node1 to node2", "198.18.0.2:", "from eth0: timed out", "firewall"],
                );
            },
        ),
        Network::new(&[ETH0]).set("NCCL_SOCKET_IFNAME", "lo").create_case(
            "loopback_is_not_used_for_remote_host",
            |host| {
                assert_connect_fails(host, &["node2 is another host", "NCCL_SOCKET_IFNAME"]);
                assert_eq!(read_tx_bytes("lo"), 0);
            },
        ),
    ]
}

/// Four ports are in one /24, and only the /30 of node1's port 1 and node2's port 3 is connected.
fn create_prefix_case() -> TestCase {
    const LAST_OCTETS: [[u8; 4]; 2] = [[1, 5, 9, 13], [17, 21, 25, 6]];
    let network = Network::new(&[("eth0", 0, "198.19.0.#/24")]);
    let env = create_env((0..4).map(|rail_index| make_roce_hca(0, rail_index)))
        .unset("NCCL_SOCKET_IFNAME");
    Network { env, ..network }.create_case("ports_are_paired_by_prefix_length", |host| {
        for (rail_index, last_octet) in LAST_OCTETS[host.index()].into_iter().enumerate() {
            run_shell(&format!("ip address add 198.18.0.{last_octet}/30 dev eth0"));
            host.open_mock_nics().modify_device(&format!("mlx5_{rail_index}"), |nic| {
                nic.ports[0].gids = [(0, Gid::new_v2(&format!("198.18.0.{last_octet}")))].into();
                nic.ports[0].network = (last_octet / 4).into();
            });
        }
        connect_and_transfer_message(&init_plugin(host), 0, host.peer(), host.index() == 0);
        assert_logged(&["connected to", "198.18.0.5 v2", "198.18.0.6 v2"]);
        let failure_counts = host
            .open_mock_nics()
            .collect_report()
            .devices
            .into_values()
            .map(|nic| nic.failed_completion_count);
        assert!(
            failure_counts.sum::<u64>() <= 1,
            "only the pair that NCCL requested may fail its probe"
        );
    })
}

fn assert_connect_fails(host: &Host, substrings: &[&str]) {
    let net = init_plugin(host);
    if host.index() == 0 {
        assert_contains(&expect_connect_error(&net, 0, host.peer(), true).reason, substrings);
        return host.peer().wait_at_barrier("refused");
    }
    let (listener, handle) = net.listen(0).unwrap();
    host.peer().send_value(&handle);
    host.peer().wait_at_barrier("refused");
    assert_eq!(net.accept(listener).unwrap(), None);
}
