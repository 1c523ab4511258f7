//! The search, on a model of a cluster whose true times are known.

use rustnet::tuner::forced_config::LastQuery;
use rustnet::tuner::{Algorithm::Ring, CollConfig, Collective, Protocol};

use super::search::{BenchCase, Benchmark, ConfigSearch};

struct ClusterModel {
    /// The size up to which NCCL selects LL. LL is really faster only up to 20 kB.
    max_ll_bytes: usize,
    /// If LL128 can run, it is the fastest from 17 to 32 kB: between two measured sizes.
    has_ll128: bool,
    rng: fastrand::Rng,
}

impl ClusterModel {
    fn new(max_ll_bytes: usize, has_ll128: bool, seed: u64) -> Self {
        Self { max_ll_bytes, has_ll128, rng: fastrand::Rng::with_seed(seed) }
    }

    fn get_default_protocol(&self, message_bytes: usize) -> Protocol {
        if message_bytes <= self.max_ll_bytes { Protocol::Ll } else { Protocol::Simple }
    }

    fn get_true_seconds(&self, message_bytes: usize, config: CollConfig) -> f64 {
        match config.protocol.unwrap_or(self.get_default_protocol(message_bytes)) {
            Protocol::Ll => 20e-6 + message_bytes as f64 * 2e-9,
            Protocol::Ll128 if self.has_ll128 && (17_000..32_000).contains(&message_bytes) => 45e-6,
            Protocol::Ll128 => 1.0,
            Protocol::Simple => 50e-6 + message_bytes as f64 * 0.5e-9,
        }
    }

    /// Searches the powers of two from 1 KiB to 16 MiB.
    fn run_search(&mut self) -> ConfigSearch {
        let mut search = ConfigSearch::new(Collective::AllReduce, 0.01);
        for exponent in 10..=24 {
            search.measure_next_size(self, 1 << exponent);
        }
        search
    }
}

impl Benchmark for ClusterModel {
    fn capture_query(&mut self, case: BenchCase) -> LastQuery {
        let mut query = LastQuery { node_count: 2, table: [[-1.0; 3]; 7] };
        query.table[Ring as usize] = [2.0, if self.has_ll128 { 2.0 } else { -1.0 }, 2.0];
        query.table[Ring as usize][self.get_default_protocol(case.message_bytes) as usize] = 1.0;
        query
    }

    fn verify_output(&mut self, _: BenchCase, _: CollConfig) {}

    fn measure_seconds(&mut self, case: BenchCase, config: CollConfig, _: usize) -> f64 {
        let stall_factor = if self.rng.u8(..50) == 0 { 3.0 } else { 1.0 };
        self.get_true_seconds(case.message_bytes, config)
            * (1.0 + 0.04 * self.rng.f64())
            * stall_factor
    }
}

#[test]
fn unmeasured_sizes_get_near_optimal_configs() {
    for (seed, max_ll_bytes) in (0..).zip([0, 3000, 50_000, 300_000, 5_000_000]) {
        let mut model = ClusterModel::new(max_ll_bytes, false, seed);
        let search = model.run_search();
        for message_bytes in (1000..2400).map(|step| 2_f64.powf(f64::from(step) / 100.0) as usize) {
            let [tuned_seconds, default_seconds, ll_seconds, simple_seconds] = [
                search.find_config(message_bytes).unwrap_or_default(),
                CollConfig::default(),
                CollConfig::from_pair(Ring, Protocol::Ll),
                CollConfig::from_pair(Ring, Protocol::Simple),
            ]
            .map(|config| model.get_true_seconds(message_bytes, config));
            let context = format!("bytes={message_bytes} max_ll_bytes={max_ll_bytes}");
            assert!(tuned_seconds <= 1.05 * ll_seconds.min(simple_seconds), "{context}");
            assert!(tuned_seconds <= 1.03 * default_seconds, "{context}");
        }
    }
}

#[test]
fn measurement_noise_yields_no_range() {
    for seed in 0..20 {
        let search = ClusterModel::new(20_000, false, seed).run_search();
        assert_eq!(search.list_ranges().count(), 0, "seed {seed}");
    }
}

#[test]
fn best_config_between_two_measured_sizes_is_found() {
    let search = ClusterModel::new(300_000, true, 0).run_search();
    assert_eq!(search.find_config(24_000).unwrap().protocol, Some(Protocol::Ll128));
}
