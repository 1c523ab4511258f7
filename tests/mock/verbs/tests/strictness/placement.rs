//! An acknowledgement does not imply placement.

use std::time::{Duration, Instant};

use mock_verbs::Device;
use rustnet_bindings::verbs::*;
use rustnet_test::{TestCase, assert_never, gpu, wait_until};

use crate::gpu_memory::allocate_gpu_memory;
use crate::verbs::{as_mut_ptr, check_status, ibv};
use crate::{Fixture, MESSAGE_BYTES, create_env, make_cases};

pub fn list_cases() -> Vec<TestCase> {
    make_cases![create_env("host").with_gpu();
        gpu_write_is_placed_by_a_read_on_the_same_qp,
        gpu_write_is_placed_before_a_receive_completion,
        gpu_write_is_placed_late_by_default,
        host_write_is_placed_after_the_delay,
        write_is_placed_before_its_qp_or_mr_is_destroyed,
    ]
}

fn gpu_write_is_placed_by_a_read_on_the_same_qp(fixture: &Fixture) {
    fixture.host.modify_device("a", |device| device.gpu_placement_delay_ms = u32::MAX);
    let [qp, other_qp] = [(); 2].map(|()| fixture.nic_a.connect_loopback(0));
    let (target, read_target) = (
        allocate_gpu_memory(fixture.nic_a, 1, 1).slice(0, MESSAGE_BYTES),
        fixture.nic_a.allocate_memory(1, 0),
    );
    assert_eq!(
        qp.write_remote(fixture.nic_a.allocate_memory(MESSAGE_BYTES, 2), target),
        IBV_WC_SUCCESS
    );
    assert_eq!(other_qp.read_remote(read_target, target.slice(0, 1)), IBV_WC_SUCCESS);
    assert_eq!(qp.read_remote(read_target.slice(0, 0), target.slice(0, 0)), IBV_WC_SUCCESS);
    gpu::verify_buffer(target.buffer, 1)
        .expect("no non-empty read has followed the write on its QP");
    assert_eq!(qp.read_remote(read_target, target.slice(0, 1)), IBV_WC_SUCCESS);
    gpu::verify_buffer(target.buffer, 2).unwrap();
}

fn gpu_write_is_placed_before_a_receive_completion(fixture: &Fixture) {
    fixture.host.modify_device("b", |device| device.gpu_placement_delay_ms = u32::MAX);
    let ((qp_a, qp_b), target) =
        (fixture.connect_qps(), allocate_gpu_memory(fixture.nic_b, 1, 1).slice(0, MESSAGE_BYTES));
    assert_eq!(
        qp_a.write_remote(fixture.nic_a.allocate_memory(MESSAGE_BYTES, 2), target),
        IBV_WC_SUCCESS
    );
    gpu::verify_buffer(target.buffer, 1).unwrap();
    qp_b.post_recv(ibv_sge::default()).unwrap();
    qp_a.post_send(IBV_WR_RDMA_WRITE_WITH_IMM, 0, &[], target.to_sge()).unwrap();
    assert_eq!(qp_b.wait_for_completion(), IBV_WC_SUCCESS);
    gpu::verify_buffer(target.buffer, 2).unwrap();
}

fn gpu_write_is_placed_late_by_default(fixture: &Fixture) {
    fixture.host.modify_device("b", |device| *device = Device::new_infiniband("b", 1));
    let ((qp_a, _), target) =
        (fixture.connect_qps(), allocate_gpu_memory(fixture.nic_b, 1, 1).slice(0, 64));
    let start_time = Instant::now();
    assert_eq!(qp_a.write_remote(fixture.nic_a.allocate_memory(64, 2), target), IBV_WC_SUCCESS);
    wait_until("the write is placed", || gpu::verify_buffer(target.buffer, 2).ok());
    assert!(
        start_time.elapsed() >= Duration::from_millis(20),
        "placed after {:?}",
        start_time.elapsed()
    );
}

fn host_write_is_placed_after_the_delay(fixture: &Fixture) {
    fixture.host.modify_device("b", |device| device.host_placement_delay_ms = u32::MAX);
    let ((qp_a, _), target) = (fixture.connect_qps(), fixture.nic_b.allocate_memory(64, 1));
    assert_eq!(qp_a.write_remote(fixture.nic_a.allocate_memory(64, 2), target), IBV_WC_SUCCESS);
    assert_never("the write is placed", || target.buffer.verify_pattern(2).ok());
    fixture.host.modify_device("b", |device| device.host_placement_delay_ms = 20);
    assert_eq!(qp_a.write_remote(fixture.nic_a.allocate_memory(64, 3), target), IBV_WC_SUCCESS);
    wait_until("the second write is placed", || target.buffer.verify_pattern(3).ok());
}

fn write_is_placed_before_its_qp_or_mr_is_destroyed(fixture: &Fixture) {
    fixture.host.modify_device("b", |device| device.host_placement_delay_ms = u32::MAX);
    let ((qp_a, qp_b), targets) =
        (fixture.connect_qps(), [(); 2].map(|()| fixture.nic_b.allocate_memory(64, 1)));
    assert_eq!(
        targets.map(|target| qp_a.write_remote(fixture.nic_a.allocate_memory(64, 2), target)),
        [IBV_WC_SUCCESS; 2]
    );
    let get_placement_status = || targets.map(|target| target.buffer.verify_pattern(2).is_ok());
    check_status(ibv!(dereg_mr(as_mut_ptr(targets[0].mr)))).unwrap();
    assert_eq!(get_placement_status(), [true, false]);
    check_status(ibv!(destroy_qp(qp_b.handle))).unwrap();
    assert_eq!(get_placement_status(), [true, true]);
}
