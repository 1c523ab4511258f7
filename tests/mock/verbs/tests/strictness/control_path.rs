//! Control verbs have latency and map device pages, and the error state may delay or drop CQEs.

use std::fs;
use std::net::Ipv6Addr;
use std::thread;
use std::time::{Duration, Instant};

use libc::ETIMEDOUT;
use mock_verbs::Device;
use rustnet_bindings::verbs::*;
use rustnet_test::{TestCase, assert_never, wait_until};

use crate::verbs::{Nic, as_mut_ptr, check_status, create_qp_attr, ibv};
use crate::{Fixture, create_env, make_cases};

pub fn list_cases() -> Vec<TestCase> {
    make_cases![create_env("host");
        control_verbs_take_the_configured_time,
        rtr_blocks_only_its_caller_before_timing_out,
        error_state_flushes_after_a_delay,
        error_state_drops_unpolled_completions,
        loss_affects_only_the_listed_flow,
        dead_ecmp_path_drops_some_flows_permanently,
        reused_qp_number_accepts_a_stale_packet,
        cmd_fd_is_mapped_as_queues_are_created,
    ]
}

fn measure_duration<T>(run_operation: impl FnOnce() -> T) -> (T, Duration) {
    let start_time = Instant::now();
    (run_operation(), start_time.elapsed())
}

fn control_verbs_take_the_configured_time(fixture: &Fixture) {
    const VERB_LATENCY: Duration = Duration::from_millis(20);
    fixture
        .host
        .modify_device("a", |device| device.verb_latency_us = VERB_LATENCY.as_micros() as u32);
    let (qp, duration) = measure_duration(|| fixture.nic_a.connect_loopback(0));
    assert!(duration >= 5 * VERB_LATENCY, "a CQ, a QP and three transitions took {duration:?}");
    let (memory, duration) = measure_duration(|| fixture.nic_a.allocate_memory(64, 1));
    assert!(duration >= VERB_LATENCY, "registration took {duration:?}");
    let (verb_results, duration) = measure_duration(|| {
        [
            ibv!(destroy_qp(qp.handle)),
            ibv!(destroy_cq(as_mut_ptr(qp.cq))),
            ibv!(dereg_mr(as_mut_ptr(memory.mr))),
        ]
    });
    assert_eq!(verb_results.map(check_status), [Ok(()); 3]);
    assert!(duration >= 3 * VERB_LATENCY, "destruction took {duration:?}");
}

fn rtr_blocks_only_its_caller_before_timing_out(fixture: &Fixture) {
    fixture.host.modify_device("a", |device| *device = Device::new_roce("a", 0, "198.18.0.1"));
    fixture.modify_port("a", |port| port.resolves_routes = true);
    let rtr_thread = thread::spawn(|| {
        let (qp, mut attributes) = (Nic::open_device(0).unwrap().create_qp(), create_qp_attr(0, 1));
        (attributes.ah_attr.is_global, attributes.ah_attr.grh.sgid_index) = (1, 3);
        attributes.ah_attr.grh.dgid.raw = "::ffff:198.18.0.9".parse::<Ipv6Addr>().unwrap().octets();
        measure_duration(|| qp.connect_qp(attributes))
    });
    let is_in_init =
        || fixture.host.collect_report().queue_pairs.iter().any(|qp| qp.state == IBV_QPS_INIT);
    wait_until("the QP is in INIT", || is_in_init().then_some(()));
    let qp = fixture.nic_b.connect_loopback(1);
    assert_eq!(
        qp.write_remote(fixture.nic_b.allocate_memory(64, 2), fixture.nic_b.allocate_memory(64, 1)),
        IBV_WC_SUCCESS
    );
    assert!(!rtr_thread.is_finished(), "the write waited for the route lookup");
    let (rtr_result, duration) = rtr_thread.join().unwrap();
    assert_eq!(rtr_result, Err(ETIMEDOUT));
    assert!(duration >= Duration::from_secs(1), "RTR failed after {duration:?}");
}

fn error_state_flushes_after_a_delay(fixture: &Fixture) {
    const FLUSH_DELAY: Duration = Duration::from_millis(300);
    fixture
        .host
        .modify_device("b", |device| device.flush_delay_ms = FLUSH_DELAY.as_millis() as u32);
    let ((qp_a, qp_b), target) = (fixture.connect_qps(), fixture.nic_a.allocate_memory(64, 1));
    qp_b.post_recv(ibv_sge::default()).unwrap();
    let start_time = Instant::now();
    qp_b.modify_qp(IBV_QPS_ERR, create_qp_attr(0, 0), 0).unwrap();
    qp_b.post_recv(ibv_sge::default()).unwrap();
    qp_b.post_signaled(IBV_WR_RDMA_WRITE, fixture.nic_b.allocate_memory(64, 2), target);
    assert_eq!(qp_b.wait_for_completion(), IBV_WC_WR_FLUSH_ERR);
    assert!(start_time.elapsed() >= FLUSH_DELAY, "flushed after {:?}", start_time.elapsed());
    assert_eq!([qp_b.wait_for_completion(), qp_b.wait_for_completion()], [IBV_WC_WR_FLUSH_ERR; 2]);
    target.buffer.verify_pattern(1).expect("a QP in the error state sends nothing");
    assert_eq!(fixture.try_write(qp_a, 64), IBV_WC_RETRY_EXC_ERR);
}

fn error_state_drops_unpolled_completions(fixture: &Fixture) {
    for (drops_completions, expected_status) in
        [(false, IBV_WC_SUCCESS), (true, IBV_WC_WR_FLUSH_ERR)]
    {
        fixture.host.modify_device("b", |device| {
            device.drops_completions_in_error_state = drops_completions
        });
        let ((qp_a, qp_b), target) = (fixture.connect_qps(), fixture.nic_b.allocate_memory(64, 1));
        qp_b.post_recv(ibv_sge::default()).unwrap();
        qp_a.post_signaled(
            IBV_WR_RDMA_WRITE_WITH_IMM,
            fixture.nic_a.allocate_memory(64, 2),
            target,
        );
        assert_eq!(qp_a.wait_for_completion(), IBV_WC_SUCCESS);
        qp_b.modify_qp(IBV_QPS_ERR, create_qp_attr(0, 0), 0).unwrap();
        assert_eq!([qp_b.poll_completion(), qp_b.poll_completion()], [Some(expected_status), None]);
        target.buffer.verify_pattern(2).unwrap();
    }
}

fn loss_affects_only_the_listed_flow(fixture: &Fixture) {
    let [(blackholed_qp, blackholed_peer), (healthy_qp, _)] =
        [fixture.connect_qps(), fixture.connect_qps()];
    fixture.modify_port("b", |port| port.blackholed_qps = vec![blackholed_peer.qp_num]);
    let statuses =
        [blackholed_qp, healthy_qp, fixture.connect_qps().0].map(|qp| fixture.try_write(qp, 64));
    assert_eq!(statuses, [IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS, IBV_WC_SUCCESS]);
}

fn dead_ecmp_path_drops_some_flows_permanently(fixture: &Fixture) {
    fixture.modify_port("b", |port| port.flow_loss_percent = 50);
    let mut connections: Vec<_> = (0..32).map(|_| fixture.connect_qps().0).collect();
    connections.retain(|&qp| fixture.try_write(qp, 64) == IBV_WC_SUCCESS);
    assert!((8..=24).contains(&connections.len()), "{} of 32 flows work", connections.len());
    let get_retry_count = || fixture.host.collect_report().devices["a"].retry_count;
    let retry_count = get_retry_count();
    assert!(connections.iter().all(|&qp| fixture.try_write(qp, 64) == IBV_WC_SUCCESS));
    assert_eq!(get_retry_count(), retry_count, "a flow that works loses no packet");
}

/// A packet does not carry its sender's QP number, so only the PSN can reject it.
fn reused_qp_number_accepts_a_stale_packet(fixture: &Fixture) {
    fixture.host.modify_device("b", |device| device.reuses_qp_numbers = true);
    for (rq_psn, is_accepted) in [(0, true), (1000, false)] {
        let ((stale_sender, old_qp), target) =
            (fixture.connect_qps(), fixture.nic_b.allocate_memory(64, 1));
        let new_sender = fixture.nic_a.create_qp();
        check_status(ibv!(destroy_qp(old_qp.handle))).unwrap();
        let new_qp = fixture.nic_b.create_qp();
        assert_eq!(new_qp.qp_num, old_qp.qp_num);
        new_qp.connect_qp(ibv_qp_attr { rq_psn, ..create_qp_attr(0, new_sender.qp_num) }).unwrap();
        assert_eq!(
            stale_sender.write_remote(fixture.nic_a.allocate_memory(64, 2), target),
            IBV_WC_RETRY_EXC_ERR
        );
        assert_eq!(target.buffer.verify_pattern(2).is_ok(), is_accepted);
        assert_never("the new sender gets a completion", || new_sender.poll_completion());
    }
}

fn cmd_fd_is_mapped_as_queues_are_created(fixture: &Fixture) {
    let device_path =
        fs::read_link(format!("/proc/self/fd/{}", fixture.nic_a.context.cmd_fd)).unwrap();
    assert!(device_path.ends_with("infiniband/uverbs0"));
    let count_mappings = || {
        fs::read_to_string("/proc/self/maps")
            .unwrap()
            .matches(device_path.to_str().unwrap())
            .count()
    };
    assert_eq!(count_mappings(), 1);
    for (qp_count, expected_page_count) in [(4, 3), (40, 11)] {
        (0..qp_count).for_each(|_| _ = fixture.nic_a.create_qp());
        assert_eq!(count_mappings(), expected_page_count);
    }
    fixture
        .host
        .modify_device("a", |device| (device.maps_each_queue, device.vendor_id) = (true, 0x8086));
    let qp = fixture.nic_a.connect_loopback(0);
    assert_eq!(count_mappings(), 14, "a CQ, a QP and its push page");
    check_status(ibv!(destroy_qp(qp.handle))).unwrap();
    check_status(ibv!(destroy_cq(as_mut_ptr(qp.cq)))).unwrap();
    assert_eq!(count_mappings(), 11);
}
