//! The command's output, exit code and deadline.

use std::time::{Duration, Instant};

use rustnet_test::{Env, TestCase};

use crate::{capture_report, create_case, create_command, create_two_gpu_env, run_doctor};

pub fn list_cases() -> Vec<TestCase> {
    vec![
        create_case("fail_on_sets_exit_code_threshold", create_two_gpu_env(), |host| {
            let is_failure = |variable, value, fail_on_level| {
                let mut command =
                    create_command(host, &format!("--only multicast --fail-on {fail_on_level}"));
                capture_report(command.env(variable, value)).has_failed
            };
            let check_levels = |fault| {
                ["fail", "warn", "unknown"]
                    .map(|fail_on_level| is_failure("MOCK_CUDA_FAIL", fault, fail_on_level))
            };
            assert_eq!(check_levels(""), [false, false, false]);
            assert_eq!(check_levels("cuMemCreate=2"), [false, false, true]);
            assert_eq!(check_levels("cuMulticastBindMem=1"), [false, true, true]);
        }),
        create_case(
            "expired_deadline_keeps_completed_findings",
            create_two_gpu_env()
                .set("MOCK_CUDA_FAIL", "cuDeviceGetName=hang,cuMulticastBindMem=hang"),
            |host| {
                let start_time = Instant::now();
                let report = run_doctor(host, "gpus,multicast,limits --deadline 5");
                assert!(
                    start_time.elapsed() < Duration::from_secs(10),
                    "the default deadline was used"
                );
                report.assert_finding("driver", "ok", "GPUs: 2").assert_finding(
                    "unfinished",
                    "unknown",
                    "timed out",
                );
                report.assert_finding("bind", "warn", "cuMulticastBindMem hung");
                assert!(
                    !report.has_failed
                        && report.findings.iter().any(|finding| finding.check_name == "memlock")
                );
            },
        ),
        create_case(
            "control_characters_are_escaped",
            Env::default().set("NCCL_RUSTNET_QUIET", "\x1b[2J"),
            |host| {
                let output_text = create_command(host, "--only settings").output().unwrap().stdout;
                let output_text = String::from_utf8(output_text).unwrap();
                assert!(
                    output_text.contains(r"NCCL_RUSTNET_QUIET=\u{1b}[2J")
                        && output_text.contains("fix: "),
                    "{output_text}"
                );
            },
        ),
        create_case("invalid_arguments_are_reported", Env::default(), |host| {
            for (arguments, expected_text) in [
                ("--deadline 0", "--deadline"),
                ("--only gpu0", "gpu0"),
                ("--fail-on ok", "--fail-on"),
            ] {
                let output = create_command(host, arguments).output().unwrap();
                assert_eq!(output.status.code(), Some(2));
                assert!(String::from_utf8_lossy(&output.stderr).contains(expected_text));
            }
        }),
        create_case("unreadable_state_is_unknown", Env::default(), |host| {
            let report = run_doctor(host, "gpus,multicast,peermem,acs,versions");
            assert!(
                report.findings.iter().all(|finding| finding.status == "unknown"),
                "{report:#?}"
            );
            assert_eq!((report.findings.len(), report.has_failed), (5, false));
        }),
    ]
}
