//! The published metrics match the traffic.

use std::{fs, process};

use mock_verbs::Device;
use rustnet_host::MemoryType;
use rustnet_test::{Env, Host, TestCase, TestComm, gpu};
use serde_json::json;

use crate::{
    assert_contains, connect_to_peer, init_plugin, list_processes, make_rdma_env, run_top,
    transfer_loopback, wait_for_local_snapshot,
};

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str| TestCase::new(format!("metrics::{name}"));
    let make_counts_case = |transport: &'static str, nic_name, envs: [Env; 2]| {
        let check_counts = move |host: &Host| assert_exact_counts(host, transport, nic_name);
        envs.into_iter().fold(make_case(&format!("{transport}_counts_are_exact")), |case, env| {
            case.with_host(env, check_counts)
        })
    };
    let make_launcher_env =
        |rank| Env::default().set("SLURM_PROCID", 7).set("OMPI_COMM_WORLD_RANK", rank);
    let make_gpu_case = |memory_kind: &'static str, env: Env| {
        let env =
            env.with_mock_gpu().set("NCCL_NET_GDR_LEVEL", "SYS").set("SYSFS_PATH", "{scratch}");
        make_case(&format!("{memory_kind}_memory_is_reported"))
            .with_host(env, move |host| assert_memory_kind(host, memory_kind))
    };
    let stats_keep_env = Env::default().set("NCCL_RUSTNET_STATS_KEEP", 1);
    vec![
        make_counts_case("tcp", "lo", [0, 1].map(make_launcher_env)),
        make_counts_case("rdma", "mlx5_0", [0, 1].map(make_rdma_env)),
        make_gpu_case("gpudirect", make_rdma_env(0)),
        make_gpu_case("staged", Env::default()),
        make_case("failover_is_counted")
            .with_host(make_rdma_env(0), check_failover)
            .with_host(make_rdma_env(1), check_failover),
        make_case("nic_counter_increase_is_reported")
            .with_host(make_rdma_env(0), check_nic_counters),
        make_case("latency_includes_link_delay")
            .with_host(make_rdma_env(0), check_latency)
            .with_host(make_rdma_env(1), check_latency),
        make_case("stats_keep_preserves_final_snapshot")
            .with_host(stats_keep_env, |host| {
                host.peer().wait_at_barrier("started");
                transfer_loopback(&init_plugin(host), 1000);
                process::exit(0)
            })
            .with_host(Env::default(), |host| {
                host.peer().wait_at_barrier("started");
                host.peer().wait_for_exit();
                let [snapshot] = &list_processes()[..] else {
                    panic!("one process should be left")
                };
                let metrics = ["state", "sent_bytes", "received_bytes"].map(|name| &snapshot[name]);
                assert_eq!(json!(metrics), json!(["exited", 1000, 1000]));
            }),
    ]
}

fn assert_exact_counts(host: &Host, transport: &str, nic_name: &str) {
    let (connection, rank) = (connect_to_peer(host), host.index());
    let region = connection.allocate_region(600, 0);
    (0..600).for_each(|len| connection.transfer_and_verify_message(region.slice(0, len), len));
    let total_bytes: usize = (0..600).sum();
    let snapshot = wait_for_local_snapshot("every message", |snapshot| {
        snapshot["links"][0]["messages"] == 600
    });
    let link = &snapshot["links"][0];
    assert_eq!((&snapshot["rank"], &link["peer"]["rank"]), (&json!(rank), &json!(1 - rank)));
    assert_eq!(snapshot[["sent_bytes", "received_bytes"][rank]], total_bytes);
    let field_names =
        ["direction", "transport", "nics", "memory", "bytes", "connections", "failovers"];
    let expected_fields =
        json!([(["send", "receive"][rank]), transport, [nic_name], "host", total_bytes, 1, 0]);
    assert_eq!(json!(field_names.map(|name| &link[name])), expected_fields);
    assert!(link["latency"]["count"].as_u64() >= Some(3), "{link}");
    host.peer().wait_at_barrier("read");

    connection.close_comm();
    let snapshot = list_processes().into_iter().find(|snapshot| snapshot["rank"] == rank).unwrap();
    let link = &snapshot["links"][0];
    assert_eq!((&link["connections"], &link["bytes"]), (&json!(0), &json!(total_bytes)));
}

fn assert_memory_kind(host: &Host, expected_kind: &str) {
    gpu::init_cuda();
    let (mut sender, mut receiver) = TestComm::connect_pair(&init_plugin(host), 0, 0);
    (sender.memory_type, receiver.memory_type) = (MemoryType::Cuda, MemoryType::Cuda);
    let [receive_request, send_request] = [&receiver, &sender]
        .map(|connection| connection.post_request(connection.allocate_region(4096, 1), 0));
    sender.wait_for_request(send_request);
    receiver.wait_for_request(receive_request);
    let snapshot = wait_for_local_snapshot("the message", |snapshot| {
        snapshot["sent_bytes"] == 4096 && snapshot["received_bytes"] == 4096
    });
    assert_eq!(
        [&snapshot["links"][0]["memory"], &snapshot["links"][1]["memory"]],
        [expected_kind; 2]
    );
}

pub fn modify_port(host: &Host, modify_settings: impl FnOnce(&mut mock_verbs::Port)) {
    host.open_mock_nics()
        .modify_device("mlx5_0", |device: &mut Device| modify_settings(&mut device.ports[0]));
}

/// Sends a message, sets the sender's port down, and sends another.
pub fn transfer_across_failover(host: &Host, connection: &TestComm) {
    connection.transfer_and_verify_message(connection.allocate_region(100, 0), 1);
    host.peer().wait_at_barrier("transferred");
    if connection.is_sender {
        modify_port(host, |port| port.is_active = false);
    }
    connection.transfer_and_verify_message(connection.allocate_region(30, 0), 2);
}

fn check_failover(host: &Host) {
    transfer_across_failover(host, &connect_to_peer(host));
    let snapshot =
        wait_for_local_snapshot("both paths", |snapshot| snapshot["links"][0]["bytes"] == 30);
    let get_link_fields = |index: usize| {
        ["transport", "bytes", "failovers", "connections"]
            .map(|name| &snapshot["links"][index][name])
    };
    assert_eq!(
        json!([get_link_fields(0), get_link_fields(1)]),
        json!([["tcp", 30, 0, 1], ["rdma", 100, 1, 0]])
    );
    host.peer().wait_at_barrier("read");
}

fn check_nic_counters(host: &Host) {
    let net = init_plugin(host);
    let entries = fs::read_dir(host.scratch_dir()).unwrap().map(|entry| entry.unwrap().path());
    let port = entries.map(|path| path.join("mlx5_0/ports/1")).find(|port| port.exists()).unwrap();
    let write_counters = |values: [u32; 3]| {
        let counter_names =
            ["hw_counters/packet_seq_err", "hw_counters/np_cnp_sent", "counters/port_xmit_wait"];
        for (counter_path, value) in counter_names.map(|name| port.join(name)).iter().zip(values) {
            fs::create_dir_all(counter_path.parent().unwrap()).unwrap();
            fs::write(counter_path, format!("{value}\n")).unwrap();
        }
    };
    write_counters([10, 20, 30]);
    let _connections = transfer_loopback(&net, 8);
    wait_for_local_snapshot("the counters", |snapshot| {
        snapshot["nics"]["mlx5_0"]["packet_seq_err"]["total"] == 10
    });
    write_counters([13, 25, 70]);
    wait_for_local_snapshot("the counters to increase", |snapshot| {
        snapshot["nics"]["mlx5_0"]["port_xmit_wait"]["rise"] == 40
    });
    assert_contains(run_top(&[]), &["mlx5_0: tx", "retries 3, congestion 45"]);
    assert_contains(run_top(&["--prometheus"]), &[r#"nic="mlx5_0",event="np_cnp_sent"} 25"#]);
}

fn check_latency(host: &Host) {
    let connection = connect_to_peer(host);
    modify_port(host, |port| port.delay_ms = 30);
    host.peer().wait_at_barrier("delayed");
    (0..10).for_each(|seed| {
        connection.transfer_and_verify_message(connection.allocate_region(8, 0), seed)
    });
    let snapshot =
        wait_for_local_snapshot("every message", |snapshot| snapshot["links"][0]["messages"] == 10);
    let latency = &snapshot["links"][0]["latency"];
    assert!(latency["p50"].as_f64() >= Some(0.03), "{latency}");
    assert!(latency["p99"].as_f64() >= latency["p50"].as_f64(), "{latency}");
    host.peer().wait_at_barrier("read");
}
