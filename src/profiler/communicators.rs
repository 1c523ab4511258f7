//! The communicators of this process. No event call takes the lock here.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use itertools::Itertools;
use parking_lot::Mutex;

use super::handle::EventHandle;
use super::recorder::Recorder;
use super::sampler::Sampler;
use crate::config::ProfilerEvents;
use crate::stats::communicator::{CommunicatorState, format_communicator_id};
use crate::wire::peer_info::Membership;

/// The closed communicators that stay in the snapshot.
const MAX_CLOSED_COUNT: usize = 8;
/// The ranks that a handshake carries.
const MAX_MEMBERSHIP_COUNT: usize = 64;
const MAX_NAME_CHARS: usize = 128;

/// The arguments of the profiler's `init`.
pub struct CommunicatorInfo {
    /// NCCL's `commHash`.
    pub comm_hash: u64,
    /// Its `commName`.
    pub name: Option<String>,
    /// The local rank.
    pub rank: u32,
    /// The size of the communicator.
    pub rank_count: u32,
    /// The number of its nodes.
    pub node_count: u32,
    /// Whether NCCL emits `CollApi` events.
    pub has_api_events: bool,
}

/// How long an open communicator has made no progress.
pub struct IdleStatus {
    /// The communicator's context.
    pub context: EventHandle,
    /// See [`Sampler::progress_epoch`].
    pub progress_epoch: u64,
    /// See [`Sampler::idle_duration`].
    pub idle_duration: Duration,
    /// `NCCL_RUSTNET_STALL_TIMEOUT`.
    pub stall_timeout: Duration,
}

/// The open communicators, and the final states of the last closed ones.
#[derive(Default)]
pub struct CommunicatorTable {
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Oldest first.
    samplers: Vec<Sampler>,
    closed_states: VecDeque<CommunicatorState>,
}

impl CommunicatorTable {
    /// Returns the new context, or `None` if no recorder is available.
    pub fn open_communicator(
        &self,
        communicator_info: CommunicatorInfo,
        events: ProfilerEvents,
        stall_timeout: Duration,
    ) -> Option<EventHandle> {
        let CommunicatorInfo { comm_hash, name, rank, rank_count, node_count, has_api_events } =
            communicator_info;
        let mut entries = self.entries.lock();
        let recorder = Recorder::acquire_slot(rank, rank_count, events == ProfilerEvents::Kernel)?;
        let identity = CommunicatorState {
            id: format_communicator_id(comm_hash),
            name: name.map(|name| name.chars().take(MAX_NAME_CHARS).collect()),
            rank,
            rank_count,
            node_count,
            events,
            stall_timeout_seconds: stall_timeout.as_secs_f64(),
            call_count: has_api_events.then_some(0),
            ..CommunicatorState::default()
        };
        entries.samplers.push(Sampler::new(recorder, identity));
        Some(recorder.context())
    }

    /// Keeps the final state of `context`, and frees its recorder.
    pub fn close_communicator(&self, context: EventHandle) {
        let mut entries = self.entries.lock();
        let Some(index) =
            entries.samplers.iter().position(|sampler| sampler.recorder().context() == context)
        else {
            return;
        };
        let mut sampler = entries.samplers.remove(index);
        sampler.take_sample(Instant::now());
        if entries.closed_states.len() == MAX_CLOSED_COUNT {
            entries.closed_states.pop_front();
        }
        entries.closed_states.push_back(CommunicatorState {
            is_closed: true,
            timings: Vec::new(),
            ..sampler.build_full_state()
        });
        sampler.recorder().release_slot();
    }

    /// Returns the ranks of the newest open communicators.
    pub fn list_memberships(&self) -> Vec<Membership> {
        let entries = self.entries.lock();
        let identities =
            entries.samplers.iter().rev().take(MAX_MEMBERSHIP_COUNT).map(Sampler::identity);
        identities
            .map(|state| Membership { communicator_id: state.id.clone(), rank: state.rank })
            .collect()
    }

    /// Samples each open communicator.
    pub fn take_samples(&self) -> Vec<IdleStatus> {
        let mut entries = self.entries.lock();
        let now = Instant::now();
        let take_sample = |sampler: &mut Sampler| {
            sampler.take_sample(now);
            IdleStatus {
                context: sampler.recorder().context(),
                progress_epoch: sampler.progress_epoch(),
                idle_duration: sampler.idle_duration(),
                stall_timeout: Duration::from_secs_f64(sampler.identity().stall_timeout_seconds),
            }
        };
        entries.samplers.iter_mut().map(take_sample).collect()
    }

    /// Returns the state of `context` without statistics, if it is open.
    pub fn build_state(&self, context: EventHandle) -> Option<CommunicatorState> {
        let entries = self.entries.lock();
        entries
            .samplers
            .iter()
            .find(|sampler| sampler.recorder().context() == context)
            .map(Sampler::build_state)
    }

    /// Returns at most `max_count` states without statistics: those of `requested_ids`, and then the
    /// others that have a running operation.
    pub fn list_relevant_states(
        &self,
        requested_ids: &[&str],
        max_count: usize,
    ) -> Vec<CommunicatorState> {
        let entries = self.entries.lock();
        let is_requested = |state: &CommunicatorState| requested_ids.contains(&&*state.id);
        let samplers = entries
            .samplers
            .iter()
            .filter(|sampler| is_requested(sampler.identity()) || sampler.has_running_operation());
        let closed_states = entries.closed_states.iter().filter(|state| is_requested(state));
        let states = samplers
            .map(Sampler::build_state)
            .chain(closed_states.map(CommunicatorState::copy_without_statistics));
        states.sorted_by_key(|state| Reverse(is_requested(state))).take(max_count).collect()
    }

    /// Samples the open communicators, and returns every state for the snapshot.
    pub fn collect_full_states(&self) -> Vec<CommunicatorState> {
        self.take_samples();
        let entries = self.entries.lock();
        entries
            .samplers
            .iter()
            .map(Sampler::build_full_state)
            .chain(entries.closed_states.iter().cloned())
            .collect()
    }
}
