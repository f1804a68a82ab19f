"""The kernels that combine the elements along an axis, or along several.

A long axis is a cooperative reduction, which the threads of a split-K group share. A longer one is
cut into parts, which another launch combines.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import reduce

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import INT16, INT32, Kind, ScalarType
from delegate.codegen.split_k import cooperative_reduce, split_k_for, split_loop
from delegate.codegen.strips import Strips
from delegate.codegen.values import Value, convert, lane_numbers, literal
from delegate.graph import Shape, Tensor
from delegate.kernels.reduce import rows
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.symbolic import greater, is_fixed, lesser, typical

Read = Callable[[TensorKernel, Index, int], Value]  # of a position and a number of lanes
Write = Callable[[TensorKernel, Index, Value], None]

SHORT_ROW = 32
SPLIT_K_SHARE = 4  # a thread in a split-K group takes that much less than one that is alone
FAR_APART, STREAMS = 1024, 16  # a processor prefetches only so many runs that lie pages apart


@dataclass(frozen=True)
class Reducer:
    combine: Callable[[Number, Number], Number]
    float_identity: float
    int_identity: int
    steps_in_int16: int = 0  # how many elements a 16-bit total can take

    def identity(self, type_: ScalarType, lanes: int = 1) -> Value:
        if type_.kind is Kind.FLOAT:
            return literal(self.float_identity, type_, lanes)
        return literal(self.in_bits(type_.bits), type_, lanes)

    def in_bits(self, bits: int) -> int:
        """The identity among signed integers of that width."""
        most = 2 ** (bits - 1) - 1
        return min(max(self.int_identity, -most - 1), most)


SUM = Reducer(lambda a, b: a + b, 0, 0)
BYTE_SUM = replace(SUM, steps_in_int16=128)
PRODUCT = Reducer(lambda a, b: a * b, 1, 1)
MAXIMUM = Reducer(maths.maximum, -math.inf, -(2**63))
MINIMUM = Reducer(maths.minimum, math.inf, 2**63 - 1)


def read_from(tensor: Tensor) -> Read:
    return lambda k, position, lanes: k.load_real(tensor, position, lanes)


def read_stored(tensor: Tensor) -> Read:
    return lambda k, position, lanes: k.load(tensor, position, lanes)


def write_to(tensor: Tensor) -> Write:
    return lambda k, position, value: k.write(tensor, position, value)


def reduce_row(
    k: TensorKernel,
    reducer: Reducer,
    type_: ScalarType,
    length: int,
    read: Callable[[Index, int], Value],
) -> Value:
    """Reduces one row to its total. `read` takes a position in it, and a number of lanes."""
    return cooperative_reduce(k, reducer.combine, _own_total(k, reducer, type_, length, read))


def _own_total(
    k: TensorKernel,
    reducer: Reducer,
    type_: ScalarType,
    length: int,
    read: Callable[[Index, int], Value],
) -> Value:
    """Reduces this thread's share of a row."""
    lanes, chains = rows.row_vectors(k, length)
    identity = reducer.identity(type_, lanes)
    totals = [k.variable(identity) for _ in range(chains)]
    for at, _, chain, repeated in rows.along_row(k, length):
        value = read(at, lanes)
        if repeated:
            value = maths.where(lane_numbers(lanes) < repeated, identity, value)
        k.assign(totals[chain], reducer.combine(totals[chain], value))
    return across_lanes(reducer.combine, reduce(reducer.combine, totals))


def reduce_axes(
    lowering: Lowering,
    reducer: Reducer,
    type_: ScalarType,
    shape: Shape,
    axes: Collection[int],
    read: Read,
    write: Write,
) -> None:
    """Reduces any set of axes. Neighbouring ones are one run, and each run takes one pass."""
    marked = [(axis in axes, size) for axis, size in enumerate(shape) if size != 1]
    runs = [
        (reduced, math.prod(size for _, size in group))
        for reduced, group in itertools.groupby(marked, key=lambda pair: pair[0])
    ]
    if 0 in shape or not any(reduced for reduced, _ in runs):
        kept = math.prod(size for reduced, size in runs if not reduced)
        runs = [(True, int(0 not in shape)), (False, kept)]
    sizes = [size for _, size in runs]
    passes = [position for position, (reduced, _) in enumerate(runs) if reduced]
    for position in reversed(passes):
        around = split_at(tuple(sizes), position)
        sizes[position] = 1
        partial = lowering.scratch(tuple(sizes), type_.dtype)
        write_pass = write if position == passes[0] else write_to(partial)
        reduce_axis(lowering, reducer, type_, around, read, write_pass, straddles=True)
        read, reducer = read_from(partial), replace(reducer, steps_in_int16=0)


def reduce_axis(
    lowering: Lowering,
    reducer: Reducer,
    type_: ScalarType,
    shape: tuple[int, int, int],
    read: Read,
    write: Write,
    straddles: bool = False,
) -> None:
    """Reduces the middle axis of [outer, count, inner] to [outer, inner].

    A vector that is read lies along one axis, unless `straddles` lets it run on past that.
    """
    (outer, count, inner), schedule = shape, lowering.schedule
    is_row = inner == 1 and count != 0
    if is_row and straddles and rows.are_short(lowering.target, outer, count, SHORT_ROW):
        with lowering.kernel() as k:
            for row, columns in rows.across_rows(k, outer, count, lambda *at: read(k, *at)):
                identity = reducer.identity(type_, schedule.lanes)
                write(k, row, reduce(reducer.combine, columns, identity))
        return
    chunk = schedule.reduction_chunk * (schedule.lanes if is_row else 1)
    if schedule.split_k > 1:
        chunk = chunk * schedule.split_k // SPLIT_K_SHARE
    if schedule.has_own_cache and typical(inner) >= FAR_APART and typical(count) > 4 * STREAMS:
        chunk = STREAMS
    narrows = reducer.steps_in_int16 and lowering.target.limits.narrow_lanes and not is_row
    if narrows:
        chunk = min(chunk, reducer.steps_in_int16)
    if not is_fixed(count):
        _reduce_free_axis(lowering, reducer, type_, shape, chunk, read, write, bool(narrows))
        return
    parts = max(ceil_div(count, chunk), 1)
    folds = math.gcd(count, schedule.lanes) if straddles and is_fixed(inner) else 1
    if folds > 1 and 1 < inner < schedule.lanes and count >= 16 * folds:
        parts = folds  # so many steps, side by side, fill whole vectors
        partial = lowering.scratch((outer, parts, inner), type_.dtype)
        folded = outer, count // folds, folds * inner
        reduce_axis(lowering, reducer, type_, folded, read, write_to(partial))
    else:
        partial = lowering.scratch((outer, parts, inner), type_.dtype)
        write_part = write if parts == 1 else write_to(partial)
        with lowering.kernel() as k:
            if is_row:
                chunk = ceil_div(count, parts * schedule.lanes) * schedule.lanes
                _along(k, reducer, type_, shape, (parts, chunk), read, write_part)
            else:
                split = parts, ceil_div(count, parts)
                _down(k, reducer, INT16 if narrows else type_, shape, split, read, write_part)
    if parts > 1:
        reducer = replace(reducer, steps_in_int16=0)
        reduce_axis(lowering, reducer, type_, (outer, parts, inner), read_from(partial), write)


def _reduce_free_axis(
    lowering: Lowering,
    reducer: Reducer,
    type_: ScalarType,
    shape: tuple[int, int, int],
    chunk: int,
    read: Read,
    write: Write,
    narrows: bool,
) -> None:
    """Reduces an axis of any length in two passes: each chunk of it, and then their totals."""
    outer, count, inner = shape
    # The last chunk of a row takes the remainder too, so that it is never shorter than a vector.
    parts = greater(count // chunk, 1) if inner == 1 else ceil_div(count, chunk)
    totals, go = (
        lowering.scratch((outer, parts, inner), type_.dtype),
        _along if inner == 1 else _down,
    )

    def by_chunk() -> None:
        with lowering.kernel() as k:
            go(
                k,
                reducer,
                INT16 if narrows else type_,
                shape,
                (parts, chunk),
                read,
                write_to(totals),
            )

    def combine() -> None:
        with lowering.kernel() as k:
            go(k, reducer, type_, (outer, parts, inner), (1, parts), read_from(totals), write)

    lowering.by_cases(by_chunk, [totals])
    lowering.by_cases(combine, [totals])


def _along(
    k: TensorKernel,
    reducer: Reducer,
    type_: ScalarType,
    shape: tuple[int, int, int],
    split: tuple[int, int],
    read: Read,
    write: Write,
) -> None:
    """Reduces an axis that has nothing inside it, so that vectors run along it.

    `split` has the number of parts, and the length of each but the last.
    """
    (outer, count, _), (parts, chunk) = shape, split
    last = count - (parts - 1) * chunk
    size = split_k_for(k.schedule, outer * parts, chunk // k.schedule.lanes)
    with k.split_grid(outer, parts, size=size) as (row, part):
        total = k.variable(reducer.identity(type_))

        def reduce_part(first: Index, length: int) -> None:
            start = row * count + first
            own = _own_total(k, reducer, type_, length, lambda at, n: read(k, start + at, n))
            k.assign(total, own)

        if parts != 1:
            with k.when(part < parts - 1):
                reduce_part(part.known_within(parts - 1) * chunk, chunk)
        with k.when(part >= parts - 1):
            reduce_part(Index(count - last), last)
        combined = cooperative_reduce(k, reducer.combine, total)
        with k.when(k.split_k.lane < 1):
            write(k, row * parts + part, combined)


def _down(
    k: TensorKernel,
    reducer: Reducer,
    type_: ScalarType,
    shape: tuple[int, int, int],
    split: tuple[int, int],
    read: Read,
    write: Write,
) -> None:
    """Reduces an axis that has others inside it, with a total in each lane."""
    (outer, count, inner), (parts, chunk) = shape, split
    strips = Strips.of(k.schedule, inner, k.schedule.lanes * (2 if type_ is INT16 else 1))
    turns = lesser(chunk, count)
    size = split_k_for(k.schedule, outer * parts * strips.count, turns)
    with k.split_grid(outer, parts, strips.count, size=size, apart=True) as (row, part, strip):
        vectors = strips.vectors(strip)
        totals = [k.variable(reducer.identity(type_, lanes)) for _, lanes in vectors]
        with split_loop(k, turns) as turn, k.when(part * chunk + turn < count):
            first = (row * count + (part * chunk + turn).known_within(count)) * inner
            for (column, lanes), total in zip(vectors, totals, strict=True):
                k.assign(
                    total, reducer.combine(total, convert(read(k, first + column, lanes), type_))
                )
        for (column, _), total in zip(vectors, totals, strict=True):
            wide = convert(total, INT32) if type_ is INT16 else total
            combined = cooperative_reduce(k, reducer.combine, wide)
            with k.when(k.split_k.lane < 1):
                write(k, (row * parts + part) * inner + column, combined)


def sums_exactly(tensor: Tensor, count: int) -> bool:
    """Whether int32 holds the sum of so many quantized elements, with or without their zero."""
    quantized = numerics.quantization_of(tensor) is not None
    return quantized and count * 256 ** STORAGE[tensor.dtype].itemsize < 2**31


def stored_sum(tensor: Tensor) -> Reducer:
    return BYTE_SUM if tensor.dtype in numerics.EIGHT_BIT else SUM


def real_sum(tensor: Tensor, total: Value, count: Number) -> Number:
    """The sum of the numbers for which some stored elements stand, given their own sum."""
    assert tensor.quantization
    return maths.to_float(total - count * numerics.zero_of(tensor)) * tensor.quantization.scales[0]


def split_at(shape: Shape, axis: int) -> tuple[int, int, int]:
    """The number of elements before, along and after an axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
