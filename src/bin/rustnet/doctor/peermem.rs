//! The nvidia-peermem module, and whether it is one that logs "invalid context".

use std::io;

use super::report::{Finding, Report};
use super::sysroot::Sysroot;

/// The second is the older module from Mellanox.
const MODULE_NAMES: [&str; 2] = ["nvidia_peermem", "nv_peer_mem"];

/// Adds one finding about the peer-memory module.
pub fn run_checks(sysroot: &Sysroot, report: &mut Report) {
    report.add_finding(
        check_module(sysroot).unwrap_or_else(|error| Finding::new_unknown("module", error)),
    );
}

fn check_module(sysroot: &Sysroot) -> io::Result<Finding> {
    let loaded_modules = sysroot.list_directory("sys/module")?;
    let find_module = |name| Some((name, loaded_modules.iter().find(|path| path.ends_with(name))?));
    let Some((name, module_dir)) = MODULE_NAMES.into_iter().find_map(find_module) else {
        return Ok(Finding::new_ok("module", "not loaded, so GPUDirect needs dma-buf"));
    };
    let version =
        sysroot.read_text(module_dir.join("version")).unwrap_or_else(|_| "(no version)".into());
    // Only the persistent API has no invalidation callback, which can run on a freed context.
    let has_persistent_api =
        match sysroot.read_text(module_dir.join("parameters/persistent_api_support")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => false,
            read_result => read_result? != "0",
        };
    if has_persistent_api {
        return Ok(Finding::new_ok("module", format!("{name} {version}, with the persistent API")));
    }
    let evidence = format!(
        "{name} {version} is without the persistent API, so it can log \"detected invalid context\""
    );
    Ok(Finding::new_warning("module", evidence).with_fix(
        "NVIDIA calls the message harmless, and fixed it in driver R560 \
         (persistent_api_support=1). dma-buf, which rustnet prefers, avoids the module.",
    ))
}
