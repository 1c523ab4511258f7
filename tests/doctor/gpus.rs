//! The driver, the fabric and multicast.

use rustnet_test::{Env, TestCase};

use crate::{create_case, create_finding_case, create_two_gpu_env, run_doctor, write_file};

pub fn list_cases() -> Vec<TestCase> {
    let create_failing_env = |call_name| create_two_gpu_env().set("MOCK_CUDA_FAIL", call_name);
    let create_fabric_env =
        |fabric_state| create_two_gpu_env().set("MOCK_NVML_FABRIC", fabric_state);
    let create_bind_error_env = || create_failing_env("cuMulticastBindMem=1");
    let create_context_required_env =
        || create_two_gpu_env().set("MOCK_CUDA_NVSWITCH", "needs-context=201");
    vec![
        create_case("healthy_gpus_pass", create_two_gpu_env(), |host| {
            let report = run_doctor(host, "gpus,multicast");
            report.assert_all_ok().assert_finding("GPU 1", "ok", "0000:20:00.0").assert_finding(
                "bind",
                "ok",
                "on 2 GPUs",
            );
        }),
        create_finding_case(
            "stopped_fabric_manager_fails",
            create_failing_env("cuInit=802"),
            "gpus",
            ["driver", "fail", "Fabric Manager"],
        ),
        create_finding_case(
            "driver_init_error_fails",
            create_failing_env("cuInit=999"),
            "gpus",
            ["driver", "fail", "999"],
        ),
        create_finding_case(
            "no_visible_gpu_warns",
            create_two_gpu_env().set("CUDA_VISIBLE_DEVICES", ""),
            "gpus",
            ["driver", "warn", "given a GPU"],
        ),
        create_case("missing_driver_fails_if_gpu_is_present", Env::default(), |host| {
            write_file(host, "sys/bus/pci/devices/0000:10:00.0/vendor", "0x10de\n");
            write_file(host, "sys/bus/pci/devices/0000:10:00.0/class", "0x068000\n");
            run_doctor(host, "gpus").assert_finding("driver", "warn", "PCI bus: 0");
            write_file(host, "sys/bus/pci/devices/0000:10:00.0/class", "0x030200\n");
            run_doctor(host, "gpus").assert_finding("driver", "fail", "--gpus all");
        }),
        create_finding_case(
            "failed_fabric_warns",
            create_fabric_env("3,999,170"),
            "gpus",
            ["GPU 0 fabric", "warn", "reset the GPUs"],
        ),
        create_finding_case(
            "unstarted_fabric_warns",
            create_fabric_env("1,0,0"),
            "gpus",
            ["GPU 0 fabric", "warn", "not begun"],
        ),
        create_finding_case(
            "degraded_fabric_warns",
            create_fabric_env("3,0,169"),
            "gpus",
            ["GPU 0 fabric", "warn", "degraded"],
        ),
        create_finding_case(
            "absent_fabric_passes",
            create_fabric_env(""),
            "gpus",
            ["GPU 0 fabric", "ok", "not on an NVSwitch"],
        ),
        create_finding_case(
            "small_bar1_warns",
            create_two_gpu_env().set("MOCK_NVML_BAR1", "256,220"),
            "gpus",
            ["GPU 0 BAR1", "warn", "220 MiB free of 256"],
        ),
        create_finding_case(
            "missing_nvml_is_unknown",
            create_two_gpu_env().without_library("libnvidia-ml.so.1"),
            "gpus",
            ["GPU 0 BAR1", "unknown", "libnvidia-ml"],
        ),
        create_finding_case(
            "multicast_bind_error_warns",
            create_bind_error_env(),
            "multicast",
            ["bind", "warn", "stop Fabric Manager"],
        ),
        create_finding_case(
            "multicast_bind_error_fails_if_nvls_is_forced",
            create_bind_error_env().set("NCCL_NVLS_ENABLE", 1),
            "multicast",
            ["bind", "fail", "Unset"],
        ),
        create_finding_case(
            "multicast_probe_creates_contexts_on_idle_gpus",
            create_context_required_env(),
            "multicast",
            ["bind", "ok", "bound"],
        ),
        create_finding_case(
            "multicast_probe_creates_no_context_on_busy_gpu",
            create_context_required_env().set("MOCK_NVML_BUSY", "0000:20:00.0"),
            "multicast",
            ["bind", "unknown", "201"],
        ),
    ]
}
