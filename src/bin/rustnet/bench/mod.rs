//! `rustnet bench`: latency, bandwidth and set-up time, through the plugin's C ABI.
//!
//! The sender submits each [`BenchCommand`] to the receiver, and both execute it.

mod peer;
mod report;
mod workload;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustnet_host::log::{self, LogRecord};
use rustnet_host::{BootstrapChannel, compute_median};

use crate::console::print_diagnostic;
use peer::{BenchCommand, BenchPeer, Role};
use report::{Measurement, Report, TransportResult};

const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// The rounds of [`BenchCommand::Reconnect`].
const RECONNECT_ROUND_COUNT: usize = 7;
/// The rounds of each latency or bandwidth measurement, however short `--seconds` is.
const MIN_ROUND_COUNT: usize = 3;

/// The arguments of `rustnet bench`.
#[derive(clap::Args)]
pub struct Options {
    /// Run as the receiver, and wait at this address for one `--peer`
    #[arg(long = "listen", value_name = "IP:PORT", conflicts_with_all = [
        "peer", "send_device", "receive_device", "message_sizes", "duration", "is_json",
    ])]
    listen_address: Option<SocketAddr>,
    /// Run as the sender, and connect to the `--listen` at this address
    #[arg(long, value_name = "HOST:PORT")]
    peer: Option<String>,
    /// The sender's device, by name or index
    #[arg(long, value_name = "DEVICE", default_value = "0")]
    send_device: String,
    /// The receiver's device, by name or index
    #[arg(long, value_name = "DEVICE", default_value = "0")]
    receive_device: String,
    /// Message sizes in bytes; K, M and G are powers of 1024
    #[arg(long = "sizes", value_name = "SIZES", value_delimiter = ',')]
    #[arg(default_value = "8,4K,64K,1M", value_parser = parse_size)]
    message_sizes: Vec<usize>,
    /// Time to spend on each size
    #[arg(long = "seconds", value_name = "SECONDS", default_value = "0.5")]
    #[arg(value_parser = parse_seconds)]
    duration: Duration,
    /// The plugin [default: the one installed with this command, or else the dynamic loader's]
    #[arg(long, value_name = "PATH")]
    library: Option<PathBuf>,
    /// Also measure NCCL's internal IB or Socket transport, from this libnccl.so.2
    #[arg(long = "against", value_name = "PATH")]
    baseline_nccl: Option<PathBuf>,
    /// Print the results as JSON
    #[arg(long = "json")]
    is_json: bool,
    /// Run as the receiver of a local run, with the bootstrap socket as standard input
    #[arg(long = "child", hide = true)]
    is_child: bool,
}

/// Runs the subcommand in the role that `options` selects.
pub fn run_subcommand(options: &Options) -> Result<ExitCode> {
    if env::var_os("NCCL_DEBUG").is_some() {
        log::set_echo_callback(print_log_record);
    }
    if options.is_child {
        let channel = BootstrapChannel::new(io::stdin().as_fd().try_clone_to_owned()?);
        // The sender has received any error, and prints it.
        if BenchPeer::new(options, channel, Role::Receiver).run_server().is_err() {
            return Ok(ExitCode::FAILURE);
        }
    } else if let Some(address) = options.listen_address {
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        print_diagnostic!("Waiting at {} for `rustnet bench --peer`.", listener.local_addr()?);
        let (stream, _) = listener.accept()?;
        drop(listener);
        BenchPeer::new(options, create_tcp_channel(stream)?, Role::Receiver).run_server()?;
    } else if let Some(peer) = &options.peer {
        let stream = TcpStream::connect(peer).with_context(|| {
            format!("cannot reach {peer}; start `rustnet bench --listen` there first")
        })?;
        run_client(options, create_tcp_channel(stream)?)?.print_report(options.is_json)?;
    } else {
        run_local_pair(options)?.print_report(options.is_json)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints a warning, or any record if `NCCL_DEBUG` is not `WARN`. The plugin calls this through
/// its C logger, so it must not panic.
fn print_log_record(record: &LogRecord) {
    let is_verbose = env::var("NCCL_DEBUG").is_ok_and(|level| !level.eq_ignore_ascii_case("warn"));
    if is_verbose || record.is_warning() {
        print_diagnostic!("{}", record.text);
    }
}

fn create_tcp_channel(stream: TcpStream) -> Result<BootstrapChannel> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(workload::POLLER.timeout))?;
    Ok(BootstrapChannel::new(stream))
}

/// Runs the sender in this process, and the receiver in a child process.
fn run_local_pair(options: &Options) -> Result<Report> {
    if env::var_os("NCCL_SOCKET_IFNAME").is_none() {
        // SAFETY: this program has started no thread and loaded no plugin yet.
        unsafe { env::set_var("NCCL_SOCKET_IFNAME", "=lo") };
    }
    let (parent_socket, child_socket) = UnixStream::pair()?;
    let mut child = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .arg("--child")
        .env("NCCL_RUSTNET_QUIET", "1")
        .stdin(OwnedFd::from(child_socket))
        .spawn()?;
    let report = run_client(options, BootstrapChannel::new(parent_socket));
    if report.is_err() {
        child.kill()?;
    }
    let status = child.wait()?;
    let report = report?;
    ensure!(status.success(), "the receiving end failed ({status})");
    Ok(report)
}

/// Runs every measurement as the sender.
fn run_client(options: &Options, channel: BootstrapChannel) -> Result<Report> {
    let mut sender = BenchPeer::new(options, channel, Role::Sender);
    let transport_count = 1 + usize::from(options.baseline_nccl.is_some());
    let mut transport_results = Vec::new();
    for transport_index in 0..transport_count {
        let setup_seconds = sender.submit_command(BenchCommand::Open {
            index: transport_index,
            send_device: options.send_device.clone(),
            receive_device: options.receive_device.clone(),
            message_sizes: options.message_sizes.clone(),
        })?;
        transport_results.push(TransportResult {
            transport_info: sender.get_transport_info(transport_index),
            first_setup_ms: setup_seconds[0] * 1e3,
            later_setup_ms: 0.0,
            measurements: Vec::new(),
        });
    }
    let setup_seconds = measure_interleaved_rounds(
        transport_count,
        RECONNECT_ROUND_COUNT,
        Duration::ZERO,
        |transport_index| sender.submit_command(BenchCommand::Reconnect { index: transport_index }),
    )?;
    for (transport_result, median_seconds) in transport_results.iter_mut().zip(setup_seconds) {
        transport_result.later_setup_ms = median_seconds * 1e3;
    }
    let duration = options.duration / 2;
    for &message_bytes in &options.message_sizes {
        let round_trip_seconds = measure_interleaved_rounds(
            transport_count,
            MIN_ROUND_COUNT,
            duration,
            |transport_index| {
                sender.submit_command(BenchCommand::PingPong {
                    index: transport_index,
                    message_bytes,
                })
            },
        )?;
        let seconds_per_message = measure_interleaved_rounds(
            transport_count,
            MIN_ROUND_COUNT,
            duration,
            |transport_index| {
                sender.submit_command(BenchCommand::Burst { index: transport_index, message_bytes })
            },
        )?;
        for (transport_index, transport_result) in transport_results.iter_mut().enumerate() {
            let measurement = Measurement::new(
                message_bytes,
                round_trip_seconds[transport_index],
                seconds_per_message[transport_index],
            );
            transport_result.measurements.push(measurement);
        }
    }
    sender.submit_command(BenchCommand::Finish)?;
    Ok(Report::new(transport_results))
}

/// Calls `take_samples` with each transport's index in every round, so that noise affects all
/// equally, and returns the median of each transport's samples. One warm-up round is discarded.
fn measure_interleaved_rounds(
    transport_count: usize,
    min_round_count: usize,
    min_duration: Duration,
    mut take_samples: impl FnMut(usize) -> Result<Vec<f64>>,
) -> Result<Vec<f64>> {
    for transport_index in 0..transport_count {
        take_samples(transport_index)?;
    }
    let mut samples_by_transport = vec![Vec::new(); transport_count];
    let start_time = Instant::now();
    let mut round_count = 0;
    while round_count < min_round_count || start_time.elapsed() < min_duration {
        for (transport_index, samples) in samples_by_transport.iter_mut().enumerate() {
            samples.extend(take_samples(transport_index)?);
        }
        round_count += 1;
    }
    Ok(samples_by_transport.into_iter().map(compute_median).collect())
}

/// Parses a byte count of at most 1 GiB, with an optional suffix of K, M or G.
pub fn parse_size(text: &str) -> Result<usize> {
    let units = [(['k', 'K'], 1 << 10), (['m', 'M'], 1 << 20), (['g', 'G'], 1 << 30)];
    let (digits, unit_bytes) = units
        .iter()
        .find_map(|&(suffix, unit_bytes)| Some((text.strip_suffix(suffix)?, unit_bytes)))
        .unwrap_or((text, 1));
    let unit_count: usize = digits.parse().context("expected a size such as 512, 4K or 1M")?;
    ensure!(unit_count <= MAX_MESSAGE_BYTES / unit_bytes, "NCCL sends at most 1G in one message");
    Ok(unit_count * unit_bytes)
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
