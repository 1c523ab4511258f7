//! Loopback RDMA writes from and into GPU memory, each verified against a CUDA copy.
//!
//! A control with host memory precedes each step. If the control fails, the GPU path is not
//! reported as faulty.

#![allow(unsafe_code)]

use std::fmt::Display;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustnet_bindings::verbs::IBV_PORT_ACTIVE;

use super::error::{GdrError, GdrErrorKind};
use crate::error::{Result, bail};
use crate::gpu_memory;
use crate::ib::loopback::{LoopbackQp, probe_loopback};
use crate::ib::mr_cache::with_relaxed_ordering;
use crate::ib::port::{IbPort, LoopbackSupport};
use crate::sys::address_range::AddressRange;
use crate::sys::buffer::AnonymousMapping;
use crate::sys::cuda::{DeviceAttribute, Gpu, ScratchBuffer};
use crate::sys::get_sysfs_root;
use crate::sys::verbs::AccessFlags;

/// In each direction. It is more than one packet, and too large for a NIC to inline in a CQE.
const TRANSFER_BYTES: usize = 8 << 10;
/// Without it, a path that drops the packets would take the QP's whole retry time.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// Whether NCCL's own IB transport would offer GPUDirect on the pair. It checks only for driver
/// support, and transfers nothing.
pub(super) fn would_nccl_offer_gdr(port: &IbPort, gpu: Gpu) -> bool {
    const PEERMEM_MODULES: [&str; 3] = [
        "module/nvidia_peermem",
        "kernel/mm/memory_peers/nv_mem",
        "kernel/mm/memory_peers/nv_mem_nc",
    ];
    let has_dmabuf = port.hca.config.allows_dmabuf
        && gpu.supports_attribute(DeviceAttribute::DmaBuf)
        && port.hca.supports_dmabuf();
    let has_peermem =
        PEERMEM_MODULES.iter().any(|module| get_sysfs_root().join(module).join("version").exists());
    gpu.supports_attribute(DeviceAttribute::GpuDirectRdma) && (has_dmabuf || has_peermem)
}

/// Runs the self-test on the calling thread, which can block in a CUDA call without limit.
pub(super) fn test_pair(port: &Arc<IbPort>, gpu: Gpu) -> Result<(), GdrError> {
    let initial_outage_count = port.hca.read_outage_count(port.port_num);
    let test_result =
        ScratchBuffer::with_allocation(gpu, |scratch| run_loopback_test(port, gpu, scratch))
            .map_err(make_untested_error)?;
    // A failure on a port that is or was down shows nothing about the path to the GPU.
    let is_port_down = || {
        let attributes = port.hca.context.query_port(port.port_num);
        attributes.is_ok_and(|attributes| attributes.port_attr.state != IBV_PORT_ACTIVE)
    };
    let had_port_outage = || port.hca.read_outage_count(port.port_num) != initial_outage_count;
    match test_result {
        Err(error)
            if error.kind != GdrErrorKind::Untested && (is_port_down() || had_port_outage()) =>
        {
            Err(make_untested_error(error))
        }
        _ => test_result,
    }
}

fn make_untested_error(reason: impl Display) -> GdrError {
    GdrErrorKind::Untested.with_detail(format!("it could not be tested: {reason}"))
}

/// Returns `TRANSFER_BYTES` non-zero bytes that repeat every `period` bytes.
fn make_pattern(period: usize) -> Vec<u8> {
    (0..TRANSFER_BYTES).map(|offset| (1 + offset % period) as u8).collect()
}

/// Returns the half of a buffer that holds its pattern, and the half that receives the other one.
fn split_source_and_destination(range: AddressRange) -> [AddressRange; 2] {
    [0, TRANSFER_BYTES].map(|offset| range.get_subrange(offset, TRANSFER_BYTES))
}

fn run_loopback_test(
    port: &Arc<IbPort>,
    gpu: Gpu,
    scratch: &ScratchBuffer,
) -> Result<(), GdrError> {
    let (host_pattern, gpu_pattern) = (make_pattern(251), make_pattern(241));
    let mut host_buffer = AnonymousMapping::new(2 * TRANSFER_BYTES).map_err(make_untested_error)?;
    host_buffer.write_bytes(&host_pattern);
    scratch
        .write_bytes(0, &[&gpu_pattern[..], &[0; TRANSFER_BYTES]].concat())
        .map_err(make_untested_error)?;

    let access_flags = with_relaxed_ordering(AccessFlags::REMOTE_WRITE | AccessFlags::REMOTE_READ);
    let host_mr =
        port.hca.register_pages(&host_buffer, access_flags).map_err(make_untested_error)?;
    let gpu_range = gpu_memory::validate_gpu_range(scratch.range()).map_err(make_untested_error)?;
    // SAFETY: `scratch` keeps the range allocated.
    let gpu_mr = unsafe { port.hca.register_gpu_memory(&gpu_range, access_flags, None) }.map_err(
        |error| match would_nccl_offer_gdr(port, gpu) {
            true => GdrErrorKind::Registration.with_detail(error),
            false => GdrErrorKind::NoKernelSupport.with_detail(error),
        },
    )?;
    ensure_loopback_succeeds(port, gpu)?;
    // Declared last, so that the QP is destroyed before any of that memory is freed.
    let mut qp = LoopbackQp::open_on_port(port).map_err(make_untested_error)?;

    let [gpu_source, gpu_destination] = split_source_and_destination(scratch.range());
    let [host_source, host_destination] = split_source_and_destination(host_buffer.range());
    let make_transfer_error = |direction: &str, reason: &dyn Display| {
        GdrErrorKind::Transfer.with_detail(format!("a test {direction} {gpu} failed: {reason}"))
    };
    let data_mismatch = "the NIC reported success, but the bytes differ";

    // The read from the GPU is first because its fault has a specific completion status. A failed
    // write into the GPU may complete with only IBV_WC_WR_FLUSH_ERR.
    qp.post_write(gpu_mr.make_sge(gpu_source), host_mr.make_remote_address(host_destination))
        .and_then(|seq| wait_for_completion(&mut qp, seq))
        .map_err(|error| make_transfer_error("read from", &error))?;
    if host_buffer.to_vec()[TRANSFER_BYTES..] != gpu_pattern {
        return Err(make_transfer_error("read from", &data_mismatch));
    }

    qp.post_write(host_mr.make_sge(host_source), gpu_mr.make_remote_address(gpu_destination))
        .and_then(|seq| wait_for_completion(&mut qp, seq))
        .map_err(|error| make_transfer_error("write into", &error))?;
    if scratch.read_bytes(TRANSFER_BYTES, TRANSFER_BYTES).map_err(make_untested_error)?
        != host_pattern
    {
        return Err(make_transfer_error("write into", &data_mismatch));
    }
    Ok(())
}

/// The control for the transfers: a loopback write between two host buffers.
fn ensure_loopback_succeeds(port: &Arc<IbPort>, gpu: Gpu) -> Result<(), GdrError> {
    let loopback_support = probe_loopback(port).map_err(make_untested_error)?;
    let LoopbackSupport::Unsupported(error) = loopback_support else { return Ok(()) };
    let kind = match port.hca.topology().needs_flush(gpu) {
        true => GdrErrorKind::NoFlush,
        false => GdrErrorKind::NoLoopback,
    };
    Err(kind.with_detail(format!("the port has no loopback: {error}")))
}

fn wait_for_completion(qp: &mut LoopbackQp, seq: u64) -> Result<()> {
    let start_time = Instant::now();
    loop {
        // Read before the poll, so that a process that was stopped meanwhile reports no timeout.
        let is_expired = start_time.elapsed() > TRANSFER_TIMEOUT;
        if qp.poll_completed()? >= seq {
            return Ok(());
        } else if is_expired {
            bail!(System, "no work completion within {TRANSFER_TIMEOUT:?}");
        }
        thread::sleep(POLL_INTERVAL);
    }
}
