//! `rustnet doctor --listen` and `--peer`, run as a user runs them.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use mock_verbs::Device;
use rustnet_test::{Env, Host, TestCase};
use serde_json::Value;

use crate::pair::*;
use crate::rails::create_isolated_envs;

fn create_doctor_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rustnet"));
    command.arg("doctor");
    command
}

/// Runs `doctor --listen`, sends its address to host 0, and returns its exit code.
fn run_listener(host: &Host, client_count: &str) -> i32 {
    let mut command = create_doctor_command();
    command.args(["--listen", "127.0.0.1:0", "--callers", client_count]);
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr_lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let parse_address = |line: String| {
        line.split(' ').find(|word| word.starts_with("127.0.0.1:")).map(String::from)
    };
    host.get_peer(0).send_value(&stderr_lines.find_map(parse_address).unwrap());
    stderr_lines.for_each(|line| eprintln!("{line}"));
    child.wait().unwrap().code().unwrap()
}

fn run_client(peers: &str, arguments: &[&str]) -> (i32, String) {
    let output = create_doctor_command()
        .args(["--peer", peers])
        .args(arguments)
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    let output_text = String::from_utf8(output.stdout).unwrap();
    println!("{output_text}");
    (output.status.code().unwrap(), output_text)
}

/// Expects exit code `exit_code`, and `expected_results` in row-major order in both directions.
/// "slow" counts as "ok", because load can slow any link.
pub fn expect_matrix(
    name: &str,
    envs: [Env; 2],
    exit_code: i32,
    expected_results: &'static [&str],
    substrings: &'static [&str],
) -> TestCase {
    create_symmetric_case(name, envs, move |host| {
        if host.index() == 1 {
            return assert_eq!(run_listener(host, "1"), exit_code);
        }
        let (actual_exit_code, output_text) =
            run_client(&host.peer().receive_value::<String>(), &["--json"]);
        let report: Value = serde_json::from_str(&output_text).unwrap();
        for direction in [0, 1] {
            let pairs = report["matrices"][direction]["pairs"].as_array().unwrap();
            let actual_results =
                pairs.iter().map(|pair| pair["outcome"].as_str().unwrap().replace("slow", "ok"));
            assert_eq!(Vec::from_iter(actual_results), expected_results);
            for (pair, expected_result) in pairs.iter().zip(expected_results) {
                let is_measured = |metric| pair[metric].as_f64().is_some_and(|value| value > 0.0);
                assert_eq!(
                    [is_measured("gbps"), is_measured("round_trip_us")],
                    [*expected_result == "ok"; 2]
                );
            }
        }
        assert_eq!(actual_exit_code, exit_code);
        assert_contains(&output_text, substrings);
    })
}

pub const ISOLATED_RAIL_RESULTS: &[&str] = &["ok", "unreachable", "unreachable", "ok"];

pub fn list_cases() -> Vec<TestCase> {
    let create_envs = |create_hca: fn(u8) -> Device| {
        [0, 1].map(|host_index| create_env([create_hca(host_index)]))
    };
    let small_mtu_envs = create_envs(|host_index| {
        modify_port(make_roce_hca(host_index, 0), |port| port.wire_mtu = Some(1024))
    });
    let failing_link_envs = create_envs(|host_index| {
        modify_port(make_roce_hca(host_index, 0), |port| {
            (port.loss_percent, port.loss_after_bytes) = (100, 100_000)
        })
    });
    let mixed_link_layer_envs =
        [create_env([make_infiniband_hca(0, 0)]), create_env([make_roce_hca(1, 0)])];
    let healthy_envs = [0, 1].map(|host_index| {
        create_env([0, 1].map(|rail_index| make_infiniband_hca(host_index, rail_index)))
    });
    let unrouted_envs = [0, 1].map(|host_index| {
        let peer_address = [198, 18, 1 - host_index, 2 - host_index].into();
        create_env([modify_port(make_roce_hca(host_index, host_index), |port| {
            port.unreachable_ips = vec![peer_address]
        })])
    });
    vec![
        expect_matrix(
            "doctor::unrouted_pair_uses_link_local_gid",
            unrouted_envs,
            0,
            &["ok"],
            &["fe80::"],
        ),
        expect_matrix("doctor::every_pair_is_measured", healthy_envs, 0, &["ok"; 4], &["LID 1"]),
        expect_matrix(
            "doctor::isolated_rails_are_reported",
            create_isolated_envs(make_roce_hca, 2, true),
            0,
            ISOLATED_RAIL_RESULTS,
            &["NCCL_CROSS_NIC=0"],
        ),
        expect_matrix(
            "doctor::small_switch_mtu_is_reported",
            small_mtu_envs,
            0,
            &["mtu"],
            &["Raise the MTU"],
        ),
        expect_matrix(
            "doctor::different_link_layers_are_unreachable",
            mixed_link_layer_envs,
            1,
            &["unreachable"],
            &["no link layer in common"],
        ),
        expect_matrix(
            "doctor::host_without_nic_fails",
            [create_env([make_roce_hca(0, 0)]), create_env([])],
            1,
            &[],
            &["lists no device"],
        ),
        create_symmetric_case(
            "doctor::link_failure_under_load_is_reported",
            failing_link_envs,
            |host| {
                if host.index() == 1 {
                    return assert_eq!(run_listener(host, "1"), 1);
                }
                let (exit_code, output_text) =
                    run_client(&host.peer().receive_value::<String>(), &[]);
                assert_contains(
                    &output_text,
                    &["BROKEN: mlx5_0", "status=IBV_WC_RETRY_EXC_ERR(12)"],
                );
                assert_eq!(exit_code, 1);
            },
        ),
        create_three_host_case(),
        TestCase::new("doctor::unreachable_or_foreign_peer_is_reported").with_host(
            create_env([make_roce_hca(0, 0)]),
            |_| {
                // Bound but not listening, so that no other process can bind the port.
                let bound_socket =
                    socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)
                        .unwrap();
                bound_socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
                let http_listener = TcpListener::bind("127.0.0.1:0").unwrap();
                let peers = format!(
                    "{},{}",
                    bound_socket.local_addr().unwrap().as_socket().unwrap(),
                    http_listener.local_addr().unwrap()
                );
                let http_server_thread = std::thread::spawn(move || {
                    http_listener.accept().unwrap().0.write_all(b"HTTP/1.1 400\r\n")
                });
                let (exit_code, output_text) = run_client(&peers, &["--deadline", "1"]);
                http_server_thread.join().unwrap().unwrap();
                assert_contains(
                    &output_text,
                    &["cannot reach `rustnet doctor --listen`", "the peer is not `rustnet doctor`"],
                );
                assert_eq!(exit_code, 1);
            },
        ),
    ]
}

fn create_three_host_case() -> TestCase {
    let [client_env, first_listener_env] = create_isolated_envs(make_roce_hca, 2, false);
    let second_listener_env = create_env([
        make_roce_hca(2, 0),
        modify_port(make_roce_hca(2, 1), |port| port.is_active = false),
    ]);
    let run_client_host = |host: &Host| {
        let peers: [String; 2] = [1, 2].map(|peer_index| host.get_peer(peer_index).receive_value());
        TcpStream::connect(&peers[0]).unwrap().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        let (exit_code, output_text) = run_client(&peers.join(","), &["--fail-on", "warn"]);
        assert_eq!(run_client(&peers[1], &[]).0, 0);
        assert_eq!((exit_code, output_text.matches("(rows)").count()), (1, 4));
        let row = output_text.lines().find(|line| line.starts_with("mlx5_0 ")).unwrap();
        assert!(
            row.contains(" us ") && row.contains(" Gb/s ") && row.ends_with("UNREACHABLE"),
            "{row}"
        );
        assert_contains(&output_text, &["not tried: mlx5_1:1", "not active"]);
    };
    let case = TestCase::new("doctor::multiple_peers_are_measured_despite_foreign_client")
        .with_host(client_env, run_client_host);
    case.with_host(first_listener_env, |host| assert_eq!(run_listener(host, "1"), 0))
        .with_host(second_listener_env, |host| assert_eq!(run_listener(host, "2"), 0))
}
