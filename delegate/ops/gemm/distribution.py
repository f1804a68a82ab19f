"""Shares a GEMM's tiles between threads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from delegate.codegen.index import Index
from delegate.lowering.storage import stored_bytes
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.gemm.problem import Gemm
from delegate.ops.gemm.tiling import Tile, choose_patch
from delegate.sizes import ceil_div
from delegate.targets.target import Schedule

CACHED_BYTES = 384 << 10  # of one operand, that a core's cache holds beside a part of the other


class WorkItem(NamedTuple):
    """One tile of the output."""

    group: Index
    line: Index
    number: Index  # among the tiles of rows on that line
    block: Index  # of columns
    turn: Index = Index()  # among the tiles that meet this block one after another, on a processor
    turns: int = 1


def _counts(gemm: Gemm, tile: Tile) -> tuple[int, int, int]:
    """The lines, the tiles on each, and the blocks. A thread with a prologue takes all blocks."""
    blocks = 1 if gemm.prologue else ceil_div(gemm.columns, tile.width)
    return math.prod(gemm.rows) // tile.span, ceil_div(tile.span, tile.rows), blocks


def patch_of(schedule: Schedule, gemm: Gemm, tile: Tile) -> tuple[int, int]:
    lines, tiles, blocks = _counts(gemm, tile)
    return choose_patch(schedule, lines * tiles, blocks, tile.split_k)


@contextmanager
def over_work_groups(k: TensorKernel, gemm: Gemm, tile: Tile) -> Iterator[WorkItem]:
    """For a GPU: a team of threads for each tile, in groups that cover a patch of the output."""
    (lines, tiles, blocks), patch = _counts(gemm, tile), patch_of(k.schedule, gemm, tile)
    group, flat, block = k.patches(
        gemm.groups, lines * tiles, blocks, patch=patch, split_k=tile.split_k
    )
    yield WorkItem(group, *divmod(flat, tiles), block)


@contextmanager
def over_loops(k: TensorKernel, gemm: Gemm, tile: Tile) -> Iterator[WorkItem]:
    """For a processor. Tiles whose inputs fit its cache together meet each block in turn."""
    (lines, tiles, blocks), operands = _counts(gemm, tile), gemm.operands
    source, weights = stored_bytes(operands.source), stored_bytes(operands.weights)
    count = lines * tiles
    if weights <= min(source, CACHED_BYTES) or gemm.prologue:
        with k.grid(lines, gemm.groups, tiles, blocks) as (line, group, number, block):
            yield WorkItem(group, line, number, block)
        return
    turns = ceil_div(count, ceil_div(source // gemm.groups, CACHED_BYTES) or 1)
    if turns == count:
        with k.grid(gemm.groups, blocks, lines, tiles) as (group, block, line, number):
            yield WorkItem(group, line, number, block, turn=line * tiles + number, turns=turns)
        return
    with k.grid(gemm.groups, ceil_div(count, turns), blocks, turns) as (group, band, block, turn):
        flat = band * turns + turn
        with k.when(flat < count):
            line, number = divmod(flat.known_within(count), tiles)
            yield WorkItem(group, line, number, block, turn=turn, turns=turns)
