//! Transports packets between processes, over Unix sockets in the fabric directory.
//!
//! Each process has an index, which forms the high bits of its QP numbers. Every packet gets a
//! reply, even a dropped one, so that only an injected fault starts a timeout, and CPU load never
//! does.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Weak};

use rustnet_bindings::verbs::{ibv_wc_status, ibv_wr_opcode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::route::Endpoint;
use super::spawn_thread;

pub const QPS_PER_PROCESS: u32 = 1 << 15;
const MAX_PROCESSES: u32 = (1 << 24) / QPS_PER_PROCESS;

/// Returns the index of the process that owns `qp_num`.
pub fn get_process_index(qp_num: u32) -> u32 {
    qp_num / QPS_PER_PROCESS
}

/// The operation that a WR requests from the responder.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Operation {
    pub opcode: ibv_wr_opcode,
    pub address: u64,
    pub key: u32,
    pub length_bytes: u32,
    pub imm_data: u32,
}

/// Matches a reply with its packet.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PacketId {
    pub source_qp_num: u32,
    pub attempt_number: u64,
    pub fragment_index: u64,
}

/// One fragment of an operation.
#[derive(Serialize, Deserialize)]
pub struct Packet {
    pub packet_id: PacketId,
    pub source: Option<Endpoint>,
    pub dest_qp_num: u32,
    pub psn: u32,
    pub operation: Operation,
    pub offset: usize,
    #[serde(with = "serde_bytes")]
    pub payload: Vec<u8>,
}

/// The result of a packet at the responder.
#[derive(Serialize, Deserialize)]
pub enum Response {
    /// Carries the data of an RDMA read.
    Ack(#[serde(with = "serde_bytes")] Vec<u8>),
    Lost,
    RnrNak {
        timer: u8,
    },
    Nak(ibv_wc_status),
}

pub type Reply = (PacketId, Response);

/// An input of the engine thread.
pub enum Message {
    Doorbell,
    /// Carries the stream for the replies, or `None` if the packets are from this process.
    Packets(Vec<Packet>, Option<Weak<UnixStream>>),
    Replies(Vec<Reply>),
    /// The connection to the process with this index has closed.
    PeerClosed(u32),
}

/// This process's connections to the other processes of the fabric.
pub struct Wire {
    pub process_index: u32,
    directory: PathBuf,
    engine_sender: Sender<Message>,
    outgoing_links: HashMap<u32, Sender<Vec<Packet>>>,
    pub incoming_links: HashMap<u32, Weak<UnixStream>>,
    replies: HashMap<u32, Vec<Reply>>,
}

impl Wire {
    /// Binds the socket of the lowest free process index in `directory`.
    pub fn join_fabric(directory: PathBuf, engine_sender: Sender<Message>) -> io::Result<Self> {
        let is_address_in_use = |bind_result: &io::Result<_>| {
            bind_result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
        };
        let (process_index, listener) = (1..MAX_PROCESSES)
            .map(|process_index| {
                (process_index, UnixListener::bind(directory.join(format!("{process_index}.wire"))))
            })
            .find(|(_, bind_result)| !is_address_in_use(bind_result))
            .ok_or_else(|| {
                io::Error::other(format!(
                    "the fabric has no free process index below {MAX_PROCESSES}"
                ))
            })?;
        let (listener, accept_sender) = (listener?, engine_sender.clone());
        spawn_thread("mock-accept", move || {
            for stream in listener.incoming() {
                let Ok(stream) = stream.map(Arc::new) else {
                    // The test may have exhausted the file descriptors deliberately.
                    std::thread::sleep(std::time::Duration::from_millis(10));
                    continue;
                };
                let engine_sender = accept_sender.clone();
                spawn_thread("mock-packets", move || {
                    forward_frames(&stream, &engine_sender, |packets| {
                        Message::Packets(packets, Some(Arc::downgrade(&stream)))
                    });
                });
            }
        });
        let (outgoing_links, incoming_links, replies) = Default::default();
        Ok(Self {
            process_index,
            directory,
            engine_sender,
            outgoing_links,
            incoming_links,
            replies,
        })
    }

    pub fn ring_doorbell(&self) {
        let _ = self.engine_sender.send(Message::Doorbell);
    }

    /// Never blocks. If the peer has exited, the engine receives [`Message::PeerClosed`].
    pub fn send_packets(&mut self, process_index: u32, packets: Vec<Packet>) {
        if process_index == self.process_index {
            let _ = self.engine_sender.send(Message::Packets(packets, None));
            return;
        }
        let connect_link = || {
            spawn_link(
                self.directory.join(format!("{process_index}.wire")),
                process_index,
                self.engine_sender.clone(),
            )
        };
        let _ = self.outgoing_links.entry(process_index).or_insert_with(connect_link).send(packets);
    }

    pub fn remove_link(&mut self, process_index: u32) {
        self.outgoing_links.remove(&process_index);
    }

    pub fn queue_reply(&mut self, packet_id: PacketId, response: Response) {
        self.replies
            .entry(get_process_index(packet_id.source_qp_num))
            .or_default()
            .push((packet_id, response));
    }

    /// Writes synchronously, so that a process which exits on receiving a message has acknowledged
    /// it.
    pub fn send_replies(&mut self) {
        for (process_index, replies) in self.replies.drain() {
            if process_index == self.process_index {
                let _ = self.engine_sender.send(Message::Replies(replies));
            } else if let Some(stream) =
                self.incoming_links.get(&process_index).and_then(Weak::upgrade)
            {
                // This fails only if the peer has exited.
                let _ = write_frame(&stream, &replies);
            }
        }
    }
}

fn spawn_link(
    socket_path: PathBuf,
    process_index: u32,
    engine_sender: Sender<Message>,
) -> Sender<Vec<Packet>> {
    let (batch_sender, batches) = mpsc::channel::<Vec<Packet>>();
    spawn_thread("mock-replies", move || {
        if let Ok(stream) = UnixStream::connect(socket_path).map(Arc::new) {
            let writer = stream.clone();
            spawn_thread("mock-link", move || {
                drop(batches.iter().try_for_each(|batch| write_frame(&writer, &batch)))
            });
            forward_frames(&stream, &engine_sender, Message::Replies);
        }
        let _ = engine_sender.send(Message::PeerClosed(process_index));
    });
    batch_sender
}

pub(super) fn write_frame(mut stream: &UnixStream, batch: &impl Serialize) -> io::Result<()> {
    let mut frame =
        postcard::to_extend(batch, vec![0; size_of::<usize>()]).map_err(io::Error::other)?;
    let (header, body) = frame.split_at_mut(size_of::<usize>());
    header.copy_from_slice(&body.len().to_ne_bytes());
    stream.write_all(&frame)
}

/// Returns `None` at the end of the stream.
pub(super) fn read_frame<T: DeserializeOwned>(stream: &mut impl Read) -> Option<T> {
    let mut header = [0; size_of::<usize>()];
    stream.read_exact(&mut header).ok()?;
    let mut body = vec![0; usize::from_ne_bytes(header)];
    stream.read_exact(&mut body).ok()?;
    Some(postcard::from_bytes(&body).expect("a frame from the same build"))
}

/// Forwards frames to the engine until the stream ends.
fn forward_frames<T: DeserializeOwned>(
    stream: &UnixStream,
    engine_sender: &Sender<Message>,
    to_message: impl Fn(T) -> Message,
) {
    let mut stream = BufReader::new(stream);
    while let Some(frame) = read_frame(&mut stream) {
        let _ = engine_sender.send(to_message(frame));
    }
}
