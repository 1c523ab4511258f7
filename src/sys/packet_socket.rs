//! A `SOCK_SEQPACKET` socket pair that carries serialized messages and descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType, recvmsg, sendmsg, shutdown,
    socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::process::CloseOnFork;

const MAX_MESSAGE_BYTES: usize = 2048;
const MAX_FD_COUNT: usize = 2;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_FD_COUNT));

/// One end of a socket pair. Forked children close it.
pub struct PacketSocket(CloseOnFork<OwnedFd>);

impl From<OwnedFd> for PacketSocket {
    fn from(fd: OwnedFd) -> Self {
        Self(CloseOnFork::new(fd))
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl PacketSocket {
    /// Returns two connected sockets.
    pub fn create_pair() -> io::Result<(Self, Self)> {
        let (first_fd, second_fd) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((first_fd.into(), second_fd.into()))
    }

    /// Makes [`Self::send_message`] and [`Self::receive_message`] fail with `TimedOut` after
    /// `timeout`.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        set_socket_timeout(self, Timeout::Send, Some(timeout))?;
        Ok(set_socket_timeout(self, Timeout::Recv, Some(timeout))?)
    }

    /// Sends `message` with duplicates of up to two `fds`. Never raises SIGPIPE.
    pub fn send_message(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        let payload =
            [IoSlice::new(postcard::to_slice(message, &mut buffer).map_err(io::Error::other)?)];
        let mut control_buffer = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut control_buffer);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        retry_on_intr(|| sendmsg(self, &payload, &mut control, SendFlags::NOSIGNAL))
            .map(drop)
            .map_err(convert_errno)
    }

    /// Blocks for the next message and its descriptors. Fails with `UnexpectedEof` after a shutdown.
    pub fn receive_message<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        let mut control_buffer = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
        let receive_packet = || {
            recvmsg(
                self,
                &mut [IoSliceMut::new(&mut buffer)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        let received_bytes = retry_on_intr(receive_packet).map_err(convert_errno)?.bytes;
        let mut fds = Vec::new();
        for control_message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received_fds) = control_message {
                fds.extend(received_fds);
            }
        }
        if received_bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok((postcard::from_bytes(&buffer[..received_bytes]).map_err(io::Error::other)?, fds))
    }

    /// Wakes every thread that is blocked on either socket.
    pub fn shut_down(&self) {
        _ = shutdown(self, Shutdown::Both);
    }

    /// Blocks until the peer has closed its socket, or either has been shut down.
    pub fn wait_for_shutdown(&self) {
        _ = retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::RDHUP)], None));
    }
}

fn convert_errno(errno: rustix::io::Errno) -> io::Error {
    if errno == rustix::io::Errno::AGAIN { io::ErrorKind::TimedOut.into() } else { errno.into() }
}
