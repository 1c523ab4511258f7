#!/bin/sh
# Serves a model over two nodes of a Ray cluster that is already running, with no restart.
# First `pip install` the wheel on each node, in the environment that Ray runs in. Then, on the head:
#
#     vllm-on-ray.sh MODEL --tensor-parallel-size 8
#
# Exporting the settings for `vllm serve` is not enough. vLLM copies them into workers that have
# already started, which is too late for the wheel's hook, and by default keeps any value that a
# node has. A job's runtime environment is set before a worker starts, and overrides the node's.
set -eu
: "${1:?usage: vllm-on-ray.sh MODEL [OPTION OF vllm serve...]}"

# NCCL_NET replaces whichever network a node names.
export NCCL_NET_PLUGIN=librustnet.so NCCL_NET=rustnet
# vLLM never reads NCCL's asynchronous error, so a worker has to end for Ray to notice a dead peer.
export NCCL_RUSTNET_EXIT_AFTER_ERROR="${NCCL_RUSTNET_EXIT_AFTER_ERROR:-10}"
runtime_env=$(python3 -c '
import json, os
settings = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
print(json.dumps({"env_vars": settings}))')

exec ray job submit --runtime-env-json "$runtime_env" -- \
    vllm serve "$@" --distributed-executor-backend ray --pipeline-parallel-size 2
