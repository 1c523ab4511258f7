//! Changing the environment while other threads call libc's `getenv` and `setenv`.

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustnet::sys::environment;

use crate::*;

const ROUND_COUNT: usize = 200;

pub fn list_cases() -> Vec<TestCase> {
    let create_case =
        |name, body: fn()| TestCase::new(name).with_host(Env::default(), move |_| body());
    vec![
        create_case("environment_keeps_concurrent_additions", check_concurrent_additions),
        create_case("environment_keeps_concurrent_overwrites", check_concurrent_overwrites),
        create_case("environment_keeps_concurrent_calls_of_set", check_concurrent_calls_of_set),
        create_case("environment_stays_readable_during_changes", check_reads_during_changes),
    ]
}

/// Calls libc directly, as C and Python do, without the lock in Rust's standard library.
fn set_with_libc(name: &str, value: &str) {
    let [name, value] = [name, value].map(|text| CString::new(text).unwrap());
    // SAFETY: both are C strings. No test adds a variable this way while another thread reads.
    assert_eq!(unsafe { libc::setenv(name.as_ptr(), value.as_ptr(), 1) }, 0);
}

fn get_with_libc(name: &str) -> Option<&'static str> {
    let name = CString::new(name).unwrap();
    // SAFETY: the result is null or a C string that is never freed.
    unsafe {
        libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value).to_str().unwrap())
    }
}

/// Calls `run_background_step` with 0, 1, ... on another thread until `run_foreground` returns.
/// Returns the number of calls.
fn run_threads_concurrently(
    run_foreground: impl FnOnce(),
    run_background_step: impl Fn(usize) + Sync,
) -> usize {
    let is_finished = AtomicBool::new(false);
    thread::scope(|scope| {
        let background_thread = scope.spawn(|| {
            let indexes = (0..).take_while(|_| !is_finished.load(Ordering::Relaxed));
            indexes.map(&run_background_step).count()
        });
        run_foreground();
        is_finished.store(true, Ordering::Relaxed);
        background_thread.join().unwrap()
    })
}

fn add_variables(prefix: &str) {
    for index in 0..ROUND_COUNT {
        environment::set_variables(&[(&format!("{prefix}_{index}"), Some("1"))]);
    }
}

#[track_caller]
fn assert_variables_set(prefix: &str, variable_count: usize) {
    let is_lost = |index: &usize| get_with_libc(&format!("{prefix}_{index}")) != Some("1");
    assert_eq!(
        (0..variable_count).filter(is_lost).collect::<Vec<_>>(),
        [0; 0],
        "lost {prefix} variables"
    );
}

fn check_concurrent_additions() {
    for round_index in 0..ROUND_COUNT {
        let (plugin_variable, application_prefix) =
            (format!("PLUGIN_{round_index}"), format!("APPLICATION_{round_index}"));
        let has_started = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for index in 0..20 {
                    set_with_libc(&format!("{application_prefix}_{index}"), "1");
                    has_started.store(true, Ordering::Relaxed);
                }
            });
            while !has_started.load(Ordering::Relaxed) {
                std::hint::spin_loop();
            }
            environment::set_variables(&[(&plugin_variable, Some("1"))]);
        });
        assert_eq!(get_with_libc(&plugin_variable), Some("1"), "{plugin_variable} was lost");
        assert_variables_set(&application_prefix, 20);
    }
}

/// Each variable is overwritten once, so no later write can hide the loss of one.
fn check_concurrent_overwrites() {
    const VARIABLE_COUNT: usize = 2000;
    (0..VARIABLE_COUNT).for_each(|index| set_with_libc(&format!("APPLICATION_{index}"), "0"));
    let step_count = run_threads_concurrently(
        || add_variables("PLUGIN"),
        |index| {
            if index < VARIABLE_COUNT {
                set_with_libc(&format!("APPLICATION_{index}"), "1");
            }
            thread::sleep(Duration::from_micros(50));
        },
    );
    assert_variables_set("PLUGIN", ROUND_COUNT);
    assert_variables_set("APPLICATION", step_count.min(VARIABLE_COUNT));
}

fn check_concurrent_calls_of_set() {
    let prefixes = ["FIRST", "SECOND", "THIRD"];
    thread::scope(|scope| _ = prefixes.map(|prefix| scope.spawn(|| add_variables(prefix))));
    prefixes.iter().for_each(|prefix| assert_variables_set(prefix, ROUND_COUNT));
}

/// `unsetenv` of an earlier entry could make `getenv` skip `LAST`, and `setenv` free its array.
fn check_reads_during_changes() {
    (0..ROUND_COUNT).for_each(|index| set_with_libc(&format!("OLD_{index}"), "1"));
    set_with_libc("LAST", "1");
    run_threads_concurrently(
        || {
            for index in 0..ROUND_COUNT {
                environment::set_variables(&[(&format!("OLD_{index}"), None)]);
                environment::set_variables(&[(&format!("NEW_{index}"), Some("1"))]);
            }
        },
        |_| assert_eq!(get_with_libc("LAST"), Some("1")),
    );
    assert_variables_set("NEW", ROUND_COUNT);
    assert!(env::vars().all(|(name, _)| !name.starts_with("OLD_")));
}
