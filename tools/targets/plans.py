"""Lowers a model for any target, with no device."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

from delegate import load_delegate, ops
from delegate.codegen.kernel import Kernel
from delegate.compiler.lower import fuse, lower_fused
from delegate.graph import Graph
from delegate.lowering.float16.policy import Precision
from delegate.lowering.numerics import EIGHT_BIT
from delegate.lowering.plan import Plan
from delegate.measuring import interpreters
from delegate.ops.linear.base import Weighted
from delegate.runtime.executors import Settings
from delegate.runtime.executors.references import ReferenceExecutor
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


@cache
def _partitions(model: Path, float16: bool) -> tuple[list[tuple[Graph, Precision]], Any]:
    """And the interpreter, which owns their weights."""
    found = []

    def note(graph: Graph, device: object, settings: Settings, history: object) -> Any:
        found.append((graph, settings.precision))
        return ReferenceExecutor(graph, settings.precision)

    options = {"backend": "cpu", "cache_allowed": False, "precision_loss_allowed": float16}
    with mock.patch("delegate.runtime.session.build_executor", note):
        return found, interpreters.load(model.read_bytes(), 1, [load_delegate(options)])


def launches_of(model: Path, target: Target, float16: bool) -> Iterator[Launch]:
    for graph, precision in _partitions(model, float16)[0]:
        precision = precision if target.limits.float16 else precision.in_float32
        fused = fuse(graph, target, precision, fusion=True)
        plan = lower_fused(fused, target, precision, {}, True, False, None, lambda kernel: None)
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
    """By its layers' inputs: "8-bit", or else "float"."""
    nodes = (node for graph, _ in _partitions(model, False)[0] for node in graph.nodes)
    sources = (x.input(0).dtype for x in nodes if isinstance(ops.lookup(x), Weighted))
    return "8-bit" if set(sources) & set(EIGHT_BIT) else "float"
