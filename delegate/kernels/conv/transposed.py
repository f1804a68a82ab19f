"""Which taps and inputs reach each output of a transposed convolution."""

import math
from dataclasses import dataclass
from typing import Any

from delegate.codegen.index import Index
from delegate.kernels.window import WindowAxis
from delegate.sizes import ceil_div


@dataclass(frozen=True)
class Phases:
    """One axis of the output, cut into cells of one stride. Each phase has one place in a cell.

    Taps that lie a `period` apart reach the same place. If the dilation shares a factor with the
    stride, the period is shorter than the stride, and the phases past it have no taps.
    """

    axis: WindowAxis

    @property
    def period(self) -> int:
        return self.axis.stride // math.gcd(self.axis.stride, self.axis.dilation)

    @property
    def taps(self) -> int:
        """The most that a phase has."""
        return ceil_div(self.axis.taps, self.period)

    @property
    def cells(self) -> int:
        return ceil_div(self.axis.before % self.axis.stride + self.axis.size, self.axis.stride)

    def tap(self, phase: Any, step: Any) -> tuple[Any, Any]:
        """One of a phase's taps, and whether it exists."""
        tap = step * self.period + phase
        return tap, (tap < self.axis.taps) & (phase < self.period)

    def source(self, phase: Index, cell: Index, step: Index) -> Index:
        axis = self.axis
        behind = (step * self.period + phase % self.period) * axis.dilation // axis.stride
        return cell + axis.before // axis.stride - behind

    def target(self, phase: Index, cell: Index) -> Index:
        axis, (spare, first) = self.axis, divmod(phase, self.period)
        place = first * axis.dilation % axis.stride + spare
        return cell * axis.stride + place - axis.before % axis.stride
