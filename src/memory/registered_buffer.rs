//! One buffer that NCCL has passed to `regMr`, and its MR for each port that has accessed it.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::access::NicAccessPolicy;
use super::advance_registration::{AdvanceMrs, AdvanceStatus, PlannedBuffer};
use super::background::MEMORY_THREAD;
use crate::error::{Error, Result, error};
use crate::gpu_memory::{self, ValidatedRange, ValidationError};
use crate::ib::mr_cache::{CachedMr, DmaBuf};
use crate::ib::port::IbPort;
use crate::sys::address_range::AddressRange;
use crate::sys::cuda::{DeviceAttribute, ExportedRange, Gpu};
use crate::sys::verbs::AccessFlags;
use crate::transport::RailKeys;

/// The `type` parameter of `regMr`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryType {
    /// `NCCL_PTR_HOST`.
    Host,
    /// `NCCL_PTR_CUDA`.
    Gpu,
}

/// A validated buffer and its MRs, which are released when it is dropped.
pub struct RegisteredBuffer {
    pub(super) range: AddressRange,
    /// For GPU memory, the part of `range` that was mapped at the last validation.
    pub(super) gpu_range: Option<ValidatedRange>,
    /// The allocations of `gpu_range`, for the copy process.
    exported_range: Option<ExportedRange>,
    /// Each is registered at its first use, because a failover adds other ports.
    mrs: Vec<(Arc<IbPort>, Arc<CachedMr>)>,
    /// The MRs that another thread has registered, until `mrs` has them.
    advance_mrs: Option<AdvanceMrs>,
    /// MRs of memory that has since been remapped, which earlier transfers may still be using.
    superseded_mrs: Vec<(Arc<IbPort>, Arc<CachedMr>)>,
    /// A rail of the current path could not register this GPU memory.
    pub(super) needs_staging: bool,
    /// The keys on the current path, once that path has transferred this buffer directly.
    pub(super) keys: Option<RailKeys>,
    /// The number of unfinished requests that use this buffer.
    pub(super) transfer_count: usize,
    /// While `transfer_count` is not 0, a GPU allocation that contains every unfinished request, or
    /// else empty. CUDA confirmed its buffer id, and it has had a request in flight ever since.
    in_flight_allocation: AddressRange,
}

fn convert_validation_error(error: ValidationError) -> Error {
    error!(InvalidArgument, "{error}")
}

impl RegisteredBuffer {
    /// # Safety
    /// As for [`validate_range`](Self::validate_range).
    pub(super) unsafe fn from_host_range(range: AddressRange) -> Self {
        Self {
            range,
            gpu_range: None,
            exported_range: None,
            mrs: Vec::new(),
            advance_mrs: None,
            superseded_mrs: Vec::new(),
            needs_staging: false,
            keys: None,
            transfer_count: 0,
            in_flight_allocation: AddressRange::default(),
        }
    }

    /// Checks that `range` is memory of `memory_type`, and returns a buffer with no MR yet.
    ///
    /// GPU memory is rejected here or not at all. NCCL sends a registered user buffer whole and any
    /// other in chunks, so a rejection that depended on the path would make the two ends disagree.
    ///
    /// # Safety
    /// Host memory must stay mapped, with no Rust reference into it, until its comm has deregistered
    /// it or is dropped.
    pub unsafe fn validate_range(range: AddressRange, memory_type: MemoryType) -> Result<Self> {
        let gpu_range = match memory_type {
            _ if range.is_empty() => None,
            MemoryType::Host => {
                gpu_memory::validate_host_range(range).map_err(convert_validation_error)?;
                None
            }
            MemoryType::Gpu => {
                Some(gpu_memory::validate_gpu_range(range).map_err(convert_validation_error)?)
            }
        };
        // On a GPU without GPUDirect, no allocation is RDMA-capable, and all are staged.
        if let Some(gpu_range) = &gpu_range
            && let Err(error) = gpu_range.ensure_rdma_capable()
            && gpu_range.gpu().supports_attribute(DeviceAttribute::GpuDirectRdma)
        {
            return Err(convert_validation_error(error));
        }
        // SAFETY: the caller upholds the same contract.
        Ok(Self { gpu_range, ..unsafe { Self::from_host_range(range) } })
    }

    /// The GPU that owns the memory, or `None` for host memory.
    pub(super) fn gpu(&self) -> Option<Gpu> {
        self.gpu_range.as_ref().map(ValidatedRange::gpu)
    }

    /// Registers the buffer with the ports that would access it now, so that the first message does
    /// not have to. `dmabuf` is the argument of `regMrDmaBuf`.
    pub(crate) fn register_buffer(
        &mut self,
        policy: &NicAccessPolicy,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<()> {
        if self.range.is_empty() {
            return Ok(());
        }
        if let Some(gpu) = self.gpu() {
            policy.run_missing_self_tests(gpu);
        }
        if let Some(exported_range) = self.get_exported_range() {
            exported_range.export_allocations();
        }
        if let Some(gpu) = self.gpu()
            && !policy.is_direct(gpu)
        {
            if let Some(port) = policy.find_staging_port(gpu, |_| true)
                && let Err(error) =
                    self.get_or_register_mr(&port, policy.get_access_flags(true), dmabuf)
            {
                tracing::info!("{error}. CUDA will copy it instead");
            }
            return Ok(());
        }
        match self.try_register_with_rails(policy, dmabuf) {
            // The connection is about to fail over, and registers the buffer with its next rails.
            Err(_) if policy.has_failed_rail() => Ok(()),
            registration_result => registration_result.map(drop),
        }
    }

    /// Returns false if a healthy rail cannot register this GPU memory, which is then staged.
    pub(super) fn try_register_with_rails(
        &mut self,
        policy: &NicAccessPolicy,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<bool> {
        if self.needs_staging {
            return Ok(false);
        }
        let is_gpu_memory = self.gpu_range.is_some();
        for port in &policy.rails {
            match self.get_or_register_mr(port, policy.get_access_flags(is_gpu_memory), dmabuf) {
                Ok(_) => {}
                Err(error) if !is_gpu_memory || policy.has_failed_rail() => return Err(error),
                Err(error) => {
                    tracing::warn!("{error}. It is staged through host memory, which is slower");
                    self.needs_staging = true;
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Describes the buffer to an [`AdvanceRegistration`](super::AdvanceRegistration), unless it is
    /// empty.
    pub(super) fn plan_registration(&mut self) -> Option<PlannedBuffer> {
        (!self.range.is_empty()).then(|| {
            let advance_mrs = self.advance_mrs.get_or_insert_default();
            // SAFETY: the caller of `validate_range` or `from_host_range` keeps the range mapped
            // until `deregister_all_mrs` or the drop of `self`, and both drop `advance_mrs`.
            unsafe { PlannedBuffer::new(self.range, self.gpu_range.clone(), advance_mrs) }
        })
    }

    /// Clears the state that is valid only for one path and one mapping of the memory.
    pub(super) fn reset_path_state(&mut self) {
        self.clear_keys();
        self.needs_staging = false;
    }

    fn clear_keys(&mut self) {
        (self.keys, self.in_flight_allocation) = (None, AddressRange::default());
    }

    /// If the keys are known and still valid for `message_range`, counts a request and returns them.
    ///
    /// Memory must not be freed or remapped under a request in flight. So CUDA is not asked about an
    /// allocation that has one, since the answer cannot have changed.
    #[inline(always)]
    pub(super) fn try_begin_transfer(&mut self, message_range: AddressRange) -> Option<RailKeys> {
        let is_valid = self.gpu_range.is_none()
            || (self.transfer_count > 0 && self.in_flight_allocation.contains(message_range))
            || self.query_mapping(message_range);
        if !is_valid {
            return None;
        }
        let keys = self.keys?;
        self.transfer_count += 1;
        Some(keys)
    }

    /// Asks CUDA whether the keys are valid for a request that is about to be counted.
    #[cold]
    #[inline(never)]
    fn query_mapping(&mut self, message_range: AddressRange) -> bool {
        self.in_flight_allocation = AddressRange::default();
        let (Some(gpu_range), Some(_)) = (&self.gpu_range, &self.keys) else { return false };
        if message_range.is_empty() || !gpu_range.is_still_mapped(message_range) {
            return false;
        }
        if self.transfer_count == 0 {
            self.in_flight_allocation =
                gpu_range.find_allocation(message_range).unwrap_or_default();
        }
        true
    }

    /// Replaces the MRs if the GPU memory at `message_range` was remapped after they were registered.
    /// Fails if it is no longer mapped.
    #[inline(always)]
    pub(super) fn revalidate_buffer(&mut self, message_range: AddressRange) -> Result<()> {
        match &self.gpu_range {
            Some(gpu_range) if !gpu_range.is_still_mapped(message_range) => {
                self.reregister_buffer(message_range)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn reregister_buffer(&mut self, message_range: AddressRange) -> Result<()> {
        let validation_result = gpu_memory::revalidate_gpu_range(self.range, message_range);
        self.gpu_range = Some(validation_result.map_err(convert_validation_error)?);
        tracing::info!("{message_range} was remapped, and is registered again");
        self.exported_range = self.gpu_range.as_ref().map(ValidatedRange::to_exported_range);
        self.superseded_mrs.append(&mut self.mrs);
        self.advance_mrs = None;
        self.reset_path_state();
        Ok(())
    }

    /// Returns whether [`Self::get_or_register_mr`] may be called for each of `ports` under the
    /// comm's lock. If not, the missing MRs are being registered in the background. A registration
    /// that fails there is left for that call to repeat, since its error may be out of date.
    #[inline]
    pub(super) fn poll_registration(
        &mut self,
        ports: &[Arc<IbPort>],
        access_flags: AccessFlags,
    ) -> bool {
        ports.iter().all(|port| self.has_mr(port)) || self.poll_missing_mrs(ports, access_flags)
    }

    fn has_mr(&self, port: &Arc<IbPort>) -> bool {
        self.mrs.iter().any(|(mr_port, _)| Arc::ptr_eq(mr_port, port))
    }

    #[cold]
    fn poll_missing_mrs(&mut self, ports: &[Arc<IbPort>], access_flags: AccessFlags) -> bool {
        for port in ports {
            if self.has_mr(port) {
                continue;
            }
            match self.advance_mrs.get_or_insert_default().take_status(port) {
                AdvanceStatus::Registered(mr) => self.mrs.push((port.clone(), mr)),
                AdvanceStatus::Failed => return true,
                AdvanceStatus::InProgress => return false,
                AdvanceStatus::NotPlanned => {
                    let Some(buffer) = self.plan_registration() else { return true };
                    let ports = [port.clone()];
                    MEMORY_THREAD
                        .submit_task(move || buffer.register_with_ports(&ports, access_flags));
                    return false;
                }
            }
        }
        true
    }

    /// Whether dropping the buffer can make a verbs call, or wait for one.
    pub(super) fn may_have_mrs(&self) -> bool {
        !self.mrs.is_empty() || self.advance_mrs.is_some()
    }

    /// Returns the MR for `port`. `access_flags` and `dmabuf` apply only if there is none yet.
    #[inline]
    pub(super) fn get_or_register_mr(
        &mut self,
        port: &Arc<IbPort>,
        access_flags: AccessFlags,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<&CachedMr> {
        let mr_index = match self.mrs.iter().position(|(mr_port, _)| Arc::ptr_eq(mr_port, port)) {
            Some(mr_index) => mr_index,
            None => {
                let mr = self.register_with_port(port, access_flags, dmabuf)?;
                self.mrs.push((port.clone(), mr));
                self.mrs.len() - 1
            }
        };
        Ok(&self.mrs[mr_index].1)
    }

    #[cold]
    fn register_with_port(
        &self,
        port: &IbPort,
        access_flags: AccessFlags,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Arc<CachedMr>> {
        let Some(gpu_range) = &self.gpu_range else {
            // SAFETY: the caller of `validate_range` or `from_host_range` keeps the range mapped.
            return unsafe { port.hca.register_host_memory(self.range, access_flags) };
        };
        gpu_range.ensure_rdma_capable().map_err(convert_validation_error)?;
        // SAFETY: the range was validated by this `regMr` or for this message, and a dma-buf comes
        // only from NCCL, with the buffer that it exports.
        unsafe { port.hca.register_gpu_memory(gpu_range, access_flags, dmabuf) }
    }

    /// Returns `None` for host memory.
    pub(super) fn get_exported_range(&mut self) -> Option<&ExportedRange> {
        let gpu_range = self.gpu_range.as_ref()?;
        Some(self.exported_range.get_or_insert_with(|| gpu_range.to_exported_range()))
    }

    pub(super) fn mrs(&self) -> &[(Arc<IbPort>, Arc<CachedMr>)] {
        &self.mrs
    }

    #[inline(always)]
    pub(super) fn end_transfer(&mut self) {
        self.transfer_count -= 1;
        if self.transfer_count == 0 && !self.superseded_mrs.is_empty() {
            self.superseded_mrs.clear();
        }
    }

    pub(super) fn deregister_all_mrs(&mut self) {
        self.mrs.clear();
        self.advance_mrs = None;
        self.exported_range = None;
        self.clear_keys();
    }
}
