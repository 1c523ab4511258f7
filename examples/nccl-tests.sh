#!/bin/sh
# Runs each collective of nccl-tests, and fails if any fails or gives a wrong value.
#
#     nccl-tests.sh ~/nccl-tests/build mpirun -H node1:8,node2:8 -x NCCL_NET_PLUGIN -x NCCL_NET
#     nccl-tests.sh ~/nccl-tests/build srun --mpi=pmix -N 2 --ntasks-per-node 8 --gpus-per-node 8
set -eu
if [ $# -lt 2 ] || [ ! -x "$1/all_reduce_perf" ]; then
    echo "usage: $0 DIR LAUNCHER...    where DIR has nccl-tests, built with MPI=1" >&2
    exit 2
fi
build_dir=$(realpath "$1")
shift

export NCCL_NET_PLUGIN=librustnet.so NCCL_NET=rustnet
failed_programs=
for program in "$build_dir"/*_perf; do
    "$@" "$program" --minbytes 8 --maxbytes 256M --stepfactor 4 --check 1 ||
        failed_programs="$failed_programs ${program##*/}"
done
if [ -n "$failed_programs" ]; then
    echo "Failed:$failed_programs" >&2
    exit 1
fi
