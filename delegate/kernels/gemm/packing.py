"""Lays out a GEMM's weights in the order in which its kernel reads them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.permutations import transpose_squares
from delegate.codegen.values import Value, stack
from delegate.graph import Array, Tensor, derive
from delegate.graph.tensor import Blocks
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiling import Tile
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.sizes import ceil_div
from delegate.symbolic import fitting
from delegate.targets.target import Schedule

SET, TAP, STEP, BLOCK = range(4)
PANELS = (SET, BLOCK, TAP, STEP)  # a thread that loops reads one unbroken run
COALESCED = (SET, TAP, STEP, BLOCK)  # neighbouring threads read neighbouring weights
SQUARE = 4  # elements a side, that every device can load at once


class Packed(NamedTuple):
    tensor: Tensor
    order: tuple[int, ...]

    def at(self, *coordinates: Any) -> Index:
        """Where the weights of a set, tap, step and block start."""
        return flatten([*(coordinates[axis] for axis in self.order), 0], self.tensor.shape)


@dataclass(frozen=True)
class InPlace:
    """Weights that are read where they lie, each vector of columns being unbroken there."""

    gemm: Gemm
    tile: Tile

    @property
    def tensor(self) -> Tensor:
        return self.gemm.operands.weights

    def at(self, weight_set: Index, tap: Index, step: Index, block: Index) -> Index:
        first, exists = self.gemm.weights_at(weight_set, tap)
        column = block_start(block, self.tile.width, self.gemm.columns)
        position: Index = first.or_zero(exists) + step * self.gemm.weight_strides[0] + column
        return position


def pack(lowering: Lowering, gemm: Gemm, tile: Tile) -> Packed:
    """Packs the weights for a tile, now or by a kernel. A step is one index of the depth."""
    weights, order = gemm.operands.weights, order_of(lowering.schedule)
    blocks = ceil_div(gemm.columns, tile.width)
    logical = (gemm.weight_sets, math.prod(gemm.taps), gemm.depth, blocks)
    shape = (*(logical[axis] for axis in order), tile.stride)
    if weights.size == 0:
        return Packed(replace(weights, shape=shape, data=None), order)
    if weights.data is not None:
        data = in_blocks(matrices_of(gemm), gemm, tile, order)
        channel_axes = (order.index(SET), order.index(BLOCK), 4)
        return Packed(lowering.weights(weights, data, channel_axes), order)
    packed = Packed(lowering.scratch(shape, weights.dtype), order)
    _pack_at_run_time(lowering, gemm, tile, packed)
    return packed


def _pack_at_run_time(lowering: Lowering, gemm: Gemm, tile: Tile, packed: Packed) -> None:
    weights, (along_depth, along_columns) = gemm.operands.weights, gemm.weight_strides
    # Transposed weights are read several steps at a time, and turned in squares.
    side = fitting(gemm.depth, SQUARE) if along_depth == 1 != along_columns else 1
    outer = gemm.weight_sets, math.prod(gemm.taps)
    inner = ceil_div(gemm.depth, side), ceil_div(gemm.columns, tile.width)
    direction = -1 if side > 1 else 1  # so that reading goes along the weights
    with lowering.kernel() as k, k.grid(*outer, *inner[::direction]) as (weight_set, tap, *rest):
        square, block = rest[::direction]
        first, exists = gemm.weights_at(weight_set, tap)
        depth = block_start(square, side, gemm.depth)
        first += depth * along_depth + block_start(block, tile.width, gemm.columns) * along_columns

        def load(column: int, lanes: int) -> Value:
            at = first + column * along_columns
            return k.load_or(weights, at, lanes, exists, numerics.zero_of(weights))

        for (slot, lanes), (offset, _) in zip(tile.slots, tile.vectors, strict=True):
            if along_columns == 1:
                steps = [load(offset, lanes)]
            else:
                columns = [load(offset + lane, side) for lane in range(lanes)]
                if k.limits.shuffles and 1 < side <= lanes:
                    steps = transpose_squares(k.limits, [columns[i::side] for i in range(side)])
                else:
                    steps = [stack([x.part(i) for x in columns]) for i in range(side)]
            for step, vector in enumerate(steps):
                k.write(
                    packed.tensor, packed.at(weight_set, tap, depth + step, block) + slot, vector
                )


def pack_words(lowering: Lowering, gemm: Gemm, tile: Tile, matrices: Array) -> Packed:
    """Packs narrow weights into words.

    A step is one int32 of each column, which holds its next few weights.
    """
    order = order_of(lowering.schedule)
    by_word = matrices.reshape(
        *matrices.shape[:STEP], -1, 4 // matrices.itemsize, matrices.shape[-1]
    )
    words = derive.contiguous(by_word.swapaxes(3, 4)).view(np.int32)[..., 0]
    return Packed(Tensor.constant(in_blocks(words, gemm, tile, order)), order)


def pack_sub_byte(lowering: Lowering, gemm: Gemm, tile: Tile, matrices: Array) -> Packed:
    """Packs sub-byte weights into words, with the next few of a column from the lowest bits up."""
    by_byte = derive.packed(matrices.swapaxes(2, 3), gemm.operands.weights.dtype).swapaxes(2, 3)
    return pack_words(lowering, gemm, tile, by_byte)


def in_blocks(matrices: Array, gemm: Gemm, tile: Tile, order: tuple[int, ...]) -> Array:
    """Cuts [set, tap, step, column] into blocks of columns, and lays those out in an order."""
    columns = columns_of(gemm, tile)
    return derive.rearranged(
        matrices, lambda x: np.ascontiguousarray(x[..., columns].transpose(*order, 4))
    )


def order_of(schedule: Schedule) -> tuple[int, ...]:
    return COALESCED if schedule.lockstep else PANELS


def columns_of(gemm: Gemm, tile: Tile) -> Array:
    """The column in each slot of each block."""
    offsets = [offset + lane for offset, lanes in tile.vectors for lane in range(lanes)]
    starts = np.minimum(np.arange(0, gemm.columns, tile.width), max(gemm.columns - tile.width, 0))
    return starts[:, None] + np.resize(offsets, tile.stride)


def matrices_of(gemm: Gemm) -> Array:
    """Constant weights as [set, tap, depth, column]."""
    matrix = gemm.depth, gemm.columns
    reach = sum((n - 1) * stride for n, stride in zip(matrix, gemm.weight_strides, strict=True))
    first, exists = gemm.weights_at(*np.indices((gemm.weight_sets, math.prod(gemm.taps))))

    def picked(elements: Array) -> Array:
        flat = np.ascontiguousarray(elements).reshape(-1)
        strides = [stride * flat.itemsize for stride in (1, *gemm.weight_strides)]
        from_each_start = as_strided(flat, (flat.size - reach, *matrix), strides)
        # A tap that does not exist meets no input, so any finite weights will do for it.
        return from_each_start[np.where(exists, first, 0)]

    return derive.rearranged(gemm.operands.weights.elements, picked)


def column_sums(gemm: Gemm) -> Array:
    """Sums each column of one matrix of constant weights.

    The weights count less their zero point, and times any block's scale.
    """
    weights = gemm.operands.weights
    if blocks := weights.blocks:
        by_block = weights.elements.reshape(gemm.columns, -1, blocks.size)
        return (np.einsum("cbw->cb", by_block, dtype=np.int32) * blocks.scales).sum(1)
    return derive.summed(matrices_of(gemm), (STEP,), numerics.zero_of(weights))


def heaviest(gemm: Gemm) -> int:
    """The most that one column's 8-bit weights can add up to, less their signs and zero point."""
    weights = gemm.operands.weights
    if weights.data is None or not weights.size:
        return 255 * math.prod(gemm.taps) * gemm.depth
    centred = matrices_of(gemm).astype(np.int16) - numerics.zero_of(weights)
    return int(abs(centred).sum((TAP, STEP), np.int64).max())


def pack_scales(gemm: Gemm, tile: Tile, blocks: Blocks) -> Tensor:
    """Packs the scales of blockwise weights, as [block of columns, block of weights, slot]."""
    columns = columns_of(gemm, tile)
    scales = derive.rearranged(blocks.scales, lambda x: x[columns].swapaxes(1, 2))
    return Tensor.constant(derive.contiguous(scales))
