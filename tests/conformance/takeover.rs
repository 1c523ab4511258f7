//! Other threads take over the lock of a comm that a polling thread has retained.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use rustnet_host::{RegisteredBuffer, Request};
use rustnet_test::{TestCase, TestComm, fill_buffer, verify_buffer, wait_until};

use crate::fixture::{Fixture, HostContext, KIB};

/// More calls than restore a revoked bias.
const POLL_COUNT: usize = 200;

/// When `membarrier` starts to fail.
#[derive(Clone, Copy, PartialEq)]
enum MembarrierFailureTime {
    Never,
    BeforeRegistration,
    AfterRegistration,
}

pub fn list_cases() -> Vec<TestCase> {
    let failure_times = [
        ("", MembarrierFailureTime::Never),
        ("_without_membarrier", MembarrierFailureTime::BeforeRegistration),
        ("_after_membarrier_is_revoked", MembarrierFailureTime::AfterRegistration),
    ];
    Vec::from(failure_times.map(|(suffix, failure_time)| {
        let name = format!("takeover_keeps_messages_intact{suffix}");
        Fixture::new_infiniband().make_single_host_case(&name, move |context| {
            let connection = Connection::open_connection(context, failure_time);
            check_sleeping_owner(&connection);
            check_concurrent_registration(&connection);
            check_close_after_owner_exit(connection);
        })
    }))
}

/// Makes `membarrier` fail with `EPERM` in every thread. Returns false if there is no seccomp.
fn forbid_membarrier() -> bool {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    let create_instruction = |code: u32, jump_if_false, operand| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: jump_if_false,
        k: operand,
    };
    let mut filter = [
        create_instruction(BPF_LD | BPF_ABS, 0, 0),
        create_instruction(BPF_JMP | BPF_JEQ, 1, libc::SYS_membarrier as u32),
        create_instruction(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        create_instruction(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: `program` points to `filter`, and the kernel copies both during the call.
    unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) == 0 }
}

/// Whether the plugin's thread that registers the process for `membarrier` is still running.
fn is_registering() -> bool {
    fs::read_dir("/proc/self/task").unwrap().flatten().any(|task| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.contains("barrier"))
    })
}

struct Connection {
    sender: TestComm,
    receiver: TestComm,
    source: RegisteredBuffer,
    destination: RegisteredBuffer,
}

impl Connection {
    fn open_connection(context: &HostContext, failure_time: MembarrierFailureTime) -> Self {
        let forbid_membarrier_at = |current_time| {
            if failure_time == current_time && !forbid_membarrier() {
                rustnet_test::skip_case("this kernel or emulator has no seccomp");
            }
        };
        forbid_membarrier_at(MembarrierFailureTime::BeforeRegistration);
        let (sender, receiver) = TestComm::connect_pair(&context.net, 0, 0);
        let [source, destination] = [&sender, &receiver].map(|comm| comm.allocate_region(KIB, 0));
        wait_until("the registration for membarrier", || (!is_registering()).then_some(()));
        forbid_membarrier_at(MembarrierFailureTime::AfterRegistration);
        Self { sender, receiver, source, destination }
    }

    /// Posts a receive, and polls it until this thread has retained the comm's lock.
    fn post_and_poll_recv(&self) -> Request {
        let request = self.receiver.post_request(self.destination, 0);
        (0..POLL_COUNT).for_each(|_| assert!(self.receiver.net.test(request).unwrap().is_none()));
        request
    }

    /// As [`Self::post_and_poll_recv`], on a thread that then ends.
    fn post_on_another_thread(&self) -> Request {
        let (net, comm, destination) = (&self.receiver.net, self.receiver.comm, self.destination);
        let post_and_poll_recv = || {
            let request = TestComm::new(net, comm, false).post_request(destination, 0);
            (0..POLL_COUNT).for_each(|_| assert!(net.test(request).unwrap().is_none()));
            request
        };
        thread::scope(|scope| scope.spawn(post_and_poll_recv).join().unwrap())
    }

    fn complete_recv(&self, request: Request, seed: usize) {
        fill_buffer(self.source.buffer, seed);
        self.sender.wait_for_request(self.sender.post_request(self.source, 0));
        self.receiver.wait_for_request(request);
        verify_buffer(self.destination.buffer, seed).unwrap();
    }
}

/// The owner is blocked in a join while another thread registers memory and polls its request.
fn check_sleeping_owner(connection: &Connection) {
    let (net, comm) = (&connection.receiver.net, connection.receiver.comm);
    let buffer = connection.receiver.allocate_buffer(KIB);
    for seed in 1..=4 {
        let request = connection.post_and_poll_recv();
        let use_comm = || {
            if seed % 2 == 0 {
                net.dereg_mr(comm, net.reg_mr(comm, buffer).unwrap()).unwrap();
            }
            assert!(net.test(request).unwrap().is_none());
        };
        thread::scope(|scope| scope.spawn(use_comm).join().unwrap());
        connection.complete_recv(request, seed);
    }
}

/// NCCL's service thread registers memory while its progress thread transfers.
fn check_concurrent_registration(connection: &Connection) {
    let (net, comm) = (&connection.receiver.net, connection.receiver.comm);
    let (buffer, is_finished) = (connection.receiver.allocate_buffer(KIB), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the transfers", || {
                net.dereg_mr(comm, net.reg_mr(comm, buffer).unwrap()).unwrap();
                thread::sleep(Duration::from_micros(100));
                is_finished.load(Ordering::Relaxed).then_some(())
            })
        });
        (0..50).for_each(|seed| connection.complete_recv(connection.post_and_poll_recv(), seed));
        is_finished.store(true, Ordering::Relaxed);
    });
}

/// On an abort, the progress thread ends with a request in flight, and the service thread closes.
fn check_close_after_owner_exit(connection: Connection) {
    let request = connection.post_on_another_thread();
    let Connection { sender, receiver, .. } = connection;
    receiver.close_comm();
    assert!(sender.net.test(request).is_err(), "the request outlived its comm");
}
