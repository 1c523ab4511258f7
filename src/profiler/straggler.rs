//! Finding the rank that arrives last at its collectives.
//!
//! The ranks of a synchronizing collective finish at about the same time, so the one that arrives
//! last spends the least time in it. That compares durations, and needs no common clock. A slow link
//! lengthens the collective on every rank, so it makes no straggler.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use crate::stats::communicator::{CommunicatorState, Timing};
use crate::stats::snapshot::{ProcessInfo, Snapshot};

/// A smaller difference from the other ranks is jitter.
const MIN_LATENESS_US: u64 = 1000;
/// The ranks of a ring finish up to a few steps apart, so the others must take this many times longer.
const MIN_DURATION_RATIO: u64 = 3;
const MIN_LATE_COUNT: usize = 5;
/// Of the collectives at which any rank was late, the fraction at which it was the straggler.
const MIN_LATE_FRACTION: f64 = 0.8;
/// The fraction of the other ranks' time in collectives that they spend waiting for the straggler.
const MIN_WAIT_FRACTION: f64 = 0.2;

/// A rank that is repeatedly late. The serialized names are keys of `rustnet top --json`.
#[derive(Serialize)]
pub struct Straggler<'a> {
    /// The communicator's id.
    pub communicator: &'a str,
    /// The rank in that communicator.
    pub rank: u32,
    /// Its process.
    pub process: &'a ProcessInfo,
    /// The number of sampled collectives at which it was late.
    #[serde(rename = "late")]
    pub late_count: usize,
    /// The number of collectives that were compared.
    #[serde(rename = "compared")]
    pub compared_count: usize,
    /// The median of how much later than the median other rank it arrived.
    pub late_seconds: f64,
}

type Member<'a> = (&'a ProcessInfo, &'a CommunicatorState);

/// Returns at most one straggler for each communicator.
pub fn find_stragglers(snapshots: &[Snapshot]) -> Vec<Straggler<'_>> {
    let mut communicators = BTreeMap::<_, Vec<Member<'_>>>::new();
    for snapshot in snapshots.iter().filter(|snapshot| snapshot.state.is_alive()) {
        for state in snapshot.communicators.iter().filter(|state| !state.is_closed) {
            communicators.entry(&state.id).or_default().push((&snapshot.process, state));
        }
    }
    // The two kinds of duration begin at different points, so they are never compared with each other.
    let find_either_straggler = |members: &Vec<_>| {
        find_straggler(members, |timing| timing.gpu_us)
            .or_else(|| find_straggler(members, |timing| Some(timing.host_us)))
    };
    communicators.values().filter_map(find_either_straggler).collect()
}

fn find_straggler<'a>(
    members: &[Member<'a>],
    get_duration_us: fn(&Timing) -> Option<u64>,
) -> Option<Straggler<'a>> {
    let mut durations_by_operation = BTreeMap::<_, Vec<_>>::new();
    for (member_index, (_, state)) in members.iter().enumerate() {
        for timing in state
            .timings
            .iter()
            .filter(|timing| state.get_comparable_count(timing.sequence).is_some())
        {
            let durations =
                durations_by_operation.entry((timing.sequence, timing.seq)).or_default();
            durations
                .extend(get_duration_us(timing).map(|duration_us| (duration_us, member_index)));
        }
    }
    // An operation that some ranks have not sampled could lack the straggler.
    let complete_operations = durations_by_operation.into_values().max_set_by_key(Vec::len);
    let (mut lateness_by_member, mut total_us) = (BTreeMap::<_, Vec<_>>::new(), 0.0);
    for durations in &complete_operations {
        let durations = durations.iter().sorted().collect_vec();
        let (&&(min_us, member_index), other_durations) = durations.split_first()?;
        let (median_us, _) = **other_durations.get(other_durations.len() / 2)?;
        total_us += median_us as f64;
        if median_us - min_us >= MIN_LATENESS_US && median_us / MIN_DURATION_RATIO >= min_us {
            lateness_by_member.entry(member_index).or_default().push(median_us - min_us);
        }
    }
    let total_late_count: usize = lateness_by_member.values().map(Vec::len).sum();
    let (member_index, mut lateness_us) =
        lateness_by_member.into_iter().max_by_key(|(_, lateness_us)| lateness_us.len())?;
    lateness_us.sort_unstable();
    let late_count = lateness_us.len();
    let is_straggler = late_count >= MIN_LATE_COUNT
        && late_count as f64 >= MIN_LATE_FRACTION * total_late_count as f64
        && lateness_us.iter().map(|&late_us| late_us as f64).sum::<f64>()
            >= MIN_WAIT_FRACTION * total_us;
    let (process, state) = members[member_index];
    is_straggler.then(|| Straggler {
        communicator: &state.id,
        rank: state.rank,
        process,
        late_count,
        compared_count: complete_operations.len(),
        late_seconds: lateness_us[late_count / 2] as f64 / 1e6,
    })
}
