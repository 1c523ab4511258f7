//! Runs the real protocol, session and TCP paths on a simulated clock and network, under seeded fault
//! schedules.
//!
//! `RUSTNET_SCHEDULES` is the number of schedules, and `RUSTNET_FIRST_SEED` the seed of the first.
//! With `RUSTNET_TRACE` set, each fault, control message and coverage event is printed.

mod buffer_pool;
mod connector;
mod control;
mod faults;
mod kernel;
mod mock_nccl;
mod network;
mod path_selection;
mod peer_liveness;
mod rdma;
mod reactor;
mod run;
mod schedule;
mod simulator;
mod tcp_path;
mod tcp_stream;

use std::time::Duration;
use std::{env, panic};

use faults::{Fault, PERMANENT, RailFault, Trigger};
use network::LinkFault;
use run::run_schedule;
use schedule::{Schedule, TcpMode};
use simulator::{Coverage, RECEIVER, from_millis};

const DEFAULT_SCHEDULE_COUNT: u64 = 1000;

/// Seeds beyond the default range that have found a bug. They hold while `Schedule::from_seed` and
/// the order of the simulator's random draws are unchanged.
const REGRESSION_SEEDS: &[u64] = &[
    27622, // The control thread is not scheduled before its first reconnect after a close.
    92311, // The control thread is not scheduled after a failed reconnect.
    83167, // The peer dies during an outage, while the session has no frame to send.
    62915, // A port returns after the peer's host has been powered off.
    96511, // The route changes twice during the search for an MTU.
    45188, // A killed sender's FINs are queued behind segments that a small MTU drops.
    57638, // In a one-way outage, each retransmission from the peer hides the receiver's stall.
    71142, // A stopped receiver is powered off while the sender probes its closed window.
];

/// The coverage counters that must be nonzero after `DEFAULT_SCHEDULE_COUNT` schedules.
const REQUIRED_COVERAGE: &[&str] = &[
    "result: delivered",
    "migration: failover to RDMA",
    "migration: failover to TCP",
    "migration: failback",
    "migration: began with data in TCP socket buffers",
    "send: reposted",
    "send: delivered without a send completion",
    "fence: drained receive completions",
    "fence: stopped a write into a reused buffer",
    "fault: during a migration",
    "termination: during a migration",
    "selection: found only congestion",
    "failback: verified",
    "parked: woken by a data call",
    "tcp: partial write",
    "tcp: data stream processed",
    "tcp: receives completed out of order",
    "tcp: tag paused for unexpected messages",
    "tcp: payload compressed",
    "tcp: receiver resumed within a message",
    "tcp: sender resumed with unacknowledged frames",
    "tcp: resumed with only replay copies",
    "tcp: resumed in CTS mode",
    "tcp: connected over another interface",
    "tcp: connected with a reduced MSS",
    "tcp: failback to the preferred interface",
    "migration: from a degraded TCP path",
    "close: lingered with undelivered sends",
    "exit: with undelivered sends",
    "fault: socket reset",
    "fault: half-open socket",
    "fault: a reset discarded unread input",
    "fault: FIN from a proxy",
    "fault: black-holed flow",
    "fault: every interface out",
    "fault: a rail and its interface down",
    "kernel: keepalive expired",
    "kernel: a closed socket discarded its output",
    "connect: refused",
    "connect: no rail works, and TCP is forbidden",
    "connect: succeeded only at the receiver",
    "connect: waited for a stopped process",
    "session: reconnected with undelivered messages",
    "session: two new sockets raced",
    "session: down",
    "session: restored",
    "session: found the peer ended",
    "result: an abort or a process death",
    "result: an outage past the peer timeout",
];

#[test]
fn random_schedules_end_delivered_or_in_an_expected_error() {
    let read_variable = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first_seed = read_variable("RUSTNET_FIRST_SEED").unwrap_or(0);
    let schedule_count = read_variable("RUSTNET_SCHEDULES").unwrap_or(DEFAULT_SCHEDULE_COUNT);
    let mut total_coverage = Coverage::new();
    let mut failed_seeds = Vec::new();
    for seed in first_seed..first_seed + schedule_count {
        let schedule = Schedule::from_seed(seed);
        let Ok(coverage) = panic::catch_unwind(|| run_schedule(&schedule)) else {
            if failed_seeds.is_empty() {
                println!("{schedule:#?}");
            }
            println!("reproduce with RUSTNET_FIRST_SEED={seed} RUSTNET_SCHEDULES=1");
            failed_seeds.push(seed);
            continue;
        };
        for (counter, hit_count) in coverage {
            *total_coverage.entry(counter).or_default() += hit_count;
        }
    }
    for (counter, hit_count) in &total_coverage {
        println!("{hit_count:>10}  {counter}");
    }
    assert!(failed_seeds.is_empty(), "the schedules of these seeds failed: {failed_seeds:?}");
    if schedule_count >= DEFAULT_SCHEDULE_COUNT {
        for counter in REQUIRED_COVERAGE {
            assert!(total_coverage.contains_key(counter), "no schedule covered {counter:?}");
        }
    }
}

#[test]
fn regression_schedules_end_delivered_or_in_an_expected_error() {
    for &seed in REGRESSION_SEEDS {
        println!("RUSTNET_FIRST_SEED={seed}");
        run_schedule(&Schedule::from_seed(seed));
    }
}

/// Random schedules do not check this, because they accept an error after a TCP outage this long.
#[test]
fn packet_loss_without_a_control_channel_waits_for_retransmission() {
    let make_first_send_fault = |delay, fault| (Trigger::Send(1), delay, fault);
    let packet_loss = Fault::Rail {
        rail_index: 0,
        kind: RailFault::DropPackets([true; 2]),
        duration: from_millis(200),
    };
    let control_outage =
        Fault::Link { interface_index: None, kind: LinkFault::CarrierLoss, duration: PERMANENT };
    for seed in 0..20 {
        let coverage = run_schedule(&Schedule {
            tcp_mode: TcpMode::Fallback,
            retry_timeout: from_millis(4300),
            faults: vec![
                make_first_send_fault(Duration::ZERO, control_outage),
                make_first_send_fault(
                    Duration::ZERO,
                    Fault::NoPolling(RECEIVER, from_millis(5000)),
                ),
                make_first_send_fault(from_millis(4950), packet_loss),
            ],
            ..Schedule::from_seed(seed)
        });
        assert!(coverage.contains_key("result: delivered"), "seed {seed}: {coverage:?}");
    }
}
