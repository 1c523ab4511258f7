//! Unauthenticated and malformed clients of the test's own listener on loopback.

use std::io::{ErrorKind, Read, Write};
use std::iter;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use rustnet::sys::generate_random;
use rustnet::wire::control::Role;
use rustnet::wire::frame::{Frame, MAX_FRAME_BYTES, Resume};
use rustnet::wire::handle::{ConnectHandle, StreamId};
use rustnet::wire::handshake::*;
use rustnet::wire::message::ControlMessage;
use rustnet_host::{Listener, NetContext};
use rustnet_test::{Env, TestCase, TestComm, assert_never, count_open_descriptors, wait_until};
use socket2::SockRef;

use crate::pair::*;

struct TestListener {
    net: NetContext,
    listener: Listener,
    raw_handle: rustnet_host::Handle,
    handle: ConnectHandle,
}

pub fn parse_handle(handle: &rustnet_host::Handle) -> ConnectHandle {
    ConnectHandle::parse(handle.0[..].try_into().unwrap()).unwrap()
}

impl TestListener {
    fn get_address(&self) -> SocketAddr {
        self.handle.iter_addresses().next().filter(|address| address.ip().is_loopback()).unwrap()
    }

    fn connect_and_send_bytes(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.get_address()).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    fn create_handshake(&self, session_number: u8, purpose: SocketPurpose) -> ClientHandshake {
        let identity = &self.handle.identity;
        let credentials =
            SessionCredentials::derive_credentials(identity, SessionId([session_number; 16]));
        ClientHandshake::new(identity.id, credentials, purpose, generate_random())
    }

    fn encode_hello(&self) -> Vec<u8> {
        self.create_handshake(0, SocketPurpose::Open).hello().into()
    }

    /// Sends the `Hello` of `handshake`, and returns the socket and what the reply leads to.
    fn send_hello(
        &self,
        handshake: &ClientHandshake,
    ) -> (TcpStream, Result<FinalExchange, HandshakeError>) {
        let (mut stream, mut reply) =
            (self.connect_and_send_bytes(handshake.hello()), [0; REPLY_BYTES]);
        stream.read_exact(&mut reply).unwrap();
        (stream, handshake.handle_reply(&reply))
    }

    /// Completes `handshake`, and returns the socket and the proof that it has sent.
    fn authenticate_client(&self, handshake: &ClientHandshake) -> (TcpStream, Mac) {
        let (mut stream, exchange) = self.send_hello(handshake);
        let (exchange, mut confirmation) = (exchange.unwrap(), Mac::default());
        stream.write_all(&exchange.local_mac).unwrap();
        stream.read_exact(&mut confirmation).unwrap();
        assert!(exchange.verify_proof(&confirmation));
        (stream, exchange.local_mac)
    }

    fn encode_resume(&self, socket_generation: u64) -> Vec<u8> {
        let listener = (&self.handle).into();
        Frame::Resume(Resume { socket_generation, first_seq: 0, received_count: 0, listener })
            .encode_frame()
            .unwrap()
    }

    /// Opens a session with the correct secret.
    fn open_channel(&self, session_number: u8) -> TcpStream {
        let (mut stream, _) =
            self.authenticate_client(&self.create_handshake(session_number, SocketPurpose::Open));
        stream.write_all(&self.encode_resume(1)).unwrap();
        assert!(matches!(read_frame(&mut stream), Frame::Resume(_)));
        stream
    }

    /// Asserts that `channel` works, by a connection to a token that no listener has.
    #[track_caller]
    fn assert_wrong_token_is_refused(&self, channel: &mut TcpStream) {
        let open_message = ControlMessage::Open { listener_token: self.handle.token() ^ 2 };
        channel.write_all(&Frame::Message(1, open_message).encode_frame().unwrap()).unwrap();
        let frame =
            iter::repeat_with(|| read_frame(channel)).find(|frame| !matches!(frame, Frame::Ack(_)));
        assert!(
            matches!(frame, Some(Frame::Message(1, ControlMessage::Close(Some(_))))),
            "{frame:?}"
        );
    }

    /// Asserts that the listener still accepts its legitimate peer and transfers data.
    fn assert_peer_connects(mut self) {
        assert_never("an unauthenticated client to be accepted", || {
            self.net.accept(self.listener).unwrap()
        });
        let (net, mut sender, mut receiver) = (&self.net, None, None);
        let (sender, receiver) = wait_until("the legitimate peer", || {
            sender = sender.or_else(|| net.connect(0, &mut self.raw_handle).unwrap());
            receiver = receiver.or_else(|| net.accept(self.listener).unwrap());
            sender.zip(receiver)
        });
        let (sender, receiver) =
            (TestComm::new(net, sender, true), TestComm::new(net, receiver, false));
        let region = receiver.allocate_region(1000, 0);
        let request = receiver.post_request(region, 0);
        sender.transfer_and_verify_message(sender.allocate_region(1000, 0), 1);
        receiver.wait_for_request(request);
        region.buffer.verify_pattern(1).unwrap();
    }
}

fn read_frame(stream: &mut TcpStream) -> Frame {
    let mut bytes = vec![0; 4];
    stream.read_exact(&mut bytes).unwrap();
    bytes.resize(4 + u32::from_le_bytes(bytes[..].try_into().unwrap()) as usize, 0);
    stream.read_exact(&mut bytes[4..]).unwrap();
    Frame::decode_frame(&mut &bytes[..]).unwrap().unwrap()
}

#[track_caller]
fn assert_closed_without_reply(mut stream: TcpStream) {
    let read_result = stream.read(&mut [0; 64]).map_err(|error| error.kind());
    assert!(matches!(read_result, Ok(0) | Err(ErrorKind::ConnectionReset)), "{read_result:?}");
}

fn create_case(name: &str, body: fn(TestListener)) -> TestCase {
    TestCase::new(format!("unauthenticated::{name}")).with_host(Env::default(), move |host| {
        let net = init_plugin(host);
        let (listener, raw_handle) = net.listen(0).unwrap();
        body(TestListener { net, listener, handle: parse_handle(&raw_handle), raw_handle });
    })
}

pub fn list_cases() -> Vec<TestCase> {
    vec![
        create_case("port_scan_times_out_without_delaying_peer", |server| {
            let record_count = rustnet_host::log::get_records().len();
            SockRef::from(&server.connect_and_send_bytes(b""))
                .set_linger(Some(Duration::ZERO))
                .unwrap();
            drop(server.connect_and_send_bytes(b""));
            let pending_clients = [
                server.connect_and_send_bytes(b""),
                server.connect_and_send_bytes(b"abc"),
                server.connect_and_send_bytes(b"GET / HTTP/1.0\r\n\r\n"),
            ];
            assert_closed_without_reply(server.connect_and_send_bytes(
                b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n",
            ));
            assert_eq!(
                rustnet_host::log::get_records().len(),
                record_count,
                "unauthenticated clients must not add log records"
            );
            server.assert_peer_connects();
            let recv_result = SockRef::from(&pending_clients[1])
                .recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_DONTWAIT);
            assert!(
                recv_result.is_err(),
                "the peer was delayed until an unauthenticated client timed out"
            );
            pending_clients.into_iter().for_each(assert_closed_without_reply);
        }),
        create_case("pending_handshakes_are_limited", |server| {
            const CLIENT_COUNT: usize = 600;
            let descriptor_count = count_open_descriptors();
            let mut clients =
                Vec::from_iter((0..CLIENT_COUNT).map(|_| server.connect_and_send_bytes(b"r")));
            wait_until("the oldest to be dropped", || {
                (count_open_descriptors() <= descriptor_count + CLIENT_COUNT + 128).then_some(())
            });
            let oldest_client = clients.remove(0);
            oldest_client.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
            assert_closed_without_reply(oldest_client);
            server.assert_peer_connects();
        }),
        create_case("pending_handshakes_do_not_evict_slow_peer", |server| {
            let mut slow_peer = server.connect_and_send_bytes(b"");
            let clients = Vec::from_iter((0..200).map(|_| server.connect_and_send_bytes(b"r")));
            assert_closed_without_reply(clients[0].try_clone().unwrap());
            slow_peer.write_all(&server.encode_hello()).unwrap();
            slow_peer
                .read_exact(&mut [0; REPLY_BYTES])
                .expect("the slow peer must receive a reply");
        }),
        create_case("burst_of_valid_hellos_evicts_none", |server| {
            let handshakes = (0..200)
                .map(|session_number| server.create_handshake(session_number, SocketPurpose::Open));
            for (mut stream, exchange) in
                Vec::from_iter(handshakes.map(|handshake| server.send_hello(&handshake)))
            {
                stream.write_all(&exchange.unwrap().local_mac).unwrap();
                stream.read_exact(&mut Mac::default()).unwrap();
            }
        }),
        create_case("corrupted_hello_gets_no_challenge", |server| {
            for offset in 0..HELLO_BYTES {
                let (mut hello, mut reply) = (server.encode_hello(), Vec::new());
                hello[offset] ^= 1;
                _ = server.connect_and_send_bytes(&hello).read_to_end(&mut reply);
                // Another peer id, or a resume of an unknown session, gets a status and nothing else.
                let is_refusal = reply.len() == REPLY_BYTES
                    && reply[0] != 0
                    && reply[1..] == [0; REPLY_BYTES - 1];
                assert!(reply.is_empty() || is_refusal, "offset {offset}: {reply:?}");
            }
            server.assert_peer_connects();
        }),
        create_case("invalid_token_reaches_no_listener", |server| {
            // The session ends with this socket.
            let mut channel = server.open_channel(1);
            server.assert_wrong_token_is_refused(&mut channel);
            let stream_id = StreamId { attempt_number: 1, generation: 0, stream_index: 0 };
            let purpose = SocketPurpose::Stream { connection_id: 1, stream_id };
            assert_closed_without_reply(
                server.authenticate_client(&server.create_handshake(1, purpose)).0,
            );
            server.assert_peer_connects();
        }),
        create_case("stale_repeated_and_malformed_resumes_have_no_effect", |server| {
            let mut channel = server.open_channel(1);
            let purpose = SocketPurpose::Resume(Role::Sender);
            // A session that does not exist, and the wrong direction of one that does.
            for handshake in [
                server.create_handshake(2, purpose),
                server.create_handshake(1, SocketPurpose::Resume(Role::Receiver)),
            ] {
                assert_eq!(
                    server.send_hello(&handshake).1.err(),
                    Some(HandshakeError::UnknownSession)
                );
            }
            let handshake = server.create_handshake(1, purpose);
            let (mut stale_socket, old_proof) = server.authenticate_client(&handshake);
            stale_socket.write_all(&server.encode_resume(1)).unwrap();
            assert_closed_without_reply(stale_socket);
            for proof in [&old_proof[..], &[0; MAC_BYTES], &old_proof[..5], &[]] {
                let (mut socket, _) = server.send_hello(&handshake);
                socket
                    .write_all(&[proof, &server.encode_resume(2), &[0; MAC_BYTES]].concat())
                    .unwrap();
                assert_closed_without_reply(socket);
            }
            server.assert_wrong_token_is_refused(&mut channel);
            server.assert_peer_connects();
        }),
        create_case("oversized_frame_is_rejected_by_length", |server| {
            for (session_number, frame_bytes) in [(1, MAX_FRAME_BYTES as u32 + 1), (2, u32::MAX)] {
                let mut channel = server.open_channel(session_number);
                channel.write_all(&frame_bytes.to_le_bytes()).unwrap();
                assert_closed_without_reply(channel);
                wait_until("the warning", || {
                    (count_log_lines(&[&format!("{frame_bytes} bytes exceeds the limit of 65536")])
                        > 0)
                    .then_some(())
                });
            }
            server.assert_peer_connects();
        }),
        create_case("malformed_frame_closes_only_its_channel", |server| {
            let mut channel = server.open_channel(1);
            channel.write_all(&[3, 0, 0, 0, 2, 1, 0x7f]).unwrap();
            assert_closed_without_reply(channel);
            server.assert_peer_connects();
        }),
    ]
}
