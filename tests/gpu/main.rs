//! GPU memory: which ranges are rejected, when GPUDirect is offered, and which calls must never
//! wait for a kernel.
//!
//! The cases use the mock driver. With `RUSTNET_TEST_GPU=real`, those that can use a real GPU do.

mod comm_pair;
mod copies;
mod copy_process;
mod fork_guard;
mod gpudirect;
mod kernels;
mod mapping_queries;
mod memory_kinds;
mod messages;
mod process;
mod registration;
mod self_test;
mod topology;

use std::process::ExitCode;

use rustnet::sys::address_range::AddressRange;
use rustnet_host::Buffer;
use rustnet_test::{Env, TestCase, gpu, run_cases};

fn main() -> ExitCode {
    let case_listers = [
        copies::list_cases,
        copy_process::list_cases,
        memory_kinds::list_cases,
        kernels::list_cases,
        registration::list_cases,
        messages::list_cases,
        mapping_queries::list_cases,
        gpudirect::list_cases,
        self_test::list_cases,
        topology::list_cases,
        process::list_cases,
        fork_guard::list_cases,
    ];
    run_cases(case_listers.into_iter().flat_map(|list_cases| list_cases()))
}

/// A single-process case that initializes CUDA before it runs `body`.
fn make_cuda_case(name: &str, env: Env, body: impl FnOnce() + Send + 'static) -> TestCase {
    TestCase::new(name).with_host(env, |_| {
        gpu::init_cuda();
        body();
    })
}

fn get_address_range(buffer: Buffer) -> AddressRange {
    AddressRange::new(buffer.address(), buffer.len()).unwrap()
}

#[track_caller]
fn assert_contains(text: impl ToString, expected_text: &str) {
    let text = text.to_string();
    assert!(text.contains(expected_text), "{expected_text:?} is not in: {text}");
}
