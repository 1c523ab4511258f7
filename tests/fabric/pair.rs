//! Helpers that connect two hosts and check their logs.

use mock_verbs::Device;
use rustnet_host::{Error, NetContext, log};
use rustnet_test::{Env, Host, Peer, TestCase, TestComm, wait_until};
pub use rustnet_test::{assert_contains, make_infiniband_hca, make_roce_hca};

/// Returns the environment of a host with `devices`, whose retries expire within milliseconds.
pub fn create_env(devices: impl IntoIterator<Item = Device>) -> Env {
    Env::default().with_nics(devices).set("NCCL_IB_TIMEOUT", 10).set("NCCL_IB_RETRY_CNT", 2)
}

pub fn modify_port(mut device: Device, apply_change: impl FnOnce(&mut mock_verbs::Port)) -> Device {
    apply_change(&mut device.ports[0]);
    device
}

pub fn init_plugin(host: &Host) -> NetContext {
    host.open_plugin(None).init().unwrap()
}

/// Creates a case in which both hosts run `body`.
pub fn create_symmetric_case(
    name: &str,
    envs: [Env; 2],
    body: impl Fn(&Host) + Clone + Send + 'static,
) -> TestCase {
    envs.into_iter().fold(TestCase::new(name), |case, env| case.with_host(env, body.clone()))
}

/// Creates a case in which host 0 sends to host 1 using `devices`, and expects both to log each of
/// `expected_logs`.
pub fn expect_connection(
    name: &str,
    envs: [Env; 2],
    devices: [i32; 2],
    expected_logs: ExpectedLogs,
) -> TestCase {
    create_symmetric_case(name, envs, move |host| {
        connect_and_transfer_message(
            &init_plugin(host),
            devices[host.index()],
            host.peer(),
            host.index() == 0,
        );
        expected_logs.iter().for_each(|substrings| assert_logged(substrings));
    })
}

/// Expected log records, each given as substrings that it must contain.
pub type ExpectedLogs = &'static [&'static [&'static str]];

pub fn open_comm(net: &NetContext, device: i32, peer: &Peer, is_sender: bool) -> TestComm {
    if is_sender {
        TestComm::connect_to_peer(net, device, peer)
    } else {
        TestComm::accept_from_peer(net, device, peer)
    }
}

/// Connects, transfers and verifies a message of many MTUs, and closes the connection.
#[track_caller]
pub fn connect_and_transfer_message(net: &NetContext, device: i32, peer: &Peer, is_sender: bool) {
    let comm = open_comm(net, device, peer, is_sender);
    comm.transfer_and_verify_message(comm.allocate_region(100_000, 0), 1);
    peer.wait_at_barrier("transferred");
    comm.close_comm();
}

/// Returns the error of this host's `connect` or `accept`, and panics if it succeeds.
#[track_caller]
pub fn expect_connect_error(net: &NetContext, device: i32, peer: &Peer, is_sender: bool) -> Error {
    let connect_result = if is_sender {
        let mut handle = peer.receive_value();
        wait_until("connect to complete", || net.connect(device, &mut handle).transpose())
    } else {
        let (listener, handle) = net.listen(device).unwrap();
        peer.send_value(&handle);
        wait_until("accept to complete", || net.accept(listener).transpose())
    };
    connect_result.expect_err("connect or accept must fail")
}

pub fn count_log_lines(substrings: &[&str]) -> usize {
    log::get_records()
        .iter()
        .filter(|record| substrings.iter().all(|substring| record.text.contains(substring)))
        .count()
}

#[track_caller]
pub fn assert_logged(substrings: &[&str]) {
    assert!(count_log_lines(substrings) > 0, "no log record contains all of {substrings:?}");
}

pub fn list_device_names(net: &NetContext) -> Vec<String> {
    net.get_all_properties().unwrap().into_iter().map(|device| device.name).collect()
}
