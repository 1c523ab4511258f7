//! Two ranks whose profiles are equal or differ.

use std::ptr::null_mut;

use rustnet_bindings::nccl::{ncclNet_v11_t, ncclSuccess};
use rustnet_host::{NetContext, Status};
use rustnet_test::{Env, Host, TestCase, TestComm, wait_until};

use crate::mock_nccl::*;
use crate::profile_files::{BASIC_PROFILE, BASIC_PROFILE_DIGEST, expect_stderr};

pub fn list_cases() -> Vec<TestCase> {
    let make_env = |file_name| {
        Env::default().set("NCCL_TUNER_CONFIG_FILE", format!("{{scratch}}/{file_name}"))
    };
    let mut cases = Vec::new();
    for (name, env, profile_text, peer_message) in [
        ("same_profile_is_accepted", make_env("b"), Some(BASIC_PROFILE.replace(',', "; ")), None),
        (
            "different_profile_is_rejected",
            make_env("b"),
            Some(BASIC_PROFILE.replace("4096", "4097")),
            Some("has tuner profile"),
        ),
        ("unset_profile_is_rejected", Env::default(), None, Some("has no tuner profile")),
        (
            "missing_profile_is_rejected",
            make_env("b"),
            None,
            Some("has no usable tuner profile (NCCL_TUNER_CONFIG_FILE="),
        ),
    ] {
        let check_fns = [
            ("across_nodes", check_connect as fn(&Host, bool)),
            ("within_a_node", check_tuner_init),
        ];
        for (scope, check_rank) in check_fns {
            let (profile_text, is_match) = (profile_text.clone(), peer_message.is_none());
            let case = TestCase::new(format!("{name}_{scope}"))
                .with_host(make_env("a"), move |host| {
                    write_profile(BASIC_PROFILE);
                    check_rank(host, is_match);
                })
                .with_host(env.clone(), move |host| {
                    profile_text.iter().for_each(write_profile);
                    check_rank(host, is_match);
                });
            cases.push(match (peer_message, scope) {
                (None, _) => case,
                (Some(peer_message), "across_nodes") => case.check_output(move |outputs| {
                    assert!(
                        outputs.iter().all(|output| output.stdout.contains(BASIC_PROFILE_DIGEST)
                            && output.stdout.contains(peer_message))
                    );
                }),
                (Some(_), _) => case.check_output(expect_stderr(format!(
                    "has tuner profile {BASIC_PROFILE_DIGEST}, but another rank"
                ))),
            });
        }
    }
    cases
}

fn check_connect(host: &Host, is_match: bool) {
    let net: NetContext = host.open_plugin(None).init().unwrap();
    if is_match {
        [TestComm::connect_to_peer, TestComm::accept_from_peer][host.index()](&net, 0, host.peer());
    } else {
        let connect_result = if host.index() == 0 {
            let mut handle = host.peer().receive_value();
            wait_until("the connection error", || net.connect(0, &mut handle).transpose())
        } else {
            let (listener, handle) = net.listen(0).unwrap();
            host.peer().send_value(&handle);
            wait_until("the connection error", || net.accept(listener).transpose())
        };
        assert!(matches!(
            connect_result.unwrap_err().status,
            Status::InvalidUsage | Status::RemoteError
        ));
    }
    host.peer().wait_at_barrier("done");
}

/// Both ranks initialize the net plugin before either initializes its tuner, as under NCCL.
fn check_tuner_init(host: &Host, is_match: bool) {
    let local_id: u64 = rustnet::sys::generate_random();
    host.peer().send_value(&local_id);
    let comm_id = local_id ^ host.peer().receive_value::<u64>();
    let init = find_table::<ncclNet_v11_t>("ncclNetPlugin_v11").unwrap().init.unwrap();
    // SAFETY: all but the context may be null.
    let status = unsafe { init(&mut null_mut(), comm_id, null_mut(), None, null_mut()) };
    assert_eq!(status, ncclSuccess);
    // Closing the directory must not release the flags.
    std::fs::read_dir("/dev/shm").unwrap();
    host.peer().wait_at_barrier("started");
    if host.index() == 0 {
        assert_eq!(Tuner::init_tuner(5, comm_id, 1, 2).is_ok(), is_match);
        // Another communicator's flags have no effect.
        Tuner::init_tuner(5, local_id, 1, 2).unwrap();
    }
    host.peer().wait_at_barrier("done");
}
