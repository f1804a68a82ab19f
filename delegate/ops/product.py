"""The register-tiled matrix product behind convolutions, dense layers and matmul."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from delegate import numerics
from delegate.codegen import maths
from delegate.codegen.builder import ceil_div, pieces
from delegate.codegen.index import Index, flatten, unflatten
from delegate.codegen.target import Schedule
from delegate.codegen.values import Condition, Value, literal, stack
from delegate.graph import Array, Shape, Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.weighted import Operands

Located = tuple[Index, Condition]  # a position, and whether it exists


@dataclass(frozen=True)
class Product:
    """output[group, row, column] = sum over taps and depth of source * weights.

    The op says where each row lives, so windows, groups and batches need no copies.
    """

    operands: Operands
    groups: int
    rows: Shape
    taps: Shape
    depth: int
    columns: int
    source_at: Callable[[Index, list[Index], list[Index]], Located]  # of group, row and tap
    output_at: Callable[[Index, list[Index]], Located]  # of group and row
    weight_sets: int
    # Of weight set and flat tap, which are Index values or NumPy arrays.
    weights_at: Callable[[Any, Any], tuple[Any, Any]]
    weight_strides: tuple[int, int]  # along depth, and along columns
    weight_set_of: Callable[[Index], Index] = lambda group: group
    source_stride: int = 1  # along depth


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def lower_product(lowering: Lowering, product: Product) -> None:
    schedule, all_rows = lowering.schedule, math.prod(product.rows)
    # A tile that stays on one image row shares its vertical address arithmetic.
    span = product.rows[-1] if product.rows[-1] >= 4 * schedule.tile_rows else all_rows
    tile = _choose_tile(schedule, product, span)
    packed = _pack(lowering, product, tile)
    lines, tiles = all_rows // span, ceil_div(span, tile.rows)
    blocks = ceil_div(product.columns, tile.width)
    # Whichever operand is larger should pass through the cache only once.
    columns_outer = not schedule.coalesced and packed.size > product.operands.source.size
    extents = (blocks, lines, tiles) if columns_outer else (lines, tiles, blocks)
    with lowering.kernel() as k, k.grid(product.groups, *extents) as (group, *rest):
        block, line, first = rest if columns_outer else (rest[2], rest[0], rest[1])
        along = [first * tile.rows + row for row in range(tile.rows)]
        rows = [unflatten(line * span + each.clamped(span), product.rows) for each in along]
        k.hoist(*itertools.chain(*rows))
        sums = _accumulate(k, product, tile, packed, group, block, rows)
        for start, length in k.spans(block, tile.width, product.columns):
            for position, row, vectors in zip(along, rows, sums, strict=True):
                at, exists = product.output_at(group, row)
                with k.when((position < span) & exists):
                    for offset, lanes in pieces(length, tile.lanes):
                        total = vectors[offset // tile.lanes].part(offset % tile.lanes, lanes)
                        product.operands.write(k, at + start + offset, total)


def _choose_tile(schedule: Schedule, product: Product, span: int) -> Tile:
    lanes = schedule.lanes
    while lanes > 4 and lanes // 2 >= product.columns:
        lanes //= 2
    registers = schedule.tile_rows * schedule.tile_vectors
    lines = product.groups * math.prod(product.rows) // span

    def cost(tile: Tile) -> float:
        threads = lines * ceil_div(span, tile.rows) * ceil_div(product.columns, tile.width)
        arithmetic = max(tile.rows * tile.vectors, schedule.min_accumulators)
        return max(threads, schedule.min_threads) * (arithmetic + (tile.rows + tile.vectors) / 2)

    candidates = [
        Tile(rows, vectors, lanes)
        for rows in range(1, min(span, 8) + 1)
        for vectors in range(1, registers // rows + 1)
        if vectors < 4 or (rows + 1) * vectors <= registers  # the weights need registers too
    ]
    return min(candidates, key=cost)


def _accumulate(
    k: TensorKernel,
    product: Product,
    tile: Tile,
    packed: Tensor,
    group: Index,
    block: Index,
    rows: list[list[Index]],
) -> list[list[Value]]:
    operands, source = product.operands, product.operands.source
    zero = literal(0, operands.kind, tile.lanes)
    sums = [[k.variable(zero) for _ in range(tile.vectors)] for _ in rows]
    step = math.gcd(k.schedule.depth_lanes, k.schedule.lanes, product.depth)
    step = step if product.source_stride == 1 else 1
    with ExitStack() as loops:
        taps = [loops.enter_context(k.loop(count)) for count in product.taps]
        located = [product.source_at(group, row, taps) for row in rows]
        starts = [(at.or_zero(inside), inside) for at, inside in located]
        k.hoist(*itertools.chain(*starts))
        depth = loops.enter_context(k.loop(product.depth // step)) * step
        inputs = []
        for at, inside in starts:
            stored = k.load(source, at + depth * product.source_stride, step)
            inputs.append(maths.where(inside, operands.centred(source, stored), 0))
        weight_set, tap = product.weight_set_of(group), flatten(taps, product.taps)
        for lane in range(step):
            place = _packed_order(k.schedule, weight_set, tap, depth + lane, block)
            at = flatten([*place, 0], packed.shape)
            weights = [
                operands.centred(operands.weights, k.load(packed, at + offset, tile.lanes))
                for offset in range(0, tile.width, tile.lanes)
            ]
            for value, vectors in zip(inputs, sums, strict=True):
                for total, weight in zip(vectors, weights, strict=True):
                    k.assign(total, maths.multiply_add(value.part(lane), weight, total))
    return sums


def _packed_order(schedule: Schedule, weight_set: Any, tap: Any, depth: Any, block: Any) -> Any:
    """The order of the packed weights' axes. A block's columns always come last."""
    return (
        (weight_set, tap, depth, block) if schedule.coalesced else (weight_set, block, tap, depth)
    )


def _pack(lowering: Lowering, product: Product, tile: Tile) -> Tensor:
    """The weights in the order in which the kernel reads them, padded to whole blocks."""
    weights, schedule = product.operands.weights, lowering.schedule
    blocks = ceil_div(product.columns, tile.width)
    logical = (product.weight_sets, math.prod(product.taps), product.depth, blocks)
    order = _packed_order(schedule, 0, 1, 2, 3)
    shape = (*(logical[axis] for axis in order), tile.width)
    if weights.size == 0:
        return replace(weights, shape=shape, data=None)
    if weights.data is not None:
        padded = np.zeros((*logical[:3], blocks * tile.width), weights.dtype)
        padded[..., : product.columns] = _as_matrices(weights.data, product, logical[:2])
        data = padded.reshape(*logical, tile.width).transpose(*order, 4)
        return lowering.weights(np.ascontiguousarray(data), (order.index(0), order.index(3), 4))
    packed = lowering.scratch(shape, weights.dtype)
    with lowering.kernel() as k:
        for coordinates, lanes in k.sweep(shape):
            weight_set, tap, depth, block = (coordinates[order.index(axis)] for axis in range(4))
            first, exists = product.weights_at(weight_set, tap)
            first += depth * product.weight_strides[0]
            columns = [block * tile.width + coordinates[4] + lane for lane in range(lanes)]
            elements = [
                k.load_or(
                    weights,
                    first + column * product.weight_strides[1],
                    1,
                    exists & (column < product.columns),
                    numerics.zero_of(weights),
                )
                for column in columns
            ]
            k.write(packed, flatten(coordinates, shape), stack(elements))
    return packed


def _as_matrices(data: Array, product: Product, counts: Sequence[int]) -> Array:
    """Constant weights as [set, tap, depth, column]."""
    flat, matrix = np.ascontiguousarray(data).reshape(-1), (product.depth, product.columns)
    reach = sum((n - 1) * stride for n, stride in zip(matrix, product.weight_strides, strict=True))
    strides = [stride * flat.itemsize for stride in (1, *product.weight_strides)]
    from_each_start = as_strided(flat, (flat.size - reach, *matrix), strides)
    first, exists = product.weights_at(*np.indices(counts))
    # A tap that does not exist meets no input, so any finite weights will do for it.
    return from_each_start[np.where(exists, first, 0)]
