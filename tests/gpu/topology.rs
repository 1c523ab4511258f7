//! Which GPU and NIC pairs are tested and how they are mapped, and that a host's ranks agree.

use std::fs;
use std::os::unix::fs::symlink;

use mock_verbs::{Device, GpuFault};
use rustnet_bindings::nccl::NCCL_PTR_DMABUF;
use rustnet_host::{NetContext, log};
use rustnet_test::gpu::{self, SEGMENT_BYTES};
use rustnet_test::{Env, Host, TestCase};

use crate::comm_pair::{CommPair, make_healthy_env};
use crate::gpudirect::{GPUDIRECT_OFF_WARNING, list_gpudirect_flags};

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str| TestCase::new(format!("topology::{name}"));
    let make_gdr_level_env = |level: &str| make_two_socket_env().set("NCCL_NET_GDR_LEVEL", level);
    let make_far_nic_case = |name, level, is_offered| {
        make_case(name)
            .with_host(make_gdr_level_env(level), move |host| check_far_nic(host, is_offered))
    };
    let make_topology_file_case = |name, xml: &'static str, body: fn(&Host)| {
        make_case(name).with_host(
            make_gdr_level_env("").set("NCCL_TOPO_FILE", "{scratch}/topo.xml"),
            move |host| {
                fs::write(host.scratch_dir().join("topo.xml"), xml).unwrap();
                body(host);
            },
        )
    };
    let make_mapping_case = |name, attributes: &str, expected_flags| {
        let env = make_gdr_level_env("").set("MOCK_CUDA_ATTRIBUTES", attributes);
        make_case(name).with_host(env, move |host| assert_dmabuf_flags(host, expected_flags))
    };
    let make_two_gpu_env =
        || make_gdr_level_env("").set("MOCK_CUDA_GPUS", "0000:0A:00.0,0000:8A:00.0");
    // The first process's file describes the NICs of both.
    let set_same_host = |env: Env| env.set("MOCK_VERBS", "{scratch}/host0.json");
    let lost_write_env = set_same_host(make_healthy_env().with_mock_gpu())
        .set("MOCK_CUDA_FAIL", "cuMemcpyDtoHAsync_v2=0");
    vec![
        make_far_nic_case("fault_on_unused_pair_keeps_gpudirect", "", true),
        make_far_nic_case("fault_beyond_gdr_level_keeps_gpudirect", "PHB", true),
        make_far_nic_case("fault_within_gdr_level_disables_gpudirect", "SYS", false),
        make_case("fault_on_second_gpu_disables_gpudirect")
            .with_host(make_two_gpu_env(), check_fault_on_second_gpu),
        make_topology_file_case(
            "file_of_switches_causes_no_cross_socket_test",
            SWITCHES_ONLY_TOPOLOGY,
            assert_far_nic_untested,
        ),
        make_topology_file_case(
            "malformed_file_causes_no_cross_socket_test",
            "<system",
            assert_far_nic_untested,
        ),
        make_topology_file_case("file_overrides_sysfs", FAR_NIC_ON_GPU_SWITCH_TOPOLOGY, |host| {
            create_gpu_sysfs_entry(host);
            assert_eq!(list_gpudirect_flags(&CommPair::open_comms(host).net), [true, false]);
            assert_eq!(host.open_mock_nics().collect_report().devices["mlx5_0"].gpu_bytes_sent, 0);
        }),
        make_topology_file_case(
            "gdr_attribute_keeps_dmabuf_offered",
            FORCED_GDR_TOPOLOGY,
            |host| {
                create_gpu_sysfs_entry(host);
                let pair = CommPair::open_comms(host);
                assert_ne!(pair.net.get_properties(1).unwrap().ptr_support & NCCL_PTR_DMABUF, 0);
                pair.register_and_transfer_buffers(
                    gpu::alloc_buffer(SEGMENT_BYTES),
                    gpu::alloc_buffer(SEGMENT_BYTES),
                    1,
                );
            },
        ),
        make_mapping_case("pcie_gpu_gets_the_default_mapping", "100=0", 0),
        make_mapping_case("c2c_gpu_on_the_nics_switch_gets_the_pcie_mapping", "100=1", 1),
        make_case("one_ranks_fault_renames_devices_for_all")
            .with_host(make_two_gpu_env(), |host| {
                create_gpu_sysfs_entry(host);
                assert_ranks_agree(host, 0, &[("mlx5_0_rn", true), ("mlx5_1_rn", false)]);
            })
            .with_host(set_same_host(make_two_gpu_env()), |host| {
                assert_ranks_agree(host, 1, &[("mlx5_0_rn", true), ("mlx5_1_rn", false)]);
            }),
        make_case("nic_that_passes_with_one_gpu_is_offered_by_all")
            .with_host(make_healthy_env().with_mock_gpu(), |host| {
                assert_ranks_agree(host, 0, &[("mlx5_0", true), ("mlx5_1", true)]);
            })
            .with_host(lost_write_env, |host| {
                let net = assert_ranks_agree(host, 0, &[("mlx5_0", true), ("mlx5_1", true)]);
                assert!(
                    !log::find_records(GPUDIRECT_OFF_WARNING).is_empty(),
                    "this rank's self-test passed"
                );
                host.peer().wait_for_exit();
                assert_eq!(list_gpudirect_flags(&net), [true, true]);
            }),
    ]
}

const SWITCHES_ONLY_TOPOLOGY: &str = r#"<system version="1">
  <cpu numaid="0"><pci busid="0000:01:00.0"/></cpu>
  <cpu numaid="1"/>
</system>"#;

const FAR_NIC_ON_GPU_SWITCH_TOPOLOGY: &str = r#"<system version="1">
  <!-- As on a virtual machine, whose sysfs does not show the real switches. -->
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0"><pci busid="0000:0A:00.0"/><pci busid="0000:81:00.0"/></pci>
  </cpu>
  <cpu numaid="1"><pci busid="0000:03:00.0"/></cpu>
</system>"#;

const FORCED_GDR_TOPOLOGY: &str = r#"<system version="1"><cpu numaid="0"><pci busid="ffff:ff:01.0">
  <pci busid="0000:0a:00.0"/>
  <pci busid="0000:81:00.0"><nic><net name="mlx5_1_rn" gdr="1"/></nic></pci>
</pci></cpu></system>"#;

const SWITCH_PCI_PATH: &str = "pci0000:00/0000:00:01.0/0000:01:00.0";
const NEAR_NIC_PCI_PATH: &str = "0000:02:00.0/0000:03:00.0";
const FAR_NIC_PCI_PATH: &str = "pci0000:80/0000:80:01.0/0000:81:00.1";

/// A NIC on the GPU's PCIe switch, and one on the other CPU socket that cannot reach the GPU.
fn make_two_socket_env() -> Env {
    let set_pci_path = |path: String, device| Device { pci_path: Some(path.into()), ..device };
    let near_device = set_pci_path(
        format!("{SWITCH_PCI_PATH}/{NEAR_NIC_PCI_PATH}"),
        Device::new_infiniband("mlx5_0", 0),
    );
    let mut far_device = set_pci_path(FAR_NIC_PCI_PATH.into(), Device::new_infiniband("mlx5_1", 1));
    far_device.gpu_fault = Some(GpuFault::DataCorruption);
    make_healthy_env()
        .with_nics(vec![near_device, far_device])
        .with_mock_gpu()
        .set("MOCK_CUDA_GPUS", "0000:0A:00.0")
}

fn create_gpu_sysfs_entry(host: &Host) {
    let devices_dir = host.open_mock_nics().file_path().with_file_name("devices");
    let gpu_dir = devices_dir.join(SWITCH_PCI_PATH).join("0000:02:01.0/0000:0a:00.0");
    for (device_dir, numa_node) in [(&gpu_dir, "0"), (&devices_dir.join(FAR_NIC_PCI_PATH), "1")] {
        fs::create_dir_all(device_dir).unwrap();
        fs::write(device_dir.join("numa_node"), numa_node).unwrap();
    }
    let bus_dir = host.scratch_dir().join("bus/pci/devices");
    fs::create_dir_all(&bus_dir).unwrap();
    symlink(gpu_dir, bus_dir.join("0000:0a:00.0")).unwrap();
}

fn check_fault_on_second_gpu(host: &Host) {
    create_gpu_sysfs_entry(host);
    gpu::init_cuda();
    let plugin = host.open_plugin(None);
    let first_net = plugin.init().unwrap();
    assert_eq!(list_gpudirect_flags(&first_net), [true, true]);
    // Sysfs has no entry for GPU 1, so it is tested with both NICs.
    gpu::select_device(1);
    let _second_net = plugin.init().unwrap();
    assert_eq!(list_gpudirect_flags(&first_net), [true, false]);
}

fn check_far_nic(host: &Host, is_offered: bool) {
    create_gpu_sysfs_entry(host);
    let pair = CommPair::open_comms(host);
    assert_eq!(list_gpudirect_flags(&pair.net), [true, is_offered]);
    assert_eq!(log::find_records(GPUDIRECT_OFF_WARNING).is_empty(), is_offered);
    assert!(
        host.open_mock_nics().collect_report().devices["mlx5_0"].gpu_bytes_received > 0,
        "mlx5_0 was not tested"
    );
    // Whether or not it offers GPUDirect, the far NIC never registers this GPU's memory.
    pair.register_and_transfer_buffers(
        gpu::alloc_buffer(SEGMENT_BYTES),
        gpu::alloc_buffer(SEGMENT_BYTES),
        1,
    );
    assert!(
        host.open_mock_nics()
            .collect_report()
            .regions
            .iter()
            .all(|mr| !mr.is_gpu || mr.device == "mlx5_0")
    );
}

fn assert_far_nic_untested(host: &Host) {
    create_gpu_sysfs_entry(host);
    let pair = CommPair::open_comms(host);
    let names = pair.net.get_all_properties().unwrap().into_iter().map(|device| device.name);
    assert_eq!(Vec::from_iter(names), ["mlx5_0", "mlx5_1"]);
    assert_eq!(list_gpudirect_flags(&pair.net), [true, true]);
    let registrations = host.open_mock_nics().collect_report().registrations;
    let tested_devices = registrations.iter().filter(|mr| mr.is_gpu).map(|mr| mr.device.as_str());
    assert_eq!(Vec::from_iter(tested_devices), ["mlx5_0"]);
}

fn assert_dmabuf_flags(host: &Host, expected_flags: u64) {
    create_gpu_sysfs_entry(host);
    let pair = CommPair::open_comms(host);
    pair.sender.register_buffer(gpu::alloc_segments(1));
    let registrations = host.open_mock_nics().collect_report().registrations;
    let flags = registrations.iter().filter(|mr| mr.is_gpu).map(|mr| mr.dma_buf_flags);
    // One export for the self-test, and one for the buffer.
    assert_eq!(Vec::from_iter(flags), [Some(expected_flags); 2]);
}

/// As in NCCL, both ranks finish init before either reads the properties. `expected_devices` has
/// each device's name, and whether it offers GPUDirect with dma-buf.
fn assert_ranks_agree(
    host: &Host,
    gpu_index: usize,
    expected_devices: &[(&str, bool)],
) -> NetContext {
    host.peer().wait_at_barrier("sysfs is ready");
    gpu::init_cuda();
    gpu::select_device(gpu_index);
    let net = host.open_plugin(None).init().unwrap();
    host.peer().wait_at_barrier("initialized");
    let devices = net.get_all_properties().unwrap();
    for (device, (name, is_offered)) in std::iter::zip(&devices, expected_devices) {
        assert_eq!(device.name, *name);
        assert_eq!(device.offers_gpudirect(), *is_offered, "{name}");
        assert_eq!(device.ptr_support & NCCL_PTR_DMABUF != 0, *is_offered, "{name}");
    }
    host.peer().wait_at_barrier("checked");
    net
}
