//! The ranks in this process: one rank of a job, or all ranks on one GPU.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Context as _, Result};
use rustix::time::{ClockId, clock_gettime};

use super::executor::RankExecutor;
use super::nccl::NcclLibrary;
use super::rank::LocalRank;
use crate::compat::NcclVersion;
use crate::sys::cuda::{self, Gpu, PrimaryContext};
use crate::sys::environment::set_variables;

/// The parameters for creating a [`RankGroup`].
pub struct LaunchConfig<'a> {
    /// The `libnccl.so.2` to load.
    pub nccl_path: &'a Path,
    /// The size of the communicator, over all processes.
    pub rank_count: usize,
    /// The size of the largest collective.
    pub max_bytes: usize,
    /// The subject of an error message, such as `tuning`.
    pub activity_name: &'static str,
    /// The process exits if one step takes longer.
    pub step_timeout: Duration,
}

/// This process's ranks of one communicator.
pub struct RankGroup {
    executor: RankExecutor,
    local_ranks: Vec<LocalRank>,
    /// The size of the communicator, over all processes.
    pub rank_count: usize,
    /// Whether rank 0 is in this process.
    pub has_rank_zero: bool,
    /// The GPU model and the NCCL version.
    pub description: String,
    /// The release of the ranks' NCCL.
    pub nccl_version: NcclVersion,
}

/// The result of [`RankGroup::time_step`].
#[derive(Clone, Copy)]
pub struct Timing {
    /// The wall-clock time of the slowest local rank.
    pub elapsed_seconds: f64,
    /// The CPU time of the process without the ranks' launching threads, which spin on the GPU
    /// regardless of the transport.
    pub cpu_seconds: f64,
}

/// A directory with a copy of each library for each rank. A library loaded from a separate file has
/// separate globals, as on another host. Several processes may share the directory.
#[derive(Clone, Copy)]
pub struct LibraryCopies<'a>(pub &'a Path);

impl LibraryCopies<'_> {
    /// Returns the path of `rank`'s copy of `source_path`, and creates the copy if it does not exist.
    pub fn get_or_create_copy(self, source_path: &Path, rank: usize) -> Result<PathBuf> {
        self.copy_library_if_absent(source_path, rank).with_context(|| {
            format!("cannot copy {} to {}", source_path.display(), self.0.display())
        })
    }

    fn copy_library_if_absent(self, source_path: &Path, rank: usize) -> io::Result<PathBuf> {
        let source_path = source_path.canonicalize()?;
        let directory = self.0.join(source_path.strip_prefix("/").unwrap_or(&source_path));
        fs::create_dir_all(&directory)?;
        let lock_file = File::create(directory.join("lock"))?;
        lock_file.lock()?;
        let copy_path = directory.join(format!("rank{rank}.so"));
        if !copy_path.exists() {
            // A process that is killed here must not leave a truncated library for the others.
            let partial_path = copy_path.with_extension("partial");
            fs::copy(&source_path, &partial_path)?;
            fs::rename(partial_path, &copy_path)?;
        }
        Ok(copy_path)
    }
}

impl LaunchConfig<'_> {
    /// Creates this process's one rank of a job that a launcher started. Rank 0 listens on
    /// `root_address`. `configure_rank` sets NCCL's variables before the communicator exists.
    pub fn join_job(
        &self,
        root_address: &str,
        rank: usize,
        local_rank: usize,
        configure_rank: impl FnOnce(NcclLibrary) -> Result<()>,
    ) -> Result<RankGroup> {
        set_variables(&[("NCCL_COMM_ID", Some(root_address))]);
        let executor = self.create_executor(local_rank)?;
        let nccl = NcclLibrary::load_library(self.nccl_path)?;
        configure_rank(nccl)?;
        self.create_group(executor, vec![nccl], rank)
    }

    /// Creates every rank in this process. Processes would be time-sliced on the GPU, which hides
    /// all differences. So the ranks are threads, and each emulates a host with a private copy of
    /// libnccl. `configure_rank` is called for each rank in order, to set the variables that its
    /// copy reads.
    pub fn start_on_one_gpu(
        &self,
        library_copies: LibraryCopies,
        mut configure_rank: impl FnMut(usize, NcclLibrary) -> Result<()>,
    ) -> Result<RankGroup> {
        set_variables(&[
            // No rank may wait for another's kernel: not to load a module, connect or get a queue.
            ("CUDA_MODULE_LOADING", Some("EAGER")),
            ("NCCL_RUNTIME_CONNECT", Some("0")),
            ("CUDA_DEVICE_MAX_CONNECTIONS", Some("32")),
            ("NCCL_MNNVL_ENABLE", Some("0")),
            ("NCCL_RAS_ENABLE", Some("0")),
            ("NCCL_COMM_ID", None),
            ("NCCL_SOCKET_IFNAME", Some(&env::var("NCCL_SOCKET_IFNAME").unwrap_or("=lo".into()))),
        ]);
        let executor = self.create_executor(0)?;
        let mut libraries = Vec::new();
        for rank in 0..self.rank_count {
            let nccl = NcclLibrary::load_library(
                &library_copies.get_or_create_copy(self.nccl_path, rank)?,
            )?;
            configure_rank(rank, nccl)?;
            set_variables(&[("NCCL_HOSTID", Some(&format!("host{rank}")))]);
            // A copy reads the environment for its first communicator, and caches the values. That
            // communicator stays open, since NCCL 2.28 unloads the plugin with the last one.
            executor
                .context
                .run_in_context(|| nccl.comm_init_rank(nccl.get_unique_id()?, 0, 1))??;
            libraries.push(nccl);
        }
        self.create_group(executor, libraries, 0)
    }

    fn create_executor(&self, local_rank: usize) -> Result<RankExecutor> {
        cuda::initialize_driver()?;
        let gpus = Gpu::list_gpus()?;
        // A launcher may make only one GPU visible to each rank.
        let gpu = gpus.iter().cycle().nth(local_rank).context("no GPU is visible")?;
        let Self { activity_name, step_timeout, .. } = *self;
        Ok(RankExecutor {
            context: PrimaryContext::retain_for_gpu(*gpu)?,
            activity_name,
            step_timeout,
        })
    }

    /// Creates one rank for each of `libraries`, numbered from `first_rank`.
    fn create_group(
        &self,
        executor: RankExecutor,
        libraries: Vec<NcclLibrary>,
        first_rank: usize,
    ) -> Result<RankGroup> {
        let Self { rank_count, max_bytes, .. } = *self;
        let (unique_id, version) = (libraries[0].get_unique_id()?, libraries[0].get_version()?);
        let prefix = if libraries.len() == rank_count { "all emulated on one " } else { "" };
        let description =
            format!("{prefix}{}, NCCL {version}", executor.context.gpu().query_name()?);
        let ranks = libraries.into_iter().zip(first_rank..);
        // No rank launches a kernel until all have allocated their buffers.
        let local_ranks = executor.run_step(ranks, "initialization", |(nccl, rank)| {
            let communicator = nccl.comm_init_rank(unique_id, rank, rank_count)?;
            LocalRank::new(communicator, rank, rank_count, max_bytes)
        });
        let has_rank_zero = first_rank == 0;
        Ok(RankGroup {
            executor,
            local_ranks,
            rank_count,
            has_rank_zero,
            description,
            nccl_version: version,
        })
    }
}

impl RankGroup {
    /// Whether other processes have ranks of this communicator.
    pub fn has_remote_ranks(&self) -> bool {
        self.local_ranks.len() < self.rank_count
    }

    /// Runs `execute_step` on all local ranks concurrently, and returns when all have finished. An
    /// error or a timeout exits the process, with a message that has `step_name`.
    pub fn run_step<T: Send>(
        &mut self,
        step_name: &str,
        execute_step: impl Fn(&mut LocalRank) -> Result<T> + Sync,
    ) -> Vec<T> {
        self.executor.run_step(&mut self.local_ranks, step_name, execute_step)
    }

    /// As [`Self::run_step`], but each rank first runs `run_warm_up`, and then all start the timed
    /// `execute_step` together.
    pub fn time_step(
        &mut self,
        step_name: &str,
        run_warm_up: impl Fn(&mut LocalRank) -> Result<()> + Sync,
        execute_step: impl Fn(&mut LocalRank) -> Result<()> + Sync,
    ) -> Timing {
        let barrier = Barrier::new(self.local_ranks.len());
        // One rank reads the clock while the others wait. They get 0, so sums count it once.
        let read_process_cpu_seconds = || {
            let is_leader = barrier.wait().is_leader();
            let process_cpu_seconds =
                if is_leader { read_clock_seconds(ClockId::ProcessCPUTime) } else { 0.0 };
            barrier.wait();
            process_cpu_seconds
        };
        let rank_timings = self.run_step(step_name, |rank| {
            run_warm_up(rank)?;
            let process_start_seconds = read_process_cpu_seconds();
            let thread_start_seconds = read_clock_seconds(ClockId::ThreadCPUTime);
            let start_time = Instant::now();
            execute_step(rank)?;
            let elapsed_seconds = start_time.elapsed().as_secs_f64();
            let thread_seconds = read_clock_seconds(ClockId::ThreadCPUTime) - thread_start_seconds;
            let process_seconds = read_process_cpu_seconds() - process_start_seconds;
            Ok(Timing { elapsed_seconds, cpu_seconds: process_seconds - thread_seconds })
        });
        Timing {
            elapsed_seconds: rank_timings
                .iter()
                .map(|timing| timing.elapsed_seconds)
                .fold(0.0, f64::max),
            cpu_seconds: rank_timings.iter().map(|timing| timing.cpu_seconds).sum(),
        }
    }
}

fn read_clock_seconds(clock: ClockId) -> f64 {
    let timespec = clock_gettime(clock);
    timespec.tv_sec as f64 + timespec.tv_nsec as f64 * 1e-9
}
