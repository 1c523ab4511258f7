//! Queries of the dynamic loader about the objects in this process.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::os::unix::Library;

/// Returns the path of the dynamic loader, which can be run as a program.
pub fn get_loader_path() -> Option<PathBuf> {
    // SAFETY: reads a value that the kernel gave the process.
    match unsafe { libc::getauxval(libc::AT_BASE) } {
        // The kernel loads no interpreter when the loader itself was the command.
        0 => Some("/proc/self/exe".into()),
        base_address => find_containing_file(base_address as *const c_void),
    }
}

/// Returns a command that runs this library as a program, from the entry point that `build.rs`
/// sets.
pub fn make_self_exec_command() -> Option<Command> {
    let mut command = Command::new(get_loader_path()?);
    command.arg(
        std::path::absolute(find_containing_file(find_containing_file as *const c_void)?).ok()?,
    );
    Some(command)
}

/// Whether this process has already opened a library by this name.
pub fn is_library_loaded(name: &str) -> bool {
    // SAFETY: NOLOAD runs no initializer, and closing drops only the reference that was added here.
    unsafe { Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
}

/// The version of the NCCL in this process, as 22809 for 2.28.9. `None` if it is linked statically.
pub fn get_nccl_version() -> Option<i32> {
    let mut version = 0;
    // SAFETY: the function has this type and writes one integer.
    unsafe {
        let nccl = open_loaded_nccl()?;
        let get_version =
            nccl.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion").ok()?;
        (get_version(&raw mut version) == 0).then_some(version)
    }
}

/// Returns the address of an export of `libnccl.so.2`, which then stays loaded until exit.
pub fn find_nccl_symbol(name: &str) -> Option<*const c_void> {
    let nccl = open_loaded_nccl()?;
    // SAFETY: only the symbol's address is taken.
    let address = *unsafe { nccl.get::<*const c_void>(name) }.ok()?;
    nccl.into_raw();
    Some(address)
}

/// Makes `dlclose` leave the library at `path` mapped, if it is loaded.
pub fn keep_library_loaded(path: &Path) {
    // SAFETY: NOLOAD runs no initializer.
    let library = unsafe { Library::open(Some(path), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    _ = library.map(Library::into_raw);
}

fn open_loaded_nccl() -> Option<Library> {
    // SAFETY: NOLOAD runs no initializer.
    unsafe { Library::open(Some("libnccl.so.2"), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// An executable or library in this process.
pub struct LoadedObject {
    /// Empty for the executable.
    pub path: PathBuf,
    /// What is added to a link-time address to get the address in memory.
    pub load_bias: usize,
}

/// Returns the objects in the order of their loading, with any that are still being relocated.
pub fn list_loaded_objects() -> Vec<LoadedObject> {
    unsafe extern "C" fn add_object(
        header: *mut libc::dl_phdr_info,
        _header_bytes: usize,
        objects: *mut c_void,
    ) -> c_int {
        // SAFETY: glibc passes a valid header with a C string as its name, and our `objects`.
        unsafe {
            let path = OsStr::from_bytes(CStr::from_ptr((*header).dlpi_name).to_bytes()).into();
            let object = LoadedObject { path, load_bias: (*header).dlpi_addr as usize };
            (*objects.cast::<Vec<LoadedObject>>()).push(object);
        }
        0
    }
    let mut objects = Vec::<LoadedObject>::new();
    // SAFETY: the callback takes its last argument for the type of `objects`.
    unsafe { libc::dl_iterate_phdr(Some(add_object), (&raw mut objects).cast()) };
    objects
}

/// Returns the address of the first mapping of the object that contains `address`.
pub fn find_load_address(address: *const c_void) -> Option<usize> {
    query_address(address).map(|symbol_info| symbol_info.dli_fbase.expose_provenance())
}

fn find_containing_file(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: the name is that of a file that stays loaded.
    let name = unsafe { CStr::from_ptr(query_address(address)?.dli_fname) };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

fn query_address(address: *const c_void) -> Option<libc::Dl_info> {
    let mut symbol_info = MaybeUninit::uninit();
    // SAFETY: `dladdr` does not dereference `address`, and fills `symbol_info` on success.
    unsafe {
        (libc::dladdr(address, symbol_info.as_mut_ptr()) != 0).then(|| symbol_info.assume_init())
    }
}
