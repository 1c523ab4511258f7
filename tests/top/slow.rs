//! Slow-link detection in a ring of four, from synthetic metrics of conditions that are hard to
//! reproduce.

use rustnet_test::{Env, Host, TestCase};
use serde_json::{Value, json};

use crate::output::{make_sample_snapshot, save_file};
use crate::{assert_contains, run_top, run_top_json};

/// Metrics of the link from one rank to the next, over 5 s in which it transferred 50 MB.
#[derive(Clone, Copy)]
struct LinkMetrics {
    busy_seconds: f64,
    waiting_seconds: f64,
    arriving_seconds: f64,
    message_count: u32,
}

const IDLE_LINK: LinkMetrics = LinkMetrics {
    busy_seconds: 0.2,
    waiting_seconds: 5.0,
    arriving_seconds: 0.0,
    message_count: 1000,
};
const UNACKED_LINK: LinkMetrics = LinkMetrics { busy_seconds: 5.0, ..IDLE_LINK };
const SLOW_ARRIVAL_LINK: LinkMetrics = LinkMetrics { arriving_seconds: 4.5, ..UNACKED_LINK };

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str,
                     links: [LinkMetrics; 4],
                     expected_ranks: &'static [u32],
                     expected_substrings: &'static [&str]| {
        TestCase::new(format!("slow::{name}")).with_host(Env::default(), move |host| {
            let snapshot_path = save_ring_snapshots(host, links);
            let report = run_top_json(&[&snapshot_path]);
            let slow_links = report["slow_links"].as_array().unwrap().iter();
            assert_eq!(
                Vec::from_iter(slow_links.map(|link| link["from"]["rank"].clone())),
                expected_ranks
            );
            assert_contains(run_top(&[&snapshot_path]), expected_substrings);
            assert_eq!(
                run_top(&["--prometheus", &snapshot_path]).matches("link_slow{").count(),
                expected_ranks.len()
            );
        })
    };
    let make_ring_with_second_link = |metrics| [IDLE_LINK, metrics, IDLE_LINK, IDLE_LINK];
    let set_large_messages = |metrics| LinkMetrics { message_count: 100, ..metrics };
    vec![
        make_case("late_acks_are_reported", make_ring_with_second_link(UNACKED_LINK), &[1], &[]),
        make_case(
            "some_late_acks_are_not_reported",
            make_ring_with_second_link(LinkMetrics { busy_seconds: 3.0, ..IDLE_LINK }),
            &[],
            &[],
        ),
        make_case(
            "late_receiver_is_not_reported",
            make_ring_with_second_link(LinkMetrics { waiting_seconds: 1.0, ..UNACKED_LINK }),
            &[],
            &[],
        ),
        make_case(
            "slow_reader_is_not_reported",
            [IDLE_LINK, UNACKED_LINK, IDLE_LINK, IDLE_LINK].map(set_large_messages),
            &[],
            &[],
        ),
        make_case(
            "small_messages_are_not_reported",
            make_ring_with_second_link(LinkMetrics { message_count: 90_000, ..SLOW_ARRIVAL_LINK }),
            &[],
            &[],
        ),
        make_case(
            "link_behind_slow_link_is_not_reported",
            [UNACKED_LINK, SLOW_ARRIVAL_LINK, IDLE_LINK, IDLE_LINK],
            &[1],
            &[],
        ),
        make_case(
            "slow_port_reports_both_links",
            [IDLE_LINK, SLOW_ARRIVAL_LINK, SLOW_ARRIVAL_LINK, IDLE_LINK],
            &[1, 2],
            &["an endpoint at rank 2"],
        ),
    ]
}

fn save_ring_snapshots(host: &Host, links: [LinkMetrics; 4]) -> String {
    let sample_snapshot = make_sample_snapshot(host);
    let set_identity = |process: &mut Value, rank: usize| {
        (process["id"], process["rank"]) = (rank.to_string().into(), rank.into());
    };
    let make_link = |direction: &str, peer_rank, metrics: LinkMetrics, busy_seconds| {
        let mut link = sample_snapshot["links"][0].clone();
        set_identity(&mut link["peer"], peer_rank);
        link["direction"] = direction.into();
        link["recent"] = json!({
            "seconds": 5, "bytes": 50_000_000, "messages": metrics.message_count,
            "busy_seconds": busy_seconds, "arriving_seconds": metrics.arriving_seconds
        });
        link
    };
    let make_snapshot = |rank: usize| {
        let (mut snapshot, next_rank, previous_rank) =
            (sample_snapshot.clone(), (rank + 1) % 4, (rank + 3) % 4);
        set_identity(&mut snapshot, rank);
        let (outgoing_metrics, incoming_metrics) = (links[rank], links[previous_rank]);
        snapshot["links"] = json!([
            make_link("send", next_rank, outgoing_metrics, outgoing_metrics.busy_seconds),
            make_link("receive", previous_rank, incoming_metrics, incoming_metrics.waiting_seconds)
        ]);
        snapshot
    };
    save_file(host, "ring.json", json!([0, 1, 2, 3].map(make_snapshot)).to_string())
}
