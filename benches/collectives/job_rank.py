"""One rank of job.py: the examples' transformer in bf16, under FSDP and under tensor parallelism.

Prints `ready`, and then answers each input line, which names a workload, with the seconds of one
step and a digest of the results.
"""

import argparse
import itertools
import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import transformer

STEPS_PER_SAMPLE = 4
PROMPT_LENGTH = 64
# Keeps the distribution of the weights that of the file.
LEARNING_RATE = 1e-5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--weights", type=Path, required=True)
parser.add_argument("--hidden-size", type=int, required=True)
parser.add_argument("--device", required=True)
options = parser.parse_args()
# NCCL logs to stdout.
reply_stream = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)


def create_model() -> transformer.Transformer:
    """Returns a model whose matrices repeat the trained weights of --weights."""
    with torch.device(options.device):
        model = transformer.Transformer()
    file_bytes = bytearray(options.weights.read_bytes())
    file_values = torch.frombuffer(file_bytes, dtype=torch.bfloat16).to(options.device).float()
    offset = 0
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            indices = torch.arange(offset, offset + layer.weight.numel(), device=options.device)
            offset += len(indices)
            weight_values = file_values[indices % len(file_values)].view_as(layer.weight)
            # A power of two changes neither the mantissas nor the entropy of the exponents.
            scale_factor = 2.0 ** round(
                math.log2((layer.weight.std() / weight_values.std()).item())
            )
            layer.weight.data.copy_(weight_values * scale_factor)
    return model


transformer.HIDDEN_SIZE, transformer.HEAD_SIZE = options.hidden_size, 64
mesh = transformer.init_distributed(options.device)
training_model = create_model()
for module in *training_model.blocks, training_model:
    fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
optimizer = torch.optim.AdamW(training_model.parameters(), lr=LEARNING_RATE)
decoding_model = create_model().bfloat16()
for block in decoding_model.blocks:
    column_plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    row_plan = {name: RowwiseParallel() for name in ("output", "down")}
    parallelize_module(block, mesh, column_plan | row_plan)
seed_iterator = itertools.count(dist.get_rank(), dist.get_world_size())


def run_training_steps() -> Tensor:
    for seed in itertools.islice(seed_iterator, STEPS_PER_SAMPLE):
        batch = transformer.generate_batch(transformer.CONTEXT_LENGTH + 1, seed).to(options.device)
        logits = training_model(batch[:, :-1]).float()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return logits


def run_decode_steps() -> Tensor:
    tokens = transformer.generate_batch(PROMPT_LENGTH, seed=0).to(options.device)
    with torch.no_grad():
        for _ in range(STEPS_PER_SAMPLE):
            logits = decoding_model(tokens)
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    return logits.float()


def run_minimal_all_reduces() -> Tensor:
    input_tensor = torch.ones(1, device=options.device)
    for _ in range(STEPS_PER_SAMPLE):
        dist.all_reduce(input_tensor)
    return input_tensor


def synchronize_device() -> None:
    if options.device == "cuda":
        torch.cuda.synchronize()


WORKLOADS = {
    "fsdp": run_training_steps,
    "decode": run_decode_steps,
    "all_reduce": run_minimal_all_reduces,
}
print("ready", file=reply_stream)
for line in sys.stdin:
    run_minimal_all_reduces()  # A barrier.
    synchronize_device()
    start_time = time.perf_counter()
    output = WORKLOADS[line.strip()]()
    synchronize_device()
    step_seconds = (time.perf_counter() - start_time) / STEPS_PER_SAMPLE
    assert output.isfinite().all(), f"the output of {line.strip()} is not finite"
    print(step_seconds, transformer.compute_digest([output]), file=reply_stream)
