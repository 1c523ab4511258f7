//! The receive comm: posts a CTS for each buffer, collects receive completions, and flushes.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::active_path::{ActivePath, get_specialized_path};
use super::comm::{Comm, CommBase, FastPathResult, make_stale_request_error};
use super::counters::{BlockedRequest, QueueState};
use super::request_ring::RequestRing;
use super::retired_path::RetiredPath;
use crate::error::{Error, Result, error};
use crate::memory::{FlushRequest, MessageBuffer, MrHandle, TransferBuffer};
use crate::stats::ActivityFlags;
use crate::stats::snapshot::BlockedOn;
use crate::sync::BiasedMutex;
use crate::sys::address_range::AddressRange;
use crate::transport::rdma::qp_set::SingleQp;
use crate::transport::rdma::receive::RdmaRecvPath;
use crate::transport::{
    Cts, MAX_INFLIGHT, MAX_RECVS, Path, PathFault, RecvCallback, RecvDescriptor, RecvPath,
};
use crate::wire::message::RecvState;

/// One buffer of an `irecv` or `iflush`.
#[derive(Clone, Copy)]
pub struct RecvBuffer {
    /// The registration that contains `range`.
    pub mr_handle: Option<MrHandle>,
    /// The address and capacity.
    pub range: AddressRange,
    /// The tag of the send that it matches.
    pub tag: i32,
}

/// NCCL's receive comm.
///
/// Invariant: a buffer that has been posted to the path stays valid. The `MemoryManager` holds it
/// until the path reports its completion, and whatever ends it sooner drops the path first.
#[derive(Default)]
pub struct RecvComm {
    path: Option<ActivePath<dyn RecvPath, RdmaRecvPath<SingleQp>>>,
    /// Set only while `path` is not. It is drained, and not fenced, until the sender has stopped:
    /// some NICs drop the CQEs of acknowledged messages when a QP enters the error state.
    retired_path: Option<RetiredPath<dyn RecvPath>>,
    base: CommBase,
    queue: RecvQueue,
    flushes: RequestRing<FlushRequest>,
    /// `NCCL_GDR_FLUSH_DISABLE`.
    is_flush_disabled: bool,
}

#[derive(Default)]
struct RecvQueue {
    /// One for each posted buffer.
    slots: RequestRing<RecvSlot>,
    /// Oldest first.
    staging_copies: VecDeque<StagingCopy>,
    /// How many slots are not done.
    pending_count: usize,
    /// The groups that have not been posted to the path, oldest first. The first waits for an MR.
    deferred_groups: VecDeque<RecvGroup>,
}

struct RecvSlot {
    buffer: MessageBuffer,
    tag: i32,
    group: RecvGroup,
    is_gpu_polled: bool,
    /// Set when the message has arrived, in this buffer or in its bounce buffer.
    received_bytes: Option<usize>,
    is_done: bool,
}

impl RecvSlot {
    #[inline(always)]
    fn new(buffer: MessageBuffer, tag: i32, group: RecvGroup, is_gpu_polled: bool) -> Self {
        Self { buffer, tag, group, is_gpu_polled, received_bytes: None, is_done: false }
    }

    #[inline(always)]
    fn finish_transfer(&mut self, base: &mut CommBase) {
        self.is_done = true;
        base.memory.release_buffer(&mut self.buffer);
    }

    #[inline(always)]
    fn make_descriptor(&self, seq: u32, transfer: TransferBuffer) -> RecvDescriptor {
        let cts = Cts {
            seq,
            tag: self.tag,
            ends_group: false,
            capacity_bytes: transfer.range.len() as u32,
            address: transfer.range.start() as u64,
            rkeys: transfer.keys,
        };
        let is_gpu_polled = self.is_gpu_polled && !self.buffer.is_staged();
        RecvDescriptor { cts, buffer: transfer.range, is_gpu_polled }
    }
}

/// Posts the buffers of one group to `path`, which sends a CTS for each.
#[inline(always)]
fn post_descriptors(
    path: &mut (impl RecvPath + ?Sized),
    descriptors: &mut [RecvDescriptor],
) -> Result<(), PathFault> {
    let Some(last_descriptor) = descriptors.last_mut() else { return Ok(()) };
    last_descriptor.cts.ends_group = true;
    // SAFETY: see the invariant on `RecvComm`. GPU memory is staged on a path with no rails.
    unsafe { path.post_recv(descriptors) }
}

/// The buffers of one `irecv`, which have consecutive sequence numbers.
#[derive(Clone, Copy, PartialEq)]
struct RecvGroup {
    /// It also identifies the request.
    first_seq: u32,
    buffer_count: usize,
}

impl RecvGroup {
    #[inline(always)]
    fn iter_seqs(self) -> impl Iterator<Item = u32> {
        (0..self.buffer_count as u32).map(move |offset| self.first_seq.wrapping_add(offset))
    }
}

/// A copy from the bounce buffer of the slot `seq` to the GPU.
#[derive(Clone, Copy)]
struct StagingCopy {
    seq: u32,
    copy_seq: u64,
}

impl RecvComm {
    /// Returns a comm with no path.
    pub fn new(base: CommBase) -> Self {
        let mut receiver = Self::default();
        receiver.base = base;
        receiver
    }

    /// Sets whether [`Self::iflush`] does nothing.
    #[must_use]
    pub fn with_flush_disabled(mut self, is_flush_disabled: bool) -> Self {
        self.is_flush_disabled = is_flush_disabled;
        self
    }

    /// Posts a receive, and returns its sequence number, or `None` if the caller has to retry.
    /// `is_gpu_polled` says that a kernel may be polling the buffers.
    #[inline(always)]
    pub fn irecv(&mut self, buffers: &[RecvBuffer], is_gpu_polled: bool) -> Result<Option<u32>> {
        self.base.record_data_call();
        self.base.ensure_not_failed()?;
        let memory = &mut self.base.memory;
        let mut total_bytes = 0;
        for buffer in buffers {
            total_bytes += memory.resolve_buffer(buffer.mr_handle, buffer.range)?.len();
        }
        let slots = &mut self.queue.slots;
        if slots.occupied_len() + buffers.len() > MAX_INFLIGHT || !memory.has_capacity(total_bytes)
        {
            self.make_progress();
            return Ok(None);
        }
        let group = RecvGroup { first_seq: slots.next_seq(), buffer_count: buffers.len() };
        let mut descriptors = ArrayVec::<_, MAX_RECVS>::new();
        for (&RecvBuffer { mr_handle, range, tag }, seq) in buffers.iter().zip(group.iter_seqs()) {
            let buffer = memory.resolve_buffer(mr_handle, range)?;
            let transfer = memory.acquire_buffer(&buffer);
            let slot = RecvSlot::new(buffer, tag, group, is_gpu_polled);
            if let Some(transfer) = transfer {
                descriptors.push(slot.make_descriptor(seq, transfer));
            }
            slots.push(slot);
        }
        self.queue.pending_count += buffers.len();
        self.base.counters.record_post(group.first_seq);
        let is_ready = descriptors.len() == buffers.len() && self.queue.deferred_groups.is_empty();
        match self.path.as_deref_mut() {
            Some(path) if is_ready => match post_descriptors(path, &mut descriptors) {
                Ok(()) => return Ok(Some(group.first_seq)),
                Err(fault) => self.handle_fault(fault),
            },
            _ => self.post_or_defer_group(group),
        }
        self.base.ensure_not_failed().map(|()| Some(group.first_seq))
    }

    /// The fast path of [`Self::irecv`], for one direct buffer. Returns `None` to decline.
    /// [`Comm::is_fast_path_ready`] must hold.
    #[inline(always)]
    pub fn try_irecv(
        &mut self,
        mr_handle: MrHandle,
        range: AddressRange,
        tag: i32,
        is_gpu_polled: bool,
    ) -> Option<u32> {
        let path = get_specialized_path(&mut self.path)?;
        if self.queue.slots.is_full() {
            return None;
        }
        let buffer = self.base.memory.find_message_buffer(mr_handle, range)?;
        let transfer = self.base.memory.try_acquire_buffer(&buffer)?;
        let seq = self.queue.slots.next_seq();
        let slot = RecvSlot::new(
            buffer,
            tag,
            RecvGroup { first_seq: seq, buffer_count: 1 },
            is_gpu_polled,
        );
        let descriptor = slot.make_descriptor(seq, transfer);
        self.queue.slots.push_within_capacity(slot);
        self.queue.pending_count += 1;
        if let Err(fault) = post_descriptors(path, &mut [descriptor]) {
            self.handle_fault(fault);
        }
        self.base.counters.record_post(seq);
        Some(seq)
    }

    /// Defers `group` until its buffers are registered, and the groups before it are posted.
    #[cold]
    #[inline(never)]
    fn post_or_defer_group(&mut self, group: RecvGroup) {
        match self.post_cts(group) {
            Ok(true) => {}
            Ok(false) => self.queue.deferred_groups.push_back(group),
            Err(fault) => self.handle_fault(fault),
        }
    }

    /// Posts the buffers of `group` that are still empty to the path, which sends a CTS for each.
    /// Returns false, and posts none, while one is being registered or an earlier group is deferred.
    /// The buffers are validated in either case.
    fn post_cts(&mut self, group: RecvGroup) -> Result<bool, PathFault> {
        let Some(path) = self.path.as_deref_mut() else { return Ok(true) };
        let mut is_ready =
            self.queue.deferred_groups.front().is_none_or(|first_group| *first_group == group);
        let mut descriptors = ArrayVec::<_, MAX_RECVS>::new();
        for seq in group.iter_seqs() {
            let Some(slot) =
                self.queue.slots.get_mut(seq).filter(|slot| slot.received_bytes.is_none())
            else {
                continue;
            };
            let Some(transfer) = self.base.prepare_buffer(&mut slot.buffer)? else {
                is_ready = false;
                continue;
            };
            descriptors.push(slot.make_descriptor(seq, transfer));
        }
        if !is_ready {
            return Ok(false);
        }
        post_descriptors(path, &mut descriptors).map(|()| true)
    }

    #[cold]
    fn post_deferred_groups(&mut self) {
        while let Some(&group) = self.queue.deferred_groups.front() {
            match self.post_cts(group) {
                Ok(true) => _ = self.queue.deferred_groups.pop_front(),
                Ok(false) => return,
                Err(fault) => return self.handle_fault(fault),
            }
        }
    }

    /// Once the receive `seq` is done, calls `report_size` with the size in bytes of each message,
    /// frees the request, and returns true.
    #[inline(always)]
    pub fn test(&mut self, seq: u32, mut report_size: impl FnMut(usize)) -> Result<bool> {
        let first_slot = self.queue.slots.get_mut(seq).filter(|slot| slot.group.first_seq == seq);
        let Some(group) = first_slot.map(|slot| slot.group) else {
            return Err(make_stale_request_error(seq));
        };
        if !self.queue.is_done(group) {
            let previous_pending_count = self.queue.pending_count;
            self.make_progress();
            if self.queue.pending_count == previous_pending_count || !self.queue.is_done(group) {
                return self.ensure_can_complete().map(|()| false);
            }
        }
        for seq in group.iter_seqs() {
            let received_bytes = self.queue.slots.get_mut(seq).and_then(|slot| slot.received_bytes);
            report_size(received_bytes.unwrap_or_default());
            self.queue.slots.remove(seq);
        }
        Ok(true)
    }

    /// The fast path of [`Self::test`], for a receive of one buffer. Returns its size in bytes.
    /// [`Comm::is_fast_path_ready`] must hold.
    #[inline(always)]
    pub fn try_test(&mut self, seq: u32) -> FastPathResult<usize> {
        match self.queue.take_done_slot(seq) {
            FastPathResult::Pending => {}
            test_result => return test_result,
        }
        let Some(path) = get_specialized_path(&mut self.path) else {
            return FastPathResult::Declined;
        };
        let (previous_pending_count, mut first_error) = (self.queue.pending_count, None);
        let poll_result = path.poll_completions(
            #[inline(always)]
            |seq_low_byte, size_bytes| {
                self.queue.handle_recv_completion(
                    &mut self.base,
                    seq_low_byte,
                    size_bytes,
                    &mut first_error,
                );
            },
        );
        if let Err(fault) = merge_errors(first_error, poll_result) {
            self.handle_fault(fault);
            return FastPathResult::Declined;
        }
        if self.queue.pending_count == previous_pending_count {
            return FastPathResult::Pending;
        }
        self.queue.take_done_slot(seq)
    }

    /// Whether NCCL holds a receive that `test` has not reported done.
    #[inline(always)]
    pub fn has_requests(&self) -> bool {
        self.queue.slots.occupied_len() > 0
    }

    #[inline(always)]
    fn ensure_can_complete(&mut self) -> Result<()> {
        if let Some(error) = self.base.peer_close_error.clone()
            && self.queue.staging_copies.is_empty()
            && self.path.is_none()
        {
            self.record_failure(error);
        }
        self.base.ensure_not_failed()
    }

    /// Starts a GPUDirect flush of `buffers`, and returns its sequence number, or `None` if none is
    /// needed.
    pub fn iflush(&mut self, buffers: &[RecvBuffer]) -> Result<Option<u32>> {
        self.base.record_data_call();
        self.base.ensure_not_failed()?;
        if self.is_flush_disabled {
            return Ok(None);
        }
        // One read for each NIC is enough, since the buffers of a receive are on one GPU. But a
        // buffer that was staged, or arrived over an earlier path, may have no MR on that NIC.
        let mut flush_request = FlushRequest::new();
        for buffer in buffers.iter().rev().filter(|buffer| !buffer.range.is_empty()) {
            let message_buffer = self
                .base
                .memory
                .resolve_buffer(buffer.mr_handle, buffer.range.get_subrange(0, 1))?;
            let start_result = self.base.memory.start_flush(&message_buffer, &mut flush_request);
            if start_result.map_err(|error| self.record_failure(error))? {
                break;
            }
        }
        Ok((!flush_request.is_empty()).then(|| self.flushes.push(flush_request)))
    }

    /// Once the flush `seq` is done, frees its request and returns true.
    pub fn test_flush(&mut self, seq: u32) -> Result<bool> {
        self.base.ensure_not_failed()?;
        let Some(flush_request) = self.flushes.get_mut(seq) else {
            return Err(make_stale_request_error(seq));
        };
        let is_done = self
            .base
            .memory
            .poll_flush(flush_request)
            .map_err(|error| self.record_failure(error))?;
        if is_done {
            self.flushes.remove(seq);
        }
        Ok(is_done)
    }

    /// Drains the retired path, or fences it once the peer has closed.
    #[cold]
    fn poll_retired_path(&mut self) {
        if self.base.peer_close_error.is_some() {
            return self.drop_path();
        }
        let Some(retired_path) = &self.retired_path else { return };
        let drain_result = self.queue.collect_completions(&mut self.base, |on_receive| {
            retired_path.try_poll(|path| path.drain_completions(on_receive));
            Ok(())
        });
        drain_result.unwrap_or_else(|fault| self.handle_fault(fault));
    }

    pub(super) fn received_count(&self) -> u64 {
        self.base.message_count
    }

    /// Stops and destroys the path of `comm`, which is not locked meanwhile. The sender must have
    /// stopped.
    pub(super) fn fence_path(comm: &BiasedMutex<Self>) {
        let mut receiver = comm.lock();
        receiver.retire_path();
        let Some(retired_path) = receiver.retired_path.clone() else { return };
        drop(receiver);
        let mut completions = Vec::new();
        retired_path.destroy_path(|path| {
            path.fence_writes(&mut |seq_low_byte, size_bytes| {
                completions.push((seq_low_byte, size_bytes))
            });
        });
        let receiver = &mut *comm.lock();
        // An abort has taken the path, and may have deregistered the buffers.
        if receiver.retired_path.take().is_none() {
            return;
        }
        let fence_result = receiver.queue.collect_completions(&mut receiver.base, |on_receive| {
            for (seq_low_byte, size_bytes) in completions {
                on_receive(seq_low_byte, size_bytes);
            }
            Ok(())
        });
        fence_result.unwrap_or_else(|fault| receiver.handle_fault(fault));
    }

    /// Returns what has arrived. After [`Self::fence_path`], no late write can change that.
    pub(super) fn get_recv_state(&mut self) -> RecvState {
        let empty_slots =
            self.queue.slots.iter_mut().filter(|(_, slot)| slot.received_bytes.is_none());
        RecvState {
            empty_slot_seqs: empty_slots.map(|(seq, _)| seq).collect(),
            received_count: self.base.message_count,
        }
    }

    /// Continues on a new `path`, to which every empty buffer is posted.
    pub(super) fn resume_on_path(&mut self, path: Box<dyn RecvPath>) {
        self.base.attach_path(&*path);
        self.path = Some(ActivePath::new(path));
        let mut groups: Vec<_> = self.queue.slots.iter_mut().map(|(_, slot)| slot.group).collect();
        groups.dedup();
        self.queue.deferred_groups = groups.into();
        self.post_deferred_groups();
    }
}

impl RecvQueue {
    /// Runs `poll_path`, and completes each receive that it reports.
    #[inline(always)]
    fn collect_completions(
        &mut self,
        base: &mut CommBase,
        poll_path: impl FnOnce(RecvCallback<'_>) -> Result<(), PathFault>,
    ) -> Result<(), PathFault> {
        let mut first_error = None;
        let poll_result = poll_path(&mut |seq_low_byte, size_bytes| {
            self.handle_recv_completion(base, seq_low_byte, size_bytes, &mut first_error);
        });
        merge_errors(first_error, poll_result)
    }

    /// Completes a receive, unless an earlier one of this poll has set `first_error`.
    #[inline(always)]
    fn handle_recv_completion(
        &mut self,
        base: &mut CommBase,
        seq_low_byte: u8,
        size_bytes: usize,
        first_error: &mut Option<Error>,
    ) {
        if first_error.is_none()
            && let Err(error) = self.complete_recv(base, seq_low_byte, size_bytes)
        {
            *first_error = Some(error);
        }
    }

    /// Declines a `seq` that is not an outstanding receive of one buffer.
    #[inline(always)]
    fn take_done_slot(&mut self, seq: u32) -> FastPathResult<usize> {
        let Some(slot) = self.slots.get_mut(seq) else { return FastPathResult::Declined };
        if slot.group.buffer_count != 1 {
            return FastPathResult::Declined;
        }
        let (true, Some(size_bytes)) = (slot.is_done, slot.received_bytes) else {
            return FastPathResult::Pending;
        };
        self.slots.remove(seq);
        FastPathResult::Ready(size_bytes)
    }

    #[inline(always)]
    fn is_done(&mut self, group: RecvGroup) -> bool {
        group.iter_seqs().all(|seq| self.slots.get_mut(seq).is_some_and(|slot| slot.is_done))
    }

    #[inline(always)]
    fn complete_recv(
        &mut self,
        base: &mut CommBase,
        seq_low_byte: u8,
        size_bytes: usize,
    ) -> Result<()> {
        // The path reports only the low byte of the sequence number.
        let first_seq = self.slots.first_seq();
        let seq = first_seq.wrapping_add(seq_low_byte.wrapping_sub(first_seq as u8).into());
        let slot = self
            .slots
            .get_mut(seq)
            .filter(|slot| slot.received_bytes.is_none() && size_bytes <= slot.buffer.len());
        let Some(slot) = slot else { return Err(make_unmatched_write_error(size_bytes)) };
        slot.received_bytes = Some(size_bytes);
        if slot.buffer.is_staged() {
            start_staging_copy(&mut self.staging_copies, seq, slot, base)?;
        } else {
            slot.finish_transfer(base);
            self.pending_count -= 1;
        }
        base.record_completion(seq, size_bytes);
        Ok(())
    }

    fn finish_copies(&mut self, base: &mut CommBase) -> Result<()> {
        while let Some(&StagingCopy { seq, copy_seq }) = self.staging_copies.front()
            && base.memory.poll_copies()? >= copy_seq
        {
            self.staging_copies.pop_front();
            if let Some(slot) = self.slots.get_mut(seq) {
                slot.finish_transfer(base);
                self.pending_count -= 1;
            }
        }
        Ok(())
    }
}

/// An error in completing a receive is fatal, and so outranks a fault of the poll.
#[inline(always)]
fn merge_errors(
    completion_error: Option<Error>,
    poll_result: Result<(), PathFault>,
) -> Result<(), PathFault> {
    match completion_error {
        Some(error) => Err(PathFault::Fatal(error)),
        None => poll_result,
    }
}

/// Starts to copy the message that has arrived in the bounce buffer of `slot` to the GPU.
#[inline(never)]
fn start_staging_copy(
    staging_copies: &mut VecDeque<StagingCopy>,
    seq: u32,
    slot: &RecvSlot,
    base: &mut CommBase,
) -> Result<()> {
    let size_bytes = slot.received_bytes.unwrap_or_default();
    let copy_seq = base.memory.start_copy(&slot.buffer, size_bytes, slot.is_gpu_polled)?;
    staging_copies.push_back(StagingCopy { seq, copy_seq });
    Ok(())
}

#[cold]
#[inline(never)]
fn make_unmatched_write_error(size_bytes: usize) -> Error {
    error!(Remote, "the peer wrote {size_bytes} bytes with no matching CTS")
}

impl Drop for RecvComm {
    /// Stops the path before the memory is deregistered.
    fn drop(&mut self) {
        self.path = None;
        if let Some(retired_path) = self.retired_path.take() {
            retired_path.destroy_path(|_| {});
        }
    }
}

impl Comm for RecvComm {
    fn base_mut(&mut self) -> &mut CommBase {
        &mut self.base
    }

    fn path_mut(&mut self) -> Option<&mut dyn Path> {
        self.path.as_deref_mut().map(|path| path as _)
    }

    /// Fences first: messages that the NIC has acknowledged must be counted, as the sender has
    /// completed them.
    fn drop_path(&mut self) {
        self.retire_path();
        let Some(retired_path) = self.retired_path.take() else { return };
        let fence_result = self.queue.collect_completions(&mut self.base, |on_receive| {
            retired_path.destroy_path(|path| path.fence_writes(on_receive));
            Ok(())
        });
        fence_result.unwrap_or_else(|fault| self.handle_fault(fault));
    }

    fn retire_path(&mut self) {
        if let Some(path) = self.path.take() {
            self.retired_path = Some(RetiredPath::new(path.into_box()));
        }
    }

    #[inline(always)]
    fn make_progress(&mut self) {
        if !self.queue.deferred_groups.is_empty() {
            self.post_deferred_groups();
        }
        if let Some(path) = &mut self.path {
            self.queue
                .collect_completions(&mut self.base, |on_receive| path.poll(on_receive))
                .unwrap_or_else(|fault| self.handle_fault(fault));
        }
        if self.path.is_none() {
            self.poll_retired_path();
        }
        // A poll returns only one batch of completions, whereas the fence returns them all.
        if self.base.peer_close_error.is_some()
            && self.path.as_ref().is_some_and(|path| !path.delivers_after_peer_close())
        {
            self.drop_path();
        }
        if !self.queue.staging_copies.is_empty()
            && self.base.failure.is_none()
            && let Err(error) = self.queue.finish_copies(&mut self.base)
        {
            self.record_failure(error);
        }
    }

    fn should_retain_lock(&self) -> bool {
        self.base.is_on_rdma && (self.has_requests() || self.flushes.occupied_len() > 0)
    }

    fn is_fast_path_ready(&mut self) -> bool {
        get_specialized_path(&mut self.path).is_some()
            && self.base.is_fast_path_ready()
            && self.queue.deferred_groups.is_empty()
    }

    fn is_idle(&self) -> bool {
        self.queue.pending_count == 0 && self.flushes.occupied_len() == 0
    }

    fn get_queue_state(&mut self) -> QueueState {
        let next_seq = self.queue.slots.next_seq();
        let oldest_slot = self.queue.slots.iter_mut().find(|(_, slot)| !slot.is_done);
        let oldest_request = oldest_slot.map(|(seq, slot)| {
            let blocked_on = match (slot.received_bytes, &self.path) {
                (Some(_), _) => BlockedOn::Gpu,
                (None, Some(_)) => BlockedOn::Peer,
                (None, None) => BlockedOn::Network,
            };
            BlockedRequest { seq, blocked_on }
        });
        let is_busy = oldest_request.is_some_and(|request| request.blocked_on != BlockedOn::Gpu);
        let has_partial_message = self.path.as_ref().is_some_and(|path| path.has_partial_message());
        QueueState {
            next_seq,
            oldest_request,
            activity: ActivityFlags { is_busy, has_partial_message },
        }
    }
}
