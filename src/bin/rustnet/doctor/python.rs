//! A Python environment, and the NCCL that it would load.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use super::loader::{ElfLibrary, find_dependency, get_search_path, locate_library};
use super::sysroot::read_variable;

/// The SONAME of NCCL.
pub const NCCL_LIBRARY_NAME: &str = "libnccl.so.2";

/// Where an interpreter finds its packages.
pub struct PythonEnvironment {
    /// `sys.prefix`.
    pub prefix: PathBuf,
    /// The absolute paths in `sys.path`, in order.
    pub package_dirs: Vec<PathBuf>,
}

impl PythonEnvironment {
    /// Runs `interpreter` to print its paths.
    pub fn query_interpreter(interpreter: &Path) -> anyhow::Result<Self> {
        let script = r"import sys; print('\n'.join(['', sys.prefix] + [p for p in sys.path if p]))";
        let output = Command::new(interpreter).args(["-c", script]).output();
        let output = output.with_context(|| format!("cannot run {}", interpreter.display()))?;
        ensure!(output.status.success(), "{} ended with {}", interpreter.display(), output.status);
        let stdout_text = String::from_utf8_lossy(&output.stdout);
        let mut paths = stdout_text.lines().filter(|line| line.starts_with('/')).map(PathBuf::from);
        let prefix =
            paths.next().with_context(|| format!("{} is not Python", interpreter.display()))?;
        Ok(Self { prefix, package_dirs: paths.collect() })
    }

    fn find_package_file(&self, relative_path: &str) -> Option<PathBuf> {
        self.package_dirs.iter().map(|dir| dir.join(relative_path)).find(|path| path.exists())
    }

    /// Returns the directory in which rustnet's wheel installed the plugin and its aliases. This
    /// environment's programs find them with no search path.
    pub fn find_plugin_directory(&self) -> Option<PathBuf> {
        let pth_path = self.find_package_file("rustnet.pth")?;
        pth_path.with_file_name("../../../lib/rustnet").canonicalize().ok()
    }

    /// Reads the libnccl that PyTorch would load here, or without PyTorch any other package.
    pub fn find_nccl(&self) -> anyhow::Result<ElfLibrary> {
        let wheel_path = self.find_package_file(&format!("nvidia/nccl/lib/{NCCL_LIBRARY_NAME}"));
        let preloads = read_variable("LD_PRELOAD").unwrap_or_default();
        let preload = preloads.split([' ', ':']).find(|name| name.contains("libnccl.so"));
        let path = if let Some(name) = preload {
            locate_library(name)
        } else if let Some(libtorch_path) = self.find_package_file("torch/lib/libtorch_cuda.so") {
            let dependency = find_dependency(&libtorch_path, NCCL_LIBRARY_NAME)
                .context("this PyTorch has NCCL built in, or none")?;
            // If the loader finds none, PyTorch opens the wheel's.
            dependency.path.or(wheel_path)
        } else {
            get_search_path()
                .into_iter()
                .map(|directory| directory.join(NCCL_LIBRARY_NAME))
                .chain(wheel_path)
                .chain([self.prefix.join("lib").join(NCCL_LIBRARY_NAME)])
                .find(|path| path.exists())
                .or_else(|| locate_library(NCCL_LIBRARY_NAME))
        };
        let prefix = self.prefix.display();
        ElfLibrary::read_file(
            &path.with_context(|| format!("{prefix} has no {NCCL_LIBRARY_NAME}"))?,
        )
    }
}
