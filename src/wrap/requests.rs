//! The data path: the remap check before each message, and the counting of requests.
//!
//! NCCL tests a request on the thread that posted it. So each thread keeps its own tables, and a
//! message takes no lock except for validation. A request that another thread tests is only missing
//! from the statistics.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::comm::{CommRecord, CommRegistry};
use super::pointer_map::DirectMap;
use crate::error::{Error, Result, error};
use crate::sys::address_range::AddressRange;

/// The number of sends with different tags that NCCL retries in turn on one comm.
const MAX_DEFERRED_SENDS: usize = 8;

thread_local! {
    static THREAD_TABLES: RefCell<ThreadTables> = RefCell::default();
}

#[derive(Default)]
struct ThreadTables {
    comms: DirectMap<Rc<ThreadComm>>,
    requests: DirectMap<PendingRequest>,
}

/// One thread's reference to a comm, which it clones without an atomic operation.
struct ThreadComm {
    record: Arc<CommRecord>,
    /// By tag, the address of a validated buffer for which the vendor has returned no request yet.
    deferred_addresses: [Cell<usize>; MAX_DEFERRED_SENDS],
}

struct PendingRequest {
    comm: Rc<ThreadComm>,
    /// 0 for a send.
    recv_buffer_count: usize,
    posted_bytes: usize,
    post_time: Option<Instant>,
}

/// One buffer of an `isend` or `irecv`.
#[derive(Clone, Copy)]
pub struct BufferArg {
    /// The vendor's `mhandle`.
    pub mr_handle: usize,
    /// The `data` parameter.
    pub address: usize,
    /// The `size` parameter.
    pub size_bytes: usize,
}

/// The parameters of an `isend` or `irecv`.
pub struct PostArguments<I> {
    /// The vendor's comm.
    pub comm: usize,
    /// The tag of a send, or `None` for a receive.
    pub send_tag: Option<i32>,
    /// An iterator of [`BufferArg`].
    pub buffers: I,
}

impl ThreadTables {
    #[inline(always)]
    fn find_comm(&mut self, registry: &CommRegistry, comm: usize) -> Option<Rc<ThreadComm>> {
        match self.comms.get(comm) {
            Some(thread_comm) if !thread_comm.record.is_closed() => Some(thread_comm.clone()),
            _ => self.add_comm(registry, comm),
        }
    }

    /// Also drops what is left of closed comms.
    #[cold]
    #[inline(never)]
    fn add_comm(&mut self, registry: &CommRegistry, comm: usize) -> Option<Rc<ThreadComm>> {
        let record = registry.find_comm(comm)?;
        self.comms.retain(|thread_comm| !thread_comm.record.is_closed());
        self.requests.retain(|request| !request.comm.record.is_closed());
        let thread_comm = Rc::new(ThreadComm { record, deferred_addresses: <_>::default() });
        self.comms.insert(comm, thread_comm.clone());
        Some(thread_comm)
    }
}

/// Returns `None` in a thread's exit handlers, when its tables have been dropped.
#[inline(always)]
fn with_tables<T>(use_tables: impl FnOnce(&mut ThreadTables) -> Option<T>) -> Option<T> {
    THREAD_TABLES.try_with(|tables| use_tables(&mut tables.borrow_mut())).ok().flatten()
}

impl ThreadComm {
    #[inline(never)]
    fn validate_buffers(&self, buffers: impl Iterator<Item = BufferArg>) -> Result<()> {
        for BufferArg { mr_handle, address, size_bytes } in buffers {
            if let Some(range) = AddressRange::new(address, size_bytes)
                && !range.is_empty()
                && self.record.is_stale(mr_handle, range)
            {
                let error = error!(
                    InvalidArgument,
                    "refused {range}: it was freed or remapped while it was registered, so the \
                     wrapped plugin could transfer the old memory. Deregister a buffer before \
                     freeing it. If a CUDA graph registered it, set NCCL_GRAPH_REGISTER=0"
                );
                self.record.record_failure(&error);
                return Err(error);
            }
        }
        Ok(())
    }
}

/// Validates the buffers of `post_arguments`, and calls `forward_post`, which returns the vendor's
/// request, or 0 if NCCL has to call again.
#[inline(always)]
pub fn post_request(
    registry: &CommRegistry,
    post_arguments: PostArguments<impl Iterator<Item = BufferArg> + Clone>,
    forward_post: impl FnOnce() -> Result<usize>,
) -> Result<()> {
    let PostArguments { comm, send_tag, buffers } = post_arguments;
    let Some(comm) = with_tables(|tables| tables.find_comm(registry, comm)) else {
        return forward_post().map(drop);
    };
    let (buffer_count, posted_bytes, last_address) =
        buffers.clone().fold((0, 0_usize, 0), |(buffer_count, total_bytes, _), buffer| {
            (buffer_count + 1, total_bytes.wrapping_add(buffer.size_bytes), buffer.address)
        });
    // NCCL spins on a post until the peer is ready, and each validation takes a lock of the CUDA
    // driver's. So the attempts between the first and the accepted one are not validated.
    let deferred_address =
        &comm.deferred_addresses[send_tag.unwrap_or(0) as usize % MAX_DEFERRED_SENDS];
    let (has_gpu_memory, is_retry) =
        (comm.record.has_gpu_memory(), deferred_address.take() == last_address);
    if has_gpu_memory && !is_retry {
        comm.validate_buffers(buffers.clone())?;
    }
    let request = forward_post().inspect_err(|error| comm.record.record_failure(error))?;
    if request == 0 {
        deferred_address.set(last_address);
        comm.record.counters.record_deferral();
        return Ok(());
    }
    if has_gpu_memory && is_retry {
        comm.validate_buffers(buffers)?;
    }
    let pending_request = PendingRequest {
        recv_buffer_count: if send_tag.is_some() { 0 } else { buffer_count },
        posted_bytes,
        post_time: comm.record.counters.record_post(),
        comm,
    };
    with_tables(|tables| {
        // A vendor that completes requests at once may return the same pointer for each.
        tables.requests.insert(request, pending_request).map(PendingRequest::record_replacement)
    });
    Ok(())
}

impl PendingRequest {
    #[cold]
    #[inline(never)]
    fn record_replacement(self) {
        self.record_completion(|_| None);
    }

    #[inline(always)]
    fn record_completion(self, sum_sizes: impl FnOnce(usize) -> Option<usize>) {
        let record = &self.comm.record;
        // The request of a closed comm was abandoned, and the vendor has reused its address.
        if !record.is_closed() {
            let received_bytes = Some(self.recv_buffer_count)
                .filter(|buffer_count| *buffer_count > 0)
                .and_then(sum_sizes);
            let size_bytes = received_bytes.unwrap_or(self.posted_bytes);
            let message_count = self.recv_buffer_count.max(1);
            record.counters.record_completion(message_count, size_bytes, self.post_time);
        }
    }
}

/// Counts `request`, which the vendor's `test` has reported as done. For a receive, `sum_sizes`
/// gets its number of buffers, and returns their received bytes if NCCL has asked for them.
#[inline(always)]
pub fn complete_request(request: usize, sum_sizes: impl FnOnce(usize) -> Option<usize>) {
    with_tables(|tables| {
        tables.requests.remove(request).map(|request| request.record_completion(sum_sizes))
    });
}

/// Records that the vendor's `test` has failed for `request`.
#[cold]
pub fn fail_request(request: usize, error: &Error) {
    if let Some(pending_request) = with_tables(|tables| tables.requests.remove(request)) {
        pending_request.comm.record.record_failure(error);
    }
}
