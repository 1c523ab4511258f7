//! Runs NCCL collectives as an application does: loads libnccl, creates ranks, and times and
//! verifies their operations. `rustnet tune` and `benches/collectives` use it; the plugin does not.

#[allow(unsafe_code)]
mod device_buffer;
mod executor;
mod input;
#[allow(unsafe_code)]
mod nccl;
mod rank;
mod rank_group;

pub use input::{InputSource, Sequence};
pub use nccl::{CollectiveOp, DataType, NcclLibrary, OperationKind, open_tuner};
pub use rank::LocalRank;
pub use rank_group::{LaunchConfig, LibraryCopies, RankGroup, Timing};
