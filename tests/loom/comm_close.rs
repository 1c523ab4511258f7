//! Closing a comm while the worker polls it, NCCL calls it, or another comm takes its slot.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rustnet::connection::{
    BiasedMutex, Comm, CommBase, ConnectionManager, PollInterval, QueueState,
};
use rustnet::error::Error;
use rustnet::loom_exports::CommTable;
use rustnet::transport::Path;

use crate::{check_model, spawn_thread};

#[derive(Clone, Copy, Debug, PartialEq)]
enum CommEvent {
    Used,
    CloseSent,
    Dropped,
}

/// The events of one comm, in order. Loom does not model this lock, so it adds no ordering.
#[derive(Clone, Default)]
struct EventLog(Arc<std::sync::Mutex<Vec<CommEvent>>>);

/// `CommBase` is boxed, so that a chunk of the table fits on a model thread's stack.
#[derive(Default)]
struct MockComm {
    base: Box<CommBase>,
    log: EventLog,
    /// Stands for any change that ends the fast path.
    is_paused: bool,
}

struct MockManager(EventLog);

impl EventLog {
    fn record_event(&self, event: CommEvent) {
        self.0.lock().unwrap().push(event);
    }

    fn assert_same_comm(&self, comm: &MockComm) {
        assert!(Arc::ptr_eq(&self.0, &comm.log.0), "the id resolved to another comm");
    }

    fn assert_closed(&self) {
        let events = self.0.lock().unwrap().clone();
        let final_events = events.into_iter().skip_while(|event| *event == CommEvent::Used);
        assert_eq!(Vec::from_iter(final_events), [CommEvent::CloseSent, CommEvent::Dropped]);
    }
}

impl Comm for MockComm {
    fn base_mut(&mut self) -> &mut CommBase {
        &mut self.base
    }

    fn path_mut(&mut self) -> Option<&mut dyn Path> {
        None
    }

    fn drop_path(&mut self) {}

    fn make_progress(&mut self) {}

    fn is_idle(&self) -> bool {
        true
    }

    fn is_fast_path_ready(&mut self) -> bool {
        !self.is_paused
    }

    fn should_retain_lock(&self) -> bool {
        true
    }

    fn get_queue_state(&mut self) -> QueueState {
        unreachable!("MockManager samples no metrics")
    }

    /// The table passes a manager's panic here, and a failed assertion must fail the model.
    fn record_failure(&mut self, error: Error) -> Error {
        panic!("{error}")
    }
}

impl Drop for MockComm {
    fn drop(&mut self) {
        self.log.record_event(CommEvent::Dropped);
    }
}

impl ConnectionManager<MockComm> for MockManager {
    /// Like a real manager, releases the comm's lock and acquires it again.
    fn poll(&mut self, comm: &BiasedMutex<MockComm>, _now: Instant) -> PollInterval {
        for _ in 0..2 {
            self.0.assert_same_comm(&comm.lock());
            self.0.record_event(CommEvent::Used);
        }
        PollInterval::Slow
    }

    fn is_connected(&self) -> bool {
        true
    }

    fn close_comm(&self, comm: &mut MockComm) {
        self.0.assert_same_comm(comm);
        self.0.record_event(CommEvent::CloseSent);
    }
}

/// Returns the new comm's id and its log.
fn open_comm(table: &CommTable<MockComm>) -> (u32, EventLog) {
    let log = EventLog::default();
    let comm = MockComm { base: Box::default(), log: log.clone(), is_paused: false };
    let manager = Box::new(MockManager(log.clone()));
    (table.insert(comm, manager, |_| Waker::noop().clone()).unwrap(), log)
}

#[test]
fn closed_comm_is_not_used_and_its_id_does_not_resolve_to_the_next() {
    check_model(|| {
        spawn_thread(|| {
            let table = Arc::new(CommTable::new());
            let (comm_id, log) = open_comm(&table);
            let worker_table = table.clone();
            let worker_thread = spawn_thread(move || _ = worker_table.run_manager(comm_id));
            let (caller_table, caller_log) = (table.clone(), log.clone());
            let caller_thread = spawn_thread(move || {
                let use_comm = |comm: &mut MockComm| {
                    caller_log.assert_same_comm(comm);
                    caller_log.record_event(CommEvent::Used);
                    Ok(())
                };
                _ = caller_table.run_data_call(comm_id, use_comm);
            });
            table.close_comm(comm_id).unwrap();
            log.assert_closed();
            let (next_id, _) = open_comm(&table);
            [worker_thread, caller_thread].into_iter().for_each(|thread| thread.join().unwrap());
            log.assert_closed();
            assert_eq!(table.list_comm_ids(), [next_id]);
        });
    });
}

#[test]
fn concurrent_closes_succeed_once_and_leave_the_next_comm_open() {
    check_model(|| {
        spawn_thread(|| {
            let table = Arc::new(CommTable::new());
            let (comm_id, log) = open_comm(&table);
            let shared_table = table.clone();
            let close_thread = spawn_thread(move || shared_table.close_comm(comm_id).is_ok());
            let has_closed = table.close_comm(comm_id).is_ok();
            let (next_id, next_log) = open_comm(&table);
            assert_ne!(has_closed, close_thread.join().unwrap());
            log.assert_closed();
            table.close_comm(next_id).unwrap();
            next_log.assert_closed();
        });
    });
}

#[test]
fn change_by_another_thread_disables_fast_path() {
    check_model(|| {
        spawn_thread(|| {
            let table = Arc::new(CommTable::new());
            let (comm_id, log) = open_comm(&table);
            let call_comm =
                |table: &CommTable<MockComm>, comm_id| table.run_data_call(comm_id, |_| Ok(()));
            // These calls restore the bias that opening the comm has revoked.
            while table.try_lock_for_fast_path(comm_id).is_none() {
                call_comm(&table, comm_id).unwrap();
            }
            let caller_table = table.clone();
            let caller_thread = spawn_thread(move || {
                for _ in 0..3 {
                    if let Some(comm) = caller_table.try_lock_for_fast_path(comm_id) {
                        log.assert_same_comm(&comm);
                        assert!(!comm.is_paused);
                        comm.unlock(true);
                    } else {
                        _ = call_comm(&caller_table, comm_id);
                    }
                }
            });
            table.lock(comm_id).unwrap().is_paused = true;
            table.close_comm(comm_id).unwrap();
            caller_thread.join().unwrap();
        });
    });
}
