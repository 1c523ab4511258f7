//! Lets the profiler learn who is at the other end of each session, and exchange messages with
//! those processes outside any connection.

use std::time::Instant;

use super::{Key, Reactor};
use crate::control::retry::RoundPriority;
use crate::control::session::{ChannelStatus, REPLAY_BASE_BYTES};
use crate::wire::message::ControlMessage;
use crate::wire::peer_info::ProcessIdentity;

/// Identifies a session. A key is never reused.
pub type SessionKey = Key;
/// It is called on the reactor thread, with the reactor locked.
pub type PeerObserver = Box<dyn Fn(SessionKey, PeerMessage<'_>) + Send>;

/// No connection has this id.
const NO_CONNECTION_ID: u64 = 0;

/// The most bytes of reports that are queued on a session until its replay buffer is empty again.
const MAX_UNACKED_REPORT_BYTES: usize = REPLAY_BASE_BYTES / 8;

/// What a [`PeerObserver`] is told.
pub enum PeerMessage<'a> {
    /// The peer has introduced itself in a connection's handshake.
    Identity(&'a ProcessIdentity),
    /// The content of a [`ControlMessage::StallReport`].
    StallReport(String),
}

impl Reactor {
    /// Passes each later identity and stall report to `observer`.
    pub fn set_peer_observer(&mut self, observer: PeerObserver) {
        self.peer_observer = Some(observer);
    }

    /// Shows `message` to the observer. Returns it, unless it was for the observer alone.
    pub(super) fn notify_observer(
        &self,
        key: Key,
        message: ControlMessage,
    ) -> Option<ControlMessage> {
        let call_observer = |peer_message: PeerMessage<'_>| {
            self.peer_observer.as_ref().map(|observer| observer(key, peer_message))
        };
        match message {
            ControlMessage::StallReport(text) => {
                return call_observer(PeerMessage::StallReport(text)).and(None);
            }
            ControlMessage::Hello(ref peer_info) => {
                call_observer(PeerMessage::Identity(&peer_info.process))
            }
            ControlMessage::PathInfoReply(ref reply) => {
                call_observer(PeerMessage::Identity(&reply.peer_info.process))
            }
            _ => None,
        };
        Some(message)
    }

    /// Returns the status of session `key`, or `None` if it has ended or has no connection.
    pub fn get_session_status(&self, key: SessionKey) -> Option<ChannelStatus> {
        let driver = self.sessions.get(&key).filter(|driver| !driver.connection_ids.is_empty())?;
        Some(driver.session.status().clone())
    }

    /// Queues a stall report, and returns whether it did. A session with no connection takes none,
    /// since it may have queued its `Shutdown`. Neither does one with a backlog, so that reports
    /// cannot fill the replay buffer and fail a connection.
    pub fn send_stall_report(&mut self, key: SessionKey, text: &str, now: Instant) -> bool {
        let mut is_queued = false;
        self.unacked_report_bytes.retain(|key, _| self.sessions.contains_key(key));
        self.update_session(key, now, |reactor, driver| {
            let unacked_bytes = reactor.unacked_report_bytes.entry(key).or_default();
            // A session with any unacknowledged frame is urgent.
            if driver.session.get_round_priority() != RoundPriority::Urgent {
                *unacked_bytes = 0;
            }
            let message = ControlMessage::StallReport(text.into());
            is_queued = !driver.connection_ids.is_empty()
                && *unacked_bytes + text.len() <= MAX_UNACKED_REPORT_BYTES
                && driver.session.send_message(NO_CONNECTION_ID, message).is_ok();
            *unacked_bytes += if is_queued { text.len() } else { 0 };
        });
        is_queued
    }
}
