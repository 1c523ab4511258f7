//! Accepts sockets, and authenticates their handshakes.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::queues::EndpointId;
use super::{Key, Reactor, register_source};
use crate::control::socket::read_to_length;
use crate::sys::socket::Socket;
use crate::sys::{generate_random, get_host_name, rlimit};
use crate::wire::control::{ConnectedStream, Role};
use crate::wire::handshake::{
    HELLO_BYTES, HelloError, MAC_BYTES, ServerHandshake, SocketPurpose, can_begin_hello,
};

/// The limit on unauthenticated sockets. One more evicts the oldest.
const MAX_PENDING_HELLOS: usize = 128;
/// The limit on sockets with a valid `Hello`, of which a failover can have one for each connection.
const MAX_PENDING_PROOFS: usize = 16_384;
/// The limit on accepts in one reactor iteration, so that a flood of clients cannot starve channels.
const MAX_ACCEPTS_PER_ITERATION: usize = MAX_PENDING_HELLOS / 2;
/// Defers the rest of a flood to the next iteration.
const NEXT_ITERATION_DELAY: Duration = Duration::from_micros(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// A shortage of file descriptors that lasts this long is reported as permanent.
const ACCEPT_RETRY_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct ListenSocket {
    socket: Socket,
    /// Since when `accept4` has been failing with a client waiting.
    failing_since: Option<Instant>,
}

/// An accepted socket whose `Hello` has not arrived.
pub(super) struct PendingHello {
    socket: Socket,
    received_bytes: Vec<u8>,
    deadline: Instant,
}

/// A socket that has been sent its challenge.
pub(super) struct PendingProof {
    client: PendingHello,
    handshake: ServerHandshake,
}

fn has_pending_client(listener: &Socket) -> bool {
    poll(&mut [PollFd::new(&**listener, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}

impl Reactor {
    /// Starts to accept clients on the listening `socket`.
    pub fn add_listener(&mut self, socket: Socket) -> io::Result<()> {
        let key = self.allocate_key();
        register_source(&self.registry, &*socket, key)?;
        self.listeners.insert(key, ListenSocket { socket, failing_since: None });
        Ok(())
    }

    pub(super) fn accept_clients(&mut self, key: Key, now: Instant) {
        let mut retry_time = now + NEXT_ITERATION_DELAY;
        for _ in 0..MAX_ACCEPTS_PER_ITERATION {
            let Some(listener) = self.listeners.get_mut(&key) else { return };
            let failing_since = listener.failing_since.take().unwrap_or(now);
            match listener.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, _)) => self.begin_handshake(Socket::new(socket), now),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // With no free descriptor, `accept4` returns EMFILE even if no client is waiting.
                Err(_) if !has_pending_client(&listener.socket) => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) if !self.pending_hellos.is_empty() => self.evict_oldest_hello(),
                Err(error) => {
                    listener.failing_since = Some(failing_since);
                    if now >= failing_since + ACCEPT_RETRY_TIMEOUT {
                        self.report_accept_error(&rlimit::describe_errno(&error));
                    }
                    retry_time = now + ACCEPT_RETRY_DELAY;
                    break;
                }
            }
        }
        self.deadlines.insert((retry_time, key));
    }

    /// Informs every receiver and backlog, because the waiting client's connection is unknown.
    fn report_accept_error(&self, cause: &str) {
        let reason = format!("{} cannot accept a connection: {cause}", get_host_name());
        let receivers = self.endpoints.iter().filter(|(id, _)| id.role == Role::Receiver);
        let receiver_errors = receivers.map(|(_, endpoint)| &endpoint.event_queue.accept_error);
        let backlog_errors = self.backlogs.values().map(|backlog| &backlog.accept_error);
        let mut is_new_error = false;
        for accept_error in receiver_errors.chain(backlog_errors) {
            is_new_error |= accept_error.set(reason.clone()).is_ok();
        }
        if is_new_error {
            tracing::error!("{reason}");
        }
    }

    fn begin_handshake(&mut self, socket: Socket, now: Instant) {
        let key = self.allocate_key();
        if register_source(&self.registry, &*socket, key).is_ok() {
            let deadline = now + HANDSHAKE_TIMEOUT;
            self.pending_hellos
                .insert(key, PendingHello { socket, received_bytes: Vec::new(), deadline });
            self.deadlines.insert((deadline, key));
            self.read_hello(key, now);
        }
        if self.pending_hellos.len() > MAX_PENDING_HELLOS {
            self.evict_oldest_hello();
        }
    }

    fn evict_oldest_hello(&mut self) {
        if let Some((key, client)) = self.pending_hellos.pop_first() {
            self.deadlines.remove(&(client.deadline, key));
        }
    }

    /// Answers the `Hello` of `key` once it has arrived. An invalid one is not logged.
    pub(super) fn read_hello(&mut self, key: Key, now: Instant) {
        let Some(mut client) = self.pending_hellos.remove(&key) else { return };
        let read_result = read_to_length(&client.socket, &mut client.received_bytes, HELLO_BYTES);
        if matches!(read_result, Ok(false))
            && now < client.deadline
            && can_begin_hello(&client.received_bytes)
        {
            self.pending_hellos.insert(key, client);
            return;
        }
        let find_session = |session_id, role| {
            Some(self.sessions.get(self.session_by_id.get(&(session_id, role))?)?.credentials)
        };
        let send_reply = |reply: &[u8]| client.socket.send_with_flags(reply, libc::MSG_NOSIGNAL);
        match ServerHandshake::new(
            &client.received_bytes,
            &self.identity,
            find_session,
            generate_random(),
        ) {
            Ok(handshake) if send_reply(&handshake.reply).is_ok() => {
                client.received_bytes.clear();
                if self.pending_proofs.len() == MAX_PENDING_PROOFS {
                    self.pending_proofs.pop_first();
                }
                self.pending_proofs.insert(key, PendingProof { client, handshake });
                return;
            }
            Err(HelloError::Refused(reply)) => _ = send_reply(&reply),
            Ok(_) | Err(HelloError::Invalid) => {}
        }
        self.deadlines.remove(&(client.deadline, key));
    }

    /// Verifies the proof of `key` once it has arrived. Nothing has changed for its session so far.
    pub(super) fn read_proof(&mut self, key: Key, now: Instant) {
        let Some(PendingProof { mut client, handshake }) = self.pending_proofs.remove(&key) else {
            return;
        };
        let read_result = read_to_length(&client.socket, &mut client.received_bytes, MAC_BYTES);
        if matches!(read_result, Ok(false)) && now < client.deadline {
            self.pending_proofs.insert(key, PendingProof { client, handshake });
            return;
        }
        self.deadlines.remove(&(client.deadline, key));
        if handshake.exchange.verify_proof(&client.received_bytes) {
            self.deliver_accepted_socket(client.socket, &handshake, now);
        }
    }

    /// Sends the confirmation, and passes `socket` to its session or its connection.
    fn deliver_accepted_socket(
        &mut self,
        socket: Socket,
        handshake: &ServerHandshake,
        now: Instant,
    ) {
        let ServerHandshake { credentials, purpose, exchange, .. } = handshake;
        let session_key = self.session_by_id.get(&(credentials.id, purpose.server_role())).copied();
        if (session_key.is_none() && *purpose != SocketPurpose::Open)
            || socket.send_with_flags(&exchange.local_mac, libc::MSG_NOSIGNAL).is_err()
        {
            return;
        }
        let session_key =
            session_key.unwrap_or_else(|| self.create_session(*credentials, None, now));
        if let SocketPurpose::Stream { connection_id, stream_id } = *purpose {
            let id = EndpointId { connection_id, role: Role::Receiver };
            if self.endpoints.get(&id).is_some_and(|endpoint| endpoint.session_key == session_key) {
                self.deliver_stream(
                    id,
                    stream_id,
                    Ok(ConnectedStream { stream: socket, is_preferred: true }),
                );
            }
        } else {
            self.update_session(session_key, now, |reactor, driver| {
                reactor.add_session_socket(driver, socket, now);
            });
        }
    }
}
