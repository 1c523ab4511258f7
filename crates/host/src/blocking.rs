//! Blocking operations on top of the non-blocking ABI, for benchmarks and tests.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Comm, Error, Handle, Listener, NetContext, Request, Result, Sizes, Status};

/// The requests that NCCL keeps in flight on one connection (`NCCL_STEPS`).
pub const MAX_IN_FLIGHT: usize = 8;

/// A policy for repeating a non-blocking call until it completes.
#[derive(Clone, Copy, Debug)]
pub struct Poller {
    /// The longest wait for one operation.
    pub timeout: Duration,
    /// The unsuccessful polls between two calls of `sched_yield`. At least 1.
    pub polls_per_yield: u32,
}

impl Poller {
    /// Yields after each poll with no progress, as NCCL's proxy thread does.
    pub const YIELDING: Self = Self { timeout: Duration::from_secs(120), polls_per_yield: 1 };
    /// Seldom yields, so that a latency sample contains no system call of the caller's.
    pub const SPINNING: Self = Self { polls_per_yield: 64, ..Self::YIELDING };

    /// Calls `poll_value` until it returns a value or an error. After the timeout, returns a
    /// [`Status::Timeout`] error that names `call_name`.
    pub fn poll_until<T>(
        self,
        call_name: &'static str,
        mut poll_value: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let mut first_yield_time = None;
        loop {
            for _ in 0..self.polls_per_yield {
                if let Some(value) = poll_value()? {
                    return Ok(value);
                }
            }
            if first_yield_time.get_or_insert_with(Instant::now).elapsed() >= self.timeout {
                let reason = format!("no progress for {:?}", self.timeout);
                return Err(Error { call_name, status: Status::Timeout, reason });
            }
            thread::yield_now();
        }
    }

    /// Connects from `device` to each of `handles`, and accepts once on each of `listeners`. All
    /// advance together, as in NCCL, so this thread may own both ends. The caller closes the
    /// listeners.
    pub fn connect_and_accept_comms(
        self,
        net: &NetContext,
        device: i32,
        handles: &mut [Handle],
        listeners: &[Listener],
    ) -> Result<ConnectedComms> {
        let mut send_comms = vec![None; handles.len()];
        let mut recv_comms = vec![None; listeners.len()];
        // The handshake may need a plugin thread, on a machine with few cores.
        Self { polls_per_yield: 1, ..self }.poll_until("connect or accept", || {
            for (comm, handle) in send_comms.iter_mut().zip(&mut *handles) {
                if comm.is_none() {
                    *comm = net.connect(device, handle)?;
                }
            }
            for (comm, &listener) in recv_comms.iter_mut().zip(listeners) {
                if comm.is_none() {
                    *comm = net.accept(listener)?;
                }
            }
            Ok(send_comms.iter().chain(&recv_comms).all(Option::is_some).then_some(()))
        })?;
        Ok(ConnectedComms {
            send_comms: send_comms.into_iter().flatten().collect(),
            recv_comms: recv_comms.into_iter().flatten().collect(),
        })
    }

    /// Tests `request` until it completes, and returns the size of each of its messages.
    pub fn wait_for_request(self, net: &NetContext, request: Request) -> Result<Sizes> {
        self.poll_until("test", || net.test(request))
    }
}

/// The result of [`Poller::connect_and_accept_comms`].
#[derive(Clone, Debug)]
pub struct ConnectedComms {
    /// One for each handle, in order.
    pub send_comms: Vec<Comm>,
    /// One for each listener, in order.
    pub recv_comms: Vec<Comm>,
}

/// A fixed number of sends or of receives on one comm, with up to [`MAX_IN_FLIGHT`] in flight.
///
/// Each method's `post_request` calls `isend` or `irecv` for the request with the given index.
pub struct Burst {
    request_count: usize,
    completed_count: usize,
    in_flight_requests: VecDeque<Request>,
}

impl Burst {
    /// Posts nothing yet. This is the only call that allocates.
    pub fn new(request_count: usize) -> Self {
        let in_flight_requests = VecDeque::with_capacity(MAX_IN_FLIGHT);
        Self { request_count, completed_count: 0, in_flight_requests }
    }

    /// Whether every request has completed.
    pub fn is_complete(&self) -> bool {
        self.completed_count == self.request_count
    }

    /// Blocks until no more requests may be posted, and tests none.
    pub fn fill_window(
        &mut self,
        poller: Poller,
        mut post_request: impl FnMut(usize) -> Result<Option<Request>>,
    ) -> Result<()> {
        while let Some(index) = self.find_next_index() {
            self.in_flight_requests
                .push_back(poller.poll_until("isend or irecv", || post_request(index))?);
        }
        Ok(())
    }

    /// Posts one request if the window has capacity, and tests only the oldest, as NCCL does.
    /// Returns that request's sizes if it has completed.
    pub fn poll(
        &mut self,
        net: &NetContext,
        post_request: impl FnOnce(usize) -> Result<Option<Request>>,
    ) -> Result<Option<Sizes>> {
        if let Some(index) = self.find_next_index() {
            self.in_flight_requests.extend(post_request(index)?);
        }
        let Some(&oldest_request) = self.in_flight_requests.front() else { return Ok(None) };
        let sizes = net.test(oldest_request)?;
        if sizes.is_some() {
            self.in_flight_requests.pop_front();
            self.completed_count += 1;
        }
        Ok(sizes)
    }

    /// The index of the request to post next, if one remains and the window has capacity.
    fn find_next_index(&self) -> Option<usize> {
        let index = self.completed_count + self.in_flight_requests.len();
        (index < self.request_count && self.in_flight_requests.len() < MAX_IN_FLIGHT)
            .then_some(index)
    }
}
