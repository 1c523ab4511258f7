//! Behavior that differs between providers, kernels and fabrics.

use std::net::Ipv6Addr;

use libc::{EIO, ENOMEM};
use mock_verbs::{Device, FaultPoint, Loopback, TransientFault};
use rustnet_bindings::verbs::*;
use rustnet_test::{TestCase, gpu};

use crate::gpu_memory::allocate_gpu_memory;
use crate::verbs::{FULL_ACCESS, Qp, as_mut_ptr, check_status, create_qp_attr, ibv};
use crate::{Fixture, create_env, make_cases};

pub fn list_cases() -> Vec<TestCase> {
    let host_cases = make_cases![create_env("host");
        vrf_loops_back_only_over_link_local_roce_v1,
        loopback_fails_when_disabled_or_for_a_limited_member,
        empty_write_has_its_rkey_checked,
        port_recovers_without_an_event,
        port_query_fails_once,
    ];
    let gpu_cases = make_cases![create_env("host").with_gpu();
        verbs_fail_once_after_gpu_registration,
        gpu_transfer_fails_once,
    ];
    host_cases.into_iter().chain(gpu_cases).collect()
}

fn write_to_self(qp: Qp) -> ibv_wc_status {
    qp.write_remote(qp.nic.allocate_memory(64, 2), qp.nic.allocate_memory(64, 1))
}

fn vrf_loops_back_only_over_link_local_roce_v1(fixture: &Fixture) {
    fixture.host.modify_device("a", |device| *device = Device::new_roce("a", 0, "198.18.0.1"));
    let can_loop_back = |gid_index: u8| {
        let address = if gid_index < 2 { "fe80::1" } else { "::ffff:198.18.0.1" };
        let qp = fixture.nic_a.create_qp();
        let mut attributes = create_qp_attr(0, qp.qp_num);
        (attributes.ah_attr.is_global, attributes.ah_attr.grh.sgid_index) = (1, gid_index);
        attributes.ah_attr.grh.dgid.raw = address.parse::<Ipv6Addr>().unwrap().octets();
        qp.connect_qp(attributes).expect("the transition to RTR succeeds");
        write_to_self(qp) == IBV_WC_SUCCESS
    };
    assert_eq!([0, 1, 2, 3].map(can_loop_back), [true; 4]);
    fixture.modify_port("a", |port| {
        (port.loopback, port.resolves_routes) = (Loopback::LinkLocalV1Only, true)
    });
    assert_eq!([0, 1, 2, 3].map(can_loop_back), [true, false, false, false]);
}

fn loopback_fails_when_disabled_or_for_a_limited_member(fixture: &Fixture) {
    assert_eq!(write_to_self(fixture.nic_a.connect_loopback(0)), IBV_WC_SUCCESS);
    fixture.modify_port("a", |port| port.loopback = Loopback::Disabled);
    fixture.modify_port("b", |port| port.pkeys = vec![0x7fff]);
    assert_eq!(write_to_self(fixture.nic_a.connect_loopback(0)), IBV_WC_RETRY_EXC_ERR);
    assert_eq!(write_to_self(fixture.nic_b.connect_loopback(1)), IBV_WC_RETRY_EXC_ERR);
    assert_eq!(fixture.try_write(fixture.connect_qps().0, 64), IBV_WC_SUCCESS);
}

fn empty_write_has_its_rkey_checked(fixture: &Fixture) {
    let write_empty_message = |target| {
        let (qp_a, _) = fixture.connect_qps();
        qp_a.post_send(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, &[], target).unwrap();
        qp_a.wait_for_completion()
    };
    let valid_sge = fixture.nic_b.allocate_memory(64, 1).to_sge();
    let targets = [valid_sge, ibv_sge { addr: 0, ..valid_sge }, ibv_sge { lkey: 0, ..valid_sge }];
    assert_eq!(targets.map(write_empty_message), [IBV_WC_SUCCESS; 3]);
    fixture.host.modify_device("b", |device| device.checks_empty_writes = true);
    assert_eq!(
        targets.map(write_empty_message),
        [IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR]
    );
}

fn query_port_state(fixture: &Fixture) -> Result<ibv_port_state, i32> {
    let mut attributes = ibv_port_attr::default();
    check_status(ibv!(query_port(as_mut_ptr(fixture.nic_a.context), 1, &raw mut attributes)))
        .map(|()| attributes.state)
}

fn port_recovers_without_an_event(fixture: &Fixture) {
    fixture.modify_port("a", |port| (port.is_active, port.raises_active_event) = (false, false));
    assert_eq!(fixture.nic_a.poll_event(), Some(IBV_EVENT_PORT_ERR));
    fixture.modify_port("a", |port| port.is_active = true);
    assert_eq!(
        (fixture.nic_a.poll_event(), query_port_state(fixture)),
        (None, Ok(IBV_PORT_ACTIVE))
    );
}

fn port_query_fails_once(fixture: &Fixture) {
    let fault = TransientFault { errno: EIO, ..TransientFault::new_single(FaultPoint::QueryPort) };
    fixture.host.modify_device("a", |device| device.transient_faults = vec![fault]);
    assert_eq!(query_port_state(fixture), Err(EIO));
    fixture.modify_port("a", |port| port.mtu = 1024);
    assert_eq!(query_port_state(fixture), Ok(IBV_PORT_ACTIVE));
    assert_eq!(fixture.host.collect_report().devices["a"].injected_fault_count, 1);
}

fn verbs_fail_once_after_gpu_registration(fixture: &Fixture) {
    let faults =
        [FaultPoint::RegisterHost, FaultPoint::CreateQp].map(|fault_point| TransientFault {
            is_after_gpu_registration: true,
            ..TransientFault::new_single(fault_point)
        });
    fixture.host.modify_device("a", |device| device.transient_faults = faults.into());
    let buffer = fixture.nic_a.allocate_memory(64, 1).buffer;
    let get_errors = || {
        [
            fixture.nic_a.register_buffer(buffer, FULL_ACCESS).err(),
            fixture.nic_a.create_qp_with(1, 0).err(),
        ]
    };
    assert_eq!(get_errors(), [None; 2]);
    allocate_gpu_memory(fixture.nic_a, 1, 1);
    assert_eq!([get_errors(), get_errors()], [[Some(ENOMEM); 2], [None; 2]]);

    let fault = TransientFault::new_single(FaultPoint::RegisterGpu);
    fixture.host.modify_device("a", |device| device.transient_faults = vec![fault]);
    let buffer = gpu::alloc_buffer(64);
    assert_eq!(
        [(); 2].map(|()| fixture.nic_a.register_buffer(buffer, FULL_ACCESS).err()),
        [Some(ENOMEM), None]
    );
}

fn gpu_transfer_fails_once(fixture: &Fixture) {
    let fault =
        TransientFault { failure_count: 2, ..TransientFault::new_single(FaultPoint::GpuTransfer) };
    fixture.host.modify_device("a", |device| device.transient_faults = vec![fault]);
    let (gpu_memory, host_memory) = (
        allocate_gpu_memory(fixture.nic_a, 1, 1).slice(0, 64),
        fixture.nic_b.allocate_memory(64, 2),
    );
    assert_eq!(fixture.try_write(fixture.connect_qps().0, 64), IBV_WC_SUCCESS);
    assert_eq!(fixture.connect_qps().0.write_remote(gpu_memory, host_memory), IBV_WC_LOC_PROT_ERR);
    assert_eq!(fixture.connect_qps().1.write_remote(host_memory, gpu_memory), IBV_WC_LOC_PROT_ERR);
    assert_eq!(fixture.connect_qps().0.write_remote(gpu_memory, host_memory), IBV_WC_SUCCESS);
    let expected_flags = (!gpu::is_real_gpu()).then_some(0);
    let regions = fixture.host.collect_report().regions;
    assert_eq!(regions.iter().find(|mr| mr.is_gpu).unwrap().dma_buf_flags, expected_flags);
}
