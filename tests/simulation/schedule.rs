//! The parameters that are fixed before a run: the hosts, the traffic and the faults.

use std::time::Duration;

use fastrand::Rng;
use rustnet::config::CompressionMode;
use rustnet::transport::MAX_RECVS;

use crate::buffer_pool::SLOT_BYTES;
use crate::faults::{Fault, Trigger};
use crate::simulator::{RECEIVER, SENDER, from_millis, sample_duration};

/// More than one LL128 line, so that a TCP message can have two non-empty stripes.
const MAX_UNCOMPRESSED_MESSAGE_BYTES: usize = 160;

/// What the sender's process does after its last send has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SenderShutdownMode {
    Close,
    CloseAndExit,
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TcpMode {
    Forbidden,
    /// TCP is used when RDMA fails, with a CTS for each message.
    Fallback,
    /// There is no RDMA and no CTS, so the receiver does the matching.
    Only,
}

#[derive(Debug)]
pub struct Schedule {
    pub seed: u64,
    pub tcp_mode: TcpMode,
    pub rail_count: usize,
    pub interface_count: usize,
    /// How many of the interfaces a TCP path spreads its streams over.
    pub route_count: usize,
    pub compression: CompressionMode,
    pub sender_shutdown_mode: SenderShutdownMode,
    /// For each RDMA path.
    pub qp_count: usize,
    /// For each TCP path.
    pub data_stream_count: usize,
    /// The NIC's retransmission timeout.
    pub retry_timeout: Duration,
    pub receive_count: usize,
    pub max_group_size: usize,
    /// By side.
    pub max_posted_count: [usize; 2],
    /// The maximum time between the sender's calls. Slow traffic lasts until a rail recovers.
    pub max_send_gap_millis: u64,
    pub truncates_sends: bool,
    /// Both ends stay open after the last message, to verify failback to the primary rail.
    pub awaits_failback: bool,
    /// Each fault, with its trigger and its delay after that trigger.
    pub faults: Vec<(Trigger, Duration, Fault)>,
}

#[derive(Clone, Copy)]
pub struct Message {
    payload_seed: u64,
    is_compressible: bool,
    pub tag: i32,
    pub send_bytes: usize,
    /// The size of the receive buffer.
    pub capacity_bytes: usize,
}

/// The calls of one side.
pub struct Workload {
    /// The messages of each `isend` or `irecv`, in order.
    pub requests: Vec<Vec<Message>>,
    pub max_posted_count: usize,
    /// A send may overtake this many requests, less one, that have other tags.
    pub reorder_window: usize,
}

impl Message {
    pub fn get_delivered_bytes(self) -> usize {
        self.send_bytes.min(self.capacity_bytes)
    }

    pub fn generate_payload(self) -> Vec<u8> {
        let mut payload = vec![0; self.send_bytes];
        Rng::with_seed(self.payload_seed).fill(&mut payload);
        if self.is_compressible {
            // The exponents of 16-bit floats.
            payload.iter_mut().skip(1).step_by(2).for_each(|byte| *byte = 0x3e | (*byte & 1));
        }
        payload
    }
}

impl Schedule {
    pub fn from_seed(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let tcp_mode = match rng.u8(..6) {
            0..2 => TcpMode::Only,
            2 => TcpMode::Forbidden,
            _ => TcpMode::Fallback,
        };
        let (rail_count, interface_count) = (rng.usize(1..=3), rng.usize(1..=2));
        // The long schedules wrap the receive ring's sequence numbers.
        let receive_count = rng.usize(5..if seed.is_multiple_of(8) { 300 } else { 40 });
        let mut faults = Vec::new();
        for _ in 0..rng.usize(1..=10) {
            let trigger = match rng.u8(..20) {
                0 => Trigger::ControlMessage(rng.usize(1..=6)),
                1..5 if tcp_mode == TcpMode::Only => Trigger::Reconnect(rng.u32(1..=3)),
                5..12 if tcp_mode == TcpMode::Only => {
                    Trigger::Send(rng.usize(1..=4 * receive_count))
                }
                1..7 => Trigger::ControlMessage(rng.usize(7..30)),
                7..12 => Trigger::Migration(rng.u32(1..=3)),
                12 => Trigger::SendsCompleted,
                _ => Trigger::Send(rng.usize(1..=receive_count)),
            };
            let delay = if rng.bool() { Duration::ZERO } else { sample_duration(rng, 2000) };
            faults.push((
                trigger,
                delay,
                Fault::generate_fault(rng, tcp_mode, rail_count, interface_count),
            ));
        }
        Self {
            seed,
            tcp_mode,
            rail_count,
            interface_count,
            route_count: if rng.u8(..4) == 0 { interface_count } else { 1 },
            compression: match rng.u8(..32) {
                0 => CompressionMode::Fast,
                1 => CompressionMode::Dense,
                _ => CompressionMode::Off,
            },
            sender_shutdown_mode: match rng.u8(..8) {
                0 => SenderShutdownMode::CloseAndExit,
                1 => SenderShutdownMode::Exit,
                _ => SenderShutdownMode::Close,
            },
            qp_count: rng.usize(1..=4),
            retry_timeout: from_millis(if rng.bool() { 4300 } else { 70 }),
            receive_count,
            max_group_size: rng.usize(1..=MAX_RECVS),
            max_posted_count: [1 << rng.u8(..=8), 1 << rng.u8(..=5)],
            max_send_gap_millis: [0, 10, 100][rng.usize(..3)],
            truncates_sends: tcp_mode != TcpMode::Only && rng.u8(..8) == 0,
            awaits_failback: rng.u8(..4) == 0,
            data_stream_count: rng.usize(..=3),
            faults,
        }
    }

    /// Returns the workload of each side. The sends of a group come in any order, except that those
    /// with one tag keep theirs.
    pub fn generate_workloads(&self, rng: &mut Rng) -> [Workload; 2] {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        let is_compressible = self.compression != CompressionMode::Off;
        let max_bytes = if is_compressible { SLOT_BYTES } else { MAX_UNCOMPRESSED_MESSAGE_BYTES };
        for _ in 0..self.receive_count {
            let mut group = Vec::new();
            for _ in 0..rng.usize(1..=self.max_group_size) {
                let capacity_bytes = rng.usize(..=max_bytes);
                let send_bytes =
                    rng.usize(..=if self.truncates_sends { max_bytes } else { capacity_bytes });
                let (payload_seed, tag) = (rng.u64(..), rng.i32(-1..6));
                group.push(Message {
                    payload_seed,
                    is_compressible,
                    tag,
                    send_bytes,
                    capacity_bytes,
                });
            }
            receives.push(group.clone());
            while !group.is_empty() {
                let tag = group[rng.usize(..group.len())].tag;
                let message_index = group.iter().position(|message| message.tag == tag).unwrap();
                sends.push(vec![group.remove(message_index)]);
            }
        }
        // Without CTS, a send for a later group can arrive first, as an unexpected message.
        let send_window = if self.tcp_mode == TcpMode::Only { 4 * MAX_RECVS } else { 1 };
        [(SENDER, sends, send_window), (RECEIVER, receives, 1)].map(
            |(side, requests, reorder_window)| Workload {
                requests,
                max_posted_count: self.max_posted_count[side],
                reorder_window,
            },
        )
    }
}
