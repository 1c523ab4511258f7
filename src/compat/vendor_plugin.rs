//! Finds the plugin that rustnet shadows, for both the startup line and `rustnet doctor`.
//!
//! Naming any plugin stops NCCL from opening the default one, which is where vendors put theirs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::config::Settings;
use crate::sys::elf::ElfReader;
use crate::sys::loader::is_library_loaded;

/// The library that NCCL opens when `NCCL_NET_PLUGIN` is unset.
pub const DEFAULT_PLUGIN_NAME: &str = "libnccl-net.so";
/// The library that NCCL opens when `NCCL_PROFILER_PLUGIN` is unset.
pub const DEFAULT_PROFILER_NAME: &str = "libnccl-profiler.so";

/// Returns the file that NCCL would open by default, unless there is none or it leads to rustnet.
pub fn find_shadowed_plugin() -> io::Result<Option<PathBuf>> {
    let Some(path) = find_library(DEFAULT_PLUGIN_NAME) else { return Ok(None) };
    let path = fs::canonicalize(path)?;
    match is_rustnet(&path) {
        Ok(is_rustnet) => Ok((!is_rustnet).then_some(path)),
        Err(error) => Err(io::Error::other(format!("cannot read {}: {error}", path.display()))),
    }
}

/// Whether `path` is the plugin, of any build, or an alias library that forwards to it.
pub fn is_rustnet(path: &Path) -> io::Result<bool> {
    let reader = ElfReader::open_file(path)?;
    let file = reader.parse()?;
    Ok(file.exports_prefix("rustnet_on_load")
        || !file.defines_data_with_prefix("ncclNetPlugin")
            && file.get_linked_names().iter().any(|name| is_rustnet_name(name)))
}

/// Whether `name`, a library's path, file name or short name, is one of rustnet's.
pub fn is_rustnet_name(name: &str) -> bool {
    name.rsplit('/').next().is_some_and(|file_name| file_name.contains("rustnet"))
}

/// Whether the job has asked for rustnet's profiler, by its level or by name.
pub fn is_profiler_requested(settings: &Settings) -> bool {
    settings.profiler_events.is_some()
        || settings.profiler_plugin.iter().flat_map(|names| names.split(',')).any(is_rustnet_name)
}

/// Whether the job has another profiler, and `profiler_list`, the value of `NCCL_PROFILER_PLUGIN`,
/// does not name rustnet. Call it after NCCL has tried to open [`DEFAULT_PROFILER_NAME`].
pub fn has_only_other_profilers(profiler_list: Option<&str>) -> bool {
    match profiler_list.filter(|names| !names.trim().is_empty()) {
        Some(names) => !names.split(',').any(is_rustnet_name),
        None => {
            is_library_loaded(DEFAULT_PROFILER_NAME)
                && !find_library(DEFAULT_PROFILER_NAME)
                    .is_some_and(|path| is_rustnet(&path).unwrap_or(false))
        }
    }
}

/// Returns the absolute path of the file that `dlopen(name)` would open. It follows the dynamic
/// loader's search order, since `dlopen` itself would run the vendor's constructors. A symbolic link
/// is kept, because a library finds its companions relative to the path that opened it.
pub fn find_library(name: &str) -> Option<PathBuf> {
    let find_file = |path: PathBuf| std::path::absolute(path).ok().filter(|path| path.is_file());
    if name.contains('/') {
        return find_file(name.into());
    }
    let search_path = env::var_os("LD_LIBRARY_PATH").filter(|value| !value.is_empty());
    let user_directories = search_path.iter().flat_map(env::split_paths);
    let multiarch_directory = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let system_directories = [&multiarch_directory, "/usr/lib64", "/usr/lib"].map(PathBuf::from);
    // The cache holds each library's full path as a NUL-terminated string.
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached_directories = cache
        .split(|byte| *byte == 0)
        .map(|text| Path::new(OsStr::from_bytes(text)))
        .filter(|path| path.is_absolute() && path.ends_with(name))
        .filter_map(|path| path.parent().map(PathBuf::from));
    let mut directories = user_directories.chain(cached_directories).chain(system_directories);
    directories.find_map(|directory| find_file(directory.join(name)))
}
