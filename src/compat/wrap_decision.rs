//! Decides whether rustnet wraps another net plugin, for both the plugin and `rustnet doctor`.
//!
//! The ranks of a job must decide alike. So the decision depends only on variables, installed files
//! and the kinds of NIC, and never on the state of a port. It loads no library.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use super::vendor_plugin::{DEFAULT_PLUGIN_NAME, find_library, is_rustnet, is_rustnet_name};
use crate::config::Settings;
use crate::sys::elf::{ElfFile, ElfReader};
use crate::sys::get_sysfs_root;

/// Google's TCPX and TCPXO plugins do not start without these lists of interfaces.
const VENDOR_VARIABLES: [&str; 2] = ["NCCL_GPUDIRECTTCPX_SOCKET_IFNAME", "NCCL_FASTRAK_IFNAME"];
/// The values of `NCCL_NET_PLUGIN` in images that have aws-ofi-nccl, but not as the default plugin.
const LIBFABRIC_PLUGIN_NAMES: [&str; 2] = ["ofi", "aws-ofi"];

/// Which transport carries the job's traffic.
#[derive(Debug)]
pub enum WrapDecision {
    /// That of another plugin.
    Wrapped {
        /// The argument for `dlopen`. It is only a file name if the file has not been found.
        library: PathBuf,
        /// Why it is wrapped.
        reason: WrapReason,
    },
    /// rustnet's own.
    Native(NativeReason),
}

/// Why the job needs another plugin. `Display` gives a clause that can follow "because".
#[derive(Debug)]
pub enum WrapReason {
    /// `NCCL_RUSTNET_WRAP` has this name or path.
    Requested(String),
    /// `NCCL_NET` has this name, which is neither rustnet's nor one of NCCL's own.
    NetworkName(String),
    /// The host has a NIC that only libfabric can drive.
    LibfabricNic {
        /// "EFA" or "Slingshot".
        kind: &'static str,
        /// The device's name in sysfs.
        name: String,
    },
    /// This variable of a vendor's transport is set.
    VendorVariable(&'static str),
    /// `NCCL_COLLNET_ENABLE=1`, with an RDMA device and without `NCCL_IB_DISABLE=1`.
    CollNet,
}

/// Why no plugin is wrapped. `Display` gives a clause that can follow "because".
#[derive(Debug)]
pub enum NativeReason {
    /// `NCCL_RUSTNET_WRAP=none`.
    Disabled,
    /// `NCCL_RUSTNET_CHECKS_ONLY` is set.
    ChecksOnly,
    /// `NCCL_NET` names one of NCCL's own transports.
    BuiltinNetwork,
    /// There is no [`WrapReason`].
    NotNeeded,
    /// There is a [`WrapReason`], but no plugin that could serve it.
    NoPlugin(WrapReason),
}

impl fmt::Display for WrapReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requested(name) => write!(f, "NCCL_RUSTNET_WRAP={name}"),
            Self::NetworkName(name) => write!(f, "NCCL_NET={name:?} names a vendor's network"),
            Self::LibfabricNic { kind, name } => {
                write!(f, "rustnet cannot drive the {kind} NIC {name}")
            }
            Self::VendorVariable(name) => write!(f, "{name} configures a vendor's transport"),
            Self::CollNet => f.write_str("NCCL_COLLNET_ENABLE=1 asks for SHARP"),
        }
    }
}

impl fmt::Display for NativeReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disabled => f.write_str("NCCL_RUSTNET_WRAP=none"),
            Self::ChecksOnly => f.write_str("NCCL_RUSTNET_CHECKS_ONLY is set"),
            Self::BuiltinNetwork => f.write_str("NCCL_NET names a transport of NCCL's own"),
            Self::NotNeeded => f.write_str("no NIC or setting needs a vendor's plugin"),
            Self::NoPlugin(reason) => write!(f, "{reason}, but no plugin for that is installed"),
        }
    }
}

/// Applies `NCCL_RUSTNET_WRAP`.
pub fn decide_wrapping(settings: &Settings) -> WrapDecision {
    if settings.checks_only {
        return WrapDecision::Native(NativeReason::ChecksOnly);
    }
    match settings.wrap.as_deref().filter(|value| !value.eq_ignore_ascii_case("auto")) {
        None => decide_auto_wrapping(settings),
        Some(value) if value.eq_ignore_ascii_case("none") => {
            WrapDecision::Native(NativeReason::Disabled)
        }
        Some(name) => WrapDecision::Wrapped {
            library: find_plugin(name).unwrap_or_else(|| expand_plugin_name(name).into()),
            reason: WrapReason::Requested(name.into()),
        },
    }
}

/// Whether `network`, a value of `NCCL_NET`, names neither rustnet nor a transport of NCCL's own.
pub fn is_vendor_network(network: &str) -> bool {
    !is_builtin_network(network) && !network.eq_ignore_ascii_case("rustnet")
}

fn is_builtin_network(network: &str) -> bool {
    ["IB", "Socket"].iter().any(|name| network.eq_ignore_ascii_case(name))
}

fn decide_auto_wrapping(settings: &Settings) -> WrapDecision {
    if settings.net.as_deref().is_some_and(is_builtin_network) {
        return WrapDecision::Native(NativeReason::BuiltinNetwork);
    }
    let vendor_network = settings.net.clone().filter(|network| is_vendor_network(network));
    let vendor_variable = VENDOR_VARIABLES
        .into_iter()
        .find(|name| env::var_os(name).is_some_and(|value| !value.is_empty()));
    let can_use_sharp = settings.collnet_enable && !settings.ib_disable && has_rdma_device();
    let reasons = [
        find_libfabric_nic(),
        vendor_network.map(WrapReason::NetworkName),
        vendor_variable.map(WrapReason::VendorVariable),
        can_use_sharp.then_some(WrapReason::CollNet),
    ];
    let mut unserved_reason = None;
    for reason in reasons.into_iter().flatten() {
        match find_vendor_plugin(settings, &reason) {
            Some(library) => return WrapDecision::Wrapped { library, reason },
            None => _ = unserved_reason.get_or_insert(reason),
        }
    }
    WrapDecision::Native(unserved_reason.map_or(NativeReason::NotNeeded, NativeReason::NoPlugin))
}

/// Returns the files of the entries of `NCCL_NET_PLUGIN` that exist and are not rustnet.
pub fn find_listed_plugins(settings: &Settings) -> impl Iterator<Item = PathBuf> {
    list_other_plugin_names(settings).filter_map(find_other_plugin)
}

/// Returns the entries of `NCCL_NET_PLUGIN` that do not name rustnet.
pub fn list_other_plugin_names(settings: &Settings) -> impl Iterator<Item = &str> {
    let names = settings.net_plugin.iter().flat_map(|plugin_list| plugin_list.split(','));
    names.filter(|name| !is_rustnet_name(name))
}

/// Returns the plugin that NCCL would load without rustnet, if it can serve `reason`.
fn find_vendor_plugin(settings: &Settings, reason: &WrapReason) -> Option<PathBuf> {
    let listed_plugin = find_listed_plugins(settings).next();
    let find_default_plugin = || find_other_plugin(DEFAULT_PLUGIN_NAME);
    match reason {
        // The default plugin may be HPC-X's, even in an image that has aws-ofi-nccl.
        WrapReason::LibfabricNic { .. } => listed_plugin
            .or_else(|| LIBFABRIC_PLUGIN_NAMES.into_iter().find_map(find_other_plugin))
            .or_else(|| {
                find_default_plugin().filter(|path| may_satisfy(path, references_libfabric))
            }),
        WrapReason::CollNet => listed_plugin
            .or_else(find_default_plugin)
            .filter(|path| may_satisfy(path, |file| file.exports_prefix("ncclCollNetPlugin"))),
        _ => listed_plugin.or_else(find_default_plugin),
    }
}

/// Applies `predicate` to `library`. A file that cannot be read passes, so that it is selected and
/// this rank fails instead of diverging.
fn may_satisfy(library: &Path, predicate: fn(&ElfFile<'_>) -> bool) -> bool {
    ElfReader::open_file(library).and_then(|reader| Ok(predicate(&reader.parse()?))).unwrap_or(true)
}

/// "Libfabric" is the network name of aws-ofi-nccl, which may be linked with libfabric statically.
fn references_libfabric(file: &ElfFile<'_>) -> bool {
    file.get_linked_names().iter().any(|name| name.starts_with("libfabric"))
        || file.has_constant_string("Libfabric")
}

/// Like [`find_plugin`], but returns `None` for a file that is known to be rustnet.
fn find_other_plugin(name: &str) -> Option<PathBuf> {
    find_plugin(name).filter(|path| !is_rustnet(path).unwrap_or(false))
}

/// Finds the file that NCCL would open for `name` in `NCCL_NET_PLUGIN`.
fn find_plugin(name: &str) -> Option<PathBuf> {
    find_library(name).or_else(|| find_library(&expand_plugin_name(name)))
}

/// Turns a short name, such as `ofi`, into a file name.
fn expand_plugin_name(name: &str) -> String {
    let is_file_name = name.contains('/') || name.starts_with("lib") && name.contains(".so");
    if is_file_name { name.into() } else { format!("libnccl-net-{name}.so") }
}

/// A container sees all of its host's NICs in sysfs, so a NIC counts only if `/dev` has its kind.
fn has_device_node(name: &str) -> bool {
    get_sysfs_root().with_file_name("dev").join(name).exists()
}

/// Returns the names of the devices of the sysfs class `class`.
fn list_devices(class: &str) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(get_sysfs_root().join("class").join(class)).into_iter().flatten();
    entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned())
}

fn has_rdma_device() -> bool {
    has_device_node("infiniband") && list_devices("infiniband").next().is_some()
}

fn find_libfabric_nic() -> Option<WrapReason> {
    let sysfs_root = get_sysfs_root();
    let is_efa = |name: &String| {
        let driver_link = sysfs_root.join(format!("class/infiniband/{name}/device/driver"));
        fs::read_link(driver_link).is_ok_and(|driver| driver.ends_with("efa"))
    };
    let efa_name = list_devices("infiniband").filter(is_efa).min();
    if let Some(name) = efa_name.filter(|_| has_device_node("infiniband")) {
        return Some(WrapReason::LibfabricNic { kind: "EFA", name });
    }
    let name = list_devices("cxi").filter(|name| has_device_node(name)).min()?;
    Some(WrapReason::LibfabricNic { kind: "Slingshot", name })
}
