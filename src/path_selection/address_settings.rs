//! Whether the addresses that the GID and partition variables select reach a peer.
//!
//! A stale setting and a transient failure of address resolution both make the transition to RTR
//! time out. So after such a timeout the selected addresses are retested, but only a few times
//! for each pair of ports, since each retest can block a thread for a second.

use std::time::{Duration, Instant};

const MAX_RETESTS: u32 = 3;
const INITIAL_RETEST_DELAY: Duration = Duration::from_secs(2);
const RETEST_DELAY_FACTOR: u32 = 4;

/// What one connection knows about the selected addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AddressSettingsState {
    /// No RDMA path has worked yet.
    Untested,
    /// Selected addresses reached the peer, so the others stay excluded.
    Valid,
    /// As `Stale`, but the selected addresses failed with an RTR timeout, and are being retested.
    Unconfirmed,
    /// Only fallback addresses reached the peer, so they are tried first.
    Stale,
}

/// What all connections between one local device and one device of a peer process have found.
#[derive(Default)]
pub struct PeerAddressHistory {
    has_selected_address_worked: bool,
    /// From the first RTR timeout of a selected address.
    next_retest_time: Option<Instant>,
    retest_count: u32,
}

impl PeerAddressHistory {
    /// Records that a probe over the selected addresses of these devices succeeded.
    pub fn record_success(&mut self) {
        self.has_selected_address_worked = true;
    }

    /// Records that the transition to RTR timed out for a selected address.
    pub fn record_rtr_timeout(&mut self, now: Instant) {
        self.next_retest_time.get_or_insert(now + INITIAL_RETEST_DELAY);
    }

    /// Returns true, for one caller, when a retest is due.
    pub fn begin_retest(&mut self, now: Instant) -> bool {
        if self.retest_count == MAX_RETESTS
            || self.next_retest_time.is_none_or(|retest_time| now < retest_time)
        {
            return false;
        }
        self.retest_count += 1;
        let delay = INITIAL_RETEST_DELAY * RETEST_DELAY_FACTOR.pow(self.retest_count);
        self.next_retest_time = Some(now + delay);
        true
    }

    /// The delay after the last retest leaves it time to succeed.
    fn have_retests_ended(&self, now: Instant) -> bool {
        self.retest_count == MAX_RETESTS
            && self.next_retest_time.is_some_and(|retest_time| now >= retest_time)
    }
}

impl AddressSettingsState {
    /// Returns whether the connection uses fallback addresses and still retests the selected ones.
    pub fn is_retesting(self) -> bool {
        self == Self::Unconfirmed
    }

    /// Takes in what other connections have found, before a selection. Otherwise a connection that
    /// is made during an outage would take the settings for stale.
    pub fn update_from_history(&mut self, history: &PeerAddressHistory, now: Instant) {
        *self = match *self {
            Self::Untested | Self::Unconfirmed if history.has_selected_address_worked => {
                Self::Valid
            }
            Self::Unconfirmed if history.have_retests_ended(now) => Self::Stale,
            other_state => other_state,
        };
    }

    /// Records that a path passed its probe. `is_fallback` says that it has a deselected address.
    pub fn record_selection(&mut self, is_fallback: bool, history: &PeerAddressHistory) {
        *self = match *self {
            Self::Untested if !is_fallback => Self::Valid,
            Self::Unconfirmed if !is_fallback && history.has_selected_address_worked => Self::Valid,
            Self::Untested if history.next_retest_time.is_some() => Self::Unconfirmed,
            Self::Untested => Self::Stale,
            other_state => other_state,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fallback_without_rtr_timeout_is_stale_immediately() {
        let mut settings_state = AddressSettingsState::Untested;
        settings_state.record_selection(true, &PeerAddressHistory::default());
        assert_eq!(settings_state, AddressSettingsState::Stale);
    }

    #[test]
    fn persistent_rtr_timeout_is_stale_after_three_retests() {
        let (mut settings_state, mut history) =
            (AddressSettingsState::Untested, PeerAddressHistory::default());
        let start_time = Instant::now();
        history.record_rtr_timeout(start_time);
        settings_state.record_selection(true, &history);
        let mut retest_seconds = Vec::new();
        for elapsed_seconds in 0..1000 {
            let now = start_time + Duration::from_secs(elapsed_seconds);
            settings_state.update_from_history(&history, now);
            if history.begin_retest(now) {
                assert_eq!(settings_state, AddressSettingsState::Unconfirmed);
                history.record_rtr_timeout(now);
                retest_seconds.push(elapsed_seconds);
            }
        }
        assert_eq!(retest_seconds, [2, 10, 42]);
        assert_eq!(settings_state, AddressSettingsState::Stale);
    }

    #[test]
    fn success_on_other_ports_does_not_exclude_the_fallback_addresses() {
        let (mut settings_state, mut history) =
            (AddressSettingsState::Untested, PeerAddressHistory::default());
        let now = Instant::now();
        history.record_rtr_timeout(now);
        settings_state.record_selection(true, &history);
        settings_state.record_selection(false, &history);
        assert_eq!(settings_state, AddressSettingsState::Unconfirmed);
        history.record_success();
        settings_state.update_from_history(&history, now);
        assert_eq!(settings_state, AddressSettingsState::Valid);
    }
}
