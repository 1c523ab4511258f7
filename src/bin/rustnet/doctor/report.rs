//! Findings, and their text and JSON output.

use std::fmt::Display;
use std::io::{self, Write};

use clap::ValueEnum;
use rustnet::log::escape_control_chars;
use rustnet::sys::{get_host_name, subprocess};
use serde::{Deserialize, Serialize};

use super::CheckGroup;
use crate::format::get_variant_name;

/// The severity of a finding, in increasing order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[value(skip)]
    Ok,
    /// It could not be read or tested
    Unknown,
    /// Jobs run, but slower or at risk
    Warn,
    /// Jobs cannot run
    Fail,
}

/// The result of one check. The serialized names are keys of `--json`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Finding {
    #[serde(rename = "area")]
    group: Option<CheckGroup>,
    #[serde(rename = "check")]
    check_name: String,
    status: Status,
    evidence: String,
    fix: Option<String>,
}

impl Finding {
    /// `check_name` names what was checked, and `evidence` is what was observed.
    pub fn new(status: Status, check_name: impl Display, evidence: impl Display) -> Self {
        let (check_name, evidence) = (check_name.to_string(), evidence.to_string());
        Self { group: None, check_name, status, evidence, fix: None }
    }

    /// Creates a finding with [`Status::Ok`].
    pub fn new_ok(check_name: impl Display, evidence: impl Display) -> Self {
        Self::new(Status::Ok, check_name, evidence)
    }

    /// Creates a finding with [`Status::Unknown`].
    pub fn new_unknown(check_name: impl Display, evidence: impl Display) -> Self {
        Self::new(Status::Unknown, check_name, evidence)
    }

    /// Creates a finding with [`Status::Warn`].
    pub fn new_warning(check_name: impl Display, evidence: impl Display) -> Self {
        Self::new(Status::Warn, check_name, evidence)
    }

    /// Creates a finding with [`Status::Fail`].
    pub fn new_failure(check_name: impl Display, evidence: impl Display) -> Self {
        Self::new(Status::Fail, check_name, evidence)
    }

    /// Adds advice for the operator.
    pub fn with_fix(self, fix: impl Display) -> Self {
        Self { fix: Some(fix.to_string()), ..self }
    }

    pub(super) fn with_group(self, group: CheckGroup) -> Self {
        Self { group: Some(group), ..self }
    }
}

/// What a worker process sends to its parent after each finding.
#[derive(Default, Serialize, Deserialize)]
pub struct PartialReport {
    pub findings: Vec<Finding>,
    pub is_finished: bool,
}

/// One group's findings. Each is sent to the parent immediately, so that a later hang does not
/// lose it.
pub struct Report {
    group: CheckGroup,
    partial_report: PartialReport,
}

impl Report {
    pub(super) fn new(group: CheckGroup) -> Self {
        Self { group, partial_report: PartialReport::default() }
    }

    /// Appends `finding`, and sends the report.
    pub fn add_finding(&mut self, finding: Finding) {
        self.partial_report.findings.push(finding.with_group(self.group));
        subprocess::write_response(&self.partial_report);
    }

    /// Replaces all earlier findings with `finding`.
    pub fn replace_findings(&mut self, finding: Finding) {
        self.partial_report.findings.clear();
        self.add_finding(finding);
    }

    /// Whether there is no finding yet.
    pub fn is_empty(&self) -> bool {
        self.partial_report.findings.is_empty()
    }

    /// Tells the parent that every check has run.
    pub fn finish_group(&mut self) {
        self.partial_report.is_finished = true;
        subprocess::write_response(&self.partial_report);
    }
}

/// Writes `findings` to stdout, and returns the worst status.
pub fn print_findings(findings: &[Finding], is_json: bool) -> io::Result<Status> {
    let statuses = findings.iter().map(|finding| finding.status);
    let worst_status = statuses.max().unwrap_or(Status::Unknown);
    let mut output = io::stdout().lock();
    if is_json {
        let document = serde_json::json!({
            "version": env!("CARGO_PKG_VERSION"),
            "host": get_host_name(),
            "status": worst_status,
            "findings": findings,
        });
        writeln!(output, "{document:#}")?;
        return Ok(worst_status);
    }
    for Finding { group, check_name, status, evidence, fix } in findings {
        let (status, group) = (get_variant_name(status), get_variant_name(group));
        let (check_name, evidence) =
            (escape_control_chars(check_name), escape_control_chars(evidence));
        writeln!(output, "{status:7}  {group:10} {check_name}: {evidence}")?;
        if let Some(fix) = fix {
            writeln!(output, "{:19} fix: {}", "", escape_control_chars(fix))?;
        }
    }
    let status_counts = [Status::Ok, Status::Unknown, Status::Warn, Status::Fail].map(|status| {
        let finding_count = findings.iter().filter(|finding| finding.status == status).count();
        format!("{finding_count} {}", get_variant_name(status))
    });
    writeln!(output, "\n{}", status_counts.join(", "))?;
    Ok(worst_status)
}
