//! `init`, `listen`, `connect`, `accept` and the close calls. The suffix of a function is the ABI
//! version that introduced its signature.

use std::ffi::c_int;
use std::ptr;

use rustnet_bindings::nccl::*;

use super::{VoidPtr, guard_ffi_call, read_arg, return_handle, to_handle, write_output_parameter};
use crate::error::Result;
use crate::log;
use crate::plugin::handle::HandleKind;
use crate::plugin::{self, CallContext, comm};
use crate::sys::encryption;
use crate::sys::logger::NcclLogger;
use crate::wire::handle::ConnectHandleBytes;

/// Returns the traffic class in `config`, or `None` if it is unset or out of range.
///
/// # Safety
/// `config` must be null or valid.
unsafe fn read_traffic_class(config: *const ncclNetCommConfig_v10_t) -> Option<u8> {
    // SAFETY: guaranteed by the caller.
    unsafe { config.as_ref() }.and_then(|config| config.trafficClass.try_into().ok())
}

/// Returns the context of a call through an ABI version before 11, which passes none.
fn make_default_context(abi_version: u32) -> CallContext {
    CallContext { abi_version, context_id: 0, traffic_class: None }
}

/// Returns the context of a call from v11, for which NCCL passes the `context` that `init` wrote.
fn resolve_context(abi_version: u32, context: VoidPtr) -> Result<CallContext> {
    plugin::get_plugin()?.get_call_context(abi_version, context.addr())
}

/// Installs `logger`, initializes the plugin, and returns the new context id.
///
/// # Safety
/// `logger` must stay callable.
unsafe fn init(
    abi_version: u32,
    logger: ncclDebugLogger_t,
    traffic_class: Option<u8>,
) -> Result<usize> {
    // SAFETY: guaranteed by the caller.
    log::install_logger(unsafe { NcclLogger::new(logger) });
    // SAFETY: the logger stays callable, so the object that contains it stays loaded.
    unsafe { encryption::locate_mode(logger.map(|function| function as *const _)) };
    plugin::init_context(abi_version, traffic_class)
}

/// `init` of v6 to v9.
pub unsafe extern "C" fn init_v6<const VERSION: u32>(logger: ncclDebugLogger_t) -> ncclResult_t {
    // SAFETY: NCCL's logger lives as long as NCCL.
    guard_ffi_call(|| unsafe { init(VERSION, logger, None) }.map(drop))
}

/// `init` of v10.
pub unsafe extern "C" fn init_v10(
    logger: ncclDebugLogger_t,
    _profiler_callback: VoidPtr,
) -> ncclResult_t {
    // SAFETY: the callee has the same safety contract.
    unsafe { init_v6::<10>(logger) }
}

/// `init` from v11, which is called for each communicator and writes its `context`.
pub unsafe extern "C" fn init_v11<const VERSION: u32>(
    context: *mut VoidPtr,
    comm_id: u64,
    config: *mut ncclNetCommConfig_v11_t,
    logger: ncclDebugLogger_t,
    _profiler_callback: VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's logger lives as long as NCCL, and its pointers are valid.
    guard_ffi_call(|| unsafe {
        write_output_parameter(context, ptr::null_mut())?;
        crate::plugin::get_tuner().join_communicator(comm_id);
        write_output_parameter(
            context,
            ptr::without_provenance_mut(init(VERSION, logger, read_traffic_class(config))?),
        )
    })
}

/// `finalize`, from v11.
pub extern "C" fn finalize(context: VoidPtr) -> ncclResult_t {
    guard_ffi_call(|| {
        plugin::finalize_context(context.addr());
        Ok(())
    })
}

/// `devices`.
pub unsafe extern "C" fn get_device_count(device_count: *mut c_int) -> ncclResult_t {
    // SAFETY: NCCL's pointer is valid.
    guard_ffi_call(|| unsafe {
        write_output_parameter(device_count, plugin::get_plugin()?.get_device_count() as c_int)
    })
}

/// # Safety
/// `handle` must be valid for a write of [`ConnectHandleBytes`], and `listen_comm` for a write of a
/// pointer.
unsafe fn listen(
    get_call_context: impl FnOnce() -> Result<CallContext>,
    device: c_int,
    handle: VoidPtr,
    listen_comm: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: guaranteed by the caller.
    unsafe {
        return_handle(listen_comm, || {
            write_output_parameter(handle.cast(), [0_u8; size_of::<ConnectHandleBytes>()])?;
            let (listener, handle_bytes) =
                plugin::get_plugin()?.create_listener(get_call_context()?, device)?;
            write_output_parameter(handle.cast(), handle_bytes).map(|()| Some(listener))
        })
    }
}

/// `listen` of v6 to v10.
pub unsafe extern "C" fn listen_v6<const VERSION: u32>(
    device: c_int,
    handle: VoidPtr,
    listen_comm: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid.
    unsafe { listen(|| Ok(make_default_context(VERSION)), device, handle, listen_comm) }
}

/// `listen` from v11.
pub unsafe extern "C" fn listen_v11<const VERSION: u32>(
    context: VoidPtr,
    device: c_int,
    handle: VoidPtr,
    listen_comm: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid.
    unsafe { listen(|| resolve_context(VERSION, context), device, handle, listen_comm) }
}

/// # Safety
/// `handle` must be valid for a read and a write of [`ConnectHandleBytes`], and `comm` for a write
/// of a pointer.
unsafe fn connect(
    get_call_context: impl FnOnce() -> Result<CallContext>,
    device: c_int,
    handle: VoidPtr,
    comm: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: guaranteed by the caller.
    unsafe {
        return_handle(comm, || {
            let mut handle_bytes = read_arg(handle.cast())?;
            let connect_result =
                plugin::get_plugin()?.poll_connect(get_call_context()?, device, &mut handle_bytes);
            write_output_parameter(handle.cast(), handle_bytes).and(connect_result)
        })
    }
}

/// `connect` of v6. `comm` is set to null until the connection is established.
pub unsafe extern "C" fn connect_v6(
    device: c_int,
    handle: VoidPtr,
    comm: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid.
    unsafe { connect(|| Ok(make_default_context(6)), device, handle, comm) }
}

/// `connect` of v7 to v9.
pub unsafe extern "C" fn connect_v7<const VERSION: u32>(
    device: c_int,
    handle: VoidPtr,
    comm: *mut VoidPtr,
    _device_handle: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid.
    unsafe { connect(|| Ok(make_default_context(VERSION)), device, handle, comm) }
}

/// `connect` of v10, which passes the traffic class with each call.
pub unsafe extern "C" fn connect_v10(
    device: c_int,
    config: *mut ncclNetCommConfig_v10_t,
    handle: VoidPtr,
    comm: *mut VoidPtr,
    _device_handle: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid.
    unsafe {
        connect(
            || {
                Ok(CallContext {
                    traffic_class: read_traffic_class(config),
                    ..make_default_context(10)
                })
            },
            device,
            handle,
            comm,
        )
    }
}

/// `connect` from v11.
pub unsafe extern "C" fn connect_v11<const VERSION: u32>(
    context: VoidPtr,
    device: c_int,
    handle: VoidPtr,
    comm: *mut VoidPtr,
    _device_handle: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid.
    unsafe { connect(|| resolve_context(VERSION, context), device, handle, comm) }
}

/// `accept` of v6. `comm` is set to null until a connection is established.
pub unsafe extern "C" fn accept_v6(listen_comm: VoidPtr, comm: *mut VoidPtr) -> ncclResult_t {
    // SAFETY: NCCL's pointer is valid.
    unsafe {
        return_handle(comm, || plugin::get_plugin()?.accept_connection(to_handle(listen_comm)))
    }
}

/// `accept` from v7.
pub unsafe extern "C" fn accept_v7(
    listen_comm: VoidPtr,
    comm: *mut VoidPtr,
    _device_handle: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: the callee has the same safety contract.
    unsafe { accept_v6(listen_comm, comm) }
}

/// Runs `close_comm` unless `comm` is null. NCCL also closes the null comms of a failed connect.
fn close_unless_null(comm: VoidPtr, close_comm: impl FnOnce() -> Result<()>) -> ncclResult_t {
    guard_ffi_call(|| if comm.is_null() { Ok(()) } else { close_comm() })
}

/// `closeSend`.
pub extern "C" fn close_send(send_comm: VoidPtr) -> ncclResult_t {
    close_unless_null(send_comm, || comm::close_comm(to_handle(send_comm), HandleKind::SendComm))
}

/// `closeRecv`.
pub extern "C" fn close_recv(recv_comm: VoidPtr) -> ncclResult_t {
    close_unless_null(recv_comm, || comm::close_comm(to_handle(recv_comm), HandleKind::RecvComm))
}

/// `closeListen`.
pub extern "C" fn close_listen(listen_comm: VoidPtr) -> ncclResult_t {
    close_unless_null(listen_comm, || plugin::get_plugin()?.close_listener(to_handle(listen_comm)))
}
