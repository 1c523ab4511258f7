//! What rustnet does around each call of a wrapped plugin, in every ABI version. `forward_call`
//! makes the vendor's call, whose result code is returned unchanged.
//!
//! # Safety
//! For each `unsafe fn`: its pointers are NCCL's arguments of the call that it is named for.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::{iter, ptr};

use rustnet_bindings::nccl::*;

use super::{VoidPtr, read_arg, report_error, write_output_parameter};
use crate::error::{Error, Result, bail, error};
use crate::stats::snapshot::Direction;
use crate::sys::address_range::AddressRange;
use crate::sys::logger::NcclLogger;
use crate::sys::{get_host_name, process};
use crate::wire::handle::has_rustnet_magic;
use crate::wrap::{
    self, BufferArg, PendingRegistration, PostArguments, TransportSelection, WrappedPlugin,
};
use crate::{log, safety, thread};

/// `ncclInProgress`, which NCCL does not treat as a failure.
const IN_PROGRESS: ncclResult_t = 7;

/// The panic boundary. An error is rustnet's own, and is logged.
#[inline(always)]
fn guard_call(
    run_call: impl FnOnce(&'static WrappedPlugin) -> Result<ncclResult_t>,
) -> ncclResult_t {
    let call_result = thread::catch_panic(|| match wrap::get_wrapped_plugin() {
        Some(plugin) => run_call(plugin),
        None => bail!(InvalidUsage, "the plugin was called after a failed init"),
    });
    call_result.unwrap_or_else(report_error)
}

#[inline(always)]
fn is_failure(status: ncclResult_t) -> bool {
    status != ncclSuccess && status != IN_PROGRESS
}

/// Records a failure that ends a communicator. It is logged below WARN, so that NCCL's last error
/// stays the vendor's own message.
#[cold]
fn record_vendor_failure(plugin: &WrappedPlugin, call_name: &str, status: ncclResult_t) -> Error {
    let (path, host_name) = (plugin.library.path().display(), get_host_name());
    let error = error!(
        Internal,
        "{call_name} of the wrapped plugin {path} failed on {host_name} with result {status}. \
         NCCL_DEBUG=WARN shows that plugin's own message"
    );
    tracing::warn!("{error}");
    plugin.get_stats().inspect(|stats| stats.record_error(&error));
    error.mark_logged()
}

/// # Safety
/// `name` must be null or a C string.
pub unsafe fn read_name(name: *const c_char) -> String {
    // SAFETY: guaranteed by the caller.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    name.unwrap_or_default().to_string_lossy().into()
}

/// `refresh_table` runs after the vendor's `init`, and returns the name of its network.
pub unsafe fn init(
    abi_version: u32,
    logger: ncclDebugLogger_t,
    comm_id: Option<u64>,
    forward_call: impl FnOnce() -> ncclResult_t,
    refresh_table: impl FnOnce() -> String,
) -> ncclResult_t {
    thread_local! {
        static IS_IN_VENDOR_INIT: Cell<bool> = const { Cell::new(false) };
    }
    let call_result = thread::catch_panic(|| {
        // SAFETY: NCCL's logger lives as long as NCCL.
        log::install_logger(unsafe { NcclLogger::new(logger) });
        let plugin = match wrap::select_transport(abi_version) {
            TransportSelection::Wrapped(plugin) => plugin,
            TransportSelection::Failed(error) => {
                safety::nvls::check_nvls();
                return Err(error.clone());
            }
            TransportSelection::Native => bail!(Internal, "no plugin is wrapped"),
        };
        if IS_IN_VENDOR_INIT.get() {
            plugin.log_failure("its init calls rustnet's");
            return Ok(ncclInvalidUsage);
        }
        let status = plugin.run_init(abi_version, comm_id, || {
            IS_IN_VENDOR_INIT.set(true);
            let status = forward_call();
            IS_IN_VENDOR_INIT.set(false);
            status
        });
        let network_name = refresh_table();
        if status != ncclSuccess {
            plugin.log_failure(format_args!("its init failed with result {status}"));
        } else if plugin.start_monitoring(abi_version, &network_name) {
            process::register_exit_handler(wrap::publish_exit);
        }
        Ok(status)
    });
    call_result.unwrap_or_else(report_error)
}

pub unsafe fn get_device_count(
    device_count: *mut c_int,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    // SAFETY: NCCL's pointer is valid.
    guard_call(|plugin| unsafe {
        let status = forward_call();
        if status == ncclSuccess && read_arg(device_count)? > 0 {
            write_output_parameter(
                device_count,
                plugin.adjust_device_count(read_arg(device_count)?),
            )?;
        } else {
            plugin.log_failure("it has found no device");
        }
        Ok(status)
    })
}

/// `get_name` returns the `name` member of the properties that the vendor has written.
pub unsafe fn get_properties(
    device: c_int,
    forward_call: impl FnOnce() -> ncclResult_t,
    get_name: impl FnOnce() -> *mut c_char,
) -> ncclResult_t {
    guard_call(|plugin| {
        let status = forward_call();
        if status == ncclSuccess {
            // SAFETY: NCCL reads the name too.
            plugin.comms.set_device_name(device, unsafe { read_name(get_name()) });
        }
        Ok(status)
    })
}

/// `get_members` returns the `ndevs` and `devs` members of the properties.
pub unsafe fn make_vdevice<const MAX_MEMBER_COUNT: usize>(
    device: *mut c_int,
    get_members: impl FnOnce() -> Result<(c_int, [c_int; MAX_MEMBER_COUNT])>,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    // SAFETY: NCCL's pointer is valid, and is written on success.
    guard_call(|plugin| unsafe {
        let (member_count, devices) = get_members()?;
        let Some(members) = devices.get(..member_count as usize) else { return Ok(forward_call()) };
        if let Some(index) = plugin.begin_fusion(members) {
            write_output_parameter(device, index)?;
            return Ok(ncclSuccess);
        }
        let status = forward_call();
        if status == ncclSuccess {
            plugin.record_fused_device(members, read_arg(device)?);
        }
        Ok(status)
    })
}

/// Returns the pointer that the vendor has written to `output`, unless it failed or wrote null.
unsafe fn read_new_pointer(status: ncclResult_t, output: *mut VoidPtr) -> Option<usize> {
    // SAFETY: NCCL's pointer is valid, and is written on success.
    let pointer = (status == ncclSuccess).then(|| unsafe { read_arg(output) })?.ok()?;
    (!pointer.is_null()).then(|| pointer.addr())
}

pub unsafe fn listen(
    device: c_int,
    listener: *mut VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    guard_call(|plugin| {
        let status = forward_call();
        // SAFETY: NCCL's pointer is valid.
        if let Some(listener) = unsafe { read_new_pointer(status, listener) } {
            plugin.comms.add_listener(listener, device);
        }
        Ok(status)
    })
}

/// Records the outcome of `connect` or `accept`.
unsafe fn record_new_comm(
    plugin: &WrappedPlugin,
    status: ncclResult_t,
    comm: *mut VoidPtr,
    direction: Direction,
    get_device: impl FnOnce() -> Option<c_int>,
) {
    if is_failure(status) {
        let call_name = if direction == Direction::Send { "connect" } else { "accept" };
        record_vendor_failure(plugin, call_name, status);
    }
    // SAFETY: NCCL's pointer is valid.
    if let Some(comm) = unsafe { read_new_pointer(status, comm) }
        && let Some(stats) = plugin.get_stats()
    {
        plugin.comms.add_comm(comm, direction, get_device().unwrap_or(0), stats.links());
    }
}

pub unsafe fn connect(
    device: c_int,
    handle: VoidPtr,
    comm: *mut VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid, and a handle has 128 bytes.
    guard_call(|plugin| unsafe {
        if has_rustnet_magic(read_arg(handle.cast())?) {
            write_output_parameter(comm, ptr::null_mut())?;
            bail!(
                InvalidUsage,
                "{} wraps {}, but the peer's handle is from rustnet's own transport. Give every \
                 rank the same NCCL_RUSTNET_WRAP, and check that each host has that library",
                get_host_name(),
                plugin.library.path().display()
            );
        }
        let status = forward_call();
        record_new_comm(plugin, status, comm, Direction::Send, || Some(device));
        Ok(status)
    })
}

pub unsafe fn accept(
    listener: VoidPtr,
    comm: *mut VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    guard_call(|plugin| {
        let status = forward_call();
        let get_device = || plugin.comms.get_listener_device(listener.addr());
        // SAFETY: NCCL's pointer is valid.
        unsafe { record_new_comm(plugin, status, comm, Direction::Receive, get_device) };
        Ok(status)
    })
}

/// `regMr` and `regMrDmaBuf`.
pub unsafe fn reg_mr(
    comm: VoidPtr,
    address: VoidPtr,
    size_bytes: impl TryInto<usize>,
    memory_type: c_int,
    mr_handle: *mut VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    // SAFETY: NCCL's pointer is valid.
    guard_call(|plugin| unsafe {
        let range =
            size_bytes.try_into().ok().and_then(|len| AddressRange::new(address.addr(), len));
        let Some(range) = range else { return Ok(forward_call()) };
        let registration = PendingRegistration::validate_range(range, memory_type == NCCL_PTR_CUDA)
            .inspect_err(|_| _ = write_output_parameter(mr_handle, ptr::null_mut()))?;
        let status = forward_call();
        if status == ncclSuccess {
            plugin.comms.add_registration(comm.addr(), read_arg(mr_handle)?.addr(), &registration);
        } else {
            registration.explain_failure();
        }
        Ok(status)
    })
}

pub fn dereg_mr(
    comm: VoidPtr,
    mr_handle: VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    guard_call(|plugin| {
        plugin.comms.remove_registration(comm.addr(), mr_handle.addr());
        Ok(forward_call())
    })
}

#[inline(always)]
fn make_buffer_arg(
    address: VoidPtr,
    size_bytes: impl TryInto<usize>,
    mr_handle: VoidPtr,
) -> BufferArg {
    let size_bytes = size_bytes.try_into().unwrap_or(0);
    BufferArg { mr_handle: mr_handle.addr(), address: address.addr(), size_bytes }
}

/// `request` is not written before the vendor's call, since it carries a flag into `irecv`.
#[inline(always)]
unsafe fn post_request(
    call_name: &str,
    post_arguments: PostArguments<impl Iterator<Item = BufferArg> + Clone>,
    request: *mut VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    // SAFETY: NCCL's pointer is valid.
    guard_call(|plugin| unsafe {
        let mut status = ncclSuccess;
        let post_result = wrap::post_request(&plugin.comms, post_arguments, || {
            status = forward_call();
            if is_failure(status) {
                return Err(record_vendor_failure(plugin, call_name, status));
            }
            Ok(read_arg(request)?.addr())
        });
        match post_result {
            Err(error) if !is_failure(status) => {
                write_output_parameter(request, ptr::null_mut()).and(Err(error))
            }
            _ => Ok(status),
        }
    })
}

#[inline(always)]
pub unsafe fn isend(
    comm: VoidPtr,
    address: VoidPtr,
    size_bytes: impl TryInto<usize>,
    tag: c_int,
    mr_handle: VoidPtr,
    request: *mut VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    let buffers = iter::once(make_buffer_arg(address, size_bytes, mr_handle));
    let post_arguments = PostArguments { comm: comm.addr(), send_tag: Some(tag), buffers };
    // SAFETY: NCCL's pointer is valid.
    unsafe { post_request("isend", post_arguments, request, forward_call) }
}

#[inline(always)]
pub unsafe fn irecv<S: TryInto<usize>>(
    comm: VoidPtr,
    buffer_count: c_int,
    addresses: *const VoidPtr,
    sizes: *const S,
    mr_handles: *const VoidPtr,
    request: *mut VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    // SAFETY: each array that is not null has `buffer_count` items, and `request` is valid.
    unsafe {
        let has_arrays = !(addresses.is_null() || sizes.is_null() || mr_handles.is_null());
        let buffer_count = if has_arrays { buffer_count.max(0) as usize } else { 0 };
        let buffers = (0..buffer_count).map(move |index| {
            make_buffer_arg(*addresses.add(index), sizes.add(index).read(), *mr_handles.add(index))
        });
        let post_arguments = PostArguments { comm: comm.addr(), send_tag: None, buffers };
        post_request("irecv", post_arguments, request, forward_call)
    }
}

#[inline(always)]
pub unsafe fn test(
    request: VoidPtr,
    done_flag: *mut c_int,
    sizes: *mut c_int,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    let status = forward_call();
    // SAFETY: NCCL's pointer is valid, and is written on success.
    if !is_failure(status) && unsafe { done_flag.as_ref() }.is_none_or(|done_flag| *done_flag == 0)
    {
        return status;
    }
    if is_failure(status) {
        return fail_request(request, status);
    }
    // SAFETY: unless it is null, `sizes` has an item for each buffer of the receive.
    let read_size = |index| unsafe { *sizes.add(index) }.max(0) as usize;
    let record_completion = || {
        wrap::complete_request(request.addr(), |buffer_count| match buffer_count {
            _ if sizes.is_null() => None,
            1 => Some(read_size(0)),
            _ => Some((0..buffer_count).map(read_size).sum()),
        });
        Ok(status)
    };
    thread::catch_panic(record_completion).unwrap_or_else(report_error)
}

#[cold]
#[inline(never)]
fn fail_request(request: VoidPtr, status: ncclResult_t) -> ncclResult_t {
    guard_call(|plugin| {
        wrap::fail_request(request.addr(), &record_vendor_failure(plugin, "test", status));
        Ok(status)
    })
}

/// `closeSend` and `closeRecv`.
pub fn close_comm(comm: VoidPtr, forward_call: impl FnOnce() -> ncclResult_t) -> ncclResult_t {
    guard_call(|plugin| {
        plugin.comms.remove_comm(comm.addr());
        Ok(forward_call())
    })
}

pub fn close_listener(
    listener: VoidPtr,
    forward_call: impl FnOnce() -> ncclResult_t,
) -> ncclResult_t {
    guard_call(|plugin| {
        plugin.comms.remove_listener(listener.addr());
        Ok(forward_call())
    })
}
