//! TCP traffic over two links. The receiver runs a case's script, because a completed small send
//! does not show that its message has arrived.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rustnet_test::{Output, TestCase};

use crate::fixture::{Fixture, Job};
use crate::network::get_link_rx_bytes;
use crate::sockets::{SocketKind, reset_sockets};

pub const RECONNECT_MESSAGE: &str = "TCP path reconnected";
/// The receiver creates this file in the scratch directory to end the traffic.
const STOP_FILE_NAME: &str = "stop";
/// More than the control channel and the probes of a link send in one `SAMPLE_SECONDS`.
const MIN_PAYLOAD_BYTES: usize = 64 << 10;
const SAMPLE_SECONDS: f64 = 0.2;

#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    /// Every send completes as soon as it is copied.
    Small,
    /// Sizes on both sides of that threshold.
    Mixed,
    /// Large messages on two data streams.
    Striped,
    /// Receives of eight buffers, some of whose messages arrive before the receive is posted.
    Grouped,
    /// As for LL and LL128.
    Polled,
}

impl Traffic {
    pub const ALL: [Self; 5] =
        [Self::Small, Self::Mixed, Self::Striped, Self::Grouped, Self::Polled];

    pub fn create_fixture(self) -> Fixture {
        let fixture = Fixture::new_tcp().with_links(2);
        match self {
            Self::Small => {
                fixture.with_variant("small", |fixture| fixture.traffic.max_message_bytes = 4000)
            }
            Self::Mixed => fixture,
            Self::Striped => fixture
                .with_variant("striped", |fixture| fixture.traffic.max_message_bytes = 1 << 20)
                .set_env("NCCL_SOCKET_NTHREADS", 2),
            Self::Grouped => {
                fixture.with_variant("grouped", |fixture| fixture.traffic.group_size = 8)
            }
            Self::Polled => {
                fixture.with_variant("polled", |fixture| fixture.traffic.is_gpu_polled = true)
            }
        }
    }
}

/// Runs `run_script` on the receiver, then asserts that every message arrives. Faults that the
/// script leaves stay active.
pub fn create_receiver_case(
    fixture: &Fixture,
    name: &str,
    run_script: impl FnOnce(&mut Job) + Send + 'static,
) -> TestCase {
    fixture.create_two_host_case(name, send_until_stopped, |job| {
        run_script(job);
        stop_sender(job);
    })
}

pub fn send_until_stopped(job: &mut Job) {
    let stop_path = job.host.scratch_dir().join(STOP_FILE_NAME);
    job.poll_with_timeout(Duration::MAX, |_| stop_path.exists()).unwrap();
    job.finish_streams();
}

pub fn stop_sender(job: &mut Job) {
    fs::write(job.host.scratch_dir().join(STOP_FILE_NAME), "").unwrap();
    job.finish_streams();
}

/// Completes the posted receives and posts no new one for 20 ms, so that messages are unexpected.
pub fn delay_receives(job: &mut Job) {
    let start_time = Instant::now();
    while start_time.elapsed() < Duration::from_millis(20) {
        job.streams.iter_mut().try_for_each(|stream| stream.advance_stream(false)).unwrap();
        thread::sleep(Duration::from_millis(1));
    }
}

/// Waits until host `host_index` has a socket of `kind`, and resets every such socket.
#[track_caller]
pub fn reset_connected_sockets(job: &mut Job, host_index: usize, kind: SocketKind) {
    job.wait_until("a socket to reset", |_| reset_sockets(host_index, kind) > 0);
}

/// Waits until the receiver gets payload on `link_index`, and none on the other link.
#[track_caller]
pub fn wait_for_link(job: &mut Job, link_index: usize) {
    let get_rx_bytes = || [link_index, 1 - link_index].map(get_link_rx_bytes);
    let (mut sample_time, mut initial_bytes) = (Instant::now(), get_rx_bytes());
    job.wait_until(&format!("payload on eth{link_index} only"), |_| {
        if sample_time.elapsed().as_secs_f64() < SAMPLE_SECONDS {
            return false;
        }
        let rx_bytes = get_rx_bytes();
        let has_payload =
            [0, 1].map(|index| rx_bytes[index] - initial_bytes[index] > MIN_PAYLOAD_BYTES);
        (sample_time, initial_bytes) = (Instant::now(), rx_bytes);
        has_payload == [true, false]
    });
    job.wait_for_traffic();
}

/// Counts the log records of both hosts that contain `text`.
pub fn count_records(outputs: &[Output], text: &str) -> usize {
    outputs
        .iter()
        .flat_map(|output| output.stdout.lines())
        .filter(|line| line.contains(text))
        .count()
}

pub fn assert_reconnected(outputs: &[Output]) {
    assert!(count_records(outputs, RECONNECT_MESSAGE) > 0, "no host logged {RECONNECT_MESSAGE:?}");
}
