//! Differences between NCCL's versions, and other plugins that NCCL could load.

#[allow(unsafe_code)]
pub mod library_alias;
mod quirks;
pub mod vendor_plugin;
mod version;
pub mod wrap_decision;

pub use quirks::{NCCL_WITHOUT_GIN, NetAbiQuirks, Quirks, get_quirks};
pub use version::NcclVersion;
