"""Checks in the logs that a case used its expected transport and features."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from cases import LARGE_WORD_COUNT, VENDOR_PATHS, Case

STEP_MARKER = "== step "
KILL_MARKER = "== killed at "
DIGEST_PATTERN = r", digest ([0-9a-f]{16})"
OUTAGE_COUNT = 4
RESET_ROUND_COUNT = 50
RECONNECT_MESSAGE = "TCP path reconnected"
# More than the plugin's own test of GPUDirect accounts for.
MIN_BYTES, MIN_READ_COUNT = 1 << 19, 16


def extract_step_log(log: str, step: str) -> str:
    return log.partition(f"{STEP_MARKER}{step}\n")[2].partition(STEP_MARKER)[0]


def check_transport(case: Case, rank: int, log: str) -> Iterator[str]:
    host = case.hosts[rank]
    if case.is_plain_rank(rank):
        if "rustnet:" in log or re.search(r"Using network (IB|Socket)$", log, re.MULTILINE):
            yield "it did not use the vendor's plugin alone"
        return
    # Before it fails, NCCL may connect a rank to itself with handles that the peer never replaced.
    log = log.partition(f"{STEP_MARKER}exchange_or_refuse")[0]
    if (networks := set(re.findall(r"via NET/(\w+)/", log))) != {case.network}:
        yield f"its channels use {sorted(networks)}, not {case.network}"
    if host.has_gpudirect:
        # In a gather or a scatter, a rank has channels in one direction only.
        for direction in sorted(set(re.findall(r"\[(send|receive)\] via NET/", log))):
            if not re.search(rf"\[{direction}\] via NET/{case.network}/\S+/GDRDMA", log):
                yield f"no {direction} channel uses GDRDMA"
    if case.path in VENDOR_PATHS:
        if not re.search(r"rustnet: version .*: wrapping ", log):
            yield "it wrapped no plugin"
    elif case.network == "rustnet":
        peers = case.hosts[:rank] + case.hosts[rank + 1 :]
        expected_transports = {"RDMA" if host.shares_fabric_with(peer) else "TCP" for peer in peers}
        if (
            transports := set(re.findall(r"connected to .*? over (RDMA|TCP)", log))
        ) != expected_transports:
            yield f"it connected over {sorted(transports)}, not {sorted(expected_transports)}"


def check_features(case: Case, rank: int, log: str) -> Iterator[str]:
    protocol = case.settings.get("NCCL_PROTO")
    protocols = set(re.findall(r"-> Algo \w+ proto (\w+)", log))  # Only rank 0 logs its choices.
    if rank == 0 and protocol and protocols != {protocol.upper()}:
        yield f"it used the protocols {sorted(protocols)}, not {protocol}"
    if "expandable" in case.label and "expandable segments: True" not in log:
        yield "PyTorch made no expandable segment"
    for step in {"recreate", "abort"}.intersection(case.steps):
        if f"via NET/{case.network}/" not in extract_step_log(log, step):
            yield f"the communicator made in step {step} has no {case.network} channel"
    if all(host.has_gpudirect for host in case.hosts):
        for step in {"graph", "registered", "remap", "unmap"}.intersection(case.steps):
            if "- NET register userbuff" not in extract_step_log(log, step):
                yield f"NCCL registered no user buffer with the network in step {step}"
        if re.search(r"failed to NET register userbuff .* GDR flag 1", log):
            yield "the network refused a user buffer"


def check_nic_counters(case: Case, directory: Path) -> Iterator[str]:
    for host in {host.name: host for host in case.hosts if host.nics}.values():
        reports = [json.loads(path.read_text()) for path in directory.glob(f"{host.name}.*report")]
        counters = [device for report in reports for device in report["devices"].values()]
        violations = [violation for report in reports for violation in report["violations"]]
        # In an abort, a peer's write may rightly find its region gone.
        if violations and "abort" not in case.steps:
            yield f"verbs were misused {len(violations)} times, first: {violations[0]}"
        has_fault = any("transient_faults" in nic for nic in host.nics)
        if has_fault and not any(device["injected_fault_count"] for device in counters):
            yield f"no fault was injected on {host.name}"
        if case.stalls_cuda_copies and not case.has_nics_down:
            # Each of the two all-reduces moves all of its 4-byte words each way.
            for counter_name in "gpu_bytes_sent", "gpu_bytes_received":
                if (
                    staged_bytes := sum(device[counter_name] for device in counters)
                ) < 2 * 4 * LARGE_WORD_COUNT:
                    yield (
                        f"the NICs report only {staged_bytes} {counter_name}, "
                        "so CUDA did the staging"
                    )
        # Otherwise the plugin is free to stage with CUDA copies, which no NIC sees.
        if case.path == "mixed":
            continue
        counter_name = "gpu_bytes_received" if host.has_gpudirect else "bytes_received"
        if sum(device[counter_name] for device in counters) < MIN_BYTES:
            yield f"the NICs report too few {counter_name}"
        has_flush = host.has_gpudirect and "NCCL_NET_FORCE_FLUSH" in case.settings
        if has_flush and sum(device["read_count"] for device in counters) < MIN_READ_COUNT:
            yield "the NICs report too few reads for every receive to have been flushed"


def check_weights(logs: list[str]) -> Iterator[str]:
    weight_digests = re.findall(r"weights after \d+ steps .*: (\w+)", "".join(logs))
    if len(weight_digests) != 2 * len(logs) or len(set(weight_digests)) != 1:
        yield f"the weights are not all the same: {weight_digests}"


def check_reconnects(logs: list[str]) -> Iterator[str]:
    # Every other round resets all the sockets, so each rank has a path to reconnect.
    min_reconnect_count = RESET_ROUND_COUNT // 2
    for rank, log in enumerate(logs):
        if (reconnect_count := log.count(RECONNECT_MESSAGE)) < min_reconnect_count:
            yield (
                f"rank {rank} logged {RECONNECT_MESSAGE!r} {reconnect_count} times, "
                f"expected at least {min_reconnect_count}"
            )


def check_failovers(logs: list[str]) -> Iterator[str]:
    for rank, log in enumerate(logs):
        for message in "; migrated to TCP", ": migrated to RDMA":
            if log.count(message) < OUTAGE_COUNT:
                yield f"rank {rank} logged {message!r} {log.count(message)}/{OUTAGE_COUNT} times"


def check_copy_process(log: str) -> Iterator[str]:
    if fallback_match := re.search(r"cannot use the copy process.*", log):
        yield f"rank 0 {fallback_match[0]}"
    # An all-reduce copies all of its 4-byte words out of the GPU, and as many in.
    expected_bytes = 2 * 4 * LARGE_WORD_COUNT
    byte_counts = re.findall(r"closed a channel to the copy process .*copied_bytes=(\d+)", log)
    if (copied_bytes := sum(map(int, byte_counts))) < expected_bytes:
        yield f"the copy process copied {copied_bytes} bytes, expected at least {expected_bytes}"


def check_peer_death(logs: list[str]) -> Iterator[str]:
    if KILL_MARKER not in logs[-1]:
        yield "the last rank ended before it was killed"
    if not re.search(r"rustnet: the connection from \S+ to \S+ .*failed: ", logs[0]):
        yield "the plugin did not tell rank 0 of the death"
    if "Timeout (" in logs[0]:
        yield "rank 0 ran into its time limit"


def read_logs(case: Case, directory: Path) -> list[str]:
    return [
        (directory / f"rank{rank}.log").read_text(errors="replace")
        for rank in range(len(case.hosts))
    ]


def format_summary(case: Case, directory: Path, end_time: float) -> str:
    """What a case that passed has to report. `end_time` is when its last process did."""
    first_log, *_, log = read_logs(case, directory)
    if hazard_match := re.search(r"the hazard's calls took .*", first_log):
        return f"({hazard_match[0]})"
    if refusal_match := re.search(r"^refused: .*", first_log, re.MULTILINE):
        return f"({refusal_match[0]})"
    if kill_match := re.search(rf"{KILL_MARKER}([\d.]+)", log):
        return f"(rank 0 had exited {end_time - float(kill_match[1]):.1f} s after the kill)"
    if digest := re.search(DIGEST_PATTERN, log):
        return f"(digest {digest[1]})"
    if step_count_match := re.search(r"weights after (\d+) steps", log):
        reconnect_count = (first_log + log).count(RECONNECT_MESSAGE)
        has_resets = "train_through_resets" in case.steps
        fault_summary = f"{reconnect_count} reconnects" if has_resets else f"{OUTAGE_COUNT} cuts"
        return f"(the same weights after {step_count_match[1]} steps and {fault_summary})"
    return ""


def collect_failures(case: Case, directory: Path) -> Iterator[str]:
    """What is wrong with a case whose processes all succeeded."""
    logs = read_logs(case, directory)
    for rank, log in enumerate(logs):
        for failure in *check_transport(case, rank, log), *check_features(case, rank, log):
            yield f"rank {rank}: {failure}"
    if "train_through_outages" in case.steps:
        yield from check_weights(logs)
        yield from check_failovers(logs)
    if "train_through_resets" in case.steps:
        yield from check_weights(logs)
        yield from check_reconnects(logs)
    if case.has_nics_down:
        yield from check_copy_process(logs[0])
    if case.kills_rank:
        yield from check_peer_death(logs)
    elif "unmap" in case.steps:  # Those ranks leave abruptly, so their NICs write no report.
        if not any(
            re.search(r"refused \d+ bytes at", extract_step_log(log, "unmap")) for log in logs
        ):
            yield "no rank refused the unmapped buffer"
    else:
        yield from check_nic_counters(case, directory)
    if case.program:
        output = (directory / "mpirun.log").read_text(errors="replace")
        if not re.search(r"Out of bounds values\s*: 0 OK", output):
            yield f"{case.program} did not report 0 wrong values"
