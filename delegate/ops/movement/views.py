"""Ops that reshape, reorder or repeat the elements of one tensor."""

import math

from delegate.errors import require
from delegate.graph import Node, Shape
from delegate.graph.params import BlockParams, ReshapeParams, SqueezeParams
from delegate.graph.strided_view import StridedView
from delegate.ops.base import (
    ANY,
    MOVED,
    RESHAPED,
    Fusion,
    Signature,
    check_positive,
    normalise_axis,
    register,
)
from delegate.ops.movement.base import Strided
from delegate.symbolic import is_fixed, same, same_shape


@register("RESHAPE")
class Reshape(Strided):
    signature = Signature(RESHAPED, (1, 2), static=(1,), asymmetric_int16=True)
    fusion = Fusion.NONE  # alone it needs no launch

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        given = node.optional(1)
        if given and given.rank == 1:
            shape = node.integers(1)
        else:  # old files keep the shape in the options, where [0] means a scalar
            stored = node.params_as(ReshapeParams).new_shape
            shape = [] if stored == (0,) else list(stored)
        valid = all(extent >= (-1 if is_fixed(extent) else 0) for extent in shape)
        require(valid and shape.count(-1) < 2, f"it cannot reshape to {shape}")
        if -1 in shape:
            # Where both shapes have a zero, the stock kernel goes by their other extents.
            sizes = [n for n in x.shape if n] if 0 in shape and 0 in x.shape else x.shape
            others = math.prod(extent for extent in shape if extent not in (0, -1))
            shape[shape.index(-1)] = math.prod(sizes) // others
        return [x.reshaped(shape)]


@register("SQUEEZE")
class Squeeze(Strided):
    signature = Signature(RESHAPED, asymmetric_int16=True)
    fusion = Fusion.NONE

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        axes = {normalise_axis(axis, x.rank) for axis in node.params_as(SqueezeParams).squeeze_dims}
        require(all(same(x.shape[axis], 1) for axis in axes), "it can remove only axes of size 1")
        axes = axes or {axis for axis, extent in enumerate(x.shape) if same(extent, 1)}
        return [x.picked([axis for axis in range(x.rank) if axis not in axes])]


@register("EXPAND_DIMS")
class ExpandDims(Strided):
    signature = Signature(RESHAPED, (2, 2), static=(1,), asymmetric_int16=True)
    fusion = Fusion.NONE

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        (axis,) = node.integers(1)
        return [x.repeated(normalise_axis(axis, x.rank + 1), 1)]


@register("TRANSPOSE")
class Transpose(Strided):
    signature = Signature(MOVED, (2, 2), static=(1,))

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        axes = [normalise_axis(axis, x.rank) for axis in node.integers(1)]
        require(sorted(axes) == [*range(x.rank)], f"{axes} is no order of its axes")
        return [x.picked(axes)]


@register("REVERSE_V2")
class Reverse(Strided):
    signature = Signature(MOVED, (2, 2), static=(1,))

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        axes = [normalise_axis(axis, x.rank) for axis in node.integers(1)] if x.rank else []
        require(len(axes) == len(set(axes)), "it names an axis twice")
        for axis in axes:
            x = x.cut(axis, x.shape[axis] - 1, x.shape[axis], -1)
        return [x]


@register("BROADCAST_TO")
class BroadcastTo(Strided):
    signature = Signature(MOVED, (2, 2), static=(1,))

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        return [x.broadcast(node.integers(1))]


@register("TILE")
class Repeat(Strided):
    signature = Signature(MOVED, (2, 2), static=(1,))

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        counts = node.integers(1)
        fits = len(counts) == x.rank and all(count >= 0 for count in counts)
        require(fits, f"it cannot repeat its axes {counts} times")
        for axis, count in enumerate(counts):
            x = x.repeated(2 * axis, count)
        return [x]

    def shapes(self, node: Node) -> list[Shape]:
        (paired,) = super().shapes(node)
        return [tuple(times * size for times, size in zip(paired[::2], paired[1::2], strict=True))]


class BlockShuffle(Strided):
    def check(self, node: Node) -> None:
        super().check(node)
        check_positive("block_size", node.params_as(BlockParams).block_size)


@register("DEPTH_TO_SPACE")
class DepthToSpace(BlockShuffle):
    signature = Signature((*ANY, "float16"))

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        (batch, height, width, channels), block = x.shape, node.params_as(BlockParams).block_size
        cells = x.reshaped((batch, height, width, block, block, int(channels) // block**2))
        return [cells.picked((0, 1, 3, 2, 4, 5))]

    def shapes(self, node: Node) -> list[Shape]:
        ((batch, height, block, width, _, channels),) = super().shapes(node)
        return [(batch, height * block, width * block, channels)]


@register("SPACE_TO_DEPTH")
class SpaceToDepth(BlockShuffle):
    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        (batch, height, width, channels), block = x.shape, node.params_as(BlockParams).block_size
        tiles = same_shape((height, width), (height // block * block, width // block * block))
        require(tiles, f"blocks of {block} do not tile its image")
        cells = x.reshaped((batch, height // block, block, width // block, block, channels))
        return [cells.picked((0, 1, 3, 2, 4, 5))]

    def shapes(self, node: Node) -> list[Shape]:
        ((batch, height, width, block, _, channels),) = super().shapes(node)
        return [(batch, height, width, block * block * channels)]
