"""Each collective, with the exact result that it must give.

Data is made and compared on the CPU, and the GPU is idle whenever it is copied. So NCCL's
are the only kernels, and none of the stalls that have cases of their own happens by accident.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor

UNWRITTEN_WORD = -1
seed_iterator = count()


def send_recv(source: Tensor, target: Tensor) -> None:
    rank, rank_count = dist.get_rank(), dist.get_world_size()
    send_op = dist.P2POp(dist.isend, source, (rank + 1) % rank_count)
    receive_op = dist.P2POp(dist.irecv, target, (rank - 1) % rank_count)
    for work_handle in dist.batch_isend_irecv([send_op, receive_op]):
        work_handle.wait()


def shift_by_all_to_all(source: Tensor, target: Tensor) -> None:
    """The same traffic as `send_recv`, from one call that a graph can capture."""
    rank, rank_count = dist.get_rank(), dist.get_world_size()

    def make_split_sizes(peer: int) -> list[int]:
        return [len(source) if rank == peer % rank_count else 0 for rank in range(rank_count)]

    dist.all_to_all_single(target, source, make_split_sizes(rank - 1), make_split_sizes(rank + 1))


@dataclass(frozen=True)
class Operation:
    name: str
    launch: Callable[[Tensor, Tensor], object]
    # This rank's result, from a row of input for each rank.
    compute_result: Callable[[Tensor, int], Tensor]
    has_chunk_per_rank: bool = False
    is_in_place: bool = False


ALL_REDUCE = Operation(
    "all_reduce",
    lambda _, target: dist.all_reduce(target),
    lambda inputs, _: inputs.sum(0),
    is_in_place=True,
)
BROADCAST = Operation(
    "broadcast",
    lambda _, target: dist.broadcast(target, src=1),
    lambda inputs, _: inputs[1],
    is_in_place=True,
)
ALL_GATHER = Operation(
    "all_gather",
    lambda source, target: dist.all_gather_into_tensor(target, source),
    lambda inputs, _: inputs.flatten(),
)
REDUCE_SCATTER = Operation(
    "reduce_scatter",
    lambda source, target: dist.reduce_scatter_tensor(target, source),
    lambda inputs, rank: inputs.sum(0).chunk(len(inputs))[rank],
    has_chunk_per_rank=True,
)
ALL_TO_ALL = Operation(
    "all_to_all",
    lambda source, target: dist.all_to_all_single(target, source),
    lambda inputs, rank: inputs.chunk(len(inputs), dim=1)[rank].flatten(),
    has_chunk_per_rank=True,
)
SEND_RECV = Operation("send_recv", send_recv, lambda inputs, rank: inputs[rank - 1])
SHIFT = Operation("shift", shift_by_all_to_all, SEND_RECV.compute_result)

# Sends come first, so that their buffers lie within one page of an expandable segment. NCCL 2.28
# registers no buffer that crosses pages, and cannot send from a registered buffer to another kind.
COLLECTIVES = [ALL_TO_ALL, ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER]
OPERATIONS = [SEND_RECV, *COLLECTIVES]


def allocate_gpu_words(word_count: int) -> Tensor:
    return torch.empty(word_count, dtype=torch.int32, device="cuda")


class OperationRunner:
    """One operation on one pair of buffers, which can be run again with new data."""

    def __init__(
        self,
        operation: Operation,
        word_count: int,
        allocate_words: Callable[[int], Tensor] = allocate_gpu_words,
    ) -> None:
        self.operation = operation
        self.rank, self.rank_count = dist.get_rank(), dist.get_world_size()
        source_word_count = (
            word_count * self.rank_count if operation.has_chunk_per_rank else word_count
        )
        self.source = allocate_words(source_word_count)
        # The word past the result must stay as it was.
        self.guarded_buffer = allocate_words(word_count * self.rank_count + 1)
        self.fill_buffers()
        self.target = self.guarded_buffer[: len(self.expected_output) - 1]

    def fill_buffers(self) -> None:
        """Every rank draws the same numbers, so each knows what the others hold."""
        generator = torch.Generator().manual_seed(next(seed_iterator))
        shape = self.rank_count, len(self.source)
        inputs = torch.randint(1 << 28, shape, generator=generator, dtype=torch.int32)
        expected_words = self.operation.compute_result(inputs, self.rank).to(torch.int32)
        initial_words = torch.full((len(expected_words) + 1,), UNWRITTEN_WORD, dtype=torch.int32)
        self.expected_output = torch.cat([expected_words, initial_words[-1:]])
        if self.operation.is_in_place:
            initial_words[:-1] = inputs[self.rank]
        self.source.copy_(inputs[self.rank])
        self.guarded_buffer[: len(initial_words)].copy_(initial_words)

    def launch_operation(self) -> None:
        self.operation.launch(self.source, self.target)

    def check_output(self) -> None:
        torch.cuda.current_stream().synchronize()
        actual_words = self.guarded_buffer[: len(self.expected_output)].cpu()
        if len(mismatches := (actual_words != self.expected_output).nonzero().flatten()):
            first_index, last_index = int(mismatches[0]), int(mismatches[-1])
            raise AssertionError(
                f"{self.operation.name}: {len(mismatches)} of {len(self.target)} words differ, "
                f"from {first_index} to {last_index}; "
                f"the first is {actual_words[first_index]}, not {self.expected_output[first_index]}"
            )

    def run_operation(self) -> None:
        print(f"{self.operation.name} of {len(self.source)} words")
        self.launch_operation()
        self.check_output()
