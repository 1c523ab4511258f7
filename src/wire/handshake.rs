//! The challenge and response that begins every socket, in which both ends prove the session's key.
//!
//! ```text
//! client                server
//! Hello           ->                    the session, the socket's purpose, a nonce and a MAC
//!                 <-    Reply           a nonce and a MAC, or a refusal
//! proof           ->                    on only one of the sockets that the client races
//!                 <-    confirmation    once the server has delivered the socket
//! ```
//!
//! Each MAC is a keyed BLAKE3 hash of its step, the whole `Hello` and the server's nonce. The key
//! and the listener's secret are never sent. This file does no I/O, and its caller supplies the nonces.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::control::Role;
use super::handle::{ListenerIdentity, MAGIC, PeerId, StreamId, WIRE_VERSION};

/// The size of the client's first message.
pub const HELLO_BYTES: usize = size_of::<Hello>();
/// The size of the server's first message.
pub const REPLY_BYTES: usize = size_of::<Reply>();
/// The size of the proof, and of the confirmation.
pub const MAC_BYTES: usize = blake3::OUT_LEN;

const PURPOSE_OPEN: u8 = 0;
const PURPOSE_RESUME_BY_SENDER: u8 = 1;
const PURPOSE_RESUME_BY_RECEIVER: u8 = 2;
const PURPOSE_STREAM: u8 = 3;

const STATUS_CHALLENGE: u8 = 0;
const STATUS_WRONG_PEER: u8 = 1;
const STATUS_UNKNOWN_SESSION: u8 = 2;

/// Random bytes that are used in one handshake only.
pub type Nonce = [u8; 16];
/// A message authentication code.
pub type Mac = [u8; MAC_BYTES];

/// The sender's random id for a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SessionId(pub [u8; 16]);

/// A session's id and key.
#[derive(Clone, Copy)]
pub struct SessionCredentials {
    /// The id, which is public.
    pub id: SessionId,
    key: [u8; blake3::KEY_LEN],
}

/// What a socket is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketPurpose {
    /// The control socket of a session that the receiver may not have yet.
    Open,
    /// A new control socket, connected by the end with this role.
    Resume(Role),
    /// A payload stream.
    Stream {
        /// The connection that it belongs to.
        connection_id: u64,
        /// Its id in that connection.
        stream_id: StreamId,
    },
}

/// Why the server's reply does not authenticate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    /// The listener has another [`PeerId`].
    #[error("another process listens there; the peer process may have ended")]
    WrongPeer,
    /// The peer process is running, and has dropped the session.
    #[error("the peer has ended the session")]
    UnknownSession,
    /// The reply is malformed, or its MAC is wrong.
    #[error("the listener did not prove the session's key")]
    InvalidReply,
}

/// Why the server does not continue a handshake.
#[derive(Debug)]
pub enum HelloError {
    /// The socket is closed with no reply.
    Invalid,
    /// The socket is closed after this reply.
    Refused([u8; REPLY_BYTES]),
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hello {
    magic: [u8; 8],
    version: U16,
    server_id: PeerId,
    session_id: SessionId,
    purpose: u8,
    connection_id: U64,
    attempt_number: U32,
    generation: U32,
    stream_index: u8,
    nonce: Nonce,
    mac: Mac,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Reply {
    status: u8,
    nonce: Nonce,
    mac: Mac,
}

/// Separates the MACs of one handshake, so that none can be reflected as another.
#[derive(Clone, Copy)]
enum Step {
    Hello,
    Challenge,
    Proof,
    Confirmation,
}

/// The end of a handshake: the MAC that one end sends, and the one that it must receive.
pub struct FinalExchange {
    /// The client's proof, or the server's confirmation.
    pub local_mac: Mac,
    remote_mac: blake3::Hash,
}

/// The client's state until the server's reply.
#[derive(Clone, Copy)]
pub struct ClientHandshake {
    hello: Hello,
    credentials: SessionCredentials,
}

/// The server's state after a valid `Hello`.
pub struct ServerHandshake {
    /// The session that the client has named.
    pub credentials: SessionCredentials,
    /// What the client wants the socket for.
    pub purpose: SocketPurpose,
    /// The challenge to send.
    pub reply: [u8; REPLY_BYTES],
    /// Verifies the client's proof, which a repeated `Hello` cannot be followed by.
    pub exchange: FinalExchange,
}

impl SessionCredentials {
    /// Derives the key of session `id` from the secret in the receiver's handle.
    pub fn derive_credentials(receiver: &ListenerIdentity, id: SessionId) -> Self {
        let key_material = [&receiver.secret[..], &id.0].concat();
        Self { id, key: blake3::derive_key("rustnet session key", &key_material) }
    }

    /// `blake3::Hash` compares in constant time.
    fn compute_mac(&self, step: Step, hello: &Hello, server_nonce: &Nonce) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&[step as u8]).update(&hello.as_bytes()[..HELLO_BYTES - MAC_BYTES]);
        hasher.update(server_nonce).finalize()
    }
}

impl SocketPurpose {
    /// The role that the server has in the session.
    pub fn server_role(self) -> Role {
        if self == Self::Resume(Role::Receiver) { Role::Sender } else { Role::Receiver }
    }
}

impl Hello {
    fn parse_purpose(&self) -> Option<SocketPurpose> {
        Some(match self.purpose {
            PURPOSE_OPEN => SocketPurpose::Open,
            PURPOSE_RESUME_BY_SENDER => SocketPurpose::Resume(Role::Sender),
            PURPOSE_RESUME_BY_RECEIVER => SocketPurpose::Resume(Role::Receiver),
            PURPOSE_STREAM => SocketPurpose::Stream {
                connection_id: self.connection_id.get(),
                stream_id: StreamId {
                    attempt_number: self.attempt_number.get(),
                    generation: self.generation.get(),
                    stream_index: self.stream_index,
                },
            },
            _ => return None,
        })
    }
}

impl FinalExchange {
    /// Whether `received_bytes` is the other end's MAC.
    pub fn verify_proof(&self, received_bytes: &[u8]) -> bool {
        self.remote_mac == *received_bytes
    }
}

impl ClientHandshake {
    /// Begins a handshake with the process `server_id`.
    pub fn new(
        server_id: PeerId,
        credentials: SessionCredentials,
        purpose: SocketPurpose,
        nonce: Nonce,
    ) -> Self {
        let (version, session_id) = (WIRE_VERSION.into(), credentials.id);
        let mut hello =
            Hello { magic: MAGIC, version, server_id, session_id, nonce, ..Hello::new_zeroed() };
        hello.purpose = match purpose {
            SocketPurpose::Open => PURPOSE_OPEN,
            SocketPurpose::Resume(Role::Sender) => PURPOSE_RESUME_BY_SENDER,
            SocketPurpose::Resume(Role::Receiver) => PURPOSE_RESUME_BY_RECEIVER,
            SocketPurpose::Stream { connection_id, stream_id } => {
                hello.connection_id = connection_id.into();
                hello.attempt_number = stream_id.attempt_number.into();
                hello.generation = stream_id.generation.into();
                hello.stream_index = stream_id.stream_index;
                PURPOSE_STREAM
            }
        };
        hello.mac = credentials.compute_mac(Step::Hello, &hello, &Nonce::default()).into();
        Self { hello, credentials }
    }

    /// The first bytes to send.
    pub fn hello(&self) -> &[u8] {
        self.hello.as_bytes()
    }

    /// Authenticates the server by its reply.
    pub fn handle_reply(&self, reply_bytes: &[u8]) -> Result<FinalExchange, HandshakeError> {
        let reply = Reply::read_from_bytes(reply_bytes).or(Err(HandshakeError::InvalidReply))?;
        let compute_mac = |step| self.credentials.compute_mac(step, &self.hello, &reply.nonce);
        let is_refusal = |status| reply_bytes == encode_refusal(status);
        if reply.status == STATUS_CHALLENGE && compute_mac(Step::Challenge) == reply.mac {
            let local_mac = compute_mac(Step::Proof).into();
            Ok(FinalExchange { local_mac, remote_mac: compute_mac(Step::Confirmation) })
        } else if is_refusal(STATUS_WRONG_PEER) {
            Err(HandshakeError::WrongPeer)
        } else if is_refusal(STATUS_UNKNOWN_SESSION) {
            Err(HandshakeError::UnknownSession)
        } else {
            Err(HandshakeError::InvalidReply)
        }
    }
}

impl ServerHandshake {
    /// Validates a client's `Hello` to the process `identity`. `find_session` returns the credentials
    /// of the existing session in which this process has the given role.
    pub fn new(
        hello_bytes: &[u8],
        identity: &ListenerIdentity,
        find_session: impl FnOnce(SessionId, Role) -> Option<SessionCredentials>,
        nonce: Nonce,
    ) -> Result<Self, HelloError> {
        let hello = Hello::read_from_bytes(hello_bytes).or(Err(HelloError::Invalid))?;
        let purpose = hello.parse_purpose().filter(|_| can_begin_hello(hello_bytes));
        let purpose = purpose.ok_or(HelloError::Invalid)?;
        if hello.server_id != identity.id {
            return Err(HelloError::Refused(encode_refusal(STATUS_WRONG_PEER)));
        }
        let credentials = match purpose {
            SocketPurpose::Open => {
                SessionCredentials::derive_credentials(identity, hello.session_id)
            }
            _ => find_session(hello.session_id, purpose.server_role())
                .ok_or(HelloError::Refused(encode_refusal(STATUS_UNKNOWN_SESSION)))?,
        };
        if credentials.compute_mac(Step::Hello, &hello, &Nonce::default()) != hello.mac {
            return Err(HelloError::Invalid);
        }
        let compute_mac = |step| credentials.compute_mac(step, &hello, &nonce);
        let reply =
            Reply { status: STATUS_CHALLENGE, nonce, mac: compute_mac(Step::Challenge).into() };
        let exchange = FinalExchange {
            local_mac: compute_mac(Step::Confirmation).into(),
            remote_mac: compute_mac(Step::Proof),
        };
        Ok(Self { credentials, purpose, reply: zerocopy::transmute!(reply), exchange })
    }
}

/// Returns false once `received_bytes` holds a magic and version that are not ours.
pub fn can_begin_hello(received_bytes: &[u8]) -> bool {
    let prefix = [&MAGIC[..], &WIRE_VERSION.to_le_bytes()].concat();
    received_bytes.len() < prefix.len() || received_bytes.starts_with(&prefix)
}

fn encode_refusal(status: u8) -> [u8; REPLY_BYTES] {
    zerocopy::transmute!(Reply { status, ..Reply::new_zeroed() })
}
