//! The comm's lock. Loom reports any two accesses to its value that the lock has not ordered.

use std::sync::Arc;

use rustnet::connection::BiasedMutex;

use crate::{check_bounded_model, spawn_thread};

/// One increment of the value.
#[derive(Clone, Copy)]
enum Access {
    /// A data call that retains the lock. A thread that ends with one is an owner that is asleep.
    RetainingCall,
    /// A data call that frees it.
    FreeingCall,
    /// The connection worker, `regMr` or a close.
    Takeover,
    /// A takeover after a request for a handoff.
    TakeoverAfterHandoffRequest,
}

use Access::*;

fn increment_value(mutex: &BiasedMutex<usize>, access: Access) {
    if matches!(access, TakeoverAfterHandoffRequest) {
        mutex.request_handoff();
    }
    let is_data_call = matches!(access, RetainingCall | FreeingCall);
    let mut value = if is_data_call { mutex.lock_biased() } else { mutex.lock() };
    *value += 1;
    value.unlock(matches!(access, RetainingCall));
}

/// Runs each list of accesses on a thread of its own.
fn check_accesses(max_preemption_count: usize, thread_accesses: &'static [&'static [Access]]) {
    check_bounded_model(max_preemption_count, move || {
        let mutex = Arc::new(BiasedMutex::new(0));
        let threads = Vec::from_iter(thread_accesses.iter().map(|accesses| {
            let mutex = mutex.clone();
            spawn_thread(move || {
                accesses.iter().for_each(|&access| increment_value(&mutex, access))
            })
        }));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(*mutex.lock(), thread_accesses.concat().len());
    });
}

#[test]
fn takeover_excludes_an_owner_and_needs_no_call_from_it() {
    check_accesses(2, &[&[RetainingCall, RetainingCall], &[Takeover]]);
}

#[test]
fn bias_is_restored_between_takeovers() {
    check_accesses(1, &[&[RetainingCall; 4], &[TakeoverAfterHandoffRequest, Takeover]]);
}

#[test]
fn data_calls_of_two_threads_exclude_each_other() {
    check_accesses(
        2,
        &[&[RetainingCall, FreeingCall, RetainingCall], &[RetainingCall, RetainingCall]],
    );
}

#[test]
fn takeover_excludes_the_next_owner() {
    check_accesses(1, &[&[FreeingCall], &[RetainingCall], &[Takeover]]);
}

#[test]
fn owner_takes_over_from_itself() {
    check_accesses(2, &[&[RetainingCall, Takeover, RetainingCall], &[Takeover]]);
}
