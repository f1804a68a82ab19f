"""Lays out a product's weights in the order in which its kernel reads them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from delegate.codegen.builder import ceil_div
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.integer_products import NARROWEST, WORD, Dot4
from delegate.codegen.kernel import Storage
from delegate.codegen.scalars import INT32
from delegate.codegen.target import IntegerProducts
from delegate.codegen.values import stack
from delegate.graph import Array, Tensor
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.ops.product.description import Product
from delegate.ops.product.tiling import Tile
from delegate.ops.weighted import Operands

SET, TAP, STEP, BLOCK = range(4)
PANELS = (SET, BLOCK, TAP, STEP)  # a thread that loops reads one unbroken run
COALESCED = (SET, TAP, STEP, BLOCK)  # neighbouring threads read neighbouring weights


@dataclass(frozen=True)
class Packed:
    tensor: Tensor
    order: tuple[int, ...]

    def at(self, *coordinates: Any) -> Index:
        """Where the weights of a set, tap, step and block start."""
        return flatten([*(coordinates[axis] for axis in self.order), 0], self.tensor.shape)


@dataclass(frozen=True)
class Words:
    """How 8-bit operands are multiplied four at a time, with their zero points still in them.

    sum((s - s0) * (w - w0)) = sum(s * w) - w0 * sum(s) - s0 * sum(w - w0). The kernel sums the
    source if w0 is not zero, and the last term is a constant.
    """

    quads: Dot4
    weight_shift: int  # added to each weight, to give it the sign that the instruction needs
    source_zero: int
    weight_zero: int

    @classmethod
    def of(cls, lowering: Lowering, product: Product) -> "Words | None":
        operands, products = product.operands, lowering.target.limits.integer_products
        if not takes_words(lowering, operands, product.columns):
            return None
        if product.depth < WORD or product.source_stride != 1:
            return None
        source, weights = operands.source, operands.weights
        signed_source = lowering.allocator.of(source).storage is Storage.INT8
        signed_weights = {
            IntegerProducts.PAIRS: weights.dtype == "int8",
            IntegerProducts.MIXED_QUADS: not signed_source,
            IntegerProducts.LIKE_QUADS: signed_source,
        }[products]
        shift = 128 * ((weights.dtype == "int8") - signed_weights)
        source_zero = numerics.zero_of(source) + 128 * ((source.dtype == "int8") - signed_source)
        zero = numerics.zero_of(weights) + shift
        subtracted = zero if products is IntegerProducts.PAIRS else 0
        quads = Dot4(products, signed_source, signed_weights, subtracted)
        return cls(quads, shift, source_zero, zero - subtracted)


def takes_words(lowering: Lowering, operands: Operands, columns: int) -> bool:
    return (
        operands.accumulator is INT32
        and lowering.target.limits.integer_products is not IntegerProducts.PLAIN
        and operands.source.data is None
        and operands.source.size > 0
        and operands.weights.data is not None
        and columns >= NARROWEST
    )


def pack(lowering: Lowering, product: Product, tile: Tile) -> Packed:
    """A step is one index of the depth."""
    weights, order = product.operands.weights, _order(lowering)
    blocks = ceil_div(product.columns, tile.width)
    logical = (product.weight_sets, math.prod(product.taps), product.depth, blocks)
    shape = (*(logical[axis] for axis in order), tile.stride)
    if weights.size == 0:
        return Packed(replace(weights, shape=shape, data=None), order)
    if weights.data is not None:
        data = _matrices(product)[..., _columns(product, tile)].transpose(*order, 4)
        channel_axes = (order.index(SET), order.index(BLOCK), 4)
        return Packed(lowering.weights(weights, np.ascontiguousarray(data), channel_axes), order)
    packed = Packed(lowering.scratch(shape, weights.dtype), order)
    with lowering.kernel() as k, k.grid(*logical) as (weight_set, tap, depth, block):
        first, exists = product.weights_at(weight_set, tap)
        along_depth, along_columns = product.weight_strides
        first += (
            depth * along_depth + block_start(block, tile.width, product.columns) * along_columns
        )
        zero = numerics.zero_of(weights)
        for slot, (offset, lanes) in zip(tile.slots, tile.vectors, strict=True):
            step = lanes if along_columns == 1 else 1
            parts = [
                k.load_or(weights, first + column * along_columns, step, exists, zero)
                for column in range(offset, offset + lanes, step)
            ]
            k.write(packed.tensor, packed.at(weight_set, tap, depth, block) + slot, stack(parts))
    return packed


def pack_words(
    lowering: Lowering, product: Product, tile: Tile, words: Words
) -> tuple[Packed, Tensor]:
    """A step is one word. Also returns the constant term, by set, block and slot.

    The last word ends with the depth, so no read leaves the source. Any bytes of it that the
    word before has covered get weights that add nothing.
    """
    matrices, columns = _matrices(product), _columns(product, tile)
    zero = numerics.zero_of(product.operands.weights)
    sums = matrices.sum((TAP, STEP), np.int64) - zero * math.prod(matrices.shape[TAP:BLOCK])
    constant = (-words.source_zero * sums).astype(np.int32)[:, columns]
    stored = matrices.view(np.uint8) ^ np.uint8(words.weight_shift % 256)
    if rest := product.depth % WORD:
        nothing = words.quads.weight_zero % 256
        stored = np.insert(stored, [product.depth - rest] * (WORD - rest), nothing, axis=STEP)
    quads = stored.reshape(*stored.shape[:STEP], -1, WORD, product.columns).swapaxes(3, 4)
    data, order = np.ascontiguousarray(quads).view(np.int32)[..., 0], _order(lowering)
    data = np.ascontiguousarray(data[..., columns].transpose(*order, 4))
    return Packed(Tensor.constant(data), order), Tensor.constant(np.ascontiguousarray(constant))


def _order(lowering: Lowering) -> tuple[int, ...]:
    return PANELS if lowering.schedule.is_serial else COALESCED


def _columns(product: Product, tile: Tile) -> Array:
    """The column in each slot of each block."""
    offsets = [offset + lane for offset, lanes in tile.vectors for lane in range(lanes)]
    starts = np.minimum(np.arange(0, product.columns, tile.width), product.columns - tile.width)
    return starts[:, None] + np.resize(offsets, tile.stride)


def _matrices(product: Product) -> Array:
    """Constant weights as [set, tap, depth, column]."""
    flat = np.ascontiguousarray(product.operands.weights.data).reshape(-1)
    matrix = product.depth, product.columns
    reach = sum((n - 1) * stride for n, stride in zip(matrix, product.weight_strides, strict=True))
    strides = [stride * flat.itemsize for stride in (1, *product.weight_strides)]
    from_each_start = as_strided(flat, (flat.size - reach, *matrix), strides)
    first, exists = product.weights_at(*np.indices((product.weight_sets, math.prod(product.taps))))
    # A tap that does not exist meets no input, so any finite weights will do for it.
    return from_each_start[np.where(exists, first, 0)]
