//! What rustnet records about the vendor's devices, listeners and comms.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::counters::{CounterSampler, TrafficCounters};
use super::pointer_map::PointerMap;
use super::registrations::{PendingRegistration, RegistrationConflict, Registrations};
use crate::error::Error;
use crate::stats::LinkRegistry;
use crate::stats::snapshot::{Direction, LinkKey, MemoryPath, ProcessInfo, TransportKind};
use crate::sys::address_range::AddressRange;

/// The record of one `sendComm` or `recvComm`.
pub struct CommRecord {
    pub(super) counters: TrafficCounters,
    is_closed: AtomicBool,
    /// Once set, it stays set. Until then a message needs no validation, and no lock.
    has_gpu_memory: AtomicBool,
    registrations: Mutex<Registrations>,
    /// `None` after the close.
    sampler: Mutex<Option<CounterSampler>>,
}

impl CommRecord {
    /// Whether the comm has been closed, so that the vendor may reuse its address.
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    #[inline]
    pub(super) fn has_gpu_memory(&self) -> bool {
        self.has_gpu_memory.load(Relaxed)
    }

    /// See [`Registrations::is_stale`].
    pub(super) fn is_stale(&self, mr_handle: usize, message_range: AddressRange) -> bool {
        self.registrations.lock().is_stale(mr_handle, message_range)
    }

    /// Shows the connection as failed in `rustnet top`.
    #[cold]
    pub(super) fn record_failure(&self, error: &Error) {
        if let Some(sampler) = &mut *self.sampler.lock() {
            sampler.record_failure(error.to_string());
        }
    }

    fn sample_counters(&self) {
        let memory = if self.has_gpu_memory() { MemoryPath::GpuDirect } else { MemoryPath::Host };
        if let Some(sampler) = &mut *self.sampler.lock() {
            sampler.sample_counters(&self.counters, memory);
        }
    }

    fn mark_closed(&self) {
        self.is_closed.store(true, Relaxed);
        self.sample_counters();
        *self.sampler.lock() = None;
        *self.registrations.lock() = Registrations::default();
    }
}

/// The records, by the vendor's pointers. No lock is held during a call of the vendor's.
#[derive(Default)]
pub struct CommRegistry {
    device_names: Mutex<BTreeMap<i32, String>>,
    listener_devices: Mutex<PointerMap<i32>>,
    comms: Mutex<PointerMap<Arc<CommRecord>>>,
}

impl CommRegistry {
    /// Records the name that `getProperties` has returned.
    pub fn set_device_name(&self, device_index: i32, name: String) {
        self.device_names.lock().insert(device_index, name);
    }

    /// Records the `dev` parameter of `listen`.
    pub fn add_listener(&self, listener: usize, device_index: i32) {
        self.listener_devices.lock().insert(listener, device_index);
    }

    /// Returns the device of `listener`.
    pub fn get_listener_device(&self, listener: usize) -> Option<i32> {
        self.listener_devices.lock().get(&listener).copied()
    }

    /// Call it before the vendor's `closeListen`, after which another thread may get the address.
    pub fn remove_listener(&self, listener: usize) {
        self.listener_devices.lock().remove(&listener);
    }

    /// Records a comm that the vendor has returned. Its peer is unknown, since the handle is opaque.
    pub fn add_comm(
        &self,
        comm: usize,
        direction: Direction,
        device_index: i32,
        links: &LinkRegistry,
    ) {
        let device_name = self.device_names.lock().get(&device_index).cloned();
        let device_name = device_name.unwrap_or_else(|| format!("device {device_index}"));
        let recorder = links.open_recorder(LinkKey {
            peer: ProcessInfo::make_unidentified(),
            direction,
            transport: TransportKind::Vendor,
            path: format!("the wrapped plugin on {device_name}"),
            nics: vec![device_name],
        });
        let record = CommRecord {
            counters: TrafficCounters::default(),
            is_closed: false.into(),
            has_gpu_memory: false.into(),
            registrations: Mutex::default(),
            sampler: Some(CounterSampler::new(recorder, direction)).into(),
        };
        record.sample_counters();
        let replaced_record = self.comms.lock().insert(comm, record.into());
        replaced_record.inspect(|record| record.mark_closed());
    }

    /// Call it before the vendor's close, after which another thread may get the address.
    pub fn remove_comm(&self, comm: usize) {
        let record = self.comms.lock().remove(&comm);
        record.inspect(|record| record.mark_closed());
    }

    pub(super) fn find_comm(&self, comm: usize) -> Option<Arc<CommRecord>> {
        self.comms.lock().get(&comm).cloned()
    }

    fn list_comms(&self) -> Vec<Arc<CommRecord>> {
        self.comms.lock().values().cloned().collect()
    }

    /// Records that the vendor has registered `registration` on `comm` as `mr_handle`.
    pub fn add_registration(
        &self,
        comm: usize,
        mr_handle: usize,
        registration: &PendingRegistration,
    ) {
        let Some(record) = self.find_comm(comm) else { return };
        let mut conflict = None;
        if let Some(gpu_range) = registration.gpu_range() {
            record.has_gpu_memory.store(true, Relaxed);
            // A vendor's MR cache serves all comms of a device.
            let find_conflict = |other_record: &Arc<CommRecord>| {
                other_record.registrations.lock().find_conflict(mr_handle, gpu_range)
            };
            conflict = self.list_comms().iter().filter_map(find_conflict).max();
            if conflict == Some(RegistrationConflict::OtherHandle) {
                tracing::warn!(
                    "{} is registered again, while a registration of the freed memory at that \
                     address is still live. If the wrapped plugin caches MRs by address, it will \
                     transfer the old memory. Deregister a buffer before freeing it",
                    gpu_range.range()
                );
            }
        }
        let has_stale_mr = conflict == Some(RegistrationConflict::SameHandle);
        record.registrations.lock().insert(mr_handle, registration, has_stale_mr);
    }

    /// Call it before the vendor's `deregMr`, after which another thread may get the handle.
    pub fn remove_registration(&self, comm: usize, mr_handle: usize) {
        self.find_comm(comm).inspect(|record| record.registrations.lock().remove(mr_handle));
    }

    /// Copies every comm's counters to the statistics.
    pub(super) fn sample_counters(&self) {
        self.list_comms().iter().for_each(|record| record.sample_counters());
    }
}
