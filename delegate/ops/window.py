"""The geometry of a window that slides over an image, for convolutions and pools."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delegate.codegen.index import Index
from delegate.codegen.values import Condition
from delegate.errors import require
from delegate.graph import Array, Node
from delegate.graph.limits import MAX_WINDOW_STEP
from delegate.graph.params import Padding, PoolParams, WindowParams
from delegate.ops.base import check_positive
from delegate.sizes import ceil_div

AXIS_LETTERS = "dhw"


@dataclass(frozen=True)
class WindowAxis:
    """How the window moves along one axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int  # padding
    outputs: int

    @classmethod
    def identity(cls, size: int) -> "WindowAxis":
        return cls(size, taps=1, stride=1, dilation=1, before=0, outputs=size)

    def source(self, output: Any, tap: Any) -> Any:
        return output * self.stride + tap * self.dilation - self.before

    @property
    def margins(self) -> tuple[int, int]:
        """How far the windows reach outside the image, at each end."""
        return self.before, max(self.source(self.outputs - 1, self.taps - 1) + 1 - self.size, 0)

    def trimmed(self) -> "WindowAxis":
        """Without the taps that lie outside the image for every output. It has no dilation."""
        before = min(self.before, max(self.outputs - 1, 0) * self.stride)
        taps = min(self.taps - (self.before - before), self.size + before)
        return replace(self, taps=taps, before=before)

    @property
    def is_identity(self) -> bool:
        return (self.taps, self.stride, self.outputs) == (1, 1, self.size)


def check_window(node: Node) -> None:
    window = node.params_as(WindowParams)
    steps = {"stride": window.stride, "dilation": window.dilation}
    if isinstance(window, PoolParams):
        steps["filter"] = window.filter
    for prefix, sizes in steps.items():
        for letter, size in zip(AXIS_LETTERS[-len(sizes) :], sizes, strict=True):
            name, most = f"{prefix}_{letter}", MAX_WINDOW_STEP
            check_positive(name, size)
            require(size <= most, f"its {name} is {size:,}, past our limit of {most:,}")


def window_axes(node: Node, sizes: Sequence[int], taps: Sequence[int]) -> list[WindowAxis]:
    window, axes = node.params_as(WindowParams), []
    margins = node.fused_padding or [(0, 0)] * len(sizes)
    given = zip(sizes, taps, window.stride, window.dilation, margins, strict=True)
    for size, count, stride, dilation, (first, last) in given:
        require(count > 0, "its window is empty")
        padded, reach = size + first + last, (count - 1) * dilation + 1
        starts = padded if window.padding is Padding.SAME else padded - reach + 1
        outputs = max(ceil_div(starts, stride), 0)
        before = max((outputs - 1) * stride + reach - padded, 0) // 2
        axes.append(WindowAxis(size, count, stride, dilation, before + first, outputs))
    return axes


def locate(
    axes: Sequence[WindowAxis], batch: Index, outputs: Sequence[Index], taps: Sequence[Index | int]
) -> tuple[Index, Condition]:
    """The row-major input pixel under a tap, and whether it lies inside the image."""
    pixel: Index = batch
    inside: Condition = True
    for axis, output, tap in zip(axes, outputs, taps, strict=True):
        source = axis.source(output, tap)
        pixel, inside = pixel * axis.size + source, inside & source.within(axis.size)
    return pixel, inside


def shifted_images(
    image: Array, axes: Sequence[WindowAxis], fill: float = 0
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap, what it sees at every output pixel of a batch of channels-last images."""
    margins = [axis.margins for axis in axes]
    if np.any(margins):
        image = np.pad(image, [(0, 0), *margins, (0, 0)], constant_values=fill)
    for taps in itertools.product(*(range(axis.taps) for axis in axes)):
        starts = [tap * axis.dilation for axis, tap in zip(axes, taps, strict=True)]
        cuts = [
            slice(start, start + (axis.outputs - 1) * axis.stride + 1, axis.stride)
            for axis, start in zip(axes, starts, strict=True)
        ]
        yield taps, image[(slice(None), *cuts)]
