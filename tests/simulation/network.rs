//! The IP interfaces between the hosts, and their faults. Interface `n` shares a cable with rail `n`.

use std::io::ErrorKind;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::kernel::{Flow, SocketId, SocketState};
use crate::simulator::{RECEIVER, SENDER, Side, Simulator, from_millis};

/// How long a reconnect may take once the network is back. Total outages that are closer count as one.
pub const RECONNECT_DURATION: Duration = from_millis(2000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkFault {
    /// No packet passes, and a connect fails at once.
    CarrierLoss,
    /// Every packet from these sides is lost.
    DropPackets([bool; 2]),
    /// A hop drops each packet above this MTU, with no ICMP error.
    DropLargePackets(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum FlowFault {
    /// The socket of `side` fails. If its RST is lost, the other socket is half-open.
    Reset { side: Side, is_rst_lost: bool, is_input_lost: bool },
    /// A proxy sends a FIN to both ends, and drops what is in flight.
    ProxyClose,
    /// No packet of the flow passes for this long.
    BlackHole(Duration),
}

/// Which of the established flows a [`FlowFault`] applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowFilter {
    OneControl,
    OnePayload,
    All,
}

pub struct Network {
    pub interface_count: usize,
    pub flows: Vec<Flow>,
    /// By side: the sockets that the kernel has accepted, and the process has not.
    pub accept_queues: [Vec<SocketId>; 2],
    /// Each fault, with its interface and its end time.
    link_faults: Vec<(usize, LinkFault, Duration)>,
    /// The periods in which no interface works, oldest first.
    pub total_outages: Vec<Range<Duration>>,
    /// Each time at which a fault reset or closed a control socket.
    pub control_close_times: Vec<Duration>,
}

impl Network {
    pub fn new(interface_count: usize) -> Self {
        Self {
            interface_count,
            flows: Vec::new(),
            accept_queues: Default::default(),
            link_faults: Vec::new(),
            total_outages: Vec::new(),
            control_close_times: Vec::new(),
        }
    }

    /// Whether any interface has had a hop with a small MTU.
    pub fn has_had_small_mtu(&self) -> bool {
        self.link_faults.iter().any(|(_, fault, _)| matches!(fault, LinkFault::DropLargePackets(_)))
    }

    /// Returns when the last fault that drops every packet of `interface_index` ends.
    pub fn get_recovery_time(&self, interface_index: usize) -> Duration {
        let outages = self.link_faults.iter().filter(|(index, fault, _)| {
            *index == interface_index && !matches!(fault, LinkFault::DropLargePackets(_))
        });
        outages.map(|(.., end_time)| *end_time).max().unwrap_or_default()
    }
}

impl FlowFault {
    pub fn generate_reset(rng: &mut Rng) -> Self {
        Self::Reset { side: rng.usize(..2), is_rst_lost: rng.bool(), is_input_lost: rng.bool() }
    }
}

impl Simulator {
    fn iter_link_faults(&self, interface_index: usize) -> impl Iterator<Item = LinkFault> {
        self.network.link_faults.iter().filter_map(move |&(index, fault, end_time)| {
            (index == interface_index && self.now < end_time).then_some(fault)
        })
    }

    pub fn has_carrier(&self, interface_index: usize) -> bool {
        self.iter_link_faults(interface_index).all(|fault| fault != LinkFault::CarrierLoss)
    }

    pub fn has_reduced_path_mtu(&self, id: SocketId) -> bool {
        self.iter_link_faults(self.network.flows[id.flow_index].interface_index)
            .any(|fault| matches!(fault, LinkFault::DropLargePackets(_)))
    }

    /// Whether a fault drops a packet of `packet_bytes` that socket `id` sends now.
    pub fn is_packet_dropped(&self, id: SocketId, packet_bytes: usize) -> bool {
        let flow = &self.network.flows[id.flow_index];
        self.now < flow.black_hole_end_time
            || self.iter_link_faults(flow.interface_index).any(|fault| match fault {
                LinkFault::CarrierLoss => true,
                LinkFault::DropPackets(drops_from) => drops_from[id.side],
                LinkFault::DropLargePackets(mtu) => packet_bytes > mtu,
            })
    }

    /// Applies `fault` to `interface_index`, or to every interface if that is `None`.
    pub fn inject_link_fault(
        &mut self,
        interface_index: Option<usize>,
        fault: LinkFault,
        end_time: Duration,
    ) {
        let (now, network) = (self.now, &mut self.network);
        let all_indices = 0..network.interface_count;
        for index in interface_index.map_or(all_indices.clone(), |index| index..index + 1) {
            network.link_faults.push((index, fault, end_time));
        }
        let outage_end_time =
            all_indices.map(|index| network.get_recovery_time(index)).min().unwrap();
        if outage_end_time <= now {
            return;
        }
        match network.total_outages.last_mut() {
            Some(outage) if now < outage.end + RECONNECT_DURATION => outage.end = outage_end_time,
            _ => network.total_outages.push(now..outage_end_time),
        }
        self.record_coverage("fault: every interface out");
    }

    pub fn inject_flow_fault(&mut self, filter: FlowFilter, fault: FlowFault) {
        let is_selected = |flow: &Flow| {
            flow.sockets.iter().all(|socket| socket.state == SocketState::Established)
                && flow.sockets.iter().any(|socket| socket.is_open)
                && (filter == FlowFilter::All
                    || flow.is_control == (filter == FlowFilter::OneControl))
        };
        let flows = &self.network.flows;
        let mut flow_indices =
            Vec::from_iter((0..flows.len()).filter(|index| is_selected(&flows[*index])));
        if filter != FlowFilter::All {
            flow_indices = Vec::from_iter(self.rng.choice(flow_indices));
        }
        for flow_index in flow_indices {
            self.apply_flow_fault(flow_index, fault);
        }
    }

    fn apply_flow_fault(&mut self, flow_index: usize, fault: FlowFault) {
        let flow = &mut self.network.flows[flow_index];
        if flow.is_control && !matches!(fault, FlowFault::BlackHole(_)) {
            self.network.control_close_times.push(self.now);
        }
        match fault {
            FlowFault::Reset { side, is_rst_lost, is_input_lost } => {
                let id = SocketId { flow_index, side };
                if is_input_lost && !flow.sockets[side].recv_buffer.is_empty() {
                    flow.sockets[side].recv_buffer.clear();
                    self.record_coverage("fault: a reset discarded unread input");
                }
                if is_rst_lost {
                    self.record_coverage("fault: half-open socket");
                    self.fail_socket(id, ErrorKind::ConnectionReset);
                } else {
                    self.record_coverage("fault: socket reset");
                    self.reset_socket(id);
                }
            }
            FlowFault::ProxyClose => {
                flow.is_closed_by_proxy = true;
                self.record_coverage("fault: FIN from a proxy");
                for id in [SENDER, RECEIVER].map(|side| SocketId { flow_index, side }) {
                    self.get_socket(id).has_received_fin = true;
                    self.notify_reactor(id);
                }
            }
            FlowFault::BlackHole(duration) => {
                flow.black_hole_end_time = self.now + duration;
                self.record_coverage("fault: black-holed flow");
            }
        }
    }

    /// Returns each socket of `side` that its process has not closed.
    pub fn list_open_sockets(&self, side: Side) -> Vec<SocketId> {
        let flows = self.network.flows.iter().enumerate();
        let open_flows = flows.filter(|(_, flow)| flow.sockets[side].is_open);
        open_flows.map(|(flow_index, _)| SocketId { flow_index, side }).collect()
    }
}
