//! A connection through the built plugin, with both comms in one process.

use mock_verbs::{Device, Registration};
use rustnet_host::{Buffer, Error, NetContext, RegisteredBuffer};
use rustnet_test::{Env, Host, TestCase, TestComm, fill_buffer, gpu, verify_buffer, wait_until};

/// A GPU and two NICs, each modified by `configure_nic`. NCCL would use GPUDirect at any PCIe
/// distance.
pub fn make_rdma_env(configure_nic: impl Fn(&mut Device)) -> Env {
    let mut devices =
        vec![Device::new_infiniband("mlx5_0", 0), Device::new_infiniband("mlx5_1", 1)];
    devices.iter_mut().for_each(configure_nic);
    Env::default()
        .with_gpu()
        .with_nics(devices)
        .set("NCCL_NET_GDR_LEVEL", "SYS")
        .set("SYSFS_PATH", "{scratch}")
}

pub fn make_healthy_env() -> Env {
    make_rdma_env(|_| ())
}

pub fn make_tcp_env() -> Env {
    Env::default().with_gpu()
}

pub fn make_comm_pair_case(
    name: &str,
    env: Env,
    body: impl FnOnce(&CommPair) + Send + 'static,
) -> TestCase {
    TestCase::new(name).with_host(env, |host| body(&CommPair::open_comms(host)))
}

pub struct CommPair<'a> {
    pub host: &'a Host,
    pub net: NetContext,
    pub sender: TestComm,
    pub receiver: TestComm,
}

impl<'a> CommPair<'a> {
    /// Connects the first device to the last.
    pub fn open_comms(host: &'a Host) -> Self {
        gpu::init_cuda();
        let net = host.open_plugin(None).init().unwrap();
        let (sender, receiver) =
            TestComm::connect_pair(&net, 0, net.get_device_count().unwrap() - 1);
        Self { host, net, sender, receiver }
    }

    /// Sends all of `source` to `destination`. Returns the first error of either comm.
    pub fn try_send(
        &self,
        source: RegisteredBuffer,
        destination: RegisteredBuffer,
    ) -> Result<(), Error> {
        let mut transfers =
            [(&self.receiver, destination, None, false), (&self.sender, source, None, false)];
        let mut poll_transfers = || {
            for (comm, region, request, is_done) in &mut transfers {
                match *request {
                    None => *request = comm.try_post_request(*region, 0)?,
                    Some(request) if !*is_done => *is_done = self.net.test(request)?.is_some(),
                    Some(_) => {}
                }
            }
            Ok(transfers.iter().all(|&(.., is_done)| is_done).then_some(()))
        };
        wait_until("a message", || poll_transfers().transpose())
    }

    /// Transfers the payload of `seed`, and verifies every byte.
    #[track_caller]
    pub fn transfer_and_verify_message(
        &self,
        source: RegisteredBuffer,
        destination: RegisteredBuffer,
        seed: usize,
    ) {
        fill_buffer(source.buffer, seed);
        fill_buffer(destination.buffer, seed + 1);
        self.try_send(source, destination).unwrap();
        self.receiver.flush_regions(&[destination]);
        verify_buffer(destination.buffer, seed).unwrap();
    }

    /// Registers both buffers, then transfers and verifies the payload of `seed`.
    #[track_caller]
    pub fn register_and_transfer_buffers(&self, source: Buffer, destination: Buffer, seed: usize) {
        self.transfer_and_verify_message(
            self.sender.register_buffer(source),
            self.receiver.register_buffer(destination),
            seed,
        );
    }

    /// Like [`Self::register_and_transfer_buffers`] without `iflush`, which NCCL omits from Hopper on.
    #[track_caller]
    pub fn transfer_without_flush(&self, source: Buffer, destination: Buffer, seed: usize) {
        fill_buffer(source, seed);
        self.try_send(
            self.sender.register_buffer(source),
            self.receiver.register_buffer(destination),
        )
        .unwrap();
        verify_buffer(destination, seed).unwrap();
    }

    /// Returns the GPU memory registrations that the NICs receive while `run_operation` runs.
    pub fn record_gpu_registrations(&self, run_operation: impl FnOnce()) -> Vec<Registration> {
        let initial_count = self.host.open_mock_nics().collect_report().registrations.len();
        run_operation();
        self.host
            .open_mock_nics()
            .collect_report()
            .registrations
            .drain(initial_count..)
            .filter(|registration| registration.is_gpu)
            .collect()
    }

    pub fn count_live_gpu_mrs(&self) -> usize {
        self.host
            .open_mock_nics()
            .collect_report()
            .regions
            .iter()
            .filter(|region| region.is_gpu)
            .count()
    }
}
