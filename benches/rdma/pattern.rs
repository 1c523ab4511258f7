//! NCCL's calls at both ends of one connection, as the `record` script traced them on a GPU.

use anyhow::{Context, Result, bail};

use crate::transport::{RECEIVER, SENDER};

/// The name of each NCCL protocol, and its trace.
pub const TRACES: [(&str, &str); 3] = [
    ("LL", include_str!("patterns/ll")),
    ("LL128", include_str!("patterns/ll128")),
    ("Simple", include_str!("patterns/simple")),
];

/// Message sizes are clamped to this, so that copying the payload does not flush the CPU caches,
/// which a NIC's DMA would not do. On one rail, every size up to 1 MiB takes the same code path.
pub const MAX_MESSAGE_BYTES: usize = 32 << 10;

/// One traced call of the plugin.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    /// `isend` of `message_bytes` bytes.
    Send { message_bytes: usize },
    /// `irecv` of `message_bytes` bytes. `is_gpu_polled` means `NCCL_NET_OPTIONAL_RECV_COMPLETION`.
    Recv { message_bytes: usize, is_gpu_polled: bool },
    /// A `test` that completed the oldest request of the side with this index.
    TestDone(usize),
    /// One or more consecutive `test` calls that did not complete it.
    TestPending(usize),
}

/// Parses whitespace-separated tokens of the form `NAME` or `NAME:BYTES`.
pub fn parse_trace(trace: &str) -> Result<Vec<Call>> {
    trace.split_whitespace().map(parse_call).collect()
}

fn parse_call(token: &str) -> Result<Call> {
    let (name, message_bytes) = token.split_once(':').unwrap_or((token, "0"));
    let message_bytes =
        message_bytes.parse().with_context(|| format!("invalid size in trace token {token:?}"))?;
    let message_bytes = MAX_MESSAGE_BYTES.min(message_bytes);
    Ok(match name {
        "isend" => Call::Send { message_bytes },
        "irecv" => Call::Recv { message_bytes, is_gpu_polled: false },
        "irecv_optional" => Call::Recv { message_bytes, is_gpu_polled: true },
        "send_done" => Call::TestDone(SENDER),
        "recv_done" => Call::TestDone(RECEIVER),
        "send_pending" => Call::TestPending(SENDER),
        "recv_pending" => Call::TestPending(RECEIVER),
        _ => bail!("unknown call in trace token {token:?}"),
    })
}
