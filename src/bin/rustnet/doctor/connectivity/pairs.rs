//! Connecting QPs between each pair of ports. An unreachable pair takes seconds to fail, so all are
//! probed concurrently.

use std::collections::{HashMap, VecDeque};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustnet::config::get_settings;
use rustnet::ib::address;
use rustnet::path_selection::PathProbe;
use rustnet::transport::rdma::RdmaConfig;
use rustnet::transport::rdma::qp_set::{ProbeError, QpSet};
use rustnet::wire::address::{PathRecord, mtu_to_bytes};
use rustnet::wire::qp_connect::{ConnectError, ConnectReply, ConnectRequest};
use rustnet_bindings::verbs::IBV_MTU_256;
use rustnet_host::BootstrapChannel;
use serde::{Deserialize, Serialize};

use super::matrix::{PairResult, PairStatus};
use super::traffic::{self, Measurement};
use super::{HostInfo, LocalHost, UsablePort};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What the sending host requests of the receiving host.
#[derive(Serialize, Deserialize)]
enum PairCommand {
    /// Create the QPs of these pairs, and reply to each request in order.
    Connect(Vec<PairRequest>),
    /// Receive the traffic of one pair, and reply with any error.
    Receive { pair_index: usize },
    /// The test has ended with these results.
    Finish(Vec<PairResult>),
}

#[derive(Serialize, Deserialize)]
struct PairRequest {
    pair_index: usize,
    request: ConnectRequest,
}

struct CandidatePath {
    path_record: PathRecord,
    /// Whether `path_record.mtu` was lowered, to distinguish an MTU mismatch from a missing route.
    has_reduced_mtu: bool,
}

/// The sender's state for one pair of ports.
struct PairTest {
    pair_result: PairResult,
    local_port_index: usize,
    /// The paths still to probe: those that the plugin would try, then the first with a reduced
    /// MTU, and then the plugin's link-local fallback.
    candidates: VecDeque<CandidatePath>,
    /// The QPs that passed the probe at the full MTU.
    qp_set: Option<QpSet>,
    /// Whether `pair_result.detail` has the first path's error, which later errors do not replace.
    has_error: bool,
}

/// QPs that wait for the receiver's [`ConnectReply`].
struct PendingProbe<'a> {
    pair_test: &'a mut PairTest,
    qp_set: QpSet,
    path: PathRecord,
}

impl PairTest {
    fn new(local_port_index: usize, local: &UsablePort, remote: &UsablePort) -> Self {
        let (path_records, detail) =
            match address::list_path_records(&local.port_info, &remote.port_info) {
                Ok(path_records) => (path_records, String::new()),
                Err(error) => (Vec::new(), error.to_string()),
            };
        let make_full_mtu_path =
            |path_record| CandidatePath { path_record, has_reduced_mtu: false };
        let mut candidates =
            VecDeque::from_iter(path_records.iter().cloned().map(make_full_mtu_path));
        if let Some(first_record) = path_records.first() {
            let mut path_record = first_record.clone();
            path_record.mtu = IBV_MTU_256;
            candidates.push_back(CandidatePath { path_record, has_reduced_mtu: true });
            if !first_record.is_within_subnet()
                && let Some(link_local) =
                    address::find_link_local_path(&local.port_info, &remote.port_info)
                && !path_records.contains(&link_local)
            {
                candidates.push_back(make_full_mtu_path(link_local));
            }
        }
        let pair_result = PairResult {
            sender_port: local.port_info.name.clone(),
            receiver_port: remote.port_info.name.clone(),
            status: PairStatus::Unreachable,
            round_trip_us: None,
            gbps: None,
            line_rate_gbps: f64::from(local.speed_mbps.min(remote.speed_mbps)) / 1e3,
            detail,
        };
        Self {
            pair_result,
            local_port_index,
            candidates,
            qp_set: None,
            has_error: path_records.is_empty(),
        }
    }

    /// Records the result of the first candidate's probe, and removes that candidate.
    fn record_probe(&mut self, probe_result: Result<QpSet, ProbeError>) {
        let Some(CandidatePath { path_record, has_reduced_mtu }) = self.candidates.pop_front()
        else {
            return;
        };
        match probe_result {
            Ok(_) if has_reduced_mtu => {
                self.candidates.clear();
                self.pair_result.status = PairStatus::Mtu;
            }
            Ok(qp_set) => {
                self.candidates.clear();
                self.pair_result.detail =
                    format!("{path_record}, MTU {}", mtu_to_bytes(path_record.mtu));
                self.qp_set = Some(qp_set);
            }
            Err(error) if !self.has_error => {
                self.has_error = true;
                self.pair_result.detail = format!("{path_record}: {error}");
            }
            Err(_) => {}
        }
    }

    /// Measures the pair if it passed its probe.
    fn run_traffic(&mut self, pair_index: usize, channel: &mut BootstrapChannel) -> Result<()> {
        let Some(qp_set) = self.qp_set.take() else { return Ok(()) };
        channel.send_value(&PairCommand::Receive { pair_index })?;
        let send_result = traffic::send_traffic(qp_set);
        let receiver_error = channel.exchange_value(&None::<String>)?;
        if let (Ok(Measurement { round_trip_us, gbps }), None) = (&send_result, &receiver_error) {
            self.pair_result.round_trip_us = Some(*round_trip_us);
            self.pair_result.gbps = Some(*gbps);
            self.pair_result.status = PairStatus::Ok;
            return Ok(());
        }
        let errors = [
            send_result.err().map(|error| error.to_string()),
            receiver_error.map(|reason| format!("at the receiver, {reason}")),
        ];
        self.pair_result.detail += &format!(": {}", errors.iter().flatten().join("; "));
        self.pair_result.status = PairStatus::Broken;
        Ok(())
    }
}

/// Applies `map_item` to each item on its own thread, since address resolution blocks for a second
/// when it fails.
fn map_parallel<T: Send, U: Send>(items: Vec<T>, map_item: impl Fn(T) -> U + Sync) -> Vec<U> {
    thread::scope(|scope| {
        let threads = items.into_iter().map(|item| scope.spawn(|| map_item(item))).collect_vec();
        threads.into_iter().map(|thread| thread.join().expect("a pair test panicked")).collect()
    })
}

/// Connects the QPs, and waits for the completion of a probe write.
fn probe_path(qp_set: QpSet, reply: &ConnectReply, path: &PathRecord) -> Result<QpSet, ProbeError> {
    let mut probe = PathProbe::start_probe(qp_set, reply, path, PROBE_TIMEOUT)?;
    while !probe.poll(Instant::now())? {
        thread::sleep(PROBE_POLL_INTERVAL);
    }
    Ok(probe.into_qp_set())
}

/// Probes the next candidate path of each pair that has one.
fn probe_next_candidates(
    local: &LocalHost,
    pair_tests: &mut [PairTest],
    channel: &mut BootstrapChannel,
) -> Result<()> {
    let config = RdmaConfig::from_settings(get_settings());
    let (mut probes, mut requests) = (Vec::new(), Vec::new());
    for (pair_index, pair_test) in pair_tests.iter_mut().enumerate() {
        let Some(CandidatePath { path_record, .. }) = pair_test.candidates.front() else {
            continue;
        };
        let path = path_record.clone();
        let rail = (pair_test.local_port_index, path_record.clone());
        match QpSet::create_initiator(
            &local.ports,
            &[rail],
            config.resolve_sender_qos(None),
            config,
        ) {
            Ok((qp_set, request)) => {
                probes.push(PendingProbe { pair_test, qp_set, path });
                requests.push(PairRequest { pair_index, request });
            }
            Err(error) => pair_test.record_probe(Err(error.into())),
        }
    }
    channel.send_value(&PairCommand::Connect(requests))?;
    let replies: Vec<Result<ConnectReply, ConnectError>> = channel.receive_value()?;
    let (reply_count, request_count) = (replies.len(), probes.len());
    ensure!(
        reply_count == request_count,
        "the peer sent {reply_count} replies to {request_count} connect requests"
    );
    map_parallel(probes.into_iter().zip(replies).collect(), |(probe, reply)| {
        probe.pair_test.record_probe(match reply {
            Ok(reply) => probe_path(probe.qp_set, &reply, &probe.path),
            Err(error) => Err(error.into()),
        });
    });
    Ok(())
}

/// Tests each local port against each remote one, while the peer calls [`run_receiver`]. Returns
/// the results in row-major order.
pub fn run_sender(
    local: &LocalHost,
    remote: &HostInfo,
    channel: &mut BootstrapChannel,
) -> Result<Vec<PairResult>> {
    let mut pair_tests = Vec::new();
    for (local_port_index, local_port) in local.host_info.ports.iter().enumerate() {
        for remote_port in &remote.ports {
            pair_tests.push(PairTest::new(local_port_index, local_port, remote_port));
        }
    }
    while pair_tests.iter().any(|pair_test| !pair_test.candidates.is_empty()) {
        probe_next_candidates(local, &mut pair_tests, channel)?;
    }
    // One pair at a time, so that none shares its NICs with another.
    for (pair_index, pair_test) in pair_tests.iter_mut().enumerate() {
        pair_test.run_traffic(pair_index, channel)?;
    }
    let pair_results = pair_tests.into_iter().map(|pair_test| pair_test.pair_result).collect_vec();
    channel.send_value(&PairCommand::Finish(pair_results.clone()))?;
    Ok(pair_results)
}

/// Executes the commands of the peer's [`run_sender`], and returns its results.
pub fn run_receiver(local: &LocalHost, channel: &mut BootstrapChannel) -> Result<Vec<PairResult>> {
    let config = RdmaConfig::from_settings(get_settings());
    let mut qp_sets_by_pair = HashMap::new();
    loop {
        match channel.receive_value()? {
            PairCommand::Connect(requests) => {
                let responders = map_parallel(requests, |PairRequest { pair_index, request }| {
                    (pair_index, QpSet::create_responder(&request, &local.ports, config))
                });
                let mut replies: Vec<Result<ConnectReply, ConnectError>> = Vec::new();
                for (pair_index, responder) in responders {
                    replies.push(responder.map(|(qp_set, reply)| {
                        qp_sets_by_pair.insert(pair_index, qp_set);
                        reply
                    }));
                }
                channel.send_value(&replies)?;
            }
            PairCommand::Receive { pair_index } => {
                let qp_set = qp_sets_by_pair.remove(&pair_index).with_context(|| {
                    format!("the peer selected pair {pair_index}, which is not connected")
                })?;
                let receive_result = traffic::receive_traffic(qp_set);
                channel.exchange_value(&receive_result.as_ref().err().map(ToString::to_string))?;
            }
            PairCommand::Finish(pair_results) => return Ok(pair_results),
        }
    }
}
