//! Decides where GPUDirect RDMA is offered and used, by transferring test data.
//!
//! A device attribute or a loaded module is not sufficient: a path can register memory and then
//! fault, or report success and lose the data. A self-test that cannot run is inconclusive, and
//! leaves the decision that NCCL's own transport would make.

mod error;
mod host_consensus;
mod self_test;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

pub use self::error::{GdrError, GdrErrorKind};
use self::host_consensus::{PortFlag, publish_flag};
pub use self::host_consensus::{is_offered, is_withdrawn};
use self::self_test::would_nccl_offer_gdr;
use crate::config::{GdrLevel, Settings};
use crate::ib::port::IbPort;
use crate::sys::cuda::{DeviceAttribute, Gpu};
use crate::sys::get_host_name;
use crate::thread::catch_panic;

/// The limit for a whole self-test, any CUDA call of which can queue behind one of the job's.
const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The last self-test result for each port name and GPU.
type ResultMap = BTreeMap<(String, Gpu), Result<(), GdrError>>;

/// Whether a port may access a GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GdrSupport {
    /// The pair passed the self-test.
    Verified,
    /// The self-test was inconclusive, and NCCL's own IB transport would use the pair.
    Assumed,
    /// The pair must not be used.
    Unusable,
}

/// The settings that [`GdrTester`] uses.
#[derive(Clone, Copy, Default)]
pub struct GdrConfig {
    /// `NCCL_NET_GDR_LEVEL` is `LOC`, so a failed self-test costs nothing and is not a warning.
    is_disabled_by_user: bool,
}

impl GdrConfig {
    /// Copies the relevant values from `settings`.
    pub fn from_settings(settings: &Settings) -> Self {
        Self { is_disabled_by_user: settings.net_gdr_level == Some(GdrLevel::Loc) }
    }
}

/// Runs the self-test for pairs of a port and a GPU, and caches the results.
#[derive(Default)]
pub struct GdrTester {
    config: GdrConfig,
    /// Shared with the self-test's thread, which can outlive its timeout.
    results_by_pair: Arc<Mutex<ResultMap>>,
    /// The thread of a self-test that timed out. Until it exits, another would only queue behind
    /// it.
    timed_out_thread: Mutex<Option<JoinHandle<()>>>,
    gpus_with_tested_spare_ports: Mutex<BTreeSet<Gpu>>,
    /// The kind and the port name of each failure that has been logged.
    logged_failures: Mutex<BTreeSet<(GdrErrorKind, String)>>,
}

impl GdrTester {
    /// Returns a tester with no cached result.
    pub fn new(config: GdrConfig) -> Self {
        Self { config, ..Self::default() }
    }

    /// Tests each of `ports` that NCCL would pair with this thread's GPU, and publishes the results
    /// to the host's other ranks. Does nothing on a thread with no CUDA context.
    pub fn test_ports_and_publish(&self, ports: &[Arc<IbPort>]) {
        for port in ports {
            let Some(gpu) = Gpu::get_current() else { return };
            let is_offered_by_nccl = would_nccl_offer_gdr(port, gpu);
            if is_offered_by_nccl {
                publish_flag(port, PortFlag::OfferedByNccl);
            }
            // NCCL pairs this port with another GPU, so a failure with `gpu` must not withdraw it.
            // If the port is later given memory of `gpu`, `regMr` tests the pair first.
            if gpu.supports_attribute(DeviceAttribute::GpuDirectRdma)
                && !port.hca.topology().is_within_gdr_level(gpu)
            {
                continue;
            }
            match self.evaluate_result(port, gpu, self.run_self_test(port, gpu)) {
                GdrSupport::Verified => publish_flag(port, PortFlag::Usable),
                GdrSupport::Unusable if is_offered_by_nccl => publish_flag(port, PortFlag::Failed),
                GdrSupport::Unusable | GdrSupport::Assumed => {}
            }
        }
    }

    /// Tests each of `ports` that is within `NCCL_NET_GDR_LEVEL` of `gpu`, so that a failover can use
    /// it. Only the first call for a GPU does anything, and it can block for seconds.
    pub fn test_spare_ports(&self, ports: &[Arc<IbPort>], gpu: Gpu) {
        if self.gpus_with_tested_spare_ports.lock().insert(gpu) {
            let nearby_ports =
                ports.iter().filter(|port| port.hca.topology().is_within_gdr_level(gpu));
            nearby_ports.for_each(|port| self.ensure_pair_tested(port, gpu));
        }
    }

    /// Tests the pair if it has no cached result, which can block for up to 10 s.
    pub fn ensure_pair_tested(&self, port: &Arc<IbPort>, gpu: Gpu) {
        let key = (port.to_string(), gpu);
        if !self.results_by_pair.lock().contains_key(&key) {
            let test_result = self.run_self_test(port, gpu);
            self.results_by_pair.lock().entry(key).or_insert(test_result);
        }
    }

    /// Returns whether `port` may access `gpu`. It runs no test, and an untested pair is unusable.
    pub fn get_support(&self, port: &IbPort, gpu: Gpu) -> GdrSupport {
        let cached_result = self.results_by_pair.lock().get(&(port.to_string(), gpu)).cloned();
        cached_result.map_or(GdrSupport::Unusable, |test_result| {
            self.evaluate_result(port, gpu, test_result)
        })
    }

    /// Whether the pair has passed a self-test. It runs none.
    pub fn has_passed(&self, port: &IbPort, gpu: Gpu) -> bool {
        self.results_by_pair.lock().get(&(port.to_string(), gpu)).is_some_and(Result::is_ok)
    }

    fn evaluate_result(
        &self,
        port: &IbPort,
        gpu: Gpu,
        test_result: Result<(), GdrError>,
    ) -> GdrSupport {
        let Err(error) = test_result else { return GdrSupport::Verified };
        let is_assumed = error.kind.is_inconclusive() && would_nccl_offer_gdr(port, gpu);
        let gdr_support = if is_assumed { GdrSupport::Assumed } else { GdrSupport::Unusable };
        self.log_failure(port, &error, gdr_support);
        gdr_support
    }

    /// Tests the pair, unless it has a cached result other than [`GdrErrorKind::Untested`]. Logs no
    /// warning. `gpu` must have a context.
    pub fn run_self_test(&self, port: &Arc<IbPort>, gpu: Gpu) -> Result<(), GdrError> {
        if !gpu.supports_attribute(DeviceAttribute::GpuDirectRdma) {
            let detail =
                format!("{gpu} ({}) does not support it", gpu.query_name().unwrap_or_default());
            return Err(GdrErrorKind::UnsupportedGpu.with_detail(detail));
        }
        let key = (port.to_string(), gpu);
        match self.results_by_pair.lock().get(&key) {
            None | Some(Err(GdrError { kind: GdrErrorKind::Untested, .. })) => {}
            Some(cached_result) => return cached_result.clone(),
        }
        let (port, results_by_pair) = (port.clone(), self.results_by_pair.clone());
        let test_result = self.run_test_with_timeout(gpu, move || {
            let test_result = self_test::test_pair(&port, gpu);
            let error_kind = test_result.as_ref().err().map(|error| error.kind);
            tracing::debug!(%port, %gpu, ?error_kind, "GPUDirect self-test finished");
            // A result that arrives after the timeout is still used for later registrations.
            results_by_pair.lock().insert((port.to_string(), gpu), test_result.clone());
            test_result
        });
        self.results_by_pair.lock().entry(key).or_insert(test_result).clone()
    }

    /// Calls `run_test` on a new thread, so that a CUDA call that blocks does not block NCCL.
    fn run_test_with_timeout(
        &self,
        gpu: Gpu,
        run_test: impl FnOnce() -> Result<(), GdrError> + Send + 'static,
    ) -> Result<(), GdrError> {
        let make_timeout_error = || {
            let detail = format!("the self-test with {gpu} timed out after {SELF_TEST_TIMEOUT:?}");
            GdrErrorKind::Untested.with_detail(detail)
        };
        if self.timed_out_thread.lock().as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Err(make_timeout_error());
        }
        let (result_sender, result_receiver) = mpsc::channel();
        let spawn_result = thread::Builder::new().name("rustnet-gdr".into()).spawn(move || {
            let test_result = catch_panic(|| Ok(run_test()))
                .unwrap_or_else(|panic| Err(GdrErrorKind::Untested.with_detail(panic)));
            _ = result_sender.send(test_result);
        });
        let thread = spawn_result.map_err(|error| {
            GdrErrorKind::Untested
                .with_detail(format!("cannot start the self-test thread: {error}"))
        })?;
        result_receiver.recv_timeout(SELF_TEST_TIMEOUT).unwrap_or_else(|_| {
            *self.timed_out_thread.lock() = Some(thread);
            Err(make_timeout_error())
        })
    }

    /// Logs each kind of failure once for each port. One cause usually affects every port, so only
    /// the first port gets a warning.
    fn log_failure(&self, port: &IbPort, error: &GdrError, gdr_support: GdrSupport) {
        let mut logged_failures = self.logged_failures.lock();
        let is_first_of_kind = !logged_failures.iter().any(|(kind, _)| *kind == error.kind);
        if !logged_failures.insert((error.kind, port.to_string())) {
            return;
        }
        drop(logged_failures);
        let (host_name, remedy) = (get_host_name(), error.kind.get_remedy());
        if gdr_support == GdrSupport::Assumed {
            tracing::info!(
                "GPUDirect on {port} ({host_name}) is not verified, and stays on as with NCCL's own \
                 transport: {error}. {remedy}"
            );
        } else if is_first_of_kind && !self.config.is_disabled_by_user {
            tracing::warn!(
                "no GPUDirect on {port} ({host_name}): {error}. Using RDMA from host memory, which \
                 is slower, there and on any other NIC with this fault. {remedy}"
            );
        } else {
            tracing::info!("{port} uses host memory: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_in_self_test_is_reported_as_a_bug_and_not_as_a_timeout() {
        let tester = GdrTester::default();
        let error = tester.run_test_with_timeout(Gpu::default(), || panic!("index 7")).unwrap_err();
        assert_eq!(error.kind, GdrErrorKind::Untested);
        assert!(error.detail.contains("bug") && error.detail.contains("index 7"));
    }
}
