//! Tests the built library through its C ABI, in every ABI version and on every fixture.
//!
//! A case is named `fixture::version::test`. The `verbs` fixture runs if `RUSTNET_TEST_VERBS` names
//! two real devices, such as `rxe_a0,rxe_b0` or `mlx5_0,mlx5_1`.

mod allocations;
mod connections;
mod devices;
mod events;
mod fast_path;
mod fixture;
mod gpudirect;
mod invalid_arguments;
mod lifetime;
mod listeners;
mod loading;
mod log_levels;
mod logging;
mod messages;
mod parking;
mod settings;
mod slow_receiver;
mod stress;
mod striping;
mod takeover;
mod traffic;
mod write_ordering;

use std::process::ExitCode;

use fixture::{Fixture, HostContext, LATEST_ABI_VERSION, NamedTest};
use rustnet_host::ABI_VERSIONS;
use rustnet_test::TestCase;

fn main() -> ExitCode {
    let fixture_cases = Fixture::list_fixtures().into_iter().flat_map(|fixture| {
        [
            list_contract_cases(&fixture),
            stress::list_cases(&fixture),
            write_ordering::list_cases(&fixture),
        ]
    });
    let case_listers = [
        devices::list_cases,
        parking::list_cases,
        slow_receiver::list_cases,
        events::list_cases,
        fast_path::list_cases,
        gpudirect::list_cases,
        loading::list_cases,
        log_levels::list_cases,
        logging::list_cases,
        settings::list_cases,
        striping::list_cases,
        takeover::list_cases,
        list_wrapped_cases,
    ];
    rustnet_test::run_cases(
        fixture_cases.chain(case_listers.into_iter().map(|list_cases| list_cases())).flatten(),
    )
}

/// In the latest ABI version each test is a case. In older versions the tests share their
/// processes, which is faster and shows that no test leaves state that breaks the next.
fn list_contract_cases(fixture: &Fixture) -> Vec<TestCase> {
    let (two_host_tests, single_host_tests) =
        (list_two_host_tests(), list_single_host_tests(fixture));
    let mut cases = Vec::from_iter(
        two_host_tests.iter().map(|&(name, test_fn)| fixture.make_two_host_case(name, test_fn)),
    );
    cases.extend(
        single_host_tests
            .iter()
            .map(|&(name, test_fn)| fixture.make_single_host_case(name, test_fn)),
    );
    let older_versions = ABI_VERSIONS.filter(|&version| version != LATEST_ABI_VERSION);
    cases.extend(older_versions.map(|version| make_contract_case(&fixture.with_version(version))));
    cases
}

/// The whole contract in one case.
fn make_contract_case(fixture: &Fixture) -> TestCase {
    let single_host_tests = list_single_host_tests(fixture);
    fixture.make_two_host_case("api_contract_holds", move |context| {
        run_tests(&list_two_host_tests(), context);
        if context.is_sender {
            run_tests(single_host_tests, context);
        }
    })
}

/// A vendor's plugin with one version's table, wrapped. Its transport is GPUDirect RDMA.
fn list_wrapped_cases() -> Vec<TestCase> {
    let fixture = Fixture::new_infiniband().with_gpu().with_wrapping();
    ABI_VERSIONS.map(|version| make_contract_case(&fixture.with_version(version))).collect()
}

fn list_two_host_tests() -> Vec<NamedTest> {
    [messages::TESTS, connections::TESTS, listeners::TESTS, invalid_arguments::TESTS].concat()
}

/// The sender configuration of a mixed fixture is also covered by another fixture.
fn list_single_host_tests(fixture: &Fixture) -> &'static [NamedTest] {
    if fixture.is_mixed() { &[] } else { lifetime::TESTS }
}

fn run_tests(tests: &[NamedTest], context: &HostContext) {
    for (name, test_fn) in tests {
        println!("test {name}");
        test_fn(context);
    }
}
