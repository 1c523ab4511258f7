//! NCCL's profiler events, and the diagnosis of stalls and stragglers. See `docs/profiler.md`.
//!
//! ```text
//! NCCL's threads ──► Recorder ──► Sampler ──► CommunicatorState ──► snapshot ──► rustnet top
//!                                                  │                    │             │
//!                       sessions ◄──────────► StallMonitor ◄────────────┘             ▼
//!                                                  └──────────────────────────► diagnose_stalls
//! ```

mod communicators;
mod diagnosis;
mod handle;
mod monitor;
mod peers;
mod record;
mod recorder;
mod report;
mod sampler;
mod stall;
mod straggler;

use std::sync::{Arc, Once};
use std::time::Duration;

pub use communicators::CommunicatorInfo;
use communicators::CommunicatorTable;
pub use diagnosis::diagnose_stalls;
pub(crate) use handle::{EventHandle, HandleKind};
use monitor::StallMonitor;
use peers::PeerDirectory;
pub(crate) use recorder::{ProxyOpEvent, Recorder};
pub use report::ProcessReport;
pub use stall::{Cause, Stall, Suspect, format_list};
pub use straggler::{Straggler, find_stragglers};

use crate::config::{ProfilerEvents, Settings};
use crate::control::ControlPlane;
use crate::stats::communicator::CommunicatorState;
use crate::stats::snapshot::LinkStats;
use crate::stats::{CommunicatorSource, Stats, StatsConfig};
use crate::thread;
use crate::wire::peer_info::Membership;

/// The profiler's settings.
#[derive(Clone, Debug)]
pub struct ProfilerConfig {
    /// Which events are requested.
    pub events: ProfilerEvents,
    /// The time with no progress after which a stall is reported.
    pub stall_timeout: Duration,
    /// Where the snapshots of the node's other processes are.
    pub stats: StatsConfig,
}

impl ProfilerConfig {
    /// Copies the values from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            events: settings.profiler_events.unwrap_or(ProfilerEvents::Network),
            stall_timeout: settings.stall_timeout,
            stats: StatsConfig::from_settings(settings),
        }
    }
}

/// The profiler of one process. It has no thread until the first communicator is opened.
pub struct Profiler {
    config: ProfilerConfig,
    communicators: CommunicatorTable,
    peers: PeerDirectory,
    monitor_start_once: Once,
}

impl Profiler {
    /// Returns a profiler with no communicator.
    pub fn new(config: ProfilerConfig) -> Self {
        Self {
            config,
            communicators: CommunicatorTable::default(),
            peers: PeerDirectory::default(),
            monitor_start_once: Once::new(),
        }
    }

    /// The events that are requested from NCCL.
    pub fn events(&self) -> ProfilerEvents {
        self.config.events
    }

    /// Starts to record a communicator, and returns its context. That is null for a single rank, and
    /// if no recorder is free. `get_stats` is called only for the first communicator.
    pub(crate) fn open_communicator(
        &'static self,
        communicator_info: CommunicatorInfo,
        get_stats: impl FnOnce(StatsConfig) -> Stats,
    ) -> EventHandle {
        if communicator_info.rank_count < 2 {
            return EventHandle::default();
        }
        self.monitor_start_once.call_once(|| {
            let stats = get_stats(self.config.stats.clone());
            stats.set_communicator_source(self);
            let mut monitor = StallMonitor::new(
                &self.communicators,
                &self.peers,
                stats,
                self.config.stats.clone(),
            );
            if let Err(error) = thread::spawn_loop("rustnet-stall", move || monitor.run_iteration())
            {
                tracing::warn!("stalls will not be logged: cannot start a thread: {error}");
            }
        });
        let context = self.communicators.open_communicator(
            communicator_info,
            self.config.events,
            self.config.stall_timeout,
        );
        context.unwrap_or_else(|| {
            tracing::warn!(
                "a communicator is not profiled: 1024 are open already, or memory is exhausted"
            );
            EventHandle::default()
        })
    }

    /// Ends the recording of `context`. An unknown context is ignored.
    pub(crate) fn close_communicator(&self, context: EventHandle) {
        self.communicators.close_communicator(context);
    }

    /// Returns this process's ranks, for the handshake of a connection.
    pub fn list_memberships(&self) -> Vec<Membership> {
        self.communicators.list_memberships()
    }

    /// Lets the profiler learn the peers of `control`'s sessions, and exchange reports with them.
    pub fn attach_control_plane(&'static self, control: &Arc<ControlPlane>) {
        self.peers.attach_control_plane(control);
    }
}

impl CommunicatorSource for Profiler {
    fn collect_states(&self, links: &mut [LinkStats]) -> Vec<CommunicatorState> {
        let states = self.communicators.collect_full_states();
        for link in links.iter_mut().filter(|link| link.connection_count > 0) {
            link.communicators = self.peers.list_shared_communicators(&link.key.peer.id, &states);
        }
        states
    }
}
