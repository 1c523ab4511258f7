//! A remote access error is attributed to the peer's exit, unless the peer is shown to be running.
//!
//! The kernel destroys a killed process's MRs before it closes its sockets. The mock NIC dies with
//! its process, so an invalid rkey takes the place of the destroyed MR.

use std::fs;
use std::time::Duration;

use mock_verbs::Fabric;
use rustnet_host::{Error, Status};
use rustnet_test::{
    Env, Host, Signal, TestCase, TestComm, compile_c_library, get_artifact_path, poll_with_timeout,
    wait_until,
};

use crate::pair::*;

const BUFFER_BYTES: usize = 3 << 20;
/// A libibverbs that forwards to the mock, and changes the rkey of an MR of 3 MiB.
const VERBS_WRAPPER: &str = r#"
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <infiniband/verbs.h>
    struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
        __typeof__(ibv_reg_mr_iova2) *register_mr = dlsym(RTLD_NEXT, "ibv_reg_mr_iova2");
        struct ibv_mr *mr = register_mr(pd, address, length, iova, access);
        if (mr && length >> 20 == 3) mr->rkey ^= 1 << 30;
        return mr;
    }
    struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *address, size_t length, int access) {
        return ibv_reg_mr_iova2(pd, address, length, (uint64_t)address, access);
    }"#;
const VERSION_SCRIPT: &str = "IBVERBS_1.1 { ibv_reg_mr; }; IBVERBS_1.8 { ibv_reg_mr_iova2; };";

pub fn list_cases() -> Vec<TestCase> {
    let assert_peer_exited = |error: Error| {
        assert_eq!(error.status, Status::RemoteError, "{error}");
        assert_contains(&error.reason, &["process has ended"]);
        assert_eq!(count_log_lines(&["bug"]), 0);
    };
    vec![
        create_case("killed_receiver_causes_remote_error", move |host, poll_error| {
            host.peer().kill_process();
            assert_peer_exited(wait_until("an error", poll_error));
        })
        .expect_killed(),
        create_case("slowly_exiting_receiver_causes_remote_error", move |host, poll_error| {
            host.peer().send_signal(Signal::STOP);
            assert!(poll_with_timeout(Duration::from_secs(3), &mut *poll_error).is_none());
            host.peer().kill_process();
            assert_peer_exited(wait_until("an error", poll_error));
        })
        .expect_killed(),
        create_case("running_receiver_causes_system_error", |host, poll_error| {
            let error = wait_until("an error", poll_error);
            assert_eq!(error.status, Status::SystemError, "{error}");
            assert_contains(&error.reason, &["remote access error", "the peer is running"]);
            host.peer().wait_at_barrier("failed");
        }),
    ]
}

/// Runs `sender_body` once the receiver's NIC has rejected a write, passing it a function that
/// tests the send request.
fn create_case(
    name: &str,
    sender_body: impl FnOnce(&Host, &mut dyn FnMut() -> Option<Error>) + Send + 'static,
) -> TestCase {
    // The mock reports the invalid rkey as a violation, which fails a host created with
    // `Env::with_nics`.
    let receiver_env = Env::default()
        .with_library("libibverbs.so.1", get_artifact_path("libmock_verbs.so"))
        .set("NCCL_IBVERBS_LIB", "{scratch}/libwrapper.so")
        .set("MOCK_VERBS", "{scratch}/receiver.json");
    let run_sender = |host: &Host| {
        let comm = TestComm::connect_to_peer(&init_plugin(host), 0, host.peer());
        let count_failed_completions =
            || host.open_mock_nics().collect_report().devices["mlx5_0"].failed_completion_count;
        let request = comm.post_request(comm.allocate_region(BUFFER_BYTES, 1).slice(0, 1000), 0);
        let mut poll_error =
            || comm.net.test(request).map(|completion| assert!(completion.is_none())).err();
        wait_until("the rejection", || {
            assert!(poll_error().is_none(), "the error was reported before its cause was known");
            (count_failed_completions() > 0).then_some(())
        });
        sender_body(host, &mut poll_error);
    };
    TestCase::new(format!("peer_exit::{name}"))
        .with_host(Env::default().with_nics([make_roce_hca(0, 0)]), run_sender)
        .with_host(receiver_env, run_receiver)
}

fn run_receiver(host: &Host) {
    Fabric::from_dir(host.scratch_dir()).add_host("receiver", vec![make_roce_hca(1, 0)]);
    let (script_path, mock_path) =
        (host.scratch_dir().join("versions.map"), get_artifact_path("libmock_verbs.so"));
    fs::write(&script_path, VERSION_SCRIPT).unwrap();
    let flags =
        [&format!("-Wl,--version-script={}", script_path.display()), mock_path.to_str().unwrap()];
    compile_c_library(&host.scratch_dir().join("libwrapper.so"), VERBS_WRAPPER, &flags);
    let comm = TestComm::accept_from_peer(&init_plugin(host), 0, host.peer());
    comm.post_request(comm.allocate_region(BUFFER_BYTES, 0), 0);
    host.peer().wait_at_barrier("failed");
}
