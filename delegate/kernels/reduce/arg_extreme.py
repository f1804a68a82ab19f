"""Kernels that find where an axis has its largest or smallest element: argmax and argmin."""

from collections.abc import Iterable, Iterator
from functools import partial

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import where
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, lane_numbers, literal
from delegate.graph import Tensor
from delegate.kernels.reduce import rows
from delegate.kernels.reduce.axis import (
    MAXIMUM,
    MINIMUM,
    SHORT_ROW,
    read_stored,
    reduce_axis,
    write_to,
)
from delegate.lowering.context import Lowering
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import typical


def lower_arg_extreme(
    lowering: Lowering, source: Tensor, output: Tensor, shape: tuple[int, int, int], largest: bool
) -> None:
    """Searches the middle axis of [outer, count, inner]. Ties go to the lowest index."""
    outer, count, inner = shape
    type_ = STORAGE[source.dtype].arithmetic
    is_short = inner == 1 and rows.are_short(lowering.target, outer, count, SHORT_ROW)
    if is_short or (inner != 1 and typical(count) <= lowering.schedule.reduction_chunk):
        with lowering.kernel() as k:
            _lane_by_lane(k, source, output, shape, largest)
        return
    best = lowering.scratch((outer, inner), type_.dtype)
    reducer, stored = MAXIMUM if largest else MINIMUM, read_stored(source)

    def index_if_best(k: TensorKernel, at: Index, lanes: int) -> Value:
        row, column = divmod(at, inner)
        row, index = divmod(row, count)
        wanted = k.load(best, row * inner + column, 1 if inner == 1 else lanes)
        indices = index.value + lane_numbers(lanes) if inner == 1 else index.value
        return where(maths.equal(k.load(source, at, lanes), wanted), indices, count)

    def write(k: TensorKernel, at: Index, index: Value) -> None:
        k.write(output, at, where(index < count, index, 0))  # all NaN matches nothing

    reduce_axis(lowering, reducer, type_, shape, stored, write_to(best))
    reduce_axis(lowering, MINIMUM, INT32, shape, index_if_best, write)


def _lane_by_lane(
    k: TensorKernel, source: Tensor, output: Tensor, shape: tuple[int, int, int], largest: bool
) -> None:
    """One pass, in which each lane finds a result of its own."""
    (outer, count, inner), reducer = shape, MAXIMUM if largest else MINIMUM

    def search(lanes: int, candidates: Iterable[tuple[Index, Value]]) -> Value:
        best = k.variable(reducer.identity(STORAGE[source.dtype].arithmetic, lanes))
        found = k.variable(literal(0, INT32, lanes))
        for index, x in candidates:
            k.assign(found, where(x > best if largest else x < best, index.value, found))
            k.assign(best, reducer.combine(best, x))
        return found

    def down(first: Index, lanes: int) -> Iterator[tuple[Index, Value]]:
        with k.loop(count) as index:
            yield index, k.load(source, first + index * inner, lanes)

    if inner == 1:
        for row, columns in rows.across_rows(k, outer, count, partial(k.load, source)):
            candidates = ((Index(index), x) for index, x in enumerate(columns))
            k.write(output, row, search(k.schedule.lanes, candidates))
        return
    for (row, column), lanes in k.sweep((outer, inner)):
        found = search(lanes, down(row * (count * inner) + column, lanes))
        k.write(output, row * inner + column, found)
