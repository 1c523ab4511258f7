//! An open RDMA device: the resources that its ports share, and the state of its async events.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use parking_lot::Mutex;

use super::buffer_pool::BufferPool;
use super::config::IbConfig;
use super::mr_cache::MrCache;
use super::topology::NicTopology;
use crate::sys::get_host_name;
use crate::sys::verbs::{AsyncEvent, DeviceContext, DeviceEntry, QueueContextId};

/// A host channel adapter, with one device context and one protection domain.
pub struct Hca {
    /// The device name, such as `mlx5_0`.
    pub name: String,
    /// The device's directory in sysfs.
    pub sysfs_path: PathBuf,
    /// The canonical sysfs path of the PCI function. A software device has none.
    pub pci_path: Option<PathBuf>,
    /// The device context and its protection domain.
    pub context: Arc<DeviceContext>,
    /// The settings with which the device was discovered.
    pub config: IbConfig,
    /// Allocates the control buffers of the RDMA paths whose first rail is on this HCA.
    pub control_buffer_pool: BufferPool,
    pub(super) mr_cache: Arc<MrCache>,
    supports_dmabuf: OnceLock<bool>,
    event_count: AtomicU32,
    /// Held from reading an async event until it is recorded.
    event_lock: Mutex<()>,
    health: Mutex<HcaHealth>,
}

#[derive(Default)]
struct HcaHealth {
    has_failed: bool,
    /// The name of the fatal QP or CQ event of each queue context that has had one.
    fatal_queue_events: HashMap<QueueContextId, String>,
    /// By port number.
    outages: HashMap<u8, OutageHistory>,
}

#[derive(Clone, Copy)]
struct OutageHistory {
    outage_count: u32,
    last_outage_time: Instant,
}

/// The history of a port that has gone down more than once.
#[derive(Debug)]
pub struct PortOutages {
    device: String,
    port_num: u8,
    outage_count: u32,
    time_since_last_outage: Duration,
}

impl Hca {
    /// Wraps `context`, which was opened from `device`.
    pub fn new(device: &DeviceEntry, context: DeviceContext, config: IbConfig) -> Self {
        Self {
            name: device.name.clone(),
            sysfs_path: device.sysfs_path.clone(),
            pci_path: fs::canonicalize(device.sysfs_path.join("device")).ok(),
            context: context.into(),
            config,
            control_buffer_pool: BufferPool::default(),
            mr_cache: Arc::default(),
            supports_dmabuf: OnceLock::new(),
            event_count: AtomicU32::new(0),
            event_lock: Mutex::default(),
            health: Mutex::default(),
        }
    }

    /// The position of this HCA in the host's PCI topology.
    pub fn topology(&self) -> NicTopology<'_> {
        NicTopology { host: &self.config.topology, pci_path: self.pci_path.as_deref() }
    }

    /// Whether the driver implements `ibv_reg_dmabuf_mr`.
    pub fn supports_dmabuf(&self) -> bool {
        *self.supports_dmabuf.get_or_init(|| self.context.supports_dmabuf())
    }

    /// Whether the HCA has several ports, so that a port's name includes its number.
    pub fn is_multi_port(&self) -> bool {
        self.context.attributes().phys_port_cnt > 1
    }

    /// The number of async events recorded. One load shows the data path that nothing has changed.
    pub fn event_count(&self) -> u32 {
        self.event_count.load(Ordering::Acquire)
    }

    /// Whether the device has raised `IBV_EVENT_DEVICE_FATAL`, unless such events are only logged.
    pub fn has_failed(&self) -> bool {
        self.health.lock().has_failed && self.config.returns_async_events
    }

    /// Takes the name of the fatal event on a QP or CQ of `queue_context`, unless such events are
    /// only logged.
    pub fn take_fatal_queue_event(&self, queue_context: QueueContextId) -> Option<String> {
        let event = self.health.lock().fatal_queue_events.remove(&queue_context)?;
        self.config.returns_async_events.then_some(event)
    }

    /// Returns the outages of `port_num`, if it has had more than one.
    pub fn get_repeated_outages(&self, port_num: u8) -> Option<PortOutages> {
        let history = *self.health.lock().outages.get(&port_num)?;
        (history.outage_count > 1).then(|| PortOutages {
            device: self.name.clone(),
            port_num,
            outage_count: history.outage_count,
            time_since_last_outage: history.last_outage_time.elapsed(),
        })
    }

    /// Reads and records the pending async events, or waits for the thread that is doing so.
    pub fn read_async_events(&self) {
        let _guard = self.event_lock.lock();
        while let Ok(event) = self.context.get_async_event() {
            self.record_event(event);
            self.event_count.fetch_add(1, Ordering::Release);
        }
    }

    /// Returns how often `port_num` has gone down, including events that were still unread.
    pub fn read_outage_count(&self, port_num: u8) -> u32 {
        self.read_async_events();
        self.health.lock().outages.get(&port_num).map_or(0, |history| history.outage_count)
    }

    fn record_event(&self, event: AsyncEvent) {
        let name = &self.name;
        match event {
            AsyncEvent::DeviceFatal => {
                self.health.lock().has_failed = true;
                let host_name = get_host_name();
                tracing::warn!(
                    "{name} ({host_name}) reports a fatal device error; see the kernel log"
                );
            }
            AsyncEvent::QueueFatal(queue_context, event) => {
                tracing::info!("{name}: {event}");
                self.health.lock().fatal_queue_events.insert(queue_context, event);
            }
            AsyncEvent::PortDown(port_num) => self.record_outage(port_num),
            AsyncEvent::PortUp(port_num) => tracing::info!("port {name}:{port_num} is up"),
            AsyncEvent::PortChanged(port_num) => {
                tracing::info!("port {name}:{port_num} changed its addresses")
            }
            AsyncEvent::Other(event) => tracing::info!("{name}: {event}"),
        }
    }

    fn record_outage(&self, port_num: u8) {
        let mut health = self.health.lock();
        let outage_count =
            health.outages.get(&port_num).map_or(0, |history| history.outage_count) + 1;
        health
            .outages
            .insert(port_num, OutageHistory { outage_count, last_outage_time: Instant::now() });
        drop(health);
        // A flapping port would flood the log.
        if outage_count.is_power_of_two() {
            tracing::warn!(
                "port {}:{port_num} ({}) went down, outage {outage_count}. Check its cable, transceiver \
                 and switch port",
                self.name,
                get_host_name()
            );
        }
    }
}

impl fmt::Display for PortOutages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, port_num, outage_count, time_since_last_outage } = self;
        // Coarse, so that connections that fail together log identical warnings.
        let elapsed_minutes = time_since_last_outage.as_secs() / 60 + 1;
        write!(
            f,
            "{device}:{port_num} has gone down {outage_count} times, last within \
             {elapsed_minutes} min"
        )
    }
}
