"""Copies a view whose last axis is not the one along which its source lies, in tiles.

Loads run along one axis and stores along the other, and each tile is transposed in registers.
"""

from collections.abc import Sequence

from delegate.codegen.index import Index, block_start
from delegate.codegen.permutations import deinterleave, interleave, transpose_squares
from delegate.codegen.values import Value
from delegate.graph import Tensor
from delegate.graph.walk import strides_of
from delegate.lowering.narrowing import Narrowing
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_within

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
    """A row of a tile lies along the source, and a column along the output."""
    narrowing, axis = Narrowing.of(k.target, source), strides.index(1)
    height, width, row_stride = shape[-1], shape[axis], strides[-1]
    column_stride = strides_of(shape)[axis]
    itemsize = STORAGE[source.dtype].itemsize
    # Where each store would straddle two cache lines, half a tile keeps fewer of them waiting.
    ragged = itemsize == 4 and column_stride % WIDEST_TILE and min(height, width) > WIDEST_TILE
    side = min(narrowing.lanes, WIDEST_TILE // 2 if ragged else WIDEST_TILE)
    rows, columns = (min(side, power_of_two_within(extent)) for extent in (height, width))
    # Along a short axis, one row or column follows another, and vectors run on through them.
    few_columns = width < rows and row_stride == width
    few_rows = height < columns and column_stride == height and not few_columns
    if few_columns:
        columns = width
    elif few_rows:
        rows = height
    else:
        side = columns = min(rows, columns)
        # Small elements take several squares, one under another, to fill a vector.
        rows = min(narrowing.lanes, power_of_two_within(height)) if side == WIDEST_TILE else side

    def copy_tile(read: Index, written: Index) -> None:
        def load(offset: int, lanes: int) -> Value:
            return narrowing.narrow(k.load(source, read + offset, lanes))

        if few_columns:
            vectors = deinterleave(k.limits, [load(i * rows, rows) for i in range(columns)])
        elif few_rows:
            vectors = interleave(k.limits, [load(i * row_stride, columns) for i in range(rows)])
        else:
            squares = [
                [load(j * row_stride, side) for j in range(i, rows, side)] for i in range(side)
            ]
            vectors = transpose_squares(k.limits, squares)
        for i, vector in enumerate(vectors):
            at = written + i * (columns if few_rows else column_stride)
            k.write(output, at, narrowing.widen(vector))

    outer = [each for each in range(len(shape) - 1) if each != axis]
    down, across = ceil_div(height, rows), ceil_div(width, columns)
    band_rows = 2 * BAND if ragged else _band_rows(itemsize, height, width, row_stride)
    bands = ceil_div(down, band_rows // rows)
    tiles = ceil_div(down, bands)
    with k.grid(*(shape[each] for each in outer), bands, across, tiles) as coordinates:
        *place, band, block, tile = coordinates
        with k.when(band * tiles + tile < down):
            row = block_start((band * tiles + tile).known_within(down), rows, height)
            column = block_start(block, columns, width)
            read, written = start + row * row_stride + column, column * column_stride + row
            for each, coordinate in zip(outer, place, strict=True):
                read += coordinate * strides[each]
                written += coordinate * strides_of(shape)[each]
            copy_tile(read, written)


def _band_rows(itemsize: int, height: int, width: int, row_stride: int) -> int:
    """How far down the tiles go, before they move across."""
    if height <= BAND // 2:  # short columns are best stored whole, one after another
        return BAND
    line = CACHE_LINE // itemsize
    # Rows that lie whole pages apart compete for the same few places in a cache.
    compete = row_stride * itemsize % PAGE == 0
    stream = line == WIDEST_TILE and width > BAND  # a few long rows are prefetched
    if compete or stream:
        return max(line, 2 * WIDEST_TILE * compete)
    return BAND * (2 if width * itemsize <= 4 * CACHE_LINE else 1)  # short rows leave more room
