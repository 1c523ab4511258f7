//! Blocked, idle, stopped, failed and killed jobs, in the table and in the liveness probe.

use std::process::{self, Command};
use std::thread;

use rustnet::sys::get_host_name;
use rustnet_test::{Env, Host, Signal, TestCase, assert_never, skip_case};

use crate::metrics::modify_port;
use crate::{
    assert_contains, connect_to_peer, list_processes, make_rdma_env, make_top_command, ring,
    run_command, run_top, wait_for_local_snapshot, wait_until_with_poll_delay,
};

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str| TestCase::new(format!("health::{name}"));
    let make_no_failover_env = |rank| make_rdma_env(rank).set("NCCL_RUSTNET_DEGRADED_LIMIT", 0);
    vec![
        make_case("no_process_is_healthy").with_host(Env::default(), |_| {
            assert_contains(run_top(&["--check"]), &["healthy: 0 processes"]);
            assert_contains(run_top(&[]), &["No process is using rustnet"]);
        }),
        (0..4).fold(make_case("blocked_ring_names_straggler"), |case, rank| {
            case.with_host(make_rdma_env(rank), check_blocked_ring)
        }),
        make_case("stopped_process_fails_probe")
            .with_host(make_rdma_env(0), stop_and_kill_peer)
            .with_host(make_rdma_env(1), run_idle_rank)
            .expect_killed(),
        make_case("failed_connection_fails_probe")
            .with_host(make_no_failover_env(0), check_failed_connection)
            .with_host(make_no_failover_env(1), check_failed_connection),
        make_case("error_writes_final_snapshot")
            .with_host(Env::default(), |host| {
                let connection = connect_to_peer(host);
                connection.transfer_and_verify_message(connection.allocate_region(100, 0), 1);
                _ = connection.try_transfer(connection.allocate_region(200, 0));
                host.peer().wait_for_exit();
                let snapshot = list_processes()
                    .into_iter()
                    .find(|snapshot| snapshot["state"] == "killed")
                    .unwrap();
                assert_eq!(snapshot["received_bytes"], 100);
                assert_contains(run_top(&[]), &["last error:", "larger than its receive"]);
            })
            .with_host(Env::default(), |host| {
                let connection = connect_to_peer(host);
                connection.transfer_and_verify_message(connection.allocate_region(100, 0), 1);
                connection.try_transfer(connection.allocate_region(100, 0)).unwrap_err();
                rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
            })
            .expect_killed(),
    ]
}

fn run_check(arguments: &[&str]) -> (i32, String) {
    run_command(make_top_command(arguments).arg("--check"))
}

/// Rank 2 never joins the collective, so it posts no buffer and rank 1's send is not accepted.
fn check_blocked_ring(host: &Host) {
    let (send_connection, recv_connection) = ring::connect_ring(host);
    let [send_region, recv_region] =
        [&send_connection, &recv_connection].map(|connection| connection.allocate_region(8, 0));
    if host.index() != 2 {
        recv_connection.post_request(recv_region, 0);
    }
    if host.index() == 1 {
        assert_never("a send to be accepted", || {
            send_connection.try_post_request(send_region, 0).unwrap()
        });
    }
    ring::wait_at_barrier(host);
    if host.index() != 0 {
        return host.get_peer(0).wait_for_exit();
    }
    let format_rank = |rank| format!("rank {rank} on {}", get_host_name());
    let expected_waits = [(0, 3, "send"), (1, 0, "send"), (1, 2, "receive"), (3, 2, "send")];
    let top_output = wait_until_with_poll_delay("every wait", || {
        let output_text = run_top(&[]);
        let is_shown = |(local_rank, peer_rank, verb): (usize, usize, &str)| {
            let mut findings = output_text
                .split("! ")
                .filter(|finding| finding.starts_with(&format_rank(local_rank)));
            findings
                .any(|finding| finding.contains(&format!("{} to {verb}", format_rank(peer_rank))))
        };
        expected_waits.into_iter().all(is_shown).then_some(output_text)
    });
    assert_contains(
        &top_output,
        &[&format!("straggler: {} has no pending request !", format_rank(2))],
    );
    assert_eq!(
        run_check(&[]).0,
        0,
        "waiting must pass without --max-wait, since an idle server waits too"
    );
    assert_eq!(run_check(&["--max-wait", "3600"]).0, 0);
    let (exit_code, output_text) = run_check(&["--max-wait", "2"]);
    assert_eq!((exit_code, output_text.matches("unhealthy").count()), (1, 3));
}

fn run_idle_rank(host: &Host) {
    let _connection = connect_to_peer(host);
    host.peer().wait_at_barrier("connected");
    loop {
        thread::park();
    }
}

fn stop_and_kill_peer(host: &Host) {
    let _connection = connect_to_peer(host);
    host.peer().wait_at_barrier("connected");
    assert_eq!(run_check(&[]), (0, "healthy: 2 processes running".into()));
    host.peer().send_signal(Signal::STOP);
    let top_output = wait_until_with_poll_delay("the probe to fail", || {
        Some(run_check(&[])).filter(|(exit_code, _)| *exit_code == 1)
    })
    .1;
    assert_contains(&top_output, &["unhealthy: rank 1 ", "is stopped"]);
    assert!(!top_output.contains("rank 0"), "idle rank 0 was reported as unhealthy");

    // A probe in another pod shows the process's state, and does not fail because of it.
    let run_in_another_pod = |argument| {
        let mut unshare_command = Command::new("unshare");
        run_command(unshare_command.args(["-Urpf", env!("CARGO_BIN_EXE_rustnet"), "top", argument]))
    };
    let (exit_code, output_text) = run_in_another_pod("--once");
    let has_namespaces = exit_code == 0;
    if has_namespaces {
        assert_contains(&output_text, &["1 running, 1 stopped"]);
        assert_eq!(run_in_another_pod("--check"), (0, "healthy: 0 processes running".into()));
    }

    host.peer().send_signal(Signal::CONT);
    wait_until_with_poll_delay("the probe to pass", || (run_check(&[]).0 == 0).then_some(()));
    host.peer().kill_process();
    wait_until_with_poll_delay("the kill", || {
        run_top(&[]).contains("1 killed, 1 running").then_some(())
    });
    assert_eq!(run_check(&[]), (0, "healthy: 1 process running".into()));
    if !has_namespaces {
        skip_case(
            "only the checks from another pod were skipped: pid namespaces are not permitted here",
        );
    }
}

fn check_failed_connection(host: &Host) {
    let connection = connect_to_peer(host);
    host.peer().wait_at_barrier("connected");
    modify_port(host, |port| port.is_active = false);
    connection.try_transfer(connection.allocate_region(8, 0)).unwrap_err();
    wait_for_local_snapshot("the failure", |snapshot| {
        snapshot["links"][0]["failed_connections"] == 1
    });
    let (exit_code, output_text) = run_check(&[]);
    assert_eq!(exit_code, 1);
    assert_contains(&output_text, &[&format!("unhealthy: rank {} ", host.index()), "failed"]);
    host.peer().wait_at_barrier("checked");

    // An elastic job aborts the communicator and continues.
    connection.close_comm();
    host.peer().wait_at_barrier("aborted");
    assert_eq!(run_check(&[]).0, 0);
    host.peer().wait_at_barrier("checked");
    if host.index() == 1 {
        process::exit(0);
    }
    host.peer().wait_for_exit();
    assert_contains(run_top(&[]), &["1 exited, 1 running", "last error:"]);
}
