//! Counts the verbs data-path calls, and keeps the mock NIC's work out of the timed plugin calls.
//!
//! During interception, a post only queues its WRs and a poll only reads a list. The mock executes
//! the WRs between plugin calls. The hooks' own overhead is measured, so that it can be subtracted.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::hint::black_box;
use std::sync::{LazyLock, OnceLock};
use std::time::Instant;
use std::{mem, ptr, slice, thread};

use anyhow::Result;
use libloading::Library;
use parking_lot::Mutex;
use rustnet_bindings::verbs::*;

use crate::{compute_median, measure_seconds};

/// The `wr_id` of an unsignaled WR that the interceptor signals. The transport never sees its CQE.
const INTERNAL_WR_ID: u64 = u64::MAX;

static INTERCEPTOR: Mutex<Option<Interceptor>> = Mutex::new(None);
/// The mock's functions, which the hooks replace.
static MOCK_OPS: OnceLock<DataPathOps> = OnceLock::new();
static HOOK_OVERHEAD: LazyLock<HookOverhead> = LazyLock::new(measure_hook_overhead);

thread_local! {
    /// Whether a hook is to set [`EVENT_TIME`].
    static IS_TIMING: Cell<bool> = const { Cell::new(false) };
    static EVENT_TIME: Cell<Option<Instant>> = const { Cell::new(None) };
}

const HOOKS: DataPathOps = DataPathOps {
    post_send: intercept_post_send,
    post_recv: intercept_post_recv,
    poll_cq: intercept_poll_cq,
};

/// The data-path members of `ibv_context_ops`.
struct DataPathOps {
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
}

#[derive(Default)]
struct Interceptor {
    deferred_sends: Vec<DeferredSend>,
    inline_data: Vec<u8>,
    deferred_recvs: Vec<DeferredRecv>,
    cqs: Vec<ShadowCq>,
    counters: Counters,
}

// SAFETY: the pointers are verbs objects, which any thread may use.
unsafe impl Send for Interceptor {}

#[derive(Clone, Copy)]
struct DeferredSend {
    qp: *mut ibv_qp,
    wr: ibv_send_wr,
    /// For an inline WR, `addr` is an offset in [`Interceptor::inline_data`].
    sge: ibv_sge,
}

struct DeferredRecv {
    qp: *mut ibv_qp,
    wr_id: u64,
}

/// The CQEs that have been polled from the mock's CQ, but not yet by the transport.
struct ShadowCq {
    cq: *mut ibv_cq,
    completions: VecDeque<ibv_wc>,
    /// How many of `completions` the transport may poll.
    visible_count: usize,
}

/// The transport's verbs operations since the last [`take_counters`].
#[derive(Clone, Copy, Default)]
pub struct Counters {
    /// Calls of `ibv_post_send` and `ibv_post_recv`.
    pub post_count: usize,
    /// WRs in those calls.
    pub wr_count: usize,
    /// CQEs returned by `ibv_poll_cq`.
    pub completion_count: usize,
    poll_count: usize,
}

/// The duration of one call of a hook.
struct HookOverhead {
    post_seconds: f64,
    poll_seconds: f64,
}

/// Installs the hooks in every open context of the mock.
pub fn start_interception() -> Result<()> {
    unsafe extern "C" fn install_hooks(context: *mut ibv_context) {
        // SAFETY: `context` is open, and a concurrent call reads the old or the new function.
        let ops = unsafe { &mut (*context).ops };
        if let (Some(post_send), Some(post_recv), Some(poll_cq)) = (
            ops.post_send.replace(HOOKS.post_send),
            ops.post_recv.replace(HOOKS.post_recv),
            ops.poll_cq.replace(HOOKS.poll_cq),
        ) {
            MOCK_OPS.get_or_init(|| DataPathOps { post_send, post_recv, poll_cq });
        }
    }
    type ContextVisitor = unsafe extern "C" fn(*mut ibv_context);
    LazyLock::force(&HOOK_OVERHEAD);
    // SAFETY: the library is the mock, which is already loaded, and that is its function's type.
    unsafe {
        let mock = Library::new("libibverbs.so.1")?;
        mock.get::<unsafe extern "C" fn(ContextVisitor)>("mock_for_each_context")?(install_hooks);
    }
    *INTERCEPTOR.lock() = Some(Interceptor::default());
    Ok(())
}

/// Discards the CQEs that were not polled, so the caller may only close the connections afterwards.
pub fn stop_interception() {
    if let Some(mut interceptor) = INTERCEPTOR.lock().take() {
        interceptor.execute_deferred_wrs();
    }
}

/// Executes every posted WR on the mock. The CQEs stay hidden from the transport.
pub fn execute_deferred_wrs() {
    if let Some(interceptor) = &mut *INTERCEPTOR.lock() {
        interceptor.execute_deferred_wrs();
    }
}

/// As [`execute_deferred_wrs`], and makes all CQEs visible to `ibv_poll_cq`.
pub fn publish_completions() {
    if let Some(interceptor) = &mut *INTERCEPTOR.lock() {
        interceptor.execute_deferred_wrs();
        for shadow_cq in &mut interceptor.cqs {
            shadow_cq.visible_count = shadow_cq.completions.len();
        }
    }
}

/// Returns the counters and resets them. They are zero outside interception.
pub fn take_counters() -> Counters {
    let mut interceptor = INTERCEPTOR.lock();
    interceptor.as_mut().map(|interceptor| mem::take(&mut interceptor.counters)).unwrap_or_default()
}

/// Runs `operation`, and returns when it first called `ibv_post_send` or got a CQE from `ibv_poll_cq`.
pub fn find_event_time<T>(operation: impl FnOnce() -> T) -> (T, Option<Instant>) {
    IS_TIMING.set(true);
    let output = operation();
    IS_TIMING.set(false);
    (output, EVENT_TIME.take())
}

fn record_event_time() {
    if IS_TIMING.replace(false) {
        EVENT_TIME.set(Some(Instant::now()));
    }
}

fn measure_hook_overhead() -> HookOverhead {
    const CALL_COUNT: usize = 64;
    const SAMPLE_COUNT: usize = 101;
    let measure_hook = |call_hook: &mut dyn FnMut() -> c_int| {
        *INTERCEPTOR.lock() = Some(Interceptor::default());
        let duration_seconds = compute_median((0..SAMPLE_COUNT).map(|_| {
            if let Some(interceptor) = &mut *INTERCEPTOR.lock() {
                interceptor.deferred_sends.clear();
            }
            measure_seconds(|| (0..CALL_COUNT).for_each(|_| _ = call_hook())).1 / CALL_COUNT as f64
        }));
        *INTERCEPTOR.lock() = None;
        duration_seconds
    };
    let (mut wr, mut cq) = (ibv_send_wr::default(), ibv_cq::default());
    let (hooks, null_qp) = (black_box(HOOKS), ptr::null_mut());
    // SAFETY: the interceptor only queues these calls, and is dropped before it executes them.
    unsafe {
        HookOverhead {
            post_seconds: measure_hook(&mut || {
                (hooks.post_send)(null_qp, &mut wr, ptr::null_mut())
            }),
            poll_seconds: measure_hook(&mut || (hooks.poll_cq)(&mut cq, 0, ptr::null_mut())),
        }
    }
}

impl Counters {
    /// The time that the counted calls spent in the hooks.
    pub fn overhead_seconds(self) -> f64 {
        self.post_count as f64 * HOOK_OVERHEAD.post_seconds
            + self.poll_count as f64 * HOOK_OVERHEAD.poll_seconds
    }
}

impl Interceptor {
    /// Stores the index in `cqs` in `async_events_completed`, which the mock does not use.
    ///
    /// # Safety
    /// `cq` must be a live CQ.
    unsafe fn get_or_insert_cq(&mut self, cq: *mut ibv_cq) -> &mut ShadowCq {
        // SAFETY: `cq` is live, and the lock of `INTERCEPTOR` is held.
        let index = unsafe { &mut (*cq).async_events_completed };
        if self.cqs.get(*index as usize).is_none_or(|shadow_cq| shadow_cq.cq != cq) {
            *index = self.cqs.len() as u32;
            self.cqs.push(ShadowCq { cq, completions: VecDeque::new(), visible_count: 0 });
        }
        &mut self.cqs[*index as usize]
    }

    fn execute_deferred_wrs(&mut self) {
        let ops = MOCK_OPS.wait();
        // SAFETY: the QPs and CQs live until interception stops, and each WR outlives its post.
        unsafe {
            for DeferredRecv { qp, wr_id } in self.deferred_recvs.drain(..) {
                let mut wr = ibv_recv_wr { wr_id, ..Default::default() };
                assert_eq!((ops.post_recv)(qp, &mut wr, &mut ptr::null_mut()), 0);
            }
            for index in 0..self.deferred_sends.len() {
                let DeferredSend { qp, mut wr, mut sge } = self.deferred_sends[index];
                self.get_or_insert_cq((*qp).send_cq);
                if wr.send_flags & IBV_SEND_INLINE != 0 {
                    sge.addr += self.inline_data.as_ptr() as u64;
                }
                if wr.send_flags & IBV_SEND_SIGNALED == 0 {
                    wr.wr_id = INTERNAL_WR_ID;
                }
                wr.send_flags |= IBV_SEND_SIGNALED;
                (wr.next, wr.sg_list) = (ptr::null_mut(), &raw mut sge);
                assert_eq!((ops.post_send)(qp, &mut wr, &mut ptr::null_mut()), 0);
            }
        }
        self.wait_for_completions(self.deferred_sends.len());
        self.deferred_sends.clear();
        self.inline_data.clear();
    }

    /// Moves CQEs from the mock's CQs to the shadow CQs, until that many sends have completed.
    fn wait_for_completions(&mut self, mut pending_send_count: usize) {
        let (ops, mut wc) = (MOCK_OPS.wait(), ibv_wc::default());
        // One more pass follows the last send completion, to collect the receiver's CQE.
        let mut remaining_pass_count = if pending_send_count > 0 { 2 } else { 0 };
        while remaining_pass_count > 0 {
            thread::yield_now();
            for shadow_cq in &mut self.cqs {
                // SAFETY: the CQs live until interception stops, and `wc` holds one CQE.
                while unsafe { (ops.poll_cq)(shadow_cq.cq, 1, &mut wc) } == 1 {
                    assert_eq!(wc.status, IBV_WC_SUCCESS);
                    if wc.opcode & IBV_WC_RECV == 0 {
                        pending_send_count = pending_send_count.saturating_sub(1);
                    }
                    if wc.wr_id != INTERNAL_WR_ID {
                        shadow_cq.completions.push_back(wc);
                    }
                }
            }
            if pending_send_count == 0 {
                remaining_pass_count -= 1;
            }
        }
    }
}

unsafe extern "C" fn intercept_post_send(
    qp: *mut ibv_qp,
    mut next_wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    record_event_time();
    // SAFETY: the caller follows `ibv_post_send`'s contract. Neither transport uses several SGEs.
    unsafe {
        let Some(interceptor) = &mut *INTERCEPTOR.lock() else {
            return (MOCK_OPS.wait().post_send)(qp, next_wr, bad_wr);
        };
        interceptor.counters.post_count += 1;
        while let Some(wr) = next_wr.as_ref() {
            let mut sge = if wr.num_sge > 0 { *wr.sg_list } else { ibv_sge::default() };
            if wr.send_flags & IBV_SEND_INLINE != 0 && sge.length > 0 {
                let payload = slice::from_raw_parts(sge.addr as *const u8, sge.length as usize);
                sge.addr = interceptor.inline_data.len() as u64;
                interceptor.inline_data.extend_from_slice(payload);
            }
            interceptor.deferred_sends.push(DeferredSend { qp, wr: *wr, sge });
            interceptor.counters.wr_count += 1;
            next_wr = wr.next;
        }
    }
    0
}

unsafe extern "C" fn intercept_post_recv(
    qp: *mut ibv_qp,
    mut next_wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller follows `ibv_post_recv`'s contract. Neither transport passes an SGE.
    unsafe {
        let Some(interceptor) = &mut *INTERCEPTOR.lock() else {
            return (MOCK_OPS.wait().post_recv)(qp, next_wr, bad_wr);
        };
        interceptor.counters.post_count += 1;
        while let Some(wr) = next_wr.as_ref() {
            interceptor.deferred_recvs.push(DeferredRecv { qp, wr_id: wr.wr_id });
            interceptor.counters.wr_count += 1;
            next_wr = wr.next;
        }
    }
    0
}

unsafe extern "C" fn intercept_poll_cq(cq: *mut ibv_cq, capacity: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: the caller follows `ibv_poll_cq`'s contract.
    let completion_count = unsafe {
        let Some(interceptor) = &mut *INTERCEPTOR.lock() else {
            return (MOCK_OPS.wait().poll_cq)(cq, capacity, wc);
        };
        let shadow_cq = interceptor.get_or_insert_cq(cq);
        let completion_count = shadow_cq.visible_count.min(capacity as usize);
        for index in 0..completion_count {
            wc.add(index).write(shadow_cq.completions.pop_front().unwrap_or_default());
        }
        shadow_cq.visible_count -= completion_count;
        interceptor.counters.poll_count += 1;
        interceptor.counters.completion_count += completion_count;
        completion_count as c_int
    };
    if completion_count > 0 {
        record_event_time();
    }
    completion_count
}
