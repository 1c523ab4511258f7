//! Invariants for arbitrary bytes from the network. The fuzz target also includes this file.

use std::sync::{Arc, LazyLock};

use rustnet::path_selection::candidate::{CandidateRail, rank_candidates};
use rustnet::transport::MAX_RAILS;
use rustnet::wire::address::{Gid, LinkLayer, Pkey, PortInfo};
use rustnet::wire::frame::{Frame, MAX_FRAME_BYTES};
use rustnet::wire::handle::{ConnectHandle, ListenerIdentity};
use rustnet::wire::handshake::{
    ClientHandshake, HELLO_BYTES, REPLY_BYTES, ServerHandshake, SessionCredentials, SessionId,
    SocketPurpose,
};
use rustnet::wire::message::{ControlMessage, PathInfoReply};

pub fn create_port_info(name: &str, link_layer: LinkLayer, addresses: &[&str]) -> PortInfo {
    let create_gid = |(address, index): (&&str, u8)| Gid {
        index,
        address: address.parse().unwrap(),
        roce_version: 2,
        prefix_len: Some(24),
        deselecting_setting: None,
    };
    PortInfo {
        name: name.into(),
        link_layer,
        mtu: 5,
        lid: 1,
        is_grh_required: false,
        gids: addresses.iter().zip(0..).map(create_gid).collect(),
        pkeys: [(0, 0xffff), (1, 0x12)]
            .map(|(index, value)| Pkey { index, value, deselecting_setting: None })
            .into(),
    }
}

pub fn check_invariants(bytes: &[u8]) {
    static IDENTITY: LazyLock<ListenerIdentity> =
        LazyLock::new(ListenerIdentity::generate_identity);
    if let Some(Ok(handle)) = bytes.first_chunk().copied().map(ConnectHandle::parse) {
        assert!(handle.token() != 0 && handle.iter_addresses().count() > 0);
        assert!(handle.decode_host_name().chars().count() <= 78);
        assert_eq!(handle.to_bytes(), bytes[..128]);
    }
    let credentials = SessionCredentials::derive_credentials(&IDENTITY, SessionId([0; 16]));
    let handshake = ClientHandshake::new(IDENTITY.id, credentials, SocketPurpose::Open, [0; 16]);
    assert!(handshake.handle_reply(&bytes[..bytes.len().min(REPLY_BYTES)]).is_err());
    // The magic, the version and the peer id are valid, so that the rest is examined.
    let mut hello = [&handshake.hello()[..8 + 2 + 8], bytes].concat();
    hello.truncate(HELLO_BYTES);
    assert!(ServerHandshake::new(&hello, &IDENTITY, |_, _| Some(credentials), [0; 16]).is_err());
    let (mut unread_bytes, mut remaining_len) = (bytes, bytes.len());
    while let Ok(Some(frame)) = Frame::decode_frame(&mut unread_bytes) {
        let (frame_len, encoded_bytes) =
            (remaining_len - unread_bytes.len(), frame.encode_frame().unwrap());
        remaining_len = unread_bytes.len();
        assert!(encoded_bytes.len() <= frame_len && frame_len <= 4 + MAX_FRAME_BYTES);
        assert!(matches!(
            Frame::decode_frame(&mut &encoded_bytes[..encoded_bytes.len() - 1]),
            Ok(None)
        ));
        let decoded_frame = Frame::decode_frame(&mut &encoded_bytes[..]).unwrap().unwrap();
        assert_eq!(decoded_frame.encode_frame().unwrap(), encoded_bytes);
        // Only a long text is truncated.
        assert!(frame_len > 4096 || format!("{decoded_frame:?}") == format!("{frame:?}"));
        if let Frame::Message(_, ControlMessage::PathInfoReply(path_info)) = frame {
            check_candidates(&path_info);
        }
    }
}

/// Asserts that candidates use only local GIDs, P_Keys and MTUs, whatever `path_info` contains.
fn check_candidates(path_info: &PathInfoReply) {
    let local_ports = [
        Ok(create_port_info(
            "roce",
            LinkLayer::Roce,
            &["::ffff:198.18.0.1", "2001:db8::1", "fe80::1"],
        )),
        Err("port is down".to_owned()),
        Ok(create_port_info("ib", LinkLayer::InfiniBand, &["fe80::1"])),
    ];
    let local_ports = local_ports.map(|port| port.map(Arc::new));
    for primary_ports in [&[][..], &[0], &[0, 1, 2]] {
        for candidate in
            rank_candidates(&local_ports, primary_ports, &[1, 4, 5], path_info, true).candidates
        {
            assert!((1..=MAX_RAILS).contains(&candidate.rails.len()), "{candidate}");
            for CandidateRail { port_index, path } in &candidate.rails {
                let port = local_ports[*port_index].as_ref().unwrap();
                assert!(port.gids.contains(&path.local.gid) && port.link_layer == path.link_layer);
                assert!(port.pkeys.contains(&path.local.pkey));
                assert!((1..=port.mtu).contains(&path.mtu));
            }
        }
    }
}
