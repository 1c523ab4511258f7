//! The messages between the job and its copy process. Each request has one [`Response`].

use serde::{Deserialize, Serialize};

use crate::sys::cuda::ipc::ExportDescription;

/// Set in the copy process's environment, to select it at the library's entry point.
pub const ROLE_VARIABLE: &str = "RUSTNET_COPY_PROCESS";
/// The library's file may have been replaced since the job loaded it.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The size of the host memory that a channel's two ends share, and so of the largest copy.
pub const WINDOW_BYTES: usize = 2 << 20;

/// The first request on the control socket, which is the copy process's stdin.
#[derive(Serialize, Deserialize)]
pub struct StartRequest {
    pub version: String,
    /// Device ordinals can differ, if the job has changed `CUDA_VISIBLE_DEVICES`.
    pub pci_address: String,
}

/// A later request on the control socket.
#[derive(Serialize, Deserialize)]
pub enum ControlRequest {
    /// Carries a socket for [`ChunkRequest`]s, and the memfd of its window.
    OpenChannel,
    /// Carries the export's descriptor, if it has one.
    Import {
        import_id: u64,
        description: ExportDescription,
    },
    Unmap {
        import_id: u64,
    },
}

/// A copy between the start of a channel's window and one imported allocation.
#[derive(Serialize, Deserialize)]
pub struct ChunkRequest {
    pub import_id: u64,
    /// In the job's address space.
    pub gpu_address: usize,
    pub len: usize,
    pub is_to_gpu: bool,
    pub is_ordered: bool,
}

/// An error's text is only logged.
pub type Response = Result<(), String>;
