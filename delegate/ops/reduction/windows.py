"""StableHLO's windows over any axes, and the ops that only spread and pad a tensor as those do."""

import itertools
import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.control import ReduceWindowParams
from delegate.graph.limits import MAX_EXTENT, MAX_WINDOW_STEP, check_tensor
from delegate.graph.params import InteriorPadParams, WindowFunctionParams
from delegate.kernels.reduce.spread import SpreadAxis, reduce_windows
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.ops.base import ANY, MOVED, Op, Reads, Signature, fixed, register
from delegate.ops.combiners import COMBINERS, Combine
from delegate.symbolic import same

# What the stock kernel takes each op of a window's subgraph for, and each of the older op's names.
FUNCTIONS = {
    **dict.fromkeys(("ADD", "STABLEHLO_ADD"), COMBINERS["STABLEHLO_ADD"]),
    **dict.fromkeys(("MUL", "STABLEHLO_MULTIPLY"), COMBINERS["STABLEHLO_MULTIPLY"]),
    **dict.fromkeys(("MAXIMUM", "STABLEHLO_MAXIMUM"), COMBINERS["STABLEHLO_MAXIMUM"]),
    **dict.fromkeys(("MINIMUM", "STABLEHLO_MINIMUM"), COMBINERS["STABLEHLO_MINIMUM"]),
}
LOGICAL_FUNCTIONS = {
    **dict.fromkeys(("ALL", "LOGICAL_AND", "STABLEHLO_AND"), operator.and_),
    **dict.fromkeys(("ANY", "LOGICAL_OR", "STABLEHLO_OR"), operator.or_),
}


class Windows(Op):
    """An op that spreads out its input, pads it, and reduces each window of the result."""

    reads = Reads.STORED
    filler = 1  # the input that fills the gaps and the margins, and starts each reduction

    @abstractmethod
    def axes(self, node: Node) -> list[SpreadAxis]: ...

    def combine(self, node: Node) -> Combine | None:
        """How a window's elements are combined, or None if it has only one."""
        return None

    def shapes(self, node: Node) -> list[Shape]:
        require(node.input(0).rank, "its input must have an axis")
        require(same(node.input(self.filler).size, 1), "it must fill with a single value")
        axes = self.axes(node)
        for axis in axes:
            steps = axis.spacing, axis.stride, axis.dilation
            fits = min(*steps, axis.taps) > 0 and max(steps) <= MAX_WINDOW_STEP
            require(fits, f"its windows and steps must be from 1 to {MAX_WINDOW_STEP:,}")
            require(abs(axis.before) + abs(axis.after) < MAX_EXTENT // 2, "it pads by too much")
            check_tensor("bool", (axis.spread + max(axis.before, 0) + max(axis.after, 0),))
        return [tuple(axis.outputs for axis in axes)]

    def work(self, node: Node) -> int:
        return node.output.size * math.prod(axis.taps for axis in self.axes(node))

    def reference(self, node: Node, *values: Any) -> Array:
        x, filler, axes = values[0], values[self.filler].reshape(()), self.axes(node)
        x, filler = (each.astype(np.int32) if x.dtype == bool else each for each in (x, filler))
        padded = np.pad(x, [(0, 1)] * x.ndim, constant_values=filler)  # the last stands for a gap
        total, combine = filler, self.combine(node)
        for taps in itertools.product(*(range(axis.taps) for axis in axes)):
            seen = padded[np.ix_(*map(SpreadAxis.sources, axes, taps))]
            total = combine(total, seen) if combine else seen
        return np.asarray(numerics.wrapped(total, node.output.dtype))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, filler = node.input(0), node.input(self.filler)
        reduce_windows(lowering, source, filler, node.output, self.axes(node), self.combine(node))


class ReducedWindows(Windows):
    @abstractmethod
    def function(self, node: Node) -> str | None: ...

    def functions(self, node: Node) -> dict[str, Combine]:
        logical = {**FUNCTIONS, **LOGICAL_FUNCTIONS}
        return logical if node.output.dtype == "bool" else FUNCTIONS

    def combine(self, node: Node) -> Combine | None:
        return self.functions(node).get(str(self.function(node)))

    def check(self, node: Node) -> None:
        super().check(node)
        require(self.combine(node), f"it must reduce by one of {', '.join(self.functions(node))}")


def _per_axis(node: Node, position: int) -> Sequence[int]:
    values = fixed(node.integers(position))
    require(len(values) == node.input(0).rank, f"input {position} must have a number for each axis")
    return values


@register("STABLEHLO_REDUCE_WINDOW")
class StablehloReduceWindow(ReducedWindows):
    signature = Signature((*ANY, "int16"), (2, 2), asymmetric_int16=True)

    def function(self, node: Node) -> str | None:
        return node.params_as(ReduceWindowParams).combiner

    def axes(self, node: Node) -> list[SpreadAxis]:
        own = node.params_as(ReduceWindowParams)
        spreading = own.base_dilations, own.padding[::2], own.padding[1::2]
        window = own.window_dimensions, own.window_strides, own.window_dilations
        return list(map(SpreadAxis, node.input(0).shape, *spreading, *window))


@register("REDUCE_WINDOW")
class ReduceWindow(ReducedWindows):
    """The older form, whose windows' sizes, strides and dilations are inputs."""

    signature = Signature((*ANY, "int16"), (5, 5), static=(2, 3, 4), asymmetric_int16=True)

    def function(self, node: Node) -> str | None:
        return node.params_as(WindowFunctionParams).reduce_function.name

    def axes(self, node: Node) -> list[SpreadAxis]:
        windows = zip(node.input(0).shape, *(_per_axis(node, at) for at in (2, 3, 4)), strict=True)
        return [SpreadAxis(size, 1, 0, 0, *window) for size, *window in windows]


@register("STABLEHLO_PAD")
class StablehloPad(Windows):
    """Padding that may also lie between the elements, and that crops where it is negative."""

    signature = Signature(MOVED, (2, 2), asymmetric_int16=True)

    def axes(self, node: Node) -> list[SpreadAxis]:
        own = node.params_as(InteriorPadParams)
        spacings = [gap + 1 for gap in own.interior_padding]
        margins = own.edge_padding_low, own.edge_padding_high
        return list(map(SpreadAxis, node.input(0).shape, spacings, *margins))


@register("DILATE")
class Dilate(Windows):
    signature = Signature(MOVED, (3, 3), static=(1,), asymmetric_int16=True)
    filler = 2

    def axes(self, node: Node) -> list[SpreadAxis]:
        return list(map(SpreadAxis, node.input(0).shape, _per_axis(node, 1)))
