//! The variables that disable multicast in PyTorch and vLLM, which bind it without NCCL.
//!
//! PyTorch calls `getenv` at each rendezvous, so the plugin can set its variable. vLLM reads
//! FlashInfer's from Python's start-up copy of the environment, so only a launcher can set that.

use std::env;
use std::ffi::OsString;

use itertools::Itertools;

use crate::sys::{environment, nvml};

const TORCH_VARIABLE: &str = "TORCH_SYMM_MEM_DISABLE_MULTICAST";
/// Set with rustnet's value of [`TORCH_VARIABLE`], so that a child can distinguish it from a
/// user's.
pub const TORCH_MARKER_VARIABLE: &str = "NCCL_RUSTNET_SYMM_MEM_REFUSED";
const FLASHINFER_VARIABLE: &str = "VLLM_FLASHINFER_ALLREDUCE_BACKEND";
/// This backend binds no multicast memory, but vLLM raises an error if its group spans nodes.
const UNICAST_BACKEND: &str = "trtllm";

/// The variables that rustnet sets on a node where multicast is broken.
pub struct FrameworkOverrides {
    sets_torch: bool,
    sets_flashinfer: bool,
}

impl FrameworkOverrides {
    /// Sets no variable.
    pub fn new_empty() -> Self {
        Self { sets_torch: false, sets_flashinfer: false }
    }

    /// Sets PyTorch's variable, unless the user has set it or nodes could disagree on it.
    pub fn for_running_job() -> Self {
        let is_available =
            is_torch_variable_set_by_rustnet() || get_variable(TORCH_VARIABLE).is_none();
        Self { sets_torch: is_available && !is_in_multi_node_domain(), sets_flashinfer: false }
    }

    /// Also selects FlashInfer's unicast backend, unless the user has selected a backend.
    pub fn for_single_node_launch() -> Self {
        let sets_flashinfer = get_variable(FLASHINFER_VARIABLE).is_none();
        Self { sets_flashinfer, ..Self::for_running_job() }
    }

    /// Returns the name and value of each variable to set.
    pub fn list_variables(&self) -> Vec<(&'static str, &'static str)> {
        let torch_setting =
            self.sets_torch.then_some([(TORCH_MARKER_VARIABLE, "1"), (TORCH_VARIABLE, "1")]);
        let flashinfer_setting =
            self.sets_flashinfer.then_some((FLASHINFER_VARIABLE, UNICAST_BACKEND));
        torch_setting.into_iter().flatten().chain(flashinfer_setting).collect()
    }

    /// Sets the variables in this process.
    pub fn apply_to_environment(&self) {
        let changes = self.list_variables().into_iter().map(|(name, value)| (name, Some(value)));
        environment::set_variables(&changes.collect_vec());
    }

    /// Returns a sentence that lists the variables that rustnet sets, and those the user must set.
    pub fn describe_settings(&self) -> String {
        let (mut applied_settings, mut required_settings) = (Vec::new(), Vec::new());
        let torch_setting = format!("{TORCH_VARIABLE}=1");
        if self.sets_torch {
            applied_settings.push(torch_setting);
        } else if !has_value(TORCH_VARIABLE, "1") {
            required_settings.push(torch_setting);
        }
        let flashinfer_setting = format!("{FLASHINFER_VARIABLE}={UNICAST_BACKEND}");
        if self.sets_flashinfer {
            applied_settings.push(flashinfer_setting);
        } else if !has_value(FLASHINFER_VARIABLE, UNICAST_BACKEND) {
            required_settings.push(format!(
                "{flashinfer_setting} (if a tensor-parallel group spans nodes, use instead \
                 VLLM_ALLREDUCE_USE_FLASHINFER=0 and -cc.pass_config.fuse_allreduce_rms=false)"
            ));
        }
        let mut description = String::from("PyTorch and vLLM also bind multicast memory");
        if !applied_settings.is_empty() {
            description += &format!("; rustnet has set {}", applied_settings.join(" and "));
        }
        if !required_settings.is_empty() {
            description +=
                &format!("; on every node of the job, set {}", required_settings.join(" and "));
        }
        if applied_settings.is_empty() && required_settings.is_empty() {
            description += ", which their variables already disable";
        }
        description + "."
    }
}

/// Unsets PyTorch's variable if this process inherited it from rustnet. Call it only on a node
/// where multicast works.
pub fn restore_torch_multicast() {
    if is_torch_variable_set_by_rustnet() {
        environment::set_variables(&[(TORCH_VARIABLE, None), (TORCH_MARKER_VARIABLE, None)]);
    }
}

fn is_torch_variable_set_by_rustnet() -> bool {
    has_value(TORCH_VARIABLE, "1") && has_value(TORCH_MARKER_VARIABLE, "1")
}

/// In a multi-node NVLink domain, a symmetric-memory group can span nodes, which must agree on
/// [`TORCH_VARIABLE`]. NCCL makes the same NVML call in every communicator's init, so the call
/// needs no child process.
fn is_in_multi_node_domain() -> bool {
    let gpus = nvml::NvmlDevice::list_devices().unwrap_or_default();
    gpus.into_iter().any(|gpu| gpu.is_in_multi_node_domain().unwrap_or(false))
}

fn has_value(name: &str, expected_value: &str) -> bool {
    get_variable(name).is_some_and(|value| value == expected_value)
}

fn get_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
