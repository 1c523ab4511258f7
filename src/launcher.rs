//! The environment variables through which job launchers describe a process's rank and its job.

use std::env;

/// The names of one launcher's variables. `None` marks a value that the launcher does not export.
pub struct LauncherVariables {
    /// The process's rank in the job.
    pub rank: &'static str,
    /// The number of ranks in the job.
    pub world_size: Option<&'static str>,
    /// The process's rank on its node.
    pub local_rank: Option<&'static str>,
    /// The number of ranks on the process's node.
    pub local_size: Option<&'static str>,
}

/// torchrun, Open MPI, PMIx, MPICH and Slurm. The innermost launcher is first: torchrun may run
/// under mpirun, and either under srun.
pub const LAUNCHERS: [LauncherVariables; 5] = [
    LauncherVariables {
        rank: "RANK",
        world_size: Some("WORLD_SIZE"),
        local_rank: Some("LOCAL_RANK"),
        local_size: Some("LOCAL_WORLD_SIZE"),
    },
    LauncherVariables {
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: Some("OMPI_COMM_WORLD_SIZE"),
        local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    },
    LauncherVariables { rank: "PMIX_RANK", world_size: None, local_rank: None, local_size: None },
    LauncherVariables {
        rank: "PMI_RANK",
        world_size: Some("PMI_SIZE"),
        local_rank: Some("MPI_LOCALRANKID"),
        local_size: Some("MPI_LOCALNRANKS"),
    },
    LauncherVariables {
        rank: "SLURM_PROCID",
        world_size: Some("SLURM_NTASKS"),
        local_rank: Some("SLURM_LOCALID"),
        local_size: None,
    },
];

/// The variables that hold Slurm's node count: that of the step, then two for the allocation.
pub const SLURM_NODE_COUNT_VARIABLES: [&str; 3] =
    ["SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES"];

/// A process's position in its job, with all values from the same launcher.
#[derive(Clone, Copy, Debug)]
pub struct RankLayout {
    /// The process's rank in the job.
    pub rank: usize,
    /// The number of ranks in the job.
    pub world_size: usize,
    /// The process's rank on its node.
    pub local_rank: usize,
}

fn read_integer<T: std::str::FromStr>(variable_name: &str) -> Option<T> {
    env::var(variable_name).ok()?.trim().parse().ok()
}

/// Returns this process's rank, from the innermost launcher that exports one.
pub fn read_rank() -> Option<u32> {
    LAUNCHERS.iter().find_map(|launcher| read_integer(launcher.rank))
}

/// Returns the layout from the innermost launcher that exports all of its values.
pub fn read_rank_layout() -> Option<RankLayout> {
    LAUNCHERS.iter().find_map(|launcher| {
        Some(RankLayout {
            rank: read_integer(launcher.rank)?,
            world_size: read_integer(launcher.world_size?)?,
            local_rank: read_integer(launcher.local_rank?)?,
        })
    })
}

/// Returns the number of ranks on this node, from the innermost launcher that exports it.
pub fn read_local_size() -> Option<usize> {
    LAUNCHERS.iter().find_map(|launcher| read_integer(launcher.local_size?))
}

/// Returns the names `(world_size, local_size)` of each launcher that exports both.
pub fn list_size_variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    LAUNCHERS.iter().filter_map(|launcher| launcher.world_size.zip(launcher.local_size))
}
