"""The test cases: the hosts, settings and steps of each."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

PATHS = ["rdma", "builtin", "tcp", "mixed"]
# These wrap the library that --vendor names, on the mock NIC and without it.
VENDOR_PATHS = ["vendor", "vendor-tcp"]

# In words for each rank. It takes several of NCCL's chunks in every protocol.
LARGE_WORD_COUNT = 300_001

# One device of the mock NIC, as its host file describes it.
Nic = dict[str, object]


@dataclass(frozen=True)
class Host:
    """A kind of node. Its `nics` are those of the mock; with none it has only TCP."""

    name: str
    nics: list[Nic]
    has_gpudirect: bool = True

    def shares_fabric_with(self, peer: "Host") -> bool:
        return bool(self.nics and peer.nics) and self.nics[0]["ports"] == peer.nics[0]["ports"]


@dataclass(frozen=True)
class Case:
    path: str
    label: str
    hosts: list[Host]  # One for each rank.
    steps: list[str] = field(default_factory=list)  # Steps in steps.py.
    settings: dict[str, str] = field(default_factory=dict)
    program: str | None = None  # One of nccl-tests, in place of steps.

    @property
    def name(self) -> str:
        return f"{self.path}/{self.label}-{len(self.hosts)}"

    @property
    def kills_rank(self) -> bool:
        return "train_until_killed" in self.steps

    @property
    def stalls_cuda_copies(self) -> bool:
        return self.label.startswith("hazard-")

    @property
    def checks_profiler(self) -> bool:
        return self.label.startswith("profiler-")

    @property
    def has_nics_down(self) -> bool:
        return "+nics-down" in self.label

    @property
    def has_fabric(self) -> bool:
        return self.path not in ("tcp", "vendor-tcp", "socket")

    def is_plain_rank(self, rank: int) -> bool:
        """Whether the rank loads the vendor's plugin without rustnet."""
        return self.label == "plain-peer" and rank > 0

    @property
    def network(self) -> str:
        return "IB" if self.path == "builtin" else "rustnet"


def make_infiniband_host(nic_count: int, **port_attributes: int) -> Host:
    def make_nic(index: int) -> Nic:
        port = {"lid": 1 + index, "gids": {"0": {"address": f"fe80::{1 + index}"}}}
        return {"name": f"mlx5_{index}", "guid": 0x100 + index, "ports": [port | port_attributes]}

    return Host("infiniband", [make_nic(index) for index in range(nic_count)])


def use_single_pci_device(host: Host) -> Host:
    """NCCL reads the real sysfs, so the NICs use the address of the first PCI device."""
    pci_devices = sorted(Path("/sys/bus/pci/devices").glob("*:00.0"))
    pci_path = str(pci_devices[0].resolve()) if pci_devices else None
    return replace(host, nics=[nic | {"pci_path": pci_path} for nic in host.nics])


ROCE_PORT = {"ethernet": True, "lid": 0, "gids": {"3": {"address": "198.18.0.1", "v2": True}}}
ROCE = Host("roce", [{"name": "mlx5_0", "guid": 0x200, "ports": [ROCE_PORT]}])
INFINIBAND = make_infiniband_host(1)
# The first QP that its GPUDirect self-test creates fails with ENOMEM.
SELF_TEST_FAULT = {"point": "create_qp", "count": 1, "errno": 12, "after_gpu_registration": True}
TRANSIENT_FAULT_HOST = Host(
    "fails-once", [INFINIBAND.nics[0] | {"transient_faults": [SELF_TEST_FAULT]}]
)
TCP_ONLY = Host("tcp", [], has_gpudirect=False)

# Each feature is a few of NCCL's settings, and a change to the NIC that leaves no other way to
# succeed: the mock refuses the other kind of registration, or hides unflushed data.
FEATURES: dict[str, tuple[dict[str, str], Nic]] = {
    "default": ({}, {}),
    "ll": ({"NCCL_PROTO": "LL"}, {}),
    "ll128": ({"NCCL_PROTO": "LL128"}, {}),
    "simple": ({"NCCL_PROTO": "Simple"}, {}),
    "flush": ({"NCCL_NET_FORCE_FLUSH": "1"}, {"needs_flush": True}),
    "dmabuf": ({"NCCL_DMABUF_ENABLE": "1"}, {"peer_memory": False}),
    "nodmabuf": ({"NCCL_DMABUF_ENABLE": "0"}, {"dma_buf": "unsupported"}),
    "cumem": ({"NCCL_CUMEM_ENABLE": "1"}, {}),
    "nocumem": ({"NCCL_CUMEM_ENABLE": "0"}, {}),
    "expandable": ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, {}),
}

# GPU time is limited, so in place of the full product each protocol meets each other feature once.
MATRIX = [
    (2, "default"),
    (4, "default"),
    (2, "ll+nodmabuf+cumem+expandable"),
    (4, "ll+dmabuf+nocumem"),
    (2, "ll128+nodmabuf+nocumem"),
    (4, "ll128+dmabuf+cumem+expandable"),
    (2, "simple+flush+dmabuf+nocumem+expandable"),
    (4, "simple+flush+nodmabuf+cumem"),
]
ALL_STEPS = ["collectives", "graph", "registered"]

NO_FUSION_SETTINGS = {"NCCL_NET_MERGE_LEVEL": "LOC"}
# The watchdog would otherwise end the process when the peer's abort reaches it.
NO_ASYNC_ERROR_HANDLING_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
# libfabric ignores NCCL_SOCKET_IFNAME, and aws-ofi-nccl excludes loopback by default.
LIBFABRIC_LOOPBACK_SETTINGS = {
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OFI_NCCL_EXCLUDE_TCP_IF": "docker0",
}
# With one algorithm, the first all-reduce makes every connection while the GPU is idle.
DDP_SETTINGS = {"NCCL_ALGO": "Ring", "GLOO_SOCKET_IFNAME": "lo"}


def make_hosts(path: str, rank_count: int, rdma_host: Host = INFINIBAND) -> list[Host]:
    """A mixed list is split in halves, so that a ring of four has RDMA, TCP and mixed links."""
    first_host = TCP_ONLY if path == "tcp" else rdma_host
    second_host = TCP_ONLY if path in ("tcp", "mixed") else rdma_host
    return [first_host] * (rank_count // 2) + [second_host] * (rank_count // 2)


def make_matrix_case(path: str, rank_count: int, label: str) -> Case:
    settings: dict[str, str] = {}
    nic = dict(INFINIBAND.nics[0])
    features = label.split("+")
    for feature in features:
        settings |= FEATURES[feature][0]
        nic |= FEATURES[feature][1]
    # Without dma-buf, the built-in offers GPUDirect only if the real peermem module is loaded.
    has_gpudirect = not (path == "builtin" and "nodmabuf" in features)
    host = replace(INFINIBAND, nics=[nic], has_gpudirect=has_gpudirect)
    return Case(path, label, make_hosts(path, rank_count, host), ALL_STEPS, settings)


def list_common_cases(path: str) -> Iterator[Case]:
    yield Case(path, "smoke", make_hosts(path, 2), ["all_reduce"])
    for rank_count, label in MATRIX:
        yield make_matrix_case(path, rank_count, label)
    for rank_count in 2, 4:
        lifecycle_steps = ["all_reduce", "recreate", "abort", "exchange"]
        yield Case(
            path,
            "recreate+abort",
            make_hosts(path, rank_count),
            lifecycle_steps,
            NO_ASYNC_ERROR_HANDLING_SETTINGS,
        )
        for program in "all_reduce_perf", "alltoall_perf":
            yield Case(path, program, make_hosts(path, rank_count), program=program)


def list_mixed_cases() -> Iterator[Case]:
    yield Case(
        "mixed",
        "eight-nics",
        make_hosts("mixed", 2, make_infiniband_host(8)),
        ["collectives"],
        NO_FUSION_SETTINGS,
    )
    # NCCL up to 2.28 gives this rank eight channels for a send, and its peer two.
    slow_host, min_channel_settings = (
        make_infiniband_host(8, speed=1),
        NO_FUSION_SETTINGS | {"NCCL_MIN_NCHANNELS": "8"} | NO_ASYNC_ERROR_HANDLING_SETTINGS,
    )
    steps = ["all_reduce", "exchange_or_refuse"]
    yield Case(
        "mixed", "unequal-channels", make_hosts("mixed", 2, slow_host), steps, min_channel_settings
    )
    yield Case("mixed", "infiniband+roce", [INFINIBAND, ROCE], ALL_STEPS)
    # NCCL sends a registered buffer whole and any other in chunks. Only one rank has GPUDirect
    # here, so NCCL must register at neither end.
    yield Case("mixed", "one-sided-registration", make_hosts("mixed", 2), ALL_STEPS)
    # The NIC acknowledges a loopback write long before placing it, and NCCL does not flush.
    delayed_host = replace(INFINIBAND, nics=[INFINIBAND.nics[0] | {"gpu_placement_delay_ms": 20}])
    simple_protocol_settings = {"NCCL_PROTO": "Simple"}
    yield Case(
        "mixed",
        "late-placement",
        make_hosts("mixed", 2, delayed_host),
        ["collectives"],
        simple_protocol_settings,
    )
    # These would stall the mock NIC's own CUDA copies, so another process makes those. It
    # cannot reach virtual memory.
    no_cumem_settings = {"NCCL_CUMEM_ENABLE": "0"}
    for step, settings in [
        ("load_module", {"CUDA_MODULE_LOADING": "LAZY"}),
        ("queue_behind", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
        ("fill_queue", {}),
        ("free_memory", {}),
    ]:
        yield Case(
            "mixed", f"hazard-{step}", make_hosts("mixed", 2), [step], settings | no_cumem_settings
        )
        # Without cuMem, rustnet's copy process starts during the hazard. With it, the NIC goes down
        # before the first collective, because the mock's own copies could stall.
        for feature, outage_step in ("nocumem", "schedule_outage"), ("cumem", "take_nics_down"):
            yield Case(
                "mixed",
                f"hazard-{step}+nics-down+{feature}",
                make_hosts("mixed", 2),
                [outage_step, step],
                settings | FEATURES[feature][0],
            )


def list_vendor_cases(path: str) -> Iterator[Case]:
    hosts = make_hosts("tcp" if path == "vendor-tcp" else "rdma", 2)
    settings = LIBFABRIC_LOOPBACK_SETTINGS | NO_ASYNC_ERROR_HANDLING_SETTINGS
    yield Case(path, "smoke", hosts, ["all_reduce"], settings)
    yield Case(path, "default", hosts, ALL_STEPS, settings)
    yield Case(path, "plain-peer", hosts, ALL_STEPS, settings)
    yield Case(path, "recreate", hosts, ["all_reduce", "recreate", "exchange"], settings)
    if path == "vendor":
        yield Case(path, "unmap", hosts, ["exchange", "unmap"], settings)


def list_cases(path: str) -> Iterator[Case]:
    yield from list_common_cases(path)
    if path in ("rdma", "builtin"):
        # The built-in looks for GID types in the real sysfs.
        gid_settings = {"NCCL_IB_GID_INDEX": "3"} if path == "builtin" else {}
        yield Case(path, "roce", [ROCE] * 2, ["collectives"], gid_settings)
        # NCCL fuses NICs that are on no PCI bus, which its own transport does not survive.
        fusion_settings = NO_FUSION_SETTINGS if path == "builtin" else {}
        yield Case(
            path, "two-nics", [make_infiniband_host(2)] * 2, ["collectives"], fusion_settings
        )
    if path == "rdma":
        yield Case(
            path,
            "two-nics+all_reduce_perf",
            [make_infiniband_host(2)] * 2,
            program="all_reduce_perf",
        )
        yield Case(
            path,
            "two-ports",
            [use_single_pci_device(make_infiniband_host(2))] * 2,
            ["collectives", "recreate"],
        )
        yield Case(path, "first-self-test-fails", [TRANSIENT_FAULT_HOST, INFINIBAND], ALL_STEPS)
        yield Case(path, "remap", make_hosts(path, 2), ["exchange", "remap"])
        yield Case(
            path,
            "unmap",
            make_hosts(path, 2),
            ["exchange", "unmap"],
            NO_ASYNC_ERROR_HANDLING_SETTINGS,
        )
        yield Case(
            path,
            "ddp-outages",
            make_hosts(path, 2),
            ["all_reduce", "train_through_outages"],
            DDP_SETTINGS,
        )
        yield Case(
            path,
            "ddp-kill",
            make_hosts(path, 2),
            ["all_reduce", "train_until_killed"],
            DDP_SETTINGS,
        )
    if path == "tcp":
        steps = ["all_reduce", "train_through_resets"]
        yield Case(path, "ddp-resets", make_hosts(path, 2), steps, DDP_SETTINGS)
    if path == "mixed":
        yield from list_mixed_cases()
