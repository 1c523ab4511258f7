//! An asymmetric memory barrier, and the thread ids that go with it.
//!
//! [`run_light_barrier`] on one thread and [`run_heavy_barrier`] on another order memory as two
//! `SeqCst` fences do. The first is no instruction, and the second is `membarrier`.

use std::arch::asm;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};
use std::thread;
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// Far longer than a CPU keeps a store from the others. An interrupt or a context switch publishes
/// it sooner.
const STORE_PROPAGATION_DELAY: Duration = Duration::from_millis(20);

static HAS_MEMBARRIER: AtomicBool = AtomicBool::new(false);

/// Registers the process for `membarrier`, once. The kernel waits for an RCU grace period, so a
/// short-lived thread makes the call.
pub fn start_registration() {
    static REGISTRATION: Once = Once::new();
    let register_process = || {
        let is_usable = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
            && membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        HAS_MEMBARRIER.store(is_usable, Ordering::Relaxed);
    };
    REGISTRATION.call_once(|| {
        _ = thread::Builder::new().name("rustnet-barrier".into()).spawn(register_process);
    });
}

/// Whether [`run_light_barrier`] may be relied on. It is false until the registration has succeeded,
/// and so for ever where the kernel or a seccomp filter refuses `membarrier`.
#[inline(always)]
pub fn is_available() -> bool {
    HAS_MEMBARRIER.load(Ordering::Relaxed)
}

/// The frequent side of the barrier.
#[inline(always)]
pub fn run_light_barrier() {
    compiler_fence(Ordering::SeqCst);
}

/// The rare side of the barrier. It interrupts every running thread of the process.
pub fn run_heavy_barrier() {
    fence(Ordering::SeqCst);
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A seccomp filter was installed after the registration. Only the threads that saw
        // `is_available` before this store are affected.
        HAS_MEMBARRIER.store(false, Ordering::SeqCst);
        thread::sleep(STORE_PROPAGATION_DELAY);
    }
    fence(Ordering::SeqCst);
}

/// Returns an even, nonzero number that no other running thread has: the thread pointer. In a shared
/// library, the address of a thread-local variable would cost a call of `__tls_get_addr`.
#[inline(always)]
pub fn get_thread_id() -> usize {
    let thread_pointer: usize;
    // SAFETY: each platform's TLS ABI defines this read, and it has no side effect.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) thread_pointer, options(nostack, preserves_flags, pure, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) thread_pointer, options(nostack, preserves_flags, pure, nomem));
    }
    thread_pointer
}
