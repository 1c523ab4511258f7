//! Every type that crosses the network, as plain data.
//!
//! Messages are serialized with postcard, which sends no names: the order of fields and variants is
//! the format. Any change to it needs a new `WIRE_VERSION` in [`handle`].

pub mod address;
pub mod control;
pub mod cts;
pub mod frame;
pub mod handle;
pub mod handshake;
pub mod message;
pub mod peer_info;
pub mod port_error;
pub mod qp_connect;
mod text;
