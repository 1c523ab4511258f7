//! Collectives, algorithms and protocols, by NCCL's enum values and by their names in a profile.

use std::fmt;

use super::error::FieldError;

/// Defines an enum whose variants are in the order of NCCL's enum, each with its name in a profile.
macro_rules! define_named_enum {
    ($(#[$doc:meta])* $type:ident { $($variant:ident = $name:literal),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $type { $(#[doc = concat!("`", $name, "` in a profile.")] $variant),+ }

        impl $type {
            /// Every variant, indexed by NCCL's value.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
            const NAMES: &[&str] = &[$($name),+];

            /// Returns the variant that has `value` in NCCL's enum, or `None` for an unknown value.
            pub fn from_nccl_value(value: i32) -> Option<Self> {
                Self::ALL.get(usize::try_from(value).ok()?).copied()
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(Self::NAMES[*self as usize])
            }
        }

        impl std::str::FromStr for $type {
            type Err = FieldError;

            fn from_str(text: &str) -> Result<Self, FieldError> {
                let normalized_name = normalize_name(text);
                match Self::NAMES.iter().position(|name| normalize_name(name) == normalized_name) {
                    Some(index) => Ok(Self::ALL[index]),
                    None => Err(FieldError::UnknownName { expected_names: Self::NAMES }),
                }
            }
        }
    };
}

define_named_enum! {
    /// The members of `ncclFunc_t` for which NCCL calls a tuner.
    Collective {
        Broadcast = "broadcast",
        Reduce = "reduce",
        AllGather = "allgather",
        ReduceScatter = "reducescatter",
        AllReduce = "allreduce"
    }
}
define_named_enum! {
    /// `NCCL_ALGO_*`.
    Algorithm {
        Tree = "tree",
        Ring = "ring",
        CollNetDirect = "collnet_direct",
        CollNetChain = "collnet_chain",
        Nvls = "nvls",
        NvlsTree = "nvls_tree",
        Pat = "pat"
    }
}
define_named_enum! {
    /// `NCCL_PROTO_*`.
    Protocol { Ll = "ll", Ll128 = "ll128", Simple = "simple" }
}

impl Collective {
    /// Whether the collective has a root rank. The root uses both buffers and other ranks only one,
    /// so NCCL's `regBuff` can then differ by rank.
    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce)
    }
}

/// Returns `name` in lower case and without word separators, for comparison.
pub(super) fn normalize_name(name: &str) -> String {
    name.replace(['_', '-', ' '], "").to_ascii_lowercase()
}

/// How to run a collective. NCCL selects each field that is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CollConfig {
    /// The algorithm.
    pub algorithm: Option<Algorithm>,
    /// The protocol.
    pub protocol: Option<Protocol>,
    /// NCCL's `nChannels`.
    pub channel_count: Option<u8>,
}

impl CollConfig {
    /// Returns a configuration that leaves only the channel count to NCCL.
    pub fn from_pair(algorithm: Algorithm, protocol: Protocol) -> Self {
        Self { algorithm: Some(algorithm), protocol: Some(protocol), channel_count: None }
    }

    /// Whether this configuration is compatible with `algorithm` and `protocol`.
    pub fn allows_pair(self, algorithm: Algorithm, protocol: Protocol) -> bool {
        self.algorithm.is_none_or(|selected_algorithm| selected_algorithm == algorithm)
            && self.protocol.is_none_or(|selected_protocol| selected_protocol == protocol)
    }
}

/// NCCL's `collCostTable`. NCCL runs the entry with the lowest cost that is not negative.
pub struct CostTable<'a> {
    /// The estimated times in microseconds, one row for each algorithm.
    pub table: &'a mut [f32],
    /// The length of a row.
    pub protocol_count: usize,
}

impl CostTable<'_> {
    fn get_index(&self, algorithm: Algorithm, protocol: Protocol) -> Option<usize> {
        let index = algorithm as usize * self.protocol_count + protocol as usize;
        ((protocol as usize) < self.protocol_count && index < self.table.len()).then_some(index)
    }

    /// Returns the cost of the pair, or `None` if NCCL cannot run it.
    pub fn get(&self, algorithm: Algorithm, protocol: Protocol) -> Option<f32> {
        Some(self.table[self.get_index(algorithm, protocol)?]).filter(|cost| *cost >= 0.0)
    }

    /// Returns the pair that NCCL would select among those that `config` allows.
    pub fn find_min_cost_pair(&self, config: CollConfig) -> Option<(Algorithm, Protocol)> {
        let algorithms = config.algorithm.as_ref().map_or(Algorithm::ALL, std::slice::from_ref);
        let protocols = config.protocol.as_ref().map_or(Protocol::ALL, std::slice::from_ref);
        itertools::iproduct!(algorithms, protocols)
            .filter_map(|(&algorithm, &protocol)| {
                Some((self.get(algorithm, protocol)?, (algorithm, protocol)))
            })
            .min_by(|(left_cost, _), (right_cost, _)| left_cost.total_cmp(right_cost))
            .map(|(_, pair)| pair)
    }

    /// Zeroes the cheapest entry that `config` allows, and returns the configuration that NCCL will
    /// then run. Returns `None` and changes nothing if NCCL can run no such entry.
    pub fn force_config(&mut self, config: CollConfig, node_count: usize) -> Option<CollConfig> {
        let (algorithm, protocol) = self.find_min_cost_pair(config)?;
        self.table[self.get_index(algorithm, protocol)?] = 0.0;
        // On CollNet, NCCL does not cap the count to the channels that exist.
        let uses_collnet = matches!(algorithm, Algorithm::CollNetDirect | Algorithm::CollNetChain)
            || (algorithm == Algorithm::Nvls && node_count != 1);
        let channel_count = config.channel_count.filter(|_| !uses_collnet);
        Some(CollConfig { channel_count, ..CollConfig::from_pair(algorithm, protocol) })
    }
}

impl fmt::Display for CollConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let field_texts = [
            self.algorithm.map(|algorithm| algorithm.to_string()),
            self.protocol.map(|protocol| protocol.to_string()),
            self.channel_count.map(|channel_count| format!("{channel_count}ch")),
        ];
        f.pad(&Vec::from_iter(field_texts.into_iter().flatten()).join("/"))
    }
}
