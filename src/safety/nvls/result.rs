//! The results of the multicast probe.

use serde::{Deserialize, Serialize};

/// Whether NVLink multicast works on this node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbeResult {
    /// Multicast memory was bound on this many GPUs.
    Healthy(usize),
    /// NCCL would not use multicast on this node, for this reason.
    Unused(String),
    /// No bind could be attempted, for this reason.
    Untested(String),
    /// A multicast call failed or hung, or NVML reports a broken fabric.
    Broken {
        /// The call and its error, or NVML's fabric state.
        detail: String,
        /// The class of the failure, which selects the remedy.
        fault: MulticastFault,
    },
}

impl ProbeResult {
    pub(super) fn without_multicast_gpu() -> Self {
        Self::Unused("no visible GPU supports multicast".into())
    }
}

/// The class of a multicast failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MulticastFault {
    /// Any failure that is not one of the other two, including a call that hangs.
    Fabric,
    /// `CUDA_ERROR_SYSTEM_NOT_READY` persisted until the timeout.
    NotReady,
    /// `CUDA_ERROR_OUT_OF_MEMORY`: the NVSwitch has no free multicast slot.
    NoSlots,
}

impl MulticastFault {
    /// Returns the likely cause and the steps that repair it, as complete sentences.
    pub fn get_remedy(self) -> &'static str {
        match self {
            Self::Fabric => {
                "The usual cause is a GPU reset or a Fabric Manager restart, one without the \
                 other. With no job on the node, stop Fabric Manager, reset the GPUs \
                 (nvidia-smi -r), then start Fabric Manager again."
            }
            Self::NotReady => {
                "Fabric Manager is stalled or not running: see `systemctl status \
                 nvidia-fabricmanager`. If it does not recover, stop it, reset the GPUs \
                 (nvidia-smi -r), then start it again."
            }
            Self::NoSlots => {
                "The NVSwitch's multicast slots are used up, which is neither a lack of GPU \
                 memory nor a broken fabric. Communicators that use NVLS hold them: run fewer at \
                 once. If none is running, stop Fabric Manager, reset the GPUs, then start it again."
            }
        }
    }
}
