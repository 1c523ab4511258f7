//! The API through which tests control the mock. A failure here is a fixture error, so it panics.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::{fs::symlink, net::UnixStream};
use std::path::{Path, PathBuf};
use std::{env, fs};

use tempfile::TempDir;

use crate::description::{Description, Device};
use crate::report::{Command, Report};

/// The environment variable that holds the path of a process's host file.
pub(crate) const HOST_VARIABLE: &str = "MOCK_VERBS";
const LIBRARY_DIR: &str = "lib";

/// An isolated network: a directory of host files and Unix sockets.
pub struct Fabric {
    directory: PathBuf,
    _temp_dir: Option<TempDir>,
}

impl Fabric {
    /// Creates a fabric in a temporary directory, which is removed on drop.
    pub fn new() -> Self {
        let directory = TempDir::with_prefix("fabric").expect("cannot create the fabric directory");
        Self { directory: Self::from_dir(directory.path()).directory, _temp_dir: Some(directory) }
    }

    /// Uses `directory`, which may already contain a fabric.
    pub fn from_dir(directory: &Path) -> Self {
        let fabric = Self { directory: directory.into(), _temp_dir: None };
        let library_path = env::current_exe()
            .expect("cannot get the test executable's path")
            .with_file_name("libmock_verbs.so");
        assert!(library_path.exists(), "{} has not been built", library_path.display());
        fs::create_dir_all(fabric.library_dir()).expect("cannot create the library directory");
        for name in ["libibverbs.so", "libibverbs.so.1", "libmlx5.so", "libmlx5.so.1"] {
            // Another process may have created the link first.
            let link = fabric.library_dir().join(name);
            assert!(symlink(&library_path, &link).is_ok() || link.exists(), "cannot link {name}");
        }
        fabric
    }

    /// The directory that contains the mock under each library name that callers load.
    pub fn library_dir(&self) -> PathBuf {
        self.directory.join(LIBRARY_DIR)
    }

    pub fn add_host(&self, name: &str, devices: Vec<Device>) -> Host {
        let host = Host::open_file(&self.directory.join(format!("{name}.json")));
        host.write_description(&Description { devices, gpu_copier: None });
        host
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

/// A set of devices, and the processes that use them.
#[derive(Clone, Debug)]
pub struct Host {
    file: PathBuf,
}

impl Host {
    /// Opens the host that `file` describes. The host's own processes may call this too.
    pub fn open_file(file: &Path) -> Self {
        Self { file: file.into() }
    }

    /// The path of the host file.
    pub fn file_path(&self) -> &Path {
        &self.file
    }

    /// Returns the environment variables that attach a process to this host.
    pub fn get_env(&self) -> [(&'static str, OsString); 2] {
        [
            (HOST_VARIABLE, self.file.clone().into()),
            ("LD_LIBRARY_PATH", self.file.with_file_name(LIBRARY_DIR).into()),
        ]
    }

    /// Applies `apply_change` to the device `name` in every process of this host, and raises the
    /// async events that hardware would.
    pub fn modify_device(&self, name: &str, apply_change: impl FnOnce(&mut Device)) {
        let mut description =
            Description::read_file(&self.file).expect("cannot read the host file");
        let device = description.devices.iter_mut().find(|device| device.name == name);
        apply_change(
            device.unwrap_or_else(|| panic!("{} has no device {name}", self.file.display())),
        );
        self.write_description(&description);
        self.send_command(&Command::Reload);
    }

    /// Moves the QP `qp_num` to the error state, and raises `IBV_EVENT_QP_FATAL`.
    pub fn fail_queue_pair(&self, qp_num: u32) {
        self.send_command(&Command::FailQueuePair(qp_num));
    }

    /// Empties [`Report::registrations`], which otherwise grows for as long as a process runs.
    pub fn clear_registrations(&self) {
        self.send_command(&Command::ClearRegistrations);
    }

    /// Sums the reports of this host's processes, running or exited. A killed process has no
    /// report.
    pub fn collect_report(&self) -> Report {
        self.send_command(&Command::Report)
    }

    fn write_description(&self, description: &Description) {
        // The rename is atomic, because a starting process may be reading the file.
        let temp_path = self.file.with_extension("tmp");
        fs::write(&temp_path, serde_json::to_vec(description).expect("JSON"))
            .expect("cannot write the host file");
        fs::rename(temp_path, &self.file).expect("cannot write the host file");
    }

    fn send_command(&self, command: &Command) -> Report {
        let mut total_report = Report::default();
        for socket in list_files(&self.file, "control") {
            if socket.with_extension("").with_extension("json") != self.file {
                continue;
            }
            let query_process = || {
                let mut stream = UnixStream::connect(&socket).ok()?;
                writeln!(stream, "{}", serde_json::to_string(command).ok()?).ok()?;
                serde_json::from_reader(std::io::BufReader::new(stream)).ok()
            };
            let read_exit_report =
                || serde_json::from_slice(&fs::read(socket.with_extension("report")).ok()?).ok();
            total_report += query_process().or_else(read_exit_report).unwrap_or_default();
        }
        total_report
    }
}

/// Lists the files with `extension` in the fabric directory that contains `host_file`.
pub(crate) fn list_files(host_file: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(host_file.with_file_name("")).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|file_extension| file_extension == extension))
        .collect()
}
