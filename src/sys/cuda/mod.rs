//! The subset of the CUDA driver API that the plugin uses.
//!
//! No function here synchronizes the device, because a kernel may be waiting for the plugin, and
//! none invalidates a graph capture.

mod copy_process;
mod copy_worker;
mod device;
mod driver;
mod ipc;
mod memory;
mod multicast;
mod scratch;
mod stream;

pub use copy_process::{ExportedRange, is_copy_process, run_copy_process};
pub use copy_worker::{CopyDirection, CopyError, CopyRequest, CopyWorker};
pub use device::{DeviceAttribute, Gpu, PrimaryContext};
pub use driver::{CudaError, get_driver_version, initialize_driver};
pub use memory::{
    BufferId, DmaBufMapping, MemoryKind, PointerInfo, export_dmabuf, is_cpu_readable,
    query_buffer_id, query_pointer,
};
pub use multicast::Multicast;
pub use scratch::{ScratchBuffer, allocate_leaked_range};
pub use stream::Stream;
