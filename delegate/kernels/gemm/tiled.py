"""A register-tiled GEMM: a microkernel sums each tile of the output, and the epilogue stores it."""

import itertools
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten, unflatten
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.permutations import joined
from delegate.codegen.scalars import INT32
from delegate.codegen.split_k import gathered, split_loop
from delegate.codegen.values import Condition, Value, literal, stack
from delegate.graph import Tensor
from delegate.kernels.gemm.packing import Packed
from delegate.kernels.gemm.problem import Gemm, GemmAlgorithm, Located, Prologue
from delegate.kernels.gemm.tiling import Tile, WorkItem, over_loops, over_work_groups, strip_length
from delegate.lowering.context import Lowering
from delegate.lowering.numerics import EIGHT_BIT
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, cover
from delegate.symbolic import is_fixed, least, typical
from delegate.symbolic.integers import truth

UNROLLED_STEPS = 4  # a loop this short stalls a thread for longer than its body takes
FAR_BYTES = 1 << 17  # of weights, that are unlikely to be in a cache when their layer starts
UNCACHED_BYTES = 1 << 24  # of all weights, that no cache holds from one call to the next
LINE_BYTES, AHEAD_BYTES = 64, 6144

Rows = list[list[Index]]  # the coordinates of each of a tile's rows
Sums = Sequence[Sequence[Value]]  # by row, and by vector of columns


def by_lane(inputs: Value, exists: Condition, padding: int) -> Callable[[int, int], Value]:
    """Spreads one of a row's inputs over some lanes. x86 can mask a lone one as it spreads it."""
    if inputs.lanes == 1:
        return lambda _, lanes: maths.where(exists, inputs.splat(lanes), padding)
    masked = maths.where(exists, inputs, padding)
    return lambda lane, lanes: masked.part(lane).splat(lanes)


def _row(gemm: Gemm, tile: Tile, item: WorkItem, number: Index | int) -> list[Index]:
    """The coordinates of one of a tile's rows."""
    if tile.repeats_rows:
        return unflatten((item.number * tile.rows + number).clamped(tile.span), gemm.rows)
    return unflatten(item.start + number, gemm.rows)


class TiledGemm(GemmAlgorithm):
    """A GEMM in tiles.

    A subclass chooses the tile, packs the weights for it, and gives the microkernel.
    """

    skips_missing_lines = True  # whether a tap that is all padding may be jumped over
    detail: Hashable = None  # whatever else the weights' values decide of its code

    def __init__(self, lowering: Lowering, gemm: Gemm, tile: Tile) -> None:
        super().__init__(lowering, gemm)
        self.tile, self.blocks = tile, ceil_div(gemm.columns, tile.width)
        self.tensors: list[Tensor] = []  # those that it packs, which later layers have their own of

    @abstractmethod
    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        """Computes one tile's sums over all of K, each row's starting from the bias."""

    def lower(self) -> None:
        gemm, tile = self.gemm, self.tile
        self.lowering.remark = f"{tile.rows}x{tile.width} tile"
        self.lowering.remark += f", depth in {tile.split_k}" * (tile.split_k > 1)
        if gemm.operands.accumulator is INT32 and gemm.operands.output.dtype == "float32":
            self.lowering.remark += ", in integers"
        first = len(self.lowering.plan.launches)
        self._launch()
        # One row is too common to be computed several times over: it is a step of decoding.
        if tile.repeats_rows and tile.rows > 1 and not gemm.taps and least(tile.span) < 2:
            self.lowering.run_only_if(truth(tile.span - 2), first)
            self.tile = replace(tile, rows=1)
            self._launch()
            self.lowering.run_only_if(truth(1 - tile.span), first + 1)

    def _launch(self) -> None:
        gemm, tile = self.gemm, self.tile
        sizes = gemm.groups, gemm.rows, gemm.taps, gemm.depth, gemm.columns
        detail = type(self), tile, sizes, gemm.operands.accumulator, self.detail
        self.lowering.launch(self._build, *gemm.operands.tensors, *self.tensors, detail=detail)

    def _build(self, k: TensorKernel) -> None:
        gemm, tile = self.gemm, self.tile
        if gemm.prologue:
            self._in_strips(k, gemm.prologue)
            return
        distribute = over_work_groups if k.schedule.lockstep else over_loops
        with distribute(k, gemm, tile) as item:
            first = item.line * tile.span + block_start(item.number, tile.rows, tile.span)
            self._compute(k, item._replace(start=first))

    def _in_strips(self, k: TensorKernel, prologue: Prologue) -> None:
        """Computes the source for a strip of a line, and then all that strip's tiles."""
        gemm, tile = self.gemm, self.tile
        length = strip_length(k.target, gemm, tile)
        lines, strips = math.prod(gemm.rows) // tile.span, ceil_div(tile.span, length)
        with k.grid(lines, strips) as (line, strip):
            start = line * tile.span + block_start(strip, length, tile.span)
            first = unflatten(start, gemm.rows)
            k.hoist(*first)
            prologue(k, first, length)
            with k.loop(self.blocks) as block, k.loop(ceil_div(length, tile.rows)) as number:
                own = start + block_start(number, tile.rows, length)
                self._compute(k, WorkItem(Index(), line, number, block, start=own))

    def in_one_thread(self, k: TensorKernel) -> None:
        """Computes the whole product as a part of another kernel. Its rows have one axis."""
        gemm, tile = self.gemm, self.tile
        with (
            k.loop(gemm.groups) as group,
            k.loop(self.blocks) as block,
            k.loop(ceil_div(tile.span, tile.rows)) as number,
        ):
            start = block_start(number, tile.rows, tile.span)
            self._compute(k, WorkItem(group, Index(), number, block, start=start))

    @contextmanager
    def taps(
        self, k: TensorKernel, item: WorkItem, rows: Rows
    ) -> Iterator[tuple[Index, list[Located]]]:
        """Loops over the flat taps, with where every row's inputs start and whether they exist."""
        gemm = self.gemm
        with ExitStack() as nest:
            taps = [nest.enter_context(k.loop(count)) for count in gemm.taps]
            sources = [gemm.source_at(item.group, row, taps) for row in rows]
            skips = self.skips_missing_lines and self.tile.span == gemm.rows[-1]
            nest.enter_context(k.when(sources[0].line_exists if skips else True))
            starts = []
            for position, line_exists, exists_on_line in sources:
                exists = exists_on_line if skips else line_exists & exists_on_line
                starts.append((position.or_zero(exists), exists))
            k.hoist(*itertools.chain(*starts))
            yield flatten(taps, gemm.taps), starts

    def prefetch(self, k: TensorKernel, item: WorkItem, packed: Packed, at: Index) -> None:
        """Prefetches weights.

        While the tiles use one block, they share the fetching of the next.
        """
        tensor, data = packed.tensor, packed.tensor.data
        if not k.limits.prefetches or data is None or data.nbytes < FAR_BYTES:
            return
        line, ahead = LINE_BYTES // data.itemsize, math.prod(tensor.shape[2:])
        if self.gemm.reuse <= self.tile.rows and self.lowering.constant_bytes > UNCACHED_BYTES:
            # A tile that is alone fetches for itself, which pays only from main memory.
            ahead = AHEAD_BYTES // data.itemsize
        elif item.turns == 1:
            return
        lines = ceil_div(self.tile.stride, line)
        sharers = min(typical(item.turns), lines)
        for first in range(0, lines, sharers):
            k.memory.prefetch(tensor, at + ahead + (item.turn % sharers + first) * line)

    def depth_loop(self, k: TensorKernel, count: int) -> AbstractContextManager[Index]:
        """Loops over the depth, whose turns split-K shares between threads.

        Any of the depth outside the loop is summed `in_first_lane`.
        """
        short = (
            not k.schedule.hides_latency
            and math.prod(self.gemm.taps) > 1
            and is_fixed(count)
            and count <= UNROLLED_STEPS
        )
        return split_loop(k, count, unroll=count if short else 1)

    def in_first_lane(self, k: TensorKernel) -> AbstractContextManager[None]:
        """Builds code that only the first thread of a split-K group runs."""
        return k.when(k.split_k.lane < 1)

    def _compute(self, k: TensorKernel, item: WorkItem) -> None:
        gemm, tile, operands = self.gemm, self.tile, self.gemm.operands
        rows = [_row(gemm, tile, item, row) for row in range(tile.rows)]
        k.hoist(*itertools.chain(*rows))
        column = block_start(item.block, tile.width, gemm.columns)
        if tile.split_k > 1:
            zeros = [literal(0, operands.accumulator, lanes) for _, lanes in tile.vectors]
            self._write_split_k(k, item, column, self.microkernel(k, item, rows, zeros))
            return
        outputs = [gemm.output_at(item.group, row) for row in rows]
        first = outputs[0][0] + column
        bias = [operands.initial(k, first + at, lanes) for at, lanes in tile.vectors]
        sums = self.microkernel(k, item, rows, bias)
        if self._is_one_vector(outputs):
            parts = [x.part(lane) for vectors in sums for x in vectors for lane in range(x.lanes)]
            operands.write(k, first, stack(parts))
            return
        for (position, exists), vectors in zip(outputs, sums, strict=True):
            with k.when(exists):
                for offset, total in self._for_storing(k, vectors):
                    operands.write(k, position + column + offset, total)

    def _for_storing(self, k: TensorKernel, vectors: Sequence[Value]) -> list[tuple[int, Value]]:
        """Joins a row's vectors for storing, and gives each one's first column.

        Narrowing four lanes to bytes costs as much as sixteen do.
        """
        tile, lanes = self.tile, vectors[0].lanes
        narrows = k.limits.narrow_lanes and self.gemm.operands.output.dtype in EIGHT_BIT
        if not (narrows and lanes == 4 and tile.width == lanes * len(vectors)):
            return [(offset, x) for (offset, _), x in zip(tile.vectors, vectors, strict=True)]
        runs = cover(len(vectors), 4)
        return [(first * lanes, joined(vectors[first : first + count])) for first, count in runs]

    def _write_split_k(self, k: TensorKernel, item: WorkItem, column: Index, sums: Sums) -> None:
        """Adds up and stores a split-K tile.

        The threads pass their sums through shared memory, and each finishes some rows.
        """
        gemm, tile, (size, k_lane, stride) = self.gemm, self.tile, k.split_k
        widest, first = tile.vectors[0][1], k.member - k_lane * stride
        shape = tile.rows, len(tile.vectors), k.group_size, widest
        array = k.array(Space.SHARED, Storage(sums[0][0].type.dtype), math.prod(shape))
        for row, vectors in enumerate(sums):
            for number, own in enumerate(vectors):
                k.store(array, flatten([row, number, k.member, 0], shape), own)
        k.barrier()

        def load(at: Index, lanes: int, other: Index) -> Value:
            return array.load(at + other * (stride * widest), lanes)

        with split_loop(k, tile.rows, unroll=ceil_div(tile.rows, size)) as own_row:
            place = _row(gemm, tile, item, own_row)
            position, exists = gemm.output_at(item.group, place)
            with k.when(exists):
                for number, (offset, lanes) in enumerate(tile.vectors):
                    parts = partial(load, flatten([own_row, number, first, 0], shape), lanes)
                    at = position + column + offset
                    total = gathered(k, operator.add, size, parts)
                    gemm.operands.write(k, at, total + gemm.operands.initial(k, at, lanes))

    def _is_one_vector(self, outputs: list[Located]) -> bool:
        """Whether a tile of one or two columns can run its epilogue on all its rows at once."""
        width, count = self.tile.width, self.tile.rows * self.tile.width
        gaps = [at - outputs[0][0] - row * width for row, (at, _) in enumerate(outputs)]
        return (
            width <= 2
            and count.bit_count() == 1  # a vector's lanes are a power of two
            and count <= self.lowering.schedule.lanes
            and not self.lowering.node.destination
            and all(exists is True for _, exists in outputs)
            and all(gap.low == gap.high == 0 for gap in gaps)
        )
