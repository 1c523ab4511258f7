"""GPU memory whose pages can change under one address, as when vLLM sleeps and wakes."""

from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

# A multiple of every GPU's granularity.
RESERVATION_BYTES = 16 << 20


def call_driver(function: Any, *arguments: object) -> Any:
    status, *output_values = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__}: {status!r}")
    return output_values[0] if output_values else None


class VirtualMemory:
    def __init__(self) -> None:
        self.address = int(call_driver(driver.cuMemAddressReserve, RESERVATION_BYTES, 0, 0, 0))
        self.used_bytes = 0
        self.map_memory()

    def map_memory(self) -> None:
        """Old pages are never released, so new ones cannot happen to be the same."""
        properties, access_descriptor = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.allocFlags.gpuDirectRDMACapable = 1
        access_descriptor.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in properties.location, access_descriptor.location:
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = torch.cuda.current_device()
        call_driver(
            driver.cuMemMap,
            self.address,
            RESERVATION_BYTES,
            0,
            call_driver(driver.cuMemCreate, RESERVATION_BYTES, properties, 0),
            0,
        )
        call_driver(driver.cuMemSetAccess, self.address, RESERVATION_BYTES, [access_descriptor], 1)

    def unmap_memory(self) -> None:
        call_driver(driver.cuMemUnmap, self.address, RESERVATION_BYTES)

    def allocate_tensor(self, word_count: int) -> torch.Tensor:
        start_address = self.address + self.used_bytes
        self.used_bytes += (word_count * 4 + 511) // 512 * 512
        assert self.used_bytes <= RESERVATION_BYTES
        array_interface = {
            "shape": (word_count,),
            "typestr": "<i4",
            "data": (start_address, False),
            "version": 2,
        }
        tensor = torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=array_interface), device="cuda"
        )
        assert tensor.data_ptr() == start_address
        return tensor
