//! An open RDMA device: its protection domain, its GID and P_Key tables, and its asynchronous
//! events.

use std::ffi::{CStr, c_char, c_void};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, mem};

use rustnet_bindings::verbs::*;

use super::fork_guard::{track_mapping, track_unmapping};
use super::library::Verbs;
use super::{check_errno, check_non_null, log_destroy_error};
use crate::sys::process::ForkGuard;

/// A device that libibverbs has listed, not yet opened.
pub struct DeviceEntry {
    /// The kernel's name for the device, such as `mlx5_0`.
    pub name: String,
    /// The device's directory under `class/infiniband` in sysfs.
    pub sysfs_path: PathBuf,
    device: *mut ibv_device,
    device_list: Rc<DeviceListHandle>,
}

/// Owns the result of `ibv_get_device_list`.
struct DeviceListHandle {
    verbs: &'static Verbs,
    raw: NonNull<*mut ibv_device>,
}

impl Drop for DeviceListHandle {
    fn drop(&mut self) {
        // SAFETY: the list came from `ibv_get_device_list`, and no `DeviceEntry` refers to it any
        // more.
        unsafe { (self.verbs.ibv_free_device_list)(self.raw.as_ptr()) }
    }
}

/// Calls `ibv_get_device_list`.
pub fn list_devices(verbs: &'static Verbs) -> io::Result<Vec<DeviceEntry>> {
    let mut device_count = 0;
    // SAFETY: `device_count` outlives the call.
    let raw_list = check_non_null(unsafe { (verbs.ibv_get_device_list)(&mut device_count) })?;
    let device_list = Rc::new(DeviceListHandle { verbs, raw: raw_list });
    let read_entry = |index| {
        // SAFETY: the list holds `device_count` devices, whose names are C strings.
        unsafe {
            let device = *raw_list.as_ptr().add(index);
            let name = read_c_string((*device).name.as_ptr());
            let sysfs_path = read_c_string((*device).ibdev_path.as_ptr()).into();
            DeviceEntry { name, sysfs_path, device, device_list: device_list.clone() }
        }
    };
    Ok((0..device_count as usize).map(read_entry).collect())
}

/// # Safety
/// `text` must point to a C string.
pub(super) unsafe fn read_c_string(text: *const c_char) -> String {
    // SAFETY: the caller guarantees that `text` is a C string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

impl DeviceEntry {
    /// Opens the device, allocates its PD and makes its event descriptor non-blocking.
    pub fn open_device(&self) -> io::Result<DeviceContext> {
        track_mapping(|| self.open_context())
    }

    fn open_context(&self) -> io::Result<DeviceContext> {
        let verbs = self.device_list.verbs;
        // SAFETY: the list keeps the device alive.
        let raw_context = check_non_null(unsafe { (verbs.ibv_open_device)(self.device) })?;
        // SAFETY: the context was just opened.
        let fds = unsafe { [(*raw_context.as_ptr()).cmd_fd, (*raw_context.as_ptr()).async_fd] };
        let mut context = DeviceContext {
            verbs,
            raw: raw_context,
            pd: ptr::null_mut(),
            attributes: ibv_device_attr::default(),
            fork_guards: fds.map(ForkGuard::new).into(),
        };
        // SAFETY: the context is open, and the attributes outlive the call.
        unsafe {
            check_errno((verbs.ibv_query_device)(raw_context.as_ptr(), &mut context.attributes))?;
            context.pd = check_non_null((verbs.ibv_alloc_pd)(raw_context.as_ptr()))?.as_ptr();
        }
        rustix::fs::fcntl_setfl(context.as_fd(), rustix::fs::OFlags::NONBLOCK)?;
        Ok(context)
    }
}

/// An `ibv_context` and its PD. Forked children inherit neither its descriptors nor its mappings.
pub struct DeviceContext {
    pub(super) verbs: &'static Verbs,
    raw: NonNull<ibv_context>,
    pub(super) pd: *mut ibv_pd,
    attributes: ibv_device_attr,
    fork_guards: Vec<ForkGuard>,
}

// SAFETY: libibverbs allows any verb on any thread.
unsafe impl Send for DeviceContext {}
// SAFETY: as above.
unsafe impl Sync for DeviceContext {}

/// `ibv_port_attr` with space for `active_speed_ex`, which older headers lack.
#[repr(C)]
#[derive(Default)]
struct ExtendedPortAttributes {
    _known_fields: [u32; 13],
    active_speed_ex: u32,
    _future_fields: [u32; 18],
}

/// The result of [`DeviceContext::query_port`].
pub struct PortAttributes {
    /// The fields that every supported libibverbs has.
    pub port_attr: ibv_port_attr,
    /// The speed code, which from XDR on does not fit `port_attr.active_speed`.
    pub speed_code: u32,
}

/// The `qp_context` and `cq_context` value of one connection's queues, which identifies them in an
/// [`AsyncEvent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueContextId(usize);

impl QueueContextId {
    /// Returns an id that is unique in this process.
    pub fn generate_id() -> Self {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
        Self(NEXT_ID.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn as_context(self) -> *mut c_void {
        ptr::without_provenance_mut(self.0)
    }
}

/// An `ibv_async_event`.
pub enum AsyncEvent {
    /// `IBV_EVENT_DEVICE_FATAL`.
    DeviceFatal,
    /// A fatal error of a CQ or QP, with the event's name.
    QueueFatal(QueueContextId, String),
    /// `IBV_EVENT_PORT_ERR`, with the port number.
    PortDown(u8),
    /// `IBV_EVENT_PORT_ACTIVE`, with the port number.
    PortUp(u8),
    /// A GID, P_Key or LID of this port has changed.
    PortChanged(u8),
    /// Any other event, by name.
    Other(String),
}

impl DeviceContext {
    pub(super) fn as_raw(&self) -> *mut ibv_context {
        self.raw.as_ptr()
    }

    /// The result of `ibv_query_device` when the device was opened.
    pub fn attributes(&self) -> &ibv_device_attr {
        &self.attributes
    }

    /// Whether the device's transport is iWARP.
    pub fn is_iwarp(&self) -> bool {
        // SAFETY: an open context keeps its device alive.
        unsafe { (*(*self.as_raw()).device).transport_type == IBV_TRANSPORT_IWARP }
    }

    /// Calls `ibv_query_port`. Ports are numbered from 1.
    pub fn query_port(&self, port_num: u8) -> io::Result<PortAttributes> {
        const { assert!(size_of::<ibv_port_attr>() <= size_of::<ExtendedPortAttributes>()) };
        let mut extended_attributes = ExtendedPortAttributes::default();
        let (port_attr, attr_bytes) = (
            (&raw mut extended_attributes).cast::<ibv_port_attr>(),
            size_of_val(&extended_attributes),
        );
        // SAFETY: the context is open, and `extended_attributes` is large enough for either call. An
        // extended context is the last member of a `verbs_context`, which grows at its front.
        let port_attr = unsafe {
            let extended_context = self.as_raw().byte_sub(mem::offset_of!(verbs_context, context));
            let extended_context = extended_context.cast::<verbs_context>();
            let min_context_bytes =
                size_of::<verbs_context>() - mem::offset_of!(verbs_context, query_port);
            let has_query_port = (*self.as_raw()).abi_compat.addr() == usize::MAX
                && (*extended_context).sz >= min_context_bytes;
            let query_port = if has_query_port { (*extended_context).query_port } else { None };
            check_errno(match query_port {
                Some(query_port) => query_port(self.as_raw(), port_num, port_attr, attr_bytes),
                None => (self.verbs.ibv_query_port)(self.as_raw(), port_num, port_attr),
            })?;
            port_attr.read()
        };
        let speed_code = if extended_attributes.active_speed_ex == 0 {
            port_attr.active_speed.into()
        } else {
            extended_attributes.active_speed_ex
        };
        Ok(PortAttributes { port_attr, speed_code })
    }

    /// Calls `ibv_query_port_speed`, which accounts for bonds and planes. Returns `None` if the
    /// library lacks that verb or the call fails.
    pub fn query_port_speed_mbps(&self, port_num: u8) -> Option<u64> {
        let (query_speed, mut speed_100_mbps) = (self.verbs.ibv_query_port_speed?, 0);
        // SAFETY: the context is open, and `speed_100_mbps` outlives the call.
        check_errno(unsafe { query_speed(self.as_raw(), port_num.into(), &mut speed_100_mbps) })
            .ok()?;
        Some(speed_100_mbps * 100)
    }

    /// Returns entry `index` of the port's GID table.
    pub fn query_gid(&self, port_num: u8, index: u8) -> io::Result<[u8; 16]> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is open, and every member of the union is plain bytes.
        unsafe {
            check_errno((self.verbs.ibv_query_gid)(
                self.as_raw(),
                port_num,
                index.into(),
                &mut gid,
            ))?;
            Ok(gid.raw)
        }
    }

    /// Returns entry `index` of the port's P_Key table, in host byte order.
    pub fn query_pkey(&self, port_num: u8, index: u16) -> io::Result<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open, and `pkey` outlives the call.
        check_errno(unsafe {
            (self.verbs.ibv_query_pkey)(self.as_raw(), port_num, index.into(), &mut pkey)
        })?;
        Ok(u16::from_be(pkey))
    }

    /// Gets and acknowledges the next asynchronous event. Fails with `WouldBlock` if there is none.
    pub fn get_async_event(&self) -> io::Result<AsyncEvent> {
        let mut raw_event = ibv_async_event::default();
        // SAFETY: the event's type says which member of the union is set, and the queue that it
        // names cannot be destroyed until the event is acknowledged.
        unsafe {
            check_errno((self.verbs.ibv_get_async_event)(self.as_raw(), &mut raw_event))?;
            let name = read_c_string((self.verbs.ibv_event_type_str)(raw_event.event_type));
            let make_queue_fatal = |queue_context: *mut c_void| {
                AsyncEvent::QueueFatal(QueueContextId(queue_context.addr()), name.clone())
            };
            let event = match raw_event.event_type {
                IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFatal,
                IBV_EVENT_CQ_ERR => make_queue_fatal((*raw_event.element.cq).cq_context),
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    make_queue_fatal((*raw_event.element.qp).qp_context)
                }
                IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(raw_event.element.port_num as u8),
                IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortUp(raw_event.element.port_num as u8),
                IBV_EVENT_GID_CHANGE | IBV_EVENT_PKEY_CHANGE | IBV_EVENT_LID_CHANGE => {
                    AsyncEvent::PortChanged(raw_event.element.port_num as u8)
                }
                _ => AsyncEvent::Other(name),
            };
            (self.verbs.ibv_ack_async_event)(&mut raw_event);
            Ok(event)
        }
    }
}

/// The descriptor that becomes readable when there is an event.
impl AsFd for DeviceContext {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.as_raw()).async_fd) }
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        self.fork_guards.clear();
        // SAFETY: every CQ and MR holds a reference to the context, so none is left.
        track_unmapping(|| unsafe {
            if !self.pd.is_null() {
                log_destroy_error("ibv_dealloc_pd", (self.verbs.ibv_dealloc_pd)(self.pd));
            }
            log_destroy_error("ibv_close_device", (self.verbs.ibv_close_device)(self.as_raw()));
        });
    }
}
