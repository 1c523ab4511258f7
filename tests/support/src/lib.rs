//! The harness that every test binary shares.
//!
//! The plugin keeps process-wide state and reads its environment once. So a [`TestCase`] is a list
//! of hosts, each with an [`Env`] and a body, and each body runs in a new process of the test
//! binary.

mod assertions;
mod case;
mod comm;
mod compile;
mod env;
pub mod gpu;
mod host;
mod vendor;
mod wait;

pub use assertions::assert_contains;
pub use case::{Output, TestCase, run_cases};
pub use comm::{TestComm, fill_buffer, verify_buffer};
pub use compile::{compile_c_library, compile_mock_nccl};
pub use env::{Env, get_artifact_path, is_guest, make_infiniband_hca, make_roce_hca};
pub use host::{Host, Peer, count_open_descriptors, skip_case};
pub use rustix::process::Signal;
pub use vendor::{compile_relay_plugin, compile_stub_plugin};
pub use wait::{assert_never, poll_with_timeout, wait_until};
