//! Multiple QPs, adaptive routing, and devices fused from several NICs.

use std::collections::BTreeSet;

use mock_verbs::Device;
use rustnet_host::{NetContext, Status};
use rustnet_test::{TestCase, assert_never, compile_mock_nccl, make_infiniband_hca, make_roce_hca};

use crate::fixture::{Fixture, HostContext, KIB, MIB};
use crate::invalid_arguments::assert_rejected;
use crate::stress::random_schedules_transfer_intact;
use crate::traffic::{Traffic, make_sample_schedule, make_single_groups, run_schedule};
use crate::write_ordering::flags_are_written_after_data;

pub fn list_cases() -> Vec<TestCase> {
    let make_multi_qp_fixture = |splits_data| {
        let fixture =
            Fixture::new_mock(if splits_data { "split" } else { "rotated" }, |host_index| {
                make_reordering_nics(host_index, 1)
            });
        fixture
            .set("NCCL_IB_QPS_PER_CONNECTION", 3)
            .set("NCCL_IB_SPLIT_DATA_ON_QPS", u8::from(splits_data))
    };
    let reordering_fixture =
        Fixture::new_mock("reordering", |host_index| make_reordering_nics(host_index, 1));
    let make_fusable_fixture = |nic_counts: [u8; 2]| {
        Fixture::new_mock("fused", |host_index| {
            make_reordering_nics(host_index, nic_counts[host_index as usize])
        })
    };
    let mut cases = vec![
        make_multi_qp_fixture(false)
            .with_gpu()
            .make_two_host_case("messages_use_qps_round_robin", messages_use_qps_round_robin),
        make_multi_qp_fixture(true)
            .with_gpu()
            .make_two_host_case("stripes_are_128_byte_aligned", stripes_are_128_byte_aligned),
        make_multi_qp_fixture(true)
            .with_gpu()
            .make_two_host_case("flags_are_written_after_data", flags_are_written_after_data),
        make_fusable_fixture([2, 2]).set("NCCL_IB_MERGE_NICS", 0).make_single_host_case(
            "merge_nics_disabled_rejects_fusion",
            |context| {
                context.net.make_vdevice(&[0, 1]).unwrap_err();
                assert_eq!(context.net.get_device_count().unwrap(), 2);
            },
        ),
        make_fusable_fixture([2, 2]).make_two_host_case(
            "message_waits_for_slowest_stripe",
            message_waits_for_slowest_stripe,
        ),
        make_fusable_fixture([2, 2])
            .make_two_host_case("slow_rail_carries_fewer_bytes", slow_rail_carries_fewer_bytes),
        make_fusable_fixture([2, 2])
            .with_gpu()
            .make_two_host_case("gpu_memory_uses_every_nic", fused_device_uses_every_nic),
        Fixture::new_infiniband()
            .make_two_host_case("infiniband_enables_adaptive_routing", expect_write_count(8192, 2)),
        Fixture::new_roce()
            .make_two_host_case("roce_disables_adaptive_routing", expect_write_count(8192, 1)),
        Fixture::new_infiniband().set("NCCL_IB_ADAPTIVE_ROUTING", 0).make_two_host_case(
            "adaptive_routing_disabled_uses_one_write",
            expect_write_count(8192, 1),
        ),
        Fixture::new_roce()
            .set("NCCL_IB_ADAPTIVE_ROUTING", 1)
            .set("NCCL_IB_AR_THRESHOLD", 20_000)
            .make_two_host_case("adaptive_routing_honors_threshold", expect_write_count(20_000, 2)),
    ];
    let mut uneven_qp_fixture = make_multi_qp_fixture(true);
    uneven_qp_fixture.name = "uneven";
    uneven_qp_fixture.host_configs[1] =
        uneven_qp_fixture.host_configs[1].clone().set("NCCL_IB_QPS_PER_CONNECTION", 2);
    for fixture in [
        make_multi_qp_fixture(false),
        make_multi_qp_fixture(true),
        reordering_fixture,
        uneven_qp_fixture,
    ] {
        cases.push(fixture.make_two_host_case(
            "random_schedules_transfer_intact",
            random_schedules_transfer_intact,
        ));
    }
    for nic_counts @ [sender_nic_count, receiver_nic_count] in
        [[2, 2], [4, 1], [1, 2], [2, 3], [8, 8]]
    {
        cases.push(make_fusable_fixture(nic_counts).make_two_host_case(
            &format!("{sender_nic_count}_to_{receiver_nic_count}"),
            fused_device_uses_every_nic,
        ));
    }
    for version in 9..=12 {
        let fixture = Fixture::new_mock("fused", |host_index| {
            (0..4).map(|index| make_roce_hca(host_index, index)).collect()
        });
        let fixture = fixture.with_version(version);
        cases.push(
            fixture.make_single_host_case("properties_combine_members", properties_combine_members),
        );
        cases.push(
            fixture.make_single_host_case(
                "is_dropped_with_its_communicators",
                fused_devices_are_dropped,
            ),
        );
        cases.push(fixture.make_two_host_case("carries_traffic", fused_device_uses_every_nic));
    }
    for (nccl_version, expected_device_count) in [([2, 28, 3], 2), ([2, 29, 7], 3)] {
        let name = format!(
            "a_second_communicator_on_2_{}_counts_{expected_device_count}_devices",
            nccl_version[1]
        );
        cases.push(make_fusable_fixture([2, 2]).make_single_host_case(&name, move |context| {
            let nccl_path = context.host.scratch_dir().join("libnccl.so.2");
            compile_mock_nccl(&nccl_path, nccl_version);
            // SAFETY: the library has no initialisers.
            let _nccl = unsafe { libloading::Library::new(nccl_path) }.unwrap();
            context.net.make_vdevice(&[0, 1]).unwrap();
            assert_eq!(
                context.net.plugin().init().unwrap().get_device_count().unwrap(),
                expected_device_count
            );
        }));
    }
    let make_non_pci_nics = |host_index| {
        make_reordering_nics(host_index, 2).into_iter().map(|nic| Device { pci_path: None, ..nic })
    };
    let non_pci_fixture =
        Fixture::new_mock("fused", move |host_index| make_non_pci_nics(host_index).collect());
    cases.push(non_pci_fixture.make_single_host_case(
        "non_pci_device_uses_first_member_name",
        |context| {
            let fused_properties =
                context.net.get_properties(context.net.make_vdevice(&[1, 0]).unwrap()).unwrap();
            assert_eq!(
                (fused_properties.name.as_str(), fused_properties.members),
                ("mlx5_1", Some(vec![1, 0]))
            );
        },
    ));
    cases
}

/// These NICs reorder writes as adaptive routing may.
fn make_reordering_nics(host_index: u8, nic_count: u8) -> Vec<Device> {
    (0..nic_count)
        .map(|index| Device {
            has_adaptive_routing: true,
            ..make_infiniband_hca(host_index, index)
        })
        .collect()
}

/// Returns the payload bytes that each of the receiver's QPs receives for messages of
/// `message_sizes`.
fn measure_qp_bytes(context: &HostContext, message_sizes: &[usize]) -> Vec<u64> {
    let connection = context.connect_comm();
    let list_received_bytes = || {
        Vec::from_iter(context.list_remote_qps().iter().map(|qp| qp.counters.gpu_bytes_received))
    };
    let initial_bytes = list_received_bytes();
    context.wait_at_barrier("counters read");
    run_schedule(&connection, &make_single_groups(message_sizes));
    let qp_bytes = list_received_bytes()
        .iter()
        .zip(initial_bytes)
        .map(|(final_bytes, initial_bytes)| final_bytes - initial_bytes)
        .collect();
    context.close_after_barrier(connection);
    qp_bytes
}

fn messages_use_qps_round_robin(context: &HostContext) {
    let qp_bytes = measure_qp_bytes(context, &[MIB; 3]);
    if !context.is_sender {
        assert_eq!(qp_bytes, [MIB as u64; 3]);
    }
}

fn stripes_are_128_byte_aligned(context: &HostContext) {
    let message_bytes = MIB + 77;
    let qp_bytes = measure_qp_bytes(context, &[message_bytes]);
    if !context.is_sender {
        assert_eq!(qp_bytes.len(), 3);
        assert!(qp_bytes.iter().all(|&byte_count| byte_count > 300 * KIB as u64), "{qp_bytes:?}");
        assert_eq!(qp_bytes.iter().sum::<u64>(), message_bytes as u64);
        assert_eq!(
            qp_bytes.iter().filter(|&byte_count| byte_count % 128 != 0).count(),
            1,
            "{qp_bytes:?}"
        );
    }
}

/// With adaptive routing, data above `threshold_bytes` bytes is written separately from its
/// immediate data.
fn expect_write_count(
    threshold_bytes: usize,
    large_write_count: u64,
) -> impl Fn(&HostContext) + Clone {
    move |context| {
        let connection = context.connect_comm();
        for (message_bytes, expected_write_count) in
            [(threshold_bytes, 1), (threshold_bytes + 1, large_write_count)]
        {
            let initial_wr_count = context.get_nic_counters().send_wr_count;
            run_schedule(&connection, &make_single_groups(&[message_bytes]));
            let write_count = context.get_nic_counters().send_wr_count - initial_wr_count;
            assert!(
                !context.is_sender || write_count == expected_write_count,
                "{write_count} writes for {message_bytes} bytes"
            );
        }
        context.close_after_barrier(connection);
    }
}

fn fuse_all_devices(net: &NetContext) -> i32 {
    let device_indexes = Vec::from_iter(0..net.get_device_count().unwrap());
    if device_indexes.len() == 1 { 0 } else { net.make_vdevice(&device_indexes).unwrap() }
}

fn fused_device_uses_every_nic(context: &HostContext) {
    let member_count = context.net.get_device_count().unwrap() as usize;
    let connection = context.connect_on_device(&context.net, fuse_all_devices(&context.net));
    let initial_counters_by_device = context.get_nic_report().devices;
    context.wait_at_barrier("counters read");
    run_schedule(&connection, &make_single_groups(&[2 * MIB + 1; 4]));
    let mut active_nics = BTreeSet::new();
    for (name, current_counters) in context.get_nic_report().devices {
        let initial_counters = initial_counters_by_device.get(&name).copied().unwrap_or_default();
        let transferred_bytes = current_counters.bytes_sent + current_counters.bytes_received
            - initial_counters.bytes_sent
            - initial_counters.bytes_received;
        active_nics.extend((transferred_bytes as usize > 4 * MIB / member_count).then_some(name));
    }
    assert_eq!(active_nics.len(), member_count, "only {active_nics:?} carried a fair share");
    run_schedule(&connection, &make_sample_schedule());
    context.close_after_barrier(connection);
}

fn message_waits_for_slowest_stripe(context: &HostContext) {
    let connection = context.connect_on_device(&context.net, fuse_all_devices(&context.net));
    let set_arrival_delay = |delay_ms| {
        if !context.is_sender {
            context
                .host
                .open_mock_nics()
                .modify_device("mlx5_1", |nic| nic.ports[0].delay_ms = delay_ms);
        }
    };
    let mut traffic = Traffic::new(&connection, &make_single_groups(&[256 * KIB]));
    set_arrival_delay(60_000);
    traffic.post_all_groups();
    context.wait_at_barrier("posted");
    assert_never("a partial message to complete", || traffic.test_oldest_request().then_some(()));
    context.wait_at_barrier("waited");
    set_arrival_delay(0);
    traffic.finish_transfers(1);
    context.close_after_barrier(connection);
}

fn slow_rail_carries_fewer_bytes(context: &HostContext) {
    let connection = context.connect_on_device(&context.net, fuse_all_devices(&context.net));
    if !context.is_sender {
        context.host.open_mock_nics().modify_device("mlx5_1", |nic| nic.ports[0].delay_ms = 20);
    }
    context.wait_at_barrier("slowed");
    let region = connection.allocate_region(256 * KIB + 5, 0);
    (1..100).for_each(|seed| connection.transfer_and_verify_message(region, 2 * seed));
    if context.is_sender {
        let [fast_bytes, slow_bytes] =
            ["mlx5_0", "mlx5_1"].map(|name| context.get_nic_report().devices[name].bytes_sent);
        assert!(
            fast_bytes > 2 * slow_bytes,
            "{fast_bytes} bytes on the fast rail, and {slow_bytes} on the slow"
        );
    }
    context.close_after_barrier(connection);
}

fn properties_combine_members(context: &HostContext) {
    let net = &context.net;
    let initial_devices = net.get_all_properties().unwrap();
    assert_eq!(net.make_vdevice(&[1, 2]).unwrap(), 4);
    let mut final_devices = net.get_all_properties().unwrap();
    let fused_properties = final_devices.pop().unwrap();
    assert_eq!(final_devices, initial_devices);
    assert_eq!(fused_properties.name, "mlx5_1+mlx5_2");
    assert_eq!(fused_properties.members, Some(vec![1, 2]));
    assert_eq!(
        fused_properties.speed_mbps,
        initial_devices[1].speed_mbps + initial_devices[2].speed_mbps
    );
    assert_eq!(
        (fused_properties.guid, fused_properties.pci_path),
        (initial_devices[1].guid, initial_devices[1].pci_path.clone())
    );
    for members in [&[][..], &[0, 99], &[-1, 0], &[0, 4], &[3, 3]] {
        assert_rejected(net.make_vdevice(members), "");
    }
    assert_eq!(net.get_device_count().unwrap(), 5);
}

/// A reloaded NCCL treats every listed device as a physical one.
fn fused_devices_are_dropped(context: &HostContext) {
    let fused_device_index = context.net.make_vdevice(&[0, 1]).unwrap();
    if context.fixture.abi_version >= 11 {
        context.net.plugin().init().unwrap().finalize().unwrap();
        context.net.get_properties(fused_device_index).expect("its communicator is still alive");
        context.net.finalize().unwrap();
    }
    let net = context.net.plugin().init().unwrap();
    assert_eq!(net.get_device_count().unwrap(), 4);
    // An NCCL that kept the library open does not call `devices` or `makeVDevice` again.
    assert_eq!(net.get_properties(fused_device_index).unwrap().members, Some(vec![0, 1]));
    assert_eq!(net.make_vdevice(&[2, 3]).unwrap(), fused_device_index);
    assert_eq!(net.get_properties(fused_device_index).unwrap().members, Some(vec![2, 3]));
    assert_eq!(
        net.get_properties(fused_device_index + 1).unwrap_err().status,
        Status::InvalidArgument
    );
}
