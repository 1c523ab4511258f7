//! The thread that logs stalls.
//!
//! When a communicator has made no progress for the stall timeout, its rank gathers reports and calls
//! [`diagnose_stalls`]:
//!
//! 1. It reads the node's snapshots.
//! 2. If it has a running operation, it sends its report to its session peers in that communicator,
//!    and each answers with its own, and with the evidence for any stall that it has logged.
//! 3. When it logs a cause, it sends the evidence to each of its peers, once. So the cause travels
//!    along the chain of waits to the ranks that have no session with the suspect. A rank that has
//!    logged an unknown cause logs once more if such evidence arrives later.
//!
//! A job that makes progress sends nothing. A check that finds no stall is repeated each time the idle
//! time has doubled.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::communicators::{CommunicatorTable, IdleStatus};
use super::diagnosis::diagnose_stalls;
use super::peers::{Peer, PeerDirectory};
use super::report::{Liveness, ProcessReport, StalledLink};
use super::stall::{Cause, Stall};
use crate::control::SessionKey;
use crate::stats::communicator::CommunicatorState;
use crate::stats::snapshot::{ProcessInfo, ProcessState};
use crate::stats::{Stats, StatsConfig, read_node_snapshots};

/// The time between samples while any communicator makes progress. A ring then covers 4096
/// operations a second.
const ACTIVE_SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Evidence that arrives is evaluated after this delay, which is its latency for each hop.
const RELAYED_REPORT_DELAY: Duration = Duration::from_millis(50);
const PEER_CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
/// Answers are awaited at least this long, so that the first to arrive does not decide alone.
const MIN_CHECK_DURATION: Duration = Duration::from_millis(900);
/// After this time a peer counts as unresponsive, and an unknown cause is logged as that.
const MAX_CHECK_DURATION: Duration = Duration::from_millis(3900);
/// An older report from a peer is dropped.
const MAX_REPORT_AGE: Duration = Duration::from_secs(15);
/// An older snapshot that still counts as running may be that of a process that has just been stopped.
const MAX_SNAPSHOT_AGE_SECONDS: f64 = 2.0;
// These bound a message to less than a control frame, and the traffic of one stall.
const MAX_COMMUNICATORS_PER_REPORT: usize = 4;
const MAX_STALLED_LINKS_PER_REPORT: usize = 8;
const MAX_REPORTS_PER_MESSAGE: usize = 6;
const MAX_MESSAGE_BYTES: usize = 48 << 10;
const MAX_RECIPIENT_COUNT: usize = 128;
const MAX_STORED_REPORTS: usize = 1024;

/// The JSON in a `StallReport` control message.
#[derive(Serialize, Deserialize)]
struct ReportMessage {
    /// Whether the recipient must answer, about the communicators in the sender's report.
    is_request: bool,
    /// The sender's own report, and then those that it relays.
    reports: Vec<ProcessReport>,
}

struct ReceivedReport {
    received_at: Instant,
    report: ProcessReport,
}

/// A period in which one communicator makes no progress.
struct IdlePeriod {
    progress_epoch: u64,
    started_at: Instant,
    phase: Phase,
}

enum Phase {
    /// The next check begins at this idle time.
    Waiting(Duration),
    Checking(Check),
    Logged(LoggedStall),
}

struct Check {
    started_at: Instant,
    /// The processes that a request was sent to.
    requested_ids: BTreeSet<String>,
}

struct LoggedStall {
    /// The operation and its communicator.
    label: String,
    /// The reports that show its cause.
    evidence: Vec<ProcessReport>,
    /// Whether every cause along its chain was known.
    is_conclusive: bool,
}

/// The state of the thread.
pub struct StallMonitor {
    communicators: &'static CommunicatorTable,
    peers: &'static PeerDirectory,
    stats: Stats,
    stats_config: StatsConfig,
    next_sample_time: Instant,
    next_cleanup_time: Instant,
    /// By context.
    periods: BTreeMap<u64, IdlePeriod>,
    /// By whether it was relayed, process id and communicator id. Each has one communicator.
    received_reports: BTreeMap<(bool, String, String), ReceivedReport>,
    /// Whether a relayed report has arrived since the last sample.
    has_new_relayed_report: bool,
    /// The node's snapshots, read at most once for each sample.
    node_reports: Option<Vec<ProcessReport>>,
}

/// Returns the JSON of a message, without the last reports if it would exceed a frame.
fn encode_message(is_request: bool, mut reports: Vec<ProcessReport>) -> String {
    reports.truncate(MAX_REPORTS_PER_MESSAGE);
    let mut message = ReportMessage { is_request, reports };
    loop {
        let text = serde_json::to_string(&message).unwrap_or_default();
        match &mut message.reports[..] {
            _ if text.len() <= MAX_MESSAGE_BYTES => return text,
            [report] if report.communicators.len() > 1 => _ = report.communicators.pop(),
            _ => _ = message.reports.pop(),
        }
    }
}

/// Returns the reports of the suspects along the chain of `stall`, the root cause first, with only
/// the communicators of that chain.
fn select_cause_reports(stall: &Stall, reports: &[ProcessReport]) -> Vec<ProcessReport> {
    let chain = stall.iter_chain().collect_vec();
    let is_in_chain =
        |state: &&CommunicatorState| chain.iter().any(|stall| stall.communicator == state.id);
    let suspects = chain.iter().rev().flat_map(|stall| stall.suspects.iter().take(2));
    let build_report = |process_id: &String| {
        let process_reports = reports.iter().filter(|report| report.process.id == *process_id);
        let states =
            process_reports.clone().flat_map(|report| &report.communicators).filter(is_in_chain);
        let communicators = states.unique_by(|state| (&state.id, state.rank)).cloned().collect();
        Some(ProcessReport { communicators, ..process_reports.into_iter().next()?.clone() })
    };
    suspects.map(|suspect| &suspect.process.id).unique().filter_map(build_report).collect()
}

/// Returns the stall in which the rank of `state` is waiting.
fn find_own_stall(reports: &[ProcessReport], state: &CommunicatorState) -> Option<Stall> {
    diagnose_stalls(reports)
        .into_iter()
        .find(|stall| stall.communicator == state.id && stall.waiting_ranks.contains(&state.rank))
}

impl StallMonitor {
    /// Returns a monitor that has not sampled yet.
    pub fn new(
        communicators: &'static CommunicatorTable,
        peers: &'static PeerDirectory,
        stats: Stats,
        stats_config: StatsConfig,
    ) -> Self {
        let now = Instant::now();
        Self {
            communicators,
            peers,
            stats,
            stats_config,
            next_sample_time: now,
            next_cleanup_time: now + PEER_CLEANUP_INTERVAL,
            periods: BTreeMap::new(),
            received_reports: BTreeMap::new(),
            has_new_relayed_report: false,
            node_reports: None,
        }
    }

    /// Handles the messages that arrive until the next sample is due, or takes that sample.
    pub fn run_iteration(&mut self) {
        let timeout = self.next_sample_time.saturating_duration_since(Instant::now());
        for (session_key, text) in self.peers.wait_for_messages(timeout) {
            self.handle_message(session_key, &text);
        }
        let now = Instant::now();
        if now < self.next_sample_time {
            return;
        }
        self.next_sample_time = now + IDLE_SAMPLE_INTERVAL;
        let statuses = self.communicators.take_samples();
        if statuses.iter().any(|status| status.idle_duration < IDLE_SAMPLE_INTERVAL) {
            self.next_sample_time = now + ACTIVE_SAMPLE_INTERVAL;
        }
        self.received_reports.retain(|_, entry| entry.received_at + MAX_REPORT_AGE > now);
        self.end_periods(&statuses, now);
        for status in &statuses {
            self.update_period(status, now);
        }
        (self.node_reports, self.has_new_relayed_report) = (None, false);
        if now >= self.next_cleanup_time {
            self.next_cleanup_time = now + PEER_CLEANUP_INTERVAL;
            self.peers.remove_former_peers(&self.communicators.list_memberships());
        }
    }

    fn handle_message(&mut self, session_key: SessionKey, text: &str) {
        let Ok(ReportMessage { is_request, reports }) = serde_json::from_str(text) else {
            return tracing::debug!(session = session_key, "ignored a malformed stall report");
        };
        if is_request && let Some(request) = reports.first() {
            let requested_ids = request.communicators.iter().map(|state| &*state.id).collect_vec();
            let evidence = self.periods.values().flat_map(|period| match &period.phase {
                Phase::Logged(stall) => &stall.evidence[..],
                _ => &[],
            });
            let reports =
                [self.build_local_report(&requested_ids)].into_iter().chain(evidence.cloned());
            self.peers.send_on_session(session_key, &encode_message(false, reports.collect()));
        }
        if reports.len() > 1 {
            self.has_new_relayed_report = true;
            self.next_sample_time =
                self.next_sample_time.min(Instant::now() + RELAYED_REPORT_DELAY);
        }
        for (index, mut report) in reports.into_iter().take(MAX_REPORTS_PER_MESSAGE).enumerate() {
            let states = std::mem::take(&mut report.communicators);
            // An answer that has no communicator still shows that its sender is running.
            let states = states
                .into_iter()
                .map(Some)
                .take(MAX_COMMUNICATORS_PER_REPORT)
                .pad_using(1, |_| None);
            for state in states {
                let communicator_id =
                    state.as_ref().map(|state| state.id.clone()).unwrap_or_default();
                let key = (index > 0, report.process.id.clone(), communicator_id);
                if self.received_reports.len() < MAX_STORED_REPORTS
                    || self.received_reports.contains_key(&key)
                {
                    let report =
                        ProcessReport { communicators: Vec::from_iter(state), ..report.clone() };
                    self.received_reports
                        .insert(key, ReceivedReport { received_at: Instant::now(), report });
                }
            }
        }
    }

    fn build_local_report(&self, requested_ids: &[&str]) -> ProcessReport {
        let links = self.stats.links().list_waiting_links();
        ProcessReport {
            process: ProcessInfo::get_current().clone(),
            liveness: Liveness::Running,
            communicators: self
                .communicators
                .list_relevant_states(requested_ids, MAX_COMMUNICATORS_PER_REPORT),
            stalled_links: links
                .iter()
                .filter_map(StalledLink::from_link_stats)
                .take(MAX_STALLED_LINKS_PER_REPORT)
                .collect(),
        }
    }

    /// Ends the idle periods of the communicators that have made progress or have been closed.
    fn end_periods(&mut self, statuses: &[IdleStatus], now: Instant) {
        self.periods.retain(|context, period| {
            let status = statuses.iter().find(|status| status.context.0 == *context);
            if status.is_some_and(|status| status.progress_epoch == period.progress_epoch) {
                return true;
            }
            if let Phase::Logged(LoggedStall { label, .. }) = &period.phase {
                let seconds = now.saturating_duration_since(period.started_at).as_secs_f64();
                let reason = if status.is_some() {
                    "is making progress"
                } else {
                    "was destroyed or aborted"
                };
                tracing::warn!(
                    "the stall of {label} has ended after {seconds:.0} s: the communicator {reason}"
                );
            }
            false
        });
    }

    fn update_period(&mut self, status: &IdleStatus, now: Instant) {
        let mut period = self.periods.remove(&status.context.0).unwrap_or_else(|| IdlePeriod {
            progress_epoch: status.progress_epoch,
            started_at: now.checked_sub(status.idle_duration).unwrap_or(now),
            phase: Phase::Waiting(status.stall_timeout),
        });
        let is_due = match &period.phase {
            Phase::Waiting(check_time) => status.idle_duration >= *check_time,
            Phase::Checking(check) => now >= check.started_at + MIN_CHECK_DURATION,
            Phase::Logged(stall) => self.has_new_relayed_report && !stall.is_conclusive,
        };
        if is_due && let Some(state) = self.communicators.build_state(status.context) {
            let retry_phase = Phase::Waiting(2 * status.idle_duration);
            period.phase = match std::mem::replace(&mut period.phase, Phase::Waiting(Duration::MAX))
            {
                Phase::Checking(check) => self
                    .continue_check(check, &state, period.started_at, now)
                    .unwrap_or(retry_phase),
                Phase::Logged(logged_stall) => {
                    let reports = self.gather_reports(&state, period.started_at);
                    let stall = find_own_stall(&reports, &state).filter(Stall::is_conclusive);
                    Phase::Logged(
                        stall.map_or(logged_stall, |stall| self.log_stall(&stall, &reports)),
                    )
                }
                _ if state.operations.is_empty() => retry_phase,
                _ => Phase::Checking(self.begin_check(&state, now)),
            };
        }
        self.periods.insert(status.context.0, period);
    }

    /// Requests the reports of the peers in the communicator of `state`, the awaited ones first.
    fn begin_check(&self, state: &CommunicatorState, now: Instant) -> Check {
        let mut check = Check { started_at: now, requested_ids: BTreeSet::new() };
        if state.iter_running_operations().next().is_none() {
            return check;
        }
        let request = encode_message(true, vec![self.build_local_report(&[&state.id])]);
        let members = self
            .peers
            .list_peers()
            .into_iter()
            .filter_map(|peer| Some((peer.find_rank(&state.id)?, peer)));
        for (_, peer) in members
            .sorted_by_key(|(rank, _)| !state.awaited_ranks.contains(rank))
            .take(MAX_RECIPIENT_COUNT)
        {
            if self.peers.send_to_peer(&peer, &request) {
                check.requested_ids.insert(peer.process.id);
            }
        }
        check
    }

    /// Returns the next phase, or `None` if this rank is not stalled.
    fn continue_check(
        &mut self,
        check: Check,
        state: &CommunicatorState,
        idle_start: Instant,
        now: Instant,
    ) -> Option<Phase> {
        let is_final =
            check.requested_ids.is_empty() || now >= check.started_at + MAX_CHECK_DURATION;
        let mut reports = self.gather_reports(state, idle_start);
        reports.extend(self.infer_unresponsive_peers(&check, state, &reports, is_final));
        let stall = find_own_stall(&reports, state);
        if !is_final && !stall.as_ref().is_some_and(Stall::is_conclusive) {
            return Some(Phase::Checking(check));
        }
        // The ranks that do see the operation running report an unknown cause.
        let stall = stall.filter(|stall| {
            stall.cause != Cause::Unknown || state.iter_running_operations().next().is_some()
        })?;
        Some(Phase::Logged(self.log_stall(&stall, &reports)))
    }

    /// Logs `stall`, and sends its evidence to the peers, those in its communicator first.
    fn log_stall(&self, stall: &Stall, reports: &[ProcessReport]) -> LoggedStall {
        tracing::warn!("{stall}");
        let evidence = select_cause_reports(stall, reports);
        if !evidence.is_empty() {
            let reports = [self.build_local_report(&[&stall.communicator])]
                .into_iter()
                .chain(evidence.iter().cloned());
            let message = encode_message(false, reports.collect());
            let peers = self
                .peers
                .list_peers()
                .into_iter()
                .sorted_by_key(|peer| peer.find_rank(&stall.communicator).is_none());
            peers
                .take(MAX_RECIPIENT_COUNT)
                .for_each(|peer| _ = self.peers.send_to_peer(&peer, &message));
        }
        let label =
            format!("{} on communicator {}", stall.operation.format_name(), stall.communicator);
        LoggedStall { label, evidence, is_conclusive: stall.is_conclusive() }
    }

    /// Returns the reports since `idle_start`, the most trusted first: this process's, the peers' own,
    /// the node's snapshots, and the relayed ones.
    fn gather_reports(
        &mut self,
        state: &CommunicatorState,
        idle_start: Instant,
    ) -> Vec<ProcessReport> {
        let mut local_report = self.build_local_report(&[]);
        let node_reports = self.node_reports.get_or_insert_with(|| {
            let snapshots =
                read_node_snapshots(&self.stats_config).into_iter().filter(|snapshot| {
                    snapshot.state != ProcessState::Running
                        || snapshot.age_seconds() <= MAX_SNAPSHOT_AGE_SECONDS
                });
            snapshots.map(|snapshot| ProcessReport::from(&snapshot)).collect()
        });
        let list_received_reports = |is_relayed: bool| {
            let entries = self.received_reports.iter();
            let entries = entries
                .filter(move |(key, entry)| key.0 == is_relayed && entry.received_at > idle_start);
            entries.map(|(_, entry)| &entry.report)
        };
        let other_reports =
            list_received_reports(false).chain(&*node_reports).chain(list_received_reports(true));
        let other_reports = other_reports
            .filter(|report| report.process.id != local_report.process.id)
            .cloned()
            .collect_vec();
        // This process may be the cause in any communicator in which another one is waiting.
        let other_states = other_reports.iter().flat_map(|report| &report.communicators);
        let waiting_states =
            other_states.filter(|state| state.iter_running_operations().next().is_some());
        let ids = waiting_states.chain([state]).map(|state| &*state.id).unique().collect_vec();
        local_report.communicators = self.communicators.list_relevant_states(&ids, usize::MAX);
        [vec![local_report], other_reports].concat()
    }

    /// Returns a report for each peer that was asked and of which nothing has been heard.
    fn infer_unresponsive_peers(
        &self,
        check: &Check,
        state: &CommunicatorState,
        reports: &[ProcessReport],
        is_final: bool,
    ) -> Vec<ProcessReport> {
        let is_unresponsive = |id: &String| {
            check.requested_ids.contains(id)
                && reports.iter().all(|report| report.process.id != *id)
        };
        let peers =
            self.peers.list_peers().into_iter().filter(|peer| is_unresponsive(&peer.process.id));
        let build_report = |peer: Peer| {
            let liveness = self
                .peers
                .infer_liveness(&peer)
                .filter(|liveness| is_final || *liveness == Liveness::Dead)?;
            let peer_state = CommunicatorState {
                id: state.id.clone(),
                rank: peer.find_rank(&state.id)?,
                rank_count: state.rank_count,
                ..CommunicatorState::default()
            };
            Some(ProcessReport {
                process: peer.process,
                liveness,
                communicators: vec![peer_state],
                stalled_links: Vec::new(),
            })
        };
        peers.filter_map(build_report).collect()
    }
}
