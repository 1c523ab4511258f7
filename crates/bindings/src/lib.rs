//! C types shared by the plugin, the code that loads it, and the mock NIC.

#![allow(nonstandard_style, unsafe_op_in_unsafe_fn, unnecessary_transmutes)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

/// NCCL's net, tuner and profiler interfaces, from `include/`.
pub mod nccl {
    include!(concat!(env!("OUT_DIR"), "/nccl.rs"));
}

/// The structures and constants of the system's `infiniband/verbs.h`.
pub mod verbs {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}
