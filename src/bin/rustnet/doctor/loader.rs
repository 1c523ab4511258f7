//! The files that the dynamic loader would open, and their contents. None of them is executed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt};

use anyhow::Context;
use itertools::Itertools;
use object::{Object, ObjectSection, ObjectSymbol, ReadCache};
use rustnet::compat::NcclVersion;
use rustnet::sys::loader;

use super::sysroot::{get_file_name, read_variable};

/// One line of the dynamic loader's trace, as `ldd` prints it.
pub struct Dependency {
    name: String,
    /// `None` if the loader does not find the library.
    pub path: Option<PathBuf>,
}

/// Returns the directories in `LD_LIBRARY_PATH`.
pub fn get_search_path() -> Vec<PathBuf> {
    read_variable("LD_LIBRARY_PATH").iter().flat_map(env::split_paths).collect()
}

/// Returns the file that `dlopen(name)` would open.
pub fn locate_library(name: &str) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(PathBuf::from(name)).filter(|path| path.exists());
    }
    let dependencies = trace_dependencies(&env::current_exe().ok()?, name);
    dependencies.into_iter().find(|dependency| dependency.name == name)?.path
}

/// Returns how the loader would resolve `name`, or `None` if `elf_path` does not depend on it.
pub fn find_dependency(elf_path: &Path, name: &str) -> Option<Dependency> {
    trace_dependencies(elf_path, "").into_iter().find(|dependency| dependency.name == name)
}

/// Asks the dynamic loader to resolve `preload` and all dependencies of `elf_path`.
fn trace_dependencies(elf_path: &Path, preload: &str) -> Vec<Dependency> {
    let Some(loader_path) = loader::get_loader_path() else { return Vec::new() };
    let variables = [("LD_TRACE_LOADED_OBJECTS", "1"), ("LD_PRELOAD", preload)];
    let Ok(output) = Command::new(loader_path).arg(elf_path).envs(variables).output() else {
        return Vec::new();
    };
    let parse_line = |line: &str| {
        let (name, path_text) = line.trim().split_once(" => ")?;
        let path = path_text.rsplit_once(" (0x").map(|(path, _)| path.into());
        Some(Dependency { name: name.into(), path })
    };
    String::from_utf8_lossy(&output.stdout).lines().filter_map(parse_line).collect()
}

/// The parts of a shared library's file that the checks inspect.
pub struct ElfLibrary {
    /// The canonical path.
    pub path: PathBuf,
    /// The strings in `.rodata` that contain "NCCL".
    nccl_strings: Vec<String>,
    exported_symbols: Vec<String>,
}

impl ElfLibrary {
    /// Parses the file at `path`. An error names the file.
    pub fn read_file(path: &Path) -> anyhow::Result<Self> {
        Self::parse_file(path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse_file(path: &Path) -> anyhow::Result<Self> {
        let cache = ReadCache::new(File::open(path)?);
        let file = object::File::parse(&cache)?;
        let rodata = match file.section_by_name(".rodata") {
            Some(section) => section.data()?,
            None => &[],
        };
        let strings = rodata.split(|&byte| byte == 0).map(String::from_utf8_lossy);
        let symbols = file.dynamic_symbols().filter(ObjectSymbol::is_definition);
        Ok(Self {
            path: path.canonicalize()?,
            nccl_strings: strings.filter(|text| text.contains("NCCL")).map(Into::into).collect(),
            exported_symbols: symbols.flat_map(|symbol| symbol.name()).map(Into::into).collect(),
        })
    }

    /// Whether the name of an exported symbol starts with `prefix`.
    pub fn has_symbol_with_prefix(&self, prefix: &str) -> bool {
        self.exported_symbols.iter().any(|name| name.starts_with(prefix))
    }

    /// Returns the environment variables that the library names. The linker may have merged one
    /// into the end of a longer string.
    pub fn list_variables(&self) -> impl Iterator<Item = &str> {
        let is_identifier =
            |text: &&str| text.bytes().all(|byte| byte == b'_' || byte.is_ascii_alphanumeric());
        self.nccl_strings.iter().filter_map(|text| text.rsplit(' ').next()).filter(is_identifier)
    }

    /// Returns the version in libnccl's "NCCL version" string.
    pub fn find_nccl_version(&self) -> Option<Version> {
        self.nccl_strings
            .iter()
            .find_map(|text| Version::parse(text.split_once("NCCL version ")?.1))
    }
}

/// The known components of a library's version: `libcudnn.so.9` has only one.
#[derive(Clone, Debug)]
pub struct Version(pub Vec<u32>);

impl Version {
    /// Parses the dot-separated numbers at the start of `text`.
    pub fn parse(text: &str) -> Option<Self> {
        let prefix =
            text.split(|character: char| character != '.' && !character.is_ascii_digit()).next()?;
        let components: Vec<_> =
            prefix.split('.').map_while(|digits| digits.parse().ok()).collect();
        (!components.is_empty()).then_some(Self(components))
    }

    /// Parses what follows `.so.` in the name of the file that `path` resolves to.
    pub fn from_file_name(path: &Path) -> Option<Self> {
        Self::parse(get_file_name(&path.canonicalize().ok()?).split_once(".so.")?.1)
    }

    /// Missing components are 0.
    pub fn to_nccl_version(&self) -> NcclVersion {
        let [major, minor, patch] = [0, 1, 2].map(|index| self.0.get(index).copied().unwrap_or(0));
        NcclVersion::new(major, minor, patch)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().join("."))
    }
}
