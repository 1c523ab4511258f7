//! This process's rank, from the variables of torchrun, mpirun or srun.

use std::env;

use anyhow::{Context, Result, ensure};
use rustnet::launcher::{RankLayout, read_local_size, read_rank_layout};

const DEFAULT_ROOT_PORT: usize = 29611;

/// This process's position in the job.
pub struct RankInfo {
    pub rank: usize,
    pub rank_count: usize,
    /// The rank within the node, which selects the GPU.
    pub local_rank: usize,
    /// Where rank 0 listens, as `HOST:PORT`.
    pub root_address: String,
}

impl RankInfo {
    /// `root_option` is the value of `--root`, which takes precedence over the environment.
    pub fn from_environment(root_option: Option<&str>) -> Result<Self> {
        let layout = read_rank_layout().filter(|layout| layout.world_size > 1);
        let RankLayout { rank, world_size: rank_count, local_rank } = layout.context(
            "there are no other ranks. Start one process for each GPU with torchrun --no-python, \
             mpirun or srun, or give --ranks-on-one-gpu",
        )?;
        ensure!(rank < rank_count, "the launcher says that this is rank {rank} of {rank_count}");
        let root_address = root_option
            .map(String::from)
            .or_else(|| env::var("NCCL_COMM_ID").ok())
            .or_else(|| infer_root_address(rank_count))
            .context("this launcher does not say where rank 0 is. Give --root HOST:PORT")?;
        Ok(Self { rank, rank_count, local_rank, root_address })
    }
}

fn infer_root_address(rank_count: usize) -> Option<String> {
    let host_name = if read_local_size() == Some(rank_count) {
        "127.0.0.1".into()
    } else if let Ok(host_name) = env::var("MASTER_ADDR") {
        host_name
    } else {
        parse_first_host(&env::var("SLURM_STEP_NODELIST").ok()?)
    };
    let port = match env::var("MASTER_PORT").unwrap_or_default().parse::<usize>() {
        // torchrun itself listens on MASTER_PORT.
        Ok(master_port) => master_port + 1,
        Err(_) => DEFAULT_ROOT_PORT,
    };
    Some(if host_name.contains(':') {
        format!("[{host_name}]:{port}")
    } else {
        format!("{host_name}:{port}")
    })
}

/// Returns `gpu07-ib` for Slurm's node list `gpu[07-09,12]-ib,other`.
fn parse_first_host(node_list: &str) -> String {
    // Replaces each bracketed set with its first index.
    let segments = node_list.split('[').map(|segment| match segment.split_once(']') {
        Some((indices, suffix)) => indices.split([',', '-']).take(1).chain([suffix]).collect(),
        None => segment.to_owned(),
    });
    String::from_iter(segments).split(',').take(1).collect()
}

#[test]
fn slurm_node_list_yields_its_first_host() {
    let node_lists = ["a", "a-1,b[2-3]", "gpu[07-09,12]-ib,other", "r[1,3]n[4-5]"];
    assert_eq!(node_lists.map(parse_first_host), ["a", "a-1", "gpu07-ib", "r1n4"]);
}
