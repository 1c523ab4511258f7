//! Measures what each fault does to traffic, beside NCCL's own transports in the `libnccl.so.2` that
//! `RUSTNET_LIBNCCL` names.
//!
//! `make stalls` times RDMA failover in detail. `make fault-matrix` sets `RUSTNET_FAULT_MATRIX`, and
//! runs every kind of fault once.

#[allow(dead_code)]
#[path = "../../tests/failover/fault_injection.rs"]
mod fault_injection;
#[allow(dead_code)]
#[path = "../../tests/failover/fixture.rs"]
mod fixture;
mod matrix;
#[allow(dead_code)]
#[path = "../../tests/fabric/namespaces.rs"]
mod namespaces;
#[allow(dead_code)]
#[path = "../../tests/failover/network.rs"]
mod network;
mod sample;
mod scenarios;
#[allow(dead_code)]
#[path = "../../tests/failover/sockets.rs"]
mod sockets;
mod stall_table;
mod stall_tracker;
#[allow(dead_code)]
#[path = "../../tests/failover/stream.rs"]
mod stream;

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let baseline_library =
        env::var_os("RUSTNET_LIBNCCL").filter(|path| !path.is_empty()).map(Into::into);
    match (env::var_os("RUSTNET_FAULT_MATRIX"), baseline_library) {
        (None, baseline_library) => stall_table::measure_stalls(baseline_library),
        (Some(_), Some(baseline_library)) => matrix::run_matrix(&baseline_library),
        (Some(_), None) => {
            eprintln!("RUSTNET_FAULT_MATRIX requires RUSTNET_LIBNCCL=/path/to/libnccl.so.2");
            ExitCode::FAILURE
        }
    }
}
