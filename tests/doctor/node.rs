//! Kernel modules, PCIe and limits.

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use rustnet_test::{Env, Host, TestCase};

use crate::{create_case, create_symlink, run_doctor, write_file};

const SWITCH_PATH: &str = "sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0";
const GPU_PORT: &str = "0000:02:00.0";
const NIC_PORT: &str = "0000:02:01.0";
const OTHER_PORT: &str = "0000:02:02.0";

/// Writes the config space of a switch port whose second extended capability is ACS, with
/// `acs_control` as its control register.
fn write_port_config(host: &Host, address: &str, acs_control: u8) {
    let mut config = [0; 4096];
    config[0x100..0x104].copy_from_slice(&0x1481_0001_u32.to_le_bytes());
    config[0x148..0x150].copy_from_slice(&[0x0d, 0, 1, 0, 0x5f, 0, acs_control, 0]);
    write_file(host, format!("{SWITCH_PATH}/{address}/config"), config);
}

/// Creates a GPU and a NIC on one switch. Only the switch's third port has ACS redirection enabled.
fn create_gpu_and_nic(host: &Host) {
    let gpu = format!("{SWITCH_PATH}/{GPU_PORT}/0000:03:00.0");
    write_file(host, format!("{gpu}/vendor"), "0x10de\n");
    write_file(host, format!("{gpu}/class"), "0x030200\n");
    create_symlink(host, "sys/bus/pci/devices/0000:03:00.0", gpu);
    let nic = format!("{SWITCH_PATH}/{NIC_PORT}/0000:04:00.0");
    write_file(host, format!("{nic}/vendor"), "0x15b3\n");
    create_symlink(host, "sys/class/infiniband/mlx5_0/device", nic);
    for (address, acs_control) in [(GPU_PORT, 0), (NIC_PORT, 0x01), (OTHER_PORT, 0x1d)] {
        write_port_config(host, address, acs_control);
    }
}

fn lower_limit(resource: Resource, limit_value: u64) {
    setrlimit(resource, Rlimit { current: Some(limit_value), maximum: Some(limit_value) }).unwrap();
}

pub fn list_cases() -> Vec<TestCase> {
    vec![
        create_case("peermem_warns_without_persistent_api", Env::default(), |host| {
            write_file(host, "sys/module/nvidia/version", "550.90.07\n");
            run_doctor(host, "peermem").assert_finding("module", "ok", "not loaded");
            write_file(host, "sys/module/nvidia_peermem/version", "550.90.07\n");
            run_doctor(host, "peermem").assert_finding("module", "warn", "550.90.07");
            let parameter_path = "sys/module/nvidia_peermem/parameters/persistent_api_support";
            write_file(host, parameter_path, "0\n");
            run_doctor(host, "peermem").assert_finding("module", "warn", "invalid context");
            write_file(host, parameter_path, "1\n");
            run_doctor(host, "peermem").assert_all_ok();
        }),
        create_case("acs_warns_only_on_gpu_to_nic_path", Env::default(), |host| {
            create_gpu_and_nic(host);
            run_doctor(host, "acs").assert_all_ok().assert_finding("bridges", "ok", "2 between");
            write_port_config(host, NIC_PORT, 0x1d);
            run_doctor(host, "acs").assert_finding(NIC_PORT, "warn", "setpci -s 0000:02:01.0");
        }),
        create_case("acs_in_virtual_machine_advises_no_setpci", Env::default(), |host| {
            create_gpu_and_nic(host);
            write_port_config(host, GPU_PORT, 0x1d);
            write_file(host, "proc/cpuinfo", "flags : fpu hypervisor lahf_lm\n");
            let report = run_doctor(host, "acs");
            assert!(
                !format!("{:?}", report.assert_finding(GPU_PORT, "warn", "leave it on"))
                    .contains("setpci")
            );
        }),
        create_case("unreadable_acs_is_unknown", Env::default(), |host| {
            create_gpu_and_nic(host);
            write_file(host, format!("{SWITCH_PATH}/{GPU_PORT}/config"), [0; 64]);
            write_file(
                host,
                format!("{SWITCH_PATH}/{NIC_PORT}/config"),
                0x1001_0001_u32.to_le_bytes().repeat(1024),
            );
            run_doctor(host, "acs")
                .assert_finding(GPU_PORT, "unknown", "root")
                .assert_finding(NIC_PORT, "unknown", "root");
        }),
        create_case("low_memlock_warns_only_with_rdma", Env::default(), |host| {
            // This fails without root, which then lacks `CAP_IPC_LOCK` anyway.
            let _ = remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK);
            lower_limit(Resource::Memlock, 64 << 10);
            write_file(host, "sys/class/net/lo/mtu", "65536");
            run_doctor(host, "limits").assert_finding("memlock", "ok", "only RDMA");
            write_file(host, "sys/class/infiniband/mlx5_0/node_type", "1: CA");
            run_doctor(host, "limits")
                .assert_finding("memlock", "warn", "64 KiB")
                .assert_finding("memlock", "warn", "--ulimit");
        }),
        create_case("low_open_file_limit_warns", Env::default(), |host| {
            if rustix::process::getrlimit(Resource::Nofile).maximum >= Some(8192) {
                run_doctor(host, "limits").assert_finding("open files", "ok", "");
            }
            lower_limit(Resource::Nofile, 1024);
            run_doctor(host, "limits").assert_finding("open files", "warn", "1024");
        }),
    ]
}
