//! Memory regions (MRs): memory that is registered with a device.

use std::ffi::c_uint;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rustnet_bindings::verbs::*;

use super::{DeviceContext, RemoteAddress, Sge, check_non_null, log_destroy_error};
use crate::sys::address_range::AddressRange;

bitflags::bitflags! {
    /// `ibv_access_flags`: what a device may do with an MR, besides reading it for a send.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AccessFlags: c_uint {
        /// The local device may write, as for an RDMA read.
        const LOCAL_WRITE = IBV_ACCESS_LOCAL_WRITE;
        /// A peer may write. libibverbs requires `LOCAL_WRITE` with it.
        const REMOTE_WRITE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        /// A peer may read.
        const REMOTE_READ = IBV_ACCESS_REMOTE_READ;
        /// Writes may be reordered on PCIe. Ignored if the library has no `ibv_reg_mr_iova2`.
        const RELAXED_ORDERING = IBV_ACCESS_RELAXED_ORDERING;
    }
}

/// An `ibv_mr`. The device stops accessing the memory when this is dropped.
pub struct MemoryRegion {
    raw: NonNull<ibv_mr>,
    lkey: u32,
    rkey: u32,
    context: Arc<DeviceContext>,
}

// SAFETY: libibverbs allows any verb on any thread.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Registers host memory, or GPU memory through nvidia-peermem.
    ///
    /// # Safety
    /// The device may write to the pages that are mapped at `range` now, for as long as the MR
    /// lives. They must hold no Rust value other than atomics.
    pub unsafe fn new(
        context: &Arc<DeviceContext>,
        range: AddressRange,
        access_flags: AccessFlags,
    ) -> io::Result<Self> {
        let (verbs, start_address, len) = (context.verbs, range.as_mut_ptr().cast(), range.len());
        // SAFETY: the PD is alive, and the caller guarantees that the device may write to `range`.
        unsafe {
            let raw_mr = match verbs.ibv_reg_mr_iova2 {
                Some(reg_mr) => reg_mr(
                    context.pd,
                    start_address,
                    len,
                    start_address as u64,
                    access_flags.bits(),
                ),
                None => {
                    let access_flags = access_flags - AccessFlags::RELAXED_ORDERING;
                    (verbs.ibv_reg_mr)(context.pd, start_address, len, access_flags.bits())
                }
            };
            Self::from_raw(context, raw_mr)
        }
    }

    /// Registers GPU memory that starts `offset` bytes into a dma-buf.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for the memory of the dma-buf.
    pub unsafe fn from_dmabuf(
        context: &Arc<DeviceContext>,
        range: AddressRange,
        access_flags: AccessFlags,
        dmabuf: BorrowedFd<'_>,
        offset: u64,
    ) -> io::Result<Self> {
        let reg_mr = context.verbs.ibv_reg_dmabuf_mr.ok_or(io::ErrorKind::Unsupported)?;
        let (start_address, dmabuf) = (range.start() as u64, dmabuf.as_raw_fd());
        // SAFETY: the PD is alive, and the caller guarantees that the device may write to `range`.
        unsafe {
            let raw_mr =
                reg_mr(context.pd, offset, range.len(), start_address, dmabuf, access_flags.bits());
            Self::from_raw(context, raw_mr)
        }
    }

    /// # Safety
    /// `raw_mr` must be what a registration on `context` has just returned.
    unsafe fn from_raw(context: &Arc<DeviceContext>, raw_mr: *mut ibv_mr) -> io::Result<Self> {
        let raw_mr = check_non_null(raw_mr)?;
        // SAFETY: the caller guarantees that a non-null `raw_mr` is a valid MR.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw_mr.read() };
        Ok(Self { raw: raw_mr, lkey, rkey, context: context.clone() })
    }

    /// The key for local access.
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key for access by a peer.
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// Returns the SGE for `range`, which must lie inside the MR.
    pub fn make_sge(&self, range: AddressRange) -> Sge {
        Sge { range, lkey: self.lkey }
    }

    /// Returns the address and rkey by which a peer accesses `range`, which must lie inside the MR.
    pub fn make_remote_address(&self, range: AddressRange) -> RemoteAddress {
        RemoteAddress { address: range.start() as u64, rkey: self.rkey }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: `self` owns the MR, and it is not used again.
        log_destroy_error("ibv_dereg_mr", unsafe {
            (self.context.verbs.ibv_dereg_mr)(self.raw.as_ptr())
        });
    }
}

impl DeviceContext {
    /// Whether the library, provider and kernel all support `ibv_reg_dmabuf_mr`. Only then does a
    /// call with an invalid descriptor fail with another error than `EOPNOTSUPP` or
    /// `EPROTONOSUPPORT`.
    pub fn supports_dmabuf(&self) -> bool {
        self.verbs.ibv_reg_dmabuf_mr.is_some_and(|reg_mr| {
            // SAFETY: the PD is alive, and a call with no descriptor registers nothing.
            let registration_result = check_non_null(unsafe { reg_mr(self.pd, 0, 0, 0, -1, 0) });
            let errno = registration_result.err().and_then(|error| error.raw_os_error());
            !matches!(errno, Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT))
        })
    }
}
