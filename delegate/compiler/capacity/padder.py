"""Collects a padded graph's nodes, the conditions under which it is right, and its extra inputs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from delegate import ops
from delegate.compiler.capacity.lengths import Actual, Lengths, Variation
from delegate.errors import require
from delegate.graph import Array, Graph, Node, Shape, Tensor, ValidLength
from delegate.graph.params import GatherParams, Params
from delegate.lowering import numerics

Check = Callable[[Actual], Any]
Feed = Callable[[Actual], Array]

SMALL_WORK = 100_000  # operations that take no longer than a call does


class ValidPart(NamedTuple):
    """The part of a tensor that is needed: one axis up to its valid length, and `margin` more."""

    axis: int
    margin: int = 0


class Fit(NamedTuple):
    """What it takes to run a padded graph at some true shapes."""

    feeds: list[Array]  # the extra inputs
    waste: float  # roughly the work that is done, over what the true shapes need


@dataclass(frozen=True)
class PaddedGraph:
    """A graph at a bucket's shapes, and the conditions under which it suits smaller ones."""

    graph: Graph
    variation: Variation
    checks: Sequence[Check]
    feeds: Sequence[Feed]
    work: Counter[tuple[Lengths, Lengths]]  # by the lengths that it should follow, and does

    def fit(self, exact: Graph, copy_cost: int) -> Fit:
        """Works out the extra inputs and the waste for a graph at its exact shapes.

        Raises ModelError unless the padded graph computes that one. `copy_cost` is for each element
        of the inputs and outputs.
        """
        actual, full = self.variation.actual(exact), self.variation.full
        require(all(check(actual) for check in self.checks), "it varies in a way not seen before")
        copied = (
            sum(x.size for x in (*each.inputs, *each.outputs)) for each in (exact, self.graph)
        )
        totals = [SMALL_WORK + copy_cost * size for size in copied]
        for both, work in self.work.items():
            for at, lengths in enumerate(both):
                shares = (actual.values[x] / full.values[x] for x in lengths if x is not None)
                totals[at] += int(work * math.prod(shares))
        return Fit([feed(actual) for feed in self.feeds], totals[1] / totals[0])


def corner(shape: Shape) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)


class Padder:
    """Builds a padded graph, as each op's rule adds its nodes."""

    def __init__(self, bucket: Graph, examples: Sequence[Graph]) -> None:
        self._bucket, self._variation = bucket, Variation(bucket, examples)
        self.full, self.lengths = self._variation.full, self._variation.lengths
        self.examples = list(filter(self._variation.fits_bucket, self._variation.examples))
        self.zeroed: set[Tensor] = set()  # those that are zero past the valid length of each row
        self._nodes, self._checks, self._feeds = list[Node](), list[Check](), dict[Tensor, Feed]()
        self._constants: dict[Tensor, Tensor] = {}
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self._parts: dict[Tensor, ValidPart | None] = {}
        self._work = Counter[tuple[Lengths, Lengths]]()

    def axes(self, tensor: Tensor) -> set[int]:
        """The axes of a tensor that vary."""
        return {axis for axis, number in enumerate(self.lengths[tensor]) if number is not None}

    def always(self, check: Check) -> bool:
        """Whether a check holds for the examples. If so, it becomes a condition."""
        if holds := all(map(check, self.examples)):
            self._checks.append(check)
        return holds

    def keeps_its_values(self, constant: Tensor) -> bool:
        """Whether the true constant is always the corner of the bucket's."""

        def is_corner(actual: Actual) -> bool:
            own, data = actual.tensors[constant], np.asarray(constant.data)
            return own.data is data or np.array_equal(np.asarray(own.data), data[corner(own.shape)])

        return self.always(is_corner)

    def feed(self, shape: Shape, dtype: str, make: Feed) -> Tensor:
        tensor = self.tensor(Tensor(dtype, shape), (None,) * len(shape))
        self._feeds[tensor] = make
        return tensor

    def tensor(self, like: Tensor, lengths: Lengths | None = None, **changes: Any) -> Tensor:
        made = replace(like, index=-1, data=None, is_variable=False, **changes)
        self.lengths[made] = self.lengths[like] if lengths is None else lengths
        return made

    def set_valid_part(self, tensor: Tensor, part: ValidPart | None) -> None:
        """Says which part of a tensor is needed, where None is all of it.

        By default that is the valid length of its first varying axis.
        """
        self._parts[tensor] = part

    def valid_part_of(self, tensor: Tensor) -> ValidPart | None:
        return self._parts[tensor]

    def add(self, node: Node, inputs: dict[int, Tensor] | None = None, skips: bool = True) -> None:
        """Adds a node, with some inputs replaced.

        `skips` tells if its kernels can skip unneeded results.
        """
        static, given = ops.lookup(node).signature.static, dict(enumerate(node.inputs))
        given |= inputs or {}
        own = (x if at in static or not x else self._operand(x) for at, x in given.items())
        self._nodes.append(replace(node, inputs=tuple(own)))
        for output in node.outputs:
            axes = self.axes(output)
            self._parts.setdefault(output, ValidPart(min(axes)) if axes else None)
        lengths, part = self.lengths[node.output], self._parts[node.output]
        followed = lengths[part.axis : part.axis + 1] if part and skips else ()
        self._work[lengths, followed] += ops.lookup(node).work(node)

    def insert(
        self,
        at: Node,
        op: str,
        inputs: Sequence[Tensor],
        output: Tensor,
        params: Params | None = None,
    ) -> Tensor:
        """Adds a node of our own, which bears the index of the one that it serves."""
        ops.check(node := Node(at.index, op, tuple(inputs), (output,), params or Params()))
        self.add(node)
        return output

    def masked(
        self, at: Node, tensor: Tensor, axes: Iterable[int], fill: Any, margin: int | None = None
    ) -> Tensor:
        """The tensor with a stored element as `fill` past the valid length of those axes.

        It is filled for that margin, or else throughout.
        """
        wanted = self.axes(tensor).intersection(axes)
        if tensor in self.zeroed and fill == numerics.zero_of(tensor):
            wanted.discard(tensor.rank - 1)
        if not wanted:
            return tensor
        filler = Tensor(tensor.dtype, (), -1, tensor.quantization, np.array(fill, tensor.dtype))
        for axis in sorted(wanted):
            result, others = self.tensor(tensor), self.axes(tensor) - wanted
            first = min(others, default=None) if margin is None else min(self.axes(tensor))
            part = None if first is None else ValidPart(first, (margin or 0) * (first in wanted))
            self.set_valid_part(result, part)
            tensor = self.insert(
                at, "SELECT_V2", (self._mask(tensor, axis), tensor, filler), result
            )
        return tensor

    def gather(self, at: Node, source: Tensor, axis: int, table: Feed, output: Tensor) -> Tensor:
        indices = self.feed((output.shape[axis],), "int32", lambda x: table(x).astype(np.int32))
        return self.insert(at, "GATHER", (source, indices), output, GatherParams(axis, 0))

    def finish(self) -> PaddedGraph:
        parts = {
            tensor: (number, part)
            for tensor, part in self._parts.items()
            if part and tensor.size and (number := self.lengths[tensor][part.axis]) is not None
        }
        slots = list(dict.fromkeys((number, part.margin) for number, part in parts.values()))

        def count(actual: Actual) -> Array:
            return np.array([actual.values[at] + margin for at, margin in slots] or [0], np.int32)

        counts, valid = self.feed((max(len(slots), 1),), "int32", count), {}
        for tensor, (number, (axis, margin)) in parts.items():
            unit, period = (math.prod(tensor.shape[at:]) for at in (axis + 1, axis))
            slot = slots.index((number, margin))
            valid[tensor] = ValidLength(counts, slot, unit, period, period < tensor.size)
        inputs = (*self._bucket.inputs, *self._feeds)
        graph = Graph(tuple(self._nodes), inputs, self._bucket.outputs, valid_lengths=valid)
        feeds = list(self._feeds.values())
        return PaddedGraph(graph, self._variation, self._checks, feeds, self._work)

    def _mask(self, tensor: Tensor, axis: int) -> Tensor:
        key = number, later = self.lengths[tensor][axis], tensor.rank - axis - 1
        assert number is not None
        if key not in self._masks:
            places = np.arange(tensor.shape[axis]).reshape(-1, *[1] * later)
            self._masks[key] = self.feed(places.shape, "bool", lambda x: places < x.values[number])
        return self._masks[key]

    def _operand(self, tensor: Tensor) -> Tensor:
        """The tensor that a padded node reads for one of its inputs.

        A constant that follows from the shapes becomes an extra input.
        """

        def padded(actual: Actual) -> Array:
            own, data = actual.tensors[tensor], np.zeros(tensor.shape, tensor.dtype)
            data[corner(own.shape)] = own.data
            return data

        if tensor.data is None or tensor not in self.full.tensors:
            return tensor
        if tensor not in self._constants:
            self._constants[tensor] = tensor
            if not self.keeps_its_values(tensor):
                scales = tensor.quantization
                plain = tensor.dtype != "int4" and not (scales and scales.per_channel)
                require(plain, "its weights depend on its shapes")
                self._constants[tensor] = self.tensor(tensor)
                self._feeds[self._constants[tensor]] = padded
        return self._constants[tensor]
