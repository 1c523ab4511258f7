//! The resource limits that a job can exceed, and the remedy for each.

use std::fmt::Display;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// Joins `error_message` and `remedy` into one log message.
pub fn append_remedy(error_message: impl Display, remedy: Option<&str>) -> String {
    match remedy {
        Some(remedy) => format!("{error_message}. {remedy}"),
        None => error_message.to_string(),
    }
}

/// Raises the soft `RLIMIT_MEMLOCK` to the hard limit. Launchers often leave it far lower.
pub fn raise_memlock() {
    let hard_limit = getrlimit(Resource::Memlock).maximum;
    if let Err(error) =
        setrlimit(Resource::Memlock, Rlimit { current: hard_limit, maximum: hard_limit })
    {
        tracing::info!("setrlimit(RLIMIT_MEMLOCK) to the hard limit failed: {error}");
    }
}

/// Formats `error`, followed by the result of [`find_remedy`].
pub fn describe_errno(error: &io::Error) -> String {
    append_remedy(error, find_remedy(error).as_deref())
}

/// As [`describe_errno`], for a call that pins host memory.
pub fn describe_pin_errno(error: &io::Error) -> String {
    append_remedy(error, find_pinning_remedy(error).as_deref())
}

/// Returns the limit that the errno of `error` indicates, if any, and how to raise it.
pub fn find_remedy(error: &io::Error) -> Option<String> {
    Some(match Errno::from_io_error(error)? {
        Errno::MFILE => format!(
            "The limit on open files is {}; raise it with `ulimit -n`, or `--ulimit nofile=` for \
             a container",
            getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
        ),
        Errno::NFILE => {
            format!("The host's fs.file-max is {}; raise it", read_sysctl("fs/file-max"))
        }
        Errno::ADDRINUSE | Errno::ADDRNOTAVAIL => format!(
            "The host may be out of TCP ports: net.ipv4.ip_local_port_range is {}; widen it",
            read_sysctl("net/ipv4/ip_local_port_range")
        ),
        _ => return None,
    })
}

/// As [`find_remedy`], for a call that pins host memory.
pub fn find_pinning_remedy(error: &io::Error) -> Option<String> {
    match (Errno::from_io_error(error), getrlimit(Resource::Memlock).current) {
        (Some(Errno::NOMEM | Errno::PERM), Some(limit_bytes)) if !has_ipc_lock_capability() => {
            Some(format!(
                "This process's memlock limit is {} KiB. Raise it where the job is launched: \
             `ulimit -l unlimited`, `--ulimit memlock=-1` for a container, or \
             LimitMEMLOCK=infinity for slurmd or containerd",
                limit_bytes / 1024
            ))
        }
        _ => find_remedy(error),
    }
}

/// Whether `CAP_IPC_LOCK` exempts this process from `RLIMIT_MEMLOCK`. It does so only in the
/// initial user namespace, so not in a rootless container.
pub fn has_ipc_lock_capability() -> bool {
    let is_identity_map = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    capabilities(None)
        .is_ok_and(|capability_sets| capability_sets.effective.contains(CapabilitySet::IPC_LOCK))
        && fs::read_to_string("/proc/self/uid_map").map_or(true, is_identity_map)
}

fn read_sysctl(name: &str) -> String {
    fs::read_to_string(format!("/proc/sys/{name}"))
        .map_or("unknown".into(), |value| value.trim().replace('\t', "-"))
}
