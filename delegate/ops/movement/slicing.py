"""Ops that cut pieces out of a tensor."""

import itertools
from typing import Any

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node
from delegate.graph.params import AxisParams, StridedSliceParams
from delegate.ops.base import ANY, MOVED, Signature, normalise_axis, register
from delegate.ops.movement.base import Strided


@register("SLICE")
class Slice(Strided):
    signature = Signature(MOVED, (3, 3), static=(1, 2))

    def views(self, node: Node, x: Array) -> list[Array]:
        cuts: list[Any] = []
        for extent, begin, size in zip(x.shape, node.integers(1), node.integers(2), strict=True):
            end = extent if size == -1 else begin + size
            require(0 <= begin <= end <= extent, f"{size} from {begin} does not fit in {extent}")
            cuts.append(slice(begin, end))
        return [x[(*cuts, ...)]]


@register("STRIDED_SLICE")
class StridedSlice(Strided):
    signature = Signature(MOVED, (4, 4), static=(1, 2, 3))

    def check(self, node: Node) -> None:
        super().check(node)
        # The stock kernel then also adds the offset to axes that it should take whole.
        params = node.params_as(StridedSliceParams)
        inserted = params.ellipsis_mask or params.new_axis_mask
        require(not (inserted and params.offset), "it has an offset, and inserts axes")
        if node.input(1).data is not None:
            self._check_masks(node)

    def _check_masks(self, node: Node) -> None:
        params = node.params_as(StridedSliceParams)
        inserted = params.ellipsis_mask | params.new_axis_mask
        require(not inserted >> node.input(1).size, "its masks mark more entries than it has")

    def views(self, node: Node, x: Array) -> list[Array]:
        self._check_masks(node)
        entries = list(zip(*map(node.integers, self.signature.static), strict=True))
        params = node.params_as(StridedSliceParams)

        def marked(mask: int, position: int) -> bool:
            return bool(mask >> position & 1)

        named = sum(
            not marked(params.ellipsis_mask | params.new_axis_mask, i) for i in range(len(entries))
        )
        cuts: list[Any] = []
        for position, (begin, end, stride) in enumerate(entries):
            if marked(params.ellipsis_mask, position):
                cuts += [slice(None)] * (x.ndim - named)
            elif marked(params.new_axis_mask, position):
                cuts.append(np.newaxis)
            else:
                extent = x.shape[sum(cut is not np.newaxis for cut in cuts)]
                given = None if marked(params.begin_mask, position) else begin
                first = slice(given, None, stride).indices(extent)[0]
                if marked(params.shrink_axis_mask, position):
                    cuts.append(first if given is None else given)
                else:
                    end += first if params.offset else 0
                    cuts.append(
                        slice(given, None if marked(params.end_mask, position) else end, stride)
                    )
        return [x[(*cuts, ...)]]


def _cut_along(x: Array, axis: int, sizes: list[int]) -> list[Array]:
    fits = min(sizes) >= 0 and sum(sizes) == x.shape[axis]
    require(fits, f"{x.shape[axis]} does not split into {sizes}")
    return np.split(x, list(itertools.accumulate(sizes[:-1])), axis)


@register("SPLIT")
class Split(Strided):
    signature = Signature(MOVED, (2, 2), outputs=None, static=(0,))
    source_position = 1

    def views(self, node: Node, x: Array) -> list[Array]:
        axis, count = normalise_axis(node.integers(0)[0], x.ndim), len(node.outputs)
        return _cut_along(x, axis, [x.shape[axis] // count] * count)


@register("SPLIT_V")
class SplitBySizes(Strided):
    signature = Signature((*ANY, "int16"), (3, 3), outputs=None, static=(1, 2))

    def views(self, node: Node, x: Array) -> list[Array]:
        axis, sizes = normalise_axis(node.integers(2)[0], x.ndim), node.integers(1)
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
        return _cut_along(x, axis, sizes)


@register("UNPACK")
class Unpack(Strided):
    signature = Signature(MOVED, outputs=None)

    def views(self, node: Node, x: Array) -> list[Array]:
        stacked = np.moveaxis(x, node.params_as(AxisParams).axis, 0)
        return [stacked[position, ...] for position in range(len(stacked))]
