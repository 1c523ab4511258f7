//! The buffers that are registered on one comm, and how each message is transferred to or from
//! them: directly, or staged through a bounce buffer in host memory.

mod access;
mod advance_registration;
mod background;
mod bounce;
mod flush;
mod handles;
mod loopback_search;
mod registered_buffer;
mod staging;

use std::mem;
use std::sync::Arc;

use slab::Slab;

use self::access::BOUNCE_ACCESS_FLAGS;
pub use self::access::NicAccessPolicy;
pub use self::advance_registration::AdvanceRegistration;
use self::background::DropQueue;
use self::bounce::BouncePool;
pub use self::flush::FlushRequest;
use self::flush::Flusher;
pub use self::handles::MrHandle;
pub use self::registered_buffer::{MemoryType, RegisteredBuffer};
use self::staging::{CopyJob, StagingBuffers, StagingEngine};
use crate::error::{Error, Result, error};
use crate::ib::port::IbPort;
use crate::sys::address_range::AddressRange;
use crate::sys::cuda::{CopyDirection, CopyRequest, Gpu};
use crate::transport::{MAX_MESSAGE_BYTES, PathInfo, RailKeys};

/// The location of one message's bytes.
pub struct MessageBuffer {
    /// The index in `MemoryManager::buffers`. An empty message has none.
    buffer_index: Option<usize>,
    range: AddressRange,
    /// The key in the [`BouncePool`], if the message is staged.
    bounce_key: Option<usize>,
}

/// What a path is given for a message: the caller's buffer, or the bounce buffer.
#[derive(Clone, Copy, Default)]
pub struct TransferBuffer {
    /// The addresses that the path reads or writes.
    pub range: AddressRange,
    /// For each rail, the rkey on a receiver and the lkey on a sender.
    pub keys: RailKeys,
    /// Whether the CPU can access `range`.
    pub is_host_memory: bool,
}

/// One comm's registered buffers, bounce buffers, staging copies and flushes.
#[derive(Default)]
pub struct MemoryManager {
    staging_engine: Option<StagingEngine>,
    /// `staging_engine` is from an earlier path, and is dropped when it is idle, which ends a copy
    /// process.
    is_staging_stale: bool,
    /// Idle engines, which have yet to destroy their QPs.
    retired_engines: DropQueue<StagingEngine>,
    flusher: Flusher,
    /// The number of copies that all staging engines so far have completed.
    completed_copy_count: u64,
    buffers: Slab<BufferEntry>,
    /// The generation of the newest [`MrHandle`].
    generation: u32,
    bounce_pool: BouncePool,
    policy: Arc<NicAccessPolicy>,
    /// The last result of [`NicAccessPolicy::is_direct`], which is too slow to call for each message.
    cached_is_direct: Option<(Gpu, bool)>,
    /// The ports of earlier paths, whose last writes have not been flushed.
    unflushed_ports: Vec<Arc<IbPort>>,
}

struct BufferEntry {
    handle: MrHandle,
    buffer: RegisteredBuffer,
}

struct CommBuffers<'a> {
    buffers: &'a mut Slab<BufferEntry>,
    bounce_pool: &'a mut BouncePool,
}

impl StagingBuffers for CommBuffers<'_> {
    fn get_buffers(&mut self, job: &CopyJob) -> (&mut RegisteredBuffer, &mut RegisteredBuffer) {
        (&mut self.buffers[job.buffer_index].buffer, self.bounce_pool.get_mut(job.bounce_key))
    }
}

impl MessageBuffer {
    /// The message's size in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether the message has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Whether the message goes through a bounce buffer.
    pub fn is_staged(&self) -> bool {
        self.bounce_key.is_some()
    }

    /// Shortens the message to its first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.range = self.range.get_subrange(0, len);
    }
}

impl MemoryManager {
    /// Returns a manager with no registered buffer.
    pub fn new(policy: NicAccessPolicy) -> Self {
        let mut manager = Self::default();
        manager.policy = policy.into();
        manager
    }

    /// A snapshot of the policy, so that `RegisteredBuffer::register_buffer` can run with no lock held.
    pub fn policy(&self) -> Arc<NicAccessPolicy> {
        self.policy.clone()
    }

    /// Lists the registrations for `next_path`. It makes no verbs call.
    pub fn plan_registration(&mut self, next_path: &PathInfo) -> AdvanceRegistration {
        let rails = next_path
            .port_indices
            .iter()
            .map(|&index| self.policy.all_ports[index].clone())
            .collect();
        let caller_buffers = self.buffers.iter_mut().map(|(_, entry)| &mut entry.buffer);
        let bounce_buffers = self.bounce_pool.iter_mut();
        AdvanceRegistration {
            policy: NicAccessPolicy { rails, ..NicAccessPolicy::clone(&self.policy) },
            caller_buffers: caller_buffers
                .filter_map(RegisteredBuffer::plan_registration)
                .collect(),
            bounce_buffers: bounce_buffers
                .filter_map(RegisteredBuffer::plan_registration)
                .collect(),
        }
    }

    /// Switches to a path with the ports `rails`, which is empty for TCP.
    pub fn set_rails(&mut self, rails: Vec<Arc<IbPort>>) {
        let previous_rails = mem::replace(&mut Arc::make_mut(&mut self.policy).rails, rails);
        for port in previous_rails {
            if !self.unflushed_ports.iter().any(|unflushed_port| Arc::ptr_eq(unflushed_port, &port))
            {
                self.unflushed_ports.push(port);
            }
        }
        self.cached_is_direct = None;
        self.buffers.iter_mut().for_each(|(_, entry)| entry.buffer.reset_path_state());
        self.retire_idle_staging();
        self.is_staging_stale = self.staging_engine.is_some() && !self.policy.rails.is_empty();
    }

    fn retire_idle_staging(&mut self) {
        if let Some(staging) = self.staging_engine.take_if(|staging| staging.is_idle()) {
            self.retired_engines.push(staging);
            self.is_staging_stale = false;
        }
    }

    /// Validates the `handle` and `range` of an `isend` or `irecv`. It changes no state, since that
    /// call may still return no request and be repeated.
    #[inline(always)]
    pub fn resolve_buffer(
        &self,
        handle: Option<MrHandle>,
        range: AddressRange,
    ) -> Result<MessageBuffer> {
        if range.is_empty() {
            return Ok(MessageBuffer {
                buffer_index: None,
                range: AddressRange::default(),
                bounce_key: None,
            });
        }
        match handle.and_then(|handle| self.find_message_buffer(handle, range)) {
            Some(message) => Ok(message),
            None => Err(self.make_buffer_error(handle, range)),
        }
    }

    /// As [`Self::resolve_buffer`], but returns `None` for an error and for an empty `range`.
    #[inline(always)]
    pub fn find_message_buffer(
        &self,
        handle: MrHandle,
        range: AddressRange,
    ) -> Option<MessageBuffer> {
        let (buffer_index, buffer) = self.find_buffer(handle)?;
        if !(1..=MAX_MESSAGE_BYTES).contains(&range.len()) || !buffer.range.contains(range) {
            return None;
        }
        Some(MessageBuffer { buffer_index: Some(buffer_index), range, bounce_key: None })
    }

    /// Explains why [`Self::resolve_buffer`] has rejected its arguments.
    #[cold]
    #[inline(never)]
    fn make_buffer_error(&self, handle: Option<MrHandle>, range: AddressRange) -> Error {
        if range.len() > MAX_MESSAGE_BYTES {
            let size_bytes = range.len();
            return error!(
                InvalidArgument,
                "a message of {size_bytes} bytes exceeds the limit of 1 GiB"
            );
        }
        match handle.map(|handle| self.resolve_index(handle)) {
            None => error!(InvalidArgument, "{range} has no memory handle: mhandle is null"),
            Some(Err(error)) => error,
            Some(Ok(buffer_index)) => {
                let registered_range = self.buffers[buffer_index].buffer.range;
                error!(InvalidArgument, "{range} lies outside its registration, {registered_range}")
            }
        }
    }

    /// Whether the current path uses GPUDirect. `None` until it has carried GPU memory.
    pub fn is_direct(&self) -> Option<bool> {
        self.cached_is_direct.map(|(_, is_direct)| is_direct)
    }

    /// Whether a message of `len` bytes may be staged now.
    #[inline(always)]
    pub fn has_capacity(&self, len: usize) -> bool {
        self.bounce_pool.has_capacity(len)
    }

    /// Marks the registered buffer of `message` as in use, until
    /// [`release_buffer`](Self::release_staging). Returns what to post if that is the caller's buffer,
    /// with keys that are known and still valid. If not,
    /// [`prepare_transfer`](Self::prepare_transfer) finds it.
    #[inline(always)]
    pub fn acquire_buffer(&mut self, message: &MessageBuffer) -> Option<TransferBuffer> {
        let Some(buffer_index) = message.buffer_index else {
            return Some(TransferBuffer::default());
        };
        let transfer = self.try_acquire_buffer(message);
        if transfer.is_none() {
            self.buffers[buffer_index].buffer.transfer_count += 1;
        }
        transfer
    }

    /// As [`Self::acquire_buffer`], but `message` is not acquired if the result is `None`.
    #[inline(always)]
    pub fn try_acquire_buffer(&mut self, message: &MessageBuffer) -> Option<TransferBuffer> {
        let buffer = &mut self.buffers.get_mut(message.buffer_index?)?.buffer;
        let is_host_memory = buffer.gpu_range.is_none();
        let keys = buffer.try_begin_transfer(message.range)?;
        Some(TransferBuffer { range: message.range, keys, is_host_memory })
    }

    /// Whether a message holds a bounce buffer.
    pub fn is_staging(&self) -> bool {
        self.bounce_pool.is_in_use()
    }

    /// Ends the use that [`acquire_buffer`](Self::acquire_staging) began, and releases any bounce buffer.
    /// No NIC or copy may still access `message`.
    #[inline(always)]
    pub fn release_buffer(&mut self, message: &mut MessageBuffer) {
        if let Some(buffer_index) = message.buffer_index.take()
            && let Some(entry) = self.buffers.get_mut(buffer_index)
        {
            entry.buffer.end_transfer();
        }
        if let Some(bounce_key) = message.bounce_key.take() {
            self.bounce_pool.release_buffer(bounce_key);
        }
    }

    /// Returns the addresses and keys of `message` on the current path, or `None` while its memory
    /// is being registered in the background. A message that has been staged stays staged on every
    /// later path.
    pub fn prepare_transfer(
        &mut self,
        message: &mut MessageBuffer,
    ) -> Result<Option<TransferBuffer>> {
        let Some(buffer_index) = message.buffer_index.filter(|_| !message.is_empty()) else {
            return Ok(Some(TransferBuffer::default()));
        };
        let buffer = &mut self.buffers[buffer_index].buffer;
        buffer.revalidate_buffer(message.range)?;
        match (buffer.keys, message.bounce_key) {
            (Some(keys), None) => Ok(Some(TransferBuffer {
                range: message.range,
                keys,
                is_host_memory: buffer.gpu_range.is_none(),
            })),
            _ => self.select_transfer_buffer(message, buffer_index),
        }
    }

    /// Decides whether `message` is staged, and has the memory registered that the rails will access.
    #[inline(never)]
    fn select_transfer_buffer(
        &mut self,
        message: &mut MessageBuffer,
        buffer_index: usize,
    ) -> Result<Option<TransferBuffer>> {
        let mut buffer = &mut self.buffers[buffer_index].buffer;
        let mut access_flags = self.policy.get_access_flags(buffer.gpu_range.is_some());
        if let (Some(gpu), None) = (buffer.gpu(), message.bounce_key) {
            self.cached_is_direct.take_if(|(cached_gpu, _)| *cached_gpu != gpu);
            let (_, is_direct) =
                *self.cached_is_direct.get_or_insert_with(|| (gpu, self.policy.is_direct(gpu)));
            let may_be_direct = is_direct && !buffer.needs_staging;
            if may_be_direct && !buffer.poll_registration(&self.policy.rails, access_flags) {
                return Ok(None);
            }
            if !may_be_direct || !buffer.try_register_with_rails(&self.policy, None)? {
                message.bounce_key = Some(self.bounce_pool.acquire_buffer(message.len())?);
            }
        }
        let mut range = message.range;
        if let Some(bounce_key) = message.bounce_key {
            buffer = self.bounce_pool.get_mut(bounce_key);
            range = buffer.range.get_subrange(0, message.len());
            access_flags = BOUNCE_ACCESS_FLAGS;
        }
        if !buffer.poll_registration(&self.policy.rails, access_flags) {
            return Ok(None);
        }
        let mut keys = RailKeys::default();
        for (key, port) in keys.iter_mut().zip(&self.policy.rails) {
            let mr = buffer.get_or_register_mr(port, access_flags, None)?;
            *key = if self.policy.is_receiver { mr.rkey() } else { mr.lkey() };
        }
        buffer.keys = Some(keys);
        Ok(Some(TransferBuffer { range, keys, is_host_memory: buffer.gpu_range.is_none() }))
    }

    /// Starts to copy the first `len` bytes of a staged message: to the GPU on a receiver, and from
    /// it on a sender. `is_gpu_polled` makes each flag of an LL or LL128 buffer land after its data.
    ///
    /// The copy is complete when [`poll_copies`](Self::poll_copies) reaches the returned count, which
    /// is 0 if there is nothing to copy.
    pub fn start_copy(
        &mut self,
        message: &MessageBuffer,
        len: usize,
        is_gpu_polled: bool,
    ) -> Result<u64> {
        let (Some(buffer_index), Some(bounce_key), 1..) =
            (message.buffer_index, message.bounce_key, len)
        else {
            return Ok(0);
        };
        let buffer = &mut self.buffers[buffer_index].buffer;
        let bounce_buffer = self.bounce_pool.get_mut(bounce_key);
        let gpu_range = message.range.get_subrange(0, len);
        let host_range = bounce_buffer.range.get_subrange(0, len);
        buffer.revalidate_buffer(gpu_range)?;
        let Some(gpu) = buffer.gpu() else { return Ok(0) };
        let direction =
            if self.policy.is_receiver { CopyDirection::ToGpu } else { CopyDirection::FromGpu };
        let request = CopyRequest {
            direction,
            gpu_range,
            host_address: host_range.start(),
            is_ordered: is_gpu_polled,
        };
        let staging = self.staging_engine.get_or_insert_with(|| {
            StagingEngine::new(gpu, Arc::clone(&self.policy), self.completed_copy_count)
        });
        let mut buffers =
            CommBuffers { buffers: &mut self.buffers, bounce_pool: &mut self.bounce_pool };
        staging.start_copy(CopyJob { request, buffer_index, bounce_key }, &mut buffers)
    }

    /// Returns the number of copies that have completed. They complete in order.
    #[inline]
    pub fn poll_copies(&mut self) -> Result<u64> {
        if let Some(staging) = &mut self.staging_engine {
            let mut buffers =
                CommBuffers { buffers: &mut self.buffers, bounce_pool: &mut self.bounce_pool };
            self.completed_copy_count = staging.poll_completed(&mut buffers)?;
            if self.is_staging_stale {
                self.retire_idle_staging();
            }
        }
        Ok(self.completed_copy_count)
    }

    /// Adds to `request` an RDMA read through each port that may have written to `message` and has
    /// no read yet. Returns whether no other port needs one. A staged copy needs no flush, because
    /// it completes only after its bytes are placed.
    pub fn start_flush(
        &mut self,
        message: &MessageBuffer,
        request: &mut FlushRequest,
    ) -> Result<bool> {
        let has_read = |request: &FlushRequest, port: &Arc<IbPort>| {
            request.iter().any(|flush_read| flush_read.uses_port(port))
        };
        let gpu_buffer = message
            .buffer_index
            .map(|buffer_index| &self.buffers[buffer_index].buffer)
            .filter(|buffer| buffer.gpu_range.is_some());
        for (port, mr) in gpu_buffer.map_or(&[][..], RegisteredBuffer::mrs) {
            let is_same_port = |other_port: &Arc<IbPort>| Arc::ptr_eq(other_port, port);
            let was_unflushed =
                self.unflushed_ports.extract_if(.., |other_port| is_same_port(other_port)).count()
                    > 0;
            let may_have_written = was_unflushed || self.policy.rails.iter().any(is_same_port);
            if may_have_written && !has_read(request, port) {
                let flush_read =
                    self.flusher.start_flush(port, mr.make_remote_address(message.range));
                request.try_push(flush_read).map_err(|_| {
                    error!(Internal, "iflush needs reads on more than {} ports", request.capacity())
                })?;
            }
        }
        Ok(self.unflushed_ports.is_empty()
            && self.policy.rails.iter().all(|port| has_read(request, port)))
    }

    /// Removes the completed reads from `request`, and returns whether none remains.
    pub fn poll_flush(&mut self, request: &mut FlushRequest) -> Result<bool> {
        while let Some(flush_read) = request.last_mut() {
            if !self.flusher.poll_read(flush_read)? {
                return Ok(false);
            }
            request.pop();
        }
        Ok(true)
    }

    /// Stops all copies and flushes. Leaks the bounce buffers if a CUDA copy cannot be stopped.
    pub fn stop_transfers(&mut self) {
        self.flusher = Flusher::default();
        if self.staging_engine.take().is_some_and(|staging| !staging.stop_engine()) {
            mem::forget(mem::take(&mut self.bounce_pool));
        }
    }

    /// Releases the MRs of the caller's buffers. A buffer that is used again is registered again.
    pub fn deregister_all_mrs(&mut self) {
        self.buffers.iter_mut().for_each(|(_, entry)| entry.buffer.deregister_all_mrs());
    }
}

impl Drop for MemoryManager {
    fn drop(&mut self) {
        self.stop_transfers();
    }
}
