//! The worker threads that serve every data stream of the process.
//!
//! An epoll set is the run queue: a stream with tasks is armed with `EPOLLONESHOT`, so exactly one
//! worker gets it when its socket is ready.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use super::config::TcpConfig;
use super::cpu_quota::CpuQuota;
use super::stream_state::{StreamState, StreamWorkers};
use crate::sys::process::CloseOnFork;
use crate::sys::socket::Socket;
use crate::thread;
use crate::wire::control::Role;

/// Starts a worker whenever all are busy, up to a limit. Workers run until the process exits.
pub struct WorkerPool {
    /// Created for the first data stream.
    run_queue: OnceCell<Arc<RunQueue>>,
    /// Registered for the first connection.
    cpu_quota: OnceLock<Arc<CpuQuota>>,
    /// The product of `NCCL_SOCKET_NTHREADS` and `NCCL_NSOCKS_PERTHREAD`, if either is set.
    requested_stream_count: Option<usize>,
    /// `NCCL_SOCKET_NTHREADS` for each direction, which may exceed the CPU quota.
    requested_worker_count: usize,
}

/// A stream's entry in a [`WorkerPool`].
pub struct Registration {
    run_queue: Arc<RunQueue>,
    key: usize,
}

struct RunQueue {
    epoll: CloseOnFork<OwnedFd>,
    /// Indexed by the key in each epoll event.
    streams: Mutex<Slab<Arc<StreamState<Socket>>>>,
    worker_count: AtomicUsize,
    idle_worker_count: AtomicUsize,
    /// The greater of these two limits the workers.
    cpu_quota: Arc<CpuQuota>,
    requested_worker_count: usize,
}

impl WorkerPool {
    pub(super) fn new(config: &TcpConfig) -> Self {
        Self {
            run_queue: OnceCell::new(),
            cpu_quota: OnceLock::new(),
            requested_stream_count: config
                .thread_count
                .or(config.sockets_per_thread)
                .map(|_| config.thread_count.unwrap_or(1) * config.sockets_per_thread.unwrap_or(1)),
            requested_worker_count: config.thread_count.unwrap_or(0) * 2,
        }
    }

    #[inline]
    fn get_cpu_quota(&self) -> &Arc<CpuQuota> {
        self.cpu_quota.get_or_init(CpuQuota::register_process)
    }

    /// Returns the most data streams for a new connection. It may read `/proc`.
    pub(super) fn get_max_stream_count(&self) -> usize {
        let cpu_quota = self.get_cpu_quota();
        cpu_quota.recount_ranks();
        self.requested_stream_count.unwrap_or_else(|| cpu_quota.get_max_stream_count())
    }
}

impl StreamWorkers for WorkerPool {
    type Stream = Socket;
    type Registration = Registration;

    #[inline]
    fn record_large_message(&self) -> usize {
        let cpu_quota = self.get_cpu_quota();
        cpu_quota.record_activity();
        self.requested_stream_count.unwrap_or_else(|| cpu_quota.get_stream_count())
    }

    fn register_stream(&self, stream_state: &Arc<StreamState<Socket>>) -> io::Result<Registration> {
        let create_run_queue =
            || RunQueue::new(self.get_cpu_quota().clone(), self.requested_worker_count);
        let run_queue = self.run_queue.get_or_try_init(|| create_run_queue().map(Arc::new))?;
        let mut streams = run_queue.streams.lock();
        if run_queue.worker_count.load(Relaxed) == 0 {
            run_queue.spawn_worker()?;
        }
        let event_data = EventData::new_u64(streams.vacant_key() as u64);
        epoll::add(
            &*run_queue.epoll,
            stream_state.stream.as_fd(),
            event_data,
            EventFlags::ONESHOT,
        )?;
        Ok(Registration { run_queue: run_queue.clone(), key: streams.insert(stream_state.clone()) })
    }

    fn arm_stream(
        registration: &Registration,
        stream_state: &StreamState<Socket>,
    ) -> io::Result<()> {
        registration.run_queue.arm_stream(registration.key, stream_state)
    }

    fn unregister_stream(Registration { run_queue, key }: &Registration) {
        let stream_state = run_queue.streams.lock().remove(*key);
        _ = epoll::delete(&*run_queue.epoll, stream_state.stream.as_fd());
    }
}

impl RunQueue {
    fn new(cpu_quota: Arc<CpuQuota>, requested_worker_count: usize) -> io::Result<Self> {
        Ok(Self {
            epoll: CloseOnFork::new(epoll::create(CreateFlags::CLOEXEC)?),
            streams: Mutex::default(),
            worker_count: AtomicUsize::new(0),
            idle_worker_count: AtomicUsize::new(0),
            cpu_quota,
            requested_worker_count,
        })
    }

    fn arm_stream(&self, key: usize, stream_state: &StreamState<Socket>) -> io::Result<()> {
        let interest =
            if stream_state.role == Role::Sender { EventFlags::OUT } else { EventFlags::IN };
        let (event_data, flags) = (EventData::new_u64(key as u64), interest | EventFlags::ONESHOT);
        Ok(epoll::modify(&*self.epoll, stream_state.stream.as_fd(), event_data, flags)?)
    }

    /// Does nothing if the workers are at their limit.
    fn spawn_worker(self: &Arc<Self>) -> io::Result<()> {
        let max_worker_count =
            self.cpu_quota.cpus_per_rank().max(self.requested_worker_count).max(1);
        let increment_below_max =
            |worker_count| (worker_count < max_worker_count).then_some(worker_count + 1);
        if self.worker_count.fetch_update(Relaxed, Relaxed, increment_below_max).is_err() {
            return Ok(());
        }
        self.idle_worker_count.fetch_add(1, Relaxed);
        let run_queue = self.clone();
        thread::spawn_loop("rustnet-tcp", move || run_queue.run_iteration()).inspect_err(|_| {
            self.idle_worker_count.fetch_sub(1, Relaxed);
            self.worker_count.fetch_sub(1, Relaxed);
        })
    }

    fn run_iteration(self: &Arc<Self>) {
        let Some(key) = self.wait_for_stream() else { return };
        let Some(stream_state) = self.streams.lock().get(key).cloned() else { return };
        if self.idle_worker_count.fetch_sub(1, Relaxed) == 1 {
            // If no thread can be created, the existing workers serve all streams.
            _ = self.spawn_worker();
        }
        stream_state.process_tasks(|| self.arm_stream(key, &stream_state));
        self.idle_worker_count.fetch_add(1, Relaxed);
    }

    /// Blocks until a stream is ready, and returns its key. Spinning first made no collective
    /// faster, and cost 20% more CPU time.
    fn wait_for_stream(&self) -> Option<usize> {
        let mut event_buffer = [MaybeUninit::uninit()];
        let (events, _) = epoll::wait(&*self.epoll, &mut event_buffer, None).ok()?;
        events.first().map(|event| event.data.u64() as usize)
    }
}
