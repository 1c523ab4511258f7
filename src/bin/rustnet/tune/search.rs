//! Finds the configurations that are faster than NCCL's default, and their size ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use itertools::{Itertools, iproduct};
use rustnet::tuner::forced_config::LastQuery;
use rustnet::tuner::{Algorithm, CollConfig, Collective, Protocol};
use rustnet_host::compute_median;

/// A size that bisects a range is a multiple of this many bytes.
pub const SIZE_ALIGNMENT: usize = 16;
/// A speedup takes at most this fraction of the default's time.
const MAX_FASTER_TIME_RATIO: f64 = 0.97;
/// A loss takes at least this multiple of the default's time.
const MIN_SLOWDOWN_RATIO: f64 = 1.03;
/// A comparison of many configurations ends after this many rounds if none looks like a speedup.
const MIN_ROUND_COUNT: usize = 15;
const MAX_ROUND_COUNT: usize = 45;
/// The z-score of the sign test from which a difference is significant. One in 300 configurations
/// that are no faster reaches it.
const MIN_Z_SCORE: f64 = 2.7;
/// Times within this factor count as equal.
const TIE_FACTOR: f64 = 1.02;
/// The number of (algorithm, protocol) pairs whose channel counts are varied.
const TOP_ESTIMATE_COUNT: usize = 3;
/// The channel count is not varied for a pair that takes this multiple of the fastest pair's time.
const MAX_TOP_ESTIMATE_RATIO: f64 = 2.0;
const CHANNEL_COUNTS: [u8; 6] = [1, 2, 4, 8, 16, 32];
/// NCCL gives a channel no less than about this.
const MIN_BYTES_PER_CHANNEL: usize = 4096;
/// Where the best configuration changes, the range is bisected this often: from a factor of 2, to
/// 9%.
const MAX_BISECTION_COUNT: usize = 3;
/// A time ratio above this at two sizes may hide a loss between them.
const MAX_SAFE_TIME_RATIO: f64 = 0.9;
/// From this size on, a pair that takes over [`PRUNE_RATIO`] times the fastest is not tried again.
const MIN_PRUNE_BYTES: usize = 1 << 20;
const PRUNE_RATIO: f64 = 4.0;
/// Few enough that no launch queue fills, which would block the other ranks' threads.
const MAX_ITERATION_COUNT: usize = 100;

/// A collective, and the size of its larger buffer.
#[derive(Clone, Copy)]
pub struct BenchCase {
    pub collective: Collective,
    pub message_bytes: usize,
}

/// Runs collectives on every rank. `CollConfig::default()` leaves the choice to NCCL.
pub trait Benchmark {
    /// Runs `case` once, and returns what NCCL passed to the tuner.
    fn capture_query(&mut self, case: BenchCase) -> LastQuery;
    /// Runs `case` with `config`, and does not return if the output is wrong.
    fn verify_output(&mut self, case: BenchCase, config: CollConfig);
    /// Returns the seconds per iteration on the slowest rank.
    fn measure_seconds(
        &mut self,
        case: BenchCase,
        config: CollConfig,
        iteration_count: usize,
    ) -> f64;
}

/// The comparison of one configuration with NCCL's default.
#[derive(Clone, Copy)]
pub struct Score {
    /// Its median time divided by the default's.
    pub time_ratio: f64,
    /// The sign test's statistic over the rounds, positive if it won more than it lost.
    z_score: f64,
}

impl Score {
    /// The score of the default itself.
    const BASELINE: Self = Self { time_ratio: 1.0, z_score: 0.0 };

    fn new(samples: &[f64], baseline: &[f64]) -> Self {
        let pairs = samples.iter().zip(baseline);
        let sign_sum: f64 = pairs.map(|(sample, baseline)| (baseline - sample).signum()).sum();
        Self {
            time_ratio: compute_median(samples.to_vec()) / compute_median(baseline.to_vec()),
            z_score: sign_sum / (baseline.len() as f64).sqrt(),
        }
    }

    fn is_speedup(self) -> bool {
        self.time_ratio <= MAX_FASTER_TIME_RATIO && self.z_score >= MIN_Z_SCORE
    }

    /// Whether the configuration is significantly slower than the default.
    pub fn is_slowdown(self) -> bool {
        self.time_ratio >= MIN_SLOWDOWN_RATIO && self.z_score <= -MIN_Z_SCORE
    }
}

/// The measurements at one size.
pub struct SizeResult {
    pub message_bytes: usize,
    /// What NCCL selects with no profile.
    pub default_config: CollConfig,
    /// The median time of `default_config`.
    pub default_seconds: f64,
    pub scores: BTreeMap<CollConfig, Score>,
    /// The best configuration with a significant speedup.
    pub best_config: Option<CollConfig>,
}

impl SizeResult {
    /// Returns [`Score::time_ratio`] of a measured `config`. `None` stands for NCCL's default.
    pub fn get_time_ratio(&self, config: Option<CollConfig>) -> f64 {
        config.map_or(1.0, |config| self.scores[&config].time_ratio)
    }

    /// Returns the fastest configuration, whether or not its speedup is significant.
    pub fn find_fastest_config(&self) -> CollConfig {
        let fastest_entry =
            self.scores.iter().min_by(|(_, a), (_, b)| a.time_ratio.total_cmp(&b.time_ratio));
        fastest_entry.map_or(self.default_config, |(config, _)| *config)
    }

    /// Whether `config` is faster than `reference` or ties with it. `None` is NCCL's default.
    fn is_no_slower(&self, config: CollConfig, reference: Option<CollConfig>) -> bool {
        self.get_time_ratio(Some(config)) <= self.get_time_ratio(reference) * TIE_FACTOR
    }
}

/// A range of sizes, and the configuration to use for it.
#[derive(Clone)]
pub struct TunedRange {
    pub size_range: RangeInclusive<usize>,
    pub config: CollConfig,
}

/// A quick measurement of one configuration.
struct Estimate {
    config: CollConfig,
    duration_seconds: f64,
}

/// One configuration in [`ConfigSearch::compare_configs`].
struct Candidate {
    config: CollConfig,
    estimated_seconds: f64,
    /// The seconds per iteration in each round.
    samples: Vec<f64>,
}

/// The search for one collective, in order of increasing size.
pub struct ConfigSearch {
    pub collective: Collective,
    sample_seconds: f64,
    pruned_pairs: BTreeSet<CollConfig>,
    /// One for each call of [`Self::measure_next_size`].
    pub size_results: Vec<SizeResult>,
    ranges: Vec<TunedRange>,
}

impl ConfigSearch {
    /// `sample_seconds` is the target duration of each sample.
    pub fn new(collective: Collective, sample_seconds: f64) -> Self {
        Self {
            collective,
            sample_seconds,
            pruned_pairs: BTreeSet::new(),
            size_results: Vec::new(),
            ranges: Vec::new(),
        }
    }

    /// Measures `message_bytes`, and selects configurations for the sizes since the previous call.
    pub fn measure_next_size(
        &mut self,
        bench: &mut impl Benchmark,
        message_bytes: usize,
    ) -> &SizeResult {
        let previous_result = self.size_results.pop();
        let previous_best_config =
            previous_result.as_ref().and_then(|previous_result| previous_result.best_config);
        let mut size_result =
            self.search_size(bench, message_bytes, previous_best_config.as_slice());
        if let Some(mut previous_result) = previous_result {
            self.bisect_range(bench, &mut previous_result, &mut size_result, MAX_BISECTION_COUNT);
            self.size_results.push(previous_result);
        }
        self.size_results.push(size_result);
        &self.size_results[self.size_results.len() - 1]
    }

    /// Returns the ranges that have a speedup, in order. None extends beyond the measured sizes.
    pub fn list_ranges(&self) -> impl Iterator<Item = TunedRange> {
        let last_range = self.size_results.last().and_then(|last_result| {
            Some(TunedRange {
                size_range: last_result.message_bytes..=last_result.message_bytes,
                config: last_result.best_config?,
            })
        });
        self.ranges.iter().cloned().chain(last_range).coalesce(|lower_range, upper_range| {
            if lower_range.config == upper_range.config
                && lower_range.size_range.end() + 1 == *upper_range.size_range.start()
            {
                Ok(TunedRange {
                    size_range: *lower_range.size_range.start()..=*upper_range.size_range.end(),
                    ..lower_range
                })
            } else {
                Err((lower_range, upper_range))
            }
        })
    }

    /// Returns the configuration of the range that contains `message_bytes`.
    pub fn find_config(&self, message_bytes: usize) -> Option<CollConfig> {
        self.list_ranges()
            .find(|range| range.size_range.contains(&message_bytes))
            .map(|range| range.config)
    }

    /// Times `config` against the fastest that can be forced. That one is timed again, since the
    /// minimum of many noisy scores is biased.
    pub fn verify_config(
        &mut self,
        bench: &mut impl Benchmark,
        message_bytes: usize,
        config: Option<CollConfig>,
    ) -> SizeResult {
        let fastest_config =
            self.search_size(bench, message_bytes, config.as_slice()).find_fastest_config();
        let configs = config.into_iter().chain([fastest_config]).dedup().collect_vec();
        self.compare_configs(bench, message_bytes, &configs)
    }

    /// Estimates every configuration, and then compares the fastest and `previous_best_configs`.
    fn search_size(
        &mut self,
        bench: &mut impl Benchmark,
        message_bytes: usize,
        previous_best_configs: &[CollConfig],
    ) -> SizeResult {
        let case = BenchCase { collective: self.collective, message_bytes };
        let mut query = bench.capture_query(case);
        let pairs = iproduct!(Algorithm::ALL, Protocol::ALL)
            .filter(|&(&algorithm, &protocol)| {
                query.as_cost_table().get(algorithm, protocol).is_some()
            })
            .map(|(&algorithm, &protocol)| CollConfig::from_pair(algorithm, protocol))
            .filter(|pair| !self.pruned_pairs.contains(pair));
        let pair_estimates = self.prefilter_configs(bench, case, pairs.collect());
        if message_bytes >= MIN_PRUNE_BYTES {
            let slow_pairs = pair_estimates.iter().filter(|pair| {
                pair.duration_seconds > PRUNE_RATIO * pair_estimates[0].duration_seconds
            });
            self.pruned_pairs.extend(slow_pairs.map(|pair| pair.config));
        }
        let top_estimates = &pair_estimates[..pair_estimates.len().min(TOP_ESTIMATE_COUNT)];
        let variants = self.prefilter_configs(
            bench,
            case,
            list_channel_variants(top_estimates, message_bytes),
        );

        let mut configs = previous_best_configs.to_vec();
        configs.extend(pair_estimates.iter().take(2).map(|pair| pair.config));
        for top_estimate in top_estimates {
            configs.extend(select_channel_variants(top_estimate.config, &variants));
        }
        self.compare_configs(bench, message_bytes, &configs.into_iter().unique().collect_vec())
    }

    /// Returns an estimate for each of `configs`, the fastest first. A stall can only add time, so
    /// the estimate is the lesser of two samples.
    fn prefilter_configs(
        &self,
        bench: &mut impl Benchmark,
        case: BenchCase,
        configs: Vec<CollConfig>,
    ) -> Vec<Estimate> {
        let estimates = configs.into_iter().map(|config| {
            let warm_up_seconds = bench.measure_seconds(case, config, 1);
            let iteration_count = self.get_iteration_count(warm_up_seconds * 2.0);
            let [first_seconds, second_seconds] =
                [(); 2].map(|()| bench.measure_seconds(case, config, iteration_count));
            Estimate { config, duration_seconds: first_seconds.min(second_seconds) }
        });
        estimates.sorted_by(|a, b| a.duration_seconds.total_cmp(&b.duration_seconds)).collect()
    }

    fn get_iteration_count(&self, seconds_per_iteration: f64) -> usize {
        ((self.sample_seconds / seconds_per_iteration) as usize).clamp(1, MAX_ITERATION_COUNT)
    }

    /// Times `configs` and NCCL's default in interleaved rounds, so that drift affects all equally.
    /// Of speedups that tie, the earliest in `configs` is selected.
    fn compare_configs(
        &self,
        bench: &mut impl Benchmark,
        message_bytes: usize,
        configs: &[CollConfig],
    ) -> SizeResult {
        let case = BenchCase { collective: self.collective, message_bytes };
        let unforced_config = CollConfig::default();
        let default_config =
            match bench.capture_query(case).as_cost_table().find_min_cost_pair(unforced_config) {
                Some((algorithm, protocol)) => CollConfig::from_pair(algorithm, protocol),
                None => unforced_config,
            };
        let forced_configs = configs.iter().copied().filter(|&config| config != default_config);
        let mut candidates = Vec::new();
        for config in [unforced_config].into_iter().chain(forced_configs) {
            bench.verify_output(case, config);
            let estimated_seconds = bench.measure_seconds(case, config, 2);
            candidates.push(Candidate { config, estimated_seconds, samples: Vec::new() });
        }
        self.collect_samples(bench, case, &mut candidates, configs.len() > 2);

        let baseline = &candidates[0].samples;
        let mut scores = BTreeMap::new();
        for Candidate { config, samples, .. } in &candidates[1..] {
            scores.insert(*config, Score::new(samples, baseline));
        }
        scores.insert(default_config, Score::BASELINE);
        let mut faster_configs =
            configs.iter().copied().filter(|config| scores[config].is_speedup());
        let best_ratio =
            faster_configs.clone().map(|config| scores[&config].time_ratio).fold(1.0, f64::min);
        let best_config =
            faster_configs.find(|config| scores[config].time_ratio <= best_ratio * TIE_FACTOR);
        let default_seconds = compute_median(baseline.clone());
        SizeResult { message_bytes, default_config, default_seconds, scores, best_config }
    }

    /// Samples each candidate once per round, in alternating order. The first is NCCL's default.
    fn collect_samples(
        &self,
        bench: &mut impl Benchmark,
        case: BenchCase,
        candidates: &mut [Candidate],
        may_stop_early: bool,
    ) {
        let estimates = candidates.iter().map(|candidate| candidate.estimated_seconds);
        let min_seconds = estimates.fold(f64::MAX, f64::min);
        for round_index in 0..MAX_ROUND_COUNT {
            let may_be_speedup = |candidate: &Candidate| {
                Score::new(&candidate.samples, &candidates[0].samples).time_ratio
                    <= MAX_FASTER_TIME_RATIO
            };
            if round_index == MIN_ROUND_COUNT
                && may_stop_early
                && !candidates.iter().any(may_be_speedup)
            {
                break;
            }
            for order_index in 0..candidates.len() {
                let index = if round_index % 2 == 0 {
                    order_index
                } else {
                    candidates.len() - 1 - order_index
                };
                let Candidate { config, estimated_seconds, samples } = &mut candidates[index];
                // A short run costs more per iteration, so all within 3x get the same count.
                let iteration_count =
                    self.get_iteration_count(min_seconds.max(*estimated_seconds / 3.0));
                samples.push(bench.measure_seconds(case, *config, iteration_count));
            }
        }
    }

    fn measure_score(
        &self,
        bench: &mut impl Benchmark,
        message_bytes: usize,
        config: CollConfig,
    ) -> Score {
        self.compare_configs(bench, message_bytes, &[config]).scores[&config]
    }

    /// Assigns the sizes from `lower_result` up to `upper_result` only a configuration that was
    /// measured at both ends. Where none is best at both, it bisects, at most
    /// `remaining_bisection_count` levels deep.
    fn bisect_range(
        &mut self,
        bench: &mut impl Benchmark,
        lower_result: &mut SizeResult,
        upper_result: &mut SizeResult,
        remaining_bisection_count: usize,
    ) {
        let best_configs = [lower_result.best_config, upper_result.best_config]
            .into_iter()
            .flatten()
            .dedup()
            .collect_vec();
        for bound_result in [&mut *lower_result, &mut *upper_result] {
            if let Some(&config) =
                best_configs.iter().find(|config| !bound_result.scores.contains_key(config))
            {
                bound_result
                    .scores
                    .insert(config, self.measure_score(bench, bound_result.message_bytes, config));
            }
        }
        let mut selected_config =
            find_common_best_config(&best_configs, [lower_result, upper_result]);
        if selected_config.is_none() && !best_configs.is_empty() {
            let geometric_mean = (lower_result.message_bytes as f64
                * upper_result.message_bytes as f64)
                .sqrt() as usize;
            let middle_bytes = geometric_mean / SIZE_ALIGNMENT * SIZE_ALIGNMENT;
            if remaining_bisection_count > 0 && middle_bytes > lower_result.message_bytes {
                // Where the best configuration changes, a third configuration may be faster than
                // both.
                let mut middle_result = match remaining_bisection_count {
                    MAX_BISECTION_COUNT => self.search_size(bench, middle_bytes, &best_configs),
                    _ => self.compare_configs(bench, middle_bytes, &best_configs),
                };
                self.bisect_range(
                    bench,
                    lower_result,
                    &mut middle_result,
                    remaining_bisection_count - 1,
                );
                return self.bisect_range(
                    bench,
                    &mut middle_result,
                    upper_result,
                    remaining_bisection_count - 1,
                );
            }
            selected_config =
                find_fastest_config_without_slowdown(&best_configs, [lower_result, upper_result]);
        }
        let Some(config) = selected_config else { return };
        // The time jumps with the chunk count, so a small speedup must also hold at an aligned
        // size.
        let alignment =
            (1 << lower_result.message_bytes.ilog2().saturating_sub(3)).max(SIZE_ALIGNMENT);
        let aligned_bytes =
            lower_result.message_bytes.midpoint(upper_result.message_bytes) / alignment * alignment;
        let is_narrow_range = remaining_bisection_count < MAX_BISECTION_COUNT - 1;
        let is_safe_speedup = [&*lower_result, &*upper_result]
            .iter()
            .all(|bound_result| bound_result.get_time_ratio(Some(config)) <= MAX_SAFE_TIME_RATIO);
        if is_narrow_range
            || is_safe_speedup
            || self.measure_score(bench, aligned_bytes, config).time_ratio <= 1.0
        {
            self.ranges.push(TunedRange {
                size_range: lower_result.message_bytes..=upper_result.message_bytes - 1,
                config,
            });
        }
    }
}

/// Returns each of `top_estimates`, which is sorted by time, with each useful channel count.
fn list_channel_variants(top_estimates: &[Estimate], message_bytes: usize) -> Vec<CollConfig> {
    let channel_counts = CHANNEL_COUNTS.into_iter().filter(|&channel_count| {
        message_bytes >= MIN_BYTES_PER_CHANNEL * usize::from(channel_count.max(2))
    });
    iproduct!(top_estimates, channel_counts)
        .filter(|(pair, _)| {
            pair.duration_seconds < MAX_TOP_ESTIMATE_RATIO * top_estimates[0].duration_seconds
        })
        .map(|(pair, channel_count)| CollConfig {
            channel_count: Some(channel_count),
            ..pair.config
        })
        .collect()
}

/// Returns the variant of `pair` with the fewest channels that ties with its fastest, and then the
/// fastest. NCCL caps the channel count, so several may be equivalent, and the lowest leaves the
/// most SMs to the job. `variants` is sorted by time.
fn select_channel_variants(pair: CollConfig, variants: &[Estimate]) -> Vec<CollConfig> {
    let variants = variants
        .iter()
        .filter(|variant| CollConfig { channel_count: None, ..variant.config } == pair)
        .collect_vec();
    let Some(fastest_variant) = variants.first() else { return Vec::new() };
    let tied_variants = variants.iter().filter(|variant| {
        variant.duration_seconds <= fastest_variant.duration_seconds * TIE_FACTOR
    });
    let fewest_channels_variant = tied_variants.min_by_key(|variant| variant.config.channel_count);
    fewest_channels_variant
        .into_iter()
        .chain([fastest_variant])
        .map(|variant| variant.config)
        .collect()
}

/// Returns the first of `best_configs` that is no slower than the best configuration at both
/// `bounds`. A speedup that has shrunk to a tie with the default at one end may be a loss in
/// between, so it does not qualify.
fn find_common_best_config(
    best_configs: &[CollConfig],
    bounds: [&SizeResult; 2],
) -> Option<CollConfig> {
    best_configs.iter().copied().find(|&config| {
        bounds.iter().all(|bound_result| {
            (bound_result.best_config.is_some() || bound_result.default_config == config)
                && bound_result.is_no_slower(config, bound_result.best_config)
        })
    })
}

/// Returns the fastest of the `best_configs` that are no slower than the default at both `bounds`.
fn find_fastest_config_without_slowdown(
    best_configs: &[CollConfig],
    bounds: [&SizeResult; 2],
) -> Option<CollConfig> {
    let sum_ratios = |config| {
        bounds.iter().map(|bound_result| bound_result.get_time_ratio(Some(config))).sum::<f64>()
    };
    best_configs
        .iter()
        .copied()
        .filter(|&config| bounds.iter().all(|bound_result| bound_result.is_no_slower(config, None)))
        .min_by(|&a, &b| sum_ratios(a).total_cmp(&sum_ratios(b)))
}
