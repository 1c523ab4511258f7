//! The operations that a TCP path needs from a stream, and their implementation by a kernel socket.

#![allow(unsafe_code)]

use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, recv};
use socket2::TcpKeepalive;

use crate::netif::egress::find_payload_interface;
use crate::sys::address_range::AddressRange;
use crate::sys::socket::{self, IoVecList, Socket};
use crate::wire::control::Role;

/// Gathering saves a system call, which matters only next to a payload up to this size.
const MAX_GATHERED_PAYLOAD_BYTES: usize = 64 << 10;
/// The shortest that the kernel allows.
pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The most that the kernel allows.
const MAX_KEEPALIVE_PROBES: u32 = 127;
/// `tcpi_state`. A kernel without `TCP_INFO` leaves it 0.
const TCP_ESTABLISHED: u8 = 1;

/// The state of a [`ByteStream`] in the kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamStatus {
    /// The stream was reset, or the peer has closed it. Unread input may remain.
    pub is_closed: bool,
    /// Data or probes are being retransmitted for lack of an acknowledgement.
    pub is_retransmitting: bool,
    /// Written data is waiting for the network, as opposed to the receiver.
    pub has_unacked_segments: bool,
    /// The peer's kernel has not acknowledged every segment that was sent.
    pub has_segments_in_flight: bool,
    /// The time since the last segment from the peer.
    pub recv_idle_duration: Duration,
    /// The shortest round-trip time seen.
    pub min_rtt: Duration,
    /// The path MTU in bytes.
    pub mtu: u32,
    /// The peer has acknowledged more bytes than one segment holds.
    pub has_delivered_full_segment: bool,
}

/// What holds up the bytes that have been written to a [`ByteStream`].
#[derive(Clone, Copy, Debug, Default)]
pub struct SendBacklog {
    /// TCP has not sent all of them.
    pub has_unsent_bytes: bool,
    /// Packets are waiting in the host's queueing discipline or in the device.
    pub has_queued_packets: bool,
    /// The receiver's window is full.
    pub is_receiver_limited: bool,
    /// Both ends are on one address, so no packet can queue outside this host.
    pub is_loopback: bool,
    /// The kernel's last estimate, in bytes per second.
    pub delivery_rate: u64,
    /// The smoothed round-trip time.
    pub rtt: Duration,
}

/// A part of a gather write. Either member may be empty.
pub struct Segment<'a> {
    /// Written first.
    pub header: &'a [u8],
    /// Written after `header`.
    pub payload: AddressRange,
}

/// A connected, non-blocking byte stream.
///
/// Each transfer returns its byte count as `recv(2)` and `send(2)` do: it may be partial, it is a
/// `WouldBlock` error if nothing can be moved now, and 0 means the end of the stream.
pub trait ByteStream: Send + Sync {
    /// Writes a prefix of the concatenation of `segments`.
    ///
    /// # Safety
    /// Each payload must be readable host memory.
    unsafe fn write_segments<'a>(
        &self,
        segments: impl Iterator<Item = Segment<'a>>,
    ) -> io::Result<usize>;

    /// Reads directly into a caller's buffer.
    ///
    /// # Safety
    /// `target` must be writable host memory, with no Rust reference into it.
    unsafe fn read_into_range(&self, target: AddressRange) -> io::Result<usize>;

    /// Reads into `target`.
    fn read_bytes(&self, target: &mut [u8]) -> io::Result<usize>;

    /// As [`read_bytes`](Self::read_bytes), but leaves the bytes in the stream.
    fn peek_bytes(&self, target: &mut [u8]) -> io::Result<usize>;

    /// Removes up to `byte_count` bytes that have been peeked.
    fn discard_bytes(&self, byte_count: usize) -> io::Result<usize>;

    /// Returns what the kernel knows about the stream.
    fn query_status(&self) -> StreamStatus;

    /// Returns what is holding up written bytes.
    fn query_backlog(&self) -> SendBacklog;

    /// Returns the time by the clock that the stream runs on.
    fn read_clock(&self) -> Instant {
        Instant::now()
    }

    /// Starts or stops a keepalive probe each second.
    fn set_probing(&self, is_probing: bool);

    /// Returns the path's label for messages, sender first. `role` is that of the local end.
    fn describe_route(&self, role: Role) -> String;

    /// Returns the name of the local interface that carries the payload.
    fn find_interface(&self, role: Role) -> Option<String>;
}

impl ByteStream for Socket {
    #[inline]
    unsafe fn write_segments<'a>(
        &self,
        segments: impl Iterator<Item = Segment<'a>>,
    ) -> io::Result<usize> {
        let mut iovecs = IoVecList::default();
        for Segment { header, payload } in segments {
            // SAFETY: the caller guarantees that the payload is readable during this call.
            unsafe { iovecs.push(header, payload) };
            if !iovecs.has_capacity() || payload.len() > MAX_GATHERED_PAYLOAD_BYTES {
                break;
            }
        }
        iovecs.send_batch(self)
    }

    #[inline]
    unsafe fn read_into_range(&self, target: AddressRange) -> io::Result<usize> {
        // SAFETY: the contracts are the same.
        unsafe { socket::receive_bytes(self, target) }
    }

    #[inline]
    fn read_bytes(&self, target: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&**self, target, RecvFlags::empty())?.0)
    }

    #[inline]
    fn peek_bytes(&self, target: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&**self, target, RecvFlags::PEEK)?.0)
    }

    #[inline]
    fn discard_bytes(&self, byte_count: usize) -> io::Result<usize> {
        socket::discard_bytes(self, byte_count)
    }

    fn query_status(&self) -> StreamStatus {
        let tcp_info = socket::query_tcp_info(self);
        let recv_idle_ms = tcp_info.tcpi_last_ack_recv.min(tcp_info.tcpi_last_data_recv);
        // A sandboxed kernel may report only the smoothed time.
        let min_rtt_us =
            if tcp_info.tcpi_min_rtt > 0 { tcp_info.tcpi_min_rtt } else { tcp_info.tcpi_rtt };
        StreamStatus {
            is_closed: tcp_info.tcpi_state > TCP_ESTABLISHED,
            // One probe is unanswered for a round trip in any case.
            is_retransmitting: tcp_info.tcpi_retransmits > 0 || tcp_info.tcpi_probes > 1,
            // The ACK of a single segment may only be delayed.
            has_unacked_segments: tcp_info.tcpi_unacked > 1 || tcp_info.tcpi_retransmits > 0,
            has_segments_in_flight: tcp_info.tcpi_unacked > 0,
            recv_idle_duration: Duration::from_millis(recv_idle_ms.into()),
            min_rtt: Duration::from_micros(min_rtt_us.into()),
            mtu: tcp_info.tcpi_pmtu,
            has_delivered_full_segment: tcp_info.tcpi_bytes_acked
                > u64::from(tcp_info.tcpi_snd_mss),
        }
    }

    fn query_backlog(&self) -> SendBacklog {
        let has_queued_packets = socket::query_queued_bytes(self) > 0;
        let tcp_info = socket::query_tcp_info(self);
        let next_window_bytes =
            (u64::from(tcp_info.tcpi_unacked) + 1) * u64::from(tcp_info.tcpi_snd_mss);
        SendBacklog {
            has_unsent_bytes: tcp_info.tcpi_notsent_bytes > 0,
            has_queued_packets,
            // Before Linux 5.4 the window reads as 0, so only queued packets count there.
            is_receiver_limited: next_window_bytes > u64::from(tcp_info.tcpi_snd_wnd),
            is_loopback: get_ip(self.local_addr()) == get_ip(self.peer_addr()),
            delivery_rate: tcp_info.tcpi_delivery_rate,
            rtt: Duration::from_micros(tcp_info.tcpi_rtt.into()),
        }
    }

    fn set_probing(&self, is_probing: bool) {
        let keepalive = TcpKeepalive::new()
            .with_time(PROBE_INTERVAL)
            .with_interval(PROBE_INTERVAL)
            .with_retries(MAX_KEEPALIVE_PROBES);
        // Without it, only a stall with data in flight is detected.
        _ = if is_probing { self.set_tcp_keepalive(&keepalive) } else { self.set_keepalive(false) };
    }

    fn describe_route(&self, role: Role) -> String {
        let (local_ip, peer_ip) = (format_ip(self.local_addr()), format_ip(self.peer_addr()));
        match role {
            Role::Sender => format!("TCP, {local_ip} to {peer_ip}"),
            Role::Receiver => format!("TCP, {peer_ip} to {local_ip}"),
        }
    }

    fn find_interface(&self, role: Role) -> Option<String> {
        find_payload_interface(self, role == Role::Sender)
    }
}

fn get_ip(address: io::Result<socket2::SockAddr>) -> Option<IpAddr> {
    Some(address.ok()?.as_socket()?.ip())
}

fn format_ip(address: io::Result<socket2::SockAddr>) -> String {
    get_ip(address).map_or("?".into(), |ip| ip.to_string())
}
