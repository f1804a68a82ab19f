"""What the delegate did, as data and as text."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any

from delegate.gpu_backend import BackendName, GpuBackend

LISTED = 8  # the most of a list that the text gives in full


class DeviceKind(Enum):
    DISCRETE_GPU = "discrete GPU"
    INTEGRATED_GPU = "integrated GPU"
    CPU = "CPU"  # a software driver too
    NPU = "NPU"
    OTHER = "other"

    def __str__(self) -> str:
        return self.value


def as_plain_data(record: Any) -> dict[str, Any]:
    """A dataclass as `json.dumps` accepts it, with enums by name."""

    def by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value.name if isinstance(value, Enum) else value for key, value in pairs}

    return asdict(record, dict_factory=by_name)


@dataclass(frozen=True)
class DeviceInfo:
    backend: BackendName
    name: str
    driver: str
    kind: DeviceKind
    is_software: bool  # it runs on the processor
    is_slow: bool  # known to lose to the interpreter's own kernels

    def __str__(self) -> str:
        return f"{self.backend} on {self.name}"


@dataclass(frozen=True)
class Attempt:
    """A backend, or one of its devices, that was tried and not used."""

    backend: BackendName
    device: str | None
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}{f' on {self.device}' if self.device else ''}: {self.reason}"


@dataclass(frozen=True)
class LayerProfile:
    """Nodes that run as one."""

    nodes: tuple[int, ...]
    ops: tuple[str, ...]
    schedule: str
    operations: int  # a multiply-add counts as two
    bytes: int  # of the tensors and weights that it touches
    seconds: float  # the mean over all calls

    @property
    def gflops(self) -> float:
        return self.operations / self.seconds / 1e9

    def __str__(self) -> str:
        return (
            f"{self.seconds * 1e3:8.3f} ms {self.gflops:7.1f} GFLOPS {self.bytes / 1e3:8.0f} kB  "
            f"node {self.nodes[0]}: {' + '.join(self.ops)} ({self.schedule})"
        )


@dataclass(frozen=True)
class Partition:
    nodes: tuple[int, ...]
    backend: BackendName
    device: str
    launches: int
    memory_bytes: int
    precision: str  # in which most of its tensors are stored
    float32_tensors: tuple[int, ...]  # the ones that turned out not to fit float16
    float32_calls: int  # how many calls float16 could not answer
    layers: tuple[LayerProfile, ...]  # empty unless profiling is on

    def __str__(self) -> str:
        text = (
            f"{len(self.nodes)} nodes on {self.backend}, {self.launches} launches, "
            f"{self.precision}, {self.memory_bytes / 1e6:.1f} MB"
        )
        if self.float32_calls:
            kept = list(self.float32_tensors) if self.precision == "float16" else "all"
            text += (
                f"; after a float16 overflow or underflow, {self.float32_calls} of its calls "
                f"ran again in float32, and these tensors stay in float32: {kept}"
            )
        return text


@dataclass(frozen=True)
class LeftNode:
    index: int
    op: str
    reason: str


@dataclass(frozen=True)
class SubgraphReport:
    node_count: int
    partitions: tuple[Partition, ...]
    left: tuple[LeftNode, ...]


@dataclass(frozen=True)
class Report:
    """A snapshot of what a delegate has done.

    Subgraphs are in the order in which the interpreter offered them.
    """

    device: DeviceInfo
    attempts: tuple[Attempt, ...]
    subgraphs: tuple[SubgraphReport, ...]

    @property
    def backend(self) -> BackendName:
        return self.device.backend

    @property
    def partitions(self) -> tuple[Partition, ...]:
        return tuple(part for subgraph in self.subgraphs for part in subgraph.partitions)

    @property
    def left(self) -> tuple[LeftNode, ...]:
        return tuple(node for subgraph in self.subgraphs for node in subgraph.left)

    @property
    def memory_bytes(self) -> int:
        return sum(part.memory_bytes for part in self.partitions)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data that `json.dumps` accepts."""
        return {"backend": str(self.backend), **as_plain_data(self)}

    def __str__(self) -> str:
        return "\n".join(describe(self))


def is_software_driver(device: DeviceInfo) -> bool:
    """Whether it is a GPU's API that runs on the processor. The CPU backend is no such driver."""
    return device.is_software and device.backend is not GpuBackend.CPU


def devices_in_use(report: Report) -> list[tuple[BackendName, str]]:
    """The backend and the device's name, for each device that a partition is compiled for."""
    return list(dict.fromkeys((x.backend, x.device) for x in report.partitions if x.launches))


def device_labels(report: Report) -> list[str]:
    """Each device that runs a partition, or else the delegate's own."""
    own = report.backend, report.device.name
    note = " (software)" * is_software_driver(report.device)
    used = devices_in_use(report) or [own]
    return [f"{backend} on {name}{note * ((backend, name) == own)}" for backend, name in used]


def describe(report: Report, most: int | None = LISTED, layers: bool = True) -> list[str]:
    """The report as lines. `most` is the length past which a list is summed up."""
    kind = "software; " if report.device.is_software else "hardware; "
    kind = "" if report.backend is GpuBackend.CPU else kind
    lines = [f"backend: {report.backend}"]
    lines.append(f"device: {report.device.name} ({kind}{report.device.driver})")
    lines += [f"tried first: {attempt}" for attempt in report.attempts]
    for numbers in _groups(report.subgraphs, most):
        members = [report.subgraphs[number] for number in numbers]
        total = sum(each.node_count for each in members)
        left = [node for each in members for node in each.left]
        parts = [part for each in members for part in each.partitions]
        heading = f"subgraph{'s' * (len(numbers) > 1)} {_listed(numbers, most)}"
        inlined = ", in the caller's partition" if total and not (left or parts) else ""
        lines.append(f"{heading}: {total - len(left)} of {total} nodes delegated{inlined}")
        lines += _partition_lines(parts, most if len(members) == 1 else 0, layers)
        lines += _left_lines(left, most, numbered=len(members) == 1)
    return lines


def _groups(subgraphs: Sequence[SubgraphReport], most: int | None) -> list[list[int]]:
    """Groups the partitions for the text.

    Of many, the largest stay apart, unless they are alike, as a model's repeated blocks are.
    """
    if most is None or len(subgraphs) <= most:
        return [[number] for number in range(len(subgraphs))]
    alike = defaultdict(list)
    for number, each in enumerate(subgraphs[1:], 1):
        alike[each.node_count, len(each.partitions), len(each.left)].append(number)
    # Bodies that their callers took in have nothing of their own to tell.
    inlined = [n for key in list(alike) if key[1:] == (0, 0) for n in alike.pop(key)]
    groups = [alike[key] for key in sorted(alike, reverse=True)]
    groups = [part for x in groups for part in ([[n] for n in x] if len(x) <= 2 else [x])]
    rest = [number for group in groups[most:] for number in group]
    return sorted(sorted(group) for group in ([0], *groups[:most], rest, inlined) if group)


def _partition_lines(parts: Sequence[Partition], most: int | None, layers: bool) -> list[str]:
    shown = sorted(range(len(parts)), key=lambda number: -len(parts[number].nodes))[:most]
    lines = []
    for number, part in enumerate(parts):
        if number in shown or part.float32_calls or (layers and part.layers):
            lines.append(f"  partition {number}: {part}")
            lines += [f"  {layer}" for layer in part.layers if layers]
            shown.append(number)
    if rest := [part for number, part in enumerate(parts) if number not in shown]:
        lines.append(
            f"  {len(rest)}{' more' * bool(shown)} partition{'s' * (len(rest) > 1)}: "
            f"{sum(len(part.nodes) for part in rest)} nodes, "
            f"{sum(part.launches for part in rest)} launches, "
            f"{sum(part.memory_bytes for part in rest) / 1e6:.1f} MB"
        )
    return lines


def _left_lines(left: Sequence[LeftNode], most: int | None, numbered: bool) -> list[str]:
    """Describes the nodes that are left.

    Of many reasons, those that differ only in their numbers share a line.
    """
    is_long = most is not None and len({(node.op, node.reason) for node in left}) > most
    groups = defaultdict(list)
    for node in left:
        groups[node.op, re.sub(r"\d+", "", node.reason) if is_long else node.reason].append(node)
    lines = []
    for (op, _), nodes in groups.items():
        name = op if op.isprintable() else repr(op)  # a custom op's name comes from the file
        indices = [node.index for node in nodes]
        which = f"node {_listed(indices, most)}" if numbered else f"{len(nodes)} in all"
        alike = "; the others alike" if any(x.reason != nodes[0].reason for x in nodes) else ""
        lines.append(f"  left: {name} ({which}): {nodes[0].reason}{alike}")
    return lines


def _listed(numbers: Sequence[int], most: int | None) -> str:
    shown = numbers[:most]
    more = f" and {len(numbers) - len(shown)} more" if len(shown) < len(numbers) else ""
    return ", ".join(map(str, shown)) + more
