//! The interface that a test body uses inside its host process.

use std::cell::{OnceCell, RefCell};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use rustix::process::{Pid, Signal, kill_process};
use rustnet_host::{BootstrapChannel, Plugin};
use serde::{Serialize, de::DeserializeOwned};

use crate::env::NIC_FILE_VARIABLE;
use crate::wait_until;

/// The exit code of a host that skips its case. Its last line of output is the reason.
pub(crate) const SKIP_EXIT_CODE: i32 = 77;

/// Ends the case, which is reported as ignored with `reason`.
pub fn skip_case(reason: &str) -> ! {
    println!("{reason}");
    process::exit(SKIP_EXIT_CODE)
}

/// Counts open descriptors, except the files that the plugin opens each second for its metrics.
pub fn count_open_descriptors() -> usize {
    let is_metrics_file = |file_path: &Path| {
        let is_in_directory =
            |directory| file_path.parent().is_some_and(|parent| parent.ends_with(directory));
        ["stats", "statistics", "counters", "hw_counters"].into_iter().any(is_in_directory)
            || file_path.ends_with("comm")
    };
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    entries
        .flat_map(|entry| fs::read_link(entry.path()))
        .filter(|file_path| !is_metrics_file(file_path))
        .count()
}

/// One process of a case.
pub struct Host {
    index: usize,
    scratch_dir: PathBuf,
    peers: Vec<OnceCell<Peer>>,
}

impl Host {
    pub(crate) fn new(index: usize, host_count: usize, scratch_dir: PathBuf) -> Self {
        Self { index, scratch_dir, peers: (0..host_count).map(|_| OnceCell::new()).collect() }
    }

    /// Returns this host's index in its case.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Returns the directory that the case's hosts share. It is removed when the case ends.
    pub fn scratch_dir(&self) -> &Path {
        &self.scratch_dir
    }

    /// Opens the built plugin by name, with the table of ABI `version`, or the latest for `None`.
    pub fn open_plugin(&self, version: Option<u32>) -> Plugin {
        Plugin::load_library("librustnet.so", version).expect("the plugin loads")
    }

    /// Opens this host's mock NICs, to read their records or inject a fault.
    pub fn open_mock_nics(&self) -> mock_verbs::Host {
        mock_verbs::Host::open_file(
            env::var_os(NIC_FILE_VARIABLE).expect("the host has NICs").as_ref(),
        )
    }

    /// Returns the other host of a two-host case.
    pub fn peer(&self) -> &Peer {
        self.get_peer(self.index ^ 1)
    }

    /// Returns host `peer_index`. The first call waits for that host's matching call.
    pub fn get_peer(&self, peer_index: usize) -> &Peer {
        self.peers[peer_index].get_or_init(|| {
            let name =
                format!("{}-{}.socket", self.index.min(peer_index), self.index.max(peer_index));
            let path = self.scratch_dir.join(name);
            let stream = if self.index < peer_index {
                UnixListener::bind(path).and_then(|listener| listener.accept()).unwrap().0
            } else {
                wait_until("the other host", || UnixStream::connect(&path).ok())
            };
            let mut channel = BootstrapChannel::new(stream);
            let pid =
                Pid::from_raw(channel.exchange_value(&(process::id() as i32)).unwrap()).unwrap();
            Peer { channel: channel.into(), pid }
        })
    }
}

/// A channel to another host that bypasses the plugin.
pub struct Peer {
    channel: RefCell<BootstrapChannel>,
    pid: Pid,
}

impl Peer {
    #[track_caller]
    pub fn send_value(&self, value: &impl Serialize) {
        self.channel.borrow_mut().send_value(value).expect("send to the peer host failed");
    }

    #[track_caller]
    pub fn receive_value<T: DeserializeOwned>(&self) -> T {
        self.channel.borrow_mut().receive_value().expect("receive from the peer host failed")
    }

    /// Waits until the other host calls `wait_at_barrier` with the same `step_name`.
    #[track_caller]
    pub fn wait_at_barrier(&self, step_name: &str) {
        self.send_value(&step_name);
        assert_eq!(
            self.receive_value::<String>(),
            step_name,
            "the hosts reached different barriers"
        );
    }

    /// Waits until the other host's process has ended.
    pub fn wait_for_exit(&self) {
        while self.channel.borrow_mut().receive_value::<serde::de::IgnoredAny>().is_ok() {}
    }

    /// Kills the other host. The case must declare that with `TestCase::expect_killed`.
    pub fn kill_process(&self) {
        self.send_signal(Signal::KILL);
        self.wait_for_exit();
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(self.pid, signal).expect("the other host is running");
    }
}
