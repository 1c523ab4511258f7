//! GPUDirect: on the mock driver, or on a GPU with `RUSTNET_TEST_GPU=real`.

use libc::{EBADF, EFAULT, ENOMEM, EOPNOTSUPP};
use mock_verbs::{DmaBuf, GpuFault};
use rustnet_bindings::verbs::*;
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{TestCase, wait_until};

use crate::verbs::{FULL_ACCESS, Nic, RegisteredMemory};
use crate::{Fixture, MESSAGE_BYTES, create_env, make_cases};

pub fn list_cases() -> Vec<TestCase> {
    make_cases![create_env("host").with_gpu();
        gpu_transfer_succeeds_at_any_alignment,
        unsupported_gpu_registration_fails,
        page_rounded_gpu_registration_succeeds,
        remapped_gpu_memory_is_not_written,
        gpu_write_is_invisible_until_flush,
        torn_gpu_write_places_flag_before_data,
        gpu_fault_corrupts_or_fails_transfer,
    ]
}

/// Allocates `segment_count` segments of GPU memory, fills them from `seed`, and registers them as
/// a dma-buf.
pub fn allocate_gpu_memory(nic: Nic, segment_count: usize, seed: usize) -> RegisteredMemory {
    gpu::init_cuda();
    let buffer = gpu::alloc_segments(segment_count);
    gpu::fill_buffer(buffer, seed);
    nic.register_dma_buf(buffer, Some(&gpu::export_dmabuf(buffer))).unwrap()
}

fn gpu_transfer_succeeds_at_any_alignment(fixture: &Fixture) {
    let (qp_a, _) = fixture.connect_qps();
    let (source, target) =
        (allocate_gpu_memory(fixture.nic_a, 6, 2), allocate_gpu_memory(fixture.nic_b, 6, 1));
    let (source_bytes, mut expected_bytes) = (
        gpu::read_buffer(source.buffer).read_bytes(),
        gpu::read_buffer(target.buffer).read_bytes(),
    );
    for (offset, length_bytes) in [
        (1, 1),
        (125, 3),
        (250, 9),
        (512, 128),
        (1000, 500),
        (SEGMENT_BYTES - 77, 4 * SEGMENT_BYTES + 99),
    ] {
        assert_eq!(
            qp_a.write_remote(
                source.slice(offset, length_bytes),
                target.slice(offset, length_bytes)
            ),
            IBV_WC_SUCCESS
        );
        expected_bytes[offset..][..length_bytes]
            .copy_from_slice(&source_bytes[offset..][..length_bytes]);
    }
    assert!(gpu::read_buffer(target.buffer).read_bytes() == expected_bytes);
    let readback_buffer = fixture.nic_a.allocate_memory(expected_bytes.len(), 3);
    assert_eq!(qp_a.read_remote(readback_buffer, target), IBV_WC_SUCCESS);
    assert!(readback_buffer.buffer.read_bytes() == expected_bytes);
}

fn page_rounded_gpu_registration_succeeds(fixture: &Fixture) {
    gpu::init_cuda();
    let (small_buffer, page_bytes) =
        ([gpu::alloc_buffer(100), gpu::alloc_buffer(100)][1], rustix::param::page_size());
    let rounded_buffer =
        gpu::make_buffer(small_buffer.address() / page_bytes * page_bytes, page_bytes);
    let target = RegisteredMemory {
        buffer: small_buffer,
        ..fixture.nic_b.register_buffer(rounded_buffer, FULL_ACCESS).unwrap()
    };
    assert_eq!(
        fixture.connect_qps().0.write_remote(fixture.nic_a.allocate_memory(100, 2), target),
        IBV_WC_SUCCESS
    );
    gpu::verify_buffer(small_buffer, 2).unwrap();
}

fn unsupported_gpu_registration_fails(fixture: &Fixture) {
    gpu::init_cuda();
    let (buffer, sparse_buffer) = (gpu::alloc_buffer(SEGMENT_BYTES), gpu::alloc_segments(3));
    gpu::unmap_range(sparse_buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
    for invalid_buffer in [
        sparse_buffer,
        gpu::alloc_managed_buffer(64),
        gpu::map_range(gpu::reserve_range(SEGMENT_BYTES), false),
    ] {
        assert_eq!(fixture.nic_a.register_buffer(invalid_buffer, FULL_ACCESS).err(), Some(EFAULT));
    }
    fixture.host.modify_device("a", |device| device.bar1_bytes = Some(SEGMENT_BYTES as u64));
    assert_eq!(
        [(); 2].map(|()| fixture.nic_a.register_buffer(buffer, FULL_ACCESS).err()),
        [None, Some(ENOMEM)]
    );
    fixture.host.modify_device("b", |device| {
        (device.has_peer_memory, device.dma_buf) = (false, DmaBuf::ProbeOnly)
    });
    assert_eq!(fixture.nic_b.register_buffer(buffer, FULL_ACCESS).err(), Some(EFAULT));
    assert_eq!(fixture.nic_b.register_dma_buf(buffer, None).err(), Some(EBADF));
    assert_eq!(
        fixture.nic_b.register_dma_buf(buffer, Some(&gpu::export_dmabuf(buffer))).err(),
        Some(EOPNOTSUPP)
    );
}

fn remapped_gpu_memory_is_not_written(fixture: &Fixture) {
    let target = allocate_gpu_memory(fixture.nic_b, 2, 1);
    let (unchanged_segment, remapped_segment) =
        (target.buffer.slice(0, SEGMENT_BYTES), target.buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
    gpu::remap_range(remapped_segment);
    gpu::fill_buffer(remapped_segment, 3);
    assert_eq!(
        fixture
            .connect_qps()
            .0
            .write_remote(fixture.nic_a.allocate_memory(2 * SEGMENT_BYTES, 2), target),
        IBV_WC_SUCCESS
    );
    gpu::verify_buffer(unchanged_segment, 2).unwrap();
    gpu::verify_buffer(remapped_segment, 3).unwrap();
}

fn gpu_write_is_invisible_until_flush(fixture: &Fixture) {
    fixture.host.modify_device("b", |device| device.needs_flush = true);
    let ((qp_a, qp_b), target) =
        (fixture.connect_qps(), allocate_gpu_memory(fixture.nic_b, 1, 1).slice(0, MESSAGE_BYTES));
    assert_eq!(
        qp_a.write_remote(fixture.nic_a.allocate_memory(MESSAGE_BYTES, 2), target),
        IBV_WC_SUCCESS
    );
    let mr_on_nic_a = fixture.nic_a.register_buffer(target.buffer, FULL_ACCESS).unwrap();
    assert_eq!(
        qp_b.read_remote(fixture.nic_b.allocate_memory(1, 0), mr_on_nic_a.slice(0, 1)),
        IBV_WC_SUCCESS
    );
    gpu::verify_buffer(target.buffer, 1).expect("a read through another NIC flushes nothing");
    assert_eq!(
        qp_a.read_remote(fixture.nic_a.allocate_memory(1, 0), target.slice(0, 1)),
        IBV_WC_SUCCESS
    );
    gpu::verify_buffer(target.buffer, 2).unwrap();
}

fn torn_gpu_write_places_flag_before_data(fixture: &Fixture) {
    fixture.host.modify_device("b", |device| device.tears_lines = true);
    let (qp_a, _) = fixture.connect_qps();
    let (source, target) = (
        fixture.nic_a.allocate_memory(128, 0),
        allocate_gpu_memory(fixture.nic_b, 1, 1).slice(0, 128),
    );
    let mut byte = 0u8;
    assert_eq!(qp_a.write_remote(source, target), IBV_WC_SUCCESS);
    wait_until("a torn line is observed", || {
        byte = byte.wrapping_add(1);
        source.buffer.write_bytes(&[byte; 128]);
        qp_a.post_signaled(IBV_WR_RDMA_WRITE, source, target);
        let line = wait_until("the flag is placed", || {
            Some(gpu::read_buffer(target.buffer).read_bytes()).filter(|line| line[127] == byte)
        });
        assert_eq!(qp_a.wait_for_completion(), IBV_WC_SUCCESS);
        (line[0] != byte).then_some(())
    });
}

fn gpu_fault_corrupts_or_fails_transfer(fixture: &Fixture) {
    let ((qp_a, _), target) =
        (fixture.connect_qps(), allocate_gpu_memory(fixture.nic_b, 1, 1).slice(0, 64));
    let (source, readback_buffer) =
        (fixture.nic_a.allocate_memory(64, 2), fixture.nic_a.allocate_memory(64, 3));
    fixture.host.modify_device("b", |device| device.gpu_fault = Some(GpuFault::DataCorruption));
    assert_eq!(
        [qp_a.write_remote(source, target), qp_a.read_remote(readback_buffer, target)],
        [IBV_WC_SUCCESS; 2]
    );
    assert!(
        gpu::verify_buffer(target.buffer, 2).is_err()
            && readback_buffer.buffer.verify_pattern(2).is_err()
    );
    fixture.host.modify_device("b", |device| device.gpu_fault = Some(GpuFault::ProtectionError));
    assert_eq!(
        [fixture.try_write(qp_a, 64), qp_a.write_remote(source, target)],
        [IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR]
    );
}
