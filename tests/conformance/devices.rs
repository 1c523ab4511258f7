//! Device enumeration: selection, order and properties.

use std::path::PathBuf;

use mock_verbs::{Device, Port};
use rustnet_host::{Properties, log};
use rustnet_test::{Env, TestCase, make_infiniband_hca, make_roce_hca};

pub fn list_cases() -> Vec<TestCase> {
    [list_selector_cases(), list_name_cases(), list_property_cases()]
        .into_iter()
        .flatten()
        .collect()
}

fn make_properties_case(
    name: &str,
    env: Env,
    check_properties: impl FnOnce(Vec<Properties>) + Send + 'static,
) -> TestCase {
    TestCase::new(format!("devices::{name}")).with_host(env, |host| {
        check_properties(host.open_plugin(None).init().unwrap().get_all_properties().unwrap());
    })
}

/// Expects exactly the devices in `expected_labels`, each written as `name:port`.
fn make_device_list_case(name: &str, env: Env, expected_labels: &'static [&str]) -> TestCase {
    make_properties_case(name, env, move |devices| {
        let format_label = |device: &Properties| format!("{}:{}", device.name, device.port);
        assert_eq!(Vec::from_iter(devices.iter().map(format_label)), expected_labels);
    })
}

fn list_selector_cases() -> Vec<TestCase> {
    let make_hca_env = |value| {
        let other_vendor_nic = Device { name: "hns_0".into(), ..make_infiniband_hca(0, 12) };
        let nics = [
            make_infiniband_hca(0, 0),
            make_infiniband_hca(0, 1),
            make_infiniband_hca(0, 10),
            other_vendor_nic,
        ];
        Env::default().with_nics(nics).set("NCCL_IB_HCA", value)
    };
    let make_interface_env = |value| Env::default().set("NCCL_SOCKET_IFNAME", value);
    vec![
        make_device_list_case(
            "empty_hca_selects_every_port",
            make_hca_env(""),
            &["mlx5_0:1", "mlx5_1:1", "mlx5_10:1", "hns_0:1"],
        ),
        make_device_list_case(
            "hca_prefix_selects_matches",
            make_hca_env("mlx5_1"),
            &["mlx5_1:1", "mlx5_10:1"],
        ),
        make_device_list_case(
            "hca_exact_name_selects_matches",
            make_hca_env("=mlx5_1,mlx5_0"),
            &["mlx5_0:1", "mlx5_1:1"],
        ),
        make_device_list_case(
            "hca_port_selects_matches",
            make_hca_env("mlx5_0:2,hns:1"),
            &["hns_0:1"],
        ),
        make_device_list_case(
            "hca_negated_prefix_excludes_matches",
            make_hca_env("^mlx5_1"),
            &["mlx5_0:1", "hns_0:1"],
        ),
        make_device_list_case(
            "hca_negated_exact_name_excludes_matches",
            make_hca_env("^=mlx5_1,hns_0"),
            &["mlx5_0:1", "mlx5_10:1"],
        ),
        make_properties_case(
            "hca_sets_rail_and_plane",
            make_hca_env("=mlx5_0:1:3:2,mlx5_1"),
            |devices| {
                let rails_and_planes = Vec::from_iter(
                    devices.iter().map(|device| device.rail_id.zip(device.plane_id)),
                );
                assert_eq!(rails_and_planes, [Some((3, 2)), Some((-1, -1))]);
            },
        ),
        make_properties_case(
            "hca_without_match_falls_back_to_tcp",
            make_hca_env("mlx4"),
            |devices| {
                assert_eq!(devices[0].name, "lo");
                assert!(!log::find_records("NCCL_IB_HCA=mlx4").is_empty());
            },
        ),
        make_device_list_case(
            "interface_exact_name_is_selected",
            make_interface_env("=lo"),
            &["lo:0"],
        ),
        make_device_list_case(
            "interface_in_list_is_selected",
            make_interface_env("=nothing0,lo"),
            &["lo:0"],
        ),
    ]
}

/// A device has the name that NCCL's built-in transport gives it only if both device lists are
/// equal.
fn list_name_cases() -> Vec<TestCase> {
    let make_reversed_env =
        || Env::default().with_nics([make_infiniband_hca(0, 1), make_infiniband_hca(0, 0)]);
    let unsorted_env = make_reversed_env().set("NCCL_IB_DEVICE_PCI_ORDER", 0);
    let mixed_env = Env::default().with_nics([
        make_roce_hca(0, 0),
        make_infiniband_hca(0, 1),
        make_infiniband_hca(0, 2),
    ]);
    let make_two_port_env = |is_first_active| {
        let second_port = Port { lid: 2, ..Port::default() };
        let ports = vec![Port { is_active: is_first_active, ..Port::default() }, second_port];
        Env::default().with_nics([Device { ports, ..make_infiniband_hca(0, 0) }])
    };
    vec![
        make_device_list_case("inactive_port_is_excluded", make_two_port_env(false), &["mlx5_0:2"]),
        make_properties_case(
            "two_active_ports_have_distinct_names",
            make_two_port_env(true),
            |devices| {
                assert!(
                    matches!(&devices[..], [first_device, second_device] if first_device.name != second_device.name)
                );
            },
        ),
        make_device_list_case(
            "sorted_by_pci_address",
            make_reversed_env(),
            &["mlx5_0:1", "mlx5_1:1"],
        ),
        make_device_list_case(
            "pci_order_disabled_keeps_verbs_order",
            unsorted_env,
            &["mlx5_1:1", "mlx5_0:1"],
        ),
        make_properties_case("renamed_when_the_list_differs", mixed_env, |devices| {
            let names = Vec::from_iter(devices.into_iter().map(|device| device.name));
            assert_eq!(names, ["mlx5_1_rn", "mlx5_2_rn"]);
            assert!(!log::find_records("_rn").is_empty(), "the rename should be logged");
        }),
    ]
}

fn list_property_cases() -> Vec<TestCase> {
    let make_virtual_function = |index: u8, address: &str| Device {
        pci_path: Some(PathBuf::from("pci0000:00/0000:00:01.0").join(address)),
        ..make_infiniband_hca(0, index)
    };
    let make_functions_env = |merge_vfs: u8| {
        let nics =
            [make_virtual_function(0, "0000:3b:00.1"), make_virtual_function(1, "0000:3b:02.3")];
        Env::default().with_nics(nics).set("NCCL_IB_MERGE_VFS", merge_vfs)
    };
    let expect_path_suffixes = |expected_suffixes: [&'static str; 2]| {
        move |devices: Vec<Properties>| {
            let paths = Vec::from_iter(devices.into_iter().map(|device| device.pci_path.unwrap()));
            assert!(
                paths[0].ends_with(expected_suffixes[0])
                    && paths[1].ends_with(expected_suffixes[1]),
                "{paths:?}"
            );
        }
    };
    let ndr_ports = vec![Port { speed_code: 128, width_code: 2, ..Port::default() }];
    let ndr_env = Env::default().with_nics([Device {
        guid: 0xabc,
        ports: ndr_ports,
        pci_path: None,
        ..make_infiniband_hca(0, 0)
    }]);
    let make_data_direct_env = |setting: u8| {
        let path = Some("/devices/pci0000:40/0000:40:00.0".into());
        let nic = Device { data_direct_path: path, ..make_infiniband_hca(0, 0) };
        Env::default().with_nics([nic]).set("NCCL_IB_DATA_DIRECT", setting)
    };
    let count_data_direct_logs = || log::find_records("data-direct link").len();
    vec![
        make_properties_case(
            "virtual_functions_merged",
            make_functions_env(1),
            expect_path_suffixes(["3b:00.0", "3b:00.0"]),
        ),
        make_properties_case(
            "merge_vfs_disabled_keeps_functions_separate",
            make_functions_env(0),
            expect_path_suffixes(["3b:00.0", "3b:02.0"]),
        ),
        make_properties_case("speed_and_guid_are_reported", ndr_env, |devices| {
            let Properties { speed_mbps, guid, pci_path, .. } = &devices[0];
            assert_eq!((*speed_mbps, pci_path), (400_000, &None));
            // NCCL's built-in transport also reports the GUID in network byte order.
            assert_eq!(u64::from_be(*guid), 0xabc);
        }),
        make_properties_case("data_direct_is_logged", make_data_direct_env(1), move |_| {
            assert_eq!(count_data_direct_logs(), 1)
        }),
        make_properties_case(
            "data_direct_disabled_is_not_logged",
            make_data_direct_env(0),
            move |_| assert_eq!(count_data_direct_logs(), 0),
        ),
    ]
}
