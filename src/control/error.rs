//! The causes of a failed TCP connect to a peer's listener.

use std::io;
use std::net::IpAddr;

use itertools::Itertools;
use thiserror::Error;

use super::address_pair::AddressPair;
use super::retry::FailureKind;
use super::session::RoundFailure;
use crate::netif::list_local_addresses;
use crate::sys::rlimit;
use crate::sys::socket::Socket;
use crate::sys::tcp_state::has_received_segment;
use crate::wire::handshake::HandshakeError;

/// The failure of every attempt in one round.
#[derive(Debug, Error)]
pub struct TcpConnectError {
    /// In order of preference.
    pub(super) attempts: Vec<FailedAttempt>,
    pub(super) preferred_ip: Option<IpAddr>,
}

/// One address pair, and why the connect on it failed.
#[derive(Debug, Error)]
#[error("{address_pair}: {cause}")]
pub struct FailedAttempt {
    pub address_pair: AddressPair,
    pub cause: AttemptError,
}

#[derive(Debug, Error)]
pub enum AttemptError {
    #[error("{0}; the peer process may have ended")]
    Reset(io::Error),
    #[error("{0}; the peer process has ended, or is in another network namespace")]
    ResetOnLoopback(io::Error),
    #[error("{0}, by a firewall")]
    Firewall(io::Error),
    #[error("connection closed by the listener during the handshake")]
    ClosedDuringHandshake,
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
    #[error("{}", rlimit::describe_errno(.0))]
    Local(io::Error),
    #[error("not started, since this process is at its limit of unanswered connects")]
    NotStarted,
    #[error(transparent)]
    Unreachable(io::Error),
}

impl AttemptError {
    /// Classifies `error` from a connect on `address_pair`. `socket` is `None` if it did not start.
    pub fn new(error: io::Error, address_pair: &AddressPair, socket: Option<&Socket>) -> Self {
        const RESOURCE_ERRORS: [i32; 5] =
            [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::ENOBUFS, libc::ENOSPC];
        match error.kind() {
            io::ErrorKind::ConnectionRefused => {
                if socket.and_then(has_received_segment) == Some(false) {
                    Self::Firewall(error)
                } else if address_pair.remote.ip().is_loopback() {
                    Self::ResetOnLoopback(error)
                } else {
                    Self::Reset(error)
                }
            }
            io::ErrorKind::PermissionDenied if socket.is_some() => Self::Firewall(error),
            io::ErrorKind::UnexpectedEof
            | io::ErrorKind::ConnectionReset
            | io::ErrorKind::BrokenPipe => Self::ClosedDuringHandshake,
            _ if error.raw_os_error().is_some_and(|errno| RESOURCE_ERRORS.contains(&errno)) => {
                Self::Local(error)
            }
            // With the local address still there, the ephemeral ports have run out.
            io::ErrorKind::AddrNotAvailable | io::ErrorKind::AddrInUse
                if list_local_addresses().contains_key(&address_pair.local_interface.address()) =>
            {
                Self::Local(error)
            }
            _ => Self::Unreachable(error),
        }
    }
}

impl FailedAttempt {
    /// Classifies the failure.
    pub fn get_kind(&self) -> FailureKind {
        match self.cause {
            // A device-bound listener is also reset when a packet arrives on another interface.
            AttemptError::Reset(_) if self.address_pair.is_peer_device_bound => {
                FailureKind::Unreachable
            }
            AttemptError::Reset(_)
            | AttemptError::ResetOnLoopback(_)
            | AttemptError::Handshake(HandshakeError::WrongPeer) => FailureKind::Refused,
            AttemptError::Handshake(HandshakeError::UnknownSession) => FailureKind::UnknownSession,
            AttemptError::Firewall(_)
            | AttemptError::ClosedDuringHandshake
            | AttemptError::Handshake(HandshakeError::InvalidReply) => FailureKind::Rejected,
            AttemptError::Local(_) => FailureKind::Local,
            AttemptError::NotStarted | AttemptError::Unreachable(_) => FailureKind::Unreachable,
        }
    }
}

impl TcpConnectError {
    /// Returns the most conclusive cause at the preferred address. Another address may belong to
    /// another host as seen from this one, so only the peer's own answer counts there.
    pub(super) fn get_kind(&self) -> FailureKind {
        let relevant_attempts = self.attempts.iter().filter(|attempt| {
            Some(attempt.address_pair.remote.ip()) == self.preferred_ip
                || attempt.get_kind() == FailureKind::UnknownSession
        });
        relevant_attempts.map(FailedAttempt::get_kind).max().unwrap_or(FailureKind::Unreachable)
    }

    /// Returns what a session needs to know. It omits each refusal for which `is_from_peer_host` is
    /// false.
    pub(super) fn summarize_attempts(
        &self,
        is_from_peer_host: impl Fn(&AddressPair) -> bool,
    ) -> RoundFailure {
        let refusals = self.attempts.iter().filter(|attempt| {
            attempt.get_kind() == FailureKind::Refused && is_from_peer_host(&attempt.address_pair)
        });
        RoundFailure {
            kind: self.get_kind(),
            refused_ips: refusals.map(|attempt| attempt.address_pair.remote.ip()).collect(),
            is_local_link_down: false,
            description: self.to_string(),
        }
    }
}

impl std::fmt::Display for TcpConnectError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.attempts.is_empty() {
            return f.write_str("no address of the peer can be used");
        }
        write!(f, "{}", self.attempts.iter().format("; "))
    }
}
