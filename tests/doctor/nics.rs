//! RDMA ports, and GPUDirect through them.

use mock_verbs::{Device, DmaBuf, GpuFault};
use rustnet_test::{Env, TestCase};

use crate::{create_case, create_finding_case, create_two_gpu_env, run_doctor, write_file};

/// Adds two RoCE HCAs to `env`, and applies `modify_hca` to the second.
fn add_roce_hcas(env: Env, modify_hca: impl FnOnce(&mut Device)) -> Env {
    let mut second_hca = Device::new_roce("mlx5_1", 1, "198.18.1.1");
    modify_hca(&mut second_hca);
    env.with_nics([Device::new_roce("mlx5_0", 0, "198.18.0.1"), second_hca])
}

pub fn list_cases() -> Vec<TestCase> {
    let create_healthy_env = || add_roce_hcas(Env::default(), |_| {});
    let expect_port_warning = |name, modify_hca: fn(&mut Device), expected_text| {
        create_finding_case(
            name,
            add_roce_hcas(Env::default(), modify_hca),
            "nics",
            ["mlx5_1", "warn", expected_text],
        )
    };
    let create_port_down_env =
        || add_roce_hcas(Env::default(), |nic| nic.ports[0].is_active = false);
    let expect_gpudirect_warning = |name, modify_hca: fn(&mut Device), expected_text| {
        create_case(name, add_roce_hcas(create_two_gpu_env(), modify_hca), move |host| {
            let report = run_doctor(host, "gpudirect");
            report.assert_finding("GPU 1 and mlx5_0", "ok", "self-test passed").assert_finding(
                "GPU 1 and mlx5_1",
                "warn",
                expected_text,
            );
        })
    };
    let create_gpu_env =
        |name, value: &str| add_roce_hcas(create_two_gpu_env().set(name, value), |_| {});
    vec![
        create_case("healthy_ports_pass", create_healthy_env(), |host| {
            let report = run_doctor(host, "nics --expect-nics 2");
            report.assert_all_ok().assert_finding("mlx5_1", "ok", "MTU 4096, GID 3 198.18.1.1 v2");
        }),
        create_case("too_few_ports_fail_expect_nics", create_port_down_env(), |host| {
            assert!(
                !run_doctor(host, "nics")
                    .assert_finding("mlx5_1:1", "warn", "not active")
                    .has_failed
            );
            assert!(
                run_doctor(host, "limits --expect-nics 2")
                    .assert_finding("count", "fail", "1 usable")
                    .has_failed
            );
        }),
        create_finding_case(
            "excluded_inactive_port_passes",
            create_port_down_env().set("NCCL_IB_HCA", "^mlx5_1"),
            "nics",
            ["mlx5_1:1", "ok", "excluded"],
        ),
        expect_port_warning("small_mtu_warns", |nic| nic.ports[0].mtu = 1024, "MTU 1024"),
        expect_port_warning(
            "only_link_local_gids_warn",
            |nic| nic.ports[0].gids.retain(|index, _| *index < 2),
            "router",
        ),
        expect_port_warning(
            "missing_device_node_warns",
            |nic| nic.open_errno = Some(libc::ENOENT),
            "--device /dev/infiniband",
        ),
        expect_port_warning(
            "denied_device_node_warns",
            |nic| nic.open_errno = Some(libc::EPERM),
            "denied",
        ),
        create_finding_case(
            "ipv4_link_local_gid_warns",
            Env::default().with_nics([Device::new_roce("mlx5_0", 0, "169.254.0.1")]),
            "nics",
            ["mlx5_0", "warn", "does not cross a router"],
        ),
        create_finding_case(
            "unmatched_hca_entry_warns",
            create_healthy_env().set("NCCL_IB_HCA", "mlx5_0,mlx4_1"),
            "nics",
            ["NCCL_IB_HCA", "warn", "NCCL_IB_HCA=mlx5_0"],
        ),
        create_finding_case(
            "empty_gid_index_warns",
            create_healthy_env().set("NCCL_IB_GID_INDEX", 9),
            "nics",
            ["mlx5_0", "warn", "NCCL_IB_GID_INDEX"],
        ),
        create_finding_case(
            "unmatched_address_range_warns",
            create_healthy_env().set("NCCL_IB_ADDR_RANGE", "192.0.2.0/24"),
            "nics",
            ["mlx5_0", "warn", "NCCL_IB_ADDR_RANGE=192.0.2.0/24 matches no GID"],
        ),
        create_case("hca_without_libibverbs_warns", Env::default(), |host| {
            write_file(host, "sys/class/net/lo/mtu", "65536");
            run_doctor(host, "nics").assert_finding("RDMA", "ok", "TCP");
            write_file(host, "sys/class/infiniband/mlx5_0/node_type", "1: CA");
            run_doctor(host, "nics").assert_finding("RDMA", "warn", "mlx5_0").assert_finding(
                "RDMA",
                "warn",
                "Install libibverbs1",
            );
        }),
        create_finding_case(
            "missing_required_rdma_fails",
            Env::default().set("NCCL_RUSTNET_REQUIRE_RDMA", 1),
            "nics",
            ["RDMA", "fail", "REQUIRE_RDMA"],
        ),
        expect_gpudirect_warning(
            "gpudirect_data_mismatch_warns",
            |nic| nic.gpu_fault = Some(GpuFault::DataCorruption),
            "ACS",
        ),
        expect_gpudirect_warning(
            "gpudirect_without_kernel_module_warns",
            |nic| (nic.dma_buf, nic.has_peer_memory) = (DmaBuf::Unsupported, false),
            "modprobe",
        ),
        create_finding_case(
            "geforce_uses_host_memory",
            create_gpu_env("MOCK_CUDA_UNSUPPORTED", "110,116,124"),
            "gpudirect",
            ["GPU 0", "ok", "GPUDirect no, dma-buf no"],
        ),
        create_finding_case(
            "busy_gpu_is_skipped",
            create_gpu_env("MOCK_NVML_BUSY", "0000:20:00.0"),
            "gpudirect",
            ["GPU 1", "unknown", "disturb"],
        ),
    ]
}
