"""The GEMM for float weights that are mostly zero, as pruning leaves them.

Each weight that is not zero meets one input of many rows. So vectors run along the rows: a strip of
the source is transposed into the thread's own memory, and the sums are transposed back.
"""

import math
from collections.abc import Iterator

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.kernel import Space, Storage, View
from delegate.codegen.operations import Operation
from delegate.codegen.permutations import deinterleave
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import apply, literal
from delegate.graph import Tensor, derive
from delegate.kernels.gemm.packing import matrices_of
from delegate.kernels.gemm.problem import Gemm, GemmAlgorithm
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, cover, power_of_two_from
from delegate.symbolic import assume_at_least, typical
from delegate.targets.target import Target

DENSEST = 1 / 3
WEIGHT_COST = 1.7  # over a dense kernel's, as each multiply-add has to load its input
WORTHWHILE = 0.85  # of the dense kernel's cost
SAMPLED_COLUMNS = 8  # whose weights turn a dense layer away, before all are counted
MOST_VECTORS = 8  # in a strip
FEWEST_SUMS = 6  # that are needed to hide a multiply-add's latency
ITEMS_PER_WORKER = 8  # from which it does not matter that they do not divide evenly


def is_sparse(target: Target, weights: Tensor, rows: int) -> bool:
    """Whether a matrix of weights, or a pointwise convolution's, has enough zeros to skip."""
    data, limits, lanes = weights.data, target.limits, target.schedule.lanes
    if data is None or weights.dtype != "float32" or not (limits.shuffles and limits.private_bytes):
        return False
    depth, columns, rows = data.shape[-1], data.shape[0], typical(rows)
    if min(depth, columns, rows) < lanes:
        return False
    # Transposing a vector costs about as much as a multiply-add for each of its lanes.
    filled, transposing = rows / (ceil_div(rows, lanes) * lanes), lanes / depth + lanes / columns
    densest = min((WORTHWHILE * filled - transposing) / WEIGHT_COST, DENSEST)
    return all(np.count_nonzero(x) <= densest * x.size for x in (data[:SAMPLED_COLUMNS], data))


def _evenly(count: int, most: int) -> int:
    """The size of the fewest equal parts that cover a count."""
    return ceil_div(count, ceil_div(count, most))


class SparseGemm(GemmAlgorithm):
    """A thread takes a *strip* of rows and a *panel* of columns, through the depth in *chunks*."""

    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        super().__init__(lowering, gemm)
        (rows,), lanes, workers = gemm.rows, lowering.schedule.lanes, lowering.schedule.workers
        whole = ceil_div(typical(rows), lanes)
        options = range(1, min(MOST_VECTORS, whole) + 1)
        self._vectors = min(options, key=lambda count: ceil_div(whole, count) * (count + 1))
        self._lanes, self._strip = lanes, self._vectors * lanes
        self._together = min(power_of_two_from(ceil_div(FEWEST_SUMS, self._vectors)), 4)  # columns
        # In squares of each vector, for the inputs and again for the sums.
        room = lowering.target.limits.private_bytes // 2 // (4 * self._strip * lanes)
        self._chunk = _evenly(ceil_div(gemm.depth, lanes), room - 1) * lanes
        self._chunks = ceil_div(gemm.depth, self._chunk)
        self._blocks, strips = ceil_div(gemm.columns, lanes), ceil_div(whole, self._vectors)
        panels = ceil_div(self._blocks, room)
        if strips * panels < ITEMS_PER_WORKER * workers:
            multiple = workers // math.gcd(strips, workers)
            panels = ceil_div(panels, multiple) * multiple
        self._panel = ceil_div(self._blocks, panels)  # in blocks
        matrix = derive.padded(derive.padded(matrices_of(gemm)[0, 0].T, 0, lanes), 1, self._chunk)
        segments = np.moveaxis(matrix.reshape(-1, self._together, self._chunks, self._chunk), 2, 0)
        self._words = Tensor.constant(derive.compressed(derive.contiguous(segments), self._strip))

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        operands = gemm.operands
        return (
            gemm.is_plain_matrix
            and operands.source.dtype == "float32"
            and is_sparse(lowering.target, operands.weights, gemm.rows[0])
            and assume_at_least(gemm.rows[0], lowering.schedule.lanes)
        )

    def lower(self) -> None:
        lanes, strip, panel = self._lanes, self._strip, self._panel
        self.lowering.remark = f"sparse, {strip} rows"
        extents = ceil_div(self.gemm.rows[0], strip), ceil_div(self._blocks, panel)
        with self.lowering.kernel() as k, k.grid(*extents) as (number, part):
            # A last square of the depth moves back, and may start before its chunk does.
            inputs = k.array(Space.PRIVATE, Storage.FLOAT32, (lanes + self._chunk) * strip)
            sums = k.array(Space.PRIVATE, Storage.FLOAT32, panel * lanes * strip)
            if self._chunks > 1:
                with k.loop(panel * strip) as at:
                    k.store(sums, at * lanes, literal(0, FLOAT32, lanes))
            with k.loop(self._chunks) as chunk:
                self._transpose_inputs(k, inputs, number, chunk)
                self._multiply(k, inputs, sums, part, chunk)
            self._write(k, sums, number, part)

    def _vectors_of(self, k: TensorKernel, strip: Index) -> Iterator[tuple[Index, Index]]:
        """Loops over a strip's vectors, with each one's place in the strip and its first row."""
        (rows,), lanes = self.gemm.rows, self._lanes
        with k.loop(self._vectors) as vector:
            number = (strip * self._vectors + vector).clamped(ceil_div(rows, lanes))
            yield vector * lanes, block_start(number, lanes, rows)

    def _transpose_inputs(self, k: TensorKernel, inputs: View, strip: Index, chunk: Index) -> None:
        gemm, lanes, squares = self.gemm, self._lanes, self._chunk // self._lanes
        for place, row in self._vectors_of(k, strip):
            with k.loop(squares) as square:
                number, count = chunk * squares + square, ceil_div(gemm.depth, lanes)
                with k.when(number < count):
                    depth = block_start(number.known_within(count), lanes, gemm.depth)
                    starts = ((row + each) * gemm.depth + depth for each in range(lanes))
                    loaded = [k.load(gemm.operands.source, at, lanes) for at in starts]
                    first = depth - chunk * self._chunk + lanes
                    for step, vector in enumerate(deinterleave(k.limits, loaded)):
                        k.store(inputs, (first + step) * self._strip + place, vector)

    def _multiply(
        self, k: TensorKernel, inputs: View, sums: View, part: Index, chunk: Index
    ) -> None:
        """Adds one chunk's products to a panel's sums. See derive.compressed for the words."""
        lanes, strip, together, words = self._lanes, self._strip, self._together, self._words
        groups, every = (blocks * lanes // together for blocks in (self._panel, self._blocks))

        def word(at: Index, extent: int) -> Index:
            return Index.bounded(k.variable(k.load(words, at)), 0, extent - 1)

        with k.loop(groups) as group, k.when(part * groups + group < every):
            segment = chunk * every + part * groups + group
            start, end = (word(segment + side, words.size) for side in range(2))
            places = [group * together * strip + at for at in range(0, together * strip, lanes)]
            zero = literal(0, FLOAT32, lanes)
            totals = [
                k.variable(sums.load(at, lanes) if self._chunks > 1 else zero) for at in places
            ]
            with k.loop(end - start) as turn:
                for column in range(together):
                    at = (start + turn) * (2 * together) + (2 * column + self._chunks * every + 1)
                    first = word(at, self._chunk * strip) + lanes * strip
                    weight = apply(Operation.BITS_AS_FLOAT, k.load(words, at + 1)).splat(lanes)
                    for vector in range(self._vectors):
                        total = totals[column * self._vectors + vector]
                        value = inputs.load(first + vector * lanes, lanes)
                        k.assign(total, maths.multiply_add(value, weight, total))
            for at, total in zip(places, totals, strict=True):
                k.store(sums, at, total)

    def _write(self, k: TensorKernel, sums: View, strip: Index, part: Index) -> None:
        lanes, (whole, rest) = self._lanes, divmod(self.gemm.columns, self._lanes)
        for place, row in self._vectors_of(k, strip):
            with k.loop(self._panel) as own:
                block = part * self._panel + own
                at = own * lanes * self._strip + place
                with k.when(block < whole):
                    self._write_square(k, sums, at, row, block.known_within(whole) * lanes, lanes)
                if rest:
                    with k.when((block - whole).within(1)):
                        self._write_square(k, sums, at, row, Index(whole * lanes), rest)

    def _write_square(
        self, k: TensorKernel, sums: View, at: Index, row: Index, column: Index, width: int
    ) -> None:
        operands, lanes = self.gemm.operands, self._lanes
        by_column = [sums.load(at + each * self._strip, lanes) for each in range(lanes)]
        by_row = deinterleave(k.limits, by_column)
        for offset, count in cover(width, lanes):
            bias = operands.initial(k, column + offset, count)
            for step, vector in enumerate(by_row):
                position = (row + step) * self.gemm.columns + column + offset
                operands.write(k, position, vector.part(offset, count) + bias)
