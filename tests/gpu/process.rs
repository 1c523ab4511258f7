//! Exit and fork, which trigger nvidia-peermem faults if mishandled, and the mock driver's check
//! for synchronizing calls.

use std::collections::BTreeSet;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::{env, fs};

use rustix::net::{AddressFamily, sockopt::socket_domain};
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Env, Host, TestCase, cu};

use crate::assert_contains;
use crate::comm_pair::{CommPair, make_healthy_env, make_tcp_env};

pub fn list_cases() -> Vec<TestCase> {
    // A real driver opens descriptors at any time, so these cases use the mock.
    let make_fork_case =
        |name, env: Env| TestCase::new(name).with_host(env.with_mock_gpu(), check_forked_child);
    vec![
        TestCase::new("process::exit_deregisters_gpu_memory")
            .with_host(make_healthy_env(), exit_with_live_mrs)
            .with_host(Env::default(), check_mrs_after_exit),
        make_fork_case(
            "process::forked_child_holds_no_device_or_socket_on_rdma",
            make_healthy_env(),
        ),
        make_fork_case("process::forked_child_holds_no_device_or_socket_on_tcp", make_tcp_env()),
        TestCase::new("process::mock_aborts_plugin_that_synchronizes")
            .with_host(make_tcp_env().with_mock_gpu(), synchronize_as_plugin),
    ]
}

fn exit_with_live_mrs(host: &Host) {
    let pair = CommPair::open_comms(host);
    pair.register_and_transfer_buffers(gpu::alloc_buffer(SEGMENT_BYTES), gpu::alloc_segments(1), 1);
    pair.receiver.post_request(pair.receiver.register_buffer(gpu::alloc_buffer(SEGMENT_BYTES)), 0);
    assert_eq!(pair.count_live_gpu_mrs(), 3);
    host.peer().send_value(&host.open_mock_nics().file_path());
}

fn check_mrs_after_exit(host: &Host) {
    let mock_nics = mock_verbs::Host::open_file(&host.peer().receive_value::<std::path::PathBuf>());
    host.peer().wait_for_exit();
    let report = rustnet_test::wait_until("the peer's final NIC report", || {
        Some(mock_nics.collect_report())
            .filter(|report| !report.regions.iter().any(|region| region.is_gpu))
    });
    assert!(report.registrations.iter().any(|region| region.is_gpu), "the report is empty");
}

fn is_descriptor_open(descriptor: RawFd) -> bool {
    // SAFETY: `F_GETFD` only looks up the descriptor.
    unsafe { libc::fcntl(descriptor, libc::F_GETFD) >= 0 }
}

/// Returns the network sockets, and the eventfds that the mock NIC opens for a verbs context.
fn list_descriptors() -> BTreeSet<RawFd> {
    let select_descriptor = |entry: fs::DirEntry| {
        let descriptor = entry.file_name().to_str()?.parse().ok()?;
        let is_eventfd = fs::read_link(entry.path()).ok()?.ends_with("anon_inode:[eventfd]");
        // SAFETY: the descriptor has just been seen to be open.
        let domain = socket_domain(unsafe { BorrowedFd::borrow_raw(descriptor) });
        (is_eventfd || domain.is_ok_and(|domain| domain != AddressFamily::UNIX))
            .then_some(descriptor)
    };
    fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(select_descriptor).collect()
}

fn check_forked_child(host: &Host) {
    let initial_descriptors = list_descriptors();
    let pair = CommPair::open_comms(host);
    let [source, destination] = [&pair.sender, &pair.receiver]
        .map(|comm| comm.register_buffer(gpu::alloc_buffer(SEGMENT_BYTES)));
    pair.transfer_and_verify_message(source, destination, 1);
    let plugin_descriptors = &list_descriptors() - &initial_descriptors;
    assert!(!plugin_descriptors.is_empty());

    let mut wait_status = -1;
    // SAFETY: the child only queries descriptors, and then exits as a data loader's worker does.
    unsafe {
        match libc::fork() {
            0 => libc::exit(
                plugin_descriptors
                    .iter()
                    .filter(|&&descriptor| is_descriptor_open(descriptor))
                    .count() as i32,
            ),
            child_pid => libc::waitpid(child_pid, &raw mut wait_status, 0),
        };
    }
    let status = std::process::ExitStatus::from_raw(wait_status);
    assert!(
        status.success(),
        "the child's exit code is the number still open of {plugin_descriptors:?}: {status}"
    );
    pair.transfer_and_verify_message(source, destination, 2);
}

/// Reruns this case with the plugin's name as `argv[0]`, by which the mock identifies its caller.
fn synchronize_as_plugin(_: &Host) {
    const PLUGIN_NAME: &str = "librustnet.so";
    gpu::init_cuda();
    cu!(cuCtxSynchronize());
    if env::args().next().is_some_and(|name| name != PLUGIN_NAME) {
        let output = Command::new(env::current_exe().unwrap()).arg0(PLUGIN_NAME).output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        assert_contains(String::from_utf8_lossy(&output.stderr), "waits for running kernels");
    }
}
