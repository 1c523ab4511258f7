//! Chooses a plane's code from a sampled histogram. Only integer arithmetic is used, so that every
//! CPU chooses the same code.

use crate::stage::{Alphabet, LOW_BIT_COUNT, MAX_STAGE_BITS, WINDOW_LENGTH, compute_escape_code};

pub const MAX_STAGE_COUNT: usize = 8;

/// Stages start at ranks below this. Symbols that no stage covers are stored as bytes.
const MAX_START_RANK: usize = 24;
const RANK_COUNT: usize = MAX_START_RANK + WINDOW_LENGTH;
/// The histogram samples this many consecutive bytes at each position.
const SAMPLE_RUN_BYTES: usize = 8;
const MIN_SAMPLE_COUNT: usize = 128;
/// Costs are in units of 1/32 bit for each sampled symbol.
const BIT_COST: u32 = 32;
/// The price of a stage's CPU time, for each symbol that enters it.
const STAGE_SYMBOL_COST: u32 = 1;
/// A stage's header, and the mean padding of its last group.
const STAGE_OVERHEAD_BITS: usize = 56;

/// The trade-off between speed and size. The decoder does not need to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// One stage of codes for each plane.
    Fast,
    /// As many stages as reduce the size.
    Dense,
}

/// How to encode one plane.
pub struct Code {
    pub alphabet: Alphabet,
    stage_bits: [u8; MAX_STAGE_COUNT],
    stage_count: usize,
    cost: u32,
}

impl Code {
    /// The width of each stage's codes, in bits.
    pub fn stage_bits(&self) -> &[u8] {
        &self.stage_bits[..self.stage_count]
    }
}

/// The frequencies of symbols in a sample of a plane.
pub struct Histogram {
    symbol_counts: [u16; 256],
    sample_count: u32,
    plane_bytes: usize,
}

impl Histogram {
    /// `plane` must be a nonzero number of groups.
    pub fn new(plane: &[u8], level: Level) -> Self {
        let max_sample_count = match level {
            Level::Fast => 256,
            Level::Dense => 2048,
        };
        let runs = plane.as_chunks::<SAMPLE_RUN_BYTES>().0;
        let run_count =
            (plane.len() / 8).clamp(MIN_SAMPLE_COUNT, max_sample_count) / SAMPLE_RUN_BYTES;
        // An odd stride avoids sampling the same columns of every row.
        let stride = (runs.len() / run_count) | 1;
        let mut histogram =
            Self { symbol_counts: [0; 256], sample_count: 0, plane_bytes: plane.len() };
        for run in runs.iter().step_by(stride).take(run_count) {
            for &byte in run {
                histogram.symbol_counts[usize::from(byte)] += 1;
            }
            histogram.sample_count += SAMPLE_RUN_BYTES as u32;
        }
        histogram
    }

    /// Returns whether every sampled byte equals `byte`.
    pub fn has_only_byte(&self, byte: u8) -> bool {
        u32::from(self.symbol_counts[usize::from(byte)]) == self.sample_count
    }

    /// Returns the cheapest code, or `None` if it would save under a quarter of a bit per byte.
    pub fn select_code(&self, level: Level) -> Option<Code> {
        let (top_symbol, covered_count) = find_window(&self.symbol_counts);
        let mut code = self.build_code(&self.symbol_counts, top_symbol, false, level);
        // In fp16 and fp8 the exponent is followed by mantissa bits, which spread the histogram.
        if covered_count * 8 < self.sample_count * 7 {
            let mut shifted_counts = [0; 256];
            for (shifted_count, symbol_counts) in
                shifted_counts.iter_mut().zip(self.symbol_counts.chunks(1 << LOW_BIT_COUNT))
            {
                *shifted_count = symbol_counts.iter().sum();
            }
            let (top_symbol, _) = find_window(&shifted_counts);
            let shifted_code = self.build_code(&shifted_counts, top_symbol, true, level);
            if shifted_code.cost < code.cost {
                code = shifted_code;
            }
        }
        (code.cost < self.sample_count * (8 * BIT_COST - BIT_COST / 4)).then_some(code)
    }

    fn build_code(
        &self,
        symbol_counts: &[u16; 256],
        top_symbol: u8,
        is_shifted: bool,
        level: Level,
    ) -> Code {
        let mut alphabet = Alphabet { is_shifted, top_symbol, indices: [0; WINDOW_LENGTH] };
        let mut rank_counts: [u16; RANK_COUNT] = std::array::from_fn(|index| {
            symbol_counts[usize::from(alphabet.get_symbol(index as u8))]
        });
        // Counts are under 2^12, and the low bits make the keys distinct.
        let keys: [u16; WINDOW_LENGTH] = std::array::from_fn(|index| {
            rank_counts[index] << 4 | (WINDOW_LENGTH - 1 - index) as u16
        });
        for (index, &key) in keys.iter().enumerate() {
            let rank = keys.iter().map(|&other_key| u16::from(other_key > key)).sum::<u16>();
            alphabet.indices[usize::from(rank)] = index as u8;
            rank_counts[usize::from(rank)] = key >> 4;
        }

        // The number of sampled symbols whose rank is at least the index.
        let mut tail_counts = [self.sample_count; RANK_COUNT];
        for rank in 1..RANK_COUNT {
            tail_counts[rank] = tail_counts[rank - 1] - u32::from(rank_counts[rank - 1]);
        }
        let (best_bits, mut cost) = self.optimize_stages(&tail_counts, is_shifted, level);
        if is_shifted {
            cost += self.sample_count * LOW_BIT_COUNT as u32 * BIT_COST;
        }
        let mut code = Code { alphabet, stage_bits: [0; MAX_STAGE_COUNT], stage_count: 0, cost };
        let mut rank = 0;
        while best_bits[rank] > 0 && code.stage_count < MAX_STAGE_COUNT {
            code.stage_bits[code.stage_count] = best_bits[rank];
            code.stage_count += 1;
            rank += usize::from(compute_escape_code(best_bits[rank].into()));
        }
        code
    }

    /// Returns the best width for a stage that starts at each rank (0 for none), and the total cost.
    fn optimize_stages(
        &self,
        tail_counts: &[u32; RANK_COUNT],
        is_shifted: bool,
        level: Level,
    ) -> ([u8; RANK_COUNT], u32) {
        let overhead_cost = (STAGE_OVERHEAD_BITS * (BIT_COST * self.sample_count) as usize
            / self.plane_bytes) as u32;
        let mut costs = tail_counts.map(|symbol_count| symbol_count * 8 * BIT_COST);
        let mut best_bits = [0; RANK_COUNT];
        let start_rank_count = match level {
            Level::Fast => 1,
            Level::Dense => MAX_START_RANK,
        };
        // The widest codes are the fastest, because they seldom escape. With a shifted alphabet they
        // would save too little.
        let narrow_code_cost = if level == Level::Fast && !is_shifted { BIT_COST } else { 0 };
        for rank in (0..start_rank_count).rev() {
            for code_bits in 1..=MAX_STAGE_BITS {
                let time_cost = STAGE_SYMBOL_COST
                    + if code_bits < MAX_STAGE_BITS { narrow_code_cost } else { 0 };
                let cost = tail_counts[rank] * (code_bits as u32 * BIT_COST + time_cost)
                    + overhead_cost
                    + costs[rank + usize::from(compute_escape_code(code_bits))];
                if cost < costs[rank] {
                    (costs[rank], best_bits[rank]) = (cost, code_bits as u8);
                }
            }
        }
        (best_bits, costs[0])
    }
}

/// Returns the `Alphabet::top_symbol` whose window contains the mode and covers the most sampled
/// symbols, and how many it covers.
fn find_window(symbol_counts: &[u16; 256]) -> (u8, u32) {
    let get_count = |symbol: usize| match symbol {
        1..256 => u32::from(symbol_counts[symbol]),
        _ => 0,
    };
    let max_count = symbol_counts[1..]
        .iter()
        .fold(0, |running_max, &symbol_count| running_max.max(symbol_count));
    let mode = 1 + symbol_counts[1..]
        .iter()
        .position(|&symbol_count| symbol_count == max_count)
        .unwrap_or(0);
    let window_span = WINDOW_LENGTH - 1;
    let mut covered_count: u32 =
        (0..window_span).map(|offset| get_count(mode.wrapping_sub(offset))).sum();
    let (mut first_best_top, mut last_best_top) = (mode + 1, mode + 1);
    let mut best_count = covered_count;
    for highest_symbol in mode + 1..mode + window_span {
        covered_count += get_count(highest_symbol);
        covered_count -= get_count(highest_symbol.wrapping_sub(window_span));
        if covered_count > best_count {
            (first_best_top, best_count) = (highest_symbol + 1, covered_count);
        }
        if covered_count == best_count {
            last_best_top = highest_symbol + 1;
        }
    }
    // The middle leaves room on both sides for symbols that the sample has missed.
    (first_best_top.midpoint(last_best_top) as u8, best_count + u32::from(symbol_counts[0]))
}
