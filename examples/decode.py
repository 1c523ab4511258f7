"""Decodes with a small transformer sharded over 2, 4, 8 or 16 ranks, checked against a replica.

torchrun --nproc-per-node gpu decode.py
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from transformer import (
    CONTEXT_LENGTH,
    Transformer,
    compute_digest,
    generate_batch,
    init_distributed,
)

PROMPT_LENGTH = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=16)
parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
options = parser.parse_args()
if not 0 < options.tokens <= CONTEXT_LENGTH - PROMPT_LENGTH:
    parser.error(
        f"--tokens must be from 1 to {CONTEXT_LENGTH - PROMPT_LENGTH}, got {options.tokens}"
    )

mesh = init_distributed(options.device)
reference_model = Transformer().to(options.device)
sharded_model = Transformer().to(options.device)
for block in sharded_model.blocks:
    column_plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    # Each row-parallel layer ends in an all-reduce.
    row_plan = {name: RowwiseParallel() for name in ("output", "down")}
    parallelize_module(block, mesh, column_plan | row_plan)

tokens = generate_batch(PROMPT_LENGTH, seed=0).to(options.device)
step_logits = []
with torch.no_grad():
    for _ in range(options.tokens):
        logits = sharded_model(tokens)
        torch.testing.assert_close(logits, reference_model(tokens), rtol=1e-3, atol=1e-3)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
        step_logits.append(logits)

new_tokens = tokens[0, PROMPT_LENGTH:].tolist()
print(f"rank {dist.get_rank()}: tokens {new_tokens}, digest {compute_digest(step_logits)}")
dist.destroy_process_group()
