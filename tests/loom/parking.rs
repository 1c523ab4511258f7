//! A data call that races the worker's decision to stop polling the comm.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustnet::connection::{BiasedMutex, Comm, PollInterval, RecvBuffer, RecvComm, SendComm};
use rustnet::loom_exports::{OpaqueHandle, WakeQueue};
use rustnet::sys::address_range::AddressRange;

use crate::{check_model, spawn_thread};

const COMM_HANDLE: OpaqueHandle = OpaqueHandle(1);

/// The worker waits with no deadline for a parked comm, so a lost wakeup is a deadlock.
fn check_data_call_race<C: Comm + 'static>(make_data_call: fn(&mut C)) {
    check_model(move || {
        spawn_thread(move || {
            let wake_queue = Arc::new(WakeQueue::default());
            let mut comm = C::default();
            comm.base_mut().worker_waker = Some(wake_queue.make_waker(COMM_HANDLE));
            let comm = Arc::new(BiasedMutex::new(comm));
            let start_time = Instant::now();
            let poll_at = |elapsed_seconds| {
                let now = start_time + Duration::from_secs(elapsed_seconds);
                comm.lock().select_poll_interval(false, now)
            };
            let caller_comm = comm.clone();
            let caller_thread =
                spawn_thread(move || make_data_call(&mut caller_comm.lock_biased()));
            assert_eq!(poll_at(0), PollInterval::Slow);
            // The second of these polls is what an unrelated control event causes.
            if [poll_at(2), poll_at(4)].ends_with(&[PollInterval::Parked]) {
                assert!(wake_queue.wait_for_wakeups(None).comms == [COMM_HANDLE]);
            }
            caller_thread.join().unwrap();
            assert_eq!([poll_at(6), poll_at(8)], [PollInterval::Slow; 2]);
        });
    });
}

#[test]
fn deferred_isend_keeps_the_comm_polled() {
    check_data_call_race(|sender: &mut SendComm| {
        assert_eq!(sender.isend(None, AddressRange::default(), 0).unwrap(), None);
    });
}

#[test]
fn irecv_keeps_the_comm_polled() {
    check_data_call_race(|receiver: &mut RecvComm| {
        let buffer = RecvBuffer { mr_handle: None, range: AddressRange::default(), tag: 0 };
        assert_eq!(receiver.irecv(&[buffer], false).unwrap(), Some(0));
    });
}
