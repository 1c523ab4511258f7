//! The wrapped plugin's lifetime: loading, what rustnet does around its `init`, and the exit.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs, process};

use itertools::Itertools;
use parking_lot::Mutex;

use super::comm::CommRegistry;
use super::library::VendorLibrary;
use crate::compat::get_quirks;
use crate::compat::wrap_decision::WrapReason;
use crate::config::{Settings, get_other_network, get_settings};
use crate::error::{Error, Result, error};
use crate::plugin::{get_tuner, log_version_line};
use crate::safety::nvls;
use crate::stats::{Stats, StatsConfig};
use crate::sys::{environment, get_host_name, get_sysfs_root};
use crate::{log, thread};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// The vendor's library, and what rustnet records about its use.
pub struct WrappedPlugin {
    /// The loaded library.
    pub library: VendorLibrary,
    /// The listeners and comms that are open.
    pub comms: CommRegistry,
    reason: WrapReason,
    /// Set by the first `init` that succeeds, with the id of the process that called it.
    stats: OnceLock<(Stats, u32)>,
    has_offered_table: AtomicBool,
    device_table: Mutex<DeviceTable>,
}

/// NCCL takes the first device count after it opens a plugin for the number of physical devices.
/// Unloading would have dropped the fused ones, but the vendor's library stays loaded.
#[derive(Default)]
struct DeviceTable {
    /// The last count before the first `makeVDevice`.
    physical_count: Option<i32>,
    has_fused_devices: bool,
    /// From NCCL's lookup of the table until its next `makeVDevice`.
    is_reopened: bool,
    /// The index of each fused device, by its members.
    fused_indices: BTreeMap<Vec<i32>, i32>,
}

fn make_wrap_error(library: &Path, reason: &WrapReason, cause: impl Display) -> Error {
    error!(
        InvalidUsage,
        "cannot wrap {} on {}: {cause}. It was selected because {reason}, and rustnet's own \
         transport does not replace it, since other ranks may be using it. Repair it, or set \
         NCCL_RUSTNET_WRAP=none on every rank",
        library.display(),
        get_host_name()
    )
}

/// Returns the sysfs directory of each RDMA device's first port. A vendor's device of the same name
/// then has hardware counters.
fn list_rdma_directories() -> BTreeMap<String, PathBuf> {
    let entries = fs::read_dir(get_sysfs_root().join("class/infiniband")).into_iter().flatten();
    let make_directory_entry = |entry: fs::DirEntry| {
        (entry.file_name().to_string_lossy().into(), entry.path().join("ports/1"))
    };
    entries.flatten().map(make_directory_entry).collect()
}

impl WrappedPlugin {
    pub(super) fn load_plugin(
        path: &Path,
        reason: WrapReason,
        settings: &Settings,
        abi_version: u32,
    ) -> Result<Self> {
        if !settings.parse_errors.is_empty() {
            let causes = settings.parse_errors.iter().join(", and ");
            return Err(error!(InvalidArgument, "cannot start, because {causes}"));
        }
        let library = VendorLibrary::load_library(path, abi_version)
            .map_err(|cause| make_wrap_error(path, &reason, cause))?;
        Ok(Self {
            library,
            comms: CommRegistry::default(),
            reason,
            stats: OnceLock::new(),
            has_offered_table: false.into(),
            device_table: Mutex::default(),
        })
    }

    /// Logs, as an error, that the plugin cannot be used because of `cause`.
    pub fn log_failure(&self, cause: impl Display) {
        log::install_logger(None);
        make_wrap_error(self.library.path(), &self.reason, cause).log_error_once();
    }

    /// Called when NCCL looks up a net table that the vendor has, under the name `network_name`.
    pub fn handle_table_found(&self, network_name: &str) {
        self.device_table.lock().is_reopened = true;
        // Older versions call `init`, which may change the name.
        if !self.has_offered_table.swap(true, Relaxed)
            && get_other_network().is_some()
            && get_quirks().skips_init_if_bypassed
            && self.warn_if_bypassed(network_name)
        {
            nvls::check_nvls_if_bypassed();
        }
    }

    /// Called when NCCL looks up the oldest net table, and the vendor has none of that version.
    pub fn handle_last_table_missing(&self) {
        if !self.has_offered_table.load(Relaxed) {
            let versions = self
                .library
                .list_net_versions()
                .iter()
                .map(|version| format!("v{version}"))
                .join(", ");
            self.log_failure(format_args!("this NCCL is too old for its net tables ({versions})"));
        }
    }

    fn warn_if_bypassed(&self, network_name: &str) -> bool {
        let other_network =
            get_other_network().filter(|name| !name.eq_ignore_ascii_case(network_name));
        let Some(other_network) = other_network else { return false };
        log::install_logger(None);
        tracing::warn!(
            "{} is wrapped on {} but carries no traffic, because NCCL_NET={other_network:?} is not \
             its name, {network_name:?}. Unset NCCL_NET, or set it to rustnet",
            self.library.path().display(),
            get_host_name()
        );
        true
    }

    /// Runs the NVLS guard and prepares the tuner around `init_vendor`, the vendor's `init`.
    pub fn run_init<T>(
        &self,
        abi_version: u32,
        comm_id: Option<u64>,
        init_vendor: impl FnOnce() -> T,
    ) -> T {
        let is_tuner_unnamed = get_settings().tuner_plugin.is_none();
        nvls::check_nvls();
        let init_status = init_vendor();
        // The vendor may have set any variable. The guard's probe is not repeated.
        nvls::check_nvls();
        let tuner = get_tuner();
        tuner.prepare_for_net_init(abi_version);
        // A vendor may name its own tuner here, or install one under the default name.
        if tuner.is_enabled()
            && is_tuner_unnamed
            && env::var_os("NCCL_TUNER_PLUGIN").is_none_or(|name| name != "librustnet.so")
        {
            environment::set_variables(&[("NCCL_TUNER_PLUGIN", Some("librustnet.so"))]);
        }
        comm_id.inspect(|&comm_id| tuner.join_communicator(comm_id));
        init_status
    }

    /// Called after each successful `init`. The first call logs the startup line, starts the
    /// statistics, and returns true.
    pub fn start_monitoring(&'static self, abi_version: u32, network_name: &str) -> bool {
        let mut is_first_call = false;
        self.stats.get_or_init(|| {
            is_first_call = true;
            (
                Stats::start_publisher(
                    StatsConfig::from_settings(get_settings()),
                    list_rdma_directories(),
                ),
                process::id(),
            )
        });
        if !is_first_call {
            return false;
        }
        if !self.warn_if_bypassed(network_name) {
            log_version_line(&format!(
                "wrapping {} ({network_name}, net v{abi_version}), because {}. It carries the \
                 traffic, so there is no failover or dead peer detection",
                self.library.path().display(),
                self.reason
            ));
        }
        let sample_counters = || {
            std::thread::sleep(SAMPLE_INTERVAL);
            self.comms.sample_counters();
        };
        if get_settings().stats
            && let Err(error) = thread::spawn_loop("rustnet-sample", sample_counters)
        {
            tracing::warn!("`rustnet top` will not show this job: cannot start a thread: {error}");
        }
        true
    }

    /// The statistics, once an `init` has succeeded. A forked child has none.
    pub fn get_stats(&self) -> Option<&Stats> {
        self.stats.get().filter(|(_, pid)| *pid == process::id()).map(|(stats, _)| stats)
    }

    pub(super) fn publish_exit(&self) {
        if let Some(stats) = self.get_stats() {
            self.comms.sample_counters();
            stats.publish_exit();
        }
    }

    /// Returns the count for NCCL, given what the vendor's `devices` has returned.
    pub fn adjust_device_count(&self, vendor_count: i32) -> i32 {
        let mut device_table = self.device_table.lock();
        // A vendor may drop its fused devices in `finalize`.
        device_table.fused_indices.retain(|_, index| *index < vendor_count);
        if !device_table.has_fused_devices {
            device_table.physical_count = Some(vendor_count);
        }
        let max_count = device_table.physical_count.filter(|_| device_table.is_reopened);
        vendor_count.min(max_count.unwrap_or(vendor_count))
    }

    /// Called for each `makeVDevice`. Returns the device that the vendor has already made of
    /// `members`. NCCL fuses them again each time it opens the plugin, and the vendor's table is finite.
    pub fn begin_fusion(&self, members: &[i32]) -> Option<i32> {
        let mut device_table = self.device_table.lock();
        (device_table.has_fused_devices, device_table.is_reopened) = (true, false);
        device_table.fused_indices.get(members).copied()
    }

    /// Records that the vendor has fused `members` into the device `index`.
    pub fn record_fused_device(&self, members: &[i32], index: i32) {
        self.device_table.lock().fused_indices.insert(members.into(), index);
    }
}
