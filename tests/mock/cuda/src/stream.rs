//! Streams, copies and graph capture.
//!
//! A copy runs only when its stream is synchronized, which exposes a caller that does not
//! synchronize.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::{env, mem};

use crate::{
    CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED, CudaResult, Driver, INVALID_HANDLE, INVALID_VALUE,
    NOT_SUPPORTED, Status, call_driver, ensure_condition, forbidden_calls,
};

const NON_BLOCKING: u32 = 1;
const GLOBAL_CAPTURE: c_int = 0;
const WRITE_HISTORY_LEN: usize = 1024;

thread_local! {
    static CAPTURE_MODE: Cell<c_int> = const { Cell::new(GLOBAL_CAPTURE) };
}

#[derive(Default)]
pub struct Streams {
    queued_copies: BTreeMap<usize, Vec<Transfer>>,
    /// During a capture, the result that `cuStreamEndCapture` will return.
    capture: Option<CudaResult>,
    /// The most recent copies into GPU memory, each with its sequence number.
    writes: VecDeque<(usize, Transfer)>,
}

#[derive(Clone, Copy)]
struct Transfer {
    is_to_gpu: bool,
    gpu: usize,
    host: usize,
    width: usize,
    height: usize,
    gpu_pitch: usize,
    host_pitch: usize,
}

/// The source or destination fields of `CUDA_MEMCPY2D`.
#[repr(C)]
struct Memcpy2DOperand {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Memcpy2D {
    source: Memcpy2DOperand,
    target: Memcpy2DOperand,
    width: usize,
    height: usize,
}

impl Transfer {
    fn new_linear(is_to_gpu: bool, gpu: usize, host_address: usize, len: usize) -> Self {
        Self {
            is_to_gpu,
            gpu,
            host: host_address,
            width: len,
            height: 1,
            gpu_pitch: len,
            host_pitch: len,
        }
    }

    fn gpu_extent_bytes(&self) -> usize {
        self.height.saturating_sub(1) * self.gpu_pitch + self.width
    }
}

impl Streams {
    /// Allocation or synchronization invalidates another thread's capture, unless this thread has
    /// left the global capture mode.
    pub fn ensure_not_capturing(&mut self) -> CudaResult {
        if self.capture.is_some() && CAPTURE_MODE.get() == GLOBAL_CAPTURE {
            self.capture = Some(Err(CAPTURE_INVALIDATED));
            return Err(CAPTURE_UNSUPPORTED);
        }
        Ok(())
    }
}

impl Driver {
    pub fn synchronize_device(&mut self, name: &str) -> CudaResult {
        forbidden_calls::forbid_device_sync(name);
        self.get_required_context(name)?;
        self.streams.ensure_not_capturing()
    }

    fn log_import_write(&self, copy: Transfer) {
        if let Some((start_address, buffer)) = self.address_space.find_buffer(copy.gpu)
            && buffer.backing.is_imported()
            && let Some(path) = env::var_os("MOCK_CUDA_IMPORT_WRITE_LOG")
        {
            let mut file = File::options().create(true).append(true).open(path).unwrap();
            writeln!(file, "{}+{}", copy.gpu - start_address, copy.width).unwrap();
        }
    }

    fn execute_copy(&mut self, copy: Transfer) -> CudaResult {
        for row_index in 0..copy.height {
            let mut host_pointer = (copy.host + row_index * copy.host_pitch) as *mut u8;
            for (gpu_pointer, len) in self
                .address_space
                .resolve_range(copy.gpu + row_index * copy.gpu_pitch, copy.width)?
            {
                // SAFETY: the driver's lock keeps the GPU segment live, and the caller guarantees
                // the host range.
                unsafe {
                    if copy.is_to_gpu {
                        gpu_pointer.copy_from(host_pointer, len)
                    } else {
                        gpu_pointer.copy_to(host_pointer, len)
                    }
                };
                host_pointer = host_pointer.wrapping_add(len);
            }
        }
        if copy.is_to_gpu {
            self.log_import_write(copy);
            let seq = self.allocate_handle();
            self.streams.writes.truncate(WRITE_HISTORY_LEN);
            self.streams.writes.push_front((seq, copy));
        }
        Ok(())
    }
}

fn enqueue_copy(name: &str, copy: Transfer, stream: usize) -> Status {
    call_driver(name, |driver| {
        driver.get_required_context(name)?;
        driver.address_space.resolve_range(copy.gpu, copy.gpu_extent_bytes())?;
        if stream == 0 {
            driver.synchronize_device(name)?;
            return driver.execute_copy(copy);
        }
        driver.streams.queued_copies.get_mut(&stream).ok_or(INVALID_HANDLE)?.push(copy);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: &mut usize, flags: u32) -> Status {
    if flags != NON_BLOCKING {
        forbidden_calls::abort_if_called_by_plugin(
            "cuStreamCreate",
            "created a stream without CU_STREAM_NON_BLOCKING",
        );
    }
    call_driver("cuStreamCreate", |driver| {
        driver.get_required_context("cuStreamCreate")?;
        *stream = driver.allocate_handle();
        driver.streams.queued_copies.insert(*stream, Vec::new());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> Status {
    call_driver("cuStreamDestroy_v2", |driver| {
        ensure_condition(driver.streams.queued_copies.remove(&stream).is_some(), INVALID_HANDLE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    call_driver("cuStreamSynchronize", |driver| {
        if stream == 0 {
            return driver.synchronize_device("cuStreamSynchronize");
        }
        driver.streams.ensure_not_capturing()?;
        let copies =
            mem::take(driver.streams.queued_copies.get_mut(&stream).ok_or(INVALID_HANDLE)?);
        copies.into_iter().try_for_each(|copy| driver.execute_copy(copy))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(gpu: usize, host_address: usize, len: usize) -> Status {
    enqueue_copy("cuMemcpyHtoD_v2", Transfer::new_linear(true, gpu, host_address, len), 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(host_address: usize, gpu: usize, len: usize) -> Status {
    enqueue_copy("cuMemcpyDtoH_v2", Transfer::new_linear(false, gpu, host_address, len), 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    gpu: usize,
    host_address: usize,
    len: usize,
    stream: usize,
) -> Status {
    enqueue_copy("cuMemcpyHtoDAsync_v2", Transfer::new_linear(true, gpu, host_address, len), stream)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    host_address: usize,
    gpu: usize,
    len: usize,
    stream: usize,
) -> Status {
    enqueue_copy(
        "cuMemcpyDtoHAsync_v2",
        Transfer::new_linear(false, gpu, host_address, len),
        stream,
    )
}

/// Supports only host-to-device copies.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(parameters: &Memcpy2D, stream: usize) -> Status {
    let Memcpy2D { source, target, width, height } = parameters;
    if (source.memory_type, target.memory_type) != (1, 2) {
        return NOT_SUPPORTED;
    }
    if source.x + width > source.pitch || target.x + width > target.pitch {
        return INVALID_VALUE;
    }
    let copy = Transfer {
        is_to_gpu: true,
        gpu: target.device + target.y * target.pitch + target.x,
        host: source.host + source.y * source.pitch + source.x,
        width: *width,
        height: *height,
        gpu_pitch: target.pitch,
        host_pitch: source.pitch,
    };
    enqueue_copy("cuMemcpy2DAsync_v2", copy, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut c_int) -> Status {
    *mode = CAPTURE_MODE.replace(*mode);
    0
}

/// Captures no graph: it only makes other calls enforce the restrictions of a capture.
#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(_stream: usize, _mode: c_int) -> Status {
    call_driver("cuStreamBeginCapture_v2", |driver| {
        ensure_condition(driver.streams.capture.replace(Ok(())).is_none(), NOT_SUPPORTED)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(_stream: usize, _graph: *mut usize) -> Status {
    call_driver("cuStreamEndCapture", |driver| {
        driver.streams.capture.take().ok_or(INVALID_VALUE)?
    })
}

/// For ordering tests: returns the sequence number of the copy that last wrote the byte at
/// `address`.
#[unsafe(no_mangle)]
extern "C" fn mockGetLastWrite(seq: &mut usize, address: usize) -> Status {
    call_driver("mockGetLastWrite", |driver| {
        let covers_address = |copy: &Transfer| {
            let offset = address.wrapping_sub(copy.gpu);
            offset < copy.gpu_extent_bytes() && offset % copy.gpu_pitch < copy.width
        };
        *seq = driver
            .streams
            .writes
            .iter()
            .find(|recorded_write| covers_address(&recorded_write.1))
            .ok_or(INVALID_VALUE)?
            .0;
        Ok(())
    })
}
