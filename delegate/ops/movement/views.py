"""Ops that reshape, reorder or repeat the elements of one tensor."""

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import BlockParams, ReshapeParams, SqueezeParams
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


@register("RESHAPE")
class Reshape(Strided):
    signature = Signature(RESHAPED, (1, 2), static=(1,), asymmetric_int16=True)
    fusion = Fusion.NONE  # alone it needs no launch

    def views(self, node: Node, x: Array) -> list[Array]:
        given = node.optional(1)
        if given and given.rank == 1:
            shape = node.integers(1)
        else:  # old files keep the shape in the options, where [0] means a scalar
            stored = node.params_as(ReshapeParams).new_shape
            shape = [] if stored == (0,) else list(stored)
        require(min(shape, default=0) >= -1, f"it cannot reshape to {shape}")
        if x.size == 0 and -1 in shape and 0 in shape:
            others = np.prod([extent for extent in shape if extent > 0], dtype=int)
            shape[shape.index(-1)] = int(np.prod([n for n in x.shape if n], dtype=int) // others)
        return [x.reshape(shape)]


@register("SQUEEZE")
class Squeeze(Strided):
    signature = Signature(RESHAPED, asymmetric_int16=True)
    fusion = Fusion.NONE

    def views(self, node: Node, x: Array) -> list[Array]:
        axes = {normalise_axis(axis, x.ndim) for axis in node.params_as(SqueezeParams).squeeze_dims}
        return [x.squeeze(tuple(axes) or None)]


@register("EXPAND_DIMS")
class ExpandDims(Strided):
    signature = Signature(RESHAPED, (2, 2), static=(1,), asymmetric_int16=True)
    fusion = Fusion.NONE

    def views(self, node: Node, x: Array) -> list[Array]:
        (axis,) = node.integers(1)
        return [np.expand_dims(x, axis)]


@register("TRANSPOSE")
class Transpose(Strided):
    signature = Signature(MOVED, (2, 2), static=(1,))

    def views(self, node: Node, x: Array) -> list[Array]:
        return [x.transpose(node.integers(1))]


@register("REVERSE_V2")
class Reverse(Strided):
    signature = Signature(MOVED, (2, 2), static=(1,))

    def views(self, node: Node, x: Array) -> list[Array]:
        return [np.flip(x, tuple(node.integers(1))) if x.ndim else x]


@register("BROADCAST_TO")
class BroadcastTo(Strided):
    signature = Signature(MOVED, (2, 2), static=(1,))

    def views(self, node: Node, x: Array) -> list[Array]:
        return [np.broadcast_to(x, node.integers(1))]


@register("TILE")
class Repeat(Strided):
    signature = Signature(MOVED, (2, 2), static=(1,))

    def views(self, node: Node, x: Array) -> list[Array]:
        pairs = list(zip(node.integers(1), x.shape, strict=True))
        spaced = np.expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))
        return [np.broadcast_to(spaced, [extent for pair in pairs for extent in pair])]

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

    def views(self, node: Node, x: Array) -> list[Array]:
        (batch, height, width, channels), block = x.shape, node.params_as(BlockParams).block_size
        return [x.reshape(batch, height, width, block, block, channels // block**2).swapaxes(2, 3)]

    def shapes(self, node: Node) -> list[Shape]:
        ((batch, height, block, width, _, channels),) = super().shapes(node)
        return [(batch, height * block, width * block, channels)]


@register("SPACE_TO_DEPTH")
class SpaceToDepth(BlockShuffle):
    def views(self, node: Node, x: Array) -> list[Array]:
        (batch, height, width, channels), block = x.shape, node.params_as(BlockParams).block_size
        cells = x.reshape(batch, height // block, block, width // block, block, channels)
        return [cells.swapaxes(2, 3)]

    def shapes(self, node: Node) -> list[Shape]:
        ((batch, height, width, block, _, channels),) = super().shapes(node)
        return [(batch, height, width, block * block * channels)]
