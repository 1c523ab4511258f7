//! Tests rustnet in front of a stub of a vendor's plugin, through the C ABI. The conformance suite
//! moves data through a wrapped plugin.

mod failures;
mod forwarding;
mod gpu_memory;
mod metrics;
mod selection;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rustnet_host::NetContext;
use rustnet_test::{Env, Host, TestCase, compile_stub_plugin};

/// The stub's file. `NCCL_RUSTNET_WRAP=stub` names it.
const STUB_FILE_NAME: &str = "libnccl-net-stub.so";
const LATEST_ABI_VERSION: u32 = 12;

fn main() -> ExitCode {
    let case_listers = [
        failures::list_cases,
        forwarding::list_cases,
        gpu_memory::list_cases,
        metrics::list_cases,
        selection::list_cases,
    ];
    rustnet_test::run_cases(case_listers.into_iter().flat_map(|list_cases| list_cases()))
}

fn make_wrapping_env() -> Env {
    Env::default().set("NCCL_RUSTNET_WRAP", "stub")
}

fn make_case(name: &str, env: Env, body: impl FnOnce(&Host) + Send + 'static) -> TestCase {
    TestCase::new(name).with_host(env, body)
}

/// Returns a path in the directory that is first in the host's `LD_LIBRARY_PATH`.
fn get_library_path(host: &Host, file_name: &str) -> PathBuf {
    host.scratch_dir().join(format!("host{}/{file_name}", host.index()))
}

/// Returns the address of `symbol` in `library`, or 0, as NCCL's lookup would.
fn find_address(library: impl AsRef<Path>, symbol: &str) -> usize {
    // SAFETY: the library is rustnet or a stub, and only an address is taken.
    unsafe {
        let library = Library::open(Some(library.as_ref()), RTLD_NOW | RTLD_LOCAL).unwrap();
        library.get::<usize>(symbol).map_or(0, |address| *address)
    }
}

/// A built stub. Its methods load it, so call them only after rustnet has.
struct Stub(PathBuf);

impl Stub {
    /// `compiler_arguments` are for the compiler.
    fn build_library(host: &Host, abi_version: u32, compiler_arguments: &[&str]) -> Self {
        let path = get_library_path(host, STUB_FILE_NAME);
        compile_stub_plugin(&path, abi_version, compiler_arguments);
        Self(path)
    }

    fn find_address(&self, symbol: &str) -> usize {
        find_address(&self.0, symbol)
    }

    fn get_variable(&self, name: &str) -> usize {
        // SAFETY: each variable of the stub's is an `intptr_t`.
        unsafe { (self.find_address(name) as *const usize).read_volatile() }
    }

    fn set_variable(&self, name: &str, value: usize) {
        // SAFETY: as above.
        unsafe { (self.find_address(name) as *mut usize).write_volatile(value) }
    }
}

/// Builds the stub, and initializes rustnet in front of it.
fn init_wrapped_stub(
    host: &Host,
    abi_version: u32,
    compiler_arguments: &[&str],
) -> (Stub, NetContext) {
    let stub = Stub::build_library(host, abi_version, compiler_arguments);
    (stub, host.open_plugin(None).init().unwrap())
}
