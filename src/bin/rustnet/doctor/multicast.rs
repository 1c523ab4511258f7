//! The NVLS guard's probe, on every visible GPU.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use rustnet::safety::nvls::{self, NvlsMode, ProbeRequest, ProbeResult, ProbeScope};

use super::report::{Finding, Report};

/// Adds one finding, which each later stage of the probe replaces. `timeout` limits the probe.
pub fn run_checks(timeout: Duration, report: &mut Report) {
    let report = RefCell::new(report);
    let request = ProbeRequest::new(ProbeScope::Diagnostic, Instant::now() + timeout);
    nvls::run_probe(&request, &|probe_result| {
        report.borrow_mut().replace_findings(evaluate_probe(probe_result))
    });
}

fn evaluate_probe(probe_result: &ProbeResult) -> Finding {
    let is_forced = NvlsMode::from_environment() == NvlsMode::Forced;
    match probe_result {
        ProbeResult::Healthy(gpu_count) => {
            Finding::new_ok("bind", format!("memory was bound on {gpu_count} GPUs"))
        }
        ProbeResult::Unused(reason) if is_forced => {
            Finding::new_warning("bind", format!("{reason}, but NCCL_NVLS_ENABLE forces NVLS"))
                .with_fix("Unset NCCL_NVLS_ENABLE.")
        }
        ProbeResult::Unused(reason) => Finding::new_ok("bind", format!("not needed: {reason}")),
        ProbeResult::Untested(reason) => {
            Finding::new_unknown("bind", format!("NVLS untested: {reason}"))
        }
        ProbeResult::Broken { detail, fault } if is_forced => {
            Finding::new_failure("bind", format!("{detail}, and NCCL_NVLS_ENABLE forces NVLS"))
                .with_fix(format!("Unset NCCL_NVLS_ENABLE. {}", fault.get_remedy()))
        }
        ProbeResult::Broken { detail, fault } => Finding::new_warning(
            "bind",
            format!("{detail}; only jobs that turn NVLS off, as rustnet does, run"),
        )
        .with_fix(fault.get_remedy()),
    }
}
