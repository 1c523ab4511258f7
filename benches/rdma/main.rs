//! The host-side cost of rustnet and of NCCL's own IB transport, interleaved in one process.
//!
//! One thread drives both ends of every connection, as NCCL's proxy thread drives all of its
//! connections. `docs/performance.md` has the commands and the results.

mod calls;
mod instructions;
mod pattern;
mod setup;
mod traffic;
mod transport;
mod verbs_counters;

use std::env;
use std::fmt::Display;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use mock_verbs::{Device, Fabric};
use rustnet_host::{InternalTransport, MemoryType, Plugin, compute_median};
use rustnet_test::{get_artifact_path, gpu};

use transport::TransportUnderTest;

#[derive(Parser)]
struct Options {
    /// The benchmarks to run
    #[arg(required = true)]
    benchmarks: Vec<Benchmark>,
    /// A libnccl.so.2 that is not stripped, such as that of an nvidia-nccl-cu12 wheel
    #[arg(long = "against", value_name = "LIBNCCL")]
    baseline_library: PathBuf,
    /// The sending and the receiving device; `a+b` fuses two [default: the mock NIC]
    #[arg(long, value_delimiter = ',', default_value = "mock0,mock1")]
    devices: Vec<String>,
    /// Use buffers on GPU 0
    #[arg(long = "gpu")]
    uses_gpu: bool,
    /// Message sizes for `throughput`, in KiB
    #[arg(long = "sizes", value_delimiter = ',', default_value = "64,1024,65536")]
    sizes_kib: Vec<usize>,
    /// Connection counts, for `calls` and `connections`
    #[arg(long = "connections", value_delimiter = ',', default_value = "1,64")]
    connection_counts: Vec<usize>,
    /// Samples of each metric, whose median is printed
    #[arg(long = "rounds", default_value = "9")]
    round_count: usize,
    /// Passed by `cargo bench`, and ignored
    #[arg(long = "bench", hide = true)]
    is_bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// CPU time, posts and completions for traced calls, and for an idle poll
    Calls,
    /// Instructions and CUDA calls for the same calls on one connection; needs valgrind
    Instructions,
    /// One-way latency of small messages
    Latency,
    /// Throughput on one connection
    Throughput,
    /// Setup time and memory, at the largest connection count
    Connections,
    /// Memory registration, and an MR cache hit
    Registration,
}

/// Alternates between the two transports, so that noise affects both equally.
pub struct Comparison {
    /// rustnet, then the baseline. Every pair of states or values has this order.
    transports: [TransportUnderTest; 2],
    round_count: usize,
}

impl Comparison {
    /// Calls `take_sample` on both `transport_states` in each round, after one warm-up round.
    /// Prints a row for each label: both transports' medians, and the median of the rounds' ratios.
    /// A metric that is NaN has no row.
    fn compare_metrics<S, const N: usize>(
        &self,
        labels: [&str; N],
        transport_states: &mut [S; 2],
        mut take_sample: impl FnMut(&mut S) -> Result<[f64; N]>,
    ) -> Result<()> {
        let mut samples = [Vec::new(), Vec::new()];
        for round_index in 0..=self.round_count {
            for transport_index in [round_index % 2, 1 - round_index % 2] {
                let sample = take_sample(&mut transport_states[transport_index])
                    .context(labels[0].to_owned())?;
                if round_index > 0 {
                    samples[transport_index].push(sample);
                }
            }
        }
        for (metric_index, label) in labels.iter().enumerate() {
            let medians = samples.each_ref().map(|round_samples| {
                compute_median(round_samples.iter().map(|sample| sample[metric_index]))
            });
            if !medians[0].is_nan() {
                let sample_pairs = samples[0].iter().zip(&samples[1]);
                let ratios = sample_pairs
                    .map(|(rustnet, baseline)| rustnet[metric_index] / baseline[metric_index]);
                print_row(label, medians, compute_median(ratios));
            }
        }
        Ok(())
    }

    /// Creates a state for each transport.
    fn map_transports<'a, S>(
        &'a self,
        create_state: impl Fn(&'a TransportUnderTest) -> Result<S>,
    ) -> Result<[S; 2]> {
        Ok([create_state(&self.transports[0])?, create_state(&self.transports[1])?])
    }
}

fn print_header(baseline_name: impl Display) {
    println!("| {:<52} |   rustnet | {baseline_name:>9} | ratio |\n|---|--:|--:|--:|", "Metric");
}

fn print_row(label: &str, [rustnet, baseline]: [f64; 2], ratio: f64) {
    println!("| {label:<52} | {rustnet:>9.2} | {baseline:>9.2} | {ratio:>5.2} |");
}

/// Prints a metric that can be sampled only once in a process.
fn print_single_sample(label: &str, transport_values: [f64; 2]) {
    print_row(label, transport_values, transport_values[0] / transport_values[1]);
}

/// Returns the result of `operation`, and its duration in seconds.
fn measure_seconds<T>(operation: impl FnOnce() -> T) -> (T, f64) {
    let start_time = Instant::now();
    (operation(), start_time.elapsed().as_secs_f64())
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let devices: &[String; 2] = options.devices[..]
        .try_into()
        .with_context(|| format!("--devices needs two names, got {:?}", options.devices))?;
    let is_mock = devices[0].starts_with("mock");
    if is_mock && env::var_os("MOCK_VERBS").is_none() {
        return rerun_with_mock_nic();
    }
    if options.benchmarks.contains(&Benchmark::Instructions) && !instructions::is_under_callgrind()
    {
        ensure!(
            is_mock && options.benchmarks.len() == 1,
            "`instructions` needs the mock NIC, and cannot be combined with another benchmark"
        );
        print_header("NCCL");
        return instructions::compare_instructions().map(|()| ExitCode::SUCCESS);
    }
    // SAFETY: no other thread has started.
    unsafe {
        env::set_var("NCCL_SOCKET_IFNAME", "=lo");
        env::set_var("NCCL_RUSTNET_REQUIRE_RDMA", "1");
    }
    let memory_type = if options.uses_gpu { MemoryType::Cuda } else { MemoryType::Host };
    // A job always has CUDA initialized, and rustnet queries it for host memory too.
    if options.uses_gpu || is_mock {
        gpu::init_cuda();
    }
    // Otherwise the first transport's `init` would include loading the verbs providers.
    let verbs =
        rustnet::sys::verbs::load_library(rustnet::config::get_settings().ibverbs_lib.as_deref())
            .map_err(anyhow::Error::msg)?;
    let _device_list = rustnet::sys::verbs::list_devices(verbs)?;
    let (plugin, load_seconds) =
        measure_seconds(|| Plugin::load_library(get_artifact_path("librustnet.so"), None));
    let (baseline, nccl_version) =
        InternalTransport::Ib.load_transport(&options.baseline_library)?;
    let transports = [
        TransportUnderTest::new(&plugin?, devices, memory_type)?,
        TransportUnderTest::new(&baseline, devices, memory_type)?,
    ];
    let load_ms = load_seconds * 1e3;
    println!("{memory_type:?} buffers, {devices:?}. rustnet loaded in {load_ms:.1} ms.\n");
    print_header(nccl_version);
    let init_times_ms = transports.each_ref().map(|transport| transport.init_seconds * 1e3);
    print_single_sample("init, ms", init_times_ms);
    let comparison = Comparison { transports, round_count: options.round_count.max(1) };
    let max_connection_count = options.connection_counts.iter().copied().fold(1, usize::max);
    for benchmark in &options.benchmarks {
        match benchmark {
            Benchmark::Calls => {
                calls::compare_calls(&comparison, &options.connection_counts, is_mock)
            }
            Benchmark::Instructions => calls::replay_for_callgrind(&comparison),
            Benchmark::Latency => traffic::compare_latency(&comparison),
            Benchmark::Throughput => traffic::compare_throughput(&comparison, &options.sizes_kib),
            Benchmark::Connections => setup::compare_connections(&comparison, max_connection_count),
            Benchmark::Registration => setup::compare_registration(&comparison),
        }?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Starts a child process, because the dynamic loader reads `LD_LIBRARY_PATH` only at startup.
fn rerun_with_mock_nic() -> Result<ExitCode> {
    let create_device = |index| Device {
        enforces_memlock: false,
        ..Device::new_infiniband(&format!("mock{index}"), index)
    };
    let fabric = Fabric::new();
    let host = fabric.add_host("host", vec![create_device(0), create_device(1)]);
    if !gpu::is_real_gpu() {
        symlink(get_artifact_path("libmock_cuda.so"), fabric.library_dir().join("libcuda.so.1"))?;
    }
    let mut command = Command::new(env::current_exe()?);
    let status = command.args(env::args_os().skip(1)).envs(host.get_env()).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
