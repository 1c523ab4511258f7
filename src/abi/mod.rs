//! The tables that NCCL looks up. Each function only converts its arguments for `plugin`, `tuner`
//! or `wrap`.
//!
//! # Safety
//! Every function trusts what NCCL's contract promises and cannot be checked: that a pointer which
//! is not null is valid for its type, and that registered memory stays mapped until it is
//! deregistered.

mod connect;
mod data;
pub mod entry;
mod lookup;
mod profiler;
mod properties;
mod transport_usage;
mod tuner;
mod wrapped_calls;
mod wrapped_tables;

use std::ffi::c_void;
use std::ptr;

use rustnet_bindings::nccl::*;

use crate::error::{ErrorKind, Result, bail, error};
use crate::plugin::handle::OpaqueHandle;
use crate::sys::process;
use crate::{log, thread, wrap};

type VoidPtr = *mut c_void;

/// Runs `run_call`, and converts its result. Every entry point goes through here, so no panic
/// reaches NCCL and every error is logged.
#[inline(always)]
fn guard_ffi_call(run_call: impl FnOnce() -> Result<()>) -> ncclResult_t {
    // A forked child has none of the plugin's threads, and may have inherited a lock that is held.
    if process::is_forked_child() {
        log::log_call_after_fork();
        return ncclInvalidUsage;
    }
    thread::catch_panic(run_call).map_or_else(report_error, |()| ncclSuccess)
}

/// Logs and records `error` unless that has been done, and returns its result code.
#[cold]
fn report_error(error: crate::error::Error) -> ncclResult_t {
    _ = thread::catch_panic(|| {
        if !error.is_logged() {
            error.log_error_once();
            let native_stats = crate::plugin::get_plugin().ok().map(|plugin| &plugin.stats);
            if let Some(stats) = native_stats.or_else(|| wrap::get_wrapped_plugin()?.get_stats()) {
                stats.record_error(&error);
            }
        }
        Ok(())
    });
    match error.kind() {
        ErrorKind::Cuda => ncclUnhandledCudaError,
        ErrorKind::System => ncclSystemError,
        ErrorKind::Internal => ncclInternalError,
        ErrorKind::InvalidArgument => ncclInvalidArgument,
        ErrorKind::InvalidUsage => ncclInvalidUsage,
        ErrorKind::Remote => ncclRemoteError,
    }
}

/// Writes an output parameter.
///
/// # Safety
/// `pointer` must be null, or valid for a write.
#[inline]
unsafe fn write_output_parameter<T>(pointer: *mut T, value: T) -> Result<()> {
    if pointer.is_null() {
        bail!(InvalidArgument, "an output pointer is null");
    }
    // SAFETY: guaranteed by the caller. A connect handle, for example, may be unaligned.
    unsafe { pointer.write_unaligned(value) };
    Ok(())
}

/// Reads a parameter that is passed by pointer.
///
/// # Safety
/// `pointer` must be null, or valid for a read.
#[inline]
unsafe fn read_arg<T>(pointer: *const T) -> Result<T> {
    // SAFETY: guaranteed by the caller.
    let value = (!pointer.is_null()).then(|| unsafe { pointer.read_unaligned() });
    value.ok_or_else(|| error!(InvalidArgument, "an input pointer is null"))
}

/// Runs `run_call`, and writes the handle that it returns to `output`. If it returns none or fails,
/// `output` is set to null.
///
/// # Safety
/// `output` must be null, or valid for a write.
#[inline(always)]
unsafe fn return_handle(
    output: *mut VoidPtr,
    run_call: impl FnOnce() -> Result<Option<OpaqueHandle>>,
) -> ncclResult_t {
    // SAFETY: guaranteed by the caller.
    let write_output = |value: usize| unsafe {
        write_output_parameter(output, ptr::without_provenance_mut(value))
    };
    guard_ffi_call(|| {
        write_output(0)?;
        match run_call()? {
            Some(handle) => write_output(handle.0),
            None => Ok(()),
        }
    })
}

#[inline]
fn to_handle(pointer: VoidPtr) -> OpaqueHandle {
    OpaqueHandle(pointer.addr())
}

/// Exports `$symbol`, which is this table unless a plugin is wrapped. Fills in the members that are
/// the same in every version.
macro_rules! export_net_table {
    ($symbol:ident: $table:ident { $($member:ident: $function:expr,)+ } $(without $($null_member:ident),+)?) => {
        lookup::export_symbol!($symbol, |name| wrapped_tables::find_net_table(name, const { &$table {
            name: c"rustnet".as_ptr(),
            devices: Some(connect::get_device_count),
            getProperties: Some(properties::get_properties),
            regMrDmaBuf: Some(data::reg_mr_dmabuf),
            deregMr: Some(data::dereg_mr),
            iflush: Some(data::iflush),
            test: Some(data::test),
            closeSend: Some(connect::close_send),
            closeRecv: Some(connect::close_recv),
            closeListen: Some(connect::close_listen),
            $($member: Some($function),)+
            $($($null_member: None,)+)?
        } }));
    };
}

export_net_table!(ncclNetPlugin_v6: ncclNet_v6_t {
    init: connect::init_v6::<6>,
    listen: connect::listen_v6::<6>,
    connect: connect::connect_v6,
    accept: connect::accept_v6,
    regMr: data::reg_mr,
    isend: data::isend_v6,
    irecv: data::irecv_v6,
});

export_net_table!(ncclNetPlugin_v7: ncclNet_v7_t {
    init: connect::init_v6::<7>,
    listen: connect::listen_v6::<7>,
    connect: connect::connect_v7::<7>,
    accept: connect::accept_v7,
    regMr: data::reg_mr,
    isend: data::isend_v6,
    irecv: data::irecv_v6,
} without getDeviceMr, irecvConsumed);

export_net_table!(ncclNetPlugin_v8: ncclNet_v8_t {
    init: connect::init_v6::<8>,
    listen: connect::listen_v6::<8>,
    connect: connect::connect_v7::<8>,
    accept: connect::accept_v7,
    regMr: data::reg_mr,
    isend: data::isend_v6,
    irecv: data::irecv_v6,
} without getDeviceMr, irecvConsumed);

export_net_table!(ncclNetPlugin_v9: ncclNet_v9_t {
    init: connect::init_v6::<9>,
    listen: connect::listen_v6::<9>,
    connect: connect::connect_v7::<9>,
    accept: connect::accept_v7,
    regMr: data::reg_mr,
    isend: data::isend_v6,
    irecv: data::irecv_v9,
    makeVDevice: properties::make_vdevice_v9,
} without getDeviceMr, irecvConsumed);

export_net_table!(ncclNetPlugin_v10: ncclNet_v10_t {
    init: connect::init_v10,
    listen: connect::listen_v6::<10>,
    connect: connect::connect_v10,
    accept: connect::accept_v7,
    regMr: data::reg_mr,
    isend: data::isend_v10,
    irecv: data::irecv_v10,
    makeVDevice: properties::make_vdevice_v9,
} without getDeviceMr, irecvConsumed);

export_net_table!(ncclNetPlugin_v11: ncclNet_v11_t {
    init: connect::init_v11::<11>,
    listen: connect::listen_v11::<11>,
    connect: connect::connect_v11::<11>,
    accept: connect::accept_v7,
    regMr: data::reg_mr,
    isend: data::isend_v10,
    irecv: data::irecv_v10,
    makeVDevice: properties::make_vdevice_v9,
    finalize: connect::finalize,
} without getDeviceMr, irecvConsumed, setNetAttr);

export_net_table!(ncclNetPlugin_v12: ncclNet_v12_t {
    init: connect::init_v11::<12>,
    listen: connect::listen_v11::<12>,
    connect: connect::connect_v11::<12>,
    accept: connect::accept_v7,
    regMr: data::reg_mr,
    isend: data::isend_v10,
    irecv: data::irecv_v10,
    makeVDevice: properties::make_vdevice_v12,
    finalize: connect::finalize,
} without getDeviceMr, irecvConsumed, setNetAttr);
