//! The main TCP stream that a receiver holds until the sender migrates to it.

use std::mem::MaybeUninit;

use crate::sys::socket::Socket;

/// The stream with the highest [`StreamId::attempt_number`](crate::wire::handle::StreamId::attempt_number) so
/// far. Streams are ordered neither with each other nor with control messages.
#[derive(Default)]
pub struct PendingStream {
    attempt_number: u32,
    socket: Option<Socket>,
}

impl PendingStream {
    /// Keeps the non-blocking `socket`, unless a stream of a later attempt has arrived.
    pub fn insert(&mut self, attempt_number: u32, socket: Socket) {
        if attempt_number > self.attempt_number {
            *self = Self { attempt_number, socket: Some(socket) };
        }
    }

    /// Handles `CancelMigration`. The stream may belong to the sender's next round, so it is dropped
    /// only if the sender has closed it. Otherwise the next stream or migration drops it.
    pub fn handle_cancel(&mut self) {
        self.socket.take_if(|socket| matches!(socket.peek(&mut [MaybeUninit::uninit()]), Ok(0)));
    }

    /// Removes the stream, and returns it with its attempt.
    pub fn take(&mut self) -> Option<(u32, Socket)> {
        Some((self.attempt_number, self.socket.take()?))
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    /// Inserts a stream of `attempt_number`, and returns the sender's end.
    fn connect_stream(pending_stream: &mut PendingStream, attempt_number: u32) -> socket2::Socket {
        let (sender_socket, receiver_socket) =
            socket2::Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        pending_stream.insert(attempt_number, Socket::new(receiver_socket));
        sender_socket
    }

    #[test]
    fn stream_survives_the_cancel_and_the_stream_of_an_earlier_round() {
        let mut pending_stream = PendingStream::default();
        let _sender_socket = connect_stream(&mut pending_stream, 2);
        pending_stream.handle_cancel();
        connect_stream(&mut pending_stream, 1);
        assert_eq!(pending_stream.take().map(|(attempt_number, _)| attempt_number), Some(2));
    }

    #[test]
    fn cancel_drops_a_stream_that_the_sender_has_closed() {
        let mut pending_stream = PendingStream::default();
        connect_stream(&mut pending_stream, 1).shutdown(std::net::Shutdown::Write).unwrap();
        pending_stream.handle_cancel();
        assert!(pending_stream.take().is_none());
    }
}
