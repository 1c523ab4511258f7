//! CUDA contexts, and the context stack of each thread.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use crate::{
    CudaResult, Driver, INVALID_CONTEXT, Status, call_driver, ensure_condition, forbidden_calls,
};

pub struct Context {
    device: c_int,
    /// The reference count of a primary context, or `None` for any other context.
    ref_count: Option<usize>,
}

thread_local! {
    /// Has no destructor, because exit handlers call the driver after thread-local destructors.
    static STACK: RefCell<ManuallyDrop<Vec<usize>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

impl Driver {
    /// Returns the handle and device of this thread's context, which the entry point `name`
    /// requires.
    pub fn get_required_context(&self, name: &str) -> CudaResult<(usize, c_int)> {
        self.get_current_context().inspect_err(|_| {
            forbidden_calls::abort_if_called_by_plugin(name, "needs a current context")
        })
    }

    fn get_current_context(&self) -> CudaResult<(usize, c_int)> {
        let handle = STACK.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?;
        Ok((handle, self.contexts.get(&handle).ok_or(INVALID_CONTEXT)?.device))
    }

    fn find_primary_context(&mut self, device: c_int) -> Option<(usize, &mut usize)> {
        let mut device_contexts =
            self.contexts.iter_mut().filter(|(_, context)| context.device == device);
        device_contexts.find_map(|(&handle, context)| Some((handle, context.ref_count.as_mut()?)))
    }

    fn create_context(&mut self, device: c_int, ref_count: Option<usize>) -> CudaResult<usize> {
        self.get_gpu(device)?;
        let handle = self.allocate_handle();
        self.contexts.insert(handle, Context { device, ref_count });
        Ok(handle)
    }

    fn destroy_context(&mut self, handle: usize) -> CudaResult {
        self.address_space.buffers.retain(|_, buffer| buffer.context != handle);
        ensure_condition(self.contexts.remove(&handle).is_some(), INVALID_CONTEXT)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int) -> Status {
    call_driver("cuDevicePrimaryCtxRetain", |driver| {
        *context = match driver.find_primary_context(device) {
            Some((handle, ref_count)) => {
                *ref_count += 1;
                handle
            }
            None => driver.create_context(device, Some(1))?,
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Status {
    call_driver("cuDevicePrimaryCtxRelease_v2", |driver| {
        let (handle, ref_count) = driver.find_primary_context(device).ok_or(INVALID_CONTEXT)?;
        *ref_count -= 1;
        if *ref_count == 0 { driver.destroy_context(handle) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(
    device: c_int,
    flags: &mut u32,
    is_active: &mut c_int,
) -> Status {
    call_driver("cuDevicePrimaryCtxGetState", |driver| {
        driver.get_gpu(device)?;
        (*flags, *is_active) = (0, driver.find_primary_context(device).is_some().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: &mut usize, _flags: u32, device: c_int) -> Status {
    call_driver("cuCtxCreate_v2", |driver| {
        *context = driver.create_context(device, None)?;
        STACK.with_borrow_mut(|stack| stack.push(*context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: usize) -> Status {
    forbidden_calls::forbid_device_sync("cuCtxDestroy");
    STACK.with_borrow_mut(|stack| stack.pop_if(|top_context| *top_context == context));
    call_driver("cuCtxDestroy_v2", |driver| driver.destroy_context(context))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> Status {
    call_driver("cuCtxPushCurrent_v2", |driver| {
        ensure_condition(driver.contexts.contains_key(&context), INVALID_CONTEXT)?;
        STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Option<&mut usize>) -> Status {
    call_driver("cuCtxPopCurrent_v2", |_| {
        *context.unwrap_or(&mut 0) =
            STACK.with_borrow_mut(|stack| stack.pop()).ok_or(INVALID_CONTEXT)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: &mut c_int) -> Status {
    call_driver("cuCtxGetDevice", |driver| {
        driver.get_current_context().map(|current_context| *device = current_context.1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    call_driver("cuCtxSynchronize", |driver| driver.synchronize_device("cuCtxSynchronize"))
}
