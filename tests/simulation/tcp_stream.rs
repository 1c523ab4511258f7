//! What the real TCP paths run on: a simulated socket, and the worker threads.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use rustnet::sys::address_range::AddressRange;
use rustnet::transport::tcp::{
    ByteStream, Segment, SendBacklog, StreamState, StreamStatus, StreamWorkers,
};
use rustnet::wire::control::Role;
use slab::Slab;

use crate::buffer_pool::borrow_range;
use crate::kernel::{Keepalive, SOCKET_BUFFER_BYTES, SocketId, SocketState};
use crate::simulator::{RECEIVER, SENDER, SharedSimulator, Simulator};

const PROBING_KEEPALIVE: Keepalive =
    Keepalive { idle_seconds: 1, interval_seconds: 1, max_probe_count: 127 };

impl Simulator {
    pub fn has_unread_tcp_data(&self) -> bool {
        self.network.flows.iter().filter(|flow| flow.sockets[RECEIVER].is_payload).any(|flow| {
            let (sender, receiver) = (&flow.sockets[SENDER], &flow.sockets[RECEIVER]);
            receiver.is_open && !(sender.send_buffer.is_empty() && receiver.recv_buffer.is_empty())
        })
    }
}

/// The descriptor of a payload socket. Dropping it closes the socket.
pub struct SimulatedStream {
    simulator: SharedSimulator,
    socket: SocketId,
}

impl SimulatedStream {
    pub fn new(simulator: &SharedSimulator, socket: SocketId) -> Self {
        Self { simulator: simulator.clone(), socket }
    }

    fn check_lease(&self, range: AddressRange) {
        let simulator = &mut *self.simulator.lock();
        if simulator.hosts[self.socket.side].buffers.is_released(range) {
            simulator.released_buffer_access_count += 1;
        }
    }

    /// Returns `EBADF` for the calls that the destructors of an ended process make.
    fn ensure_open(&self) -> io::Result<()> {
        let is_open = self.simulator.lock().get_socket(self.socket).is_open;
        if is_open { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EBADF)) }
    }
}

impl Drop for SimulatedStream {
    fn drop(&mut self) {
        self.simulator.lock().close_socket(self.socket);
    }
}

impl ByteStream for SimulatedStream {
    unsafe fn write_segments<'a>(
        &self,
        segments: impl Iterator<Item = Segment<'a>>,
    ) -> io::Result<usize> {
        self.ensure_open()?;
        let mut bytes = Vec::new();
        for Segment { header, payload } in segments {
            self.check_lease(payload);
            bytes.extend_from_slice(header);
            // SAFETY: the caller guarantees that the payload is valid.
            bytes.extend_from_slice(unsafe { borrow_range(payload) });
            if bytes.len() > SOCKET_BUFFER_BYTES {
                break;
            }
        }
        let mut simulator = self.simulator.lock();
        let is_partial = simulator.sample_one_in(8);
        let max_bytes = if is_partial { simulator.rng.usize(1..=bytes.len()) } else { bytes.len() };
        let byte_count = simulator.write_socket(self.socket, &bytes[..max_bytes])?;
        if byte_count < bytes.len() {
            simulator.record_coverage("tcp: partial write");
        }
        Ok(byte_count)
    }

    unsafe fn read_into_range(&self, target: AddressRange) -> io::Result<usize> {
        self.check_lease(target);
        // SAFETY: the caller guarantees that the target is valid and not borrowed.
        self.read_bytes(unsafe { borrow_range(target) })
    }

    fn read_bytes(&self, target: &mut [u8]) -> io::Result<usize> {
        self.simulator.lock().read_socket(self.socket, target)
    }

    fn peek_bytes(&self, target: &mut [u8]) -> io::Result<usize> {
        self.simulator.lock().peek_socket(self.socket, target)
    }

    fn discard_bytes(&self, byte_count: usize) -> io::Result<usize> {
        self.ensure_open()?;
        let mut simulator = self.simulator.lock();
        let socket = simulator.get_socket(self.socket);
        if let (SocketState::Failed(error_kind), 0) = (socket.state, socket.recv_buffer.len()) {
            return Err(error_kind.into());
        }
        simulator.discard_input(self.socket, byte_count);
        Ok(byte_count)
    }

    fn query_status(&self) -> StreamStatus {
        self.simulator.lock().query_socket(self.socket)
    }

    fn query_backlog(&self) -> SendBacklog {
        SendBacklog::default()
    }

    fn read_clock(&self) -> Instant {
        self.simulator.lock().get_instant()
    }

    fn set_probing(&self, is_probing: bool) {
        self.simulator.lock().set_keepalive(self.socket, is_probing.then_some(PROBING_KEEPALIVE));
    }

    fn describe_route(&self, _: Role) -> String {
        let flows = &self.simulator.lock().network.flows;
        format!("TCP, interface {}", flows[self.socket.flow_index].interface_index)
    }

    fn find_interface(&self, _: Role) -> Option<String> {
        None
    }
}

/// One host's TCP workers. They run only in [`process_armed_streams`](Self::process_armed_streams).
#[derive(Default)]
pub struct SimulatedWorkers {
    streams: Arc<Mutex<Slab<WorkerEntry>>>,
    registration_count: AtomicUsize,
}

struct WorkerEntry {
    state: Arc<StreamState<SimulatedStream>>,
    is_armed: bool,
}

pub struct Registration {
    streams: Arc<Mutex<Slab<WorkerEntry>>>,
    key: usize,
}

impl SimulatedWorkers {
    /// Processes each armed stream with probability 3/4, so that stripes complete in any order.
    pub fn process_armed_streams(&self, simulator: &SharedSimulator) {
        for (_, WorkerEntry { state: stream_state, is_armed }) in self.streams.lock().iter_mut() {
            if *is_armed && !simulator.lock().sample_one_in(4) {
                simulator.lock().record_coverage("tcp: data stream processed");
                *is_armed = false;
                stream_state.process_tasks(|| {
                    *is_armed = true;
                    Ok(())
                });
            }
        }
    }
}

impl StreamWorkers for SimulatedWorkers {
    type Stream = SimulatedStream;
    type Registration = Registration;

    fn register_stream(
        &self,
        stream_state: &Arc<StreamState<SimulatedStream>>,
    ) -> io::Result<Registration> {
        // Each third stream gets no worker, as at the limit on threads.
        if self.registration_count.fetch_add(1, Ordering::Relaxed) % 3 == 1 {
            return Err(io::Error::from_raw_os_error(libc::EAGAIN));
        }
        let key = self
            .streams
            .lock()
            .insert(WorkerEntry { state: stream_state.clone(), is_armed: false });
        Ok(Registration { streams: self.streams.clone(), key })
    }

    fn arm_stream(registration: &Registration, _: &StreamState<SimulatedStream>) -> io::Result<()> {
        registration.streams.lock()[registration.key].is_armed = true;
        Ok(())
    }

    fn unregister_stream(registration: &Registration) {
        registration.streams.lock().remove(registration.key);
    }
}
