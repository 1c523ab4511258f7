//! `listen`, `connect` and `accept`. NCCL's own thread polls a connection's manager until the
//! connection is established.

use std::collections::HashMap;
use std::mem;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::time::Instant;

use itertools::Itertools;

use super::comm_table::CommTable;
use super::exit_watchdog::ExitWatchdog;
use super::handle::{HandleKind, OpaqueHandle};
use super::wake_queue::WakeQueue;
use super::{CallContext, Plugin, RECV_COMMS, SEND_COMMS, worker};
use crate::compat::NetAbiQuirks;
use crate::config::get_settings;
use crate::connection::initiator::Initiator;
use crate::connection::responder::Responder;
use crate::connection::{
    Comm, CommBase, CommCounters, ConnectionManager, FailoverConfig, RecvComm, SendComm,
};
use crate::control::{ControlConfig, ControlEndpoint, ControlPlane, Listener};
use crate::error::{Error, IoContext, Result, bail, error};
use crate::memory::{MemoryManager, NicAccessPolicy};
use crate::path_selection::{
    Acceptor, LocalDevices, ProbingSelector, SelectionConfig, SharedSelectionState,
};
use crate::stats::snapshot::{Direction, ProcessInfo};
use crate::sync::{BiasedMutex, Mutex};
use crate::sys::encryption::{SocketEncryption, get_socket_encryption};
use crate::sys::get_host_name;
use crate::transport::rdma::RdmaConfig;
use crate::wire::handle::{ConnectHandle, ConnectHandleBytes};
use crate::wire::peer_info::{PeerInfo, ProcessIdentity};

/// Identifies a connect in progress, by what the caller's copy of the handle holds.
#[derive(PartialEq, Eq, Hash)]
struct ConnectKey {
    listener_token: u64,
    connect_id: u16,
}

impl ConnectKey {
    fn from_handle(handle: &ConnectHandle) -> Self {
        Self { listener_token: handle.token(), connect_id: handle.connect_id() }
    }
}

/// The listeners, the connections that are being established, and the threads that serve them.
#[derive(Default)]
pub struct ConnectState {
    threads: Mutex<BackgroundThreads>,
    pending_connects: Mutex<HashMap<ConnectKey, Arc<PendingConnection<SendComm>>>>,
    last_connect_id: AtomicU16,
    listeners: Mutex<HashMap<u32, Arc<ListenState>>>,
    listen_count: AtomicU32,
    selection_state: Arc<SharedSelectionState>,
}

/// Started when first needed, so a job on one node opens no port and starts no thread. After a
/// failure, the next call resumes at the step that failed.
#[derive(Default)]
struct BackgroundThreads {
    control: Option<Arc<ControlPlane>>,
    wake_queue: Option<Arc<WakeQueue>>,
    /// How many HCAs have their async events watched.
    watched_hca_count: usize,
}

/// The handles of the control thread and the connection worker.
struct RunningThreads {
    control: Arc<ControlPlane>,
    wake_queue: Arc<WakeQueue>,
}

struct ListenState {
    call_context: CallContext,
    local_devices: LocalDevices,
    listener: Listener,
    /// The connection in progress. They are accepted one at a time, in order of arrival.
    pending_accept: Mutex<Option<PendingAccept>>,
}

struct PendingAccept {
    connection: Arc<PendingConnection<RecvComm>>,
    has_failed: bool,
}

/// A connection that has no path yet.
struct PendingConnection<C> {
    context_id: usize,
    control: Arc<ControlEndpoint>,
    manager: Mutex<Option<Box<dyn ConnectionManager<C>>>>,
    comm: BiasedMutex<C>,
}

impl<C: Comm> PendingConnection<C> {
    fn new(
        call_context: CallContext,
        control: Arc<ControlEndpoint>,
        manager: impl ConnectionManager<C> + 'static,
        comm: C,
    ) -> Arc<Self> {
        let manager = ExitWatchdog::new(manager, get_settings().exit_after_error);
        Arc::new(Self {
            context_id: call_context.context_id,
            control,
            manager: Some(Box::new(manager) as _).into(),
            comm: comm.into(),
        })
    }

    /// Advances the handshake. Once it is complete, moves the comm to `table`, where the worker
    /// polls it, and returns its handle.
    fn poll(
        &self,
        plugin: &Plugin,
        table: &CommTable<C>,
        kind: HandleKind,
    ) -> Result<Option<OpaqueHandle>> {
        self.control.ensure_can_accept_sockets()?;
        let mut manager_slot = self.manager.lock();
        let Some(manager) = &mut *manager_slot else {
            bail!(
                InvalidUsage,
                "connect or accept was called for a connection that is already established"
            )
        };
        manager.poll(&self.comm, Instant::now());
        let Some(manager) = manager_slot.take_if(|manager| manager.is_connected()) else {
            return self.comm.lock().base_mut().ensure_connectable().map(|()| None);
        };
        let wake_queue = plugin.get_or_start_threads()?.wake_queue;
        let make_waker = |comm_id| {
            let waker = wake_queue.make_waker(OpaqueHandle::new(kind, comm_id, 0));
            self.control.set_waker(waker.clone());
            waker
        };
        let comm_id = table.insert(mem::take(&mut *self.comm.lock()), manager, make_waker)?;
        Ok(Some(OpaqueHandle::new(kind, comm_id, 0)))
    }
}

impl ConnectState {
    /// Cycles through every id but 0, which marks a handle with no connect in progress.
    fn allocate_connect_id(&self) -> u16 {
        loop {
            let id = self.last_connect_id.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
            if id != 0 {
                return id;
            }
        }
    }

    /// Drops the listeners and pending connections of `context_id`. NCCL has no call that cancels a
    /// connect.
    pub fn drop_pending_connections(&self, context_id: usize) {
        self.pending_connects.lock().retain(|_, connection| connection.context_id != context_id);
        self.listeners
            .lock()
            .retain(|_, listen_state| listen_state.call_context.context_id != context_id);
    }
}

impl Plugin {
    fn get_or_start_threads(&self) -> Result<RunningThreads> {
        let mut threads = self.connect_state.threads.lock();
        let control = match &threads.control {
            Some(control) => control.clone(),
            None => {
                let config = ControlConfig::from_settings(get_settings());
                threads
                    .control
                    .insert(ControlPlane::start_reactor(&self.interfaces, config)?)
                    .clone()
            }
        };
        super::get_profiler().attach_control_plane(&control);
        let wake_queue = match &threads.wake_queue {
            Some(wake_queue) => wake_queue.clone(),
            None => {
                threads.wake_queue.insert(worker::start_worker().context("start a thread")?).clone()
            }
        };
        let hcas = self.devices.ports.iter().map(|port| &port.hca);
        let hcas = hcas.unique_by(|hca| Arc::as_ptr(hca));
        for hca in hcas.skip(threads.watched_hca_count) {
            hca.read_async_events();
            let (watched_hca, wake_queue) = (hca.clone(), wake_queue.clone());
            let on_readable = move || {
                watched_hca.read_async_events();
                wake_queue.wake_all_comms();
            };
            control.watch_fd(&hca.context.as_fd(), on_readable).context("watch a NIC's events")?;
            threads.watched_hca_count += 1;
        }
        Ok(RunningThreads { control, wake_queue })
    }

    fn get_local_devices(&self, device_index: i32) -> Result<LocalDevices> {
        let (device, settings) = (self.devices.get(device_index)?, get_settings());
        let shared_settings = [
            ("NCCL_BUFFSIZE", settings.buffsize),
            ("NCCL_LL_BUFFSIZE", settings.ll_buffsize),
            ("NCCL_LL128_BUFFSIZE", settings.ll128_buffsize),
            ("NCCL_P2P_NET_CHUNKSIZE", settings.p2p_net_chunksize),
            ("NCCL_NCHANNELS_PER_NET_PEER", settings.nchannels_per_net_peer),
        ];
        let ProcessInfo { id, host: host_name, pid, rank } = ProcessInfo::get_current().clone();
        let memberships = super::get_profiler().list_memberships();
        let peer_info = PeerInfo {
            host: get_host_name(),
            no_rdma_reason: self.no_rdma_reason.clone(),
            requires_rdma: settings.require_rdma,
            encrypts_sockets: get_socket_encryption() == SocketEncryption::Enabled,
            expects_rdma: !self.devices.ports.is_empty(),
            profile: super::get_tuner().get_profile_id(),
            process: Box::new(ProcessIdentity { id, host: host_name, pid, rank, memberships }),
            settings: shared_settings
                .into_iter()
                .filter_map(|(name, value)| Some((name.into(), value?)))
                .collect(),
        };
        Ok(LocalDevices {
            rdma_config: RdmaConfig::from_settings(settings),
            tcp: self.tcp.clone(),
            ports: self.devices.ports.clone(),
            primary_devices: device.member_indexes.clone(),
            peer_info,
        })
    }

    /// Returns a listen comm for `device_index`, and the handle that NCCL carries to the sender.
    pub fn create_listener(
        &self,
        call_context: CallContext,
        device_index: i32,
    ) -> Result<(OpaqueHandle, ConnectHandleBytes)> {
        let local_devices = self.get_local_devices(device_index)?;
        let listener = Listener::new(&self.get_or_start_threads()?.control);
        let handle = listener.handle().to_bytes();
        let listen_state =
            ListenState { call_context, local_devices, listener, pending_accept: Mutex::default() };
        let listener_id = self.connect_state.listen_count.fetch_add(1, Ordering::Relaxed);
        self.connect_state.listeners.lock().insert(listener_id, listen_state.into());
        Ok((OpaqueHandle::new(HandleKind::Listener, 0, listener_id), handle))
    }

    /// Returns the receive comm of the oldest pending connection, or `None` until it is
    /// established.
    pub fn accept_connection(&self, listen_comm: OpaqueHandle) -> Result<Option<OpaqueHandle>> {
        let listener_id = listen_comm.ensure_kind(HandleKind::Listener)?.object_id();
        let listen_state = self.connect_state.listeners.lock().get(&listener_id).cloned();
        let listen_state = listen_state.ok_or_else(|| make_closed_listener_error(listen_comm))?;
        let mut pending_accept = listen_state.pending_accept.lock();
        // A failure is returned again until another sender arrives, so a retry cannot hang.
        if pending_accept.as_ref().is_none_or(|accept_state| accept_state.has_failed)
            && let Some(control) = listen_state.listener.accept_endpoint()?
        {
            *pending_accept = Some(PendingAccept {
                connection: self.begin_accept(&listen_state, control),
                has_failed: false,
            });
        }
        let Some(PendingAccept { connection, has_failed }) = &mut *pending_accept else {
            return Ok(None);
        };
        let accept_result = connection.poll(self, &RECV_COMMS, HandleKind::RecvComm);
        *has_failed = accept_result.is_err();
        if matches!(accept_result, Ok(Some(_))) {
            *pending_accept = None;
        }
        accept_result
    }

    fn begin_accept(
        &self,
        listen_state: &ListenState,
        control: Arc<ControlEndpoint>,
    ) -> Arc<PendingConnection<RecvComm>> {
        let local_devices = listen_state.local_devices.clone();
        let policy = local_devices.make_access_policy(self.gdr_tester.clone());
        let memory = MemoryManager::new(NicAccessPolicy { is_receiver: true, ..policy });
        let counters = CommCounters::new(Direction::Receive, self.stats.links().clone());
        let receiver =
            RecvComm::new(CommBase::new(memory, counters, format!("to {}", get_host_name())))
                .with_flush_disabled(get_settings().gdr_flush_disable);
        let local_info = local_devices.peer_info.clone();
        let responder = Responder::new(
            control.clone(),
            Acceptor::new(control.clone(), local_devices),
            local_info,
            FailoverConfig::from_settings(get_settings()),
        );
        PendingConnection::new(listen_state.call_context, control, responder, receiver)
    }

    /// Closes `listen_comm`, and refuses the connections that it has not accepted.
    pub fn close_listener(&self, listen_comm: OpaqueHandle) -> Result<()> {
        let listener_id = listen_comm.ensure_kind(HandleKind::Listener)?.object_id();
        let listen_state = self.connect_state.listeners.lock().remove(&listener_id);
        listen_state.map(drop).ok_or_else(|| make_closed_listener_error(listen_comm))
    }

    /// Returns a send comm, or `None` until the connection is established. Like NCCL's own
    /// transports, keeps its state in `handle_bytes` between calls, so that each copy of a handle
    /// makes a separate connection.
    pub fn poll_connect(
        &self,
        call_context: CallContext,
        device_index: i32,
        handle_bytes: &mut ConnectHandleBytes,
    ) -> Result<Option<OpaqueHandle>> {
        let mut handle = ConnectHandle::parse(*handle_bytes)?;
        let pending_connects = &self.connect_state.pending_connects;
        let existing_connection =
            pending_connects.lock().get(&ConnectKey::from_handle(&handle)).cloned();
        let connection = match existing_connection {
            Some(connection) => connection,
            None => {
                let connection = self.begin_connect(call_context, device_index, handle)?;
                handle = handle.with_connect_id(self.connect_state.allocate_connect_id());
                pending_connects
                    .lock()
                    .insert(ConnectKey::from_handle(&handle), connection.clone());
                connection
            }
        };
        let connect_result = connection.poll(self, &SEND_COMMS, HandleKind::SendComm);
        if !matches!(connect_result, Ok(None)) {
            pending_connects.lock().remove(&ConnectKey::from_handle(&handle));
            handle = handle.with_connect_id(0);
        }
        *handle_bytes = handle.to_bytes();
        connect_result
    }

    fn begin_connect(
        &self,
        call_context: CallContext,
        device_index: i32,
        handle: ConnectHandle,
    ) -> Result<Arc<PendingConnection<SendComm>>> {
        let local_devices = self.get_local_devices(device_index)?;
        let control = self.get_or_start_threads()?.control.connect_endpoint(handle)?;
        let properties = self.devices.get_agreed_properties(self.devices.get(device_index)?);
        let is_reg_global = NetAbiQuirks::new(call_context.abi_version)
            .is_reg_global(properties.supports_gpudirect);
        let policy = local_devices.make_access_policy(self.gdr_tester.clone());
        let memory = MemoryManager::new(NicAccessPolicy { is_reg_global, ..policy });
        let counters = CommCounters::new(Direction::Send, self.stats.links().clone());
        let base = CommBase::new(
            memory,
            counters,
            format!("from {} to {}", get_host_name(), handle.decode_host_name()),
        );
        let local_info = local_devices.peer_info.clone();
        let selector = ProbingSelector::new(
            control.clone(),
            local_devices,
            SelectionConfig::from_settings(get_settings()),
            self.connect_state.selection_state.clone(),
            RdmaConfig::from_settings(get_settings())
                .resolve_sender_qos(call_context.traffic_class),
            is_reg_global,
        );
        let initiator = Initiator::new(
            control.clone(),
            selector,
            local_info,
            FailoverConfig::from_settings(get_settings()),
            Instant::now(),
        );
        Ok(PendingConnection::new(
            call_context,
            control,
            initiator,
            SendComm::new(base, is_reg_global),
        ))
    }
}

fn make_closed_listener_error(listen_comm: OpaqueHandle) -> Error {
    error!(InvalidArgument, "listenComm={:#x} has been closed", listen_comm.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connect_ids_are_nonzero_and_distinct_across_wraparound() {
        let connect_state =
            ConnectState { last_connect_id: 1000.into(), ..ConnectState::default() };
        let ids = (0..u16::MAX).map(|_| connect_state.allocate_connect_id()).sorted();
        assert!(ids.eq(1..=u16::MAX));
    }
}
