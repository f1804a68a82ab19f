"""Reads the partitions that the delegate would take from a model, with no device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from delegate.compiler.shaping import shaping_inputs
from delegate.compiler.specialise import specialise
from delegate.errors import ModelError
from delegate.graph import Array, Graph, Shape
from delegate.lowering.float16.policy import Precision
from delegate.measuring import interpreters
from delegate.options import Options
from delegate.partition.claim import Claim, Subset
from delegate.runtime.runtime import Claimer, precision_of
from delegate.runtime.session import FastPath
from delegate.tflite.bridge import create_native_delegate


@dataclass(frozen=True)
class ModelPartition:
    """A partition as `compile` takes it: a graph whose shapes are known, and its precision."""

    graph: Graph
    precision: Precision
    interpreter: Any  # which owns the memory of the graph's weights


def read_partitions(
    content: bytes, options: Options | None = None, shapes: Sequence[Shape] = ()
) -> list[ModelPartition]:
    """The model's partitions, for its own input shapes or for those given.

    Raises ModelError if a partition's shapes are known only once the model runs.
    """
    reader = _Reader(options or Options())
    interpreter = interpreters.load(content, delegates=[reader], shapes=shapes)
    found = []
    for each in (x for x in reader.partitions if not x.closed):
        if each.specialised is None:
            first = each.graph.nodes[0]
            raise ModelError(f"the shapes from {first} on are known only at run time")
        found.append(ModelPartition(each.specialised, each.precision, interpreter))
    return found


class _Partition:
    """Stands in for a session. It works out shapes, and neither compiles nor runs."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.graph, self.precision, self.closed = graph, precision, False
        self.needs_input_values = bool(shaping_inputs(graph))
        self.output_shapes: list[Shape] = []
        self.has_late_outputs = False
        self.fast_path: FastPath | None = None
        self.specialised: Graph | None = None

    def prepare(self, shapes: Sequence[Shape], values: Sequence[Array] = ()) -> None:
        pairs = zip(self.graph.inputs, shapes, strict=True)
        self.specialised = specialise(self.graph, {x: replace(x, shape=y) for x, y in pairs})
        self.output_shapes = [each.shape for each in self.specialised.outputs]

    def compile(self) -> None:
        """Leaves compiling to whoever asked for the partitions."""

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], may_compile: bool) -> None:
        raise ModelError("this interpreter only lists the model's partitions")

    def close(self) -> None:
        self.closed = True


class _Reader(Claimer):
    """A delegate that claims what ours does."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.partitions: list[_Partition] = []

    def _get_native_delegate_pointer(self) -> int:
        return create_native_delegate(self)

    def open_session(
        self, subgraph: int, claim: Claim, subset: Subset, graph: Graph, threads: int
    ) -> _Partition:
        self.partitions.append(_Partition(graph, precision_of(claim, self.options)))
        return self.partitions[-1]
