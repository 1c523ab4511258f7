//! Disables NVLS, before NCCL reads `NCCL_NVLS_ENABLE`, on a node where multicast is broken.
//!
//! `docs/nvls.md` lists the faults that this can and cannot detect.

mod frameworks;
mod launcher;
mod probe;
mod result;

use std::ffi::OsString;
use std::hash::Hash;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use parking_lot::Mutex;
use tracing::{info, warn};

use self::frameworks::FrameworkOverrides;
pub use self::probe::{ProbeRequest, ProbeScope, is_idle, run_probe};
pub use self::result::{MulticastFault, ProbeResult};
use crate::compat::get_quirks;
use crate::config::{get_other_network, nccl_value};
use crate::host::shared_directory::{Computed, SharedDirectory};
use crate::sys::cuda::{DeviceAttribute, Gpu};
use crate::sys::{environment, get_host_name, loader, subprocess};

const NVLS_ENABLE_VARIABLE: &str = "NCCL_NVLS_ENABLE";
/// Set with rustnet's `NCCL_NVLS_ENABLE=0`, so that a child can distinguish that from a user's 0.
const NVLS_REFUSED_VARIABLE: &str = "NCCL_RUSTNET_NVLS_REFUSED";
/// The variables that this module changes, and so reads from the environment and not `Settings`.
pub const VARIABLES: [&str; 3] =
    [NVLS_ENABLE_VARIABLE, NVLS_REFUSED_VARIABLE, frameworks::TORCH_MARKER_VARIABLE];

/// Leaves a margin within the documented limit of 15 s.
const PROBE_TIMEOUT: Duration = Duration::from_secs(14);
const SHARED_DIRECTORY_PURPOSE: &str = "nvls";
/// NCCL's default for `NCCL_NVLS_NCHANNELS`.
const DEFAULT_NVLS_CHANNEL_COUNT: i64 = 16;

/// The user's setting of `NCCL_NVLS_ENABLE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NvlsMode {
    /// 0, set by the user.
    Off,
    /// Any number but 0 and 2. NCCL fails if multicast does not work.
    Forced,
    /// Unset, 2, or a 0 that rustnet set.
    Automatic,
}

impl NvlsMode {
    /// Reads the current value of `NCCL_NVLS_ENABLE`.
    pub fn from_environment() -> Self {
        Self::from_value(read_integer(NVLS_ENABLE_VARIABLE))
    }

    fn from_value(value: Option<i64>) -> Self {
        match value {
            None | Some(2) => Self::Automatic,
            Some(0) if is_disabled_by_rustnet() => Self::Automatic,
            Some(0) => Self::Off,
            Some(_) => Self::Forced,
        }
    }
}

/// Disables NVLS if multicast is broken. The first call that finds NVLS enabled runs the probe.
///
/// Every init calls this. With `NCCL_NO_CACHE`, NCCL reads `NCCL_NVLS_ENABLE` for each
/// communicator, and vLLM changes the variable between them.
pub fn check_nvls() {
    // Global, because the library's constructor also calls this, before any plugin state exists.
    static PROBE_RESULT: Mutex<Option<ProbeResult>> = Mutex::new(None);
    // Held throughout, so that no init proceeds before another thread has changed the environment.
    let mut cached_result = PROBE_RESULT.lock();
    let mode = NvlsMode::from_environment();
    if mode == NvlsMode::Off {
        return;
    }
    let probe_result = cached_result.get_or_insert_with(|| {
        let probe_result = probe_multicast();
        // Logged here, once, because the logger deduplicates only warnings.
        match &probe_result {
            ProbeResult::Healthy(gpu_count) => {
                info!("NVLS works: multicast memory was bound on {gpu_count} GPUs")
            }
            ProbeResult::Unused(reason) if mode != NvlsMode::Forced => {
                info!("NVLS does not apply: {reason}")
            }
            _ => {}
        }
        probe_result
    });
    apply_result(mode, probe_result);
}

/// What `rustnet run` does about broken multicast.
pub struct LaunchPlan {
    /// The name and value of each variable to add to the job's environment.
    pub variables: Vec<(&'static str, &'static str)>,
    /// The diagnosis and its remedy, to print before the job starts.
    pub warning: String,
}

/// Probes with the plugin at `library_path`, before `command` starts. Returns `None` unless
/// multicast is broken. `NCCL_NVLS_ENABLE` is left to [`check_nvls`], which knows NCCL's version.
///
/// `nvls_enable` is the value of that variable that the job will have, `nccl.conf` included.
pub fn plan_launch(
    library_path: &Path,
    command: &[OsString],
    nvls_enable: Option<&str>,
) -> Option<LaunchPlan> {
    if NvlsMode::from_value(nvls_enable.and_then(parse_integer)) == NvlsMode::Off {
        return None;
    }
    let deadline = Instant::now() + PROBE_TIMEOUT;
    let mut probe_command = Command::new(loader::get_loader_path()?);
    probe_command.arg(library_path);
    // Ranks that are each started by `rustnet run` must select the same FlashInfer backend.
    let key = ("launcher", env::var_os("CUDA_VISIBLE_DEVICES"));
    let probe_result = share_probe(&key, deadline, |_| {
        // The visible GPUs may not all belong to this job.
        Computed::Shared(run_probe_process(Some(probe_command), ProbeScope::Diagnostic, deadline))
    });
    let ProbeResult::Broken { detail, fault } = probe_result else { return None };
    let overrides = match launcher::is_known_single_node(command) {
        true => FrameworkOverrides::for_single_node_launch(),
        false => FrameworkOverrides::new_empty(),
    };
    let warning = format_diagnosis(&detail, &overrides.describe_settings(), fault);
    Some(LaunchPlan { variables: overrides.list_variables(), warning })
}

/// Called from the library's constructor. From 2.28.7 NCCL does not call init if `NCCL_NET` names
/// another network, so the check must then run here.
pub(crate) fn check_nvls_if_bypassed() {
    // Older versions can open the library before `cuInit`, and do call init.
    if get_other_network().is_some()
        && get_quirks().skips_init_if_bypassed
        && Gpu::list_gpus().is_ok()
    {
        crate::log::install_logger(None);
        check_nvls();
    }
}

/// The `main` of the probe process.
pub(crate) fn serve_probe_request() -> io::Result<()> {
    run_probe(&subprocess::read_request()?, &subprocess::write_response);
    Ok(())
}

fn probe_multicast() -> ProbeResult {
    let deadline = Instant::now() + PROBE_TIMEOUT;
    let mut gpus = Gpu::list_gpus().unwrap_or_default();
    gpus.retain(|gpu| gpu.supports_attribute(DeviceAttribute::Multicast));
    let mut pci_addresses: Vec<_> = gpus.iter().flat_map(|gpu| gpu.query_pci_address()).collect();
    pci_addresses.sort();
    match &pci_addresses[..] {
        [] => ProbeResult::without_multicast_gpu(),
        [local_gpu] => probe_from_single_gpu(local_gpu, deadline),
        _ => share_probe(&pci_addresses, deadline, |_| {
            let command = loader::make_self_exec_command();
            Computed::Shared(run_probe_process(command, ProbeScope::MultiGpuRank, deadline))
        }),
    }
}

/// `local_gpu` is the PCI address of the only GPU that this rank sees.
fn probe_from_single_gpu(local_gpu: &str, deadline: Instant) -> ProbeResult {
    // Published before this rank waits for the lock, so that another rank's probe can bind the GPU.
    if let Some(directory) = SharedDirectory::open_directory(SHARED_DIRECTORY_PURPOSE) {
        directory.publish_marker(local_gpu);
    }
    share_probe(&"single-GPU ranks", deadline, |directory| {
        let published_pci_addresses = directory.into_iter().flat_map(SharedDirectory::list_markers);
        let starting_gpus: Vec<_> =
            published_pci_addresses.filter(|gpu| gpu != local_gpu).collect();
        let is_first_rank = starting_gpus.is_empty();
        let scope = ProbeScope::SingleGpuRank { local_gpu: local_gpu.into(), starting_gpus };
        match run_probe_process(loader::make_self_exec_command(), scope, deadline) {
            // The probe may have lacked a second GPU. The next rank can use this rank's.
            probe_result @ ProbeResult::Untested(_) if is_first_rank => {
                Computed::Private(probe_result)
            }
            probe_result => Computed::Shared(probe_result),
        }
    })
}

/// Returns another rank's result for `key`, or else that of `compute_result`. Ranks that start
/// together share one probe because an NVSwitch has few multicast slots.
fn share_probe(
    key: &impl Hash,
    deadline: Instant,
    compute_result: impl FnOnce(Option<&SharedDirectory>) -> Computed<ProbeResult>,
) -> ProbeResult {
    let Some(directory) = SharedDirectory::open_directory(SHARED_DIRECTORY_PURPOSE) else {
        return compute_result(None).into_inner();
    };
    let shared_result =
        directory.get_or_compute_value(key, deadline, || compute_result(Some(&directory)));
    shared_result
        .unwrap_or_else(|| ProbeResult::Untested("another rank's probe did not finish".into()))
}

fn run_probe_process(
    command: Option<Command>,
    scope: ProbeScope,
    deadline: Instant,
) -> ProbeResult {
    let command = command.ok_or(io::ErrorKind::NotFound.into());
    let request = ProbeRequest::new(scope, deadline);
    match command.and_then(|command| subprocess::run_request(command, &request, deadline)) {
        Ok(Some(probe_result)) => probe_result,
        Ok(None) => ProbeResult::Untested("the probe process returned no result".into()),
        Err(error) => ProbeResult::Untested(format!("the probe process could not start: {error}")),
    }
}

fn apply_result(mode: NvlsMode, probe_result: &ProbeResult) {
    let host_name = get_host_name();
    match probe_result {
        ProbeResult::Healthy(_) => {
            if is_disabled_by_rustnet() {
                environment::set_variables(&[
                    (NVLS_ENABLE_VARIABLE, None),
                    (NVLS_REFUSED_VARIABLE, None),
                ]);
            }
            frameworks::restore_torch_multicast();
        }
        ProbeResult::Unused(reason) if mode == NvlsMode::Forced => warn!(
            "{NVLS_ENABLE_VARIABLE} forces NVLS on {host_name}, but {reason}. A communicator with \
             several GPUs of this node will fail. Unset {NVLS_ENABLE_VARIABLE}."
        ),
        ProbeResult::Unused(_) => {}
        ProbeResult::Untested(reason) => warn!(
            "NVLS untested on {host_name}: {reason}. Nothing was changed; `rustnet doctor` can test \
             the whole node."
        ),
        ProbeResult::Broken { detail, fault } => {
            let nccl_action = disable_nvls(mode);
            let overrides = match is_disabled_by_rustnet() {
                true => FrameworkOverrides::for_running_job(),
                false => FrameworkOverrides::new_empty(),
            };
            overrides.apply_to_environment();
            let actions_text = format!("{nccl_action} {}", overrides.describe_settings());
            warn!("{}", format_diagnosis(detail, &actions_text, *fault));
        }
    }
}

/// The result must stay short: NCCL's logger truncates a line at 1024 bytes, prefix included.
fn format_diagnosis(detail: &str, actions_text: &str, fault: MulticastFault) -> String {
    format!(
        "multicast is broken on {}: {detail}. {actions_text} {}",
        get_host_name(),
        fault.get_remedy()
    )
}

/// Sets `NCCL_NVLS_ENABLE=0` unless `mode` forbids it or the job could hang. Returns a sentence
/// that states the action taken.
fn disable_nvls(mode: NvlsMode) -> &'static str {
    if mode == NvlsMode::Forced {
        return "NVLS stays on because NCCL_NVLS_ENABLE forces it, and NCCL will fail. Unset that.";
    }
    // In NCCL 2.20 a node with NVLS raises its channel count to that of NVLS, and a node without
    // does not. Only a setting on every node equalizes them, and an error is better than a hang.
    let nvls_channel_count =
        read_integer("NCCL_NVLS_NCHANNELS").unwrap_or(DEFAULT_NVLS_CHANNEL_COUNT);
    let may_nodes_disagree = get_quirks().nvls_raises_channel_count
        && read_integer("NCCL_MIN_NCHANNELS")
            .is_none_or(|channel_count| channel_count < nvls_channel_count);
    let action_text = match (may_nodes_disagree, launcher::spans_nodes()) {
        (false, _) | (true, Some(false)) => "NVLS is turned off, and the job goes on without it.",
        (true, None) => {
            "NVLS is turned off. If the job spans nodes, NCCL 2.20 can hang because they disagree: \
             set NCCL_NVLS_ENABLE=0 or NCCL_MIN_NCHANNELS=16 on all of them."
        }
        (true, Some(true)) => {
            return "NVLS stays on and NCCL will fail, because NCCL 2.20 can hang if only some nodes \
                    turn it off. Set NCCL_NVLS_ENABLE=0 or NCCL_MIN_NCHANNELS=16 on all of them.";
        }
    };
    environment::set_variables(&[
        (NVLS_REFUSED_VARIABLE, Some("1")),
        (NVLS_ENABLE_VARIABLE, Some("0")),
    ]);
    action_text
}

fn is_disabled_by_rustnet() -> bool {
    read_integer(NVLS_ENABLE_VARIABLE) == Some(0) && read_integer(NVLS_REFUSED_VARIABLE) == Some(1)
}

fn read_integer(variable: &str) -> Option<i64> {
    parse_integer(&env::var_os(variable)?.to_string_lossy())
}

/// Parses as NCCL 2.32 does: a value with no leading digits selects the default.
fn parse_integer(text: &str) -> Option<i64> {
    nccl_value::split_integer(text, 0).map(|(value, _suffix)| value)
}
