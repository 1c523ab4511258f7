//! The CUDA copies that staging uses when a loopback RDMA write is unavailable.

use std::fs;

use rustnet::sys::cuda::{CopyDirection, CopyError, CopyRequest, CopyWorker, Gpu};
use rustnet_host::Buffer;
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Env, TestCase, assert_never, cu, wait_until};

use crate::{assert_contains, get_address_range, make_cuda_case};

pub fn list_cases() -> Vec<TestCase> {
    let make_mock_env = || Env::default().with_mock_gpu();
    let hanging_env = make_mock_env().set("MOCK_CUDA_FAIL", "cuMemcpyHtoDAsync_v2=hang");
    vec![
        make_cuda_case(
            "copies::copy_writes_only_its_range",
            Env::default().with_gpu(),
            check_exact_ranges,
        ),
        make_cuda_case(
            "copies::unmapped_memory_fails",
            Env::default().with_gpu(),
            check_unmapped_memory,
        ),
        make_cuda_case("copies::ordered_copy_writes_flags_last", make_mock_env(), check_flag_order),
        make_cuda_case("copies::hung_copy_times_out", hanging_env.clone(), check_hung_copy),
        make_cuda_case(
            "copies::thread_count_is_bounded",
            Env::default().with_gpu(),
            check_thread_sharing,
        ),
        make_cuda_case(
            "copies::hung_copy_blocks_no_other_connection",
            hanging_env,
            check_hang_isolation,
        ),
        make_cuda_case(
            "copies::failed_copy_affects_no_other_connection",
            make_mock_env(),
            check_failure_isolation,
        ),
        make_cuda_case(
            "copies::stopped_worker_accesses_no_buffer",
            make_mock_env(),
            stop_with_pending_copies,
        ),
        make_cuda_case(
            "copies::stream_creation_failure_is_reported",
            make_mock_env().set("MOCK_CUDA_FAIL", "cuStreamCreate=2"),
            fail_stream_creation,
        ),
    ]
}

pub fn create_copy_worker() -> CopyWorker {
    CopyWorker::new(Gpu::get_current().unwrap()).unwrap()
}

pub fn start_copy(
    copy_worker: &mut CopyWorker,
    direction: CopyDirection,
    gpu_buffer: Buffer,
    host_buffer: Buffer,
    is_ordered: bool,
) {
    // SAFETY: a host `Buffer` is never unmapped.
    unsafe {
        copy_worker.start_copy(
            CopyRequest {
                direction,
                gpu_range: get_address_range(gpu_buffer),
                host_address: host_buffer.address(),
                is_ordered,
            },
            None,
        )
    };
}

pub fn wait_for_copies(copy_worker: &mut CopyWorker, expected_count: u64) -> Result<(), CopyError> {
    wait_until("the copies", || {
        copy_worker
            .poll_completed()
            .map(|completed_count| (completed_count == expected_count).then_some(()))
            .transpose()
    })
}

fn check_exact_ranges() {
    let gpu_buffer = gpu::alloc_segments(2);
    for (seed, len) in [0, 1, 127, 128, 129, 4096, 512 * 1024 + 77].into_iter().enumerate() {
        for is_ordered in [false, true] {
            // Each copy crosses from one mapping into the next.
            let offset = SEGMENT_BYTES - len / 2;
            let [source, readback_buffer] = [(); 2].map(|()| Buffer::allocate_host(len).unwrap());
            source.fill_pattern(seed);
            gpu::fill_buffer(gpu_buffer, 99);
            let mut expected_bytes = gpu::read_buffer(gpu_buffer).read_bytes();
            expected_bytes[offset..][..len].copy_from_slice(&source.read_bytes());

            let mut copy_worker = create_copy_worker();
            start_copy(
                &mut copy_worker,
                CopyDirection::ToGpu,
                gpu_buffer.slice(offset, len),
                source,
                is_ordered,
            );
            start_copy(
                &mut copy_worker,
                CopyDirection::FromGpu,
                gpu_buffer.slice(offset, len),
                readback_buffer,
                is_ordered,
            );
            wait_for_copies(&mut copy_worker, 2).unwrap();
            assert!(
                gpu::read_buffer(gpu_buffer).read_bytes() == expected_bytes,
                "{len} bytes, ordered: {is_ordered}"
            );
            readback_buffer.verify_pattern(seed).unwrap();
            assert!(copy_worker.stop_copies());
        }
    }
}

fn check_unmapped_memory() {
    let (mut copy_worker, host_buffer) =
        (create_copy_worker(), Buffer::allocate_host(SEGMENT_BYTES).unwrap());
    start_copy(
        &mut copy_worker,
        CopyDirection::ToGpu,
        gpu::reserve_range(SEGMENT_BYTES),
        host_buffer,
        false,
    );
    assert_contains(wait_for_copies(&mut copy_worker, 1).unwrap_err(), "cuMemcpyHtoDAsync");
    assert!(copy_worker.stop_copies());
}

fn check_flag_order() {
    let (mut copy_worker, buffer) = (create_copy_worker(), gpu::alloc_buffer(4096));
    start_copy(
        &mut copy_worker,
        CopyDirection::ToGpu,
        buffer,
        Buffer::allocate_host(4096).unwrap(),
        true,
    );
    wait_for_copies(&mut copy_worker, 1).unwrap();
    assert_flags_written_last(buffer);
}

pub fn assert_flags_written_last(buffer: Buffer) {
    for line_address in (buffer.address()..buffer.address() + buffer.len()).step_by(128) {
        let get_write_seq = |offset| cu!(mockGetLastWrite(out, line_address + offset));
        assert!(
            (0..120).map(get_write_seq).max() < (120..128).map(get_write_seq).min(),
            "at {line_address:#x}"
        );
    }
}

fn check_hung_copy() {
    let (mut copy_worker, host_buffer) = (create_copy_worker(), Buffer::allocate_host(8).unwrap());
    start_copy(&mut copy_worker, CopyDirection::ToGpu, gpu::alloc_buffer(8), host_buffer, false);
    assert_never("an error before the timeout", || copy_worker.poll_completed().err());
    assert_contains(
        wait_for_copies(&mut copy_worker, 1).unwrap_err(),
        "queued behind one of the job's CUDA calls",
    );
    assert!(!copy_worker.stop_copies(), "the copy could still access its buffers");
}

fn count_copy_threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name.trim() == "rustnet-copy").count()
}

/// Each connection reuses one GPU buffer, so a copy out of order returns the wrong pattern.
fn check_thread_sharing() {
    const ROUND_COUNT: usize = 4;
    let mut connections = Vec::from_iter((0..100).map(|connection_index| {
        let (mut copy_worker, device_buffer) = (create_copy_worker(), gpu::alloc_buffer(4096));
        let destinations_and_seeds = Vec::from_iter((0..ROUND_COUNT).map(|round_index| {
            let [source, destination] = [(); 2].map(|()| Buffer::allocate_host(4096).unwrap());
            let seed = connection_index * ROUND_COUNT + round_index;
            source.fill_pattern(seed);
            start_copy(&mut copy_worker, CopyDirection::ToGpu, device_buffer, source, false);
            start_copy(&mut copy_worker, CopyDirection::FromGpu, device_buffer, destination, false);
            (destination, seed)
        }));
        (copy_worker, destinations_and_seeds)
    }));
    for (copy_worker, destinations_and_seeds) in &mut connections {
        wait_for_copies(copy_worker, 2 * ROUND_COUNT as u64).unwrap();
        destinations_and_seeds
            .iter()
            .for_each(|(destination, seed)| destination.verify_pattern(*seed).unwrap());
    }
    assert!((1..=8).contains(&count_copy_threads()), "{} threads", count_copy_threads());
    drop(connections);
    wait_until("the copy threads to exit", || (count_copy_threads() == 0).then_some(()));
}

/// Only copies to the GPU hang.
fn check_hang_isolation() {
    let (device_buffer, host_buffer) = (gpu::alloc_buffer(8), Buffer::allocate_host(8).unwrap());
    let copy_from_gpu = |copy_worker: &mut CopyWorker| {
        let expected_count = copy_worker.poll_completed().unwrap() + 1;
        start_copy(
            copy_worker,
            CopyDirection::FromGpu,
            device_buffer,
            Buffer::allocate_host(8).unwrap(),
            false,
        );
        wait_for_copies(copy_worker, expected_count).unwrap();
    };
    let mut blocked_worker = create_copy_worker();
    (0..20).for_each(|_| {
        start_copy(&mut blocked_worker, CopyDirection::ToGpu, device_buffer, host_buffer, false)
    });
    let mut other_workers = Vec::from_iter((0..20).map(|_| create_copy_worker()));
    other_workers.iter_mut().for_each(copy_from_gpu);
    assert!(other_workers.iter_mut().all(CopyWorker::stop_copies));
    assert!(!blocked_worker.stop_copies());
    // The blocked thread outlives its connection, and must not count as available.
    drop((blocked_worker, other_workers));
    copy_from_gpu(&mut create_copy_worker());
}

fn check_failure_isolation() {
    let [mut failing_worker, mut healthy_worker] = [(); 2].map(|()| create_copy_worker());
    let (device_buffer, host_buffer) = (gpu::alloc_buffer(8), Buffer::allocate_host(8).unwrap());
    start_copy(
        &mut failing_worker,
        CopyDirection::ToGpu,
        gpu::reserve_range(SEGMENT_BYTES).slice(0, 8),
        host_buffer,
        false,
    );
    wait_for_copies(&mut failing_worker, 1).unwrap_err();
    (0..20).for_each(|_| {
        start_copy(&mut healthy_worker, CopyDirection::ToGpu, device_buffer, host_buffer, false)
    });
    wait_for_copies(&mut healthy_worker, 20).unwrap();
}

fn stop_with_pending_copies() {
    let (device_buffer, mut other_worker) =
        (gpu::alloc_buffer(SEGMENT_BYTES), create_copy_worker());
    let [destination, other_destination] =
        [(); 2].map(|()| Buffer::allocate_host(SEGMENT_BYTES).unwrap());
    for round_index in 1..=10 {
        let mut stopped_worker = create_copy_worker();
        for _ in 0..200 {
            start_copy(
                &mut stopped_worker,
                CopyDirection::FromGpu,
                device_buffer,
                destination,
                false,
            );
        }
        wait_until("the first copy", || {
            (stopped_worker.poll_completed().unwrap() > 0).then_some(())
        });
        assert!(stopped_worker.stop_copies());
        destination.fill_pattern(round_index);
        start_copy(
            &mut other_worker,
            CopyDirection::FromGpu,
            device_buffer,
            other_destination,
            false,
        );
        wait_for_copies(&mut other_worker, round_index as u64).unwrap();
        destination.verify_pattern(round_index).unwrap();
    }
}

fn fail_stream_creation() {
    let copy_result = CopyWorker::new(Gpu::get_current().unwrap()).and_then(|mut copy_worker| {
        start_copy(
            &mut copy_worker,
            CopyDirection::ToGpu,
            gpu::alloc_buffer(8),
            Buffer::allocate_host(8).unwrap(),
            false,
        );
        wait_for_copies(&mut copy_worker, 1)
    });
    assert_contains(copy_result.unwrap_err(), "cuStreamCreate");
}
