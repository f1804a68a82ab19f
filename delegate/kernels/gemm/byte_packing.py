"""Packs 8-bit and sub-byte weights into words, as a dot product instruction needs them.

A step is one word. The last word ends with the depth, so no read leaves the source. Any bytes of
it that the word before has covered get weights that add nothing.
"""

import math
from dataclasses import dataclass

import numpy as np

from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.integer_products import NARROWEST, WORD, Dot4
from delegate.codegen.kernel import Storage
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, apply, literal, stack
from delegate.graph import Array, Tensor, derive
from delegate.kernels.gemm.packing import (
    BLOCK,
    STEP,
    TAP,
    Packed,
    columns_of,
    matrices_of,
    order_of,
    pack_sub_byte,
    pack_words,
)
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiling import Tile
from delegate.kernels.operands import Operands
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.storage import bits_of
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.targets.target import IntegerProducts


@dataclass(frozen=True)
class Encoding:
    """The operands' signs as the instruction needs them, and their zero points as they then are."""

    dot: Dot4
    weight_shift: int  # added to each weight
    source_zero: int
    weight_zero: int  # what the instruction does not subtract itself
    flips_source: bool  # whether the kernel adds 128 to each input, as VNNI takes them unsigned

    @classmethod
    def of(cls, lowering: Lowering, operands: Operands) -> "Encoding":
        source, weights = operands.source, operands.weights
        products = lowering.target.limits.integer_products
        stored_signed = lowering.allocator.of(source).storage is Storage.INT8
        flips = stored_signed and products is IntegerProducts.VNNI
        signed_source = stored_signed and not flips
        signed_weights = {
            IntegerProducts.PMADDWD: weights.dtype != "uint8",
            IntegerProducts.VNNI: True,
        }.get(products, signed_source)
        shift = 128 * ((weights.dtype != "uint8") - signed_weights)
        source_zero = numerics.zero_of(source) + 128 * ((source.dtype == "int8") - signed_source)
        zero = numerics.zero_of(weights) + shift
        subtracted = zero if products is IntegerProducts.PMADDWD else 0
        symmetric = products is IntegerProducts.SMULL and numerics.is_symmetric(weights)
        dot = Dot4(products, signed_source, signed_weights, subtracted, symmetric)
        return cls(dot, shift, source_zero, zero - subtracted, flips)


def word_of(byte: int, fresh: int = WORD, others: int = 0) -> int:
    """The int32 whose last `fresh` bytes are this one."""
    four = [others % 256] * (WORD - fresh) + [byte % 256] * fresh
    return int.from_bytes(four, "little", signed=True)


def pack_constant(
    lowering: Lowering, gemm: Gemm, tile: Tile, encoding: Encoding
) -> tuple[Packed, Tensor]:
    """Packs constant weights into words, and gives the constant term by set, block and slot.

    Sub-byte weights count many times over, as the top bits of bytes. Steps then share a word: the
    first has the top bits of each byte, and the next has those below.
    """
    weights, matrices = gemm.operands.weights, matrices_of(gemm)
    bits, shift = bits_of(weights), encoding.weight_shift % 256
    matrices = derive.inserted(matrices, BLOCK, gemm.columns, max(tile.width - gemm.columns, 0))
    factor, columns = -encoding.source_zero << 8 - bits, columns_of(gemm, tile)
    sums = derive.summed(matrices, (TAP, STEP), numerics.zero_of(weights), factor)
    term = derive.rearranged(sums, lambda x: np.ascontiguousarray(x[:, columns]))
    # Adding or subtracting 128 only flips a weight's top bit. That is done last, to padding too.
    nothing = (encoding.dot.weight_zero % 256 ^ shift) >> 8 - bits
    whole = gemm.depth // WORD * WORD
    matrices = derive.inserted(matrices, STEP, whole, -gemm.depth % WORD, nothing)
    if bits == 4:  # riffling whole words is far quicker than moving each weight
        plain, order = pack_sub_byte(lowering, gemm, tile, _whole_words(matrices, bits, nothing))
        words, shift = derive.riffled(plain.elements), shift | shift >> bits
    elif bits == 2:
        by_byte = derive.rearranged(_whole_words(matrices, bits, nothing), _last_step_first)
        plain, order = pack_sub_byte(lowering, gemm, tile, by_byte)
        words, shift = plain.elements, sum(shift >> at for at in range(0, 8, bits))
    else:
        plain, order = pack_words(lowering, gemm, tile, matrices)
        words = plain.elements
    words = _split(words) if encoding.dot.splits else words
    stored = derive.flipped(words, word_of(shift) % 2**32)
    return Packed(Tensor.constant(stored), order), Tensor.constant(term)


def _whole_words(matrices: Array, bits: int, nothing: int) -> Array:
    return derive.padded(matrices, STEP, WORD * 8 // bits, nothing)


def _last_step_first(matrices: Array) -> Array:
    """Gives each byte of a word of int2 weights one from each of four steps, the last lowest."""
    by_step = matrices.reshape(*matrices.shape[:STEP], -1, 4, WORD, matrices.shape[-1])
    return by_step[..., ::-1, :, :].swapaxes(-2, -3).reshape(matrices.shape)


def _split(words: Array) -> Array:
    """Reorders packed words for a dot product that takes two bytes a lane: see Dot4.splits."""
    pairs = words.view(np.int16).reshape(-1, NARROWEST, 2).swapaxes(1, 2)
    return derive.contiguous(pairs).reshape(-1).view(np.int32).reshape(words.shape)


def ones(encoding: Encoding, fresh: int) -> Value:
    """The weights that sum a word's last `fresh` bytes."""
    words = np.full(NARROWEST, word_of(1, fresh), np.int32)
    return stack([literal(x, INT32) for x in (_split(words) if encoding.dot.splits else words)])


def step_of(word: Value, number: int, bits: int) -> Value:
    """One of the steps in a word of sub-byte weights."""
    lift = 1 << number * bits
    raised = apply(Operation.WRAPPING_MULTIPLY_ADD, word, lift, 0) if number else word
    top_bits: Value = raised & word_of(0xFF00 >> bits)
    return top_bits


def pack_at_run_time(
    lowering: Lowering, gemm: Gemm, tile: Tile, encoding: Encoding
) -> tuple[Packed, Tensor]:
    """Packs weights that arrive at run time as `pack_constant` would, by a kernel."""
    order, taps = order_of(lowering.schedule), math.prod(gemm.taps)
    blocks, (whole, rest) = ceil_div(gemm.columns, tile.width), divmod(gemm.depth, WORD)
    logical = gemm.weight_sets, taps, whole + bool(rest), blocks
    shape = (*(logical[axis] for axis in order), tile.stride)
    packed = Packed(lowering.scratch(shape, "int32"), order)
    term = lowering.scratch((gemm.weight_sets, blocks, tile.stride), "int32")
    with lowering.kernel() as k, k.grid(gemm.weight_sets, blocks) as (weight_set, block):
        sums = [k.variable(literal(0, INT32, lanes)) for _, lanes in tile.slots]
        first_column = block_start(block, tile.width, max(gemm.columns, tile.width))

        def pack(tap: Index, step: Index, depth: Index, fresh: int) -> None:
            first, exists = gemm.weights_at(weight_set, tap)
            first = first.or_zero(exists) + depth * gemm.weight_strides[0]
            for total, (slot, lanes), (offset, _) in zip(
                sums, tile.slots, tile.vectors, strict=True
            ):
                words = _words(k, lowering, gemm, encoding, first, first_column + offset, lanes)
                if fresh < WORD:
                    words = words & word_of(255, fresh) | word_of(
                        0, fresh, encoding.dot.weight_zero
                    )
                k.write(packed.tensor, packed.at(weight_set, tap, step, block) + slot, words)
                k.assign(total, encoding.dot.add(total, literal(word_of(1), INT32), words))

        with k.loop(taps) as tap:
            with k.loop(whole) as step:
                pack(tap, step, step * WORD, WORD)
            if rest:
                pack(tap, Index(whole), Index(gemm.depth - WORD), rest)
        for total, (slot, _) in zip(sums, tile.slots, strict=True):
            centred = total - encoding.weight_zero * taps * gemm.depth
            at = flatten([weight_set, block, slot], term.shape)
            k.write(term, at, centred * -encoding.source_zero)
    return packed, term


def _words(
    k: TensorKernel,
    lowering: Lowering,
    gemm: Gemm,
    encoding: Encoding,
    first: Index,
    column: Index,
    lanes: int,
) -> Value:
    """Four weights along the depth, for each of some neighbouring columns."""
    weights, (along_depth, along_columns) = gemm.operands.weights, gemm.weight_strides
    starts = [first + (column + i).clamped(gemm.columns) * along_columns for i in range(lanes)]
    if along_depth == 1:
        words = stack([k.memory.load_words(weights, start) for start in starts])
        is_signed = lowering.allocator.of(weights).storage is Storage.INT8
        return words if is_signed == encoding.dot.signed_weights else words ^ word_of(128)
    step = lanes if along_columns == 1 and lanes <= gemm.columns else 1
    words = literal(0, INT32, lanes)
    for byte in reversed(range(WORD)):
        row = stack([k.load(weights, start + byte * along_depth, step) for start in starts[::step]])
        words = apply(
            Operation.WRAPPING_MULTIPLY_ADD, words, 256, row + encoding.weight_shift & 255
        )
    return words
