//! Two hosts with continuous traffic. The sender runs a case's script and injects faults on both
//! hosts.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use mock_verbs::Device;
use rustnet_host::{Error, InternalTransport, MemoryType, NetContext, log};
use rustnet_test::{Env, Host, TestCase, TestComm, gpu, is_guest};

use crate::fault_injection::{self, Fault, FaultInjector, Nic, RECEIVER, SENDER};
use crate::network::{NetworkFault, join_network, set_network_fault};
use crate::stream::{MAX_INFLIGHT_ROUNDS, Stream, TrafficConfig};

/// Timeout of each wait. It is generous because test machines can be loaded; `make stalls` measures
/// latency.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(25);
/// The sysfs path of the mock GPU's PCIe switch.
const GPU_SWITCH_PATH: &str = "pci0000:80/0000:80:01.0/0000:81:00.0";
const GPU_BUS_ID: &str = "0000:8a:00.0";

/// `NCCL_NET_GDR_LEVEL`, with a topology in which the first NIC has GPUDirect.
#[derive(Clone, Copy, PartialEq)]
pub enum GdrLevel {
    /// Unset. The first NIC shares the GPU's switch, and the others are beyond the level.
    Default,
    /// `SYS`, with every NIC behind the CPU.
    Sys,
}

#[derive(Clone)]
pub struct Fixture {
    pub name: String,
    pub injector: FaultInjector,
    pub envs: [Env; 2],
    pub rail_count: usize,
    pub is_fused: bool,
    pub connection_count: usize,
    pub traffic: TrafficConfig,
    /// `None` for host memory.
    pub gdr_level: Option<GdrLevel>,
    /// Ethernet links between the hosts' network namespaces. With 0, TCP runs over loopback.
    pub link_count: usize,
    /// A `libnccl.so.2` whose IB transport, or Socket with no NIC, is used instead of the plugin.
    pub baseline_library: Option<PathBuf>,
}

impl Fixture {
    pub fn new_tcp() -> Self {
        Self {
            name: "tcp".into(),
            injector: FaultInjector::Mock,
            envs: [Env::default(), Env::default()],
            rail_count: 0,
            is_fused: false,
            connection_count: 1,
            traffic: TrafficConfig {
                group_size: 1,
                max_message_bytes: 40_000,
                memory_type: MemoryType::Host,
                is_gpu_polled: false,
                needs_flush: false,
            },
            gdr_level: None,
            link_count: 0,
            baseline_library: None,
        }
    }

    pub fn new_mock(rail_count: usize) -> Self {
        Self { name: format!("mock::{rail_count}_nic"), rail_count, ..Self::new_tcp() }
            .configure_hcas(|_, _| {})
    }

    pub fn new_soft_roce(rail_count: usize) -> Self {
        let injector = FaultInjector::SoftRoce;
        let envs = [SENDER, RECEIVER].map(|host_index| {
            let names: Vec<_> = (0..rail_count)
                .map(|rail_index| injector.get_device_name((host_index, rail_index)))
                .collect();
            let env = Env::default().with_system_library("libibverbs.so.1");
            env.set("NCCL_IB_HCA", format!("={}", names.join(",")))
        });
        let fixture = Self {
            name: format!("verbs::{rail_count}_nic"),
            injector,
            envs,
            rail_count,
            ..Self::new_tcp()
        };
        fixture.set_env("NCCL_IB_ADDR_RANGE", "10.77.0.0/16")
    }

    pub fn configure_hcas(mut self, apply_change: impl Fn(Nic, &mut Device)) -> Self {
        for host_index in [SENDER, RECEIVER] {
            let mut hcas: Vec<_> = (0..self.rail_count)
                .map(|rail_index| fault_injection::create_hca((host_index, rail_index)))
                .collect();
            if self.gdr_level == Some(GdrLevel::Default) {
                // Devices are listed in PCI order, and the first NIC must stay device 0.
                for (rail_index, hca) in hcas.iter_mut().enumerate() {
                    let distant_pci_path =
                        format!("pci0000:c0/0000:c0:0{rail_index}.0/0000:d{rail_index}:00.0");
                    hca.pci_path = Some(if rail_index == 0 {
                        get_pci_path_on_switch(0)
                    } else {
                        distant_pci_path.into()
                    });
                }
            }
            hcas.iter_mut()
                .enumerate()
                .for_each(|(rail_index, hca)| apply_change((host_index, rail_index), hca));
            self.envs[host_index] = self.envs[host_index].clone().with_nics(hcas);
        }
        self
    }

    pub fn with_variant(mut self, name: &str, apply_change: impl FnOnce(&mut Self)) -> Self {
        self.name += &format!("_{name}");
        apply_change(&mut self);
        self
    }

    pub fn set_env(self, name: &str, value: impl ToString) -> Self {
        Self { envs: self.envs.map(|env| env.set(name, value.to_string())), ..self }
    }

    pub fn with_fused_nics(self) -> Self {
        self.with_variant("fused", |fixture| fixture.is_fused = true)
    }

    pub fn with_namespaces(self) -> Self {
        self.with_links(1)
    }

    /// Puts each host in its own namespaces, with `link_count` Ethernet links through a router.
    pub fn with_links(self, link_count: usize) -> Self {
        Self { link_count, ..self }.set_env("NCCL_SOCKET_IFNAME", "eth")
    }

    /// Uses GPU buffers. This resets the NICs, so call `configure_hcas` afterward.
    pub fn with_gpu(self, level: GdrLevel) -> Self {
        let fixture =
            Self { envs: self.envs.map(Env::with_mock_gpu), gdr_level: Some(level), ..self }
                .with_variant("gpu", |fixture| fixture.traffic.memory_type = MemoryType::Cuda)
                .set_env("MOCK_CUDA_GPUS", GPU_BUS_ID)
                .set_env("SYSFS_PATH", "{scratch}")
                .configure_hcas(|_, _| {});
        match level {
            GdrLevel::Default => fixture,
            GdrLevel::Sys => {
                fixture.with_variant("sys", |_| {}).set_env("NCCL_NET_GDR_LEVEL", "SYS")
            }
        }
    }

    /// Runs `run_script` on the sender while the receiver receives, then asserts that every message
    /// arrived.
    pub fn create_case(
        &self,
        name: &str,
        run_script: impl FnOnce(&mut Job) + Send + 'static,
    ) -> TestCase {
        let run_sender = |job: &mut Job| {
            run_script(job);
            job.finish_streams();
        };
        self.create_two_host_case(name, run_sender, |job| job.finish_streams())
    }

    pub fn create_two_host_case(
        &self,
        name: &str,
        run_sender: impl FnOnce(&mut Job) + Send + 'static,
        run_receiver: impl FnOnce(&mut Job) + Send + 'static,
    ) -> TestCase {
        self.add_host(
            self.add_host(self.create_empty_case(name), SENDER, run_sender),
            RECEIVER,
            run_receiver,
        )
    }

    /// Runs `run_killed_host` on host `killed_index`, which must exit by SIGKILL, and `run_survivor`
    /// on the other host.
    pub fn create_kill_case(
        &self,
        name: &str,
        (killed_index, run_killed_host): (usize, fn(&mut Job)),
        run_survivor: impl FnOnce(&mut Job) + Clone + Send + 'static,
    ) -> TestCase {
        [SENDER, RECEIVER].into_iter().fold(self.create_empty_case(name), |case, host_index| {
            match host_index == killed_index {
                true => self.add_host(case, host_index, run_killed_host).expect_killed(),
                false => self.add_host(case, host_index, run_survivor.clone()),
            }
        })
    }

    pub fn create_empty_case(&self, name: &str) -> TestCase {
        // Soft-RoCE cases take links down, so they run only in the disposable guest.
        let lacks_guest = self.injector == FaultInjector::SoftRoce && !is_guest();
        TestCase::new(format!("{}::{name}", self.name))
            .ignore_if(lacks_guest, "this is not the guest of ci/guest")
            .with_timeout_seconds(120)
    }

    fn add_host(
        &self,
        case: TestCase,
        host_index: usize,
        body: impl FnOnce(&mut Job) + Send + 'static,
    ) -> TestCase {
        let fixture = self.clone();
        case.with_host(self.envs[host_index].clone(), move |host| {
            let net = fixture.start_plugin(host);
            let device_indices: Vec<_> = (0..fixture.rail_count as i32).collect();
            let device_index =
                if fixture.is_fused { net.make_vdevice(&device_indices).unwrap() } else { 0 };
            let (streams, faults, network_faults) = Default::default();
            let mut job = Job { host, fixture, net, device_index, streams, faults, network_faults };
            job.open_streams(job.fixture.connection_count);
            job.wait_for_traffic();
            body(&mut job);
        })
    }

    pub fn start_plugin(&self, host: &Host) -> NetContext {
        if self.link_count > 0 {
            join_network(host, self.link_count);
        }
        if self.traffic.memory_type == MemoryType::Cuda {
            let gpu_dir = host
                .scratch_dir()
                .join("devices")
                .join(GPU_SWITCH_PATH)
                .join("0000:82:1f.0")
                .join(GPU_BUS_ID);
            let bus_dir = host.scratch_dir().join("bus/pci/devices");
            [&gpu_dir, &bus_dir].into_iter().try_for_each(fs::create_dir_all).unwrap();
            // The other host may already have created the link.
            _ = std::os::unix::fs::symlink(gpu_dir, bus_dir.join(GPU_BUS_ID));
            gpu::init_cuda();
        }
        let transport =
            if self.rail_count == 0 { InternalTransport::Socket } else { InternalTransport::Ib };
        let baseline = self
            .baseline_library
            .as_ref()
            .map(|libnccl| transport.load_transport(libnccl).unwrap().0);
        let net = baseline.unwrap_or_else(|| host.open_plugin(None)).init().unwrap();
        net.get_device_count().unwrap();
        net
    }
}

pub fn get_pci_path_on_switch(rail_index: usize) -> PathBuf {
    format!("{GPU_SWITCH_PATH}/0000:82:0{rail_index}.0/0000:9{rail_index}:00.0").into()
}

pub struct Job<'a> {
    pub host: &'a Host,
    pub fixture: Fixture,
    pub net: NetContext,
    pub device_index: i32,
    pub streams: Vec<Stream>,
    faults: RefCell<Vec<(Nic, Fault)>>,
    network_faults: RefCell<Vec<NetworkFault>>,
}

impl Job<'_> {
    /// Opens this host's end of a connection, while the other host does the same.
    pub fn open_comm(&self) -> TestComm {
        let open_comm = if self.host.index() == SENDER {
            TestComm::connect_to_peer
        } else {
            TestComm::accept_from_peer
        };
        open_comm(&self.net, self.device_index, self.host.peer())
    }

    pub fn open_streams(&mut self, stream_count: usize) {
        for _ in 0..stream_count {
            self.streams.push(Stream::new(self.open_comm(), self.fixture.traffic));
        }
    }

    pub fn inject_fault(&self, nic: Nic, fault: Fault) {
        self.faults.borrow_mut().push((nic, fault));
        self.fixture.injector.set_fault(self.host.scratch_dir(), nic, fault, true);
    }

    pub fn inject_network_fault(&self, fault: NetworkFault) {
        self.network_faults.borrow_mut().push(fault);
        set_network_fault(fault, true);
    }

    /// Takes down a mock NIC's port together with the Ethernet link that has the rail's index.
    pub fn set_link_down(&self, nic: Nic) {
        self.inject_network_fault(NetworkFault::CarrierLoss(nic));
        self.inject_fault(nic, Fault::PortDown);
    }

    /// Reverts every injected fault.
    pub fn clear_faults(&self) {
        self.network_faults.take().into_iter().for_each(|fault| set_network_fault(fault, false));
        for (nic, fault) in self.faults.take() {
            self.fixture.injector.set_fault(self.host.scratch_dir(), nic, fault, false);
        }
    }

    /// Modifies a mock HCA, for faults that Soft-RoCE cannot produce.
    pub fn modify_hca(&self, nic: Nic, apply_change: impl FnOnce(&mut Device)) {
        fault_injection::open_mock_nics(self.host.scratch_dir(), nic.0)
            .modify_device(&self.fixture.injector.get_device_name(nic), apply_change);
    }

    /// Drives traffic until `is_satisfied` holds. Returns `false` if `timeout` expires first.
    pub fn poll_with_timeout(
        &mut self,
        timeout: Duration,
        mut is_satisfied: impl FnMut(&Self) -> bool,
    ) -> Result<bool, Error> {
        let start_time = Instant::now();
        while !is_satisfied(self) {
            if start_time.elapsed() > timeout {
                return Ok(false);
            }
            self.streams.iter_mut().try_for_each(|stream| stream.advance_stream(true))?;
            thread::sleep(Duration::from_millis(1));
        }
        Ok(true)
    }

    #[track_caller]
    pub fn wait_until(&mut self, description: &str, is_satisfied: impl FnMut(&Self) -> bool) {
        assert!(
            self.poll_with_timeout(WAIT_TIMEOUT, is_satisfied).unwrap(),
            "timed out after {WAIT_TIMEOUT:?} waiting for {description}"
        );
    }

    #[track_caller]
    pub fn run_traffic_for(&mut self, duration_seconds: f64) {
        self.poll_with_timeout(Duration::from_secs_f64(duration_seconds), |_| false).unwrap();
    }

    #[track_caller]
    pub fn wait_for_error(&mut self) -> Error {
        self.poll_with_timeout(WAIT_TIMEOUT, |_| false).expect_err("an error")
    }

    /// Waits until each connection has completed more rounds than could have been in flight.
    #[track_caller]
    pub fn wait_for_traffic(&mut self) {
        let target_counts: Vec<_> = self
            .streams
            .iter()
            .map(|stream| stream.round_count() + 2 * MAX_INFLIGHT_ROUNDS)
            .collect();
        self.wait_until("traffic", |job| {
            let mut streams = job.streams.iter().zip(&target_counts);
            streams.all(|(stream, target_count)| {
                stream.round_count() >= *target_count || stream.has_ended
            })
        });
    }

    /// Waits until the last migration selected `rail_pairs`, then for traffic. Each element is a
    /// (sender rail, receiver rail) pair; an empty slice means TCP.
    #[track_caller]
    pub fn wait_for_path(&mut self, rail_pairs: &[(usize, usize)]) {
        let get_device_name = |nic| self.fixture.injector.get_device_name(nic);
        let expected_nics: Vec<_> = rail_pairs
            .iter()
            .flat_map(|&(sender_rail_index, receiver_rail_index)| {
                [
                    get_device_name((SENDER, sender_rail_index)),
                    get_device_name((RECEIVER, receiver_rail_index)),
                ]
            })
            .collect();
        self.wait_until(&format!("a migration to {expected_nics:?}"), |_| {
            get_active_nics().as_ref() == Some(&expected_nics)
        });
        self.wait_for_traffic();
    }

    /// Drains and closes each stream, and asserts that both hosts counted the same rounds.
    #[track_caller]
    pub fn finish_streams(&mut self) {
        let is_sender = self.host.index() == SENDER;
        self.streams.iter_mut().filter(|_| is_sender).for_each(Stream::stop_posting);
        let timeout = if is_sender { WAIT_TIMEOUT } else { Duration::MAX };
        let has_ended = self
            .poll_with_timeout(timeout, |job| job.streams.iter().all(|stream| stream.has_ended));
        assert!(has_ended.unwrap(), "the last messages were not sent");
        let round_counts: Vec<_> = self
            .streams
            .iter()
            .map(|stream| stream.round_count() - usize::from(is_sender))
            .collect();
        self.host.peer().send_value(&round_counts);
        assert_eq!(
            self.host.peer().receive_value::<Vec<usize>>(),
            round_counts,
            "rounds sent and received"
        );
        self.close_comms();
    }

    pub fn close_comms(&mut self) {
        self.streams.drain(..).for_each(|stream| stream.comm.close_comm());
    }
}

/// Clears faults on the guest's rails, which the next case reuses.
impl Drop for Job<'_> {
    fn drop(&mut self) {
        if self.fixture.injector == FaultInjector::SoftRoce {
            self.clear_faults();
        }
    }
}

/// Returns the sender's log message for each migration so far.
pub fn list_migrations() -> Vec<String> {
    log::find_records(" migrated to ").into_iter().map(|record| record.text).collect()
}

/// Returns the NICs that the last migration selected: the sender's and the receiver's for each
/// rail.
pub fn get_active_nics() -> Option<Vec<String>> {
    let last_message = list_migrations().pop()?;
    let words = last_message.rsplit(" migrated to ").next()?.split(' ');
    Some(
        words
            .filter(|word| word.starts_with("mlx5_") || word.starts_with("rxe_"))
            .map(Into::into)
            .collect(),
    )
}
