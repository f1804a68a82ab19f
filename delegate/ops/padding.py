"""Padding with a constant, or with the mirrored edge."""

import math
from typing import Any

import numpy as np

from delegate import numerics
from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.values import Condition, stack
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.lowering.context import Lowering
from delegate.ops.base import ANY, Op, register


def _margins(node: Node) -> list[tuple[int, int]]:
    amounts = node.integers(1)
    require(len(amounts) == 2 * node.input(0).rank, "it needs two amounts for each axis")
    require(min(amounts, default=0) >= 0, "its amounts must not be negative")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _merged_axes(node: Node) -> list[tuple[int, int, int]]:
    """Each axis as (before, size, after), with unpadded ones merged into the one outside them."""
    axes = [(0, 1, 0)]
    for size, (before, after) in zip(node.input(0).shape, _margins(node), strict=True):
        if before or after:
            axes.append((before, size, after))
        else:
            axes[-1] = axes[-1][0] * size, axes[-1][1] * size, axes[-1][2] * size
    return axes


class Padding(Op):
    types = ANY
    arity: tuple[int, int] = (2, 2)
    static_inputs = (1,)
    reads_real_numbers = False
    keeps_quantization = True

    def shapes(self, node: Node) -> list[Shape]:
        pairs = zip(node.input(0).shape, _margins(node), strict=True)
        return [tuple(size + sum(margins) for size, margins in pairs)]


@register("PAD", "PADV2")
class Pad(Padding):
    arity = (2, 3)

    def shapes(self, node: Node) -> list[Shape]:
        filler = node.optional(2)
        require(filler is None or filler.size == 1, "it must pad with a single value")
        return super().shapes(node)

    def reference(self, node: Node, *values: Any) -> Array:
        x: Array = values[0]
        fill = values[2].item() if node.optional(2) else numerics.zero_of(node.output)
        return np.pad(x, _margins(node), constant_values=fill) if x.ndim else x

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, filler, axes = node.input(0), node.optional(2), _merged_axes(node)
        shape = [sum(axis) for axis in axes]
        with lowering.kernel() as k:
            fill = k.load(filler, Index()) if filler else numerics.zero_of(node.output)
            # No vector may lie partly in the padding.
            for coordinates, lanes in k.sweep(shape, run=math.gcd(*axes[-1][:2])):
                at = Index()
                inside: Condition = True
                for coordinate, (before, size, _) in zip(coordinates, axes, strict=True):
                    at = at * size + coordinate - before
                    inside = inside & (coordinate - before).within(size)
                value = k.load_or(source, at, lanes, inside, fill)
                k.write(node.output, flatten(coordinates, shape), value)


@register("MIRROR_PAD")
class MirrorPad(Padding):
    def check(self, node: Node) -> None:
        super().check(node)
        require(node.params["mode"] in ("REFLECT", "SYMMETRIC"), "its mode is unknown")

    def shapes(self, node: Node) -> list[Shape]:
        skipped = node.params["mode"] == "REFLECT"
        for size, margins in zip(node.input(0).shape, _margins(node), strict=True):
            require(max(margins) <= max(size - skipped, 0), "it pads by more than it can mirror")
        return super().shapes(node)

    def reference(self, node: Node, *values: Any) -> Array:
        x: Array = values[0]
        return np.pad(x, _margins(node), node.params["mode"].lower()) if x.ndim else x

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output, margins = node.input(0), node.output, _margins(node)
        repeated = int(node.params["mode"] == "SYMMETRIC")  # whether the edge appears twice

        def mirrored(coordinate: Index, size: int, before: int) -> Index:
            own = coordinate - before
            value = maths.where(own < 0, (-repeated - own).value, own.value)
            value = maths.where(own >= size, (2 * size - 2 + repeated - own).value, value)
            return own if own.within(size) is True else Index.bounded(value, 0, size - 1)

        def position(coordinates: list[Index]) -> Index:
            befores = (before for before, _ in margins)
            return flatten(list(map(mirrored, coordinates, source.shape, befores)), source.shape)

        with lowering.kernel() as k:
            for coordinates, lanes in k.sweep(output.shape):
                if margins and any(margins[-1]):
                    *outer, last = coordinates
                    value = stack(
                        [k.load(source, position([*outer, last + i])) for i in range(lanes)]
                    )
                else:
                    value = k.load(source, position(coordinates), lanes)
                k.write(output, flatten(coordinates, output.shape), value)
