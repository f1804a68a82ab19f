"""Copies that rearrange a tensor: strided views, transposes and padding."""

from collections.abc import Sequence
from functools import partial

from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.maths import where
from delegate.codegen.permutations import (
    deinterleave,
    interleave,
    load_scattered,
    transpose_squares,
)
from delegate.codegen.values import Condition, Value, literal
from delegate.graph import Shape, Tensor
from delegate.graph.walk import Walk, strides_of
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.narrowing import Narrowing
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.symbolic import fitting, gcd, is_fixed, typical


def copy_view(lowering: Lowering, source: Tensor, output: Tensor, walk: Walk) -> None:
    """Copies a strided view of the source into the output, or shares memory if it is the same."""
    shape, strides = map(list, zip(*(walk.digits or [(1, 1)]), strict=True))
    if (shape, strides) == ([source.size], [1]) and lowering.alias(output, source):
        return
    # The offset is an argument so that the outputs of a split share one kernel.
    unit = gcd(walk.offset, 16)

    def build(k: TensorKernel) -> None:
        start = k.argument(source.size // unit + 1) * unit
        if strides[-1] not in (0, 1) and 1 in strides:
            copy_in_tiles(k, source, output, start, shape, strides)
            return
        width = Narrowing.of(k.target, source).lanes if strides[-1] == 1 else 0
        for coordinates, lanes in k.sweep(shape, lanes=width):
            at = sum(map(Index.__mul__, coordinates, strides), start)
            value = _load_strided(k, source, at, lanes, strides[-1])
            k.write(output, flatten(coordinates, shape), value)

    lowering.launch(build, source, output, detail=walk, arguments=(walk.offset // unit,))


def _load_strided(k: TensorKernel, source: Tensor, at: Index, lanes: int, stride: int) -> Value:
    if stride == 1:
        return k.load(source, at, lanes)
    positions = [at + lane * stride for lane in range(lanes)]
    return load_scattered(k.limits, partial(k.load, source), positions)


WIDEST_TILE = 16
BAND = 128
CACHE_LINE, PAGE = 64, 4096


def copy_in_tiles(
    k: TensorKernel,
    source: Tensor,
    output: Tensor,
    start: Index,
    shape: Sequence[int],
    strides: Sequence[int],
) -> None:
    """Copies a view whose last axis is not the one along which its source lies: a transpose.

    A row of a tile lies along the source, and a column along the output. Loads run along one axis
    and stores along the other, and each tile is transposed in registers.
    """
    narrowing, axis = Narrowing.of(k.target, source), strides.index(1)
    height, width, row_stride = shape[-1], shape[axis], strides[-1]
    column_stride = strides_of(shape)[axis]
    itemsize = STORAGE[source.dtype].itemsize
    is_large = itemsize == 4 and min(typical(height), typical(width)) > WIDEST_TILE
    # Half a tile keeps fewer stores waiting, which pays where a few columns compete.
    crowded = is_large and _compete(gcd(column_stride) * itemsize) and typical(width) <= BAND // 2
    side = min(narrowing.lanes, WIDEST_TILE // 2 if crowded else WIDEST_TILE)
    if not is_fixed(height, width):  # a free axis that is shorter than a tile is copied slowly
        side = min(side, WIDEST_TILE // 2)
    rows, columns = (fitting(extent, side) for extent in (height, width))
    # Along a short axis, one row or column follows another, and vectors run on through them.
    few_columns = is_fixed(width) and width < rows and row_stride == width
    few_rows = is_fixed(height) and height < columns and column_stride == height and not few_columns
    if few_columns:
        columns = width
    elif few_rows:
        rows = height
    else:
        side = columns = min(rows, columns)
        # Small elements take several squares, one under another, to fill a vector.
        rows = fitting(height, narrowing.lanes) if side == WIDEST_TILE else side

    # Two cache lines of a column are best stored together, unless the whole column will be.
    is_whole = typical(height) <= BAND and not _compete(typical(row_stride) * itemsize)
    stacked = 2 if is_large and side == WIDEST_TILE <= height // 2 and not is_whole else 1

    def transposed(read: Index) -> list[Value]:
        def load(offset: int, lanes: int) -> Value:
            return narrowing.narrow(k.load(source, read + offset, lanes))

        if few_columns:
            return deinterleave(k.limits, [load(i * rows, rows) for i in range(columns)])
        if few_rows:
            return interleave(k.limits, [load(i * row_stride, columns) for i in range(rows)])
        squares = [[load(j * row_stride, side) for j in range(i, rows, side)] for i in range(side)]
        return transpose_squares(k.limits, squares)

    def copy_tile(read: Index, written: Index) -> None:
        tiles = [transposed(read + number * rows * row_stride) for number in range(stacked)]
        if stacked > 1:  # every load then comes before the first store
            tiles = [list(map(k.variable, vectors)) for vectors in tiles]
        for i, vectors in enumerate(zip(*tiles, strict=True)):
            at = written + i * (columns if few_rows else column_stride)
            for number, vector in enumerate(vectors):
                k.write(output, at + number * rows, narrowing.widen(vector))

    outer = [each for each in range(len(shape) - 1) if each != axis]
    tall = rows * stacked
    down, across = ceil_div(height, tall), ceil_div(width, columns)
    if crowded:
        band_rows = 2 * BAND
    elif stacked > 1:  # columns that are a quarter of a page apart already crowd a cache
        band_rows = tall * (1 + _compete(4 * gcd(column_stride) * itemsize))
    else:
        band_rows = _band_rows(itemsize, *map(typical, (height, width, row_stride)))
    bands = ceil_div(down, band_rows // tall)
    tiles = ceil_div(down, bands)
    with k.grid(*(shape[each] for each in outer), bands, across, tiles) as coordinates:
        *place, band, block, tile = coordinates
        with k.when(band * tiles + tile < down):
            row = block_start((band * tiles + tile).known_within(down), tall, height)
            column = block_start(block, columns, width)
            read, written = start + row * row_stride + column, column * column_stride + row
            for each, coordinate in zip(outer, place, strict=True):
                read += coordinate * strides[each]
                written += coordinate * strides_of(shape)[each]
            copy_tile(read, written)


def _compete(stride: int) -> bool:
    """Whether lines so many bytes apart compete for the same few places in a cache."""
    return stride % PAGE == 0


def _band_rows(itemsize: int, height: int, width: int, row_stride: int) -> int:
    """How far down the tiles go, before they move across."""
    short = BAND if itemsize == 4 else BAND // 2
    if height <= short:  # such columns are best stored whole, one after another
        return BAND
    line = CACHE_LINE // itemsize
    compete = _compete(row_stride * itemsize)
    stream = line == WIDEST_TILE and width > BAND  # a few long rows are prefetched
    if compete or stream:
        return max(line, 2 * WIDEST_TILE * compete)
    return BAND * (2 if width * itemsize <= 4 * CACHE_LINE else 1)  # short rows leave more room


def _merged_axes(shape: Shape, margins: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """Gives each axis as (before, size, after), with unpadded ones merged into the next outer."""
    axes = [(0, 1, 0)]
    for size, (before, after) in zip(shape, margins, strict=True):
        if before or after:
            axes.append((before, size, after))
        else:
            axes[-1] = axes[-1][0] * size, axes[-1][1] * size, axes[-1][2] * size
    return axes


def lower_padding(
    lowering: Lowering,
    source: Tensor,
    output: Tensor,
    margins: list[tuple[int, int]],
    filler: Tensor | None = None,
) -> None:
    """Copies the source into the middle of the output, and fills the margins.

    They get the filler's one element, or else the output's zero.
    """
    *outer, last = _merged_axes(source.shape, margins)
    shape = [sum(axis) for axis in (*outer, last)]
    with lowering.kernel() as k:
        zero = literal(numerics.zero_of(output), STORAGE[source.dtype].arithmetic)
        narrowing = Narrowing.of(k.target, source)
        fill = narrowing.narrow(k.load(filler, Index()) if filler else zero)
        # The margins and the middle of the last axis are swept apart, so no vector has both.
        # A free margin may be empty, so its vectors are no wider than its known factor.
        runs = [0 if part == 1 or is_fixed(size) else gcd(size) for part, size in enumerate(last)]
        counts = [
            k.blocks(size, run, narrowing.lanes) if size else 0
            for size, run in zip(last, runs, strict=True)
        ]
        with k.grid(*shape[:-1], sum(counts)) as (*coordinates, block):
            line = Index()
            inside: Condition = True
            for coordinate, (before, size, _) in zip(coordinates, outer, strict=True):
                line = line * size + coordinate - before
                inside = inside & (coordinate - before).within(size)
            for part in (part for part in range(3) if last[part]):
                own = block - sum(counts[:part])
                with k.when(own.within(counts[part])):
                    own = own.known_within(counts[part])
                    for column, lanes in k.vectors(own, last[part], runs[part], narrowing.lanes):
                        at, is_middle = line * last[1] + column, inside & (part == 1)
                        position = flatten([*coordinates, column + sum(last[:part])], shape)
                        value = narrowing.narrow(k.load(source, at.or_zero(is_middle), lanes))
                        value = where(is_middle, value, fill.splat(lanes))
                        k.write(output, position, narrowing.widen(value))
