//! RC queue pairs as a NIC runs them, and a model of the RDMA path on top.
//!
//! A packet in flight outlives the QP that sent it. Only the destination QP's state can stop it.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use rustnet::sys::address_range::AddressRange;
use rustnet::transport::fault::RdmaFaultKind;
use rustnet::transport::{
    Cts, Path, PathFault, PathInfo, PathKind, RecvCallback, RecvDescriptor, RecvPath,
    SendDescriptor, SendPath,
};
use rustnet::wire::port_error::{PortRejection, StalePath};
use rustnet_bindings::verbs::IBV_PORT_DOWN;

use crate::faults::RailFault;
use crate::simulator::{
    RECEIVER, SENDER, SharedSimulator, Side, Simulator, from_millis, get_peer_side,
};

const MAX_RETRY_COUNT: u32 = 7;
const SEND_QUEUE_DEPTH: usize = 24;
const MAX_RANDOM_DELAY_MILLIS: u64 = 1500;

/// The QPs of both sides on one rail.
pub struct RdmaConnection {
    pub rail_index: usize,
    qp_sets: [QpSet; 2],
    /// The CTS entries that have been written to the sender.
    cts_fifo: VecDeque<Cts>,
}

/// One side's QPs, and the CQ that they share.
#[derive(Default)]
struct QpSet {
    qps: Vec<QueuePair>,
    is_in_error_state: bool,
    cq: VecDeque<Completion>,
}

/// Each WR is one packet.
#[derive(Clone, Default)]
struct QueuePair {
    unacked_wrs: VecDeque<WorkRequest>,
    /// The PSN of the first of `unacked_wrs`.
    first_unacked_psn: usize,
    /// The PSN of the peer's next packet.
    expected_psn: usize,
    /// The packets of one QP are not reordered, so none arrives before this time.
    last_arrival_time: Duration,
    /// WRs whose CQE has not been polled.
    outstanding_wr_count: usize,
    stalled_since: Option<Instant>,
}

#[derive(Clone, Copy)]
enum WorkRequest {
    Probe,
    Cts(Cts),
    Stripe(Stripe),
}

/// An RDMA write with immediate data of one part of a message.
#[derive(Clone, Copy)]
struct Stripe {
    send_seq: u32,
    source: AddressRange,
    recv_seq: u32,
    target_range: AddressRange,
    stripe_count: usize,
    message_bytes: usize,
}

enum Completion {
    Send { qp_index: usize, wr: WorkRequest },
    Recv(Stripe),
    Error,
}

#[derive(Clone, Copy)]
struct QpId {
    connection_index: usize,
    side: Side,
    qp_index: usize,
}

impl QpId {
    fn to_remote(self) -> Self {
        Self { side: get_peer_side(self.side), ..self }
    }
}

impl RdmaConnection {
    /// Moves the QPs of `side` to the error state, with an error CQE.
    pub fn fail_qps(&mut self, side: Side) {
        self.qp_sets[side].is_in_error_state = true;
        self.qp_sets[side].cq.push_back(Completion::Error);
    }
}

impl Simulator {
    pub fn is_port_down(&self, rail: usize, side: Side) -> bool {
        self.iter_rail_faults(rail)
            .any(|(fault, _)| matches!(fault, RailFault::PortDown(is_down) if is_down[side]))
    }

    fn get_qp_set(&mut self, id: QpId) -> &mut QpSet {
        &mut self.rdma_connections[id.connection_index].qp_sets[id.side]
    }

    fn get_qp(&mut self, id: QpId) -> &mut QueuePair {
        &mut self.get_qp_set(id).qps[id.qp_index]
    }

    /// Sends a packet from QP `id`. `on_arrival` runs unless a rail fault drops it.
    fn send_packet(&mut self, id: QpId, on_arrival: impl FnOnce(&mut Self) + Send + 'static) {
        let mut arrival_time = self.sample_time(2);
        let delay_millis = self.rng.u64(..MAX_RANDOM_DELAY_MILLIS);
        let is_randomly_lost = self.sample_one_in(10);
        let rail = self.rdma_connections[id.connection_index].rail_index;
        for (fault, end_time) in self.iter_rail_faults(rail) {
            match fault {
                RailFault::PortDown(_) => return,
                RailFault::DropPackets(drops_from) if drops_from[id.side] => return,
                RailFault::RandomLoss if is_randomly_lost => return,
                RailFault::RandomDelay => arrival_time += from_millis(delay_millis),
                RailFault::BufferPackets => arrival_time = arrival_time.max(end_time),
                RailFault::DropPackets(_) | RailFault::RandomLoss => {}
            }
        }
        arrival_time = arrival_time.max(self.get_qp(id).last_arrival_time);
        self.get_qp(id).last_arrival_time = arrival_time;
        self.schedule_event(arrival_time, on_arrival);
    }

    fn post_wr(&mut self, id: QpId, wr: WorkRequest) {
        let qp = self.get_qp(id);
        qp.outstanding_wr_count += 1;
        qp.unacked_wrs.push_back(wr);
        let wr_index = qp.unacked_wrs.len() - 1;
        self.transmit_wr(id, wr_index);
        if wr_index == 0 {
            self.start_retry_timer(id, 0);
        }
    }

    /// The NIC reads the caller's buffer again for each retransmission.
    fn transmit_wr(&mut self, id: QpId, wr_index: usize) {
        if self.get_qp_set(id).is_in_error_state {
            return;
        }
        let qp = self.get_qp(id);
        let (psn, wr) = (qp.first_unacked_psn + wr_index, qp.unacked_wrs[wr_index]);
        let payload = match wr {
            WorkRequest::Stripe(Stripe { source, send_seq, .. }) => {
                self.hosts[SENDER].buffers.access_range(source, send_seq).to_vec()
            }
            _ => Vec::new(),
        };
        self.send_packet(id, move |simulator| {
            simulator.receive_packet(id.to_remote(), psn, wr, &payload);
        });
    }

    fn start_retry_timer(&mut self, id: QpId, retry_count: u32) {
        let psn = self.get_qp(id).first_unacked_psn;
        self.schedule_event(self.now + self.retry_timeout, move |simulator| {
            let is_acked = simulator.get_qp(id).first_unacked_psn != psn;
            if is_acked || simulator.get_qp_set(id).is_in_error_state {
                return;
            }
            if retry_count == MAX_RETRY_COUNT {
                return simulator.rdma_connections[id.connection_index].fail_qps(id.side);
            }
            for wr_index in 0..simulator.get_qp(id).unacked_wrs.len() {
                simulator.transmit_wr(id, wr_index);
            }
            simulator.start_retry_timer(id, retry_count + 1);
        });
    }

    fn receive_packet(&mut self, id: QpId, psn: usize, wr: WorkRequest, payload: &[u8]) {
        let expected_psn = self.get_qp(id).expected_psn;
        let is_in_error_state = self.get_qp_set(id).is_in_error_state;
        // With adaptive routing, a payload is placed even while an earlier packet is missing.
        if let WorkRequest::Stripe(Stripe { target_range, recv_seq, .. }) = wr
            && psn >= expected_psn
        {
            let buffers = &mut self.hosts[RECEIVER].buffers;
            if !is_in_error_state {
                buffers.access_range(target_range, recv_seq).copy_from_slice(payload);
            } else if !buffers.is_leased_to(target_range, recv_seq) {
                self.record_coverage("fence: stopped a write into a reused buffer");
            }
        }
        if is_in_error_state || psn > expected_psn {
            return;
        }
        if psn == expected_psn {
            self.get_qp(id).expected_psn += 1;
            let connection = &mut self.rdma_connections[id.connection_index];
            match wr {
                WorkRequest::Probe => {}
                WorkRequest::Cts(cts) => connection.cts_fifo.push_back(cts),
                WorkRequest::Stripe(stripe) => {
                    connection.qp_sets[id.side].cq.push_back(Completion::Recv(stripe));
                }
            }
        }
        let next_psn = self.get_qp(id).expected_psn;
        self.send_packet(id, move |simulator| simulator.receive_ack(id.to_remote(), next_psn));
    }

    /// Completes each WR whose PSN is below `next_psn`.
    fn receive_ack(&mut self, id: QpId, next_psn: usize) {
        let QpSet { qps, cq, is_in_error_state } = self.get_qp_set(id);
        let qp = &mut qps[id.qp_index];
        if !*is_in_error_state && next_psn > qp.first_unacked_psn {
            let acked_wrs = qp.unacked_wrs.drain(..next_psn - qp.first_unacked_psn);
            cq.extend(acked_wrs.map(|wr| Completion::Send { qp_index: id.qp_index, wr }));
            qp.first_unacked_psn = next_psn;
            if !qp.unacked_wrs.is_empty() {
                self.start_retry_timer(id, 0);
            }
        }
    }
}

/// One side's handle on an [`RdmaConnection`]. Dropping it moves that side's QPs to the error
/// state.
pub struct RdmaPath {
    simulator: SharedSimulator,
    connection_index: usize,
    side: Side,
    /// By the send's sequence number.
    completed_stripe_counts: HashMap<u32, usize>,
}

impl RdmaPath {
    /// Creates a connection on `rail_index`, and returns the sender's side.
    pub fn create_initiator(simulator: &SharedSimulator, rail_index: usize) -> Self {
        let mut simulator_state = simulator.lock();
        let qps = vec![QueuePair::default(); simulator_state.qp_count];
        let qp_sets = [qps.clone(), qps].map(|qps| QpSet { qps, ..QpSet::default() });
        simulator_state.rdma_connections.push(RdmaConnection {
            rail_index,
            qp_sets,
            cts_fifo: VecDeque::new(),
        });
        Self::new(simulator, simulator_state.rdma_connections.len() - 1, SENDER)
    }

    pub fn new(simulator: &SharedSimulator, connection_index: usize, side: Side) -> Self {
        let simulator = simulator.clone();
        Self { simulator, connection_index, side, completed_stripe_counts: HashMap::new() }
    }

    fn get_qp_id(&self, qp_index: usize) -> QpId {
        QpId { connection_index: self.connection_index, side: self.side, qp_index }
    }

    fn get_qp_set<'a>(&self, simulator: &'a mut Simulator) -> &'a mut QpSet {
        &mut simulator.rdma_connections[self.connection_index].qp_sets[self.side]
    }

    /// Posts a probe on each QP that has no outstanding WR.
    pub fn post_probe(&self) {
        let mut simulator = self.simulator.lock();
        for id in (0..simulator.qp_count).map(|qp_index| self.get_qp_id(qp_index)) {
            if simulator.get_qp(id).outstanding_wr_count == 0 {
                simulator.post_wr(id, WorkRequest::Probe);
            }
        }
    }

    /// Returns whether every probe has completed.
    pub fn poll_probe(&mut self) -> Result<bool, PathFault> {
        self.poll_cq(usize::MAX, |_| {})?;
        Ok(self.get_max_outstanding_count() == 0)
    }

    fn get_max_outstanding_count(&self) -> usize {
        let simulator = &mut *self.simulator.lock();
        self.get_qp_set(simulator).qps.iter().map(|qp| qp.outstanding_wr_count).max().unwrap()
    }

    /// Takes up to `max_cqe_count` CQEs, and calls `on_message` for the last stripe of each
    /// message.
    fn poll_cq(
        &mut self,
        max_cqe_count: usize,
        mut on_message: impl FnMut(Stripe),
    ) -> Result<(), PathFault> {
        let simulator = &mut *self.simulator.lock();
        for _ in 0..max_cqe_count {
            let qp_set = self.get_qp_set(simulator);
            let stripe = match qp_set.cq.pop_front() {
                None => break,
                Some(Completion::Error) => {
                    let (device_name, event) = ("sim0".into(), "QP fatal error".into());
                    return Err(RdmaFaultKind::AsyncEvent { device_name, event }.into());
                }
                Some(Completion::Recv(stripe)) => stripe,
                Some(Completion::Send { qp_index, wr }) => {
                    qp_set.qps[qp_index].outstanding_wr_count -= 1;
                    qp_set.qps[qp_index].stalled_since = None;
                    let WorkRequest::Stripe(stripe) = wr else { continue };
                    stripe
                }
            };
            let completed_count = self.completed_stripe_counts.entry(stripe.send_seq).or_default();
            *completed_count += 1;
            if *completed_count == stripe.stripe_count {
                if self.side == SENDER {
                    simulator.completed_seqs.insert(stripe.send_seq);
                }
                on_message(stripe);
            }
        }
        Ok(())
    }

    fn sample_batch_size(&self) -> usize {
        self.simulator.lock().rng.usize(4..=16)
    }

    fn stop_qps(&self) {
        self.get_qp_set(&mut self.simulator.lock()).is_in_error_state = true;
    }
}

impl Drop for RdmaPath {
    fn drop(&mut self) {
        self.stop_qps();
    }
}

impl Path for RdmaPath {
    fn path_info(&self) -> &PathInfo {
        const { &PathInfo { kind: PathKind::Rdma, port_indices: Vec::new() } }
    }

    fn describe_path(&self) -> String {
        format!("RDMA connection {}", self.connection_index)
    }

    fn check_health(
        &mut self,
        now: Instant,
        should_probe_peer: bool,
    ) -> Result<Duration, PathFault> {
        if should_probe_peer {
            self.post_probe();
        }
        let simulator = &mut *self.simulator.lock();
        if simulator
            .is_port_down(simulator.rdma_connections[self.connection_index].rail_index, self.side)
        {
            let rejection = PortRejection::NotActive { state: IBV_PORT_DOWN };
            let cause = StalePath::PortUnusable { port: "sim0".into(), rejection };
            return Err(RdmaFaultKind::StalePath(cause).into());
        }
        let qps = self.get_qp_set(simulator).qps.iter_mut();
        let busy_qps = qps.filter(|qp| qp.outstanding_wr_count > 0);
        Ok(busy_qps.map(|qp| now - *qp.stalled_since.get_or_insert(now)).max().unwrap_or_default())
    }
}

impl SendPath for RdmaPath {
    fn poll_cts(&mut self) -> Option<Cts> {
        self.simulator.lock().rdma_connections[self.connection_index].cts_fifo.pop_front()
    }

    fn has_capacity(&self) -> bool {
        self.get_max_outstanding_count() < SEND_QUEUE_DEPTH
    }

    unsafe fn post_send(&mut self, message: &SendDescriptor) -> Result<(), PathFault> {
        let simulator = &mut *self.simulator.lock();
        let (cts, message_bytes) = (message.cts, message.buffer.len());
        assert!(
            message_bytes <= cts.capacity_bytes as usize,
            "send {} exceeds its CTS",
            message.seq
        );
        simulator.record_posted_send(message.seq);
        let target = AddressRange::new(cts.address as usize, message_bytes).unwrap();
        let qp_count = simulator.qp_count;
        let stripe_count = simulator.rng.usize(1..=qp_count);
        let first_qp_index = simulator.rng.usize(..qp_count);
        let stripe_bytes = message_bytes.div_ceil(stripe_count);
        for stripe_index in 0..stripe_count {
            let stripe = Stripe {
                send_seq: message.seq,
                source: message.buffer.get_subrange(stripe_index * stripe_bytes, stripe_bytes),
                recv_seq: cts.seq,
                target_range: target.get_subrange(stripe_index * stripe_bytes, stripe_bytes),
                stripe_count,
                message_bytes,
            };
            let id = self.get_qp_id((first_qp_index + stripe_index) % qp_count);
            simulator.post_wr(id, WorkRequest::Stripe(stripe));
        }
        Ok(())
    }

    fn poll(&mut self, on_sent: &mut dyn FnMut(u32)) -> Result<(), PathFault> {
        self.poll_cq(self.sample_batch_size(), |stripe| on_sent(stripe.send_seq))
    }
}

impl RecvPath for RdmaPath {
    unsafe fn post_recv(&mut self, buffers: &[RecvDescriptor]) -> Result<(), PathFault> {
        for descriptor in buffers {
            self.simulator.lock().post_wr(self.get_qp_id(0), WorkRequest::Cts(descriptor.cts));
        }
        Ok(())
    }

    fn poll(&mut self, on_received: RecvCallback<'_>) -> Result<(), PathFault> {
        self.poll_cq(self.sample_batch_size(), |stripe| {
            on_received(stripe.recv_seq as u8, stripe.message_bytes);
        })
    }

    fn drain_completions(&mut self, on_received: RecvCallback<'_>) {
        _ = RecvPath::poll(self, on_received);
    }

    fn fence_writes(&mut self, on_received: RecvCallback<'_>) {
        self.stop_qps();
        let mut has_drained_completion = false;
        _ = self.poll_cq(usize::MAX, |stripe| {
            has_drained_completion = true;
            on_received(stripe.recv_seq as u8, stripe.message_bytes);
        });
        if has_drained_completion {
            self.simulator.lock().record_coverage("fence: drained receive completions");
        }
    }
}
