//! The CUDA driver calls that the NIC uses. None of them synchronizes with running kernels.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{fmt, ptr};

use libloading::os::unix::{Library, RTLD_NOW};

/// A failed driver call.
#[derive(Debug)]
pub struct CudaError {
    pub function: &'static str,
    pub code: c_int,
}

impl fmt::Display for CudaError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} failed with CUDA error {}", self.function, self.code)
    }
}

/// Defines a struct of driver entry points, with a checked wrapper for each.
macro_rules! declare_driver {
    ($driver:ident: $($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(nonstandard_style)]
        pub struct $driver {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        #[allow(nonstandard_style)]
        impl $driver {
            fn new(library: Library) -> Self {
                // SAFETY: the signatures are those of cuda.h, and the library is never closed.
                let driver = unsafe { Self { $($name: *library.get(stringify!($name)).expect(stringify!($name)),)* } };
                library.into_raw();
                driver
            }

            $(unsafe fn $name(&self, $($argument: $type),*) -> Result<(), CudaError> {
                // SAFETY: the caller meets the entry point's requirements.
                match unsafe { (self.$name)($($argument),*) } {
                    0 => Ok(()),
                    code => Err(CudaError { function: stringify!($name), code }),
                }
            })*
        }
    };
}
pub(super) use declare_driver;

declare_driver! {
    Driver:
    cuPointerGetAttributes(count: c_uint, attributes: *const c_int, values: *const *mut c_void, pointer: u64);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int);
    cuCtxPushCurrent_v2(context: usize);
    cuCtxPopCurrent_v2(context: *mut usize);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuStreamCreate(stream: *mut usize, flags: c_uint);
    cuMemHostAlloc(memory: *mut *mut u8, size_bytes: usize, flags: c_uint);
    cuMemcpyHtoDAsync_v2(target: u64, source: *const u8, size_bytes: usize, stream: usize);
    cuMemcpyDtoHAsync_v2(target: *mut u8, source: u64, size_bytes: usize, stream: usize);
    cuMemcpy2DAsync_v2(copy: *const Copy2D, stream: usize);
    cuStreamSynchronize(stream: usize);
}

const MEMORY_HOST: c_uint = 1;
const MEMORY_DEVICE: c_uint = 2;
const STREAM_NON_BLOCKING: c_uint = 1;
const CAPTURE_RELAXED: c_int = 2;

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Copy2D {
    source: Copy2DOperand,
    target: Copy2DOperand,
    width: usize,
    height: usize,
}

#[repr(C)]
#[derive(Default)]
struct Copy2DOperand {
    x: usize,
    y: usize,
    memory_type: c_uint,
    host: usize,
    device: u64,
    array: usize,
    pitch: usize,
}

/// The pointer attributes of one GPU allocation.
pub struct Allocation {
    pub id: u64,
    pub ordinal: c_int,
    pub is_managed: bool,
    pub is_rdma_capable: bool,
    /// For virtual memory, the bounds of the whole reservation.
    pub start_address: u64,
    pub end_address: u64,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

impl Driver {
    /// Returns the driver if the process has loaded it. Otherwise the process has no GPU memory.
    pub fn find_loaded() -> Option<&'static Self> {
        Self::get_cached().or_else(|| {
            // SAFETY: with RTLD_NOLOAD no initializer runs.
            let library =
                unsafe { Library::open(Some("libcuda.so.1"), RTLD_NOW | libc::RTLD_NOLOAD) }
                    .ok()?;
            let driver = Self::new(library);
            Some(DRIVER.get_or_init(|| driver))
        })
    }

    /// Returns the driver if an earlier call of `find_loaded` has found it.
    pub fn get_cached() -> Option<&'static Self> {
        DRIVER.get()
    }

    /// Returns the GPU allocation that currently contains `address`, if any.
    pub fn query_allocation(&self, address: u64) -> Option<Allocation> {
        // MEMORY_TYPE, BUFFER_ID, IS_MANAGED, DEVICE_ORDINAL, RANGE_START_ADDR, RANGE_SIZE and
        // IS_GPU_DIRECT_RDMA_CAPABLE.
        let attributes = [2, 7, 8, 9, 11, 12, 15];
        let mut attribute_values = [0u64; 7];
        let value_pointers = attribute_values.each_mut().map(|value| ptr::from_mut(value).cast());
        // SAFETY: no attribute is wider than a `u64`, and the target is little-endian.
        unsafe {
            self.cuPointerGetAttributes(7, attributes.as_ptr(), value_pointers.as_ptr(), address)
        }
        .ok()?;
        let [memory_type, id, is_managed, ordinal, start_address, range_bytes, is_rdma_capable] =
            attribute_values;
        (memory_type == u64::from(MEMORY_DEVICE)).then_some(Allocation {
            id,
            ordinal: ordinal as c_int,
            is_managed: is_managed != 0,
            is_rdma_capable: is_rdma_capable != 0,
            start_address,
            end_address: start_address + range_bytes,
        })
    }
}

/// A stream on one GPU, and a pinned staging buffer. Never freed, since that would wait for
/// kernels.
pub struct Copier {
    driver: &'static Driver,
    context: usize,
    stream: usize,
    pub pinned_buffer: &'static mut [u8],
}

impl Copier {
    pub fn new(
        driver: &'static Driver,
        ordinal: c_int,
        pinned_bytes: usize,
    ) -> Result<Self, CudaError> {
        let mut copier = Self { driver, context: 0, stream: 0, pinned_buffer: &mut [] };
        let (mut device, mut pinned_pointer) = (0, ptr::null_mut());
        // SAFETY: every pointer refers to a live variable, and the pinned memory is never freed.
        unsafe {
            driver.cuDeviceGet(&mut device, ordinal)?;
            driver.cuDevicePrimaryCtxRetain(&mut copier.context, device)?;
            copier.run_in_context(|copier| {
                driver.cuStreamCreate(&mut copier.stream, STREAM_NON_BLOCKING)?;
                driver.cuMemHostAlloc(&mut pinned_pointer, pinned_bytes, 0)
            })?;
            copier.pinned_buffer = std::slice::from_raw_parts_mut(pinned_pointer, pinned_bytes);
        }
        Ok(copier)
    }

    /// Runs `operation` in the GPU's context, in relaxed capture mode so that it invalidates no
    /// graph capture.
    pub fn run_in_context(
        &mut self,
        operation: impl FnOnce(&mut Self) -> Result<(), CudaError>,
    ) -> Result<(), CudaError> {
        let (driver, mut mode) = (self.driver, CAPTURE_RELAXED);
        // SAFETY: the context is retained, and the thread's context and capture mode are restored.
        unsafe {
            driver.cuCtxPushCurrent_v2(self.context)?;
            let operation_result =
                driver.cuThreadExchangeStreamCaptureMode(&mut mode).and_then(|()| {
                    let operation_result = operation(self);
                    operation_result.and(driver.cuThreadExchangeStreamCaptureMode(&mut mode))
                });
            operation_result.and(driver.cuCtxPopCurrent_v2(&mut 0))
        }
    }

    /// Enqueues a copy to `pinned_buffer[offset..]`.
    pub fn enqueue_download(
        &mut self,
        offset: usize,
        source: u64,
        length_bytes: usize,
    ) -> Result<(), CudaError> {
        let target = self.pinned_buffer[offset..][..length_bytes].as_mut_ptr();
        // SAFETY: the target is in bounds, and the driver checks the source.
        unsafe { self.driver.cuMemcpyDtoHAsync_v2(target, source, length_bytes, self.stream) }
    }

    /// Enqueues a copy of `height` rows from `pinned_buffer[offset..]`. `pitch` applies to both sides.
    pub fn enqueue_upload(
        &self,
        offset: usize,
        target: u64,
        width: usize,
        height: usize,
        pitch: usize,
    ) -> Result<(), CudaError> {
        if width == 0 || height == 0 {
            return Ok(());
        }
        let source = self.pinned_buffer[offset..][..(height - 1) * pitch + width].as_ptr();
        let copy = Copy2D {
            source: Copy2DOperand {
                memory_type: MEMORY_HOST,
                host: source as usize,
                pitch,
                ..Copy2DOperand::default()
            },
            target: Copy2DOperand {
                memory_type: MEMORY_DEVICE,
                device: target,
                pitch,
                ..Copy2DOperand::default()
            },
            width,
            height,
        };
        // SAFETY: the source is in bounds, and the driver checks the target.
        unsafe {
            match height {
                1 => self.driver.cuMemcpyHtoDAsync_v2(target, source, width, self.stream),
                _ => self.driver.cuMemcpy2DAsync_v2(&copy, self.stream),
            }
        }
    }

    pub fn synchronize_stream(&self) -> Result<(), CudaError> {
        // SAFETY: the stream is never destroyed.
        unsafe { self.driver.cuStreamSynchronize(self.stream) }
    }
}
