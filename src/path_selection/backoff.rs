//! Exponential backoff for RDMA paths that failed. The connections of a process share it, so that
//! each need not discover the same failure.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use super::address_settings::PeerAddressHistory;
use super::candidate::Candidate;
use super::route::DevicePair;
use crate::transport::FailureSummary;
use crate::wire::handle::PeerId;

/// How long ports are avoided after a path over them failed. Each further failure doubles it.
const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(128);
/// The time between probes during an outage of ports that have worked.
const REPROBE_INTERVAL: Duration = Duration::from_secs(2);
/// The time after the first failed probe of any other path. Each further failure doubles it.
const INITIAL_PROBE_BACKOFF: Duration = Duration::from_secs(16);
/// A record is dropped this long after its backoff has ended.
const BACKOFF_RESET_DELAY: Duration = Duration::from_secs(600);
/// How long stalled QPs have to recover, once the stall is seen, before new ones on the same path
/// replace them. Each replacement doubles it, so that a path that is only slow makes progress ...
const INITIAL_QP_REPLACEMENT_DELAY: Duration = Duration::from_millis(500);
/// ... until there has been none for this long.
const QP_REPLACEMENT_RESET_DELAY: Duration = Duration::from_secs(30);

/// The recent replacements of one connection's QPs by others on the same path.
#[derive(Default)]
pub struct QpReplacementBackoff {
    replacement_count: u32,
    reset_time: Option<Instant>,
}

impl QpReplacementBackoff {
    /// Returns how long stalled QPs have to recover before they are replaced.
    pub fn compute_delay(&self, now: Instant) -> Duration {
        compute_backoff(INITIAL_QP_REPLACEMENT_DELAY, self.count_recent_replacements(now))
    }

    /// Records that new QPs have replaced stalled ones.
    pub fn record_replacement(&mut self, now: Instant) {
        self.replacement_count = self.count_recent_replacements(now) + 1;
        self.reset_time = Some(now + QP_REPLACEMENT_RESET_DELAY);
    }

    fn count_recent_replacements(&self, now: Instant) -> u32 {
        if self.reset_time.is_some_and(|reset_time| now < reset_time) {
            self.replacement_count
        } else {
            0
        }
    }
}

/// Identifies a path's ports. A link that flaps does so for every address on it.
#[derive(PartialEq, Eq, Hash)]
struct PortsKey {
    peer: PeerId,
    /// The local and the remote name, for each rail.
    port_names: Vec<[String; 2]>,
}

/// Identifies a path's ports and addresses.
#[derive(PartialEq, Eq, Hash)]
struct PathKey {
    ports: PortsKey,
    addresses: Vec<RailAddresses>,
}

/// These are values and not table indexes, since a GID that returns at another index is the same.
#[derive(PartialEq, Eq, Hash)]
struct RailAddresses {
    gids: [Ipv6Addr; 2],
    pkey: u16,
    mtu: u32,
}

/// The recent failures of this process's RDMA paths.
#[derive(Default)]
pub struct PathBackoff {
    /// Paths that failed while in use.
    path_failures: HashMap<PortsKey, BackoffRecord>,
    /// Paths whose last probe failed, or that have failed in use since.
    probe_failures: HashMap<PathKey, BackoffRecord>,
    address_histories: HashMap<DevicePair, PeerAddressHistory>,
}

struct BackoffRecord {
    failure_count: u32,
    retry_time: Instant,
    /// No probe has succeeded since the failure.
    is_unverified: bool,
    reason: FailureSummary,
}

impl PortsKey {
    fn new(peer: PeerId, candidate: &Candidate) -> Self {
        let paths = candidate.rails.iter().map(|rail| &rail.path);
        let names = paths.map(|path| [path.local.port_name.clone(), path.remote.port_name.clone()]);
        Self { peer, port_names: names.collect() }
    }
}

impl PathKey {
    fn new(peer: PeerId, candidate: &Candidate) -> Self {
        let addresses = candidate.rails.iter().map(|rail| RailAddresses {
            gids: [rail.path.local.gid.address, rail.path.remote.gid.address],
            pkey: rail.path.local.pkey.value,
            mtu: rail.path.mtu,
        });
        Self { ports: PortsKey::new(peer, candidate), addresses: addresses.collect() }
    }
}

fn compute_backoff(initial_backoff: Duration, failure_count: u32) -> Duration {
    MAX_BACKOFF.min(initial_backoff.saturating_mul(2_u32.saturating_pow(failure_count)))
}

/// Drops expired records, and sets the reason in the record for `key`, which is added if absent.
fn update_record<K: Eq + Hash>(
    records: &mut HashMap<K, BackoffRecord>,
    key: K,
    reason: FailureSummary,
    now: Instant,
) -> &mut BackoffRecord {
    records.retain(|_, record| now < record.retry_time + BACKOFF_RESET_DELAY);
    let record = records.entry(key).or_insert(BackoffRecord {
        failure_count: 0,
        retry_time: now,
        is_unverified: false,
        reason: FailureSummary::default(),
    });
    record.reason = reason;
    record
}

impl PathBackoff {
    /// Returns the failure for which `candidate` is to be skipped now, if any. Until a failed path
    /// passes a probe, only one caller in each [`REPROBE_INTERVAL`] gets `None`.
    pub(super) fn check_backoff(
        &mut self,
        peer: PeerId,
        candidate: &Candidate,
        now: Instant,
    ) -> Option<FailureSummary> {
        let path_failure = self.path_failures.get(&PortsKey::new(peer, candidate));
        let probe_failure = self.probe_failures.get_mut(&PathKey::new(peer, candidate));
        let mut records = path_failure.into_iter().chain(probe_failure.as_deref());
        if let Some(record) = records.find(|record| now < record.retry_time) {
            return Some(record.reason.clone());
        }
        if let Some(record) = probe_failure {
            record.retry_time = now + REPROBE_INTERVAL;
        }
        None
    }

    /// Records that `candidate` failed while a connection was using it.
    pub(super) fn record_failure(
        &mut self,
        peer: PeerId,
        candidate: &Candidate,
        reason: FailureSummary,
        now: Instant,
    ) {
        let ports_key = PortsKey::new(peer, candidate);
        let record = update_record(&mut self.path_failures, ports_key, reason.clone(), now);
        // All connections on the path report the same outage, and an idle one does so late.
        if now >= record.retry_time && !record.is_unverified {
            record.retry_time = now + compute_backoff(INITIAL_BACKOFF, record.failure_count);
            record.failure_count += 1;
            record.is_unverified = true;
            update_record(&mut self.probe_failures, PathKey::new(peer, candidate), reason, now);
        }
    }

    /// Records that the QPs of `candidate` did not connect, or that its probe failed.
    pub(super) fn record_probe_failure(
        &mut self,
        peer: PeerId,
        candidate: &Candidate,
        reason: FailureSummary,
        now: Instant,
    ) {
        let path_key = PathKey::new(peer, candidate);
        let record = update_record(&mut self.probe_failures, path_key, reason, now);
        if let Some(outage) = self.path_failures.get_mut(&PortsKey::new(peer, candidate))
            && outage.is_unverified
        {
            // However long the outage, its record stays, so that its end is noticed soon.
            outage.retry_time = outage.retry_time.max(now);
            record.retry_time = now + REPROBE_INTERVAL;
            return;
        }
        let backoff = compute_backoff(INITIAL_PROBE_BACKOFF, record.failure_count);
        // Connections that start together fail together, and count as one failure.
        if record.retry_time <= now + REPROBE_INTERVAL {
            record.failure_count += 1;
        }
        record.retry_time = now + backoff;
    }

    /// Returns what is known about the selected addresses of `devices`.
    pub(super) fn get_address_history(&mut self, devices: &DevicePair) -> &mut PeerAddressHistory {
        self.address_histories.entry(devices.clone()).or_default()
    }

    /// Records that `candidate` passed a probe. Its count of failures in use is kept.
    pub(super) fn record_probe_success(&mut self, peer: PeerId, candidate: &Candidate) {
        self.probe_failures.remove(&PathKey::new(peer, candidate));
        if let Some(record) = self.path_failures.get_mut(&PortsKey::new(peer, candidate)) {
            record.is_unverified = false;
        }
    }
}
