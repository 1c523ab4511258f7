//! Allocates each kind of GPU memory through the driver API, so that a test runs unchanged on the
//! mock driver and, with `RUSTNET_TEST_GPU=real`, on a GPU.

use std::env;
use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::LazyLock;

use libloading::Library;
use rustnet_host::{Buffer, MemoryType, Mismatch};

use crate::{Env, get_artifact_path};

/// The granularity of virtual memory mappings.
pub const SEGMENT_BYTES: usize = 2 << 20;

/// Whether `RUSTNET_TEST_GPU=real` selects the real driver.
pub fn is_real_gpu() -> bool {
    env::var_os("RUSTNET_TEST_GPU").is_some_and(|value| value == "real")
}

impl Env {
    /// Gives the host a GPU: the real one if [`is_real_gpu`], and otherwise a mock.
    pub fn with_gpu(self) -> Self {
        if is_real_gpu() { self.with_system_library("libcuda.so.1") } else { self.with_mock_gpu() }
    }

    pub fn with_mock_gpu(self) -> Self {
        self.with_library("libcuda.so.1", get_artifact_path("libmock_cuda.so"))
    }
}

/// Calls driver function `name`, and returns its status. Every argument is an integer or an
/// address.
///
/// # Safety
/// `arguments` must be valid for that function.
pub unsafe fn try_call_driver(name: &str, arguments: &[usize]) -> c_int {
    type Word = usize;
    // SAFETY: the driver's initializers have no preconditions.
    static DRIVER: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.expect("CUDA loads"));
    let mut words = [0; 11];
    words[..arguments.len()].copy_from_slice(arguments);
    let [arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7, arg8, arg9, arg10] = words;
    // SAFETY: on 64-bit Linux each argument takes one word, and a function ignores extra ones.
    unsafe {
        let function = DRIVER.get::<extern "C" fn(
            Word,
            Word,
            Word,
            Word,
            Word,
            Word,
            Word,
            Word,
            Word,
            Word,
            Word,
        ) -> c_int>(name);
        function.expect(name)(arg0, arg1, arg2, arg3, arg4, arg5, arg6, arg7, arg8, arg9, arg10)
    }
}

/// Calls the driver and asserts success. If the first argument is `out`, returns that parameter's
/// output. The arguments are not validated.
#[macro_export]
macro_rules! cu {
    ($name:ident(out $(, $argument:expr)*)) => {{
        let mut output = 0usize;
        $crate::cu!($name(&raw mut output $(, $argument)*));
        output
    }};
    ($name:ident($($argument:expr),*)) => {{
        let arguments: &[usize] = &[$($argument as usize),*];
        // SAFETY: tests pass the arguments that the driver's documentation requires.
        let status = unsafe { $crate::gpu::try_call_driver(stringify!($name), arguments) };
        assert_eq!(status, 0, "{} failed", stringify!($name));
    }};
}

/// Initializes CUDA and makes GPU 0 current on this thread, as NCCL does before it calls a plugin.
pub fn init_cuda() {
    select_device(0);
}

pub fn select_device(device_index: usize) {
    cu!(cuInit(0));
    cu!(cuCtxPushCurrent_v2(cu!(cuDevicePrimaryCtxRetain(out, device_index))));
}

/// Returns a buffer of type `MemoryType::Cuda` for any range, without validating it.
pub fn make_buffer(address: usize, len: usize) -> Buffer {
    // SAFETY: `Buffer` never accesses GPU memory, and the plugin must validate its arguments.
    unsafe { Buffer::from_raw(address, len, MemoryType::Cuda) }
}

pub fn alloc_buffer(len: usize) -> Buffer {
    make_buffer(cu!(cuMemAlloc_v2(out, len)), len)
}

pub fn free_buffer(buffer: Buffer) {
    cu!(cuMemFree_v2(buffer.address()));
}

pub fn alloc_managed_buffer(len: usize) -> Buffer {
    make_buffer(cu!(cuMemAllocManaged(out, len, 1)), len)
}

/// Allocates from the stream-ordered pool, as `cudaMallocAsync` does.
pub fn alloc_pooled_buffer(len: usize) -> Buffer {
    let address = cu!(cuMemAllocAsync(out, len, 0));
    cu!(cuCtxSynchronize());
    make_buffer(address, len)
}

/// Allocates pinned host memory, which kernels can access.
pub fn alloc_pinned_buffer(len: usize) -> Buffer {
    let address = cu!(cuMemHostAlloc(out, len, 0));
    // SAFETY: it is host memory, and is never freed.
    unsafe { Buffer::from_raw(address, len, MemoryType::Host) }
}

/// Reserves a virtual address range, and maps no memory.
pub fn reserve_range(len: usize) -> Buffer {
    make_buffer(cu!(cuMemAddressReserve(out, len, 0, 0, 0)), len)
}

/// Maps new memory of this thread's GPU at a reserved range.
pub fn map_range(range: Buffer, is_rdma_capable: bool) -> Buffer {
    map_range_from_location([1, cu!(cuCtxGetDevice(out)) as c_int], range, is_rdma_capable)
}

/// Maps new memory at a reserved range. `location` is a `CUmemLocation`.
pub fn map_range_from_location(
    location: [c_int; 2],
    range: Buffer,
    is_rdma_capable: bool,
) -> Buffer {
    let is_on_gpu = location[0] == 1;
    let handle_type = if is_on_gpu { HandleType::PosixFd } else { HandleType::None };
    create_and_map_allocation(location, range, is_rdma_capable, handle_type)
}

/// The `CUmemAllocationHandleType` with which memory can be exported.
pub enum HandleType {
    None = 0,
    PosixFd = 1,
    Fabric = 8,
}

/// Like [`map_range`], which uses [`HandleType::PosixFd`] as NCCL does.
pub fn map_range_with_handle_type(range: Buffer, handle_type: HandleType) -> Buffer {
    create_and_map_allocation([1, cu!(cuCtxGetDevice(out)) as c_int], range, true, handle_type)
}

fn create_and_map_allocation(
    location: [c_int; 2],
    range: Buffer,
    is_rdma_capable: bool,
    handle_type: HandleType,
) -> Buffer {
    #[repr(C, align(8))]
    struct AllocationProperties([c_int; 8]);
    let [location_type, location_id] = location;
    let properties = AllocationProperties([
        1,
        handle_type as c_int,
        location_type,
        location_id,
        0,
        0,
        c_int::from(is_rdma_capable) << 8,
        0,
    ]);
    let allocation_handle = cu!(cuMemCreate(out, range.len(), &raw const properties, 0));
    cu!(cuMemMap(range.address(), range.len(), 0, allocation_handle, 0));
    cu!(cuMemRelease(allocation_handle));
    let access_descriptor = [location_type, location_id, 3];
    cu!(cuMemSetAccess(range.address(), range.len(), access_descriptor.as_ptr(), 1));
    range
}

pub fn unmap_range(range: Buffer) {
    cu!(cuMemUnmap(range.address(), range.len()));
}

/// Allocates `segment_count` adjacent mappings of [`SEGMENT_BYTES`] each, like NCCL's buffers.
pub fn alloc_segments(segment_count: usize) -> Buffer {
    let range = reserve_range(segment_count * SEGMENT_BYTES);
    for index in 0..segment_count {
        map_range(range.slice(index * SEGMENT_BYTES, SEGMENT_BYTES), true);
    }
    range
}

/// Maps new physical memory at the same addresses, as an inference server's sleep mode does.
pub fn remap_range(range: Buffer) {
    unmap_range(range);
    map_range(range, true);
}

/// Exports a dma-buf that starts at `buffer` and is rounded up to a page, as NCCL does.
pub fn export_dmabuf(buffer: Buffer) -> OwnedFd {
    let len = buffer.len().next_multiple_of(rustix::param::page_size());
    let descriptor = cu!(cuMemGetHandleForAddressRange(out, buffer.address(), len, 1, 0));
    // SAFETY: the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(descriptor as c_int) }
}

/// Creates a non-blocking stream.
pub fn create_stream() -> usize {
    cu!(cuStreamCreate(out, 1))
}

/// Fills a GPU buffer as [`Buffer::fill_pattern`] fills a host buffer.
pub fn fill_buffer(buffer: Buffer, seed: usize) {
    let host_buffer = Buffer::allocate_host(buffer.len()).unwrap();
    host_buffer.fill_pattern(seed);
    cu!(cuMemcpyHtoD_v2(buffer.address(), host_buffer.address(), buffer.len()));
    // A copy from pageable memory can return before its bytes reach GPU memory.
    cu!(cuStreamSynchronize(0));
}

/// Copies `buffer` to new host memory.
pub fn read_buffer(buffer: Buffer) -> Buffer {
    let host_buffer = Buffer::allocate_host(buffer.len()).unwrap();
    cu!(cuMemcpyDtoH_v2(host_buffer.address(), buffer.address(), buffer.len()));
    host_buffer
}

pub fn verify_buffer(buffer: Buffer, seed: usize) -> Result<(), Mismatch> {
    read_buffer(buffer).verify_pattern(seed)
}
