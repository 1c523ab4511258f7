//! One transport under test, and connections that have both ends in this process.

use anyhow::{Context, Result};
use rustnet_host::{Buffer, Comm, MemoryType, NetContext, Plugin, Poller, RegisteredBuffer};
use rustnet_test::gpu;

use crate::measure_seconds;

/// The index of the sending side in each pair of devices, comms or buffers.
pub const SENDER: usize = 0;
/// The index of the receiving side.
pub const RECEIVER: usize = 1;
/// Polls as NCCL's proxy thread does.
pub const POLLER: Poller = Poller::YIELDING;

/// rustnet or NCCL's IB transport, initialized.
pub struct TransportUnderTest {
    pub net: NetContext,
    /// The duration of the plugin's `init`.
    pub init_seconds: f64,
    device_indices: [i32; 2],
    memory_type: MemoryType,
}

/// Both ends of a connection, indexed by [`SENDER`] and [`RECEIVER`].
pub struct Connection {
    pub comms: [Comm; 2],
    pub buffers: [RegisteredBuffer; 2],
}

impl TransportUnderTest {
    /// Calls `init`, and looks up the sending and the receiving device.
    pub fn new(
        plugin: &Plugin,
        device_names: &[String; 2],
        memory_type: MemoryType,
    ) -> Result<Self> {
        let (net, init_seconds) = measure_seconds(|| plugin.init());
        let net = net?;
        let device_indices = [
            resolve_device(&net, &device_names[SENDER])?,
            resolve_device(&net, &device_names[RECEIVER])?,
        ];
        Ok(Self { net, init_seconds, device_indices, memory_type })
    }

    /// Allocates `len` bytes of the memory type under test.
    pub fn allocate_buffer(&self, len: usize) -> Result<Buffer> {
        match self.memory_type {
            MemoryType::Host => Buffer::allocate_host(len)
                .with_context(|| format!("cannot allocate a host buffer of {len} bytes")),
            MemoryType::Cuda => Ok(gpu::alloc_buffer(len)),
        }
    }

    /// Sets up all connections concurrently, as NCCL does for an operation's channels and peers.
    pub fn connect_comms(&self, connection_count: usize) -> Result<Vec<[Comm; 2]>> {
        let (net, [send_device, recv_device]) = (&self.net, self.device_indices);
        let (listeners, mut handles): (Vec<_>, Vec<_>) =
            (0..connection_count).map(|_| net.listen(recv_device)).collect::<Result<_, _>>()?;
        let comms = POLLER.connect_and_accept_comms(net, send_device, &mut handles, &listeners)?;
        listeners.into_iter().try_for_each(|listener| net.close_listen(listener))?;
        Ok(comms.send_comms.into_iter().zip(comms.recv_comms).map(Into::into).collect())
    }

    /// Opens connections that share one send buffer and one receive buffer of `buffer_bytes` each.
    pub fn open_connections(
        &self,
        connection_count: usize,
        buffer_bytes: usize,
    ) -> Result<Vec<Connection>> {
        let buffers = [self.allocate_buffer(buffer_bytes)?, self.allocate_buffer(buffer_bytes)?];
        let comm_pairs = self.connect_comms(connection_count)?;
        comm_pairs.into_iter().map(|comms| self.register_buffers(comms, buffers)).collect()
    }

    /// Registers each side's buffer with its comm.
    pub fn register_buffers(&self, comms: [Comm; 2], buffers: [Buffer; 2]) -> Result<Connection> {
        let register_buffer =
            |side_index: usize| self.net.reg_mr(comms[side_index], buffers[side_index]);
        Ok(Connection { comms, buffers: [register_buffer(SENDER)?, register_buffer(RECEIVER)?] })
    }

    /// Deregisters the buffers and closes both comms of each connection.
    pub fn close_connections(&self, connections: &[Connection]) -> Result<()> {
        for Connection { comms, buffers } in connections {
            self.net.dereg_mr(comms[SENDER], buffers[SENDER])?;
            self.net.dereg_mr(comms[RECEIVER], buffers[RECEIVER])?;
            self.net.close_send(comms[SENDER])?;
            self.net.close_recv(comms[RECEIVER])?;
        }
        Ok(())
    }
}

/// Returns the index of the device `name`. For `a+b`, creates a fused device.
fn resolve_device(net: &NetContext, name: &str) -> Result<i32> {
    let find_index = |member_name| net.find_device(member_name).map(|(index, _)| index);
    match name.split('+').map(find_index).collect::<Result<Vec<_>>>()?[..] {
        [index] => Ok(index),
        ref member_indices => Ok(net.make_vdevice(member_indices)?),
    }
}
