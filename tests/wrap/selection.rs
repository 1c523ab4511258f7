//! When `auto` wraps. The startup line and `rustnet doctor` must give the same decision and reason.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use rustnet_host::log;
use rustnet_test::{Env, Host, TestCase, assert_contains, compile_stub_plugin, get_artifact_path};

use crate::{LATEST_ABI_VERSION, get_library_path, make_case};

const DEFAULT_PLUGIN_NAME: &str = "libnccl-net.so";

/// What a host has besides its variables.
#[derive(Clone, Copy)]
enum Feature {
    /// A stub with this file name, and with no CollNet.
    Plugin(&'static str),
    SharpPlugin,
    /// A default plugin with the network name of aws-ofi-nccl.
    LibfabricPlugin,
    InfiniBand,
    RustnetAsDefault,
    /// An EFA NIC in sysfs.
    Efa,
    Slingshot,
    /// The NICs' nodes in `/dev`.
    DeviceNodes,
}
use Feature::*;

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str,
                     variables: &[(&str, &str)],
                     features: &'static [Feature],
                     wrapped_file_name,
                     expected_reason| {
        let env = Env::default().set("SYSFS_PATH", "{scratch}/sys");
        let env = variables.iter().fold(env, |env, (name, value)| env.set(name, value));
        make_case(&format!("selection::{name}"), env, move |host| {
            features.iter().for_each(|feature| create_feature(host, *feature));
            assert_decision(host, wrapped_file_name, expected_reason);
        })
    };
    const DEFAULT_PLUGIN: Feature = Plugin(DEFAULT_PLUGIN_NAME);
    let (default_file_name, collnet_variable) =
        (Some(DEFAULT_PLUGIN_NAME), ("NCCL_COLLNET_ENABLE", "1"));
    vec![
        make_case(
            "efa_is_wrapped",
            &[],
            &[Efa, DeviceNodes, LibfabricPlugin],
            default_file_name,
            "the EFA NIC rdmap0",
        ),
        make_case(
            "efa_does_not_wrap_hpcx",
            &[],
            &[Efa, DeviceNodes, SharpPlugin],
            None,
            "rdmap0, but no plugin",
        ),
        make_case(
            "efa_does_not_hide_a_network_name",
            &[("NCCL_NET", "StubAfterInit")],
            &[Efa, DeviceNodes, DEFAULT_PLUGIN],
            default_file_name,
            "names a vendor's network",
        ),
        make_case(
            "sharp_without_rdma_is_not_wrapped",
            &[collnet_variable],
            &[SharpPlugin, DeviceNodes],
            None,
            "no NIC or setting",
        ),
        make_case(
            "sharp_with_ib_disabled_is_not_wrapped",
            &[collnet_variable, ("NCCL_IB_DISABLE", "1")],
            &[SharpPlugin, InfiniBand, DeviceNodes],
            None,
            "no NIC or setting",
        ),
        make_case(
            "efa_prefers_the_ofi_plugin",
            &[],
            &[Efa, DeviceNodes, DEFAULT_PLUGIN, Plugin("libnccl-net-ofi.so")],
            Some("libnccl-net-ofi.so"),
            "EFA",
        ),
        make_case(
            "efa_of_another_container_is_ignored",
            &[],
            &[Efa, DEFAULT_PLUGIN],
            None,
            "no NIC or setting",
        ),
        make_case(
            "efa_without_a_plugin_is_reported",
            &[],
            &[Efa, DeviceNodes, RustnetAsDefault],
            None,
            "rdmap0, but no plugin",
        ),
        make_case(
            "slingshot_is_wrapped",
            &[],
            &[Slingshot, DeviceNodes, LibfabricPlugin],
            default_file_name,
            "Slingshot NIC cxi0",
        ),
        make_case(
            "requested_sharp_is_wrapped",
            &[collnet_variable],
            &[SharpPlugin, InfiniBand, DeviceNodes],
            default_file_name,
            "asks for SHARP",
        ),
        make_case(
            "unrequested_sharp_is_not_wrapped",
            &[],
            &[SharpPlugin, InfiniBand, DeviceNodes],
            None,
            "no NIC or setting",
        ),
        make_case(
            "plugin_without_sharp_is_not_wrapped",
            &[collnet_variable],
            &[DEFAULT_PLUGIN, InfiniBand, DeviceNodes],
            None,
            "SHARP, but no plugin",
        ),
        make_case(
            "none_disables_wrapping",
            &[collnet_variable, ("NCCL_RUSTNET_WRAP", "None")],
            &[SharpPlugin],
            None,
            "NCCL_RUSTNET_WRAP=none",
        ),
        // gIB's settings have NCCL_NET=gIB.
        make_case(
            "vendors_network_name_is_wrapped",
            &[("NCCL_NET", "StubAfterInit"), ("NCCL_RUSTNET_WRAP", "auto")],
            &[DEFAULT_PLUGIN],
            default_file_name,
            "names a vendor's network",
        ),
        make_case(
            "tcpx_is_wrapped",
            &[("NCCL_GPUDIRECTTCPX_SOCKET_IFNAME", "lo")],
            &[DEFAULT_PLUGIN],
            default_file_name,
            "TCPX_SOCKET_IFNAME configures",
        ),
        make_case(
            "listed_plugin_is_preferred",
            &[("NCCL_FASTRAK_IFNAME", "lo"), ("NCCL_NET_PLUGIN", "librustnet.so,listed")],
            &[DEFAULT_PLUGIN, Plugin("libnccl-net-listed.so")],
            Some("libnccl-net-listed.so"),
            "FASTRAK",
        ),
        make_case(
            "path_is_wrapped",
            &[("NCCL_RUSTNET_WRAP", "{scratch}/host0/vendor.so")],
            &[Plugin("vendor.so")],
            Some("vendor.so"),
            "NCCL_RUSTNET_WRAP=/",
        ),
        crate::make_case(
            "selection::checks_only_loads_nothing",
            crate::make_wrapping_env().set("NCCL_RUSTNET_CHECKS_ONLY", 1),
            |host| {
                assert!(host.open_plugin(None).init().is_err());
                assert_eq!(log::find_records("checks only").len(), 1);
            },
        ),
        crate::make_case(
            "selection::doctor_fails_for_a_missing_library",
            crate::make_wrapping_env(),
            |_| {
                let finding = find_doctor_finding();
                assert_eq!(finding["status"], "fail");
                assert_contains(finding.to_string(), &[crate::STUB_FILE_NAME]);
            },
        ),
        crate::make_case(
            "selection::run_follows_the_decision",
            Env::default().set("SYSFS_PATH", "{scratch}/sys"),
            check_run_variables,
        ),
    ]
}

fn check_run_variables(host: &Host) {
    let get_job_variables = |variables: &[(&str, &str)]| {
        let mut command = make_rustnet_command(&["run", "--library"]);
        command.arg(get_artifact_path("librustnet.so")).args(["--", "env"]);
        command.env("NCCL_RUSTNET_PROFILER_EVENTS", "network");
        let output_text = read_stdout(command.envs(variables.iter().copied()));
        ["NCCL_NET=", "NCCL_RUSTNET_WRAP=", "NCCL_PROFILER_PLUGIN="].map(|prefix| {
            output_text.lines().find_map(|line| line.strip_prefix(prefix)).unwrap_or("").to_owned()
        })
    };
    let network_variable = ("NCCL_NET", "gIB");
    assert_eq!(get_job_variables(&[network_variable]), ["rustnet", "", "librustnet.so"]);

    create_feature(host, Plugin(DEFAULT_PLUGIN_NAME));
    assert_eq!(get_job_variables(&[network_variable]), ["gIB", "", ""]);
    assert_eq!(
        get_job_variables(&[network_variable, ("NCCL_RUSTNET_WRAP", "none")]),
        ["rustnet", "none", "librustnet.so"]
    );

    create_feature(host, Plugin("vendor.so"));
    let vendor_path = get_library_path(host, "vendor.so");
    let vendor_path = vendor_path.to_str().unwrap();
    assert_eq!(
        get_job_variables(&[network_variable, ("NCCL_NET_PLUGIN", vendor_path)]),
        ["gIB", vendor_path, ""]
    );

    let checks_only_variable = ("NCCL_RUSTNET_CHECKS_ONLY", "1");
    assert_eq!(get_job_variables(&[checks_only_variable])[2], "librustnet.so");
    assert_eq!(
        get_job_variables(&[checks_only_variable, ("NCCL_NET_PLUGIN", "librustnet.so,vendor.so")])
            [2],
        ""
    );
}

fn create_feature(host: &Host, feature: Feature) {
    let create_directory = |name: &str| {
        let path = host.scratch_dir().join(name);
        fs::create_dir_all(&path).map(|()| path).unwrap()
    };
    let build_stub = |name, arguments| {
        compile_stub_plugin(&get_library_path(host, name), LATEST_ABI_VERSION, arguments)
    };
    match feature {
        Plugin(name) => build_stub(name, &[]),
        SharpPlugin => build_stub(DEFAULT_PLUGIN_NAME, &["-DHAS_OTHER_TABLES"]),
        LibfabricPlugin => build_stub(
            DEFAULT_PLUGIN_NAME,
            &[r#"-DON_INIT=setenv("STUB_NETWORK", "Libfabric", 1)"#],
        ),
        InfiniBand => _ = create_directory("sys/class/infiniband/mlx5_0"),
        RustnetAsDefault => {
            symlink(get_artifact_path("librustnet.so"), get_library_path(host, DEFAULT_PLUGIN_NAME))
                .unwrap()
        }
        Efa => {
            let device_directory = create_directory("sys/class/infiniband/rdmap0/device");
            symlink("../../../bus/pci/drivers/efa", device_directory.join("driver")).unwrap();
        }
        Slingshot => _ = create_directory("sys/class/cxi/cxi0"),
        DeviceNodes => _ = ["dev/infiniband", "dev/cxi0"].map(create_directory),
    }
}

fn make_rustnet_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    let scratch_directory = std::env::var("NCCL_RUSTNET_STATS_DIR").unwrap();
    command.args(arguments).env("XDG_CACHE_HOME", scratch_directory);
    command
}

fn read_stdout(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

fn find_doctor_finding() -> serde_json::Value {
    let report_text = read_stdout(&mut make_rustnet_command(&[
        "doctor",
        "--json",
        "--only",
        "libraries",
        "--python",
        "/bin/false",
    ]));
    let report: serde_json::Value = serde_json::from_str(&report_text).unwrap();
    let mut findings = report["findings"].as_array().unwrap().iter();
    findings.find(|finding| finding["check"] == "vendor plugin").unwrap().clone()
}

fn assert_decision(host: &Host, wrapped_file_name: Option<&str>, expected_reason: &str) {
    let net = host.open_plugin(None).init().unwrap();
    assert_eq!(net.get_properties(0).unwrap().name, wrapped_file_name.map_or("lo", |_| "stub0"));
    let startup_line = log::find_records("version ").pop().unwrap().text;
    for text in [startup_line, find_doctor_finding()["evidence"].as_str().unwrap().into()] {
        assert_contains(&text, &[expected_reason]);
        match wrapped_file_name {
            Some(file_name) => assert_contains(
                &text,
                &[&format!("wrapping {}", get_library_path(host, file_name).display())],
            ),
            None => assert!(!text.contains("wrapping "), "{text}"),
        }
    }
}
