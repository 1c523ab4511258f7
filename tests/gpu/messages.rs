//! GPU memory that changes after it was registered, and GPU memory that is staged.

use rustnet_host::{Buffer, RegisteredBuffer};
use rustnet_test::gpu::{self, HandleType, SEGMENT_BYTES};
use rustnet_test::{Env, TestCase, cu, wait_until};

use crate::comm_pair::{self, CommPair, make_healthy_env, make_rdma_env, make_tcp_env};
use crate::{assert_contains, copies, get_address_range};

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, env: Env, body: fn(&CommPair)| {
        comm_pair::make_comm_pair_case(&format!("messages::{name}"), env, body)
    };
    let no_gpudirect_env =
        make_rdma_env(|nic| nic.gpu_fault = Some(mock_verbs::GpuFault::DataCorruption));
    let mut cases = vec![make_case(
        "remapped_memory_is_registered_once_more",
        make_healthy_env(),
        check_single_reregistration,
    )];
    let empty_write_check_env = make_rdma_env(|nic| nic.checks_empty_writes = true);
    cases.push(make_case("empty_write_has_a_valid_rkey", empty_write_check_env, check_sizes));
    for (path_name, env) in [
        ("direct", make_healthy_env()),
        ("staged", no_gpudirect_env.clone()),
        ("tcp", make_tcp_env()),
    ] {
        let make_case = |name, body| make_case(&format!("{path_name}::{name}"), env.clone(), body);
        cases.extend([
            make_case("every_size_transfers_intact", check_sizes),
            make_case("remapped_memory_transfers", check_remap),
            make_case("remap_of_only_mapping_transfers", check_remap_of_only_mapping),
            make_case("remap_without_rdma_flag_transfers", check_remap_without_rdma_flag),
            make_case("unmap_during_transfer_is_detected", check_unmap_during_transfer),
            make_case("unmapped_source_fails", |pair| check_unmapped_memory(pair, 0)),
            make_case("unmapped_destination_fails", |pair| check_unmapped_memory(pair, 1)),
            make_case("freed_part_of_page_fails", check_freed_part_of_page),
            make_case("stream_capture_stays_valid", check_stream_capture),
            make_case("graph_replay_after_remap_transfers", check_graph_replay)
                .ignore_if(!gpu::is_real_gpu(), "needs RUSTNET_TEST_GPU=real"),
        ]);
    }
    for (path_name, env) in [("staged", no_gpudirect_env), ("tcp", make_tcp_env())] {
        cases.push(make_case(
            &format!("{path_name}::flags_are_written_last"),
            env.clone().with_mock_gpu(),
            check_flag_order,
        ));
        let copy_failure_env = env.with_mock_gpu().set("MOCK_CUDA_FAIL", "cuMemcpy2DAsync_v2=719");
        cases.push(make_case(
            &format!("{path_name}::failed_copy_is_reported"),
            copy_failure_env,
            check_failed_copy,
        ));
    }
    cases
}

/// Registers two segments on each comm.
fn register_buffers(pair: &CommPair) -> [RegisteredBuffer; 2] {
    [&pair.sender, &pair.receiver].map(|comm| comm.register_buffer(gpu::alloc_segments(2)))
}

fn check_sizes(pair: &CommPair) {
    let [source, destination] = register_buffers(pair);
    for len in [0, 1, 32, 64, 129, 65_536, SEGMENT_BYTES + 77] {
        pair.transfer_and_verify_message(
            source.slice(SEGMENT_BYTES - len / 2, len),
            destination.slice(256, len),
            len,
        );
    }
}

fn check_remap(pair: &CommPair) {
    let regions @ [source, destination] = register_buffers(pair);
    pair.transfer_and_verify_message(source, destination, 1);
    for (seed, region) in regions.into_iter().enumerate() {
        gpu::remap_range(region.buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
        pair.transfer_and_verify_message(source, destination, 2 + seed);
    }
}

fn check_remap_without_rdma_flag(pair: &CommPair) {
    let regions @ [source, destination] = register_buffers(pair);
    for region in regions {
        gpu::unmap_range(region.buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
        gpu::map_range(region.buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES), false);
    }
    pair.transfer_and_verify_message(source, destination, 1);
}

fn check_remap_of_only_mapping(pair: &CommPair) {
    let regions @ [source, destination] =
        [&pair.sender, &pair.receiver].map(|comm| comm.register_buffer(gpu::alloc_segments(1)));
    pair.transfer_and_verify_message(source, destination, 1);
    regions.into_iter().for_each(|region| gpu::remap_range(region.buffer));
    pair.transfer_and_verify_message(source, destination, 3);
}

fn check_unmap_during_transfer(pair: &CommPair) {
    let [_, destination] = register_buffers(pair);
    pair.receiver.post_request(destination.slice(0, SEGMENT_BYTES), 0);
    gpu::unmap_range(destination.buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
    let error = pair
        .receiver
        .try_post_request(destination.slice(SEGMENT_BYTES, SEGMENT_BYTES), 0)
        .unwrap_err();
    assert_contains(error, "not live GPU memory");
}

fn check_single_reregistration(pair: &CommPair) {
    let [source, destination] = register_buffers(pair);
    let repeat_transfer =
        || (1..=3).for_each(|seed| pair.transfer_and_verify_message(source, destination, seed));
    assert_eq!(pair.record_gpu_registrations(repeat_transfer).len(), 0);
    gpu::remap_range(destination.buffer);
    assert_eq!(pair.record_gpu_registrations(repeat_transfer).len(), 1);
    pair.sender.deregister_all_mrs();
    pair.receiver.deregister_all_mrs();
    assert_eq!(pair.count_live_gpu_mrs(), 0);
}

fn check_unmapped_memory(pair: &CommPair, comm_index: usize) {
    let regions @ [source, destination] = register_buffers(pair);
    gpu::unmap_range(regions[comm_index].buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
    pair.transfer_and_verify_message(
        source.slice(0, SEGMENT_BYTES),
        destination.slice(0, SEGMENT_BYTES),
        1,
    );
    assert_contains(pair.try_send(source, destination).unwrap_err(), "partly mapped");
}

/// NCCL registers whole pages, so an adjacent allocation keeps part of the registration live.
fn check_freed_part_of_page(pair: &CommPair) {
    let [_adjacent_buffer, freed_buffer] = [(); 2].map(|()| gpu::alloc_buffer(256));
    let (source, page) =
        (pair.sender.allocate_region(256, 1), get_address_range(freed_buffer).align_to_pages());
    let destination = pair.receiver.register_buffer(gpu::make_buffer(page.start(), page.len()));
    let destination = destination.slice(freed_buffer.address() - page.start(), 256);
    pair.transfer_and_verify_message(source, destination, 1);
    gpu::free_buffer(freed_buffer);
    assert_contains(pair.try_send(source, destination).unwrap_err(), "not live GPU memory");
}

/// NCCL registers a graph's buffers while the graph is being captured.
fn check_stream_capture(pair: &CommPair) {
    let (buffers, stream, mut graph) =
        ([gpu::alloc_segments(1), gpu::alloc_segments(1)], gpu::create_stream(), 0usize);
    gpu::fill_buffer(buffers[0], 1);
    cu!(cuStreamBeginCapture_v2(stream, 0));
    pair.try_send(
        pair.sender.register_buffer(buffers[0]),
        pair.receiver.register_buffer(buffers[1]),
    )
    .unwrap();
    cu!(cuStreamEndCapture(stream, &raw mut graph));
    gpu::verify_buffer(buffers[1], 1).unwrap();
}

/// The graph fills the buffer that is then sent, as an inference server does before and after it
/// remaps its memory for sleep mode.
fn check_graph_replay(pair: &CommPair) {
    let (buffers, input) =
        ([gpu::alloc_segments(1), gpu::alloc_segments(1)], gpu::alloc_buffer(SEGMENT_BYTES));
    let (stream, mut graph) = (gpu::create_stream(), 0usize);
    cu!(cuStreamBeginCapture_v2(stream, 0));
    cu!(cuMemcpyDtoDAsync_v2(buffers[0].address(), input.address(), SEGMENT_BYTES, stream));
    let (source, destination) =
        (pair.sender.register_buffer(buffers[0]), pair.receiver.register_buffer(buffers[1]));
    cu!(cuStreamEndCapture(stream, &raw mut graph));
    let graph = cu!(cuGraphInstantiateWithFlags(out, graph, 0));
    for seed in 1..=3 {
        gpu::fill_buffer(input, seed);
        cu!(cuGraphLaunch(graph, stream));
        cu!(cuStreamSynchronize(stream));
        pair.try_send(source, destination).unwrap();
        pair.receiver.flush_regions(&[destination]);
        gpu::verify_buffer(destination.buffer, seed).unwrap();
        buffers.into_iter().for_each(gpu::remap_range);
    }
}

/// Receives as for LL128, where a kernel polls the buffer. The memory cannot be exported, so it is
/// copied in this process.
fn receive_polled_message(pair: &CommPair) -> Result<Buffer, rustnet_host::Error> {
    let gpu_buffer =
        gpu::map_range_with_handle_type(gpu::reserve_range(SEGMENT_BYTES), HandleType::None);
    let (source, destination) = (
        pair.sender.allocate_region(4096, 1),
        pair.receiver.register_buffer(gpu_buffer.slice(0, 4096)),
    );
    let receive_request = wait_until("a receive", || {
        pair.net.irecv_polled(pair.receiver.comm, destination, 0).unwrap()
    });
    pair.sender.try_transfer(source)?;
    pair.receiver.wait_for_result(receive_request).map(|_| destination.buffer)
}

fn check_flag_order(pair: &CommPair) {
    let received_buffer = receive_polled_message(pair).unwrap();
    gpu::verify_buffer(received_buffer, 1).unwrap();
    copies::assert_flags_written_last(received_buffer);
}

fn check_failed_copy(pair: &CommPair) {
    assert_contains(receive_polled_message(pair).unwrap_err(), "failed with error 719");
}
