//! Registering GPU memory through the C ABI.

use std::os::fd::AsFd;

use mock_verbs::{DmaBuf, GpuFault};
use rustnet::sys::cuda::{DeviceAttribute, Gpu};
use rustnet_host::{Buffer, MemoryType, log};
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Env, TestCase, fill_buffer, get_artifact_path, skip_case, verify_buffer};

use crate::comm_pair::{self, CommPair, make_healthy_env, make_rdma_env, make_tcp_env};
use crate::{assert_contains, get_address_range};

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, env: Env, body: fn(&CommPair)| {
        comm_pair::make_comm_pair_case(&format!("registration::{name}"), env, body)
    };
    let small_bar1_env = make_rdma_env(|nic| nic.bar1_bytes = Some(7 << 20))
        .with_mock_gpu()
        .with_library("libnvidia-ml.so.1", get_artifact_path("libmock_cuda.so"))
        .set("MOCK_NVML_BAR1", "256,3");
    let small_bar1_flush_env = make_rdma_env(|nic| {
        nic.bar1_bytes = Some(7 << 20);
        nic.needs_flush = true;
    });
    let staging_env = make_rdma_env(|nic| nic.gpu_fault = Some(GpuFault::DataCorruption));
    vec![
        make_case("invalid_memory_is_rejected_on_rdma", make_healthy_env(), check_invalid_memory),
        make_case("invalid_memory_is_rejected_on_tcp", make_tcp_env(), check_invalid_memory),
        make_case("mr_is_shared_until_last_deregistration", make_healthy_env(), check_shared_mr),
        make_case("cache_hit_is_validated", make_healthy_env(), check_cache_hit),
        make_case(
            "memory_without_the_rdma_flag_is_rejected_on_rdma",
            make_healthy_env(),
            check_without_rdma_flag,
        ),
        make_case(
            "memory_without_the_rdma_flag_is_rejected_on_tcp",
            make_tcp_env(),
            check_without_rdma_flag,
        ),
        make_case(
            "memory_without_the_rdma_flag_is_rejected_when_staged",
            staging_env,
            check_without_rdma_flag,
        ),
        make_case("covers_every_segment", make_healthy_env(), check_segments),
        make_case(
            "accepts_small_and_page_rounded_buffers",
            make_healthy_env(),
            check_small_buffers,
        ),
        make_case("prefers_dmabuf", make_healthy_env(), |pair| {
            assert!(is_registered_as_dmabuf(pair))
        }),
        make_case(
            "dmabuf_disabled_uses_peermem",
            make_healthy_env().set("NCCL_DMABUF_ENABLE", 0),
            |pair| {
                assert!(!is_registered_as_dmabuf(pair));
            },
        ),
        make_case(
            "falls_back_to_peermem",
            make_rdma_env(|nic| nic.dma_buf = DmaBuf::ProbeOnly),
            check_peermem_fallback,
        ),
        make_case(
            "full_bar1_is_reported_and_the_buffer_is_staged",
            small_bar1_env,
            check_full_bar1,
        ),
        make_case(
            "flush_covers_a_direct_buffer_grouped_with_a_staged_one",
            small_bar1_flush_env,
            flush_mixed_group,
        ),
    ]
}

fn require_dmabuf() {
    if !Gpu::get_current().unwrap().supports_attribute(DeviceAttribute::DmaBuf) {
        skip_case("this GPU's driver has no dma-buf");
    }
}

fn check_invalid_memory(pair: &CommPair) {
    let (partly_mapped_buffer, freed_buffer) =
        (gpu::alloc_segments(3), gpu::alloc_buffer(SEGMENT_BYTES));
    gpu::unmap_range(partly_mapped_buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
    // SAFETY: the memory type is deliberately wrong, and only the plugin receives the buffer.
    let mislabeled_gpu_buffer = unsafe {
        Buffer::from_raw(
            gpu::alloc_buffer(SEGMENT_BYTES).address(),
            SEGMENT_BYTES,
            MemoryType::Host,
        )
    };
    let make_gpu_buffer =
        |host_buffer: Buffer| gpu::make_buffer(host_buffer.address(), host_buffer.len());
    let invalid_buffers = [
        (freed_buffer, "not live GPU memory"),
        (partly_mapped_buffer, "partly mapped"),
        (gpu::alloc_managed_buffer(SEGMENT_BYTES), "managed memory"),
        (
            make_gpu_buffer(Buffer::allocate_host(SEGMENT_BYTES).unwrap()),
            "host memory passed as GPU memory",
        ),
        (make_gpu_buffer(gpu::alloc_pinned_buffer(SEGMENT_BYTES)), "pinned host memory"),
        (mislabeled_gpu_buffer, "passed as host memory"),
    ];
    gpu::free_buffer(freed_buffer);
    let descriptor = tempfile::tempfile().unwrap();
    for (buffer, reason) in invalid_buffers {
        for comm in [pair.sender.comm, pair.receiver.comm] {
            assert_contains(pair.net.reg_mr(comm, buffer).unwrap_err(), reason);
            assert_contains(
                pair.net.reg_mr_dmabuf(comm, buffer, descriptor.as_fd()).unwrap_err(),
                reason,
            );
        }
    }
    pair.register_and_transfer_buffers(gpu::alloc_buffer(SEGMENT_BYTES), gpu::alloc_segments(1), 1);
}

fn check_shared_mr(pair: &CommPair) {
    let (buffer, mut regions) = (gpu::alloc_buffer(SEGMENT_BYTES), Vec::new());
    let registrations = pair.record_gpu_registrations(|| {
        for subrange in [buffer, buffer, buffer.slice(4096, 100)] {
            regions.push(pair.net.reg_mr(pair.receiver.comm, subrange).unwrap());
        }
    });
    assert_eq!(registrations.len(), 1, "{registrations:?}");
    // Deregistration must succeed after the memory has been freed.
    gpu::free_buffer(buffer);
    for region in regions {
        assert_eq!(pair.count_live_gpu_mrs(), 1);
        pair.net.dereg_mr(pair.receiver.comm, region).unwrap();
    }
    assert_eq!(pair.count_live_gpu_mrs(), 0);
}

fn check_cache_hit(pair: &CommPair) {
    let (source, first_buffer) = (
        pair.sender.register_buffer(gpu::alloc_buffer(SEGMENT_BYTES)),
        gpu::alloc_buffer(SEGMENT_BYTES),
    );
    pair.transfer_and_verify_message(source, pair.receiver.register_buffer(first_buffer), 1);
    gpu::free_buffer(first_buffer);
    assert_contains(
        pair.net.reg_mr(pair.receiver.comm, first_buffer).unwrap_err(),
        "not live GPU memory",
    );

    let second_buffer = gpu::alloc_buffer(SEGMENT_BYTES);
    assert_eq!(second_buffer, first_buffer, "CUDA was expected to reuse the address");
    pair.transfer_and_verify_message(source, pair.receiver.register_buffer(second_buffer), 2);
    assert_eq!(pair.count_live_gpu_mrs(), 3);
}

fn check_without_rdma_flag(pair: &CommPair) {
    for buffer in [
        gpu::map_range(gpu::reserve_range(SEGMENT_BYTES), false),
        gpu::alloc_pooled_buffer(SEGMENT_BYTES),
    ] {
        let error = pair.net.reg_mr(pair.sender.comm, buffer).unwrap_err();
        assert_contains(error, "PYTORCH_CUDA_ALLOC_CONF");
    }
    pair.register_and_transfer_buffers(gpu::alloc_segments(1), gpu::alloc_segments(1), 1);
}

fn check_segments(pair: &CommPair) {
    let buffers = [gpu::alloc_segments(3), gpu::alloc_segments(3)];
    pair.register_and_transfer_buffers(buffers[0], buffers[1], 1);
    for buffer in buffers {
        gpu::remap_range(buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
    }
    pair.register_and_transfer_buffers(buffers[0], buffers[1], 2);
}

/// Also shows that the CPU never reads the buffers, as it would for an inline send.
fn check_small_buffers(pair: &CommPair) {
    let page_bytes = rustix::param::page_size();
    let [source, destination] =
        [(); 2].map(|()| gpu::alloc_buffer(SEGMENT_BYTES).slice(page_bytes + 8, 8));
    pair.register_and_transfer_buffers(source, destination, 1);

    let [source, destination] = [(&pair.sender), (&pair.receiver)].map(|connection| {
        let buffer = gpu::alloc_buffer(64);
        let pages = get_address_range(buffer).align_to_pages();
        connection
            .register_buffer(gpu::make_buffer(pages.start(), pages.len()))
            .slice(buffer.address() - pages.start(), 64)
    });
    for len in [0, 1, 32, 64] {
        pair.transfer_and_verify_message(source.slice(0, len), destination.slice(0, len), len);
    }
}

fn is_registered_as_dmabuf(pair: &CommPair) -> bool {
    require_dmabuf();
    let registrations = pair.record_gpu_registrations(|| {
        pair.register_and_transfer_buffers(gpu::alloc_segments(1), gpu::alloc_segments(1), 1)
    });
    assert!(
        registrations.len() == 2 && registrations[0].is_dma_buf == registrations[1].is_dma_buf,
        "{registrations:?}"
    );
    registrations[0].is_dma_buf
}

fn check_peermem_fallback(pair: &CommPair) {
    require_dmabuf();
    let [source, destination] = [&pair.sender, &pair.receiver].map(|connection| {
        let buffer = gpu::alloc_segments(1);
        pair.net.reg_mr_dmabuf(connection.comm, buffer, gpu::export_dmabuf(buffer).as_fd()).unwrap()
    });
    pair.transfer_and_verify_message(source, destination, 1);
    assert_eq!(pair.count_live_gpu_mrs(), 2, "the buffers were staged");
}

/// An error would make NCCL treat the buffer as unregistered on this side only.
fn check_full_bar1(pair: &CommPair) {
    let [direct_region, staged_region] =
        [(); 2].map(|()| pair.receiver.register_buffer(gpu::alloc_buffer(4 << 20)));
    let source = pair.sender.register_buffer(gpu::alloc_buffer(4 << 20));
    for (seed, target) in [staged_region, direct_region, staged_region].into_iter().enumerate() {
        pair.transfer_and_verify_message(source, target, seed);
    }
    let [warning] = &log::find_records("It is staged")[..] else { panic!("expected one warning") };
    assert_contains(&warning.text, "4194304 bytes");
    assert_contains(&warning.text, "BAR1 window, which has 3 of 256 MiB free");
    assert!(!warning.text.contains("memlock"), "{}", warning.text);
}

/// NCCL groups the receives of several ranks, each with its own memory handle, under one `iflush`.
fn flush_mixed_group(pair: &CommPair) {
    const MESSAGE_BYTES: usize = 4096;
    let [direct_region, staged_region] = [(); 2].map(|()| {
        pair.receiver.register_buffer(gpu::alloc_buffer(4 << 20)).slice(0, MESSAGE_BYTES)
    });
    assert_eq!(pair.count_live_gpu_mrs(), 1, "expected BAR1 to hold only the first buffer");
    let source = pair.sender.allocate_region(MESSAGE_BYTES, 0);
    for (seed, targets) in
        [(1, [direct_region, staged_region]), (2, [staged_region, direct_region])]
    {
        fill_buffer(source.buffer, seed);
        let receive_request = pair.receiver.post_group(&[(targets[0], 0), (targets[1], 1)]);
        for tag in [0, 1] {
            pair.sender.wait_for_request(pair.sender.post_request(source, tag));
        }
        pair.receiver.wait_for_request(receive_request);
        pair.receiver.flush_regions(&targets);
        targets.iter().for_each(|target| verify_buffer(target.buffer, seed).unwrap());
    }
}
