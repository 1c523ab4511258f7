//! Finds a GID over which a port reaches itself, with an RDMA write within host memory.
//!
//! Loopback is routed like any other traffic. It fails on healthy ports: over RoCE v2 in a VRF
//! on kernels that lack commit c31e4038c97f, and for a limited member of an InfiniBand partition.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{iter, thread};

use itertools::Itertools;

use super::{LoopbackQp, make_path_record, query_port_info};
use crate::error::{Error, IoContext, Result, bail, error};
use crate::ib::port::{IbPort, LoopbackSupport};
use crate::sys::buffer::AnonymousMapping;
use crate::sys::verbs::AccessFlags;
use crate::wire::address::{Gid, LinkLayer};

/// The delay before the next GID is probed in parallel with the earlier ones.
const STAGGER_DELAY: Duration = Duration::from_millis(200);
/// Starts after the last GID's `STAGGER_DELAY`.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_micros(50);
const PROBE_BYTES: usize = 64;

/// The probe writes of one port, each on its own QP.
#[derive(Default)]
struct ProbeSet {
    in_flight_probes: Vec<Probe>,
    first_error: Option<Error>,
}

struct Probe {
    qp: LoopbackQp,
    /// The result if this QP's write completes.
    loopback_support: LoopbackSupport,
}

/// Probes `port`, and records the result for [`LoopbackQp::open_on_port`]. An error means that the
/// probe could not be set up, and says nothing about the port.
pub fn probe_loopback(port: &Arc<IbPort>) -> Result<LoopbackSupport> {
    let outage_count = port.hca.read_outage_count(port.port_num);
    let loopback_support = find_working_gid(port)?;
    // An outage during the probe invalidates the result, even if the port is active again.
    if port.hca.read_outage_count(port.port_num) != outage_count {
        bail!(System, "{port} went down during its loopback probe");
    }
    query_port_info(port)?;
    *port.loopback_support.lock() = loopback_support.clone();
    Ok(loopback_support)
}

fn find_working_gid(port: &Arc<IbPort>) -> Result<LoopbackSupport> {
    let port_info = query_port_info(port)?;
    let mapping =
        AnonymousMapping::new(2 * PROBE_BYTES).context("map memory for a loopback probe")?;
    let access_flags = AccessFlags::REMOTE_WRITE | AccessFlags::REMOTE_READ;
    let mr = port.hca.register_pages(&mapping, access_flags)?;
    let source = mr.make_sge(mapping.range().get_subrange(0, PROBE_BYTES));
    let destination =
        mr.make_remote_address(mapping.range().get_subrange(PROBE_BYTES, PROBE_BYTES));

    // Declared after the memory, so that the QPs are destroyed first.
    let mut probes = ProbeSet::default();
    let other_gids = iter::once_with(|| list_other_gids(port, port_info.gids.first())).flatten();
    for gid in iter::once(None).chain(other_gids.map(Some)) {
        let path = make_path_record(&port_info, gid)?;
        let mut qp = LoopbackQp::create_qp(port, &path)?;
        match qp.connect_qp(&path).and_then(|()| qp.post_write(source, destination)) {
            Ok(_) => {
                let loopback_support =
                    gid.map_or(LoopbackSupport::PreferredGid, LoopbackSupport::OtherGid);
                probes.in_flight_probes.push(Probe { qp, loopback_support });
            }
            Err(error) => _ = probes.first_error.get_or_insert(error),
        }
        if let Some(loopback_support) = probes.wait_for_completion(STAGGER_DELAY) {
            return Ok(loopback_support);
        }
    }
    if let Some(loopback_support) = probes.wait_for_completion(PROBE_TIMEOUT) {
        return Ok(loopback_support);
    }
    Ok(LoopbackSupport::Unsupported(probes.first_error.unwrap_or_else(|| {
        error!(System, "loopback RDMA write on {port} timed out after {PROBE_TIMEOUT:?}")
    })))
}

/// Returns one GID of each class except that of `preferred_gid`. Link-local RoCE v1 is first,
/// since it bypasses the IP stack. The packets stay in the HCA, so the GID variables do not apply.
fn list_other_gids(port: &IbPort, preferred_gid: Option<&Gid>) -> Vec<Gid> {
    if port.link_layer != LinkLayer::Roce {
        return Vec::new();
    }
    let mut gids = port.query_gids();
    gids.retain(|gid| {
        preferred_gid.is_none_or(|preferred_gid| preferred_gid.class() != gid.class())
    });
    gids.sort_by_key(|gid| Reverse(gid.class()));
    gids.into_iter().unique_by(|gid| gid.class()).collect()
}

impl ProbeSet {
    /// Polls until one write has completed, all have failed, or `timeout` has elapsed.
    fn wait_for_completion(&mut self, timeout: Duration) -> Option<LoopbackSupport> {
        let deadline = Instant::now() + timeout;
        loop {
            let is_expired = Instant::now() > deadline;
            let loopback_support = self.poll();
            if loopback_support.is_some() || is_expired || self.in_flight_probes.is_empty() {
                return loopback_support;
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Removes the probes that have failed, and returns the result of the first that has completed.
    fn poll(&mut self) -> Option<LoopbackSupport> {
        let mut loopback_support = None;
        self.in_flight_probes.retain_mut(|probe| match probe.qp.poll_completed() {
            Ok(completed_count) => {
                if completed_count > 0 {
                    loopback_support.get_or_insert_with(|| probe.loopback_support.clone());
                }
                true
            }
            Err(error) => {
                self.first_error.get_or_insert(error);
                false
            }
        });
        loopback_support
    }
}
