//! Hosts with separate network namespaces, host names and boot ids, connected by a bridge.
//!
//! Everything runs in a new user namespace, so it needs no privilege and has no external
//! connectivity.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::{self, Command};

use rustix::process::{Signal, getgid, getuid, set_parent_process_death_signal};
use rustnet_test::{Env, Host, Peer, TestCase, skip_case, wait_until};

/// An interface's name, its LAN index, and its address. `#` in the address is replaced by the
/// host's index plus 1.
pub type InterfaceSpec = (&'static str, u8, &'static str);

#[derive(Clone)]
pub struct Network {
    pub interfaces: &'static [InterfaceSpec],
    /// Shell commands that each host runs once its interfaces are up. `$n` is the host's index plus
    /// 1.
    pub script: &'static str,
    /// Shell commands for the switch, where `0eth0` is the bridge port of host 0's `eth0`.
    pub switch_script: &'static str,
    pub env: Env,
}

/// Runs `script` with `sh -e`, and panics if it fails. Exit code 77 skips the case.
#[track_caller]
pub fn run_shell(script: &str) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let status = Command::new("sh").args(["-ec", script]).env("PATH", path).status().unwrap();
    if status.code() == Some(77) {
        skip_case("this kernel lacks a required interface type");
    }
    assert!(status.success(), "script failed: {script}");
}

fn unshare(flags: i32) -> bool {
    // SAFETY: none of the flags used here affects memory or descriptors.
    unsafe { libc::unshare(flags) == 0 }
}

/// Makes this process root in new user, mount and network namespaces with only loopback, or skips
/// the case.
pub fn enter_network_namespace() {
    let (uid, gid) = (getuid().as_raw(), getgid().as_raw());
    let id_maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("0 {uid} 1")),
        ("gid_map", format!("0 {gid} 1")),
    ];
    let probe_script = "PATH=$PATH:/usr/sbin:/sbin; mount -t sysfs sysfs /sys; ip link set lo up; \
                 ip link add name t0 type veth peer name t1; ip link add name t2 type bridge; \
                 ip link delete t0; ip link delete t2";
    let is_allowed = unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET | libc::CLONE_NEWNS)
        && id_maps
            .iter()
            .all(|(file_name, text)| fs::write(format!("/proc/self/{file_name}"), text).is_ok())
        && Command::new("sh")
            .args(["-ec", probe_script])
            .status()
            .is_ok_and(|status| status.success());
    if !is_allowed {
        skip_case(
            "network namespaces are not permitted here, or iproute2, veth or bridge is missing",
        );
    }
}

impl Network {
    pub fn new(interfaces: &'static [InterfaceSpec]) -> Self {
        Self {
            interfaces,
            script: "",
            switch_script: "",
            env: Env::default().unset("NCCL_SOCKET_IFNAME"),
        }
    }

    pub fn with_script(self, script: &'static str) -> Self {
        Self { script, ..self }
    }

    pub fn set(self, name: &str, value: impl ToString) -> Self {
        Self { env: self.env.set(name, value), ..self }
    }

    /// Creates a case in which node1 and node2 run `body`.
    pub fn create_case(
        self,
        name: &str,
        body: impl Fn(&Host) + Clone + Send + 'static,
    ) -> TestCase {
        self.create_multi_node_case(2, &format!("interfaces::{name}"), body)
    }

    pub fn create_multi_node_case(
        self,
        node_count: usize,
        name: &str,
        body: impl Fn(&Host) + Clone + Send + 'static,
    ) -> TestCase {
        let (interfaces, script) = (self.interfaces, self.script);
        let run_node_host = move |host: &Host| {
            join_network(host, host.get_peer(node_count), interfaces, script);
            body(host);
        };
        let case = (0..node_count).fold(TestCase::new(name), |case, index| {
            case.with_host(self.env.clone().set("RANK", index), run_node_host.clone())
        });
        case.with_host(Env::default(), move |host| run_switch(host, interfaces, self.switch_script))
    }
}

fn run_switch(host: &Host, interfaces: &[InterfaceSpec], extra_script: &str) {
    let nodes = Vec::from_iter((0..host.index()).map(|node_index| host.get_peer(node_index)));
    enter_network_namespace();
    let mut script = String::new();
    for (node_index, node) in nodes.iter().enumerate() {
        node.send_value(&process::id());
        let pid: u32 = node.receive_value();
        for (name, lan_index, _) in interfaces {
            script += &format!(
                "[ -e /sys/class/net/lan{lan_index} ] || ip link add name lan{lan_index} up type bridge
                 ip link add name {node_index}{name} up master lan{lan_index} type veth peer name {name} netns {pid}\n"
            );
        }
    }
    run_shell(&(script + extra_script));
    nodes.iter().for_each(|node| node.wait_at_barrier("links created"));
    nodes.iter().for_each(|node| node.wait_at_barrier("configured"));
    let ports = (0..nodes.len()).flat_map(|node_index| {
        interfaces.iter().map(move |interface| format!("{node_index}{}", interface.0))
    });
    ports.for_each(|port| wait_for_sysfs_value(&port, "brport/state", "3"));
    nodes.iter().for_each(|node| node.wait_at_barrier("forwarding"));
    nodes.iter().for_each(|node| node.wait_for_exit());
}

pub fn wait_for_sysfs_value(interface: &str, relative_path: &str, value: &str) {
    let read_value =
        || fs::read_to_string(format!("/sys/class/net/{interface}/{relative_path}")).unwrap();
    wait_until(interface, || (read_value().trim() == value).then_some(()));
}

/// Joins the user namespace of process `pid`.
pub fn join_user_namespace(pid: u32) {
    let user_namespace = File::open(format!("/proc/{pid}/ns/user")).unwrap();
    // SAFETY: the descriptor is open, and joining a user namespace affects no memory.
    assert_eq!(unsafe { libc::setns(user_namespace.as_raw_fd(), libc::CLONE_NEWUSER) }, 0);
}

/// Gives this process a network namespace with only loopback, a host name and a boot id of its own.
pub fn enter_node_namespaces(host: &Host) {
    let node_id = host.index() + 1;
    assert!(unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS | libc::CLONE_NEWUTS));
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    rustix::system::sethostname(format!("node{node_id}").as_bytes()).unwrap();
    let boot_id_path = host.scratch_dir().join(format!("boot{node_id}"));
    fs::write(&boot_id_path, format!("{node_id:08}")).unwrap();
    run_shell(&format!(
        "mount -t sysfs sysfs /sys; mount --bind {boot_id_path:?} /proc/sys/kernel/random/boot_id
         ip link set lo up"
    ));
}

fn join_network(host: &Host, switch_peer: &Peer, interfaces: &[InterfaceSpec], script: &str) {
    join_user_namespace(switch_peer.receive_value());
    enter_node_namespaces(host);
    switch_peer.send_value(&process::id());
    switch_peer.wait_at_barrier("links created");

    let mut setup_script = format!("n={}\n", host.index() + 1);
    for (name, _, address) in interfaces {
        setup_script += &format!("ip link set {name} addrgenmode none up\n");
        let dad_flag = if address.contains(':') { "nodad" } else { "" };
        if !address.is_empty() {
            setup_script +=
                &format!("ip address add {} dev {name} {dad_flag}\n", address.replace('#', "${n}"));
        }
    }
    run_shell(&(setup_script + script));
    interfaces.iter().for_each(|interface| wait_for_sysfs_value(interface.0, "operstate", "up"));
    switch_peer.wait_at_barrier("configured");
    switch_peer.wait_at_barrier("forwarding");
}

/// Returns the `tx_bytes` counter of `interface`.
pub fn read_tx_bytes(interface: &str) -> usize {
    let counter_path = format!("/sys/class/net/{interface}/statistics/tx_bytes");
    fs::read_to_string(counter_path).unwrap().trim().parse().unwrap()
}
