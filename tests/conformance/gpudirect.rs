//! How GPU memory is registered and flushed.

use std::os::fd::AsFd;

use mock_verbs::{Device, DmaBuf};
use rustnet_bindings::nccl::{NCCL_PTR_CUDA, NCCL_PTR_DMABUF};
use rustnet_host::{MemoryType, log};
use rustnet_test::{TestCase, fill_buffer, gpu, make_infiniband_hca, verify_buffer};

use crate::fixture::{Fixture, HostConfig, HostContext, KIB, MIB, Path};
use crate::settings::transfer_sample;
use crate::traffic::{SENTINEL_SEED, make_sample_schedule, run_schedule};
use crate::write_ordering::count_torn_messages;

pub fn list_cases() -> Vec<TestCase> {
    let make_fixture = |dma_buf, has_peer_memory| {
        Fixture::with_adjusted_nic(make_infiniband_hca, |_, nic| {
            (nic.dma_buf, nic.has_peer_memory) = (dma_buf, has_peer_memory)
        })
        .with_gpu()
    };
    let make_dmabuf_and_peermem_fixture = || make_fixture(DmaBuf::Supported, true);
    let make_flush_fixture = || {
        Fixture::with_adjusted_nic(make_infiniband_hca, |_, nic| nic.needs_flush = true).with_gpu()
    };
    let torn_write_fixture =
        Fixture::with_adjusted_nic(make_infiniband_hca, |_, nic| nic.tears_lines = true).with_gpu();
    let mut host_to_gpu_fixture = make_dmabuf_and_peermem_fixture();
    host_to_gpu_fixture.host_configs[0] = Fixture::new_infiniband().host_configs[0].clone();
    let mut cases = vec![
        make_dmabuf_and_peermem_fixture()
            .make_two_host_case("dmabuf_is_preferred", expect_registration(true)),
        make_fixture(DmaBuf::Supported, false)
            .make_two_host_case("dmabuf_succeeds_without_peermem", expect_registration(true)),
        make_fixture(DmaBuf::Unsupported, true)
            .make_two_host_case("peermem_succeeds_without_dmabuf", expect_registration(false)),
        make_fixture(DmaBuf::ProbeOnly, true)
            .make_two_host_case("dmabuf_failure_falls_back_to_peermem", expect_registration(false)),
        make_dmabuf_and_peermem_fixture()
            .set("NCCL_DMABUF_ENABLE", 0)
            .make_two_host_case("dmabuf_disabled_uses_peermem", expect_registration(false)),
        make_fixture(DmaBuf::Unsupported, false).make_single_host_case(
            "no_dmabuf_or_peermem_disables_gpudirect",
            |context| {
                assert!(!context.net.get_properties(0).unwrap().offers_gpudirect());
            },
        ),
        host_to_gpu_fixture
            .make_two_host_case("host_memory_transfers_to_gpu_memory", transfer_sample),
        make_flush_fixture()
            .make_two_host_case("flush_makes_bytes_visible", flush_makes_bytes_visible),
        make_dmabuf_and_peermem_fixture().set("NCCL_GDR_FLUSH_DISABLE", 1).make_two_host_case(
            "flush_disabled_posts_no_reads",
            |context| {
                let connection = context.connect_comm();
                let initial_read_count = context.get_nic_counters().read_count;
                run_schedule(&connection, &make_sample_schedule());
                assert_eq!(context.get_nic_counters().read_count, initial_read_count);
                context.close_after_barrier(connection);
            },
        ),
        torn_write_fixture.make_two_host_case("torn_writes_are_detected", |context| {
            assert_eq!(count_torn_messages(context) > 0, !context.is_sender);
        }),
    ];
    for version in rustnet_host::ABI_VERSIONS {
        cases.push(
            make_dmabuf_and_peermem_fixture()
                .with_version(version)
                .make_two_host_case("nccl_dmabuf_registers", nccl_dmabuf_registers),
        );
    }
    let host_configs =
        [HostConfig::with_nics([make_infiniband_hca(0, 0)]).with_gpu(), HostConfig::new_tcp()];
    let gpu_to_tcp_fixture = Fixture::new("gpu_to_tcp", Path::Tcp, host_configs);
    cases.push(
        gpu_to_tcp_fixture
            .make_two_host_case("every_buffer_gets_a_handle", every_buffer_gets_a_handle),
    );
    cases.push(gpu_to_tcp_fixture.make_two_host_case("staging_reads_out_of_the_gpu", |context| {
        let connection = context.connect_comm();
        let count_reads =
            || if context.is_sender { context.get_nic_counters().read_count } else { 0 };
        let initial_read_count = count_reads();
        connection.transfer_and_verify_message(connection.allocate_region(KIB, SENTINEL_SEED), 1);
        assert_eq!(
            count_reads() - initial_read_count,
            u64::from(context.is_sender),
            "staging must use an RDMA read, since a write is acknowledged before placement"
        );
        context.close_after_barrier(connection);
    }));
    let early_ack_nic = Device { gpu_placement_delay_ms: u32::MAX, ..make_infiniband_hca(1, 0) };
    let host_configs = [HostConfig::new_tcp(), HostConfig::with_nics([early_ack_nic]).with_gpu()];
    let tcp_to_gpu_fixture = Fixture::new("tcp_to_gpu", Path::Tcp, host_configs);
    cases.push(
        tcp_to_gpu_fixture
            .make_two_host_case("staged_receive_is_placed_when_done", staged_receive_is_placed),
    );
    let dmabuf_failure_fixture = make_fixture(DmaBuf::ProbeOnly, true);
    cases.push(
        dmabuf_failure_fixture
            .make_two_host_case("nccl_dmabuf_falls_back_to_peermem", nccl_dmabuf_registers),
    );
    cases
}

fn expect_registration(uses_dmabuf: bool) -> impl Fn(&HostContext) + Clone {
    move |context| {
        let ptr_support = context.net.get_properties(0).unwrap().ptr_support;
        assert_eq!(ptr_support & NCCL_PTR_CUDA, NCCL_PTR_CUDA);
        assert!(!uses_dmabuf || ptr_support & NCCL_PTR_DMABUF != 0);
        let connection = context.connect_comm();
        let initial_counters = context.get_nic_counters();
        context.wait_at_barrier("counters read");
        connection
            .transfer_and_verify_message(connection.allocate_region(100 * KIB, SENTINEL_SEED), 1);
        let regions = context.get_nic_report().regions;
        let gpu_regions = Vec::from_iter(regions.iter().filter(|region| region.is_gpu));
        assert!(
            matches!(gpu_regions[..], [region] if region.is_dma_buf == uses_dmabuf),
            "{gpu_regions:?}"
        );
        let sum_gpu_bytes =
            |counters: mock_verbs::Counters| counters.gpu_bytes_sent + counters.gpu_bytes_received;
        assert!(
            sum_gpu_bytes(context.get_nic_counters()) - sum_gpu_bytes(initial_counters)
                >= 100 * KIB as u64
        );
        context.close_after_barrier(connection);
    }
}

/// The descriptor is closed when `regMrDmaBuf` returns. The dma-buf's length is rounded to a page,
/// and the `size` argument is not.
fn nccl_dmabuf_registers(context: &HostContext) {
    let connection = context.connect_comm();
    let buffer = gpu::alloc_segments(2).slice(0, gpu::SEGMENT_BYTES + 1001);
    let region = context
        .net
        .reg_mr_dmabuf(connection.comm, buffer, gpu::export_dmabuf(buffer).as_fd())
        .unwrap();
    connection.transfer_and_verify_message(region.slice(gpu::SEGMENT_BYTES - 5003, 6004), 1);
    context.wait_at_barrier("transferred");
    context.net.dereg_mr(connection.comm, region).unwrap();
    assert!(context.get_nic_report().regions.iter().all(|region| !region.is_gpu));
    connection.close_comm();
}

/// NCCL treats a null memory handle as "not registered", and would then send in chunks to a peer
/// that expects one message. So the handle must not depend on whether the peer has GPUDirect.
fn every_buffer_gets_a_handle(context: &HostContext) {
    let connection = context.connect_comm();
    let first_region = connection.allocate_region(4 * MIB, SENTINEL_SEED);
    let second_region = connection.allocate_region(4 * MIB, SENTINEL_SEED);
    assert!(first_region.handle != 0 && second_region.handle != 0);
    assert!(!log::get_records().iter().any(|record| record.is_warning()));
    connection.transfer_and_verify_message(first_region, 1);
    connection.transfer_and_verify_message(second_region.slice(MIB, MIB), 2);
    connection.deregister_all_mrs();
    assert!(
        !context.is_sender || context.get_nic_report().regions.iter().all(|region| !region.is_gpu)
    );
    context.close_after_barrier(connection);
}

/// From Hopper on, NCCL passes a received buffer to its kernel without calling `iflush`.
fn staged_receive_is_placed(context: &HostContext) {
    let connection = context.connect_comm();
    let region = connection.allocate_region(100 * KIB, SENTINEL_SEED);
    if context.is_sender {
        fill_buffer(region.buffer, 1);
    }
    connection.try_transfer(region).unwrap();
    verify_buffer(region.buffer, 1).unwrap();
    let is_staged_by_nic =
        context.is_sender || context.get_nic_counters().gpu_bytes_received >= 100 * KIB as u64;
    assert!(is_staged_by_nic, "the staging copy used CUDA instead of the NIC");
    context.close_after_barrier(connection);
}

fn flush_makes_bytes_visible(context: &HostContext) {
    let connection = context.connect_comm();
    assert_eq!(connection.memory_type, MemoryType::Cuda);
    let region = connection.allocate_region(10 * KIB, SENTINEL_SEED);
    if context.is_sender {
        fill_buffer(region.buffer, 1);
    }
    connection.try_transfer(region).unwrap();
    if !context.is_sender {
        verify_buffer(region.buffer, 1).expect_err("this NIC delays writes until a flush");
        assert_eq!(context.net.iflush(connection.comm, &[region.slice(0, 0)]).unwrap(), None);
        connection.flush_regions(&[region.slice(0, 0), region, region.slice(0, 0)]);
        verify_buffer(region.buffer, 1).unwrap();
    }
    context.close_after_barrier(connection);
}
