//! One worker thread's connection to the copy process: a socket, and a window of shared memory.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::process::{Resource, getrlimit};

use super::exported_range::ExportedRange;
use super::protocol::{ChunkRequest, ControlRequest, Response, WINDOW_BYTES};
use super::supervisor::{CopyProcess, CopyProcessError, RESPONSE_TIMEOUT, convert_socket_error};
use crate::sys::buffer::{LL128_LINE_BYTES, WORD_BYTES};
use crate::sys::cuda::ipc::ExportError;
use crate::sys::cuda::{CopyDirection, CopyRequest};
use crate::sys::packet_socket::PacketSocket;

/// Runs one copy at a time. The process serves each channel with a thread and a stream.
pub(in crate::sys::cuda) struct Channel {
    process: Arc<CopyProcess>,
    socket: PacketSocket,
    window: MmapRaw,
    copy_count: u64,
    copied_bytes: usize,
}

impl Channel {
    /// Opens a channel to `process`, which must be running.
    pub fn open_channel(process: &Arc<CopyProcess>) -> Result<Self, CopyProcessError> {
        let create_resources = || {
            let (socket, child_socket) = PacketSocket::create_pair()?;
            socket.set_timeout(RESPONSE_TIMEOUT)?;
            Ok((socket, child_socket, create_window()?))
        };
        let (socket, child_socket, (window_file, window)) =
            create_resources().map_err(|error| CopyProcessError::Channel(Arc::new(error)))?;
        let fds = [child_socket.as_fd(), window_file.as_fd()];
        process.send_request(&ControlRequest::OpenChannel, &fds)?;
        Ok(Self { process: Arc::clone(process), socket, window, copy_count: 0, copied_bytes: 0 })
    }

    /// Whether this is a channel to `process`.
    pub fn is_connected_to(&self, process: &Arc<CopyProcess>) -> bool {
        Arc::ptr_eq(&self.process, process)
    }

    /// Performs `request`, and returns when no part of it is still running, even if it failed.
    ///
    /// # Safety
    /// The host range must be valid, and not otherwise in use, until then.
    pub unsafe fn copy_bytes(
        &mut self,
        request: CopyRequest,
        exported_range: &ExportedRange,
    ) -> Result<(), CopyProcessError> {
        let CopyRequest { direction, gpu_range, host_address, is_ordered } = request;
        let (is_to_gpu, mut offset) = (direction == CopyDirection::ToGpu, 0);
        for (segment, allocation) in exported_range.list_segments(gpu_range) {
            if segment.start() != gpu_range.start() + offset {
                break;
            }
            allocation.import_into(&self.process)?;
            while gpu_range.start() + offset < segment.end() {
                let gpu_address = gpu_range.start() + offset;
                let len = get_max_chunk_bytes(offset, is_ordered).min(segment.end() - gpu_address);
                let import_id = allocation.import_id;
                let chunk = ChunkRequest { import_id, gpu_address, len, is_to_gpu, is_ordered };
                // SAFETY: the chunk lies in the caller's host range, and fits the window.
                unsafe { self.copy_chunk(&chunk, host_address + offset) }?;
                offset += len;
            }
        }
        if offset < gpu_range.len() {
            return Err(ExportError::Stale.into());
        }
        if self.copy_count == 0 {
            tracing::debug!(?direction, "the copy process completed a channel's first copy");
        }
        self.copy_count += 1;
        self.copied_bytes += offset;
        Ok(())
    }

    /// # Safety
    /// `chunk.len` must not exceed the window, and that many bytes at `host_address` must be valid.
    unsafe fn copy_chunk(
        &mut self,
        chunk: &ChunkRequest,
        host_address: usize,
    ) -> Result<(), CopyProcessError> {
        let host_pointer = std::ptr::with_exposed_provenance_mut::<u8>(host_address);
        if chunk.is_to_gpu {
            // SAFETY: guaranteed by the caller. The process accesses the window only for a request.
            unsafe { self.window.as_mut_ptr().copy_from_nonoverlapping(host_pointer, chunk.len) };
        }
        let response = self
            .socket
            .send_message(chunk, &[])
            .and_then(|()| self.socket.receive_message::<Response>());
        // With no response the copy may still be running, and a failed one can invalidate the context.
        response
            .map_err(convert_socket_error)
            .and_then(|(response, _)| response.map_err(CopyProcessError::Request))
            .map_err(|error| self.process.kill_and_reap_process(error))?;
        if !chunk.is_to_gpu {
            // SAFETY: as above.
            unsafe { host_pointer.copy_from_nonoverlapping(self.window.as_ptr(), chunk.len) };
        }
        Ok(())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let Self { copy_count, copied_bytes, .. } = self;
        tracing::debug!(copy_count, copied_bytes, "closed a channel to the copy process");
    }
}

/// Limits the chunk that starts `offset` bytes into a copy. Chunks complete in order, so an LL128
/// line that spans two allocations is finished with one chunk of data and one for the flag.
fn get_max_chunk_bytes(offset: usize, is_ordered: bool) -> usize {
    const FLAG_OFFSET: usize = LL128_LINE_BYTES - WORD_BYTES;
    match offset % LL128_LINE_BYTES {
        line_offset @ 1..FLAG_OFFSET if is_ordered => FLAG_OFFSET - line_offset,
        line_offset @ FLAG_OFFSET.. if is_ordered => LL128_LINE_BYTES - line_offset,
        _ => WINDOW_BYTES,
    }
}

fn create_window() -> io::Result<(OwnedFd, MmapRaw)> {
    // `ftruncate` would raise SIGXFSZ.
    if getrlimit(Resource::Fsize)
        .current
        .is_some_and(|max_file_bytes| max_file_bytes < WINDOW_BYTES as u64)
    {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let window_file = memfd_create("rustnet-copy-window", MemfdFlags::CLOEXEC)?;
    ftruncate(&window_file, WINDOW_BYTES as u64)?;
    let window = MmapOptions::new().len(WINDOW_BYTES).map_raw(&window_file)?;
    window.advise(Advice::DontFork)?;
    Ok((window_file, window))
}
