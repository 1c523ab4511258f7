//! Chooses the GIDs and P_Keys with which two ports should try to connect.

use itertools::Itertools;

use super::port_error::{PathRecordError, PortMismatch};
use crate::wire::address::{Gid, LinkLayer, PathRecord, Pkey, PortAddress, PortInfo};

const MAX_SELECTED_PATHS: usize = 3;
const MAX_FALLBACK_PATHS: usize = 2;

/// Returns the path records to try between two ports, best first. The list is not empty. Those that
/// the GID and P_Key variables select precede the [fallbacks](PathRecord::is_fallback).
pub fn list_path_records(
    local: &PortInfo,
    remote: &PortInfo,
) -> Result<Vec<PathRecord>, PathRecordError> {
    let make_error = |mismatch| PathRecordError {
        local_port: local.name.clone(),
        remote_port: remote.name.clone(),
        mismatch,
    };
    if local.link_layer != remote.link_layer {
        let (local_link_layer, remote_link_layer) = (local.link_layer, remote.link_layer);
        return Err(make_error(PortMismatch::LinkLayer { local_link_layer, remote_link_layer }));
    }
    let pkey_pairs = itertools::iproduct!(&local.pkeys, &remote.pkeys)
        .filter(|(local, remote)| local.can_communicate_with(**remote))
        .collect_vec();
    if pkey_pairs.is_empty() {
        let (local_pkeys, remote_pkeys) = (local.pkeys.clone(), remote.pkeys.clone());
        return Err(make_error(PortMismatch::Pkey { local_pkeys, remote_pkeys }));
    }
    let gid_pairs =
        [false, true].map(|is_fallback| list_gid_pairs(local, remote, is_fallback)).concat();
    if gid_pairs.is_empty() {
        let (local_gids, remote_gids) = (local.gids.clone(), remote.gids.clone());
        return Err(make_error(PortMismatch::Gid { local_gids, remote_gids }));
    }
    let paths = itertools::iproduct!(gid_pairs, pkey_pairs).map(
        |((local_gid, remote_gid), (local_pkey, remote_pkey))| PathRecord {
            local: make_port_address(local, local_gid, *local_pkey),
            remote: make_port_address(remote, remote_gid, *remote_pkey),
            link_layer: local.link_layer,
            mtu: local.mtu.min(remote.mtu.max(1)),
            is_grh_required: local.is_grh_required || remote.is_grh_required,
        },
    );
    let (fallback_paths, selected_paths): (Vec<_>, Vec<_>) =
        paths.partition(PathRecord::is_fallback);
    let selected_paths = selected_paths.into_iter().take(MAX_SELECTED_PATHS);
    Ok(selected_paths.chain(fallback_paths.into_iter().take(MAX_FALLBACK_PATHS)).collect())
}

/// Returns a path over link-local GIDs, for RoCE ports that share a cable or a switch but whose IP
/// subnets no router joins.
pub fn find_link_local_path(local: &PortInfo, remote: &PortInfo) -> Option<PathRecord> {
    let mut local = local.clone();
    local.gids.retain(|gid| gid.is_link_local());
    list_path_records(&local, remote).ok()?.into_iter().next()
}

fn make_port_address(port: &PortInfo, gid: Gid, pkey: Pkey) -> PortAddress {
    PortAddress { port_name: port.name.clone(), gid, lid: port.lid, pkey }
}

/// Returns (local, remote) GID pairs: from each class, the first pair on one subnet and the first
/// that needs a router. `is_fallback` selects the pairs with a deselected GID, or those with none.
fn list_gid_pairs(local: &PortInfo, remote: &PortInfo, is_fallback: bool) -> Vec<(Gid, Gid)> {
    let pairs = local.gids.iter().copied().cartesian_product(remote.gids.iter().copied());
    let pairs = pairs.filter(|(local, remote)| {
        local.deselecting_setting.or(remote.deselecting_setting).is_some() == is_fallback
    });
    if local.link_layer == LinkLayer::InfiniBand {
        return pairs.collect();
    }
    let get_sort_key =
        |(local, remote): &(Gid, Gid)| (local.class(), !local.shares_subnet(*remote));
    let mut pairs = pairs
        .filter(|(local, remote)| local.class() == remote.class())
        .unique_by(get_sort_key)
        .collect_vec();
    pairs.sort_by_key(get_sort_key);
    // Link-local and RoCE v1 GIDs seldom work where better ones fail; see `find_link_local_path`.
    if let Some(&(best_gid, _)) = pairs.first() {
        pairs.retain(|(gid, _)| {
            gid.is_link_local() == best_gid.is_link_local()
                && gid.roce_version == best_gid.roce_version
        });
    }
    pairs
}
