//! Makes all ranks of a host report the same GPUDirect support for a port, though each tests the
//! port with its own GPU.
//!
//! NCCL needs one topology for the host. Every rank's init returns before any rank builds that, so
//! all ranks see a flag that is published during init. The results depend on those flags alone.

use crate::host::flags;
use crate::ib::port::IbPort;
use crate::sys::compute_stable_hash;

/// What at least one rank of the host has determined about a port.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum PortFlag {
    /// NCCL's own IB transport would offer GPUDirect on the port.
    OfferedByNccl,
    /// The port passed the self-test with some GPU.
    Usable,
    /// The port failed the self-test with some GPU.
    Failed,
}

fn compute_flag_offset(port: &IbPort, flag: PortFlag) -> i64 {
    const HASH_BITS: u32 = 61;
    // Containers can see one PCI device under different names.
    let device_path = port.hca.pci_path.as_ref().unwrap_or(&port.hca.sysfs_path);
    let hash = compute_stable_hash((device_path, port.port_num, flag)) >> (u64::BITS - HASH_BITS);
    flags::GPUDIRECT_BASE_OFFSET | hash as i64
}

pub(super) fn publish_flag(port: &IbPort, flag: PortFlag) {
    if flags::set_flag(compute_flag_offset(port, flag)) {
        tracing::debug!(%port, ?flag, "published a GPUDirect flag to the host's ranks");
    }
}

fn is_published(port: &IbPort, flag: PortFlag) -> bool {
    flags::is_flag_set(compute_flag_offset(port, flag))
}

/// Whether `port` reports `NCCL_PTR_CUDA`. A failed self-test with any GPU clears that, unless the
/// port passed with another GPU.
pub fn is_offered(port: &IbPort) -> bool {
    if is_published(port, PortFlag::Usable) {
        // NCCL queries again when it connects, and the publishing rank may have exited by then.
        publish_flag(port, PortFlag::Usable);
        return true;
    }
    is_published(port, PortFlag::OfferedByNccl) && !is_published(port, PortFlag::Failed)
}

/// Whether NCCL's own IB transport would offer GPUDirect on `port`, and rustnet does not.
pub fn is_withdrawn(port: &IbPort) -> bool {
    is_published(port, PortFlag::OfferedByNccl) && !is_offered(port)
}
