//! The collectives and sizes to measure: a range from the command line, or those that a job uses.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use itertools::Itertools;
use rustnet::stats::communicator::CommunicatorState;
use rustnet::stats::operation::Function;
use rustnet::tuner::{Collective, CommSize};

use super::search::SIZE_ALIGNMENT;
use crate::console::print_diagnostic;
use crate::top::input::{OwnerFilter, load_snapshots};

/// The most sizes that are measured for a job. A size takes about 900 samples at most.
const MAX_JOB_SIZE_COUNT: usize = 12;
/// A collective's latency is assumed to equal the time to transfer this much.
const LATENCY_EQUIVALENT_BYTES: u64 = 256 << 10;

/// Consecutive powers of two, at which one collective is measured.
#[derive(Debug, Hash)]
pub struct SizeRun {
    pub collective: Collective,
    pub message_sizes: Vec<usize>,
}

/// The ranks in a job's snapshots.
pub struct JobWorkload {
    states: Vec<CommunicatorState>,
}

fn to_collective(function: Function) -> Option<Collective> {
    match function {
        Function::AllReduce => Some(Collective::AllReduce),
        Function::AllGather => Some(Collective::AllGather),
        Function::ReduceScatter => Some(Collective::ReduceScatter),
        Function::Broadcast => Some(Collective::Broadcast),
        Function::Reduce => Some(Collective::Reduce),
        Function::Send | Function::Recv | Function::Other => None,
    }
}

fn get_comm_size(state: &CommunicatorState) -> CommSize {
    CommSize { node_count: state.node_count as usize, rank_count: state.rank_count as usize }
}

impl JobWorkload {
    /// Reads `paths`, as `rustnet top` does.
    pub fn read_snapshots(paths: &[PathBuf]) -> Result<Self> {
        let snapshot_set = load_snapshots(paths, OwnerFilter::AnyUser)?;
        for warning in &snapshot_set.warnings {
            print_diagnostic!("rustnet tune: {}", rustnet::log::escape_control_chars(warning));
        }
        let mut states = snapshot_set
            .snapshots
            .into_iter()
            .flat_map(|snapshot| snapshot.communicators)
            .collect_vec();
        states.retain(|state| {
            state.size_classes.iter().any(|class| to_collective(class.function).is_some())
        });
        ensure!(
            !states.is_empty(),
            "the snapshots of --from have no collective. The job needs NCCL 2.27 or later, with the profiler on"
        );
        Ok(Self { states })
    }

    /// Returns the sizes that bound the size classes in which communicators of `comm_size` spend the
    /// most time, and the number of classes that were left out.
    pub fn select_runs(
        &self,
        comm_size: CommSize,
        max_bytes: usize,
    ) -> Result<(Vec<SizeRun>, usize)> {
        let mut weights = BTreeMap::<_, u64>::new();
        let states = self.states.iter().filter(|state| get_comm_size(state) == comm_size);
        for class in states.flat_map(|state| &state.size_classes) {
            let Some(collective) = to_collective(class.function) else { continue };
            let upper_bytes =
                (class.max_bytes as usize).clamp(2 * SIZE_ALIGNMENT, 1 << 40).next_power_of_two();
            let class_weight =
                class.count.saturating_mul(upper_bytes as u64 + LATENCY_EQUIVALENT_BYTES);
            let weight = weights.entry((collective, upper_bytes)).or_default();
            *weight = weight.saturating_add(class_weight);
        }
        let format_comm_size =
            |size: CommSize| format!("{} ranks on {} nodes", size.rank_count, size.node_count);
        ensure!(
            !weights.is_empty(),
            "this run has {}, but the communicators in the snapshots have {}",
            format_comm_size(comm_size),
            self.states
                .iter()
                .map(get_comm_size)
                .map(format_comm_size)
                .sorted()
                .dedup()
                .join(", or ")
        );
        let (mut sizes, mut omitted_count) = (BTreeSet::new(), 0);
        for ((collective, upper_bytes), _) in
            weights.into_iter().sorted_by_key(|(_, weight)| Reverse(*weight))
        {
            let bounds = [(collective, upper_bytes / 2), (collective, upper_bytes)];
            let new_size_count = bounds.iter().filter(|bound| !sizes.contains(*bound)).count();
            if upper_bytes <= max_bytes && sizes.len() + new_size_count <= MAX_JOB_SIZE_COUNT {
                sizes.extend(bounds);
            } else {
                omitted_count += 1;
            }
        }
        ensure!(
            !sizes.is_empty(),
            "every collective in the snapshots exceeds --max-bytes {max_bytes}"
        );
        let mut runs = Vec::<SizeRun>::new();
        for (collective, size_bytes) in sizes {
            match runs.last_mut() {
                Some(run)
                    if run.collective == collective
                        && run.message_sizes.ends_with(&[size_bytes / 2]) =>
                {
                    run.message_sizes.push(size_bytes)
                }
                _ => runs.push(SizeRun { collective, message_sizes: vec![size_bytes] }),
            }
        }
        Ok((runs, omitted_count))
    }
}
