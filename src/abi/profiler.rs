//! The profiler tables, v4 (NCCL 2.27) and v5 (from 2.28).
//!
//! `init` succeeds even if it records nothing, since up to 2.30 NCCL sends events after a failed one.
//! The event calls log nothing, and always succeed.

use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use rustnet_bindings::nccl::*;

use super::{VoidPtr, guard_ffi_call, lookup, write_output_parameter};
use crate::config::ProfilerEvents;
use crate::profiler::{CommunicatorInfo, EventHandle, HandleKind, ProxyOpEvent, Recorder};
use crate::stats::operation::{Arguments, DataType, Function};
use crate::sys::logger::NcclLogger;
use crate::{log, plugin};

#[inline(always)]
fn to_event_handle(pointer: VoidPtr) -> EventHandle {
    EventHandle(pointer.addr() as u64)
}

#[inline(always)]
fn to_pointer(handle: EventHandle) -> VoidPtr {
    ptr::without_provenance_mut(handle.0 as usize)
}

/// Runs `handle_event`. A panic does not reach NCCL, and neither allocates an error nor logs one.
#[inline(always)]
fn guard_event_call(handle_event: impl FnOnce() -> Option<()>) -> ncclResult_t {
    _ = catch_unwind(AssertUnwindSafe(handle_event));
    ncclSuccess
}

/// Returns the bytes of `text`, or none if it is null.
///
/// # Safety
/// `text` must be null, or a C string that outlives the result.
#[inline(always)]
unsafe fn read_bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: guaranteed by the caller.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// # Safety
/// `name` must be null, or a C string.
#[inline(always)]
unsafe fn parse_function(name: *const c_char) -> Function {
    // SAFETY: guaranteed by the caller.
    match unsafe { read_bytes(name) } {
        b"AllReduce" => Function::AllReduce,
        b"AllGather" => Function::AllGather,
        b"ReduceScatter" => Function::ReduceScatter,
        b"Broadcast" => Function::Broadcast,
        b"Reduce" => Function::Reduce,
        b"Send" => Function::Send,
        b"Recv" => Function::Recv,
        _ => Function::Other,
    }
}

/// # Safety
/// Each name must be null, or a C string.
#[inline(always)]
unsafe fn parse_arguments(
    function_name: *const c_char,
    type_name: *const c_char,
    count: usize,
    root: c_int,
) -> Arguments {
    // SAFETY: guaranteed by the caller.
    let (function, type_name) = unsafe { (parse_function(function_name), read_bytes(type_name)) };
    let data_type = match type_name {
        b"ncclBfloat16" => DataType::Bfloat16,
        b"ncclFloat32" => DataType::Float32,
        b"ncclFloat16" => DataType::Float16,
        b"ncclInt8" => DataType::Int8,
        b"ncclInt32" => DataType::Int32,
        b"ncclUint32" => DataType::Uint32,
        b"ncclInt64" => DataType::Int64,
        b"ncclUint64" => DataType::Uint64,
        b"ncclFloat64" => DataType::Float64,
        b"ncclFloat8e4m3" => DataType::Float8e4m3,
        b"ncclFloat8e5m2" => DataType::Float8e5m2,
        _ => DataType::Uint8,
    };
    let has_root = !function.is_synchronizing() && function != Function::Other;
    Arguments {
        function,
        data_type,
        count: count as u64,
        root: if has_root { root as u32 } else { 0 },
    }
}

fn get_event_mask(events: ProfilerEvents, abi_version: u32) -> c_int {
    let api_mask = if abi_version >= 5 { ncclProfileCollApi } else { 0 };
    let call_mask = api_mask | ncclProfileColl | ncclProfileP2p;
    let network_mask = call_mask | ncclProfileProxyOp | ncclProfileProxyStep;
    match events {
        ProfilerEvents::Calls => call_mask,
        ProfilerEvents::Network => network_mask,
        ProfilerEvents::Kernel => network_mask | ncclProfileKernelCh,
    }
}

/// `init`, with the arguments in the order of v5.
unsafe extern "C" fn init<const VERSION: u32>(
    context: *mut VoidPtr,
    comm_id: u64,
    event_mask: *mut c_int,
    comm_name: *const c_char,
    node_count: c_int,
    rank_count: c_int,
    rank: c_int,
    logger: ncclDebugLogger_t,
) -> ncclResult_t {
    // SAFETY: NCCL's logger lives as long as NCCL, and its pointers are valid. NCCL's other threads
    // access the mask atomically.
    guard_ffi_call(|| unsafe {
        write_output_parameter(context, ptr::null_mut())?;
        log::install_logger(NcclLogger::new(logger));
        let name = read_bytes(comm_name);
        let profiler = plugin::get_profiler();
        let handle = plugin::open_communicator(CommunicatorInfo {
            comm_hash: comm_id,
            name: (!name.is_empty()).then(|| String::from_utf8_lossy(name).into()),
            rank: rank.try_into().unwrap_or(0),
            rank_count: rank_count.try_into().unwrap_or(0),
            node_count: node_count.try_into().unwrap_or(0),
            has_api_events: VERSION >= 5,
        });
        if !event_mask.is_null() {
            AtomicI32::from_ptr(event_mask)
                .store(get_event_mask(profiler.events(), VERSION), Ordering::Relaxed);
        }
        write_output_parameter(context, to_pointer(handle))
    })
}

unsafe extern "C" fn init_v4(
    context: *mut VoidPtr,
    event_mask: *mut c_int,
    comm_name: *const c_char,
    comm_id: u64,
    node_count: c_int,
    rank_count: c_int,
    rank: c_int,
    logger: ncclDebugLogger_t,
) -> ncclResult_t {
    // SAFETY: the callee has the same safety contract.
    unsafe {
        init::<4>(context, comm_id, event_mask, comm_name, node_count, rank_count, rank, logger)
    }
}

extern "C" fn finalize(context: VoidPtr) -> ncclResult_t {
    guard_ffi_call(|| {
        plugin::get_profiler().close_communicator(to_event_handle(context));
        Ok(())
    })
}

/// Records the start of an event, and returns its handle, or `None` if it is of no interest.
///
/// # Safety
/// `descriptor` must be a descriptor of `VERSION`. No reference to it is made, because NCCL's adapters
/// leave most of it uninitialized, and a v4 descriptor is shorter than the type.
#[inline(always)]
unsafe fn dispatch_event<const VERSION: u32>(
    context: EventHandle,
    descriptor: *const ncclProfilerEventDescr_v5_t,
) -> Option<EventHandle> {
    // SAFETY: each arm reads only members that NCCL sets for its type in v4 and v5, and the strings
    // are NCCL's constants. `parentObj` is used as a number, and never followed.
    unsafe {
        let event_type =
            if VERSION >= 5 { (*descriptor).type_ } else { descriptor.cast::<u8>().read().into() };
        let parent = to_event_handle((*descriptor).parentObj);
        let fields = &raw const (*descriptor).fields;
        let find_recorder =
            || Recorder::find_by_handle(context).filter(|_| context.is_kind(HandleKind::Context));
        #[allow(non_upper_case_globals)]
        Some(match c_int::try_from(event_type).ok()? {
            ncclProfileProxyStep => {
                // Under PXN the parent is null, and the context is another process's.
                let recorder = Recorder::find_by_handle(parent).filter(|_| parent.is_proxy_op())?;
                recorder.start_step(parent, (*fields).proxyStep.step)
            }
            ncclProfileProxyOp => {
                let event = &raw const (*fields).proxyOp;
                let event = ProxyOpEvent {
                    pid: (*event).pid as u32,
                    rank: (*descriptor).rank as u32,
                    peer: (*event).peer as u32,
                    is_send: (*event).isSend != 0,
                };
                find_recorder()?.start_proxy_op(parent, event)
            }
            ncclProfileCollApi => {
                let event = &raw const (*fields).collApi;
                let arguments = parse_arguments(
                    (*event).func,
                    (*event).datatype,
                    (*event).count,
                    (*event).root,
                );
                find_recorder()?.record_call(arguments, (*event).graphCaptured)
            }
            ncclProfileColl => {
                let event = &raw const (*fields).coll;
                // In these rings every rank begins by sending its own data.
                let has_independent_send = read_bytes((*event).algo) == b"RING"
                    && parse_function((*event).func).is_synchronizing();
                let read_arguments = || {
                    parse_arguments((*event).func, (*event).datatype, (*event).count, (*event).root)
                };
                find_recorder()?.record_launch(parent, has_independent_send, read_arguments)
            }
            ncclProfileP2p => {
                let event = &raw const (*fields).p2p;
                find_recorder()?.record_p2p(parse_arguments(
                    (*event).func,
                    (*event).datatype,
                    (*event).count,
                    (*event).peer,
                ))
            }
            // NCCL 2.27 emits `Coll` and `P2p` events only for a group whose handle is not null.
            ncclProfileGroup => context,
            ncclProfileKernelCh => find_recorder()?.start_kernel(parent, (*fields).kernelCh.pTimer),
            _ => return None,
        })
    }
}

/// Always writes `event`, since NCCL reuses its storage without clearing it.
unsafe extern "C" fn start_event<const VERSION: u32>(
    context: VoidPtr,
    event: *mut VoidPtr,
    descriptor: *mut ncclProfilerEventDescr_v5_t,
) -> ncclResult_t {
    // SAFETY: NCCL's pointers are valid, and `descriptor` is of this table's version.
    guard_event_call(|| unsafe {
        let event = ptr::NonNull::new(event)?;
        event.write(ptr::null_mut());
        let descriptor = ptr::NonNull::new(descriptor)?.as_ptr();
        event.write(to_pointer(dispatch_event::<VERSION>(to_event_handle(context), descriptor)?));
        Some(())
    })
}

extern "C" fn stop_event(event: VoidPtr) -> ncclResult_t {
    guard_event_call(|| {
        let handle = to_event_handle(event);
        if handle.is_proxy_op() {
            Recorder::find_by_handle(handle)?.stop_proxy_op(handle);
        }
        Some(())
    })
}

unsafe extern "C" fn record_event_state(
    event: VoidPtr,
    event_state: ncclProfilerEventState_t,
    arguments: *mut ncclProfilerEventStateArgs_t,
) -> ncclResult_t {
    guard_event_call(|| {
        let handle = to_event_handle(event);
        #[allow(non_upper_case_globals)]
        match event_state {
            ncclProfilerProxyStepSendPeerWait_v4 if handle.is_kind(HandleKind::FirstStep) => {
                Recorder::find_by_handle(handle)?.record_gpu_data(handle)
            }
            ncclProfilerProxyOpInProgress_v4 if handle.is_proxy_op() => {
                Recorder::find_by_handle(handle)?.run_proxy_op(handle)
            }
            ncclProfilerKernelChStop if handle.is_kind(HandleKind::Kernel) => {
                // SAFETY: for this state NCCL passes null, or arguments with the timer set.
                let gpu_time_ns =
                    unsafe { arguments.as_ref() }.map_or(0, |arguments| arguments.pTimer);
                Recorder::find_by_handle(handle)?.stop_kernel(handle, gpu_time_ns)
            }
            _ => {}
        }
        Some(())
    })
}

macro_rules! export_profiler_table {
    ($symbol:ident: $table:ident, $version:literal, $init:expr) => {
        lookup::export_symbol!($symbol, |name| {
            const TABLE: &$table = &$table {
                name: c"rustnet".as_ptr(),
                init: Some($init),
                startEvent: Some(start_event::<$version>),
                stopEvent: Some(stop_event),
                recordEventState: Some(record_event_state),
                finalize: Some(finalize),
            };
            lookup::find_profiler_table(name, ptr::from_ref(TABLE).cast())
        });
    };
}

export_profiler_table!(ncclProfiler_v4: ncclProfiler_v4_t, 4, init_v4);
export_profiler_table!(ncclProfiler_v5: ncclProfiler_v5_t, 5, init::<5>);
