"""What the delegate did, as data and as text."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any

from delegate.gpu_backend import BackendName

LISTED_NODES = 8  # for each reason, in the text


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
    precision: str  # in which float tensors are stored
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

    def lines(self) -> list[str]:
        taken = self.node_count - len(self.left)
        lines = [f"{taken} of {self.node_count} nodes delegated"]
        for number, part in enumerate(self.partitions):
            lines += [f"  partition {number}: {part}", *(f"  {layer}" for layer in part.layers)]
        by_reason = defaultdict(list)
        for node in self.left:
            by_reason[node.op, node.reason].append(str(node.index))
        for (op, reason), indices in by_reason.items():
            shown = ", ".join(indices[:LISTED_NODES])
            more = f" and {len(indices) - LISTED_NODES} more" if indices[LISTED_NODES:] else ""
            name = op if op.isprintable() else repr(op)  # a custom op's name comes from the file
            lines.append(f"  left: {name} (node {shown}{more}): {reason}")
        return lines


@dataclass(frozen=True)
class Report:
    """A snapshot. Subgraphs are in the order in which the interpreter offered them."""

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
        """Plain data that `json.dumps` accepts."""
        return {"backend": str(self.backend), **as_plain_data(self)}

    def __str__(self) -> str:
        kind = "software" if self.device.is_software else "hardware"
        lines = [f"backend: {self.backend}"]
        lines.append(f"device: {self.device.name} ({kind}; {self.device.driver})")
        lines += [f"tried first: {attempt}" for attempt in self.attempts]
        for number, subgraph in enumerate(self.subgraphs):
            first, *rest = subgraph.lines()
            lines += [f"subgraph {number}: {first}", *rest]
        return "\n".join(lines)
