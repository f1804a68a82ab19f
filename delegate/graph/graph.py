"""Nodes and graphs as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from delegate.errors import ModelError
from delegate.graph.params import Activation, Params
from delegate.graph.tensor import Array, Shape, Tensor, changed
from delegate.symbolic import Constraints, SymInt

Family = TypeVar("Family", bound=Params)


@dataclass(frozen=True)
class Destination:
    """A larger tensor in which a result is stored: runs of its elements lie `stride` apart."""

    tensor: Tensor
    offset: int
    run: int
    stride: int


class Origin(NamedTuple):
    """What a graph with symbolic shapes was made from."""

    whole: Graph  # before it was specialised
    shapes: tuple[Shape, ...]  # of its inputs, in the call that was the example
    values: Mapping[int, Array]  # of those that decide a shape, by position
    tuning: str  # the sizes that it is tuned for


@dataclass(frozen=True, eq=False)
class Node:
    """One op with its tensors and parameters, and what the passes have fused into it."""

    index: int
    op: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    params: Params = field(default_factory=Params)
    activation: Activation = Activation.NONE  # fused in the file
    intermediates: tuple[Tensor, ...] = ()  # they give the scales of values inside the op
    bodies: tuple[Graph, ...] = ()  # the subgraphs that it runs
    fault: str | None = None  # why the node could not be read, if it could not
    must_fold: bool = False  # it is a branch whose condition follows from shapes
    grows: bool = False  # it is a loop whose tensors change their shapes from turn to turn
    # The passes fill in the rest.
    epilogue: tuple[Node, ...] = ()  # elementwise nodes that run inside this node's kernel
    prologue: Node | None = None  # makes input 0 inside this node's kernel
    inner: tuple[Node, ...] = ()  # what it stands for, if a pass made it out of several nodes
    destination: Destination | None = None
    fused_padding: tuple[tuple[int, int], ...] = ()  # zeros before and after each axis of the image
    inputs_in_place: tuple[Tensor, ...] = ()  # their makers store them in this node's output
    in_place: bool = False  # nothing needs input 0 afterwards, so its output may overwrite it

    def params_as(self, family: type[Family]) -> Family:
        assert isinstance(self.params, family), f"{self} has no {family.__name__}"
        return self.params

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise ModelError(f"input {position} is missing")
        return tensor

    def integers(self, position: int) -> list[int]:
        """The values of an input that is known before the graph runs, flattened."""
        data = self.input(position).data
        if data is None:
            raise ModelError(f"input {position} must be known before the graph runs")
        return [each if isinstance(each, SymInt) else int(each) for each in data.flat]

    @property
    def present_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def is_folded(self) -> bool:
        return bool(self.outputs) and self.output.data is not None

    @property
    def members(self) -> tuple[Node, ...]:
        """The nodes that run in this node's kernel, in order."""
        return (*(self.prologue.members if self.prologue else ()), self, *self.epilogue)

    @property
    def result(self) -> Tensor:
        """The first output of the last member."""
        return self.members[-1].output

    @property
    def outside_inputs(self) -> list[Tensor]:
        """The tensors that the node's members read and none of them makes."""
        made = {member.output for member in self.members}
        read = (tensor for member in self.members for tensor in member.present_inputs)
        return [tensor for tensor in dict.fromkeys(read) if tensor not in made]

    def values(self, known: Mapping[Tensor, Array]) -> list[Array | None]:
        """Each input's value, from `known` or else as a constant."""
        return [known.get(tensor, tensor.data) if tensor else None for tensor in self.inputs]

    def reading(self, replacements: Mapping[Tensor, Tensor]) -> Node:
        """This node with some of its inputs replaced."""
        inputs = tuple(tensor and replacements.get(tensor, tensor) for tensor in self.inputs)
        return self if inputs == self.inputs else changed(self, inputs=inputs)

    def __str__(self) -> str:
        return f"node {self.index} ({self.op})"


@dataclass(frozen=True)
class Graph:
    """Nodes in an order in which they can run, with the tensors that go in and come out."""

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    handle: int = 0  # for a body: the number that tells its subgraph from the other live ones
    overwritable: tuple[Tensor, ...] = ()  # inputs that nothing outside it needs afterwards
    constraints: Constraints | None = None  # if any of its shapes is symbolic
    origin: Origin | None = None

    def needed_for(self, wanted: Iterable[Tensor]) -> Graph:
        """The graph of just the nodes and inputs from which the wanted tensors follow."""
        outputs, nodes = tuple(wanted), []
        needed: set[Tensor] = set(outputs)
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(node.present_inputs)
        return Graph(tuple(reversed(nodes)), tuple(x for x in self.inputs if x in needed), outputs)

    def renewed(self, node_index: int) -> Graph:
        """A copy of a body for one caller.

        Its tensors are our own, and its nodes bear the caller's index.
        """
        copies: dict[Tensor, Tensor] = {}

        def renew(tensors: Iterable[Any]) -> tuple[Any, ...]:
            return tuple(x and copies.setdefault(x, changed(x, index=-1)) for x in tensors)

        nodes = tuple(
            changed(x, index=node_index, inputs=renew(x.inputs), outputs=renew(x.outputs))
            for x in self.nodes
        )
        return replace(self, nodes=nodes, inputs=renew(self.inputs), outputs=renew(self.outputs))


def consumers_of(nodes: Iterable[Node]) -> defaultdict[Tensor, list[Node]]:
    consumers: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        fused = node.prologue or node.epilogue
        for tensor in node.outside_inputs if fused else dict.fromkeys(node.present_inputs):
            consumers[tensor].append(node)
    return consumers
