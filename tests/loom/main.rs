//! Loom models of the state that threads share. `make test-loom` builds the library with
//! `--cfg loom`, which puts loom's types in `rustnet::sync`, and runs them.

#![cfg(loom)]

mod biased_mutex;
mod comm_close;
mod cts;
mod parking;
mod task_queue;
mod wake_queue;

use loom::thread::{Builder, JoinHandle};

/// Runs `body` under every schedule with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`.
fn check_model(body: impl Fn() + Send + Sync + 'static) {
    check_bounded_model(3, body);
}

/// As [`check_model`], for a model that has too many schedules with three preemptions.
fn check_bounded_model(max_preemption_count: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(max_preemption_count);
    builder.check(body);
}

/// Spawns a model thread. Loom's default stack is too small for a `CommTable`.
fn spawn_thread<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 18).spawn(body).unwrap()
}
