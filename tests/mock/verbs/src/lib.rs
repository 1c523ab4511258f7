//! A mock for `libibverbs.so.1`: a strict RDMA NIC in software, for tests only.
//!
//! The shared library is the NIC. A process that loads it reads its devices from the host file in
//! `MOCK_VERBS`, and can reach every process whose host file is in the same directory. The Rust API
//! is for tests: [`Fabric`] creates such a directory, and [`Host`] injects faults and collects
//! counters.
//!
//! Differences from hardware: a stopped process stops its NIC, and its peers wait instead of timing
//! out. Host memory is not pinned, so unmapping it during a transfer crashes the process. Only RC
//! QPs exist, with no atomics, shared receive queues or completion channels.

mod abi;
mod description;
mod fabric;
mod nic;
mod report;

pub use description::{Device, DmaBuf, FaultPoint, Gid, GpuFault, Loopback, Port, TransientFault};
pub use fabric::{Fabric, Host};
pub use nic::copy_process::run_copy_process;
pub use report::{Attributes, Counters, QueuePairRecord, Registration, Report};
