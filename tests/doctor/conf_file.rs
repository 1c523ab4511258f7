//! Each subcommand reads NCCL's configuration files as a job does.

use std::fs;
use std::process::Command;

use rustnet_test::{Env, Host, TestCase, assert_contains, get_artifact_path};

pub fn list_cases() -> Vec<TestCase> {
    let create_case = |name: &str, body: fn(&Host)| {
        TestCase::new(format!("conf_file::{name}")).with_host(Env::default(), body)
    };
    vec![
        create_case("run_applies_file_without_exporting_it", check_run),
        create_case("bench_applies_file", check_bench),
        create_case("top_applies_file", check_top),
        create_case("precedence_and_syntax_match_nccl", check_precedence),
        create_case("doctor_reports_lines_that_nccl_ignores", check_ignored_lines),
    ]
}

/// Returns the `rustnet` command, with `contents` in `~/.nccl.conf`.
fn build_command(host: &Host, contents: impl AsRef<[u8]>, arguments: &str) -> Command {
    fs::write(host.scratch_dir().join(".nccl.conf"), contents).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command.env("HOME", host.scratch_dir()).args(arguments.split(' '));
    command
}

fn capture_output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()
}

fn check_run(host: &Host) {
    let get_job_environment = |contents| {
        let mut command = build_command(host, contents, "run --library");
        capture_output(command.arg(get_artifact_path("librustnet.so")).arg("env"))
    };
    assert_contains(get_job_environment(""), &["NCCL_NET=rustnet\n"]);
    let plugin_list_contents =
        "NCCL_RUSTNET_CHECKS_ONLY=1\nNCCL_NET_PLUGIN=librustnet.so,libnccl-net.so\n";
    assert_contains(
        get_job_environment(plugin_list_contents),
        &["=librustnet.so,libnccl-net.so\n"],
    );
    let environment = get_job_environment("NCCL_RUSTNET_CHECKS_ONLY=1\nNCCL_IB_HCA=mlx5_3\n");
    assert_contains(&environment, &["NCCL_NET_PLUGIN=librustnet.so\n"]);
    for name in ["NCCL_NET=", "NCCL_RUSTNET_CHECKS_ONLY=", "NCCL_IB_HCA="] {
        assert!(!environment.lines().any(|line| line.starts_with(name)), "{name} is exported");
    }
}

fn check_bench(host: &Host) {
    let arguments = "bench --seconds 0 --sizes 8 --library";
    let mut command = build_command(host, "NCCL_RUSTNET_REQUIRE_RDMA=1\n", arguments);
    command.arg(get_artifact_path("librustnet.so"));
    assert!(!command.output().unwrap().status.success());
    assert_contains(capture_output(&mut command), &["NCCL_RUSTNET_REQUIRE_RDMA"]);
    assert!(command.env("NCCL_RUSTNET_REQUIRE_RDMA", "0").output().unwrap().status.success());
}

fn check_top(host: &Host) {
    host.open_plugin(None).init().unwrap();
    let contents = format!("NCCL_RUSTNET_STATS_DIR={}/stats\n", host.scratch_dir().display());
    let mut command = build_command(host, contents, "top --json");
    command.env_remove("NCCL_RUSTNET_STATS_DIR");
    rustnet_test::wait_until("top to list this process", || {
        let pid_field = format!("\"pid\":{}", std::process::id());
        capture_output(&mut command).replace(' ', "").contains(&pid_field).then_some(())
    });
}

/// `doctor` quotes an invalid value, which shows the assignment that took effect.
fn check_precedence(host: &Host) {
    let (system_conf_path, other_conf_path) =
        (host.scratch_dir().join("etc/nccl.conf"), host.scratch_dir().join("x"));
    fs::create_dir(host.scratch_dir().join("etc")).unwrap();
    fs::write(system_conf_path, "NCCL_RUSTNET_QUIET=system").unwrap();
    fs::write(&other_conf_path, "NCCL_RUSTNET_QUIET=other\n").unwrap();
    let other_conf_path = other_conf_path.to_str().unwrap();
    let assert_value =
        |contents: &[u8], variables: &[(&str, &str)], expected_value: Option<&str>| {
            let mut command = build_command(host, contents, "doctor --only settings --sysroot");
            let output =
                capture_output(command.arg(host.scratch_dir()).envs(variables.iter().copied()));
            let reported_value = output.split_once("value: NCCL_RUSTNET_QUIET=");
            let reported_value =
                reported_value.and_then(|(_, suffix)| Some(suffix.split_once(" is ")?.0));
            assert_eq!(reported_value, expected_value, "{output}");
        };
    let user_contents = b"NCCL_RUSTNET_QUIET=user\nNCCL_RUSTNET_QUIET=second\n";
    assert_value(b"", &[], Some("system"));
    assert_value(user_contents, &[], Some("user"));
    assert_value(user_contents, &[("NCCL_RUSTNET_QUIET", "")], None);
    assert_value(user_contents, &[("NCCL_CONF_FILE", other_conf_path)], Some("other"));
    assert_value(user_contents, &[("NCCL_CONF_FILE", "/nonexistent")], Some("system"));
    assert_value(user_contents, &[("NCCL_CONF_FILE", "")], Some("user"));
    assert_value(b"# Latin-1: \xe9\r\nNCCL_RUSTNET_QUIET=a=b # c\r\n", &[], Some("a=b # c"));
    assert_value(b"#NCCL_RUSTNET_QUIET=a\nexport NCCL_RUSTNET_QUIET=b\n=c\n", &[], Some("system"));
    let long_line = format!("NCCL_RUSTNET_QUIET={}", "x".repeat(2000));
    assert_value(long_line.as_bytes(), &[], Some(&"x".repeat(1023)));
}

fn check_ignored_lines(host: &Host) {
    let contents =
        "\u{feff}NCCL_IB_TC=1\n\n  # comment\nexport NCCL_IB_SL=1\nNCCL_IB_TIMEOUT = 2\n#\rA=1";
    let output = capture_output(&mut build_command(host, contents, "doctor --only settings"));
    assert_contains(
        &output,
        &[".nccl.conf:1: ", ".nccl.conf:4: ", ".nccl.conf:5: ", ".nccl.conf:6: "],
    );
    assert_eq!(output.matches("NCCL ignores").count(), 4, "{output}");
}
