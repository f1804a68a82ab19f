"""The base of the elementwise ops, whose one formula is both kernel and reference."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.maths import Number
from delegate.codegen.scalars import INT32
from delegate.codegen.values import LookUp, Value, convert
from delegate.graph import Array, Node, Shape, Tensor
from delegate.lowering import numerics
from delegate.lowering.broadcasting import uniform_from
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    Op,
    Reads,
    broadcast_shapes,
)
from delegate.sizes import ceil_div, power_of_two_within
from delegate.symbolic import assume_at_least, gcd, is_fixed, typical

LARGE = 1 << 16
MOST_VECTORS = 7  # of short runs, that one work item takes


class Elementwise(Op):
    @abstractmethod
    def formula(self, node: Node, *operands: Number) -> Number:
        """The result for one element of each input."""

    def shapes(self, node: Node) -> list[Shape]:
        return [broadcast_shapes(*(tensor.shape for tensor in node.present_inputs))]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.broadcast_to(self.formula(node, *values), node.output.shape)

    def in_kernel(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        operands = stored
        if self.reads is Reads.REAL:
            operands = list(map(numerics.decode, node.present_inputs, stored))
        result: Value = numerics.finish(node, self.formula(node, *operands))
        return result

    def in_epilogue(
        self,
        k: TensorKernel,
        node: Node,
        position: Index,
        lanes: int,
        known: Mapping[Tensor, Value],
    ) -> Value:
        stored = [
            known[x] if x in known else k.load_broadcast(x, position, lanes, node.output.shape)
            for x in node.present_inputs
        ]
        # A narrower lookup takes as many instructions, which then cost more than most formulas.
        worthwhile = lanes == k.byte_lanes or (k.limits.byte_table == 128 and lanes > 1)
        if worthwhile and (source := self._table_source(k, node)):
            index = stored[node.present_inputs.index(source)]
            found = convert(LookUp(self._table(node, source), index, k.limits.byte_table), INT32)
            return found if node.output.dtype == "int8" else found & 255
        return self.in_kernel(k, node, stored)

    def _table_source(self, k: TensorKernel, node: Node) -> Tensor | None:
        """The one 8-bit tensor on which an 8-bit result depends, if the device has lookups."""
        varying = {
            each for each in node.present_inputs if each.data is None or each.size not in (0, 1)
        }
        narrow = all(each.dtype in numerics.EIGHT_BIT for each in (*varying, node.output))
        suits = k.limits.byte_table and self.reads is Reads.REAL and narrow and len(varying) == 1
        return varying.pop() if suits else None

    def _table(self, node: Node, source: Tensor) -> bytes:
        """Tabulates the node's stored result for each byte of the source."""
        every = np.arange(256, dtype=np.uint8).view(source.dtype)
        with np.errstate(all="ignore"):
            operands = [
                numerics.decode(each, every if each is source else np.ravel(np.asarray(each.data)))
                for each in node.present_inputs
            ]
            stored = numerics.finish(node, self.formula(node, *operands))
        return np.asarray(stored).astype(np.uint8).tobytes()

    def lower(self, node: Node, lowering: Lowering) -> None:
        output = node.output
        operands = [tensor for member in (node, *node.epilogue) for tensor in member.present_inputs]
        shape = output.shape
        inner = max(uniform_from(shape, tensor.shape, len(shape)) for tensor in operands)
        outer = max(uniform_from(shape, tensor.shape, inner) for tensor in operands)
        rows, run = math.prod(shape[outer:inner]), math.prod(shape[inner:])

        def build(k: TensorKernel) -> None:
            width = k.byte_lanes if self._table_source(k, node) else _width(k, node, run)
            for at, lanes in _vectors(k, output.size, rows, run, width):
                k.write_finished(output, at, self.in_epilogue(k, node, at, lanes, {}))

        lowering.launch(build, *node.present_inputs, output)


def _vectors(
    k: TensorKernel, size: int, rows: int, run: int, width: int
) -> Iterator[tuple[Index, int]]:
    """A grid over a tensor whose operands are uniform along each run, and each stretch of rows."""
    lanes = k.schedule.lanes
    tile = math.lcm(typical(run), lanes)
    is_short = is_fixed(run) and run < lanes and tile <= MOST_VECTORS * lanes
    if not (is_short and assume_at_least(rows, ceil_div(tile * MOST_VECTORS, run))):
        for coordinates, own in k.sweep((size // run, run), lanes=width):
            yield flatten(coordinates, (size // run, run)), own
        return
    # Short runs, such as a pixel's colours, fill vectors together.
    with k.grid(size // (rows * run), ceil_div(rows * run, tile)) as (outer, block):
        start = (outer * rows + block_start(block, tile // run, rows)) * run
        yield from ((start + offset, lanes) for offset in range(0, tile, lanes))


def _width(k: TensorKernel, node: Node, run: int) -> int:
    """Chooses how many elements a work item takes at once.

    Several vectors side by side keep a processor busy through a formula's long chain.
    """
    wide = k.schedule.lanes * power_of_two_within(max(k.schedule.registers // 8, 1))
    repays = typical(node.output.size) >= LARGE and len(node.epilogue) <= 2  # the longer code
    fits = gcd(run) % wide == 0 or (is_fixed(run) and run >= 8 * wide)
    return wide if k.limits.wide_vectors and repays and fits else k.schedule.lanes


class Formula(Elementwise):
    """An elementwise op that is one plain function, with no parameters but a fused activation."""

    def __init__(self, function: Callable[..., Number], arity: int, types: Sequence[str]) -> None:
        self.function = function
        self.signature = replace(self.signature, types=types, arity=(arity, arity))

    def formula(self, node: Node, *operands: Number) -> Number:
        return self.function(*operands)
