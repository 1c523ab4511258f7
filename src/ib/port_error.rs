//! Why two ports have no path between them.

use itertools::Itertools;

use crate::wire::address::{Gid, LinkLayer, Pkey};

/// Why no path record joins two ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{local_port} and {remote_port} have no {mismatch}")]
pub struct PathRecordError {
    /// The name of the local port.
    pub local_port: String,
    /// The name of the remote port.
    pub remote_port: String,
    /// The attribute on which they disagree.
    pub mismatch: PortMismatch,
}

/// The attribute on which two ports disagree, with each port's values.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum PortMismatch {
    /// One port is InfiniBand and the other RoCE.
    #[error("link layer in common (local {local_link_layer}, remote {remote_link_layer})")]
    LinkLayer {
        /// The local port's link layer.
        local_link_layer: LinkLayer,
        /// The remote port's link layer.
        remote_link_layer: LinkLayer,
    },
    /// No partition has both ports with at least one as a full member.
    #[error(
        "partition with a full member in common (local {}; remote {})",
        .local_pkeys.iter().join(", "),
        .remote_pkeys.iter().join(", ")
    )]
    Pkey {
        /// The local port's P_Keys.
        local_pkeys: Vec<Pkey>,
        /// The remote port's P_Keys.
        remote_pkeys: Vec<Pkey>,
    },
    /// No two GIDs have the same scope, RoCE version and address family.
    #[error(
        "GID type in common (local {}; remote {})",
        .local_gids.iter().join(", "),
        .remote_gids.iter().join(", ")
    )]
    Gid {
        /// The local port's GIDs.
        local_gids: Vec<Gid>,
        /// The remote port's GIDs.
        remote_gids: Vec<Gid>,
    },
}
