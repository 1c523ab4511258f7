//! Every setting, in one table. A test checks `docs/settings.md` against it.

mod compression_mode;
mod device_filter;
mod error;
mod gdr_level;
pub(crate) mod nccl_value;
pub(crate) mod parse;
mod profiler_events;

use std::env;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{self, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

pub use compression_mode::CompressionMode;
use compression_mode::parse_compression_mode;
pub use device_filter::DeviceFilter;
pub use error::{ConfigError, FilterMismatch, FilterWarning, ValueError};
pub use gdr_level::GdrLevel;
use ipnet::IpNet;
use nccl_value::{
    InvalidValue, parse_at_most, parse_bool, parse_clamped, parse_family, parse_gdr_level,
    parse_in_range, parse_int_flag, parse_optional_flag, parse_relaxed_ordering,
    parse_socket_buffer_bytes, parse_subnet, parse_value_or_auto, parse_verbatim_family,
    parse_verbatim_flag, parse_verbatim_flag_or_off, parse_verbatim_positive, parse_verbatim_text,
};
use parse::{parse_boolean, parse_seconds, parse_text, parse_value_or_unset};
pub use profiler_events::ProfilerEvents;
use profiler_events::parse_profiler_events;

/// An IP address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressFamily {
    /// `AF_INET`.
    V4,
    /// `AF_INET6`.
    V6,
}

impl AddressFamily {
    /// Returns the family of `address`.
    pub fn from_address(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// Returns the settings, which are read from the environment at the first call.
pub fn get_settings() -> &'static Settings {
    static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::from_environment);
    &SETTINGS
}

/// Returns the value of `NCCL_NET` if it names another network than rustnet. It bypasses
/// [`get_settings`], because it is called when the library is loaded, and a preloaded library is
/// loaded before the application sets its variables.
pub fn get_other_network() -> Option<OsString> {
    env::var_os("NCCL_NET").filter(|name| !name.eq_ignore_ascii_case("rustnet"))
}

/// Each row is `field: type = VARIABLE, parser, default;`.
macro_rules! declare_settings {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $variable:ident, $parse:expr, $default:expr;)+) => {
        /// The parsed value of each variable, or its default.
        #[derive(Debug)]
        pub struct Settings {
            $(
                #[doc = concat!("`", stringify!($variable), "`.")]
                $(#[$doc])*
                pub $field: $type,
            )+
            /// Each invalid `NCCL_RUSTNET_*` value. Any one of them fails init.
            pub parse_errors: Vec<ConfigError>,
            /// Each invalid value of NCCL's own variables, with what is used instead.
            pub warnings: Vec<ConfigError>,
        }

        impl Settings {
            /// The name of every variable in the table.
            pub const VARIABLES: &[&str] = &[$(stringify!($variable)),+];

            /// Reads the current values. Most callers need [`get_settings`] instead.
            pub fn from_environment() -> Self {
                let (mut parse_errors, mut warnings) = (Vec::new(), Vec::new());
                Self {
                    $($field: read_variable(stringify!($variable), $parse, &mut parse_errors, &mut warnings)
                        .unwrap_or($default),)+
                    parse_errors,
                    warnings,
                }
            }
        }
    };
}

/// Parses `variable`, and records an invalid value. Returns `None` if the default applies.
fn read_variable<T, E: Into<InvalidValue<T>>>(
    variable: &str,
    parse_value: impl Fn(&str) -> Result<T, E>,
    parse_errors: &mut Vec<ConfigError>,
    warnings: &mut Vec<ConfigError>,
) -> Option<T> {
    let text = env::var_os(variable).filter(|text| !text.is_empty())?;
    let text = text.to_string_lossy();
    let InvalidValue { reason, substitute } = match parse_value(&text).map_err(E::into) {
        // Blanks and empty quotes mean unset, unless the parser knows that NCCL reads them
        // otherwise.
        Ok(_) | Err(InvalidValue { substitute: None, .. })
            if nccl_value::trim_quotes(&text).is_empty() =>
        {
            return None;
        }
        Ok(value) => return Some(value),
        Err(invalid_value) => invalid_value,
    };
    let is_fatal = variable.starts_with("NCCL_RUSTNET_");
    let (variable, value) = (variable.to_owned(), text.into_owned());
    if is_fatal {
        parse_errors.push(ConfigError::Rejected { variable, value, reason });
        return None;
    }
    let (parsed_value, label) = substitute.unzip();
    warnings.push(match label {
        Some(substitute) => ConfigError::Substituted { variable, value, reason, substitute },
        None => ConfigError::Ignored { variable, value, reason },
    });
    parsed_value
}

declare_settings! {
    quiet: bool = NCCL_RUSTNET_QUIET, parse_boolean, false;
    require_rdma: bool = NCCL_RUSTNET_REQUIRE_RDMA, parse_boolean, false;
    checks_only: bool = NCCL_RUSTNET_CHECKS_ONLY, parse_boolean, false;
    wrap: Option<String> = NCCL_RUSTNET_WRAP, parse_text, None;
    peer_timeout: Duration = NCCL_RUSTNET_PEER_TIMEOUT, parse_seconds(3..=86_400), Duration::from_secs(240);
    degraded_limit: Option<Duration> = NCCL_RUSTNET_DEGRADED_LIMIT, parse_value_or_unset(parse_seconds(0..=1 << 30)), None;
    exit_after_error: Option<Duration> = NCCL_RUSTNET_EXIT_AFTER_ERROR, parse_value_or_unset(parse_seconds(0..=1 << 30)), None;
    compression: CompressionMode = NCCL_RUSTNET_COMPRESSION, parse_compression_mode, CompressionMode::Auto;

    stats: bool = NCCL_RUSTNET_STATS, parse_boolean, true;
    stats_dir: Option<String> = NCCL_RUSTNET_STATS_DIR, parse_text, None;
    stats_group: Option<String> = NCCL_RUSTNET_STATS_GROUP, parse_text, None;
    stats_keep: bool = NCCL_RUSTNET_STATS_KEEP, parse_boolean, false;

    profiler_events: Option<ProfilerEvents> = NCCL_RUSTNET_PROFILER_EVENTS, parse_value_or_unset(parse_profiler_events), None;
    stall_timeout: Duration = NCCL_RUSTNET_STALL_TIMEOUT, parse_seconds(1..=1 << 30), Duration::from_secs(30);

    tuner_config_file: Option<String> = NCCL_TUNER_CONFIG_FILE, parse_text, None;
    profile_digest: Option<String> = NCCL_RUSTNET_PROFILE_DIGEST, parse_text, None;

    ib_disable: bool = NCCL_IB_DISABLE, parse_int_flag, false;
    ibverbs_lib: Option<String> = NCCL_IBVERBS_LIB, parse_text, None;
    ib_hca: DeviceFilter = NCCL_IB_HCA, DeviceFilter::parse, DeviceFilter::default();
    ib_device_pci_order: bool = NCCL_IB_DEVICE_PCI_ORDER, parse_int_flag, true;
    ib_merge_vfs: bool = NCCL_IB_MERGE_VFS, parse_int_flag, true;
    ib_merge_nics: bool = NCCL_IB_MERGE_NICS, parse_int_flag, true;
    ib_warn_rail_local: bool = NCCL_IB_WARN_RAIL_LOCAL, parse_bool, false;
    ib_query_port_speed: bool = NCCL_IB_QUERY_PORT_SPEED, parse_int_flag, true;
    ib_data_direct: u8 = NCCL_IB_DATA_DIRECT, parse_clamped(0..=2), 1;

    ib_gid_index: Option<u8> = NCCL_IB_GID_INDEX, parse_value_or_auto(parse_in_range(0..=255)), None;
    ib_addr_family: Option<AddressFamily> = NCCL_IB_ADDR_FAMILY, parse_family, None;
    ib_addr_range: Option<IpNet> = NCCL_IB_ADDR_RANGE, parse_subnet, None;
    ib_roce_version_num: Option<u8> = NCCL_IB_ROCE_VERSION_NUM, parse_value_or_auto(parse_in_range(1..=2)), None;
    ib_routable_flid_gid_index: u8 = NCCL_IB_ROUTABLE_FLID_GID_INDEX, parse_in_range(0..=255), 1;
    ib_pkey_index: Option<u16> = NCCL_IB_PKEY, parse_value_or_auto(parse_in_range(0..=0xffff)), None;
    ib_pkey_value: Option<u16> = NCCL_IB_PKEY_VALUE, parse_value_or_auto(parse_in_range(1..=0xffff)), None;

    ib_timeout: u8 = NCCL_IB_TIMEOUT, parse_at_most(31), 20;
    ib_retry_cnt: u8 = NCCL_IB_RETRY_CNT, parse_at_most(7), 7;
    ib_sl: Option<u8> = NCCL_IB_SL, parse_value_or_auto(parse_in_range(0..=15)), None;
    ib_tc: Option<u8> = NCCL_IB_TC, parse_value_or_auto(parse_in_range(0..=255)), None;
    ib_fifo_tc: Option<u8> = NCCL_IB_FIFO_TC, parse_value_or_auto(parse_in_range(0..=255)), None;
    ib_qps_per_connection: usize = NCCL_IB_QPS_PER_CONNECTION, parse_in_range(1..=128), 1;
    ib_split_data_on_qps: bool = NCCL_IB_SPLIT_DATA_ON_QPS, parse_int_flag, false;
    ib_adaptive_routing: Option<bool> = NCCL_IB_ADAPTIVE_ROUTING, parse_optional_flag, None;
    ib_ar_threshold: Option<usize> = NCCL_IB_AR_THRESHOLD, parse_value_or_auto(parse_clamped(0..=i64::MAX)), None;
    ib_pci_relaxed_ordering: u8 = NCCL_IB_PCI_RELAXED_ORDERING, parse_relaxed_ordering, 2;
    ib_use_inline: Option<bool> = NCCL_IB_USE_INLINE, parse_value_or_auto(parse_bool), None;
    ib_ece_enable: bool = NCCL_IB_ECE_ENABLE, parse_bool, true;
    ib_return_async_events: bool = NCCL_IB_RETURN_ASYNC_EVENTS, parse_int_flag, true;
    ib_mqp_retry_cnt: Option<u32> = NCCL_IB_MQP_RETRY_CNT, parse_value_or_auto(parse_clamped(0..=1 << 20)), None;
    ib_mqp_retry_sleep_msec: u64 = NCCL_IB_MQP_RETRY_SLEEP_MSEC, parse_at_most(3_600_000), 100;
    ib_mqp_retry_all: bool = NCCL_IB_MQP_RETRY_ALL, parse_int_flag, false;
    /// `TRUE` is not accepted: before 2.32.6 NCCL still flushes under it, and a job may need that.
    gdr_flush_disable: bool = NCCL_GDR_FLUSH_DISABLE, parse_int_flag, false;

    socket_ifname: DeviceFilter = NCCL_SOCKET_IFNAME, DeviceFilter::parse_interfaces, DeviceFilter::default();
    socket_family: Option<AddressFamily> = NCCL_SOCKET_FAMILY, parse_verbatim_family, None;
    socket_nthreads: Option<usize> = NCCL_SOCKET_NTHREADS, parse_value_or_auto(parse_at_most(1 << 16)), None;
    nsocks_perthread: Option<usize> = NCCL_NSOCKS_PERTHREAD, parse_value_or_auto(parse_at_most(1 << 16)), None;
    socket_retry_cnt: u32 = NCCL_SOCKET_RETRY_CNT, parse_at_most(1 << 20), 34;
    socket_retry_sleep_msec: u64 = NCCL_SOCKET_RETRY_SLEEP_MSEC, parse_at_most(3_600_000), 100;
    socket_sndbuf: Option<usize> = NCCL_SOCKET_SNDBUF, parse_socket_buffer_bytes, None;
    socket_rcvbuf: Option<usize> = NCCL_SOCKET_RCVBUF, parse_socket_buffer_bytes, None;
    socket_min_tasksize: usize = NCCL_SOCKET_MIN_TASKSIZE, parse_clamped(1..=1 << 30), 64 << 10;

    // NCCL applies these itself. The plugin reads them to predict its behavior.
    debug: Option<String> = NCCL_DEBUG, parse_verbatim_text, None;
    debug_file: Option<String> = NCCL_DEBUG_FILE, parse_verbatim_text, None;
    /// For the decision to wrap, and `rustnet run`. Others use [`get_other_network`].
    net: Option<String> = NCCL_NET, parse_verbatim_text, None;
    net_plugin: Option<String> = NCCL_NET_PLUGIN, parse_verbatim_text, None;
    collnet_enable: bool = NCCL_COLLNET_ENABLE, parse_verbatim_flag, false;
    /// For `rustnet run`. The guard reads the current value at each init.
    nvls_enable: Option<String> = NCCL_NVLS_ENABLE, parse_verbatim_text, None;
    tuner_plugin: Option<String> = NCCL_TUNER_PLUGIN, parse_verbatim_text, None;
    /// For `rustnet run`.
    profiler_plugin: Option<String> = NCCL_PROFILER_PLUGIN, parse_verbatim_text, None;
    algo: Option<String> = NCCL_ALGO, parse_verbatim_text, None;
    proto: Option<String> = NCCL_PROTO, parse_verbatim_text, None;
    cta_policy: Option<String> = NCCL_CTA_POLICY, parse_text, None;
    comm_id: Option<String> = NCCL_COMM_ID, parse_text, None;
    net_gdr_level: Option<GdrLevel> = NCCL_NET_GDR_LEVEL, parse_gdr_level, None;
    topo_file: Option<String> = NCCL_TOPO_FILE, parse_verbatim_text, None;
    net_force_merge: Option<String> = NCCL_NET_FORCE_MERGE, parse_verbatim_text, None;
    net_force_flush: bool = NCCL_NET_FORCE_FLUSH, parse_verbatim_flag, false;
    dmabuf_enable: bool = NCCL_DMABUF_ENABLE, parse_verbatim_flag, true;
    net_optional_recv_completion: bool = NCCL_NET_OPTIONAL_RECV_COMPLETION, parse_verbatim_flag_or_off, true;
    buffsize: Option<i64> = NCCL_BUFFSIZE, parse_verbatim_positive, None;
    ll_buffsize: Option<i64> = NCCL_LL_BUFFSIZE, parse_verbatim_positive, None;
    ll128_buffsize: Option<i64> = NCCL_LL128_BUFFSIZE, parse_verbatim_positive, None;
    p2p_net_chunksize: Option<i64> = NCCL_P2P_NET_CHUNKSIZE, parse_verbatim_positive, None;
    nchannels_per_net_peer: Option<i64> = NCCL_NCHANNELS_PER_NET_PEER, parse_verbatim_positive, None;
}

impl Settings {
    /// Returns the snapshot directory. The path is absolute, since a job may change its working
    /// directory. It has no trailing slash, which would make `lstat` follow a symbolic link.
    pub fn resolve_stats_directory(&self) -> PathBuf {
        let directory = self.stats_dir.as_deref().unwrap_or("/dev/shm");
        // No shell has expanded `~` in a value from nccl.conf or a manifest.
        let expanded_directory = directory
            .strip_prefix("~/")
            .and_then(|relative_path| Some(env::home_dir()?.join(relative_path)));
        let directory = expanded_directory.unwrap_or(directory.into());
        path::absolute(&directory).unwrap_or(directory).components().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn settings_page_lists_exactly_the_parsed_variables() {
        let markdown = include_str!("../../docs/settings.md");
        let (applicable_section, _) = markdown.split_once("## Not applying").unwrap();
        let first_cells = applicable_section.lines().filter_map(|line| line.split('|').nth(1));
        let documented_variables: BTreeSet<_> =
            first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
        assert_eq!(documented_variables, super::Settings::VARIABLES.iter().copied().collect());
    }
}
