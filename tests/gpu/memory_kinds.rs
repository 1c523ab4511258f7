//! The validation result for each kind of memory. On a real GPU these cases also validate the mock.

use std::fs;

use rustnet::gpu_memory::{validate_gpu_range, validate_host_range};
use rustnet::sys::cuda::{self, DmaBufMapping, Gpu, ScratchBuffer, export_dmabuf};
use rustnet_host::Buffer;
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Env, TestCase, cu, skip_case};

use crate::{assert_contains, get_address_range, make_cuda_case};

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name, body: fn()| {
        make_cuda_case(&format!("kinds::{name}"), Env::default().with_gpu(), body)
    };
    let two_gpu_env =
        Env::default().with_mock_gpu().set("MOCK_CUDA_GPUS", "0000:f0:00.0,0000:f1:00.0");
    vec![
        make_case("live_gpu_memory_passes", check_live_memory),
        make_case("freed_memory_is_rejected", check_freed_memory),
        make_case("managed_and_pinned_memory_are_rejected", check_managed_and_pinned_memory),
        make_case("memory_without_rdma_can_only_be_copied", check_without_rdma_flag),
        make_case("reused_address_is_another_allocation", check_reused_address),
        make_case("every_segment_is_validated", check_segments),
        make_case("rounding_to_pages_is_tolerated", check_page_rounding),
        make_case("gpu_memory_is_not_host_memory", check_gpu_memory_as_host),
        make_case("host_memory_mapped_by_cuda_is_host_memory", check_mapped_host_memory),
        make_case("no_context_needs_to_be_current", check_thread_without_context),
        make_case("dmabuf_export_rounds_to_pages", check_dmabuf_export),
        make_case("stream_capture_stays_valid", check_stream_capture),
        make_cuda_case(
            "kinds::range_on_two_gpus_is_rejected",
            two_gpu_env,
            check_range_spanning_gpus,
        ),
        TestCase::new("kinds::cuda_is_never_loaded_for_a_job")
            .with_host(Env::default().with_gpu(), |_| check_cuda_not_loaded()),
    ]
}

#[track_caller]
fn assert_rejected(buffer: Buffer, reason: &str) {
    println!("{:?}", cuda::query_pointer(buffer.address()));
    assert_contains(validate_gpu_range(get_address_range(buffer)).unwrap_err(), reason);
}

fn check_live_memory() {
    for buffer in
        [gpu::alloc_buffer(1), gpu::alloc_buffer(5 * SEGMENT_BYTES + 3), gpu::alloc_segments(1)]
    {
        let range = validate_gpu_range(get_address_range(buffer)).unwrap();
        range.ensure_rdma_capable().unwrap();
        assert_eq!(Some(range.gpu()), Gpu::get_current());
        assert!(range.is_still_mapped(get_address_range(buffer)));
        assert!(!range.is_still_mapped(get_address_range(gpu::make_buffer(
            buffer.address(),
            buffer.len() + 1
        ))));
    }
}

fn check_freed_memory() {
    let reserved_buffer = gpu::reserve_range(SEGMENT_BYTES);
    assert_rejected(reserved_buffer, "not live GPU memory");
    assert_rejected(
        gpu::make_buffer(Buffer::allocate_host(SEGMENT_BYTES).unwrap().address(), SEGMENT_BYTES),
        "not live GPU memory",
    );

    let freed_buffer = gpu::alloc_buffer(SEGMENT_BYTES);
    gpu::free_buffer(freed_buffer);
    assert_rejected(freed_buffer, "not live GPU memory");

    let context = cu!(cuCtxCreate_v2(out, 0, 0));
    let destroyed_context_buffer = gpu::alloc_buffer(SEGMENT_BYTES);
    validate_gpu_range(get_address_range(destroyed_context_buffer)).unwrap();
    cu!(cuCtxDestroy_v2(context));
    assert_rejected(destroyed_context_buffer, "not live GPU memory");
}

fn check_managed_and_pinned_memory() {
    assert_rejected(gpu::alloc_managed_buffer(SEGMENT_BYTES), "managed memory");
    assert_rejected(gpu::alloc_pinned_buffer(SEGMENT_BYTES), "pinned host memory");
}

fn check_without_rdma_flag() {
    for buffer in [
        gpu::alloc_pooled_buffer(SEGMENT_BYTES),
        gpu::map_range(gpu::reserve_range(SEGMENT_BYTES), false),
    ] {
        let range = validate_gpu_range(get_address_range(buffer)).unwrap();
        assert_contains(range.ensure_rdma_capable().unwrap_err(), "PYTORCH_CUDA_ALLOC_CONF");
    }
    let mixed_buffer = gpu::alloc_segments(3);
    gpu::unmap_range(mixed_buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES));
    gpu::map_range(mixed_buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES), false);
    validate_gpu_range(get_address_range(mixed_buffer)).unwrap().ensure_rdma_capable().unwrap_err();
}

fn check_reused_address() {
    let first_buffer = gpu::alloc_buffer(SEGMENT_BYTES);
    let range = validate_gpu_range(get_address_range(first_buffer)).unwrap();
    assert!(range.has_same_allocations(
        &validate_gpu_range(get_address_range(first_buffer.slice(100, 100))).unwrap()
    ));
    gpu::free_buffer(first_buffer);
    assert!(!range.is_still_mapped(get_address_range(first_buffer)));

    let second_buffer = gpu::alloc_buffer(SEGMENT_BYTES);
    assert_eq!(second_buffer, first_buffer, "CUDA was expected to reuse the address");
    assert!(
        !range.has_same_allocations(&validate_gpu_range(get_address_range(second_buffer)).unwrap())
    );
    assert!(!range.is_still_mapped(get_address_range(second_buffer)));
}

fn check_segments() {
    let whole_buffer = gpu::alloc_segments(3);
    let [first_segment, middle_segment, last_segment] =
        [0, 1, 2].map(|index| whole_buffer.slice(index * SEGMENT_BYTES, SEGMENT_BYTES));
    let range = validate_gpu_range(get_address_range(whole_buffer)).unwrap();
    assert!(range.is_still_mapped(get_address_range(whole_buffer)));

    gpu::unmap_range(middle_segment);
    assert_rejected(whole_buffer, &format!("no GPU memory at {:#x}", middle_segment.address()));
    assert!(!range.is_still_mapped(get_address_range(whole_buffer)));

    gpu::map_range(middle_segment, true);
    assert!(
        !range.has_same_allocations(&validate_gpu_range(get_address_range(whole_buffer)).unwrap())
    );
    assert!(
        range.has_same_allocations(&validate_gpu_range(get_address_range(last_segment)).unwrap())
    );
    assert!(
        range.is_still_mapped(get_address_range(first_segment))
            && range.is_still_mapped(get_address_range(last_segment))
    );
    for boundary_offset in [SEGMENT_BYTES, 2 * SEGMENT_BYTES] {
        assert!(
            !range.is_still_mapped(get_address_range(whole_buffer.slice(boundary_offset - 1, 2)))
        );
    }
}

fn check_page_rounding() {
    let page_bytes = rustix::param::page_size();
    let [preceding_buffer, small_buffer, following_buffer] =
        [(); 3].map(|()| gpu::alloc_buffer(300));
    let large_buffer = gpu::alloc_buffer(2 * page_bytes + 8);
    gpu::free_buffer(preceding_buffer);
    for buffer in [small_buffer, large_buffer] {
        let range = validate_gpu_range(get_address_range(buffer).align_to_pages()).unwrap();
        assert!(range.is_still_mapped(get_address_range(buffer)));
    }
    // An adjacent allocation in the same page may be freed, and is not part of the buffer.
    let range = validate_gpu_range(get_address_range(small_buffer).align_to_pages()).unwrap();
    gpu::free_buffer(following_buffer);
    assert!(range.is_still_mapped(get_address_range(small_buffer)));
    assert!(
        !range.is_still_mapped(get_address_range(preceding_buffer))
            && !range.is_still_mapped(get_address_range(following_buffer))
    );

    let mapped_buffer =
        gpu::map_range(gpu::reserve_range(2 * SEGMENT_BYTES).slice(0, SEGMENT_BYTES), true);
    for excess_bytes in [1, page_bytes] {
        assert_rejected(
            gpu::make_buffer(mapped_buffer.address(), SEGMENT_BYTES + excess_bytes),
            "partly mapped",
        );
    }
}

fn check_gpu_memory_as_host() {
    for buffer in [
        gpu::alloc_buffer(SEGMENT_BYTES),
        gpu::alloc_segments(1),
        gpu::alloc_pooled_buffer(SEGMENT_BYTES),
    ] {
        assert_contains(
            validate_host_range(get_address_range(buffer)).unwrap_err(),
            "GPU 0 passed as host memory",
        );
    }
    for buffer in [
        gpu::alloc_pinned_buffer(SEGMENT_BYTES),
        Buffer::allocate_host(SEGMENT_BYTES).unwrap(),
        Buffer::NULL,
    ] {
        validate_host_range(get_address_range(buffer)).unwrap();
    }
}

/// From 2.24 NCCL allocates its host buffers like this.
fn check_mapped_host_memory() {
    const HOST_NUMA_NODE: i32 = 3;
    if !gpu::is_real_gpu() {
        skip_case("only a real driver can show the pointer attributes of this memory");
    }
    let buffer =
        gpu::map_range_from_location([HOST_NUMA_NODE, 0], gpu::reserve_range(SEGMENT_BYTES), false);
    println!("{:?}", cuda::query_pointer(buffer.address()));
    validate_host_range(get_address_range(buffer)).unwrap();
}

fn check_thread_without_context() {
    let address_range = get_address_range(gpu::alloc_segments(2));
    let use_buffer = move || {
        let range = validate_gpu_range(address_range).unwrap();
        assert!(range.is_still_mapped(address_range));
        ScratchBuffer::with_allocation(range.gpu(), |scratch| scratch.read_bytes(0, 8).unwrap())
            .unwrap();
        assert_eq!(Gpu::get_current(), None, "the thread was left with a context");
    };
    std::thread::spawn(use_buffer).join().unwrap();
}

fn check_dmabuf_export() {
    let (gpu, page_bytes) = (Gpu::get_current().unwrap(), rustix::param::page_size());
    if !gpu.supports_attribute(cuda::DeviceAttribute::DmaBuf) {
        skip_case("this GPU's driver has no dma-buf");
    }
    for buffer in [gpu::alloc_buffer(SEGMENT_BYTES), gpu::alloc_segments(1)] {
        for (offset, page_count) in [(page_bytes + 8, 1), (page_bytes - 4, 2)] {
            let dmabuf = export_dmabuf(
                gpu,
                get_address_range(buffer.slice(offset, 8)),
                DmaBufMapping::Default,
            )
            .unwrap();
            let len = rustix::fs::seek(dmabuf, rustix::fs::SeekFrom::End(0)).unwrap();
            assert_eq!(len as usize, page_count * page_bytes);
        }
    }
    export_dmabuf(gpu, get_address_range(gpu::alloc_segments(3)), DmaBufMapping::Default).unwrap();
    export_dmabuf(gpu, get_address_range(gpu::alloc_buffer(8)), DmaBufMapping::Default).unwrap();
    export_dmabuf(
        gpu,
        get_address_range(gpu::alloc_managed_buffer(SEGMENT_BYTES)),
        DmaBufMapping::Default,
    )
    .unwrap_err();
}

fn check_stream_capture() {
    let (address_range, stream) = (get_address_range(gpu::alloc_segments(2)), gpu::create_stream());
    let use_buffer = move || {
        let range = validate_gpu_range(address_range).unwrap();
        assert!(range.is_still_mapped(address_range));
        if range.gpu().supports_attribute(cuda::DeviceAttribute::DmaBuf) {
            export_dmabuf(range.gpu(), address_range, DmaBufMapping::Default).unwrap();
        }
        let write_and_read_scratch = |scratch: &ScratchBuffer| {
            scratch.write_bytes(5, b"bytes").and(scratch.read_bytes(5, 5))
        };
        assert_eq!(
            ScratchBuffer::with_allocation(range.gpu(), write_and_read_scratch).unwrap().unwrap(),
            b"bytes"
        );
    };
    cu!(cuStreamBeginCapture_v2(stream, 0));
    use_buffer();
    std::thread::spawn(use_buffer).join().unwrap();
    let mut graph = 0usize;
    cu!(cuStreamEndCapture(stream, &raw mut graph));
}

fn check_range_spanning_gpus() {
    let reserved_buffer = gpu::reserve_range(2 * SEGMENT_BYTES);
    gpu::map_range(reserved_buffer.slice(0, SEGMENT_BYTES), true);
    gpu::select_device(1);
    let second_segment = gpu::map_range(reserved_buffer.slice(SEGMENT_BYTES, SEGMENT_BYTES), true);
    assert_eq!(
        validate_gpu_range(get_address_range(second_segment)).unwrap().gpu().to_string(),
        "GPU 1"
    );
    assert_rejected(reserved_buffer, "spans GPU 0 and GPU 1");
}

fn check_cuda_not_loaded() {
    let address_range = get_address_range(Buffer::allocate_host(SEGMENT_BYTES).unwrap());
    assert_eq!(Gpu::get_current(), None);
    validate_host_range(address_range).unwrap();
    assert_contains(validate_gpu_range(address_range).unwrap_err(), "has not loaded CUDA");
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("libcuda.so") && !maps.contains("libmock_cuda"));

    cu!(cuInit(0));
    let gpu = Gpu::list_gpus().unwrap()[0];
    assert_contains(
        export_dmabuf(gpu, address_range, DmaBufMapping::Default).unwrap_err(),
        "no CUDA context on GPU 0",
    );
}
