//! The receiving side of a connect handle.

use std::mem;
use std::sync::Arc;

use super::endpoint::ControlEndpoint;
use super::reactor::{Backlog, LISTENER_CLOSED, PendingEndpoint};
use super::{ControlPlane, generate_nonzero_id};
use crate::error::{Result, error};
use crate::sys;
use crate::wire::handle::ConnectHandle;

/// Accepts any number of connections, as NCCL's own listeners do. Dropping it refuses those that
/// are pending.
pub struct Listener {
    control: Arc<ControlPlane>,
    handle: ConnectHandle,
    backlog: Arc<Backlog>,
}

impl Listener {
    /// Registers a new listener token with `control`. This opens no socket.
    pub fn new(control: &Arc<ControlPlane>) -> Self {
        let addresses = control.listeners.list_handle_addresses();
        let token = generate_nonzero_id();
        let handle = ConnectHandle::new(control.identity, token, &sys::get_host_name(), &addresses);
        let backlog = Arc::<Backlog>::default();
        control.reactor.lock().add_backlog(token, backlog.clone());
        Self { control: control.clone(), handle, backlog }
    }

    /// The handle that senders pass to [`ControlPlane::connect_endpoint`].
    pub fn handle(&self) -> ConnectHandle {
        self.handle
    }

    /// Returns the receiver's endpoint of the oldest pending connection. Fails if there is none and
    /// this process cannot accept sockets.
    pub fn accept_endpoint(&self) -> Result<Option<Arc<ControlEndpoint>>> {
        let oldest_endpoint = self.backlog.pending_endpoints.lock().pop_front();
        match (oldest_endpoint, self.backlog.accept_error.get()) {
            (Some(PendingEndpoint { id, event_queue }), _) => {
                Ok(Some(ControlEndpoint::new(&self.control, self.handle, id, event_queue)))
            }
            (None, Some(reason)) => Err(error!(System, "{reason}").mark_logged()),
            (None, None) => Ok(None),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.control.update_reactor(|reactor, now| {
            reactor.remove_backlog(self.handle.token());
            let pending_endpoints = mem::take(&mut *self.backlog.pending_endpoints.lock());
            for endpoint in pending_endpoints {
                reactor.remove_endpoint(endpoint.id, Some(LISTENER_CLOSED.into()), now);
            }
        });
    }
}
