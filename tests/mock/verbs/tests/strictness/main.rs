//! Verifies that the mock transfers data correctly, and rejects what hardware rejects.

mod control_path;
mod faults;
mod gpu_memory;
mod placement;
mod providers;
mod validation;
mod verbs;

use std::process::ExitCode;

use mock_verbs::{Device, Fabric, Host};
use rustnet_bindings::verbs::*;
use rustnet_test::{Env, TestCase, get_artifact_path, run_cases};
use verbs::{Nic, Qp, create_qp_attr};

/// Longer than one fragment, and odd, so that it is not a multiple of any alignment.
const MESSAGE_BYTES: usize = 700_001;

fn create_env(host_name: &str) -> Env {
    Env::default()
        .with_system_library("librustnet.so")
        .with_library("libibverbs.so.1", get_artifact_path("libmock_verbs.so"))
        .set("MOCK_VERBS", format!("{{scratch}}/{host_name}.json"))
}

/// One process with two HCAs, named "a" and "b".
struct Fixture {
    host: Host,
    nic_a: Nic,
    nic_b: Nic,
}

impl Fixture {
    /// Returns a QP on "a" and a QP on "b" that are connected to each other.
    fn connect_qps(&self) -> (Qp, Qp) {
        self.connect_qps_with(|_, _| {})
    }

    /// Like `connect_qps`, but `adjust_attributes` first edits the attributes of each side.
    fn connect_qps_with(
        &self,
        adjust_attributes: impl FnOnce(&mut ibv_qp_attr, &mut ibv_qp_attr),
    ) -> (Qp, Qp) {
        let (qp_a, qp_b) = (self.nic_a.create_qp(), self.nic_b.create_qp());
        let (mut attr_a, mut attr_b) =
            (create_qp_attr(1, qp_b.qp_num), create_qp_attr(0, qp_a.qp_num));
        adjust_attributes(&mut attr_a, &mut attr_b);
        qp_a.connect_qp(attr_a).unwrap();
        qp_b.connect_qp(attr_b).unwrap();
        (qp_a, qp_b)
    }

    /// Writes `length_bytes` from "a" to "b" and returns the status. Asserts that the data
    /// arrived if and only if the write succeeded.
    fn try_write(&self, qp: Qp, length_bytes: usize) -> ibv_wc_status {
        let target = self.nic_b.allocate_memory(length_bytes, 1);
        let status = qp.write_remote(self.nic_a.allocate_memory(length_bytes, 2), target);
        assert_eq!(target.buffer.verify_pattern(2).is_ok(), status == IBV_WC_SUCCESS);
        status
    }
}

fn create_case(name: &str, env: Env, body: fn(&Fixture)) -> TestCase {
    TestCase::new(name).with_host(env, move |process| {
        // Most cases check a write's bytes at its send completion.
        let devices = [("a", 0), ("b", 1)].map(|(name, index)| Device {
            gpu_placement_delay_ms: 0,
            ..Device::new_infiniband(name, index)
        });
        let host = Fabric::from_dir(process.scratch_dir()).add_host("host", devices.into());
        body(&Fixture {
            host,
            nic_a: Nic::open_device(0).unwrap(),
            nic_b: Nic::open_device(1).unwrap(),
        });
    })
}

macro_rules! make_cases {
    ($env:expr; $($body:ident),* $(,)?) => {
        vec![$($crate::create_case(stringify!($body), $env, $body)),*]
    };
}
use make_cases;

fn create_two_process_case() -> TestCase {
    fn connect_to_peer(process: &rustnet_test::Host, hca_index: u8) -> (Nic, Qp) {
        Fabric::from_dir(process.scratch_dir())
            .add_host(&hca_index.to_string(), vec![Device::new_infiniband("nic", hca_index)]);
        let nic = Nic::open_device(0).unwrap();
        let qp = nic.create_qp();
        process.peer().send_value(&qp.qp_num);
        qp.connect_qp(create_qp_attr(1 - u16::from(hca_index), process.peer().receive_value()))
            .unwrap();
        (nic, qp)
    }
    const LARGE_MESSAGE_BYTES: usize = 40 * MESSAGE_BYTES;
    TestCase::new("transfer_between_processes_succeeds_until_peer_is_killed")
        .with_host(create_env("0"), |process| {
            let (nic, qp) = connect_to_peer(process, 0);
            let (addr, lkey) = process.peer().receive_value();
            let (source, readback_buffer) = (
                nic.allocate_memory(LARGE_MESSAGE_BYTES, 2),
                nic.allocate_memory(LARGE_MESSAGE_BYTES, 3),
            );
            let transfer_memory = |opcode, local_memory: verbs::RegisteredMemory| {
                qp.post_send(
                    opcode,
                    IBV_SEND_SIGNALED,
                    &[local_memory.to_sge()],
                    ibv_sge { addr, lkey, length: 0 },
                )
                .unwrap();
                qp.wait_for_completion()
            };
            assert_eq!(transfer_memory(IBV_WR_RDMA_WRITE_WITH_IMM, source), IBV_WC_SUCCESS);
            assert_eq!(transfer_memory(IBV_WR_RDMA_READ, readback_buffer), IBV_WC_SUCCESS);
            readback_buffer.buffer.verify_pattern(2).unwrap();
            process.peer().wait_at_barrier("checked");
            process.peer().kill_process();
            process.peer().wait_for_exit();
            assert_eq!(transfer_memory(IBV_WR_RDMA_WRITE, source), IBV_WC_RETRY_EXC_ERR);
        })
        .with_host(create_env("1"), |process| {
            let (nic, qp) = connect_to_peer(process, 1);
            let target = nic.allocate_memory(LARGE_MESSAGE_BYTES, 1);
            qp.post_recv(ibv_sge::default()).unwrap();
            process.peer().send_value(&(target.to_sge().addr, target.to_sge().lkey));
            assert_eq!(qp.wait_for_completion(), IBV_WC_SUCCESS);
            target.buffer.verify_pattern(2).unwrap();
            process.peer().wait_at_barrier("checked");
            process.peer().wait_for_exit();
        })
        .expect_killed()
}

fn main() -> ExitCode {
    run_cases(
        [
            vec![create_two_process_case()],
            validation::list_cases(),
            faults::list_cases(),
            gpu_memory::list_cases(),
            placement::list_cases(),
            control_path::list_cases(),
            providers::list_cases(),
        ]
        .into_iter()
        .flatten(),
    )
}
