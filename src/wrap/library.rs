//! Loads the vendor's library. This runs inside NCCL's `dlsym`, which holds the dynamic loader's
//! lock. That lock is recursive, and no other is taken here.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::compat::vendor_plugin::is_rustnet;
use crate::compat::{NetAbiQuirks, library_alias};
use crate::sys::elf::ElfReader;
use crate::sys::loader;

/// The versions of `ncclNet_t` that rustnet can forward.
const NET_ABI_VERSIONS: RangeInclusive<u32> = 6..=12;

thread_local! {
    /// While this thread loads the vendor's library, the number of objects that preceded it.
    static PRECEDING_OBJECT_COUNT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Why a library cannot be wrapped.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// `dlopen` failed with this text.
    #[error("{0}")]
    Open(String),
    /// Its calls would come back to rustnet.
    #[error("it is rustnet itself, or depends on it")]
    IsRustnet,
    /// It is no net plugin, or one that is too old or too new.
    #[error("it exports no ncclNetPlugin table of versions 6 to 12")]
    NoTable,
}

/// A net plugin that is never unloaded: some NCCL versions call a plugin after closing it, and
/// rustnet cannot see when it is closed.
pub struct VendorLibrary {
    library: Library,
    path: PathBuf,
}

impl VendorLibrary {
    /// Opens `path` as NCCL would. `abi_version` is the newest net ABI that NCCL knows.
    pub(super) fn load_library(path: &Path, abi_version: u32) -> Result<Self, LoadError> {
        if path.parent() != Some(Path::new("")) && is_rustnet(path).unwrap_or(false) {
            return Err(LoadError::IsRustnet);
        }
        // The vendor's SONAME may be libnccl-net.so too, and the earlier library gets the name.
        if NetAbiQuirks::new(abi_version).erases_plugin_name {
            crate::log::install_logger(None);
            library_alias::load_alias();
        }
        PRECEDING_OBJECT_COUNT.set(Some(loader::list_loaded_objects().len()));
        // RTLD_DEEPBIND would hide the job's `malloc` and `environ` from the library.
        // SAFETY: the job's settings name this library as a plugin to run.
        let open_result =
            unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) };
        PRECEDING_OBJECT_COUNT.set(None);
        let library = open_result.map_err(|error| {
            LoadError::Open(std::error::Error::source(&error).unwrap_or(&error).to_string())
        })?;
        let vendor_library = Self { library, path: path.into() };
        if vendor_library.find_symbol("rustnet_on_load").is_some() {
            return Err(LoadError::IsRustnet);
        }
        if vendor_library.list_net_versions().is_empty() {
            return Err(LoadError::NoTable);
        }
        Ok(vendor_library)
    }

    /// The argument of `dlopen`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Looks `name` up in the library and its dependencies, as NCCL would.
    pub fn find_symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        // SAFETY: only the symbol's address is taken.
        NonNull::new(*unsafe { self.library.get::<*mut c_void>(name) }.ok()?)
    }

    /// Returns each N for which the library exports `ncclNetPlugin_vN`, in ascending order.
    pub fn list_net_versions(&self) -> Vec<u32> {
        let is_exported =
            |version: &u32| self.find_symbol(&format!("ncclNetPlugin_v{version}")).is_some();
        NET_ABI_VERSIONS.filter(is_exported).collect()
    }
}

/// Returns `None` unless this thread is loading the vendor's library. Then returns the address of
/// that library's own definition of `name`, or null.
///
/// If rustnet is preloaded or was opened with `RTLD_GLOBAL`, the loader resolves the vendor's
/// references to its own tables through rustnet's symbols of the same names. Its library is only
/// partly relocated then, so the address is computed from the file.
pub fn find_symbol_of_loading_library(name: &str) -> Option<*const c_void> {
    let preceding_count = PRECEDING_OBJECT_COUNT.get()?;
    let mut new_objects = loader::list_loaded_objects().into_iter().skip(preceding_count);
    let address = new_objects.find_map(|object| {
        let offset =
            ElfReader::open_file(&object.path).ok()?.parse().ok()?.find_export_address(name)?;
        Some(object.load_bias + offset as usize)
    });
    Some(ptr::with_exposed_provenance(address.unwrap_or(0)))
}
