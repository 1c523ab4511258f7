//! Socket options, and I/O on a caller's buffers, which must not be borrowed as slices.

use std::io;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;

use super::address_range::AddressRange;
use super::process::CloseOnFork;

/// A non-blocking socket.
pub type Socket = CloseOnFork<socket2::Socket>;

/// The segments of one `sendmsg` call.
#[derive(Default)]
pub struct IoVecList<'a> {
    iovecs: ArrayVec<libc::iovec, 32>,
    _headers: PhantomData<&'a [u8]>,
}

impl<'a> IoVecList<'a> {
    /// Whether another [`push`](Self::push) fits.
    pub fn has_capacity(&self) -> bool {
        self.iovecs.remaining_capacity() >= 2
    }

    /// Appends `header` and `payload`. Panics if they do not fit.
    ///
    /// # Safety
    /// `payload` must stay readable until [`send_batch`](Self::send_batch) has returned.
    pub unsafe fn push(&mut self, header: &'a [u8], payload: AddressRange) {
        let segments =
            [(header.as_ptr().cast_mut(), header.len()), (payload.as_mut_ptr(), payload.len())];
        let segments = segments.into_iter().filter(|(_, len)| *len > 0);
        self.iovecs.extend(segments.map(|(start_pointer, iov_len)| libc::iovec {
            iov_base: start_pointer.cast(),
            iov_len,
        }));
    }

    /// Calls `sendmsg` with `MSG_NOSIGNAL`, and returns the number of bytes sent.
    pub fn send_batch(mut self, socket: &Socket) -> io::Result<usize> {
        // SAFETY: a zeroed `msghdr` is valid.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = self.iovecs.as_mut_ptr();
        message.msg_iovlen = self.iovecs.len() as _;
        // SAFETY: each segment is borrowed or covered by `push`'s contract, and is only read.
        check_ssize(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) })
    }
}

/// Calls `recv` into `buffer`, and returns the number of bytes received.
///
/// # Safety
/// `buffer` must be writable host memory, with no Rust reference into it.
pub unsafe fn receive_bytes(socket: &Socket, buffer: AddressRange) -> io::Result<usize> {
    // SAFETY: the caller guarantees that `buffer` is writable.
    check_ssize(unsafe {
        libc::recv(socket.as_raw_fd(), buffer.as_mut_ptr().cast(), buffer.len(), 0)
    })
}

/// Discards up to `len` bytes that were read with `MSG_PEEK`, and returns their number.
pub fn discard_bytes(socket: &Socket, len: usize) -> io::Result<usize> {
    // SAFETY: on a TCP socket `MSG_TRUNC` makes the kernel write nothing.
    check_ssize(unsafe {
        libc::recv(socket.as_raw_fd(), std::ptr::null_mut(), len, libc::MSG_TRUNC)
    })
}

fn check_ssize(return_value: isize) -> io::Result<usize> {
    usize::try_from(return_value).map_err(|_| io::Error::last_os_error())
}

/// Maps the `io_result` of a read or write: `WouldBlock` and `Interrupted` become 0 bytes, and the
/// end of the stream becomes `UnexpectedEof`.
pub fn map_would_block(io_result: io::Result<usize>) -> io::Result<usize> {
    match io_result {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error)
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
        {
            Ok(0)
        }
        io_result => io_result,
    }
}

/// Sets `IP_BIND_ADDRESS_NO_PORT`, so that `bind` leaves the choice of port to `connect`.
pub fn set_bind_address_no_port(socket: &Socket) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)
}

/// Sets `TCP_DEFER_ACCEPT`, so that `accept` returns a connection only when it has data, or after
/// about `duration_seconds`.
pub fn set_defer_accept(listener: &Socket, duration_seconds: i32) -> io::Result<()> {
    set_option(listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, duration_seconds)
}

/// Returns the index of the interface on which an accepted socket's handshake arrived.
pub fn get_ingress_index(socket: &socket2::Socket, is_ipv4: bool) -> Option<u32> {
    // Linux stores it in the field for the multicast interface, which TCP does not use.
    if !is_ipv4 {
        return socket.multicast_if_v6().ok().filter(|index| *index != 0);
    }
    #[repr(C)]
    struct PacketOptions(libc::cmsghdr, libc::in_pktinfo);
    set_option(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1).ok()?;
    // SAFETY: `PacketOptions` has only integers.
    let PacketOptions(header, packet_info) =
        unsafe { query_option(socket, libc::IPPROTO_IP, libc::IP_PKTOPTIONS) };
    (header.cmsg_type == libc::IP_PKTINFO && packet_info.ipi_ifindex > 0)
        .then_some(packet_info.ipi_ifindex as u32)
}

fn set_option(socket: &socket2::Socket, level: i32, option: i32, value: i32) -> io::Result<()> {
    let (value_pointer, len) = ((&raw const value).cast(), size_of_val(&value) as _);
    // SAFETY: the kernel reads no more than `len` bytes, and `value` outlives the call.
    let return_code =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value_pointer, len) };
    check_ssize(return_code as isize).map(drop)
}

/// Returns `TCP_INFO`. A field that the kernel lacks is 0.
pub fn query_tcp_info(socket: &Socket) -> libc::tcp_info {
    // SAFETY: `tcp_info` has only integers.
    unsafe { query_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }
}

/// Returns the size of the packets that TCP has sent and that have not left the host.
pub fn query_queued_bytes(socket: &Socket) -> u32 {
    // SAFETY: it is an array of integers.
    let memory_info: [u32; libc::SK_MEMINFO_WMEM_ALLOC as usize + 1] =
        unsafe { query_option(socket, libc::SOL_SOCKET, libc::SO_MEMINFO) };
    memory_info[libc::SK_MEMINFO_WMEM_ALLOC as usize]
}

/// Returns the value of an option. What the kernel does not fill in is 0.
///
/// # Safety
/// Any bytes must be a valid `Value`.
unsafe fn query_option<Value>(socket: &socket2::Socket, level: i32, option: i32) -> Value {
    // SAFETY: the caller guarantees that any bytes are valid, and the kernel writes at most `len`.
    unsafe {
        let (mut value, mut len) =
            (std::mem::zeroed::<Value>(), size_of::<Value>() as libc::socklen_t);
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut value).cast(), &mut len);
        value
    }
}
