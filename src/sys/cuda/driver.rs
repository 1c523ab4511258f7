//! Loads the CUDA driver and resolves its entry points.
//!
//! Each entry point is resolved at its first call, so a missing one fails only its callers.
//!
//! Types and constants are cudarc's. Its enums are Rust enums, for which an unlisted value is
//! undefined behaviour, so every result code and output parameter is declared as an integer.
//!
//! The cells are `once_cell::race` cells, which never block. A blocking cell would be held across
//! `dlopen` and `dlsym`, and could deadlock with a caller that holds the dynamic loader's lock.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr;

use cudarc::driver::sys::CUresult;
use libloading::os::unix::Library;
use once_cell::race::OnceBox;

use super::Gpu;

static LIBRARY: OnceBox<Library> = OnceBox::new();

/// Why a CUDA driver call failed or could not be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CudaError {
    /// The application has not loaded `libcuda.so.1`.
    #[error("this process has not loaded CUDA")]
    NotLoaded,
    /// [`initialize_driver`] could not load `libcuda.so.1`, with the text of `dlerror`.
    #[error("cannot load the CUDA driver: {0}")]
    NoDriver(String),
    /// The driver does not export this function.
    #[error("this CUDA driver is too old: it does not export {0}")]
    MissingSymbol(&'static str),
    /// The GPU's primary context is not active.
    #[error("this process has no CUDA context on {0}")]
    NoContext(Gpu),
    /// A function returned an error.
    #[error("{call} failed with error {code} ({})", describe_error(*code))]
    Failed {
        /// The function's name.
        call: &'static str,
        /// Its `CUresult`.
        code: c_int,
    },
}

/// The `CUresult` values that callers distinguish.
impl CudaError {
    /// `CUDA_ERROR_OUT_OF_MEMORY`.
    pub const OUT_OF_MEMORY: c_int = CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_int;
    /// `CUDA_ERROR_NO_DEVICE`.
    pub const NO_DEVICE: c_int = CUresult::CUDA_ERROR_NO_DEVICE as c_int;
    /// `CUDA_ERROR_INVALID_CONTEXT`.
    pub const INVALID_CONTEXT: c_int = CUresult::CUDA_ERROR_INVALID_CONTEXT as c_int;
    /// `CUDA_ERROR_SYSTEM_NOT_READY`.
    pub const NOT_READY: c_int = CUresult::CUDA_ERROR_SYSTEM_NOT_READY as c_int;
}

/// Declares driver entry points by their exported names. Each becomes an `unsafe fn` that
/// returns `Result<(), CudaError>`.
macro_rules! declare_entry_points {
    ($($visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {$(
        #[allow(non_snake_case)]
        $visibility unsafe fn $name(
            $($argument: $type),*
        ) -> Result<(), $crate::sys::cuda::CudaError> {
            static ENTRY: once_cell::race::OnceBox<unsafe extern "C" fn($($type),*) -> std::ffi::c_int> =
                once_cell::race::OnceBox::new();
            let call = stringify!($name);
            // SAFETY: the declaration matches the driver's, and the caller passes valid arguments.
            match unsafe { $crate::sys::cuda::driver::resolve_symbol(&ENTRY, call)?($($argument),*) } {
                0 => Ok(()),
                code => Err($crate::sys::cuda::CudaError::Failed { call, code }),
            }
        }
    )*};
}
pub(super) use declare_entry_points;

declare_entry_points! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorString(code: c_int, text: *mut *const c_char);
}

/// Loads the driver and calls `cuInit`. Only for rustnet's own processes: inside a job the plugin
/// uses only a driver that the job has loaded.
pub fn initialize_driver() -> Result<(), CudaError> {
    open_library(0).map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        CudaError::NoDriver(cause.to_string())
    })?;
    // SAFETY: takes no pointers.
    unsafe { cuInit(0) }
}

/// Returns the newest CUDA version that the driver supports: 12040 for 12.4.
pub fn get_driver_version() -> Result<i32, CudaError> {
    // SAFETY: the call writes one integer.
    call_with_output(|version| unsafe { cuDriverGetVersion(version) })
}

/// Runs a `call` that has one output parameter, and returns that parameter's value.
pub(super) fn call_with_output<T: Default>(
    call: impl FnOnce(*mut T) -> Result<(), CudaError>,
) -> Result<T, CudaError> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// Returns the function `name` of the driver that the process has loaded, and caches it in `entry`.
///
/// # Safety
/// `F` must be the type of the driver's function `name`.
#[inline]
pub(super) unsafe fn resolve_symbol<F: Copy>(
    entry: &OnceBox<F>,
    name: &'static str,
) -> Result<F, CudaError> {
    let function = entry.get_or_try_init(|| {
        let library = open_library(libc::RTLD_NOLOAD).map_err(|_| CudaError::NotLoaded)?;
        // SAFETY: the caller guarantees that `F` is its type, and the library is never closed.
        let symbol =
            unsafe { library.get::<F>(name) }.map_err(|_| CudaError::MissingSymbol(name))?;
        Ok(Box::new(*symbol))
    });
    function.copied()
}

/// Opens `libcuda.so.1` with `flags`. A failure is not cached, since the job may load CUDA later.
fn open_library(flags: c_int) -> Result<&'static Library, libloading::Error> {
    LIBRARY.get_or_try_init(|| {
        // SAFETY: the driver's initializers may run on any thread.
        unsafe { Library::open(Some("libcuda.so.1"), libc::RTLD_NOW | flags) }.map(Box::new)
    })
}

fn describe_error(code: c_int) -> &'static str {
    let mut text = ptr::null();
    // SAFETY: the call writes one pointer.
    if unsafe { cuGetErrorString(code, &raw mut text) }.is_err() || text.is_null() {
        return "unknown";
    }
    // SAFETY: the driver returned one of its static strings.
    unsafe { CStr::from_ptr(text) }.to_str().unwrap_or("unknown")
}
