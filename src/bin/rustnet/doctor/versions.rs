//! Conflicting installations of cuDNN, NCCL and the CUDA runtime in one Python environment.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::loader::{ElfLibrary, Version, get_search_path};
use super::python::PythonEnvironment;
use super::report::{Finding, Report};
use super::sysroot::{get_file_name, list_directory};

struct Product {
    name: &'static str,
    library_prefix: &'static str,
    /// Its names in pip and conda, without pip's `_cu12` suffix.
    package_names: &'static [&'static str],
    /// How many leading components of two versions must be equal.
    compared_component_count: usize,
}

/// A package or a library file of a [`Product`].
struct Installation {
    version: Version,
    path: PathBuf,
}

const PRODUCTS: [Product; 3] = [
    Product {
        name: "cuDNN",
        library_prefix: "libcudnn.so.",
        package_names: &["nvidia_cudnn", "cudnn", "libcudnn"],
        compared_component_count: 3,
    },
    Product {
        name: "NCCL",
        library_prefix: "libnccl.so.",
        package_names: &["nvidia_nccl", "nccl"],
        compared_component_count: 3,
    },
    Product {
        name: "CUDA runtime",
        library_prefix: "libcudart.so.",
        package_names: &["nvidia_cuda_runtime", "cuda-cudart", "cudatoolkit"],
        compared_component_count: 2,
    },
];

/// Adds one finding for each product, in the environment of `interpreter`.
pub fn run_checks(interpreter: &Path, report: &mut Report) {
    match PythonEnvironment::query_interpreter(interpreter) {
        Ok(python) => {
            for product in &PRODUCTS {
                report.add_finding(product.check_versions(&python));
            }
        }
        Err(error) => report.add_finding(Finding::new_unknown("python", format!("{error:#}"))),
    }
}

impl Product {
    fn check_versions(&self, python: &PythonEnvironment) -> Finding {
        let mut installations = self.list_packages(python);
        installations.extend(self.list_libraries(python));
        if installations.is_empty() {
            return Finding::new_ok(self.name, "none in this environment");
        }
        let evidence = installations
            .iter()
            .map(|Installation { version, path }| format!("{version} ({})", path.display()))
            .join(", ");
        let mut pairs = installations.iter().cartesian_product(&installations);
        if pairs.all(|(a, b)| self.is_same_version(&a.version, &b.version)) {
            return Finding::new_ok(self.name, evidence);
        }
        Finding::new_warning(self.name, format!("versions conflict: {evidence}")).with_fix(
            "A process can load parts of each. Uninstall all but the one that the framework \
             was built for, and remove the others from LD_LIBRARY_PATH.",
        )
    }

    /// Returns the installations that pip's or conda's metadata records.
    fn list_packages(&self, python: &PythonEnvironment) -> Vec<Installation> {
        let conda_metadata_dir = python.prefix.join("conda-meta");
        list_entries(python.package_dirs.iter().cloned().chain([conda_metadata_dir]))
            .filter_map(|path| {
                Some(Installation { version: self.parse_package_version(&path)?, path })
            })
            .collect()
    }

    /// Returns the library files in wheels, under the prefix, and on `LD_LIBRARY_PATH`.
    fn list_libraries(&self, python: &PythonEnvironment) -> Vec<Installation> {
        let library_dirs = list_entries(python.package_dirs.iter().map(|dir| dir.join("nvidia")))
            .chain(python.package_dirs.iter().map(|dir| dir.join("torch")))
            .map(|package_dir| package_dir.join("lib"))
            .chain([python.prefix.join("lib")])
            .chain(get_search_path());
        list_entries(library_dirs)
            .filter(|path| get_file_name(path).starts_with(self.library_prefix))
            .flat_map(|path| path.canonicalize())
            .sorted()
            .dedup()
            .filter_map(|path| Some(Installation { version: self.read_file_version(&path)?, path }))
            .collect()
    }

    fn is_same_version(&self, left_version: &Version, right_version: &Version) -> bool {
        left_version
            .0
            .iter()
            .zip(&right_version.0)
            .take(self.compared_component_count)
            .all(|(left_version, right_version)| left_version == right_version)
    }

    /// Parses `nvidia_cudnn_cu12-9.1.0.70.dist-info` or `cudnn-8.9.7.29-h092f7fd_3.json`. Returns
    /// `None` for another product's package.
    fn parse_package_version(&self, path: &Path) -> Option<Version> {
        let file_name = get_file_name(path);
        let name_and_version = match file_name.strip_suffix(".dist-info") {
            Some(stem) => stem,
            None => file_name.strip_suffix(".json")?.rsplit_once('-')?.0,
        };
        let (name, version) = name_and_version.rsplit_once('-')?;
        let name = match name.rsplit_once("_cu") {
            Some((base_name, cuda_major)) if cuda_major.parse::<u8>().is_ok() => base_name,
            _ => name,
        };
        if self.package_names.contains(&name) { Version::parse(version) } else { None }
    }

    fn read_file_version(&self, path: &Path) -> Option<Version> {
        // NCCL's file name often has only the major version.
        if self.name == "NCCL"
            && let Ok(library) = ElfLibrary::read_file(path)
            && let Some(version) = library.find_nccl_version()
        {
            return Some(version);
        }
        Version::from_file_name(path)
    }
}

/// Returns the entries of each of `directories` that can be read.
fn list_entries(directories: impl Iterator<Item = PathBuf>) -> impl Iterator<Item = PathBuf> {
    directories.flat_map(|directory| list_directory(&directory).unwrap_or_default())
}
