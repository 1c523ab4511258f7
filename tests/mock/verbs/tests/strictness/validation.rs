//! The mock enforces the verbs specification.

use libc::{EBUSY, EFAULT, EINVAL, ENOMEM};
use rustnet_bindings::verbs::*;
use rustnet_host::Buffer;
use rustnet_test::{TestCase, assert_never, gpu, wait_until};

use crate::verbs::{FULL_ACCESS, Nic, QUEUE_DEPTH, as_mut_ptr, check_status, create_qp_attr, ibv};
use crate::{Fixture, MESSAGE_BYTES, create_env, make_cases};

pub fn list_cases() -> Vec<TestCase> {
    make_cases![create_env("host");
        many_qps_and_a_loopback_qp_transfer_data,
        invalid_key_range_access_or_pd_fails,
        invalid_qp_state_or_attr_mask_is_rejected,
        slots_are_held_until_a_completion_is_polled,
        full_cq_overruns,
        send_retries_on_rnr_and_rereads_its_source,
        psn_or_mtu_mismatch_prevents_delivery,
        destroying_an_object_in_use_fails,
    ]
}

fn many_qps_and_a_loopback_qp_transfer_data(fixture: &Fixture) {
    let (source, target) =
        (fixture.nic_a.allocate_memory(4096, 2), fixture.nic_b.allocate_memory(4096, 1));
    let qps: Vec<_> = (0..4096).map(|_| fixture.connect_qps().0).collect();
    for (index, qp) in qps.iter().enumerate() {
        qp.post_signaled(IBV_WR_RDMA_WRITE, source.slice(index, 1), target.slice(index, 1));
    }
    assert!(qps.iter().all(|qp| qp.wait_for_completion() == IBV_WC_SUCCESS));
    target.buffer.verify_pattern(2).unwrap();

    let (loopback_qp, readback_buffer) =
        (fixture.nic_a.create_qp(), fixture.nic_a.allocate_memory(4096, 3));
    loopback_qp.connect_qp(create_qp_attr(0, loopback_qp.qp_num)).unwrap();
    assert_eq!(loopback_qp.read_remote(readback_buffer, source), IBV_WC_SUCCESS);
    readback_buffer.buffer.verify_pattern(2).unwrap();
    let report = fixture.host.collect_report();
    assert_eq!(
        (report.devices["a"].send_wr_count, report.devices["b"].bytes_received),
        (4097, 4096)
    );
    assert_eq!(report.violations, [""; 0]);
}

fn invalid_key_range_access_or_pd_fails(fixture: &Fixture) {
    let (source, target) =
        (fixture.nic_a.allocate_memory(64, 2), fixture.nic_b.allocate_memory(64, 1));
    let stale_mr = fixture.nic_b.register_buffer(target.buffer, FULL_ACCESS).unwrap();
    let invalid_targets = [
        stale_mr.to_sge(),
        ibv_sge { addr: target.to_sge().addr + 1, ..target.to_sge() },
        ibv_sge { addr: target.to_sge().addr - 1, ..target.to_sge() },
        fixture.nic_b.register_buffer(target.buffer, IBV_ACCESS_LOCAL_WRITE).unwrap().to_sge(),
        Nic::open_device(1).unwrap().register_buffer(target.buffer, FULL_ACCESS).unwrap().to_sge(),
    ];
    check_status(ibv!(dereg_mr(as_mut_ptr(stale_mr.mr)))).unwrap();
    for invalid_target in invalid_targets {
        let (qp_a, qp_b) = fixture.connect_qps();
        qp_b.post_recv(target.to_sge()).unwrap();
        qp_a.post_send(IBV_WR_RDMA_WRITE, 0, &[source.to_sge()], invalid_target).unwrap();
        qp_a.post_send(IBV_WR_RDMA_WRITE, 0, &[source.to_sge()], target.to_sge()).unwrap();
        assert_eq!(
            [qp_a.wait_for_completion(), qp_a.wait_for_completion(), qp_b.wait_for_completion()],
            [IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR]
        );
        assert_eq!(fixture.nic_b.poll_event(), Some(IBV_EVENT_QP_ACCESS_ERR));
    }
    assert_eq!(fixture.connect_qps().0.write_remote(target, target), IBV_WC_LOC_PROT_ERR);
    assert_eq!(
        fixture
            .connect_qps_with(|_, attr_b| attr_b.qp_access_flags = 0)
            .0
            .write_remote(source, target),
        IBV_WC_REM_INV_REQ_ERR
    );
    target.buffer.verify_pattern(1).unwrap();
    assert_eq!(
        fixture.nic_a.register_buffer(source.buffer, IBV_ACCESS_REMOTE_WRITE).err(),
        Some(EINVAL)
    );
    assert_eq!(
        fixture.nic_a.register_buffer(gpu::make_buffer(4096, 64), FULL_ACCESS).err(),
        Some(EFAULT)
    );
    assert_eq!(fixture.host.collect_report().violations.len(), invalid_targets.len() + 3);
}

fn invalid_qp_state_or_attr_mask_is_rejected(fixture: &Fixture) {
    let (qp, sge, attributes) = (
        fixture.nic_a.create_qp(),
        fixture.nic_a.allocate_memory(65, 1).to_sge(),
        create_qp_attr(0, 0),
    );
    assert_eq!(qp.post_recv(sge), Err(EINVAL));
    assert_eq!(qp.post_send(IBV_WR_SEND, 0, &[], sge), Err(EINVAL));
    let required_mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    assert_eq!(qp.modify_qp(IBV_QPS_RTR, attributes, required_mask), Err(EINVAL));
    assert_eq!(qp.modify_qp(IBV_QPS_INIT, attributes, required_mask & !IBV_QP_PORT), Err(EINVAL));
    assert_eq!(qp.modify_qp(IBV_QPS_INIT, attributes, required_mask | IBV_QP_TIMEOUT), Err(EINVAL));
    assert_eq!(
        qp.modify_qp(IBV_QPS_INIT, ibv_qp_attr { pkey_index: 1, ..attributes }, required_mask),
        Err(EINVAL)
    );
    qp.connect_qp(attributes).unwrap();
    assert_eq!(qp.post_send(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &[], sge), Err(EINVAL));
    assert_eq!(qp.post_send(IBV_WR_SEND, IBV_SEND_INLINE, &[sge], sge), Err(ENOMEM));
    assert_eq!(fixture.nic_a.create_qp_with(1, 513).err(), Some(EINVAL));
}

fn slots_are_held_until_a_completion_is_polled(fixture: &Fixture) {
    let (qp_a, qp_b) = fixture.connect_qps();
    let post_write = |flags| qp_a.post_send(IBV_WR_RDMA_WRITE, flags, &[], ibv_sge::default());
    (1..QUEUE_DEPTH).for_each(|_| post_write(0).unwrap());
    post_write(IBV_SEND_SIGNALED).unwrap();
    wait_until("the completion", || {
        (fixture.host.collect_report().devices["a"].completion_count == 1).then_some(())
    });
    assert_eq!(post_write(0), Err(ENOMEM));
    assert_eq!(qp_a.poll_completion(), Some(IBV_WC_SUCCESS));
    (0..QUEUE_DEPTH).for_each(|_| post_write(0).unwrap());

    (0..QUEUE_DEPTH).for_each(|_| qp_b.post_recv(ibv_sge::default()).unwrap());
    assert_eq!(qp_b.post_recv(ibv_sge::default()), Err(ENOMEM));
}

fn full_cq_overruns(fixture: &Fixture) {
    let qp = fixture.nic_a.create_qp_with(1, 0).unwrap();
    qp.connect_qp(create_qp_attr(0, qp.qp_num)).unwrap();
    (0..2).for_each(|_| qp.post_recv(ibv_sge::default()).unwrap());
    qp.modify_qp(IBV_QPS_ERR, create_qp_attr(0, 0), 0).unwrap();
    assert_eq!(
        (fixture.nic_a.poll_event(), fixture.nic_a.poll_event(), qp.poll_completion()),
        (Some(IBV_EVENT_CQ_ERR), None, None)
    );
}

fn send_retries_on_rnr_and_rereads_its_source(fixture: &Fixture) {
    let (qp_a, qp_b) = fixture.connect_qps();
    let (source, target) = (
        fixture.nic_a.allocate_memory(MESSAGE_BYTES, 2),
        fixture.nic_b.allocate_memory(MESSAGE_BYTES, 1),
    );
    let sg_list = [
        source.slice(0, 300_003).to_sge(),
        source.slice(300_003, MESSAGE_BYTES - 300_003).to_sge(),
    ];
    qp_a.post_send(IBV_WR_SEND, IBV_SEND_SIGNALED, &sg_list, ibv_sge::default()).unwrap();
    assert_never("a send with no receive completes", || qp_a.poll_completion());
    source.buffer.fill_pattern(3);
    let get_retry_count = || fixture.host.collect_report().devices["a"].retry_count;
    let initial_retry_count = get_retry_count();
    wait_until("another attempt", || (get_retry_count() > initial_retry_count).then_some(()));
    qp_b.post_recv(target.to_sge()).unwrap();
    assert_eq!([qp_a.wait_for_completion(), qp_b.wait_for_completion()], [IBV_WC_SUCCESS; 2]);
    target.buffer.verify_pattern(3).unwrap();

    qp_b.post_recv(target.slice(0, MESSAGE_BYTES - 1).to_sge()).unwrap();
    qp_a.post_signaled(IBV_WR_SEND, source, target);
    assert_eq!(
        [qp_a.wait_for_completion(), qp_b.wait_for_completion()],
        [IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR]
    );

    let (limited_retry_qp, _) = fixture.connect_qps_with(|attr_a, _| attr_a.rnr_retry = 2);
    limited_retry_qp.post_signaled(IBV_WR_RDMA_WRITE_WITH_IMM, source, target);
    assert_eq!(limited_retry_qp.wait_for_completion(), IBV_WC_RNR_RETRY_EXC_ERR);
}

fn psn_or_mtu_mismatch_prevents_delivery(fixture: &Fixture) {
    let (psn_wrap_qp, _) = fixture
        .connect_qps_with(|attr_a, attr_b| (attr_a.sq_psn, attr_b.rq_psn) = (0xff_ffff, 0xff_ffff));
    assert_eq!(fixture.try_write(psn_wrap_qp, MESSAGE_BYTES), IBV_WC_SUCCESS);
    assert_eq!(
        fixture.try_write(fixture.connect_qps_with(|attr_a, _| attr_a.sq_psn = 5).0, 64),
        IBV_WC_RETRY_EXC_ERR
    );

    let (old_psn_qp, target) = (
        fixture.connect_qps_with(|_, attr_b| attr_b.rq_psn = 5).0,
        fixture.nic_b.allocate_memory(64, 1),
    );
    assert_eq!(
        old_psn_qp.write_remote(fixture.nic_a.allocate_memory(64, 2), target),
        IBV_WC_SUCCESS
    );
    target.buffer.verify_pattern(1).expect("a packet with an old PSN is treated as a duplicate");

    let (mtu_mismatch_qp, _) = fixture.connect_qps_with(|_, attr_b| attr_b.path_mtu = IBV_MTU_1024);
    assert_eq!(
        [fixture.try_write(mtu_mismatch_qp, 1024), fixture.try_write(mtu_mismatch_qp, 1025)],
        [IBV_WC_SUCCESS, IBV_WC_REM_INV_REQ_ERR]
    );
}

fn destroying_an_object_in_use_fails(fixture: &Fixture) {
    let qp = fixture.nic_a.create_qp();
    let mr = fixture.nic_a.register_buffer(Buffer::allocate_host(1).unwrap(), 0).unwrap().mr;
    let destroy_parents = || {
        [
            ibv!(destroy_cq(as_mut_ptr(qp.cq))),
            ibv!(dealloc_pd(as_mut_ptr(fixture.nic_a.pd))),
            ibv!(close_device(as_mut_ptr(fixture.nic_a.context))),
        ]
    };
    assert_eq!(destroy_parents().map(check_status), [Err(EBUSY), Err(EBUSY), Err(-1)]);
    check_status(ibv!(destroy_qp(qp.handle))).unwrap();
    check_status(ibv!(dereg_mr(as_mut_ptr(mr)))).unwrap();
    assert_eq!(destroy_parents().map(check_status), [Ok(()); 3]);
    let report = fixture.host.collect_report();
    assert_eq!((report.context_count, report.cq_count, report.regions.len()), (1, 0, 0));
}
