//! Only memory that no transport could use is refused, and a remap under a registration is an error.

use std::os::fd::AsFd;

use rustnet_host::{ABI_VERSIONS, Buffer, Status, log};
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Host, TestCase, TestComm, assert_contains};

use crate::{LATEST_ABI_VERSION, Stub, init_wrapped_stub, make_case, make_wrapping_env};

/// A send comm and a receive comm of the wrapped stub.
struct Fixture {
    stub: Stub,
    sender: TestComm,
    receiver: TestComm,
}

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, version, body: fn(&Fixture)| {
        let env = make_wrapping_env().with_mock_gpu();
        make_case(&format!("gpu_memory::v{version}::{name}"), env, move |host: &Host| {
            gpu::init_cuda();
            let (stub, net) = init_wrapped_stub(host, version, &[]);
            let (sender, receiver) = TestComm::connect_pair(&net, 0, 0);
            body(&Fixture { stub, sender, receiver });
        })
    };
    let make_latest_case = |name, body| make_case(name, LATEST_ABI_VERSION, body);
    let mut cases = vec![
        make_latest_case(
            "usable_memory_is_forwarded_to_wrapped_plugin",
            usable_memory_is_forwarded_to_wrapped_plugin,
        ),
        make_latest_case(
            "later_buffer_in_a_registered_page_passes",
            later_buffer_in_a_registered_page_passes,
        ),
        make_latest_case("remap_during_retries_fails", remap_during_retries_fails),
        make_latest_case("cached_mr_of_freed_memory_fails", cached_mr_of_freed_memory_fails),
        make_latest_case("new_mr_at_a_reused_address_warns", new_mr_at_a_reused_address_warns),
        make_latest_case("deregistered_address_may_be_reused", deregistered_address_may_be_reused),
    ];
    cases.extend(
        ABI_VERSIONS
            .map(|version| make_case("stale_memory_is_refused", version, stale_memory_is_refused)),
    );
    cases
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(call_result: rustnet_host::Result<T>, cause: &str) {
    let error = call_result.unwrap_err();
    assert_eq!(error.status, Status::InvalidArgument);
    assert_contains(&error.reason, &[cause]);
}

fn stale_memory_is_refused(Fixture { stub, sender, receiver }: &Fixture) {
    let (net, buffer) = (&sender.net, gpu::alloc_segments(2));
    let dmabuf = gpu::export_dmabuf(buffer);
    let second_half = buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES);
    let regions = [sender, receiver].map(|connection| connection.register_buffer(buffer));
    gpu::remap_range(second_half);
    for (connection, region) in [sender, receiver].into_iter().zip(regions) {
        connection.try_transfer(region.slice(0, SEGMENT_BYTES)).unwrap();
        assert_refused(connection.try_post_request(region, 0), "freed or remapped");
    }
    let group = [(regions[1].slice(0, 8), 0), (regions[1].slice(SEGMENT_BYTES, 8), 1)];
    assert_refused(net.irecv(receiver.comm, &group), "freed or remapped");
    assert_eq!(stub.get_variable("stub_post_count"), 2);

    gpu::unmap_range(second_half);
    assert_refused(net.reg_mr(sender.comm, second_half), "not live GPU memory");
    assert_refused(net.reg_mr(sender.comm, buffer), "only partly mapped");
    let dmabuf_result = net.reg_mr_dmabuf(sender.comm, second_half, dmabuf.as_fd());
    match net.plugin().version() {
        // This stub has no `regMrDmaBuf`, and NCCL must see that.
        7 => assert_eq!(dmabuf_result.unwrap_err().status, Status::Unsupported),
        _ => assert_refused(dmabuf_result, "not live GPU memory"),
    }
    assert_eq!(stub.get_variable("stub_reg_mr_count"), 2);
}

/// rustnet's own transport refuses each of these, but a plain peer might register it.
fn usable_memory_is_forwarded_to_wrapped_plugin(Fixture { stub, sender, .. }: &Fixture) {
    let pageable_buffer = gpu::make_buffer(Buffer::allocate_host(4096).unwrap().address(), 4096);
    let pinned_buffer = gpu::make_buffer(gpu::alloc_pinned_buffer(4096).address(), 4096);
    let pooled_buffer = gpu::alloc_pooled_buffer(4096);
    for buffer in [gpu::alloc_managed_buffer(4096), pooled_buffer, pinned_buffer, pageable_buffer] {
        sender.try_transfer(sender.register_buffer(buffer)).unwrap();
    }
    stub.set_variable("stub_result", 2);
    assert_eq!(
        sender.net.reg_mr(sender.comm, pooled_buffer).unwrap_err().status,
        Status::SystemError
    );
    assert_eq!(log::find_records("without GPUDirect RDMA support").len(), 1);
}

/// NCCL registers whole pages, and reuses the handle for any buffer within them.
fn later_buffer_in_a_registered_page_passes(Fixture { sender, receiver, .. }: &Fixture) {
    const BUFFER_BYTES: usize = 512;
    let page_bytes = rustix::param::page_size();
    let first_buffer = gpu::alloc_buffer(BUFFER_BYTES);
    let page = gpu::make_buffer(first_buffer.address() / page_bytes * page_bytes, page_bytes);
    let regions = [sender, receiver].map(|connection| connection.register_buffer(page));
    let later_buffer = gpu::alloc_buffer(BUFFER_BYTES);
    let offset = later_buffer.address() - page.address();
    let [send_region, recv_region] = regions.map(|region| region.slice(offset, BUFFER_BYTES));
    sender.try_transfer(send_region).unwrap();
    receiver.try_transfer(recv_region).unwrap();
    let unallocated_region = regions[0].slice(offset + BUFFER_BYTES, BUFFER_BYTES);
    assert_refused(sender.try_post_request(unallocated_region, 0), "freed or remapped");
    // No allocation shows any longer that the page has the memory that was registered.
    gpu::free_buffer(first_buffer);
    assert_refused(sender.try_post_request(send_region, 0), "freed or remapped");
}

fn remap_during_retries_fails(Fixture { stub, sender, .. }: &Fixture) {
    let region = sender.register_buffer(gpu::alloc_segments(1));
    stub.set_variable("stub_is_stalled", 1);
    assert_eq!(sender.try_post_request(region, 0).unwrap(), None);
    gpu::remap_range(region.buffer);
    stub.set_variable("stub_is_stalled", 0);
    assert_refused(sender.try_post_request(region, 0), "freed or remapped");
}

/// Registers the memory with `receiver`, replaces it, and transfers it through `sender`.
fn transfer_at_reused_address(
    Fixture { sender, receiver, .. }: &Fixture,
) -> rustnet_host::Result<usize> {
    let buffer = receiver.register_buffer(gpu::alloc_segments(1)).buffer;
    gpu::remap_range(buffer);
    sender.try_transfer(sender.register_buffer(buffer))
}

fn cached_mr_of_freed_memory_fails(fixture: &Fixture) {
    fixture.stub.set_variable("stub_has_mr_cache", 1);
    assert_refused(transfer_at_reused_address(fixture), "freed or remapped");
}

fn new_mr_at_a_reused_address_warns(fixture: &Fixture) {
    transfer_at_reused_address(fixture).unwrap();
    assert_eq!(log::find_records("caches MRs by address").len(), 1);
}

fn deregistered_address_may_be_reused(Fixture { stub, sender, .. }: &Fixture) {
    stub.set_variable("stub_has_mr_cache", 1);
    let buffer = gpu::alloc_segments(1);
    for _ in 0..3 {
        // The cache gives both the same handle.
        let regions = [buffer, buffer.slice(0, 4096)].map(|range| sender.register_buffer(range));
        regions.into_iter().for_each(|region| _ = sender.try_transfer(region).unwrap());
        sender.deregister_all_mrs();
        gpu::remap_range(buffer);
    }
    assert!(log::find_records("freed").is_empty());
}
