//! Each rail's share of a striped message, adapted to the throughput that the rails deliver.
//!
//! Throughput is lost only when one rail becomes idle while another is busy. Each time that happens,
//! the weights of the busy rails decay. No clock is read, so a stalled process does not skew them.

use crate::wire::cts::MAX_RAILS;

const MAX_WEIGHT: u32 = 1 << 16;
/// The slowest rail still gets enough data to show that it has recovered.
const MIN_WEIGHT: u32 = MAX_WEIGHT / 16;
/// Each decay removes this fraction of a weight.
const DECAY_DIVISOR: u32 = 32;

/// The weights of one sender's rails. The largest is always `MAX_WEIGHT`.
pub struct RailWeights {
    weights: [u32; MAX_RAILS],
    rail_count: usize,
}

impl RailWeights {
    /// Starts with equal weights.
    pub fn new(rail_count: usize) -> Self {
        Self { weights: [MAX_WEIGHT; _], rail_count }
    }

    /// The weight of a rail, to which its stripe's size is proportional.
    pub fn get_weight(&self, rail_index: usize) -> usize {
        self.weights[rail_index] as usize
    }

    /// Updates the weights after a poll. `completed_mask` has a bit for each rail that has just
    /// completed a stripe, and `busy_mask` for each rail that still has WRs in flight.
    pub fn record_completions(&mut self, completed_mask: u8, busy_mask: u8) {
        if completed_mask & !busy_mask == 0 {
            return;
        }
        let weights = &mut self.weights[..self.rail_count];
        for (rail_index, weight) in weights.iter_mut().enumerate() {
            if busy_mask & 1 << rail_index != 0 {
                *weight -= *weight / DECAY_DIVISOR;
            }
        }
        let largest_weight = u64::from(weights.iter().copied().fold(1, u32::max));
        for weight in weights {
            let normalized_weight = u64::from(*weight) * u64::from(MAX_WEIGHT) / largest_weight;
            *weight = MIN_WEIGHT.max(normalized_weight as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates messages one at a time on two rails with `rates`. Returns the fraction of the total
    /// rate that the last message reaches.
    fn simulate_utilization(weights: &mut RailWeights, rates: [f64; 2]) -> f64 {
        let get_stripe_times = |weights: &RailWeights| {
            [0, 1].map(|rail_index| weights.get_weight(rail_index) as f64 / rates[rail_index])
        };
        for _ in 0..150 {
            let [first_time, second_time] = get_stripe_times(weights);
            let completed_mask = if first_time < second_time { 0b01 } else { 0b10 };
            weights.record_completions(completed_mask, completed_mask ^ 0b11);
        }
        let [first_time, second_time] = get_stripe_times(weights);
        let message_bytes = (weights.get_weight(0) + weights.get_weight(1)) as f64;
        message_bytes / first_time.max(second_time) / (rates[0] + rates[1])
    }

    #[test]
    fn weights_converge_after_each_rate_change() {
        let mut weights = RailWeights::new(2);
        for rates in [[1.0, 1.0], [4.0, 1.0], [1.0, 1.0], [1.0, 10.0]] {
            assert!(simulate_utilization(&mut weights, rates) > 0.96, "{rates:?}");
        }
    }

    #[test]
    fn weights_remain_equal_unless_one_rail_is_idle() {
        let mut weights = RailWeights::new(2);
        weights.record_completions(0b01, 0b11);
        weights.record_completions(0b11, 0b00);
        assert_eq!(weights.get_weight(0), weights.get_weight(1));
    }
}
