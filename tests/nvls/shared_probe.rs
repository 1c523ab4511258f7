//! Ranks of one node that share a probe.

use std::os::unix::fs::{PermissionsExt, chown};
use std::thread;

use rustnet_test::skip_case;

use crate::*;

/// Initializes the first rank's plugin and then the second's, after both processes have started.
fn create_sequential_case(
    name: &str,
    envs: [Env; 2],
    run_between_inits: fn(&Host),
    check_second_rank: fn(&Host),
) -> TestCase {
    let [first_env, second_env] = envs;
    TestCase::new(name)
        .with_host(first_env, move |host| {
            host.peer().wait_at_barrier("started");
            // A process's age is known only to a clock tick.
            thread::sleep(Duration::from_millis(30));
            init_plugin(host);
            run_between_inits(host);
            host.peer().wait_at_barrier("probed");
        })
        .with_host(second_env, move |host| {
            host.peer().wait_at_barrier("started");
            host.peer().wait_at_barrier("probed");
            init_plugin(host);
            check_second_rank(host);
        })
}

pub fn list_cases() -> Vec<TestCase> {
    // The second rank's own probe would pass, so it disables NVLS only if it uses the first's
    // result.
    let make_differing_envs = || [make_stale_fabric_env(), make_healthy_env()];
    let assert_probed_again: fn(&Host) =
        |host| assert_eq!((get_nvls_enable(), count_probes(host)), (None, 1));
    let concurrent_case = (0..4).fold(TestCase::new("ranks_share_one_probe"), |case, _| {
        case.with_host(make_healthy_env().set("MOCK_CUDA_NVSWITCH", "stalls=2"), |host| {
            init_plugin(host);
            assert_logged_once(&["NVLS works"]);
            assert_eq!(count_probes(host), 1);
        })
    });
    vec![
        concurrent_case,
        create_sequential_case(
            "late_rank_uses_the_stored_result",
            make_differing_envs(),
            |_| {},
            |_| assert_logged_once(&["turned off"]),
        ),
        create_sequential_case(
            "world_writable_directory_is_ignored",
            make_differing_envs(),
            |host| {
                let permissions = fs::Permissions::from_mode(0o777);
                fs::set_permissions(find_shared_directory(host).unwrap(), permissions).unwrap();
            },
            assert_probed_again,
        ),
        create_sequential_case(
            "other_users_directory_is_ignored",
            make_differing_envs(),
            |host| {
                if chown(find_shared_directory(host).unwrap(), Some(65534), None).is_err() {
                    skip_case("only root can change a directory's owner");
                }
            },
            assert_probed_again,
        ),
        TestCase::new("later_job_probes_again").with_host(make_healthy_env(), |host| {
            init_plugin(host);
            // The later job is this same case in a new process.
            if env::var_os("LATER_JOB").is_none() {
                let mut job_command = std::process::Command::new(env::current_exe().unwrap());
                assert!(job_command.env("LATER_JOB", "1").status().unwrap().success());
                assert_eq!(count_probes(host), 2);
            }
        }),
    ]
}

pub fn list_single_gpu_cases() -> Vec<TestCase> {
    let make_fabric_env = |fabric_state| {
        with_single_visible_gpu(make_healthy_env(), 0).set("MOCK_NVML_FABRIC", fabric_state)
    };
    let busy_gpus = GPU_ADDRESSES[..3].join(",");
    vec![
        TestCase::new("single_gpu_rank_binds_only_an_idle_second_gpu").with_host(
            with_single_visible_gpu(make_healthy_env(), 1).set("MOCK_NVML_BUSY", &busy_gpus),
            |host| {
                init_plugin(host);
                assert_eq!(
                    read_journal(host, "bind").gpu_addresses,
                    [GPU_ADDRESSES[1], GPU_ADDRESSES[3]]
                );
                assert_eq!(env::var("CUDA_VISIBLE_DEVICES").unwrap(), "1");
            },
        ),
        create_rank_case(
            "single_gpu_rank_detects_the_fault",
            with_single_visible_gpu(make_stale_fabric_env(), 1).set("MOCK_NVML_BUSY", &busy_gpus),
            Some("0"),
            &["error 1 "],
        ),
        create_sequential_case(
            "single_gpu_ranks_bind_each_others_gpus",
            [
                with_single_visible_gpu(make_healthy_env(), 0),
                with_single_visible_gpu(make_healthy_env(), 2),
            ],
            |host| {
                assert_logged_once(&["NVLS untested"]);
                assert_eq!(count_probes(host), 0);
            },
            |host| {
                assert_eq!(
                    read_journal(host, "bind").gpu_addresses,
                    [GPU_ADDRESSES[0], GPU_ADDRESSES[2]]
                )
            },
        ),
        create_rank_case(
            "healthy_nvml_state_is_untested",
            make_fabric_env("3,0,170"),
            None,
            &["NVLS untested", "is registered"],
        ),
        create_rank_case(
            "failed_fabric_registration_disables_nvls",
            make_fabric_env("3,999,170"),
            Some("0"),
            &["NVLS untested", "999"],
        ),
        create_rank_case(
            "unhealthy_route_disables_nvls",
            make_fabric_env("3,0,154"),
            Some("0"),
            &["unhealthy"],
        ),
        create_rank_case(
            "single_gpu_rank_without_nvml_is_untested",
            with_single_visible_gpu(make_stale_fabric_env(), 0)
                .without_library("libnvidia-ml.so.1"),
            None,
            &["NVLS untested"],
        ),
    ]
}
