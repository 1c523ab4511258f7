//! Owning wrappers around libibverbs, CUDA and the operating system.

pub mod address_range;
pub mod barrier;
pub mod buffer;
pub mod cuda;
pub mod elf;
pub mod encryption;
pub mod environment;
pub mod loader;
pub mod logger;
pub mod nvml;
pub mod packet_socket;
pub mod process;
pub mod range_lock;
pub mod rlimit;
pub mod socket;
pub mod subprocess;
pub mod tcp_state;
pub mod verbs;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// Returns a value from the kernel's cryptographically secure generator.
pub fn generate_random<T: zerocopy::FromBytes + zerocopy::IntoBytes>() -> T {
    let mut value = T::new_zeroed();
    getrandom::fill(value.as_mut_bytes()).expect("Linux always has random bytes");
    value
}

/// Returns a hash that is the same in every process of one build, unlike that of a `HashMap`.
pub fn compute_stable_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// Returns the node name from `uname`.
pub fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Returns the mount point of sysfs: `SYSFS_PATH`, as in libibverbs, or `/sys`.
pub fn get_sysfs_root() -> std::path::PathBuf {
    std::env::var_os("SYSFS_PATH").unwrap_or("/sys".into()).into()
}
