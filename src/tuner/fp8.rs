//! Detects NCCL's FP8 precision guard in a cost table, since a tuner is not told the data type.
//!
//! A ring rounds a sum once for each rank. So from 2.24, NCCL multiplies the ring's costs by 1024
//! for FP8 on more than 8 ranks. Tuner interfaces v1 and v2 have no table, and predate FP8.

use super::config::{Algorithm, CollConfig, CostTable};

const MAX_UNGUARDED_RANKS: usize = 8;
const RING_COST_FACTOR: f32 = 1024.0;
/// NCCL never estimates a ring below about a sixth of another algorithm, so the guard gives a ratio
/// above 170. Without it, the ratio is near 1 wherever bandwidth dominates.
const MIN_GUARDED_RATIO: f32 = 32.0;
/// NCCL's base latency for a ring is at least 6.6 us for each pipelined operation.
const MIN_OPERATION_LATENCY_US: f32 = 1.0;
/// NCCL's latency for a ring step is at least 0.3 us, and a ring has a step for each other rank.
const MIN_RANK_LATENCY_US: f32 = 0.1;

/// Whether the guard keeps NCCL from choosing a ring.
///
/// Neither test is enough alone. A ring's latency on thousands of ranks is hundreds of times a
/// tree's, but is far below 1024 times the minimum. A large message's cost exceeds that minimum,
/// but does so for every algorithm. Both can hold without FP8 only if about ten or more operations
/// share a channel on a large communicator, since a ring's latency is multiplied by their count.
pub(super) fn is_ring_guarded(costs: &CostTable, rank_count: usize, pipe_op_count: usize) -> bool {
    let get_min_cost = |algorithm| {
        let (_, protocol) = costs.find_min_cost_pair(CollConfig {
            algorithm: Some(algorithm),
            ..CollConfig::default()
        })?;
        costs.get(algorithm, protocol)
    };
    let min_latency_us =
        MIN_OPERATION_LATENCY_US * pipe_op_count as f32 + MIN_RANK_LATENCY_US * rank_count as f32;
    let Some(ring_cost) = get_min_cost(Algorithm::Ring) else { return false };
    let mut algorithm_costs = Algorithm::ALL.iter().copied().filter_map(get_min_cost);
    rank_count > MAX_UNGUARDED_RANKS
        && ring_cost >= RING_COST_FACTOR * min_latency_us
        && algorithm_costs.any(|cost| ring_cost >= MIN_GUARDED_RATIO * cost)
}
