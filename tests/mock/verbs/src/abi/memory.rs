//! Verbs for PDs and MRs.

use std::ffi::c_int;

use rustnet_bindings::verbs::*;

use super::{create_object, destroy_object, wait_for_firmware};
use crate::nic::Handle;
use crate::nic::gpu::GpuPages;
use crate::nic::memory::{DmaBufRange, MrRequest};

fn register_mr(request: MrRequest) -> *mut ibv_mr {
    wait_for_firmware(request.pd);
    let gpu_pages = GpuPages::query_range(request.address, request.length_bytes);
    create_object(|nic, region: &mut ibv_mr, _| {
        let key = nic.register_mr(request, gpu_pages)?;
        *region = ibv_mr {
            context: nic.get_pd_context(request.pd)? as _,
            pd: request.pd as _,
            // libibverbs stores a dma-buf's offset here, not its address.
            addr: request.dma_buf.map_or(request.address, |range| range.offset) as _,
            length: request.length_bytes as usize,
            handle: key,
            lkey: key,
            rkey: key,
        };
        Ok(())
    })
}

export_entry_points! {
    "IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
        create_object(|nic, pd: &mut ibv_pd, handle| {
            pd.context = context;
            nic.create_pd(context as Handle, handle)
        })
    }

    "IBVERBS_1.1" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
        // SAFETY: `Nic::destroy_pd` succeeds only for a live PD.
        unsafe { destroy_object(pd, |nic| nic.destroy_pd(pd as Handle)) }
    }

    "IBVERBS_1.1" fn ibv_reg_mr(pd: Handle, address: u64, length_bytes: u64, access_flags: u32) -> *mut ibv_mr {
        let iova = address;
        register_mr(MrRequest { pd, address, length_bytes, iova, access_flags, dma_buf: None })
    }

    "IBVERBS_1.8" fn ibv_reg_mr_iova2(pd: Handle, address: u64, length_bytes: u64, iova: u64, access_flags: u32) -> *mut ibv_mr {
        register_mr(MrRequest { pd, address, length_bytes, iova, access_flags, dma_buf: None })
    }

    // Only the kernel can resolve a dma-buf, so `iova` must be the memory's virtual address.
    "IBVERBS_1.12" fn ibv_reg_dmabuf_mr(pd: Handle, offset: u64, length_bytes: u64, iova: u64, descriptor: c_int, access_flags: u32) -> *mut ibv_mr {
        let dma_buf = Some(DmaBufRange { descriptor, offset });
        register_mr(MrRequest { pd, address: iova, length_bytes, iova, access_flags, dma_buf })
    }

    "MLX5_1.25" fn mlx5dv_reg_dmabuf_mr(pd: Handle, offset: u64, length_bytes: u64, iova: u64, descriptor: c_int, access_flags: u32, _flags: u32) -> *mut ibv_mr {
        // SAFETY: the call dereferences no pointer.
        unsafe { ibv_reg_dmabuf_mr(pd, offset, length_bytes, iova, descriptor, access_flags) }
    }

    "IBVERBS_1.1" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
        // SAFETY: the caller passes a live MR.
        unsafe {
            wait_for_firmware((*region).pd as Handle);
            destroy_object(region, |nic| nic.deregister_mr((*region).handle))
        }
    }
}
