//! The NIC's engine thread, which processes packets, WRs and timers in a loop.

use std::collections::BTreeMap;
use std::mem;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::dma::{self, Extent, Write};
use super::wire::{Message, Packet, get_process_index};
use super::{Nic, gpu, lock};

/// An outgoing packet whose payload has not been read yet.
pub struct PendingPacket {
    pub packet: Packet,
    /// The memory that holds the payload.
    pub extents: Vec<Extent>,
}

/// Runs the engine until the process exits.
pub fn run_engine(messages: &Receiver<Message>) {
    let mut delayed_packets = Vec::new();
    let mut timeout = Duration::MAX;
    loop {
        let first_message = messages.recv_timeout(timeout).ok();
        let mut nic = lock();
        for message in first_message.into_iter().chain(messages.try_iter()) {
            nic.handle_message(message, &mut delayed_packets);
        }
        let next_arrival_time = nic.deliver_due_packets(&mut delayed_packets);
        nic.process_ready_qps();
        let next_placement_time = nic.place_due_writes();
        nic.commit_writes();
        nic.wire.send_replies();
        let next_timer_time = nic.timers.first().map(|&(deadline, _)| deadline);
        let next_deadline =
            [next_arrival_time, next_placement_time, next_timer_time].into_iter().flatten().min();
        timeout = match next_deadline {
            _ if !nic.ready_qps.is_empty() => Duration::ZERO,
            Some(deadline) => deadline.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        };
        MutexGuard::unlock_fair(nic);
    }
}

impl Nic {
    fn handle_message(&mut self, message: Message, delayed_packets: &mut Vec<(Instant, Packet)>) {
        match message {
            Message::Doorbell => {}
            Message::Packets(packets, stream) => {
                self.wire.incoming_links.extend(
                    stream.map(|stream| {
                        (get_process_index(packets[0].packet_id.source_qp_num), stream)
                    }),
                );
                delayed_packets.extend(packets.into_iter().map(|packet| (Instant::now(), packet)));
            }
            Message::Replies(replies) => {
                replies.into_iter().for_each(|reply| self.handle_reply(reply))
            }
            Message::PeerClosed(process_index) => {
                self.wire.remove_link(process_index);
                let affected_qps: Vec<_> = self
                    .qps
                    .iter()
                    .filter(|(_, qp)| {
                        qp.requester.has_unacked_packets()
                            && get_process_index(qp.attributes.peer_qp_num) == process_index
                    })
                    .map(|(&qp_num, _)| qp_num)
                    .collect();
                affected_qps.into_iter().for_each(|qp_num| self.handle_loss(qp_num));
            }
        }
    }

    /// Executes the packets whose delay has expired, and returns the next deadline.
    fn deliver_due_packets(
        &mut self,
        delayed_packets: &mut Vec<(Instant, Packet)>,
    ) -> Option<Instant> {
        let (now, mut next_deadline) = (Instant::now(), None::<Instant>);
        for (arrival_time, packet) in mem::take(delayed_packets) {
            let delay_ms = self.get_ingress_port(&packet).map_or(0, |port| port.delay_ms);
            let deadline = arrival_time + Duration::from_millis(delay_ms.into());
            if deadline <= now {
                self.handle_packet(packet);
            } else {
                next_deadline = Some(
                    next_deadline.map_or(deadline, |next_deadline| next_deadline.min(deadline)),
                );
                delayed_packets.push((arrival_time, packet));
            }
        }
        next_deadline
    }

    /// Transmits from the QPs that are ready or whose timer has expired, up to one batch.
    fn process_ready_qps(&mut self) {
        let future_timers = self.timers.split_off(&(Instant::now(), 0));
        let expired_timers = mem::replace(&mut self.timers, future_timers);
        self.ready_qps.extend(expired_timers.into_iter().map(|(_, qp_num)| qp_num));
        let (mut pending_packets, mut budget_bytes) = (Vec::new(), gpu::BATCH_BYTES);
        while budget_bytes > 0
            && let Some(qp_num) = self.ready_qps.pop_front()
        {
            if self.qps.contains_key(&qp_num) {
                self.place_due_reordered_write(qp_num);
                self.transmit_packets(qp_num, &mut pending_packets, &mut budget_bytes);
            }
        }
        let extents: Vec<_> =
            pending_packets.iter().flat_map(|pending_packet| &pending_packet.extents).collect();
        let mut payloads = dma::read_extents(&extents).into_iter();
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        for PendingPacket { mut packet, extents } in pending_packets {
            if let Some(payload) =
                payloads.by_ref().take(extents.len()).reduce(|head, tail| [head, tail].concat())
            {
                packet.payload = payload;
            }
            batches.entry(get_process_index(packet.dest_qp_num)).or_default().push(packet);
        }
        batches
            .into_iter()
            .for_each(|(process_index, packets)| self.wire.send_packets(process_index, packets));
    }

    /// Queues `bytes` for `extents`. They are committed in this iteration, or at the HCA's next
    /// flush.
    pub(super) fn place_payload(&mut self, qp_num: u32, extents: Vec<Extent>, mut bytes: Vec<u8>) {
        for extent in extents {
            let (length_bytes, is_on_gpu) =
                (extent.length_bytes as u64, extent.gpu_pages.is_some());
            self.update_counters(qp_num, |counters| {
                counters.bytes_received += length_bytes;
                counters.gpu_bytes_received += if is_on_gpu { length_bytes } else { 0 };
            });
            let remaining_bytes = bytes.split_off(extent.length_bytes);
            let hca = &mut self.hcas[self.qps[&qp_num].hca_index];
            let writes = if is_on_gpu && hca.device.needs_flush {
                &mut hca.unflushed_writes
            } else {
                &mut self.write_batch
            };
            writes.push(Write { extent, bytes: mem::replace(&mut bytes, remaining_bytes) });
        }
    }

    /// Stores the writes of `write_batch` in memory.
    pub(super) fn commit_writes(&mut self) {
        dma::write_extents(mem::take(&mut self.write_batch));
    }

    pub(super) fn record_sent_bytes(
        &mut self,
        qp_num: u32,
        length_bytes: usize,
        extents: &[Extent],
    ) {
        let gpu_bytes: usize = extents
            .iter()
            .filter(|extent| extent.gpu_pages.is_some())
            .map(|extent| extent.length_bytes)
            .sum();
        self.update_counters(qp_num, |counters| {
            counters.bytes_sent += length_bytes as u64;
            counters.gpu_bytes_sent += gpu_bytes as u64;
        });
    }
}
