"""The depthwise convolution, in vectors of channels and tiles of neighbouring pixels.

`_Layer` is the general kernel, and a `Products` gives it the types in which it multiplies and sums.
A processor with an 8-bit dot product has a kernel of its own, in column_dots.py.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.integer_products import multiply_add_small
from delegate.codegen.scalars import FLOAT16, INT16, INT32
from delegate.codegen.values import Condition, Value, convert, literal, stack
from delegate.graph import Node, Tensor, derive
from delegate.kernels.conv.column_dots import ColumnDots
from delegate.kernels.half_sums import Scaled, scales_for, sums_in_halves
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis, tiles_along
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, cover
from delegate.symbolic import assume_at_least, typical
from delegate.targets.target import Schedule

UNROLLED_TAPS, RUN_TAPS = 7, 4  # a wider window is taken a run at a time
TILE_OVERHEAD = 3  # loading its weights and its edges costs a tile about this many more pixels
FEWEST_PIXELS = 5  # that a tile keeps, though a GPU would want more threads
WIDE_WINDOW_PIXELS = 5  # with more, the addresses of its columns spill where registers are few
MOST_HALF_TAPS = 32


def lower_depthwise(lowering: Lowering, operands: Operands, axes: list[WindowAxis]) -> None:
    if axes[1] == WindowAxis.identity(1):  # a column of pixels lies in memory as a row does
        axes = axes[::-1]
    layer, batch = _layer(lowering, operands, axes), operands.output.shape[0]
    height, width = (axis.outputs for axis in axes)
    lines, pixels = _choose_tile(lowering.schedule, axes, batch * layer.blocks)
    lowering.remark = f"{lines}x{pixels}x{layer.lanes} tile"
    extents = batch, ceil_div(height, lines), ceil_div(width, pixels), layer.blocks
    with lowering.kernel() as k, k.grid(*extents) as (image, band, tile, block):
        first = [image, block_start(band, lines, height), block_start(tile, pixels, width)]
        layer.convolve(k, first, (lines, pixels), block)


def convolve_privately(
    lowering: Lowering,
    node: Node,
    operands: Operands,
    axes: list[WindowAxis],
    k: TensorKernel,
    first: list[Index],
    pixels: int,
) -> None:
    """Runs a depthwise node for some pixels of a row, into memory that is the thread's own."""
    layer, shape = _layer(lowering, operands, axes), node.output.shape
    k.memory.keep_private(node.result, flatten([*first, 0], shape), pixels * shape[3])
    tiles = ceil_div(pixels, min(_most_pixels(k.schedule, axes[1]), k.schedule.tile_rows))
    *line, x = first
    with k.building(node), k.loop(layer.blocks) as block, k.loop(tiles) as tile:
        each = ceil_div(pixels, tiles)
        layer.convolve(k, [*line, x + block_start(tile, each, pixels)], (1, each), block)


def _layer(lowering: Lowering, operands: Operands, axes: list[WindowAxis]) -> "_Layer | ColumnDots":
    if ColumnDots.suits(lowering, operands, axes):
        return ColumnDots(lowering, operands, axes)
    return _Layer(lowering, operands, axes)


def _run_of(across: WindowAxis) -> int:
    return across.taps if across.taps <= UNROLLED_TAPS else RUN_TAPS


def _most_pixels(schedule: Schedule, across: WindowAxis) -> int:
    """How many pixels' sums fit in the registers, beside a row of weights."""
    fitting = schedule.registers - _run_of(across)
    is_cramped = schedule.is_tight and _run_of(across) > RUN_TAPS
    return min(fitting, WIDE_WINDOW_PIXELS) if is_cramped else fitting


def _choose_tile(schedule: Schedule, axes: list[WindowAxis], others: int) -> tuple[int, int]:
    """Chooses a tile's lines and pixels. There are so many `others` for each pixel of an image."""

    def side(most: int, extent: int) -> int:
        options = range(1, max(min(most, typical(extent)), 1) + 1)
        best = min(options, key=lambda each: tiles_along(extent, each) * (each + TILE_OVERHEAD))
        return best if assume_at_least(extent, best) else 1

    down, across = axes
    spare = typical(others * down.outputs * across.outputs) // schedule.workers  # for each thread
    most = min(schedule.tile_pixels, _most_pixels(schedule, across), max(spare, FEWEST_PIXELS))
    pixels = side(most, across.outputs)
    overlaps = down.stride < down.taps <= UNROLLED_TAPS and down.dilation == 1
    return side(min(schedule.tile_lines, spare // pixels), down.outputs) if overlaps else 1, pixels


class _Layer:
    def __init__(self, lowering: Lowering, operands: Operands, axes: list[WindowAxis]) -> None:
        self._axes, self._channels = axes, operands.output.shape[3]
        self._products = products_for(lowering, operands)
        full, channels = self._products.lanes, self._channels
        widest = cover(channels, full)[0][1]
        options = {widest, min(widest, max(full // 2, 4))}
        self.lanes = min(options, key=lambda lanes: ceil_div(channels, lanes) * (lanes + full / 4))
        self.blocks = ceil_div(channels, self.lanes)

    def convolve(
        self, k: TensorKernel, first: list[Index], tile: tuple[int, int], block: Index
    ) -> None:
        products, lanes, channels = self._products, self.lanes, self._channels
        (down, across), (image, y, x), (lines, pixels) = self._axes, first, tile
        channel = block_start(block, lanes, channels)
        position = flatten(first, (1, down.outputs, across.outputs)) * channels + channel
        initial = products.initial(k, position, lanes)
        sums = [[k.variable(initial) for _ in range(pixels)] for _ in range(lines)]
        left, columns = across.source(x, 0), dict[int, tuple[Index, Condition]]()
        if across.taps <= UNROLLED_TAPS:  # every row then has the same columns
            for step, tap in itertools.product(range(pixels), range(across.taps)):
                shift = step * across.stride + tap * across.dilation
                columns[shift] = columns.get(shift) or self._column(left + shift)
            k.hoist(*itertools.chain(*columns.values()))
        for row, taps_y in self._rows(k, y, lines):
            with k.when(row.within(down.size)):
                for first_tap, count in self._runs(k):
                    # Windows overlap. Going by input, each is loaded once and soon done with.
                    uses = defaultdict(list)
                    for (line, tap_y), tap in itertools.product(taps_y, range(count)):
                        at = (tap_y * across.taps + first_tap + tap) * channels + channel
                        weight = products.weight(k.load(products.weights, at, lanes))
                        for step, own in enumerate(sums[line]):
                            uses[step * across.stride + tap * across.dilation].append((own, weight))
                    for shift in sorted(uses):
                        own_x = left + first_tap * across.dilation + shift
                        column, inside = columns.get(shift) or self._column(own_x)
                        pixel = (image * down.size + row) * across.size + column
                        value = maths.where(inside, self._load(k, pixel, channel), 0)
                        for total, weight in uses[shift]:
                            k.assign(total, products.add(total, value, weight))
        # The last band overlaps the one before. Each line adds its taps in its own order, so two
        # threads that both wrote a line would race with results that are rounded differently.
        repeated = -down.outputs % lines
        for line, totals in enumerate(sums):
            is_new = Index(line) >= repeated
            with k.when(is_new is True or is_new | y.within(down.outputs - lines)):
                for step, total in enumerate(totals):
                    products.write(k, position + (line * across.outputs + step) * channels, total)

    def _column(self, x: Index) -> tuple[Index, Condition]:
        """Gives a column clamped to the image, and whether it lies inside.

        Only a tile's outer columns can leave the image, so only those get a mask.
        """
        return x.clamped(self._axes[1].size), x.within(self._axes[1].size)

    def _rows(
        self, k: TensorKernel, y: Index, lines: int
    ) -> Iterator[tuple[Index, list[tuple[int, Index]]]]:
        """Yields each row of the input, with the lines that use it and their taps."""
        down = self._axes[0]
        # A short window's rows are unrolled only where threads would loop in lockstep.
        if lines == 1 and (not k.schedule.lockstep or down.taps > UNROLLED_TAPS):
            with k.loop(down.taps) as tap:
                yield down.source(y, tap), [(0, tap)]
            return
        shifts = range((lines - 1) * down.stride + down.taps)
        # One that always exists comes first, or the sums' first values would be copied.
        for shift in sorted(shifts, key=lambda x: down.source(y, x).within(down.size) is not True):
            taps = ((line, shift - line * down.stride) for line in range(lines))
            yield down.source(y, shift), [(i, Index(x)) for i, x in taps if 0 <= x < down.taps]

    def _runs(self, k: TensorKernel) -> Iterator[tuple[Index, int]]:
        """The first tap and the length of each unrolled part of a row of the window."""
        taps, run = self._axes[1].taps, _run_of(self._axes[1])
        with k.loop(taps // run) as turn:
            yield turn * run, run
        if rest := taps % run:
            yield Index(taps - rest), rest

    def _load(self, k: TensorKernel, pixel: Index, channel: Index) -> Value:
        source, lanes = self._products.operands.source, self.lanes
        multiplier, at = self._channels // source.shape[3], pixel * source.shape[3]
        if multiplier == 1:
            return self._products.input(k.load(source, at + channel, lanes))
        each = [k.load(source, at + (channel + lane) // multiplier) for lane in range(lanes)]
        return self._products.input(stack(each))


class Products:
    """How a depthwise convolution multiplies and sums: here, in the type of the sum."""

    def __init__(self, lowering: Lowering, operands: Operands) -> None:
        self.operands, self.weights = operands, operands.weights
        self.lanes, self._integers = (
            lowering.schedule.lanes,
            lowering.target.limits.integer_products,
        )

    def initial(self, k: TensorKernel, position: Index, lanes: int) -> Value:
        return self.operands.initial(k, position, lanes)

    def input(self, stored: Value) -> Value:
        return self.operands.centred(self.operands.source, stored)

    def weight(self, stored: Value) -> Value:
        return self.operands.centred(self.operands.weights, stored)

    def add(self, total: Value, value: Value, weight: Value) -> Value:
        return multiply_add_small(self._integers, value, weight, total)

    def write(self, k: TensorKernel, position: Index, total: Value) -> None:
        self.operands.write(k, position, total)


class _InHalves(Products):
    """Products in float16, for which a window is one run: see half_sums.py."""

    def __init__(self, lowering: Lowering, operands: Operands) -> None:
        data = operands.weights.elements
        scales = scales_for(abs(data).sum((0, 1, 2)))
        super().__init__(lowering, Scaled.of(operands, scales))
        scaled = derive.by_channel(np.divide, data, scales)
        self.weights = Tensor.constant(derive.converted(scaled, np.float16))
        self.lanes *= 1 + lowering.target.limits.wide_vectors

    def initial(self, k: TensorKernel, position: Index, lanes: int) -> Value:
        return literal(0, FLOAT16, lanes)

    def input(self, stored: Value) -> Value:
        return convert(stored, FLOAT16)

    weight = input

    def write(self, k: TensorKernel, position: Index, total: Value) -> None:
        super().write(k, position, maths.to_float(total))


class _Widening(Products):
    """Products of 16-bit integers into 32-bit sums, which Arm does faster than 32-bit ones."""

    def __init__(self, lowering: Lowering, operands: Operands) -> None:
        super().__init__(lowering, operands)
        weights = operands.weights
        centred = derive.converted(weights.elements, np.int16, numerics.zero_of(weights))
        self.weights, self.lanes = Tensor.constant(centred), 2 * self.lanes

    def input(self, stored: Value) -> Value:
        return convert(stored, INT16) - numerics.zero_of(self.operands.source)

    def weight(self, stored: Value) -> Value:
        return convert(stored, INT16)

    def add(self, total: Value, value: Value, weight: Value) -> Value:
        return total + convert(value, INT32) * convert(weight, INT32)


def products_for(lowering: Lowering, operands: Operands) -> Products:
    weights, limits = operands.weights, lowering.target.limits
    taps, channels = math.prod(weights.shape[:3]), weights.shape[3]
    if taps <= MOST_HALF_TAPS and channels > 1 and sums_in_halves(lowering, operands):
        return _InHalves(lowering, operands)
    widens = limits.narrow_lanes and not limits.integer_products.is_x86
    if widens and operands.accumulator is INT32 and weights.data is not None:
        return _Widening(lowering, operands)
    products = Products(lowering, operands.suiting(lowering.schedule, lambda: 255 * taps))
    if weights.data is not None and weights.dtype == "float32":
        products.weights = lowering.weights(weights, weights.data, (3,))
    return products
