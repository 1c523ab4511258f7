//! A child process that copies between host memory and the job's GPU memory.
//!
//! A copy in the job's CUDA context can queue behind a call of the job's that waits for the
//! collective. The child has a context of its own, into which it imports the job's allocations. It is
//! this library, run as a program, and never accesses the job's host memory.

mod channel;
mod exported_range;
mod protocol;
mod server;
mod supervisor;

pub(super) use channel::Channel;
pub use exported_range::ExportedRange;
pub use server::{is_copy_process, run_copy_process};
pub(super) use supervisor::{CopyProcess, CopyProcessError};
