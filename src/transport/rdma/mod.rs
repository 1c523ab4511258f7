//! The RDMA transport: RC QPs, a CTS FIFO, and RDMA writes with immediate data.
//!
//! | NCCL's `net_ib` | Here |
//! |---|---|
//! | `ncclIbPostFifo` | `RdmaRecvPath::post_cts` in [`receive`] |
//! | `ncclIbIsend` reading the CTS FIFO | `RdmaSendPath::poll_cts` in [`send`] |
//! | `ncclIbMultiSend` | `RdmaSendPath::post_whole_message` and `post_stripes` in [`send`] |
//! | `ncclIbTest` | `QpSet::poll` in [`qp_set`] |
//! | `ncclIbConnect`, `ncclIbAccept` | `QpSet::create_initiator`, `QpSet::create_responder` |
//! | `ncclIbQpRtr`, `ncclIbQpRts` | [`connect_qp`](crate::ib::qp::connect_qp) |

mod config;
mod control_buffer;
pub(crate) mod cts_codec;
mod imm_data;
pub mod qp_set;
mod rail_weights;
pub mod receive;
pub mod send;

pub use config::RdmaConfig;
