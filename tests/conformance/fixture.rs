//! Two-host fixtures, and the context that a test function receives on each host.

use std::env;

use mock_verbs::{Counters, Device, QueuePairRecord, Report};
use rustnet_host::{ABI_VERSIONS, MemoryType, NetContext, log};
use rustnet_test::{
    Env, Host, Peer, TestCase, TestComm, compile_relay_plugin, gpu, make_infiniband_hca,
    make_roce_hca,
};

pub const LATEST_ABI_VERSION: u32 = *ABI_VERSIONS.end();
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// Environment variable that names two real verbs devices: the sender's and the receiver's.
const VERBS_ENV_VAR: &str = "RUSTNET_TEST_VERBS";

/// A test's name, and the function that each host of a fixture runs.
pub type NamedTest = (&'static str, fn(&HostContext));

/// Builds a slice of `NamedTest`, using each function's identifier as its name.
macro_rules! list_named_tests {
    ($($test_fn:ident),+ $(,)?) => { &[$((stringify!($test_fn), $test_fn)),+] };
}
pub(crate) use list_named_tests;

/// The transport that a fixture's connections are expected to use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Rdma,
    Tcp,
}

/// Environment, device index and memory type of one host.
#[derive(Clone)]
pub struct HostConfig {
    pub env: Env,
    pub device_index: i32,
    pub memory_type: MemoryType,
    /// The name of this host's real verbs device, if it has one.
    pub verbs_device_name: Option<String>,
}

impl HostConfig {
    pub fn new_tcp() -> Self {
        Self {
            env: Env::default(),
            device_index: 0,
            memory_type: MemoryType::Host,
            verbs_device_name: None,
        }
    }

    pub fn with_nics(devices: impl IntoIterator<Item = Device>) -> Self {
        Self { env: Env::default().with_nics(devices), ..Self::new_tcp() }
    }

    fn new_verbs(name: &str) -> Self {
        let inherited_variables =
            env::vars().filter(|(variable, _)| variable.starts_with("NCCL_IB_"));
        let env =
            inherited_variables.fold(Env::default(), |env, (name, value)| env.set(&name, value));
        let env = env.with_system_library("libibverbs.so.1").set("NCCL_IB_HCA", format!("={name}"));
        Self { env, verbs_device_name: Some(name.into()), ..Self::new_tcp() }
    }

    pub fn with_gpu(self) -> Self {
        Self { env: self.env.with_mock_gpu(), memory_type: MemoryType::Cuda, ..self }
    }

    pub fn set(self, name: &str, value: impl ToString) -> Self {
        Self { env: self.env.set(name, value), ..self }
    }

    /// Initializes the plugin, after CUDA if this host uses GPU memory.
    pub fn init_plugin(&self, host: &Host, version: u32, traffic_class: i32) -> NetContext {
        if self.memory_type == MemoryType::Cuda {
            gpu::init_cuda();
        }
        if let Some(relay_path) = env::var_os("NCCL_RUSTNET_WRAP") {
            compile_relay_plugin(relay_path.as_ref(), version);
        }
        host.open_plugin(Some(version)).init_with_traffic_class(traffic_class).unwrap()
    }
}

/// A sender host, a receiver host and the ABI version under test.
#[derive(Clone)]
pub struct Fixture {
    pub name: &'static str,
    /// The sender, then the receiver.
    pub host_configs: [HostConfig; 2],
    pub path: Path,
    pub abi_version: u32,
    /// The traffic class that the application sets on the sender's communicator.
    pub traffic_class: i32,
    pub is_unavailable: bool,
}

impl Fixture {
    pub fn new(name: &'static str, path: Path, host_configs: [HostConfig; 2]) -> Self {
        Self {
            name,
            host_configs,
            path,
            abi_version: LATEST_ABI_VERSION,
            traffic_class: -1,
            is_unavailable: false,
        }
    }

    /// Two hosts with mock NICs. `make_devices` receives the host index.
    ///
    /// Failover is disabled: it could hide a fault of the RDMA path, and CPU starvation of the
    /// mock's thread could trigger it.
    pub fn new_mock(name: &'static str, make_devices: impl Fn(u8) -> Vec<Device>) -> Self {
        Self::new(
            name,
            Path::Rdma,
            [0, 1].map(|host_index| HostConfig::with_nics(make_devices(host_index))),
        )
        .set("NCCL_RUSTNET_DEGRADED_LIMIT", 0)
    }

    pub fn new_infiniband() -> Self {
        Self::new_mock("infiniband", |host_index| vec![make_infiniband_hca(host_index, 0)])
    }

    /// One NIC on each host, created by `make_nic` and then modified by `adjust_nic`.
    pub fn with_adjusted_nic(
        make_nic: fn(u8, u8) -> Device,
        adjust_nic: impl Fn(u8, &mut Device),
    ) -> Self {
        Self::new_mock("mock", |host_index| {
            let mut device = make_nic(host_index, 0);
            adjust_nic(host_index, &mut device);
            vec![device]
        })
    }

    pub fn new_roce() -> Self {
        Self::new_mock("roce", |host_index| vec![make_roce_hca(host_index, 0)])
    }

    pub fn new_tcp() -> Self {
        Self::new("tcp", Path::Tcp, [HostConfig::new_tcp(), HostConfig::new_tcp()])
    }

    pub fn new_verbs() -> Self {
        let names = env::var(VERBS_ENV_VAR).ok();
        let device_names = names.as_deref().map(|names| {
            let device_names =
                names.split_once(',').filter(|(sender, receiver)| sender != receiver);
            device_names.unwrap_or_else(|| {
                panic!("{VERBS_ENV_VAR} must name two devices, as in rxe_a0,rxe_b0")
            })
        });
        let host_configs =
            <[_; 2]>::from(device_names.unwrap_or_default()).map(HostConfig::new_verbs);
        Self {
            is_unavailable: device_names.is_none(),
            ..Self::new("verbs", Path::Rdma, host_configs)
        }
    }

    pub fn list_fixtures() -> Vec<Self> {
        let make_one_nic_config = |device| HostConfig::with_nics([device]);
        let make_eight_nic_config = |host_index| HostConfig {
            device_index: 5,
            ..HostConfig::with_nics(
                (0..8).map(|nic_index| make_infiniband_hca(host_index, nic_index)),
            )
        };
        let make_mixed_fixture =
            |name, sender, receiver| Self::new(name, Path::Tcp, [sender, receiver]);
        vec![
            Self::new_infiniband(),
            Self::new_roce(),
            Self { name: "gpudirect", ..Self::new_infiniband().with_gpu() },
            Self::new_tcp(),
            // Without this setting, a two-core machine never starts a TCP worker thread.
            Self { name: "tcp_workers", ..Self::new_tcp() }
                .set("NCCL_SOCKET_NTHREADS", 3)
                .set("NCCL_SOCKET_MIN_TASKSIZE", 4 * KIB),
            make_mixed_fixture(
                "gpu_to_tcp",
                make_one_nic_config(make_infiniband_hca(0, 0)).with_gpu(),
                HostConfig::new_tcp(),
            ),
            make_mixed_fixture(
                "tcp_to_gpu",
                HostConfig::new_tcp(),
                make_one_nic_config(make_infiniband_hca(1, 0)).with_gpu(),
            ),
            make_mixed_fixture(
                "infiniband_to_roce",
                make_one_nic_config(make_infiniband_hca(0, 0)),
                make_one_nic_config(make_roce_hca(1, 0)),
            ),
            make_mixed_fixture("eight_to_one", make_eight_nic_config(0), HostConfig::new_tcp()),
            make_mixed_fixture("one_to_eight", HostConfig::new_tcp(), make_eight_nic_config(1)),
            Self::new_verbs(),
        ]
    }

    pub fn with_gpu(self) -> Self {
        Self { host_configs: self.host_configs.map(HostConfig::with_gpu), ..self }
    }

    /// Moves this fixture's transport into a vendor's plugin, which rustnet wraps.
    pub fn with_wrapping(self) -> Self {
        let mut fixture = Self { name: "wrapped", ..self }.set("NCCL_NET", "rustnet");
        for (host_index, config) in fixture.host_configs.iter_mut().enumerate() {
            let relay_path = format!("{{scratch}}/host{host_index}/relay.so");
            *config = config.clone().set("NCCL_RUSTNET_WRAP", relay_path);
        }
        fixture
    }

    /// Sets an environment variable on both hosts.
    pub fn set(self, name: &str, value: impl ToString) -> Self {
        Self {
            host_configs: self.host_configs.map(|config| config.set(name, value.to_string())),
            ..self
        }
    }

    pub fn with_version(&self, abi_version: u32) -> Self {
        Self { abi_version, ..self.clone() }
    }

    pub fn is_mixed(&self) -> bool {
        self.path == Path::Tcp && self.host_configs.iter().any(|config| config.env.has_nics())
    }

    /// Whether the fixture uses Soft-RoCE, which is slow and usually has little memory.
    pub fn is_soft_roce(&self) -> bool {
        self.host_configs[0].verbs_device_name.as_ref().is_some_and(|name| name.starts_with("rxe"))
    }

    fn new_case(&self, name: &str) -> TestCase {
        TestCase::new(format!("{}::v{}::{name}", self.name, self.abi_version))
            .ignore_if(self.is_unavailable, "RUSTNET_TEST_VERBS names no verbs devices")
            .with_timeout_seconds(180)
    }

    /// A case in which both hosts run `body`.
    pub fn make_two_host_case(
        &self,
        name: &str,
        body: impl Fn(&HostContext) + Clone + Send + 'static,
    ) -> TestCase {
        let sender = self.add_host(self.new_case(name), 0, body.clone());
        self.add_host(sender, 1, body)
    }

    /// A case in which the sender runs `body` with no peer.
    pub fn make_single_host_case(
        &self,
        name: &str,
        body: impl Fn(&HostContext) + Send + 'static,
    ) -> TestCase {
        self.add_host(self.new_case(name), 0, body)
    }

    /// A case in which both hosts run `body`, and host `killed_index` is killed.
    pub fn make_killed_host_case(
        &self,
        name: &str,
        killed_index: usize,
        body: fn(&HostContext, bool),
    ) -> TestCase {
        (0..2).fold(self.new_case(name), |case, host_index| {
            let case = self.add_host(case, host_index, move |context| {
                body(context, host_index == killed_index)
            });
            if host_index == killed_index { case.expect_killed() } else { case }
        })
    }

    fn add_host(
        &self,
        case: TestCase,
        host_index: usize,
        body: impl Fn(&HostContext) + Send + 'static,
    ) -> TestCase {
        let fixture = self.clone();
        case.with_host(self.host_configs[host_index].env.clone(), move |host| {
            let (config, is_sender) = (&fixture.host_configs[host_index], host_index == 0);
            let net = config.init_plugin(
                host,
                fixture.abi_version,
                if is_sender { fixture.traffic_class } else { -1 },
            );
            body(&HostContext { host, fixture: &fixture, config, net, is_sender });
        })
    }
}

/// One host of a fixture, with the plugin initialized.
pub struct HostContext<'a> {
    pub host: &'a Host,
    pub fixture: &'a Fixture,
    pub config: &'a HostConfig,
    pub net: NetContext,
    pub is_sender: bool,
}

impl HostContext<'_> {
    pub fn peer(&self) -> &Peer {
        self.host.peer()
    }

    #[track_caller]
    pub fn wait_at_barrier(&self, step_name: &str) {
        self.peer().wait_at_barrier(step_name);
    }

    #[track_caller]
    pub fn connect_comm(&self) -> TestComm {
        self.connect_on_device(&self.net, self.config.device_index)
    }

    /// Opens this host's comm, and asserts that it uses the fixture's expected transport.
    #[track_caller]
    pub fn connect_on_device(&self, net: &NetContext, device: i32) -> TestComm {
        let open_connection =
            if self.is_sender { TestComm::connect_to_peer } else { TestComm::accept_from_peer };
        let mut connection = open_connection(net, device, self.peer());
        connection.memory_type = self.config.memory_type;
        let path = if self.fixture.path == Path::Rdma { " over RDMA" } else { " over TCP" };
        let record = log::find_records("connected to ").pop().expect("the connection is logged");
        assert!(record.text.contains(path), "the connection should be{path}: {}", record.text);
        connection
    }

    /// Returns the state recorded by this host's mock NICs.
    pub fn get_nic_report(&self) -> Report {
        self.host.open_mock_nics().collect_report()
    }

    /// Returns the counters summed over this host's mock NICs.
    pub fn get_nic_counters(&self) -> Counters {
        let mut total_counters = Counters::default();
        self.get_nic_report().devices.into_values().for_each(|counters| total_counters += counters);
        total_counters
    }

    /// Returns the QPs that are connected to another host.
    pub fn list_remote_qps(&self) -> Vec<QueuePairRecord> {
        let qps = self.get_nic_report().queue_pairs;
        let is_local = |qp_num| qps.iter().any(|qp| qp.qp_num == qp_num);
        let is_connected = |qp: &&QueuePairRecord| qp.attributes.mtu != 0;
        qps.iter()
            .filter(is_connected)
            .filter(|qp| !is_local(qp.attributes.peer_qp_num))
            .cloned()
            .collect()
    }

    /// Closes `connection` once both hosts have finished with it.
    #[track_caller]
    pub fn close_after_barrier(&self, connection: TestComm) {
        self.wait_at_barrier("finished");
        connection.close_comm();
    }
}
