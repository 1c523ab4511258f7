//! `rustnet bench`, run as a user runs it.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, ExitCode, Output, Stdio};

use mock_verbs::Device;
use rustnet_test::{Env, Host, TestCase, compile_c_library, get_artifact_path, run_cases};
use serde_json::Value;

fn main() -> ExitCode {
    let create_rdma_env = || {
        Env::default()
            .with_nics([0, 1].map(|index| Device::new_infiniband(&format!("mlx5_{index}"), index)))
    };
    run_cases([
        TestCase::new("without_nics_measures_tcp").with_host(Env::default(), check_tcp),
        TestCase::new("selected_nics_carry_rdma_traffic").with_host(create_rdma_env(), check_rdma),
        TestCase::new("reports_rdma_with_stats_disabled")
            .with_host(create_rdma_env().set("NCCL_RUSTNET_STATS", "0"), check_rdma),
        TestCase::new("peer_mode_measures_both_processes")
            .with_host(Env::default(), check_peer_mode),
        TestCase::new("corrupted_byte_fails_run")
            .with_host(Env::default(), check_corruption_detection),
        TestCase::new("invalid_arguments_are_reported")
            .with_host(create_rdma_env(), check_invalid_arguments),
        TestCase::new("closed_output_pipe_does_not_abort")
            .with_host(Env::default(), check_closed_output_pipe),
    ])
}

fn create_bench_command(library_path: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command.env_remove("NCCL_DEBUG").args(["bench", "--library"]).arg(library_path);
    command
}

fn run_bench(library_path: &Path, arguments: &[&str]) -> Output {
    let output = create_bench_command(library_path)
        .args(["--seconds", "0"])
        .args(arguments)
        .output()
        .unwrap();
    println!("{}", String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()));
    output
}

fn measure_transport(arguments: &[&str]) -> Value {
    let output = run_bench(&get_artifact_path("librustnet.so"), &[&["--json"], arguments].concat());
    assert!(output.status.success());
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["transports"][0].take()
}

fn check_tcp(_: &Host) {
    let measurement = measure_transport(&["--sizes", "0,1001,1M"]);
    assert_eq!([&measurement["name"], &measurement["path"]], ["rustnet", "TCP"]);
    assert_eq!(measurement["receiver"]["device"], "lo");
    let rows = measurement["sizes"].as_array().unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["bytes"])), [0, 1001, 1 << 20]);
    assert!(rows.iter().all(|row| row["latency_us"].as_f64().unwrap() > 0.0));
}

fn check_rdma(host: &Host) {
    let measurement =
        measure_transport(&["--sizes", "4K", "--send-device", "mlx5_1", "--receive-device", "0"]);
    assert_eq!(measurement["path"], "RDMA");
    assert_eq!(
        [&measurement["sender"]["device"], &measurement["receiver"]["device"]],
        ["mlx5_1", "mlx5_0"]
    );
    let counters_by_nic = host.open_mock_nics().collect_report().devices;
    assert!(
        counters_by_nic["mlx5_1"].bytes_sent > 2 * counters_by_nic["mlx5_0"].bytes_sent,
        "{counters_by_nic:?}"
    );
}

fn check_peer_mode(_: &Host) {
    let mut listener = create_bench_command(&get_artifact_path("librustnet.so"));
    listener.args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped());
    let mut listener = listener.spawn().unwrap();
    let mut lines = BufReader::new(listener.stderr.take().unwrap()).lines();
    let first_line = lines.next().unwrap().unwrap();
    let address = first_line.split(' ').find(|word| word.starts_with("127.0.0.1:")).unwrap();
    assert_eq!(measure_transport(&["--sizes", "8", "--peer", address])["sizes"][0]["bytes"], 8);
    assert!(listener.wait().unwrap().success());
}

/// Wraps the plugin's `isend` to corrupt the last byte of one message: first in the round-trip
/// phase, then in the burst phase.
fn check_corruption_detection(host: &Host) {
    for (corrupted_index, expected_text) in
        [(5, "an echoed message is wrong"), (300, "a message is wrong")]
    {
        let source_code = format!(
            r#"#include <dlfcn.h>
            #include "{}/include/nccl_net.h"
            ncclNet_v12_t ncclNetPlugin_v12;
            static __typeof__(ncclNetPlugin_v12.isend) real_isend;
            static ncclResult_t isend(void *comm, void *data, size_t size, int tag,
                                      void *mhandle, void *phandle, void **request) {{
              static int sent_count, has_corrupted;
              if (size && sent_count >= {corrupted_index} && !has_corrupted++) ((char *)data)[size - 1] += 1;
              ncclResult_t status = real_isend(comm, data, size, tag, mhandle, phandle, request);
              sent_count += *request && size;
              return status;
            }}
            __attribute__((constructor)) static void wrap_isend(void) {{
              ncclNetPlugin_v12 = *(ncclNet_v12_t *)dlsym(dlopen("librustnet.so", RTLD_NOW), "ncclNetPlugin_v12");
              real_isend = ncclNetPlugin_v12.isend;
              ncclNetPlugin_v12.isend = isend;
            }}"#,
            env!("CARGO_MANIFEST_DIR")
        );
        let library_path = host.scratch_dir().join(format!("libcorrupting{corrupted_index}.so"));
        compile_c_library(&library_path, &source_code, &["-ldl"]);
        let output = run_bench(&library_path, &["--sizes", "100"]);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1));
        assert!(stderr.contains(expected_text) && stderr.contains("byte 99 of 100"));
    }
}

fn check_invalid_arguments(_: &Host) {
    let plugin_path = get_artifact_path("librustnet.so");
    for (library_path, arguments, expected_text) in [
        (&*plugin_path, ["--sizes", "4X"], "such as 512, 4K or 1M"),
        (&plugin_path, ["--sizes", "1025M"], "at most 1G"),
        (&plugin_path, ["--send-device", "2"], "mlx5_1"),
        (&plugin_path, ["--receive-device", "mlx4_0"], "at the receiving end"),
        (&plugin_path, ["--against", "missing.so"], "cannot use missing.so"),
        (Path::new("missing.so"), ["--sizes", "8"], "cannot load missing.so"),
        (Path::new("libc.so.6"), ["--sizes", "8"], "no net plugin table"),
    ] {
        let output = run_bench(library_path, &arguments);
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected_text), "{expected_text}");
    }
}

/// With `NCCL_DEBUG=INFO`, the plugin's log callback writes to stderr, where a panic would abort.
fn check_closed_output_pipe(_: &Host) {
    for (is_stdout_closed, expected_code) in [(false, 0), (true, 1)] {
        let (reader, closed_pipe) = io::pipe().unwrap();
        drop(reader);
        let mut command = create_bench_command(&get_artifact_path("librustnet.so"));
        command.env("NCCL_DEBUG", "INFO").args(["--seconds", "0", "--sizes", "8"]);
        if is_stdout_closed {
            command.stdout(closed_pipe.try_clone().unwrap());
        }
        let output = command.stderr(closed_pipe).output().unwrap();
        assert_eq!(output.status.code(), Some(expected_code), "{}", output.status);
        assert_eq!(output.stdout.is_empty(), is_stdout_closed);
    }
}
