//! Reports to the test: over a control socket while the process runs, and in a file at exit.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, process};

use rustnet_bindings::verbs::IBV_EVENT_QP_FATAL;

use super::{NIC, Nic, lock, spawn_thread};
use crate::description::Description;
use crate::report::{Command, QueuePairRecord, Report};

static OWNER_PID: OnceLock<u32> = OnceLock::new();

/// Starts the thread that handles commands on this process's control socket.
pub fn start_server(host_file: &Path, process_index: u32) -> io::Result<()> {
    OWNER_PID.get_or_init(process::id);
    let listener =
        UnixListener::bind(host_file.with_extension(format!("{process_index}.control")))?;
    spawn_thread("mock-control", move || {
        for stream in listener.incoming().map_while(Result::ok) {
            if let Err(error) = handle_command(&stream) {
                eprintln!("mock-verbs: control command failed: {error}");
            }
        }
    });
    Ok(())
}

fn handle_command(mut stream: &UnixStream) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    let mut nic = lock();
    let mut report = Report::default();
    match serde_json::from_str(&line)? {
        Command::Report => report = nic.collect_report(),
        Command::Reload => {
            let description = Description::read_file(&nic.host_file)?;
            for (hca_index, device) in description.devices.into_iter().enumerate() {
                nic.update_device(hca_index, device)?;
            }
            nic.wire.ring_doorbell();
        }
        Command::FailQueuePair(qp_num) if nic.qps.contains_key(&qp_num) => {
            nic.fail_qp_with_event(qp_num, IBV_EVENT_QP_FATAL)
        }
        Command::FailQueuePair(_) => {}
        Command::ClearRegistrations => nic.registrations.clear(),
    }
    drop(nic);
    stream.write_all(&serde_json::to_vec(&report)?)
}

/// An ELF destructor, so that it runs after the `atexit` clean-up that it reports on.
#[used]
#[unsafe(link_section = ".fini_array")]
static WRITE_EXIT_REPORT: extern "C" fn() = {
    extern "C" fn write_exit_report() {
        // A forked child has a copy of its parent's NIC, and must not report on it.
        let nic = NIC.get().filter(|_| OWNER_PID.get() == Some(&process::id()));
        if let Some(nic) = nic.and_then(|nic| nic.try_lock_for(Duration::from_secs(1))) {
            let file = nic.host_file.with_extension(format!("{}.report", nic.wire.process_index));
            // The fabric directory may already have been removed.
            let _ = fs::write(file, serde_json::to_vec(&nic.collect_report()).unwrap_or_default());
        }
    }
    write_exit_report
};

impl Nic {
    fn collect_report(&self) -> Report {
        let queue_pairs = self.qps.iter().map(|(&qp_num, qp)| QueuePairRecord {
            qp_num,
            device: self.hcas[qp.hca_index].device.name.clone(),
            state: qp.state,
            attributes: qp.attributes,
            counters: qp.counters,
        });
        Report {
            devices: self.hcas.iter().map(|hca| (hca.device.name.clone(), hca.counters)).collect(),
            queue_pairs: queue_pairs.collect(),
            regions: self.regions.values().map(|region| region.registration.clone()).collect(),
            registrations: self.registrations.clone(),
            cq_count: self.cqs.len(),
            pd_count: self.pds.len(),
            context_count: self.contexts.len(),
            slow_verb_threads: self.slow_verb_threads.clone(),
            violations: self.violations.clone(),
        }
    }
}
