//! One round of path selection: the candidates for its goal, in order, and their failures.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;

use super::LocalDevices;
use super::address_settings::AddressSettingsState;
use super::candidate::{Candidate, RankedCandidates, rank_candidates};
use super::config::SelectionConfig;
use super::probe::PathProbe;
use super::retry::RtrRetries;
use super::route::{Decision, PathChoice};
use crate::connection::initiator::{PathPriority, SelectionGoal};
use crate::sys::socket::Socket;
use crate::transport::FailureSummary;
use crate::transport::rdma::qp_set::{ProbeError, QpSet};
use crate::wire::message::PathInfoReply;
use crate::wire::qp_connect::ConnectReply;

/// A failover takes TCP after this many failed probes. Failback then looks for a better path.
const MAX_FAILOVER_ATTEMPTS: usize = 2;
/// Few enough that a rail which has recovered is soon probed again. Later rounds try the others.
const MAX_FAILBACK_ATTEMPTS: usize = 3;
/// For a first connection, and for a failover that cannot use TCP.
const MAX_ATTEMPTS: usize = 8;

/// The state of a selection, from the peer's `PathInfoReply` until a path works or none is left.
pub struct SelectionRound {
    /// The peer's ports and TCP addresses.
    pub path_info: Arc<PathInfoReply>,
    /// The decision of another connection, if the round tries only that path.
    pub followed_decision: Option<Arc<Decision>>,
    /// When the round began.
    pub start_time: Instant,
    /// Why a path is being selected.
    pub goal: SelectionGoal,
    candidates: VecDeque<Candidate>,
    /// Candidates over the ports that a failover is leaving. They are tried only if TCP is excluded.
    current_port_candidates: VecDeque<Candidate>,
    /// A first connection seldom needs more than the primary candidates, so the alternates are
    /// ranked only once those have failed. Until then, this holds the primary ones.
    primary_candidates: Option<Vec<Candidate>>,
    address_settings: AddressSettingsState,
    /// How many more RDMA candidates may fail.
    pub remaining_attempt_count: usize,
    /// The budget for transitions to RTR that time out.
    pub rtr_retries: RtrRetries,
    /// Whether a primary candidate whose probe times out gets another, on new QPs.
    pub may_repeat_probe: bool,
    /// Whether an earlier round has failed to find the connection's first path.
    pub is_repeated_connect: bool,
    /// Whether a port is down, or a candidate has failed in a way that an outage explains.
    pub can_be_outage: bool,
    /// Why TCP may not be used.
    pub tcp_exclusion: Option<TcpExclusion>,
    /// Why each candidate so far failed or was skipped.
    pub failures: Vec<FailureSummary>,
    /// The advice that is given if a path was unreachable.
    remedy: String,
    /// The candidate in progress.
    pub attempt: Option<CandidateState>,
    /// Whether `attempt` probes the path in use, to tell congestion from failure.
    pub is_reprobe: bool,
    /// Whether the round ends as soon as no reply is outstanding.
    pub is_cancelled: bool,
}

/// Why a round does not use TCP.
pub enum TcpExclusion {
    /// The round looks for a better path than the one in use, or follows a decision for RDMA.
    RdmaOnly,
    /// A setting of either host forbids it, for the given reason.
    Prohibited(String),
    /// The TCP stream could not be connected, for the given reason.
    ConnectFailed(String),
}

impl TcpExclusion {
    /// Returns `None` if the user need not be told.
    fn format_message(&self) -> Option<String> {
        match self {
            Self::RdmaOnly => None,
            Self::Prohibited(reason) => Some(reason.clone()),
            Self::ConnectFailed(reason) => Some(format!("TCP failed too: {reason}")),
        }
    }
}

/// The progress of one candidate, or of the TCP fallback.
pub enum CandidateState {
    /// The `ConnectRequest` for these QPs has been sent.
    AwaitingReply(Candidate, QpSet),
    /// The peer has connected its QPs, and these are still in INIT.
    Replied(Candidate, QpSet, ConnectReply),
    /// The QPs are in RTS, and the probe has been posted.
    Probing(Candidate, PathProbe),
    /// The probe has completed.
    Passed(Candidate, PathProbe),
    /// The peer's QPs or the probe failed, and these QPs have yet to be destroyed.
    Failed(Candidate, QpSet, ProbeError),
    /// New QPs on the path in use have passed a probe. They replace the stalled ones at this time,
    /// unless the stall ends first.
    Standby(Candidate, QpSet, Instant),
    /// The transition to RTR timed out, and it is retried at this time.
    BackingOff(Candidate, Instant),
    /// The TCP stream is being connected.
    Connecting,
    /// The TCP stream is ready.
    Connected(Socket),
}

impl SelectionRound {
    /// Starts a round. `current_candidate` is the RDMA path in use, if there is one.
    pub fn new(
        config: SelectionConfig,
        local_devices: &LocalDevices,
        path_info: PathInfoReply,
        goal: SelectionGoal,
        current_candidate: Option<&Candidate>,
        address_settings: AddressSettingsState,
        now: Instant,
    ) -> Self {
        if config.warns_on_cross_rail {
            warn_if_cross_rail(&local_devices.list_primary_ports(), &path_info);
        }
        let is_first_connection = goal == SelectionGoal::Connect;
        let RankedCandidates { mut candidates, errors } =
            rank_candidates_for_peer(local_devices, &path_info, !is_first_connection);
        match address_settings {
            AddressSettingsState::Untested => {}
            AddressSettingsState::Valid => candidates.retain(|candidate| !candidate.is_fallback()),
            AddressSettingsState::Unconfirmed | AddressSettingsState::Stale => {
                candidates.sort_by_key(|candidate| (candidate.priority, !candidate.is_fallback()));
            }
        }

        let peer_infos = [&local_devices.peer_info, &path_info.peer_info];
        let tcp_prohibition =
            peer_infos.iter().find_map(|peer_info| peer_info.get_tcp_prohibition());
        let mut failures = errors.iter().map(FailureSummary::new).collect_vec();
        // If neither host has RDMA and TCP is allowed, the lack of RDMA explains nothing.
        if tcp_prohibition.is_some()
            || peer_infos.iter().any(|peer_info| peer_info.no_rdma_reason.is_none())
        {
            for peer_info in peer_infos {
                if let Some(reason) = &peer_info.no_rdma_reason {
                    let host_name = &peer_info.host;
                    failures.push(FailureSummary::new(format_args!(
                        "{host_name} has no RDMA: {reason}"
                    )));
                }
            }
        }
        let remedy = build_remedy(peer_infos[0].host == peer_infos[1].host, config.has_gid_index);

        let mut round = Self {
            primary_candidates: is_first_connection.then(|| candidates.clone()),
            candidates: candidates.into(),
            address_settings,
            may_repeat_probe: is_first_connection,
            can_be_outage: has_relevant_port_down(local_devices, &path_info),
            tcp_exclusion: tcp_prohibition.map(TcpExclusion::Prohibited),
            failures,
            remedy,
            ..Self::create_empty(config, path_info.into(), goal, now)
        };
        round.apply_goal(current_candidate);
        round
    }

    /// Starts a round that tries only the path of `decision`.
    pub fn from_decision(
        config: SelectionConfig,
        decision: Arc<Decision>,
        goal: SelectionGoal,
        now: Instant,
    ) -> Self {
        let mut round = Self::create_empty(config, decision.path_info.clone(), goal, now);
        if let PathChoice::Rdma(candidate) | PathChoice::NewQps(candidate) = &decision.choice {
            round.candidates.push_back(candidate.clone());
            round.tcp_exclusion = Some(TcpExclusion::RdmaOnly);
        }
        round.is_reprobe = matches!(decision.choice, PathChoice::NewQps(_));
        round.followed_decision = Some(decision);
        round
    }

    fn create_empty(
        config: SelectionConfig,
        path_info: Arc<PathInfoReply>,
        goal: SelectionGoal,
        now: Instant,
    ) -> Self {
        Self {
            path_info,
            followed_decision: None,
            start_time: now,
            goal,
            primary_candidates: None,
            candidates: VecDeque::new(),
            current_port_candidates: VecDeque::new(),
            address_settings: AddressSettingsState::Untested,
            remaining_attempt_count: MAX_ATTEMPTS,
            rtr_retries: RtrRetries::new(config),
            may_repeat_probe: false,
            is_repeated_connect: false,
            can_be_outage: false,
            tcp_exclusion: None,
            failures: Vec::new(),
            remedy: String::new(),
            attempt: None,
            is_reprobe: false,
            is_cancelled: false,
        }
    }

    /// Makes a first connection's round one of many, so that it repeats no attempt itself.
    pub fn mark_repeated_connect(&mut self, config: SelectionConfig) {
        (self.is_repeated_connect, self.may_repeat_probe) = (true, false);
        self.rtr_retries = RtrRetries::new(SelectionConfig { max_rtr_retry_count: 0, ..config });
    }

    /// Whether the round follows a decision whose path has failed for another connection.
    pub fn is_decision_revoked(&self) -> bool {
        self.followed_decision.as_ref().is_some_and(|decision| decision.is_revoked())
    }

    /// Filters and reorders the candidates for a failover or a failback.
    fn apply_goal(&mut self, current_candidate: Option<&Candidate>) {
        match self.goal {
            SelectionGoal::Connect => {}
            SelectionGoal::Failback(current_priority) => {
                self.candidates.retain(|candidate| candidate.priority < current_priority);
                if current_priority == PathPriority::DeselectedAddress {
                    self.candidates.retain(|candidate| !candidate.is_fallback());
                }
                self.tcp_exclusion = Some(TcpExclusion::RdmaOnly);
                self.remaining_attempt_count = MAX_FAILBACK_ATTEMPTS;
            }
            SelectionGoal::Failover { should_reprobe_current } => {
                if self.tcp_exclusion.is_none() {
                    self.remaining_attempt_count = MAX_FAILOVER_ATTEMPTS;
                }
                let Some(current_candidate) = current_candidate else { return };
                (self.current_port_candidates, self.candidates) = self
                    .candidates
                    .drain(..)
                    .partition(|candidate| current_candidate.has_same_ports(candidate));
                // A stall does not show which end is at fault, so the second attempt changes both.
                let disjoint_index = self
                    .candidates
                    .iter()
                    .position(|candidate| candidate.is_disjoint(current_candidate));
                if let Some(index @ 2..) = disjoint_index {
                    self.candidates.make_contiguous()[1..=index].rotate_right(1);
                }
                // A port that is down has no candidate, and needs no probe.
                if should_reprobe_current && !self.current_port_candidates.is_empty() {
                    self.candidates.push_front(current_candidate.clone());
                    self.is_reprobe = true;
                }
            }
        }
    }

    /// Returns the next RDMA candidate, unless none or no attempt is left.
    pub fn pop_candidate(&mut self, local_devices: &LocalDevices) -> Option<Candidate> {
        if self.candidates.is_empty()
            && let Some(tried_candidates) = self.primary_candidates.take()
        {
            self.candidates =
                rank_candidates_for_peer(local_devices, &self.path_info, true).candidates.into();
            self.candidates.retain(|candidate| {
                tried_candidates
                    .iter()
                    .all(|tried_candidate| tried_candidate.rails != candidate.rails)
            });
            if self.address_settings == AddressSettingsState::Valid {
                self.candidates.retain(|candidate| !candidate.is_fallback());
            }
        }
        if self.tcp_exclusion.is_some() && !self.current_port_candidates.is_empty() {
            self.candidates.truncate(MAX_ATTEMPTS - 1);
            self.candidates.append(&mut self.current_port_candidates);
            self.remaining_attempt_count = MAX_ATTEMPTS;
        }
        self.candidates.pop_front().filter(|_| self.remaining_attempt_count > 0)
    }

    /// Returns the first few distinct failures, with advice, and why TCP was not used.
    pub fn describe_failures(&self) -> String {
        const MAX_LISTED_FAILURES: usize = 3;
        if let Some(decision) = &self.followed_decision {
            return decision.reason.clone();
        }
        let descriptions =
            self.failures.iter().map(|failure| &failure.description).unique().collect_vec();
        let mut sentences = Vec::new();
        if !descriptions.is_empty() {
            let mut failure_list = descriptions.iter().take(MAX_LISTED_FAILURES).join("; ");
            if descriptions.len() > MAX_LISTED_FAILURES {
                failure_list += &format!("; and {} more", descriptions.len() - MAX_LISTED_FAILURES);
            }
            sentences.push(failure_list);
        }
        if self.failures.iter().any(|failure| failure.is_unreachable) {
            sentences.push(self.remedy.clone());
        }
        sentences.extend(self.tcp_exclusion.as_ref().and_then(TcpExclusion::format_message));
        sentences.join(". ")
    }
}

fn rank_candidates_for_peer(
    local_devices: &LocalDevices,
    path_info: &PathInfoReply,
    includes_alternates: bool,
) -> RankedCandidates {
    let (port_infos, primary_ports) =
        (local_devices.query_port_infos(), local_devices.list_primary_ports());
    let distances = local_devices.list_port_distances();
    rank_candidates(&port_infos, &primary_ports, &distances, path_info, includes_alternates)
}

/// Whether a port that is down could give the hosts a path. The link layer of such a remote port is
/// unknown.
fn has_relevant_port_down(local_devices: &LocalDevices, path_info: &PathInfoReply) -> bool {
    local_devices.ports.iter().cartesian_product(&path_info.ports).any(|(port, remote_port)| {
        remote_port.as_ref().ok().is_none_or(|remote_port| {
            remote_port.link_layer == port.link_layer && port.query_port_info().is_err()
        })
    })
}

fn warn_if_cross_rail(local_ports: &[usize], path_info: &PathInfoReply) {
    let remote_ports = path_info.primary_ports.iter().map(|port| usize::from(*port)).collect_vec();
    let is_same_rail = local_ports.iter().sorted().eq(remote_ports.iter().sorted());
    if !is_same_rail && !local_ports.is_empty() && !remote_ports.is_empty() {
        tracing::warn!(
            "NCCL pairs local NICs {local_ports:?} with NICs {remote_ports:?} of {}, which crosses \
             rails. NCCL_IB_WARN_RAIL_LOCAL=0 turns this warning off",
            path_info.peer_info.host
        );
    }
}

fn build_remedy(is_same_host: bool, has_gid_index: bool) -> String {
    let mut remedy = String::from(
        "`rustnet doctor --peer` tests each pair of NICs. If rails are isolated, set NCCL_CROSS_NIC=0",
    );
    if is_same_host {
        remedy += ". NCCL_NET_DISABLE_INTRA=1 keeps traffic within a host off the network";
    }
    if has_gid_index {
        remedy += ". Try without NCCL_IB_GID_INDEX";
    }
    remedy
}
