//! Counts the processes of a group by the names of abstract Unix sockets that carry no traffic.
//!
//! Unlike a file, such a name disappears with its process, and the count needs no launcher
//! variable.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::sys::generate_random;
use crate::sys::process::CloseOnFork;

/// This process's membership of `N` groups, which ends when the value is dropped.
pub struct Presence<const N: usize> {
    /// Each group's part of the socket's name.
    name_parts: [String; N],
    _socket: Option<CloseOnFork<UnixDatagram>>,
}

impl<const N: usize> Presence<N> {
    /// Joins each group. All of `group_names` together must fit in about 80 bytes.
    pub fn join_groups(group_names: [String; N]) -> Self {
        let name_parts = group_names.map(|group_name| format!("-{group_name}"));
        let name = format!("rustnet{}-{:x}", name_parts.concat(), generate_random::<u64>());
        let socket = SocketAddr::from_abstract_name(name)
            .and_then(|address| UnixDatagram::bind_addr(&address));
        Self { name_parts, _socket: socket.ok().map(CloseOnFork::new) }
    }

    /// Returns the number of members of each group, at least 1. Reads all of `/proc/net/unix`.
    pub fn count_members(&self) -> [usize; N] {
        let socket_table = fs::read_to_string("/proc/net/unix").unwrap_or_default();
        self.name_parts.each_ref().map(|name_part| socket_table.matches(name_part).count().max(1))
    }
}
