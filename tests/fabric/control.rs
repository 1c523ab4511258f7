//! Host names in handles, the size of control frames, and starting the control thread.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;

use rustnet::config::get_settings;
use rustnet::control::{ControlConfig, ControlPlane, Listener};
use rustnet::netif::{InterfaceConfig, InterfaceDiscovery};
use rustnet::wire::control::{ControlEvent, ControlIo};
use rustnet::wire::frame::MAX_FRAME_BYTES;
use rustnet::wire::handle::{ConnectHandle, ListenerIdentity};
use rustnet::wire::message::{ControlMessage, RecvState};
use rustnet_test::{Env, Host, TestCase, assert_never, skip_case, wait_until};

use crate::pair::*;

pub fn list_cases() -> Vec<TestCase> {
    let create_case = |name: &str, env, body: fn(&Host)| {
        TestCase::new(format!("control::{name}")).with_host(env, body)
    };
    let rejected_ports = (0..200).map(|index| {
        let mut device = modify_port(make_infiniband_hca(0, index), |port| port.is_active = false);
        device.ports = vec![device.ports[0].clone(); 12];
        device
    });
    vec![
        create_case("handle_keeps_long_host_names", Env::default(), check_handle_host_names),
        create_case("connect_error_contains_full_host_name", Env::default(), check_error_host_name),
        create_case(
            "oversized_message_fails_only_its_connection",
            Env::default(),
            send_oversized_messages,
        ),
        create_case("full_backlog_refuses_connections", Env::default(), check_backlog_limit),
        create_case(
            "failed_event_watch_is_retried",
            create_env([make_infiniband_hca(0, 0)]),
            check_event_watch_retry,
        ),
        expect_connection(
            "control::thousands_of_rejected_ports_fit_in_a_frame",
            [create_env(rejected_ports), Env::default()],
            [0, 0],
            &[&["connected to", "over TCP"]],
        ),
    ]
}

fn check_handle_host_names(_: &Host) {
    let round_trip_host_name = |host_name: &str, addresses: &[&str]| {
        let addresses: Vec<SocketAddr> =
            addresses.iter().map(|address| address.parse().unwrap()).collect();
        let bytes =
            ConnectHandle::new(ListenerIdentity::generate_identity(), 1, host_name, &addresses)
                .to_bytes();
        let handle = ConnectHandle::parse(bytes).unwrap();
        assert_eq!(Vec::from_iter(handle.iter_addresses()), addresses);
        handle.decode_host_name()
    };
    let (ipv4_address, ipv6_address) = ("198.18.0.1:9", "[2001:db8::1]:10");
    let pod_name = "train-llama-nightly-eval-worker-12";
    let fqdn = format!("{pod_name}.train.team.svc.cluster.local");
    for host_name in ["a", &pod_name[..24], pod_name, &fqdn, &"x".repeat(64)] {
        assert_eq!(round_trip_host_name(host_name, &[ipv4_address]), host_name);
        assert_eq!(round_trip_host_name(host_name, &[ipv4_address, ipv4_address]), host_name);
    }
    assert_eq!(round_trip_host_name(&fqdn, &[ipv6_address, ipv4_address, ipv6_address]), pod_name);
    assert_eq!(round_trip_host_name(&fqdn, &[ipv6_address; 3]), "train-...-eval-worker-12");
}

fn check_error_host_name(host: &Host) {
    const HOST_NAME: &str = "train-llama-nightly-eval-worker-12";
    // SAFETY: the new namespaces affect neither memory nor descriptors.
    if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWUTS) } != 0 {
        skip_case("user namespaces are not permitted here");
    }
    rustix::system::sethostname(HOST_NAME.as_bytes()).unwrap();
    let net = init_plugin(host);
    let (listener, mut handle) = net.listen(0).unwrap();
    net.close_listen(listener).unwrap();
    let error =
        wait_until("connect to complete", || net.connect(0, &mut handle).transpose()).unwrap_err();
    assert_contains(&error.reason, &[&format!("to {HOST_NAME} failed")]);
}

fn check_backlog_limit(host: &Host) {
    const MAX_BACKLOG: usize = 16_384;
    let net = init_plugin(host);
    let (listener, handle) = net.listen(0).unwrap();
    let mut handles = vec![handle; MAX_BACKLOG + 2];
    let [queued_handles @ .., refused_handle, later_handle] = &mut handles[..] else { panic!() };
    for handle in &mut *queued_handles {
        assert!(net.connect(0, handle).unwrap().is_none());
    }
    let connect_result = wait_until("the refusal", || net.connect(0, refused_handle).transpose());
    assert_contains(&connect_result.unwrap_err().reason, &["backlog is full: 16384 connections"]);

    // The queued connections are intact, and an accept frees an entry.
    assert!(net.connect(0, &mut queued_handles[MAX_BACKLOG - 1]).unwrap().is_none());
    wait_until("the oldest connection", || {
        net.accept(listener).unwrap();
        net.connect(0, &mut queued_handles[0]).unwrap()
    });
    assert_never("a connection", || net.connect(0, later_handle).unwrap());
}

fn send_oversized_messages(_: &Host) {
    let control = ControlPlane::start_reactor(
        &InterfaceDiscovery::discover_interfaces(&InterfaceConfig::from_settings(get_settings()))
            .usable_interfaces,
        ControlConfig::from_settings(get_settings()),
    )
    .unwrap();
    let listener = Listener::new(&control);
    let [(first_sender, first_receiver), (second_sender, second_receiver)] = [(); 2].map(|()| {
        let sender = control.connect_endpoint(listener.handle()).unwrap();
        (sender, wait_until("a connection", || listener.accept_endpoint().unwrap()))
    });
    let empty_slot_seqs = vec![u32::MAX; MAX_FRAME_BYTES];
    first_sender
        .send_message(ControlMessage::MigrateAck(RecvState { received_count: 0, empty_slot_seqs }));
    assert!(matches!(first_sender.receive_event(), Some(ControlEvent::ChannelFailed(_))));
    let event = wait_until("the close", || first_receiver.receive_event());
    assert!(
        matches!(event, ControlEvent::Message(ControlMessage::Close(Some(reason))) if reason.contains("65536"))
    );

    second_sender.close_connection(Some("\u{20ac}".repeat(MAX_FRAME_BYTES)));
    let event = wait_until("the close", || second_receiver.receive_event());
    assert!(
        matches!(event, ControlEvent::Message(ControlMessage::Close(Some(reason))) if reason.ends_with("\u{20ac}..."))
    );
}

/// The mock NIC's event descriptors are semaphore eventfds. Replacing them with an `O_PATH`
/// descriptor makes `epoll_ctl` fail.
fn check_event_watch_retry(host: &Host) {
    let net = init_plugin(host);
    let entries = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    let is_semaphore = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path())
            .is_ok_and(|fd_info| fd_info.contains("eventfd-semaphore: 1"))
    };
    let parse_descriptor = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    let descriptors: Vec<RawFd> =
        entries.filter(is_semaphore).filter_map(parse_descriptor).collect();
    if descriptors.is_empty() {
        skip_case("this kernel does not show which eventfds are semaphores");
    }
    let path_only_file =
        File::options().read(true).custom_flags(libc::O_PATH).open("/dev/null").unwrap();
    // SAFETY: `target` stays open throughout, and the mock NIC is idle.
    let replace_descriptor =
        |target, source: RawFd| assert_eq!(unsafe { libc::dup2(source, target) }, target);
    // SAFETY: the mock NIC keeps these descriptors open.
    let duplicate_descriptor =
        |&descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().unwrap();
    let original_descriptors = Vec::from_iter(descriptors.iter().map(duplicate_descriptor));
    descriptors
        .iter()
        .for_each(|&descriptor| replace_descriptor(descriptor, path_only_file.as_raw_fd()));
    for _ in 0..2 {
        assert_contains(&net.listen(0).unwrap_err().reason, &["watch a NIC's events"]);
    }
    for (descriptor, original_descriptor) in descriptors.into_iter().zip(&original_descriptors) {
        replace_descriptor(descriptor, original_descriptor.as_raw_fd());
    }
    net.listen(0).unwrap();
    host.open_mock_nics().modify_device("mlx5_0", |device| device.ports[0].is_active = false);
    wait_until("the port event", || (count_log_lines(&["went down"]) > 0).then_some(()));
}
