"""Generates text with a vLLM engine whose two ranks share each layer.

On each of two nodes:

export NCCL_NET_PLUGIN=librustnet.so NCCL_NET=rustnet NCCL_RUSTNET_EXIT_AFTER_ERROR=10
torchrun --nnodes 2 --node-rank N --master-addr HOST vllm_engine.py
"""

import argparse
import os

from vllm import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="openai-community/gpt2")
options = parser.parse_args()

engine = LLM(
    options.model,
    tensor_parallel_size=int(os.environ["WORLD_SIZE"]),
    distributed_executor_backend="external_launcher",
    disable_custom_all_reduce=True,  # vLLM's custom kernel bypasses NCCL.
    seed=0,  # Each rank samples independently, so all need the same seed.
)
prompts = ["The capital of France is", "One, two, three,"]
for request_output in engine.generate(prompts, SamplingParams(temperature=0, max_tokens=16)):
    print(f"rank {os.environ['RANK']}: {request_output.prompt + request_output.outputs[0].text!r}")
