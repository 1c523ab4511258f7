//! Selects a port for staging and opens its loopback QP, on a thread that holds no comm's lock.

use std::sync::Arc;

use super::access::NicAccessPolicy;
use super::background::{STAGING_THREAD, TaskHandle};
use crate::error::Result;
use crate::ib::loopback::LoopbackQp;
use crate::ib::port::IbPort;
use crate::sys::cuda::Gpu;

/// A loopback QP, and the async event count of its HCA from before it was opened.
pub struct OpenLoopback {
    pub qp: LoopbackQp,
    pub event_count: u32,
}

impl OpenLoopback {
    /// Opens a QP on `port`, which blocks.
    pub fn new(port: &Arc<IbPort>) -> Result<Self> {
        let event_count = port.hca.event_count();
        Ok(Self { qp: LoopbackQp::open_on_port(port)?, event_count })
    }

    /// Whether the HCA has had another async event, after which the QP may never complete a WR.
    pub fn is_stale(&self) -> bool {
        self.event_count != self.qp.port().hca.event_count()
    }
}

/// A search in progress, or `None` on a host with no port. Dropping it cancels the search.
pub struct LoopbackSearch(Option<TaskHandle<Option<OpenLoopback>>>);

impl LoopbackSearch {
    /// Starts to search the ports that `policy` allows for `gpu`, other than `excluded_ports`.
    pub fn start_search(
        gpu: Gpu,
        policy: &Arc<NicAccessPolicy>,
        excluded_ports: &[Arc<IbPort>],
    ) -> Self {
        Self((!policy.all_ports.is_empty()).then(|| {
            let (policy, excluded_ports) = (Arc::clone(policy), excluded_ports.to_vec());
            STAGING_THREAD.start_task(move || Ok(open_first_loopback(gpu, &policy, excluded_ports)))
        }))
    }

    /// Returns `None` until the search has finished, and then its QP, if any port has one.
    pub fn poll_result(&self) -> Option<Option<OpenLoopback>> {
        let Some(task) = &self.0 else { return Some(None) };
        Some(task.poll_output()?.unwrap_or_else(|panic_error| {
            panic_error.log_error_once();
            None
        }))
    }
}

fn open_first_loopback(
    gpu: Gpu,
    policy: &NicAccessPolicy,
    mut excluded_ports: Vec<Arc<IbPort>>,
) -> Option<OpenLoopback> {
    loop {
        let is_allowed = |port: &Arc<IbPort>| {
            !excluded_ports.iter().any(|excluded_port| Arc::ptr_eq(excluded_port, port))
        };
        let port = policy.find_staging_port(gpu, is_allowed)?;
        match OpenLoopback::new(&port) {
            Ok(loopback) => return Some(loopback),
            Err(error) => tracing::info!("{error}"),
        }
        excluded_ports.push(port);
    }
}
