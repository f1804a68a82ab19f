"""Chooses a GEMM's register tile and its split-K, and shares the tiles between threads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from delegate.codegen.index import Index
from delegate.codegen.split_k import starves
from delegate.kernels.gemm.problem import Gemm
from delegate.lowering.numerics import EIGHT_BIT
from delegate.lowering.storage import STORAGE, stored_bytes
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.process.forking import cached_property
from delegate.sizes import ceil_div, cover, power_of_two_from, power_of_two_within
from delegate.symbolic import assume_at_least, greater, is_fixed, typical
from delegate.targets.target import Schedule, Target

SHORTEST_LINE = 4  # a tile on one line of an image shares its bounds checks
MOST_SCATTERED_ROWS = 6  # otherwise each row has a pointer and a mask, and registers run out
SHORT_TILE = 4  # rows, for a free span that turns out shorter than the usual tile
TALLEST_FREE = 8  # rows of the usual tile, so that this is rare
MANY_WEIGHTS, MANY_ROWS = 100_000, 5040  # those rows divide into tiles of any height
# What a GPU's thread spends besides its products, in multiply-adds of vectors: on its addresses,
# on storing each vector, and on passing each one to its split-K group.
THREAD_COST, STORE_COST, PASSING_COST = 16, 8, 4
ODD_BYTES_COST = 1.05  # of a tile whose last four bytes in a row are narrowed and stored alone
MOST_PASSED_SUMS = 2048  # that a group passes through shared memory, in half of the least there is
CACHED_BYTES = 384 << 10  # of one operand, that a core's cache holds beside a part of the other
STRIP_VECTORS, STRIPS_PER_WORKER = 1024, 6
CROSSING_COST = 4  # of a byte that another core has just written, over one of weights


@dataclass(frozen=True)
class Tile:
    """The part of a GEMM's output that one thread keeps in registers."""

    rows: int
    width: int  # in columns
    vectors: tuple[tuple[int, int], ...]  # each one's first column and lanes
    span: int  # how many rows are tiled as one run
    split_k: int = 1  # how many threads each sum a part of its depth
    repeats_rows: bool = False  # the span may be shorter than the tile, whose last row then repeats

    @cached_property
    def slots(self) -> list[tuple[int, int]]:
        """Where each vector lies among a step's packed weights, and its lanes."""
        widths = [lanes for _, lanes in self.vectors]
        return [(sum(widths[:i]), lanes) for i, lanes in enumerate(widths)]

    @property
    def stride(self) -> int:
        """How many packed weights a step has. Padding keeps every vector aligned."""
        return len(self.vectors) * self.vectors[0][1]


class Microkernel(NamedTuple):
    """What the choice of a tile needs to know of a microkernel."""

    narrowest: int = 1  # vector
    spare_vectors: int = 0  # of sums, for each row
    operand_registers: float = 1
    sum_registers: float = 1
    rows_together: int = 1  # that one instruction serves
    unpacking: int = 0  # the further registers, and the instructions, for each vector of weights
    step: int = 1  # the depth that one instruction covers
    turn: int = 0  # the depth in a turn of its `depth_loop`, or 0 if split-K cannot share that


class _Shape(NamedTuple):
    groups: int
    rows: tuple[int, ...]
    columns: int
    on_one_line: bool = False
    taps: int = 1
    depth: int = 1
    has_free_span: bool = False
    stores_bytes: bool = False


def span_of(rows: tuple[int, ...], on_one_line: bool) -> int:
    return rows[-1] if on_one_line or typical(rows[-1]) >= SHORTEST_LINE else math.prod(rows)


def tile_for(schedule: Schedule, gemm: Gemm, needs: Microkernel) -> Tile:
    weights, width = gemm.operands.weights, 0
    span, rows = span_of(gemm.rows, gemm.prologue is not None), tuple(map(typical, gemm.rows))
    shape = _Shape(typical(gemm.groups), rows, typical(gemm.columns), gemm.prologue is not None)
    stores_bytes = gemm.operands.output.dtype in EIGHT_BIT
    shape = shape._replace(has_free_span=not is_fixed(span), stores_bytes=stores_bytes)
    if schedule.lockstep:
        shape = shape._replace(taps=math.prod(gemm.taps), depth=typical(gemm.depth))
    elif weights.data is not None and weights.size >= MANY_WEIGHTS:
        # The width decides the packing, so it must be the same whatever the rows are.
        tall = _Shape(1, (MANY_ROWS,), gemm.columns, stores_bytes=stores_bytes)
        width = _cheapest_tile(replace(schedule, workers=1), tall, needs, 0).width
    if not is_fixed(gemm.columns):
        width = min(schedule.lanes, power_of_two_within(shape.columns))
        shape = shape._replace(columns=ceil_div(shape.columns, width) * width)
    return fitted(gemm, replace(_cheapest_tile(schedule, shape, needs, width), span=span))


def fitted(gemm: Gemm, tile: Tile) -> Tile:
    """The tile, or a smaller one for the version that must take rows or columns however few."""
    if not assume_at_least(gemm.columns, tile.width) and not is_fixed(gemm.columns):
        tile = replace(tile, width=1, vectors=((0, 1),))
    if is_fixed(tile.span) or assume_at_least(tile.span, tile.rows):
        return tile
    if gemm.prologue:
        return replace(tile, rows=1)
    rows = min(tile.rows, SHORT_TILE)
    return replace(tile, rows=rows, span=math.prod(gemm.rows), repeats_rows=True)


@cache
def _cheapest_tile(schedule: Schedule, shape: _Shape, needs: Microkernel, only_width: int) -> Tile:
    full, columns, span = schedule.lanes, shape.columns, span_of(shape.rows, shape.on_one_line)
    most_rows = schedule.tile_rows if span == shape.rows[-1] else MOST_SCATTERED_ROWS
    most_rows = min(most_rows, TALLEST_FREE) if shape.has_free_span else most_rows
    widths = {min(count * full // 2, columns) for count in range(2, 17)}
    turns = shape.depth // needs.turn if needs.turn else 1
    candidates = [
        Tile(height, width, tuple(cover(width, full, needs.narrowest)), span, 1 << power)
        for width in ([only_width] if only_width else sorted(widths))
        if width in (only_width, columns)
        or width % full == 0
        or (not schedule.lockstep and full >= 16)
        for height in range(1, min(span, most_rows) + 1)
        for power in range(max(min(schedule.split_k, turns), 1).bit_length())
    ]
    fitting = [tile for tile in candidates if _fits(schedule, shape, needs, tile)]
    return min(fitting or candidates[:1], key=lambda tile: _cost(schedule, shape, needs, tile))


def _rows_summed(needs: Microkernel, tile: Tile) -> int:
    return ceil_div(tile.rows, needs.rows_together) * needs.rows_together


def _fits(schedule: Schedule, shape: _Shape, needs: Microkernel, tile: Tile) -> bool:
    count, rows = len(tile.vectors), _rows_summed(needs, tile)
    sums = rows * (count + needs.spare_vectors) * needs.sum_registers
    operands = (count + (rows if schedule.depth_lanes > 1 else 1)) * needs.operand_registers
    operands += count * needs.unpacking
    operands += rows / 4 * (shape.taps > 1)  # a window gives each row an address and a mask
    shares = tile.split_k == 1 or tile.rows * tile.stride * schedule.group_size <= MOST_PASSED_SUMS
    return shares and sums + operands <= schedule.registers


def _cost(schedule: Schedule, shape: _Shape, needs: Microkernel, tile: Tile) -> tuple[bool, float]:
    tiles = math.prod(shape.rows) // tile.span * ceil_div(tile.span, tile.rows)
    if shape.has_free_span:  # on average, half of a line's last tile is spare
        tiles = math.ceil(math.prod(shape.rows) * (1 / tile.rows + 0.5 / tile.span))
    blocks = ceil_div(shape.columns, tile.width)
    # Half a vector is often twice as fast as a whole one, but no narrower one is faster.
    size = sum(max(lanes / schedule.lanes, 0.5) for _, lanes in tile.vectors)
    size += needs.spare_vectors / 2
    waiting = schedule.min_accumulators / max(needs.operand_registers, 1)
    step = max(_rows_summed(needs, tile) * size, waiting)
    step += (tile.rows + 2 * size) * schedule.load_cost + size * needs.unpacking
    if not schedule.lockstep:
        step *= ODD_BYTES_COST if shape.stores_bytes and tile.width % 8 else 1
        return False, ceil_div(shape.groups * tiles * blocks, schedule.workers) * step
    down, across = choose_patch(schedule, tiles, blocks, tile.split_k)
    groups = shape.groups * ceil_div(tiles, down) * ceil_div(blocks, across)
    threads, turn = groups * schedule.group_size, needs.turn or shape.depth or 1
    whole, rest = divmod(shape.depth, turn)
    depth = shape.taps * (ceil_div(whole, tile.split_k) * turn + rest)
    stored = ceil_div(tile.rows, tile.split_k) * size
    passed = (tile.rows * size + stored * tile.split_k) * PASSING_COST * (tile.split_k > 1) / 2
    own = THREAD_COST + depth / needs.step * step + stored * STORE_COST + passed
    waits = schedule.split_k > 1 and starves(
        threads, depth // (needs.step * schedule.depth_lanes) + 8
    )
    return waits, max(threads / schedule.workers, 1) * own


def choose_patch(schedule: Schedule, tiles: int, blocks: int, split_k: int) -> tuple[int, int]:
    """How many tiles of rows and blocks of columns a group covers."""
    size = schedule.group_size // split_k

    def threads(across: int) -> int:
        return ceil_div(tiles, size // across) * ceil_div(blocks, across)

    wanted = min(schedule.patch_blocks, power_of_two_from(blocks), size)
    options = [1 << power for power in range(size.bit_length())]
    fewest = min(map(threads, options))
    # The wanted shape, unless it would leave many of its threads with nothing new to do.
    fair = [across for across in options if threads(across) <= 1.1 * fewest]
    across = min(fair, key=lambda each: abs(math.log2(each / wanted)))
    return size // across, across


class WorkItem(NamedTuple):
    """One tile of the output."""

    group: Index
    line: Index
    number: Index  # among the tiles of rows on that line
    block: Index  # of columns
    turn: Index = Index()  # among the tiles that meet this block one after another, on a processor
    turns: int = 1
    start: Index = Index()  # its first row


def _counts(gemm: Gemm, tile: Tile) -> tuple[int, int, int]:
    """Counts the lines, the tiles on each, and the blocks."""
    blocks = ceil_div(gemm.columns, tile.width)
    return math.prod(gemm.rows) // tile.span, ceil_div(tile.span, tile.rows), blocks


def strip_length(target: Target, gemm: Gemm, tile: Tile) -> int:
    """How many rows a prologue computes at once.

    A longer strip loads fewer of its neighbours' inputs, but must not need more tiles in all.
    """
    if not is_fixed(tile.span):
        return tile.rows
    schedule, (lines, tiles, _) = target.schedule, _counts(gemm, tile)
    room = min(STRIP_VECTORS * 4 * schedule.lanes, target.limits.private_bytes)
    row_bytes = gemm.depth * STORAGE[gemm.operands.source.dtype].itemsize
    for strips in range(ceil_div(STRIPS_PER_WORKER * schedule.workers, typical(lines)), tiles):
        length = ceil_div(tile.span, strips)
        if length * row_bytes <= room and strips * ceil_div(length, tile.rows) == tiles:
            return length
    return tile.rows


def patch_of(schedule: Schedule, gemm: Gemm, tile: Tile) -> tuple[int, int]:
    lines, tiles, blocks = _counts(gemm, tile)
    return choose_patch(schedule, typical(lines * tiles), typical(blocks), tile.split_k)


@contextmanager
def over_work_groups(k: TensorKernel, gemm: Gemm, tile: Tile) -> Iterator[WorkItem]:
    """Gives each tile a thread or a split-K group, where threads run in lockstep.

    A work group covers a patch of the output.
    """
    (lines, tiles, blocks), patch = _counts(gemm, tile), patch_of(k.schedule, gemm, tile)
    group, flat, block = k.patches(
        gemm.groups, lines * tiles, blocks, patch=patch, split_k=tile.split_k
    )
    yield WorkItem(group, *divmod(flat, tiles), block)


@contextmanager
def over_loops(k: TensorKernel, gemm: Gemm, tile: Tile) -> Iterator[WorkItem]:
    """Orders the tiles for threads that loop over many, as a processor's do.

    Tiles whose inputs fit its cache together meet each block in turn.
    """
    (lines, tiles, blocks), operands = _counts(gemm, tile), gemm.operands
    source, weights = stored_bytes(operands.source), stored_bytes(operands.weights)
    count = lines * tiles
    if typical(weights) <= min(typical(source), CACHED_BYTES):
        with k.grid(lines, gemm.groups, tiles, blocks) as (line, group, number, block):
            yield WorkItem(group, line, number, block)
        return
    bands, workers = greater(ceil_div(source // gemm.groups, CACHED_BYTES), 1), k.schedule.workers
    activations = typical(source + stored_bytes(operands.output))
    if typical(weights) * (workers - 1) <= CROSSING_COST * activations and typical(count) > workers:
        bands = ceil_div(bands, workers) * workers  # each thread then keeps to its own rows
    turns = ceil_div(count, bands)
    if turns == count:
        with k.grid(gemm.groups, blocks, lines, tiles) as (group, block, line, number):
            yield WorkItem(group, line, number, block, turn=line * tiles + number, turns=turns)
        return
    with k.grid(gemm.groups, ceil_div(count, turns), blocks, turns) as (group, band, block, turn):
        flat = band * turns + turn
        with k.when(flat < count):
            line, number = divmod(flat.known_within(count), tiles)
            yield WorkItem(group, line, number, block, turn=turn, turns=turns)
