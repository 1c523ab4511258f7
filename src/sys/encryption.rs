//! Detects whether the application has called `ncclSetEncryption` (NCCL 2.32).
//!
//! NCCL has no getter, environment variable or plugin argument for it. The mode is the static
//! `ncclCryptApiMode` of `src/misc/crypt.cc`, which only the library's `.symtab` locates.

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{fs, ptr, slice};

use itertools::Itertools;

use super::elf::ElfReader;
use super::loader;

const SETTER_SYMBOL: &str = "ncclSetEncryption";
const MODE_VARIABLE: &str = "ncclCryptApiMode";
/// `NCCL_ENCRYPTION_MODE_NONE`.
const MODE_NONE: i32 = 0;
/// Only a build with `TLS_BACKEND=OPENSSL3` names this library. Any other fails if a key is set.
const TLS_LIBRARY: &str = "libssl.so";
const MIN_PAGE_BYTES: usize = 4096;

/// Whether NCCL encrypts its own sockets, ordered by increasing strictness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SocketEncryption {
    /// The mode is `NCCL_ENCRYPTION_MODE_NONE`, or NCCL has no TLS support.
    Disabled,
    /// NCCL may support TLS, and its mode cannot be read.
    Unknown,
    /// The application has set another mode.
    Enabled,
}

enum ModeSource {
    Variable(&'static AtomicI32),
    Unreadable,
}

static MODE_SOURCES: OnceLock<Vec<ModeSource>> = OnceLock::new();

/// Locates the mode in `libnccl.so.2`, and in the object that contains `nccl_function`, which is
/// another one if NCCL is linked statically.
///
/// # Safety
/// The object that contains `nccl_function` must stay loaded during this call.
pub unsafe fn locate_mode(nccl_function: Option<*const c_void>) {
    MODE_SOURCES.get_or_init(|| {
        let setter_address = loader::find_nccl_symbol(SETTER_SYMBOL);
        let setter_load_address = setter_address.and_then(loader::find_load_address);
        let load_addresses = nccl_function
            .and_then(loader::find_load_address)
            .into_iter()
            .chain(setter_load_address);
        let find_source = |base_address| {
            // SAFETY: `base_address` is a load address, of an object that stays loaded meanwhile.
            let source = unsafe { inspect_object(base_address) };
            source.unwrap_or(
                (Some(base_address) == setter_load_address).then_some(ModeSource::Unreadable),
            )
        };
        load_addresses.unique().filter_map(find_source).collect()
    });
}

/// Returns the strictest current mode of the NCCL copies that [`locate_mode`] found.
pub fn get_socket_encryption() -> SocketEncryption {
    let read_mode = |source: &ModeSource| match source {
        ModeSource::Variable(mode) if mode.load(Ordering::Relaxed) == MODE_NONE => {
            SocketEncryption::Disabled
        }
        ModeSource::Variable(_) => SocketEncryption::Enabled,
        ModeSource::Unreadable => SocketEncryption::Unknown,
    };
    let modes = MODE_SOURCES.get().into_iter().flatten().map(read_mode);
    modes.max().unwrap_or(SocketEncryption::Disabled)
}

/// The object's file cannot be read, or is no longer the one that was loaded.
struct FileUnavailable;

/// Returns `None` for an object that cannot encrypt.
///
/// # Safety
/// `base_address` must be the load address of an object that stays loaded during this call.
unsafe fn inspect_object(base_address: usize) -> Result<Option<ModeSource>, FileUnavailable> {
    let path = find_mapped_file(base_address).ok_or(FileUnavailable)?;
    let reader = ElfReader::open_file(&path).or(Err(FileUnavailable))?;
    let file = reader.parse().or(Err(FileUnavailable))?;
    let expected_bytes = file.get_leading_bytes(MIN_PAGE_BYTES).ok_or(FileUnavailable)?;
    // SAFETY: an object's first page is mapped and readable, and is not written after loading.
    let loaded_bytes = unsafe {
        slice::from_raw_parts(
            ptr::with_exposed_provenance::<u8>(base_address),
            expected_bytes.len(),
        )
    };
    if loaded_bytes != expected_bytes {
        return Err(FileUnavailable);
    }
    let offset = file.find_variable_offset(MODE_VARIABLE, size_of::<i32>() as u64);
    Ok(
        match offset
            .map(|offset| ptr::with_exposed_provenance_mut::<i32>(base_address + offset as usize))
        {
            Some(mode) if mode.is_aligned() => {
                loader::keep_library_loaded(&path);
                // SAFETY: the loaded program headers equal the file's, so the variable is in a
                // writable mapping, which now lasts until exit. NCCL writes it with one aligned
                // store.
                Some(ModeSource::Variable(unsafe { AtomicI32::from_ptr(mode) }))
            }
            _ => (file.exports_prefix(SETTER_SYMBOL) && file.has_constant_string(TLS_LIBRARY))
                .then_some(ModeSource::Unreadable),
        },
    )
}

/// The loader's own name for an object can be relative to an earlier working directory.
fn find_mapped_file(base_address: usize) -> Option<PathBuf> {
    let (maps, prefix) = (fs::read("/proc/self/maps").ok()?, format!("{base_address:08x}-"));
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find(|line| line.starts_with(&prefix))?;
    Some(line[line.find('/')?..].into())
}
