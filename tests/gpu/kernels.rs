//! Cases that need a real GPU: no plugin call may wait for a kernel that is waiting for the plugin.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rustnet::gpu_memory::validate_gpu_range;
use rustnet::sys::cuda::{
    CopyDirection, DeviceAttribute, DmaBufMapping, Gpu, ScratchBuffer, export_dmabuf,
};
use rustnet_host::Buffer;
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Env, TestCase, cu, wait_until};

use crate::{copies, get_address_range, make_cuda_case};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// The CUDA call that another application thread makes while a kernel waits.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ConcurrentCudaCall {
    Idle,
    Free,
    ModuleLoad,
    FullLaunchQueue,
}

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |(name, concurrent_call)| {
        let name = format!("kernels::queries_do_not_wait_{name}");
        make_cuda_case(&name, make_env(), move || check_calls_during(concurrent_call))
    };
    let concurrent_calls = [
        ("for_a_kernel", ConcurrentCudaCall::Idle),
        ("for_a_free", ConcurrentCudaCall::Free),
        ("for_a_module_load", ConcurrentCudaCall::ModuleLoad),
        ("for_a_full_launch_queue", ConcurrentCudaCall::FullLaunchQueue),
    ];
    let ordering_case =
        make_cuda_case("kernels::ordered_copies_tear_no_line", make_env(), check_ordered_copies);
    let cases = concurrent_calls.map(make_case).into_iter().chain([ordering_case]);
    cases.map(|case| case.ignore_if(!gpu::is_real_gpu(), "needs RUSTNET_TEST_GPU=real")).collect()
}

/// Eager loading makes a module load do its work in the call that is under test.
fn make_env() -> Env {
    Env::default().with_gpu().set("CUDA_MODULE_LOADING", "EAGER")
}

fn load_module() -> usize {
    cu!(cuModuleLoadData(out, PTX.as_ptr()))
}

fn launch_kernel(
    function: usize,
    [block_count, thread_count]: [usize; 2],
    stream: usize,
    arguments: &[usize],
) {
    let pointers: Vec<*const usize> = arguments.iter().map(std::ptr::from_ref).collect();
    let pointers = if arguments.is_empty() { std::ptr::null() } else { pointers.as_ptr() };
    cu!(cuLaunchKernel(function, block_count, 1, 1, thread_count, 1, 1, 0, stream, pointers, 0));
}

/// Repeats `run_call` for 500 ms while a kernel waits. Returns false if the kernel timed out first.
fn probe_call_during_kernel(
    concurrent_call: ConcurrentCudaCall,
    label: &str,
    mut run_call: impl FnMut(),
) -> bool {
    let (module, stream, buffer_to_free) =
        (load_module(), gpu::create_stream(), gpu::alloc_buffer(SEGMENT_BYTES));
    let wait_kernel = cu!(cuModuleGetFunction(out, module, c"wait_for_host".as_ptr()));
    let noop_kernel = cu!(cuModuleGetFunction(out, module, c"noop".as_ptr()));
    let flag_buffer = gpu::alloc_pinned_buffer(12);
    flag_buffer.write_bytes(&[0; 12]);
    // SAFETY: the memory is aligned and never freed, and the kernel accesses whole words.
    let [running_flag, release_flag, timeout_flag] =
        unsafe { &*(flag_buffer.address() as *const [AtomicU32; 3]) };
    launch_kernel(wait_kernel, [1, 1], stream, &[flag_buffer.address()]);
    wait_until("the kernel", || (running_flag.load(SeqCst) == 1).then_some(()));

    let application_thread = thread::spawn(move || {
        gpu::init_cuda();
        match concurrent_call {
            ConcurrentCudaCall::Idle => {}
            ConcurrentCudaCall::Free => gpu::free_buffer(buffer_to_free),
            ConcurrentCudaCall::ModuleLoad => cu!(cuModuleUnload(load_module())),
            ConcurrentCudaCall::FullLaunchQueue => {
                (0..10_000).for_each(|_| launch_kernel(noop_kernel, [1, 1], stream, &[]))
            }
        }
    });
    // Long enough for the application thread to block in its call.
    thread::sleep(Duration::from_millis(200));
    let (start_time, mut max_latency, mut call_count) = (Instant::now(), Duration::ZERO, 0);
    while start_time.elapsed() < Duration::from_millis(500) {
        let call_start_time = Instant::now();
        run_call();
        (max_latency, call_count) = (max_latency.max(call_start_time.elapsed()), call_count + 1);
    }
    let (mean_latency, is_blocked, is_before_timeout) = (
        start_time.elapsed() / call_count,
        !application_thread.is_finished(),
        timeout_flag.load(SeqCst) == 0,
    );
    release_flag.store(1, SeqCst);
    application_thread.join().unwrap();
    cu!(cuCtxSynchronize());
    println!(
        "{label} during {concurrent_call:?}: mean {mean_latency:?}, max {max_latency:?}; waited for the kernel: {}; \
         concurrent call still blocked: {is_blocked}",
        !is_before_timeout
    );
    let must_wait =
        matches!(concurrent_call, ConcurrentCudaCall::Free | ConcurrentCudaCall::FullLaunchQueue);
    assert!(
        is_blocked || !is_before_timeout || !must_wait,
        "{concurrent_call:?} never blocked, so the case is inconclusive"
    );
    is_before_timeout
}

/// The pointer queries must never wait. Other calls may wait for a concurrent CUDA call, so they
/// have timeouts or are off the data path. None may wait for only a kernel.
fn check_calls_during(concurrent_call: ConcurrentCudaCall) {
    let gpu = Gpu::get_current().unwrap();
    let buffers = [gpu::alloc_segments(2), gpu::alloc_buffer(SEGMENT_BYTES)];
    let ranges = buffers.map(|buffer| validate_gpu_range(get_address_range(buffer)).unwrap());
    let (mut copy_worker, mut copy_count) = (copies::create_copy_worker(), 0);
    let (host_buffer, mut range_cycle) =
        (Buffer::allocate_host(512 * 1024).unwrap(), ranges.iter().cycle());

    let has_query_completed = probe_call_during_kernel(concurrent_call, "message check", || {
        let range = range_cycle.next().unwrap();
        assert!(range.is_still_mapped(range.range().get_subrange(0, 4096)));
    });
    let has_validation_completed =
        probe_call_during_kernel(concurrent_call, "registration check", || {
            validate_gpu_range(get_address_range(buffers[0])).unwrap();
        });
    let has_export_completed = !gpu.supports_attribute(DeviceAttribute::DmaBuf)
        || probe_call_during_kernel(concurrent_call, "dma-buf export", || {
            export_dmabuf(gpu, get_address_range(buffers[0]), DmaBufMapping::Default).unwrap();
        });
    let has_scratch_completed =
        probe_call_during_kernel(concurrent_call, "GPUDirect test memory", || {
            ScratchBuffer::with_allocation(gpu, |scratch| scratch.read_bytes(0, 4096).unwrap())
                .unwrap();
        });
    let has_copy_completed =
        probe_call_during_kernel(concurrent_call, "512 KiB in, ordered, and out", || {
            for direction in [CopyDirection::ToGpu, CopyDirection::FromGpu] {
                copies::start_copy(
                    &mut copy_worker,
                    direction,
                    buffers[0].slice(0, host_buffer.len()),
                    host_buffer,
                    true,
                );
            }
            copy_count += 2;
            copies::wait_for_copies(&mut copy_worker, copy_count).unwrap();
        });
    assert!(has_query_completed && has_validation_completed);
    assert!(
        concurrent_call != ConcurrentCudaCall::Idle
            || (has_export_completed && has_scratch_completed && has_copy_completed)
    );
}

fn check_ordered_copies() {
    const LINE_COUNT: usize = 4096;
    let read_lines_kernel = cu!(cuModuleGetFunction(out, load_module(), c"read_lines".as_ptr()));
    let (line_buffer, torn_count_buffer, stream) =
        (gpu::alloc_buffer(LINE_COUNT * 128), gpu::alloc_buffer(4), gpu::create_stream());
    let (host_buffer, mut copy_worker) =
        (Buffer::allocate_host(line_buffer.len()).unwrap(), copies::create_copy_worker());
    cu!(cuMemsetD8_v2(line_buffer.address(), 0, line_buffer.len()));
    cu!(cuMemsetD8_v2(torn_count_buffer.address(), 0, torn_count_buffer.len()));
    cu!(cuCtxSynchronize());
    for round_number in 1..=200_usize {
        host_buffer.write_bytes(&round_number.to_ne_bytes().repeat(LINE_COUNT * 16));
        launch_kernel(
            read_lines_kernel,
            [LINE_COUNT / 256, 256],
            stream,
            &[line_buffer.address(), round_number, torn_count_buffer.address()],
        );
        thread::sleep(Duration::from_millis(1));
        copies::start_copy(&mut copy_worker, CopyDirection::ToGpu, line_buffer, host_buffer, true);
        copies::wait_for_copies(&mut copy_worker, round_number as u64).unwrap();
        cu!(cuStreamSynchronize(stream));
        assert_eq!(
            gpu::read_buffer(torn_count_buffer).read_bytes(),
            [0; 4],
            "stale words were read in round {round_number}"
        );
    }
}
