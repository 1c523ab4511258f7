//! Keeps the plugin loadable after NCCL 2.28 and 2.29 have erased its name.
//!
//! They erase the name when their last communicator is destroyed, and the next communicator opens
//! `libnccl-net.so`. So this process, and no other, loads an empty library with that SONAME whose
//! only dependency is `librustnet.so`. `dlopen` matches the SONAME, and `dlsym` finds the plugin's
//! symbols through the dependency.

use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::sync::Once;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rustix::fs::{MemfdFlags, memfd_create};

/// The ELF file that `build.rs` links.
const ALIAS_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/alias.so"));

/// Loads the alias library at the first call, and logs a warning if that fails.
pub fn load_alias() {
    static LOAD_ONCE: Once = Once::new();
    LOAD_ONCE.call_once(|| {
        if let Err(error) = load_alias_from_memfd() {
            tracing::warn!(
                "cannot load the libnccl-net.so alias ({error}), so a communicator that is created \
                 after all others are destroyed may not use rustnet. Set NCCL_NET_PLUGIN_REF_COUNT=1"
            );
        }
    });
}

fn load_alias_from_memfd() -> Result<(), Box<dyn std::error::Error>> {
    let mut file = File::from(memfd_create("rustnet-alias", MemfdFlags::CLOEXEC)?);
    file.write_all(ALIAS_LIBRARY)?;
    // The descriptor stays open. If its number were reused, the loader would mistake another
    // library with the same path for this one.
    let path = format!("/proc/self/fd/{}", file.into_raw_fd());
    // SAFETY: the library has no code.
    unsafe { Library::open(Some(path.as_str()), RTLD_NOW | RTLD_LOCAL) }?.into_raw();
    Ok(())
}
