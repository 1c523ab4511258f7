//! Registers host and GPU memory in an HCA's protection domain, through its MR cache.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::hca::Hca;
use super::mr_cache::{CachedMr, DmaBuf};
use crate::error::{Result, error};
use crate::gpu_memory::{self, ValidatedRange};
use crate::sys::address_range::AddressRange;
use crate::sys::buffer::AnonymousMapping;
use crate::sys::verbs::{AccessFlags, MemoryRegion};
use crate::sys::{cuda, rlimit};

impl Hca {
    /// Returns an MR that covers `mapping`.
    pub fn register_pages(
        &self,
        mapping: &AnonymousMapping,
        access_flags: AccessFlags,
    ) -> Result<Arc<CachedMr>> {
        // SAFETY: an `AnonymousMapping` exposes its memory only as atomics.
        unsafe { self.register_host_memory(mapping.range(), access_flags) }
    }

    /// Returns an MR that covers the host memory in `range`.
    ///
    /// # Safety
    /// As for [`MemoryRegion::new`].
    pub unsafe fn register_host_memory(
        &self,
        range: AddressRange,
        access_flags: AccessFlags,
    ) -> Result<Arc<CachedMr>> {
        let access_flags = self.filter_access_flags(access_flags);
        // SAFETY: the caller upholds the same contract.
        let register_mr = || unsafe { MemoryRegion::new(&self.context, range, access_flags) };
        self.mr_cache.get_or_register_mr(range, access_flags, None, register_mr).map_err(|error| {
            let reason = rlimit::describe_pin_errno(&error);
            error!(System, "cannot register {range} of host memory with {}: {reason}", self.name)
        })
    }

    /// Returns an MR that covers `gpu_range`. It tries dma-buf, exporting one if `dmabuf` is
    /// `None`, and then nvidia-peermem.
    ///
    /// # Safety
    /// `gpu_range` must still be GPU memory, and `dmabuf` an export of it.
    pub unsafe fn register_gpu_memory(
        &self,
        gpu_range: &ValidatedRange,
        access_flags: AccessFlags,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Arc<CachedMr>> {
        let (range, gpu) = (gpu_range.range(), gpu_range.gpu());
        let access_flags = self.filter_access_flags(access_flags);
        // SAFETY: the caller guarantees that it is GPU memory, which holds no Rust value.
        let register_mr = || unsafe {
            self.register_dmabuf(gpu_range, access_flags, dmabuf).or_else(|dmabuf_error| {
                MemoryRegion::new(&self.context, range, access_flags)
                    .map_err(|peermem_error| (dmabuf_error, peermem_error))
            })
        };
        let registration_result =
            self.mr_cache.get_or_register_mr(range, access_flags, Some(gpu_range), register_mr);
        registration_result.map_err(|(dmabuf_error, peermem_error)| {
            let bar1_hint = gpu_memory::describe_bar1(gpu).map(|hint| format!(". {hint}"));
            error!(
                System,
                "cannot register {range} of {gpu} with {}, through dma-buf ({dmabuf_error}) or \
                 nvidia-peermem ({peermem_error}){}",
                self.name,
                bar1_hint.unwrap_or_default()
            )
        })
    }

    /// # Safety
    /// As for [`register_gpu_memory`](Self::register_gpu_memory).
    unsafe fn register_dmabuf(
        &self,
        gpu_range: &ValidatedRange,
        access_flags: AccessFlags,
        nccl_dmabuf: Option<DmaBuf<'_>>,
    ) -> io::Result<MemoryRegion> {
        let (range, gpu) = (gpu_range.range(), gpu_range.gpu());
        // SAFETY: the caller upholds the same contract.
        let register_mr = |(fd, offset): DmaBuf<'_>| unsafe {
            MemoryRegion::from_dmabuf(&self.context, range, access_flags, fd, offset)
        };
        if let Some(dmabuf) = nccl_dmabuf {
            return register_mr(dmabuf);
        }
        if !self.config.allows_dmabuf {
            return Err(io::Error::other("disabled by NCCL_DMABUF_ENABLE"));
        }
        if !self.supports_dmabuf() {
            return Err(io::Error::other("not supported by the NIC's driver"));
        }
        let aligned_range = range.align_to_pages();
        let mapping = self.topology().select_dmabuf_mapping(gpu);
        let fd = cuda::export_dmabuf(gpu, aligned_range, mapping).map_err(io::Error::other)?;
        let offset = (range.start() - aligned_range.start()) as u64;
        register_mr((fd.as_fd(), offset))
    }

    /// Removes `RELAXED_ORDERING` if `NCCL_IB_PCI_RELAXED_ORDERING=0`.
    fn filter_access_flags(&self, access_flags: AccessFlags) -> AccessFlags {
        if self.config.allows_relaxed_ordering {
            access_flags
        } else {
            access_flags - AccessFlags::RELAXED_ORDERING
        }
    }
}
