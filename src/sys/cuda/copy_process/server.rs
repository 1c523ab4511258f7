//! The code that runs in the copy process.

use std::collections::HashMap;
use std::error::Error;
use std::ffi::{c_uint, c_void};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::{env, io, thread};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::protocol::{
    ChunkRequest, ControlRequest, ROLE_VARIABLE, Response, StartRequest, VERSION, WINDOW_BYTES,
};
use crate::sys::cuda::driver::{declare_entry_points, initialize_driver};
use crate::sys::cuda::ipc::Import;
use crate::sys::cuda::{CopyDirection, CopyRequest, DeviceAttribute, Gpu, PrimaryContext, Stream};
use crate::sys::nvml::NvmlDevice;
use crate::sys::packet_socket::PacketSocket;
use crate::sys::process::exit_process_immediately;
use crate::sys::subprocess;

declare_entry_points! {
    fn cuMemHostRegister_v2(address: *mut c_void, len: usize, flags: c_uint);
}

/// A context takes several hundred MiB of this. The rest is left for the job's next allocations.
const MIN_FREE_GPU_BYTES: u64 = 2 << 30;

type ServerResult<T = ()> = Result<T, Box<dyn Error>>;

struct Server {
    context: PrimaryContext,
    imports: Mutex<HashMap<u64, Arc<Import>>>,
}

/// Whether the library was executed as a copy process.
pub fn is_copy_process() -> bool {
    env::var_os(ROLE_VARIABLE).is_some()
}

/// The `main` of the copy process. It returns when the control socket closes.
pub fn run_copy_process() -> io::Result<()> {
    subprocess::request_kill_on_parent_exit()?;
    subprocess::close_inherited_descriptors()?;
    _ = rustix::thread::set_name(c"rustnet-copier");
    let control_socket = PacketSocket::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (start_request, _) = control_socket.receive_message()?;
    // Fails if the job exited before the death signal was requested.
    send_response(&control_socket, Ok(()))?;
    let server = match Server::new(&start_request) {
        Ok(server) => Arc::new(server),
        Err(error) => return send_response(&control_socket, Err(error)),
    };
    send_response(&control_socket, Ok(()))?;
    let serve_requests = || loop {
        let (request, fds) = control_socket.receive_message()?;
        send_response(&control_socket, server.handle_control_request(request, fds))?;
    };
    server.context.run_in_context(serve_requests).map_err(io::Error::other)?
}

fn send_response(socket: &PacketSocket, server_result: ServerResult) -> io::Result<()> {
    let response: Response = server_result.map_err(|error| error.to_string());
    socket.send_message(&response, &[])
}

/// Fails if the GPU at `pci_address` is too full for another context. If NVML does not report the
/// free memory, as for a GPU that shares the host's, this succeeds.
fn ensure_free_gpu_memory(pci_address: &str) -> ServerResult {
    match NvmlDevice::from_pci_address(pci_address).and_then(NvmlDevice::query_free_bytes) {
        Ok(free_bytes) if free_bytes < MIN_FREE_GPU_BYTES => {
            let (free_mib, min_free_mib) = (free_bytes >> 20, MIN_FREE_GPU_BYTES >> 20);
            Err(format!("the GPU has {free_mib} MiB free, below {min_free_mib} MiB").into())
        }
        _ => Ok(()),
    }
}

impl Server {
    fn new(StartRequest { version, pci_address }: &StartRequest) -> ServerResult<Self> {
        if version != VERSION {
            return Err(format!("the library's file now has version {VERSION}").into());
        }
        initialize_driver()?;
        let has_address = |gpu: &Gpu| gpu.query_pci_address().as_ref() == Ok(pci_address);
        let gpu = Gpu::list_gpus()?.into_iter().find(has_address);
        let gpu = gpu.ok_or_else(|| format!("no visible GPU has PCI address {pci_address}"))?;
        if !gpu.is_shareable() {
            return Err("the GPU's compute mode allows no second process".into());
        }
        if gpu.supports_attribute(DeviceAttribute::Mps) {
            return Err("the GPU uses MPS, where killing a client can harm the others".into());
        }
        ensure_free_gpu_memory(pci_address)?;
        Ok(Self { context: PrimaryContext::retain_for_gpu(gpu)?, imports: Mutex::default() })
    }

    fn handle_control_request(
        self: &Arc<Self>,
        request: ControlRequest,
        fds: Vec<OwnedFd>,
    ) -> ServerResult {
        match request {
            ControlRequest::OpenChannel => self.open_channel(fds)?,
            ControlRequest::Import { import_id, description } => {
                let import = Import::new(self.context.gpu(), description, fds.first())?;
                self.imports.lock().insert(import_id, Arc::new(import));
            }
            ControlRequest::Unmap { import_id } => drop(self.imports.lock().remove(&import_id)),
        }
        Ok(())
    }

    fn open_channel(self: &Arc<Self>, fds: Vec<OwnedFd>) -> ServerResult {
        let [socket, window_file] = <[OwnedFd; 2]>::try_from(fds)
            .map_err(|_| "the channel's descriptors were not received")?;
        // The driver keeps the pages pinned, so the window stays mapped until the process exits.
        let window =
            &*Box::leak(Box::new(MmapOptions::new().len(WINDOW_BYTES).map_raw(&window_file)?));
        // SAFETY: the range is never unmapped. If this fails, the driver copies it as pageable memory.
        _ = unsafe { cuMemHostRegister_v2(window.as_mut_ptr().cast(), WINDOW_BYTES, 0) };
        let (server, socket, stream) =
            (Arc::clone(self), PacketSocket::from(socket), Stream::new()?);
        thread::Builder::new().spawn(move || {
            let serve_requests = || {
                while let Ok((request, _)) = socket.receive_message() {
                    _ = send_response(&socket, server.copy_chunk(&request, window, &stream));
                }
                drop(stream);
            };
            if server.context.run_in_context(serve_requests).is_err() {
                exit_process_immediately();
            }
        })?;
        Ok(())
    }

    fn copy_chunk(
        &self,
        request: &ChunkRequest,
        window: &MmapRaw,
        stream: &Stream,
    ) -> ServerResult {
        let &ChunkRequest { import_id, gpu_address, len, is_to_gpu, is_ordered } = request;
        let import = self.imports.lock().get(&import_id).cloned();
        let gpu_range = import
            .as_ref()
            .and_then(|import| import.translate_range(gpu_address, len))
            .filter(|_| len <= window.len())
            .ok_or_else(|| format!("{len} bytes at {gpu_address:#x} are not imported"))?;
        let direction = if is_to_gpu { CopyDirection::ToGpu } else { CopyDirection::FromGpu };
        let host_address = window.as_mut_ptr().expose_provenance();
        // SAFETY: the window has `len` bytes, and the job does not access it before the response.
        Ok(unsafe {
            stream.execute_copy(CopyRequest { direction, gpu_range, host_address, is_ordered })
        }?)
    }
}
