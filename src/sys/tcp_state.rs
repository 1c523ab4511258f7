//! What the kernel knows about the remote end of a TCP socket. Each query returns `None` where the
//! kernel does not support it, as in some sandboxes.

use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::time::Duration;

use super::socket::Socket;

/// Returns how many written bytes the remote kernel has not acknowledged (`SIOCOUTQ`).
pub fn count_unacked_bytes(socket: &Socket) -> Option<usize> {
    let mut unacked_bytes: libc::c_int = 0;
    // SAFETY: the kernel writes one `int`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacked_bytes) };
    usize::try_from(unacked_bytes).ok().filter(|_| status == 0)
}

/// Whether any TCP segment has arrived. After `ECONNREFUSED`, that tells an RST from an ICMP error.
pub fn has_received_segment(socket: &Socket) -> Option<bool> {
    let (tcp_info, filled_bytes) = query_tcp_info(socket)?;
    (filled_bytes > offset_of!(libc::tcp_info, tcpi_segs_in)).then_some(tcp_info.tcpi_segs_in > 0)
}

/// Returns the time since the last acknowledgement arrived.
pub fn get_last_ack_age(socket: &Socket) -> Option<Duration> {
    let (tcp_info, _) = query_tcp_info(socket)?;
    Some(Duration::from_millis(tcp_info.tcpi_last_ack_recv.into()))
}

/// Returns `TCP_INFO`, and how many of its bytes the kernel has filled in.
fn query_tcp_info(socket: &Socket) -> Option<(libc::tcp_info, usize)> {
    // SAFETY: all zeros is a valid `tcp_info`, and the kernel fills in no more than `len` bytes.
    unsafe {
        let mut tcp_info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&tcp_info) as libc::socklen_t;
        let (fd, value) = (socket.as_raw_fd(), (&raw mut tcp_info).cast());
        let status = libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut len);
        (status == 0).then_some((tcp_info, len as usize))
    }
}
