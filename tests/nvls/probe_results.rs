//! The result of each driver fault and each value of `NCCL_NVLS_ENABLE`.

use rustnet_test::compile_mock_nccl;

use crate::*;

pub fn list_cases() -> Vec<TestCase> {
    const DISABLED_VALUE: Option<&str> = Some("0");
    let make_nvswitch_env =
        |nvswitch_mode| make_healthy_env().set("MOCK_CUDA_NVSWITCH", nvswitch_mode);
    let remedy_substrings = &[
        "cuMulticastBindMem failed with error 1 ",
        "stop Fabric Manager, reset the GPUs",
        "TORCH_SYMM_MEM_DISABLE_MULTICAST=1",
        "VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm",
    ];
    vec![
        TestCase::new("healthy_node_binds_every_gpu_and_keeps_nvls").with_host(
            make_healthy_env(),
            |host| {
                init_plugin(host);
                assert_eq!((get_nvls_enable(), env::var(REFUSED_VARIABLE).ok()), (None, None));
                assert_eq!(
                    read_journal(host, "bind"),
                    JournalSummary {
                        process_count: 1,
                        gpu_addresses: GPU_ADDRESSES.map(String::from).into()
                    }
                );
                assert_eq!(read_journal(host, "unbind"), read_journal(host, "bind"));
            },
        ),
        create_rank_case(
            "stale_fabric_disables_nvls",
            make_stale_fabric_env(),
            DISABLED_VALUE,
            remedy_substrings,
        ),
        create_rank_case(
            "illegal_state_error_disables_nvls",
            make_failing_env("cuMulticastBindMem=401"),
            DISABLED_VALUE,
            &["error 401"],
        ),
        create_rank_case(
            "create_error_disables_nvls",
            make_failing_env("cuMulticastCreate=999"),
            DISABLED_VALUE,
            &["cuMulticastCreate"],
        ),
        create_rank_case(
            "add_device_error_disables_nvls",
            make_failing_env("cuMulticastAddDevice=101"),
            DISABLED_VALUE,
            &["cuMulticastAddDevice"],
        ),
        create_rank_case(
            "exhausted_slots_disable_nvls",
            make_failing_env("cuMulticastBindMem=2"),
            DISABLED_VALUE,
            &["slots are used up"],
        ),
        create_rank_case(
            "hung_bind_disables_nvls",
            make_failing_env("cuMulticastBindMem=hang"),
            DISABLED_VALUE,
            &["cuMulticastBindMem hung"],
        ),
        create_rank_case(
            "transient_not_ready_error_keeps_nvls",
            make_nvswitch_env("stalls=7"),
            None,
            &["NVLS works"],
        ),
        create_rank_case(
            "persistent_not_ready_error_disables_nvls",
            make_failing_env("cuMulticastBindMem=802"),
            DISABLED_VALUE,
            &["802", "stalled"],
        ),
        create_rank_case(
            "invalid_context_error_is_retried_with_contexts",
            make_nvswitch_env("needs-context=201"),
            None,
            &["NVLS works"],
        ),
        create_rank_case(
            "invalid_value_error_is_retried_with_contexts",
            make_nvswitch_env("needs-context=1"),
            None,
            &["NVLS works"],
        ),
        create_rank_case(
            "failed_allocation_is_untested",
            make_failing_env("cuMemCreate=2"),
            None,
            &["NVLS untested", "cuMemCreate"],
        ),
        create_rank_case(
            "hung_allocation_is_untested",
            make_failing_env("cuMemCreate=hang"),
            None,
            &["NVLS untested"],
        ),
        create_rank_case(
            "exclusive_gpus_are_untested",
            make_stale_fabric_env().set("MOCK_CUDA_EXCLUSIVE", GPU_ADDRESSES.join(",")),
            None,
            &["NVLS untested"],
        ),
        create_rank_case(
            "users_1_is_kept_on_a_broken_node",
            make_stale_fabric_env().set(ENABLE_VARIABLE, 1),
            Some("1"),
            &["error 1 ", "NCCL will fail"],
        ),
        create_rank_case(
            "users_1_is_kept_on_a_healthy_node",
            make_healthy_env().set(ENABLE_VARIABLE, 1),
            Some("1"),
            &["NVLS works"],
        ),
        create_rank_case(
            "users_1_without_multicast_is_reported",
            make_healthy_env().unset("MOCK_CUDA_NVSWITCH").set(ENABLE_VARIABLE, 1),
            Some("1"),
            &["will fail"],
        ),
        create_rank_case(
            "users_2_is_automatic",
            make_stale_fabric_env().set(ENABLE_VARIABLE, 2),
            DISABLED_VALUE,
            &["turned off"],
        ),
        create_rank_case(
            "users_hexadecimal_2_is_automatic",
            make_stale_fabric_env().set(ENABLE_VARIABLE, "0x2"),
            DISABLED_VALUE,
            &["turned off"],
        ),
        create_rank_case(
            "users_non_numeric_value_is_automatic",
            make_stale_fabric_env().set(ENABLE_VARIABLE, "auto"),
            DISABLED_VALUE,
            &["turned off"],
        ),
        create_rank_case(
            "inherited_0_is_removed_on_a_healthy_node",
            make_healthy_env().set(ENABLE_VARIABLE, 0).set(REFUSED_VARIABLE, 1),
            None,
            &["NVLS works"],
        ),
        create_rank_case(
            "inherited_0_is_kept_on_a_broken_node",
            make_stale_fabric_env().set(ENABLE_VARIABLE, 0).set(REFUSED_VARIABLE, 1),
            DISABLED_VALUE,
            &["turned off"],
        ),
    ]
}

/// The probe makes nine multicast calls on four GPUs, and is killed after 13.5 s.
pub fn list_slow_call_cases() -> Vec<TestCase> {
    let add_delay =
        |env: Env, delay_ms: u32| env.set("MOCK_CUDA_NVSWITCH", format!("delay-ms={delay_ms}"));
    let timeout_substrings = &["NVLS untested", "timed out"];
    vec![
        create_rank_case(
            "slow_calls_within_timeout_are_healthy",
            add_delay(make_healthy_env(), 300),
            None,
            &["NVLS works"],
        ),
        create_rank_case(
            "slow_call_with_under_2_s_remaining_is_not_a_hang",
            add_delay(make_healthy_env(), 1600),
            None,
            timeout_substrings,
        ),
        // The fourth call starts with 2.7 s left.
        create_rank_case(
            "slow_call_as_long_as_earlier_ones_is_no_hang",
            add_delay(make_healthy_env(), 3600),
            None,
            timeout_substrings,
        ),
        create_rank_case(
            "slow_calls_do_not_hide_a_hang",
            add_delay(make_failing_env("cuMulticastBindMem=hang"), 1000),
            Some("0"),
            &["cuMulticastBindMem hung"],
        ),
    ]
}

/// As vLLM's batch-invariant mode, which sets and removes the variable between communicators.
pub fn list_repeated_init_cases() -> Vec<TestCase> {
    let set_enable_variable =
        |value| rustnet::sys::environment::set_variables(&[(ENABLE_VARIABLE, value)]);
    vec![
        TestCase::new("later_init_probes_when_users_0_is_removed").with_host(
            make_stale_fabric_env().set(ENABLE_VARIABLE, 0),
            move |host| {
                init_plugin(host);
                set_enable_variable(None);
                init_plugin(host);
                assert_eq!(get_nvls_enable().as_deref(), Some("0"));
                assert_logged_once(&["turned off"]);
            },
        ),
        TestCase::new("later_init_disables_nvls_from_the_cached_result").with_host(
            make_stale_fabric_env(),
            move |host| {
                init_plugin(host);
                // A second probe would find no stored result, and would pass.
                fs::remove_dir_all(find_shared_directory(host).unwrap()).unwrap();
                rustnet::sys::environment::set_variables(&[("MOCK_CUDA_FAIL", None)]);
                set_enable_variable(None);
                init_plugin(host);
                assert_eq!((get_nvls_enable().as_deref(), count_probes(host)), (Some("0"), 0));
                assert_logged_once(&["turned off"]);
            },
        ),
        TestCase::new("later_init_keeps_users_new_0").with_host(make_healthy_env(), move |host| {
            init_plugin(host);
            set_enable_variable(Some("0"));
            init_plugin(host);
            assert_eq!((get_nvls_enable().as_deref(), count_probes(host)), (Some("0"), 1));
        }),
    ]
}

pub fn list_multi_node_cases() -> Vec<TestCase> {
    let create_case = |name: &str,
                       minor_version,
                       env: Env,
                       expected_enable: Option<&'static str>,
                       expected_text: &'static str| {
        TestCase::new(name).with_host(env, move |host| {
            let path = host.scratch_dir().join("libnccl.so.2");
            compile_mock_nccl(&path, [2, minor_version, 5]);
            // SAFETY: the library has no initializers.
            let _nccl = unsafe { libloading::Library::new(path) }.unwrap();
            init_plugin(host);
            assert_eq!(get_nvls_enable().as_deref(), expected_enable);
            assert_logged_once(&[expected_text]);
        })
    };
    let make_job_env = |world_size| {
        make_stale_fabric_env().set("WORLD_SIZE", world_size).set("LOCAL_WORLD_SIZE", 4)
    };
    vec![
        create_case(
            "nccl_2_20_on_one_node_disables_nvls",
            20,
            make_job_env(4),
            Some("0"),
            "the job goes on",
        ),
        create_case(
            "nccl_2_20_on_two_nodes_keeps_nvls",
            20,
            make_job_env(8),
            None,
            "NCCL_MIN_NCHANNELS=16 on all",
        ),
        create_case(
            "nccl_2_20_with_min_nchannels_disables_nvls",
            20,
            make_job_env(8).set("NCCL_MIN_NCHANNELS", 16),
            Some("0"),
            "the job goes on",
        ),
        create_case(
            "nccl_2_20_with_unknown_launcher_warns_of_a_hang",
            20,
            make_stale_fabric_env(),
            Some("0"),
            "If the job spans nodes",
        ),
        create_case(
            "nccl_2_21_on_two_nodes_disables_nvls",
            21,
            make_job_env(8),
            Some("0"),
            "the job goes on",
        ),
    ]
}
