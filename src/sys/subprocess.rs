//! Runs a request in a child process, so that a hang or a crash loses only the response.
//!
//! Requests and responses are lines of JSON. The exit status is not used, because it is lost if the
//! application ignores SIGCHLD or reaps every child.

use std::io::{self, Read, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The time before the deadline that is reserved for the driver's cleanup of a killed child.
pub const EXIT_TIMEOUT: Duration = Duration::from_millis(500);
const READ_TIMEOUT: Duration = Duration::from_millis(50);
const KILL_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Sends `request` to `command`, and returns its last response by `deadline`. A child that is still
/// running [`EXIT_TIMEOUT`] before that is killed.
pub fn run_request<Response: DeserializeOwned>(
    mut command: Command,
    request: &impl Serialize,
    deadline: Instant,
) -> io::Result<Option<Response>> {
    let (mut parent_socket, child_socket) = UnixStream::pair()?;
    parent_socket.set_read_timeout(Some(READ_TIMEOUT))?;
    // Sent while this process holds both sockets, so it cannot raise SIGPIPE.
    parent_socket.write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
    let child_socket = OwnedFd::from(child_socket);
    let mut child = command
        .stdin(child_socket.try_clone()?)
        .stdout(child_socket)
        .stderr(Stdio::null())
        .spawn()?;
    drop(command);
    let output = read_output(&mut child, &mut parent_socket, deadline - EXIT_TIMEOUT);
    terminate_child(child, Some(deadline));
    Ok(output.rsplit(|&byte| byte == b'\n').find_map(|line| serde_json::from_slice(line).ok()))
}

/// In the child: reads the request from stdin, and arranges for SIGKILL when the parent dies.
pub fn read_request<Request: DeserializeOwned>() -> io::Result<Request> {
    request_kill_on_parent_exit()?;
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// In the child: arranges for SIGKILL when the thread that spawned it exits.
pub fn request_kill_on_parent_exit() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// In the child, before it opens any descriptor: closes all but the standard streams, since the
/// application's need not be close-on-exec.
pub(super) fn close_inherited_descriptors() -> io::Result<()> {
    let parse_fd = |entry: fs::DirEntry| entry.file_name().to_str()?.parse::<RawFd>().ok();
    let fds = Vec::from_iter(fs::read_dir("/proc/self/fd")?.flatten().filter_map(parse_fd));
    for fd in fds.into_iter().filter(|&fd| fd > libc::STDERR_FILENO) {
        // SAFETY: nothing in this process owns it. The directory's own is already closed.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// In the child: writes `response` to stdout. It supersedes any earlier response.
pub fn write_response(response: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(response) {
        // The first newline terminates any partial line that a library has printed.
        let _ = writeln!(io::stdout(), "\n{line}");
    }
}

/// Reads until the child exits or `deadline` passes. EOF alone is not sufficient, because another
/// fork of the application may hold the child's socket.
fn read_output(child: &mut Child, stream: &mut UnixStream, deadline: Instant) -> Vec<u8> {
    let mut output = Vec::new();
    let mut buffer = [0; 4096];
    while Instant::now() < deadline {
        let is_running = matches!(child.try_wait(), Ok(None));
        match stream.read(&mut buffer) {
            Ok(len @ 1..) => output.extend(&buffer[..len]),
            Err(_) if is_running => {}
            _ => break,
        }
    }
    output
}

/// Kills `child`, and waits until it is reaped or `deadline` passes. Returns its status if known.
pub(super) fn terminate_child(mut child: Child, deadline: Option<Instant>) -> Option<ExitStatus> {
    // An error means that the application has reaped the child, whose PID may have been reused.
    while let Ok(None) = child.try_wait() {
        let _ = child.kill();
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            // The child is blocked in the driver, and terminates when that call returns.
            let _ = thread::Builder::new().name("rustnet-reap".into()).spawn(move || child.wait());
            return None;
        }
        thread::sleep(KILL_POLL_INTERVAL);
    }
    child.try_wait().ok()?
}
