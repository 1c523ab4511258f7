//! No payload goes over TCP once the application has called `ncclSetEncryption`.

use std::ffi::c_int;
use std::fs;

use libloading::Library;
use rustnet_test::{Env, Host, TestCase, TestComm, compile_c_library, wait_until};

use crate::pair::*;

/// The names of NCCL 2.32's `src/misc/crypt.cc`, with a simpler setter.
const MOCK_NCCL: &str = r#"
    static volatile int _ZL16ncclCryptApiMode;
    const char *tls_library = TLS_LIBRARY;
    int ncclSetEncryption(int mode) { _ZL16ncclCryptApiMode = mode; return 0; }"#;
const MODE_NONE: c_int = 0;
const MODE_PSK: c_int = 1;
const TLS_ENABLED_FLAG: &str = r#"-DTLS_LIBRARY="libssl.so.3""#;
const TLS_DISABLED_FLAG: &str = "-DTLS_LIBRARY=0";
const STRIP_FLAG: &str = "-s";
const TCP_FORBIDDEN_TEXT: &[&str] = &["ncclSetEncryption on", "forbids TCP", "NCCL_NET=Socket"];
const UNKNOWN_MODE_TEXT: &[&str] =
    &["ncclSetEncryption", "cannot be read", "NCCL_RUSTNET_REQUIRE_RDMA=1"];

/// Loads the mock NCCL, and returns its `ncclSetEncryption`.
fn load_nccl(host: &Host, flags: &[&str]) -> extern "C" fn(c_int) -> c_int {
    let path = host.scratch_dir().join(format!("nccl{}/libnccl.so.2", host.index()));
    compile_c_library(&path, MOCK_NCCL, flags);
    // SAFETY: the library has no initializer, is never unloaded, and the function has this type.
    unsafe { *Box::leak(Box::new(Library::new(path).unwrap())).get("ncclSetEncryption").unwrap() }
}

pub fn list_cases() -> Vec<TestCase> {
    let create_case = |name: &str, env, body: fn(&Host)| {
        TestCase::new(format!("encryption::{name}")).with_host(env, body)
    };
    let mut cases = vec![
        create_case("init_without_rdma_falls_back_to_nccl", Env::default(), |host| {
            load_nccl(host, &[TLS_ENABLED_FLAG])(MODE_PSK);
            assert!(host.open_plugin(None).init().is_err());
            assert_logged(&["carries no traffic", "ncclSetEncryption", "own transport is used"]);
        }),
        create_case(
            "forced_network_is_reported",
            Env::default().set("NCCL_NET", "rustnet"),
            |host| {
                load_nccl(host, &[TLS_ENABLED_FLAG])(MODE_PSK);
                assert!(host.open_plugin(None).init().is_err());
                assert_logged(&["ncclSetEncryption", "NCCL_NET=rustnet", "NCCL_NET=Socket"]);
            },
        ),
        create_case("mode_none_allows_tcp", Env::default(), |host| {
            load_nccl(host, &[TLS_ENABLED_FLAG])(MODE_NONE);
            TestComm::connect_pair(&init_plugin(host), 0, 0);
            assert_eq!(count_log_lines(&["ncclSetEncryption"]), 0);
        }),
        create_case("stripped_tls_build_is_reported", Env::default(), |host| {
            load_nccl(host, &[TLS_ENABLED_FLAG, STRIP_FLAG]);
            TestComm::connect_pair(&init_plugin(host), 0, 0);
            assert_logged(UNKNOWN_MODE_TEXT);
        }),
        create_case("stripped_build_without_tls_is_not_reported", Env::default(), |host| {
            load_nccl(host, &[TLS_DISABLED_FLAG, STRIP_FLAG]);
            init_plugin(host);
            assert_eq!(count_log_lines(&["ncclSetEncryption"]), 0);
        }),
        create_case("replaced_library_file_is_not_trusted", Env::default(), |host| {
            load_nccl(host, &[TLS_ENABLED_FLAG]);
            let path = host.scratch_dir().join("nccl0/libnccl.so.2");
            fs::remove_file(&path).unwrap();
            compile_c_library(
                &path,
                &format!("char padding[1 << 26]; {MOCK_NCCL}"),
                &[TLS_ENABLED_FLAG],
            );
            init_plugin(host);
            assert_logged(UNKNOWN_MODE_TEXT);
        }),
    ];
    for (encrypting_host_index, role) in ["sender", "receiver"].into_iter().enumerate() {
        let get_mode = move |host: &Host| c_int::from(host.index() == encrypting_host_index);
        let name = format!("encryption::{role}_refuses_tcp_at_connect");
        cases.push(create_symmetric_case(
            &name,
            [create_env([make_infiniband_hca(0, 0)]), create_env([make_roce_hca(1, 0)])],
            move |host| {
                let set_encryption = load_nccl(host, &[TLS_ENABLED_FLAG]);
                let net = init_plugin(host);
                connect_and_transfer_message(&net, 0, host.peer(), host.index() == 0);
                set_encryption(get_mode(host));
                assert_contains(
                    &expect_connect_error(&net, 0, host.peer(), host.index() == 0).reason,
                    TCP_FORBIDDEN_TEXT,
                );
                host.peer().wait_at_barrier("refused");
            },
        ));
        let envs = [0, 1].map(|host_index| {
            create_env([make_roce_hca(host_index, 0)]).set("NCCL_RUSTNET_PEER_TIMEOUT", 3)
        });
        cases.push(create_symmetric_case(
            &format!("encryption::{role}_refuses_tcp_in_failover"),
            envs,
            move |host| {
                load_nccl(host, &[TLS_ENABLED_FLAG])(get_mode(host));
                let comm = open_comm(&init_plugin(host), 0, host.peer(), host.index() == 0);
                let buffer = comm.allocate_region(100_000, 0);
                comm.transfer_and_verify_message(buffer, 1);
                host.peer().wait_at_barrier("transferred");
                host.open_mock_nics()
                    .modify_device("mlx5_0", |device| device.ports[0].is_active = false);
                host.peer().wait_at_barrier("port down");
                let error = wait_until("an error", || comm.try_transfer(buffer).err());
                assert_contains(&error.reason, TCP_FORBIDDEN_TEXT);
                assert_eq!(count_log_lines(&["migrated to TCP"]), 0);
                host.peer().wait_at_barrier("failed");
            },
        ));
    }
    cases
}
