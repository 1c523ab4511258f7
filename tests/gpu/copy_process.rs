//! Staging with no NIC up: the copy process, its lifetime, and the fallback to the job's context.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use rustnet_host::{Buffer, RegisteredBuffer, Request, log};
use rustnet_test::gpu::{self, HandleType, SEGMENT_BYTES};
use rustnet_test::{
    Env, Host, TestCase, TestComm, assert_never, cu, get_artifact_path, poll_with_timeout,
    wait_until,
};

use crate::assert_contains;
use crate::comm_pair::{CommPair, make_comm_pair_case, make_healthy_env, make_tcp_env};

const FALLBACK_WARNING: &str = "cannot use the copy process";

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, env: Env, body: fn(&CommPair)| {
        make_comm_pair_case(&format!("copy_process::{name}"), env.with_mock_gpu(), body)
    };
    let make_tcp_case = |name, body| make_case(name, make_tcp_env(), body);
    let make_fallback_case = |name: &str, variable, value, cause: &'static str| {
        let env = make_tcp_env()
            .with_mock_gpu()
            .with_library("libnvidia-ml.so.1", get_artifact_path("libmock_cuda.so"))
            .set(variable, value);
        let name = format!("copy_process::falls_back_if_{name}");
        make_comm_pair_case(&name, env, move |pair| assert_fallback(pair, cause))
    };
    let make_failure_case =
        |name, failure, cause| make_fallback_case(name, "MOCK_CUDA_CHILD_FAIL", failure, cause);
    let exclusive_env = make_healthy_env().set("MOCK_CUDA_EXCLUSIVE", "0000:F0:00.0");
    let write_log_env = make_tcp_env().set("MOCK_CUDA_IMPORT_WRITE_LOG", "{scratch}/writes");
    let hung_start_env = make_healthy_env().set("MOCK_CUDA_CHILD_FAIL", "cuInit=hang");
    vec![
        make_tcp_case("copies_pass_blocked_context", check_blocked_context),
        make_case("runs_only_while_every_nic_is_down", make_healthy_env(), check_nic_outage),
        make_case("recovered_nic_completes_blocked_copy", exclusive_env, check_recovered_nic),
        make_case("recovered_nic_preempts_slow_start", hung_start_env, check_slow_start),
        make_case("flags_are_written_last", write_log_env, check_flag_order),
        make_tcp_case("inherits_no_descriptor", check_descriptors),
        make_tcp_case("outlives_thread_that_started_it", check_thread_exit),
        make_tcp_case("deregistration_releases_memory", check_deregistration),
        make_tcp_case("unmapping_releases_memory", check_unmapping),
        make_tcp_case("exports_keep_descriptors_bounded", check_descriptor_limit),
        make_tcp_case("deregistration_fences_stopped_process", |pair| {
            assert_fence(pair, || pair.receiver.deregister_all_mrs())
        }),
        make_tcp_case("close_fences_stopped_process", |pair| {
            assert_fence(pair, || pair.net.close_recv(pair.receiver.comm).unwrap())
        }),
        make_tcp_case("falls_back_if_killed_during_copy", check_kill_during_copy),
        make_fallback_case(
            "gpu_is_exclusive",
            "MOCK_CUDA_EXCLUSIVE",
            "0000:F0:00.0",
            "compute mode",
        ),
        make_fallback_case(
            "export_fails",
            "MOCK_CUDA_FAIL",
            "cuIpcGetMemHandle=801",
            "be exported",
        ),
        make_fallback_case("gpu_is_nearly_full", "MOCK_NVML_FREE", "2047", "2047 MiB free"),
        make_fallback_case("gpu_uses_mps", "MOCK_CUDA_ATTRIBUTES", "133=1", "uses MPS"),
        make_failure_case("gpu_is_full", "cuDevicePrimaryCtxRetain=2", "out of memory"),
        make_failure_case("import_fails", "cuIpcOpenMemHandle_v2=1", "cuIpcOpenMemHandle"),
        make_failure_case("copy_fails", "cuStreamSynchronize=719", "error 719"),
        make_failure_case("copy_hangs", "cuStreamSynchronize=hang", "does not respond"),
        TestCase::new("copy_process::exits_when_job_is_killed")
            .with_host(make_tcp_env().with_mock_gpu(), stop_copy_process_and_wait)
            .expect_killed()
            .with_host(Env::default(), kill_job),
        TestCase::new("copy_process::is_not_started_if_distant_nic_can_read")
            .with_host(make_healthy_env().with_mock_gpu(), send_through_distant_nic)
            .with_host(Env::default(), receive_over_tcp),
    ]
}

/// Returns the fields of `/proc/PID/stat` from the state on.
fn read_process_status(pid: i32) -> Option<Vec<String>> {
    let stat_line = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat_line.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

/// Returns this process's only child, even if it is a zombie.
fn find_copy_process() -> Option<i32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let mut pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let parent_pid = std::process::id().to_string();
    pids.find(|&pid| read_process_status(pid).is_some_and(|fields| fields[1] == parent_pid))
}

fn signal_copy_process(signal: Signal) {
    let pid = find_copy_process().expect("a copy process");
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
    if signal == Signal::STOP {
        wait_until("the process to stop", || {
            read_process_status(pid).filter(|fields| fields[0] == "T")
        });
    }
}

fn list_descriptor_targets(pid: i32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    entries
        .flat_map(|entry| fs::read_link(entry.path()))
        .map(|path| path.display().to_string())
        .collect()
}

fn count_export_descriptors() -> usize {
    let targets = list_descriptor_targets(std::process::id() as i32);
    targets.iter().filter(|target| target.contains("mock-cuda-export")).count()
}

fn count_imports() -> usize {
    let maps = fs::read_to_string(format!("/proc/{}/maps", find_copy_process().unwrap())).unwrap();
    maps.matches("mock-cuda-memory").count()
}

fn register_buffers(
    pair: &CommPair,
    allocate_buffer: impl Fn() -> Buffer,
) -> [RegisteredBuffer; 2] {
    [&pair.sender, &pair.receiver].map(|comm| comm.register_buffer(allocate_buffer()))
}

/// Transfers one message, which starts the copy process if no NIC is up.
fn transfer_first_message(pair: &CommPair) -> [RegisteredBuffer; 2] {
    let buffers @ [source, destination] = register_buffers(pair, || gpu::alloc_buffer(4096));
    pair.transfer_and_verify_message(source, destination, 1);
    buffers
}

/// Sends the payload of `seed` from host memory, and returns the receive while its copy is pending.
fn start_pending_receive(pair: &CommPair, destination: RegisteredBuffer, seed: usize) -> Request {
    let receive_request = pair.receiver.post_request(destination, 0);
    let source =
        pair.sender.register_buffer(Buffer::allocate_host(destination.buffer.len()).unwrap());
    source.buffer.fill_pattern(seed);
    pair.sender.try_transfer(source).unwrap();
    let poll_receive = || pair.net.test(receive_request).unwrap();
    assert!(poll_with_timeout(Duration::from_millis(300), poll_receive).is_none());
    receive_request
}

fn set_port_active(host: &Host, device_name: &str, is_active: bool) {
    host.open_mock_nics().modify_device(device_name, |nic| nic.ports[0].is_active = is_active);
}

fn set_all_ports_active(host: &Host, is_active: bool) {
    for device_name in ["mlx5_0", "mlx5_1"] {
        set_port_active(host, device_name, is_active);
    }
}

fn set_all_nics_down(pair: &CommPair) {
    set_all_ports_active(pair.host, false);
    wait_until("the failover", || log::find_records("migrated to TCP").pop());
}

fn assert_no_fallback() {
    assert!(log::find_records(FALLBACK_WARNING).is_empty());
}

fn check_blocked_context(pair: &CommPair) {
    const BUFFER_BYTES: usize = 3 * SEGMENT_BYTES;
    let buffer_pairs = [
        register_buffers(pair, || gpu::alloc_buffer(BUFFER_BYTES)),
        register_buffers(pair, || gpu::alloc_segments(3)),
        register_buffers(pair, || {
            gpu::map_range_with_handle_type(gpu::reserve_range(BUFFER_BYTES), HandleType::Fabric)
        }),
    ];
    assert_eq!(find_copy_process(), None);
    cu!(mockSetContextBlocked(1));
    for [source, destination] in buffer_pairs {
        for len in [1, 4096, BUFFER_BYTES - 300] {
            pair.transfer_and_verify_message(
                source.slice(77, len),
                destination.slice(256, len),
                len,
            );
        }
    }
    assert_no_fallback();
}

fn check_nic_outage(pair: &CommPair) {
    let [source, destination] = transfer_first_message(pair);
    assert_eq!(find_copy_process(), None);
    cu!(mockSetContextBlocked(1));
    set_all_nics_down(pair);
    pair.transfer_and_verify_message(source, destination, 2);
    assert!(find_copy_process().is_some());
    set_all_ports_active(pair.host, true);
    wait_until("the copy process to exit", || {
        pair.transfer_and_verify_message(source, destination, 3);
        find_copy_process().is_none().then_some(())
    });
    assert_no_fallback();
}

/// Returns the buffer of a receive that stayed pending until its NIC was up again.
fn complete_receive_through_recovered_nic(pair: &CommPair) -> Buffer {
    let [_, destination] = transfer_first_message(pair);
    cu!(mockSetContextBlocked(1));
    set_all_nics_down(pair);
    let receive_request = start_pending_receive(pair, destination, 5);
    set_port_active(pair.host, "mlx5_1", true);
    pair.receiver.wait_for_request(receive_request);
    gpu::verify_buffer(destination.buffer, 5).unwrap();
    destination.buffer
}

fn check_recovered_nic(pair: &CommPair) {
    let buffer = complete_receive_through_recovered_nic(pair);
    assert_eq!(cu!(mockGetBlockedCallCount(out)), 1);
    gpu::fill_buffer(buffer, 6);
    cu!(mockSetContextBlocked(0));
    wait_until("the blocked call", || (cu!(mockGetBlockedCallCount(out)) == 0).then_some(()));
    assert_never("a late write by the canceled copy", || gpu::verify_buffer(buffer, 6).err());
}

fn check_slow_start(pair: &CommPair) {
    complete_receive_through_recovered_nic(pair);
    wait_until("the copy process to exit", || find_copy_process().is_none().then_some(()));
    assert_no_fallback();
}

/// The second of three lines spans two mappings.
fn check_flag_order(pair: &CommPair) {
    let source = pair.sender.allocate_region(384, 1);
    let destination =
        pair.receiver.register_buffer(gpu::alloc_segments(2)).slice(SEGMENT_BYTES - 192, 384);
    let receive_request = wait_until("a receive", || {
        pair.net.irecv_polled(pair.receiver.comm, destination, 0).unwrap()
    });
    pair.sender.try_transfer(source).unwrap();
    pair.receiver.wait_for_request(receive_request);
    gpu::verify_buffer(destination.buffer, 1).unwrap();
    let write_log = fs::read_to_string(pair.host.scratch_dir().join("writes")).unwrap();
    let [first_offset, flag_offset, tail_offset] = [192, 72, 64].map(|len| SEGMENT_BYTES - len);
    let expected_writes =
        format!("{first_offset}+120 {flag_offset}+8 {tail_offset}+64 0+56 56+8 64+120 184+8");
    assert_eq!(Vec::from_iter(write_log.lines()).join(" "), expected_writes);
}

fn check_descriptors(pair: &CommPair) {
    let (job_socket, _peer_socket) = UnixStream::pair().unwrap();
    rustix::io::fcntl_setfd(&job_socket, rustix::io::FdFlags::empty()).unwrap();
    transfer_first_message(pair);
    let job_targets = list_descriptor_targets(std::process::id() as i32);
    let job_socket_target =
        fs::read_link(format!("/proc/self/fd/{}", job_socket.as_raw_fd())).unwrap();
    for target in list_descriptor_targets(find_copy_process().unwrap()) {
        assert_ne!(Path::new(&target), job_socket_target);
        let is_job_file = job_targets.contains(&target);
        assert!(!is_job_file || target == "/dev/null" || target.contains("mock-cuda"), "{target}");
    }
}

fn check_thread_exit(pair: &CommPair) {
    let [source, destination] = register_buffers(pair, || gpu::alloc_buffer(4096));
    let (net, send_comm) = (&pair.net, pair.sender.comm);
    let receive_request = pair.receiver.post_request(destination, 0);
    thread::scope(|scope| {
        scope.spawn(|| TestComm::new(net, send_comm, true).try_transfer(source).unwrap());
    });
    let pid = find_copy_process().unwrap();
    pair.receiver.wait_for_request(receive_request);
    pair.transfer_and_verify_message(source, destination, 2);
    assert_eq!(find_copy_process(), Some(pid));
    assert_no_fallback();
}

fn check_deregistration(pair: &CommPair) {
    transfer_first_message(pair);
    pair.register_and_transfer_buffers(gpu::alloc_segments(1), gpu::alloc_segments(1), 2);
    assert!(count_imports() > 0);
    assert_eq!(count_export_descriptors(), 2);
    pair.sender.deregister_all_mrs();
    pair.receiver.deregister_all_mrs();
    assert_eq!((count_imports(), count_export_descriptors()), (0, 0));
}

fn check_unmapping(pair: &CommPair) {
    let buffers @ [source, destination] = register_buffers(pair, || gpu::alloc_segments(1));
    pair.transfer_and_verify_message(source, destination, 1);
    buffers.iter().for_each(|registered_buffer| gpu::unmap_range(registered_buffer.buffer));
    wait_until("the release", || (count_imports() + count_export_descriptors() == 0).then_some(()));
    buffers.iter().for_each(|registered_buffer| _ = gpu::map_range(registered_buffer.buffer, true));
    pair.transfer_and_verify_message(source, destination, 2);
    assert_no_fallback();
}

fn check_descriptor_limit(pair: &CommPair) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
    let buffer_pairs = [(); 100].map(|()| register_buffers(pair, || gpu::alloc_segments(1)));
    for (seed, [source, destination]) in buffer_pairs.into_iter().enumerate() {
        pair.transfer_and_verify_message(source.slice(0, 64), destination.slice(0, 64), seed);
    }
    assert_eq!(count_export_descriptors(), 128 / 8);
    assert_no_fallback();
}

fn assert_fence(pair: &CommPair, end_transfers: impl FnOnce()) {
    let [_, destination] = transfer_first_message(pair);
    signal_copy_process(Signal::STOP);
    start_pending_receive(pair, destination, 5);
    end_transfers();
    assert_eq!(find_copy_process(), None, "the process was not reaped");
    assert_never("a late write", || gpu::verify_buffer(destination.buffer, 1).err());
}

fn check_kill_during_copy(pair: &CommPair) {
    let [_, destination] = transfer_first_message(pair);
    signal_copy_process(Signal::STOP);
    let receive_request = start_pending_receive(pair, destination, 5);
    signal_copy_process(Signal::KILL);
    pair.receiver.wait_for_request(receive_request);
    gpu::verify_buffer(destination.buffer, 5).unwrap();
    assert_fallback(pair, "was killed");
    assert_eq!(find_copy_process(), None);
}

fn assert_fallback(pair: &CommPair, expected_cause: &str) {
    let [source, destination] = transfer_first_message(pair);
    pair.transfer_and_verify_message(source, destination, 2);
    let warnings = log::find_records(FALLBACK_WARNING);
    assert_eq!(warnings.len(), 1);
    assert_contains(&warnings[0].text, expected_cause);
}

/// A stopped process cannot react to the end of its socket.
fn stop_copy_process_and_wait(host: &Host) {
    let pair = CommPair::open_comms(host);
    transfer_first_message(&pair);
    signal_copy_process(Signal::STOP);
    host.peer().send_value(&find_copy_process().unwrap());
    host.peer().wait_for_exit();
}

fn kill_job(host: &Host) {
    let pid = host.peer().receive_value();
    host.peer().kill_process();
    wait_until("the copy process to die", || {
        read_process_status(pid).is_none_or(|fields| fields[0] == "Z").then_some(())
    });
}

fn send_through_distant_nic(host: &Host) {
    gpu::init_cuda();
    let sender = TestComm::connect_to_peer(&host.open_plugin(None).init().unwrap(), 0, host.peer());
    let source = sender.register_buffer(gpu::alloc_buffer(SEGMENT_BYTES));
    set_port_active(host, "mlx5_0", false);
    cu!(mockSetContextBlocked(1));
    sender.transfer_and_verify_message(source, 1);
    let nic_counters = &host.open_mock_nics().collect_report().devices["mlx5_1"];
    assert!(nic_counters.gpu_bytes_sent >= SEGMENT_BYTES as u64);
    assert_eq!(find_copy_process(), None);
    host.peer().wait_at_barrier("received");
}

fn receive_over_tcp(host: &Host) {
    let receiver =
        TestComm::accept_from_peer(&host.open_plugin(None).init().unwrap(), 0, host.peer());
    receiver.transfer_and_verify_message(receiver.allocate_region(SEGMENT_BYTES, 0), 1);
    host.peer().wait_at_barrier("received");
}
