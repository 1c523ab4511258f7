//! PDs and MRs: validation of registrations, and of accesses by key.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, LazyLock};
use std::{fs, ptr};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustnet_bindings::verbs::*;

use super::dma::{self, Extent};
use super::gpu::GpuPages;
use super::{Handle, Nic};
use crate::description::{DmaBuf, FaultPoint, GpuFault};
use crate::report::Registration;

/// The location of an MR in a dma-buf.
#[derive(Clone, Copy)]
pub struct DmaBufRange {
    pub descriptor: RawFd,
    pub offset: u64,
}

/// The arguments of a memory registration.
#[derive(Clone, Copy)]
pub struct MrRequest {
    pub pd: Handle,
    pub address: u64,
    pub length_bytes: u64,
    /// The address by which WRs refer to the first byte.
    pub iova: u64,
    pub access_flags: u32,
    pub dma_buf: Option<DmaBufRange>,
}

/// A live MR.
pub struct Region {
    pub registration: Registration,
    pd: Handle,
    hca_index: usize,
    iova: u64,
    gpu: Option<Arc<GpuPages>>,
}

/// The reason that a WR cannot access a memory range.
pub enum AccessError {
    Violation(String),
    GpuUnreachable,
}

impl Nic {
    pub fn create_pd(&mut self, context: Handle, handle: Handle) -> Result<(), Errno> {
        self.get_device(context)?;
        self.pds.insert(handle, context);
        Ok(())
    }

    pub fn get_pd_context(&mut self, pd: Handle) -> Result<Handle, Errno> {
        match self.pds.get(&pd) {
            Some(&context) => Ok(context),
            None => self.reject_call(Errno::INVAL, format!("PD {pd:#x} does not exist")),
        }
    }

    pub fn destroy_pd(&mut self, pd: Handle) -> Result<(), Errno> {
        self.get_pd_context(pd)?;
        let has_region = self.regions.values().any(|region| region.pd == pd);
        if has_region || self.qps.values().any(|qp| qp.config.pd == pd) {
            return self.reject_call(Errno::BUSY, "ibv_dealloc_pd: the PD still has MRs or QPs");
        }
        self.pds.remove(&pd);
        Ok(())
    }

    /// Returns the MR's key, which is random so that a stale or guessed key fails.
    pub fn register_mr(&mut self, request: MrRequest, gpu: Option<GpuPages>) -> Result<u32, Errno> {
        let MrRequest { pd, address, length_bytes, iova, access_flags, dma_buf } = request;
        let hca_index = self.get_pd_context(pd).and_then(|context| self.get_hca_index(context))?;
        let fault_point =
            if gpu.is_some() { FaultPoint::RegisterGpu } else { FaultPoint::RegisterHost };
        let validation_result = self
            .validate_registration(hca_index, request, gpu.as_ref())
            .and_then(|()| self.hcas[hca_index].consume_fault(fault_point));
        let registration = Registration {
            device: self.hcas[hca_index].device.name.clone(),
            address,
            length_bytes,
            access_flags,
            is_dma_buf: dma_buf.is_some(),
            dma_buf_flags: dma_buf.and_then(|range| read_export_flags(range.descriptor)),
            is_gpu: gpu.is_some(),
            errno: validation_result.err().map(Errno::raw_os_error),
        };
        self.registrations.push(registration.clone());
        validation_result?;
        self.hcas[hca_index].has_registered_gpu |= gpu.is_some();
        let mut key = 0;
        while key == 0 || self.regions.contains_key(&key) {
            key = fastrand::u32(..);
        }
        self.regions
            .insert(key, Region { registration, pd, hca_index, iova, gpu: gpu.map(Arc::new) });
        Ok(key)
    }

    fn validate_registration(
        &mut self,
        hca_index: usize,
        request: MrRequest,
        gpu: Option<&GpuPages>,
    ) -> Result<(), Errno> {
        let MrRequest { address, length_bytes, access_flags, dma_buf, .. } = request;
        let device = self.get_healthy_device(hca_index)?;
        let page_bytes = rustix::param::page_size() as u64;
        if let Some(DmaBufRange { descriptor, offset }) = dma_buf {
            // SAFETY: F_GETFD has no effect on the descriptor.
            let is_open = unsafe { libc::fcntl(descriptor, libc::F_GETFD) } >= 0;
            match device.dma_buf {
                DmaBuf::Unsupported => return Err(Errno::OPNOTSUPP),
                _ if !is_open => return Err(Errno::BADF),
                DmaBuf::ProbeOnly => return Err(Errno::OPNOTSUPP),
                DmaBuf::Supported if offset % page_bytes == address % page_bytes => {}
                DmaBuf::Supported => {
                    let reason = format!(
                        "ibv_reg_dmabuf_mr: offset={offset:#x} and iova={address:#x} differ \
                         within a page"
                    );
                    return self.reject_call(Errno::INVAL, reason);
                }
            }
        }
        let Some(end_address) = address.checked_add(length_bytes).filter(|_| length_bytes > 0)
        else {
            return self.reject_call(
                Errno::INVAL,
                format!("ibv_reg_mr: invalid range: addr={address:#x} length={length_bytes}"),
            );
        };
        if access_flags & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0
            && access_flags & IBV_ACCESS_LOCAL_WRITE == 0
        {
            let reason = format!(
                "ibv_reg_mr: access={access_flags:#x} allows remote writes without \
                 IBV_ACCESS_LOCAL_WRITE"
            );
            return self.reject_call(Errno::INVAL, reason);
        }
        let (is_accessible, limit_bytes) = match gpu {
            Some(pages) if dma_buf.is_some() => (pages.is_contiguous, device.bar1_bytes),
            Some(pages) => (
                pages.is_contiguous && pages.is_rdma_capable && device.has_peer_memory,
                device.bar1_bytes,
            ),
            None => {
                let limit_bytes =
                    device.enforces_memlock.then(|| getrlimit(Resource::Memlock).current).flatten();
                (is_cpu_readable(address) && is_cpu_readable(end_address - 1), limit_bytes)
            }
        };
        if !is_accessible {
            return Err(Errno::FAULT);
        }
        let count_pinned_bytes = |address: u64, length_bytes: u64| {
            (address % page_bytes + length_bytes).next_multiple_of(page_bytes)
        };
        let charged_regions = self.regions.values().filter(|region| match gpu {
            Some(_) => region.gpu.is_some() && region.hca_index == hca_index,
            None => region.gpu.is_none(),
        });
        let charged_bytes = charged_regions.map(|region| {
            count_pinned_bytes(region.registration.address, region.registration.length_bytes)
        });
        if limit_bytes.is_some_and(|limit_bytes| {
            charged_bytes.sum::<u64>() + count_pinned_bytes(address, length_bytes) > limit_bytes
        }) {
            return Err(Errno::NOMEM);
        }
        Ok(())
    }

    pub fn deregister_mr(&mut self, key: u32) -> Result<(), Errno> {
        let Some(region) = self.regions.remove(&key) else {
            return self.reject_call(
                Errno::INVAL,
                format!("ibv_dereg_mr: key {key:#x} is not registered"),
            );
        };
        self.place_region_writes(key);
        dma::write_extents(
            self.hcas[region.hca_index]
                .unflushed_writes
                .extract_if(.., |write| write.extent.key == key)
                .collect(),
        );
        Ok(())
    }

    /// Returns the memory that `entry` describes, if a QP of `pd` may access it with
    /// `required_access`.
    pub(super) fn resolve_sge(
        &self,
        pd: Handle,
        entry: ibv_sge,
        required_access: u32,
    ) -> Result<Extent, AccessError> {
        let ibv_sge { addr: address, length: length_bytes, lkey: key } = entry;
        let deny_access = |reason| {
            Err(AccessError::Violation(format!(
                "key {key:#x}, for {length_bytes} bytes at {address:#x}, {reason}"
            )))
        };
        let Some(region) = self.regions.get(&key) else { return deny_access("is not registered") };
        let is_in_bounds = |offset: &u64| {
            offset.saturating_add(length_bytes.into()) <= region.registration.length_bytes
        };
        let Some(offset) = address.checked_sub(region.iova).filter(is_in_bounds) else {
            return deny_access("does not cover that range");
        };
        if region.pd != pd {
            return deny_access("belongs to another protection domain");
        }
        if region.registration.access_flags & required_access != required_access {
            return deny_access("lacks the required access flag");
        }
        let device = &self.hcas[region.hca_index].device;
        let fault = device.gpu_fault.filter(|_| region.gpu.is_some());
        let has_transient_fault = region.gpu.is_some()
            && self.hcas[region.hca_index].has_pending_fault(FaultPoint::GpuTransfer);
        if fault == Some(GpuFault::ProtectionError) || has_transient_fault {
            return Err(AccessError::GpuUnreachable);
        }
        Ok(Extent {
            key,
            address: region.registration.address + offset,
            length_bytes: length_bytes as usize,
            gpu_pages: region.gpu.clone(),
            is_corrupting: fault == Some(GpuFault::DataCorruption),
            tears_writes: device.tears_lines,
        })
    }

    /// Returns the memory of `length_bytes` at `offset` in `sg_list`. Every entry must be
    /// valid.
    pub(super) fn resolve_sg_list(
        &self,
        pd: Handle,
        sg_list: &[ibv_sge],
        required_access: u32,
        (mut offset, mut length_bytes): (usize, usize),
    ) -> Result<Vec<Extent>, AccessError> {
        let mut extents = Vec::new();
        for &entry in sg_list.iter().filter(|entry| entry.length > 0) {
            let entry_extent = self.resolve_sge(pd, entry, required_access)?;
            let skipped_bytes = offset.min(entry_extent.length_bytes);
            let extent = entry_extent.slice(skipped_bytes, length_bytes);
            (offset, length_bytes) = (offset - skipped_bytes, length_bytes - extent.length_bytes);
            extents.extend((extent.length_bytes > 0).then_some(extent));
        }
        Ok(extents)
    }
}

/// The mock CUDA driver puts the export flags in the name of the memfd that represents a dma-buf.
fn read_export_flags(descriptor: RawFd) -> Option<u64> {
    let target = fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?;
    target.to_str()?.strip_prefix("/memfd:dmabuf-flags-")?.split(' ').next()?.parse().ok()
}

/// Has the kernel read one byte at `address`, since it returns EFAULT where a load would segfault.
pub fn is_cpu_readable(address: u64) -> bool {
    static SINK: LazyLock<OwnedFd> =
        LazyLock::new(|| memfd_create("mock", MemfdFlags::CLOEXEC).expect("a memfd"));
    // SAFETY: the kernel checks the address.
    unsafe {
        libc::pwrite(SINK.as_raw_fd(), ptr::with_exposed_provenance(address as usize), 1, 0) == 1
    }
}
