//! Carries handles and results between two processes, as NCCL's bootstrap does.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;

use serde::{Serialize, de::DeserializeOwned};

const MAX_LINE_BYTES: u64 = 1 << 20;

/// One JSON value per line, over a connected stream socket.
pub struct BootstrapChannel(BufReader<File>);

impl BootstrapChannel {
    /// Takes ownership of `socket`, which must be in blocking mode.
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self(BufReader::new(File::from(socket.into())))
    }

    /// Writes `value` as one line.
    pub fn send_value(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.write_line(Ok(value))
    }

    /// Makes the peer's next `receive_value` fail with `reason`. A write error is ignored.
    pub fn send_error(&mut self, reason: &str) {
        let _ = self.write_line(Err::<(), _>(reason));
    }

    fn write_line(&mut self, message: Result<impl Serialize, &str>) -> io::Result<()> {
        let mut line = serde_json::to_vec(&message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    /// Blocks until a value arrives. Fails at end of file, or after the peer's `send_error`.
    pub fn receive_value<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        if self.0.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the peer closed the bootstrap channel",
            ));
        }
        let message: Result<T, String> = serde_json::from_slice(&line)?;
        message.map_err(|reason| io::Error::other(reason.replace(char::is_control, " ")))
    }

    /// Sends `value`, and returns the one that the peer sent.
    pub fn exchange_value<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> io::Result<T> {
        // If the peer has exited, an error that it sent first is more useful than EPIPE.
        let send_result = self.send_value(value);
        let peer_message = self.receive_value()?;
        send_result?;
        Ok(peer_message)
    }
}
