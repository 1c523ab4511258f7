//! NCCL's internal transports, called directly so that they can be measured with no GPU.
//!
//! NCCL does not export their tables, but its published builds keep a symbol table that names them.

use std::ffi::c_int;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use memmap2::Mmap;
use object::{Object, ObjectSymbol};
use rustix::mm::{MprotectFlags, mprotect};

use crate::Plugin;
use crate::plugin::to_pointer;

/// A network transport that is compiled into libnccl.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InternalTransport {
    /// `ncclNetIb`.
    Ib,
    /// `ncclNetSocket`.
    Socket,
}

/// The first NCCL version code whose internal tables have each ABI version, the newest first.
const MIN_NCCL_VERSION_BY_ABI: [(c_int, u32); 7] =
    [(23000, 12), (22800, 11), (22600, 10), (22400, 9), (22000, 8), (21900, 7), (21800, 6)];
const MAX_KNOWN_NCCL_VERSION: c_int = 23299;

impl InternalTransport {
    /// Loads `libnccl`, which is never unloaded. Returns this transport and the NCCL version.
    pub fn load_transport(self, libnccl: &Path) -> Result<(Plugin, String)> {
        let path = libnccl.canonicalize()?;
        // SAFETY: the caller named this library as one to run, so it trusts the file.
        let (file_map, library) =
            unsafe { (Mmap::map(&File::open(&path)?)?, Library::new(&path)?) };
        let library = Box::leak(Box::new(library));
        // SAFETY: this is the signature in nccl.h.
        let get_version = *unsafe { library.get::<extern "C" fn(&mut c_int)>("ncclGetVersion") }?;
        let mut version_code = 0;
        get_version(&mut version_code);
        let version =
            format!("{}.{}.{}", version_code / 10000, version_code / 100 % 100, version_code % 100);
        let abi_version = MIN_NCCL_VERSION_BY_ABI
            .iter()
            .find(|(min_code, _)| (*min_code..=MAX_KNOWN_NCCL_VERSION).contains(&version_code));
        let (_, abi_version) =
            abi_version.with_context(|| format!("NCCL {version} is not one of 2.18 to 2.32"))?;

        let elf = object::File::parse(&*file_map)?;
        let find_offset = |name| match elf.symbol_by_name(name) {
            Some(symbol) => Ok(symbol.address() as usize),
            None => bail!("no symbol {name}; the nvidia-nccl-cu12 wheel keeps its symbols"),
        };
        let load_address = get_version as usize - find_offset("ncclGetVersion")?;
        let table_offset = match self {
            Self::Ib => find_offset("ncclNetIb")?,
            Self::Socket => {
                // Socket queries the current GPU while it connects, only to name its threads.
                // SAFETY: that is a function of this library, in which nothing has run CUDA yet.
                unsafe { patch_return_zero(load_address + find_offset("cudaGetDevice")?) }?;
                find_offset("ncclNetSocket")?
            }
        };
        // SAFETY: the NCCL version determines the table's layout, and the library was leaked.
        let plugin =
            unsafe { Plugin::from_table(to_pointer(load_address + table_offset), *abi_version) };
        Ok((plugin.context("unknown ABI version")?, version))
    }
}

/// Makes a function return 0 at once, in this process's private copy of its page.
///
/// # Safety
/// `function_address` is the start of a function that no thread is running.
unsafe fn patch_return_zero(function_address: usize) -> Result<()> {
    const XOR_EAX_RETURN: [u8; 3] = [0x31, 0xc0, 0xc3];
    ensure!(cfg!(target_arch = "x86_64"), "NCCL's Socket transport can be called only on x86-64");
    let page_address = function_address - function_address % rustix::param::page_size();
    let len = function_address + XOR_EAX_RETURN.len() - page_address;
    // SAFETY: the caller guarantees that the function is not running, and the pages become
    // executable again.
    unsafe {
        mprotect(to_pointer(page_address), len, MprotectFlags::READ | MprotectFlags::WRITE)?;
        to_pointer(function_address).cast::<[u8; 3]>().write(XOR_EAX_RETURN);
        mprotect(to_pointer(page_address), len, MprotectFlags::READ | MprotectFlags::EXEC)?;
    }
    Ok(())
}
