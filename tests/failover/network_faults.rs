//! Checks with plain sockets that each fault of the namespace fixture has its documented effect.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rustnet_test::{Env, Host, TestCase, wait_until};

use crate::fault_injection::{RECEIVER, SENDER};
use crate::network::NetworkFault::{self, *};
use crate::network::{join_network, run_on_host, set_network_fault};
use crate::sockets::{SocketKind, list_sockets, reset_sockets};

const DROP_TIMEOUT: Duration = Duration::from_millis(100);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// The TCP payload of a 1450-byte packet with timestamps.
const MAX_SEGMENT_BYTES: usize = 1398;

pub fn list_cases() -> Vec<TestCase> {
    let create_case = |name: &str, run_checks: fn()| {
        TestCase::new(format!("network::{name}"))
            .with_host(Env::default(), move |host: &Host| {
                join_network(host, 2);
                run_checks();
            })
            .with_host(Env::default(), |host| {
                join_network(host, 2);
                host.peer().wait_for_exit();
            })
    };
    vec![
        create_case("link_faults_drop_only_their_links", check_link_faults),
        create_case("flow_loss_drops_only_its_connection", check_flow_loss),
        create_case("mtu_black_hole_drops_only_large_packets", check_mtu_black_hole),
        create_case("icmp_reject_fails_connect", check_icmp_reject),
        create_case("reset_and_fin_reach_the_peer", check_reset_and_fin),
    ]
}

struct Connection {
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    fn open_on_link(link_index: usize) -> Self {
        let (listener, address) = listen_on_receiver(link_index);
        let client = TcpStream::connect(address).unwrap();
        Self { client, server: listener.accept().unwrap().0 }
    }

    fn send_bytes(&mut self, len: usize) -> &mut Self {
        self.client.write_all(&vec![0; len]).unwrap();
        self
    }

    fn receive_bytes(&mut self, len: usize, timeout: Duration) -> bool {
        self.server.set_read_timeout(Some(timeout)).unwrap();
        self.server.read_exact(&mut vec![0; len]).is_ok()
    }
}

fn listen_on_receiver(link_index: usize) -> (TcpListener, SocketAddr) {
    let listener =
        run_on_host(RECEIVER, || TcpListener::bind(format!("10.80.{link_index}.2:0")).unwrap());
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Asserts that `fault` holds back `len` bytes on `connection` until it is cleared.
fn assert_dropped(
    fault: NetworkFault,
    connection: &mut Connection,
    len: usize,
    check_during_fault: impl FnOnce(),
) {
    set_network_fault(fault, true);
    assert!(
        !connection.send_bytes(len).receive_bytes(len, DROP_TIMEOUT),
        "{fault:?} passed {len} bytes"
    );
    check_during_fault();
    set_network_fault(fault, false);
    assert!(connection.receive_bytes(len, DELIVERY_TIMEOUT), "{fault:?} was not cleared");
}

fn assert_delivered(link_index: usize, len: usize) {
    assert!(
        Connection::open_on_link(link_index).send_bytes(len).receive_bytes(len, DELIVERY_TIMEOUT)
    );
}

fn check_link_faults() {
    for fault in [CarrierLoss((SENDER, 0)), InterfaceDown((RECEIVER, 0)), LinkLoss(0)] {
        assert_dropped(fault, &mut Connection::open_on_link(0), 1, || assert_delivered(1, 1));
    }
    assert_dropped(Outage, &mut Connection::open_on_link(1), 1, || {});
}

fn check_flow_loss() {
    let mut connection = Connection::open_on_link(0);
    let fault = list_sockets(SENDER, SocketKind::Any)[0].to_flow_loss();
    assert_dropped(fault, &mut connection, 1, || assert_delivered(0, 1));
}

fn check_mtu_black_hole() {
    for len in [MAX_SEGMENT_BYTES + 1, 20_000] {
        assert_dropped(MtuBlackHole, &mut Connection::open_on_link(0), len, || {
            assert_delivered(0, MAX_SEGMENT_BYTES)
        });
    }
}

fn check_icmp_reject() {
    assert_dropped(IcmpReject, &mut Connection::open_on_link(0), 1, || {
        let (_listener, address) = listen_on_receiver(0);
        let error = TcpStream::connect_timeout(&address, DELIVERY_TIMEOUT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::HostUnreachable);
    });
}

fn check_reset_and_fin() {
    let mut connections = [0, 1].map(Connection::open_on_link);
    assert_eq!(reset_sockets(RECEIVER, SocketKind::Any), 2);
    for connection in &mut connections {
        assert_eq!(
            connection.client.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
    let mut connection = Connection::open_on_link(0);
    wait_until("a socket", || list_sockets(SENDER, SocketKind::Any).pop()).send_fin();
    assert_eq!(connection.server.read(&mut [0]).unwrap(), 0);
}
