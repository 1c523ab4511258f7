//! Times NCCL collectives between emulated hosts that share one GPU and one process, for
//! `compare.py`. The ranks are those of `rustnet tune --ranks-on-one-gpu`.
//!
//! It prints `ready`, and then answers each input line `COLLECTIVE BYTES ITERATIONS` with the
//! elapsed seconds and the CPU seconds of one iteration. All other output goes to stderr. A wrong
//! result exits with status 1.

mod tensor;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rustnet::rank_driver::{
    LaunchConfig, LibraryCopies, LocalRank, OperationKind, RankGroup, Timing,
};
use rustnet::sys::environment::set_variables;
use rustnet::tuner::Collective;

use crate::tensor::{REDUCTION_RANK_COUNT, TensorInput};

const MAX_WARM_UP_WORDS: usize = 1 << 16;

#[derive(Parser)]
struct Options {
    /// The libnccl.so.2 of which each rank loads a copy
    #[arg(long = "nccl", value_name = "FILE")]
    nccl_path: PathBuf,
    /// The net plugin of which each rank loads a copy [default: none]
    #[arg(long = "plugin", value_name = "FILE")]
    plugin_path: Option<PathBuf>,
    /// All ranks load the plugin itself, and so share its globals
    #[arg(long = "share-plugin", requires = "plugin_path")]
    is_plugin_shared: bool,
    /// A directory for the copies, which several processes may share. The caller removes it
    #[arg(long, value_name = "DIR")]
    copy_dir: PathBuf,
    /// The number of emulated hosts
    #[arg(long = "ranks", value_parser = clap::value_parser!(u8).range(2..=8))]
    rank_count: u8,
    /// The largest BYTES of a request
    #[arg(long)]
    max_bytes: usize,
    /// The input: a raw .bf16, .fp16 or .fp32 file [default: pseudorandom integers]
    #[arg(long = "tensor", value_name = "FILE")]
    tensor_path: Option<PathBuf>,
    /// Fail when one step takes this long
    #[arg(long = "timeout", value_name = "SECONDS", default_value_t = 300)]
    timeout_seconds: u64,
    /// Passed by `cargo bench`, and ignored
    #[arg(long = "bench", hide = true)]
    is_bench: bool,
}

/// One sample to take.
struct Request {
    kind: OperationKind,
    /// The length of the larger buffer, as in nccl-tests.
    word_count: usize,
    iteration_count: usize,
}

/// Parses `COLLECTIVE BYTES ITERATIONS`.
fn parse_request(line: &str, options: &Options) -> Result<Request> {
    let [name, message_bytes, iteration_count] = Vec::from_iter(line.split_whitespace())[..] else {
        bail!("expected COLLECTIVE BYTES ITERATIONS");
    };
    let rank_count = options.rank_count.into();
    let (kind, min_word_count) = match name {
        "all_reduce" => (OperationKind::Collective(Collective::AllReduce), 1),
        "all_gather" => (OperationKind::Collective(Collective::AllGather), rank_count),
        "reduce_scatter" => (OperationKind::Collective(Collective::ReduceScatter), rank_count),
        "all_to_all" => (OperationKind::AllToAll, rank_count),
        "send_recv" => (OperationKind::SendRecv, 1),
        _ => bail!("unknown collective {name:?}"),
    };
    let is_reduction = matches!(
        kind,
        OperationKind::Collective(Collective::AllReduce | Collective::ReduceScatter)
    );
    ensure!(
        !is_reduction || options.tensor_path.is_none() || rank_count == REDUCTION_RANK_COUNT,
        "a sum of --tensor can be verified only with --ranks {REDUCTION_RANK_COUNT}"
    );
    let message_bytes: usize = message_bytes.parse().context("BYTES")?;
    let iteration_count = iteration_count.parse().context("ITERATIONS")?;
    ensure!(message_bytes <= options.max_bytes, "BYTES exceeds --max-bytes {}", options.max_bytes);
    ensure!(iteration_count > 0, "ITERATIONS must be at least 1");
    Ok(Request {
        kind,
        word_count: (message_bytes / size_of::<u32>()).max(min_word_count),
        iteration_count,
    })
}

/// Times all iterations of `request`, and verifies the output of the last.
fn take_sample(group: &mut RankGroup, step_name: &str, request: &Request) -> Timing {
    let Request { kind, word_count, iteration_count } = *request;
    let build_operation = |rank: &LocalRank| rank.build_operation(kind, word_count);
    group.run_step(step_name, |rank| rank.poison_output(build_operation(rank)));
    let timing = group.time_step(
        step_name,
        // Wakes NCCL's threads, and switches the GPU from the process that was measured last.
        |rank| rank.run_operation(rank.build_operation(kind, word_count.min(MAX_WARM_UP_WORDS)), 1),
        |rank| rank.run_with_new_input(build_operation(rank), iteration_count),
    );
    group.run_step(step_name, |rank| rank.verify_output(build_operation(rank)));
    timing
}

fn start_ranks(options: &Options) -> Result<RankGroup> {
    let config = LaunchConfig {
        nccl_path: &options.nccl_path,
        rank_count: options.rank_count.into(),
        max_bytes: options.max_bytes,
        activity_name: "the benchmark",
        step_timeout: Duration::from_secs(options.timeout_seconds),
    };
    let library_copies = LibraryCopies(&options.copy_dir);
    config.start_on_one_gpu(library_copies, |rank, _| {
        let plugin = match &options.plugin_path {
            None => "none".into(),
            Some(path) if options.is_plugin_shared => path.clone(),
            Some(path) => library_copies.get_or_create_copy(path, rank)?,
        };
        set_variables(&[("NCCL_NET_PLUGIN", Some(&plugin.to_string_lossy()))]);
        Ok(())
    })
}

/// Redirects stdout, where NCCL logs, to stderr. Returns the original stdout.
fn redirect_stdout() -> Result<File> {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    let original_stdout = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    // `compare.py` reads NCCL's log while this process runs, so it must be line-buffered.
    // SAFETY: libc's `stdout` is open and still unused, and no other thread has started.
    unsafe { libc::setvbuf(stdout, ptr::null_mut(), libc::_IOLBF, 0) };
    Ok(original_stdout.into())
}

fn serve_requests(options: &Options) -> Result<()> {
    let mut replies = redirect_stdout()?;
    let mut group = start_ranks(options)?;
    if let Some(path) = &options.tensor_path {
        let input = TensorInput::read_file(path, group.rank_count)
            .with_context(|| format!("--tensor {}", path.display()))?;
        let input = Arc::new(input);
        group.run_step("writing the input", |rank| rank.set_input(input.clone()));
    }
    replies.write_all(b"ready\n")?;
    let mut are_peers_connected = false;
    for line in io::stdin().lines() {
        let line = line?;
        let request =
            parse_request(&line, options).with_context(|| format!("invalid request {line:?}"))?;
        // ncclSend and ncclRecv always connect lazily. An all-to-all connects every pair, and no
        // rank finishes it before the others have connected.
        if !are_peers_connected && !matches!(request.kind, OperationKind::Collective(_)) {
            let (kind, word_count) = (OperationKind::AllToAll, group.rank_count);
            take_sample(&mut group, &line, &Request { kind, word_count, iteration_count: 1 });
            are_peers_connected = true;
        }
        let timing = take_sample(&mut group, &line, &request);
        let [elapsed_seconds, cpu_seconds] = [timing.elapsed_seconds, timing.cpu_seconds]
            .map(|duration_seconds| duration_seconds / request.iteration_count as f64);
        replies.write_all(format!("{elapsed_seconds:.9} {cpu_seconds:.9}\n").as_bytes())?;
    }
    // Its stream may only be destroyed in its CUDA context, and the process is about to exit.
    std::mem::forget(group);
    Ok(())
}

fn main() {
    let serve_result = serve_requests(&Options::parse());
    if let Err(error) = &serve_result {
        eprintln!("rustnet: {error:#}");
    }
    // SAFETY: `_exit` has no preconditions. It skips the exit handlers of NCCL and CUDA, because
    // the communicators are still open.
    unsafe { libc::_exit(serve_result.is_err().into()) }
}
