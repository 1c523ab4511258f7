//! The process's profiler. It is separate from the net plugin, because NCCL also uses it when
//! another transport carries the traffic.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use crate::config::get_settings;
use crate::profiler::{CommunicatorInfo, EventHandle, Profiler, ProfilerConfig};
use crate::stats::{Stats, StatsConfig};
use crate::sys::process;
use crate::thread;

/// Returns the process's profiler.
pub fn get_profiler() -> &'static Profiler {
    static PROFILER: OnceLock<Profiler> = OnceLock::new();
    PROFILER.get_or_init(|| Profiler::new(ProfilerConfig::from_settings(get_settings())))
}

/// Starts to record a communicator, and returns its context.
pub fn open_communicator(communicator_info: CommunicatorInfo) -> EventHandle {
    get_profiler().open_communicator(communicator_info, get_or_start_stats)
}

/// Returns the statistics that the net plugin has started, or else starts them.
fn get_or_start_stats(config: StatsConfig) -> Stats {
    Stats::get_running().cloned().unwrap_or_else(|| {
        process::register_exit_handler(publish_exit);
        Stats::start_publisher(config, BTreeMap::new())
    })
}

extern "C" fn publish_exit() {
    if !process::is_forked_child() {
        _ = thread::catch_panic(|| {
            Stats::get_running().inspect(|stats| stats.publish_exit());
            Ok(())
        });
    }
}
