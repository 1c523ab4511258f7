//! `rustnet doctor --listen` and `--peer`: real traffic between every pair of NICs of two hosts.

mod matrix;
mod pairs;
mod traffic;

use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustnet::config::get_settings;
use rustnet::ib::config::IbConfig;
use rustnet::ib::discovery::PortDiscovery;
use rustnet::ib::port::IbPort;
use rustnet::log;
use rustnet::log::escape_control_chars;
use rustnet::sys::{self, rlimit};
use rustnet::wire::address::PortInfo;
use rustnet_host::BootstrapChannel;
use serde::{Deserialize, Serialize};

use self::matrix::Matrix;
use super::report::Status;
use crate::console::print_diagnostic;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// A server tests one client at a time, so a client may wait long.
const READ_TIMEOUT: Duration = Duration::from_secs(600);
/// The server's read timeout until a client has identified itself.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The arguments that select the test between hosts.
#[derive(clap::Args, Default)]
#[group(id = "connectivity")]
pub struct Options {
    /// Wait at this address for `--peer`, and test the NICs between the two hosts
    #[arg(long = "listen", value_name = "IP:PORT")]
    #[arg(conflicts_with_all = ["peers", "selected_groups", "expected_nic_count"])]
    listen_address: Option<SocketAddr>,
    /// Serve this many `--peer` clients before exiting [default: 1]
    #[arg(
        long = "callers",
        value_name = "COUNT",
        requires = "listen_address",
        conflicts_with = "peers"
    )]
    client_count: Option<NonZeroUsize>,
    /// Test every pair of NICs with each host that runs `--listen` at these addresses
    #[arg(long = "peer", value_name = "HOST:PORT", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["selected_groups", "expected_nic_count"])]
    peers: Vec<String>,
}

impl Options {
    /// Whether `--listen` or `--peer` is given.
    pub fn is_enabled(&self) -> bool {
        self.listen_address.is_some() || !self.peers.is_empty()
    }
}

/// What each host sends in the handshake.
#[derive(Serialize, Deserialize)]
struct HostInfo {
    host_name: String,
    ports: Vec<UsablePort>,
    /// Each port that cannot be tested, with the reason.
    excluded_ports: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct UsablePort {
    #[serde(rename = "info")]
    port_info: PortInfo,
    speed_mbps: u32,
}

struct LocalHost {
    host_info: HostInfo,
    /// In the order of `host_info.ports`.
    ports: Vec<Arc<IbPort>>,
}

/// A remote host that has completed the handshake.
struct RemoteHost {
    host_info: HostInfo,
    channel: BootstrapChannel,
}

/// The results so far. Text output is printed as each peer finishes, and JSON at the end.
struct TestResults {
    is_json: bool,
    matrices: Vec<Matrix>,
    /// Each peer that could not be tested, with the reason.
    errors: Vec<String>,
}

/// Prints the results, and returns the worst status. Peers have until `deadline` to start
/// listening.
pub fn run_tests(options: &Options, deadline: Instant, is_json: bool) -> Result<Status> {
    let parse_errors = &get_settings().parse_errors;
    ensure!(parse_errors.is_empty(), "{}", parse_errors.iter().join(", and "));
    let local = LocalHost::discover_ports();
    let mut test_results = TestResults { is_json, matrices: Vec::new(), errors: Vec::new() };
    for peer in &options.peers {
        test_results.record_peer(peer, run_client(&local, peer, deadline))?;
    }
    if let Some(address) = options.listen_address {
        run_server(
            &local,
            address,
            options.client_count.map_or(1, usize::from),
            &mut test_results,
        )?;
    }
    Ok(test_results.finish_report()?)
}

/// Returns the matrix of each direction, the client's sends first.
fn run_client(local: &LocalHost, peer: &str, deadline: Instant) -> Result<[Matrix; 2]> {
    let mut remote = local.perform_handshake(connect_with_retry(peer, deadline)?, READ_TIMEOUT)?;
    // A fault may affect only one direction, so each host sends in turn.
    Ok([local.test_as_sender(&mut remote)?, local.test_as_receiver(&mut remote)?])
}

/// Tests `client_count` clients. A connection that fails the handshake does not count.
fn run_server(
    local: &LocalHost,
    address: SocketAddr,
    client_count: usize,
    test_results: &mut TestResults,
) -> Result<()> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    print_diagnostic!("Waiting at {} for `rustnet doctor --peer`.", listener.local_addr()?);
    let test_client =
        |mut remote| Ok([local.test_as_receiver(&mut remote)?, local.test_as_sender(&mut remote)?]);
    let mut served_count = 0;
    while served_count < client_count {
        let (stream, client_address) = listener.accept()?;
        match local.perform_handshake(stream, HANDSHAKE_TIMEOUT) {
            Ok(remote) => {
                test_results.record_peer(&client_address.to_string(), test_client(remote))?;
                served_count += 1;
            }
            Err(error) => {
                let reason = escape_control_chars(&format!("{error:#}"));
                print_diagnostic!("Ignoring {client_address}: {reason}");
            }
        }
    }
    Ok(())
}

/// Retries a refused connection until `deadline`.
fn connect_with_retry(peer: &str, deadline: Instant) -> Result<TcpStream> {
    loop {
        match TcpStream::connect(peer) {
            Err(error)
                if error.kind() == ErrorKind::ConnectionRefused && Instant::now() < deadline =>
            {
                thread::sleep(CONNECT_RETRY_DELAY);
            }
            connect_result => {
                return connect_result.context("cannot reach `rustnet doctor --listen` there");
            }
        }
    }
}

impl LocalHost {
    fn discover_ports() -> Self {
        log::install_logger(None);
        rlimit::raise_memlock();
        let discovery = PortDiscovery::discover_ports(&IbConfig::from_settings(get_settings()));
        for warning in &discovery.warnings {
            tracing::warn!("{warning}. {}", warning.get_remedy());
        }
        for warning in discovery.usable_ports.iter().flat_map(|port| port.address_warnings()) {
            tracing::warn!("{warning}. {}", warning.get_remedy());
        }
        let host_name = sys::get_host_name();
        let mut excluded_ports = discovery
            .excluded_ports
            .iter()
            .filter(|port| !port.is_deselected() && !port.is_spare)
            .map(|port| format!("{port} on {host_name}: {}", port.describe_reason()))
            .collect_vec();
        if let Some(error) = &discovery.list_error {
            excluded_ports.push(format!("any NIC on {host_name}: {}", error.format_message()));
        }
        let host_info = HostInfo { host_name, ports: Vec::new(), excluded_ports };
        let mut local = Self { host_info, ports: Vec::new() };
        for port in discovery.usable_ports.into_iter().chain(discovery.spare_ports) {
            let Ok(port_info) = port.query_port_info().map(Arc::unwrap_or_clone) else { continue };
            local.host_info.ports.push(UsablePort { port_info, speed_mbps: port.speed_mbps });
            local.ports.push(port);
        }
        local
    }

    /// Exchanges versions and [`HostInfo`]. `timeout` limits each read.
    fn perform_handshake(&self, stream: TcpStream, timeout: Duration) -> Result<RemoteHost> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        let mut channel = BootstrapChannel::new(stream.try_clone()?);
        let local_version = format!("rustnet doctor {VERSION}");
        let remote_version =
            channel.exchange_value(&local_version).context("the peer is not `rustnet doctor`")?;
        ensure!(
            remote_version == local_version,
            "version mismatch: local {local_version}, remote {remote_version}; use the same on both"
        );
        channel.send_value(&self.host_info)?;
        let host_info = channel.receive_value()?;
        stream.set_read_timeout(Some(READ_TIMEOUT))?;
        Ok(RemoteHost { host_info, channel })
    }

    fn test_as_sender(&self, remote: &mut RemoteHost) -> Result<Matrix> {
        let pairs = pairs::run_sender(self, &remote.host_info, &mut remote.channel)?;
        Ok(Matrix::new(&self.host_info, &remote.host_info, pairs))
    }

    fn test_as_receiver(&self, remote: &mut RemoteHost) -> Result<Matrix> {
        let pairs = pairs::run_receiver(self, &mut remote.channel)?;
        Ok(Matrix::new(&remote.host_info, &self.host_info, pairs))
    }
}

impl TestResults {
    fn record_peer(&mut self, peer: &str, test_result: Result<[Matrix; 2]>) -> io::Result<()> {
        let report_text = match test_result {
            Ok(matrices) => {
                let report_text = matrices.iter().map(|matrix| format!("{matrix}\n")).collect();
                self.matrices.extend(matrices);
                report_text
            }
            Err(error) => {
                let message = format!("{peer}: {error:#}");
                let report_text = format!("{}\n\n", escape_control_chars(&message));
                self.errors.push(message);
                report_text
            }
        };
        if self.is_json { Ok(()) } else { io::stdout().write_all(report_text.as_bytes()) }
    }

    /// Prints the JSON output if it is selected, and returns the worst status.
    fn finish_report(self) -> io::Result<Status> {
        let Self { is_json, matrices, errors } = self;
        let worst_status = match matrices.iter().map(|matrix| matrix.status).max() {
            Some(status) if errors.is_empty() => status,
            _ => Status::Fail,
        };
        if is_json {
            let document = serde_json::json!({
                "version": VERSION, "status": worst_status, "matrices": matrices, "errors": errors
            });
            writeln!(io::stdout(), "{document:#}")?;
        }
        Ok(worst_status)
    }
}
