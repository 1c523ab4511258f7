//! A profile's rows for one communicator size, indexed by collective and message size.

use std::sync::Once;

use itertools::Itertools;
use tracing::warn;

use super::chunk::ChunkQuery;
use super::config::{Algorithm, CollConfig, Collective, CostTable};
use super::fp8;
use super::profile::ProfileRow;

/// The size of a communicator. All zero for tuner v1, whose queries do not identify one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommSize {
    /// `nNodes`.
    pub node_count: usize,
    /// `nRanks`.
    pub rank_count: usize,
}

/// The arguments of NCCL's `getCollInfo` that rows are matched against.
#[derive(Clone, Copy)]
pub struct CollQuery {
    /// `collType`.
    pub collective: Collective,
    /// `nBytes`.
    pub message_bytes: usize,
    /// `numPipeOps`.
    pub pipe_op_count: usize,
    /// `regBuff`, or `None` where it is not passed or can differ between ranks.
    pub is_registered: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Rule {
    config: CollConfig,
    pipe_op_count: Option<usize>,
    is_registered: Option<bool>,
    chunk_bytes: Option<usize>,
}

/// The sizes from `min_bytes` up to the next range's, with the rows that cover them in file order.
struct SizeRange {
    min_bytes: usize,
    rules: Vec<Rule>,
}

/// The rows for one communicator size. Immutable, so a query has the same result on every rank.
pub struct Rules {
    /// The communicator size that the rows were selected for.
    pub comm_size: CommSize,
    ranges_by_collective: Vec<Vec<SizeRange>>,
}

impl ProfileRow {
    pub(super) fn applies_to(&self, comm_size: CommSize) -> bool {
        self.node_count.is_none_or(|node_count| node_count == comm_size.node_count)
            && self.rank_count.is_none_or(|rank_count| rank_count == comm_size.rank_count)
    }

    fn applies_to_collective(&self, collective: Collective) -> bool {
        self.collective.is_none_or(|row_collective| row_collective == collective)
            && !(self.is_registered.is_some() && collective.has_root())
    }

    fn to_rule(&self) -> Rule {
        let Self { config, pipe_op_count, is_registered, chunk_bytes, .. } = *self;
        Rule { config, pipe_op_count, is_registered, chunk_bytes }
    }
}

/// Splits the message sizes at each bound of `rows`. The first range starts at 0.
fn build_size_ranges(rows: &[&ProfileRow]) -> Vec<SizeRange> {
    let size_bounds =
        rows.iter().flat_map(|row| [*row.size_range.start(), row.size_range.end().wrapping_add(1)]);
    let build_range = |min_bytes| {
        let covering_rows = rows.iter().filter(|row| row.size_range.contains(&min_bytes));
        SizeRange { min_bytes, rules: covering_rows.map(|row| row.to_rule()).unique().collect() }
    };
    size_bounds.chain([0]).sorted().dedup().map(build_range).collect()
}

impl Rules {
    /// Indexes those of `rows` that apply to a communicator of `comm_size`.
    pub fn new(rows: &[ProfileRow], comm_size: CommSize) -> Self {
        let ranges_by_collective = Collective::ALL.iter().map(|&collective| {
            let is_applicable = |row: &&ProfileRow| {
                row.applies_to(comm_size) && row.applies_to_collective(collective)
            };
            build_size_ranges(&rows.iter().filter(is_applicable).collect_vec())
        });
        Self { comm_size, ranges_by_collective: ranges_by_collective.collect() }
    }

    fn find_covering_rules(&self, collective: Collective, message_bytes: usize) -> &[Rule] {
        let ranges = &self.ranges_by_collective[collective as usize];
        &ranges[ranges.partition_point(|range| range.min_bytes <= message_bytes) - 1].rules
    }

    pub(super) fn find_matching_configs(
        &self,
        query: CollQuery,
    ) -> impl Iterator<Item = CollConfig> {
        let rules = self.find_covering_rules(query.collective, query.message_bytes).iter();
        rules
            .filter(move |rule| {
                rule.pipe_op_count.is_none_or(|pipe_op_count| pipe_op_count == query.pipe_op_count)
            })
            .filter(move |rule| {
                rule.is_registered.is_none() || rule.is_registered == query.is_registered
            })
            .map(|rule| rule.config)
    }

    /// Forces in `costs` the first row that matches `query`, that NCCL can run, and that keeps
    /// NCCL's FP8 guard. Returns the configuration that NCCL will run, or `None` if no row applies.
    pub fn select_config(&self, query: CollQuery, costs: &mut CostTable) -> Option<CollConfig> {
        // Global, like the log: all communicators share the warning.
        static FP8_WARNING: Once = Once::new();
        self.find_matching_configs(query).find_map(|config| {
            let (algorithm, _) = costs.find_min_cost_pair(config)?;
            if algorithm == Algorithm::Ring
                && fp8::is_ring_guarded(costs, self.comm_size.rank_count, query.pipe_op_count)
            {
                FP8_WARNING.call_once(|| {
                    warn!(
                        "rows that select ring are not applied to {} on {} ranks where NCCL's costs \
                         show its FP8 precision guard: a ring would round the sum once for each rank",
                        query.collective, self.comm_size.rank_count
                    );
                });
                return None;
            }
            costs.force_config(config, self.comm_size.node_count)
        })
    }

    /// Returns the `chunk_bytes` of the first row that matches `query`, if NCCL can use that value.
    pub(crate) fn select_chunk_size(&self, query: ChunkQuery) -> Option<usize> {
        let rules = self.find_covering_rules(query.collective, query.message_bytes).iter();
        let requested_bytes = rules
            .filter(|rule| rule.pipe_op_count.is_none() && rule.is_registered.is_none())
            .filter(|rule| rule.config.allows_pair(query.algorithm, query.protocol))
            .find_map(|rule| rule.chunk_bytes)?;
        query.validate_override(requested_bytes)
    }
}
