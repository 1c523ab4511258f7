//! Evaluating and printing the results from each NIC of one host to each NIC of another. The
//! serialized names are keys and values of `--json`.

use std::fmt;

use itertools::Itertools;
use rustnet::log::escape_control_chars;
use serde::{Deserialize, Serialize};

use super::HostInfo;
use crate::doctor::report::Status;
use crate::format::get_variant_name;

/// A pair is slow if its utilization of its line rate is below this fraction of the best pair's.
const MIN_RELATIVE_UTILIZATION: f64 = 0.5;

/// The classification of one pair of ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PairStatus {
    Ok,
    /// See [`MIN_RELATIVE_UTILIZATION`].
    Slow,
    /// Only packets smaller than the ports' MTU pass.
    Mtu,
    /// No probe completed.
    Unreachable,
    /// The probe completed, and then traffic failed or was corrupted.
    Broken,
}

impl PairStatus {
    /// Returns the text that marks this status in the table, or `None` for `Ok`.
    fn format_label(self) -> Option<String> {
        (self != Self::Ok).then(|| get_variant_name(self).to_uppercase())
    }

    fn get_fix(self, are_rails_reachable: bool) -> Option<&'static str> {
        Some(match self {
            Self::Ok => return None,
            Self::Slow => "On slow links, check the cable, the PCIe slot and other load.",
            Self::Mtu => "Only small packets pass. Raise the MTU of the switches between.",
            Self::Unreachable if are_rails_reachable => {
                "The rails are isolated. Set NCCL_CROSS_NIC=0, or route between them."
            }
            Self::Unreachable => {
                "Check cables, addresses and routes, or exclude NICs with NCCL_IB_HCA."
            }
            Self::Broken => "On broken links, look for errors on the ports and in `dmesg`.",
        })
    }
}

/// The result from one port to another.
#[derive(Clone, Serialize, Deserialize)]
pub struct PairResult {
    #[serde(rename = "from")]
    pub sender_port: String,
    #[serde(rename = "to")]
    pub receiver_port: String,
    #[serde(rename = "outcome")]
    pub status: PairStatus,
    pub round_trip_us: Option<f64>,
    /// The measured bandwidth.
    pub gbps: Option<f64>,
    /// The line rate of the slower port.
    #[serde(rename = "line_gbps")]
    pub line_rate_gbps: f64,
    /// The addresses used, and any failure.
    pub detail: String,
}

impl PairResult {
    fn utilization(&self) -> Option<f64> {
        Some(self.gbps? / self.line_rate_gbps)
    }

    fn format_cell(&self) -> String {
        let mut fields = Vec::new();
        if let (Some(round_trip_us), Some(gbps)) = (self.round_trip_us, self.gbps) {
            fields.push(format!("{round_trip_us:.1} us {gbps:.2} Gb/s"));
        }
        fields.extend(self.status.format_label());
        fields.join(" ")
    }
}

/// The results for one direction between two hosts.
#[derive(Serialize)]
pub struct Matrix {
    #[serde(rename = "from")]
    sender_host: String,
    #[serde(rename = "to")]
    receiver_host: String,
    pub status: Status,
    /// In row-major order, with a row for each of the sender's ports.
    pairs: Vec<PairResult>,
    #[serde(rename = "not_tried")]
    excluded_ports: Vec<String>,
    fixes: Vec<&'static str>,
}

fn mark_slow_pairs(pairs: &mut [PairResult]) {
    let best_utilization = pairs.iter().filter_map(PairResult::utilization).fold(0.0, f64::max);
    let min_utilization = best_utilization * MIN_RELATIVE_UTILIZATION;
    for pair in pairs {
        if pair.utilization().is_some_and(|utilization| utilization < min_utilization) {
            pair.status = PairStatus::Slow;
        }
    }
}

impl Matrix {
    /// `pairs` is in row-major order.
    pub(super) fn new(sender: &HostInfo, receiver: &HostInfo, mut pairs: Vec<PairResult>) -> Self {
        mark_slow_pairs(&mut pairs);
        let statuses = pairs.iter().map(|pair| pair.status).unique().collect_vec();
        let has_path = statuses.contains(&PairStatus::Ok) || statuses.contains(&PairStatus::Mtu);
        let status = if statuses.contains(&PairStatus::Broken) || !has_path {
            Status::Fail
        } else if statuses == [PairStatus::Ok] {
            Status::Ok
        } else {
            Status::Warn
        };
        let mut diagonal = pairs.iter().step_by(receiver.ports.len() + 1);
        let are_rails_reachable = sender.ports.len() == receiver.ports.len()
            && diagonal.all(|pair| pair.status != PairStatus::Unreachable);
        Self {
            sender_host: sender.host_name.clone(),
            receiver_host: receiver.host_name.clone(),
            status,
            pairs,
            excluded_ports: [&sender.excluded_ports[..], &receiver.excluded_ports].concat(),
            fixes: statuses
                .iter()
                .filter_map(|pair_status| pair_status.get_fix(are_rails_reachable))
                .collect(),
        }
    }

    fn format_table(&self) -> Vec<String> {
        let mut headings = vec![String::new()];
        headings.extend(self.pairs.iter().map(|pair| pair.receiver_port.clone()).unique());
        let mut rows = vec![headings];
        for pairs in self.pairs.chunk_by(|a, b| a.sender_port == b.sender_port) {
            let mut cells = vec![pairs[0].sender_port.clone()];
            cells.extend(pairs.iter().map(PairResult::format_cell));
            rows.push(cells);
        }
        let pad_cell = |(column_index, text): (usize, &String)| {
            let widths = rows.iter().filter_map(|row| row.get(column_index).map(String::len));
            format!("{text:0$}", widths.max().unwrap_or(0))
        };
        rows.iter().map(|row| row.iter().enumerate().map(pad_cell).join("   ")).collect()
    }
}

impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sender_host, receiver_host, .. } = self;
        let mut lines =
            vec![format!("From {sender_host} (rows) to {receiver_host}: round trip and bandwidth")];
        if self.pairs.is_empty() {
            lines.push("There is no pair of RDMA ports to try.".into());
        } else {
            lines.extend(self.format_table());
        }
        for pair in &self.pairs {
            if let Some(label) = pair.status.format_label() {
                lines.push(format!("{label}: {}", pair.detail));
            }
        }
        lines.extend(self.excluded_ports.iter().map(|port| format!("not tried: {port}")));
        lines.extend(self.fixes.iter().map(|fix| format!("fix: {fix}")));
        lines.iter().try_for_each(|line| writeln!(f, "{}", escape_control_chars(line.trim_end())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_pair(gbps: Option<f64>, line_rate_gbps: f64) -> PairResult {
        PairResult {
            sender_port: String::new(),
            receiver_port: String::new(),
            status: if gbps.is_some() { PairStatus::Ok } else { PairStatus::Unreachable },
            round_trip_us: None,
            gbps,
            line_rate_gbps,
            detail: String::new(),
        }
    }

    #[test]
    fn pair_far_below_its_own_line_rate_is_slow() {
        let mut pairs = [
            make_pair(Some(390.0), 400.0),
            make_pair(Some(95.0), 100.0),
            make_pair(Some(150.0), 400.0),
            make_pair(None, 400.0),
        ];
        mark_slow_pairs(&mut pairs);
        let expected_statuses =
            [PairStatus::Ok, PairStatus::Ok, PairStatus::Slow, PairStatus::Unreachable];
        assert_eq!(pairs.map(|pair| pair.status), expected_statuses);
    }
}
