//! Misconfigured fabrics, packet loss and device faults.

use std::ffi::CStr;
use std::fs;
use std::net::Ipv6Addr;
use std::path::Path;

use libc::{EIO, ENODATA, ENOMEM, EOPNOTSUPP, EPERM, ETIMEDOUT};
use mock_verbs::{Device, Port};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustnet_bindings::verbs::*;
use rustnet_test::{TestCase, assert_never, wait_until};

use crate::verbs::{FULL_ACCESS, Nic, check_status, create_qp_attr, ibv};
use crate::{Fixture, MESSAGE_BYTES, create_env, make_cases};

pub fn list_cases() -> Vec<TestCase> {
    make_cases![create_env("host");
        pkey_lid_mtu_or_network_mismatch_drops_packets,
        router_forwards_only_routable_roce_v2,
        retries_recover_from_partial_loss_but_not_ack_loss,
        delayed_write_is_placed_unless_responder_is_fenced,
        adaptive_routing_reverses_plain_writes,
        port_qp_and_device_faults_raise_async_events,
        configured_device_limits_are_enforced,
    ]
}

impl Fixture {
    /// Applies `modify_settings` to the first port of the device `name`.
    pub fn modify_port(&self, name: &str, modify_settings: impl FnOnce(&mut Port)) {
        self.host.modify_device(name, |device| modify_settings(&mut device.ports[0]));
    }
}

fn pkey_lid_mtu_or_network_mismatch_drops_packets(fixture: &Fixture) {
    let is_delivered =
        |length_bytes| fixture.try_write(fixture.connect_qps().0, length_bytes) == IBV_WC_SUCCESS;
    for (pkey_a, pkey_b, should_succeed) in
        [(0x7fff, 0x7fff, false), (0x8012, 0xffff, false), (0x8012, 0x12, true)]
    {
        fixture.modify_port("a", |port| port.pkeys = vec![pkey_a]);
        fixture.modify_port("b", |port| port.pkeys = vec![pkey_b]);
        assert_eq!(is_delivered(64), should_succeed);
    }
    assert_eq!(
        fixture.try_write(fixture.connect_qps_with(|attr_a, _| attr_a.ah_attr.dlid = 9).0, 64),
        IBV_WC_RETRY_EXC_ERR
    );
    fixture.modify_port("b", |port| port.wire_mtu = Some(1024));
    assert_eq!([is_delivered(1024), is_delivered(1025)], [true, false]);
    fixture.modify_port("b", |port| port.network = 1);
    assert!(!is_delivered(64));
}

fn router_forwards_only_routable_roce_v2(fixture: &Fixture) {
    fixture.host.modify_device("a", |device| *device = Device::new_roce("a", 0, "198.18.0.1"));
    fixture.host.modify_device("b", |device| *device = Device::new_roce("b", 1, "198.18.1.1"));
    let try_gid_index = |gid_index: u8| {
        let (qp_a, qp_b) = (fixture.nic_a.create_qp(), fixture.nic_b.create_qp());
        let peer_gids = if gid_index < 2 {
            ["fe80::2", "fe80::1"]
        } else {
            ["::ffff:198.18.1.1", "::ffff:198.18.0.1"]
        };
        for (local_qp, peer_qp, address) in [(qp_a, qp_b, peer_gids[0]), (qp_b, qp_a, peer_gids[1])]
        {
            let mut attributes = create_qp_attr(0, peer_qp.qp_num);
            (
                attributes.ah_attr.is_global,
                attributes.ah_attr.grh.sgid_index,
                attributes.ah_attr.grh.hop_limit,
            ) = (1, gid_index, 64);
            attributes.ah_attr.grh.dgid.raw = address.parse::<Ipv6Addr>().unwrap().octets();
            local_qp.connect_qp(attributes)?;
        }
        Ok(fixture.try_write(qp_a, 64) == IBV_WC_SUCCESS)
    };
    assert_eq!(
        [0, 1, 2, 3, 4].map(try_gid_index),
        [Ok(true), Ok(true), Ok(true), Ok(true), Err(ENODATA)]
    );
    fixture.modify_port("b", |port| port.segment = 1);
    assert_eq!([0, 1, 2, 3].map(try_gid_index), [Ok(false), Ok(false), Ok(false), Ok(true)]);
    fixture.modify_port("a", |port| port.resolves_routes = true);
    assert_eq!([2, 3].map(try_gid_index), [Err(ETIMEDOUT), Ok(true)]);

    // SAFETY: an open context's device is live, and `ibdev_path` is NUL-terminated.
    let sysfs_path = Path::new(
        unsafe { CStr::from_ptr((*fixture.nic_a.context.device).ibdev_path.as_ptr()) }
            .to_str()
            .unwrap(),
    );
    let read_gid_type = |gid_index| {
        fs::read_to_string(sysfs_path.join(format!("ports/1/gid_attrs/types/{gid_index}")))
            .unwrap_or_default()
    };
    assert_eq!([2, 3, 4].map(read_gid_type), ["IB/RoCE v1\n", "RoCE v2\n", ""]);
    assert!(sysfs_path.join("device").canonicalize().unwrap().ends_with("0000:01:00.0"));
}

fn retries_recover_from_partial_loss_but_not_ack_loss(fixture: &Fixture) {
    let (qp_a, qp_b) = fixture.connect_qps();
    fixture.modify_port("b", |port| port.loss_percent = 10);
    assert_eq!(fixture.try_write(qp_a, 20 * MESSAGE_BYTES), IBV_WC_SUCCESS);
    assert!(fixture.host.collect_report().devices["a"].retry_count > 0);

    fixture.modify_port("b", |port| (port.loss_percent, port.loses_acks) = (0, true));
    let target = fixture.nic_b.allocate_memory(64, 1);
    (0..2).for_each(|_| qp_b.post_recv(ibv_sge::default()).unwrap());
    qp_a.post_signaled(IBV_WR_RDMA_WRITE_WITH_IMM, fixture.nic_a.allocate_memory(64, 2), target);
    assert_eq!(
        (qp_a.wait_for_completion(), qp_b.poll_completion(), qp_b.poll_completion()),
        (IBV_WC_RETRY_EXC_ERR, Some(IBV_WC_SUCCESS), None)
    );
    target.buffer.verify_pattern(2).unwrap();
}

fn delayed_write_is_placed_unless_responder_is_fenced(fixture: &Fixture) {
    fixture.modify_port("b", |port| port.delay_ms = u32::MAX);
    let [(destroyed_sender, _), (fenced_sender, fenced_receiver)] =
        [fixture.connect_qps(), fixture.connect_qps()];
    let (source, unfenced_target, fenced_target) = (
        fixture.nic_a.allocate_memory(64, 2),
        fixture.nic_b.allocate_memory(64, 1),
        fixture.nic_b.allocate_memory(64, 1),
    );
    destroyed_sender.post_signaled(IBV_WR_RDMA_WRITE, source, unfenced_target);
    fenced_sender.post_signaled(IBV_WR_RDMA_WRITE, source, fenced_target);
    wait_until("both writes are transmitted", || {
        (fixture.host.collect_report().devices["a"].bytes_sent == 128).then_some(())
    });
    assert_never("a delayed write completes", || fenced_sender.poll_completion());
    check_status(ibv!(destroy_qp(destroyed_sender.handle))).unwrap();
    fenced_receiver.modify_qp(IBV_QPS_ERR, create_qp_attr(0, 0), 0).unwrap();
    fixture.modify_port("b", |port| port.delay_ms = 0);
    assert_eq!(fenced_sender.wait_for_completion(), IBV_WC_RETRY_EXC_ERR);
    unfenced_target.buffer.verify_pattern(2).unwrap();
    fenced_target.buffer.verify_pattern(1).unwrap();
}

fn adaptive_routing_reverses_plain_writes(fixture: &Fixture) {
    fixture.host.modify_device("b", |device| device.has_adaptive_routing = true);
    let (qp_a, qp_b) = fixture.connect_qps();
    let target = fixture.nic_b.allocate_memory(64, 1);
    fixture.modify_port("b", |port| port.delay_ms = u32::MAX);
    [2, 3].into_iter().for_each(|seed| {
        qp_a.post_signaled(IBV_WR_RDMA_WRITE, fixture.nic_a.allocate_memory(64, seed), target)
    });
    wait_until("both writes are transmitted", || {
        (fixture.host.collect_report().devices["a"].bytes_sent == 128).then_some(())
    });
    fixture.modify_port("b", |port| port.delay_ms = 0);
    assert_eq!([qp_a.wait_for_completion(), qp_a.wait_for_completion()], [IBV_WC_SUCCESS; 2]);
    target.buffer.verify_pattern(2).expect("the first write is placed last");

    let (source, target) = (
        fixture.nic_a.allocate_memory(MESSAGE_BYTES, 2),
        fixture.nic_b.allocate_memory(MESSAGE_BYTES, 1),
    );
    qp_b.post_recv(ibv_sge::default()).unwrap();
    qp_a.post_signaled(IBV_WR_RDMA_WRITE, source, target);
    qp_a.post_send(IBV_WR_RDMA_WRITE_WITH_IMM, 0, &[], target.to_sge()).unwrap();
    assert_eq!(qp_b.wait_for_completion(), IBV_WC_SUCCESS);
    target.buffer.verify_pattern(2).unwrap();
    assert_eq!(qp_a.wait_for_completion(), IBV_WC_SUCCESS);
}

fn port_qp_and_device_faults_raise_async_events(fixture: &Fixture) {
    let (qp_a, qp_b) = fixture.connect_qps();
    fixture.modify_port("b", |port| port.is_active = false);
    assert_eq!(
        (fixture.nic_b.poll_event(), fixture.nic_a.poll_event()),
        (Some(IBV_EVENT_PORT_ERR), None)
    );
    assert_eq!(fixture.try_write(qp_a, 64), IBV_WC_RETRY_EXC_ERR);
    fixture.modify_port("b", |port| (port.is_active, port.gids) = (true, [].into()));
    assert_eq!(
        [fixture.nic_b.poll_event(), fixture.nic_b.poll_event()],
        [IBV_EVENT_PORT_ACTIVE, IBV_EVENT_GID_CHANGE].map(Some)
    );

    qp_b.post_recv(ibv_sge::default()).unwrap();
    fixture.host.fail_queue_pair(qp_b.qp_num);
    assert_eq!(
        (fixture.nic_b.poll_event(), qp_b.poll_completion()),
        (Some(IBV_EVENT_QP_FATAL), Some(IBV_WC_WR_FLUSH_ERR))
    );
    fixture.host.modify_device("b", |device| device.is_fatal = true);
    assert_eq!(
        (fixture.nic_b.poll_event(), qp_b.post_recv(ibv_sge::default())),
        (Some(IBV_EVENT_DEVICE_FATAL), Err(EIO))
    );
}

fn configured_device_limits_are_enforced(fixture: &Fixture) {
    let (qp, mut ece) =
        (fixture.nic_a.create_qp(), ibv_ece { vendor_id: 0x02c9, options: 0b110, comp_mask: 0 });
    assert_eq!(check_status(ibv!(query_ece "1.10"(qp.handle, &raw mut ece))), Err(EOPNOTSUPP));
    fixture.host.modify_device("a", |device| {
        (device.open_errno, device.supports_rc) = (Some(EPERM), false);
        (device.enforces_memlock, device.ece) = (true, Some(0b011));
    });
    assert_eq!(
        (check_status(ibv!(set_ece "1.10"(qp.handle, &raw mut ece))), ece.options),
        (Ok(()), 0b010)
    );
    assert_eq!(
        (Nic::open_device(0).err(), fixture.nic_a.create_qp_with(1, 0).err()),
        (Some(EPERM), Some(EOPNOTSUPP))
    );
    setrlimit(Resource::Memlock, Rlimit { current: Some(65536), maximum: Some(65536) }).unwrap();
    assert_eq!(
        fixture
            .nic_a
            .register_buffer(fixture.nic_a.allocate_memory(65536, 1).buffer, FULL_ACCESS)
            .err(),
        Some(ENOMEM)
    );
}
