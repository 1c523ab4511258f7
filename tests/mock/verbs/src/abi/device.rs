//! Verbs for devices, ports and async events.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::{mem, ptr};

use rustix::io::Errno;
use rustnet_bindings::verbs::*;

use super::{call_verb, create_object, destroy_object, queues, set_errno, to_minus_one};
use crate::description::{FaultPoint, MELLANOX_VENDOR_ID, Port};
use crate::nic::completion::MAX_CQE;
use crate::nic::device::Event;
use crate::nic::queue_pair::{MAX_QP_WR, MAX_RD_ATOMIC, MAX_SGE};
use crate::nic::requester::MAX_MESSAGE_BYTES;
use crate::nic::{self, Handle, Nic};

/// The size of the original `ibv_port_attr`.
const LEGACY_PORT_ATTR_BYTES: usize = mem::offset_of!(ibv_port_attr, port_cap_flags2);
/// The offset of `active_speed_ex` in newer headers.
const ACTIVE_SPEED_EX_OFFSET: usize = 52;
/// Callers hold the `ibv_context` at the end of a `verbs_context`.
const CONTEXT_OFFSET: usize = mem::offset_of!(verbs_context, context);

/// Returns the devices in the order of `Nic::hcas`.
fn get_devices() -> &'static [ibv_device] {
    static DEVICES: OnceLock<Vec<ibv_device>> = OnceLock::new();
    let to_ibv_device = |(index, hca): (usize, &nic::device::Hca)| {
        let mut device = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: if hca.device.is_iwarp {
                IBV_TRANSPORT_IWARP
            } else {
                IBV_TRANSPORT_IB
            },
            ..Default::default()
        };
        copy_c_string(&mut device.name, hca.device.name.as_bytes());
        copy_c_string(&mut device.dev_name, format!("uverbs{index}").as_bytes());
        copy_c_string(&mut device.ibdev_path, hca.sysfs_dir.as_os_str().as_bytes());
        device
    };
    if nic::ensure_started() {
        DEVICES.get_or_init(|| nic::lock().hcas.iter().enumerate().map(to_ibv_device).collect())
    } else {
        &[]
    }
}

fn find_hca_index(device: *const ibv_device) -> usize {
    get_devices()
        .iter()
        .position(|candidate| ptr::eq(candidate, device))
        .expect("`device` is not from ibv_get_device_list")
}

fn copy_c_string(target: &mut [c_char], text: &[u8]) {
    assert!(text.len() < target.len(), "string exceeds its C buffer: {}", text.escape_ascii());
    target
        .iter_mut()
        .zip(text.iter().chain(&[0]))
        .for_each(|(target, &byte)| *target = byte as c_char);
}

fn get_port(nic: &mut Nic, context: *mut ibv_context, port_num: u8) -> Result<&Port, Errno> {
    nic.get_device(context as Handle)?.get_port(port_num).ok_or(Errno::INVAL)
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port_num: u8,
    output: *mut ibv_port_attr,
    length_bytes: usize,
) -> c_int {
    call_verb(|nic| {
        let hca_index = nic.get_hca_index(context as Handle)?;
        nic.hcas[hca_index].consume_fault(FaultPoint::QueryPort)?;
        let port = get_port(nic, context, port_num)?;
        let attributes = ibv_port_attr {
            state: if port.is_active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            // 5 is LinkUp, 3 is Disabled.
            phys_state: if port.is_active { 5 } else { 3 },
            max_mtu: IBV_MTU_4096,
            active_mtu: (port.mtu / 128).ilog2(),
            gid_tbl_len: port.gid_table_length.into(),
            max_msg_sz: MAX_MESSAGE_BYTES,
            pkey_tbl_len: port.pkeys.len() as u16,
            lid: port.lid,
            active_width: port.width_code,
            active_speed: port.speed_code.min(128) as u8,
            link_layer: if port.is_ethernet {
                IBV_LINK_LAYER_ETHERNET
            } else {
                IBV_LINK_LAYER_INFINIBAND
            } as u8,
            ..Default::default()
        };
        let output = output.cast::<u8>();
        // SAFETY: `output` is writable for `length_bytes`.
        unsafe {
            output.write_bytes(0, length_bytes);
            output.copy_from(
                (&raw const attributes).cast(),
                length_bytes.min(LEGACY_PORT_ATTR_BYTES),
            );
            if length_bytes >= ACTIVE_SPEED_EX_OFFSET + size_of::<u32>() {
                output.add(ACTIVE_SPEED_EX_OFFSET).cast::<u32>().write(port.speed_code);
            }
        }
        Ok(())
    })
}

fn find_name(names: &[(u32, &'static CStr)], code: u32) -> *const c_char {
    names
        .iter()
        .find(|(candidate_code, _)| *candidate_code == code)
        .map_or(c"unknown", |(_, name)| name)
        .as_ptr()
}

/// Not a verb: calls `visit_context` on each open context, so that a benchmark can replace its
/// `ops`.
#[unsafe(no_mangle)]
extern "C" fn mock_for_each_context(visit_context: extern "C" fn(*mut ibv_context)) {
    let contexts = nic::lock().list_open_contexts();
    contexts.into_iter().for_each(|context| visit_context(context as _));
}

export_entry_points! {
    "IBVERBS_1.1" fn ibv_fork_init() -> c_int {
        0
    }

    "IBVERBS_1.13" fn ibv_is_fork_initialized() -> c_int {
        // IBV_FORK_UNNEEDED, as on Linux 5.13 and later.
        2
    }

    "IBVERBS_1.1" fn ibv_get_device_list(count: *mut c_int) -> *mut *const ibv_device {
        let devices = get_devices();
        // SAFETY: `list` has capacity for the devices and a null terminator, and `count` is null or
        // writable.
        unsafe {
            let list = libc::calloc(devices.len() + 1, size_of::<usize>()).cast::<*const ibv_device>();
            devices.iter().enumerate().for_each(|(index, device)| list.add(index).write(device));
            if let Some(count) = count.as_mut() {
                *count = devices.len() as c_int;
            }
            list
        }
    }

    "IBVERBS_1.1" fn ibv_free_device_list(list: *mut *const ibv_device) {
        // SAFETY: `ibv_get_device_list` allocated `list` with `calloc`.
        unsafe { libc::free(list.cast()) }
    }

    "IBVERBS_1.1" fn ibv_get_device_name(device: *const ibv_device) -> *const c_char {
        get_devices()[find_hca_index(device)].name.as_ptr()
    }

    "IBVERBS_1.1" fn ibv_get_device_guid(device: *const ibv_device) -> u64 {
        let hca_index = find_hca_index(device);
        nic::lock().hcas[hca_index].device.guid.to_be()
    }

    "IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
        let hca_index = find_hca_index(device);
        let verbs_context = create_object(|nic, verbs_context: &mut verbs_context, handle| {
            verbs_context.sz = size_of::<verbs_context>();
            verbs_context.query_port = Some(query_port);
            let context = &mut verbs_context.context;
            (context.cmd_fd, context.async_fd) = nic.open_context(hca_index, handle + CONTEXT_OFFSET)?;
            (context.device, context.num_comp_vectors) = (device, 1);
            context.abi_compat = ptr::without_provenance_mut(usize::MAX);
            context.ops.post_send = Some(queues::post_send);
            context.ops.post_recv = Some(queues::post_recv);
            context.ops.poll_cq = Some(queues::poll_cq);
            Ok(())
        });
        if verbs_context.is_null() { ptr::null_mut() } else { verbs_context.wrapping_byte_add(CONTEXT_OFFSET).cast() }
    }

    "IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int {
        let verbs_context = context.wrapping_byte_sub(CONTEXT_OFFSET).cast::<verbs_context>();
        // SAFETY: `Nic::close_context` succeeds only for an open context.
        to_minus_one(unsafe { destroy_object(verbs_context, |nic| nic.close_context(context as Handle)) })
    }

    "IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, output: *mut ibv_device_attr) -> c_int {
        call_verb(|nic| {
            let device = nic.get_device(context as Handle)?;
            let mut attributes = ibv_device_attr {
                node_guid: device.guid.to_be(),
                sys_image_guid: device.guid.to_be(),
                vendor_id: device.vendor_id,
                max_mr_size: u64::MAX,
                page_size_cap: !0xfff,
                max_qp: device.max_qp_count as c_int,
                max_qp_wr: MAX_QP_WR as c_int,
                max_sge: MAX_SGE as c_int,
                max_sge_rd: MAX_SGE as c_int,
                max_cq: 1 << 24,
                max_cqe: MAX_CQE,
                max_mr: 1 << 24,
                max_pd: 1 << 24,
                max_qp_rd_atom: MAX_RD_ATOMIC.into(),
                max_qp_init_rd_atom: MAX_RD_ATOMIC.into(),
                max_pkeys: 128,
                phys_port_cnt: device.ports.len() as u8,
                ..Default::default()
            };
            copy_c_string(&mut attributes.fw_ver, b"mock");
            // SAFETY: `output` is writable.
            unsafe { output.write(attributes) };
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_query_port(context: *mut ibv_context, port_num: u8, output: *mut ibv_port_attr) -> c_int {
        // SAFETY: `output` is writable for at least `LEGACY_PORT_ATTR_BYTES`.
        unsafe { query_port(context, port_num, output, LEGACY_PORT_ATTR_BYTES) }
    }

    "IBVERBS_1.1" fn ibv_query_gid(context: *mut ibv_context, port_num: u8, index: c_int, output: *mut ibv_gid) -> c_int {
        to_minus_one(call_verb(|nic| {
            let port = get_port(nic, context, port_num)?;
            let index = u8::try_from(index).ok().filter(|&index| u16::from(index) < port.gid_table_length);
            let raw = port.gids.get(&index.ok_or(Errno::INVAL)?).map_or([0; 16], |gid| gid.octets());
            // SAFETY: `output` is writable.
            unsafe { output.write_unaligned(ibv_gid { raw }) };
            Ok(())
        }))
    }

    "IBVERBS_1.16" fn ibv_query_port_speed(context: *mut ibv_context, port_num: u32, output: *mut u64) -> c_int {
        call_verb(|nic| {
            let port = get_port(nic, context, port_num as u8)?;
            let speed_100_mbps = port.effective_speed_100_mbps.ok_or(Errno::OPNOTSUPP)?;
            // SAFETY: `output` is writable.
            unsafe { output.write(speed_100_mbps) };
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_query_pkey(context: *mut ibv_context, port_num: u8, index: c_int, output: *mut u16) -> c_int {
        to_minus_one(call_verb(|nic| {
            let pkey = get_port(nic, context, port_num)?.pkeys.get(index as usize).ok_or(Errno::INVAL)?;
            // SAFETY: `output` is writable.
            unsafe { output.write(pkey.to_be()) };
            Ok(())
        }))
    }

    "IBVERBS_1.1" fn ibv_get_async_event(context: *mut ibv_context, output: *mut ibv_async_event) -> c_int {
        // SAFETY: `context` is open, so its `async_fd` is too.
        let async_fd = unsafe { BorrowedFd::borrow_raw((*context).async_fd) };
        loop {
            if let Err(errno) = rustix::io::read(async_fd, &mut [0; 8]) {
                return to_minus_one(set_errno(errno));
            }
            if let Some(Event { event_type, element_id }) = nic::lock().pop_event(context as Handle) {
                let mut event = ibv_async_event { event_type, ..Default::default() };
                // On a little-endian machine this sets `port_num` as well.
                event.element.qp = element_id as *mut ibv_qp;
                // SAFETY: `output` is writable.
                unsafe { output.write(event) };
                return 0;
            }
        }
    }

    "IBVERBS_1.1" fn ibv_ack_async_event(event: *const ibv_async_event) {
        // SAFETY: `ibv_get_async_event` initialized `event`.
        let (event_type, element_id) = unsafe { ((*event).event_type, (*event).element.qp as usize) };
        nic::lock().ack_event(Event { event_type, element_id });
    }

    "IBVERBS_1.1" fn ibv_event_type_str(event: ibv_event_type) -> *const c_char {
        let names = [
            (IBV_EVENT_CQ_ERR, c"CQ error"),
            (IBV_EVENT_QP_FATAL, c"local work queue catastrophic error"),
            (IBV_EVENT_QP_REQ_ERR, c"invalid request local work queue error"),
            (IBV_EVENT_QP_ACCESS_ERR, c"local access violation work queue error"),
            (IBV_EVENT_DEVICE_FATAL, c"local catastrophic error"),
            (IBV_EVENT_PORT_ACTIVE, c"port active"),
            (IBV_EVENT_PORT_ERR, c"port error"),
            (IBV_EVENT_LID_CHANGE, c"LID change"),
            (IBV_EVENT_PKEY_CHANGE, c"P_Key change"),
            (IBV_EVENT_GID_CHANGE, c"GID table change"),
        ];
        find_name(&names, event)
    }

    "IBVERBS_1.1" fn ibv_wc_status_str(status: ibv_wc_status) -> *const c_char {
        let names = [
            (IBV_WC_SUCCESS, c"success"),
            (IBV_WC_LOC_LEN_ERR, c"local length error"),
            (IBV_WC_LOC_PROT_ERR, c"local protection error"),
            (IBV_WC_WR_FLUSH_ERR, c"Work Request Flushed Error"),
            (IBV_WC_REM_INV_REQ_ERR, c"remote invalid request error"),
            (IBV_WC_REM_ACCESS_ERR, c"remote access error"),
            (IBV_WC_REM_OP_ERR, c"remote operation error"),
            (IBV_WC_RETRY_EXC_ERR, c"transport retry counter exceeded"),
            (IBV_WC_RNR_RETRY_EXC_ERR, c"RNR retry counter exceeded"),
        ];
        find_name(&names, status)
    }

    "MLX5_1.8" fn mlx5dv_is_supported(device: *const ibv_device) -> bool {
        let hca_index = find_hca_index(device);
        nic::lock().hcas[hca_index].device.vendor_id == MELLANOX_VENDOR_ID
    }

    "MLX5_1.25" fn mlx5dv_get_data_direct_sysfs_path(context: *mut ibv_context, output: *mut c_char, capacity: usize) -> c_int {
        call_verb(|nic| {
            let path = nic.get_device(context as Handle)?.data_direct_path.as_ref().ok_or(Errno::NODEV)?;
            if path.len() >= capacity {
                return Err(Errno::NOSPC);
            }
            // SAFETY: `output` is writable for `capacity` bytes.
            copy_c_string(unsafe { std::slice::from_raw_parts_mut(output, capacity) }, path.as_bytes());
            Ok(())
        })
    }
}
