//! The injected faults, and which errors and stalls each of them permits.

use std::time::Duration;

use fastrand::Rng;
use rustnet::config::get_settings;

use crate::connector::get_interface_ip;
use crate::network::{FlowFault, FlowFilter, LinkFault, RECONNECT_DURATION};
use crate::schedule::{Schedule, TcpMode};
use crate::simulator::{
    RECEIVER, SENDER, Side, Simulator, from_millis, get_peer_side, sample_duration,
};

/// Longer than any run.
pub const PERMANENT: Duration = Duration::from_secs(1 << 20);

/// The timeout of an outage that begins with the close of a control socket, as of a deleted pod.
const CLOSED_BY_PEER_TIMEOUT: Duration = from_millis(10_000);

/// A session whose socket is still open attributes refusals to a firewall for 10 s. The next round of
/// an idle session may be 5 s later.
const OPEN_SOCKET_REFUSAL_DURATION: Duration = from_millis(15_000);

/// How long an ended sender's kernel retransmits the segments ahead of its FINs. While a small MTU drops
/// them, its streams look like those of a stopped process.
const ORPHAN_SOCKET_DURATION: Duration = from_millis(103_000);

/// The n-th event of a kind. `ControlMessage`, `Migration` and `Reconnect` put faults inside recoveries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    Send(usize),
    ControlMessage(usize),
    Migration(u32),
    Reconnect(u32),
    /// The sender's last request has completed.
    SendsCompleted,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Rail {
        rail_index: usize,
        kind: RailFault,
        duration: Duration,
    },
    /// That side's QPs of one of the two newest RDMA connections go to the error state.
    QpError(Side),
    /// An `interface_index` of `None` means every interface.
    Link {
        interface_index: Option<usize>,
        kind: LinkFault,
        duration: Duration,
    },
    /// The rail and the interface with this index go down together.
    Cable {
        index: usize,
        duration: Duration,
    },
    Flow(FlowFilter, FlowFault),
    /// That side's control thread gets no CPU, which delays its control messages.
    BlockReactor(Side, Duration),
    /// As by SIGSTOP: the NIC and the kernel continue.
    StopProcess(Side, Duration),
    /// NCCL makes no call, and the connection manager continues.
    NoPolling(Side, Duration),
    Terminate(Side, Termination),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RailFault {
    /// No packet passes, and these sides see their port down.
    PortDown([bool; 2]),
    /// Every packet from these sides is lost, ACKs included.
    DropPackets([bool; 2]),
    /// One packet in ten is lost.
    RandomLoss,
    /// Packets are delayed by up to 1.5 s.
    RandomDelay,
    /// A switch buffers every packet until the fault ends.
    BufferPackets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    /// NCCL deregisters the buffers with requests in flight, and closes the comm later.
    Deregister,
    Close,
    Kill,
    PowerOff,
}

impl Fault {
    pub fn generate_fault(
        rng: &mut Rng,
        tcp_mode: TcpMode,
        rail_count: usize,
        interface_count: usize,
    ) -> Self {
        let side = rng.usize(..2);
        let affected_sides = [[true; 2], [true, false], [false, true]][rng.usize(..3)];
        let duration = match rng.u8(..8) {
            0 => sample_duration(rng, 1000),
            1 => from_millis(rng.u64(..60_000)),
            _ => from_millis(rng.u64(..5000)),
        };
        let rail_index = if rng.bool() { 0 } else { rng.usize(..rail_count) };
        let outage_duration = if rng.u8(..16) == 0 { PERMANENT } else { duration };
        let make_rail_fault = |kind, duration| Self::Rail { rail_index, kind, duration };
        let interface_index = (rng.u8(..4) > 0).then(|| rng.usize(..interface_count));
        let link_duration = match rng.u8(..64) {
            0 => PERMANENT,
            1 => get_settings().peer_timeout - from_millis(rng.u64(..5000)),
            _ => duration,
        };
        let make_link_fault = |kind| Self::Link { interface_index, kind, duration: link_duration };
        let filter =
            [FlowFilter::OneControl, FlowFilter::OnePayload, FlowFilter::All][rng.usize(..3)];
        let first_rdma_value = 70;
        match rng.u8(..if tcp_mode == TcpMode::Only { first_rdma_value } else { 140 }) {
            0..20 => Self::Flow(filter, FlowFault::generate_reset(rng)),
            20..24 => Self::Flow(filter, FlowFault::ProxyClose),
            24..32 => Self::Flow(filter, FlowFault::BlackHole(duration)),
            32..35 => make_link_fault(LinkFault::CarrierLoss),
            35..41 => make_link_fault(LinkFault::DropPackets(affected_sides)),
            41..44 => {
                make_link_fault(LinkFault::DropLargePackets([1500, 1400, 1000][rng.usize(..3)]))
            }
            44..50 => Self::Cable {
                index: rng.usize(..rail_count.min(interface_count)),
                duration: link_duration,
            },
            50..54 => Self::BlockReactor(side, duration),
            54..60 => Self::StopProcess(side, duration),
            60..65 => Self::NoPolling(side, duration),
            65 => Self::Terminate(side, Termination::Deregister),
            66 => Self::Terminate(side, Termination::Close),
            67..69 => Self::Terminate(side, Termination::Kill),
            69 => Self::Terminate(side, Termination::PowerOff),
            70..86 => make_rail_fault(RailFault::PortDown(affected_sides), outage_duration),
            86..104 => make_rail_fault(RailFault::DropPackets(affected_sides), outage_duration),
            104..108 => make_rail_fault(RailFault::RandomLoss, duration),
            108..113 => make_rail_fault(RailFault::RandomDelay, duration),
            113..123 => make_rail_fault(RailFault::BufferPackets, duration),
            _ => Self::QpError(side),
        }
    }

    /// Returns how much longer a stall may be because of this fault's effect on TCP.
    fn get_tcp_recovery_duration(self) -> Duration {
        from_millis(match self {
            // Up to four streams stall in turn, until the MSS is small enough.
            Self::Link { kind: LinkFault::DropLargePackets(_), .. } => 8000,
            // An end that only reads needs its keepalive probes to find these.
            Self::Link { .. } | Self::Cable { .. } | Self::Flow(_, FlowFault::BlackHole(_)) => 4000,
            Self::Flow(_, FlowFault::Reset { is_rst_lost: true, .. }) => 2000,
            Self::Flow(..) => 500,
            _ => 0,
        })
    }
}

pub struct FaultState {
    untriggered_faults: Vec<(Trigger, Duration, Fault)>,
    /// For each rail, its injected faults with their end times.
    pub rail_faults: Vec<Vec<(RailFault, Duration)>>,
    /// The latest end time of an injected fault.
    pub last_end_time: Duration,
    /// The time that TCP may take to detect the injected faults, and to reconnect. It stays in
    /// effect, since a fault of an idle socket is found only at its next use.
    tcp_recovery_duration: Duration,
    /// The sender has exited with frames that the receiver had not acknowledged.
    pub has_exited_undelivered: bool,
    /// A process has ended, and a fault has kept the FIN or RST of its control socket from the peer.
    pub has_open_socket_refusal: bool,
    /// The coverage counter of the fault that permitted the first error.
    pub first_error_reason: Option<&'static str>,
    termination: Option<Termination>,
}

impl FaultState {
    pub fn new(schedule: &Schedule) -> Self {
        Self {
            untriggered_faults: schedule.faults.clone(),
            rail_faults: vec![Vec::new(); schedule.rail_count],
            last_end_time: Duration::ZERO,
            tcp_recovery_duration: Duration::ZERO,
            has_exited_undelivered: false,
            has_open_socket_refusal: false,
            first_error_reason: None,
            termination: None,
        }
    }
}

impl Simulator {
    /// Schedules each fault that waits for `trigger`.
    pub fn fire_trigger(&mut self, trigger: Trigger) {
        let triggered_faults = self
            .faults
            .untriggered_faults
            .extract_if(.., |(fault_trigger, ..)| *fault_trigger == trigger);
        for (_, delay, fault) in Vec::from_iter(triggered_faults) {
            self.schedule_event(self.now + delay, move |simulator| simulator.inject_fault(fault));
        }
    }

    /// Yields each fault that `rail` has now, with its end time.
    pub fn iter_rail_faults(&self, rail: usize) -> impl Iterator<Item = (RailFault, Duration)> {
        self.faults.rail_faults[rail].iter().copied().filter(|(_, end_time)| self.now < *end_time)
    }

    fn inject_fault(&mut self, fault: Fault) {
        let (now, mut end_time) = (self.now, self.now);
        self.trace_event(format_args!("{fault:?}"));
        self.record_coverage("fault: injected");
        if self.selection.is_migrating {
            self.record_coverage(match fault {
                Fault::Terminate(..) => "termination: during a migration",
                _ => "fault: during a migration",
            });
        }
        match fault {
            Fault::Rail { rail_index, kind, duration } => {
                end_time += duration;
                self.inject_rail_fault(rail_index, kind, end_time);
            }
            Fault::QpError(side) => {
                let newest_count = self.rng.usize(1..=2);
                let newest_connection =
                    self.rdma_connections.iter_mut().rev().take(newest_count).next_back();
                if let Some(connection) = newest_connection {
                    connection.fail_qps(side);
                }
            }
            Fault::Link { interface_index, kind, duration } => {
                end_time += duration;
                self.inject_link_fault(interface_index, kind, end_time);
            }
            Fault::Cable { index, duration } => {
                end_time += duration;
                self.record_coverage("fault: a rail and its interface down");
                self.inject_rail_fault(index, RailFault::PortDown([true; 2]), end_time);
                self.inject_link_fault(Some(index), LinkFault::CarrierLoss, end_time);
            }
            Fault::Flow(filter, kind) => self.inject_flow_fault(filter, kind),
            Fault::BlockReactor(side, duration) => {
                end_time += duration;
                let block_end_time = &mut self.hosts[side].reactor_block_end_time;
                *block_end_time = end_time.max(*block_end_time);
                self.defer_stall_start(end_time);
            }
            Fault::StopProcess(side, duration) => {
                end_time += duration;
                self.hosts[side].stop_end_time = self.hosts[side].stop_end_time.max(end_time);
                self.defer_stall_start(end_time);
            }
            Fault::NoPolling(side, duration) => self.pause_calls(side, now + duration),
            Fault::Terminate(side, termination) => {
                if !self.hosts[side].is_closed && self.faults.termination.is_none() {
                    self.faults.termination = Some(termination);
                    self.hosts[side].pending_termination = Some(termination);
                    self.hosts[side].next_poll_time = now;
                }
            }
        }
        if let Some(outage) =
            self.network.total_outages.last().filter(|outage| outage.end < PERMANENT)
        {
            self.defer_stall_start(outage.end);
        }
        self.faults.tcp_recovery_duration =
            self.faults.tcp_recovery_duration.max(fault.get_tcp_recovery_duration());
        self.faults.last_end_time = self.faults.last_end_time.max(end_time);
        self.defer_stall_start(now);
    }

    fn inject_rail_fault(&mut self, rail: usize, kind: RailFault, end_time: Duration) {
        self.faults.rail_faults[rail].push((kind, end_time));
        match kind {
            RailFault::PortDown(is_down) => {
                for side in [SENDER, RECEIVER].into_iter().filter(|side| is_down[*side]) {
                    self.wake_manager(side);
                }
            }
            // A rail that still makes progress causes no failover.
            RailFault::RandomDelay | RailFault::RandomLoss => self.defer_stall_start(end_time),
            RailFault::DropPackets(_) | RailFault::BufferPackets => {}
        }
    }

    /// Whether every interface has been out for `min_duration`, in one outage and after `start_time`.
    fn has_had_outage(&self, start_time: Duration, min_duration: Duration) -> bool {
        let mut outages = self.network.total_outages.iter();
        outages
            .any(|outage| outage.end.min(self.now) >= outage.start.max(start_time) + min_duration)
    }

    /// Returns the coverage counter of the fault that permits an error now, if there is one.
    pub fn find_expected_error_reason(&self) -> Option<&'static str> {
        let has_tcp_fault = !self.faults.tcp_recovery_duration.is_zero();
        let is_unanswered_close = |close_time: &Duration| {
            self.has_had_outage(*close_time, CLOSED_BY_PEER_TIMEOUT - RECONNECT_DURATION)
        };
        if self.faults.termination.is_some() {
            Some("result: an abort or a process death")
        } else if self.selection.has_timed_out
            || self.has_had_outage(Duration::ZERO, get_settings().peer_timeout)
        {
            Some("result: an outage past the peer timeout")
        } else if self.network.control_close_times.iter().any(is_unanswered_close) {
            Some("result: a control socket closed, and no reconnect for 10 s")
        } else {
            (self.faults.has_exited_undelivered && has_tcp_fault)
                .then_some("result: the sender exited during a TCP fault")
        }
    }

    /// If a process has ended, returns when the other can next be refused at an address that it knows
    /// to be the peer's. A refusal at any other address proves nothing.
    fn find_refusal_time(&self) -> Option<Duration> {
        let side = self.hosts.iter().position(|host| host.has_exited)?;
        let known_ips = self.hosts[get_peer_side(side)].reactor.session.as_ref()?.known_ips();
        (0..self.network.interface_count)
            .filter(|index| known_ips.is_empty() || known_ips.contains(&get_interface_ip(*index)))
            .map(|index| self.network.get_recovery_time(index))
            .min()
    }

    /// Returns the time by which a call must make progress or fail.
    pub fn get_progress_deadline(&self) -> Duration {
        let peer_timeout = get_settings().peer_timeout;
        let outage_end_time = self.network.total_outages.last().map(|outage| outage.end);
        let recovery_time = outage_end_time.max(self.find_refusal_time()).unwrap_or_default();
        if recovery_time >= PERMANENT {
            return self.stall_start_time
                + self.faults.tcp_recovery_duration
                + peer_timeout
                + from_millis(10_000);
        }
        let max_stall_duration = match (self.faults.termination, self.tcp_mode) {
            _ if self.hosts[SENDER].has_exited && self.network.has_had_small_mtu() => {
                ORPHAN_SOCKET_DURATION
            }
            _ if self.faults.has_open_socket_refusal => OPEN_SOCKET_REFUSAL_DURATION,
            (Some(_), _) | (None, TcpMode::Only) => from_millis(1000),
            (None, TcpMode::Forbidden) => peer_timeout + from_millis(20_000),
            // On a rail that has recovered, the QP's own retransmission timer is awaited.
            (None, TcpMode::Fallback) => self.retry_timeout + from_millis(3000),
        };
        self.stall_start_time.max(recovery_time)
            + self.faults.tcp_recovery_duration
            + max_stall_duration
    }
}
