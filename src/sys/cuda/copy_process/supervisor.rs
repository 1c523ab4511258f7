//! Starts, kills and reaps a copy process.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};

use super::protocol::{ControlRequest, ROLE_VARIABLE, Response, StartRequest, VERSION};
use crate::sys::cuda::Gpu;
use crate::sys::cuda::ipc::ExportError;
use crate::sys::packet_socket::PacketSocket;
use crate::sys::{loader, subprocess};

/// Includes `cuInit` and the creation of a context, which take seconds on a host with eight GPUs.
const START_TIMEOUT: Duration = Duration::from_secs(15);
/// A process that takes longer for any later request is killed.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the copy process did not perform a copy.
#[derive(Clone, Debug, thiserror::Error)]
pub(in crate::sys::cuda) enum CopyProcessError {
    #[error("it cannot be started: {0}")]
    Spawn(Arc<io::Error>),
    #[error("it cannot create a CUDA context: {0}")]
    Context(String),
    #[error("it does not respond: {0}")]
    Unresponsive(Arc<io::Error>),
    #[error("it has exited or was killed")]
    Exited,
    #[error("it was stopped")]
    Stopped,
    #[error("it has no channel: {0}")]
    Channel(Arc<io::Error>),
    #[error("the memory cannot be exported: {0}")]
    Export(#[from] ExportError),
    #[error("the memory is on {0}")]
    OtherGpu(Gpu),
    #[error("its request failed: {0}")]
    Request(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Starting,
    Running,
    /// Reaped, or never started.
    Exited,
}

/// The job's handle to one copy process.
pub(in crate::sys::cuda) struct CopyProcess {
    control_socket: PacketSocket,
    /// Held from a control request until its response.
    request_lock: Mutex<()>,
    status: Mutex<Status>,
    status_condvar: Condvar,
    /// Set when the process is to be killed, or has exited.
    exit_cause: OnceLock<CopyProcessError>,
}

impl CopyProcess {
    /// Starts a process for `gpu` in the background.
    pub fn start_process(gpu: Gpu, pci_address: String) -> Result<Arc<Self>, CopyProcessError> {
        let (control_socket, child_socket) =
            PacketSocket::create_pair().map_err(make_spawn_error)?;
        let process = Arc::new(Self {
            control_socket,
            request_lock: Mutex::new(()),
            status: Mutex::new(Status::Starting),
            status_condvar: Condvar::new(),
            exit_cause: OnceLock::new(),
        });
        let supervised_process = Arc::clone(&process);
        thread::Builder::new()
            .name("rustnet-parent".into())
            .spawn(move || supervised_process.supervise_child(gpu, pci_address, child_socket))
            .map_err(make_spawn_error)?;
        Ok(process)
    }

    /// The parent death signal is sent when the thread that spawned the child exits, so this thread
    /// runs until it has reaped the child.
    fn supervise_child(&self, gpu: Gpu, pci_address: String, child_socket: PacketSocket) {
        let start_time = Instant::now();
        match spawn_child(child_socket) {
            Ok(child) => {
                let pid = child.id();
                tracing::debug!(%gpu, pid, pci_address, "spawned a copy process");
                match self.initialize_child(pci_address) {
                    Ok(()) => {
                        let start_duration = start_time.elapsed();
                        tracing::info!(pid, ?start_duration, "started a copy process for {gpu}");
                        self.set_status(Status::Running);
                        self.control_socket.wait_for_shutdown();
                        self.request_kill(CopyProcessError::Exited);
                    }
                    Err(error) => self.request_kill(error),
                }
                let exit_status = subprocess::terminate_child(child, None);
                let cause = self.get_exit_cause();
                tracing::debug!(%gpu, pid, ?exit_status, %cause, "reaped the copy process");
            }
            Err(error) => self.request_kill(make_spawn_error(error)),
        }
        self.set_status(Status::Exited);
    }

    fn initialize_child(&self, pci_address: String) -> Result<(), CopyProcessError> {
        let exchange_messages = || {
            self.control_socket.set_timeout(START_TIMEOUT)?;
            self.control_socket
                .send_message(&StartRequest { version: VERSION.into(), pci_address }, &[])?;
            _ = self.control_socket.receive_message::<Response>()?;
            tracing::debug!("the copy process is initializing CUDA");
            let (response, _) = self.control_socket.receive_message::<Response>()?;
            self.control_socket.set_timeout(RESPONSE_TIMEOUT).map(|()| response)
        };
        exchange_messages().map_err(convert_socket_error)?.map_err(CopyProcessError::Context)
    }

    fn set_status(&self, status: Status) {
        *self.status.lock() = status;
        self.status_condvar.notify_all();
    }

    fn get_exit_cause(&self) -> CopyProcessError {
        self.exit_cause.get().cloned().unwrap_or(CopyProcessError::Exited)
    }

    /// Blocks until the process has a CUDA context. If this fails, the process has been reaped.
    pub fn wait_until_running(&self) -> Result<(), CopyProcessError> {
        let is_in_transition = |status: &mut Status| match status {
            Status::Starting => true,
            Status::Running => self.exit_cause.get().is_some(),
            Status::Exited => false,
        };
        let mut status = self.status.lock();
        self.status_condvar.wait_while(&mut status, is_in_transition);
        if *status == Status::Running { Ok(()) } else { Err(self.get_exit_cause()) }
    }

    /// Makes the supervisor thread kill and reap the process. Only the first `cause` is kept.
    pub fn request_kill(&self, cause: CopyProcessError) {
        self.exit_cause.get_or_init(|| cause);
        self.control_socket.shut_down();
    }

    /// Kills the process, and returns the first cause when it can no longer access GPU memory.
    pub(super) fn kill_and_reap_process(&self, cause: CopyProcessError) -> CopyProcessError {
        self.request_kill(cause);
        self.status_condvar.wait_while(&mut self.status.lock(), |status| *status != Status::Exited);
        self.get_exit_cause()
    }

    /// Blocks until the process has been reaped, or `timeout` has passed.
    pub(super) fn wait_for_exit(&self, timeout: Duration) {
        let is_alive = |status: &mut Status| *status != Status::Exited;
        self.status_condvar.wait_while_for(&mut self.status.lock(), is_alive, timeout);
    }

    /// Sends `request`, and waits for its response. With no response, the process is killed.
    pub(super) fn send_request(
        &self,
        request: &ControlRequest,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(), CopyProcessError> {
        let _request_guard = self.request_lock.lock();
        let socket = &self.control_socket;
        match socket.send_message(request, fds).and_then(|()| socket.receive_message::<Response>())
        {
            Ok((response, _)) => response.map_err(CopyProcessError::Request),
            Err(error) => {
                self.request_kill(convert_socket_error(error));
                Err(self.get_exit_cause())
            }
        }
    }
}

fn spawn_child(child_socket: PacketSocket) -> io::Result<Child> {
    loader::make_self_exec_command()
        .ok_or(io::ErrorKind::NotFound)?
        .env(ROLE_VARIABLE, "1")
        // The process launches no kernel, and gives each of its streams a hardware queue.
        .env("CUDA_MODULE_LOADING", "LAZY")
        .env_remove("CUDA_DEVICE_MAX_CONNECTIONS")
        // A signal to the job's process group, which the job may handle, must not end the process.
        .process_group(0)
        .stdin(child_socket.as_fd().try_clone_to_owned()?)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
}

fn make_spawn_error(error: io::Error) -> CopyProcessError {
    CopyProcessError::Spawn(Arc::new(error))
}

pub(super) fn convert_socket_error(error: io::Error) -> CopyProcessError {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => CopyProcessError::Exited,
        _ => CopyProcessError::Unresponsive(Arc::new(error)),
    }
}
