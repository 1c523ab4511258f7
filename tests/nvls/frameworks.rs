//! The variables that disable the multicast memory that PyTorch and vLLM bind themselves.

use crate::*;

const APPLIED_MESSAGE: &str = "rustnet has set TORCH_SYMM_MEM_DISABLE_MULTICAST=1";
const REQUIRED_MESSAGE: &str = "on every node of the job, set TORCH_SYMM_MEM_DISABLE_MULTICAST=1";
/// NCCL's logger has a 1024-byte buffer, which also holds the host name and process id.
const MAX_MESSAGE_BYTES: usize = 920;

/// `expected_values` has the values of `NCCL_NVLS_ENABLE` and PyTorch's variable after init.
fn create_case(
    name: &str,
    env: Env,
    expected_values: [Option<&'static str>; 2],
    expected_text: &'static str,
) -> TestCase {
    TestCase::new(name).with_host(env, move |host| {
        init_plugin(host);
        let actual_values = [ENABLE_VARIABLE, TORCH_VARIABLE].map(|name| env::var(name).ok());
        assert_eq!(actual_values.each_ref().map(Option::as_deref), expected_values);
        assert_eq!(env::var_os(TORCH_MARKER_VARIABLE).is_some(), expected_text == APPLIED_MESSAGE);
        assert_eq!(env::var_os(FLASHINFER_VARIABLE), None);
        assert_logged_once(&[expected_text]);
        assert!(log::find_records("NVLS")[0].text.len() <= MAX_MESSAGE_BYTES);
    })
}

pub fn list_cases() -> Vec<TestCase> {
    let (disabled_value, enabled_value) = (Some("0"), Some("1"));
    let disable_nvls =
        |env: Env| env.set(ENABLE_VARIABLE, 0).set(REFUSED_VARIABLE, 1).set(TORCH_VARIABLE, 1);
    let add_inherited_overrides = |env| disable_nvls(env).set(TORCH_MARKER_VARIABLE, 1);
    vec![
        create_case(
            "torch_variable_is_set_when_nvls_is_disabled",
            make_stale_fabric_env(),
            [disabled_value, enabled_value],
            APPLIED_MESSAGE,
        ),
        create_case(
            "torch_variable_is_set_on_a_single_node_fabric",
            make_stale_fabric_env().set("MOCK_NVML_FABRIC", "3,0,170"),
            [disabled_value, enabled_value],
            APPLIED_MESSAGE,
        ),
        create_case(
            "torch_variable_is_set_without_nvml",
            make_stale_fabric_env().without_library("libnvidia-ml.so.1"),
            [disabled_value, enabled_value],
            APPLIED_MESSAGE,
        ),
        create_case(
            "torch_variable_is_unset_when_healthy",
            make_healthy_env(),
            [None, None],
            "NVLS works",
        ),
        create_case(
            "torch_variable_keeps_users_0",
            make_stale_fabric_env().set(TORCH_VARIABLE, 0),
            [disabled_value, disabled_value],
            REQUIRED_MESSAGE,
        ),
        create_case(
            "torch_variable_keeps_users_1_unmarked",
            make_stale_fabric_env().set(TORCH_VARIABLE, 1),
            [disabled_value, enabled_value],
            "set VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm",
        ),
        create_case(
            "torch_variable_is_unset_in_a_multi_node_domain",
            with_multi_node_domain(make_failing_env("cuMulticastBindMem=2")),
            [disabled_value, None],
            REQUIRED_MESSAGE,
        ),
        create_case(
            "torch_variable_is_unset_when_forced",
            make_stale_fabric_env().set(ENABLE_VARIABLE, 1),
            [enabled_value, None],
            REQUIRED_MESSAGE,
        ),
        create_case(
            "torch_variable_is_removed_with_inherited_0",
            add_inherited_overrides(make_healthy_env()),
            [None, None],
            "NVLS works",
        ),
        create_case(
            "torch_variable_stays_while_broken",
            add_inherited_overrides(make_stale_fabric_env()),
            [disabled_value, enabled_value],
            APPLIED_MESSAGE,
        ),
        create_case(
            "torch_variable_of_user_is_kept_when_inherited_0_is_removed",
            disable_nvls(make_healthy_env()),
            [None, enabled_value],
            "NVLS works",
        ),
    ]
}
