//! Which ports may access a GPU's memory for a connection, and with which access flags.

use std::sync::Arc;

use crate::ib::mr_cache::with_relaxed_ordering;
use crate::ib::port::IbPort;
use crate::safety::gpudirect::{GdrSupport, GdrTester};
use crate::sys::cuda::Gpu;
use crate::sys::verbs::AccessFlags;

/// The access flags of a bounce buffer's MR, on a sender and on a receiver.
pub(super) const BOUNCE_ACCESS_FLAGS: AccessFlags =
    AccessFlags::REMOTE_WRITE.union(AccessFlags::RELAXED_ORDERING);

/// The inputs from which one comm decides between GPUDirect and staging.
#[derive(Clone, Default)]
pub struct NicAccessPolicy {
    /// The ports of the current path. Empty for TCP.
    pub rails: Vec<Arc<IbPort>>,
    /// The ports of the device that NCCL selected, for which it has planned LL128 and flushing.
    pub primary_ports: Vec<Arc<IbPort>>,
    /// Every usable port of this host.
    pub all_ports: Vec<Arc<IbPort>>,
    /// The process's GPUDirect self-test results.
    pub gdr_tester: Arc<GdrTester>,
    /// Whether the comm is a receive comm.
    pub is_receiver: bool,
    /// `regIsGlobal`: NCCL 2.20 to 2.23 then receive into buffers that they registered on a send comm.
    pub is_reg_global: bool,
}

impl NicAccessPolicy {
    /// Whether every rail may access the memory of `gpu`. If not, that memory is staged.
    pub(super) fn is_direct(&self, gpu: Gpu) -> bool {
        !self.rails.is_empty() && self.rails.iter().all(|port| self.may_access_gpu(port, gpu))
    }

    /// Returns a port that `is_allowed` accepts and whose loopback QP can copy to or from `gpu`: a
    /// primary port, one on the GPU's PCIe switch, or any other that has passed its self-test.
    pub(super) fn find_staging_port(
        &self,
        gpu: Gpu,
        is_allowed: impl Fn(&Arc<IbPort>) -> bool,
    ) -> Option<Arc<IbPort>> {
        let same_switch_ports =
            self.all_ports.iter().filter(|port| port.hca.topology().shares_switch(gpu));
        let tested_ports =
            self.all_ports.iter().filter(|port| self.gdr_tester.has_passed(port, gpu));
        let can_stage = |port: &&Arc<IbPort>| {
            is_allowed(port)
                && port.query_port_info().is_ok()
                && self.may_access_gpu(port, gpu)
                && port.may_loop_back()
        };
        let mut ports = self.primary_ports.iter().chain(same_switch_ports).chain(tested_ports);
        ports.find(can_stage).cloned()
    }

    /// Runs the self-tests that init has not run for `gpu`, which can block for seconds. No other
    /// method runs one, so a port that is untested at a failover stages.
    pub(super) fn run_missing_self_tests(&self, gpu: Gpu) {
        self.primary_ports.iter().for_each(|port| self.gdr_tester.ensure_pair_tested(port, gpu));
        self.gdr_tester.test_spare_ports(&self.all_ports, gpu);
    }

    fn may_access_gpu(&self, port: &Arc<IbPort>, gpu: Gpu) -> bool {
        let is_primary =
            self.primary_ports.iter().any(|primary_port| Arc::ptr_eq(primary_port, port));
        let topology = port.hca.topology();
        // A CPU between the NIC and the GPU may split the 128-byte writes that LL128 kernels poll.
        let is_within_distance_limit = || {
            topology.is_within_gdr_level(gpu) && (!self.is_receiver || topology.shares_switch(gpu))
        };
        if !is_primary && !is_within_distance_limit() {
            return false;
        }
        match self.gdr_tester.get_support(port, gpu) {
            GdrSupport::Verified => true,
            GdrSupport::Assumed => is_primary,
            GdrSupport::Unusable => false,
        }
    }

    pub(super) fn has_failed_rail(&self) -> bool {
        self.rails.iter().any(|port| {
            // A verb can fail before the async event that explains the failure has been read.
            port.hca.read_async_events();
            port.query_port_info().is_err()
        })
    }

    /// Returns the access flags for a caller's buffer. `REMOTE_READ` is for the local loopback QP,
    /// which flushes and stages; a QP that is connected to a peer does not permit reads.
    #[inline]
    pub(super) fn get_access_flags(&self, is_gpu_memory: bool) -> AccessFlags {
        let mut access_flags = with_relaxed_ordering(AccessFlags::empty());
        access_flags.set(AccessFlags::REMOTE_WRITE, self.is_receiver || self.is_reg_global);
        access_flags.set(AccessFlags::REMOTE_READ, is_gpu_memory);
        access_flags
    }
}
