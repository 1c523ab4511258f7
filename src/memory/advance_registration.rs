//! Registers a comm's buffers with the comm unlocked: before a migration for the ports of its next
//! path, and in the background for a port that a data call finds it needs.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::access::{BOUNCE_ACCESS_FLAGS, NicAccessPolicy};
use crate::error::{Result, bail};
use crate::gpu_memory::ValidatedRange;
use crate::ib::mr_cache::CachedMr;
use crate::ib::port::IbPort;
use crate::sys::address_range::AddressRange;
use crate::sys::cuda::Gpu;
use crate::sys::verbs::AccessFlags;
use crate::thread::catch_panic;

/// A port, and its MR unless the registration failed.
type RegistrationAttempt = (Arc<IbPort>, Option<Arc<CachedMr>>);
/// `None` once the buffer has been deregistered. It is locked during each registration.
type SharedMrs = Arc<Mutex<Option<Vec<RegistrationAttempt>>>>;

/// How far the registration of one buffer with one port has got.
pub(super) enum AdvanceStatus {
    NotPlanned,
    /// A [`PlannedBuffer`] has yet to finish, for this port or another.
    InProgress,
    Registered(Arc<CachedMr>),
    Failed,
}

/// Keeps the MRs that were registered in advance for one buffer. Dropping it waits for a
/// registration in progress and prevents any other, so that the caller may then free the memory.
pub(super) struct AdvanceMrs(SharedMrs);

impl Default for AdvanceMrs {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Some(Vec::new()))))
    }
}

impl AdvanceMrs {
    /// Returns the status for `port`, without blocking. A result is returned only once.
    pub(super) fn take_status(&self, port: &Arc<IbPort>) -> AdvanceStatus {
        let is_planned = Arc::strong_count(&self.0) > 1;
        let Some(mut attempts) = self.0.try_lock() else { return AdvanceStatus::InProgress };
        let attempt = attempts.as_mut().and_then(|attempts| {
            let index = attempts.iter().position(|(mr_port, _)| Arc::ptr_eq(mr_port, port))?;
            Some(attempts.swap_remove(index))
        });
        match attempt {
            Some((_, mr)) => mr.map_or(AdvanceStatus::Failed, AdvanceStatus::Registered),
            None if is_planned => AdvanceStatus::InProgress,
            None => AdvanceStatus::NotPlanned,
        }
    }
}

impl Drop for AdvanceMrs {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}

/// One buffer of an [`AdvanceRegistration`].
pub(super) struct PlannedBuffer {
    range: AddressRange,
    gpu_range: Option<ValidatedRange>,
    mrs: SharedMrs,
}

impl PlannedBuffer {
    /// # Safety
    /// Host memory in `range` must stay mapped, with no Rust reference into it, until `advance_mrs`
    /// is dropped.
    pub(super) unsafe fn new(
        range: AddressRange,
        gpu_range: Option<ValidatedRange>,
        advance_mrs: &AdvanceMrs,
    ) -> Self {
        Self { range, gpu_range, mrs: advance_mrs.0.clone() }
    }

    /// Registers the buffer with each of `ports`, which may block.
    pub(super) fn register_with_ports(&self, ports: &[Arc<IbPort>], access_flags: AccessFlags) {
        let Some(attempts) = &mut *self.mrs.lock() else { return };
        for port in ports {
            let mr = catch_panic(|| self.register_with_port(port, access_flags))
                .inspect_err(|error| tracing::debug!(%error, "registration in advance failed"));
            attempts.retain(|(mr_port, _)| !Arc::ptr_eq(mr_port, port));
            attempts.push((port.clone(), mr.ok()));
        }
    }

    /// `self.mrs` must be locked, and hold `Some`.
    fn register_with_port(
        &self,
        port: &IbPort,
        access_flags: AccessFlags,
    ) -> Result<Arc<CachedMr>> {
        match &self.gpu_range {
            // SAFETY: `AdvanceMrs` has not been dropped, and cannot be while `mrs` is locked.
            None => unsafe { port.hca.register_host_memory(self.range, access_flags) },
            Some(gpu_range)
                if gpu_range.is_still_mapped(gpu_range.range())
                    && gpu_range.ensure_rdma_capable().is_ok() =>
            // SAFETY: the range has just been validated.
            unsafe { port.hca.register_gpu_memory(gpu_range, access_flags, None) },
            Some(_) => bail!(InvalidArgument, "{} is unmapped or not RDMA-capable", self.range),
        }
    }
}

/// The registrations that a comm will need on its next path.
pub struct AdvanceRegistration {
    /// Its `rails` are those of the next path.
    pub(super) policy: NicAccessPolicy,
    pub(super) caller_buffers: Vec<PlannedBuffer>,
    pub(super) bounce_buffers: Vec<PlannedBuffer>,
}

impl AdvanceRegistration {
    /// Registers each buffer, which may block. The data path repeats a registration that fails here,
    /// and handles the error.
    pub fn register_buffers(self) {
        let Self { policy, caller_buffers, bounce_buffers } = self;
        let mut ports_by_gpu = BTreeMap::new();
        for buffer in &caller_buffers {
            let gpu = buffer.gpu_range.as_ref().map(ValidatedRange::gpu);
            let ports = match gpu {
                Some(gpu) => {
                    &*ports_by_gpu.entry(gpu).or_insert_with(|| list_accessing_ports(&policy, gpu))
                }
                None => &policy.rails,
            };
            buffer.register_with_ports(ports, policy.get_access_flags(gpu.is_some()));
        }
        for buffer in &bounce_buffers {
            for ports in ports_by_gpu.values().chain([&policy.rails]) {
                buffer.register_with_ports(ports, BOUNCE_ACCESS_FLAGS);
            }
        }
    }
}

/// Returns the ports that will access the memory of `gpu`.
fn list_accessing_ports(policy: &NicAccessPolicy, gpu: Gpu) -> Vec<Arc<IbPort>> {
    if policy.is_direct(gpu) {
        policy.rails.clone()
    } else {
        Vec::from_iter(policy.find_staging_port(gpu, |_| true))
    }
}
