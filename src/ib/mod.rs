//! InfiniBand and RoCE devices: HCAs, their ports and addresses, the MR cache, and loopback QPs.

pub mod address;
pub mod address_settings;
pub mod buffer_pool;
pub mod config;
pub mod discovery;
pub mod excluded_port;
pub mod hca;
pub mod loopback;
pub mod mr_cache;
pub mod port;
pub mod port_error;
pub mod qp;
mod registration;
pub mod topology;
mod topology_file;
