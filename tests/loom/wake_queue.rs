//! The connection worker waits with no deadline here, so a missed wakeup is a deadlock.

use std::collections::HashSet;
use std::iter;
use std::sync::Arc;

use rustnet::control::event_queue::EventQueue;
use rustnet::loom_exports::{OpaqueHandle, WakeQueue};

use crate::{check_model, spawn_thread};

#[test]
fn concurrent_wakeups_all_reach_the_worker() {
    check_model(|| {
        let wake_queue = Arc::new(WakeQueue::default());
        for waker in [1, 2].map(|id| wake_queue.make_waker(OpaqueHandle(id))) {
            spawn_thread(|| waker.wake());
        }
        let shared_queue = wake_queue.clone();
        spawn_thread(move || shared_queue.wake_all_comms());
        let (mut woken_comms, mut has_woken_all) = (HashSet::new(), false);
        while woken_comms.len() < 2 || !has_woken_all {
            let wakeups = wake_queue.wait_for_wakeups(None);
            woken_comms.extend(wakeups.comms);
            has_woken_all |= wakeups.wakes_all;
        }
    });
}

/// NCCL's thread reads the event queue until the connection is established. The worker reads it
/// from then on.
#[test]
fn handover_to_the_worker_loses_no_event() {
    check_model(|| {
        let wake_queue = Arc::new(WakeQueue::default());
        let event_queue = Arc::new(EventQueue::<u32>::default());
        let reactor_queue = event_queue.clone();
        spawn_thread(move || (0..3).for_each(|event| reactor_queue.push(event)));
        let (nccl_queue, waker) = (event_queue.clone(), wake_queue.make_waker(OpaqueHandle(1)));
        let mut events = Vec::from_iter(nccl_queue.pop());
        spawn_thread(move || {
            nccl_queue.set_waker(waker.clone());
            waker.wake();
        });
        while events.len() < 3 {
            wake_queue.wait_for_wakeups(None);
            events.extend(iter::from_fn(|| event_queue.pop()));
        }
        assert_eq!(events, [0, 1, 2]);
    });
}
