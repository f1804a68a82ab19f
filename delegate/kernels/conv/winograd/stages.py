"""The kernels that transform the inputs, multiply them by the filters, and transform the sums."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from delegate.codegen.index import Index, block_start, flatten, unflatten
from delegate.graph import Tensor
from delegate.kernels.conv.winograd.transforms import TAPS, Transform, on_both_axes, squares_of
from delegate.kernels.gemm import Gemm, Source, lower_gemm
from delegate.kernels.gemm.multiply_add import MultiplyAddGemm
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis, locate
from delegate.lowering.context import Lowering
from delegate.lowering.plan import Launch
from delegate.lowering.storage import stored_bytes
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_within
from delegate.symbolic import greater, is_fixed, typical

STRIP_BYTES = 400_000  # of transformed squares for each thread, so that they stay in its cache
PRIVATE_STRIPS = 8, 6  # of squares. More would leave the first cache.
MOST_PRIVATE_WEIGHTS = 600_000  # in bytes, all of which each private strip reads
# A larger image is prefetched, as a strip reads too little of each row for a core to notice.
FAR_BYTES, AHEAD_PIXELS = 8 << 20, 24
FEWEST_SQUARES = 24  # in a thread's strip, to repay reading the weights again
SKEW = 16  # floats after each square's points, or all squares would share a few cache sets

Part = tuple[Sequence[Index], int]  # a square and a first channel, and so many lanes


def lower_stages(
    lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis], how: Transform
) -> None:
    if strip := _private_strip(lowering, operands, axes, how):
        _InOneKernel(lowering, operands, axes, how, strip).lower()
    else:
        _InStages(lowering, operands, axes, how).lower()


class _Points(NamedTuple):
    """Where the values of a strip of squares lie, with each point's channels unbroken."""

    tensor: Tensor
    square_stride: int
    point_stride: int
    start: int = 0

    def at(self, square: Index, point: Index | int) -> Index:
        return square * self.square_stride + point * self.point_stride + self.start


class _Winograd:
    """The three stages of a Winograd convolution, each for a strip of squares."""

    _strip: int
    _inputs: _Points
    _sums: _Points

    def __init__(
        self, lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis], how: Transform
    ) -> None:
        self._lowering, self._operands, self._axes, self._how = lowering, operands, axes, how
        self._columns, self._depth = operands.weights.shape[0], operands.weights.shape[-1]
        self._grid, self._points = squares_of(operands, axes, how), how.points**2
        self._count = math.prod(self._grid)

    def _first_square(self, strip: Index) -> Index:
        return block_start(strip, self._strip, greater(self._count, self._strip))

    def _transform_inputs(self, k: TensorKernel, first: Index, part: Part) -> None:
        ((square, channel), lanes), source = part, self._operands.source
        (batch, *corner), side = self._corner(first + square), range(self._how.points)
        pixels = [[locate(self._axes, batch, corner, (y, x)) for x in side] for y in side]
        inputs = [
            [k.load_or(source, at * self._depth + channel, lanes, ok, 0.0) for at, ok in row]
            for row in pixels
        ]
        if k.limits.prefetches and typical(stored_bytes(source)) > FAR_BYTES:
            for at, _ in (pixel for row in pixels for pixel in row[TAPS - 1 :]):
                k.memory.prefetch(source, (at + AHEAD_PIXELS) * self._depth + channel)
        for point, value in enumerate(itertools.chain(*on_both_axes(self._how.of_inputs, inputs))):
            k.write(self._inputs.tensor, self._inputs.at(square, point) + channel, value)

    def _gemm(self) -> Gemm:
        depth, columns, inputs, sums = self._depth, self._columns, self._inputs, self._sums
        filters = Tensor.constant(self._how.of_filters(self._operands.weights.elements))
        return Gemm(
            Operands(inputs.tensor, filters, None, sums.tensor),
            groups=self._points,
            rows=(self._strip,),
            taps=(),
            depth=depth,
            columns=columns,
            source_at=lambda point, row, taps: Source(inputs.at(row[0], point)),
            output_at=lambda point, row: (sums.at(row[0], point), True),
            weight_sets=self._points,
            weights_at=lambda point, tap: (point * (columns * depth), True),
            weight_strides=(1, depth),
        )

    def _transform_sums(self, k: TensorKernel, first: Index, part: Part) -> None:
        how, side, operands = self._how, range(self._how.points), self._operands
        ((square, column), lanes), (height, width) = part, operands.output.shape[1:3]
        batch, top, left = self._corner(first + square)
        places = [[self._sums.at(square, y * how.points + x) + column for x in side] for y in side]
        sums = [[k.load(self._sums.tensor, at, lanes) for at in row] for row in places]
        bias = operands.initial(k, column, lanes)
        results = [[x + bias for x in row] for row in on_both_axes(how.to_outputs, sums)]
        k.hoist(*itertools.chain(*results))
        for y, x in itertools.product(range(how.outputs), repeat=2):
            with k.when((top + y < height) & (left + x < width)):
                at = flatten([batch, top + y, left + x, column], operands.output.shape)
                operands.write(k, at, results[y][x])

    def _corner(self, square: Index) -> list[Index]:
        """The batch, row and column of a square's first output."""
        batch, down, across = unflatten(square.clamped(self._count), self._grid)
        return [batch, down * self._how.outputs, across * self._how.outputs]


class _InStages(_Winograd):
    """A launch for each stage, so that the threads can share out the weights.

    Threads with caches of their own take the squares a strip at a time, and a GPU takes them all
    at once.
    """

    def lower(self) -> None:
        lowering, schedule = self._lowering, self._lowering.schedule
        square_bytes = 4 * self._points * (self._depth + self._columns)
        most = lowering.allocator.piece_bytes // (square_bytes + 8 * SKEW) or 1
        if schedule.has_own_cache:
            most = min(most, max(STRIP_BYTES // square_bytes, FEWEST_SQUARES) * schedule.workers)
        # A GPU's lanes each take a register for every point, and spilling them is slow.
        fitting = power_of_two_within(schedule.registers * schedule.lanes // self._points) or 1
        self._lanes = min(schedule.lanes, fitting) if schedule.lockstep else schedule.lanes
        self._strips = ceil_div(self._count, most)
        self._strip = ceil_div(self._count, self._strips)
        if not is_fixed(self._strip):  # so that the product needs no second version for few rows
            self._strip = greater(self._strip, min(schedule.tile_rows, most))
        self._inputs, self._sums = map(self._scratch, (self._depth, self._columns))
        with lowering.repeat(self._strips) as counting:
            counting.append(self._launch(self._transform_inputs, self._depth))
            lower_gemm(lowering, self._gemm())
            counting.append(self._launch(self._transform_sums, self._columns))

    def _scratch(self, channels: int) -> _Points:
        stride = self._points * channels + SKEW
        return _Points(self._lowering.scratch((self._strip, stride)), stride, channels)

    def _launch(self, stage: Callable[[TensorKernel, Index, Part], None], channels: int) -> Launch:
        """Adds a launch whose argument is the strip."""
        with self._lowering.kernel(0) as k:
            first = self._first_square(k.argument(self._strips))
            for part in k.sweep((self._strip, channels), lanes=self._lanes):
                stage(k, first, part)
        return self._lowering.plan.launches[-1]


def _private_strip(
    lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis], how: Transform
) -> int | None:
    """How many squares a thread takes through all the stages, if its own memory has room."""
    schedule, (columns, _, _, depth) = lowering.schedule, operands.weights.shape
    points, count = how.points**2, typical(math.prod(squares_of(operands, axes, how)))
    if not schedule.has_own_cache or 4 * points * depth * columns > MOST_PRIVATE_WEIGHTS:
        return None
    floats = lowering.target.limits.private_bytes // 4 // (points + 1) - SKEW
    fitting = [x for x in PRIVATE_STRIPS if x * max(depth, columns) <= floats and x <= count]
    return min(fitting, key=lambda x: ceil_div(count, x * schedule.workers) * x, default=None)


class _InOneKernel(_Winograd):
    """One launch, in which each work item takes a few squares through all the stages.

    Nothing then passes between threads, and none waits for another.
    """

    def __init__(
        self,
        lowering: Lowering,
        operands: Operands,
        axes: Sequence[WindowAxis],
        how: Transform,
        strip: int,
    ) -> None:
        super().__init__(lowering, operands, axes, how)
        # Each point's sums take the place of the inputs of the point before.
        self._strip, stride = strip, strip * max(self._depth, self._columns) + SKEW
        tensor = lowering.scratch((self._points + 1, stride))
        self._inputs = _Points(tensor, self._depth, stride, start=stride)
        self._sums = _Points(tensor, self._columns, stride)

    def lower(self) -> None:
        gemm, tensor = MultiplyAddGemm(self._lowering, self._gemm()), self._sums.tensor
        self._lowering.remark = f"{gemm.tile.rows}x{gemm.tile.width} tile"
        with self._lowering.kernel() as k, k.grid(ceil_div(self._count, self._strip)) as (strip,):
            k.memory.keep_private(tensor, Index(), tensor.size)
            first = self._first_square(strip)
            for part in self._parts(k, self._depth):
                self._transform_inputs(k, first, part)
            gemm.in_one_thread(k)
            for part in self._parts(k, self._columns):
                self._transform_sums(k, first, part)

    def _parts(self, k: TensorKernel, channels: int) -> Iterator[Part]:
        lanes = min(k.schedule.lanes, power_of_two_within(channels))
        with k.loop(self._strip) as square, k.loop(ceil_div(channels, lanes)) as vector:
            yield (square, block_start(vector, lanes, channels)), lanes
