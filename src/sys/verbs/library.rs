//! Loads libibverbs and resolves its symbols.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::mem;
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use rustnet_bindings::verbs::*;

use super::DeviceContext;
use crate::sys::get_sysfs_root;

/// Why the library `name` could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// `dlopen` failed.
    #[error("cannot load {name}: {}", describe_dlopen_error(.cause))]
    Open {
        /// The name that was passed to `dlopen`.
        name: String,
        /// The loader's error.
        cause: libloading::Error,
    },
    /// The library does not export a required verb.
    #[error("cannot load {name}: symbol {symbol} is missing")]
    MissingSymbol {
        /// The name that was passed to `dlopen`.
        name: String,
        /// The verb's name.
        symbol: &'static str,
    },
}

/// `libloading` keeps the text of `dlerror` in the error's source.
fn describe_dlopen_error(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}

/// Opens a library and never closes it, since its threads and verbs objects outlive any scope.
fn open_library(name: &str) -> Result<*mut c_void, LoadError> {
    // SAFETY: rdma-core's initializers have no preconditions.
    let library = unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL) };
    library.map(Library::into_raw).map_err(|cause| LoadError::Open { name: name.into(), cause })
}

/// Several verbs exist in two versions with different structures, so the version is named.
///
/// # Safety
/// `library` must be open, and `F` must be the function pointer type of `name` in `version`.
unsafe fn find_symbol<F: Copy>(library: *mut c_void, version: &CStr, name: &str) -> Option<F> {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    let name = CString::new(name).ok()?;
    // SAFETY: both strings are NUL-terminated, and the caller guarantees `library` and `F`.
    unsafe {
        let address = libc::dlvsym(library, name.as_ptr(), version.as_ptr());
        (!address.is_null()).then(|| mem::transmute_copy(&address))
    }
}

macro_rules! declare_entry_points {
    (
        required { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)+ }
        optional { $($version:literal $optional_name:ident($($parameter:ty),*) -> $optional_result:ty;)+ }
    ) => {
        /// The entry points of libibverbs. Those that older releases lack are `Option`s.
        pub struct Verbs {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
            $(pub(super) $optional_name: Option<unsafe extern "C" fn($($parameter),*) -> $optional_result>,)+
        }

        impl Verbs {
            fn resolve_symbols(library: *mut c_void, name: &str) -> Result<Self, LoadError> {
                let make_error = |symbol| LoadError::MissingSymbol { name: name.into(), symbol };
                // SAFETY: `library` is never closed, and each field has its symbol's type.
                unsafe {
                    Ok(Self {
                        $($name: find_symbol(library, c"IBVERBS_1.1", stringify!($name))
                            .ok_or_else(|| make_error(stringify!($name)))?,)+
                        $($optional_name: find_symbol(library, $version, stringify!($optional_name)),)+
                    })
                }
            }
        }
    };
}

declare_entry_points! {
    required {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_event_type_str(ibv_event_type) -> *const c_char;
        ibv_wc_status_str(ibv_wc_status) -> *const c_char;
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_fork_init() -> c_int;
    }
    optional {
        c"IBVERBS_1.8" ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        c"IBVERBS_1.10" ibv_query_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        c"IBVERBS_1.10" ibv_set_ece(*mut ibv_qp, *mut ibv_ece) -> c_int;
        c"IBVERBS_1.12" ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr;
        c"IBVERBS_1.13" ibv_is_fork_initialized() -> ibv_fork_status;
        c"IBVERBS_1.16" ibv_query_port_speed(*mut ibv_context, u32, *mut u64) -> c_int;
    }
}

/// Loads libibverbs once for the process. `library_name` is the value of `NCCL_IBVERBS_LIB`, and
/// only the first call uses it.
pub fn load_library(library_name: Option<&str>) -> Result<&'static Verbs, &'static LoadError> {
    static VERBS: OnceLock<Result<Verbs, LoadError>> = OnceLock::new();
    VERBS.get_or_init(|| load_named_or_default_library(library_name)).as_ref()
}

fn load_named_or_default_library(library_name: Option<&str>) -> Result<Verbs, LoadError> {
    const DEFAULT_NAME: &str = "libibverbs.so.1";
    let load_verbs = |name: &str| {
        Verbs::resolve_symbols(open_library(name)?, name).inspect(Verbs::prepare_for_fork)
    };
    let Some(name) = library_name else { return load_verbs(DEFAULT_NAME) };
    // NCCL falls back to the system's library too.
    load_verbs(name).or_else(|error| {
        let Ok(verbs) = load_verbs(DEFAULT_NAME) else { return Err(error) };
        tracing::warn!(
            "NCCL_IBVERBS_LIB={name} is unusable ({error}), so {DEFAULT_NAME} is used. Correct it \
             or unset it"
        );
        Ok(verbs)
    })
}

impl Verbs {
    /// Calls `ibv_fork_init` unless the kernel copies pinned pages at a fork. On such a kernel, the
    /// call would only unmap pages that children need.
    fn prepare_for_fork(&self) {
        // SAFETY: neither call has preconditions.
        unsafe {
            if self
                .ibv_is_fork_initialized
                .is_none_or(|get_status| get_status() == IBV_FORK_DISABLED)
            {
                (self.ibv_fork_init)();
            }
        }
    }
}

/// Returns the sysfs path of the NIC's Data Direct PCI function, a second link to a GPU that
/// ConnectX-8 can have.
pub fn query_data_direct_path(context: &DeviceContext) -> Option<PathBuf> {
    const MELLANOX_VENDOR_ID: u32 = 0x02c9;
    if context.attributes().vendor_id != MELLANOX_VENDOR_ID {
        return None;
    }
    let library = open_library("libmlx5.so.1").ok()?;
    // SAFETY: `library` is never closed, and this is the signature in mlx5dv.h.
    let is_mlx5: unsafe extern "C" fn(*mut ibv_device) -> bool =
        unsafe { find_symbol(library, c"MLX5_1.8", "mlx5dv_is_supported") }?;
    // SAFETY: as for `is_mlx5`.
    let query_path: unsafe extern "C" fn(*mut ibv_context, *mut u8, usize) -> c_int =
        unsafe { find_symbol(library, c"MLX5_1.25", "mlx5dv_get_data_direct_sysfs_path") }?;
    let mut path = [0; 1024];
    // SAFETY: the context is open and known to be mlx5's, and the length is the buffer's.
    let has_path = unsafe {
        is_mlx5((*context.as_raw()).device)
            && query_path(context.as_raw(), path.as_mut_ptr(), path.len()) == 0
    };
    let path = CStr::from_bytes_until_nul(&path).ok().filter(|_| has_path)?;
    Some(get_sysfs_root().join(path.to_string_lossy().trim_start_matches('/')))
}
