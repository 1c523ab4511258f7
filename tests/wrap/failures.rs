//! A plugin that cannot be wrapped is an error that names it, and rustnet's own transport does not
//! replace it.

use std::os::unix::fs::symlink;
use std::{fs, thread};

use rustnet_host::{Plugin, Status, log};
use rustnet_test::{Env, Host, TestCase, assert_contains, compile_c_library, get_artifact_path};

use crate::{
    LATEST_ABI_VERSION, STUB_FILE_NAME, Stub, find_address, get_library_path, init_wrapped_stub,
    make_case, make_wrapping_env,
};

pub fn list_cases() -> Vec<TestCase> {
    let make_unusable_case = |name: &str, cause: &'static str, create_library: fn(&Host)| {
        make_case(&format!("failures::{name}"), make_wrapping_env(), move |host| {
            create_library(host);
            assert_init_fails(host, Status::InvalidUsage, cause);
        })
    };
    let self_wrap_cause = "it is rustnet itself";
    vec![
        make_unusable_case("missing_library", "No such file", |_| {}),
        make_unusable_case("truncated_library", "too short", |host| {
            fs::write(get_library_path(host, STUB_FILE_NAME), "").unwrap()
        }),
        make_unusable_case("unknown_table", "exports no ncclNetPlugin", |host| {
            let source = "int ncclNetPlugin_v5 = 1, ncclNetPlugin_v99 = 1;";
            compile_c_library(&get_library_path(host, STUB_FILE_NAME), source, &[])
        }),
        make_unusable_case("link_to_rustnet", self_wrap_cause, |host| {
            symlink(get_artifact_path("librustnet.so"), get_library_path(host, STUB_FILE_NAME))
                .unwrap()
        }),
        make_unusable_case("library_that_links_rustnet", self_wrap_cause, |host| {
            Stub::build_library(host, 11, &[get_artifact_path("librustnet.so").to_str().unwrap()]);
        }),
        make_case("failures::init_that_calls_rustnet", make_wrapping_env(), |host| {
            let on_init_flag = r#"-DON_INIT=return ((NetTable *)dlsym(dlopen("librustnet.so", RTLD_NOW), "ncclNetPlugin_v11"))->init INIT_ARGUMENTS"#;
            Stub::build_library(host, 11, &[on_init_flag]);
            assert_eq!(host.open_plugin(None).init().err().unwrap().status, Status::InvalidUsage);
            assert_eq!(log::find_records("its init calls rustnet's").len(), 1);
        }),
        make_case("failures::failing_init", make_wrapping_env(), |host| {
            Stub::build_library(host, 11, &["-DON_INIT=stub_result = ncclSystemError"]);
            assert_init_fails(host, Status::SystemError, "its init failed with result 2");
        }),
        make_case(
            "failures::missing_library_has_the_required_name",
            make_wrapping_env().set("NCCL_NET", "gIB"),
            |host| {
                assert_eq!(host.open_plugin(None).name(), "gIB");
                assert_init_fails(host, Status::InvalidUsage, "No such file");
            },
        ),
        make_case("failures::no_device", make_wrapping_env(), |host| {
            let (_, net) = init_wrapped_stub(host, 11, &["-DON_INIT=stub_device_count = 0"]);
            assert_eq!(net.get_device_count().unwrap(), 0);
            assert_contains(&log::find_records("no device")[0].text, &[STUB_FILE_NAME]);
        }),
        make_case("failures::nccl_is_too_old", make_wrapping_env(), |host| {
            Stub::build_library(host, LATEST_ABI_VERSION, &[]);
            assert!(
                (6..=10)
                    .rev()
                    .all(|version| Plugin::load_library("librustnet.so", Some(version)).is_err())
            );
        })
        .check_output(|outputs| {
            assert_contains(&outputs[0].stderr, &[STUB_FILE_NAME, "too old", "(v12)"])
        }),
        TestCase::new("failures::own_handle_is_refused")
            .with_host(make_wrapping_env(), |host| {
                let (_, net) = init_wrapped_stub(host, LATEST_ABI_VERSION, &[]);
                let error = net.connect(0, &mut host.peer().receive_value()).unwrap_err();
                assert_eq!(error.status, Status::InvalidUsage);
                assert_contains(&error.reason, &[STUB_FILE_NAME, "rustnet's own transport"]);
            })
            .with_host(Env::default(), |host| {
                let net = host.open_plugin(None).init().unwrap();
                host.peer().send_value(&net.listen(0).unwrap().1);
            }),
        make_case(
            "failures::concurrent_lookups_do_not_deadlock",
            make_wrapping_env(),
            check_concurrent_lookups,
        ),
    ]
}

/// NCCL 2.28 calls `finalize` after a failed `init`, and may call `init` again later.
fn assert_init_fails(host: &Host, expected_status: Status, cause: &str) {
    for _ in 0..2 {
        assert_eq!(host.open_plugin(Some(11)).init().err().unwrap().status, expected_status);
        host.open_plugin(Some(11)).without_init().finalize().unwrap();
    }
    let record = log::find_records("cannot wrap").pop().expect("the failure is logged");
    assert!(record.is_warning());
    assert_contains(&record.text, &[STUB_FILE_NAME, cause, "NCCL_RUSTNET_WRAP=stub"]);
    assert!(log::find_records("over TCP").is_empty());
}

/// The vendor's constructor runs inside one thread's `dlsym`, and uses the loader itself.
fn check_concurrent_lookups(host: &Host) {
    let on_load_flag = r#"-DON_LOAD=dlsym(dlopen("librustnet.so", RTLD_NOW), "ncclNetPlugin_v12")"#;
    Stub::build_library(host, LATEST_ABI_VERSION, &[on_load_flag]);
    let addresses = thread::scope(|scope| {
        let find_table = || find_address("librustnet.so", "ncclNetPlugin_v12");
        [(); 8].map(|()| scope.spawn(find_table)).map(|thread| thread.join().unwrap())
    });
    assert!(addresses[0] != 0 && addresses == [addresses[0]; 8]);
    host.open_plugin(None).init().unwrap();
}
