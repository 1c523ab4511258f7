//! Fixed faults under random traffic, for results that the random schedules permit either way.

use std::time::Duration;

use crate::faults::{Fault, RailFault, Trigger};
use crate::network::{FlowFault, FlowFilter, LinkFault};
use crate::run::run_schedule;
use crate::schedule::{Schedule, SenderShutdownMode, TcpMode};
use crate::simulator::from_millis;

const PROXY_CLOSE: Fault = Fault::Flow(FlowFilter::All, FlowFault::ProxyClose);
/// Longer than the timeout after a close from the far end, and shorter than the peer timeout.
const OUTAGE_DURATION: Duration = from_millis(20_000);

/// Injects each fault that many milliseconds after the second send, under ten workloads.
#[track_caller]
fn assert_delivered(tcp_mode: TcpMode, faults: &[(u64, Fault)]) {
    for seed in 1..=10 {
        let add_trigger =
            |&(delay_millis, fault)| (Trigger::Send(2), from_millis(delay_millis), fault);
        let coverage = run_schedule(&Schedule {
            tcp_mode,
            rail_count: 1,
            retry_timeout: from_millis(4300),
            receive_count: 39,
            max_posted_count: [1, 1],
            max_send_gap_millis: 100,
            truncates_sends: false,
            sender_shutdown_mode: SenderShutdownMode::Close,
            faults: faults.iter().map(add_trigger).collect(),
            ..Schedule::from_seed(seed)
        });
        assert!(coverage.contains_key("result: delivered"), "seed {seed}: {coverage:?}");
    }
}

fn make_outage(kind: LinkFault) -> Fault {
    Fault::Link { interface_index: None, kind, duration: OUTAGE_DURATION }
}

#[test]
fn close_before_a_local_carrier_loss_is_no_deleted_pod() {
    assert_delivered(TcpMode::Only, &[(0, PROXY_CLOSE), (0, make_outage(LinkFault::CarrierLoss))]);
}

#[test]
fn close_during_an_outage_is_no_deleted_pod() {
    let outage = make_outage(LinkFault::DropPackets([true; 2]));
    assert_delivered(TcpMode::Only, &[(0, outage), (4000, PROXY_CLOSE)]);
}

#[test]
fn close_before_an_outage_leaves_qps_to_the_nic_retries() {
    let outage = make_outage(LinkFault::DropPackets([true; 2]));
    let rail_outage = Fault::Rail {
        rail_index: 0,
        kind: RailFault::DropPackets([true; 2]),
        duration: OUTAGE_DURATION,
    };
    assert_delivered(TcpMode::Fallback, &[(0, PROXY_CLOSE), (0, outage), (0, rail_outage)]);
}
