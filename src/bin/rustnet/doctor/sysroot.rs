//! The node's files, under `--sysroot`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const NVIDIA_PCI_VENDOR_ID: &str = "0x10de";
/// The PCI base class of display controllers.
const DISPLAY_PCI_CLASS_PREFIX: &str = "0x03";

/// The directory that contains `sys`, `proc` and `etc`.
pub struct Sysroot {
    root: PathBuf,
}

impl Sysroot {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    /// Returns a file's trimmed text. `path` is relative to the root, or one that this type
    /// returned. An error names the file.
    pub fn read_text(&self, path: impl AsRef<Path>) -> io::Result<String> {
        let path = self.root.join(path);
        let text = fs::read_to_string(&path).map_err(|error| add_path_context(error, &path))?;
        Ok(text.trim().into())
    }

    /// Like the function [`list_directory`], for a path relative to the root.
    pub fn list_directory(&self, path: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
        list_directory(&self.root.join(path))
    }

    /// Returns the NVIDIA GPUs on the PCI bus, whether or not a driver is bound to them.
    pub fn list_gpus(&self) -> io::Result<Vec<PathBuf>> {
        let mut devices = self.list_directory("sys/bus/pci/devices")?;
        devices.retain(|device| {
            let read_attribute = |name| self.read_text(device.join(name)).unwrap_or_default();
            read_attribute("vendor") == NVIDIA_PCI_VENDOR_ID
                && read_attribute("class").starts_with(DISPLAY_PCI_CLASS_PREFIX)
        });
        Ok(devices)
    }

    /// Returns the kernel's RDMA devices, whether or not this process can open them.
    pub fn list_rdma_devices(&self) -> io::Result<Vec<PathBuf>> {
        // The class exists only once an RDMA driver is loaded.
        match self
            .list_directory("sys/class")?
            .iter()
            .find(|class_directory| class_directory.ends_with("infiniband"))
        {
            Some(class_directory) => list_directory(class_directory),
            None => Ok(Vec::new()),
        }
    }
}

/// Returns the environment variable `name`. As in NCCL, an empty one is unset.
pub fn read_variable(name: &str) -> Option<String> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into())
}

/// Returns the paths of a directory's entries, sorted by name. An error names the directory.
pub fn list_directory(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory).map_err(|error| add_path_context(error, directory))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

/// Returns the last component of `path`, or "" if it has none in UTF-8.
pub fn get_file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn add_path_context(error: io::Error, path: &Path) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}
