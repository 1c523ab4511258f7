//! Establishing and closing connections.

use std::ffi::c_void;
use std::ptr::null_mut;

use rustnet_bindings::nccl;
use serde::{Deserialize, Serialize};

use crate::error::ensure_contract;
use crate::plugin::{call_plugin, to_pointer};
use crate::{NetContext, Result};

const HANDLE_BYTES: usize = nccl::NCCL_NET_HANDLE_MAXSIZE as usize;
/// The contents of a handle before `listen`. NCCL does not guarantee zeros.
const POISON_BYTE: u8 = 0xd1;

/// What `listen` wrote for the peer's `connect`, which may keep its own state in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handle(pub Vec<u8>);

/// The plugin's `listenComm` pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listener(pub usize);

/// The plugin's `sendComm` or `recvComm` pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Comm(pub usize);

impl NetContext {
    /// Calls `listen`, and returns the handle for the peer's `connect`.
    pub fn listen(&self, device: i32) -> Result<(Listener, Handle)> {
        let mut bytes = vec![POISON_BYTE; 2 * HANDLE_BYTES];
        let (handle, mut listener) = (bytes.as_mut_ptr().cast(), null_mut());
        call_plugin!(self.plugin, listen {
            V6 | V7 | V8 | V9 | V10 => (device, handle, &mut listener),
            V11 | V12 => (to_pointer(self.context), device, handle, &mut listener),
        })?;
        let guard_bytes = bytes.split_off(HANDLE_BYTES);
        ensure_contract(
            "listen",
            guard_bytes == [POISON_BYTE; HANDLE_BYTES],
            "a handle has only 128 bytes",
        )?;
        ensure_contract("listen", !listener.is_null(), "a listener must be returned at once")?;
        Ok((Listener(listener.expose_provenance()), Handle(bytes)))
    }

    /// Returns `None` until the connection is established. Retry with the same `handle`.
    pub fn connect(&self, device: i32, handle: &mut Handle) -> Result<Option<Comm>> {
        handle.0.resize(HANDLE_BYTES, 0);
        let handle = handle.0.as_mut_ptr().cast();
        let mut config = nccl::ncclNetCommConfig_v10_t { trafficClass: self.traffic_class };
        let (mut comm, mut device_handle) = (null_mut(), null_mut());
        let connect_result = call_plugin!(self.plugin, connect {
            V6 => (device, handle, &mut comm),
            V7 | V8 | V9 => (device, handle, &mut comm, &mut device_handle),
            V10 => (device, &mut config, handle, &mut comm, &mut device_handle),
            V11 | V12 => (to_pointer(self.context), device, handle, &mut comm, &mut device_handle),
        });
        ensure_contract(
            "connect",
            device_handle.is_null(),
            "a host-driven network has no device handle",
        )?;
        check_comm("connect", connect_result, comm)
    }

    /// Returns `None` until the connection is established.
    pub fn accept(&self, listener: Listener) -> Result<Option<Comm>> {
        let mut comm = null_mut();
        // The device handle's address may itself be null. `connect` passes a non-null one.
        let accept_result = call_plugin!(self.plugin, accept {
            V6 => (to_pointer(listener.0), &mut comm),
            V7 | V8 | V9 | V10 | V11 | V12 => (to_pointer(listener.0), &mut comm, null_mut()),
        });
        check_comm("accept", accept_result, comm)
    }

    /// Calls `closeSend`.
    pub fn close_send(&self, comm: Comm) -> Result<()> {
        call_plugin!(self.plugin, closeSend(to_pointer(comm.0)))
    }

    /// Calls `closeRecv`.
    pub fn close_recv(&self, comm: Comm) -> Result<()> {
        call_plugin!(self.plugin, closeRecv(to_pointer(comm.0)))
    }

    /// Calls `closeListen`.
    pub fn close_listen(&self, listener: Listener) -> Result<()> {
        call_plugin!(self.plugin, closeListen(to_pointer(listener.0)))
    }
}

fn check_comm(
    call_name: &'static str,
    call_result: Result<()>,
    comm: *mut c_void,
) -> Result<Option<Comm>> {
    ensure_contract(
        call_name,
        call_result.is_ok() || comm.is_null(),
        "after an error the comm must be null",
    )?;
    call_result.map(|()| (!comm.is_null()).then(|| Comm(comm.expose_provenance())))
}
