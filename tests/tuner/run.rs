//! `rustnet run`.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustnet_test::{Env, Host, TestCase, compile_c_library, get_artifact_path};

use crate::profile_files::{BASIC_PROFILE, BASIC_PROFILE_DIGEST};
use crate::{create_command, run_command};

pub fn list_cases() -> Vec<TestCase> {
    let make_env = || Env::default().set("XDG_CACHE_HOME", "{scratch}");
    let create_case = |name, body: fn(&Host)| TestCase::new(name).with_host(make_env(), body);
    vec![
        create_case("run_sets_nccl_variables", check_variables),
        create_case("run_print_docker_writes_env_instructions", check_dockerfile_output),
        create_case("run_keeps_the_plugin_list_in_nccl_conf", check_plugin_list),
        create_case("run_names_the_profiler_unless_the_user_has_one", check_profiler_variable),
        create_case("run_rejects_invalid_arguments", check_invalid_arguments),
    ]
}

fn check_variables(host: &Host) {
    fs::write(host.scratch_dir().join("it's.csv"), BASIC_PROFILE).unwrap();
    let (_, direct_output) =
        run_command(create_command(host, "run").env("NCCL_NET", "IB"), "--profile it's.csv -- env");
    let (_, script) = run_command(&mut create_command(host, "run"), "--profile it's.csv --print");
    let (_, evaluated_output) = run_command(Command::new("sh").arg("-c").arg(script + "env"), "sh");
    for output in [direct_output, evaluated_output] {
        let get_variable = |name| {
            output.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap()
        };
        assert_eq!(
            [get_variable("NCCL_NET"), get_variable("NCCL_RUSTNET_PROFILE_DIGEST")],
            ["rustnet", BASIC_PROFILE_DIGEST]
        );
        assert_eq!(
            fs::read_to_string(get_variable("NCCL_TUNER_CONFIG_FILE")).unwrap(),
            BASIC_PROFILE
        );
        let (library_directory, name) = (
            get_variable("LD_LIBRARY_PATH").split(':').next().unwrap(),
            get_variable("NCCL_NET_PLUGIN"),
        );
        for file in [
            name.into(),
            format!("libnccl-net-{name}.so"),
            get_variable("NCCL_TUNER_PLUGIN").into(),
        ] {
            let resolved_path = Path::new(library_directory).join(file).canonicalize().unwrap();
            assert_eq!(resolved_path, get_artifact_path("librustnet.so").canonicalize().unwrap());
        }
    }
    assert_eq!(
        create_command(host, "run").args(["sh", "-c", "exit 7"]).status().unwrap().code(),
        Some(7)
    );
}

fn check_profiler_variable(host: &Host) {
    let get_profiler = |command: &mut Command| {
        let (_, output_text) = run_command(command, "-- env");
        output_text
            .lines()
            .find_map(|line| Some(line.strip_prefix("NCCL_PROFILER_PLUGIN=")?.to_owned()))
    };
    assert_eq!(get_profiler(&mut create_command(host, "run")), None);
    let get_profiler = |command: &mut Command| {
        get_profiler(command.env("NCCL_RUSTNET_PROFILER_EVENTS", "network"))
    };
    assert_eq!(get_profiler(&mut create_command(host, "run")).unwrap(), "librustnet.so");
    for name in ["inspector", "none"] {
        assert_eq!(
            get_profiler(create_command(host, "run").env("NCCL_PROFILER_PLUGIN", name)).unwrap(),
            name
        );
    }
    compile_c_library(&host.scratch_dir().join("host0/libnccl-profiler.so"), "", &[]);
    assert_eq!(get_profiler(&mut create_command(host, "run")), None);
}

fn check_dockerfile_output(host: &Host) {
    fs::write(host.scratch_dir().join("$a\".csv"), BASIC_PROFILE).unwrap();
    let (_, output_text) =
        run_command(&mut create_command(host, "run"), "--profile $a\".csv --print=docker");
    assert!(output_text.lines().all(|line| line.starts_with("ENV ")));
    assert!(output_text.contains("ENV NCCL_NET_PLUGIN=\"librustnet.so\"\n"));
    assert!(output_text.contains(r#"/\$a\".csv""#));
    // The image's search path is kept, and this process's is not.
    assert!(
        output_text.contains("${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")
            && !output_text.contains("host0")
    );
}

fn check_plugin_list(host: &Host) {
    let plugin_list = "NCCL_NET_PLUGIN=librustnet.so,libnccl-net.so\n";
    let path = host.scratch_dir().join("nccl.conf");
    fs::write(&path, format!("NCCL_RUSTNET_CHECKS_ONLY=1\n{plugin_list}")).unwrap();
    let (_, output_text) =
        run_command(create_command(host, "run").env("NCCL_CONF_FILE", path), "-- env");
    assert!(output_text.contains(plugin_list) && !output_text.contains("NCCL_NET="));
}

fn check_invalid_arguments(host: &Host) {
    fs::write(host.scratch_dir().join("a.csv"), BASIC_PROFILE).unwrap();
    for (arguments, expected_message) in [
        ("--profile b.csv -- true", "No such file"),
        ("--profile a.csv --digest 12 -- true", &format!("is {BASIC_PROFILE_DIGEST}, not 12")),
        ("--digest 12 -- true", "no profile is named"),
        ("-- ./absent", "cannot run ./absent"),
    ] {
        let (is_success, output_text) = run_command(&mut create_command(host, "run"), arguments);
        assert!(!is_success && output_text.contains(expected_message), "{arguments}");
    }
}
