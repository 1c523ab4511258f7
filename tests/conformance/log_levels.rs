//! `NCCL_DEBUG=INFO` adds QP transitions to the log, and `TRACE` adds work completions.
//!
//! The host's logger records every line, so an absent line is one that the plugin did not format.

use std::ffi::{c_int, c_ulong};

use rustnet_bindings::nccl::{NCCL_LOG_INFO, NCCL_LOG_TRACE, NCCL_NET};
use rustnet_host::log;
use rustnet_test::TestCase;

use crate::fixture::Fixture;
use crate::settings::transfer_sample;

const RTR_MESSAGE: &str = "QP modified to RTR";
const CQE_MESSAGE: &str = "work completion qp_num=";

pub fn list_cases() -> Vec<TestCase> {
    vec![
        make_level_case("empty_omits_qp_transitions_and_cqes", "", &[]),
        make_level_case("warn_omits_qp_transitions_and_cqes", "WARN", &[]),
        make_level_case("info_logs_only_qp_transitions", "INFO", &[RTR_MESSAGE]),
        make_level_case("trace_logs_qp_transitions_and_cqes", "trace", &[RTR_MESSAGE, CQE_MESSAGE]),
    ]
}

/// Transfers data under `NCCL_DEBUG=debug_level`, and expects only `expected_messages` in the log.
fn make_level_case(
    name: &str,
    debug_level: &str,
    expected_messages: &'static [&'static str],
) -> TestCase {
    let fixture = Fixture::new_roce().set("NCCL_DEBUG", debug_level);
    fixture.make_two_host_case(&format!("log_levels::{name}"), move |context| {
        transfer_sample(context);
        for message in [RTR_MESSAGE, CQE_MESSAGE] {
            let is_logged = !log::find_records(message).is_empty();
            assert_eq!(is_logged, expected_messages.contains(&message), "{message}");
        }
        let rtr_fields = [" qp_num=", " dest_qp_num=", " rq_psn=", " sgid=", " dgid="];
        assert_records(RTR_MESSAGE, NCCL_LOG_INFO, &rtr_fields);
        let cqe_fields = [" wr_id=0x", " status=IBV_WC_"];
        assert_records(CQE_MESSAGE, NCCL_LOG_TRACE, &cqe_fields);
    })
}

/// Asserts that each record of `message` has `expected_level`, the NET subsystem and `fields`.
fn assert_records(message: &str, expected_level: c_int, fields: &[&str]) {
    for record in log::find_records(message) {
        assert_eq!((record.level, record.subsystems), (expected_level, NCCL_NET as c_ulong));
        assert!(fields.iter().all(|field| record.text.contains(field)), "{}", record.text);
    }
}
