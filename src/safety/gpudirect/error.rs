//! Why the GPUDirect self-test failed.

/// A failed or inconclusive self-test.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct GdrError {
    /// The class of the failure, which selects the remedy.
    pub kind: GdrErrorKind,
    /// The step that failed and its error, for display only.
    pub detail: String,
}

/// The class of a self-test failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GdrErrorKind {
    /// The GPU does not support GPUDirect RDMA.
    UnsupportedGpu,
    /// The registration failed, and neither dma-buf nor nvidia-peermem is available.
    NoKernelSupport,
    /// The registration failed, although dma-buf or nvidia-peermem is available.
    Registration,
    /// An RDMA write to or from the GPU failed, timed out or delivered different bytes.
    Transfer,
    /// The port cannot reach itself, even from host memory to host memory.
    NoLoopback,
    /// As `NoLoopback`, where NCCL flushes after each receive, which needs a loopback read.
    NoFlush,
    /// The self-test could not run, timed out, or ran while the port was down.
    Untested,
}

impl GdrErrorKind {
    /// Whether the failure shows nothing about the path between the NIC and the GPU.
    pub fn is_inconclusive(self) -> bool {
        matches!(self, Self::NoLoopback | Self::Untested)
    }

    /// Returns the likely cause and what to do, as a sentence without its final period.
    pub fn get_remedy(self) -> &'static str {
        match self {
            Self::UnsupportedGpu => {
                "GeForce cards and DGX Spark never have it, so nothing needs fixing"
            }
            Self::NoKernelSupport => {
                "Run `modprobe nvidia-peermem`, or for dma-buf use NVIDIA's open kernel modules \
                 and Linux 5.12 or later"
            }
            Self::Registration => {
                "nvidia-peermem may have been built for another RDMA driver: reinstall the NVIDIA \
                 driver after it, and look in `dmesg`"
            }
            Self::Transfer => {
                "PCIe ACS or an IOMMU is the usual cause; `rustnet doctor` shows the bridge"
            }
            Self::NoLoopback | Self::NoFlush => {
                "Loopback needs full membership of an InfiniBand partition, or a RoCE GID that \
                 routes to its own port"
            }
            Self::Untested => "`rustnet doctor` repeats the test outside the job",
        }
    }

    pub(super) fn with_detail(self, detail: impl ToString) -> GdrError {
        GdrError { kind: self, detail: detail.to_string() }
    }
}
