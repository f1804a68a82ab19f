"""Where the elements of a view lie in the tensor that holds them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from delegate.graph.tensor import Shape
from delegate.symbolic import exact_quotient, nonempty, surely_less

Digits = tuple[tuple[int, int], ...]  # extents with their strides, the slowest first


def merged(digits: Iterable[tuple[int, int]]) -> Digits:
    """The fewest digits that give the same positions."""
    kept: list[tuple[int, int]] = []
    for extent, stride in digits:
        if kept and kept[-1][1] == extent * stride and extent != 1:
            kept[-1] = kept[-1][0] * extent, stride
        elif extent != 1:
            kept.append((extent, stride))
    return tuple(kept)


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Walk(NamedTuple):
    """A strided view of a tensor: an offset, and for each axis its extents and strides.

    An axis has several digits where a reshape has joined axes that lie apart.
    """

    axes: tuple[Digits, ...]
    offset: int = 0

    @classmethod
    def strided(cls, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Walk:
        return cls(tuple(merged([pair]) for pair in zip(shape, strides, strict=True)), offset)

    @classmethod
    def dense(cls, shape: Shape) -> Walk:
        return cls.strided(shape, strides_of(shape))

    @classmethod
    def broadcast(cls, source: Shape, shape: Shape) -> Walk:
        padded = (1,) * (len(shape) - len(source)) + source
        pairs = zip(padded, strides_of(padded), strict=True)
        return cls.strided(shape, [stride * (extent not in (0, 1)) for extent, stride in pairs])

    @property
    def digits(self) -> Digits:
        return merged(digit for axis in self.axes for digit in axis)

    def stride(self, axis: int) -> int | None:
        """The stride of an axis, or None unless the steps along it are all the same."""
        digits = self.axes[axis] or ((1, 0),)
        return digits[0][1] if len(digits) == 1 else None

    def at(self, *coordinates: Any) -> Any:
        """The position of an element. The coordinates are Index values or numbers."""
        position = coordinates[0] * 0 + self.offset
        for coordinate, digits in zip(coordinates, self.axes, strict=True):
            for extent, stride in reversed(digits[1:]):
                coordinate, digit = divmod(coordinate, extent)
                position += digit * stride
            position += coordinate * (digits[0][1] if digits else 0)
        return position

    def reshaped(self, shape: Shape) -> Walk | None:
        return Walk.dense(shape).through(self)

    def through(self, view: Walk) -> Walk | None:
        """Composes this walk with the view that its tensor is.

        It gives None if digits cannot describe the result.
        """
        with nonempty(extent for walk in (self, view) for extent, _ in walk.digits):
            return self._through(view)

    def _through(self, view: Walk) -> Walk | None:
        inner = view.digits
        units = strides_of([extent for extent, _ in inner])
        reach = [self.offset // unit % n for unit, (n, _) in zip(units, inner, strict=True)]
        offset = view.offset + sum(at * x for at, (_, x) in zip(reach, inner, strict=True))
        axes = []
        for digits in self.axes:
            found: list[tuple[int, int]] = []
            for extent, stride in reversed(digits):
                while stride and extent not in (0, 1):
                    steps = (exact_quotient(stride, unit) if unit else None for unit in units)
                    number, step = next((x for x in enumerate(steps) if x[1]), (0, None))
                    if step is None or not surely_less(0, step):
                        return None
                    span, inner_stride = inner[number]
                    fits = surely_less((extent - 1) * step, span)
                    taken = extent if fits else span // step
                    reach[number] += (taken - 1) * step
                    uneven = taken in (0, 1) or exact_quotient(extent, taken) is None
                    if uneven or not surely_less(reach[number], span):  # it would carry
                        return None
                    found.append((taken, step * inner_stride))
                    extent, stride = extent // taken, stride * taken
                found.append((extent, 0))
            axes.append(merged(reversed(found)))
        return Walk(tuple(axes), offset)
