//! This process's resource limits. A launcher can give jobs different limits.

use rustix::process::{Resource, getrlimit};
use rustnet::sys::rlimit::has_ipc_lock_capability;

use super::report::{Finding, Report};
use super::sysroot::Sysroot;

/// NCCL registers about 9 MiB for each connection, and a rank has dozens.
const MIN_MEMLOCK_BYTES: u64 = 64 << 20;
const RECOMMENDED_MEMLOCK_BYTES: u64 = 4 << 30;
const RECOMMENDED_OPEN_FILE_COUNT: u64 = 8192;

/// Adds one finding each for `RLIMIT_MEMLOCK` and `RLIMIT_NOFILE`.
pub fn run_checks(sysroot: &Sysroot, report: &mut Report) {
    report.add_finding(check_memlock(sysroot));
    report.add_finding(check_open_files());
}

fn check_memlock(sysroot: &Sysroot) -> Finding {
    // The hard limit is what counts, because the plugin raises the soft one to it.
    let Some(hard_limit) = getrlimit(Resource::Memlock).maximum else {
        return Finding::new_ok("memlock", "no hard limit");
    };
    let evidence = format!("the hard limit is {} KiB", hard_limit / 1024);
    let consequence = if hard_limit >= RECOMMENDED_MEMLOCK_BYTES {
        return Finding::new_ok("memlock", evidence);
    } else if has_ipc_lock_capability() {
        return Finding::new_ok("memlock", format!("{evidence}, but CAP_IPC_LOCK lifts it"));
    } else if sysroot.list_rdma_devices().is_ok_and(|nics| nics.is_empty()) {
        return Finding::new_ok("memlock", format!("{evidence}, but only RDMA needs more"));
    } else if hard_limit < MIN_MEMLOCK_BYTES {
        "so RDMA registrations will fail"
    } else {
        "which a large job can exceed"
    };
    Finding::new_warning("memlock", format!("{evidence}, {consequence}")).with_fix(
        "Lift it where jobs are started: `--ulimit memlock=-1` for Docker, or \
         LimitMEMLOCK=infinity in the unit of slurmd or containerd. limits.conf covers only logins.",
    )
}

fn check_open_files() -> Finding {
    // NCCL raises this soft limit itself.
    let hard_limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let evidence = format!("the hard limit is {hard_limit}");
    if hard_limit >= RECOMMENDED_OPEN_FILE_COUNT {
        return Finding::new_ok("open files", evidence);
    }
    let evidence = format!("{evidence}, which a large job can exceed");
    Finding::new_warning("open files", evidence).with_fix(
        "Raise it where jobs are started: `--ulimit nofile=1048576` for Docker, or LimitNOFILE= \
         in the launcher's unit.",
    )
}
