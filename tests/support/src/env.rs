//! A host process's environment variables, and the libraries that it can load.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use mock_verbs::{Device, Fabric};

pub(crate) const NIC_FILE_VARIABLE: &str = "MOCK_VERBS";

/// Returns the path of a file that cargo built beside the test binary, such as `librustnet.so`.
pub fn get_artifact_path(file_name: &str) -> PathBuf {
    env::current_exe().expect("the test binary has a path").with_file_name(file_name)
}

/// Whether this is the disposable guest of `ci/guest`, whose network a case may change.
pub fn is_guest() -> bool {
    env::var_os("RUSTNET_GUEST").is_some()
}

/// Returns a mock InfiniBand HCA for `host_index` on `rail_index`. PCI slots and addresses differ
/// between hosts.
pub fn make_infiniband_hca(host_index: u8, rail_index: u8) -> Device {
    Device::new_infiniband(&format!("mlx5_{rail_index}"), 16 * host_index + rail_index)
}

/// Returns a mock RoCE HCA for `host_index`, in the subnet 198.18.`rail_index`.0/24.
pub fn make_roce_hca(host_index: u8, rail_index: u8) -> Device {
    Device::new_roce(
        &format!("mlx5_{rail_index}"),
        16 * host_index + rail_index,
        &format!("198.18.{rail_index}.{}", host_index + 1),
    )
}

/// The variables, libraries and mock NICs of one host.
#[derive(Clone)]
pub struct Env {
    variables: BTreeMap<String, String>,
    /// Keyed by the name that is passed to `dlopen`. `None` makes `dlopen` fail.
    libraries: BTreeMap<String, Option<PathBuf>>,
    nics: Option<Vec<Device>>,
}

impl Default for Env {
    /// A machine with loopback only: no verbs, no CUDA, and none of the caller's `NCCL_*` settings.
    fn default() -> Self {
        Self { variables: BTreeMap::new(), libraries: BTreeMap::new(), nics: None }
            .set("NCCL_SOCKET_IFNAME", "=lo")
            .set("NCCL_DEBUG", "INFO")
            .set("NCCL_RUSTNET_STATS_DIR", "{scratch}/stats")
            .with_library("librustnet.so", get_artifact_path("librustnet.so"))
            .without_library("libibverbs.so.1")
            .without_library("libcuda.so.1")
            .without_library("libnvidia-ml.so.1")
    }
}

impl Env {
    /// Sets a variable. `{scratch}` in `value` expands to the directory that the case's hosts
    /// share.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.insert(name.into(), value.to_string());
        self
    }

    pub fn unset(mut self, name: &str) -> Self {
        self.variables.remove(name);
        self
    }

    /// Makes `dlopen(name)` find `file_path`.
    pub fn with_library(mut self, name: &str, file_path: PathBuf) -> Self {
        self.libraries.insert(name.into(), Some(file_path));
        self
    }

    /// Makes `dlopen(name)` fail, even where that library is installed.
    pub fn without_library(mut self, name: &str) -> Self {
        self.libraries.insert(name.into(), None);
        self
    }

    /// Lets `dlopen(name)` find the installed library.
    pub fn with_system_library(mut self, name: &str) -> Self {
        self.libraries.remove(name);
        self
    }

    /// Gives the host mock NICs. All hosts of a case are on one fabric.
    pub fn with_nics(self, devices: impl IntoIterator<Item = Device>) -> Self {
        let env = Self { nics: Some(devices.into_iter().collect()), ..self };
        let library_names = ["libibverbs.so", "libibverbs.so.1", "libmlx5.so", "libmlx5.so.1"];
        library_names
            .iter()
            .fold(env, |env, name| env.with_library(name, get_artifact_path("libmock_verbs.so")))
    }

    pub fn has_nics(&self) -> bool {
        self.nics.is_some()
    }

    pub(crate) fn apply_to_command(
        &self,
        command: &mut Command,
        scratch_dir: &Path,
        host_dir: &Path,
    ) -> io::Result<()> {
        for (name, file_path) in &self.libraries {
            match file_path {
                Some(file_path) => symlink(
                    fs::canonicalize(file_path).map_err(add_path_context(file_path))?,
                    host_dir.join(name),
                )?,
                // The loader fails on an empty file, and searches no further.
                None => fs::write(host_dir.join(name), "")?,
            }
        }
        let inherited_library_path = env::var_os("LD_LIBRARY_PATH");
        let search_paths = [host_dir.into()]
            .into_iter()
            .chain(inherited_library_path.iter().flat_map(env::split_paths));
        command.env("LD_LIBRARY_PATH", env::join_paths(search_paths).map_err(io::Error::other)?);
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"NCCL_") {
                command.env_remove(name);
            }
        }
        if let Some(devices) = &self.nics {
            let name = host_dir.file_name().unwrap_or_default().to_string_lossy();
            command.env(
                NIC_FILE_VARIABLE,
                Fabric::from_dir(scratch_dir).add_host(&name, devices.clone()).file_path(),
            );
        }
        for (name, value) in &self.variables {
            command.env(name, value.replace("{scratch}", &scratch_dir.to_string_lossy()));
        }
        Ok(())
    }
}

fn add_path_context(file_path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", file_path.display()))
}
