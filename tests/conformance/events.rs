//! Asynchronous NIC events, and transfers that fail in the network.

use rustnet_host::{Status, log};
use rustnet_test::{TestCase, assert_never, wait_until};

use crate::fixture::{Fixture, HostContext, KIB};
use crate::traffic::{make_single_groups, run_schedule};

pub fn list_cases() -> Vec<TestCase> {
    let fixture = Fixture::new_infiniband();
    let short_timeout_fixture =
        Fixture::new_roce().set("NCCL_IB_TIMEOUT", 10).set("NCCL_IB_RETRY_CNT", 2);
    vec![
        fixture.make_two_host_case("fatal_device_event_fails_requests", |context| {
            expect_receiver_error(context, || {
                inject_fatal_event(context);
                wait_until("the event to be logged", || {
                    log::find_records("fatal device error").pop()
                });
            });
        }),
        fixture.make_two_host_case("fatal_qp_event_fails_requests", |context| {
            let fail_qp = || {
                context.host.open_mock_nics().fail_queue_pair(context.list_remote_qps()[0].qp_num)
            };
            expect_receiver_error(context, fail_qp);
        }),
        fixture.clone().set("NCCL_IB_RETURN_ASYNC_EVENTS", 0).make_two_host_case(
            "return_async_events_disabled_only_warns",
            return_async_events_disabled_only_warns,
        ),
        fixture
            .clone()
            .set("NCCL_RUSTNET_DEGRADED_LIMIT", -1)
            .make_two_host_case("idle_port_flap_only_warns", idle_port_flap_only_warns),
        short_timeout_fixture.make_two_host_case("lost_send_fails", lost_send_fails),
    ]
}

fn inject_fatal_event(context: &HostContext) {
    context.host.open_mock_nics().modify_device("mlx5_0", |nic| nic.is_fatal = true);
}

/// Calls `inject_fault` while the receiver has a pending request. The error must name the NIC.
fn expect_receiver_error(context: &HostContext, inject_fault: impl FnOnce()) {
    let connection = context.connect_comm();
    if !context.is_sender {
        let request = connection.post_request(connection.allocate_region(KIB, 0), 0);
        inject_fault();
        let error = connection.wait_for_result(request).unwrap_err();
        assert!(
            error.status != Status::ContractViolation && error.reason.contains("mlx5_0"),
            "{error}"
        );
    }
    context.close_after_barrier(connection);
}

fn return_async_events_disabled_only_warns(context: &HostContext) {
    let connection = context.connect_comm();
    if !context.is_sender {
        let request = connection.post_request(connection.allocate_region(KIB, 0), 0);
        inject_fatal_event(context);
        wait_until("the warning", || log::find_records("fatal").pop());
        // Verbs calls on a failed device also fail, which is still reported as an error.
        assert_never("the event as an error", || {
            context.net.test(request).err().filter(|error| error.reason.contains("fatal device"))
        });
    }
    context.close_after_barrier(connection);
}

fn idle_port_flap_only_warns(context: &HostContext) {
    let connection = context.connect_comm();
    if context.is_sender {
        for is_active in [false, true] {
            context
                .host
                .open_mock_nics()
                .modify_device("mlx5_0", |nic| nic.ports[0].is_active = is_active);
        }
        let warning = wait_until("the warning", || log::find_records("went down").pop());
        assert!(warning.text.contains("mlx5_0:1") && !warning.is_warning());
    }
    context.wait_at_barrier("up again");
    run_schedule(&connection, &make_single_groups(&[9000]));
    context.close_after_barrier(connection);
}

fn lost_send_fails(context: &HostContext) {
    let connection = context.connect_comm();
    let region = connection.allocate_region(64 * KIB, 1);
    let receive_request = (!context.is_sender).then(|| connection.post_request(region, 0));
    context.wait_at_barrier("posted");
    if context.is_sender {
        // The receiver's CTS must arrive before packet loss starts.
        std::thread::sleep(std::time::Duration::from_millis(100));
        context
            .host
            .open_mock_nics()
            .modify_device("mlx5_0", |nic| nic.ports[0].loss_percent = 100);
    }
    let error = match receive_request {
        Some(request) => connection.wait_for_result(request).unwrap_err(),
        None => connection.try_transfer(region).unwrap_err(),
    };
    assert_eq!(error.status, Status::RemoteError, "{error}");
    assert!(!context.is_sender || error.reason.contains("mlx5_0"), "{error}");
    context.close_after_barrier(connection);
}
