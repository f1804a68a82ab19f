"""A transposed convolution, as one small implicit GEMM for each phase of the stride."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

from delegate.codegen.index import Index, flatten, unflatten
from delegate.codegen.values import Condition
from delegate.kernels.gemm import Gemm, Located, Source, lower_gemm
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis
from delegate.lowering.context import Lowering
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
        """The most taps that a phase has."""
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


def lower_transposed(
    lowering: Lowering,
    operands: Operands,
    axes: list[WindowAxis],
    channels: int,
    weight_strides: tuple[int, int],
) -> None:
    """Adds the launches of a transposed convolution with that many output channels.

    The axes are the forward convolution's. The strides run along flat taps and output channels.
    """
    batch, *sizes, depth = operands.source.shape
    splits = [Phases(axis) for axis in axes]
    phases, taps = tuple(x.stride for x in axes), tuple(split.taps for split in splits)
    tap_stride, column_stride = weight_strides

    def weights_at(group: Any, tap: Any) -> tuple[Any, Any]:
        flat, exists = 0, True
        for split, *at in zip(splits, unflatten(group, phases), unflatten(tap, taps), strict=True):
            own, is_there = split.tap(*at)
            flat, exists = own + flat * split.axis.taps, exists & is_there
        return flat * tap_stride, exists

    def source_at(group: Index, row: list[Index], tap: list[Index]) -> Source:
        each_axis = zip(splits, unflatten(group, phases), row[1:], tap, strict=True)
        at = [split.source(*rest) for split, *rest in each_axis]
        *inside, on_line = map(Index.within, at, sizes)
        line_exists = reduce(and_, inside, weights_at(group, flatten(tap, taps))[1])
        return Source(flatten([row[0], *at, 0], operands.source.shape), line_exists, on_line)

    def output_at(group: Index, row: list[Index]) -> Located:
        pixel = row[0]
        inside: Condition = True
        for split, phase, cell in zip(splits, unflatten(group, phases), row[1:], strict=True):
            target, size = split.target(phase, cell), split.axis.size
            pixel, inside = pixel * size + target, inside & target.within(size)
        return pixel * channels, inside

    gemm = Gemm(
        operands,
        groups=math.prod(phases),
        rows=(batch, *(split.cells for split in splits)),
        taps=taps,
        depth=depth,
        columns=channels,
        source_at=source_at,
        output_at=output_at,
        weight_sets=math.prod(phases),
        weights_at=weights_at,
        weight_strides=(1, column_stride),
    )
    lower_gemm(lowering, gemm)
