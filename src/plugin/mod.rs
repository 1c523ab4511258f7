//! The state of the plugin in one process, from its first `init` on. Every ABI version shares it.

mod blocking_pool;
pub mod comm;
pub(crate) mod comm_table;
mod connect;
mod exit_watchdog;
pub mod handle;
mod profiler;
mod setting_warnings;
mod startup_log;
pub(crate) mod wake_queue;
mod worker;

use std::cell::Cell;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use comm_table::CommTable;
use itertools::Itertools;
use parking_lot::Mutex;
pub use profiler::{get_profiler, open_communicator};
pub use setting_warnings::find_env_plugin;
pub use startup_log::{log_version_line, warn_if_bypassed};

use crate::compat::{NetAbiQuirks, get_quirks, library_alias};
use crate::config::{Settings, get_settings};
use crate::connection::{RecvComm, SendComm};
use crate::device::{DeviceConfig, DeviceList};
use crate::error::{Result, bail, error};
use crate::ib::config::IbConfig;
use crate::ib::discovery::PortDiscovery;
use crate::netif::{Interface, InterfaceConfig, InterfaceDiscovery};
use crate::safety;
use crate::safety::gpudirect::{GdrConfig, GdrTester};
use crate::stats::{Stats, StatsConfig};
use crate::sys::cuda::Gpu;
use crate::sys::encryption::{SocketEncryption, get_socket_encryption};
use crate::sys::process;
use crate::sys::rlimit;
use crate::transport::tcp::{TcpConfig, TcpTransport};
use crate::tuner::{Tuner, TunerConfig};

/// It outlives every communicator, since some NCCL versions keep calling with no second init.
static PLUGIN: OnceLock<Result<Plugin>> = OnceLock::new();
static SEND_COMMS: CommTable<SendComm> = CommTable::new();
static RECV_COMMS: CommTable<RecvComm> = CommTable::new();

thread_local! {
    /// NCCL takes the count that follows an init for the number of physical devices, and 2.28.3
    /// asks again for each communicator.
    static HAS_JUST_INITIALIZED: Cell<bool> = const { Cell::new(false) };
}

/// The net plugin, once it has started.
pub struct Plugin {
    /// The devices that are reported to NCCL.
    pub devices: DeviceList,
    /// The statistics that `rustnet top` reads.
    pub stats: Stats,
    gdr_tester: Arc<GdrTester>,
    interfaces: Vec<Interface>,
    no_rdma_reason: Option<String>,
    /// A context id is an index plus 1. None is removed, since on 2.28.3 a split communicator that shares its
    /// parent's resources keeps using the parent's context after that is finalized.
    contexts: Mutex<Vec<NetContext>>,
    connect_state: connect::ConnectState,
    tcp: TcpTransport,
}

struct NetContext {
    traffic_class: Option<u8>,
    is_finalized: bool,
}

/// The ABI version and the communicator of a call.
#[derive(Clone, Copy)]
pub struct CallContext {
    /// The N of `ncclNetPlugin_vN`.
    pub abi_version: u32,
    /// The id that `init` returned, or 0 before v11.
    pub context_id: usize,
    /// The traffic class that NCCL configured for the communicator.
    pub traffic_class: Option<u8>,
}

/// Returns the plugin, or the error with which its first `init` failed.
pub fn get_plugin() -> Result<&'static Plugin> {
    match PLUGIN.get() {
        Some(start_result) => start_result.as_ref().map_err(Clone::clone),
        None => bail!(InvalidUsage, "the plugin was called before init"),
    }
}

/// Returns the process's tuner. It is global and separate from [`Plugin`] because NCCL resolves the
/// tuner's symbol with no context, and may use the tuner without initializing the net plugin.
pub fn get_tuner() -> &'static Tuner {
    static TUNER: OnceLock<Tuner> = OnceLock::new();
    // The current values, since a wrapped plugin's `init` may have set NCCL_PROTO.
    TUNER.get_or_init(|| Tuner::new(TunerConfig::from_settings(&Settings::from_environment())))
}

/// Starts the plugin if necessary, and returns a new context id, or 0 before v11. Only the first
/// call can fail, as NCCL requires.
pub fn init_context(abi_version: u32, traffic_class: Option<u8>) -> Result<usize> {
    let abi_quirks = NetAbiQuirks::new(abi_version);
    safety::nvls::check_nvls();
    get_tuner().prepare_for_net_init(abi_version);
    PLUGIN.get_or_init(|| Plugin::start_plugin(abi_quirks));
    let plugin = get_plugin()?;
    // One process may drive several GPUs. Left until registration, each one's GPUDirect test could
    // queue behind a CUDA call of the job's that waits for a collective.
    plugin.gdr_tester.test_ports_and_publish(plugin.devices.listed_ports());
    if !plugin.devices.ports.is_empty()
        && let Some(gpu) = Gpu::get_current()
    {
        plugin.gdr_tester.test_spare_ports(&plugin.devices.ports, gpu);
    }
    HAS_JUST_INITIALIZED.set(get_quirks().recounts_devices_after_init);
    if !abi_quirks.has_net_contexts {
        // These versions call init again only after unloading the plugin.
        plugin.connect_state.drop_pending_connections(0);
        plugin.devices.invalidate_fused_devices();
        return Ok(0);
    }
    if abi_quirks.erases_plugin_name {
        library_alias::load_alias();
    }
    let mut contexts = plugin.contexts.lock();
    contexts.push(NetContext { traffic_class, is_finalized: false });
    Ok(contexts.len())
}

/// Releases what `context` left pending. Some versions call this after a failed `init`, with an
/// arbitrary value.
pub fn finalize_context(context: usize) {
    let Ok(plugin) = get_plugin() else { return };
    let mut contexts = plugin.contexts.lock();
    if let Some(net_context) = contexts.get_mut(context.wrapping_sub(1)) {
        net_context.is_finalized = true;
        plugin.connect_state.drop_pending_connections(context);
        if contexts.iter().all(|net_context| net_context.is_finalized) {
            plugin.devices.invalidate_fused_devices();
        }
    }
}

impl Plugin {
    fn start_plugin(abi_quirks: NetAbiQuirks) -> Result<Self> {
        if get_settings().checks_only {
            startup_log::log_checks_only();
            return Err(error!(InvalidUsage, "NCCL_RUSTNET_CHECKS_ONLY is set").mark_logged());
        }
        if !get_settings().parse_errors.is_empty() {
            bail!(
                InvalidArgument,
                "cannot start, because {}",
                get_settings().parse_errors.iter().join(", and ")
            );
        }
        setting_warnings::log_setting_warnings();
        let interfaces = InterfaceDiscovery::discover_interfaces(&InterfaceConfig::from_settings(
            get_settings(),
        ));
        for warning in &interfaces.warnings {
            tracing::warn!("{warning}. {}", warning.get_remedy());
        }
        if interfaces.usable_interfaces.is_empty() {
            bail!(
                System,
                "cannot start: no running interface with an address is allowed by NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY"
            );
        }
        rlimit::raise_memlock();
        let ports = PortDiscovery::discover_ports(&IbConfig::from_settings(get_settings()));
        setting_warnings::log_unmatched_settings(&ports);
        // NCCL then falls back to its own Socket transport, which encrypts.
        if get_socket_encryption() == SocketEncryption::Enabled
            && !get_settings().require_rdma
            && let Some(reason) = ports.describe_no_rdma_reason()
        {
            startup_log::log_unencrypted_tcp_refusal(&reason);
            return Err(error!(InvalidUsage, "ncclSetEncryption forbids TCP").mark_logged());
        }
        let gdr_tester = Arc::new(GdrTester::new(GdrConfig::from_settings(get_settings())));
        gdr_tester.test_ports_and_publish(&ports.usable_ports);
        let device_config = DeviceConfig::from_settings(get_settings());
        let devices = DeviceList::new(
            device_config,
            &ports,
            &interfaces.usable_interfaces,
            abi_quirks.has_net_contexts,
        );
        startup_log::log_startup(&devices, &ports, &interfaces);
        process::register_exit_handler(prepare_for_exit);
        let interface_paths = interfaces
            .usable_interfaces
            .iter()
            .map(|interface| (interface.name.clone(), interface.sysfs_path()));
        let port_paths = devices.ports.iter().map(|port| (port.to_string(), port.sysfs_path()));
        let stats = Stats::start_publisher(
            StatsConfig::from_settings(get_settings()),
            port_paths.chain(interface_paths).collect(),
        );
        let max_interface_mbps =
            interfaces.usable_interfaces.iter().map(Interface::speed_mbps).max().unwrap_or(0);
        Ok(Self {
            devices,
            stats,
            gdr_tester,
            interfaces: interfaces.usable_interfaces,
            no_rdma_reason: ports.describe_no_rdma_reason(),
            contexts: Mutex::default(),
            connect_state: connect::ConnectState::default(),
            tcp: TcpTransport::new(TcpConfig::from_settings(get_settings(), max_interface_mbps)),
        })
    }

    /// Returns the settings of `context_id`, which must be 0 or come from [`init_context`].
    pub fn get_call_context(&self, abi_version: u32, context_id: usize) -> Result<CallContext> {
        match self.contexts.lock().get(context_id.wrapping_sub(1)) {
            Some(net_context) => Ok(CallContext {
                abi_version,
                context_id,
                traffic_class: net_context.traffic_class,
            }),
            // NCCL's own transports accept a null context.
            None if context_id == 0 => {
                Ok(CallContext { abi_version, context_id, traffic_class: None })
            }
            None => bail!(InvalidArgument, "ctx={context_id:#x} was not returned by init"),
        }
    }

    /// Returns the number of devices, with the virtual ones unless this thread has just called
    /// `init` on an NCCL that recounts.
    pub fn get_device_count(&self) -> usize {
        if HAS_JUST_INITIALIZED.get() {
            self.devices.physical_devices.len()
        } else {
            self.devices.device_count()
        }
    }

    /// Fuses the physical devices `member_indices`, and returns the index of the virtual device.
    pub fn make_vdevice(&self, member_indices: &[i32]) -> Result<usize> {
        HAS_JUST_INITIALIZED.set(false);
        self.devices.fuse_devices(member_indices)
    }
}

/// Gives the worker time to deliver the last sends, while the network is holding them up.
fn wait_for_delivery() {
    const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);
    const EXIT_NOTIFICATION_DELAY: Duration = Duration::from_millis(200);
    let deadline = Instant::now() + DELIVERY_TIMEOUT;
    while SEND_COMMS.has_data_in_transit() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    if SEND_COMMS.notify_peers_of_exit() {
        std::thread::sleep(EXIT_NOTIFICATION_DELAY);
    }
}

extern "C" fn prepare_for_exit() {
    if !process::is_forked_child() {
        _ = crate::thread::catch_panic(|| {
            wait_for_delivery();
            SEND_COMMS.prepare_for_exit();
            RECV_COMMS.prepare_for_exit();
            get_plugin()?.stats.publish_exit();
            Ok(())
        });
    }
}
