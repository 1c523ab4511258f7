//! Makes one selection decide for all connections on a route, which is a peer and a pair of ports.
//!
//! The first connection that needs another path leads: it ranks the candidates and probes them. The
//! others wait, with no timer, and then connect only the path that it found.

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::address_settings::AddressSettingsState;
use super::candidate::{Candidate, CandidateRail};
use crate::connection::initiator::SelectionGoal;
use crate::wire::handle::PeerId;
use crate::wire::message::PathInfoReply;

/// How long a connection that sees the fault later can still adopt a decision.
const DECISION_LIFETIME: Duration = Duration::from_secs(1);

/// The devices that NCCL chose at both ends of a connection.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct DevicePair {
    /// The receiver's process.
    pub peer: PeerId,
    /// As [`LocalDevices::primary_devices`](super::LocalDevices::primary_devices).
    pub local_devices: Vec<usize>,
    /// As [`PathInfoReply::primary_ports`].
    pub remote_ports: Vec<u8>,
}

/// Connections with equal keys would probe the same candidates in the same order.
#[derive(PartialEq, Eq, Hash)]
pub struct RouteKey {
    /// The peer, and the devices that NCCL chose.
    pub devices: DevicePair,
    /// Where the peer accepts the TCP streams of its device.
    pub stream_addresses: Vec<SocketAddr>,
    /// The rails in use, which is none for TCP.
    pub current_rails: Vec<CandidateRail>,
    /// What is known about the addresses that the settings select.
    pub address_settings: AddressSettingsState,
    /// Why a path is being selected.
    pub goal: SelectionGoal,
}

/// What the leader of a route has found.
#[derive(Clone)]
pub enum PathChoice {
    /// Another RDMA path.
    Rdma(Candidate),
    /// New QPs on the path in use, which works although some QPs on it are stalled.
    NewQps(Candidate),
    /// The TCP fallback.
    Tcp,
    /// The path in use is the best that can work.
    NoBetterPath,
}

/// A result on which every connection of the route acts.
pub struct Decision {
    /// The path to connect.
    pub choice: PathChoice,
    /// The peer's reply to the leader.
    pub path_info: Arc<PathInfoReply>,
    /// Why no better path was selected. Only for display.
    pub reason: String,
    is_revoked: AtomicBool,
}

impl Decision {
    /// Returns a decision that has not been revoked.
    pub fn new(choice: PathChoice, path_info: Arc<PathInfoReply>, reason: String) -> Self {
        Self { choice, path_info, reason, is_revoked: AtomicBool::new(false) }
    }

    /// Records that the path failed for a follower, so that no other tries it.
    pub fn revoke_decision(&self) {
        self.is_revoked.store(true, Ordering::Relaxed);
    }

    /// Whether the path has failed for a follower.
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Relaxed)
    }
}

/// How a failover of the leader ended without a path. It wakes no waiter.
#[derive(Clone)]
pub enum RoundFailure {
    /// The path in use passed a probe, but slowly.
    Congested,
    /// Every candidate failed, as described.
    Exhausted(String),
}

/// What a member of a route does next.
pub enum MemberRole {
    /// It runs a whole selection.
    Leader,
    /// It waits to be woken.
    Waiter,
    /// It acts on this decision.
    Follower(Arc<Decision>),
    /// It takes over the result of a round that began while it was waiting.
    Failed(RoundFailure),
}

#[derive(Default)]
struct Route {
    leader_id: Option<u64>,
    last_member_id: u64,
    waiters: HashMap<u64, Waker>,
    /// With its expiry time.
    decision: Option<(Arc<Decision>, Instant)>,
    /// With the start time of that round.
    last_failure: Option<(RoundFailure, Instant)>,
}

impl Route {
    fn get_valid_decision(&self, now: Instant) -> Option<&Arc<Decision>> {
        let (decision, expiry_time) = self.decision.as_ref()?;
        (now < *expiry_time && !decision.is_revoked()).then_some(decision)
    }
}

/// The routes of a process on which a selection is in progress, or has just ended.
#[derive(Default)]
pub struct RouteTable(Mutex<HashMap<RouteKey, Arc<Mutex<Route>>>>);

impl RouteTable {
    /// Adds a connection to the route of `key`.
    pub fn join_route(&self, key: RouteKey, now: Instant) -> RouteMember {
        let (mut routes, goal) = (self.0.lock(), key.goal);
        if !routes.contains_key(&key) {
            routes.retain(|_, route| {
                Arc::strong_count(route) > 1 || route.lock().get_valid_decision(now).is_some()
            });
        }
        let route = routes.entry(key).or_default().clone();
        let mut locked_route = route.lock();
        locked_route.last_member_id += 1;
        let id = locked_route.last_member_id;
        drop(locked_route);
        RouteMember { route, id, goal, waiting_since: None }
    }
}

/// One connection's membership of a route. When the leader's is dropped, the waiters are woken, and
/// one of them leads unless there is a decision.
pub struct RouteMember {
    route: Arc<Mutex<Route>>,
    id: u64,
    /// The goal in the route's key.
    pub goal: SelectionGoal,
    waiting_since: Option<Instant>,
}

impl RouteMember {
    /// Returns this member's role. A leader stays one until it is dropped.
    pub fn request_role(&mut self, waker: &Waker, now: Instant) -> MemberRole {
        let mut route = self.route.lock();
        route.waiters.remove(&self.id);
        let waiting_since = self.waiting_since.take().unwrap_or(now);
        if let Some(decision) = route.get_valid_decision(now) {
            return MemberRole::Follower(decision.clone());
        }
        if *route.leader_id.get_or_insert(self.id) == self.id {
            return MemberRole::Leader;
        }
        match &route.last_failure {
            // An earlier round proves nothing, as either process may have been stopped since.
            Some((failure, start_time)) if *start_time >= waiting_since => {
                MemberRole::Failed(failure.clone())
            }
            _ => {
                route.waiters.insert(self.id, waker.clone());
                self.waiting_since = Some(waiting_since);
                MemberRole::Waiter
            }
        }
    }

    /// Publishes the leader's `decision`, and wakes the waiters.
    pub fn publish_decision(self, decision: Decision, now: Instant) {
        self.route.lock().decision = Some((decision.into(), now + DECISION_LIFETIME));
    }

    /// Publishes the result of the leader's round that began at `start_time`.
    pub fn publish_failure(&self, failure: RoundFailure, start_time: Instant) {
        self.route.lock().last_failure = Some((failure, start_time));
    }
}

impl Drop for RouteMember {
    fn drop(&mut self) {
        let mut route = self.route.lock();
        route.waiters.remove(&self.id);
        if route.leader_id.take_if(|leader_id| *leader_id == self.id).is_some() {
            let waiters = mem::take(&mut route.waiters);
            drop(route);
            waiters.into_values().for_each(Waker::wake);
        }
    }
}
