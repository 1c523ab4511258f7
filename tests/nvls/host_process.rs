//! The NVLS guard in unusual host processes, and in those that never call init.

use std::os::unix::fs::PermissionsExt;
use std::thread;

use crate::*;

fn create_no_probe_case(name: &str, env: Env) -> TestCase {
    TestCase::new(name).with_host(env, |host| {
        let initial_nvls_enable = get_nvls_enable();
        init_plugin(host);
        assert_eq!(
            (get_nvls_enable(), find_shared_directory(host), count_probes(host)),
            (initial_nvls_enable, None, 0)
        );
    })
}

pub fn list_cases() -> Vec<TestCase> {
    vec![
        create_no_probe_case(
            "explicit_nvls_enable_0_skips_the_probe",
            make_healthy_env().set(ENABLE_VARIABLE, 0),
        ),
        create_no_probe_case(
            "gpus_without_multicast_skip_the_probe",
            make_healthy_env().unset("MOCK_CUDA_NVSWITCH"),
        ),
        TestCase::new("child_inherits_nvls_enable_0_and_marker").with_host(
            make_stale_fabric_env(),
            |host| {
                init_plugin(host);
                let mut printenv_command = std::process::Command::new("printenv");
                assert_eq!(
                    printenv_command
                        .args([ENABLE_VARIABLE, REFUSED_VARIABLE])
                        .output()
                        .unwrap()
                        .stdout,
                    b"0\n1\n"
                );
            },
        ),
        TestCase::new("probe_succeeds_when_sigchld_is_ignored").with_host(
            make_stale_fabric_env(),
            |host| {
                // SAFETY: installs no handler.
                unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
                init_plugin(host);
                assert_logged_once(&["error 1 ", "turned off"]);
            },
        ),
        TestCase::new("probe_succeeds_when_host_reaps_every_child").with_host(
            make_stale_fabric_env(),
            |host| {
                thread::spawn(|| {
                    loop {
                        let _ = rustix::process::wait(rustix::process::WaitOptions::empty());
                        thread::sleep(Duration::from_millis(1));
                    }
                });
                init_plugin(host);
                assert_logged_once(&["error 1 ", "turned off"]);
            },
        ),
        TestCase::new("probe_needs_only_the_library_file").with_host(
            make_stale_fabric_env().set("PATH", ""),
            |host| {
                let library_copy = host.scratch_dir().join("with space:and colon.so");
                fs::copy(get_artifact_path("librustnet.so"), &library_copy).unwrap();
                fs::set_permissions(&library_copy, fs::Permissions::from_mode(0o444)).unwrap();
                gpu::init_cuda();
                Plugin::load_library(library_copy, None).unwrap().init().unwrap();
                assert_logged_once(&["error 1 ", "turned off"]);
            },
        ),
        TestCase::new("old_environ_array_is_unchanged")
            .with_host(make_stale_fabric_env(), check_old_environ_array),
        TestCase::new("other_network_is_checked_without_init")
            .with_host(make_stale_fabric_env().set("NCCL_NET", "IB"), |host| {
                load_plugin(host);
                assert_eq!(get_nvls_enable().as_deref(), Some("0"));
            })
            .check_output(|outputs| {
                assert_eq!(outputs[0].stderr.matches("multicast is broken").count(), 1)
            }),
        TestCase::new("rustnet_network_is_not_checked_before_init").with_host(
            make_stale_fabric_env().set("NCCL_NET", "RustNet"),
            |host| {
                load_plugin(host);
                assert_eq!(get_nvls_enable(), None);
            },
        ),
        TestCase::new("warning_is_written_to_stderr_once")
            .with_host(make_stale_fabric_env().unset("NCCL_DEBUG"), init_plugin)
            .check_output(|outputs| {
                assert_eq!(outputs[0].stderr.matches("multicast is broken").count(), 1);
            }),
        TestCase::new("checks_only_disables_nvls_and_lists_no_device")
            .with_host(
                make_stale_fabric_env().set("NCCL_RUSTNET_CHECKS_ONLY", 1).unset("NCCL_DEBUG"),
                |host| {
                    let device_count =
                        load_plugin(host).init().and_then(|net| net.get_device_count());
                    assert_eq!(device_count.unwrap_or(0), 0);
                    assert_eq!(get_nvls_enable().as_deref(), Some("0"));
                },
            )
            .check_output(|outputs| assert!(outputs[0].stderr.contains("not validated"))),
    ]
}

/// A reader that was iterating over the old `environ` array must be able to finish.
fn check_old_environ_array(host: &Host) {
    unsafe extern "C" {
        static environ: *const usize;
    }
    // SAFETY: the process has one thread. After this libc owns the array, and `setenv` would grow
    // it.
    unsafe { env::set_var("ANY", "1") };
    // SAFETY: the array ends with a null, and the guard must leave it in place.
    let read_entries = |environ_array: *const usize| unsafe {
        (0..)
            .map(|index| *environ_array.add(index))
            .take_while(|&entry| entry != 0)
            .collect::<Vec<_>>()
    };
    // SAFETY: no other thread is changing it.
    let environ_array = unsafe { environ };
    let initial_entries = read_entries(environ_array);
    init_plugin(host);
    assert_eq!((get_nvls_enable().as_deref(), env::var("ANY").as_deref()), (Some("0"), Ok("1")));
    assert_eq!(read_entries(environ_array), initial_entries);
}
