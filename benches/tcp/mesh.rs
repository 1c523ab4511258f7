//! One rank's connections to and from other ranks.

use anyhow::{Result, ensure};
use rustnet_host::{Buffer, Burst, Comm, NetContext, Poller, RegisteredBuffer, Request};

use crate::bootstrap::Bootstrap;

/// Polls as NCCL's proxy thread does.
const POLLER: Poller = Poller::YIELDING;

/// A send comm or a receive comm, and the buffer of all its messages.
#[derive(Clone, Copy)]
pub struct Endpoint {
    comm: Comm,
    buffer: RegisteredBuffer,
    /// `None` for a send comm.
    source_rank: Option<usize>,
}

impl Endpoint {
    /// Calls `isend` or `irecv`.
    pub fn post_request(&self, net: &NetContext) -> rustnet_host::Result<Option<Request>> {
        match self.source_rank {
            Some(_) => net.irecv(self.comm, &[(self.buffer, 0)]),
            None => net.isend(self.comm, self.buffer, 0),
        }
    }
}

/// Which ranks a rank receives from.
#[derive(Clone, Copy, PartialEq)]
pub enum Topology {
    AllToAll,
    Ring,
}

/// The same number of channels for each peer and direction.
pub struct Mesh {
    pub net: NetContext,
    topology: Topology,
    pub senders: Vec<Endpoint>,
    pub receivers: Vec<Endpoint>,
    /// The time in `listen`, `connect` and `accept`, without the exchange of handles.
    pub connect_seconds: f64,
}

/// Returns the incompressible contents of every message that `rank` sends.
fn generate_payload(rank: usize, message_bytes: usize) -> Vec<u8> {
    let mut payload = vec![0; message_bytes];
    fastrand::Rng::with_seed(rank as u64).fill(&mut payload);
    payload
}

impl Mesh {
    /// Returns a mesh with no connections.
    pub fn new(net: NetContext, topology: Topology) -> Self {
        Self { net, topology, senders: Vec::new(), receivers: Vec::new(), connect_seconds: 0.0 }
    }

    /// Adds `channel_count` channels on `device`, to all peers concurrently as NCCL does.
    pub fn connect_channels(
        &mut self,
        device: i32,
        bootstrap: &mut Bootstrap,
        channel_count: usize,
        message_bytes: usize,
    ) -> Result<()> {
        let net = &self.net;
        let Bootstrap { rank, rank_count, .. } = *bootstrap;
        let peers = (0..rank_count).filter(|peer| match self.topology {
            Topology::AllToAll => *peer != rank,
            Topology::Ring => (peer + 1) % rank_count == rank,
        });
        let source_ranks = Vec::from_iter(peers.flat_map(|peer| vec![peer; channel_count]));
        let mut handles_by_peer = vec![Vec::new(); rank_count];
        let (listeners, listen_seconds) = bootstrap.time_phase(|| {
            let listen_for_peer = |peer: &usize| {
                let (listener, handle) = net.listen(device)?;
                handles_by_peer[*peer].push(handle);
                Ok(listener)
            };
            source_ranks.iter().map(listen_for_peer).collect::<Result<Vec<_>>>()
        })?;
        let mut handles = bootstrap.exchange_values(handles_by_peer)?.concat();
        let (comms, accept_seconds) = bootstrap.time_phase(|| {
            let comms = POLLER.connect_and_accept_comms(net, device, &mut handles, &listeners)?;
            listeners.iter().try_for_each(|listener| net.close_listen(*listener))?;
            Ok(comms)
        })?;
        let send_buffer = Buffer::allocate_host(message_bytes)?;
        send_buffer.write_bytes(&generate_payload(rank, message_bytes));
        let create_endpoint = |comm, buffer, source_rank| {
            anyhow::Ok(Endpoint { comm, buffer: net.reg_mr(comm, buffer)?, source_rank })
        };
        for comm in comms.send_comms {
            self.senders.push(create_endpoint(comm, send_buffer, None)?);
        }
        for (comm, peer) in comms.recv_comms.into_iter().zip(source_ranks) {
            self.receivers.push(create_endpoint(
                comm,
                Buffer::allocate_host(message_bytes)?,
                Some(peer),
            )?);
        }
        self.connect_seconds += listen_seconds + accept_seconds;
        Ok(())
    }

    /// Transfers `message_count` messages on each of `endpoints`, concurrently.
    pub fn transfer_messages(&self, endpoints: &[Endpoint], message_count: usize) -> Result<()> {
        let mut bursts = Vec::from_iter(endpoints.iter().map(|_| Burst::new(message_count)));
        Ok(POLLER.poll_until("a transfer", || {
            for (burst, endpoint) in bursts.iter_mut().zip(endpoints) {
                burst.poll(&self.net, |_| endpoint.post_request(&self.net))?;
            }
            Ok(bursts.iter().all(Burst::is_complete).then_some(()))
        })?)
    }

    /// Checks the last message of each of `receivers`.
    pub fn verify_messages(receivers: &[Endpoint]) -> Result<()> {
        for Endpoint { buffer, source_rank, .. } in receivers {
            let Some(source_rank) = *source_rank else { continue };
            let expected_payload = generate_payload(source_rank, buffer.buffer.len());
            ensure!(
                buffer.buffer.read_bytes() == expected_payload,
                "wrong bytes from rank {source_rank}"
            );
        }
        Ok(())
    }
}
