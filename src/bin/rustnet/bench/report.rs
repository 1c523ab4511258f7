//! The results, as a table or as JSON. The serialized names are the keys of `--json`.

use std::io::{self, Write};

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// What carried a plugin's traffic.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum TransportKind {
    Rdma,
    Tcp,
    Unknown,
}

/// One process's use of a transport.
#[derive(Clone, Serialize, Deserialize)]
pub struct EndpointInfo {
    pub host: String,
    pub device: String,
    /// The duration of the transport's `init`.
    pub init_ms: f64,
}

/// Identifies a transport and its two endpoints.
#[derive(Clone, Serialize)]
pub struct TransportInfo {
    pub name: String,
    #[serde(rename = "path")]
    pub kind: TransportKind,
    pub sender: EndpointInfo,
    pub receiver: EndpointInfo,
}

/// The results for one message size.
#[derive(Serialize)]
pub struct Measurement {
    #[serde(rename = "bytes")]
    message_bytes: usize,
    latency_us: f64,
    gigabytes_per_second: f64,
    messages_per_second: f64,
}

impl Measurement {
    /// `seconds_per_message` is measured in a burst.
    pub fn new(message_bytes: usize, round_trip_seconds: f64, seconds_per_message: f64) -> Self {
        Self {
            message_bytes,
            latency_us: round_trip_seconds / 2.0 * 1e6,
            gigabytes_per_second: message_bytes as f64 / seconds_per_message / 1e9,
            messages_per_second: seconds_per_message.recip(),
        }
    }
}

/// The results for one transport.
#[derive(Serialize)]
pub struct TransportResult {
    #[serde(flatten)]
    pub transport_info: TransportInfo,
    /// The set-up time of the first pair of connections.
    pub first_setup_ms: f64,
    /// The median set-up time of the subsequent pairs.
    pub later_setup_ms: f64,
    #[serde(rename = "sizes")]
    pub measurements: Vec<Measurement>,
}

impl TransportResult {
    fn write_table(&self, output: &mut impl Write) -> io::Result<()> {
        let Self { transport_info, first_setup_ms, later_setup_ms, measurements } = self;
        let kind = match transport_info.kind {
            TransportKind::Rdma => "RDMA",
            TransportKind::Tcp => "TCP",
            TransportKind::Unknown => "an unknown transport",
        };
        let [sender, receiver] =
            [&transport_info.sender, &transport_info.receiver].map(|endpoint| {
                format!("{} on {}", endpoint.device.escape_debug(), endpoint.host.escape_debug())
            });
        writeln!(
            output,
            "{} over {kind}, from {sender} to {receiver}, host memory",
            transport_info.name
        )?;
        writeln!(
            output,
            "init {:.2} ms; a connection each way: {first_setup_ms:.2} ms at first, \
             then {later_setup_ms:.2} ms",
            transport_info.sender.init_ms
        )?;
        let headings = ["bytes", "latency us", "GB/s", "messages/s"];
        writeln!(output, "{}", headings.map(|heading| format!("{heading:>12}")).join(" "))?;
        for row in measurements {
            writeln!(
                output,
                "{:>12} {:>12.2} {:>12.4} {:>12.0}",
                row.message_bytes,
                row.latency_us,
                row.gigabytes_per_second,
                row.messages_per_second
            )?;
        }
        writeln!(output)
    }
}

/// The plugin's speed divided by that of NCCL's internal transport.
#[derive(Serialize)]
struct Speedup {
    #[serde(rename = "later_setup")]
    later_setup_speedup: f64,
    #[serde(rename = "sizes")]
    size_speedups: Vec<SizeSpeedup>,
}

#[derive(Serialize)]
struct SizeSpeedup {
    #[serde(rename = "bytes")]
    message_bytes: usize,
    #[serde(rename = "latency")]
    latency_speedup: f64,
    #[serde(rename = "bandwidth")]
    bandwidth_speedup: f64,
}

impl Speedup {
    fn new(plugin: &TransportResult, baseline: &TransportResult) -> Self {
        let pairs = plugin.measurements.iter().zip(&baseline.measurements);
        let sizes = pairs.map(|(plugin, baseline)| SizeSpeedup {
            message_bytes: plugin.message_bytes,
            latency_speedup: baseline.latency_us / plugin.latency_us,
            bandwidth_speedup: plugin.messages_per_second / baseline.messages_per_second,
        });
        Self {
            later_setup_speedup: baseline.later_setup_ms / plugin.later_setup_ms,
            size_speedups: sizes.collect(),
        }
    }
}

/// The results of a run.
#[derive(Serialize)]
pub struct Report {
    transports: Vec<TransportResult>,
    speedup: Option<Speedup>,
}

impl Report {
    /// `transports` has the plugin's result, and with `--against` the baseline's after it.
    pub fn new(transports: Vec<TransportResult>) -> Self {
        let speedup =
            transports.first_chunk().map(|[plugin, baseline]| Speedup::new(plugin, baseline));
        Self { transports, speedup }
    }

    /// Writes the report to stdout.
    pub fn print_report(&self, is_json: bool) -> Result<()> {
        let mut output = io::stdout().lock();
        if is_json {
            return Ok(writeln!(output, "{}", serde_json::to_string_pretty(self)?)?);
        }
        for transport in &self.transports {
            transport.write_table(&mut output)?;
        }
        if let (Some(speedup), [plugin, baseline]) = (&self.speedup, &self.transports[..]) {
            let (plugin, baseline) = (&plugin.transport_info.name, &baseline.transport_info.name);
            writeln!(output, "{plugin} against {baseline} (above 1 is faster)")?;
            writeln!(output, "set-up {:.2}x", speedup.later_setup_speedup)?;
            writeln!(output, "{:>12} {:>12} {:>12}", "bytes", "latency", "bandwidth")?;
            for SizeSpeedup { message_bytes, latency_speedup, bandwidth_speedup } in
                &speedup.size_speedups
            {
                writeln!(
                    output,
                    "{message_bytes:>12} {latency_speedup:>11.2}x {bandwidth_speedup:>11.2}x"
                )?;
            }
            writeln!(output)?;
        }
        Ok(writeln!(output, "Every byte of every message was verified.")?)
    }
}
