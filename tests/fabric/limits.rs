//! Thousands of connections, and exhaustion of locked memory, descriptors and ephemeral ports.

use std::fs::{self, File};
use std::time::Duration;

use mock_verbs::Device;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use rustix::time::{ClockId, clock_gettime};
use rustnet_host::{Buffer, NetContext, Status};
use rustnet_test::{Env, Host, TestCase, TestComm, count_open_descriptors, skip_case, wait_until};

use crate::namespaces::{enter_network_namespace, run_shell};
use crate::pair::*;

const MIB: u64 = 1 << 20;

pub fn list_cases() -> Vec<TestCase> {
    let create_memlock_env =
        || create_env([Device { enforces_memlock: true, ..make_roce_hca(0, 0) }]);
    let create_case =
        |name, env, body: fn(&Host)| TestCase::new(format!("limits::{name}")).with_host(env, body);
    vec![
        create_symmetric_case(
            "limits::rdma_connection_cost_is_constant",
            [0, 1].map(|host_index| create_env([make_roce_hca(host_index, 0)])),
            |host| measure_connection_cost(host, 0),
        )
        .with_timeout_seconds(180),
        create_symmetric_case(
            "limits::tcp_connection_cost_is_constant",
            [Env::default(), Env::default()],
            |host| measure_connection_cost(host, 1),
        )
        .with_timeout_seconds(180),
        create_case("listen_opens_no_descriptor", Env::default(), |host| {
            let net = init_plugin(host);
            net.listen(0).unwrap();
            let initial_descriptor_count = count_open_descriptors();
            (0..4096).for_each(|_| _ = net.listen(0).unwrap());
            assert_eq!(count_open_descriptors(), initial_descriptor_count);
        }),
        create_case("memlock_limit_is_reported", create_memlock_env(), |host| {
            assert_memlock_error(host, 8 * MIB, 0)
        }),
        create_case("minimal_memlock_limit_is_reported", create_memlock_env(), |host| {
            assert_memlock_error(host, 64 << 10, 0)
        }),
        create_case(
            "memlock_limit_is_reported_in_rootless_container",
            create_memlock_env(),
            |host| {
                enter_network_namespace();
                set_limit(Resource::Memlock, MIB, MIB);
                register_mrs_until_limit(&init_plugin(host), MIB, 0);
            },
        ),
        create_case("soft_memlock_is_raised", create_memlock_env(), |host| {
            set_limit(Resource::Memlock, 64 << 10, 8 * MIB);
            TestComm::connect_pair(&init_plugin(host), 0, 0).1.allocate_region(4 << 20, 0);
        }),
        create_case("zero_memlock_falls_back_to_tcp", create_memlock_env(), |host| {
            limit_memlock(0);
            TestComm::connect_pair(&init_plugin(host), 0, 0);
            assert_logged(&["goes over TCP", "memlock limit is 0 KiB"]);
        }),
        create_descriptor_limit_case("sender_descriptor_limit_is_reported", 0),
        create_descriptor_limit_case("receiver_descriptor_limit_is_reported", 1),
        create_case("ephemeral_port_exhaustion_is_reported", Env::default(), |host| {
            enter_network_namespace();
            run_shell("echo 40000 40007 >/proc/sys/net/ipv4/ip_local_port_range");
            let net = init_plugin(host);
            let connect_comm = |_| {
                let (listener, mut handle) = net.listen(0).unwrap();
                wait_until("connect to complete", || {
                    _ = net.accept(listener);
                    net.connect(0, &mut handle).transpose()
                })
            };
            let error = (0..9)
                .map(connect_comm)
                .find_map(Result::err)
                .expect("connect must exhaust the ephemeral ports");
            assert_contains(&error.reason, &["ip_local_port_range is 40000-40007"]);
        }),
    ]
}

fn set_limit(resource: Resource, soft_limit: u64, hard_limit: u64) {
    if setrlimit(resource, Rlimit { current: Some(soft_limit), maximum: Some(hard_limit) }).is_err()
    {
        skip_case(&format!("the hard {resource:?} limit is below {hard_limit}"));
    }
}

fn limit_memlock(limit_bytes: u64) {
    set_limit(Resource::Memlock, limit_bytes, limit_bytes);
    let mut capability_sets = capabilities(None).unwrap();
    capability_sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, capability_sets).unwrap();
}

pub fn assert_memlock_error(host: &Host, limit_bytes: u64, receiver_device: i32) {
    limit_memlock(limit_bytes);
    register_mrs_until_limit(&init_plugin(host), limit_bytes, receiver_device);
}

fn register_mrs_until_limit(net: &NetContext, limit_bytes: u64, receiver_device: i32) {
    let (_sender, receiver) = TestComm::connect_pair(net, 0, receiver_device);
    assert_logged(&["connected to", "over RDMA"]);
    let register_buffer = |_| net.reg_mr(receiver.comm, Buffer::allocate_host(4 << 20).unwrap());
    let error = (0..3)
        .map(register_buffer)
        .find_map(Result::err)
        .expect("regMr must reach the memlock limit");
    assert_eq!(error.status, Status::SystemError);
    assert_contains(
        &error.reason,
        &[&format!("memlock limit is {} KiB", limit_bytes >> 10), "ulimit -l"],
    );
}

fn create_descriptor_limit_case(name: &str, limited_host_index: usize) -> TestCase {
    // A failed snapshot write releases its descriptor, which a connection could then use.
    let env = Env::default().set("NCCL_RUSTNET_STATS", 0);
    create_symmetric_case(&format!("limits::{name}"), [env.clone(), env], move |host| {
        let (net, peer, is_sender) = (init_plugin(host), host.peer(), host.index() == 0);
        let existing_comm = open_comm(&net, 0, peer, is_sender);
        let mut open_files = Vec::new();
        if host.index() == limited_host_index {
            set_limit(Resource::Nofile, 64, 64);
            open_files.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
        }
        peer.wait_at_barrier("limited");
        assert_contains(
            &expect_connect_error(&net, 0, peer, is_sender).reason,
            &["limit on open files is 64", "ulimit -n"],
        );
        existing_comm.transfer_and_verify_message(existing_comm.allocate_region(1000, 0), 1);
        drop(open_files);
        peer.wait_at_barrier("freed");
        connect_and_transfer_message(&net, 0, peer, is_sender);
    })
}

/// Returns the anonymous RSS in KiB.
fn read_rss_kib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn get_cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Opens connections in batches, as NCCL does, and compares the cost per connection of the first
/// tenth with that of all.
fn measure_connection_cost(host: &Host, descriptors_per_connection: usize) {
    const CONNECTION_COUNT: usize = 4096;
    const BATCH_SIZE: usize = 16;
    let max_descriptor_count =
        getrlimit(Resource::Nofile).maximum.unwrap_or(MIB).max(CONNECTION_COUNT as u64 + 100);
    set_limit(Resource::Nofile, max_descriptor_count, max_descriptor_count);
    let (net, peer, is_sender) = (init_plugin(host), host.peer(), host.index() == 0);
    let connect_batch = || -> Vec<TestComm> {
        let listeners =
            Vec::from_iter((0..BATCH_SIZE).filter(|_| !is_sender).map(|_| net.listen(0).unwrap()));
        listeners.iter().for_each(|(_, handle)| peer.send_value(handle));
        let mut handles =
            Vec::from_iter((0..BATCH_SIZE).filter(|_| is_sender).map(|_| peer.receive_value()));
        let mut comms = [None; BATCH_SIZE];
        wait_until("a batch", || {
            for (index, comm) in comms.iter_mut().enumerate().filter(|(_, comm)| comm.is_none()) {
                *comm = if is_sender {
                    net.connect(0, &mut handles[index])
                } else {
                    net.accept(listeners[index].0)
                }
                .unwrap();
            }
            comms.iter().all(Option::is_some).then_some(())
        });
        listeners.iter().for_each(|(listener, _)| net.close_listen(*listener).unwrap());
        comms.into_iter().flatten().map(|comm| TestComm::new(&net, comm, is_sender)).collect()
    };
    let warmup_comms = connect_batch();
    warmup_comms[0].transfer_and_verify_message(warmup_comms[0].allocate_region(1000, 0), 0);
    let (mut comms, initial_descriptor_count, initial_rss_kib, start_cpu_time) =
        (Vec::new(), count_open_descriptors(), read_rss_kib(), get_cpu_time());
    let [baseline_kib, final_kib] = [
        CONNECTION_COUNT / 10 / BATCH_SIZE * BATCH_SIZE,
        CONNECTION_COUNT,
    ]
    .map(|connection_count| {
        while comms.len() < connection_count {
            comms.extend(connect_batch());
        }
        let (kib_per_connection, cpu_time) = (
            (read_rss_kib() - initial_rss_kib) / connection_count as f64,
            (get_cpu_time() - start_cpu_time) / connection_count as u32,
        );
        println!(
            "{connection_count} connections: {cpu_time:.0?} of CPU time and {kib_per_connection:.1} KiB each"
        );
        assert!(
            count_open_descriptors()
                <= initial_descriptor_count + connection_count * descriptors_per_connection
        );
        kib_per_connection
    });
    assert!(final_kib < 1.25 * baseline_kib + 2.0 && final_kib < 128.0);
    assert_eq!(
        count_log_lines(&["connected to", "over TCP"]),
        (BATCH_SIZE + CONNECTION_COUNT) * descriptors_per_connection
    );
    for (seed, comm) in comms.iter().enumerate().step_by(CONNECTION_COUNT / 16) {
        comm.transfer_and_verify_message(comm.allocate_region(1000, 0), seed);
    }
    peer.wait_at_barrier("transferred");
    comms.into_iter().for_each(TestComm::close_comm);
    wait_until("the descriptors to be released", || {
        (count_open_descriptors() <= initial_descriptor_count).then_some(())
    });
    peer.wait_at_barrier("closed");
    drop(warmup_comms);
}
