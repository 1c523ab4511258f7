//! The send comm: matches each send to a CTS, posts it, and posts it again after a failover.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::active_path::{ActivePath, get_specialized_path};
use super::comm::{Comm, CommBase, FastPathResult, make_stale_request_error};
use super::counters::{BlockedRequest, QueueState};
use super::request_ring::RequestRing;
use super::retired_path::RetiredPath;
use crate::error::{Result, error};
use crate::memory::{MessageBuffer, MrHandle, TransferBuffer};
use crate::stats::ActivityFlags;
use crate::stats::snapshot::BlockedOn;
use crate::sync::BiasedMutex;
use crate::sys::address_range::AddressRange;
use crate::transport::rdma::qp_set::SingleQp;
use crate::transport::rdma::send::RdmaSendPath;
use crate::transport::{
    Cts, DeliveryState, MAX_INFLIGHT, MAX_MESSAGE_BYTES, Path, PathFault, SendDescriptor, SendPath,
    TagMatcher, make_truncation_error,
};
use crate::wire::message::RecvState;

/// NCCL's send comm.
///
/// Invariant: a buffer that has been posted to the path stays valid. The `MemoryManager` holds it
/// until the path reports its completion, and whatever ends it sooner drops the path first.
#[derive(Default)]
pub struct SendComm {
    path: Option<ActivePath<dyn SendPath, RdmaSendPath<SingleQp>>>,
    /// Set only while `path` is not.
    retired_path: Option<RetiredPath<dyn SendPath>>,
    base: CommBase,
    requests: RequestRing<SendRequest>,
    matcher: TagMatcher<Cts>,
    /// The sends that have not been posted to the path, oldest first. They are posted in order.
    waiting_sends: VecDeque<WaitingSend>,
    /// How many sends `isend` has accepted.
    started_count: u64,
    /// The sequence number that the last deferred send would have had. NCCL retries until it is
    /// accepted.
    deferred_seq: Option<u32>,
    /// No new send is accepted during a migration.
    is_paused: bool,
    /// NCCL has closed the comm, whose path has yet to deliver its completed sends.
    is_lingering: bool,
    /// A send larger than its receive is truncated: see [`crate::compat::NetAbiQuirks::is_reg_global`].
    is_reg_global: bool,
}

/// What a resend needs. The keys and the receiver's buffer are found again on the next path.
struct SendRequest {
    buffer: MessageBuffer,
    tag: i32,
    /// The [`Cts::seq`] of the receive buffer that the send has matched on the path in use.
    recv_seq: Option<u32>,
    /// Identifies the copy from the GPU, if the send is staged.
    copy_seq: Option<u64>,
    is_done: bool,
}

/// A send that waits for a CTS, an MR, a staging copy, capacity, or an earlier send.
struct WaitingSend {
    seq: u32,
    cts: Option<Cts>,
    transfer: Option<TransferBuffer>,
}

impl WaitingSend {
    /// Finds the buffer to post, and starts the copy from the GPU if `request` is staged.
    fn prepare_transfer(
        &mut self,
        request: &mut SendRequest,
        base: &mut CommBase,
    ) -> Result<(), PathFault> {
        if self.transfer.is_none() {
            self.transfer = base.prepare_buffer(&mut request.buffer)?;
        }
        if self.transfer.is_some() && request.buffer.is_staged() && request.copy_seq.is_none() {
            let copy_seq = base.memory.start_copy(&request.buffer, request.buffer.len(), false);
            request.copy_seq = Some(copy_seq.map_err(PathFault::Fatal)?);
        }
        Ok(())
    }
}

impl SendRequest {
    #[inline(always)]
    fn new(buffer: MessageBuffer, tag: i32, cts: &Cts) -> Self {
        Self { buffer, tag, recv_seq: Some(cts.seq), copy_seq: None, is_done: false }
    }

    #[inline(always)]
    fn complete_request(&mut self, seq: u32, base: &mut CommBase) {
        self.is_done = true;
        base.memory.release_buffer(&mut self.buffer);
        base.record_completion(seq, self.buffer.len());
    }
}

impl SendComm {
    /// Returns a comm with no path. `is_reg_global` is the device's `regIsGlobal` property.
    pub fn new(base: CommBase, is_reg_global: bool) -> Self {
        let mut sender = Self::default();
        (sender.base, sender.is_reg_global) = (base, is_reg_global);
        sender
    }

    /// Starts a send of `range`, and returns its sequence number, or `None` if the caller has to
    /// retry.
    #[inline(always)]
    pub fn isend(
        &mut self,
        mr_handle: Option<MrHandle>,
        range: AddressRange,
        tag: i32,
    ) -> Result<Option<u32>> {
        self.base.record_data_call();
        self.base.ensure_not_failed()?;
        let mut buffer = self.base.memory.resolve_buffer(mr_handle, range)?;
        if let Some(error) = self.base.peer_close_error.clone() {
            return Err(self.record_failure(error));
        }
        // After a failover, the sends that are repeated take the new CTS entries first.
        let can_accept = self.waiting_sends.back().is_none_or(|send| send.cts.is_some())
            && !self.is_paused
            && self.requests.occupied_len() < MAX_INFLIGHT
            && self.base.memory.has_capacity(range.len());
        let path = match self.path.as_deref_mut() {
            Some(path) if can_accept && path.has_capacity() && !path.is_tag_paused(tag) => path,
            _ => {
                // NCCL makes no other call while it has no request in flight.
                self.make_progress();
                return self.base.ensure_not_failed().map(|()| self.defer_send());
            }
        };
        let Some(cts) = match_cts(&mut self.matcher, path, tag) else {
            return Ok(self.defer_send());
        };
        if range.len() > cts.capacity_bytes as usize {
            if !self.is_reg_global {
                return Err(self.record_failure(make_truncation_error(
                    range.len(),
                    cts.capacity_bytes as usize,
                )));
            }
            buffer.truncate(cts.capacity_bytes as usize);
        }
        let transfer = self.base.memory.acquire_buffer(&buffer);
        let seq = self.requests.push(SendRequest::new(buffer, tag, &cts));
        self.started_count += 1;
        self.base.counters.record_post(seq);
        let post_result = match transfer {
            Some(transfer) if self.waiting_sends.is_empty() => {
                // SAFETY: see the invariant on `SendComm`. GPU memory is staged on a path with no rails.
                unsafe { path.post_send(&make_descriptor(seq, tag, transfer, cts)) }
            }
            _ => self.queue_send(WaitingSend { seq, cts: Some(cts), transfer }),
        };
        if let Err(fault) = post_result {
            self.handle_fault(fault);
            self.base.ensure_not_failed()?;
        }
        Ok(Some(seq))
    }

    /// The fast path of [`Self::isend`], for a direct buffer whose CTS is the next and has no group.
    /// [`Comm::is_fast_path_ready`] must hold.
    #[inline(always)]
    pub fn try_isend(
        &mut self,
        mr_handle: MrHandle,
        range: AddressRange,
        tag: i32,
    ) -> FastPathResult<u32> {
        let Some(path) = get_specialized_path(&mut self.path) else {
            return FastPathResult::Declined;
        };
        if !path.has_capacity() || !path.is_whole_message(range.len()) || self.requests.is_full() {
            return FastPathResult::Declined;
        }
        let Some(cts) = path.peek_cts() else { return self.try_defer_send(mr_handle, range) };
        if cts.tag != tag || !cts.ends_group || range.len() > cts.capacity_bytes as usize {
            return FastPathResult::Declined;
        }
        let Some(buffer) = self.base.memory.find_message_buffer(mr_handle, range) else {
            return FastPathResult::Declined;
        };
        let Some(transfer) = self.base.memory.try_acquire_buffer(&buffer) else {
            return FastPathResult::Declined;
        };
        path.consume_cts();
        let seq = self.requests.push_within_capacity(SendRequest::new(buffer, tag, &cts));
        // SAFETY: see the invariant on `SendComm`.
        let post_result =
            unsafe { path.post_whole_message(&make_descriptor(seq, tag, transfer, cts)) };
        if let Err(fault) = post_result {
            self.handle_fault(fault);
        }
        self.started_count += 1;
        self.base.counters.record_post(seq);
        FastPathResult::Ready(seq)
    }

    /// An invalid buffer is an error even while there is no CTS.
    #[inline(always)]
    fn try_defer_send(&mut self, mr_handle: MrHandle, range: AddressRange) -> FastPathResult<u32> {
        if self.base.memory.find_message_buffer(mr_handle, range).is_none() {
            return FastPathResult::Declined;
        }
        self.defer_send();
        FastPathResult::Pending
    }

    #[inline(always)]
    fn defer_send(&mut self) -> Option<u32> {
        self.deferred_seq = Some(self.requests.next_seq());
        None
    }

    /// A staged send starts its copy now, even if those before it still wait for theirs.
    #[cold]
    #[inline(never)]
    fn queue_send(&mut self, mut send: WaitingSend) -> Result<(), PathFault> {
        let request = self.requests.get_mut(send.seq);
        let prepare_result =
            request.map_or(Ok(()), |request| send.prepare_transfer(request, &mut self.base));
        self.waiting_sends.push_back(send);
        prepare_result.and_then(|()| self.post_waiting_sends())
    }

    /// Once the send `seq` is done, frees its request and returns its size in bytes.
    #[inline(always)]
    pub fn test(&mut self, seq: u32) -> Result<Option<usize>> {
        if self.requests.get_mut(seq).is_some_and(|request| !request.is_done) {
            self.make_progress();
        }
        match self.take_done_request(seq) {
            FastPathResult::Ready(size_bytes) => return Ok(Some(size_bytes)),
            FastPathResult::Declined => return Err(make_stale_request_error(seq)),
            FastPathResult::Pending => {}
        }
        match self.base.peer_close_error.clone() {
            Some(error) => Err(self.record_failure(error)),
            None => self.base.ensure_not_failed().map(|()| None),
        }
    }

    /// The fast path of [`Self::test`]. [`Comm::is_fast_path_ready`] must hold.
    #[inline(always)]
    pub fn try_test(&mut self, seq: u32) -> FastPathResult<usize> {
        match self.take_done_request(seq) {
            FastPathResult::Pending => {}
            test_result => return test_result,
        }
        let Some(path) = get_specialized_path(&mut self.path) else {
            return FastPathResult::Declined;
        };
        let poll_result = path.poll_completions(
            #[inline(always)]
            |seq| complete_send(&mut self.requests, &mut self.base, seq),
        );
        if let Err(fault) = poll_result {
            self.handle_fault(fault);
            return FastPathResult::Declined;
        }
        self.take_done_request(seq)
    }

    /// Declines a `seq` that is not outstanding.
    #[inline(always)]
    fn take_done_request(&mut self, seq: u32) -> FastPathResult<usize> {
        let Some(request) = self.requests.get_mut(seq) else { return FastPathResult::Declined };
        if !request.is_done {
            return FastPathResult::Pending;
        }
        let size_bytes = request.buffer.len();
        self.requests.remove(seq);
        FastPathResult::Ready(size_bytes)
    }

    /// Whether NCCL holds a request that `test` has not reported done.
    #[inline(always)]
    pub fn has_requests(&self) -> bool {
        self.requests.occupied_len() > 0
    }

    /// Posts the waiting sends in order, up to the first that has to wait longer.
    #[inline(never)]
    fn post_waiting_sends(&mut self) -> Result<(), PathFault> {
        while let Some(path) = self.path.as_deref_mut()
            && let Some(send) = self.waiting_sends.front_mut()
            && let Some(request) = self.requests.get_mut(send.seq)
        {
            send.prepare_transfer(request, &mut self.base)?;
            send.cts = send.cts.or_else(|| match_cts(&mut self.matcher, path, request.tag));
            request.recv_seq = send.cts.map(|cts| cts.seq);
            let is_copied = match request.copy_seq {
                Some(copy_seq) => {
                    self.base.memory.poll_copies().map_err(PathFault::Fatal)? >= copy_seq
                }
                None => true,
            };
            let (Some(cts), Some(transfer)) = (send.cts, send.transfer) else { break };
            if !is_copied || !path.has_capacity() {
                break;
            }
            let descriptor = make_descriptor(send.seq, request.tag, transfer, cts);
            self.waiting_sends.pop_front();
            // SAFETY: see the invariant on `SendComm`. GPU memory is staged on a path with no rails.
            unsafe { path.post_send(&descriptor) }?;
        }
        Ok(())
    }

    fn poll_path(&mut self) -> Result<(), PathFault> {
        if !self.waiting_sends.is_empty() {
            self.post_waiting_sends()?;
        }
        let Some(path) = self.path.as_deref_mut() else { return Ok(()) };
        path.poll(&mut |seq| complete_send(&mut self.requests, &mut self.base, seq))
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    pub(super) fn completed_count(&self) -> u64 {
        self.base.message_count
    }

    /// Completes every send if a closing receiver reports that it has them all, since its NIC will
    /// acknowledge nothing more.
    pub(super) fn complete_from_peer_count(&mut self, received_count: u64) {
        if received_count == self.started_count && self.base.failure.is_none() {
            self.drop_path();
            self.waiting_sends.clear();
            for (seq, request) in self.requests.iter_mut().filter(|(_, request)| !request.is_done) {
                request.complete_request(seq, &mut self.base);
            }
        }
    }

    /// Destroys the path of `comm`, which is not locked meanwhile.
    pub(super) fn stop_path(comm: &BiasedMutex<Self>) {
        let mut sender = comm.lock();
        sender.retire_path();
        let Some(retired_path) = sender.retired_path.clone() else { return };
        drop(sender);
        retired_path.destroy_path(|_| {});
        comm.lock().retired_path = None;
    }

    /// Takes the path if no send uses it, so that the caller can destroy it at any later time.
    pub(super) fn take_drained_path(&mut self) -> Option<Box<dyn SendPath>> {
        if self.is_idle() { self.path.take().map(ActivePath::into_box) } else { None }
    }

    /// Continues on a new `path`, on which the messages that `recv_state` lacks are sent again.
    pub(super) fn resume_on_path(
        &mut self,
        path: Box<dyn SendPath>,
        recv_state: &RecvState,
    ) -> Result<()> {
        self.base.ensure_not_failed()?;
        self.drop_path();
        self.waiting_sends.clear();
        for (seq, request) in self.requests.iter_mut().filter(|(_, request)| !request.is_done) {
            // The message arrived but its acknowledgement was lost. The receiver may have reused the
            // buffer, so it must not be sent again.
            if request.recv_seq.take().is_some_and(|seq| !recv_state.empty_slot_seqs.contains(&seq))
            {
                request.complete_request(seq, &mut self.base);
            } else {
                self.waiting_sends.push_back(WaitingSend { seq, cts: None, transfer: None });
            }
        }
        if self.completed_count() != recv_state.received_count {
            return Err(error!(
                System,
                "{} messages were acknowledged, but {} reached the receiver's memory before its \
                 NIC failed. The rest cannot be sent again",
                self.completed_count(),
                recv_state.received_count
            ));
        }
        self.base.attach_path(&*path);
        self.path = Some(ActivePath::new(path));
        self.matcher = TagMatcher::default();
        self.is_paused = false;
        Ok(())
    }
}

#[inline(always)]
fn complete_send(requests: &mut RequestRing<SendRequest>, base: &mut CommBase, seq: u32) {
    if let Some(request) = requests.get_mut(seq) {
        request.complete_request(seq, base);
    }
}

#[inline(always)]
fn make_descriptor(seq: u32, tag: i32, transfer: TransferBuffer, cts: Cts) -> SendDescriptor {
    let TransferBuffer { range: buffer, keys, is_host_memory } = transfer;
    SendDescriptor { seq, tag, buffer, lkeys: keys, is_host_memory, cts }
}

#[inline(always)]
fn match_cts(matcher: &mut TagMatcher<Cts>, path: &mut dyn SendPath, tag: i32) -> Option<Cts> {
    if path.needs_cts() {
        matcher.match_tag(tag, || path.poll_cts())
    } else {
        Some(Cts { capacity_bytes: MAX_MESSAGE_BYTES as u32, ..Cts::default() })
    }
}

impl Drop for SendComm {
    /// Stops the path before the memory is deregistered.
    fn drop(&mut self) {
        self.drop_path();
    }
}

impl Comm for SendComm {
    fn base_mut(&mut self) -> &mut CommBase {
        &mut self.base
    }

    fn path_mut(&mut self) -> Option<&mut dyn Path> {
        self.path.as_deref_mut().map(|path| path as _)
    }

    fn drop_path(&mut self) {
        self.path = None;
        if let Some(retired_path) = self.retired_path.take() {
            retired_path.destroy_path(|_| {});
        }
    }

    fn retire_path(&mut self) {
        if let Some(path) = self.path.take() {
            self.retired_path = Some(RetiredPath::new(path.into_box()));
        }
    }

    #[inline]
    fn make_progress(&mut self) {
        self.poll_path().unwrap_or_else(|fault| self.handle_fault(fault));
    }

    fn should_retain_lock(&self) -> bool {
        self.base.is_on_rdma
            && (self.has_requests() || self.deferred_seq == Some(self.requests.next_seq()))
    }

    fn is_fast_path_ready(&mut self) -> bool {
        get_specialized_path(&mut self.path).is_some()
            && self.base.is_fast_path_ready()
            && self.waiting_sends.is_empty()
            && self.matcher.unmatched_recvs().is_empty()
            && !self.is_paused
    }

    fn is_idle(&self) -> bool {
        self.started_count == self.completed_count()
    }

    fn get_delivery_state(&self) -> DeliveryState {
        self.path.as_ref().map_or(DeliveryState::Delivered, |path| path.get_delivery_state())
    }

    fn split_off_lingering_comm(&mut self) -> Option<Self> {
        // A comm that is closed with an unfinished send is being aborted.
        if !self.is_idle() || self.get_delivery_state() == DeliveryState::Delivered {
            return None;
        }
        let mut lingering_comm = Self::default();
        (lingering_comm.path, lingering_comm.is_lingering) = (self.path.take(), true);
        let base = &mut lingering_comm.base;
        base.worker_waker = self.base.worker_waker.take();
        base.peer_host.clone_from(&self.base.peer_host);
        base.endpoints_label.clone_from(&self.base.endpoints_label);
        base.path_label.clone_from(&self.base.path_label);
        Some(lingering_comm)
    }

    fn has_pending_request(&mut self) -> bool {
        self.is_lingering || self.get_queue_state().oldest_request.is_some()
    }

    fn get_queue_state(&mut self) -> QueueState {
        let next_seq = self.requests.next_seq();
        self.deferred_seq.take_if(|deferred_seq| *deferred_seq != next_seq);
        let oldest_entry = self.requests.iter_mut().find(|(_, request)| !request.is_done);
        let first_waiting_seq = self.waiting_sends.front().map(|send| send.seq);
        let is_posted =
            oldest_entry.as_ref().is_some_and(|(seq, _)| Some(*seq) != first_waiting_seq);
        let is_busy = self.path.as_ref().is_some_and(|path| path.has_unacked_data(is_posted));
        let blocked_on = match &oldest_entry {
            _ if is_busy || self.path.is_none() => BlockedOn::Network,
            Some((_, request)) if !is_posted && request.recv_seq.is_some() => BlockedOn::Gpu,
            _ => BlockedOn::Peer,
        };
        let oldest_seq = oldest_entry.map(|(seq, _)| seq).or(self.deferred_seq);
        let activity = ActivityFlags { is_busy, has_partial_message: false };
        QueueState {
            next_seq,
            oldest_request: oldest_seq.map(|seq| BlockedRequest { seq, blocked_on }),
            activity,
        }
    }
}
