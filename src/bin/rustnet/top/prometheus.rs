//! The metrics in Prometheus's text exposition format. Metric and label names are an interface.

use std::fmt::Write;

use itertools::Itertools;
use rustnet::log::escape_control_chars;
use rustnet::profiler::{Stall, Straggler, find_stragglers};
use rustnet::stats::communicator::{CommunicatorState, SizeClassStats};
use rustnet::stats::snapshot::{
    LinkKey, LinkStats, MemoryPath, ProcessInfo, ProcessState, Snapshot,
};

use super::collectives::find_stalls;
use super::slow_link::{SlowLink, find_slow_links};
use crate::format::get_variant_name;

/// A metric family with one sample for each `T`.
struct Metric<T> {
    /// The name, without the `rustnet_` prefix.
    name: &'static str,
    help: &'static str,
    get_value: fn(&T) -> f64,
}

const PROCESS_METRICS: &[Metric<Snapshot>] = &[
    Metric {
        name: "process_snapshot_timestamp_seconds",
        help: "When the metrics were written.",
        get_value: |snapshot| snapshot.unix_time,
    },
    Metric {
        name: "process_errored",
        help: "1 once an error has been returned to NCCL.",
        get_value: |snapshot| snapshot.error.is_some().into(),
    },
    Metric {
        name: "process_unattended_seconds",
        help: "The longest time since the connection worker checked a connection.",
        get_value: |snapshot| snapshot.max_sample_age_seconds,
    },
];

const LINK_METRICS: &[Metric<LinkStats>] = &[
    Metric {
        name: "link_bytes_total",
        help: "Payload sent or received.",
        get_value: |link| link.byte_count as f64,
    },
    Metric {
        name: "link_messages_total",
        help: "Messages sent or received.",
        get_value: |link| link.message_count as f64,
    },
    Metric {
        name: "link_failovers_total",
        help: "Failovers from this path.",
        get_value: |link| link.failover_count as f64,
    },
    Metric {
        name: "link_reconnects_total",
        help: "Reconnects of this TCP path.",
        get_value: |link| link.reconnect_count as f64,
    },
    Metric {
        name: "link_saved_bytes_total",
        help: "Payload bytes that compression kept off the wire.",
        get_value: |link| link.saved_bytes as f64,
    },
    Metric {
        name: "link_connections",
        help: "Open connections.",
        get_value: |link| link.connection_count as f64,
    },
    Metric {
        name: "link_failed_connections",
        help: "Open connections that have failed.",
        get_value: |link| link.failed_connection_count as f64,
    },
    Metric {
        name: "link_gpudirect",
        help: "1 if GPU memory is transferred with GPUDirect.",
        get_value: |link| (link.memory == MemoryPath::GpuDirect).into(),
    },
    Metric {
        name: "link_staged",
        help: "1 if GPU memory is staged through a host buffer.",
        get_value: |link| (link.memory == MemoryPath::Staged).into(),
    },
    Metric {
        name: "link_busy_ratio",
        help: "The recent fraction of time with data in flight or awaited.",
        get_value: |link| link.window.busy_seconds / link.window.duration_seconds,
    },
    Metric {
        name: "link_waiting_seconds",
        help: "The age of the oldest pending request.",
        get_value: |link| link.oldest_request.map_or(0.0, |request| request.age_seconds),
    },
];

const COMMUNICATOR_METRICS: &[Metric<CommunicatorState>] = &[Metric {
    name: "communicator_idle_seconds",
    help: "The time since this rank's last progress.",
    get_value: |state| state.idle_seconds,
}];

const SIZE_CLASS_METRICS: &[Metric<SizeClassStats>] = &[
    Metric {
        name: "collective_operations_total",
        help: "Operations of this function and size class.",
        get_value: |class| class.count as f64,
    },
    Metric {
        name: "collective_bus_bytes_per_second",
        help: "The bus bandwidth of the last timed operations.",
        get_value: |class| class.latency.map_or(f64::NAN, |latency| latency.bus_bytes_per_second),
    },
];

const STALL_METRICS: &[Metric<Stall>] = &[Metric {
    name: "stall_seconds",
    help: "How long a stalled communicator has made no progress.",
    get_value: |stall| stall.seconds,
}];

/// A process or a link, and the formatted labels that identify it.
struct Labeled<'a, T> {
    labels: String,
    stats: &'a T,
}

#[derive(Default)]
struct MetricsWriter {
    text: String,
    /// The family that samples are added to.
    family_name: &'static str,
}

impl MetricsWriter {
    fn begin_family(&mut self, name: &'static str, help: &str) {
        let metric_type = match name {
            "link_latency_seconds" => "summary",
            _ if name.ends_with("_total") => "counter",
            _ => "gauge",
        };
        self.family_name = name;
        _ = writeln!(self.text, "# HELP rustnet_{name} {help}");
        _ = writeln!(self.text, "# TYPE rustnet_{name} {metric_type}");
    }

    fn write_sample(&mut self, suffix: &str, labels: &[&str], value: f64) {
        let (name, labels) = (self.family_name, labels.join(","));
        _ = writeln!(self.text, "rustnet_{name}{suffix}{{{labels}}} {value}");
    }

    fn write_metrics<T>(&mut self, metrics: &[Metric<T>], sources: &[Labeled<'_, T>]) {
        for metric in metrics {
            self.begin_family(metric.name, metric.help);
            for Labeled { labels, stats } in sources {
                self.write_sample("", &[labels], (metric.get_value)(stats));
            }
        }
    }

    fn write_process_states(&mut self, processes: &[Labeled<'_, Snapshot>]) {
        use ProcessState::{Exited, Killed, Running, Stopped};
        self.begin_family("process_state", "1 for the state that the process is in.");
        for Labeled { labels, stats } in processes {
            for process_state in [Running, Stopped, Exited, Killed] {
                let state_label = format_label("state", get_variant_name(process_state));
                self.write_sample(
                    "",
                    &[labels, &state_label],
                    (stats.state == process_state).into(),
                );
            }
        }
    }

    fn write_latencies(&mut self, links: &[Labeled<'_, LinkStats>]) {
        let help = "From post to completion, for a sample of requests.";
        self.begin_family("link_latency_seconds", help);
        for Labeled { labels, stats: LinkStats { latency, .. } } in links {
            let quantiles = [(0.5, latency.p50), (0.9, latency.p90), (0.99, latency.p99)];
            for (quantile, duration_seconds) in quantiles {
                let quantile_label = format_label("quantile", quantile);
                self.write_sample(
                    "",
                    &[labels, &quantile_label],
                    duration_seconds.unwrap_or(f64::NAN),
                );
            }
            self.write_sample("_sum", &[labels], latency.sum_seconds);
            self.write_sample("_count", &[labels], latency.sample_count as f64);
        }
    }

    fn write_degradations(&mut self, links: &[Labeled<'_, LinkStats>]) {
        self.begin_family("link_degraded", "1 for each cause that degrades a link.");
        for Labeled { labels, stats } in links {
            for degradation in &stats.degradations {
                let cause_label = format_label("cause", get_variant_name(degradation.cause));
                self.write_sample("", &[labels, &cause_label], 1.0);
            }
        }
    }

    /// Omits a link whose sender is not in `processes`.
    fn write_slow_links(&mut self, links: &[SlowLink<'_>], processes: &[Labeled<'_, Snapshot>]) {
        self.begin_family("link_slow", "1 for a link that is its job's bottleneck.");
        for link in links {
            let sender = processes.iter().find(|process| process.stats.process == *link.sender);
            let Some(Labeled { labels, .. }) = sender else { continue };
            let peer_labels = format_process_labels("peer_", link.receiver);
            self.write_sample("", &[labels, &peer_labels, &format_label("path", link.path)], 1.0);
        }
    }

    fn write_communicators(&mut self, processes: &[Labeled<'_, Snapshot>]) {
        let (mut communicators, mut classes) = (Vec::new(), Vec::new());
        for process in processes {
            for state in process.stats.communicators.iter().filter(|state| !state.is_closed) {
                let labels = format_rank_labels(&process.stats.process, &state.id, state.rank);
                for stats in &state.size_classes {
                    let function_label = format_label("function", get_variant_name(stats.function));
                    let size_label = format_label("max_bytes", stats.max_bytes);
                    classes.push(Labeled {
                        labels: format!("{labels},{function_label},{size_label}"),
                        stats,
                    });
                }
                communicators.push(Labeled { labels, stats: state });
            }
        }
        self.write_metrics(COMMUNICATOR_METRICS, &communicators);
        self.write_metrics(SIZE_CLASS_METRICS, &classes);
        self.begin_family(
            "collective_latency_seconds",
            "The duration of the last timed operations.",
        );
        for Labeled { labels, stats } in &classes {
            let Some(latency) = stats.latency else { continue };
            for (quantile, latency_seconds) in
                [(0.5, latency.p50), (0.9, latency.p90), (0.99, latency.p99)]
            {
                self.write_sample(
                    "",
                    &[labels, &format_label("quantile", quantile)],
                    latency_seconds,
                );
            }
        }
    }

    fn write_stalls<'a>(&mut self, stalls: &'a [Stall]) {
        let format_cause_label =
            |stall: &Stall| format_label("cause", get_variant_name(stall.cause));
        let add_labels = |stats: &'a Stall| {
            let labels =
                [format_label("communicator", &stats.communicator), format_cause_label(stats)];
            Labeled { labels: labels.join(","), stats }
        };
        self.write_metrics(STALL_METRICS, &stalls.iter().map(add_labels).collect_vec());
        self.begin_family("stall_suspect", "1 for each rank that the cause of a stall names.");
        for stall in stalls {
            for suspect in &stall.suspects {
                let labels =
                    format_rank_labels(&suspect.process, &stall.communicator, suspect.rank);
                self.write_sample("", &[&labels, &format_cause_label(stall)], 1.0);
            }
        }
    }

    fn write_stragglers(&mut self, stragglers: &[Straggler<'_>]) {
        self.begin_family("straggler_late_seconds", "How late a rank that arrives last is.");
        for Straggler { communicator, rank, process, late_seconds, .. } in stragglers {
            self.write_sample(
                "",
                &[&format_rank_labels(process, communicator, *rank)],
                *late_seconds,
            );
        }
    }

    fn write_nic_events(&mut self, processes: &[Labeled<'_, Snapshot>]) {
        let help = "A retry or congestion counter, which the NIC's users share.";
        self.begin_family("nic_events_total", help);
        for Labeled { labels, stats } in processes {
            for (nic, counters) in &stats.nics {
                for (event, counter) in counters {
                    let (nic_label, event_label) =
                        (format_label("nic", nic), format_label("event", event));
                    self.write_sample(
                        "",
                        &[labels, &nic_label, &event_label],
                        counter.total_count as f64,
                    );
                }
            }
        }
    }
}

fn format_label(name: &str, value: impl ToString) -> String {
    let value = escape_control_chars(&value.to_string()).replace('\\', r"\\").replace('"', "\\\"");
    format!("{name}=\"{value}\"")
}

fn format_process_labels(
    prefix: &str,
    ProcessInfo { id, host: host_name, pid, rank }: &ProcessInfo,
) -> String {
    let rank = rank.map(|rank| rank.to_string()).unwrap_or_default();
    let labels = [("host", host_name), ("rank", &rank), ("pid", &pid.to_string()), ("id", id)];
    labels.iter().map(|(name, value)| format_label(&format!("{prefix}{name}"), value)).join(",")
}

fn format_rank_labels(process: &ProcessInfo, communicator_id: &str, rank: u32) -> String {
    let labels = [
        format_process_labels("", process),
        format_label("communicator", communicator_id),
        format_label("communicator_rank", rank),
    ];
    labels.join(",")
}

fn format_link_labels(process_labels: &str, key: &LinkKey) -> String {
    let labels = [
        process_labels.into(),
        format_process_labels("peer_", &key.peer),
        format_label("direction", get_variant_name(key.direction)),
        format_label("transport", get_variant_name(key.transport)),
        format_label("nic", key.nics.join("+")),
        format_label("path", &key.path),
    ];
    labels.join(",")
}

/// Returns the output of `--prometheus`.
pub fn format_metrics(snapshots: &[Snapshot]) -> String {
    let mut writer = MetricsWriter::default();
    let mut processes = snapshots
        .iter()
        .map(|stats| Labeled { labels: format_process_labels("", &stats.process), stats })
        .collect_vec();
    writer.write_process_states(&processes);
    writer.write_metrics(PROCESS_METRICS, &processes);

    // The last pending request of a terminated process would keep an alert firing.
    processes.retain(|process| process.stats.state.is_alive());
    let mut links = Vec::new();
    for process in &processes {
        for stats in &process.stats.links {
            links.push(Labeled { labels: format_link_labels(&process.labels, &stats.key), stats });
        }
    }
    writer.write_metrics(LINK_METRICS, &links);
    writer.write_latencies(&links);
    writer.write_degradations(&links);
    writer.write_slow_links(&find_slow_links(snapshots), &processes);
    writer.write_nic_events(&processes);
    writer.write_communicators(&processes);
    writer.write_stalls(&find_stalls(snapshots));
    writer.write_stragglers(&find_stragglers(snapshots));
    writer.text
}
