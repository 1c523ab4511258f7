//! Operations that fail a limited number of times in each process.

use rustix::io::Errno;

use super::Nic;
use super::device::Hca;
use crate::description::{FaultPoint, TransientFault};

impl Hca {
    fn is_armed(&self, fault: &TransientFault, fault_point: FaultPoint) -> bool {
        fault.fault_point == fault_point
            && (self.has_registered_gpu || !fault.is_after_gpu_registration)
    }

    /// Whether the next operation at `fault_point` will fail.
    pub(super) fn has_pending_fault(&self, fault_point: FaultPoint) -> bool {
        self.remaining_faults
            .iter()
            .any(|fault| self.is_armed(fault, fault_point) && fault.failure_count > 0)
    }

    /// Counts one operation at `fault_point`, and returns its injected errno.
    pub fn consume_fault(&mut self, fault_point: FaultPoint) -> Result<(), Errno> {
        let is_pending =
            |fault: &TransientFault| self.is_armed(fault, fault_point) && fault.failure_count > 0;
        let Some(index) = self.remaining_faults.iter().position(is_pending) else { return Ok(()) };
        let fault = &mut self.remaining_faults[index];
        fault.failure_count -= 1;
        self.counters.injected_fault_count += 1;
        Err(Errno::from_raw_os_error(fault.errno))
    }
}

impl Nic {
    /// Counts a WR of `qp_num` that has failed because GPU memory was unreachable.
    pub(super) fn consume_transfer_fault(&mut self, qp_num: u32) {
        let _ = self.hcas[self.qps[&qp_num].hca_index].consume_fault(FaultPoint::GpuTransfer);
    }
}
