//! Infers from launcher variables and a command line whether a job spans nodes.

use std::env;
use std::ffi::OsString;

use super::read_integer;
use crate::launcher::{SLURM_NODE_COUNT_VARIABLES, list_size_variables};

/// A value other than 1 suggests several nodes, though 1 proves nothing. They are torchrun's
/// default for `--nnodes`, and the sizes of a heterogeneous Slurm job, a Kubernetes LeaderWorkerSet
/// group and vLLM's offline data parallelism.
const GROUP_SIZE_VARIABLES: [&str; 4] =
    ["PET_NNODES", "SLURM_HET_SIZE", "LWS_GROUP_SIZE", "VLLM_DP_SIZE"];
/// Programs that can start processes on nodes that no variable here counts.
const REMOTE_LAUNCHERS: [&str; 9] =
    ["ray", "ssh", "pdsh", "sbatch", "salloc", "mpirun", "mpiexec", "deepspeed", "kubectl"];

/// An option that can make a job span nodes, unless it has one of `single_node_values`.
struct NodeOption {
    name: &'static str,
    single_node_values: &'static [&'static str],
}

const NNODES_OPTION: NodeOption =
    NodeOption { name: "--nnodes", single_node_values: &["1", "1:1"] };
/// From vLLM 0.36's `engine/arg_utils.py` and `entrypoints/common/cli_args.py`.
const VLLM_OPTIONS: [NodeOption; 7] = [
    NodeOption { name: "-n", single_node_values: &["1"] },
    NodeOption { name: "-r", single_node_values: &["0"] },
    NodeOption { name: "--node-rank", single_node_values: &["0"] },
    NodeOption { name: "--distributed-executor-backend", single_node_values: &["mp", "uni"] },
    NodeOption { name: "--headless", single_node_values: &[] },
    NodeOption { name: "--enable-elastic-ep", single_node_values: &[] },
    // The file can hold any other option.
    NodeOption { name: "--config", single_node_values: &[] },
];

/// Whether this rank's job spans nodes. `None` if no launcher variable gives the answer.
pub fn spans_nodes() -> Option<bool> {
    let exceeds_node = |(world_size_variable, local_size_variable)| {
        Some(read_integer(world_size_variable)? > read_integer(local_size_variable)?)
    };
    list_size_variables()
        .find_map(exceeds_node)
        .or_else(|| Some(read_integer(SLURM_NODE_COUNT_VARIABLES[0])? > 1))
}

/// Whether a variable or `command` shows that the job has one node, and none suggests more.
pub fn is_known_single_node(command: &[OsString]) -> bool {
    let arguments: Vec<_> = command.iter().map(|argument| argument.to_string_lossy()).collect();
    let arguments: Vec<&str> = arguments.iter().map(AsRef::as_ref).collect();
    // Splitting finds an option's value after `=`, and the options inside `sh -c`.
    let is_separator = |character: char| character.is_whitespace() || "=\"';".contains(character);
    let words = arguments.iter().flat_map(|argument| argument.split(is_separator));
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    (is_local_by_default(&arguments) || has_single_node_variables())
        && !has_multi_node_variables()
        && !has_multi_node_arguments(&words)
}

/// `vllm serve` and torchrun use other nodes only if an option or a variable requests it.
fn is_local_by_default(arguments: &[&str]) -> bool {
    let Some((program, arguments)) = arguments.split_first() else { return false };
    match (get_file_name(program), arguments) {
        ("vllm", ["serve", ..]) | ("torchrun", _) => true,
        (program, ["-m", module, ..]) if program.starts_with("python") => {
            ["torch.distributed.run", "vllm.entrypoints.openai.api_server"].contains(module)
        }
        _ => false,
    }
}

fn has_single_node_variables() -> bool {
    spans_nodes() == Some(false)
        || SLURM_NODE_COUNT_VARIABLES.iter().any(|name| read_integer(name) == Some(1))
}

fn has_multi_node_variables() -> bool {
    let is_count_not_one =
        |name: &str| env::var_os(name).is_some_and(|node_count| node_count != "1");
    list_size_variables().any(|(world_size_variable, local_size_variable)| {
        is_count_not_one(world_size_variable)
            && read_integer(world_size_variable) != read_integer(local_size_variable)
    }) || SLURM_NODE_COUNT_VARIABLES.into_iter().chain(GROUP_SIZE_VARIABLES).any(is_count_not_one)
        || env::var_os("RAY_ADDRESS").is_some()
}

fn has_multi_node_arguments(words: &[&str]) -> bool {
    let runs_vllm = words.iter().any(|word| get_file_name(word).starts_with("vllm"));
    words.iter().enumerate().any(|(index, word)| {
        // Both parsers accept underscores for hyphens.
        let (option, value) = (word.replace('_', "-"), words.get(index + 1).copied());
        let is_multi_node = |node_option: &NodeOption| node_option.is_multi_node(&option, value);
        REMOTE_LAUNCHERS.contains(&get_file_name(word))
            || is_multi_node(&NNODES_OPTION)
            || runs_vllm
                && (VLLM_OPTIONS.iter().any(is_multi_node) || is_replica_placement_option(&option))
    })
}

/// vLLM's data-parallel replicas are all local unless an option besides their count is given.
fn is_replica_placement_option(option: &str) -> bool {
    (option.starts_with("--data-p") || option.starts_with("-dp"))
        && !["--data-parallel-size", "-dp"].contains(&option)
}

impl NodeOption {
    fn is_multi_node(&self, option: &str, next_word: Option<&str>) -> bool {
        // argparse accepts any prefix of a long option, and a value attached to a short one.
        let value = if self.name.starts_with("--") {
            (option.len() > 2 && self.name.starts_with(option)).then_some(next_word)
        } else {
            let attached_value = option.strip_prefix(self.name);
            attached_value.map(|attached_value| {
                if attached_value.is_empty() { next_word } else { Some(attached_value) }
            })
        };
        value.is_some_and(|value| {
            !value.is_some_and(|value| self.single_node_values.contains(&value))
        })
    }
}

fn get_file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
