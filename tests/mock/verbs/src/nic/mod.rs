//! The NICs of one process.
//!
//! One lock protects all state. The engine holds it for a whole iteration, and completes all the
//! copies that it started before it unlocks. So a receive CQE is never visible before its data, and
//! memory is never accessed after the verb that revoked access has returned.

pub mod completion;
mod control;
pub mod copy_process;
mod cuda;
pub mod device;
mod dma;
mod doorbell;
mod engine;
pub mod gpu;
mod injection;
pub mod memory;
mod placement;
pub mod queue_pair;
mod reordering;
pub mod requester;
mod responder;
mod route;
pub mod wire;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{OnceLock, mpsc};
use std::time::Instant;
use std::{env, io, mem, process, ptr, thread};

use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;

use crate::description::Description;
use crate::fabric::HOST_VARIABLE;
use crate::report::Registration;

/// The address of the C structure that the caller holds.
pub type Handle = usize;

static NIC: OnceLock<Mutex<Nic>> = OnceLock::new();

/// The state of all HCAs in this process.
pub struct Nic {
    host_file: PathBuf,
    pub hcas: Vec<device::Hca>,
    contexts: HashMap<Handle, device::Context>,
    /// The context of each PD.
    pds: HashMap<Handle, Handle>,
    regions: HashMap<u32, memory::Region>,
    cqs: HashMap<Handle, completion::CompletionQueue>,
    qps: HashMap<u32, queue_pair::QueuePair>,
    last_qp_index: u32,
    /// The QPs that the engine should process now.
    ready_qps: VecDeque<u32>,
    /// The deadlines at which a QP becomes ready.
    timers: BTreeSet<(Instant, u32)>,
    wire: wire::Wire,
    /// The writes that are committed at the end of this iteration.
    write_batch: Vec<dma::Write>,
    pending_writes: Vec<placement::PendingWrite>,
    /// Has a fixed seed, so that packet loss is as reproducible as timing allows.
    loss_rng: fastrand::Rng,
    registrations: Vec<Registration>,
    slow_verb_threads: BTreeSet<String>,
    violations: Vec<String>,
}

/// Joins the fabric on first use. Returns false if `MOCK_VERBS` is unset and no fabric was joined.
pub fn ensure_started() -> bool {
    let Some(file) = env::var_os(HOST_VARIABLE) else { return NIC.get().is_some() };
    NIC.get_or_init(|| {
        Mutex::new(
            Nic::new(file.clone().into()).unwrap_or_else(|error| panic!("{file:?}: {error}")),
        )
    });
    true
}

/// Locks the NIC, blocking until it is initialized.
pub fn lock() -> MutexGuard<'static, Nic> {
    NIC.wait().lock()
}

impl Nic {
    fn new(host_file: PathBuf) -> io::Result<Self> {
        let host_file = std::path::absolute(host_file)?;
        let (engine_sender, messages) = mpsc::channel();
        let wire = wire::Wire::join_fabric(host_file.with_file_name(""), engine_sender)?;
        // Listen before reading the host file, so that no `Command::Reload` is missed.
        control::start_server(&host_file, wire.process_index)?;
        let sysfs = host_file.with_file_name(format!("{}.sys", wire.process_index));
        let Description { devices, gpu_copier } = Description::read_file(&host_file)?;
        gpu_copier.as_deref().map(copy_process::spawn_copy_process).transpose()?;
        let hcas = devices
            .into_iter()
            .map(|device| device::Hca::new(device, &sysfs))
            .collect::<io::Result<_>>()?;
        spawn_thread("mock-nic", move || engine::run_engine(&messages));
        Ok(Self {
            host_file,
            hcas,
            contexts: HashMap::new(),
            pds: HashMap::new(),
            regions: HashMap::new(),
            cqs: HashMap::new(),
            qps: HashMap::new(),
            last_qp_index: 0,
            ready_qps: VecDeque::new(),
            timers: BTreeSet::new(),
            wire,
            write_batch: Vec::new(),
            pending_writes: Vec::new(),
            loss_rng: fastrand::Rng::with_seed(1),
            registrations: Vec::new(),
            slow_verb_threads: BTreeSet::new(),
            violations: Vec::new(),
        })
    }

    /// Logs and records a verbs usage error.
    fn record_violation(&mut self, message: String) {
        eprintln!("mock-verbs: {message}");
        self.violations.push(message);
    }

    /// Records a verbs usage error, and fails with `errno`.
    pub fn reject_call<T>(&mut self, errno: Errno, message: impl Into<String>) -> Result<T, Errno> {
        self.record_violation(message.into());
        Err(errno)
    }
}

/// Spawns a thread that blocks all signals, and aborts the process if it panics.
fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) {
    let run_body = || {
        // SAFETY: `sigfillset` initializes the set before it is used.
        unsafe {
            let mut all_signals = mem::zeroed();
            libc::sigfillset(&mut all_signals);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all_signals, ptr::null_mut());
        }
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err() {
            process::abort();
        }
    };
    thread::Builder::new()
        .name(name.into())
        .spawn(run_body)
        .expect("cannot spawn a mock NIC thread");
}
