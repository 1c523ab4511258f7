//! Seeded corruption of handles and control messages, applied to the parsers and to a live
//! handshake.

use std::cell::Cell;
use std::time::Duration;
use std::{env, fs};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustnet::config::get_settings;
use rustnet::control::{ControlConfig, ControlPlane, Listener};
use rustnet::netif::{InterfaceConfig, InterfaceDiscovery};
use rustnet::wire::address::LinkLayer;
use rustnet::wire::control::{ControlEvent, ControlIo};
use rustnet::wire::frame::Frame;
use rustnet::wire::handle::{ConnectHandle, ListenerIdentity};
use rustnet::wire::message::{ControlMessage, PathInfoReply};
use rustnet::wire::peer_info::PeerInfo;
use rustnet_host::{NetContext, Status};
use rustnet_test::{
    Env, Host, TestCase, TestComm, get_artifact_path, poll_with_timeout, wait_until,
};

use crate::pair::*;
use crate::unauthenticated::parse_handle;
use crate::wire::{self, create_port_info};

/// `Hello`, `PathInfoReply`, `ConnectRequest`, `ConnectReply`, `Migrate` and `MigrateAck`.
const HANDSHAKE_MESSAGE_COUNT: usize = 6;

type Mutation = Vec<(Index, u8)>;

pub fn list_cases() -> Vec<TestCase> {
    // TCP is forbidden, so the plugin never connects to a corrupted address.
    let env = Env::default().set("NCCL_RUSTNET_REQUIRE_RDMA", 1).set("NCCL_IB_TIMEOUT", 8);
    // The mock reports a corrupted rkey as a violation, so this case checks the violations itself.
    let env = env
        .with_library("libibverbs.so.1", get_artifact_path("libmock_verbs.so"))
        .set("MOCK_VERBS", "{scratch}/local.json");
    vec![
        TestCase::new("corruption::parsers_preserve_invariants")
            .with_host(Env::default(), check_parsers),
        TestCase::new("corruption::corrupted_handshake_fails_cleanly")
            .with_host(env, check_handshakes)
            .with_timeout_seconds(120),
    ]
}

fn check_property<S: Strategy>(case_count: u32, inputs: S, check_input: impl Fn(S::Value)) {
    let config = Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    };
    let test_input = |input| {
        check_input(input);
        Ok(())
    };
    TestRunner::new(Config { max_shrink_iters: 64, ..config }).run(&inputs, test_input).unwrap();
}

fn generate_mutation() -> impl Strategy<Value = Mutation> {
    vec((any::<Index>(), prop_oneof![0..4_u8, any::<u8>()]), 1..4)
}

fn apply_mutation(mut bytes: Vec<u8>, offset: usize, mutation: &Mutation) -> Vec<u8> {
    let tail_bytes = &mut bytes[offset..];
    mutation.iter().for_each(|(index, value)| tail_bytes[index.index(tail_bytes.len())] = *value);
    bytes
}

fn encode_frame(message: ControlMessage) -> Vec<u8> {
    Frame::Message(1, message).encode_frame().unwrap()
}

fn decode_message(mut bytes: &[u8]) -> Option<ControlMessage> {
    let Ok(Some(Frame::Message(_, message))) = Frame::decode_frame(&mut bytes) else { return None };
    Some(message)
}

fn check_parsers(_: &Host) {
    let address: std::net::SocketAddr = "[2001:db8::2]:9".parse().unwrap();
    let roce_port =
        create_port_info("a", LinkLayer::Roce, &["::ffff:198.18.1.2", "2001:db8::2", "fe80::2"]);
    let path_info = encode_frame(ControlMessage::PathInfoReply(PathInfoReply {
        peer_info: PeerInfo { settings: vec![("NCCL_BUFFSIZE".into(), 1)], ..PeerInfo::default() },
        ports: vec![
            Ok(roce_port),
            Err("down".into()),
            Ok(create_port_info("b", LinkLayer::InfiniBand, &["fe80::2"])),
        ],
        primary_ports: vec![0, 2],
        port_distances: vec![1, 4, 1],
        stream_addresses: vec![address.into()],
        data_stream_count: 2,
    }));
    let handle = ConnectHandle::new(ListenerIdentity::generate_identity(), 1, "node1", &[address])
        .to_bytes();
    let samples = [
        handle.into(),
        path_info.clone(),
        [encode_frame(ControlMessage::PathInfoRequest), path_info].concat(),
    ];
    samples.iter().for_each(|sample| save_corpus_sample(sample));
    let sample = proptest::sample::select(samples.to_vec());
    check_property(4000, (sample, generate_mutation()), |(sample, mutation)| {
        wire::check_invariants(&apply_mutation(sample, 0, &mutation))
    });
    check_property(1000, vec(any::<u8>(), 0..200), |body| {
        wire::check_invariants(&[&(body.len() as u32).to_le_bytes(), &body[..]].concat());
    });
}

fn save_corpus_sample(sample: &[u8]) {
    if let Some(corpus_dir) = env::var_os("RUSTNET_TEST_CORPUS") {
        fs::create_dir_all(&corpus_dir).unwrap();
        fs::write(
            std::path::Path::new(&corpus_dir).join(format!("sample-{}", sample.len())),
            sample,
        )
        .unwrap();
    }
}

fn check_handshakes(host: &Host) {
    mock_verbs::Fabric::from_dir(host.scratch_dir())
        .add_host("local", vec![make_roce_hca(0, 0), make_roce_hca(0, 1)]);
    let (net, relay) = (
        init_plugin(host),
        ControlPlane::start_reactor(
            &InterfaceDiscovery::discover_interfaces(&InterfaceConfig::from_settings(
                get_settings(),
            ))
            .usable_interfaces,
            ControlConfig::from_settings(get_settings()),
        )
        .unwrap(),
    );
    assert!(
        relay_handshake(&net, &relay, HANDSHAKE_MESSAGE_COUNT, &Vec::new()),
        "the handshake must succeed with no mutation"
    );
    let failure_count = Cell::new(0);
    check_property(
        300,
        (0..HANDSHAKE_MESSAGE_COUNT, generate_mutation()),
        |(target_index, mutation)| {
            failure_count.set(
                failure_count.get()
                    + u32::from(!relay_handshake(&net, &relay, target_index, &mutation)),
            );
        },
    );
    assert!(
        failure_count.get() > 0 && count_log_lines(&["not what NCCL chose"]) > 5,
        "the mutations had no effect"
    );
    let (sender, receiver) = TestComm::connect_pair(&net, 0, 1);
    let request = receiver.post_request(receiver.allocate_region(1000, 0), 0);
    sender.transfer_and_verify_message(sender.allocate_region(1000, 0), 1);
    receiver.wait_for_request(request);
    [sender, receiver].into_iter().for_each(TestComm::close_comm);
    let mut report = host.open_mock_nics().collect_report();
    report.violations.retain(|violation| !violation.starts_with("incoming request on QP"));
    assert_eq!((report.violations, report.queue_pairs.len()), (Vec::new(), 0));
    assert_eq!(count_log_lines(&["a bug in rustnet"]), 0);
}

/// Relays a handshake as an authenticated peer, and applies `mutation` to the message at
/// `target_index`. Returns whether both sides connected.
fn relay_handshake(
    net: &NetContext,
    relay: &std::sync::Arc<ControlPlane>,
    target_index: usize,
    mutation: &Mutation,
) -> bool {
    let net = net.plugin().init().unwrap();
    let (listener, handle) = net.listen(1).unwrap();
    let (relay_listener, receiver_endpoint) =
        (Listener::new(relay), relay.connect_endpoint(parse_handle(&handle)).unwrap());
    let mut relay_handle = rustnet_host::Handle(relay_listener.handle().to_bytes().into());
    assert_eq!(net.connect(0, &mut relay_handle).unwrap(), None);
    let sender_endpoint = wait_until("the sender", || relay_listener.accept_endpoint().unwrap());
    let (mut relayed_count, mut sender, mut receiver) = (0, None, None);
    let mut poll_relay = || {
        sender = sender.take().or_else(|| net.connect(0, &mut relay_handle).transpose());
        receiver = receiver.take().or_else(|| net.accept(listener).transpose());
        let previous_count = relayed_count;
        for (source, destination) in
            [(&sender_endpoint, &receiver_endpoint), (&receiver_endpoint, &sender_endpoint)]
        {
            let Some(ControlEvent::Message(message)) = source.receive_event() else { continue };
            let (bytes, mut mutated_message) = (encode_frame(message), None);
            if mutation.is_empty() {
                save_corpus_sample(&bytes);
            } else if relayed_count == target_index {
                // The frame's length, type and connection id are not mutated.
                mutated_message = decode_message(&apply_mutation(bytes.clone(), 6, mutation));
            }
            destination.send_message(mutated_message.or_else(|| decode_message(&bytes)).unwrap());
            relayed_count += 1;
        }
        let is_finished = sender.is_some() && receiver.is_some();
        (is_finished || relayed_count > previous_count).then_some(!is_finished)
    };
    let idle_timeout = Duration::from_millis(if mutation.is_empty() { 10_000 } else { 50 });
    while poll_with_timeout(idle_timeout, &mut poll_relay) == Some(true) {}
    let mut connected_count = 0;
    for (side_result, is_sender) in [(sender, true), (receiver, false)] {
        match side_result {
            Some(Ok(comm)) => {
                TestComm::new(&net, comm, is_sender).close_comm();
                connected_count += 1;
            }
            Some(Err(error)) => {
                assert!(
                    ![Status::InternalError, Status::ContractViolation].contains(&error.status),
                    "{error}"
                )
            }
            None => {}
        }
    }
    net.finalize().unwrap();
    connected_count == 2
}
