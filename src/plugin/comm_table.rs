//! The open comms of one direction. Slots are never moved or freed, so a lookup takes no table
//! lock.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{array, mem};

use once_cell::race::OnceBox;
use slab::Slab;

use super::handle::OpaqueHandle;
use crate::connection::{Comm, ConnectionManager, PollInterval};
use crate::error::{Error, Result, bail, error};
use crate::sync::{BiasedGuard, BiasedMutex, Mutex, MutexGuard, barrier};
use crate::thread;
use crate::transport::DeliveryState;

/// A comm id is a generation, which is never 0, above a slot index of this many bits.
const INDEX_BITS: u32 = 17;
const NO_COMM_ID: u32 = u32::MAX;
const SLOTS_PER_CHUNK: usize = 64;
const WORKER_LOCK_TIMEOUT: Duration = Duration::from_millis(20);
const EXIT_LOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// Maps comm ids to comms and their connection managers.
pub struct CommTable<C> {
    chunks: [OnceBox<[Slot<C>; SLOTS_PER_CHUNK]>; (1 << INDEX_BITS) / SLOTS_PER_CHUNK],
    /// By slot index.
    open_comm_ids: Mutex<Slab<u32>>,
    /// How many of those NCCL has closed.
    lingering_count: AtomicUsize,
}

type ManagerGuard<'a, C> = MutexGuard<'a, Option<Box<dyn ConnectionManager<C>>>>;

/// What a slot holds, with its comm id.
#[derive(Clone, Copy)]
enum SlotState {
    Vacant,
    Open(u32),
    /// NCCL has closed the comm, and its path has yet to deliver its completed sends.
    Lingering(u32),
}

impl SlotState {
    /// An open slot's value is its comm id, so a data call checks both with one comparison.
    #[inline(always)]
    fn to_bits(self) -> u32 {
        match self {
            Self::Vacant => NO_COMM_ID,
            Self::Open(comm_id) => comm_id,
            Self::Lingering(comm_id) => 1 << OpaqueHandle::COMM_BITS | comm_id,
        }
    }
}

/// Lock order: `manager`, then `comm`.
#[repr(C)]
struct Slot<C> {
    /// The bits of a [`SlotState`]. It changes only under both locks, so either suffices to read it.
    state: AtomicU32,
    /// The comm's id if [`Comm::is_fast_path_ready`] held after the last general data call, and else
    /// [`NO_COMM_ID`]. Any other access revokes the lock's bias, which only such a call restores, so
    /// the value is current for whoever holds the bias.
    fast_path_id: AtomicU32,
    comm: BiasedMutex<C>,
    manager: Mutex<Option<Box<dyn ConnectionManager<C>>>>,
}

impl<C: Comm> Slot<C> {
    fn new() -> Self {
        let state = SlotState::Vacant.to_bits().into();
        Self {
            state,
            fast_path_id: NO_COMM_ID.into(),
            comm: BiasedMutex::default(),
            manager: Mutex::new(None),
        }
    }

    #[inline(always)]
    fn has_state(&self, state: SlotState) -> bool {
        self.state.load(Ordering::Relaxed) == state.to_bits()
    }

    fn set_state(&self, state: SlotState) {
        self.state.store(state.to_bits(), Ordering::Relaxed);
    }

    /// Whether the comm `comm_id` is open or lingering here.
    fn holds_comm(&self, comm_id: u32) -> bool {
        self.has_state(SlotState::Open(comm_id)) || self.has_state(SlotState::Lingering(comm_id))
    }

    /// Calls `poll` on `manager` if the slot still holds `comm_id`. A panic fails that connection
    /// alone.
    fn poll_manager<M: ConnectionManager<C> + ?Sized>(
        &self,
        manager: &mut Option<Box<M>>,
        comm_id: u32,
        poll: fn(&mut M, &BiasedMutex<C>, Instant) -> PollInterval,
    ) -> PollInterval {
        let Some(manager) = manager else { return PollInterval::Parked };
        if !self.holds_comm(comm_id) {
            return PollInterval::Parked;
        }
        let poll_result = thread::catch_panic(|| Ok(poll(manager, &self.comm, Instant::now())));
        poll_result.unwrap_or_else(|panic_error| {
            let mut comm = self.comm.lock();
            comm.record_failure(panic_error);
            manager.close_comm(&mut comm);
            PollInterval::Slow
        })
    }
}

fn get_slot_index(comm_id: u32) -> usize {
    comm_id as usize % (1 << INDEX_BITS)
}

#[cold]
#[inline(never)]
fn make_closed_comm_error(comm_id: u32) -> Error {
    error!(InvalidArgument, "comm {comm_id:#x} has been closed, or never existed")
}

impl<C: Comm> CommTable<C> {
    /// Returns an empty table.
    pub const fn new() -> Self {
        Self {
            chunks: [const { OnceBox::new() }; _],
            open_comm_ids: Mutex::new(Slab::new()),
            lingering_count: AtomicUsize::new(0),
        }
    }

    /// Adds `comm`, wakes the worker for it, and returns its id. `make_waker` is called with that
    /// id.
    pub fn insert(
        &self,
        mut comm: C,
        manager: Box<dyn ConnectionManager<C>>,
        make_waker: impl FnOnce(u32) -> Waker,
    ) -> Result<u32> {
        // Shared by both tables: an MR handle has only the comm id, so a send comm and a receive
        // comm must not get the same one.
        static GENERATION: AtomicU32 = AtomicU32::new(0);
        let generation_count = (1 << (OpaqueHandle::COMM_BITS - INDEX_BITS)) - 1;
        let generation = GENERATION.fetch_add(1, Ordering::Relaxed) % generation_count + 1;
        let mut open_comm_ids = self.open_comm_ids.lock();
        let slot_index = open_comm_ids.vacant_key();
        let Some(chunk) = self.chunks.get(slot_index / SLOTS_PER_CHUNK) else {
            bail!(InvalidUsage, "cannot open a comm: {slot_index} are open, which is the limit")
        };
        let comm_id = generation << INDEX_BITS | slot_index as u32;
        open_comm_ids.insert(comm_id);
        drop(open_comm_ids);
        let slot = &chunk.get_or_init(|| Box::new(array::from_fn(|_| Slot::new())))
            [slot_index % SLOTS_PER_CHUNK];
        barrier::start_registration();
        let waker = make_waker(comm_id);
        (comm.base_mut().id, comm.base_mut().worker_waker) = (comm_id, Some(waker.clone()));
        let mut slot_manager = slot.manager.lock();
        let mut slot_comm = slot.comm.lock();
        (*slot_comm, *slot_manager) = (comm, Some(manager));
        slot.set_state(SlotState::Open(comm_id));
        drop((slot_comm, slot_manager));
        waker.wake();
        Ok(comm_id)
    }

    #[inline(always)]
    fn get_slot(&self, comm_id: u32) -> Option<&Slot<C>> {
        let slot_index = get_slot_index(comm_id);
        Some(&self.chunks[slot_index / SLOTS_PER_CHUNK].get()?[slot_index % SLOTS_PER_CHUNK])
    }

    /// Locks the open comm that has the id `comm_id`.
    pub fn lock(&self, comm_id: u32) -> Result<BiasedGuard<'_, C>> {
        if let Some(slot) = self.get_slot(comm_id) {
            let comm = slot.comm.lock();
            if slot.has_state(SlotState::Open(comm_id)) {
                return Ok(comm);
            }
        }
        Err(make_closed_comm_error(comm_id))
    }

    /// Locks the comm `comm_id` for a call of its fast path. If this returns `None`, or that call
    /// declines, the caller has to use [`Self::run_data_call`].
    #[inline(always)]
    pub fn try_lock_for_fast_path(&self, comm_id: u32) -> Option<BiasedGuard<'_, C>> {
        let slot = self.get_slot(comm_id)?;
        let is_ready = || slot.fast_path_id.load(Ordering::Relaxed) == comm_id;
        // The first check only spares a comm with no fast path from locking twice.
        if !is_ready() {
            return None;
        }
        slot.comm.try_lock_biased().filter(|_| is_ready())
    }

    /// Runs the general form of a data call on the open comm `comm_id`.
    #[inline(always)]
    pub fn run_data_call<T>(
        &self,
        comm_id: u32,
        call_comm: impl FnOnce(&mut C) -> Result<T>,
    ) -> Result<T> {
        let slot = self.get_slot(comm_id).ok_or_else(|| make_closed_comm_error(comm_id))?;
        let mut comm = slot.comm.lock_biased();
        slot.fast_path_id.store(NO_COMM_ID, Ordering::Relaxed);
        if !slot.has_state(SlotState::Open(comm_id)) {
            return Err(make_closed_comm_error(comm_id));
        }
        let output = call_comm(&mut comm)?;
        if comm.is_biased() && comm.is_fast_path_ready() {
            slot.fast_path_id.store(comm_id, Ordering::Relaxed);
        }
        let should_retain = comm.should_retain_lock();
        comm.unlock(should_retain);
        Ok(output)
    }

    /// Calls [`BiasedMutex::request_handoff`] on the lock of `comm_id`.
    pub fn request_handoff(&self, comm_id: u32) {
        if let Some(slot) = self.get_slot(comm_id) {
            slot.comm.request_handoff();
        }
    }

    /// Closes a comm, without waiting. One with undelivered sends lingers in its slot.
    pub fn close_comm(&self, comm_id: u32) -> Result<()> {
        let slot = self.get_slot(comm_id).ok_or_else(|| make_closed_comm_error(comm_id))?;
        let manager = slot.manager.lock();
        let mut slot_comm = self.lock(comm_id)?;
        let mut comm = mem::take(&mut *slot_comm);
        if let Some(lingering_comm) = comm.split_off_lingering_comm() {
            self.lingering_count.fetch_add(1, Ordering::Relaxed);
            *slot_comm = lingering_comm;
            slot.set_state(SlotState::Lingering(comm_id));
            slot_comm.base_mut().wake_worker();
            drop((slot_comm, manager));
        } else {
            slot.set_state(SlotState::Vacant);
            drop(slot_comm);
            self.finish_close(comm_id, manager, comm);
        }
        Ok(())
    }

    /// The peer is told first, so that it does not take the stopped QPs for a fault.
    fn finish_close(&self, comm_id: u32, mut manager: ManagerGuard<'_, C>, mut comm: C) {
        if let Some(manager) = manager.take() {
            manager.close_comm(&mut comm);
        }
        drop((manager, comm));
        self.open_comm_ids.lock().remove(get_slot_index(comm_id));
    }

    /// Whether NCCL has closed every comm.
    pub fn is_empty(&self) -> bool {
        self.open_comm_ids.lock().len() <= self.lingering_count.load(Ordering::Relaxed)
    }

    /// Returns the id of each open or lingering comm.
    pub fn list_comm_ids(&self) -> Vec<u32> {
        self.open_comm_ids.lock().iter().map(|(_, comm_id)| *comm_id).collect()
    }

    fn iter_used_slots(&self) -> impl Iterator<Item = &Slot<C>> {
        self.list_comm_ids().into_iter().filter_map(|comm_id| self.get_slot(comm_id))
    }

    /// Polls the manager of `comm_id` without blocking. A comm that has been closed counts as parked.
    pub fn run_manager(&self, comm_id: u32) -> PollInterval {
        let Some(slot) = self.get_slot(comm_id) else { return PollInterval::Parked };
        // A blocking step that holds the lock wakes the worker when it ends.
        let Some(mut manager) = slot.manager.try_lock_for(Duration::ZERO) else {
            return PollInterval::Slow;
        };
        // An abort can hold the comm for seconds, and the other comms must not wait for that.
        if slot.comm.try_lock_for(WORKER_LOCK_TIMEOUT).is_none() {
            return PollInterval::Slow;
        }
        let interval =
            slot.poll_manager(&mut manager, comm_id, ConnectionManager::poll_nonblocking);
        if !slot.has_state(SlotState::Lingering(comm_id)) {
            return interval;
        }
        let mut slot_comm = slot.comm.lock();
        if slot_comm.get_delivery_state() != DeliveryState::Delivered {
            return interval;
        }
        let comm = mem::take(&mut *slot_comm);
        slot.set_state(SlotState::Vacant);
        drop(slot_comm);
        self.finish_close(comm_id, manager, comm);
        self.lingering_count.fetch_sub(1, Ordering::Relaxed);
        PollInterval::Parked
    }

    /// Polls the manager of `comm_id`, which may block, and then wakes the worker for that comm.
    pub fn run_blocking_step(&self, comm_id: u32) {
        let Some(slot) = self.get_slot(comm_id) else { return };
        slot.poll_manager(&mut slot.manager.lock(), comm_id, ConnectionManager::poll);
        slot.comm.lock().base_mut().wake_worker();
    }

    /// Whether a send could be lost if the process ended now.
    pub fn has_data_in_transit(&self) -> bool {
        self.iter_used_slots()
            .filter_map(|slot| slot.comm.try_lock_for(EXIT_LOCK_TIMEOUT))
            .any(|comm| comm.get_delivery_state() == DeliveryState::InTransit)
    }

    /// Tells the peer of each comm that has unfinished sends in socket buffers that this end is closing.
    /// The kernel delivers those after the exit, unless the peer acknowledges one. Returns whether
    /// there was such a comm.
    pub fn notify_peers_of_exit(&self) -> bool {
        let mut has_notified_peer = false;
        for slot in self.iter_used_slots() {
            if let Some(Some(manager)) = slot.manager.try_lock_for(EXIT_LOCK_TIMEOUT).as_deref()
                && let Some(mut comm) = slot.comm.try_lock_for(EXIT_LOCK_TIMEOUT)
                && !comm.is_idle()
                && comm.get_delivery_state() != DeliveryState::Delivered
            {
                manager.close_comm(&mut comm);
                has_notified_peer = true;
            }
        }
        has_notified_peer
    }

    /// Calls [`Comm::prepare_for_exit`] on each comm. One that stays locked is in a call that will
    /// never return, and is left to the kernel.
    pub fn prepare_for_exit(&self) {
        for slot in self.iter_used_slots() {
            let manager = slot.manager.try_lock_for(EXIT_LOCK_TIMEOUT);
            let Some(mut comm) = slot.comm.try_lock_for(EXIT_LOCK_TIMEOUT) else { continue };
            // A process that exits at its first error does so before the worker tells the peer.
            if let Some(Some(manager)) = manager.as_deref()
                && comm.base_mut().ensure_not_failed().is_err()
            {
                manager.close_comm(&mut comm);
            }
            comm.prepare_for_exit();
        }
    }
}
