"""Builds a product's kernel."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from delegate.codegen import maths
from delegate.codegen.builder import ceil_div
from delegate.codegen.index import Index, block_start, flatten, unflatten
from delegate.codegen.integer_products import NARROWEST, WORD, multiply_add_small
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.target import IntegerProducts
from delegate.codegen.values import Condition, Value, literal, stack
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.product.description import Product
from delegate.ops.product.packing import Words, pack, pack_words
from delegate.ops.product.tiling import choose_patch, choose_tile

UNROLLED_STEPS = 4  # a loop this short costs a processor more than its body does
EVERY_BYTE = 0x01010101

Start = tuple[Index, Condition]
WeightReader = Callable[[Index], list[Value]]  # of a step


def lower_product(lowering: Lowering, product: Product) -> None:
    _ProductKernel(lowering, product).lower()


class _ProductKernel:
    k: TensorKernel
    group: Index

    def __init__(self, lowering: Lowering, product: Product) -> None:
        self.lowering, self.product, self.operands = lowering, product, product.operands
        self.words = words = Words.of(lowering, product)
        self.tile = choose_tile(
            lowering.schedule,
            product.groups,
            product.rows,
            product.columns,
            narrowest=NARROWEST if words else 1,
            spare_vectors=int(bool(words and words.weight_zero)),
            operand_registers=2 if words and words.quads.products is IntegerProducts.PAIRS else 1,
            on_one_line=product.make_source is not None,
        )
        if words:
            self.packed, self.constant_term = pack_words(lowering, product, self.tile, words)
        else:
            self.packed = pack(lowering, product, self.tile)
        self.blocks = ceil_div(product.columns, self.tile.width)
        self.shared_steps, self.patch_start, self.patch_blocks = 0, Index(), 1

    def lower(self) -> None:
        product, tile = self.product, self.tile
        self.lowering.remark = f"{tile.rows}x{tile.width} tile"
        with self.lowering.kernel() as self.k, self._tiles() as (line, number, block):
            start = line * tile.span + block_start(number, tile.rows, tile.span)
            rows = [unflatten(start + row, product.rows) for row in range(tile.rows)]
            self.k.hoist(*itertools.chain(*rows))
            if product.make_source:
                product.make_source(self.k, rows[0], tile.rows)
                with self.k.loop(self.blocks) as each_block:
                    self._compute(rows, each_block)
            else:
                self._compute(rows, block)

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Index, Index, Index]]:
        """Each work item's line, its tile of rows on that line, and its block of columns."""
        k, product, tile = self.k, self.product, self.tile
        lines, tiles = math.prod(product.rows) // tile.span, ceil_div(tile.span, tile.rows)
        blocks = 1 if product.make_source else self.blocks
        if not k.schedule.is_serial:
            patch = choose_patch(k.schedule, lines * tiles, blocks)
            extents = product.groups, lines * tiles, blocks
            (self.group, flat, block), self.patch_start = k.patches(*extents, patch=patch)
            self.patch_blocks = patch[1]
            room = k.limits.shared_bytes // (4 * patch[1] * tile.stride)
            steps = math.gcd(k.schedule.shared_depth, product.depth, 1 << room.bit_length() >> 1)
            worthwhile = k.schedule.shared_depth and not self.words and room >= steps >= 4
            self.shared_steps = steps if worthwhile and patch[0] > 1 else 0
            yield (*divmod(flat, tiles), block)
        # Whichever operand is larger should pass through the cache only once.
        elif self.operands.weights.size > self.operands.source.size:
            with k.grid(product.groups, blocks, lines, tiles) as (self.group, block, line, number):
                yield line, number, block
        else:
            with k.grid(lines, product.groups, tiles, blocks) as (line, self.group, number, block):
                yield line, number, block

    def _compute(self, rows: list[list[Index]], block: Index) -> None:
        k, product, tile = self.k, self.product, self.tile
        column = block_start(block, tile.width, product.columns)
        outputs = [product.output_at(self.group, row) for row in rows]
        first = outputs[0][0] + column
        initial = [self.operands.initial(k, first + at, lanes) for at, lanes in tile.vectors]
        if self.words:
            sums = self._sum_words(self.words, rows, block, initial)
        else:
            sums = self._sum_elements(rows, block, initial)
        count = tile.rows * tile.width
        if self._is_one_vector(outputs, count):
            parts = [x.part(lane) for vectors in sums for x in vectors for lane in range(x.lanes)]
            self.operands.write(k, first, stack(parts))
            return
        for (position, exists), vectors in zip(outputs, sums, strict=True):
            with k.when(exists):
                for (offset, _), total in zip(tile.vectors, vectors, strict=True):
                    self.operands.write(k, position + column + offset, total)

    def _is_one_vector(self, outputs: list[Start], count: int) -> bool:
        """Whether a tile of one or two columns can run its epilogue on all its rows at once."""
        width = self.tile.width
        gaps = [at - outputs[0][0] - row * width for row, (at, _) in enumerate(outputs)]
        return (
            width <= 2
            and count & (count - 1) == 0
            and count <= self.k.schedule.lanes
            and not self.lowering.node.destination
            and all(exists is True for _, exists in outputs)
            and all(gap.low == gap.high == 0 for gap in gaps)
        )

    @contextmanager
    def _taps(self, rows: list[list[Index]]) -> Iterator[tuple[Index, list[Start]]]:
        """Each flat tap, with where every row's inputs start and whether they exist."""
        k, product = self.k, self.product
        with ExitStack() as nest:
            taps = [nest.enter_context(k.loop(count)) for count in product.taps]
            sources = [product.source_at(self.group, row, taps) for row in rows]
            # Words count on every tap being summed, and barriers on every thread arriving.
            skips = self.tile.span == product.rows[-1] and not (self.words or self.shared_steps)
            nest.enter_context(k.when(sources[0].line_exists if skips else True))
            starts = []
            for position, line_exists, exists_on_line in sources:
                exists = exists_on_line if skips else line_exists & exists_on_line
                starts.append((position.or_zero(exists), exists))
            k.hoist(*itertools.chain(*starts))
            yield flatten(taps, product.taps), starts

    def _sum_elements(
        self, rows: list[list[Index]], block: Index, initial: list[Value]
    ) -> Sequence[Sequence[Value]]:
        k, product, operands = self.k, self.product, self.operands
        sums = [[k.variable(value) for value in initial] for _ in rows]
        lanes = math.gcd(k.schedule.depth_lanes, k.schedule.lanes, product.depth)
        lanes = lanes if product.source_stride == 1 else 1
        with self._taps(rows) as (tap, starts), self._depths(tap, block, lanes) as (depth, read):
            inputs = [
                operands.centred(
                    operands.source,
                    k.load(operands.source, at + depth * product.source_stride, lanes),
                )
                for at, _ in starts
            ]
            for lane in range(lanes):
                weights = read(depth + lane)
                for value, (_, exists), vectors in zip(inputs, starts, sums, strict=True):
                    for total, weight in zip(vectors, weights, strict=True):
                        factor = maths.where(exists, value.part(lane).splat(weight.lanes), 0)
                        products = k.limits.integer_products
                        k.assign(total, multiply_add_small(products, factor, weight, total))
        return sums

    @contextmanager
    def _depths(self, tap: Index, block: Index, lanes: int) -> Iterator[tuple[Index, WeightReader]]:
        """Loops over the depth, `lanes` at a time."""
        k, tile, depth = self.k, self.tile, self.product.depth
        weight_set = self.product.weight_set_of(self.group)

        def load(step: Index, block: Index, slot: Index | int, lanes: int) -> Value:
            at = self.packed.at(weight_set, tap, step, block) + slot
            stored = k.load(self.packed.tensor, at, lanes)
            return self.operands.centred(self.operands.weights, stored)

        places = [(slot, n) for slot, (_, n) in zip(tile.slots, tile.vectors, strict=True)]
        if not self.shared_steps:
            with self._loop(depth // lanes) as turn:
                yield turn * lanes, lambda step: [load(step, block, *place) for place in places]
            return
        shape, width = (self.shared_steps, self.patch_blocks, tile.stride), tile.vectors[0][1]
        storage = Storage.FLOAT32 if self.operands.accumulator is FLOAT32 else Storage.INT32
        shared, count = k.array(Space.SHARED, storage, math.prod(shape)), math.prod(shape) // width
        with k.loop(depth // shape[0]) as chunk:
            base = chunk * shape[0]
            for first in range(0, count, k.group_size):
                at = (k.member + first).clamped(count) * width
                step, across, slot = unflatten(at, shape)
                fetched = (self.patch_start + across).clamped(self.blocks)
                k.store(shared, at, load(base + step, fetched, slot, width))
            k.barrier()

            def read(step: Index) -> list[Value]:
                at = flatten([step - base, block - self.patch_start, 0], shape)
                return [shared.load(at + slot, lanes) for slot, lanes in places]

            with k.loop(shape[0] // lanes) as turn:
                yield base + turn * lanes, read
            k.barrier()

    def _sum_words(
        self, words: Words, rows: list[list[Index]], block: Index, initial: list[Value]
    ) -> Sequence[Sequence[Value]]:
        k, product, tile = self.k, self.product, self.tile
        weight_set, widths = product.weight_set_of(self.group), [n for _, n in tile.vectors]
        places = list(zip(tile.slots, widths, strict=True))
        term = flatten([weight_set, block, 0], self.constant_term.shape)
        initial = [
            value + k.load(self.constant_term, term + slot, lanes)
            for value, (slot, lanes) in zip(initial, places, strict=True)
        ]
        initial += [literal(0, INT32, NARROWEST)] * bool(words.weight_zero)
        sums = [[k.variable(value) for value in initial] for _ in rows]
        padding = _as_int32(words.source_zero % 256 * EVERY_BYTE)
        whole, rest = divmod(product.depth, WORD)
        with self._taps(rows) as (tap, starts):

            def add(step: Index, depth: Index, fresh_bytes: int) -> None:
                at = self.packed.at(weight_set, tap, step, block)
                weights = [k.load(self.packed.tensor, at + slot, lanes) for slot, lanes in places]
                ones = EVERY_BYTE << 8 * (WORD - fresh_bytes) & EVERY_BYTE
                weights += [literal(ones, INT32, NARROWEST)] * bool(words.weight_zero)
                for (start, exists), vectors in zip(starts, sums, strict=True):
                    word = k.memory.load_word(self.operands.source, start + depth).splat(widths[0])
                    word = maths.where(exists, word, padding)
                    for total, weight in zip(vectors, weights, strict=True):
                        k.assign(total, words.quads.add(total, word.part(0, total.lanes), weight))

            with self._loop(whole) as step:
                add(step, step * WORD, WORD)
            if rest:
                add(Index(whole), Index(product.depth - WORD), rest)
        if not words.weight_zero:
            return sums
        return [
            [total - (source_sum * words.weight_zero).part(0) for total in vectors]
            for *vectors, source_sum in sums
        ]

    @contextmanager
    def _loop(self, count: int) -> Iterator[Index]:
        short = (
            self.k.schedule.is_serial
            and math.prod(self.product.taps) > 1
            and count <= UNROLLED_STEPS
        )
        with self.k.loop(count, unroll=count if short else 1) as turn:
            yield turn


def _as_int32(bits: int) -> int:
    return bits - (bits >> 31 << 32)
