//! Creates non-blocking TCP sockets with the options that all of ours have, and reads from them.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, TcpKeepalive, Type};

use super::config::SocketConfig;
use super::session::MIN_KEEPALIVE_OUTAGE;
use crate::netif::Interface;
use crate::netif::egress::Binding;
use crate::sys::socket::{Socket, map_would_block, set_bind_address_no_port, set_defer_accept};

const KEEPALIVE_INTERVALS_PER_TIMEOUT: u64 = 12;
/// The default MSS of IPv4, which passes any hop. A client's MSS limits both directions.
pub const CONTROL_SEGMENT_BYTES: u16 = 536;
/// A working control socket has had an acknowledgement within this time, if only of a keepalive.
pub const MAX_HEALTHY_ACK_AGE: Duration = Duration::from_millis(2600);
const CONTROL_KEEPALIVE_IDLE: Duration = Duration::from_secs(2);
const KEEPALIVE_PROBE_INTERVAL: Duration = Duration::from_secs(1);
const DEFER_ACCEPT_SECONDS: i32 = 3;

fn create_socket(address: SocketAddr, config: &SocketConfig) -> io::Result<Socket> {
    let (domain, socket_type) = (Domain::for_address(address), Type::STREAM.nonblocking());
    let socket = Socket::new(socket2::Socket::new(domain, socket_type, None)?);
    socket.set_tcp_nodelay(true)?;
    if let Some(size_bytes) = config.send_buffer_bytes {
        socket.set_send_buffer_size(size_bytes)?;
    }
    if let Some(size_bytes) = config.recv_buffer_bytes {
        socket.set_recv_buffer_size(size_bytes)?;
    }
    if let Some(segment_bytes) = config.max_segment_bytes {
        // Sandboxed kernels may lack the option.
        _ = socket.set_tcp_mss(segment_bytes.into());
    }
    Ok(socket)
}

/// The kernel answers keepalive probes even for a stopped process, so only a dead host fails them.
/// `timeout` is checked only when a probe is due, so it can be exceeded by one interval.
fn build_keepalive(timeout: Duration) -> TcpKeepalive {
    let interval_seconds = (timeout.as_secs() / KEEPALIVE_INTERVALS_PER_TIMEOUT).max(1);
    let probe_count = (timeout.as_secs() / interval_seconds).saturating_sub(1).max(1) as u32;
    let interval = Duration::from_secs(interval_seconds);
    TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(probe_count)
}

fn build_fast_keepalive(idle_duration: Duration, probe_count: u32) -> TcpKeepalive {
    let keepalive = TcpKeepalive::new().with_time(idle_duration);
    keepalive.with_interval(KEEPALIVE_PROBE_INTERVAL).with_retries(probe_count)
}

/// Makes `socket` fail once the remote kernel has been silent for `timeout`. Sandboxed kernels may
/// lack the options.
pub fn set_handshake_timeout(socket: &Socket, timeout: Duration) {
    let keepalive = build_fast_keepalive(KEEPALIVE_PROBE_INTERVAL, timeout.as_secs() as u32);
    _ = socket.set_tcp_keepalive(&keepalive);
    _ = socket.set_tcp_user_timeout(Some(timeout));
}

/// Sets the timeouts of an authenticated control socket. The kernel watches an idle one, which
/// wakes no thread, and the session watches one that has sent bytes.
pub fn configure_control_socket(socket: &Socket) {
    let probe_count = MIN_KEEPALIVE_OUTAGE.as_secs() as u32;
    _ = socket.set_tcp_keepalive(&build_fast_keepalive(CONTROL_KEEPALIVE_IDLE, probe_count));
    _ = socket.set_tcp_user_timeout(None);
}

/// Undoes [`set_handshake_timeout`] on an authenticated payload stream.
pub fn configure_stream(socket: &Socket, config: &SocketConfig) {
    _ = socket.set_tcp_keepalive(&build_keepalive(config.keepalive_timeout));
    _ = socket.set_tcp_user_timeout(None);
}

/// Sets the scope id of a link-local IPv6 `address`, which is ambiguous without one.
fn add_scope_id(mut address: SocketAddr, interface: &Interface) -> SocketAddr {
    if let SocketAddr::V6(address) = &mut address
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(interface.index);
    }
    address
}

fn bind_socket(socket: &Socket, interface: &Interface, binding: Binding) -> io::Result<()> {
    if binding == Binding::Device {
        // Before Linux 5.7, and under `ip vrf exec`, this needs CAP_NET_RAW.
        socket.bind_device(Some(interface.device_name().as_bytes()))?;
    }
    if binding != Binding::Unbound {
        socket.bind(&add_scope_id((interface.address(), 0).into(), interface).into())?;
    }
    Ok(())
}

/// Listens on an ephemeral port of `interface`, and returns the socket and its address. Accepted
/// sockets inherit its options and its binding.
pub fn listen_on_address(
    interface: &Interface,
    binding: Binding,
    config: &SocketConfig,
) -> io::Result<(Socket, SocketAddr)> {
    let socket = create_socket((interface.address(), 0).into(), config)?;
    socket.set_tcp_keepalive(&build_keepalive(config.keepalive_timeout))?;
    bind_socket(&socket, interface, binding)?;
    // With TCP_DEFER_ACCEPT a peer is accepted together with its handshake, so clients that send
    // nothing cannot evict it. Sandboxed kernels may lack the option.
    _ = set_defer_accept(&socket, DEFER_ACCEPT_SECONDS);
    socket.listen(i32::MAX)?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
    Ok((socket, address))
}

/// Starts a non-blocking connect from `interface` to `remote`.
pub fn start_connect(
    interface: &Interface,
    binding: Binding,
    remote: SocketAddr,
    config: &SocketConfig,
) -> io::Result<Socket> {
    let socket = create_socket(remote, config)?;
    // Without IP_BIND_ADDRESS_NO_PORT, each bound socket reserves an ephemeral port for all
    // destinations. Sandboxed kernels lack the option.
    _ = set_bind_address_no_port(&socket);
    bind_socket(&socket, interface, binding)?;
    match socket.connect(&add_scope_id(remote, interface).into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Appends the available bytes to `buffer` until its length is `target_len`, and returns whether it
/// is. The end of the stream is an `UnexpectedEof` error.
pub fn read_to_length(
    socket: &Socket,
    buffer: &mut Vec<u8>,
    target_len: usize,
) -> io::Result<bool> {
    match (&**socket).take((target_len - buffer.len()) as u64).read_to_end(buffer) {
        Ok(_) if buffer.len() == target_len => Ok(true),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error) => map_would_block(Err(error)).map(|_| false),
    }
}
