//! The two entry points of `librustnet.so` besides NCCL's tables. `build.rs` names them to the
//! linker, so they have no effect on a program that links this crate.

use std::arch::naked_asm;
use std::panic::catch_unwind;

use crate::compat::wrap_decision::{WrapDecision, decide_wrapping};
use crate::config::{Settings, get_other_network};
use crate::safety::nvls;
use crate::sys::cuda;

/// Called by the constructor in `entry.c`, when the library is loaded.
#[unsafe(no_mangle)]
extern "C" fn rustnet_on_load() {
    // NCCL_NET may name a wrapped plugin, whose name is known only when NCCL looks up its table.
    if catch_unwind(|| get_other_network().is_none() || is_wrapping()).unwrap_or(false) {
        return;
    }
    let _ = catch_unwind(crate::plugin::warn_if_bypassed);
    let _ = catch_unwind(nvls::check_nvls_if_bypassed);
}

fn is_wrapping() -> bool {
    matches!(decide_wrapping(&Settings::from_environment()), WrapDecision::Wrapped { .. })
}

/// Runs when the library is executed. A process starts with no return address on its stack, which
/// on x86-64 is not the alignment that a function expects.
#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn rustnet_on_exec() -> ! {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("xor ebp, ebp", "call {}", sym run_subprocess);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x29, xzr", "bl {}", sym run_subprocess);
}

extern "C" fn run_subprocess() -> ! {
    let run_main =
        if cuda::is_copy_process() { cuda::run_copy_process } else { nvls::serve_probe_request };
    let has_succeeded = matches!(catch_unwind(run_main), Ok(Ok(())));
    // SAFETY: ends the process. The driver's exit handlers are skipped, since they too can hang.
    unsafe { libc::_exit((!has_succeeded).into()) }
}
