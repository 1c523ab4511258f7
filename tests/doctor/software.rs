//! Settings, and the libraries of a Python environment.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustnet_test::{Env, Host, TestCase, compile_c_library, compile_mock_nccl, get_artifact_path};

use crate::{
    capture_report, create_case, create_command, create_finding_case, create_symlink,
    get_sysroot_path, run_doctor, write_file,
};

const PACKAGED_NCCL: &str = "env/site/nvidia/nccl/lib/libnccl.so.2";

/// Creates a Python environment with a mock interpreter and a packaged NCCL of `nccl_version`.
fn create_python_env(host: &Host, nccl_version: [u32; 3]) {
    let prefix = get_sysroot_path(host, "env");
    write_file(
        host,
        "env/bin/python",
        format!("#!/bin/sh\necho {0}; echo {0}/site", prefix.display()),
    );
    fs::set_permissions(
        get_sysroot_path(host, "env/bin/python"),
        fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    compile_mock_nccl(&get_sysroot_path(host, PACKAGED_NCCL), nccl_version);
}

/// Returns an environment that selects the plugin, and adds the sysroot's `lib` to
/// `LD_LIBRARY_PATH`.
fn create_plugin_env() -> Env {
    Env::default()
        .set("NCCL_NET_PLUGIN", "librustnet.so")
        .set("LD_LIBRARY_PATH", "{scratch}/host0:{scratch}/root/lib")
}

fn expect_library_finding(
    name: &str,
    nccl_version: [u32; 3],
    net_plugin_value: &str,
    [check_name, status, expected_text]: [&'static str; 3],
) -> TestCase {
    create_case(name, create_plugin_env().set("NCCL_NET_PLUGIN", net_plugin_value), move |host| {
        create_python_env(host, nccl_version);
        run_doctor(host, "libraries").assert_finding(check_name, status, expected_text);
    })
}

fn list_library_cases() -> Vec<TestCase> {
    let absolute_path = get_artifact_path("librustnet.so").display().to_string();
    vec![
        expect_library_finding(
            "new_nccl_finds_the_plugin",
            [2, 30, 7],
            "librustnet.so",
            ["plugin", "ok", "would open"],
        ),
        expect_library_finding(
            "short_name_without_symlink_warns",
            [2, 30, 7],
            "rustnet",
            ["plugin", "warn", "libnccl-net-rustnet.so"],
        ),
        expect_library_finding(
            "nccl_2_27_3_rejects_path",
            [2, 27, 3],
            &absolute_path,
            ["plugin", "warn", "finds none"],
        ),
        expect_library_finding(
            "nccl_2_27_5_accepts_path",
            [2, 27, 5],
            &absolute_path,
            ["plugin", "ok", "would open"],
        ),
        expect_library_finding(
            "nccl_2_26_rejects_list",
            [2, 26, 2],
            "a,librustnet.so",
            ["plugin", "warn", "finds none"],
        ),
        expect_library_finding(
            "nccl_2_27_accepts_list",
            [2, 27, 5],
            "a,librustnet.so",
            ["plugin", "ok", "would open"],
        ),
        expect_library_finding(
            "nccl_2_28_warns_about_gin",
            [2, 28, 9],
            "librustnet.so",
            ["GIN", "warn", "CHECKS_ONLY"],
        ),
        expect_library_finding(
            "nccl_2_29_keeps_gin",
            [2, 29, 7],
            "librustnet.so",
            ["GIN", "ok", "keeps"],
        ),
        create_case("nccl_2_20_needs_library_alias", create_plugin_env(), |host| {
            create_python_env(host, [2, 20, 5]);
            run_doctor(host, "libraries").assert_finding(
                "plugin",
                "warn",
                "as libnccl-net-librustnet.so.so",
            );
            create_symlink(
                host,
                "lib/libnccl-net-librustnet.so.so",
                get_artifact_path("librustnet.so"),
            );
            run_doctor(host, "libraries").assert_all_ok().assert_finding("nccl", "ok", "2.20.5");
        }),
        create_case("vendor_plugin_is_shadowed", create_plugin_env(), |host| {
            create_python_env(host, [2, 30, 7]);
            let source_code = "int ncclNetPlugin_v9 = 1, ncclCollNetPlugin_v9 = 1;";
            compile_c_library(&get_sysroot_path(host, "lib/libnccl-net.so"), source_code, &[]);
            run_doctor(host, "libraries").assert_finding(
                "vendor plugin",
                "warn",
                "(network, SHARP)",
            );
            let mut vendor_first_command = create_command(host, "--only libraries");
            vendor_first_command.env("NCCL_NET_PLUGIN", "libnccl-net.so,librustnet.so");
            capture_report(&mut vendor_first_command).assert_finding(
                "plugin",
                "warn",
                "not rustnet",
            );
        }),
        create_case("pytorch_rpath_selects_nccl", create_plugin_env(), |host| {
            create_python_env(host, [2, 27, 5]);
            compile_mock_nccl(&get_sysroot_path(host, "lib/libnccl.so.2"), [2, 21, 5]);
            let (torch_path, nccl_path) = (
                get_sysroot_path(host, "env/site/torch/lib/libtorch_cuda.so"),
                get_sysroot_path(host, PACKAGED_NCCL),
            );
            // The loader searches RPATH before LD_LIBRARY_PATH, and RUNPATH after it.
            for (dtags_mode, version) in [("disable", "2.27.5"), ("enable", "2.21.5")] {
                let rpath_flag =
                    format!("-Wl,--{dtags_mode}-new-dtags,-rpath,$ORIGIN/../../nvidia/nccl/lib");
                compile_c_library(&torch_path, "", &[nccl_path.to_str().unwrap(), &rpath_flag]);
                run_doctor(host, "libraries").assert_finding("nccl", "ok", version);
            }
            compile_c_library(&torch_path, "", &[]);
            run_doctor(host, "libraries").assert_finding("nccl", "unknown", "built in");
        }),
        create_case("conflicting_versions_warn", create_plugin_env(), |host| {
            create_python_env(host, [2, 27, 5]);
            for package in [
                "nvidia_cudnn_cu12-9.1.0.70",
                "nvidia_cudnn_frontend-1.5.0",
                "nvidia_nccl_cu12-2.27.5",
                "nvidia_cuda_runtime_cu12-12.4.127",
            ] {
                write_file(host, format!("env/site/{package}.dist-info/METADATA"), "");
            }
            write_file(host, "lib/libcudart.so.12.4.99", "");
            write_file(host, "lib/libcudnn.so.9", "");
            run_doctor(host, "versions").assert_all_ok().assert_finding("cuDNN", "ok", "9.1.0.70");
            write_file(host, "env/conda-meta/cudnn-8.9.7.29-h092f7fd_3.json", "{}");
            write_file(host, "env/lib/libcudart.so.11.8.89", "");
            compile_mock_nccl(&get_sysroot_path(host, "lib/libnccl.so.2"), [2, 21, 5]);
            let report = run_doctor(host, "versions");
            report
                .assert_finding("cuDNN", "warn", "8.9.7.29")
                .assert_finding("NCCL", "warn", "2.21.5");
            report.assert_finding("CUDA runtime", "warn", "11.8.89");
        }),
    ]
}

fn list_setting_cases() -> Vec<TestCase> {
    let create_env_with_variable = |name, value: &str| create_plugin_env().set(name, value);
    let create_forced_network_env = || create_env_with_variable("NCCL_NET", "rustnet");
    vec![
        create_case(
            "misspelled_settings_warn",
            create_env_with_variable("NCCL_CROSS_NIC", "Ring").set("NCCL_VERSION", 2),
            |host| {
                run_doctor(host, "settings").assert_finding(
                    "NCCL_CROSS_NIC",
                    "unknown",
                    "no libnccl",
                );
                create_python_env(host, [2, 30, 7]);
                run_doctor(host, "settings").assert_all_ok();
                write_file(
                    host,
                    "etc/nccl.conf",
                    "# NCCL_X=1\nNCCL_ALOG=Ring\nNCCL_RUSTNET_QUITE=1\n",
                );
                let report = run_doctor(host, "settings");
                report.assert_finding("NCCL_ALOG", "warn", "mean NCCL_ALGO.");
                report.assert_finding("NCCL_RUSTNET_QUITE", "warn", "mean NCCL_RUSTNET_QUIET.");
            },
        ),
        create_finding_case(
            "unset_net_plugin_warns",
            Env::default(),
            "settings",
            ["NCCL_NET_PLUGIN", "warn", "not set"],
        ),
        create_finding_case(
            "other_nccl_net_warns",
            create_env_with_variable("NCCL_NET", "IB"),
            "settings",
            ["NCCL_NET", "warn", "another network"],
        ),
        create_finding_case(
            "disabled_rdma_warns",
            create_env_with_variable("NCCL_IB_DISABLE", "1"),
            "settings",
            ["NCCL_IB_DISABLE", "warn", "TCP"],
        ),
        create_finding_case(
            "disabled_gpudirect_warns",
            create_env_with_variable("NCCL_NET_GDR_LEVEL", "NVL"),
            "settings",
            ["NCCL_NET_GDR_LEVEL", "warn", "off"],
        ),
        create_finding_case(
            "malformed_value_warns",
            create_env_with_variable("NCCL_IB_TC", "high"),
            "settings",
            ["value", "warn", "NCCL_IB_TC=high"],
        ),
        create_finding_case(
            "malformed_value_fails_with_forced_network",
            create_forced_network_env().set("NCCL_RUSTNET_PEER_TIMEOUT", "30s"),
            "settings",
            ["value", "fail", "NCCL_RUSTNET_PEER_TIMEOUT"],
        ),
        create_finding_case(
            "tolerated_value_only_warns",
            create_forced_network_env().set("NCCL_BUFFSIZE", "4M"),
            "settings",
            ["value", "warn", "NCCL_BUFFSIZE=4M is not an integer, so it is read as 4"],
        ),
        create_finding_case(
            "checks_only_fails_with_forced_network",
            create_forced_network_env().set("NCCL_RUSTNET_CHECKS_ONLY", 1),
            "settings",
            ["NCCL_NET", "fail", "NCCL_RUSTNET_CHECKS_ONLY disables"],
        ),
    ]
}

pub fn list_cases() -> Vec<TestCase> {
    list_library_cases().into_iter().chain(list_setting_cases()).collect()
}
