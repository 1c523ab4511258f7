//! The hook through which `rustnet tune` sets the configuration in the library that NCCL has loaded,
//! so that one communicator can measure every configuration. A job never uses it.

use std::sync::OnceLock;

use parking_lot::Mutex;

use super::config::{Algorithm, CollConfig, CostTable, Protocol};
use super::rules::CommSize;

/// The exported function. Its suffix is the revision of [`RawCollConfig`] and [`LastQuery`].
pub const SYMBOL: &str = "rustnet_tuner_trial_1";
/// The type of the function [`SYMBOL`].
pub type SetConfigFn = extern "C" fn(RawCollConfig) -> LastQuery;

/// Global because [`SYMBOL`] takes no context, and is called before NCCL loads the tuner.
static FORCED_CONFIG: OnceLock<ForcedConfig> = OnceLock::new();

/// A [`CollConfig`] as NCCL's enum values, with -1 for each field that NCCL selects.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RawCollConfig {
    algorithm: i32,
    protocol: i32,
    channel_count: i32,
}

impl From<CollConfig> for RawCollConfig {
    fn from(config: CollConfig) -> Self {
        Self {
            algorithm: config.algorithm.map_or(-1, |algorithm| algorithm as i32),
            protocol: config.protocol.map_or(-1, |protocol| protocol as i32),
            channel_count: config.channel_count.map_or(-1, i32::from),
        }
    }
}

/// The arguments of NCCL's most recent `getCollInfo` call.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LastQuery {
    /// The communicator's node count, or 0 if NCCL has made no call.
    pub node_count: usize,
    /// NCCL's costs by algorithm and protocol, with -1 for each pair that it cannot run.
    pub table: [[f32; Protocol::ALL.len()]; Algorithm::ALL.len()],
}

impl LastQuery {
    /// A view of `table`.
    pub fn as_cost_table(&mut self) -> CostTable<'_> {
        CostTable { table: self.table.as_flattened_mut(), protocol_count: Protocol::ALL.len() }
    }
}

#[derive(Default)]
pub(super) struct ForcedConfig(Mutex<(CollConfig, LastQuery)>);

/// Returns `None` unless [`set_forced_config`] has been called.
#[inline]
pub(super) fn get_forced_config() -> Option<&'static ForcedConfig> {
    FORCED_CONFIG.get()
}

/// Applies `raw_config` to every later collective, and returns NCCL's most recent query.
pub(crate) fn set_forced_config(raw_config: RawCollConfig) -> LastQuery {
    let (config, last_query) = &mut *FORCED_CONFIG.get_or_init(ForcedConfig::default).0.lock();
    *config = CollConfig {
        algorithm: Algorithm::from_nccl_value(raw_config.algorithm),
        protocol: Protocol::from_nccl_value(raw_config.protocol),
        channel_count: raw_config.channel_count.try_into().ok(),
    };
    *last_query
}

impl ForcedConfig {
    /// Records `costs` as the last query, and then forces the configuration in it.
    pub(super) fn select_config(
        &self,
        comm_size: CommSize,
        costs: &mut CostTable,
    ) -> Option<CollConfig> {
        let (config, last_query) = &mut *self.0.lock();
        last_query.node_count = comm_size.node_count;
        for (&algorithm, &protocol) in itertools::iproduct!(Algorithm::ALL, Protocol::ALL) {
            last_query.table[algorithm as usize][protocol as usize] =
                costs.get(algorithm, protocol).unwrap_or(-1.0);
        }
        costs.force_config(*config, comm_size.node_count)
    }
}
