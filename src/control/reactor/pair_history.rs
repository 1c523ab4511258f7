//! Remembers the address pairs that do not work, so that later connects try them last.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::control::address_pair::{AddressPair, AddressPairKey};
use crate::control::error::FailedAttempt;

/// How long an address pair that failed is tried after the others.
const FAILED_PAIR_BACKOFF: Duration = Duration::from_secs(600);

/// When each pair last failed in a first connect where another pair succeeded.
#[derive(Default)]
pub struct PairHistory(HashMap<AddressPairKey, Instant>);

impl PairHistory {
    /// Moves the pairs that have failed recently to the end of `pairs`.
    pub fn sort_pairs(&self, pairs: &mut [AddressPair], now: Instant) {
        pairs.sort_by_cached_key(|pair| {
            self.0
                .get(&pair.key())
                .is_some_and(|failure_time| now < *failure_time + FAILED_PAIR_BACKOFF)
        });
    }

    /// Records that `pair` works.
    pub fn record_success(&mut self, pair: &AddressPair) {
        self.0.remove(&pair.key());
    }

    /// Records and logs that `pair` has connected where `failed_attempts` did not. Only a first
    /// round shows that: after an outage, the first to connect is whichever pair started as it
    /// ended.
    pub fn record_fallback(
        &mut self,
        pair: &AddressPair,
        failed_attempts: &[FailedAttempt],
        now: Instant,
    ) {
        let Some(first_attempt) = failed_attempts.first() else { return };
        self.0.extend(failed_attempts.iter().map(|attempt| (attempt.address_pair.key(), now)));
        let remedy = if first_attempt.address_pair.remote.ip() == pair.remote.ip() {
            "Routing now chooses the interfaces, as it does for NCCL. To use the selected \
             interfaces, add a source rule for each"
        } else {
            "If that network does not connect the hosts, remove its interface from NCCL_SOCKET_IFNAME"
        };
        let failures = failed_attempts.iter().join("; ");
        tracing::warn!(
            "TCP connected on fallback address pair {pair}, after trying {failures}. {remedy}"
        );
    }
}
