//! The multicast probe, which runs in a child process.
//!
//! Any driver call may hang or crash. So before each call the probe reports the result that applies
//! if it makes no further report.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::result::{MulticastFault, ProbeResult};
use crate::sys::cuda::{self, CudaError, DeviceAttribute, Gpu, Multicast, PrimaryContext};
use crate::sys::nvml::NvmlDevice;
use crate::sys::{environment, subprocess};

/// The delay before a call that returned `CUDA_ERROR_SYSTEM_NOT_READY` is repeated.
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A multicast call is reported as hung only if it had at least this long to return.
const MIN_CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// The input of [`run_probe`].
#[derive(Serialize, Deserialize)]
pub struct ProbeRequest {
    /// When the probe is killed, on `CLOCK_MONOTONIC`, so that its start-up time is counted.
    kill_time: Duration,
    scope: ProbeScope,
}

impl ProbeRequest {
    /// `deadline` is that of the [`subprocess::run_request`] call that runs the probe.
    pub fn new(scope: ProbeScope, deadline: Instant) -> Self {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let kill_time = read_monotonic_clock() + timeout.saturating_sub(subprocess::EXIT_TIMEOUT);
        Self { kill_time, scope }
    }
}

fn read_monotonic_clock() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// The kind of caller, which determines the GPUs that the probe may use.
#[derive(Serialize, Deserialize)]
pub enum ProbeScope {
    /// A rank that sees several GPUs, all of which belong to its job.
    MultiGpuRank,
    /// A rank that sees one GPU.
    SingleGpuRank {
        /// The PCI address of that GPU.
        local_gpu: String,
        /// The PCI addresses of the GPUs of other ranks that are starting on this node.
        starting_gpus: Vec<String>,
    },
    /// A command whose visible GPUs may be running other jobs.
    Diagnostic,
}

/// Binds multicast memory as NCCL would. The last value passed to `report_result` is the final one.
pub fn run_probe(request: &ProbeRequest, report_result: &dyn Fn(&ProbeResult)) {
    let deadline = Instant::now() + request.kill_time.saturating_sub(read_monotonic_clock());
    let call_timeout = &Cell::new(MIN_CALL_TIMEOUT);
    report_result(&make_untested_result("the GPU driver did not respond"));
    let probe_result = match select_gpus(&request.scope) {
        Ok(gpus) => {
            Probe { gpus: &gpus, deadline, call_timeout, report_result }.run_probe(&request.scope)
        }
        Err(probe_result) => probe_result,
    };
    report_result(&probe_result);
}

/// Returns the GPUs to bind: at least two, since the driver rejects a multicast object with one.
fn select_gpus(scope: &ProbeScope) -> Result<Vec<Gpu>, ProbeResult> {
    if let ProbeScope::SingleGpuRank { local_gpu, starting_gpus } = scope {
        extend_visible_devices(local_gpu, starting_gpus)?;
    }
    let mut gpus =
        cuda::initialize_driver().and_then(|()| Gpu::list_gpus()).map_err(make_untested_result)?;
    gpus.retain(|gpu| gpu.supports_attribute(DeviceAttribute::Multicast));
    let Some(&first_gpu) = gpus.first() else { return Err(ProbeResult::without_multicast_gpu()) };
    // A context in this process would lock a rank out of a GPU in exclusive compute mode.
    gpus.retain(|gpu| gpu.is_shareable());
    if gpus.len() < 2 {
        let reason = "fewer than two visible GPUs have multicast and the default compute mode";
        let pci_address = first_gpu.query_pci_address().map_err(make_untested_result)?;
        return Err(query_fabric_state(&pci_address, reason));
    }
    Ok(gpus)
}

/// Sets `CUDA_VISIBLE_DEVICES` to `local_gpu` and `starting_gpus`, or to `local_gpu` and an idle
/// GPU if no other rank is starting. Must be called before `cuInit`.
fn extend_visible_devices(local_gpu: &str, starting_gpus: &[String]) -> Result<(), ProbeResult> {
    let convert_error =
        |error| make_untested_result(format!("this rank sees one GPU, and {error}"));
    let node_gpus = NvmlDevice::list_devices().map_err(convert_error)?;
    let mut gpus = vec![NvmlDevice::from_pci_address(local_gpu).map_err(convert_error)?];
    gpus.extend(starting_gpus.iter().flat_map(|address| NvmlDevice::from_pci_address(address)));
    if gpus.len() == 1 {
        let idle_gpu =
            node_gpus.into_iter().find(|gpu| *gpu != gpus[0] && gpu.is_idle().unwrap_or(false));
        let reason = "this rank sees one GPU, and no other GPU is idle";
        gpus.push(idle_gpu.ok_or_else(|| query_fabric_state(local_gpu, reason))?);
    }
    let uuids: Result<Vec<_>, _> = gpus.iter().map(|gpu| gpu.query_uuid()).collect();
    environment::set_variables(&[(
        "CUDA_VISIBLE_DEVICES",
        Some(&uuids.map_err(convert_error)?.join(",")),
    )]);
    Ok(())
}

/// The fallback when `reason` prevents a bind. NVML can show that the fabric is broken, but never
/// that it works.
fn query_fabric_state(pci_address: &str, reason: &str) -> ProbeResult {
    match NvmlDevice::from_pci_address(pci_address).and_then(NvmlDevice::query_fabric_state) {
        Ok(fabric_state) if fabric_state.is_broken() => ProbeResult::Broken {
            detail: format!("GPU {pci_address} {fabric_state} (NVLS untested by a bind: {reason})"),
            fault: MulticastFault::Fabric,
        },
        Ok(fabric_state) => make_untested_result(format!(
            "{reason}; NVML reports that GPU {pci_address} {fabric_state}"
        )),
        Err(error) => make_untested_result(format!("{reason}; {error}")),
    }
}

fn make_untested_result(reason: impl ToString) -> ProbeResult {
    ProbeResult::Untested(reason.to_string())
}

struct Probe<'a> {
    gpus: &'a [Gpu],
    deadline: Instant,
    /// [`MIN_CALL_TIMEOUT`], or twice the duration of the slowest call that has succeeded.
    call_timeout: &'a Cell<Duration>,
    report_result: &'a dyn Fn(&ProbeResult),
}

impl Probe<'_> {
    /// Contexts cost seconds and hundreds of megabytes, so the first attempt has none. NCCL does
    /// have them, so a failed attempt is repeated with them before the node is reported as broken.
    fn run_probe(&self, scope: &ProbeScope) -> ProbeResult {
        let first_result = self.run_attempt();
        let may_need_contexts = matches!(
            first_result,
            ProbeResult::Broken { fault: MulticastFault::Fabric, .. } | ProbeResult::Untested(_)
        );
        let may_affect_other_jobs =
            || matches!(scope, ProbeScope::Diagnostic) && !self.gpus.iter().all(is_idle);
        if !may_need_contexts || may_affect_other_jobs() {
            return first_result;
        }
        let report_result = &|probe_result: &ProbeResult| match probe_result {
            ProbeResult::Untested(_) => (self.report_result)(&first_result),
            _ => (self.report_result)(probe_result),
        };
        report_result(&first_result);
        let contexts: Result<Vec<_>, _> =
            self.gpus.iter().copied().map(PrimaryContext::retain_for_gpu).collect();
        let run_second_attempt = || Probe { report_result, ..*self }.run_attempt();
        match contexts.and_then(|contexts| contexts[0].run_in_context(run_second_attempt)) {
            Ok(ProbeResult::Untested(_)) | Err(_) => first_result,
            Ok(second_result) => second_result,
        }
    }

    fn run_attempt(&self) -> ProbeResult {
        if self.get_remaining_time() < MIN_CALL_TIMEOUT {
            return make_untested_result("the GPU driver was too slow to start");
        }
        let gpu_count = self.gpus.len();
        let mut multicast =
            match self.run_timed_call("cuMulticastCreate", || Multicast::new(gpu_count)) {
                Ok(multicast) => multicast,
                Err(probe_result) => return probe_result,
            };
        let probe_result = match self.bind_memory(&mut multicast) {
            Ok(()) => ProbeResult::Healthy(gpu_count),
            Err(probe_result) => probe_result,
        };
        // Releasing the multicast object can hang too.
        (self.report_result)(&probe_result);
        probe_result
    }

    fn bind_memory(&self, multicast: &mut Multicast) -> Result<(), ProbeResult> {
        // A bind blocks until every GPU has been added.
        for &gpu in self.gpus {
            self.run_timed_call("cuMulticastAddDevice", || multicast.add_device(gpu))?;
        }
        for &gpu in self.gpus {
            let reason = format!("cuMemCreate on {gpu} did not return");
            (self.report_result)(&make_untested_result(reason));
            let member_id = multicast.allocate_memory(gpu).map_err(make_untested_result)?;
            self.run_timed_call("cuMulticastBindMem", || multicast.bind_memory(member_id))?;
        }
        Ok(())
    }

    /// Makes a multicast call, and retries it while Fabric Manager is not ready.
    fn run_timed_call<T>(
        &self,
        call_name: &str,
        mut call_driver: impl FnMut() -> Result<T, CudaError>,
    ) -> Result<T, ProbeResult> {
        (self.report_result)(&make_untested_result(format!(
            "the GPU driver was slow, and the probe timed out with only {} ms left for {call_name}",
            self.get_remaining_time().as_millis()
        )));
        loop {
            // Otherwise the previous report applies: the one above, or the error being retried.
            if self.get_remaining_time() >= self.call_timeout.get() {
                (self.report_result)(&ProbeResult::Broken {
                    detail: format!("{call_name} hung or crashed"),
                    fault: MulticastFault::Fabric,
                });
            }
            let start_time = Instant::now();
            let error = match call_driver() {
                Ok(value) => {
                    self.call_timeout.set(self.call_timeout.get().max(2 * start_time.elapsed()));
                    return Ok(value);
                }
                Err(error) => error,
            };
            let fault = match error {
                CudaError::Failed { code: CudaError::NOT_READY, .. } => MulticastFault::NotReady,
                CudaError::Failed { code: CudaError::OUT_OF_MEMORY, .. } => MulticastFault::NoSlots,
                CudaError::Failed { code, .. } if code != CudaError::INVALID_CONTEXT => {
                    MulticastFault::Fabric
                }
                _ => return Err(make_untested_result(error)),
            };
            let probe_result = ProbeResult::Broken { detail: error.to_string(), fault };
            if fault != MulticastFault::NotReady || self.get_remaining_time() < MIN_CALL_TIMEOUT {
                return Err(probe_result);
            }
            (self.report_result)(&probe_result);
            thread::sleep(RETRY_DELAY);
        }
    }

    fn get_remaining_time(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }
}

/// Whether NVML shows no job on `gpu`, so that a new context takes no memory from one.
pub fn is_idle(gpu: &Gpu) -> bool {
    let Ok(pci_address) = gpu.query_pci_address() else { return false };
    NvmlDevice::from_pci_address(&pci_address).and_then(NvmlDevice::is_idle).unwrap_or(false)
}
