//! Turns a [`Recorder`] into a [`CommunicatorState`], on rustnet's own threads.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::record::{IS_SAMPLED, RecordCopy};
use super::recorder::{RING_LEN, Recorder, SIZE_CLASS_COUNT, get_size_class};
use crate::stats::communicator::{CollectiveLatency, CommunicatorState, SizeClassStats, Timing};
use crate::stats::operation::{Arguments, DataType, Function, Operation, Sequence, Stage};

/// The newest operations of each sequence that are published.
const LAST_OPERATION_COUNT: u64 = 8;
/// The operations on each side of the oldest running one that are published.
const CONTEXT_OPERATION_COUNT: u64 = 3;
const MAX_AWAITED_RANKS: usize = 16;
const MAX_LATENCY_SAMPLES: usize = 256;
const MAX_TIMINGS: usize = 64;
const TIMING_WINDOW: Duration = Duration::from_secs(10);
/// A longer gap between samples means that this process was stopped, which is not idle time.
const MAX_SAMPLE_GAP: Duration = Duration::from_secs(2);

#[derive(Default)]
struct SizeClassSamples {
    last_bytes: u64,
    data_types: BTreeSet<DataType>,
    /// Oldest first.
    samples: VecDeque<LatencySample>,
}

struct LatencySample {
    size_bytes: u64,
    duration_ns: u64,
}

/// The counters whose change means activity.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct ActivityCounts {
    progress_count: u64,
    last_seqs: [u64; Sequence::ALL.len()],
}

/// The reader's side of one open communicator.
pub struct Sampler {
    recorder: &'static Recorder,
    /// The fields that `init` has fixed.
    identity: CommunicatorState,
    sampled_at: Instant,
    activity: ActivityCounts,
    idle_duration: Duration,
    /// Counts the samples that found progress.
    progress_epoch: u64,
    has_running_operation: bool,
    size_classes: BTreeMap<(Function, usize), SizeClassSamples>,
    timings: Vec<(Instant, Timing)>,
}

/// Returns the key by which every rank selects the same timings. Multiplying by 2^64 over the
/// golden ratio spreads them evenly, and does not alias with the period of a training step.
fn get_sampling_key(timing: &Timing) -> u64 {
    timing.seq.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Sampler {
    /// Returns a sampler for `recorder`, which has no operation yet.
    pub fn new(recorder: &'static Recorder, identity: CommunicatorState) -> Self {
        Self {
            recorder,
            identity,
            sampled_at: Instant::now(),
            activity: ActivityCounts {
                progress_count: recorder.progress_count(),
                ..Default::default()
            },
            idle_duration: Duration::ZERO,
            progress_epoch: 0,
            has_running_operation: false,
            size_classes: BTreeMap::new(),
            timings: Vec::new(),
        }
    }

    /// The communicator's recorder.
    pub fn recorder(&self) -> &'static Recorder {
        self.recorder
    }

    /// A state with only the fields that never change.
    pub fn identity(&self) -> &CommunicatorState {
        &self.identity
    }

    /// As in [`CommunicatorState::idle_seconds`], at the last sample.
    pub fn idle_duration(&self) -> Duration {
        self.idle_duration
    }

    /// A value that changes whenever the idle time is reset.
    pub fn progress_epoch(&self) -> u64 {
        self.progress_epoch
    }

    /// Whether an operation was running at the last sample.
    pub fn has_running_operation(&self) -> bool {
        self.has_running_operation
    }

    /// Returns the operations that the ring of `sequence` holds, oldest first.
    fn iter_records(&self, sequence: Sequence) -> impl Iterator<Item = (u64, RecordCopy)> + use<> {
        let ring = self.recorder.get_ring(sequence);
        let last_seq = ring.last_seq.load(Relaxed);
        let first_seq = last_seq.saturating_sub(RING_LEN) + 1;
        let records = (first_seq..=last_seq)
            .filter_map(|seq| ring.get_record(seq).read_newest_operation(seq));
        records.sorted_by_key(|(seq, _)| *seq)
    }

    /// Updates the idle time, and takes the durations of the operations that have finished.
    pub fn take_sample(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(std::mem::replace(&mut self.sampled_at, now));
        self.idle_duration += elapsed.min(MAX_SAMPLE_GAP);
        self.timings.retain(|(sampled_at, _)| *sampled_at + TIMING_WINDOW > now);
        let activity = ActivityCounts {
            progress_count: self.recorder.progress_count(),
            last_seqs: Sequence::ALL
                .map(|sequence| self.recorder.get_ring(sequence).last_seq.load(Relaxed)),
        };
        let previous_activity = std::mem::replace(&mut self.activity, activity);
        // An event updates its record after its counter, so the next sample looks again.
        if activity == previous_activity && self.idle_duration > MAX_SAMPLE_GAP {
            return;
        }
        self.has_running_operation = false;
        for sequence in Sequence::ALL {
            for (seq, record) in self.iter_records(sequence) {
                self.sample_operation(sequence, seq, &record);
            }
        }
        self.timings.sort_by_key(|(_, timing)| get_sampling_key(timing));
        self.timings.truncate(MAX_TIMINGS);
        if activity.progress_count != previous_activity.progress_count
            || (activity != previous_activity && !self.has_running_operation)
        {
            self.idle_duration = Duration::ZERO;
            self.progress_epoch += 1;
        }
    }

    fn sample_operation(&mut self, sequence: Sequence, seq: u64, record: &RecordCopy) {
        self.has_running_operation |= record.stage() == Stage::Running;
        if record.is_sampled() {
            return;
        }
        let Arguments { function, data_type, count, .. } = record.arguments;
        let size_bytes = function.compute_size_bytes(count, data_type, self.identity.rank_count);
        let class = self.size_classes.entry((function, get_size_class(size_bytes))).or_default();
        class.last_bytes = size_bytes;
        class.data_types.insert(data_type);
        let (Stage::Finished, Some(host_duration_ns)) = (record.stage(), record.host_duration_ns)
        else {
            return;
        };
        let shared_record = self.recorder.get_ring(sequence).get_record(seq);
        shared_record.update_status(seq, |status| IS_SAMPLED.set(status, 1));
        if class.samples.len() == MAX_LATENCY_SAMPLES {
            class.samples.pop_front();
        }
        let duration_ns = record.gpu_duration_ns.unwrap_or(host_duration_ns);
        class.samples.push_back(LatencySample { size_bytes, duration_ns });
        if function.is_synchronizing() {
            let gpu_us = record.gpu_duration_ns.map(|duration_ns| duration_ns / 1000);
            let timing = Timing { sequence, seq, host_us: host_duration_ns / 1000, gpu_us };
            self.timings.push((self.sampled_at, timing));
        }
    }

    /// Returns the state without statistics, which is all that a diagnosis needs.
    pub fn build_state(&self) -> CommunicatorState {
        // Read before the operations, so that each counted operation that is published is found.
        let [call_count, launch_count, _] =
            Sequence::ALL.map(|sequence| self.recorder.get_ring(sequence).last_seq.load(Relaxed));
        let list_peers =
            |is_send| self.recorder.iter_peers(is_send).take(MAX_AWAITED_RANKS).collect_vec();
        let recv_peers = list_peers(false);
        CommunicatorState {
            idle_seconds: self.idle_duration.as_secs_f64(),
            call_count: self.identity.call_count.and(Some(call_count)),
            launch_count,
            operations: Sequence::ALL
                .iter()
                .flat_map(|sequence| self.list_operations(*sequence))
                .collect(),
            awaited_ranks: if recv_peers.is_empty() { list_peers(true) } else { recv_peers },
            ..self.identity.clone()
        }
    }

    /// Returns the state with its statistics.
    pub fn build_full_state(&self) -> CommunicatorState {
        let classes = Function::ALL.into_iter().cartesian_product(0..SIZE_CLASS_COUNT);
        CommunicatorState {
            size_classes: classes
                .filter_map(|(function, class)| self.build_class_stats(function, class))
                .collect(),
            timings: self.timings.iter().map(|(_, timing)| *timing).collect(),
            ..self.build_state()
        }
    }

    fn list_operations(&self, sequence: Sequence) -> Vec<Operation> {
        let mut operations =
            Vec::from_iter(self.iter_records(sequence).map(|(seq, record)| Operation {
                sequence,
                seq,
                arguments: record.arguments,
                stage: record.stage(),
                has_gpu_started: record.has_gpu_started,
            }));
        let last_seq = operations.last().map_or(0, |operation| operation.seq);
        // A receive can stay posted for days, and must not hide a stalled send.
        let find_oldest_running = |is_recv: bool| {
            let mut running_operations =
                operations.iter().filter(|operation| operation.stage == Stage::Running);
            Some(
                running_operations
                    .find(|operation| (operation.arguments.function == Function::Recv) == is_recv)?
                    .seq,
            )
        };
        let running_seqs = [false, true].map(find_oldest_running);
        operations.retain(|Operation { seq, .. }| {
            seq + LAST_OPERATION_COUNT > last_seq
                || running_seqs
                    .iter()
                    .flatten()
                    .any(|running_seq| running_seq.abs_diff(*seq) <= CONTEXT_OPERATION_COUNT)
        });
        operations
    }

    fn build_class_stats(&self, function: Function, class: usize) -> Option<SizeClassStats> {
        let get_count = |sequence| {
            self.recorder.get_ring(sequence).class_counts[function as usize][class].load(Relaxed)
        };
        let count = Sequence::ALL.into_iter().map(get_count).sum();
        let samples = self.size_classes.get(&(function, class));
        let bus_factor = function.compute_bus_factor(self.identity.rank_count);
        (count > 0).then(|| SizeClassStats {
            function,
            max_bytes: 1 << class,
            count,
            last_bytes: samples.map(|samples| samples.last_bytes),
            data_types: samples
                .iter()
                .flat_map(|samples| samples.data_types.iter().copied())
                .collect(),
            latency: samples.and_then(|samples| samples.compute_latency(bus_factor)),
        })
    }
}

impl SizeClassSamples {
    fn compute_latency(&self, bus_factor: f64) -> Option<CollectiveLatency> {
        let durations_ns = self.samples.iter().map(|sample| sample.duration_ns).sorted_unstable();
        let seconds = durations_ns.map(|duration_ns| duration_ns.max(1) as f64 / 1e9).collect_vec();
        let get_percentile = |percent: usize| seconds.get(seconds.len() * percent / 100).copied();
        let total_bytes: f64 = self.samples.iter().map(|sample| sample.size_bytes as f64).sum();
        Some(CollectiveLatency {
            p50: get_percentile(50)?,
            p90: get_percentile(90)?,
            p99: get_percentile(99)?,
            bus_bytes_per_second: bus_factor * total_bytes / seconds.iter().sum::<f64>(),
        })
    }
}
