"""The geometry of a window that slides over an image, for convolutions and pools."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delegate.codegen.index import Index
from delegate.codegen.values import Condition
from delegate.graph import Array
from delegate.sizes import ceil_div
from delegate.symbolic import greater, is_fixed, typical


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
        end = self.source(self.outputs - 1, self.taps - 1) + 1
        return self.before, greater(end - self.size, 0)

    def trimmed(self) -> "WindowAxis":
        """Drops the taps that lie outside the image for every output. The axis has no dilation."""
        if not is_fixed(self.size, self.before, self.outputs):
            return self
        before = min(self.before, max(self.outputs - 1, 0) * self.stride)
        taps = min(self.taps - (self.before - before), self.size + before)
        return replace(self, taps=taps, before=before)

    @property
    def is_identity(self) -> bool:
        return (self.taps, self.stride, self.outputs) == (1, 1, self.size)


def tiles_along(extent: int, side: int) -> float:
    """How many tiles cover an axis. For a free one it is the mean, up to its typical length."""
    if is_fixed(extent):
        return ceil_div(extent, side)
    return (typical(extent) / 2 + (side - 1) / 2) / side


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
    """Yields what each tap sees at every output pixel of a batch of channels-last images."""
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
