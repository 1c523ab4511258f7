"""One rank of a PyTorch job. usage: steps.py STORE RANK RANKS SECONDS STEP..."""

import faulthandler
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import torch
import torch.distributed as dist

from cases import LARGE_WORD_COUNT
from log_checks import STEP_MARKER
from operations import (
    ALL_REDUCE,
    ALL_TO_ALL,
    COLLECTIVES,
    OPERATIONS,
    SEND_RECV,
    SHIFT,
    OperationRunner,
    allocate_gpu_words,
)
from training import Rail, Training, flap_rail, kill_during_step, reset_sockets_repeatedly, warm_up

WORD_COUNTS = [1, 1001, 1 << 14, LARGE_WORD_COUNT]
STALL_SECONDS = 8
# The copy process has this long to start.
COPY_PROCESS_START_SECONDS = 15


def has_expandable_segments() -> bool:
    return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def capture_graph(runners: list[OperationRunner]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for runner in runners:
            runner.launch_operation()
    return graph


def replay_graph(graph: torch.cuda.CUDAGraph, runners: list[OperationRunner]) -> None:
    for runner in runners:
        runner.fill_buffers()
    graph.replay()
    for runner in runners:
        runner.check_output()


class Rank:
    """A case names its steps, and step NAME is the method `run_NAME`."""

    def __init__(self, store_path: str, rank: int, rank_count: int) -> None:
        self.rank, self.rank_count = rank, rank_count
        self.store = dist.FileStore(store_path, rank_count)
        self.key_counter = count()
        self.is_outage_scheduled = False
        self.device = torch.device("cuda", 0)
        torch.cuda.set_device(self.device)
        self._init_process_group()

    def _init_process_group(self) -> None:
        store = dist.PrefixStore(f"group{next(self.key_counter)}", self.store)
        dist.init_process_group(
            "nccl", store=store, rank=self.rank, world_size=self.rank_count, device_id=self.device
        )

    def _wait_at_barrier(self) -> None:
        """A barrier that does not use NCCL."""
        key = f"barrier{next(self.key_counter)}"
        self.store.set(f"{key}/{self.rank}", "here")
        self.store.wait([f"{key}/{rank}" for rank in range(self.rank_count)])

    def run_all_reduce(self) -> None:
        OperationRunner(ALL_REDUCE, LARGE_WORD_COUNT).run_operation()

    def run_exchange(self) -> None:
        for operation in ALL_TO_ALL, SEND_RECV:
            OperationRunner(operation, LARGE_WORD_COUNT).run_operation()

    def run_exchange_or_refuse(self) -> None:
        """An error will do, but neither wrong data nor a hang."""
        try:
            self.run_exchange()
        except RuntimeError as error:
            assert "NCCL Error" in str(error)
            print(f"refused: {error}")
            self._wait_at_barrier()
            os._exit(0)

    def run_collectives(self) -> None:
        for word_count in WORD_COUNTS:
            for operation in OPERATIONS:
                OperationRunner(operation, word_count).run_operation()
        OperationRunner(ALL_REDUCE, 1 << 21).run_operation()
        print(f"expandable segments: {has_expandable_segments()}")

    def run_graph(self) -> None:
        runners = [OperationRunner(operation, LARGE_WORD_COUNT) for operation in COLLECTIVES]
        graph = capture_graph(runners)
        for _ in range(2):
            replay_graph(graph, runners)
        graph.reset()  # A communicator cannot be destroyed before the graphs that use it.

    def run_registered(self) -> None:
        backend = dist.distributed_c10d._get_default_group()._get_backend(self.device)
        # PyTorch offers NCCL's allocator only on GPUs with multicast, and not in expandable
        # segments. A pool of ordinary memory can be registered all the same.
        has_allocator = backend.supports_tensor_alloc(self.device) and not has_expandable_segments()
        pool = torch.cuda.MemPool(backend.mem_allocator if has_allocator else None)
        with torch.cuda.use_mem_pool(pool):
            runners = [OperationRunner(operation, LARGE_WORD_COUNT) for operation in OPERATIONS]
        backend.register_mem_pool(pool)
        for runner in runners:
            runner.run_operation()
        backend.deregister_mem_pool(pool)
        del runner, runners  # Before their pool.

    def run_recreate(self) -> None:
        dist.destroy_process_group()
        self._init_process_group()
        self.run_all_reduce()

    def run_abort(self) -> None:
        buffer = allocate_gpu_words(1 << 22)
        dist.all_reduce(buffer)  # Connects, so that the launches below cannot block.
        torch.cuda.current_stream().synchronize()
        work_handles = [dist.all_reduce(buffer, async_op=True) for _ in range(100)]
        while not work_handles[0].is_completed():
            time.sleep(0.001)
        self._wait_at_barrier()
        assert not work_handles[-1].is_completed(), "the traffic ended before the abort"
        self._wait_at_barrier()
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
        self._init_process_group()
        self.run_all_reduce()

    def _capture_graph_and_unmap(
        self,
    ) -> tuple[Callable[[], None], torch.cuda.CUDAGraph, OperationRunner]:
        """Capturing makes NCCL register the buffers, and it never registers them again."""
        from virtual_memory import VirtualMemory  # Nothing else needs cuda-bindings.

        memory = VirtualMemory()
        runner = OperationRunner(SHIFT, LARGE_WORD_COUNT, memory.allocate_tensor)
        graph = capture_graph([runner])
        replay_graph(graph, [runner])
        self._wait_at_barrier()
        memory.unmap_memory()
        return memory.map_memory, graph, runner

    def run_remap(self) -> None:
        remap_memory, graph, runner = self._capture_graph_and_unmap()
        remap_memory()
        replay_graph(graph, [runner])
        graph.reset()

    def run_unmap(self) -> None:
        """The refusal shows only in the log, since PyTorch does not watch a graph for errors."""
        _, graph, _ = self._capture_graph_and_unmap()
        graph.replay()
        time.sleep(2)
        os._exit(0)

    def run_train_through_outages(self) -> None:
        self._train_through_faults(flap_rail)

    def run_train_through_resets(self) -> None:
        self._train_through_faults(reset_sockets_repeatedly)

    def _train_through_faults(self, inject_faults: Callable[[Training], None]) -> None:
        """Trains while rank 0 calls `inject_faults`, and again for as many steps without."""
        warm_up()
        faulted_run = Training().run_steps(1)
        injector = (
            ThreadPoolExecutor().submit(inject_faults, faulted_run) if self.rank == 0 else None
        )
        while True:
            start_time, key = time.monotonic(), f"last{faulted_run.step_count}"
            faulted_run.run_step()
            if injector:
                # Sleeping keeps the undisturbed run, which makes as many steps, short.
                time.sleep(min(time.monotonic() - start_time, 0.2))
                self.store.set(key, str(injector.done()))
            if self.store.get(key) == b"True":
                break
        if injector:
            injector.result()
        print(
            f"weights after {faulted_run.step_count} steps with faults: "
            f"{faulted_run.compute_digest()}"
        )
        reference_run = Training().run_steps(faulted_run.step_count)
        print(
            f"weights after {reference_run.step_count} steps without: "
            f"{reference_run.compute_digest()}"
        )

    def run_train_until_killed(self) -> None:
        warm_up()
        kill_during_step(Training())

    def run_take_nics_down(self) -> None:
        """Only rank 0 has a NIC."""
        if self.rank == 0:
            Rail().set_active(False)
            time.sleep(0.5)  # Lets the plugin read the port's event.
        self._wait_at_barrier()

    def run_schedule_outage(self) -> None:
        """The NIC goes down between the next hazard's warm-up and its collective."""
        self.is_outage_scheduled = True

    def _run_while_kernel_waits(self, trigger_hazard: Callable[[], object]) -> None:
        """Rank 0 calls `trigger_hazard` while its kernel waits for data that is not yet staged."""
        self.run_all_reduce()
        runner = OperationRunner(ALL_REDUCE, LARGE_WORD_COUNT)
        timeout_seconds = STALL_SECONDS
        if self.is_outage_scheduled:
            self.run_take_nics_down()
            timeout_seconds += COPY_PROCESS_START_SECONDS
        self._wait_at_barrier()
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)
        if self.rank == 0:
            runner.launch_operation()
            assert not torch.cuda.current_stream().query(), "the kernel did not wait"
            self._wait_at_barrier()
            start_time = time.monotonic()
            trigger_hazard()
            print(f"the hazard's calls took {time.monotonic() - start_time:.2f} s")
        else:
            self._wait_at_barrier()
            time.sleep(0.3)
            runner.launch_operation()
        runner.check_output()
        faulthandler.cancel_dump_traceback_later()

    def run_load_module(self) -> None:
        scratch_tensor = allocate_gpu_words(1024)
        self._run_while_kernel_waits(scratch_tensor.bitwise_not_)

    def run_queue_behind(self, kernel_count: int = 1) -> None:
        scratch_tensor = allocate_gpu_words(1024).add_(1)
        self._run_while_kernel_waits(lambda: [scratch_tensor.add_(1) for _ in range(kernel_count)])

    def run_fill_queue(self) -> None:
        self.run_queue_behind(kernel_count=5000)

    def run_free_memory(self) -> None:
        tensors = [allocate_gpu_words(1 << 24)]

        def free_tensors() -> None:
            tensors.clear()
            torch.cuda.empty_cache()

        self._run_while_kernel_waits(free_tensors)


def main(store_path: str, rank: str, rank_count: str, timeout_seconds: str, *steps: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(timeout_seconds), exit=True)
    print(f"{STEP_MARKER}start")
    job = Rank(store_path, int(rank), int(rank_count))
    for step in steps:
        print(f"{STEP_MARKER}{step}")
        start_time = time.monotonic()
        getattr(job, f"run_{step}")()
        print(f"{step} took {time.monotonic() - start_time:.1f} s")
    print(f"{STEP_MARKER}end")
    job._wait_at_barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
