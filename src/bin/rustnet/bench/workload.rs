//! The timed traffic. Every message is filled before the timer starts, and every byte is verified
//! after it stops.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustnet_host::{
    BootstrapChannel, Buffer, Burst, Comm, NetContext, Poller, RegisteredBuffer, Request, Sizes,
};

/// The polling policy of every blocking call in a run.
pub const POLLER: Poller = Poller::SPINNING;
const PING_PONG_TARGET_BYTES: usize = 256 << 10;
const BURST_TARGET_BYTES: usize = 16 << 20;
const MESSAGE_TAG: i32 = 0;

/// The round trips in one latency step, for messages of `message_bytes` bytes.
fn get_round_trip_count(message_bytes: usize) -> usize {
    (PING_PONG_TARGET_BYTES / message_bytes.max(1)).clamp(2, 32)
}

/// The messages in one bandwidth step, for messages of `message_bytes` bytes.
fn get_burst_len(message_bytes: usize) -> usize {
    (BURST_TARGET_BYTES / message_bytes.max(1)).clamp(2, 128)
}

/// One connection in each direction.
pub struct CommPair {
    send_comm: Comm,
    recv_comm: Comm,
    /// The time from `listen` until both comms were connected.
    pub setup_seconds: f64,
}

impl CommPair {
    /// Connects to the process at the other end of `channel`, which makes the same call.
    pub fn connect_comms(
        net: &NetContext,
        device: i32,
        channel: &mut BootstrapChannel,
    ) -> Result<Self> {
        let start_time = Instant::now();
        let (listener, local_handle) = net.listen(device)?;
        let remote_handle = channel.exchange_value(&local_handle)?;
        let comms =
            POLLER.connect_and_accept_comms(net, device, &mut [remote_handle], &[listener])?;
        let setup_seconds = start_time.elapsed().as_secs_f64();
        net.close_listen(listener)?;
        channel.exchange_value(&())?;
        Ok(Self { send_comm: comms.send_comms[0], recv_comm: comms.recv_comms[0], setup_seconds })
    }

    /// Closes both comms.
    pub fn close_comms(self, net: &NetContext) -> Result<()> {
        net.close_send(self.send_comm)?;
        Ok(net.close_recv(self.recv_comm)?)
    }
}

/// A [`CommPair`] and its message slots. A slot starts at byte `slot_index * message_bytes`.
pub struct Workload {
    net: NetContext,
    comms: CommPair,
    /// The same memory as `recv_buffer`, registered with the other comm.
    send_buffer: RegisteredBuffer,
    recv_buffer: RegisteredBuffer,
    /// A message count that is equal at both ends, so that each message has a distinct payload.
    seed: usize,
}

impl Workload {
    /// Allocates and registers enough memory for a burst of each of `message_sizes`.
    pub fn new(net: NetContext, comms: CommPair, message_sizes: &[usize]) -> Result<Self> {
        let buffer_bytes = message_sizes
            .iter()
            .map(|&message_bytes| message_bytes * get_burst_len(message_bytes))
            .fold(1, usize::max);
        let memory = Buffer::allocate_host(buffer_bytes)
            .with_context(|| format!("cannot allocate {buffer_bytes} bytes"))?;
        let send_buffer = net.reg_mr(comms.send_comm, memory)?;
        let recv_buffer = net.reg_mr(comms.recv_comm, memory)?;
        Ok(Self { net, comms, send_buffer, recv_buffer, seed: 0 })
    }

    /// Deregisters the memory, and closes the comms.
    pub fn close_workload(self) -> Result<()> {
        self.net.dereg_mr(self.comms.send_comm, self.send_buffer)?;
        self.net.dereg_mr(self.comms.recv_comm, self.recv_buffer)?;
        self.comms.close_comms(&self.net)
    }

    /// Returns the seconds of each round trip. The peer calls [`Self::echo_pings`].
    pub fn send_pings(
        &mut self,
        message_bytes: usize,
        channel: &mut BootstrapChannel,
    ) -> Result<Vec<f64>> {
        channel.receive_value::<()>()?;
        let mut samples = Vec::new();
        for _ in 0..get_round_trip_count(message_bytes) {
            let seed = self.advance_seed();
            self.get_slot(0, message_bytes).fill_pattern(seed);
            let reply_request = self.post_recv(1, message_bytes)?;
            let start_time = Instant::now();
            self.wait_for_request(self.post_send(0, message_bytes)?, message_bytes)?;
            self.wait_for_request(reply_request, message_bytes)?;
            samples.push(start_time.elapsed().as_secs_f64());
            self.get_slot(1, message_bytes)
                .verify_pattern(seed)
                .context("an echoed message is wrong")?;
        }
        Ok(samples)
    }

    /// Sends each message back. Two slots alternate, so that a receive is always posted.
    pub fn echo_pings(
        &mut self,
        message_bytes: usize,
        channel: &mut BootstrapChannel,
    ) -> Result<()> {
        self.ensure_capacity(message_bytes)?;
        let mut recv_requests =
            [self.post_recv(0, message_bytes)?, self.post_recv(1, message_bytes)?];
        channel.send_value(&())?;
        let round_trip_count = get_round_trip_count(message_bytes);
        for round_trip_index in 0..round_trip_count {
            let slot_index = round_trip_index % recv_requests.len();
            self.advance_seed();
            self.wait_for_request(recv_requests[slot_index], message_bytes)?;
            self.wait_for_request(self.post_send(slot_index, message_bytes)?, message_bytes)?;
            if round_trip_index + recv_requests.len() < round_trip_count {
                recv_requests[slot_index] = self.post_recv(slot_index, message_bytes)?;
            }
        }
        Ok(())
    }

    /// Returns the seconds per message of a burst, which ends when the peer acknowledges it. The
    /// peer calls [`Self::receive_burst`].
    pub fn send_burst(
        &mut self,
        message_bytes: usize,
        channel: &mut BootstrapChannel,
    ) -> Result<f64> {
        let message_count = get_burst_len(message_bytes);
        for slot_index in 0..message_count {
            self.get_slot(slot_index, message_bytes).fill_pattern(self.advance_seed());
        }
        let burst = Burst::new(message_count);
        let ack_request = self.post_recv(0, 0)?;
        channel.receive_value::<()>()?;
        let start_time = Instant::now();
        self.complete_burst(burst, message_bytes, |slot_index| {
            self.try_send(slot_index, message_bytes)
        })?;
        self.wait_for_request(ack_request, 0)?;
        Ok(start_time.elapsed().as_secs_f64() / message_count as f64)
    }

    /// Receives a burst, acknowledges it with an empty message, and then verifies it.
    pub fn receive_burst(
        &mut self,
        message_bytes: usize,
        channel: &mut BootstrapChannel,
    ) -> Result<()> {
        self.ensure_capacity(message_bytes)?;
        let message_count = get_burst_len(message_bytes);
        let mut burst = Burst::new(message_count);
        burst.fill_window(POLLER, |slot_index| self.try_recv(slot_index, message_bytes))?;
        channel.send_value(&())?;
        self.complete_burst(burst, message_bytes, |slot_index| {
            self.try_recv(slot_index, message_bytes)
        })?;
        self.wait_for_request(self.post_send(0, 0)?, 0)?;
        for slot_index in 0..message_count {
            self.get_slot(slot_index, message_bytes)
                .verify_pattern(self.advance_seed())
                .context("a message is wrong")?;
        }
        Ok(())
    }

    fn complete_burst(
        &self,
        mut burst: Burst,
        message_bytes: usize,
        post_request: impl Fn(usize) -> rustnet_host::Result<Option<Request>>,
    ) -> Result<()> {
        while !burst.is_complete() {
            ensure_size(
                &POLLER.poll_until("test", || burst.poll(&self.net, &post_request))?,
                message_bytes,
            )?;
        }
        Ok(())
    }

    fn ensure_capacity(&self, message_bytes: usize) -> Result<()> {
        let max_message_bytes = self.recv_buffer.buffer.len() / get_burst_len(message_bytes);
        ensure!(
            message_bytes <= max_message_bytes,
            "the peer did not announce messages of {message_bytes} bytes"
        );
        Ok(())
    }

    fn advance_seed(&mut self) -> usize {
        self.seed += 1;
        self.seed
    }

    fn get_slot(&self, slot_index: usize, message_bytes: usize) -> Buffer {
        self.send_buffer.buffer.slice(slot_index * message_bytes, message_bytes)
    }

    fn try_send(
        &self,
        slot_index: usize,
        message_bytes: usize,
    ) -> rustnet_host::Result<Option<Request>> {
        self.net.isend(
            self.comms.send_comm,
            self.send_buffer.slice(slot_index * message_bytes, message_bytes),
            MESSAGE_TAG,
        )
    }

    fn try_recv(
        &self,
        slot_index: usize,
        message_bytes: usize,
    ) -> rustnet_host::Result<Option<Request>> {
        self.net.irecv(
            self.comms.recv_comm,
            &[(self.recv_buffer.slice(slot_index * message_bytes, message_bytes), MESSAGE_TAG)],
        )
    }

    fn post_send(&self, slot_index: usize, message_bytes: usize) -> Result<Request> {
        Ok(POLLER.poll_until("isend", || self.try_send(slot_index, message_bytes))?)
    }

    fn post_recv(&self, slot_index: usize, message_bytes: usize) -> Result<Request> {
        Ok(POLLER.poll_until("irecv", || self.try_recv(slot_index, message_bytes))?)
    }

    fn wait_for_request(&self, request: Request, message_bytes: usize) -> Result<()> {
        ensure_size(&POLLER.wait_for_request(&self.net, request)?, message_bytes)
    }
}

fn ensure_size(message_sizes: &Sizes, expected_bytes: usize) -> Result<()> {
    ensure!(
        message_sizes[0] as usize == expected_bytes,
        "test reported {} bytes, expected {expected_bytes}",
        message_sizes[0]
    );
    Ok(())
}
