//! What each end of a connection reports about its process in the handshake.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::text::serialize_optional_text;

/// The identity, capabilities and settings of one end of a connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PeerInfo {
    /// The host name, for messages.
    pub host: String,
    /// Why this end has no usable RDMA port, if it has none.
    #[serde(serialize_with = "serialize_optional_text")]
    pub no_rdma_reason: Option<String>,
    /// Whether `NCCL_RUSTNET_REQUIRE_RDMA` is set.
    pub requires_rdma: bool,
    /// Whether NCCL encrypts its own sockets, which a TCP path would bypass.
    pub encrypts_sockets: bool,
    /// Whether this end has RDMA hardware, in which case a TCP path is logged as a warning.
    pub expects_rdma: bool,
    /// The name and value of each set NCCL variable on which ranks must agree.
    pub settings: Vec<(String, i64)>,
    /// The tuner profile, on which ranks must agree.
    pub profile: ProfileId,
    /// Identifies the process in the peer's statistics.
    pub process: Box<ProcessIdentity>,
}

impl PeerInfo {
    /// Returns why this end allows no payload over TCP, or `None` if it allows it.
    pub fn get_tcp_prohibition(&self) -> Option<String> {
        let host_name = &self.host;
        if self.requires_rdma {
            return Some(format!("NCCL_RUSTNET_REQUIRE_RDMA on {host_name} forbids TCP"));
        }
        self.encrypts_sockets.then(|| {
            format!(
                "ncclSetEncryption on {host_name} forbids TCP, which rustnet does not encrypt. \
                 Restore RDMA, or set NCCL_NET=Socket on every rank to use NCCL's encrypted \
                 transport"
            )
        })
    }
}

/// Identifies a process to its peers. The statistics have a type of their own, so that a change to
/// their JSON does not change the wire format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessIdentity {
    /// A random id, since containers make `host` and `pid` ambiguous.
    pub id: String,
    /// The host name.
    pub host: String,
    /// The process id in its own PID namespace.
    pub pid: u32,
    /// The global rank, if the launcher's environment gives one.
    pub rank: Option<u32>,
    /// Its ranks in the communicators that the profiler records.
    pub memberships: Vec<Membership>,
}

/// A process's rank in one communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// NCCL's `commHash`, in hexadecimal.
    pub communicator_id: String,
    /// The rank.
    pub rank: u32,
}

/// Identifies the tuner profile that a rank has loaded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum ProfileId {
    /// The rank has no profile.
    #[default]
    None,
    /// The rank has loaded the profile with this digest.
    Profile(Digest),
    /// The profile failed to load. The reason is only for display.
    Unusable(String),
}

impl fmt::Display for ProfileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => write!(f, "no tuner profile"),
            Self::Profile(digest) => write!(f, "tuner profile {digest}"),
            Self::Unusable(reason) => write!(f, "no usable tuner profile ({reason})"),
        }
    }
}

/// The hash of a tuner profile's rows. `Display` gives 16 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(pub u64);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
