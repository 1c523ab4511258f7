//! NCCL's settings keep their meaning, as verified in the mock NIC's records.

use std::thread;
use std::time::Duration;

use mock_verbs::{Attributes, Device, Gid};
use rustnet_bindings::verbs::IBV_ACCESS_RELAXED_ORDERING;
use rustnet_host::{Status, log};
use rustnet_test::{Env, TestCase, make_infiniband_hca, make_roce_hca, wait_until};

use crate::fixture::{Fixture, HostConfig, HostContext, KIB, Path};
use crate::traffic::{make_sample_schedule, run_schedule};

pub fn list_cases() -> Vec<TestCase> {
    [
        list_qp_cases(),
        list_address_cases(),
        list_traffic_class_cases(),
        list_transition_cases(),
        list_other_cases(),
        list_malformed_cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Connects and transfers data, then expects `read_attribute` to return `expected_value` for every
/// QP.
fn make_qp_attribute_case<T>(
    fixture: Fixture,
    name: &str,
    read_attribute: fn(Attributes) -> T,
    expected_value: T,
) -> TestCase
where
    T: Clone + PartialEq + Send + std::fmt::Debug + 'static,
{
    fixture.make_two_host_case(name, move |context| {
        let connection = context.connect_comm();
        run_schedule(&connection, &make_sample_schedule());
        let qps = context.list_remote_qps();
        assert!(!qps.is_empty());
        qps.iter()
            .for_each(|qp| assert_eq!(read_attribute(qp.attributes), expected_value, "{qp:?}"));
        context.close_after_barrier(connection);
    })
}

fn list_qp_cases() -> Vec<TestCase> {
    let get_retry_attributes = |qp: Attributes| (qp.timeout, qp.retry_count, qp.rnr_retry);
    let custom_retry_fixture =
        Fixture::new_infiniband().set("NCCL_IB_TIMEOUT", "0x16").set("NCCL_IB_RETRY_CNT", 5);
    let uneven_mtu_fixture = Fixture::with_adjusted_nic(make_roce_hca, |host_index, nic| {
        nic.ports[0].mtu = 1024 << host_index
    });
    let make_ece_fixture = |receiver_ece| {
        Fixture::with_adjusted_nic(make_roce_hca, move |host_index, nic| {
            nic.ece = [Some(0b0111), receiver_ece][host_index as usize]
        })
    };
    let get_negotiated_ece = |qp: Attributes| qp.ece.filter(|&options| options != 0);
    let ece_disabled_fixture = make_ece_fixture(Some(0b0111)).set("NCCL_IB_ECE_ENABLE", 0);
    vec![
        make_qp_attribute_case(
            Fixture::new_infiniband(),
            "default_retries_match_nccl",
            get_retry_attributes,
            (20, 7, 7),
        ),
        make_qp_attribute_case(
            custom_retry_fixture,
            "timeout_and_retry_count_are_applied",
            get_retry_attributes,
            (22, 5, 7),
        ),
        make_qp_attribute_case(uneven_mtu_fixture, "smaller_mtu_is_used", |qp| qp.mtu, 1024),
        make_qp_attribute_case(
            make_ece_fixture(Some(0b1110)),
            "ece_is_negotiated",
            get_negotiated_ece,
            Some(0b0110),
        ),
        make_qp_attribute_case(
            make_ece_fixture(None),
            "one_sided_ece_is_unused",
            get_negotiated_ece,
            None,
        ),
        make_qp_attribute_case(ece_disabled_fixture, "ece_disabled_is_unused", |qp| qp.ece, None),
    ]
}

fn list_address_cases() -> Vec<TestCase> {
    // GID indexes 0 to 3 are the default table, in which index 3 is preferred.
    let make_gid_fixture = |name, value| {
        let add_gids = |host_index, nic: &mut Device| {
            let ipv4_gid = Gid::new_v2(&format!("198.19.7.{}", host_index + 1));
            let ipv6_gid = Gid::new_v2(&format!("2001:db8::{}", host_index + 1));
            nic.ports[0].gids.extend([(6, ipv4_gid), (9, ipv6_gid)]);
        };
        Fixture::with_adjusted_nic(make_roce_hca, add_gids).set(name, value)
    };
    let make_pkey_fixture = |name, value| {
        Fixture::with_adjusted_nic(make_infiniband_hca, |_, nic| {
            nic.ports[0].pkeys = vec![0xffff, 0x8001, 0x8042]
        })
        .set(name, value)
    };
    let routed_fixture = Fixture::with_adjusted_nic(make_infiniband_hca, |host_index, nic| {
        let (lid, subnet) = (nic.ports[0].lid, host_index + 1);
        nic.ports[0].gids.insert(2, Gid::new_v1(&format!("fec0:0:{lid:x}:{subnet}::{lid:x}")));
    });
    let routed_fixture = routed_fixture.set("NCCL_IB_ROUTABLE_FLID_GID_INDEX", 2);
    let (get_gid_index, get_pkey_index) =
        (|qp: Attributes| qp.gid_index, |qp: Attributes| qp.pkey_index);
    vec![
        make_qp_attribute_case(
            make_gid_fixture("NCCL_IB_GID_INDEX", "-1"),
            "gid_is_selected_automatically",
            get_gid_index,
            3,
        ),
        make_qp_attribute_case(
            make_gid_fixture("NCCL_IB_GID_INDEX", "6"),
            "gid_index_is_applied",
            get_gid_index,
            6,
        ),
        make_qp_attribute_case(
            make_gid_fixture("NCCL_IB_ADDR_FAMILY", "AF_INET6"),
            "address_family_selects_gid",
            get_gid_index,
            9,
        ),
        make_qp_attribute_case(
            make_gid_fixture("NCCL_IB_ADDR_RANGE", "198.19.0.0/16"),
            "address_range_selects_gid",
            get_gid_index,
            6,
        ),
        make_qp_attribute_case(
            make_gid_fixture("NCCL_IB_ROCE_VERSION_NUM", "1"),
            "roce_version_selects_gid",
            get_gid_index,
            2,
        ),
        make_qp_attribute_case(
            make_pkey_fixture("NCCL_IB_PKEY", "1"),
            "pkey_index_is_applied",
            get_pkey_index,
            1,
        ),
        make_qp_attribute_case(
            make_pkey_fixture("NCCL_IB_PKEY_VALUE", "0x42"),
            "pkey_value_selects_index",
            get_pkey_index,
            2,
        ),
        make_qp_attribute_case(routed_fixture, "routable_gid_index_is_applied", get_gid_index, 2),
    ]
}

fn list_traffic_class_cases() -> Vec<TestCase> {
    let get_sl_and_traffic_class = |qp: Attributes| (qp.service_level, qp.traffic_class);
    let make_application_class_fixture =
        |version| Fixture { traffic_class: 5, ..Fixture::new_roce().with_version(version) };
    let apply_class_settings =
        |fixture: Fixture| fixture.set("NCCL_IB_SL", 3).set("NCCL_IB_TC", 106);
    let cts_class_fixture = Fixture::new_roce().set("NCCL_IB_TC", 106).set("NCCL_IB_FIFO_TC", 192);
    vec![
        make_qp_attribute_case(
            Fixture::new_roce(),
            "default_class_is_zero",
            get_sl_and_traffic_class,
            (0, 0),
        ),
        make_qp_attribute_case(
            apply_class_settings(Fixture::new_roce()),
            "service_level_and_traffic_class_are_applied",
            get_sl_and_traffic_class,
            (3, 106),
        ),
        make_qp_attribute_case(
            apply_class_settings(Fixture::new_infiniband()),
            "service_level_is_applied",
            |qp| qp.service_level,
            3,
        ),
        make_qp_attribute_case(
            make_application_class_fixture(10),
            "sender_class_applies_to_both_sides",
            get_sl_and_traffic_class,
            (5, 5),
        ),
        make_qp_attribute_case(
            make_application_class_fixture(11),
            "sender_class_applies_to_both_sides",
            get_sl_and_traffic_class,
            (5, 5),
        ),
        make_qp_attribute_case(
            make_application_class_fixture(12),
            "sender_class_applies_to_both_sides",
            get_sl_and_traffic_class,
            (5, 5),
        ),
        make_qp_attribute_case(
            apply_class_settings(make_application_class_fixture(12)),
            "settings_override_application_class",
            get_sl_and_traffic_class,
            (3, 106),
        ),
        cts_class_fixture.make_two_host_case("cts_uses_fifo_traffic_class", |context| {
            let connection = context.connect_comm();
            run_schedule(&connection, &make_sample_schedule());
            let expected_traffic_class = if context.is_sender { 106 } else { 192 };
            assert_eq!(
                context.list_remote_qps()[0].attributes.traffic_class,
                expected_traffic_class
            );
            context.close_after_barrier(connection);
        }),
    ]
}

/// The route to the peer resolves only after a delay, as when many ranks start at once.
fn list_transition_cases() -> Vec<TestCase> {
    let make_unresolved_route_fixture = |retry_count: u32, path| {
        let fixture = Fixture::with_adjusted_nic(make_roce_hca, |host_index, nic| {
            nic.ports[0].resolves_routes = true;
            nic.ports[0].unreachable_ips = vec![[198, 18, 0, 2 - host_index].into()];
        });
        let fixture = fixture
            .set("NCCL_IB_MQP_RETRY_CNT", retry_count)
            .set("NCCL_IB_MQP_RETRY_SLEEP_MSEC", 20);
        Fixture { path, ..fixture }
    };
    vec![
        make_unresolved_route_fixture(0, Path::Tcp)
            .make_two_host_case("transitions_are_not_retried", transfer_sample),
        make_unresolved_route_fixture(100, Path::Rdma).make_two_host_case(
            "transitions_are_retried",
            |context| {
                let mock_nics = context.host.open_mock_nics();
                context.wait_at_barrier("started");
                let resolver_thread = thread::spawn(move || {
                    thread::sleep(Duration::from_millis(300));
                    mock_nics.modify_device("mlx5_0", |nic| nic.ports[0].unreachable_ips.clear());
                });
                transfer_sample(context);
                resolver_thread.join().unwrap();
            },
        ),
    ]
}

fn list_other_cases() -> Vec<TestCase> {
    let make_relaxed_ordering_case = |value: u8| {
        let fixture = Fixture::new_infiniband().set("NCCL_IB_PCI_RELAXED_ORDERING", value);
        fixture.make_two_host_case(&format!("relaxed_ordering_{value}"), move |context| {
            let connection = context.connect_comm();
            let is_relaxed = |access_flags| access_flags & IBV_ACCESS_RELAXED_ORDERING != 0;
            let control_regions = context.get_nic_report().regions;
            assert!(
                !control_regions.iter().any(|region| is_relaxed(region.access_flags)),
                "{control_regions:?}"
            );
            connection.allocate_region(64 * KIB, 1);
            assert_eq!(
                is_relaxed(context.get_nic_report().registrations.pop().unwrap().access_flags),
                value != 0
            );
            context.close_after_barrier(connection);
        })
    };
    let ib_disabled_fixture =
        Fixture { path: Path::Tcp, ..Fixture::new_infiniband().set("NCCL_IB_DISABLE", 1) };
    let ipv6_fixture = Fixture::new_tcp().set("NCCL_SOCKET_FAMILY", "AF_INET6");
    let is_ipv6_unavailable = std::net::TcpListener::bind("[::1]:0").is_err();
    let rdma_required_config =
        HostConfig::with_nics([make_infiniband_hca(0, 0)]).set("NCCL_RUSTNET_REQUIRE_RDMA", 1);
    vec![
        make_relaxed_ordering_case(0),
        make_relaxed_ordering_case(1),
        make_relaxed_ordering_case(2),
        ib_disabled_fixture.make_two_host_case("ib_disable_uses_tcp", |context| {
            assert_eq!(context.net.get_properties(0).unwrap().name, "lo");
            let connection = context.connect_comm();
            run_schedule(&connection, &make_sample_schedule());
            assert_eq!(context.get_nic_report().context_count, 0);
            context.close_after_barrier(connection);
        }),
        ipv6_fixture
            .make_two_host_case("ipv6_socket_family_transfers", transfer_sample)
            .ignore_if(is_ipv6_unavailable, "loopback has no IPv6 address"),
        Fixture::new_tcp()
            .set("NCCL_SOCKET_SNDBUF", 4096)
            .set("NCCL_SOCKET_RCVBUF", 65536)
            .make_two_host_case("small_socket_buffers_transfer", transfer_sample),
        Fixture::new_tcp()
            .set("NCCL_SOCKET_NTHREADS", 2)
            .set("NCCL_NSOCKS_PERTHREAD", 3)
            .set("NCCL_SOCKET_MIN_TASKSIZE", 1000)
            .make_two_host_case("multiple_sockets_transfer", transfer_sample),
        Fixture::new("mixed", Path::Tcp, [rdma_required_config, HostConfig::new_tcp()])
            .make_two_host_case("require_rdma_rejects_tcp_peer", |context| {
                let (listener, handle) = context.net.listen(0).unwrap();
                context.peer().send_value(&handle);
                let mut handle = context.peer().receive_value();
                let error = wait_until("both comms to refuse", || match context.is_sender {
                    true => context.net.connect(0, &mut handle).transpose(),
                    false => context.net.accept(listener).transpose(),
                });
                let error = error.unwrap_err();
                assert!(error.reason.contains("NCCL_RUSTNET_REQUIRE_RDMA"), "{error}");
                context.wait_at_barrier("rejected");
            }),
    ]
}

pub fn transfer_sample(context: &HostContext) {
    let connection = context.connect_comm();
    run_schedule(&connection, &make_sample_schedule());
    context.close_after_barrier(connection);
}

fn list_malformed_cases() -> Vec<TestCase> {
    let invalid_settings = [
        ("NCCL_RUSTNET_PEER_TIMEOUT", "30s"),
        ("NCCL_RUSTNET_DEGRADED_LIMIT", "-5"),
        ("NCCL_RUSTNET_QUIET", "%s%n%s"),
    ];
    let make_case = |(name, value): (&'static str, &'static str)| {
        TestCase::new(format!("settings::malformed_{name}_fails_init")).with_host(
            Env::default().set(name, value),
            move |host| {
                let error = host.open_plugin(None).init().err().expect("init should fail");
                assert!(matches!(error.status, Status::InvalidArgument | Status::InvalidUsage));
                assert!(error.reason.contains(&format!("{name}={value}")), "{error}");
                assert_eq!(log::find_records(name).len(), 1);
            },
        )
    };
    invalid_settings.map(make_case).into()
}
