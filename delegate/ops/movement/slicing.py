"""Ops that cut pieces out of a tensor."""

import itertools

from delegate.errors import require
from delegate.graph import Node
from delegate.graph.params import AxisParams, StridedSliceParams
from delegate.graph.strided_view import StridedView
from delegate.ops.base import ANY, MOVED, Signature, normalise_axis, register
from delegate.ops.movement.base import Strided
from delegate.sizes import ceil_div
from delegate.symbolic import greater, lesser, same


@register("SLICE")
class Slice(Strided):
    signature = Signature(MOVED, (3, 3), static=(1, 2))

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        cuts = zip(x.shape, node.integers(1), node.integers(2), strict=True)
        for axis, (extent, begin, size) in enumerate(cuts):
            end = extent if size == -1 else begin + size
            require(0 <= begin <= end <= extent, f"{size} from {begin} does not fit in {extent}")
            x = x.cut(axis, begin, end - begin)
        return [x]


def _place(position: int | None, extent: int, step: int, is_end: bool) -> int:
    """Where one end of a slice lies on its axis, by Python's rules."""
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    if position is None:
        return high if is_end == (step > 0) else low
    return greater(position + extent, low) if position < 0 else lesser(position, high)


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

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        self._check_masks(node)
        entries = list(zip(*map(node.integers, self.signature.static), strict=True))
        params = node.params_as(StridedSliceParams)

        def marked(mask: int, position: int) -> bool:
            return bool(mask >> position & 1)

        named = sum(
            not marked(params.ellipsis_mask | params.new_axis_mask, i) for i in range(len(entries))
        )
        axis, skipped = 0, x.rank - named
        require(skipped >= 0, f"it slices {named} axes of {x.rank}")
        for position, (begin, end, step) in enumerate(entries):
            if marked(params.ellipsis_mask, position):
                axis += skipped
                continue
            if marked(params.new_axis_mask, position):
                x, axis = x.repeated(axis, 1), axis + 1
                continue
            extent, step = x.shape[axis], int(step)
            require(step, "its stride is 0")
            given = None if marked(params.begin_mask, position) else begin
            first = _place(given, extent, step, is_end=False)
            if marked(params.shrink_axis_mask, position):
                first = first if given is None else given + extent * (given < 0)
                require(0 <= first < extent, f"index {begin} does not fit in {extent}")
                x = x.at(axis, first)
                continue
            end += first if params.offset else 0
            last = _place(None if marked(params.end_mask, position) else end, extent, step, True)
            span = last - first if step > 0 else first - last
            x, axis = x.cut(axis, first, greater(ceil_div(span, abs(step)), 0), step), axis + 1
        return [x]


def _cut_along(x: StridedView, axis: int, sizes: list[int]) -> list[StridedView]:
    fits = all(size >= 0 for size in sizes) and same(sum(sizes), x.shape[axis])
    require(fits, f"{x.shape[axis]} does not split into {sizes}")
    starts = itertools.accumulate(sizes, initial=0)
    return [x.cut(axis, first, size) for first, size in zip(starts, sizes, strict=False)]


@register("SPLIT")
class Split(Strided):
    signature = Signature(MOVED, (2, 2), outputs=None, static=(0,))
    source_position = 1

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        axis, count = normalise_axis(node.integers(0)[0], x.rank), len(node.outputs)
        return _cut_along(x, axis, [x.shape[axis] // count] * count)


@register("SPLIT_V")
class SplitBySizes(Strided):
    signature = Signature((*ANY, "int16"), (3, 3), outputs=None, static=(1, 2))

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        axis, sizes = normalise_axis(node.integers(2)[0], x.rank), node.integers(1)
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
        return _cut_along(x, axis, sizes)


@register("UNPACK")
class Unpack(Strided):
    signature = Signature(MOVED, outputs=None)

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        axis = normalise_axis(node.params_as(AxisParams).axis, x.rank)
        return [x.at(axis, position) for position in range(x.shape[axis])]
