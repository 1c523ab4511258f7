//! Verbs for CQs and QPs.

use std::ffi::{c_int, c_void};
use std::slice;

use rustix::io::Errno;
use rustnet_bindings::verbs::*;

use super::{call_verb, create_object, destroy_object, wait_for_firmware};
use crate::nic::queue_pair::QpConfig;
use crate::nic::requester::SendWr;
use crate::nic::wire::Operation;
use crate::nic::{self, Handle, Nic, gpu};

/// # Safety
/// `sg_list` must point to `sge_count` entries.
unsafe fn copy_sg_list(sg_list: *const ibv_sge, sge_count: c_int) -> Vec<ibv_sge> {
    if sge_count > 0 {
        // SAFETY: the caller guarantees `sge_count` entries.
        unsafe { slice::from_raw_parts(sg_list, sge_count as usize) }.to_vec()
    } else {
        Vec::new()
    }
}

/// # Safety
/// `request.sg_list` must be valid. For an inline WR, the memory that it describes must be
/// readable.
unsafe fn to_send_wr(request: &ibv_send_wr) -> SendWr {
    // SAFETY: the caller guarantees `sg_list`, and the unions contain only integers.
    let (sg_list, target, imm_data) = unsafe {
        (
            copy_sg_list(request.sg_list, request.num_sge),
            request.wr.rdma,
            request.__bindgen_anon_1.imm_data,
        )
    };
    let length_bytes =
        sg_list.iter().fold(0u32, |total_bytes, entry| total_bytes.saturating_add(entry.length));
    let read_entry = |entry: &ibv_sge| {
        gpu::abort_if_gpu_inline(entry.addr);
        // SAFETY: the caller guarantees that inline data is readable.
        unsafe { slice::from_raw_parts(entry.addr as *const u8, entry.length as usize) }
    };
    let gather_inline_data =
        || sg_list.iter().filter(|entry| entry.length > 0).flat_map(read_entry).copied().collect();
    SendWr {
        id: request.wr_id,
        operation: Operation {
            opcode: request.opcode,
            address: target.remote_addr,
            key: target.rkey,
            length_bytes,
            imm_data,
        },
        inline_data: (request.send_flags & IBV_SEND_INLINE != 0).then(gather_inline_data),
        is_signaled: request.send_flags & IBV_SEND_SIGNALED != 0,
        sg_list,
    }
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next_wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: `qp` is live, the WR list is valid, and `bad_wr` is writable.
    call_verb(|nic| unsafe {
        let qp_num = (*qp).qp_num;
        nic.update_counters(qp_num, |counters| counters.post_count += 1);
        while let Some(request) = next_wr.as_ref() {
            nic.post_send(qp_num, to_send_wr(request)).inspect_err(|_| *bad_wr = next_wr)?;
            next_wr = request.next;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut next_wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: `qp` is live, the WR list is valid, and `bad_wr` is writable.
    call_verb(|nic| unsafe {
        while let Some(request) = next_wr.as_ref() {
            let sg_list = copy_sg_list(request.sg_list, request.num_sge);
            nic.post_recv((*qp).qp_num, request.wr_id, sg_list)
                .inspect_err(|_| *bad_wr = next_wr)?;
            next_wr = request.next;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, capacity: c_int, output: *mut ibv_wc) -> c_int {
    let mut nic = nic::lock();
    for polled_count in 0..capacity {
        match nic.poll_cq(cq as Handle) {
            // SAFETY: `output` is writable for `capacity` entries.
            Ok(Some(completion)) => unsafe { output.add(polled_count as usize).write(completion) },
            Ok(None) => return polled_count,
            Err(errno) => return -errno.raw_os_error(),
        }
    }
    capacity
}

/// Returns the vendor ID and the ECE options that the device of `qp_num` supports.
fn get_supported_ece(nic: &mut Nic, qp_num: u32) -> Result<ibv_ece, Errno> {
    let hca_index = nic.get_usable_qp(qp_num)?.hca_index;
    let device = &nic.hcas[hca_index].device;
    let options = device.ece.ok_or(Errno::OPNOTSUPP)?;
    Ok(ibv_ece { vendor_id: device.vendor_id, options, comp_mask: 0 })
}

export_entry_points! {
    "IBVERBS_1.1" fn ibv_create_cq(context: *mut ibv_context, capacity: c_int, cq_context: *mut c_void, channel: *mut ibv_comp_channel, _vector: c_int) -> *mut ibv_cq {
        wait_for_firmware(context as Handle);
        create_object(|nic, cq: &mut ibv_cq, handle| {
            if !channel.is_null() {
                return Err(Errno::OPNOTSUPP);
            }
            (cq.context, cq.cq_context, cq.cqe) = (context, cq_context, capacity);
            nic.create_cq(context as Handle, capacity, handle)
        })
    }

    "IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
        // SAFETY: the caller passes a live CQ.
        unsafe {
            wait_for_firmware((*cq).context as Handle);
            destroy_object(cq, |nic| nic.destroy_cq(cq as Handle))
        }
    }

    "IBVERBS_1.1" fn ibv_create_qp(pd: *mut ibv_pd, init_attr: *const ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: `init_attr` is readable.
        let init_attr = unsafe { &*init_attr };
        wait_for_firmware(pd as Handle);
        create_object(|nic, qp: &mut ibv_qp, handle| {
            let config = QpConfig {
                handle,
                pd: pd as Handle,
                send_cq: init_attr.send_cq as Handle,
                recv_cq: init_attr.recv_cq as Handle,
                capabilities: init_attr.cap,
                signals_all: init_attr.sq_sig_all != 0,
            };
            *qp = ibv_qp {
                qp_num: nic.create_qp(config, init_attr.qp_type)?,
                context: nic.get_pd_context(config.pd)? as _,
                qp_context: init_attr.qp_context,
                pd,
                send_cq: init_attr.send_cq,
                recv_cq: init_attr.recv_cq,
                qp_type: init_attr.qp_type,
                ..Default::default()
            };
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, requested_attr: *const ibv_qp_attr, mask: u32) -> c_int {
        // SAFETY: `qp` is live, and `requested_attr` is readable.
        let (qp, requested_attr) = unsafe { (&mut *qp, &*requested_attr) };
        wait_for_firmware(qp.pd as Handle);
        let return_code = call_verb(|nic| {
            nic.modify_qp(qp.qp_num, requested_attr, mask).map(|state| qp.state = state)
        });
        if return_code == libc::ETIMEDOUT {
            let timeout = nic::lock().get_route_timeout(qp.qp_num);
            std::thread::sleep(timeout);
        }
        return_code
    }

    "IBVERBS_1.1" fn ibv_query_qp(qp: *mut ibv_qp, output: *mut ibv_qp_attr, _mask: u32, init_attr: *mut ibv_qp_init_attr) -> c_int {
        // SAFETY: `qp` is live, and `output` and `init_attr` are writable.
        call_verb(|nic| unsafe {
            let ibv_qp { qp_num, qp_context, send_cq, recv_cq, qp_type, .. } = *qp;
            let mock_qp = nic.get_usable_qp(qp_num)?;
            let (cap, sq_sig_all, attributes) = (mock_qp.config.capabilities, mock_qp.config.signals_all.into(), mock_qp.attributes);
            init_attr.write(ibv_qp_init_attr { qp_context, send_cq, recv_cq, cap, qp_type, sq_sig_all, ..Default::default() });
            output.write(ibv_qp_attr {
                qp_state: mock_qp.state,
                cur_qp_state: mock_qp.state,
                cap,
                port_num: attributes.port,
                dest_qp_num: attributes.peer_qp_num,
                path_mtu: (attributes.mtu / 128).checked_ilog2().unwrap_or(0),
                ..Default::default()
            });
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
        // SAFETY: the caller passes a live QP.
        unsafe {
            wait_for_firmware((*qp).pd as Handle);
            destroy_object(qp, |nic| nic.destroy_qp((*qp).qp_num))
        }
    }

    "IBVERBS_1.10" fn ibv_query_ece(qp: *mut ibv_qp, output: *mut ibv_ece) -> c_int {
        // SAFETY: `qp` is live, and `output` is writable.
        call_verb(|nic| unsafe {
            let supported_ece = get_supported_ece(nic, (*qp).qp_num)?;
            let options = nic.get_usable_qp((*qp).qp_num)?.attributes.ece.unwrap_or(supported_ece.options);
            output.write(ibv_ece { options, ..supported_ece });
            Ok(())
        })
    }

    "IBVERBS_1.10" fn ibv_set_ece(qp: *mut ibv_qp, requested_ece: *mut ibv_ece) -> c_int {
        // SAFETY: `qp` is live, and `requested_ece` is writable.
        let (qp_num, requested_ece) = unsafe { ((*qp).qp_num, &mut *requested_ece) };
        call_verb(|nic| {
            let supported_ece = get_supported_ece(nic, qp_num)?;
            if requested_ece.vendor_id != supported_ece.vendor_id {
                return Err(Errno::INVAL);
            }
            requested_ece.options &= supported_ece.options;
            nic.get_usable_qp(qp_num)?.attributes.ece = Some(requested_ece.options);
            Ok(())
        })
    }
}
