//! Measures the longest interval in which any connection completed no round.

use std::time::{Duration, Instant};

use crate::stream::{MAX_INFLIGHT_ROUNDS, Stream};

pub struct StallTracker {
    /// Each stream's round count, and when that last grew.
    progress_by_stream: Vec<(usize, Instant)>,
    target_round_counts: Option<Vec<usize>>,
    pub max_stall_duration: Duration,
}

impl StallTracker {
    pub fn start_tracking(streams: &[Stream], start_time: Instant) -> Self {
        Self {
            progress_by_stream: streams
                .iter()
                .map(|stream| (stream.round_count(), start_time))
                .collect(),
            target_round_counts: None,
            max_stall_duration: Duration::ZERO,
        }
    }

    pub fn record_progress(&mut self, streams: &[Stream]) {
        let now = Instant::now();
        for (stream, (round_count, progress_time)) in
            streams.iter().zip(&mut self.progress_by_stream)
        {
            self.max_stall_duration = self.max_stall_duration.max(now - *progress_time);
            if stream.round_count() > *round_count {
                (*round_count, *progress_time) = (stream.round_count(), now);
            }
        }
    }

    /// Whether, since the first call, every stream has completed more rounds than were in flight.
    pub fn has_recovered(&mut self, streams: &[Stream]) -> bool {
        let round_counts = streams.iter().map(Stream::round_count);
        let target_round_counts = self.target_round_counts.get_or_insert_with(|| {
            round_counts.clone().map(|round_count| round_count + 4 * MAX_INFLIGHT_ROUNDS).collect()
        });
        round_counts
            .zip(target_round_counts)
            .all(|(round_count, target_count)| round_count >= *target_count)
    }
}
