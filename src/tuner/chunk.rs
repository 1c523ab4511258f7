//! Validates a profile's `chunk_bytes`, which NCCL caps only to the protocol's buffer size.

use std::sync::atomic::{AtomicU32, Ordering};

use tracing::warn;

use super::config::{Algorithm, Collective, Protocol};

/// The arguments of NCCL's `getChunkSize`.
#[derive(Clone, Copy)]
pub struct ChunkQuery {
    /// `collType`.
    pub collective: Collective,
    /// `nBytes`.
    pub message_bytes: usize,
    /// The algorithm that NCCL has selected.
    pub algorithm: Algorithm,
    /// The protocol that NCCL has selected.
    pub protocol: Protocol,
    /// The chunk size that NCCL has computed.
    pub nccl_chunk_bytes: usize,
}

impl ChunkQuery {
    /// Returns `requested_bytes` if NCCL can use it. Otherwise warns once for each algorithm.
    pub(super) fn validate_override(self, requested_bytes: usize) -> Option<usize> {
        // Global, like the log: all communicators share the warnings.
        static WARNED_ALGORITHMS: AtomicU32 = AtomicU32::new(0);
        let Some(reason) = self.find_rejection_reason(requested_bytes) else {
            return Some(requested_bytes);
        };
        let Self { collective, algorithm, protocol, nccl_chunk_bytes, .. } = self;
        let algorithm_bit = 1 << algorithm as u32;
        if WARNED_ALGORITHMS.fetch_or(algorithm_bit, Ordering::Relaxed) & algorithm_bit == 0 {
            warn!(
                "chunk_bytes={requested_bytes} is not applied to {collective} with \
                 {algorithm}/{protocol}, which keeps NCCL's {nccl_chunk_bytes}: {reason}"
            );
        }
        None
    }

    fn find_rejection_reason(self, requested_bytes: usize) -> Option<&'static str> {
        use Algorithm::*;
        use Collective::*;
        match (self.algorithm, self.protocol, self.collective) {
            _ if requested_bytes == self.nccl_chunk_bytes => None,
            // The kernel derives its minimum slice from the step size, and the proxy from the chunk
            // size. `getChunkSize` is not told whether buffers are registered. One node is no
            // exception: NCCL connects two local GPUs through NICs where that is faster than PCIe.
            (Ring, Protocol::Simple, AllReduce | AllGather | Broadcast) => Some(
                "on buffers registered with the network, the kernel and the proxy would compute \
                 different slice sizes",
            ),
            (Ring | Tree, ..) => None,
            // NCCL applies these algorithms' own limits, such as `nvlsChunkSize`, before it calls
            // the tuner. Its value is therefore the only known upper bound.
            (Nvls | NvlsTree | Pat | CollNetDirect | CollNetChain, ..) => (requested_bytes
                > self.nccl_chunk_bytes)
                .then_some("a larger chunk could overrun this algorithm's buffer slots"),
        }
    }
}
