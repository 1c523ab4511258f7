//! The interface between a connection and its path, and the RDMA and TCP implementations of it.

pub mod fault;
mod path;
pub mod rdma;
mod tag_matcher;
pub mod tcp;

pub use fault::{FailureSummary, PathFault, make_truncation_error};
pub use path::{
    DeliveryState, Path, PathInfo, PathKind, RecvCallback, RecvDescriptor, RecvPath,
    SendDescriptor, SendPath, TransportEvent,
};
pub use tag_matcher::TagMatcher;

pub use crate::wire::cts::{Cts, MAX_INFLIGHT, MAX_MESSAGE_BYTES, MAX_RAILS, MAX_RECVS, RailKeys};
