//! Two hosts in separate namespaces, whose Ethernet links pass through a router that injects
//! faults.
//!
//! On link `L`, host `H` has the interface `ethL` with the address 10.80.`L`.`H+1`/24. The router
//! answers ARP for the other host, so each link looks like one LAN. Everything is inside a new user
//! namespace, which has no external connectivity.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::{panic, process, thread};

use itertools::Itertools;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use rustnet_test::Host;

use crate::fault_injection::{RECEIVER, SENDER};
use crate::namespaces::{
    enter_network_namespace, enter_node_namespaces, join_user_namespace, run_shell,
    wait_for_sysfs_value,
};

pub const LINK_MTU_BYTES: usize = 9000;
/// The largest IP packet that [`NetworkFault::MtuBlackHole`] passes.
const BLACK_HOLE_MTU_BYTES: usize = 1450;
/// A veth accepts packets that exceed its MTU by the size of a VLAN tag.
const VLAN_TAG_BYTES: usize = 4;

/// A host index and a link index.
pub type Interface = (usize, usize);

#[derive(Clone, Copy, Debug)]
pub enum NetworkFault {
    /// The interface loses its carrier, as when its cable is pulled. Its routes remain.
    CarrierLoss(Interface),
    /// The interface is administratively down, which removes its routes.
    InterfaceDown(Interface),
    /// The link with this index drops every packet and answers no ARP request, with no event.
    LinkLoss(usize),
    /// `LinkLoss` on every link.
    Outage,
    /// The router drops both directions of the TCP connection between these two ports.
    FlowLoss([u16; 2]),
    /// The router drops every TCP connection except the one between these two ports.
    OtherFlowsLoss([u16; 2]),
    /// The router answers every TCP packet with ICMP "administratively prohibited".
    IcmpReject,
    /// The router drops every packet over 1450 bytes, with no ICMP.
    MtuBlackHole,
}

struct Network {
    link_count: usize,
    router_namespace: File,
    /// Open in both processes, so that a host's kernel still answers after its process has ended.
    host_namespaces: [File; 2],
    host_pids: [u32; 2],
}

static NETWORK: OnceLock<Network> = OnceLock::new();

fn get_network() -> &'static Network {
    NETWORK.get().expect("the fixture must be created with `with_links`")
}

/// Moves this process into its host's namespaces, or skips the case. Both hosts must call this
/// before they start a thread.
pub fn join_network(host: &Host, link_count: usize) {
    let open_namespace = |pid| File::open(format!("/proc/{pid}/ns/net")).unwrap();
    host.peer().send_value(&process::id());
    let mut host_pids = [host.peer().receive_value(); 2];
    host_pids[host.index()] = process::id();
    // The sender's first network namespace becomes the router's.
    if host.index() == SENDER {
        enter_network_namespace();
    }
    host.peer().wait_at_barrier("router created");
    if host.index() == RECEIVER {
        join_user_namespace(host_pids[SENDER]);
    }
    let router_namespace = open_namespace(host_pids[SENDER]);
    host.peer().wait_at_barrier("router opened");
    enter_node_namespaces(host);
    host.peer().wait_at_barrier("hosts created");
    let host_namespaces = host_pids.map(open_namespace);
    let network = NETWORK.get_or_init(|| Network {
        link_count,
        router_namespace,
        host_namespaces,
        host_pids,
    });
    for link in 0..link_count {
        network.create_interface((host.index(), link));
    }
    (0..link_count).for_each(|link| wait_for_sysfs_value(&format!("eth{link}"), "operstate", "up"));
    host.peer().wait_at_barrier("links created");
}

impl Network {
    fn create_interface(&self, interface @ (host_index, link): Interface) {
        let (port, pid) = (get_router_port(interface), self.host_pids[host_index]);
        self.run_on_router(&format!(
            "ip link add name {port} mtu {LINK_MTU_BYTES} type veth \
                 peer name eth{link} mtu {LINK_MTU_BYTES} netns {pid}
             ip address add 10.80.{link}.254/32 dev {port}
             cd /proc/sys/net/ipv4
             echo 1 > conf/{port}/forwarding
             echo 1 > conf/{port}/proxy_arp
             echo 0 > neigh/{port}/proxy_delay
             ip rule add pref 100 iif {port} to 10.80.{link}.0/24 lookup main
             ip rule add pref 101 iif {port} blackhole"
        ));
        run_shell(&format!(
            "ip address add {}/24 dev eth{link}; ip link set eth{link} addrgenmode none up",
            get_address(interface)
        ));
        self.set_router_port(interface, true);
    }

    fn set_router_port(&self, interface: Interface, is_up: bool) {
        let (port, address) = (get_router_port(interface), get_address(interface));
        // The locked MTU keeps the router from sending ICMP when the port's own MTU is lowered.
        self.run_on_router(&match is_up {
            true => format!(
                "ip link set {port} up
                 ip route replace {address} dev {port} mtu lock {LINK_MTU_BYTES}"
            ),
            false => format!("ip link set {port} down"),
        });
    }

    fn run_on_router(&self, script: &str) {
        run_in_namespace(&self.router_namespace, || run_shell(script));
    }
}

/// Injects or clears `fault`. Either host may call this.
pub fn set_network_fault(fault: NetworkFault, is_active: bool) {
    let network = get_network();
    let set_rules = |rules: &[String]| {
        let operation = if is_active { "add" } else { "delete" };
        let mut commands = rules.iter().map(|rule| format!("ip rule {operation} pref 10 {rule}"));
        network.run_on_router(&commands.join("\n"));
    };
    match fault {
        NetworkFault::CarrierLoss(interface) => network.set_router_port(interface, !is_active),
        NetworkFault::InterfaceDown((host_index, link)) => run_on_host(host_index, || {
            run_shell(&format!("ip link set eth{link} {}", if is_active { "down" } else { "up" }))
        }),
        NetworkFault::LinkLoss(link) => set_rules(
            &[SENDER, RECEIVER]
                .map(|host_index| format!("iif {} blackhole", get_router_port((host_index, link)))),
        ),
        NetworkFault::Outage => set_rules(&["blackhole".into()]),
        NetworkFault::FlowLoss(ports) => set_rules(&format_flow_rules(ports, "blackhole")),
        NetworkFault::OtherFlowsLoss(ports) => {
            set_rules(&format_flow_rules(ports, "lookup main"));
            set_rules(&["ipproto tcp blackhole".into()]);
        }
        NetworkFault::IcmpReject => set_rules(&["ipproto tcp prohibit".into()]),
        NetworkFault::MtuBlackHole => {
            // A veth does not check the size of a GSO packet.
            let (mtu_bytes, gso_segment_count) = match is_active {
                true => (BLACK_HOLE_MTU_BYTES - VLAN_TAG_BYTES, 1),
                false => (LINK_MTU_BYTES, u16::MAX),
            };
            for (host_index, link) in
                [SENDER, RECEIVER].into_iter().cartesian_product(0..network.link_count)
            {
                run_on_host(host_index, || {
                    run_shell(&format!("ip link set eth{link} gso_max_segs {gso_segment_count}"))
                });
                let port = get_router_port((host_index, link));
                network.run_on_router(&format!("ip link set {port} mtu {mtu_bytes}"));
            }
        }
    }
}

fn format_flow_rules([first_port, second_port]: [u16; 2], action: &str) -> [String; 2] {
    [(first_port, second_port), (second_port, first_port)].map(|(source, destination)| {
        format!("ipproto tcp sport {source} dport {destination} {action}")
    })
}

/// Returns the bytes that this host has received on `link`.
pub fn get_link_rx_bytes(link: usize) -> usize {
    let counter_path = format!("/sys/class/net/eth{link}/statistics/rx_bytes");
    fs::read_to_string(counter_path).unwrap().trim().parse().unwrap()
}

/// Raises this process's descriptor limit, and gives its host's new sockets 16 KiB buffers. A few
/// messages fill those, and all namespaces share the kernel's limit on TCP memory.
pub fn prepare_for_many_sockets() {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit }).unwrap();
    run_shell("cd /proc/sys/net/ipv4; echo 4096 16384 16384 | tee tcp_rmem > tcp_wmem");
}

pub fn get_host_pid(host_index: usize) -> u32 {
    get_network().host_pids[host_index]
}

/// Calls `function` in the network namespace of host `host_index`.
pub fn run_on_host<T: Send>(host_index: usize, function: impl FnOnce() -> T + Send) -> T {
    run_in_namespace(&get_network().host_namespaces[host_index], function)
}

fn run_in_namespace<T: Send>(namespace: &File, function: impl FnOnce() -> T + Send) -> T {
    let run_function = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        function()
    };
    thread::scope(|scope| scope.spawn(run_function).join())
        .unwrap_or_else(|error| panic::resume_unwind(error))
}

fn get_address((host_index, link): Interface) -> String {
    format!("10.80.{link}.{}", host_index + 1)
}

fn get_router_port((host_index, link): Interface) -> String {
    format!("host{host_index}eth{link}")
}
