"""Padding with a constant, or with the mirrored edge."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, literal, stack
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import MirrorMode, MirrorPadParams
from delegate.kernels.copies import lower_padding
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import MOVED, Movement, Signature, register
from delegate.symbolic import greater, same


def margins_of(node: Node) -> list[tuple[int, int]]:
    amounts = node.integers(1)
    require(len(amounts) == 2 * node.input(0).rank, "it needs two amounts for each axis")
    require(all(amount >= 0 for amount in amounts), "its amounts must not be negative")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


class Margins(Movement):
    signature = Signature(MOVED, (2, 2), static=(1,), same_quantization=True)

    def shapes(self, node: Node) -> list[Shape]:
        pairs = zip(node.input(0).shape, margins_of(node), strict=True)
        return [tuple(size + sum(margins) for size, margins in pairs)]


@register("PAD", "PADV2")
class Pad(Margins):
    signature = Signature(MOVED, (2, 3), static=(1,), same_quantization=True)

    def shapes(self, node: Node) -> list[Shape]:
        filler = node.optional(2)
        require(filler is None or same(filler.size, 1), "it must pad with a single value")
        return super().shapes(node)

    def reference(self, node: Node, *values: Any) -> Array:
        x: Array = values[0]
        fill = values[2].item() if node.optional(2) else numerics.zero_of(node.output)
        return np.pad(x, margins_of(node), constant_values=fill) if x.ndim else x

    def lower(self, node: Node, lowering: Lowering) -> None:
        lower_padding(lowering, node.input(0), node.output, margins_of(node), node.optional(2))

    def in_epilogue(
        self,
        k: TensorKernel,
        node: Node,
        position: Index,
        lanes: int,
        known: Mapping[Tensor, Value],
    ) -> Value:
        """Loads padded results inside another kernel, for zeros after the last axis only.

        A vector that they cut reads on into the next row.
        """
        source = node.input(0)
        size = source.shape[-1]
        row, column = divmod(position, node.output.shape[-1])
        inside = column < size
        if not (size % lanes == 0 and column.is_multiple_of(lanes)) and column.high + lanes > size:
            k.memory.allow_overread(source, lanes)
            columns = stack([literal(lane, INT32) for lane in range(lanes)]) + column.value
            inside = inside & (columns < size)
        stored = k.load(source, row * size + column.or_zero(column < size), lanes)
        result: Value = maths.where(inside, stored, numerics.zero_of(source))
        return result


@register("MIRROR_PAD")
class MirrorPad(Margins):
    def mode(self, node: Node) -> MirrorMode:
        return node.params_as(MirrorPadParams).mode

    def shapes(self, node: Node) -> list[Shape]:
        skipped = self.mode(node) is MirrorMode.REFLECT
        for size, margins in zip(node.input(0).shape, margins_of(node), strict=True):
            fits = all(margin == 0 or margin <= greater(size - skipped, 0) for margin in margins)
            require(fits, "it pads by more than it can mirror")
        return super().shapes(node)

    def reference(self, node: Node, *values: Any) -> Array:
        x: Array = values[0]
        mode: Any = self.mode(node).name.lower()
        return np.pad(x, margins_of(node), mode) if x.ndim else x

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output, margins = node.input(0), node.output, margins_of(node)
        repeated = int(self.mode(node) is MirrorMode.SYMMETRIC)  # whether the edge appears twice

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
