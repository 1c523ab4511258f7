//! Timing one pair of ports. Small messages are sent first, then large ones, and an empty one ends
//! the test.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustnet::ib::mr_cache::{CachedMr, with_relaxed_ordering};
use rustnet::sys::buffer::AnonymousMapping;
use rustnet::sys::verbs::AccessFlags;
use rustnet::transport::rdma::qp_set::QpSet;
use rustnet::transport::rdma::receive::RdmaRecvPath;
use rustnet::transport::rdma::send::RdmaSendPath;
use rustnet::transport::{
    Cts, PathFault, RailKeys, RecvDescriptor, RecvPath, SendDescriptor, SendPath,
};
use rustnet_host::compute_median;

const SMALL_MESSAGE_BYTES: usize = 8;
const LARGE_MESSAGE_BYTES: usize = 256 << 10;
const MAX_SENDS_IN_FLIGHT: u32 = 16;
const MAX_POSTED_RECVS: u32 = 2 * MAX_SENDS_IN_FLIGHT;
const MIN_LATENCY_SAMPLES: usize = 3;
const LATENCY_TEST_DURATION: Duration = Duration::from_millis(20);
const BANDWIDTH_TEST_DURATION: Duration = Duration::from_millis(100);
/// Enough for one retransmission at NCCL's default `NCCL_IB_TIMEOUT`.
const STALL_TIMEOUT: Duration = Duration::from_secs(6);

/// Why a pair that passed its probe failed the traffic test.
#[derive(Debug, thiserror::Error)]
pub enum TrafficError {
    #[error(transparent)]
    AllocationFailed(#[from] std::io::Error),
    #[error(transparent)]
    RegistrationFailed(#[from] rustnet::error::Error),
    #[error(transparent)]
    Path(#[from] PathFault),
    #[error("no CTS or completion for {timeout:?}")]
    Stalled { timeout: Duration },
    #[error("byte {offset} of a message is wrong")]
    DataMismatch { offset: usize },
}

/// The result of [`send_traffic`].
pub struct Measurement {
    /// The median time from posting a small write to its completion.
    pub round_trip_us: f64,
    /// The bandwidth with large writes.
    pub gbps: f64,
}

/// Memory for one large message. `mr` is declared first, so that it is dropped before `mapping`.
struct MessageBuffer {
    mr: Arc<CachedMr>,
    mapping: AnonymousMapping,
}

impl MessageBuffer {
    fn new(qp_set: &QpSet, access_flags: AccessFlags) -> Result<Self, TrafficError> {
        let mapping = AnonymousMapping::new(LARGE_MESSAGE_BYTES)?;
        let access_flags = with_relaxed_ordering(access_flags);
        let hca = &qp_set.iter_ports().next().expect("a path has at least one rail").hca;
        let mr = hca.register_pages(&mapping, access_flags)?;
        Ok(Self { mr, mapping })
    }
}

/// No byte is 0, and the period is a prime.
fn generate_payload() -> Vec<u8> {
    (0..LARGE_MESSAGE_BYTES).map(|offset| (offset % 251 + 1) as u8).collect()
}

fn poll_until<T>(
    mut poll_value: impl FnMut() -> Result<Option<T>, TrafficError>,
) -> Result<T, TrafficError> {
    let deadline = Instant::now() + STALL_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(value) = poll_value()? {
            return Ok(value);
        }
        thread::yield_now();
    }
    Err(TrafficError::Stalled { timeout: STALL_TIMEOUT })
}

/// `path` is declared first, so that its QPs stop before `buffer` is freed.
struct Sender {
    path: RdmaSendPath,
    buffer: MessageBuffer,
    posted_count: u32,
    completed_count: u32,
}

impl Sender {
    /// Waits for a CTS, posts a write of `len` bytes, and returns the time of the post.
    fn post_send(&mut self, len: usize) -> Result<Instant, TrafficError> {
        let cts = poll_until(|| Ok(self.path.poll_cts()))?;
        let lkeys = RailKeys::default().map(|_| self.buffer.mr.lkey());
        let buffer = self.buffer.mapping.range().get_subrange(0, len);
        let start_time = Instant::now();
        let message = SendDescriptor {
            seq: self.posted_count,
            tag: 0,
            buffer,
            lkeys,
            is_host_memory: true,
            cts,
        };
        // SAFETY: `buffer` is in `self.buffer`, which outlives the path.
        unsafe { self.path.post_send(&message) }?;
        self.posted_count += 1;
        Ok(start_time)
    }

    /// Polls until at most `max_in_flight_count` sends are incomplete.
    fn wait_for_completions(&mut self, max_in_flight_count: u32) -> Result<(), TrafficError> {
        poll_until(|| {
            self.path.poll(&mut |_| self.completed_count += 1)?;
            Ok((self.posted_count - self.completed_count <= max_in_flight_count).then_some(()))
        })
    }

    fn measure_round_trip_us(&mut self) -> Result<f64, TrafficError> {
        let (start_time, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < MIN_LATENCY_SAMPLES || start_time.elapsed() < LATENCY_TEST_DURATION {
            let post_time = self.post_send(SMALL_MESSAGE_BYTES)?;
            self.wait_for_completions(0)?;
            samples.push(post_time.elapsed().as_secs_f64());
        }
        Ok(compute_median(samples) * 1e6)
    }

    fn measure_gbps(&mut self) -> Result<f64, TrafficError> {
        let start_time = self.post_send(LARGE_MESSAGE_BYTES)?;
        let mut sent_bytes = LARGE_MESSAGE_BYTES;
        while start_time.elapsed() < BANDWIDTH_TEST_DURATION {
            self.post_send(LARGE_MESSAGE_BYTES)?;
            sent_bytes += LARGE_MESSAGE_BYTES;
            self.wait_for_completions(MAX_SENDS_IN_FLIGHT - 1)?;
        }
        self.wait_for_completions(0)?;
        Ok(sent_bytes as f64 * 8e-9 / start_time.elapsed().as_secs_f64())
    }
}

/// Measures a connected `qp_set`, while the peer calls [`receive_traffic`].
pub fn send_traffic(qp_set: QpSet) -> Result<Measurement, TrafficError> {
    let mut buffer = MessageBuffer::new(&qp_set, AccessFlags::empty())?;
    buffer.mapping.write_bytes(&generate_payload());
    let path = RdmaSendPath::new(qp_set);
    let mut sender = Sender { path, buffer, posted_count: 0, completed_count: 0 };
    let round_trip_us = sender.measure_round_trip_us()?;
    let gbps = sender.measure_gbps()?;
    sender.post_send(0)?;
    sender.wait_for_completions(0)?;
    Ok(Measurement { round_trip_us, gbps })
}

/// Receives until the empty message, and verifies the buffer. Returns the path, since stopping its
/// QPs now could drop the last ACK.
pub fn receive_traffic(qp_set: QpSet) -> Result<RdmaRecvPath, TrafficError> {
    let MessageBuffer { mr, mapping } = &MessageBuffer::new(&qp_set, AccessFlags::REMOTE_WRITE)?;
    let (mut path, buffer) = (RdmaRecvPath::new(qp_set), mapping.range());
    let remote_address = mr.make_remote_address(buffer);
    let cts_template = Cts {
        ends_group: true,
        capacity_bytes: LARGE_MESSAGE_BYTES as u32,
        address: remote_address.address,
        rkeys: RailKeys::default().map(|_| remote_address.rkey),
        ..Cts::default()
    };
    let (mut posted_count, mut completed_count, mut is_finished) = (0, 0, false);
    while !is_finished {
        while posted_count < completed_count + MAX_POSTED_RECVS {
            let cts = Cts { seq: posted_count, ..cts_template };
            // SAFETY: an RDMA path accesses the mapping only through `mr`, which is dropped first.
            unsafe { path.post_recv(&[RecvDescriptor { cts, buffer, is_gpu_polled: false }]) }?;
            posted_count += 1;
        }
        let previous_count = completed_count;
        poll_until(|| {
            path.poll(&mut |_, received_bytes| {
                completed_count += 1;
                is_finished |= received_bytes == 0;
            })?;
            Ok((completed_count > previous_count).then_some(()))
        })?;
    }
    let mut byte_pairs = mapping.to_vec().into_iter().zip(generate_payload());
    match byte_pairs.position(|(actual_byte, expected_byte)| actual_byte != expected_byte) {
        Some(offset) => Err(TrafficError::DataMismatch { offset }),
        None => Ok(path),
    }
}
