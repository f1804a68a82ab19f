"""The depthwise convolution's kernel, in vectors of channels and tiles of neighbouring pixels."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.values import Condition, Value, stack
from delegate.graph import Node
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.depthwise_dots import ColumnDots
from delegate.ops.depthwise_products import products_for
from delegate.ops.weighted import Operands
from delegate.ops.window import WindowAxis, window_axes
from delegate.sizes import ceil_div, cover
from delegate.targets.target import Schedule

UNROLLED_TAPS, RUN_TAPS = 7, 4  # a wider window is taken a run at a time
TILE_OVERHEAD = 3  # loading its weights and its edges costs a tile about this many more pixels
FEWEST_PIXELS = 5  # that a tile keeps, though a GPU would want more threads
WIDE_WINDOW_PIXELS = 5  # with more, the addresses of its columns spill where registers are few


def depthwise_axes(node: Node) -> list[WindowAxis]:
    return window_axes(node, node.input(0).shape[1:3], node.input(1).shape[1:3])


def lower_depthwise(lowering: Lowering, node: Node) -> None:
    axes = depthwise_axes(node)
    if axes[1] == WindowAxis.identity(1):  # a column of pixels lies in memory as a row does
        axes.reverse()
    layer, batch = _layer(lowering, node, axes), node.output.shape[0]
    height, width = (axis.outputs for axis in axes)
    lines, pixels = _choose_tile(lowering.schedule, axes, batch * layer.blocks)
    lowering.remark = f"{lines}x{pixels}x{layer.lanes} tile"
    extents = batch, ceil_div(height, lines), ceil_div(width, pixels), layer.blocks
    with lowering.kernel() as k, k.grid(*extents) as (image, band, tile, block):
        first = [image, block_start(band, lines, height), block_start(tile, pixels, width)]
        layer.convolve(k, first, (lines, pixels), block)


def convolve_privately(
    lowering: Lowering, node: Node, k: TensorKernel, first: list[Index], pixels: int
) -> None:
    """Runs a depthwise node for some pixels of a row, into memory that is the thread's own."""
    layer, shape = _layer(lowering, node, depthwise_axes(node)), node.output.shape
    k.memory.keep_private(node.result, flatten([*first, 0], shape), pixels * shape[3])
    with k.building(node), k.loop(layer.blocks) as block:
        layer.convolve(k, first, (1, pixels), block)


def _layer(lowering: Lowering, node: Node, axes: list[WindowAxis]) -> "_Layer | ColumnDots":
    operands = Operands(node.input(0), node.input(1), node.optional(2), node.output)
    if ColumnDots.suits(lowering, operands, axes):
        return ColumnDots(operands, axes)
    return _Layer(lowering, operands, axes)


def _run_of(across: WindowAxis) -> int:
    return across.taps if across.taps <= UNROLLED_TAPS else RUN_TAPS


def _choose_tile(schedule: Schedule, axes: list[WindowAxis], others: int) -> tuple[int, int]:
    """Its lines and pixels. There are so many `others` for each pixel of an image."""

    def side(most: int, extent: int) -> int:
        options = range(1, max(min(most, extent), 1) + 1)
        return min(options, key=lambda each: ceil_div(extent, each) * (each + TILE_OVERHEAD))

    down, across = axes
    spare = others * down.outputs * across.outputs // schedule.workers  # for each thread
    room = schedule.registers - _run_of(across)  # beside a row of weights
    if schedule.is_tight and _run_of(across) > RUN_TAPS:
        room = min(room, WIDE_WINDOW_PIXELS)
    pixels = side(min(schedule.tile_pixels, room, max(spare, FEWEST_PIXELS)), across.outputs)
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
            with k.when(line >= repeated or y.within(down.outputs - lines)):
                for step, total in enumerate(totals):
                    products.write(k, position + (line * across.outputs + step) * channels, total)

    def _column(self, x: Index) -> tuple[Index, Condition]:
        """Only a tile's outer columns can leave the image, so only those get a mask."""
        return x.clamped(self._axes[1].size), x.within(self._axes[1].size)

    def _rows(
        self, k: TensorKernel, y: Index, lines: int
    ) -> Iterator[tuple[Index, list[tuple[int, Index]]]]:
        """Each row of the input, with the lines that use it and their taps."""
        down = self._axes[0]
        if lines == 1 and (not k.schedule.hides_latency or down.taps > UNROLLED_TAPS):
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
