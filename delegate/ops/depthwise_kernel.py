"""The depthwise convolution's kernel, in vectors of channels and tiles of neighbouring pixels."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.sizes import ceil_div, cover
from delegate.codegen.values import Value, stack
from delegate.graph import Node
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.depthwise_products import products_for
from delegate.ops.weighted import Operands
from delegate.ops.window import WindowAxis, window_axes

MAX_UNROLLED_TAPS = 7
TILE_OVERHEAD = 3  # loading its weights and its edges costs a tile about this many more pixels


def depthwise_axes(node: Node) -> list[WindowAxis]:
    return window_axes(node, node.input(0).shape[1:3], node.input(1).shape[1:3])


def lower_depthwise(lowering: Lowering, node: Node) -> None:
    layer, (batch, height, width, _) = _Layer(lowering, node), node.output.shape
    schedule, down = lowering.schedule, layer.axes[0]
    pixels = _tile_side(schedule.tile_pixels, width)
    overlaps = down.stride < down.taps <= MAX_UNROLLED_TAPS and down.dilation == 1
    threads = batch * height * ceil_div(width, pixels) * layer.blocks
    lines = _tile_side(min(schedule.tile_lines, threads // schedule.workers), height)
    lines = lines if overlaps else 1
    lowering.remark = f"{lines}x{pixels}x{layer.lanes} tile"
    extents = batch, ceil_div(height, lines), ceil_div(width, pixels), layer.blocks
    with lowering.kernel() as k, k.grid(*extents) as (image, band, tile, block):
        first = [image, block_start(band, lines, height), block_start(tile, pixels, width)]
        layer.convolve(k, first, (lines, pixels), block)


def convolve_privately(
    lowering: Lowering, node: Node, k: TensorKernel, first: list[Index], pixels: int
) -> None:
    """Runs a depthwise node for some pixels of a row, into memory that is the thread's own."""
    layer, shape = _Layer(lowering, node), node.output.shape
    k.memory.keep_private(node.result, flatten([*first, 0], shape), pixels * shape[3])
    with k.building(node), k.loop(layer.blocks) as block:
        layer.convolve(k, first, (1, pixels), block)


def _tile_side(most: int, extent: int) -> int:
    options = range(1, max(min(most, extent), 1) + 1)
    return min(options, key=lambda side: ceil_div(extent, side) * (side + TILE_OVERHEAD))


class _Layer:
    def __init__(self, lowering: Lowering, node: Node) -> None:
        self.axes, channels = depthwise_axes(node), node.output.shape[3]
        operands = Operands(node.input(0), node.input(1), node.optional(2), node.output)
        self.products = products_for(lowering, operands)
        full = self.products.lanes
        widest = cover(channels, full)[0][1]
        options = {widest, min(widest, max(full // 2, 4))}
        self.lanes = min(options, key=lambda lanes: ceil_div(channels, lanes) * (lanes + full / 4))
        self.blocks = ceil_div(channels, self.lanes)

    def convolve(
        self, k: TensorKernel, first: list[Index], tile: tuple[int, int], block: Index
    ) -> None:
        products, lanes, (lines, pixels) = self.products, self.lanes, tile
        (down, across), (image, y, x), shape = self.axes, first, products.operands.output.shape
        channel = block_start(block, lanes, shape[3])
        position = flatten([*first, channel], shape)
        initial = products.initial(k, position, lanes)
        sums = [[k.variable(initial) for _ in range(pixels)] for _ in range(lines)]
        unrolled = across.taps if across.taps <= MAX_UNROLLED_TAPS else 1
        for row, taps_y in self._rows(k, y, lines):
            with k.when(row.within(down.size)), k.loop(across.taps // unrolled) as first_tap:
                # Windows overlap. Going by input, each is loaded once and soon done with.
                uses = defaultdict(list)
                for (line, tap_y), tap in itertools.product(taps_y, range(unrolled)):
                    at = flatten([0, tap_y, first_tap + tap, channel], products.weights.shape)
                    factor = products.weight(k.load(products.weights, at, lanes))
                    for step, total in enumerate(sums[line]):
                        uses[step * across.stride + tap * across.dilation].append((total, factor))
                for shift in sorted(uses):
                    value = self._load(k, image, row, across.source(x, first_tap) + shift, channel)
                    for total, factor in uses[shift]:
                        k.assign(total, products.add(total, value, factor))
        for line, step in itertools.product(range(lines), range(pixels)):
            products.write(k, position + (line * shape[2] + step) * shape[3], sums[line][step])

    def _rows(
        self, k: TensorKernel, y: Index, lines: int
    ) -> Iterator[tuple[Index, list[tuple[int, Index]]]]:
        """Each row of the input, with the lines that use it and their taps."""
        down = self.axes[0]
        if lines == 1:
            with k.loop(down.taps) as tap:
                yield down.source(y, tap), [(0, tap)]
            return
        for shift in range((lines - 1) * down.stride + down.taps):
            taps = ((line, shift - line * down.stride) for line in range(lines))
            yield down.source(y, shift), [(i, Index(x)) for i, x in taps if 0 <= x < down.taps]

    def _load(self, k: TensorKernel, image: Index, y: Index, x: Index, channel: Index) -> Value:
        """Only a tile's outer columns can leave the image, so only those have a mask."""
        source, lanes = self.products.operands.source, self.lanes
        multiplier, width = self.products.weights.shape[3] // source.shape[3], source.shape[2]
        at = flatten([image, y, x.clamped(width), 0], source.shape)
        if multiplier == 1:
            stored = k.load(source, at + channel, lanes)
        else:
            stored = stack([k.load(source, at + (channel + i) // multiplier) for i in range(lanes)])
        value: Value = maths.where(x.within(width), self.products.input(stored), 0)
        return value
