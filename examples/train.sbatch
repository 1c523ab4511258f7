#!/bin/bash
# Trains on two nodes. Submit it from this directory, in an environment that has PyTorch and rustnet
# and that the nodes share:
#
#     sbatch train.sbatch
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=10
set -euo pipefail

# Ranks would inherit the login node's limit on locked memory, which is often too low for RDMA.
# `rustnet run` makes a rank that cannot load the plugin fail, rather than continue without it.
run_on_each_node() {
    srun --propagate=NONE --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_ON_NODE" rustnet run -- "$@"
}

run_on_each_node rustnet doctor
run_on_each_node torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$(hostname):29500" \
    train.py fsdp
