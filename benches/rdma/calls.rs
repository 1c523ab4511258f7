//! CPU time inside `isend`, `irecv` and `test`, and the verbs operations that they cause.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyhow::{Context, Result, ensure};
use rustnet_bindings::nccl::{ncclNet_v12_t, ncclResult_t};
use rustnet_host::{NetContext, Plugin, Request};

use crate::pattern::{self, Call, MAX_MESSAGE_BYTES, TRACES};
use crate::transport::{Connection, RECEIVER, SENDER, TransportUnderTest};
use crate::{Comparison, compute_median, instructions, measure_seconds, verbs_counters};

/// A call that takes longer than this was preempted, and is excluded from the total.
const PREEMPTION_THRESHOLD_SECONDS: f64 = 8e-6;
/// One sample replays a trace at least this often, summed over its connections.
const MIN_REPLAY_COUNT: usize = 8;
const MAX_CALL_ATTEMPTS: usize = 10_000;
/// The time that a real device gets to process the posted WRs.
const DEVICE_DELAY: Duration = Duration::from_micros(50);

/// Prints the cost per message of each trace, and of an idle poll, for each connection count.
pub fn compare_calls(
    comparison: &Comparison,
    connection_counts: &[usize],
    is_mock: bool,
) -> Result<()> {
    for &connection_count in connection_counts {
        let mut replayers = comparison
            .map_transports(|transport| TraceReplayer::new(transport, connection_count, is_mock))?;
        if is_mock {
            verbs_counters::start_interception()?;
        }
        for (protocol, trace) in TRACES {
            let calls =
                pattern::parse_trace(trace)?.repeat(MIN_REPLAY_COUNT.div_ceil(connection_count));
            let labels = ["ns", "posts and completions", "work requests"]
                .map(|metric| format!("{protocol}, {connection_count} connections: {metric}"));
            let labels = labels.each_ref().map(String::as_str);
            comparison.compare_metrics(labels, &mut replayers, |replayer| {
                replayer.measure_cost_per_message(&calls)
            })?;
        }
        let label = format!("idle poll, {connection_count} connections: ns");
        comparison.compare_metrics([&label], &mut replayers, |replayer| {
            Ok([replayer.measure_idle_poll()?])
        })?;
        if is_mock && connection_count == 1 {
            let labels = ["from isend to the post: ns", "from a CQE to test's return: ns"];
            comparison.compare_metrics(labels, &mut replayers, |replayer| {
                replayer.measure_call_latencies()
            })?;
        }
        verbs_counters::stop_interception();
        for replayer in &replayers {
            replayer.transport.close_connections(&replayer.connections)?;
        }
    }
    Ok(())
}

/// Replays each trace and an idle poll on one connection, as samples for [`instructions`].
pub fn replay_for_callgrind(comparison: &Comparison) -> Result<()> {
    const IDLE_POLL_COUNT: usize = 64;
    const SAMPLE_COUNT: usize = 24;
    let mut replayers =
        comparison.map_transports(|transport| TraceReplayer::new(transport, 1, true))?;
    verbs_counters::start_interception()?;
    let mut take_sample = |label: &str, calls: &[Call], unit_count| {
        replayers.iter_mut().try_for_each(|replayer| replayer.replay_calls(calls))?;
        instructions::end_sample(label, unit_count);
        anyhow::Ok(())
    };
    for (protocol, trace) in TRACES {
        let calls = pattern::parse_trace(trace)?;
        for _ in 0..SAMPLE_COUNT {
            take_sample(&format!("{protocol} message"), &calls, count_messages(&calls))?;
        }
    }
    take_sample("", &[Call::Recv { message_bytes: 0, is_gpu_polled: false }], 0)?;
    for _ in 0..SAMPLE_COUNT {
        take_sample("idle poll", &[Call::TestPending(RECEIVER); IDLE_POLL_COUNT], IDLE_POLL_COUNT)?;
    }
    verbs_counters::stop_interception();
    replayers
        .iter()
        .try_for_each(|replayer| replayer.transport.close_connections(&replayer.connections))
}

fn count_messages(calls: &[Call]) -> usize {
    calls.iter().filter(|call| matches!(call, Call::Send { .. })).count()
}

/// Replays a trace on several connections of one transport, and times each call.
struct TraceReplayer<'a> {
    transport: &'a TransportUnderTest,
    connections: Vec<Connection>,
    /// For each connection, the requests of its two sides.
    request_queues: Vec<[RequestQueue; 2]>,
    /// Whether [`verbs_counters`] intercepts the device's data path.
    is_intercepted: bool,
    /// The same calls on a no-op plugin measure the overhead of the clock and the caller.
    noop_net: NetContext,
    total_call_seconds: f64,
}

#[derive(Clone, Default)]
struct RequestQueue {
    in_flight_requests: VecDeque<Request>,
    /// Requests that have completed, but whose [`Call::TestDone`] is still to come in the trace.
    early_completion_count: usize,
}

impl<'a> TraceReplayer<'a> {
    fn new(
        transport: &'a TransportUnderTest,
        connection_count: usize,
        is_intercepted: bool,
    ) -> Result<Self> {
        Ok(Self {
            transport,
            connections: transport.open_connections(connection_count, MAX_MESSAGE_BYTES)?,
            request_queues: vec![Default::default(); connection_count],
            is_intercepted,
            noop_net: create_noop_plugin()?,
            total_call_seconds: 0.0,
        })
    }

    /// The connections advance in lockstep, as the channels of a collective do.
    fn replay_calls(&mut self, calls: &[Call]) -> Result<()> {
        for &call in calls {
            self.progress_device(call);
            for connection_index in 0..self.connections.len() {
                for attempt_number in 0.. {
                    if self.try_call(call, connection_index)? {
                        break;
                    }
                    ensure!(
                        attempt_number < MAX_CALL_ATTEMPTS,
                        "cannot replay {call:?} in the trace's order after {attempt_number} \
                         attempts"
                    );
                    self.try_call(Call::TestPending(RECEIVER), connection_index)?;
                    self.progress_device(call);
                }
            }
        }
        Ok(())
    }

    /// Lets the device do the work that `next_call` depends on.
    fn progress_device(&self, next_call: Call) {
        match next_call {
            Call::Recv { .. } | Call::TestPending(_) => {}
            _ if !self.is_intercepted => thread::sleep(DEVICE_DELAY),
            Call::Send { .. } => verbs_counters::execute_deferred_wrs(),
            Call::TestDone(_) => verbs_counters::publish_completions(),
        }
    }

    /// Returns whether `call` had the same effect as in the trace.
    fn try_call(&mut self, call: Call, connection_index: usize) -> Result<bool> {
        let (side_index, is_post) = match call {
            Call::Send { .. } => (SENDER, true),
            Call::Recv { .. } => (RECEIVER, true),
            Call::TestDone(side_index) | Call::TestPending(side_index) => (side_index, false),
        };
        let connection = &self.connections[connection_index];
        let queue = &mut self.request_queues[connection_index][side_index];
        let oldest_request = queue.in_flight_requests.front().copied();
        if is_post || (queue.early_completion_count == 0 && oldest_request.is_some()) {
            let (_, overhead_seconds) =
                measure_seconds(|| issue_call(&self.noop_net, call, connection, oldest_request));
            let (call_result, duration_seconds) = measure_seconds(|| {
                issue_call(&self.transport.net, call, connection, oldest_request)
            });
            if duration_seconds.max(overhead_seconds) < PREEMPTION_THRESHOLD_SECONDS {
                self.total_call_seconds += duration_seconds - overhead_seconds;
            }
            match call_result? {
                Some(request) if is_post => queue.in_flight_requests.push_back(request),
                Some(_) => {
                    queue.in_flight_requests.pop_front();
                    queue.early_completion_count += 1;
                }
                None => return Ok(matches!(call, Call::TestPending(_))),
            }
        }
        if matches!(call, Call::TestDone(_)) {
            queue.early_completion_count -= 1;
        }
        Ok(true)
    }

    /// Returns nanoseconds, posts plus completions, and WRs, each per message. The two counts are
    /// NaN on a real device.
    fn measure_cost_per_message(&mut self, calls: &[Call]) -> Result<[f64; 3]> {
        self.total_call_seconds = 0.0;
        verbs_counters::take_counters();
        self.replay_calls(calls)?;
        let counters = verbs_counters::take_counters();
        let send_count = count_messages(calls);
        let to_metric =
            |event_count| if self.is_intercepted { event_count as f64 } else { f64::NAN };
        let metric_totals = [
            (self.total_call_seconds - counters.overhead_seconds()) * 1e9,
            to_metric(counters.post_count + counters.completion_count),
            to_metric(counters.wr_count),
        ];
        Ok(metric_totals
            .map(|metric_total| metric_total / (send_count * self.connections.len()) as f64))
    }

    /// Returns the median nanoseconds from the start of an `isend` to its post, and from the return of
    /// a receive's CQE to that of `test`.
    fn measure_call_latencies(&self) -> Result<[f64; 2]> {
        const SAMPLE_COUNT: usize = 255;
        const MESSAGE_BYTES: usize = 4096;
        let time_call = |call, request| {
            self.progress_device(call);
            let ((start_time, call_result, end_time), event_time) =
                verbs_counters::find_event_time(|| {
                    let start_time = Instant::now();
                    let call_result =
                        issue_call(&self.transport.net, call, &self.connections[0], request);
                    (start_time, call_result, Instant::now())
                });
            let request = call_result?.with_context(|| format!("{call:?} had no effect"))?;
            // The connection worker may have polled the CQE first.
            anyhow::Ok((request, event_time.map(|time| [time - start_time, end_time - time])))
        };
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..SAMPLE_COUNT {
            let recv_call = Call::Recv { message_bytes: MESSAGE_BYTES, is_gpu_polled: false };
            let (recv_request, _) = time_call(recv_call, None)?;
            let (send_request, send_times) =
                time_call(Call::Send { message_bytes: MESSAGE_BYTES }, None)?;
            let (_, recv_times) = time_call(Call::TestDone(RECEIVER), Some(recv_request))?;
            time_call(Call::TestDone(SENDER), Some(send_request))?;
            samples[0].extend(send_times.map(|[before_post, _]| before_post.as_secs_f64()));
            samples[1].extend(recv_times.map(|[_, after_cqe]| after_cqe.as_secs_f64()));
        }
        let clock_seconds = compute_median((0..SAMPLE_COUNT).map(|_| measure_seconds(|| ()).1));
        Ok(samples.map(|durations| (compute_median(durations) - clock_seconds) * 1e9))
    }

    /// Returns the nanoseconds for one `test` of a receive whose message has not been sent, which
    /// is NCCL's most frequent call.
    fn measure_idle_poll(&mut self) -> Result<f64> {
        const POLL_COUNT: usize = 1024;
        const SAMPLE_COUNT: usize = 15;
        let empty_recv = Call::Recv { message_bytes: 0, is_gpu_polled: false };
        self.replay_calls(&[empty_recv, Call::TestPending(RECEIVER)])?;
        let requests =
            self.request_queues.iter().map(|queues| queues[RECEIVER].in_flight_requests[0]);
        let requests = Vec::from_iter(requests.cycle().take(POLL_COUNT));
        let measure_polls = |net: &NetContext| {
            let is_pending = |&request| matches!(net.test(request), Ok(None));
            measure_seconds(|| requests.iter().all(is_pending)).1
        };
        let duration_seconds = compute_median((0..SAMPLE_COUNT).map(|_| {
            verbs_counters::take_counters();
            measure_polls(&self.transport.net)
                - verbs_counters::take_counters().overhead_seconds()
                - measure_polls(&self.noop_net)
        }));
        let empty_send = Call::Send { message_bytes: 0 };
        self.replay_calls(&[empty_send, Call::TestDone(SENDER), Call::TestDone(RECEIVER)])?;
        Ok(duration_seconds / POLL_COUNT as f64 * 1e9)
    }
}

/// Makes one ABI call, and returns the request that it posted or completed.
#[inline(never)]
fn issue_call(
    net: &NetContext,
    call: Call,
    Connection { comms, buffers }: &Connection,
    oldest_request: Option<Request>,
) -> Result<Option<Request>> {
    Ok(match call {
        Call::Send { message_bytes } => {
            net.isend(comms[SENDER], buffers[SENDER].slice(0, message_bytes), 0)?
        }
        Call::Recv { message_bytes, is_gpu_polled: true } => {
            net.irecv_polled(comms[RECEIVER], buffers[RECEIVER].slice(0, message_bytes), 0)?
        }
        Call::Recv { message_bytes, .. } => {
            net.irecv(comms[RECEIVER], &[(buffers[RECEIVER].slice(0, message_bytes), 0)])?
        }
        Call::TestDone(_) | Call::TestPending(_) => net
            .test(oldest_request.context("the trace tests a side with no request")?)?
            .and(oldest_request),
    })
}

/// Creates a plugin whose `isend` and `irecv` post nothing, and whose `test` completes nothing.
fn create_noop_plugin() -> Result<NetContext> {
    unsafe extern "C" fn isend(
        _comm: *mut c_void,
        _data: *mut c_void,
        _size: usize,
        _tag: c_int,
        _mr_handle: *mut c_void,
        _profiler_handle: *mut c_void,
        request: *mut *mut c_void,
    ) -> ncclResult_t {
        // SAFETY: the caller passes a writable `request`.
        unsafe { *request = ptr::null_mut() };
        0
    }
    unsafe extern "C" fn irecv(
        _comm: *mut c_void,
        _recv_count: c_int,
        _data: *mut *mut c_void,
        _sizes: *mut usize,
        _tags: *mut c_int,
        _mr_handles: *mut *mut c_void,
        _profiler_handles: *mut *mut c_void,
        request: *mut *mut c_void,
    ) -> ncclResult_t {
        // SAFETY: the caller passes a writable `request`.
        unsafe { *request = ptr::null_mut() };
        0
    }
    unsafe extern "C" fn test(
        _request: *mut c_void,
        done_flag: *mut c_int,
        _sizes: *mut c_int,
    ) -> ncclResult_t {
        // SAFETY: the caller passes a writable `done_flag`.
        unsafe { *done_flag = 0 };
        0
    }
    let table = ncclNet_v12_t {
        isend: Some(isend),
        irecv: Some(irecv),
        test: Some(test),
        ..Default::default()
    };
    // SAFETY: `table` has the layout of version 12, and its functions are in this executable.
    let plugin = unsafe { Plugin::from_table(ptr::from_ref(&table).cast(), 12) };
    Ok(plugin.context("Plugin::from_table does not support ABI version 12")?.without_init())
}
