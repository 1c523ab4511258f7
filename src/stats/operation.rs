//! A collective or point-to-point operation, as the profiler publishes it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// NCCL's function. The JSON names are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Function {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    Send,
    Recv,
    /// A copy-engine collective, or a function of a later NCCL.
    #[serde(other)]
    Other,
}

impl Function {
    /// Every variant, in the order of the discriminants.
    pub const ALL: [Self; 8] = {
        use Function::*;
        [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, Send, Recv, Other]
    };

    /// Whether no rank can finish it before every rank has entered it.
    pub fn is_synchronizing(self) -> bool {
        matches!(self, Self::AllReduce | Self::AllGather | Self::ReduceScatter)
    }

    /// Whether NCCL treats its elements as bytes, so that ranks need agree only on the size.
    pub fn is_untyped(self) -> bool {
        matches!(self, Self::AllGather | Self::Broadcast)
    }

    /// Returns the size of the larger buffer, which is the size in nccl-tests and in a tuner profile.
    #[inline]
    pub fn compute_size_bytes(self, count: u64, data_type: DataType, rank_count: u32) -> u64 {
        let is_sharded = matches!(self, Self::AllGather | Self::ReduceScatter);
        count.saturating_mul(
            data_type.size_bytes() * u64::from(if is_sharded { rank_count } else { 1 }),
        )
    }

    /// Returns the factor from bytes per second to bus bandwidth, as nccl-tests defines it.
    pub fn compute_bus_factor(self, rank_count: u32) -> f64 {
        let remote_fraction = 1.0 - 1.0 / f64::from(rank_count);
        match self {
            Self::AllReduce => 2.0 * remote_fraction,
            Self::AllGather | Self::ReduceScatter => remote_fraction,
            _ => 1.0,
        }
    }
}

/// NCCL's data type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum DataType {
    Int8,
    Int32,
    Uint32,
    Int64,
    Uint64,
    Float16,
    Float32,
    Float64,
    Bfloat16,
    Float8e4m3,
    Float8e5m2,
    /// NCCL names it `Unknown`. A type of a later NCCL is counted as this too.
    #[serde(other)]
    Uint8,
}

impl DataType {
    /// Every variant, in the order of the discriminants.
    pub const ALL: [Self; 12] = {
        use DataType::*;
        [
            Int8, Int32, Uint32, Int64, Uint64, Float16, Float32, Float64, Bfloat16, Float8e4m3,
            Float8e5m2, Uint8,
        ]
    };

    /// Returns the variant with the discriminant `index`.
    #[inline]
    pub fn from_index(index: usize) -> Self {
        Self::ALL.get(index).copied().unwrap_or(Self::Uint8)
    }

    /// The size of one element.
    #[inline]
    pub fn size_bytes(self) -> u64 {
        match self {
            Self::Int8 | Self::Uint8 | Self::Float8e4m3 | Self::Float8e5m2 => 1,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Uint64 | Self::Float64 => 8,
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The sequence in which a rank numbers an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sequence {
    /// A collective that was called outside graph capture. Every rank sees each of these.
    Call,
    /// A collective known only by its launch: a graph replay, or any collective before NCCL 2.28.
    Launch,
    /// A send or a receive.
    P2p,
}

impl Sequence {
    /// Every variant, in the order of the discriminants.
    pub const ALL: [Self; 3] = [Self::Call, Self::Launch, Self::P2p];
}

/// The arguments on which the ranks of a collective must agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Arguments {
    /// The function.
    pub function: Function,
    /// The type of the elements.
    pub data_type: DataType,
    /// The number of elements. For all-gather and reduce-scatter, it is one rank's share.
    pub count: u64,
    /// The root of a broadcast or reduce, or the peer of a send or receive. Otherwise 0.
    pub root: u32,
}

impl Arguments {
    /// Returns a value that is equal for ranks whose arguments are compatible.
    pub fn to_comparable(self) -> Self {
        if !self.function.is_untyped() {
            return self;
        }
        let count = self.count.saturating_mul(self.data_type.size_bytes());
        Self { data_type: DataType::Int8, count, ..self }
    }
}

/// The last stage of an operation that events have shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// The application has called it.
    Called,
    /// NCCL has launched it. With no network or kernel event, it stays in this stage.
    Launched,
    /// The proxy thread or the kernel is working on it.
    Running,
    /// Its network operations, and its kernel if that is observed, have ended.
    Finished,
}

/// One operation of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    /// The sequence that `seq` counts in.
    pub sequence: Sequence,
    /// Its number in that sequence and communicator, from 1.
    pub seq: u64,
    /// What was called.
    #[serde(flatten)]
    pub arguments: Arguments,
    /// How far it has got.
    pub stage: Stage,
    /// Whether the GPU has reached its kernel, or `None` if the events cannot show that.
    #[serde(rename = "gpu_started")]
    pub has_gpu_started: Option<bool>,
}

impl Operation {
    /// Returns the function and number, such as `AllReduce 4812`.
    pub fn format_name(&self) -> String {
        format!("{:?} {}", self.arguments.function, self.seq)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Arguments { function, data_type, count, root } = self.arguments;
        write!(f, "{} ({data_type}, {count} elements", self.format_name())?;
        match function {
            Function::Broadcast | Function::Reduce => write!(f, ", root {root})"),
            Function::Send => write!(f, ", to rank {root})"),
            Function::Recv => write!(f, ", from rank {root})"),
            _ => write!(f, ")"),
        }
    }
}
