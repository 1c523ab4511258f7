//! The tuner's tables. The suffix of a function is the ABI version that introduced its signature.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{ptr, slice};

use rustnet_bindings::nccl::*;

use super::lookup::{export_symbol, find_vendor_table};
use super::{VoidPtr, guard_ffi_call, read_arg, write_output_parameter};
use crate::error::Result;
use crate::plugin::get_tuner;
use crate::sys::logger::NcclLogger;
use crate::tuner::forced_config::{self, LastQuery, RawCollConfig};
use crate::tuner::{
    self, Algorithm, ChunkQuery, CollQuery, Collective, CommSize, CostTable, Protocol, Rules,
};
use crate::{log, thread};

/// The `regBuff` of version 3, which has no such parameter. NCCL passes only 0 or 1.
const REG_BUFF_UNKNOWN: c_int = -1;

/// Version 1 has no context.
static V1_RULES: OnceLock<&Rules> = OnceLock::new();

/// Returns `own_table` if the tuner is enabled, and otherwise a wrapped plugin's table, or null.
fn find_tuner_table(name: &str, own_table: *const c_void) -> *const c_void {
    if get_tuner().is_enabled() { own_table } else { find_vendor_table(name) }
}

/// Exports a table that `dlsym` finds only if the tuner is enabled.
macro_rules! export_tuner_table {
    ($symbol:ident: $table:ident { $($member:ident: $function:expr,)+ }) => {
        export_symbol!($symbol, |name| {
            const TABLE: &$table = &$table { name: c"rustnet".as_ptr(), $($member: Some($function)),+ };
            find_tuner_table(name, ptr::from_ref(TABLE).cast())
        });
    };
}

// rustnet's tuner has no v7, and NCCL must then go on to v6.
export_symbol!(ncclTunerPlugin_v7, |name| find_tuner_table(name, ptr::null()));
export_tuner_table!(ncclTunerPlugin_v1: ncclTuner_v1_t {
    init: init_v1,
    getCollInfo: get_coll_info_v1,
    destroy: destroy_v1,
});
export_tuner_table!(ncclTunerPlugin_v2: ncclTuner_v2_t {
    init: init_v2::<2>,
    getCollInfo: get_coll_info_v2,
    destroy: destroy_v2,
});
export_tuner_table!(ncclTunerPlugin_v3: ncclTuner_v3_t {
    init: init_v2::<3>,
    getCollInfo: get_coll_info_v3,
    destroy: destroy_v2,
});
export_tuner_table!(ncclTunerPlugin_v4: ncclTuner_v4_t {
    init: init_v2::<4>,
    getCollInfo: get_coll_info_v4,
    destroy: destroy_v2,
});
export_tuner_table!(ncclTunerPlugin_v5: ncclTuner_v5_t {
    init: init_v5::<5>,
    getCollInfo: get_coll_info_v4,
    finalize: destroy_v2,
});
export_tuner_table!(ncclTunerPlugin_v6: ncclTuner_v6_t {
    init: init_v5::<6>,
    getCollInfo: get_coll_info_v4,
    finalize: destroy_v2,
    getChunkSize: get_chunk_size_v6,
});

/// The hook through which `rustnet tune` forces a configuration, and reads the last query.
#[unsafe(no_mangle)]
extern "C" fn rustnet_tuner_trial_1(config: RawCollConfig) -> LastQuery {
    thread::catch_panic(|| Ok(forced_config::set_forced_config(config))).unwrap_or_default()
}

/// # Safety
/// `logger` must stay callable.
unsafe fn init(
    abi_version: u32,
    comm_size: CommSize,
    comm_id: Option<u64>,
    logger: ncclDebugLogger_t,
) -> Result<&'static Rules> {
    // SAFETY: guaranteed by the caller.
    log::install_logger(unsafe { NcclLogger::new(logger) });
    get_tuner().init_comm(abi_version, comm_size, comm_id)
}

fn to_context(rules: &'static Rules) -> VoidPtr {
    ptr::from_ref(rules).cast_mut().cast()
}

unsafe extern "C" fn init_v1(
    _rank_count: usize,
    _node_count: usize,
    logger: ncclDebugLogger_t,
) -> ncclResult_t {
    // SAFETY: NCCL's logger lives as long as NCCL.
    guard_ffi_call(|| unsafe {
        init(1, CommSize::default(), None, logger).map(|rules| _ = V1_RULES.set(rules))
    })
}

unsafe extern "C" fn init_v2<const VERSION: u32>(
    rank_count: usize,
    node_count: usize,
    logger: ncclDebugLogger_t,
    context: *mut VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's logger lives as long as NCCL, and its pointer is valid.
    guard_ffi_call(|| unsafe {
        let rules = init(VERSION, CommSize { node_count, rank_count }, None, logger)?;
        write_output_parameter(context, to_context(rules))
    })
}

unsafe extern "C" fn init_v5<const VERSION: u32>(
    context: *mut VoidPtr,
    comm_id: u64,
    rank_count: usize,
    node_count: usize,
    logger: ncclDebugLogger_t,
    _nvl_domain_info: VoidPtr,
    _constants: VoidPtr,
) -> ncclResult_t {
    // SAFETY: NCCL's logger lives as long as NCCL, and its pointer is valid.
    guard_ffi_call(|| unsafe {
        let rules = init(VERSION, CommSize { node_count, rank_count }, Some(comm_id), logger)?;
        write_output_parameter(context, to_context(rules))
    })
}

extern "C" fn destroy_v1() -> ncclResult_t {
    ncclSuccess
}

extern "C" fn destroy_v2(_context: VoidPtr) -> ncclResult_t {
    ncclSuccess
}

/// Any error would fail the collective, so if `run_query` fails or returns `None`, NCCL's choice
/// stands.
///
/// # Safety
/// `context` must be null, or have come from init.
#[inline]
unsafe fn run_tuner_query(
    context: VoidPtr,
    collective: c_int,
    run_query: impl FnOnce(&Rules, Collective) -> Option<Result<()>>,
) -> ncclResult_t {
    // SAFETY: guaranteed by the caller, and rules are never freed.
    let rules = unsafe { context.cast::<Rules>().as_ref() };
    let run_query = || run_query(rules?, Collective::from_nccl_value(collective)?);
    guard_ffi_call(|| run_query().unwrap_or(Ok(())));
    ncclSuccess
}

unsafe extern "C" fn get_coll_info_v1(
    collective: c_int,
    message_bytes: usize,
    has_collnet: c_int,
    has_nvls: c_int,
    pipe_op_count: c_int,
    algorithm: *mut c_int,
    protocol: *mut c_int,
    channel_count: *mut c_int,
) -> ncclResult_t {
    let context = V1_RULES.get().map_or(ptr::null_mut(), |rules| to_context(rules));
    // SAFETY: the callee has the same safety contract.
    unsafe {
        get_coll_info_v2(
            context,
            collective,
            message_bytes,
            has_collnet,
            has_nvls,
            pipe_op_count,
            algorithm,
            protocol,
            channel_count,
        )
    }
}

/// Does not set the channel count, since v1 and v2 would use more channels than exist.
unsafe extern "C" fn get_coll_info_v2(
    context: VoidPtr,
    collective: c_int,
    message_bytes: usize,
    _has_collnet: c_int,
    _has_nvls: c_int,
    pipe_op_count: c_int,
    algorithm: *mut c_int,
    protocol: *mut c_int,
    _channel_count: *mut c_int,
) -> ncclResult_t {
    // SAFETY: NCCL's context and pointers are valid.
    unsafe {
        run_tuner_query(context, collective, |rules, collective| {
            let (selected_algorithm, selected_protocol) = get_tuner().select_pair_without_costs(
                rules,
                collective,
                message_bytes,
                pipe_op_count as usize,
            )?;
            Some(
                write_output_parameter(algorithm, selected_algorithm as c_int)
                    .and(write_output_parameter(protocol, selected_protocol as c_int)),
            )
        })
    }
}

unsafe extern "C" fn get_coll_info_v3(
    context: VoidPtr,
    collective: c_int,
    message_bytes: usize,
    pipe_op_count: c_int,
    costs: *mut f32,
    algorithm_count: c_int,
    protocol_count: c_int,
    channel_count: *mut c_int,
) -> ncclResult_t {
    // SAFETY: the callee has the same safety contract.
    unsafe {
        get_coll_info_v4(
            context,
            collective,
            message_bytes,
            pipe_op_count,
            costs,
            algorithm_count,
            protocol_count,
            REG_BUFF_UNKNOWN,
            channel_count,
        )
    }
}

unsafe extern "C" fn get_coll_info_v4(
    context: VoidPtr,
    collective: c_int,
    message_bytes: usize,
    pipe_op_count: c_int,
    costs: *mut f32,
    algorithm_count: c_int,
    protocol_count: c_int,
    reg_buff: c_int,
    channel_count: *mut c_int,
) -> ncclResult_t {
    // SAFETY: NCCL's context and pointers are valid, and `costs` has the given dimensions.
    unsafe {
        run_tuner_query(context, collective, |rules, collective| {
            let protocol_count =
                usize::try_from(protocol_count).ok().filter(|_| !costs.is_null())?;
            let table = slice::from_raw_parts_mut(
                costs,
                usize::try_from(algorithm_count).ok()? * protocol_count,
            );
            let costs = &mut CostTable { table, protocol_count };
            let is_registered = (reg_buff != REG_BUFF_UNKNOWN).then_some(reg_buff != 0);
            let query = CollQuery {
                collective,
                message_bytes,
                pipe_op_count: pipe_op_count as usize,
                is_registered,
            };
            let config = tuner::select_config(rules, query, costs)?;
            Some(write_output_parameter(channel_count, config.channel_count?.into()))
        })
    }
}

unsafe extern "C" fn get_chunk_size_v6(
    context: VoidPtr,
    collective: c_int,
    message_bytes: usize,
    algorithm: c_int,
    protocol: c_int,
    _channel_count: c_int,
    chunk_bytes: *mut usize,
) -> ncclResult_t {
    // SAFETY: NCCL's context and pointer are valid.
    unsafe {
        run_tuner_query(context, collective, |rules, collective| {
            let (algorithm, protocol) =
                (Algorithm::from_nccl_value(algorithm)?, Protocol::from_nccl_value(protocol)?);
            let nccl_chunk_bytes = read_arg(chunk_bytes).ok()?;
            let query =
                ChunkQuery { collective, message_bytes, algorithm, protocol, nccl_chunk_bytes };
            Some(write_output_parameter(chunk_bytes, rules.select_chunk_size(query)?))
        })
    }
}
