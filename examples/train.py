"""Trains a small transformer to count, under DDP or FSDP.

torchrun --nproc-per-node gpu train.py fsdp
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

from transformer import (
    CONTEXT_LENGTH,
    Transformer,
    compute_digest,
    generate_batch,
    init_distributed,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parallelism", choices=["ddp", "fsdp"])
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
options = parser.parse_args()
if options.steps < 2:
    parser.error(
        f"--steps must be at least 2 to check that the loss decreases, got {options.steps}"
    )

mesh = init_distributed(options.device)
rank, world_size = dist.get_rank(), dist.get_world_size()
model = Transformer().to(options.device)
if options.parallelism == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

losses = []
for step in range(options.steps):
    batch = generate_batch(CONTEXT_LENGTH + 1, seed=step * world_size + rank).to(options.device)
    logits = model(batch[:, :-1])
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

assert losses[-1] < losses[0], f"the loss did not decrease: {losses}"
weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
digest = compute_digest(weights.values())
print(f"rank {rank}: loss {losses[0]:.3f} to {losses[-1]:.3f}, digest {digest}")
dist.destroy_process_group()
