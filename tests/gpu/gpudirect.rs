//! GPUDirect is offered unless the GPU or the driver lacks it, or the self-test finds a fault.

use std::fs;

use mock_verbs::{DmaBuf, GpuFault};
use rustnet_host::{Buffer, log};
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Host, TestCase, cu};

use crate::assert_contains;
use crate::comm_pair::{self, CommPair, make_healthy_env, make_rdma_env};

pub const GPUDIRECT_OFF_WARNING: &str = "no GPUDirect on";

pub fn list_cases() -> Vec<TestCase> {
    let format_case_name = |name: &str| format!("gpudirect::{name}");
    let make_offered_case = |test_name, env| {
        comm_pair::make_comm_pair_case(&format_case_name(test_name), env, assert_offered)
    };
    let make_disabled_case = |test_name, env, expected_substrings| {
        comm_pair::make_comm_pair_case(&format_case_name(test_name), env, move |pair| {
            assert_gpudirect_disabled(pair, expected_substrings)
        })
    };
    let make_unverified_case = |test_name, env, reason| {
        comm_pair::make_comm_pair_case(&format_case_name(test_name), env, move |pair| {
            assert_used_unverified(pair, reason)
        })
    };
    let make_faulty_env = |fault| make_rdma_env(move |nic| nic.gpu_fault = Some(fault));
    let make_no_driver_env =
        || make_rdma_env(|nic| (nic.dma_buf, nic.has_peer_memory) = (DmaBuf::Unsupported, false));
    let make_geforce_env =
        || make_healthy_env().with_mock_gpu().set("MOCK_CUDA_UNSUPPORTED", "110,116,124");
    let make_cuda_failure_env =
        |call_name| make_healthy_env().with_mock_gpu().set("MOCK_CUDA_FAIL", call_name);
    vec![
        make_offered_case("is_offered_after_self_test", make_healthy_env()),
        make_offered_case(
            "is_offered_with_peermem_only",
            make_rdma_env(|nic| nic.dma_buf = DmaBuf::Unsupported),
        ),
        make_offered_case(
            "is_offered_where_writes_need_a_flush",
            make_rdma_env(|nic| nic.needs_flush = true),
        ),
        make_offered_case(
            "is_offered_without_virtual_memory",
            make_healthy_env().with_mock_gpu().set("MOCK_CUDA_UNSUPPORTED", 110),
        ),
        make_disabled_case(
            "geforce_disables_gpudirect",
            make_geforce_env(),
            &["does not support it", "GeForce"],
        ),
        make_disabled_case(
            "missing_module_disables_gpudirect",
            make_no_driver_env(),
            &["modprobe nvidia-peermem"],
        ),
        make_disabled_case(
            "protection_error_disables_gpudirect",
            make_faulty_env(GpuFault::ProtectionError),
            &["protection", "ACS"],
        ),
        make_disabled_case(
            "data_mismatch_disables_gpudirect",
            make_faulty_env(GpuFault::DataCorruption),
            &["read from GPU 0", "bytes differ", "ACS"],
        ),
        make_unverified_case(
            "stays_enabled_when_untested",
            make_cuda_failure_env("cuMemCreate=2"),
            "out of memory",
        ),
        make_unverified_case(
            "stays_enabled_after_timeout",
            make_cuda_failure_env("cuMemCreate=hang"),
            "timed out after 10s",
        ),
        // The copy that verifies the write returns success and copies nothing.
        comm_pair::make_comm_pair_case(
            &format_case_name("lost_write_disables_gpudirect"),
            make_cuda_failure_env("cuMemcpyDtoHAsync_v2=0"),
            |pair| {
                assert_eq!(list_gpudirect_flags(&pair.net), [false, false]);
                assert_contains(
                    &log::find_records(GPUDIRECT_OFF_WARNING)[0].text,
                    "write into GPU 0",
                );
            },
        ),
        TestCase::new(format_case_name("broken_module_disables_gpudirect"))
            .with_host(make_no_driver_env(), check_broken_module),
        comm_pair::make_comm_pair_case(
            &format_case_name("gdr_level_loc_suppresses_warning"),
            make_geforce_env().set("NCCL_NET_GDR_LEVEL", "LOC"),
            |_| {
                assert!(log::find_records(GPUDIRECT_OFF_WARNING).is_empty());
            },
        ),
        comm_pair::make_comm_pair_case(
            &format_case_name("leaves_no_gpu_memory_allocated"),
            make_healthy_env().with_mock_gpu(),
            |_| {
                let mut total_bytes = 0usize;
                assert_eq!(cu!(cuMemGetInfo_v2(out, &raw mut total_bytes)), total_bytes);
            },
        ),
        TestCase::new(format_case_name("init_creates_no_cuda_context"))
            .with_host(make_healthy_env(), check_no_context),
    ]
}

/// GPUDirect is offered and used although the self-test was inconclusive for `reason`.
pub fn assert_used_unverified(pair: &CommPair, reason: &str) {
    assert_eq!(list_gpudirect_flags(&pair.net), [true, true]);
    pair.transfer_without_flush(
        gpu::alloc_buffer(SEGMENT_BYTES),
        gpu::alloc_buffer(SEGMENT_BYTES),
        1,
    );
    let received_bytes =
        pair.host.open_mock_nics().collect_report().devices["mlx5_1"].gpu_bytes_received;
    assert!(received_bytes >= SEGMENT_BYTES as u64, "the message did not use GPUDirect");
    assert!(log::find_records(GPUDIRECT_OFF_WARNING).is_empty());
    assert_contains(&log::find_records("is not verified")[0].text, reason);
}

pub fn list_gpudirect_flags(net: &rustnet_host::NetContext) -> Vec<bool> {
    net.get_all_properties().unwrap().iter().map(|device| device.offers_gpudirect()).collect()
}

fn assert_offered(pair: &CommPair) {
    assert_eq!(list_gpudirect_flags(&pair.net), [true, true]);
    for (name, counters) in pair.host.open_mock_nics().collect_report().devices {
        assert!(
            counters.gpu_bytes_received > 1 && counters.gpu_bytes_sent > 1,
            "{name} was not tested"
        );
    }
    assert_eq!(pair.count_live_gpu_mrs(), 0);
    pair.register_and_transfer_buffers(
        gpu::alloc_buffer(SEGMENT_BYTES),
        gpu::alloc_buffer(SEGMENT_BYTES),
        1,
    );
    assert_eq!(pair.count_live_gpu_mrs(), 2);
    assert!(log::find_records(GPUDIRECT_OFF_WARNING).is_empty());
}

pub fn assert_gpudirect_disabled(pair: &CommPair, expected_substrings: &[&str]) {
    assert_eq!(list_gpudirect_flags(&pair.net), [false, false]);
    pair.register_and_transfer_buffers(
        Buffer::allocate_host(SEGMENT_BYTES).unwrap(),
        Buffer::allocate_host(SEGMENT_BYTES).unwrap(),
        1,
    );
    // NCCL can still pass GPU memory, based on another transport's properties.
    pair.register_and_transfer_buffers(
        gpu::alloc_buffer(SEGMENT_BYTES),
        gpu::alloc_buffer(SEGMENT_BYTES),
        2,
    );
    let report = pair.host.open_mock_nics().collect_report();
    assert!(
        report.devices["mlx5_1"].bytes_received >= 2 * SEGMENT_BYTES as u64,
        "RDMA was not used"
    );
    assert_eq!(pair.count_live_gpu_mrs(), 0);

    let warnings = log::find_records(GPUDIRECT_OFF_WARNING);
    assert_eq!(warnings.len(), 1);
    expected_substrings.iter().for_each(|text| assert_contains(&warnings[0].text, text));
}

fn check_broken_module(host: &Host) {
    let module_dir = host.scratch_dir().join("module/nvidia_peermem");
    fs::create_dir_all(&module_dir).unwrap();
    fs::write(module_dir.join("version"), "550.90.07").unwrap();
    assert_gpudirect_disabled(
        &CommPair::open_comms(host),
        &["Bad address", "built for another RDMA driver"],
    );
}

fn check_no_context(host: &Host) {
    cu!(cuInit(0));
    assert_eq!(list_gpudirect_flags(&host.open_plugin(None).init().unwrap()), [false, false]);
    let (mut flags, mut is_active) = (0u32, 0i32);
    cu!(cuDevicePrimaryCtxGetState(0, &raw mut flags, &raw mut is_active));
    assert_eq!(is_active, 0);
}
