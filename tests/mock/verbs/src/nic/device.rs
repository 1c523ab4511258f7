//! HCAs, their sysfs directories, their open contexts and their async events.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io, mem};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustnet_bindings::verbs::*;

use super::doorbell::CommandFile;
use super::{Handle, Nic, dma};
use crate::description::{Device, TransientFault};
use crate::report::Counters;

/// Set once any device has had a `verb_latency_us`. Until then, a verb locks the NIC only once.
pub static HAS_VERB_LATENCY: AtomicBool = AtomicBool::new(false);

/// Asks the kernel, since the caller has its own copy of the standard library.
fn get_thread_name() -> String {
    let mut name = [0u8; 16];
    // SAFETY: PR_GET_NAME writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    String::from_utf8_lossy(&name).trim_end_matches('\0').into()
}

/// The run-time state of one device.
pub struct Hca {
    pub device: Device,
    pub sysfs_dir: PathBuf,
    pub(super) counters: Counters,
    /// Writes into GPU memory that stay invisible until a flush.
    pub(super) unflushed_writes: Vec<dma::Write>,
    /// The device's `transient_faults`, with their remaining counts.
    pub(super) remaining_faults: Vec<TransientFault>,
    pub(super) has_registered_gpu: bool,
}

impl Hca {
    pub(super) fn new(device: Device, sysfs: &Path) -> io::Result<Self> {
        HAS_VERB_LATENCY.fetch_or(device.verb_latency_us > 0, Ordering::Relaxed);
        let directory = sysfs.join(&device.name);
        fs::create_dir_all(&directory)?;
        if let Some(path) = &device.pci_path {
            let target = sysfs.with_file_name("devices").join(path);
            if path.is_relative() {
                fs::create_dir_all(&target)?;
            }
            symlink(target, directory.join("device"))?;
        }
        let hca = Self {
            remaining_faults: device.transient_faults.clone(),
            has_registered_gpu: false,
            device,
            sysfs_dir: directory,
            counters: Counters::default(),
            unflushed_writes: Vec::new(),
        };
        hca.write_gid_types()?;
        Ok(hca)
    }

    /// An empty GID table entry has no file. With the kernel, reading its file fails with EINVAL.
    fn write_gid_types(&self) -> io::Result<()> {
        for (port_num, port) in (1..).zip(&self.device.ports) {
            let types_dir = self.sysfs_dir.join(format!("ports/{port_num}/gid_attrs/types"));
            fs::create_dir_all(&types_dir)?;
            for index in (0..=u8::MAX).take(port.gid_table_length.into()) {
                let (type_path, temp_path) =
                    (types_dir.join(index.to_string()), self.sysfs_dir.join("tmp"));
                if let Some(gid) = port.gids.get(&index) {
                    fs::write(&temp_path, if gid.is_v2 { "RoCE v2\n" } else { "IB/RoCE v1\n" })?;
                    fs::rename(temp_path, type_path)?;
                } else if type_path.exists() {
                    fs::remove_file(type_path)?;
                }
            }
        }
        Ok(())
    }
}

/// An async event.
#[derive(Clone, Copy, PartialEq)]
pub struct Event {
    pub event_type: ibv_event_type,
    /// A port number, or the handle of a CQ or QP.
    pub element_id: usize,
}

/// The state behind one `ibv_context`.
pub struct Context {
    hca_index: usize,
    pub(super) command_file: CommandFile,
    /// An eventfd semaphore that counts `events`.
    async_fd: OwnedFd,
    events: VecDeque<Event>,
    unacked_events: Vec<Event>,
}

impl Nic {
    pub fn list_open_contexts(&self) -> Vec<Handle> {
        self.contexts.keys().copied().collect()
    }

    /// Opens a context, and returns its `cmd_fd` and `async_fd`.
    pub fn open_context(
        &mut self,
        hca_index: usize,
        handle: Handle,
    ) -> Result<(RawFd, RawFd), Errno> {
        if let Some(errno) = self.get_healthy_device(hca_index)?.open_errno {
            return Err(Errno::from_raw_os_error(errno));
        }
        let command_file =
            CommandFile::open_file(&self.hcas[hca_index].sysfs_dir, hca_index, handle)?;
        let async_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?;
        let context = Context {
            hca_index,
            command_file,
            async_fd,
            events: VecDeque::new(),
            unacked_events: Vec::new(),
        };
        let descriptors = (context.command_file.descriptor(), context.async_fd.as_raw_fd());
        self.contexts.insert(handle, context);
        Ok(descriptors)
    }

    pub fn close_context(&mut self, context: Handle) -> Result<(), Errno> {
        self.get_hca_index(context)?;
        let has_pd = self.pds.values().any(|&owner_handle| owner_handle == context);
        if has_pd || self.cqs.values().any(|cq| cq.context == context) {
            return self
                .reject_call(Errno::BUSY, "ibv_close_device: the context still has PDs or CQs");
        }
        self.contexts.remove(&context);
        Ok(())
    }

    pub fn get_hca_index(&mut self, context: Handle) -> Result<usize, Errno> {
        match self.contexts.get(&context) {
            Some(context) => Ok(context.hca_index),
            None => self.reject_call(Errno::INVAL, "the ibv_context is not open"),
        }
    }

    /// Returns the latency of a firmware command, and records the calling thread if there is any.
    /// `owner_handle` is a context or a PD. An unknown handle has no latency, and the verb rejects
    /// it.
    pub fn start_slow_verb(&mut self, owner_handle: Handle) -> Duration {
        let context = self.contexts.get(self.pds.get(&owner_handle).unwrap_or(&owner_handle));
        let latency_us =
            context.map_or(0, |context| self.hcas[context.hca_index].device.verb_latency_us);
        if latency_us > 0 {
            self.slow_verb_threads.insert(get_thread_name());
        }
        Duration::from_micros(latency_us.into())
    }

    /// Fails with EIO after a fatal device error.
    pub(super) fn get_healthy_device(&self, hca_index: usize) -> Result<&Device, Errno> {
        let device = &self.hcas[hca_index].device;
        if device.is_fatal { Err(Errno::IO) } else { Ok(device) }
    }

    pub fn get_device(&mut self, context: Handle) -> Result<&Device, Errno> {
        let hca_index = self.get_hca_index(context)?;
        self.get_healthy_device(hca_index)
    }

    /// Replaces the description of an HCA, and raises an async event for each change.
    pub(super) fn update_device(&mut self, hca_index: usize, device: Device) -> io::Result<()> {
        HAS_VERB_LATENCY.fetch_or(device.verb_latency_us > 0, Ordering::Relaxed);
        let old_device = mem::replace(&mut self.hcas[hca_index].device, device);
        self.hcas[hca_index].write_gid_types()?;
        let Hca { device: new_device, unflushed_writes, remaining_faults, .. } =
            &mut self.hcas[hca_index];
        if new_device.transient_faults != old_device.transient_faults {
            remaining_faults.clone_from(&new_device.transient_faults);
        }
        // Hardware commits these writes eventually, and an HCA that is down cannot execute a flush
        // read.
        if new_device.is_fatal
            || new_device.ports.iter().all(|port| !port.is_active || port.gids.is_empty())
        {
            self.write_batch.append(unflushed_writes);
        }
        let mut events = Vec::new();
        let mut push_event_if = |has_changed: bool, event_type, element_id| {
            if has_changed {
                events.push(Event { event_type, element_id });
            }
        };
        push_event_if(new_device.is_fatal && !old_device.is_fatal, IBV_EVENT_DEVICE_FATAL, 0);
        for (port_num, (old_port, new_port)) in
            (1..).zip(old_device.ports.iter().zip(&new_device.ports))
        {
            push_event_if(old_port.is_active && !new_port.is_active, IBV_EVENT_PORT_ERR, port_num);
            push_event_if(
                new_port.is_active && !old_port.is_active && new_port.raises_active_event,
                IBV_EVENT_PORT_ACTIVE,
                port_num,
            );
            push_event_if(old_port.gids != new_port.gids, IBV_EVENT_GID_CHANGE, port_num);
            push_event_if(old_port.pkeys != new_port.pkeys, IBV_EVENT_PKEY_CHANGE, port_num);
            push_event_if(old_port.lid != new_port.lid, IBV_EVENT_LID_CHANGE, port_num);
        }
        for context in self.contexts.values_mut().filter(|context| context.hca_index == hca_index) {
            events.iter().for_each(|&event| context.raise_event(event));
        }
        Ok(())
    }

    pub(super) fn raise_event(&mut self, context: Handle, event: Event) {
        self.contexts.get_mut(&context).expect("a context outlives its queues").raise_event(event);
    }

    pub fn pop_event(&mut self, context: Handle) -> Option<Event> {
        let context = self.contexts.get_mut(&context)?;
        context.events.pop_front().inspect(|&event| context.unacked_events.push(event))
    }

    pub fn ack_event(&mut self, event: Event) {
        for context in self.contexts.values_mut() {
            if let Some(index) =
                context.unacked_events.iter().position(|&unacked_event| unacked_event == event)
            {
                context.unacked_events.swap_remove(index);
                return;
            }
        }
    }

    pub fn has_unacked_event(&self, element_handle: Handle) -> bool {
        self.contexts
            .values()
            .flat_map(|context| &context.unacked_events)
            .any(|event| event.element_id == element_handle)
    }

    /// Removes the unread events of a CQ or QP that is being destroyed.
    pub(super) fn discard_events(&mut self, element_handle: Handle) {
        self.contexts
            .values_mut()
            .for_each(|context| context.events.retain(|event| event.element_id != element_handle));
    }
}

impl Context {
    fn raise_event(&mut self, event: Event) {
        self.events.push_back(event);
        rustix::io::write(&self.async_fd, &1u64.to_ne_bytes())
            .expect("async_fd stays open with its context");
    }
}
