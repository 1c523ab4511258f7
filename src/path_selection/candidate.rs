//! Ranks the RDMA paths between two hosts, in the order in which they are probed.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use rustnet_bindings::verbs::IBV_MTU_1024;

use crate::connection::initiator::PathPriority;
use crate::ib::address;
use crate::ib::port_error::PathRecordError;
use crate::transport::MAX_RAILS;
use crate::wire::address::{LinkLayer, PathRecord, PortInfo};
use crate::wire::message::PathInfoReply;

/// How many single-rail alternates are tried before the primary ports are tried again with a lower
/// MTU or with other addresses.
const ALTERNATES_BEFORE_VARIANTS: usize = 3;

/// An RDMA path that can be probed.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// From 1 to [`MAX_RAILS`] rails.
    pub rails: Vec<CandidateRail>,
    /// How the path compares with what NCCL chose.
    pub priority: PathPriority,
}

/// One pair of ports of a [`Candidate`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CandidateRail {
    /// The index of the local port.
    pub port_index: usize,
    /// The addresses of both ends, and the MTU.
    pub path: PathRecord,
}

/// Why a pair of ports that NCCL chose has no candidate.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum CandidateError {
    /// The peer's primary ports include one that is not in its port list.
    #[error("the peer's primary port index {index} is out of range")]
    UnknownRemotePort {
        /// The peer's index.
        index: usize,
    },
    /// One of the ports is down, or could not be queried.
    #[error("{reason}")]
    PortUnusable {
        /// The port's entry in the port list. Only for display.
        reason: String,
    },
    /// The ports have no compatible addresses.
    #[error(transparent)]
    NoRoute(#[from] PathRecordError),
}

/// The result of [`rank_candidates`].
pub struct RankedCandidates {
    /// Best first.
    pub candidates: Vec<Candidate>,
    /// Why pairs of ports that NCCL chose are missing.
    pub errors: Vec<CandidateError>,
}

/// Returns the candidates over the ports that NCCL chose. With `includes_alternates`, which
/// examines every pair of ports, all other candidates follow them.
///
/// `local_primary_indexes` has indexes into `local_ports`, and `local_distances` is as
/// [`PathInfoReply::port_distances`]. `path_info` is the peer's, and is not trusted.
pub fn rank_candidates(
    local_ports: &[Result<Arc<PortInfo>, String>],
    local_primary_indexes: &[usize],
    local_distances: &[u8],
    path_info: &PathInfoReply,
    includes_alternates: bool,
) -> RankedCandidates {
    let ports = PortTables {
        local_ports,
        local_primary_indexes,
        local_distances,
        remote_ports: &path_info.ports,
        remote_distances: &path_info.port_distances,
        remote_primary_indexes: path_info
            .primary_ports
            .iter()
            .map(|index| usize::from(*index))
            .collect(),
    };
    let (primary_rails, errors): (Vec<_>, Vec<_>) = ports.list_primary_rails().partition_result();
    let priority =
        if errors.is_empty() { PathPriority::Primary } else { PathPriority::AlternateNic };
    let errors = errors.into_iter().unique().collect();
    let mut candidates = combine_rails(&primary_rails, false, priority);
    if !includes_alternates {
        return RankedCandidates { candidates, errors };
    }

    let mut variant_candidates = Vec::from_iter(candidates.first().cloned().map(lower_roce_mtu));
    variant_candidates.extend(combine_rails(&primary_rails, true, priority));
    variant_candidates
        .extend(primary_rails.first().and_then(|rails| ports.find_link_local_candidate(&rails[0])));

    let mut alternate_candidates = ports.rank_single_rails();
    let selected_count =
        alternate_candidates.iter().take_while(|candidate| !candidate.is_fallback()).count();
    let variants_index = selected_count.min(ALTERNATES_BEFORE_VARIANTS);
    alternate_candidates.splice(variants_index..variants_index, variant_candidates);

    candidates.extend(alternate_candidates);
    let candidates = candidates.into_iter().unique_by(|candidate| candidate.rails.clone());
    RankedCandidates { candidates: candidates.collect(), errors }
}

/// The ports of both hosts, and the indexes of those that NCCL chose.
struct PortTables<'a> {
    local_ports: &'a [Result<Arc<PortInfo>, String>],
    local_primary_indexes: &'a [usize],
    local_distances: &'a [u8],
    remote_ports: &'a [Result<PortInfo, String>],
    remote_distances: &'a [u8],
    remote_primary_indexes: Vec<usize>,
}

/// The sort key of a single-rail alternate. An earlier field outweighs all later ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RailCost {
    has_fallback_address: bool,
    is_spare_at_both_ends: bool,
    needs_router: bool,
    /// This outweighs `changes_local_port`, since it can force the receiver to stage GPU buffers.
    changes_remote_port: bool,
    remote_distance: u8,
    crosses_rails: bool,
    changes_local_port: bool,
    local_distance: u8,
}

impl PortTables<'_> {
    /// Returns a rail for each usable pair of addresses of two ports, best first, and at least one.
    fn list_rails(
        &self,
        local_index: usize,
        remote_index: usize,
    ) -> Result<Vec<CandidateRail>, CandidateError> {
        let make_error = |reason: &String| CandidateError::PortUnusable { reason: reason.clone() };
        let Some(remote_port) = self.remote_ports.get(remote_index) else {
            return Err(CandidateError::UnknownRemotePort { index: remote_index });
        };
        let paths = address::list_path_records(
            self.local_ports[local_index].as_ref().map_err(make_error)?,
            remote_port.as_ref().map_err(make_error)?,
        )?;
        Ok(paths.into_iter().map(|path| CandidateRail { port_index: local_index, path }).collect())
    }

    /// Calls [`Self::list_rails`] for each pair of primary ports. The two ends may have fused
    /// different numbers of ports, and every port gets a rail.
    fn list_primary_rails(
        &self,
    ) -> impl Iterator<Item = Result<Vec<CandidateRail>, CandidateError>> {
        let rail_count =
            self.local_primary_indexes.len().max(self.remote_primary_indexes.len()).min(MAX_RAILS);
        let pairs = self
            .local_primary_indexes
            .iter()
            .cycle()
            .zip(self.remote_primary_indexes.iter().cycle());
        pairs
            .take(rail_count)
            .map(|(local_index, remote_index)| self.list_rails(*local_index, *remote_index))
    }

    /// Returns, for every pair of ports, a candidate with its best selected addresses and one with
    /// its best fallback addresses, in order of [`RailCost`].
    fn rank_single_rails(&self) -> Vec<Candidate> {
        let local_ordinals = list_ordinals(self.local_ports);
        let remote_ordinals = list_ordinals(self.remote_ports);
        let primary_link_layers = [
            find_link_layer(self.local_ports, self.local_primary_indexes),
            find_link_layer(self.remote_ports, &self.remote_primary_indexes),
        ];
        let mut costed_rails = Vec::new();
        let pairs = (0..self.local_ports.len()).cartesian_product(0..self.remote_ports.len());
        for (local_index, remote_index) in pairs {
            let mut rails = self.list_rails(local_index, remote_index).unwrap_or_default();
            rails.sort_by_key(|rail| !rail.path.is_within_subnet());
            for rail in rails.into_iter().unique_by(|rail| rail.path.is_fallback()) {
                let cost = RailCost {
                    has_fallback_address: rail.path.is_fallback(),
                    is_spare_at_both_ends: primary_link_layers
                        .iter()
                        .all(|layer| layer.is_some_and(|layer| layer != rail.path.link_layer)),
                    needs_router: !rail.path.is_within_subnet(),
                    changes_remote_port: !self.remote_primary_indexes.contains(&remote_index),
                    remote_distance: get_distance(self.remote_distances, remote_index),
                    local_distance: get_distance(self.local_distances, local_index),
                    crosses_rails: local_ordinals[local_index] != remote_ordinals[remote_index],
                    changes_local_port: !self.local_primary_indexes.contains(&local_index),
                };
                costed_rails.push((cost, rail));
            }
        }
        costed_rails.sort_by_key(|(cost, _)| *cost);
        costed_rails.into_iter().map(|(_, rail)| Candidate::from_alternate_rail(rail)).collect()
    }

    /// If `rail` needs a router, returns a candidate over the link-local addresses of its ports.
    fn find_link_local_candidate(&self, rail: &CandidateRail) -> Option<Candidate> {
        if rail.path.is_within_subnet() {
            return None;
        }
        let local_port = self.local_ports[rail.port_index].as_ref().ok()?;
        let mut remote_ports = self.remote_ports.iter().flatten();
        let remote_port = remote_ports.find(|port| port.name == rail.path.remote.port_name)?;
        let path = address::find_link_local_path(local_port, remote_port)?;
        Some(Candidate::from_alternate_rail(CandidateRail { port_index: rail.port_index, path }))
    }
}

fn get_distance(distances: &[u8], port_index: usize) -> u8 {
    distances.get(port_index).copied().unwrap_or(u8::MAX)
}

/// Builds multi-rail candidates: the nth has the nth address pair of each list in `primary_rails`,
/// or the first where a list is shorter. A list is restricted to the pairs that match
/// `is_fallback`, if it has any.
fn combine_rails(
    primary_rails: &[Vec<CandidateRail>],
    is_fallback: bool,
    priority: PathPriority,
) -> Vec<Candidate> {
    let mut rail_lists = primary_rails.to_vec();
    for rails in &mut rail_lists {
        let is_match = |rail: &CandidateRail| rail.path.is_fallback() == is_fallback;
        if rails.iter().any(is_match) {
            rails.retain(is_match);
        }
    }
    let make_candidate = |index| {
        let rails = rail_lists.iter().map(|rails| rails.get(index).unwrap_or(&rails[0]));
        Candidate { rails: rails.cloned().collect(), priority }
    };
    (0..rail_lists.iter().map(Vec::len).max().unwrap_or(0)).map(make_candidate).collect()
}

/// Limits RoCE rails to 1024-byte packets. A switch whose MTU is below the ports' drops every full
/// packet.
fn lower_roce_mtu(mut candidate: Candidate) -> Candidate {
    for CandidateRail { path, .. } in &mut candidate.rails {
        if path.link_layer == LinkLayer::Roce {
            path.mtu = path.mtu.min(IBV_MTU_1024);
        }
    }
    Candidate { priority: PathPriority::AlternateNic, ..candidate }
}

/// Returns the link layer of the first usable port in `primary_indexes`, or else in `ports`.
fn find_link_layer<P: Borrow<PortInfo>>(
    ports: &[Result<P, String>],
    primary_indexes: &[usize],
) -> Option<LinkLayer> {
    let primary_ports = primary_indexes.iter().filter_map(|index| ports.get(*index));
    primary_ports.chain(ports).flatten().map(|port| port.borrow().link_layer).next()
}

/// Returns each port's index among those of its link layer, which identifies its rail on a host
/// that has both layers. A port that is down is counted with the link layer of the one before it.
fn list_ordinals<P: Borrow<PortInfo>>(ports: &[Result<P, String>]) -> Vec<usize> {
    let mut link_layer = find_link_layer(ports, &[]);
    let (mut roce_count, mut infiniband_count) = (0, 0);
    let mut ordinals = Vec::new();
    for port in ports {
        if let Ok(port) = port {
            link_layer = Some(port.borrow().link_layer);
        }
        let is_roce = link_layer == Some(LinkLayer::Roce);
        let port_count = if is_roce { &mut roce_count } else { &mut infiniband_count };
        ordinals.push(*port_count);
        *port_count += 1;
    }
    ordinals
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.rails.iter().map(|rail| &rail.path).format(" and "))
    }
}

impl Candidate {
    fn from_alternate_rail(rail: CandidateRail) -> Self {
        Self { rails: vec![rail], priority: PathPriority::AlternateNic }
    }

    /// Whether any rail uses an address that the GID and partition variables do not select.
    pub fn is_fallback(&self) -> bool {
        self.rails.iter().any(|rail| rail.path.is_fallback())
    }

    /// Whether both use exactly the same ports, by whatever addresses.
    pub fn has_same_ports(&self, other: &Self) -> bool {
        fn get_ports(rail: &CandidateRail) -> (usize, &str) {
            (rail.port_index, &rail.path.remote.port_name)
        }
        self.rails.iter().map(get_ports).eq(other.rails.iter().map(get_ports))
    }

    /// Whether the two have no port in common, on either host.
    pub fn is_disjoint(&self, other: &Self) -> bool {
        self.rails.iter().cartesian_product(&other.rails).all(|(rail, other_rail)| {
            rail.port_index != other_rail.port_index
                && rail.path.remote.port_name != other_rail.path.remote.port_name
        })
    }
}
