"""An all-reduce as vLLM makes it: through its own binding of NCCL, set up over a Gloo group, first
eagerly and then from a CUDA graph. It needs no model, so try it before a server.

export NCCL_NET_PLUGIN=librustnet.so NCCL_NET=rustnet NCCL_RUSTNET_EXIT_AFTER_ERROR=10
torchrun --nproc-per-node gpu vllm_all_reduce.py
"""

import os

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
stream = torch.cuda.Stream()  # A graph cannot be captured on the default stream.
torch.cuda.set_stream(stream)
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
nccl = PyNcclCommunicator(dist.group.WORLD, device)
assert not nccl.disabled, "vLLM has one rank, cannot load NCCL, or has VLLM_DISABLE_PYNCCL set"

send_buffer = torch.empty(1 << 18, device=device)
recv_buffer = torch.empty_like(send_buffer)


def fill_input(seed: int) -> torch.Tensor:
    """Fills `send_buffer` with integers small enough to add exactly, and returns Gloo's sum."""
    torch.manual_seed(seed * world_size + rank)
    input_values = torch.randint(1000, send_buffer.shape).float()
    send_buffer.copy_(input_values)
    dist.all_reduce(input_values)
    return input_values


def check_output(expected_sum: torch.Tensor, label: str) -> None:
    stream.synchronize()
    assert torch.equal(recv_buffer.cpu(), expected_sum), (
        f"rank {rank}: {label} differs from Gloo's sum"
    )
    print(f"rank {rank}: {label} is correct")


expected_sum = fill_input(0)
nccl.all_reduce(send_buffer, recv_buffer, stream=stream)
check_output(expected_sum, "the eager all-reduce")

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, stream=stream):
    nccl.all_reduce(send_buffer, recv_buffer, stream=stream)
for replay_index in 1, 2, 3:
    expected_sum = fill_input(replay_index)
    graph.replay()
    check_output(expected_sum, f"replay {replay_index}")

graph.reset()  # A communicator cannot be destroyed before the graphs that use it.
dist.barrier()
nccl.destroy()
dist.destroy_process_group()
