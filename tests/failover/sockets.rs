//! Finds, resets and half-closes the TCP sockets of a host in the namespace fixture.

use std::net::{Shutdown, SocketAddr, TcpStream};
use std::process::Command;

use itertools::Itertools;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::network::{NetworkFault, get_host_pid, run_on_host};

/// The MSS to which the plugin clamps its control sockets.
const CONTROL_MSS_BYTES: u64 = 536;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SocketKind {
    Control,
    Payload,
    Any,
}

/// One end of a TCP connection.
#[derive(Clone, Debug)]
pub struct Socket {
    host_index: usize,
    pub local_address: SocketAddr,
    pub peer_address: SocketAddr,
    /// `None` after its process has closed it.
    descriptor: Option<i32>,
    mss_bytes: u64,
    /// The sum of both directions.
    pub transferred_bytes: u64,
    /// Written by the process and not yet acknowledged.
    pub send_queue_bytes: u64,
}

impl Socket {
    /// Parses a line of `ss --oneline --info --processes`.
    fn parse(host_index: usize, line: &str) -> Self {
        let find_integer_field = |prefix: &str| -> Option<u64> {
            line.split_once(prefix)?
                .1
                .split(|character: char| !character.is_ascii_digit())
                .next()?
                .parse()
                .ok()
        };
        let columns = line.split_whitespace().collect_vec();
        // A socket that is bound to a device has `%eth0` after its IP address.
        let parse_address = |text: &str| {
            let (ip, port) = text.rsplit_once(':').unwrap();
            SocketAddr::new(ip.split('%').next().unwrap().parse().unwrap(), port.parse().unwrap())
        };
        Self {
            host_index,
            local_address: parse_address(columns[3]),
            peer_address: parse_address(columns[4]),
            descriptor: find_integer_field(",fd=").map(|descriptor| descriptor as i32),
            mss_bytes: find_integer_field(" mss:").unwrap_or_default(),
            transferred_bytes: [" bytes_acked:", " bytes_received:"]
                .into_iter()
                .filter_map(find_integer_field)
                .sum(),
            send_queue_bytes: columns[2].parse().unwrap(),
        }
    }

    /// Destroys this end, which sends an RST to the other. Returns `false` if it was already gone.
    pub fn reset_connection(&self) -> bool {
        let (source, destination) = (self.local_address.to_string(), self.peer_address.to_string());
        !run_ss(self.host_index, &["--kill", "src", &source, "dst", &destination]).is_empty()
    }

    /// Makes both processes read end of file, as when a proxy closes an idle connection.
    pub fn send_fin(&self) {
        let pid = Pid::from_raw(get_host_pid(self.host_index) as i32).unwrap();
        let process_fd = pidfd_open(pid, PidfdFlags::empty()).unwrap();
        let socket = pidfd_getfd(process_fd, self.descriptor.unwrap(), PidfdGetfdFlags::empty());
        TcpStream::from(socket.unwrap()).shutdown(Shutdown::Both).unwrap();
    }

    /// Returns the fault that silently drops this connection's packets, and no others.
    pub fn to_flow_loss(&self) -> NetworkFault {
        NetworkFault::FlowLoss(self.get_ports())
    }

    pub fn get_ports(&self) -> [u16; 2] {
        [self.local_address.port(), self.peer_address.port()]
    }
}

/// Lists the connected sockets of host `host_index`, the one with the most traffic first.
pub fn list_sockets(host_index: usize, kind: SocketKind) -> Vec<Socket> {
    let state_filter = ["state", "connected", "exclude", "time-wait", "exclude", "syn-sent"];
    let ss_output = run_ss(host_index, &[&["--info", "--processes"], &state_filter[..]].concat());
    let mut sockets = ss_output.lines().map(|line| Socket::parse(host_index, line)).collect_vec();
    sockets.retain(|socket| {
        let is_control = socket.mss_bytes <= CONTROL_MSS_BYTES;
        kind == SocketKind::Any || is_control == (kind == SocketKind::Control)
    });
    sockets.sort_by_key(|socket| std::cmp::Reverse(socket.transferred_bytes));
    sockets
}

/// Resets the sockets of `kind` on host `host_index`, and returns how many there were.
pub fn reset_sockets(host_index: usize, kind: SocketKind) -> usize {
    let mut arguments = vec!["--kill".to_owned()];
    for socket in list_sockets(host_index, kind) {
        let operator = if arguments.len() == 1 { "" } else { "or" };
        let Socket { local_address, peer_address, .. } = socket;
        arguments.push(format!("{operator} ( src {local_address} and dst {peer_address} )"));
    }
    // With no filter, `ss` would destroy every socket.
    if arguments.len() == 1 {
        return 0;
    }
    run_ss(host_index, &arguments.iter().map(String::as_str).collect_vec()).lines().count()
}

fn run_ss(host_index: usize, arguments: &[&str]) -> String {
    let mut command = Command::new("ss");
    command.args(["--tcp", "--numeric", "--no-header", "--oneline"]).args(arguments);
    let output = run_on_host(host_index, || command.output()).expect("cannot run ss");
    assert!(output.status.success(), "ss {arguments:?} failed: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}
