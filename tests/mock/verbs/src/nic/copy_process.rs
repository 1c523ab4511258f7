//! GPU copies performed by a helper process, `mock-copier`.
//!
//! Unlike a NIC's DMA, a copy in the application's context can queue behind one of its calls, such
//! as `cuMemFree`. The copy process has a separate context, in which it maps the application's
//! memory with CUDA IPC.

use std::ffi::{c_int, c_uint};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use libloading::os::unix::Library;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::cuda::{Allocation, CudaError, declare_driver};
use super::dma::{Extent, Write};
use super::gpu::{self, GpuPages};
use super::wire::{read_frame, write_frame};

declare_driver! {
    IpcDriver:
    cuInit(flags: c_uint);
    cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64);
    cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: u64);
}

const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

static IPC_DRIVER: LazyLock<IpcDriver> = LazyLock::new(|| {
    // SAFETY: the driver is safe to load.
    IpcDriver::new(unsafe { Library::new("libcuda.so.1") }.expect("the CUDA driver"))
});
static COPIER_SOCKET: Mutex<Option<UnixStream>> = Mutex::new(None);

/// `CUipcMemHandle`.
#[repr(C)]
#[derive(Default, Serialize, Deserialize)]
struct IpcHandle([u64; 8]);

/// A request to the copy process. Addresses are in that process's address space.
#[derive(Serialize, Deserialize)]
enum CopyRequest {
    Map { ordinal: c_int, handle: IpcHandle },
    Unmap { ordinal: c_int, address: u64 },
    Read { address: u64, length_bytes: usize },
    Write { address: u64, bytes: ByteBuf, tears_writes: bool },
}

/// Starts `program_path`. It exits when its socket closes, so it never outlives this process.
pub fn spawn_copy_process(program_path: &Path) -> io::Result<()> {
    let (parent_socket, child_socket) = UnixStream::pair()?;
    Command::new(program_path)
        .stdin(OwnedFd::from(child_socket))
        .spawn()
        .map_err(|error| io::Error::other(format!("cannot start {program_path:?}: {error}")))?;
    *COPIER_SOCKET.lock() = Some(parent_socket);
    Ok(())
}

fn send_request<T: DeserializeOwned>(request: &CopyRequest) -> T {
    let copier_socket = COPIER_SOCKET.lock();
    let response = copier_socket.as_ref().and_then(|mut socket| {
        write_frame(socket, request).ok()?;
        read_frame(&mut socket)
    });
    response.expect("mock-copier did not respond")
}

/// An allocation that the copy process has mapped.
pub struct SharedAllocation {
    ordinal: c_int,
    local_address: u64,
    remote_address: u64,
}

impl SharedAllocation {
    /// None if there is no copier, or the memory is not from `cuMemAlloc`.
    pub fn new(&Allocation { ordinal, start_address, .. }: &Allocation) -> Option<Self> {
        COPIER_SOCKET.lock().as_ref()?;
        let mut handle = IpcHandle::default();
        // SAFETY: `handle` has the size of `CUipcMemHandle`, and the driver validates the address.
        gpu::call_in_context(ordinal, || unsafe {
            IPC_DRIVER.cuIpcGetMemHandle(&mut handle, start_address)
        })
        .ok()?;
        Some(Self {
            ordinal,
            local_address: start_address,
            remote_address: send_request(&CopyRequest::Map { ordinal, handle }),
        })
    }

    fn to_remote_address(&self, extent: &Extent) -> u64 {
        self.remote_address + extent.address - self.local_address
    }

    pub fn read_extent(&self, extent: &Extent) -> Vec<u8> {
        let request = CopyRequest::Read {
            address: self.to_remote_address(extent),
            length_bytes: extent.length_bytes,
        };
        send_request::<ByteBuf>(&request).into_vec()
    }

    pub fn write_extent(&self, Write { extent, bytes }: &Write) {
        let (address, bytes) = (self.to_remote_address(extent), bytes.clone().into());
        send_request(&CopyRequest::Write { address, bytes, tears_writes: extent.tears_writes })
    }
}

impl Drop for SharedAllocation {
    fn drop(&mut self) {
        send_request(&CopyRequest::Unmap { ordinal: self.ordinal, address: self.remote_address })
    }
}

/// The main loop of `mock-copier`, whose standard input is the socket.
pub fn run_copy_process() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let to_io_result = |cuda_result: Result<(), CudaError>| {
        cuda_result.map_err(|error| io::Error::other(error.to_string()))
    };
    let create_extent = |address, length_bytes: usize, tears_writes| {
        let gpu_pages = Some(Arc::new(
            GpuPages::query_range(address, length_bytes as u64).expect("mapped GPU memory"),
        ));
        Extent { key: 0, address, length_bytes, gpu_pages, is_corrupting: false, tears_writes }
    };
    // SAFETY: `cuInit` takes no pointer.
    to_io_result(unsafe { IPC_DRIVER.cuInit(0) })?;
    while let Some(request) = read_frame(&mut &socket) {
        match request {
            CopyRequest::Map { ordinal, handle } => {
                let mut address = 0;
                // SAFETY: `handle` is from `cuIpcGetMemHandle`.
                to_io_result(gpu::call_in_context(ordinal, || unsafe {
                    IPC_DRIVER.cuIpcOpenMemHandle_v2(&mut address, handle, LAZY_ENABLE_PEER_ACCESS)
                }))?;
                write_frame(&socket, &address)
            }
            CopyRequest::Unmap { ordinal, address } => {
                // SAFETY: no copy is in progress.
                let close_handle = || unsafe { IPC_DRIVER.cuIpcCloseMemHandle(address) };
                to_io_result(gpu::call_in_context(ordinal, close_handle))?;
                write_frame(&socket, &())
            }
            CopyRequest::Read { address, length_bytes } => {
                let bytes =
                    gpu::read_extents(&[&create_extent(address, length_bytes, false)]).remove(0);
                write_frame(&socket, &ByteBuf::from(bytes))
            }
            CopyRequest::Write { address, bytes, tears_writes } => {
                let extent = create_extent(address, bytes.len(), tears_writes);
                gpu::write_extents(&[Write { extent, bytes: bytes.into_vec() }]);
                write_frame(&socket, &())
            }
        }?;
    }
    Ok(())
}
