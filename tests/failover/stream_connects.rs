//! The connect policies of payload streams, between two control planes with two links.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, setrlimit};
use rustnet::config::get_settings;
use rustnet::control::{ControlConfig, ControlEndpoint, ControlPlane, Listener, TcpConnectError};
use rustnet::netif::{InterfaceConfig, InterfaceDiscovery};
use rustnet::sys::socket::Socket;
use rustnet::wire::control::ConnectPolicy::{AnyAddress, PreferredAddress};
use rustnet::wire::control::{
    ConnectPolicy, ConnectedStream, ControlEvent, ControlIo, StreamProvider, StreamRequest,
};
use rustnet::wire::handle::{ConnectHandle, StreamId};
use rustnet::wire::message::{ControlMessage, StreamAddress};
use rustnet_test::{Env, Host, Signal, TestCase, poll_with_timeout, wait_until};

use crate::network::NetworkFault::{LinkLoss, Outage};
use crate::network::{join_network, set_network_fault};

const SEGMENT_BYTES: u16 = 1000;
const DESCRIPTOR_LIMIT: u64 = 512;

pub fn list_cases() -> Vec<TestCase> {
    let env = Env::default().set("NCCL_SOCKET_IFNAME", "eth");
    let case = TestCase::new("stream_connects::each_policy_delivers_only_the_selected_stream");
    let limit_case = TestCase::new("stream_connects::unanswered_connects_are_limited");
    vec![
        case.with_host(env.clone(), run_sender).with_host(env.clone(), run_receiver),
        limit_case.with_host(env.clone(), connect_during_outage).with_host(env, |host| {
            let _listener_and_endpoint = accept_endpoint(host);
            host.peer().wait_at_barrier("checked");
        }),
    ]
}

fn start_control_plane(host: &Host) -> Arc<ControlPlane> {
    join_network(host, 2);
    let discovery =
        InterfaceDiscovery::discover_interfaces(&InterfaceConfig::from_settings(get_settings()));
    ControlPlane::start_reactor(
        &discovery.usable_interfaces,
        ControlConfig::from_settings(get_settings()),
    )
    .unwrap()
}

/// Returns the generation and the result of the next stream, and skips other events.
fn poll_stream(
    endpoint: &Arc<ControlEndpoint>,
) -> Option<(u32, Result<ConnectedStream<Socket>, TcpConnectError>)> {
    loop {
        if let ControlEvent::StreamReady(stream_id) = endpoint.receive_event()? {
            return Some((stream_id.generation, endpoint.take_stream().unwrap()));
        }
    }
}

fn get_peer_ip(connected_stream: &ConnectedStream<Socket>) -> IpAddr {
    connected_stream.stream.peer_addr().unwrap().as_socket().unwrap().ip()
}

/// Returns the sender's endpoint, and the addresses of the receiver.
fn connect_endpoint(host: &Host) -> (Arc<ControlEndpoint>, Vec<SocketAddr>) {
    let control = start_control_plane(host);
    let handle =
        ConnectHandle::parse(host.peer().receive_value::<Vec<u8>>().try_into().unwrap()).unwrap();
    let addresses = Vec::from_iter(handle.iter_addresses());
    let endpoint = control.connect_endpoint(handle).unwrap();
    host.peer().wait_at_barrier("accepted");
    (endpoint, addresses)
}

fn connect_during_outage(host: &Host) {
    const STREAM_COUNT: u32 = 300;
    let descriptor_limit = Some(DESCRIPTOR_LIMIT);
    setrlimit(Resource::Nofile, Rlimit { current: descriptor_limit, maximum: descriptor_limit })
        .unwrap();
    let (endpoint, addresses) = connect_endpoint(host);
    let count_descriptors = || fs::read_dir("/proc/self/fd").unwrap().count() as u64;
    let max_descriptor_count = count_descriptors() + DESCRIPTOR_LIMIT / 8;
    set_network_fault(Outage, true);
    for attempt_number in 0..STREAM_COUNT {
        endpoint.connect_stream(StreamRequest {
            id: StreamId { attempt_number, generation: 0, stream_index: 0 },
            device_index: 0,
            address: StreamAddress::from(addresses[0]),
            policy: ConnectPolicy::Retry,
            max_segment_bytes: None,
        });
    }
    let find_excess_descriptor_count = || {
        Some(count_descriptors())
            .filter(|descriptor_count| *descriptor_count > max_descriptor_count)
    };
    assert_eq!(poll_with_timeout(Duration::from_secs(3), find_excess_descriptor_count), None);
    set_network_fault(Outage, false);
    let start_time = Instant::now();
    for _ in 0..STREAM_COUNT {
        wait_until("a stream", || poll_stream(&endpoint)).1.unwrap();
    }
    assert!(start_time.elapsed() < Duration::from_secs(3), "{:?}", start_time.elapsed());
    host.peer().wait_at_barrier("checked");
}

fn run_sender(host: &Host) {
    let (endpoint, addresses) = connect_endpoint(host);
    let start_connect = |generation, policy: ConnectPolicy| {
        endpoint.connect_stream(StreamRequest {
            id: StreamId { attempt_number: 1, generation, stream_index: 0 },
            device_index: 0,
            address: StreamAddress::from(addresses[0]),
            policy,
            max_segment_bytes: Some(SEGMENT_BYTES),
        })
    };
    let wait_for_stream = || wait_until("a stream", || poll_stream(&endpoint)).1;
    let connect_stream = |generation, policy| {
        let start_time = Instant::now();
        start_connect(generation, policy);
        let connect_result = wait_for_stream();
        assert!(start_time.elapsed() < Duration::from_secs(2), "generation {generation}");
        connect_result
    };

    let connected_stream = connect_stream(0, AnyAddress).unwrap();
    assert!(
        connected_stream.is_preferred
            && connected_stream.stream.tcp_mss().unwrap() <= SEGMENT_BYTES.into()
    );

    set_network_fault(LinkLoss(0), true);
    let connected_stream = connect_stream(1, AnyAddress).unwrap();
    assert_eq!(
        (connected_stream.is_preferred, get_peer_ip(&connected_stream)),
        (false, addresses[1].ip())
    );
    assert!(connect_stream(2, PreferredAddress).is_err());
    set_network_fault(LinkLoss(0), false);
    assert!(connect_stream(3, PreferredAddress).unwrap().is_preferred);

    // Both addresses accept a socket for the stopped process.
    host.peer().send_signal(Signal::STOP);
    start_connect(4, AnyAddress);
    assert!(poll_with_timeout(Duration::from_secs(5), || poll_stream(&endpoint)).is_none());
    host.peer().send_signal(Signal::CONT);
    wait_for_stream().unwrap();

    // The round ends once the stopped process's kernel is unreachable.
    host.peer().send_signal(Signal::STOP);
    start_connect(5, AnyAddress);
    assert!(poll_with_timeout(Duration::from_millis(500), || poll_stream(&endpoint)).is_none());
    set_network_fault(Outage, true);
    assert!(wait_for_stream().is_err());
    set_network_fault(Outage, false);
    host.peer().send_signal(Signal::CONT);
    endpoint.send_message(ControlMessage::Ping);
    host.peer().wait_at_barrier("checked");
}

fn accept_endpoint(host: &Host) -> (Listener, Arc<ControlEndpoint>) {
    let listener = Listener::new(&start_control_plane(host));
    host.peer().send_value(&listener.handle().to_bytes().to_vec());
    let endpoint = wait_until("a connection", || listener.accept_endpoint().unwrap());
    host.peer().wait_at_barrier("accepted");
    (listener, endpoint)
}

fn run_receiver(host: &Host) {
    let (_listener, endpoint) = accept_endpoint(host);
    let mut generations = Vec::new();
    wait_until("the sender's ping", || match endpoint.receive_event()? {
        ControlEvent::StreamReady(stream_id) => {
            generations.push(stream_id.generation);
            None
        }
        event => matches!(event, ControlEvent::Message(ControlMessage::Ping)).then_some(()),
    });
    assert_eq!(generations, [0, 1, 3, 4]);
    host.peer().wait_at_barrier("checked");
}
