//! The ranks in this process, with rustnet's tuner loaded and its configuration forced.
//!
//! Each call here returns the same value in every process, so all take the same next step.

use std::path::Path;
use std::{env, fs};

use anyhow::{Result, ensure};
use rustnet::compat::NcclVersion;
use rustnet::config::get_settings;
use rustnet::rank_driver::{
    CollectiveOp, LaunchConfig, LibraryCopies, LocalRank, NcclLibrary, OperationKind, RankGroup,
    open_tuner,
};
use rustnet::sys::environment::set_variables;
use rustnet::tuner::forced_config::{LastQuery, SetConfigFn};
use rustnet::tuner::{CollConfig, Collective};

use super::launcher::RankInfo;
use super::search::{BenchCase, Benchmark};
use crate::run::LIBRARY_NAME;

const MIN_NCCL_VERSION: NcclVersion = NcclVersion::new(2, 22, 0);
const MAX_WARM_UP_BYTES: usize = 1 << 20;

/// A [`RankGroup`], and the entry point of each local rank's tuner.
pub struct TunedGroup {
    pub ranks: RankGroup,
    set_config_fns: Vec<SetConfigFn>,
}

/// Loads the tuner, and sets the variables that make the next communicator of `nccl` use this
/// plugin and its tuner. NCCL opens the plugin as `plugin_name`.
fn load_tuner(nccl: NcclLibrary, plugin_path: &Path, plugin_name: &str) -> Result<SetConfigFn> {
    let (set_config, version) = (open_tuner(plugin_path)?, nccl.get_version()?);
    ensure!(
        version >= MIN_NCCL_VERSION,
        "tuning needs NCCL 2.22 or later, not {version}. Name one with --nccl"
    );
    set_config(CollConfig::default().into());
    set_variables(&[
        ("NCCL_TUNER_PLUGIN", Some(plugin_name)),
        // Empty, since NCCL would take an unset variable from nccl.conf.
        ("NCCL_TUNER_CONFIG_FILE", Some("")),
        ("NCCL_RUSTNET_PROFILE_DIGEST", Some("")),
    ]);
    if !get_settings().checks_only {
        let net = env::var("NCCL_NET").unwrap_or("rustnet".into());
        set_variables(&[("NCCL_NET_PLUGIN", Some(plugin_name)), ("NCCL_NET", Some(&net))]);
    }
    Ok(set_config)
}

/// Returns the operation for `case`, rounded up to whole words for each rank.
fn build_operation(
    rank: &LocalRank,
    BenchCase { collective, message_bytes }: BenchCase,
) -> CollectiveOp {
    let mut word_count = message_bytes.div_ceil(size_of::<u32>());
    if matches!(collective, Collective::AllGather | Collective::ReduceScatter) {
        word_count = word_count.next_multiple_of(rank.rank_count());
    }
    rank.build_operation(OperationKind::Collective(collective), word_count)
}

fn format_step_name(case: BenchCase, config: CollConfig) -> String {
    format!("{} of {} bytes {config}", case.collective, case.message_bytes).trim_end().to_owned()
}

impl TunedGroup {
    /// Creates this process's one rank of a job that a launcher started.
    pub fn join_job(
        config: &LaunchConfig,
        plugin_path: &Path,
        rank_info: &RankInfo,
    ) -> Result<Self> {
        let mut set_config_fns = Vec::new();
        let ranks = config.join_job(
            &rank_info.root_address,
            rank_info.rank,
            rank_info.local_rank,
            |nccl| {
                set_config_fns.push(load_tuner(nccl, plugin_path, LIBRARY_NAME)?);
                Ok(())
            },
        )?;
        Ok(Self { ranks, set_config_fns })
    }

    /// Creates every rank in this process, each with a private copy of the plugin.
    pub fn start_on_one_gpu(config: &LaunchConfig, plugin_path: &Path) -> Result<Self> {
        let (directory, mut set_config_fns) = (tempfile::tempdir()?, Vec::new());
        let library_copies = LibraryCopies(directory.path());
        let ranks = config.start_on_one_gpu(library_copies, |rank, nccl| {
            // A failed step exits with no cleanup, and the loaded copy of libnccl is large.
            fs::remove_file(library_copies.get_or_create_copy(config.nccl_path, rank)?)?;
            let plugin_copy = library_copies.get_or_create_copy(plugin_path, rank)?;
            set_config_fns.push(load_tuner(nccl, &plugin_copy, &plugin_copy.to_string_lossy())?);
            Ok(())
        })?;
        directory.close()?;
        Ok(Self { ranks, set_config_fns })
    }

    /// Returns the node count that NCCL gave the tuner.
    pub fn query_node_count(&mut self) -> Result<usize> {
        let case = BenchCase { collective: Collective::AllReduce, message_bytes: size_of::<u32>() };
        let node_count = self.capture_query(case).node_count;
        ensure!(
            node_count > 0,
            "NCCL did not load rustnet's tuner. Set NCCL_DEBUG=INFO for details"
        );
        Ok(node_count)
    }

    /// Whether every rank has passed the same `hash`. Only its low 24 bits are compared, which an `f32`
    /// holds exactly.
    pub fn is_equal_on_all_ranks(&mut self, hash: u64) -> bool {
        const MAX_VALUE: u64 = (1 << 24) - 1;
        self.force_config(CollConfig::default());
        let [maximum, complement_maximum] = [hash & MAX_VALUE, !hash & MAX_VALUE].map(|value| {
            self.ranks
                .run_step("comparing the ranks' plans", |rank| rank.all_reduce_max(value as f32))[0]
        });
        maximum as u64 + complement_maximum as u64 == MAX_VALUE
    }

    /// Forces `config` for subsequent launches of every local rank.
    fn force_config(&self, config: CollConfig) {
        for set_config in &self.set_config_fns {
            set_config(config.into());
        }
    }
}

impl Benchmark for TunedGroup {
    fn capture_query(&mut self, case: BenchCase) -> LastQuery {
        let config = CollConfig::default();
        self.force_config(config);
        self.ranks.run_step(&format_step_name(case, config), |rank| {
            rank.run_operation(build_operation(rank, case), 1)
        });
        self.set_config_fns[0](config.into())
    }

    fn verify_output(&mut self, case: BenchCase, config: CollConfig) {
        let step_name = format_step_name(case, config);
        self.force_config(config);
        self.ranks
            .run_step(&step_name, |rank| rank.run_with_new_input(build_operation(rank, case), 1));
        self.ranks.run_step(&step_name, |rank| rank.verify_output(build_operation(rank, case)));
    }

    fn measure_seconds(
        &mut self,
        case: BenchCase,
        config: CollConfig,
        iteration_count: usize,
    ) -> f64 {
        let step_name = format_step_name(case, config);
        let warm_up_case =
            BenchCase { message_bytes: case.message_bytes.min(MAX_WARM_UP_BYTES), ..case };
        // With remote ranks there is one local rank, and so one tuner.
        let (has_remote_ranks, set_config) =
            (self.ranks.has_remote_ranks(), self.set_config_fns[0]);
        let all_reduce_max = |rank: &mut LocalRank, value| {
            set_config(CollConfig::default().into());
            rank.all_reduce_max(value)
        };
        self.force_config(config);
        let warm_up = |rank: &mut LocalRank| {
            // Wakes the threads that this configuration uses.
            rank.run_operation(build_operation(rank, warm_up_case), 1)?;
            if has_remote_ranks {
                all_reduce_max(rank, 0.0)?;
                set_config(config.into());
            }
            Ok(())
        };
        let timing = self.ranks.time_step(&step_name, warm_up, |rank| {
            rank.run_operation(build_operation(rank, case), iteration_count)
        });
        let mut duration_seconds = timing.elapsed_seconds;
        if has_remote_ranks {
            duration_seconds = self
                .ranks
                .run_step(&step_name, |rank| all_reduce_max(rank, duration_seconds as f32))[0]
                .into();
        }
        duration_seconds / iteration_count as f64
    }
}
