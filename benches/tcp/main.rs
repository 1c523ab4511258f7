//! rustnet's TCP path and NCCL's Socket through the plugin ABI, with a process for each rank.
//!
//! Each sample starts new processes, and the two transports alternate. All of them run in private
//! network namespaces. `docs/testing.md` has the commands.

mod bootstrap;
mod mesh;
mod ring;
mod workloads;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustnet_host::compute_median;

use bootstrap::{Bootstrap, RankProcesses};

#[derive(Parser)]
struct Options {
    /// The benchmark to run
    benchmark: Benchmark,
    /// A libnccl.so.2 that is not stripped, such as that of an nvidia-nccl-cu12 wheel
    #[arg(long = "against", value_name = "LIBNCCL")]
    baseline_library: PathBuf,
    /// The plugin to measure [default: the one that was built with this benchmark]
    #[arg(long = "plugin", value_name = "FILE")]
    plugin_path: Option<PathBuf>,
    /// Processes [default: 64 for `all-to-all`, and 2 for `ring`]
    #[arg(long = "ranks", value_parser = clap::value_parser!(u16).range(2..))]
    rank_count: Option<u16>,
    /// For `ring`: each rank has a second thread that spins, as one that waits for its GPU does
    #[arg(long = "spin")]
    has_spinning_thread: bool,
    /// Connections from each rank to each peer [default: 4 for `latency`, and else 2]
    #[arg(long = "channels", value_parser = clap::value_parser!(u16).range(1..))]
    channel_count: Option<u16>,
    /// The size of a message [default: 5120 for `latency`, 16384 for `all-to-all`, and else 524288]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    message_bytes: Option<u32>,
    /// The rate of each of the two interfaces, for `interfaces` and `fused-interfaces`
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    link_mbps: u32,
    /// Samples of each metric, whose median is printed
    #[arg(long = "rounds", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    round_count: u16,
    /// This process has been executed again in its own namespaces
    #[arg(long, hide = true)]
    is_isolated: bool,
    /// This process is that rank, and its standard input is its bootstrap channel
    #[arg(long, hide = true)]
    rank: Option<usize>,
    /// This rank uses NCCL's Socket
    #[arg(long, hide = true)]
    is_baseline: bool,
    /// Passed by `cargo bench`, and ignored
    #[arg(long = "bench", hide = true)]
    is_bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// One-way latency of one message on each channel
    Latency,
    /// Set-up time and descriptors, when every rank connects to every other
    AllToAll,
    /// The time of a ring all-reduce, with the calls of NCCL's proxy thread
    Ring,
    /// Throughput over two rate-limited interfaces, whose devices the channels use in turn
    Interfaces,
    /// The same with rustnet's two devices fused. Socket cannot fuse them
    FusedInterfaces,
}

impl Options {
    fn get_rank_count(&self) -> usize {
        match self.benchmark {
            Benchmark::AllToAll => self.rank_count.unwrap_or(64).into(),
            Benchmark::Ring => self.rank_count.unwrap_or(2).into(),
            Benchmark::Latency | Benchmark::Interfaces | Benchmark::FusedInterfaces => 2,
        }
    }

    fn has_veth_links(&self) -> bool {
        matches!(self.benchmark, Benchmark::Interfaces | Benchmark::FusedInterfaces)
    }
}

/// A label with its unit, and a value.
type Metric = (String, f64);

/// Runs a command whose words are separated by spaces.
fn run_command(command_line: &str) -> Result<()> {
    let mut words = command_line.split(' ');
    let status = Command::new(words.next().unwrap_or_default()).args(words).status();
    let status = status.with_context(|| format!("cannot run `{command_line}`"))?;
    ensure!(status.success(), "`{command_line}` failed with {status}");
    Ok(())
}

/// Returns a command that runs this program with the same arguments, under `unshare`.
fn create_unshare_command(unshare_flags: &[&str]) -> Result<Command> {
    let mut command = Command::new("unshare");
    command.args(unshare_flags).arg(env::current_exe()?).args(env::args_os().skip(1));
    Ok(command)
}

fn take_sample(options: &Options, is_baseline: bool) -> Result<Vec<Metric>> {
    let stats_directory = tempfile::tempdir()?;
    let (unshare_flags, interface_filter): (&[&str], _) =
        if options.has_veth_links() { (&["--net", "--mount"], "veth") } else { (&[], "=lo") };
    let mut processes = RankProcesses::default();
    for rank in 0..options.get_rank_count() {
        let mut command = create_unshare_command(unshare_flags)?;
        command
            .arg(format!("--rank={rank}"))
            .args(is_baseline.then_some("--is-baseline"))
            .env("NCCL_SOCKET_IFNAME", interface_filter)
            .env("NCCL_SOCKET_FAMILY", "AF_INET")
            .env("NCCL_IB_DISABLE", "1")
            .env("NCCL_RUSTNET_STATS_DIR", stats_directory.path());
        if options.benchmark == Benchmark::FusedInterfaces {
            // Otherwise rustnet refuses to fuse interfaces that are on no PCI bus.
            command.env("NCCL_NET_FORCE_MERGE", "veth0,veth1");
        }
        processes.spawn_rank(command)?;
    }
    processes.wait_for_metrics()
}

fn compare_transports(options: &Options) -> Result<()> {
    run_command("ip link set lo up")?;
    // Sockets in TIME_WAIT from earlier rounds would use up the namespace's ports.
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")?;
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })?;
    // rustnet's, and then Socket's.
    let mut samples = [Vec::new(), Vec::new()];
    for round_index in 0..usize::from(options.round_count) {
        for transport_index in [round_index % 2, 1 - round_index % 2] {
            let sample = take_sample(options, transport_index == 1);
            samples[transport_index].push(sample.context(["rustnet", "Socket"][transport_index])?);
        }
    }
    println!("| Metric | rustnet | Socket | rustnet / Socket |\n|---|--:|--:|--:|");
    for (metric_index, (label, _)) in samples[0][0].iter().enumerate() {
        let [rustnet, socket] = samples.each_ref().map(|round_samples| {
            compute_median(round_samples.iter().map(|sample| sample[metric_index].1))
        });
        println!("| {label} | {rustnet:.2} | {socket:.2} | {:.2} |", rustnet / socket);
    }
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(rank) = options.rank {
        let mut bootstrap = Bootstrap::from_stdin(rank, options.get_rank_count())?;
        let metrics = workloads::run_rank(&options, &mut bootstrap);
        return bootstrap.report_metrics(metrics);
    }
    if !options.is_isolated {
        let mut command = create_unshare_command(&["--map-root-user", "--net"])?;
        return Err(command.arg("--is-isolated").exec()).context("cannot run `unshare`");
    }
    compare_transports(&options)
}
