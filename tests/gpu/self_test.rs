//! A GPUDirect self-test that fails its host-to-host control, or cannot run, is inconclusive.

use std::thread;

use mock_verbs::{Device, FaultPoint, GpuFault, Loopback, TransientFault};
use rustnet_bindings::nccl::{NCCL_PTR_CUDA, NCCL_PTR_DMABUF, NCCL_PTR_HOST};
use rustnet_host::log;
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Env, Host, TestCase, make_roce_hca, wait_until};

use crate::comm_pair::{self, CommPair, make_healthy_env, make_rdma_env};
use crate::gpudirect::{
    GPUDIRECT_OFF_WARNING, assert_gpudirect_disabled, assert_used_unverified, list_gpudirect_flags,
};

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, env: Env, body: fn(&CommPair)| {
        comm_pair::make_comm_pair_case(&format!("self_test::{name}"), env, body)
    };
    let make_vrf_env = || make_roce_env(|nic| nic.ports[0].loopback = Loopback::LinkLocalV1Only);
    let make_no_loopback_env = |compute_capability: u8| {
        make_roce_env(|nic| nic.ports[0].loopback = Loopback::Disabled)
            .with_mock_gpu()
            .set("MOCK_CUDA_ATTRIBUTES", format!("75={compute_capability}"))
    };
    let limited_member_env = make_rdma_env(|nic| {
        if nic.name == "mlx5_0" {
            nic.ports[0].pkeys = vec![0x7fff];
        }
    });
    let faulty_vrf_env = make_roce_env(|nic| {
        nic.ports[0].loopback = Loopback::LinkLocalV1Only;
        nic.gpu_fault = Some(GpuFault::DataCorruption);
    });
    let single_failure_env = make_rdma_env(|nic| {
        let fault = TransientFault::new_single(FaultPoint::CreateQp);
        nic.transient_faults = vec![TransientFault { is_after_gpu_registration: true, ..fault }];
    });
    let lost_probe_env = make_rdma_env(|nic| {
        if nic.name == "mlx5_0" {
            nic.ports[0].loopback = Loopback::Disabled;
        }
    })
    .with_mock_gpu()
    .set("MOCK_CUDA_ATTRIBUTES", "75=8");
    vec![
        TestCase::new("self_test::port_flap_during_the_control_keeps_gpudirect")
            .with_host(lost_probe_env, flap_port_during_probe),
        make_case("vrf_is_tested_over_a_link_local_gid", make_vrf_env(), assert_verified),
        make_case(
            "vrf_is_tested_despite_gid_index",
            make_vrf_env().set("NCCL_IB_GID_INDEX", 3),
            assert_verified,
        ),
        make_case("gpu_fault_in_vrf_disables_gpudirect", faulty_vrf_env, |pair| {
            assert_gpudirect_disabled(pair, &["bytes differ", "ACS"]);
        }),
        make_case("no_loopback_keeps_gpudirect", make_no_loopback_env(9), |pair| {
            assert_used_unverified(pair, "no loopback");
        }),
        make_case("limited_partition_member_keeps_gpudirect", limited_member_env, |pair| {
            assert_used_unverified(pair, "no loopback");
        }),
        make_case("no_loopback_before_hopper_uses_host_memory", make_no_loopback_env(8), |pair| {
            assert_gpudirect_disabled(pair, &["no loopback", "full membership"]);
        }),
        make_case(
            "no_loopback_with_forced_flush_uses_host_memory",
            make_no_loopback_env(9).set("NCCL_NET_FORCE_FLUSH", 1),
            |pair| assert_gpudirect_disabled(pair, &["no loopback"]),
        ),
        make_case("failure_of_first_attempt_changes_no_property", single_failure_env, |pair| {
            assert!(
                pair.host
                    .open_mock_nics()
                    .collect_report()
                    .devices
                    .values()
                    .all(|nic| nic.injected_fault_count == 1)
            );
            for device in pair.net.get_all_properties().unwrap() {
                assert_eq!(device.ptr_support, NCCL_PTR_HOST | NCCL_PTR_CUDA | NCCL_PTR_DMABUF);
                assert!(!device.name.ends_with("_rn"), "{}", device.name);
            }
            assert_verified(pair);
        }),
    ]
}

/// Two RoCE NICs on one subnet, each modified by `configure_nic`.
fn make_roce_env(configure_nic: impl Fn(&mut Device)) -> Env {
    let mut devices =
        [0, 1].map(|index| Device { name: format!("mlx5_{index}"), ..make_roce_hca(index, 0) });
    devices.iter_mut().for_each(configure_nic);
    make_healthy_env().with_nics(devices)
}

fn assert_verified(pair: &CommPair) {
    assert_eq!(list_gpudirect_flags(&pair.net), [true, true]);
    for (name, counters) in pair.host.open_mock_nics().collect_report().devices {
        assert!(counters.gpu_bytes_received > 1, "{name} was not tested");
    }
    // The flush needs the loopback too.
    pair.register_and_transfer_buffers(
        gpu::alloc_buffer(SEGMENT_BYTES),
        gpu::alloc_buffer(SEGMENT_BYTES),
        1,
    );
    assert_eq!(pair.count_live_gpu_mrs(), 2);
    assert!(log::find_records(GPUDIRECT_OFF_WARNING).is_empty());
}

/// The port is active both before and after the probe, whose write is lost in between.
fn flap_port_during_probe(host: &Host) {
    let mock_nics = host.open_mock_nics();
    let pair = thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the probe's write", || {
                mock_nics
                    .collect_report()
                    .devices
                    .get("mlx5_0")
                    .filter(|counters| counters.post_count > 0)
                    .copied()
            });
            mock_nics.modify_device("mlx5_0", |device| device.ports[0].is_active = false);
            mock_nics.modify_device("mlx5_0", |device| {
                device.ports[0].is_active = true;
                device.ports[0].loopback = Loopback::Enabled;
            });
        });
        CommPair::open_comms(host)
    });
    assert_verified(&pair);
}
