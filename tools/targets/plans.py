"""Compiles a model for any target, one launch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from delegate import Options, ops
from delegate.codegen.kernel import Kernel
from delegate.compiler.compile import CompileOptions, link, lower
from delegate.executable import Executable
from delegate.lowering.numerics import EIGHT_BIT
from delegate.lowering.plan import Plan
from delegate.measuring.partitions import ModelPartition, read_partitions
from delegate.ops.linear.base import Weighted
from delegate.targets.target import Target


@dataclass(frozen=True)
class Launch:
    plan: Plan
    number: int
    layer: str
    kind: str  # "products", "depthwise" or "other"
    multiply_adds: int  # those that the layer needs, which its last launch stands for

    @property
    def kernel(self) -> Kernel:
        return self.plan.launches[self.number].kernel

    def alone(self, target: Target) -> Executable:
        """An executable with just this launch, so that a driver prints just its code."""
        plan = replace(self.plan, launches=[self.plan.launches[self.number]], layers=[], blocks=[])
        return link(plan, target)

    def source(self, target: Target) -> str:
        return bytes(self.alone(target).code[0]).decode()


@cache
def _partitions(model: Path, float16: bool) -> list[ModelPartition]:
    return read_partitions(model.read_bytes(), Options(precision_loss_allowed=float16))


def launches_of(model: Path, target: Target, float16: bool) -> Iterator[Launch]:
    for partition in _partitions(model, float16):
        graph = partition.graph
        plan = lower(graph, target, CompileOptions(partition.precision))
        nodes, numbers = {x.index: x for x in graph.nodes}, iter(range(len(plan.launches)))
        for layer in plan.layers:
            members = [nodes[index] for index in layer.nodes if index in nodes]
            weighted = [x for x in members if isinstance(ops.lookup(x), Weighted)]
            kind = "products" if weighted else "other"
            kind = "depthwise" if "DEPTHWISE_CONV_2D" in layer.ops else kind
            work = sum(ops.lookup(each).work(each) for each in weighted)
            shapes = [x.shape for each in weighted[:1] or members[:1] for x in each.present_inputs]
            label = f"{'+'.join(layer.ops)} {shapes[:2]}, {layer.schedule}"
            for turn in range(1, layer.launches + 1):
                yield Launch(plan, next(numbers), label, kind, work * (turn == layer.launches))


def type_of(model: Path) -> str:
    """Says whether a model is "8-bit" or "float", by its layers' inputs."""
    nodes = (node for each in _partitions(model, False) for node in each.graph.nodes)
    sources = (x.input(0).dtype for x in nodes if isinstance(ops.lookup(x), Weighted))
    return "8-bit" if set(sources) & set(EIGHT_BIT) else "float"
