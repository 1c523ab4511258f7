//! Latency and throughput on one connection, with [`MAX_IN_FLIGHT`] receives posted ahead, as in
//! NCCL.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use rustnet_host::{MAX_IN_FLIGHT, NetContext, RegisteredBuffer, Request};
use rustnet_test::{fill_buffer, verify_buffer};

use crate::transport::{Connection, POLLER, RECEIVER, SENDER, TransportUnderTest};
use crate::{Comparison, compute_median, measure_seconds};

const LATENCY_SAMPLE_COUNT: usize = 16;
/// A throughput sample sends about this much, in at most [`MAX_BURST_MESSAGES`] messages.
const BURST_BYTES: usize = 16 << 20;
const MAX_BURST_MESSAGES: usize = 128;

/// Prints the one-way latency of small messages.
pub fn compare_latency(comparison: &Comparison) -> Result<()> {
    for message_bytes in [8, 512, 4096] {
        let label = format!("one-way latency, {message_bytes} B: us");
        compare_streams(comparison, &label, message_bytes, |stream| {
            let samples = (0..LATENCY_SAMPLE_COUNT).map(|_| stream.measure_latency());
            Ok(compute_median(samples.collect::<Result<Vec<_>>>()?) * 1e6)
        })?;
    }
    Ok(())
}

/// Prints the throughput at each message size.
pub fn compare_throughput(comparison: &Comparison, sizes_kib: &[usize]) -> Result<()> {
    for size_kib in sizes_kib {
        let (label, message_bytes) = (format!("throughput, {size_kib} KiB: MB/s"), size_kib * 1024);
        let message_count = (BURST_BYTES / message_bytes.max(1)).clamp(1, MAX_BURST_MESSAGES);
        compare_streams(comparison, &label, message_bytes, |stream| {
            let (burst_result, duration_seconds) =
                measure_seconds(|| stream.send_burst(message_count));
            burst_result.map(|()| (message_count * message_bytes) as f64 / duration_seconds / 1e6)
        })?;
    }
    Ok(())
}

/// Prints one row of `take_sample`'s values, and verifies the received data after each sample.
fn compare_streams(
    comparison: &Comparison,
    label: &str,
    message_bytes: usize,
    take_sample: impl Fn(&mut Stream) -> Result<f64>,
) -> Result<()> {
    let mut streams =
        comparison.map_transports(|transport| Stream::new(transport, message_bytes))?;
    let mut seed = 0;
    comparison.compare_metrics([label], &mut streams, |stream| {
        let [source, destination] =
            stream.connection.buffers.map(|registered_buffer| registered_buffer.buffer);
        seed += 1;
        fill_buffer(source, seed);
        let sample = take_sample(stream)?;
        verify_buffer(destination, seed).context("the received data differs from the sent data")?;
        Ok([sample])
    })?;
    streams.into_iter().try_for_each(Stream::close_connection)
}

/// One connection and its requests in flight.
struct Stream<'a> {
    transport: &'a TransportUnderTest,
    connection: Connection,
    send_requests: VecDeque<Request>,
    recv_requests: VecDeque<Request>,
}

impl<'a> Stream<'a> {
    fn new(transport: &'a TransportUnderTest, message_bytes: usize) -> Result<Self> {
        let connection = transport.open_connections(1, message_bytes)?.remove(0);
        Ok(Self {
            transport,
            connection,
            send_requests: VecDeque::new(),
            recv_requests: VecDeque::new(),
        })
    }

    fn post_recvs(&mut self) -> rustnet_host::Result<()> {
        let Connection { comms, buffers } = &self.connection;
        while self.recv_requests.len() < MAX_IN_FLIGHT {
            let request = self.transport.net.irecv(comms[RECEIVER], &[(buffers[RECEIVER], 0)])?;
            self.recv_requests.extend(request);
        }
        Ok(())
    }

    /// Returns whether `isend` accepted the message.
    fn try_send(&mut self, message: RegisteredBuffer) -> rustnet_host::Result<bool> {
        let request = self.transport.net.isend(self.connection.comms[SENDER], message, 0)?;
        self.send_requests.extend(request);
        Ok(request.is_some())
    }

    /// Returns the seconds from `isend` to the completion of the receive.
    fn measure_latency(&mut self) -> Result<f64> {
        let (net, message) = (&self.transport.net, self.connection.buffers[SENDER]);
        self.post_recvs()?;
        test_oldest_request(net, &mut self.recv_requests)?;
        let (transfer_result, duration_seconds) = measure_seconds(|| {
            POLLER.poll_until("isend", || Ok(self.try_send(message)?.then_some(())))?;
            POLLER.poll_until("test", || {
                Ok(test_oldest_request(net, &mut self.recv_requests)?.then_some(()))
            })
        });
        POLLER.poll_until("test", || {
            Ok(test_oldest_request(net, &mut self.send_requests)?.then_some(()))
        })?;
        transfer_result?;
        Ok(duration_seconds)
    }

    fn send_burst(&mut self, message_count: usize) -> Result<()> {
        self.transfer_messages(message_count, self.connection.buffers[SENDER], true)
    }

    /// Sends `message` `message_count` times, and waits until both sides have completed.
    fn transfer_messages(
        &mut self,
        message_count: usize,
        message: RegisteredBuffer,
        should_repost_recvs: bool,
    ) -> Result<()> {
        let (net, mut posted_count, mut received_count) = (&self.transport.net, 0, 0);
        Ok(POLLER.poll_until("isend or test", || {
            if should_repost_recvs {
                self.post_recvs()?;
            }
            while posted_count < message_count
                && self.send_requests.len() < MAX_IN_FLIGHT
                && self.try_send(message)?
            {
                posted_count += 1;
            }
            while test_oldest_request(net, &mut self.send_requests)? {}
            while test_oldest_request(net, &mut self.recv_requests)? {
                received_count += 1;
            }
            Ok((received_count == message_count && self.send_requests.is_empty()).then_some(()))
        })?)
    }

    /// Completes the posted receives with empty messages, and closes the connection.
    fn close_connection(mut self) -> Result<()> {
        let empty_message = self.connection.buffers[SENDER].slice(0, 0);
        self.transfer_messages(self.recv_requests.len(), empty_message, false)?;
        self.transport.close_connections(&[self.connection])
    }
}

/// Tests the oldest of `requests`. If it has completed, removes it and returns true.
fn test_oldest_request(
    net: &NetContext,
    requests: &mut VecDeque<Request>,
) -> rustnet_host::Result<bool> {
    let Some(&oldest_request) = requests.front() else { return Ok(false) };
    let is_done = net.test(oldest_request)?.is_some();
    if is_done {
        requests.pop_front();
    }
    Ok(is_done)
}
