//! Which NCCL a job would load, whether that finds the plugin, and what the plugin wraps or
//! shadows.

use std::path::Path;

use anyhow::Context;
use itertools::Itertools;
use rustnet::compat::vendor_plugin::{DEFAULT_PLUGIN_NAME, find_shadowed_plugin, is_rustnet};
use rustnet::compat::wrap_decision::{NativeReason, WrapDecision, WrapReason, decide_wrapping};
use rustnet::compat::{NCCL_WITHOUT_GIN, NcclVersion};
use rustnet::config::{get_other_network, get_settings};

use super::loader::{ElfLibrary, find_dependency, locate_library};
use super::python::PythonEnvironment;
use super::report::{Finding, Report, Status};
use super::sysroot::read_variable;
use crate::install;
use crate::run::LIBRARY_NAME;

const VENDOR_CHECK_NAME: &str = "vendor plugin";
const MIN_NCCL_VERSION: NcclVersion = NcclVersion::new(2, 18, 0);
/// From this version, NCCL tries an entry of `NCCL_NET_PLUGIN` as a file name.
const NCCL_WITH_LITERAL_NAME: NcclVersion = NcclVersion::new(2, 21, 0);
/// From this version, `NCCL_NET_PLUGIN` is a comma-separated list.
const NCCL_WITH_PLUGIN_LIST: NcclVersion = NcclVersion::new(2, 27, 0);
/// Assumed when the version is unknown.
const LATEST_NCCL_VERSION: NcclVersion = NcclVersion::new(u32::MAX, 0, 0);

/// Adds the findings about the libraries that `interpreter`'s programs would load.
pub fn run_checks(interpreter: &Path, report: &mut Report) {
    let python = PythonEnvironment::query_interpreter(interpreter);
    let wheel_directory = python.as_ref().ok().and_then(PythonEnvironment::find_plugin_directory);
    let nccl = python.and_then(|python| python.find_nccl());
    let version = nccl.as_ref().ok().and_then(ElfLibrary::find_nccl_version);
    let version = version.map(|version| version.to_nccl_version());
    report.add_finding(match (&nccl, version) {
        (Ok(nccl), Some(version)) => {
            Finding::new_ok("nccl", format!("{version} from {}", nccl.path.display()))
        }
        (Ok(nccl), None) => {
            Finding::new_unknown("nccl", format!("{} has no version string", nccl.path.display()))
        }
        (Err(error), _) => Finding::new_unknown("nccl", format!("{error:#}"))
            .with_fix("Name the jobs' interpreter with --python."),
    });
    report.add_finding(check_plugin_lookup(version, wheel_directory.as_deref()));
    match decide_wrapping(get_settings()) {
        WrapDecision::Wrapped { library, reason } => {
            report.add_finding(check_wrapped_plugin(&library, &reason))
        }
        WrapDecision::Native(reason) => {
            report.add_finding(check_shadowed_plugin(&reason));
            if let Some(version) = version {
                report.add_finding(check_gin(version));
            }
        }
    }
}

/// Returns the file names that `version` tries for one entry of `NCCL_NET_PLUGIN`, in order.
fn list_candidate_names(version: NcclVersion, entry: &str) -> Vec<String> {
    let is_opened_verbatim = match version {
        NcclVersion { major: 2, minor: 27, patch: ..5 } => {
            entry.starts_with("lib") && entry.ends_with(".so")
        }
        _ => version >= NCCL_WITH_LITERAL_NAME,
    };
    let prefixed_name = format!("libnccl-net-{entry}.so");
    if is_opened_verbatim { vec![entry.into(), prefixed_name] } else { vec![prefixed_name] }
}

fn check_plugin_lookup(known_version: Option<NcclVersion>, wheel_dir: Option<&Path>) -> Finding {
    let version = known_version.unwrap_or(LATEST_NCCL_VERSION);
    if version < MIN_NCCL_VERSION {
        return Finding::new_warning("plugin", "rustnet supports NCCL from 2.18")
            .with_fix("Upgrade NCCL.");
    }
    let setting = get_settings().net_plugin.as_deref().unwrap_or(LIBRARY_NAME);
    let names = setting
        .split(|character| character == ',' && version >= NCCL_WITH_PLUGIN_LIST)
        .flat_map(|entry| list_candidate_names(version, entry))
        .collect_vec();
    let install_command = install::format_install_command();
    for name in &names {
        if let Some(path) = locate_library(name) {
            return check_plugin_file(setting, &path);
        }
        if let Some(path) = wheel_dir.map(|dir| dir.join(name)).filter(|path| path.exists()) {
            let evidence = format!(
                "this Python's programs would open {} if they start with \
                 NCCL_NET_PLUGIN={setting}. Others need `{install_command}`",
                path.display()
            );
            return Finding::new_ok("plugin", evidence);
        }
    }
    let nccl = known_version.map_or("NCCL".into(), |version| format!("NCCL {version}"));
    let evidence = format!("{nccl} looks for {}, and finds none", names.join(", "));
    let fix = if names.iter().any(|name| install::LIBRARY_NAMES.contains(&name.as_str())) {
        format!(
            "Run `{install_command}`. With no root, start jobs with `rustnet run`, or put the \
             library on LD_LIBRARY_PATH as {}.",
            list_candidate_names(version, LIBRARY_NAME)[0]
        )
    } else {
        format!("Set NCCL_NET_PLUGIN={LIBRARY_NAME}.")
    };
    Finding::new(get_status_if_not_loaded(), "plugin", evidence).with_fix(fix)
}

/// Checks the file at `path`, which NCCL opens for `NCCL_NET_PLUGIN=setting`.
fn check_plugin_file(setting: &str, path: &Path) -> Finding {
    // The plugin's aliases are empty libraries that depend on it.
    let alias_target = find_dependency(path, LIBRARY_NAME).and_then(|dependency| dependency.path);
    let path = alias_target.as_deref().unwrap_or(path);
    let evidence = format!("NCCL_NET_PLUGIN={setting} would open {}", path.display());
    match is_rustnet(path).with_context(|| format!("cannot read {}", path.display())) {
        Ok(false) => {
            let evidence = format!("{evidence}, which is not rustnet");
            Finding::new(get_status_if_not_loaded(), "plugin", evidence)
                .with_fix(format!("Put {LIBRARY_NAME} first in NCCL_NET_PLUGIN."))
        }
        Ok(true) if install::is_stale(path) => {
            let evidence = format!("{evidence}, which is another build than this command's");
            Finding::new_warning("plugin", evidence)
                .with_fix(format!("Run `{}`.", install::format_install_command()))
        }
        Ok(true) => Finding::new_ok("plugin", evidence),
        Err(error) => Finding::new(get_status_if_not_loaded(), "plugin", format!("{error:#}"))
            .with_fix("Install it again."),
    }
}

/// Returns the severity of a fault that keeps the plugin from loading. NCCL then falls back to an
/// internal transport, unless `NCCL_NET` forbids that.
pub fn get_status_if_not_loaded() -> Status {
    if is_rustnet_required() { Status::Fail } else { Status::Warn }
}

/// Whether `NCCL_NET` names rustnet.
pub fn is_rustnet_required() -> bool {
    read_variable("NCCL_NET").is_some() && get_other_network().is_none()
}

fn read_vendor_plugin() -> anyhow::Result<Option<ElfLibrary>> {
    find_shadowed_plugin()?.as_deref().map(ElfLibrary::read_file).transpose()
}

/// Reads `library` without loading it.
fn check_wrapped_plugin(library: &Path, reason: &WrapReason) -> Finding {
    let decision = format!("wrapping {}, because {reason}", library.display());
    let problem = match ElfLibrary::read_file(library) {
        Err(error) => format!("{error:#}"),
        Ok(_) if is_rustnet(library).unwrap_or(false) => "it is rustnet itself".into(),
        Ok(plugin) if plugin.has_symbol_with_prefix("ncclNetPlugin") => {
            return Finding::new_ok(VENDOR_CHECK_NAME, decision);
        }
        Ok(_) => {
            let evidence = format!("{decision}, but only a dependency of it can have a net table");
            return Finding::new_unknown(VENDOR_CHECK_NAME, evidence);
        }
    };
    Finding::new_failure(VENDOR_CHECK_NAME, format!("{decision}, but {problem}"))
        .with_fix("Install that plugin on every node, or set NCCL_RUSTNET_WRAP=none.")
}

fn check_shadowed_plugin(reason: &NativeReason) -> Finding {
    let library = match (read_vendor_plugin(), reason) {
        (Ok(Some(library)), _) => library,
        (Ok(None), NativeReason::NoPlugin(_)) => {
            return Finding::new_warning(
                VENDOR_CHECK_NAME,
                format!("nothing is wrapped: {reason}"),
            )
            .with_fix("Install the vendor's plugin, or name it in NCCL_RUSTNET_WRAP.");
        }
        (Ok(None), _) => {
            let evidence = format!(
                "no {DEFAULT_PLUGIN_NAME} to shadow, and nothing is wrapped because {reason}"
            );
            return Finding::new_ok(VENDOR_CHECK_NAME, evidence);
        }
        (Err(error), _) => return Finding::new_unknown(VENDOR_CHECK_NAME, format!("{error:#}")),
    };
    let mut lost_features = vec!["network"];
    for (symbol_prefix, feature) in
        [("ncclCollNetPlugin", "SHARP"), ("ncclGinPlugin", "GIN"), ("ncclTunerPlugin", "tuner")]
    {
        if library.has_symbol_with_prefix(symbol_prefix) {
            lost_features.push(feature);
        }
    }
    let (path, lost_features) = (library.path.display(), lost_features.join(", "));
    let evidence =
        format!("rustnet shadows {path} ({lost_features}), which is not wrapped because {reason}");
    Finding::new_warning(VENDOR_CHECK_NAME, evidence).with_fix(format!(
        "To keep it behind rustnet's checks, set NCCL_RUSTNET_WRAP={DEFAULT_PLUGIN_NAME}."
    ))
}

fn check_gin(version: NcclVersion) -> Finding {
    if version < *NCCL_WITHOUT_GIN.start() {
        Finding::new_ok("GIN", format!("NCCL {version} has none to lose"))
    } else if NCCL_WITHOUT_GIN.contains(&version) {
        let evidence =
            format!("NCCL {version} loses GIN, which DeepEP v2 needs, on rustnet's network");
        Finding::new_warning("GIN", evidence).with_fix(
            "If jobs use GIN, move to NCCL 2.29.7 or later, or set NCCL_RUSTNET_CHECKS_ONLY=1.",
        )
    } else {
        Finding::new_ok("GIN", format!("NCCL {version} keeps its own"))
    }
}
