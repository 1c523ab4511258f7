//! The values of `NCCL_RUSTNET_PROFILER_EVENTS`.

use serde::{Deserialize, Serialize};

use super::ValueError;
use super::nccl_value::trim_quotes;

/// Which of NCCL's profiler events are requested. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProfilerEvents {
    /// The calls and launches of operations.
    Calls,
    /// The proxy thread's network operations and their steps.
    #[default]
    Network,
    /// The start and end of each kernel channel.
    Kernel,
}

/// Parses a level's name in any case.
pub fn parse_profiler_events(text: &str) -> Result<ProfilerEvents, ValueError> {
    match trim_quotes(text).to_ascii_lowercase().as_str() {
        "calls" => Ok(ProfilerEvents::Calls),
        "network" => Ok(ProfilerEvents::Network),
        "kernel" => Ok(ProfilerEvents::Kernel),
        _ => Err(ValueError::NotProfilerEvents),
    }
}
