"""Reduces windows along any axes of a tensor that is spread out and padded, with no copy of it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.codegen.values import Condition
from delegate.graph import Array, Tensor
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.symbolic import greater

UNROLLED_TAPS = 2  # along one axis


class SpreadAxis(NamedTuple):
    """An axis whose elements lie `spacing` apart between two margins, and the window along it."""

    size: int
    spacing: int = 1
    before: int = 0  # either margin crops if it is negative
    after: int = 0
    taps: int = 1
    stride: int = 1
    dilation: int = 1

    @property
    def spread(self) -> int:
        return greater((self.size - 1) * self.spacing + 1, 0)

    @property
    def outputs(self) -> int:
        room = self.before + self.spread + self.after - (self.taps - 1) * self.dilation
        return greater((room - 1) // self.stride + 1, 0)

    @property
    def is_identity(self) -> bool:
        return self == SpreadAxis(self.size, dilation=self.dilation)

    def sources(self, tap: int) -> Array:
        """The element under a tap for each output, or `size` where there is none."""
        places = np.arange(self.outputs) * self.stride + tap * self.dilation - self.before
        element, gap = np.divmod(places, self.spacing)
        return np.where((gap == 0) & (element >= 0) & (element < self.size), element, self.size)

    def source(self, output: Index, tap: Index) -> tuple[Index, Condition]:
        """The element under a tap for one output, and whether there is one."""
        element, gap = divmod(
            output * self.stride + tap * self.dilation - self.before, self.spacing
        )
        return element, element.within(self.size) & (gap < 1)


def reduce_windows(
    lowering: Lowering,
    source: Tensor,
    filler: Tensor,
    output: Tensor,
    axes: Sequence[SpreadAxis],
    combine: Callable[[Number, Number], Number] | None,
) -> None:
    """Starts each window's total from the filler, which also stands for each missing element."""
    with lowering.kernel() as k:
        for place, lanes in k.sweep(output.shape, run=0 if axes[-1].is_identity else 1):
            fill = k.load(filler, Index()).splat(lanes)
            total = k.variable(fill)
            with ExitStack() as nest:
                coordinates = []
                exists: Condition = True
                for axis, at in zip(axes, place, strict=True):
                    unroll = axis.taps if axis.taps <= UNROLLED_TAPS else 1
                    element, inside = axis.source(at, nest.enter_context(k.loop(axis.taps, unroll)))
                    coordinates.append(element)
                    exists &= inside
                value = k.load_or(source, flatten(coordinates, source.shape), lanes, exists, fill)
                k.assign(total, combine(total, value) if combine else value)
            k.write(output, flatten(place, output.shape), numerics.wrapped(total, output.dtype))
