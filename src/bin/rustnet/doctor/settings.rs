//! `NCCL_*` settings that nothing reads, or that disable the plugin or one of its features.

use std::env;
use std::path::Path;

use itertools::Itertools;
use rustnet::compat::wrap_decision::{WrapDecision, decide_wrapping, is_vendor_network};
use rustnet::config::{GdrLevel, Settings, get_other_network, get_settings};
use rustnet::find_env_plugin;
use rustnet::safety::nvls;

use super::libraries::{get_status_if_not_loaded, is_rustnet_required};
use super::loader::ElfLibrary;
use super::python::PythonEnvironment;
use super::report::{Finding, Report};
use crate::conf_file;

/// NCCL reads none of these. Container images and build scripts set them, and PyTorch reads the
/// last three.
const THIRD_PARTY_VARIABLES: [&str; 8] = [
    "NCCL_VERSION",
    "NCCL_HOME",
    "NCCL_ROOT",
    "NCCL_INCLUDE_DIR",
    "NCCL_LIB_DIR",
    "NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_BLOCKING_WAIT",
    "NCCL_DESYNC_DEBUG",
];
/// A known variable within this edit distance is suggested for an unknown one.
const MAX_TYPO_DISTANCE: usize = 2;

/// Adds the findings about the environment and NCCL's configuration files.
pub fn run_checks(interpreter: &Path, sysroot: &Path, report: &mut Report) {
    for error in &get_settings().parse_errors {
        let finding = Finding::new(get_status_if_not_loaded(), "value", error);
        report.add_finding(finding.with_fix(error.get_remedy()));
    }
    for warning in &get_settings().warnings {
        report.add_finding(Finding::new_warning("value", warning).with_fix(warning.get_remedy()));
    }
    for line in conf_file::read_lines(sysroot) {
        if line.parse_assignment().is_none() {
            let location = format!("{}:{}", line.path.display(), line.line_number);
            let evidence = format!("NCCL ignores {:?}", line.text);
            report.add_finding(Finding::new_warning(location, evidence).with_fix(
                "Write NAME=value in ASCII, with LF line endings, and no `export`, byte-order mark \
                 or space around the name.",
            ));
        }
    }
    let vendor_plugin = match decide_wrapping(get_settings()) {
        WrapDecision::Wrapped { library, .. } => ElfLibrary::read_file(&library).ok(),
        WrapDecision::Native(_) => None,
    };
    check_disabling_settings(get_settings(), vendor_plugin.is_some(), report);

    let variable_names = env::vars_os()
        .map(|(name, _)| name.to_string_lossy().into_owned())
        .filter(|name| name.starts_with("NCCL_"))
        .sorted()
        .collect_vec();
    let nccl = PythonEnvironment::query_interpreter(interpreter)
        .and_then(|python| python.find_nccl())
        .ok();
    let mut known_names = Settings::VARIABLES.to_vec();
    known_names.extend(nvls::VARIABLES);
    known_names.extend(THIRD_PARTY_VARIABLES);
    known_names.push("NCCL_CONF_FILE");
    known_names.extend(nccl.iter().chain(&vendor_plugin).flat_map(ElfLibrary::list_variables));
    for name in variable_names.iter().filter(|name| !known_names.contains(&name.as_str())) {
        report.add_finding(check_unknown_variable(name, &known_names, nccl.as_ref()));
    }
    if report.is_empty() {
        report.add_finding(Finding::new_ok(
            "all",
            format!("nothing wrong with {}", variable_names.join(", ")),
        ));
    }
}

fn check_disabling_settings(settings: &Settings, is_wrapping: bool, report: &mut Report) {
    const UNSET_FIX: &str = "Unset it, unless that is intended.";
    const CONFLICT_FIX: &str = "Unset one of them.";
    if settings.net_plugin.is_none() {
        let evidence = "is not set, so NCCL will not load rustnet";
        let finding = Finding::new(get_status_if_not_loaded(), "NCCL_NET_PLUGIN", evidence);
        report.add_finding(finding.with_fix("Set NCCL_NET_PLUGIN=librustnet.so for jobs."));
    }
    let may_name_vendor = is_wrapping && settings.net.as_deref().is_some_and(is_vendor_network);
    if get_other_network().is_some() && !settings.checks_only && !may_name_vendor {
        let evidence = "names another network, so only the NVLS guard runs";
        report.add_finding(Finding::new_warning("NCCL_NET", evidence).with_fix(UNSET_FIX));
    }
    if is_rustnet_required() && settings.checks_only {
        let evidence = "requires rustnet, whose network NCCL_RUSTNET_CHECKS_ONLY disables";
        report.add_finding(Finding::new_failure("NCCL_NET", evidence).with_fix(CONFLICT_FIX));
    }
    if settings.ib_disable && settings.require_rdma {
        let evidence = "disables the RDMA that NCCL_RUSTNET_REQUIRE_RDMA requires";
        report
            .add_finding(Finding::new_failure("NCCL_IB_DISABLE", evidence).with_fix(CONFLICT_FIX));
    }
    if settings.ib_disable && !is_wrapping {
        let evidence = "sends all traffic over TCP";
        report.add_finding(Finding::new_warning("NCCL_IB_DISABLE", evidence).with_fix(UNSET_FIX));
    }
    if settings.net_gdr_level == Some(GdrLevel::Loc) {
        report.add_finding(
            Finding::new_warning("NCCL_NET_GDR_LEVEL", "turns GPUDirect off").with_fix(UNSET_FIX),
        );
    }
    if !settings.dmabuf_enable {
        let evidence = "makes GPUDirect depend on nvidia-peermem";
        report
            .add_finding(Finding::new_warning("NCCL_DMABUF_ENABLE", evidence).with_fix(UNSET_FIX));
    }
    if find_env_plugin().is_some() {
        let evidence = "may hide settings from rustnet, and the NVLS guard's refusal from NCCL";
        let fix = "Check that the plugin falls back to the environment.";
        report.add_finding(Finding::new_unknown("NCCL_ENV_PLUGIN", evidence).with_fix(fix));
    }
}

fn check_unknown_variable(name: &str, known_names: &[&str], nccl: Option<&ElfLibrary>) -> Finding {
    let finding = if name.starts_with("NCCL_RUSTNET_") {
        Finding::new_warning(name, "is not one of rustnet's")
    } else if let Some(nccl) = nccl {
        Finding::new_warning(
            name,
            format!("is read by neither rustnet nor {}", nccl.path.display()),
        )
    } else {
        return Finding::new_unknown(name, "there is no libnccl to look it up in");
    };
    let closest_name = known_names
        .iter()
        .map(|known_name| (strsim::damerau_levenshtein(name, known_name), known_name))
        .min();
    match closest_name {
        Some((..=MAX_TYPO_DISTANCE, suggestion)) => {
            finding.with_fix(format!("You probably mean {suggestion}."))
        }
        _ => finding.with_fix("Unset it, unless another plugin or NCCL version reads it."),
    }
}
