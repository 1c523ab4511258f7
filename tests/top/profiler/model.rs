//! A model of the profiler calls that NCCL makes for one rank, through the exported tables.
//!
//! The sequences are derived from NCCL's source, at 2.27.7, 2.28.9 and 2.32.7: `src/plugin/profiler.cc`,
//! `hostStreamPlanTask` in `enqueue.cc`, and the progress functions in `src/transport/net.cc`. None was
//! recorded from a running NCCL.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::LazyLock;
use std::{mem, process};

use libloading::os::unix::Library;
use rustnet_bindings::nccl::*;

pub type Handle = *mut c_void;

/// NCCL leaves this in the bytes that it does not set.
const POISON_BYTE: u8 = 0xa5;
const CHANNEL_COUNT: u8 = 2;

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: the library under test.
    unsafe { Library::new("librustnet.so") }.unwrap()
});

/// The arguments of a collective, and NCCL's choice of algorithm.
#[derive(Clone, Copy)]
pub struct Collective {
    pub function: &'static CStr,
    pub data_type: &'static CStr,
    pub element_bytes: usize,
    pub element_count: usize,
    pub algorithm: &'static CStr,
}

pub const ALL_REDUCE: Collective = Collective {
    function: c"AllReduce",
    data_type: c"ncclBfloat16",
    element_bytes: 2,
    element_count: 2 << 20,
    algorithm: c"RING",
};
pub const ALL_GATHER: Collective =
    Collective { function: c"AllGather", element_count: 1024, ..ALL_REDUCE };

/// The arguments of `init`.
#[derive(Clone, Copy)]
pub struct CommunicatorSpec {
    pub abi_version: u32,
    pub id: u64,
    pub rank_count: i32,
    pub node_count: i32,
}

impl CommunicatorSpec {
    /// Four ranks, each on its own node.
    pub fn new(id: u64) -> Self {
        Self { abi_version: 5, id, rank_count: 4, node_count: 4 }
    }

    pub fn init_rank(self, rank: i32) -> ModelledRank {
        let Self { abi_version, id, rank_count, node_count } = self;
        let (mut context, mut event_mask) = (null_mut(), 0);
        // SAFETY: each symbol has its version's layout, and the two differ only in `init`.
        let table = unsafe {
            let table =
                *LIBRARY.get::<*const c_void>(format!("ncclProfiler_v{abi_version}")).unwrap();
            let status = if abi_version == 4 {
                let init = (*table.cast::<ncclProfiler_v4_t>()).init.unwrap();
                init(
                    &mut context,
                    &mut event_mask,
                    ptr::null(),
                    id,
                    node_count,
                    rank_count,
                    rank,
                    None,
                )
            } else {
                let init = (*table.cast::<ncclProfiler_v5_t>()).init.unwrap();
                init(
                    &mut context,
                    id,
                    &mut event_mask,
                    c"tp".as_ptr(),
                    node_count,
                    rank_count,
                    rank,
                    None,
                )
            };
            assert_eq!(status, ncclSuccess);
            *table.cast::<ncclProfiler_v5_t>()
        };
        ModelledRank { table, spec: self, context, event_mask, rank }
    }

    /// Creates every rank in this process.
    pub fn init_ranks(self) -> Vec<ModelledRank> {
        (0..self.rank_count).map(|rank| self.init_rank(rank)).collect()
    }
}

#[derive(Clone, Copy)]
pub struct ModelledRank {
    table: ncclProfiler_v5_t,
    spec: CommunicatorSpec,
    pub context: Handle,
    pub event_mask: c_int,
    pub rank: i32,
}

/// An operation that has been launched, and its open events.
pub struct LaunchedOperation {
    rank: ModelledRank,
    pub task: Handle,
    proxy_ops: Vec<Handle>,
    send_steps: Vec<Handle>,
    kernels: Vec<Handle>,
}

impl ModelledRank {
    /// Returns null without a call if the mask excludes `event_type`.
    fn start_event(
        &self,
        event_type: c_int,
        parent: Handle,
        set_fields: impl FnOnce(&mut ncclProfilerEventFields_t),
    ) -> Handle {
        let is_ancestor =
            [ncclProfileGroup, ncclProfileGroupApi, ncclProfileP2pApi].contains(&event_type);
        if (self.event_mask & event_type == 0 && !is_ancestor)
            || (self.spec.abi_version == 4 && event_type > 0xff)
        {
            return null_mut();
        }
        // SAFETY: every member of the descriptor, and of the union as a whole, allows any bytes.
        let mut descriptor: ncclProfilerEventDescr_v5_t =
            unsafe { mem::transmute([POISON_BYTE; 112]) };
        descriptor.type_ = match self.spec.abi_version {
            4 => descriptor.type_ & !0xff | event_type as u64,
            _ => event_type as u64,
        };
        (descriptor.parentObj, descriptor.rank) = (parent, self.rank);
        set_fields(&mut descriptor.fields);
        let stale_event = ptr::without_provenance_mut(1);
        let mut event = stale_event;
        // SAFETY: the pointers are to locals.
        let status =
            unsafe { self.table.startEvent.unwrap()(self.context, &mut event, &mut descriptor) };
        assert_eq!(status, ncclSuccess);
        assert_ne!(event, stale_event);
        event
    }

    /// Starts a `Coll` or `P2p` event in a new group. NCCL 2.27 makes the group its parent, and emits
    /// it only if the group's handle is not null.
    fn start_task(
        &self,
        event_type: c_int,
        call: Handle,
        set_fields: impl FnOnce(&mut ncclProfilerEventFields_t),
    ) -> Handle {
        let group = self.start_event(ncclProfileGroup, null_mut(), |_| {});
        let task = match self.spec.abi_version {
            4 if group.is_null() => null_mut(),
            4 => self.start_event(event_type, group, set_fields),
            _ => self.start_event(event_type, call, set_fields),
        };
        self.stop_event(group);
        task
    }

    fn stop_event(&self, event: Handle) {
        // SAFETY: the plugin returned `event`.
        assert!(event.is_null() || unsafe { self.table.stopEvent.unwrap()(event) } == ncclSuccess);
    }

    fn record_state(&self, event: Handle, event_state: c_int, gpu_time_ns: u64) {
        let mut arguments = ncclProfilerEventStateArgs_t { pTimer: gpu_time_ns };
        if !event.is_null() {
            // SAFETY: the plugin returned `event`, and `arguments` is a local.
            let status =
                unsafe { self.table.recordEventState.unwrap()(event, event_state, &mut arguments) };
            assert_eq!(status, ncclSuccess);
        }
    }

    pub fn finalize(&self) {
        // SAFETY: the plugin returned the context.
        assert_eq!(unsafe { self.table.finalize.unwrap()(self.context) }, ncclSuccess);
    }

    /// The application's call. Returns the parent of its launches.
    pub fn call_collective(&self, collective: Collective, is_captured: bool) -> Handle {
        let group = self.start_event(ncclProfileGroupApi, null_mut(), |_| {});
        let event = self.start_event(ncclProfileCollApi, group, |fields| {
            fields.collApi = ncclProfilerCollApi_t {
                func: collective.function.as_ptr(),
                count: collective.element_count,
                datatype: collective.data_type.as_ptr(),
                root: 0,
                stream: null_mut(),
                graphCaptured: is_captured,
            }
        });
        self.stop_event(event);
        event
    }

    /// `hostStreamPlanTask`, which runs at an eager launch and at each replay that has proxy work.
    pub fn launch_collective(&self, collective: Collective, call: Handle) -> LaunchedOperation {
        let is_converted = [c"AllGather", c"Broadcast"].contains(&collective.function);
        let task = self.start_task(ncclProfileColl, call, |fields| {
            fields.coll = ncclProfilerColl_t {
                func: collective.function.as_ptr(),
                count: collective.element_count
                    * if is_converted { collective.element_bytes } else { 1 },
                datatype: if is_converted { c"ncclInt8" } else { collective.data_type }.as_ptr(),
                nChannels: CHANNEL_COUNT,
                algo: collective.algorithm.as_ptr(),
                proto: c"SIMPLE".as_ptr(),
                ..Default::default()
            }
        });
        self.finish_launch(task)
    }

    fn finish_launch(&self, task: Handle) -> LaunchedOperation {
        self.stop_event(task);
        LaunchedOperation {
            rank: *self,
            task,
            proxy_ops: Vec::new(),
            send_steps: Vec::new(),
            kernels: Vec::new(),
        }
    }

    /// An eager collective that has no network work on this rank.
    pub fn enqueue_collective(&self, collective: Collective) -> LaunchedOperation {
        self.launch_collective(collective, self.call_collective(collective, false))
    }

    /// An eager collective over a ring of nodes, which the GPU has reached.
    pub fn enter_collective(&self, collective: Collective) -> LaunchedOperation {
        self.enqueue_collective(collective).start_ring().start_gpu()
    }

    /// A send or receive whose proxy operation is in progress.
    pub fn post_p2p(&self, function: &CStr, peer: i32) -> LaunchedOperation {
        let call = self.start_event(ncclProfileP2pApi, null_mut(), |_| {});
        let task = self.start_task(ncclProfileP2p, call, |fields| {
            fields.p2p = ncclProfilerP2p_t {
                func: function.as_ptr(),
                datatype: c"ncclFloat32".as_ptr(),
                count: 8,
                peer,
                ..Default::default()
            }
        });
        self.finish_launch(task).run_proxy_ops(&[(peer, function == c"Send")])
    }

    /// Queues a proxy operation for `task`, which the process `pid` has launched.
    pub fn queue_proxy_op(&self, task: Handle, pid: u32, peer: i32, is_send: bool) -> Handle {
        self.start_event(ncclProfileProxyOp, task, |fields| {
            fields.proxyOp = ncclProfilerProxyOp_t {
                pid: pid as i32,
                peer,
                isSend: is_send.into(),
                ..Default::default()
            }
        })
    }

    pub fn start_step(&self, proxy_op: Handle, step: i32) -> Handle {
        self.start_event(ncclProfileProxyStep, proxy_op, |fields| fields.proxyStep.step = step)
    }
}

impl LaunchedOperation {
    /// Queues a proxy operation for each peer and direction, and then begins each with its first step.
    fn run_proxy_ops(mut self, transfers: &[(i32, bool)]) -> Self {
        let rank = self.rank;
        self.proxy_ops = transfers
            .iter()
            .map(|&(peer, is_send)| rank.queue_proxy_op(self.task, process::id(), peer, is_send))
            .collect();
        for (&proxy_op, &(_, is_send)) in self.proxy_ops.iter().zip(transfers) {
            rank.record_state(proxy_op, ncclProfilerProxyOpInProgress_v4, 0);
            let step = rank.start_step(proxy_op, 0);
            rank.record_state(
                step,
                if is_send {
                    ncclProfilerProxyStepSendGPUWait
                } else {
                    ncclProfilerProxyStepRecvWait
                },
                0,
            );
            self.send_steps.extend(is_send.then_some(step));
        }
        self
    }

    /// The proxy thread begins to receive from the previous rank and to send to the next.
    pub fn start_ring(self) -> Self {
        let (rank, rank_count) = (self.rank.rank, self.rank.spec.rank_count);
        let transfers =
            [((rank + rank_count - 1) % rank_count, false), ((rank + 1) % rank_count, true)];
        self.run_proxy_ops(&transfers.repeat(CHANNEL_COUNT.into()))
    }

    /// The GPU reaches the kernel, at 1 s by its clock, and produces the data of the first sends.
    pub fn start_gpu(mut self) -> Self {
        let start_channel = |channel| {
            self.rank.start_event(ncclProfileKernelCh, self.task, |fields| {
                fields.kernelCh =
                    ncclProfilerKernelCh_t { channelId: channel, pTimer: 1_000_000_000 }
            })
        };
        self.kernels = (0..CHANNEL_COUNT).map(start_channel).collect();
        for &step in &self.send_steps {
            self.rank.record_state(step, ncclProfilerProxyStepSendPeerWait_v4, 0);
            self.rank.record_state(step, ncclProfilerProxyStepSendWait, 0);
        }
        self
    }

    /// Each proxy operation takes one more step.
    pub fn advance_steps(&self, step: i32) {
        self.proxy_ops
            .iter()
            .for_each(|&proxy_op| self.rank.stop_event(self.rank.start_step(proxy_op, step)));
    }

    /// Every event ends. The kernel has taken 1 ms by the GPU's clock.
    pub fn finish_events(self) {
        self.send_steps
            .iter()
            .chain(&self.proxy_ops)
            .for_each(|&event| self.rank.stop_event(event));
        for &kernel in &self.kernels {
            self.rank.record_state(kernel, ncclProfilerKernelChStop, 1_001_000_000);
            self.rank.stop_event(kernel);
        }
    }
}
