//! Which table NCCL gets for each symbol.
//!
//! Every table's symbol is a GNU indirect function: `dlsym` calls it, and returns what it returns.
//! Given null, NCCL behaves exactly as with a library that lacks the symbol. So one file can have
//! rustnet's tables in one job, and exactly a vendor's in another.

use std::ffi::c_void;
use std::ptr;

use crate::compat::vendor_plugin::{has_only_other_profilers, is_profiler_requested};
use crate::config::Settings;
use crate::thread;
use crate::wrap::{self, TransportSelection};

/// Exports `$symbol`, for which `dlsym` returns `$find_table(name)`.
macro_rules! export_symbol {
    ($symbol:ident, $find_table:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $symbol() -> *const std::ffi::c_void {
            // SAFETY: a directive, which emits no instruction.
            unsafe { std::arch::asm!(concat!(".type ", stringify!($symbol), ", STT_GNU_IFUNC")) };
            $crate::abi::lookup::resolve_symbol(stringify!($symbol), $find_table)
        }
    };
}
pub(super) use export_symbol;

/// The panic boundary of every lookup.
pub fn resolve_symbol(name: &str, find_table: fn(&str) -> *const c_void) -> *const c_void {
    let find_address =
        || Ok(wrap::find_symbol_of_loading_library(name).unwrap_or_else(|| find_table(name)));
    thread::catch_panic(find_address).unwrap_or(ptr::null())
}

/// Returns the wrapped plugin's own symbol `name`, or null. NCCL looks up the net table first, so
/// this loads nothing in a job that uses rustnet only as its tuner or profiler.
pub fn find_vendor_table(name: &str) -> *const c_void {
    match wrap::get_selection() {
        Some(TransportSelection::Wrapped(plugin)) => {
            plugin.library.find_symbol(name).map_or(ptr::null(), |table| table.as_ptr())
        }
        _ => ptr::null(),
    }
}

/// Exports tables that rustnet does not implement. NCCL calls the vendor's directly.
macro_rules! export_vendor_tables {
    ($($symbol:ident)+) => { $(export_symbol!($symbol, find_vendor_table);)+ };
}

export_vendor_tables! {
    ncclCollNetPlugin_v4 ncclCollNetPlugin_v5 ncclCollNetPlugin_v6 ncclCollNetPlugin_v7
    ncclCollNetPlugin_v8 ncclCollNetPlugin_v9 ncclCollNetPlugin_v10 ncclCollNetPlugin_v11
    ncclCollNetPlugin_v12
    ncclGinPlugin_v11 ncclGinPlugin_v12 ncclGinPlugin_v13 ncclGinPlugin_v14 ncclGinPlugin_v15
    ncclRmaPlugin_v13 ncclRmaPlugin_v14 ncclRmaPlugin_v15 ncclRmaPlugin_v16 ncclRmaPlugin_v17
    ncclProfiler_v1 ncclProfiler_v2 ncclProfiler_v3 ncclProfiler_v6 ncclProfiler_v7 ncclProfiler_v8
}

/// Returns the wrapped plugin's profiler if it has one of any version, and else `own_table` if the
/// job has asked for that.
///
/// Beside another profiler it returns null. From 2.32.6 NCCL would load both, and allocate a context
/// that it frees with the communicator. Under PXN, a child that shares the proxy thread would then
/// use that context for the `ProxyOp` events that rustnet has enabled.
pub fn find_profiler_table(name: &str, own_table: *const c_void) -> *const c_void {
    let has_version = |version| !find_vendor_table(&format!("ncclProfiler_v{version}")).is_null();
    let settings = Settings::from_environment();
    if (1..=8).any(has_version) {
        find_vendor_table(name)
    } else if !is_profiler_requested(&settings)
        || has_only_other_profilers(settings.profiler_plugin.as_deref())
    {
        ptr::null()
    } else {
        own_table
    }
}
