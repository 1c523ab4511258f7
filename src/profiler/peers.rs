//! The processes at the other end of this one's sessions, and the exchange of reports with them.
//!
//! The reactor calls in here with its lock held, so nothing here calls the control plane while it
//! holds the directory's lock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use itertools::Itertools;
use parking_lot::{Condvar, Mutex};

use super::report::Liveness;
use crate::control::session::ChannelStatus;
use crate::control::{ControlPlane, PeerMessage, SessionKey};
use crate::stats::communicator::{CommunicatorState, SharedCommunicator};
use crate::stats::snapshot::ProcessInfo;
use crate::wire::peer_info::{Membership, ProcessIdentity};

/// Further messages are dropped until the monitor has read these.
const MAX_INBOX_LEN: usize = 512;
/// A peer has one session in each direction, and the keys of those that have ended are dropped.
const MAX_SESSIONS_PER_PEER: usize = 8;
/// The ranks of a peer that are remembered. The oldest is dropped first.
const MAX_MEMBERSHIPS_PER_PEER: usize = 256;

/// A process that has a rank of a profiled communicator.
#[derive(Clone)]
pub struct Peer {
    /// The process.
    pub process: ProcessInfo,
    /// Its ranks, as of each connection's handshake.
    memberships: VecDeque<Membership>,
    /// Newest first.
    session_keys: VecDeque<SessionKey>,
}

/// The peers by process id, and the reports that they have sent.
#[derive(Default)]
pub struct PeerDirectory {
    control: OnceLock<Arc<ControlPlane>>,
    peers: Mutex<BTreeMap<String, Peer>>,
    inbox: Mutex<Vec<(SessionKey, String)>>,
    inbox_condvar: Condvar,
}

impl Peer {
    /// Returns its rank in the communicator `communicator_id`.
    pub fn find_rank(&self, communicator_id: &str) -> Option<u32> {
        self.memberships
            .iter()
            .find(|membership| membership.communicator_id == communicator_id)
            .map(|membership| membership.rank)
    }
}

impl PeerDirectory {
    /// Starts to observe the sessions of `control`.
    pub fn attach_control_plane(&'static self, control: &Arc<ControlPlane>) {
        if self.control.set(control.clone()).is_ok() {
            control.set_peer_observer(Box::new(|session_key, message| match message {
                PeerMessage::Identity(identity) => self.add_peer(session_key, identity),
                PeerMessage::StallReport(text) => self.queue_message(session_key, text),
            }));
        }
    }

    fn add_peer(&self, session_key: SessionKey, identity: &ProcessIdentity) {
        let ProcessIdentity { id, host, pid, rank, memberships } = identity.clone();
        if memberships.is_empty() {
            return;
        }
        let mut peers = self.peers.lock();
        let peer = peers.entry(id.clone()).or_insert_with(|| Peer {
            process: ProcessInfo { id, host, pid, rank },
            memberships: VecDeque::new(),
            session_keys: VecDeque::new(),
        });
        for membership in memberships.into_iter().take(MAX_MEMBERSHIPS_PER_PEER) {
            if !peer.memberships.contains(&membership) {
                peer.memberships.push_front(membership);
            }
        }
        peer.memberships.truncate(MAX_MEMBERSHIPS_PER_PEER);
        if !peer.session_keys.contains(&session_key) {
            peer.session_keys.push_front(session_key);
            peer.session_keys.truncate(MAX_SESSIONS_PER_PEER);
        }
    }

    fn queue_message(&self, session_key: SessionKey, text: String) {
        let mut inbox = self.inbox.lock();
        if inbox.len() < MAX_INBOX_LEN {
            inbox.push((session_key, text));
            self.inbox_condvar.notify_one();
        }
    }

    /// Returns the messages that have arrived, and waits up to `timeout` if there is none.
    pub fn wait_for_messages(&self, timeout: Duration) -> Vec<(SessionKey, String)> {
        let mut inbox = self.inbox.lock();
        self.inbox_condvar.wait_while_for(&mut inbox, |inbox| inbox.is_empty(), timeout);
        std::mem::take(&mut *inbox)
    }

    /// Returns a copy of every peer.
    pub fn list_peers(&self) -> Vec<Peer> {
        self.peers.lock().values().cloned().collect()
    }

    /// Forgets the peers that have no session and no rank in the communicators of `memberships`.
    pub fn remove_former_peers(&self, memberships: &[Membership]) {
        for peer in self.list_peers() {
            let is_member = memberships
                .iter()
                .any(|membership| peer.find_rank(&membership.communicator_id).is_some());
            if !is_member && self.list_sessions(&peer).is_empty() {
                self.peers.lock().remove(&peer.process.id);
            }
        }
    }

    /// Returns the open communicators of `states` in which the process `peer_id` has a rank too.
    pub fn list_shared_communicators(
        &self,
        peer_id: &str,
        states: &[CommunicatorState],
    ) -> Vec<SharedCommunicator> {
        let peers = self.peers.lock();
        let build_entry = |state: &CommunicatorState| {
            let peer_rank = peers.get(peer_id)?.find_rank(&state.id)?;
            Some(SharedCommunicator { id: state.id.clone(), rank: state.rank, peer_rank })
        };
        states.iter().filter(|state| !state.is_closed).filter_map(build_entry).collect()
    }

    fn list_sessions(&self, peer: &Peer) -> Vec<(SessionKey, ChannelStatus)> {
        let get_status = |&key| Some((key, self.control.get()?.get_session_status(key)?));
        peer.session_keys.iter().filter_map(get_status).collect_vec()
    }

    /// Returns what the sessions show of a peer that has not answered a request. A session that has
    /// ended shows nothing, since one also ends with its last connection.
    pub fn infer_liveness(&self, peer: &Peer) -> Option<Liveness> {
        let statuses = self.list_sessions(peer).into_iter().map(|(_, status)| status).collect_vec();
        if statuses.iter().any(ChannelStatus::has_peer_ended) {
            Some(Liveness::Dead)
        } else if statuses.iter().any(|status| matches!(status, ChannelStatus::Down(_))) {
            Some(Liveness::Unreachable)
        } else {
            (!statuses.is_empty()).then_some(Liveness::Unresponsive)
        }
    }

    /// Sends `text` on the session `key`. Returns whether it was queued.
    pub fn send_on_session(&self, key: SessionKey, text: &str) -> bool {
        self.control.get().is_some_and(|control| control.send_stall_report(key, text))
    }

    /// Sends `text` on the newest session with `peer` that takes it. Returns whether one did.
    pub fn send_to_peer(&self, peer: &Peer, text: &str) -> bool {
        peer.session_keys.iter().any(|&key| self.send_on_session(key, text))
    }
}
