"""What the ways of computing attention share: its operands, its masks, and skipping keys."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.sizes import cover
from delegate.codegen.target import Target
from delegate.codegen.values import Value, literal
from delegate.graph import Node
from delegate.graph.fused import AttentionParams, Operand
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.reduce_kernels import MAXIMUM, reduce_row

LOWEST = float(np.finfo(np.float32).min)  # a maximum starts here, as -inf less -inf is NaN
HIDDEN = 1e8  # a key whose mask is this far under its row's best has a weight of exactly zero

Rows = tuple[int, Callable[[Index], Index]]  # how many a thread has, and which each one is


def any_seen(rows: Iterable[tuple[Sequence[Value], Value]]) -> Value:
    """Whether any row's scores or masks come near its peak so far. A NaN does."""
    levels = [(values, peak - HIDDEN) for values, peak in rows]
    return ~reduce(operator.and_, [each < level for values, level in levels for each in values])


class Algorithm(ABC):
    def __init__(self, lowering: Lowering, node: Node) -> None:
        self.lowering, self.node, self.params = lowering, node, node.params_as(AttentionParams)
        self.groups, self.rows, self.keys, self.depth, self.value_depth = self.params.sizes

    @classmethod
    @abstractmethod
    def suits(cls, target: Target, params: AttentionParams) -> bool: ...

    @abstractmethod
    def lower(self) -> None: ...

    def load(self, k: TensorKernel, operand: Operand, at: tuple[Index, ...], lanes: int) -> Value:
        return k.load_real(self.node.input(operand.position), operand.walk.at(*at), lanes)

    def mask(self, k: TensorKernel, at: tuple[Index, Index, Index], lanes: int) -> Value:
        """What the masks make of a score of zero, for some neighbouring keys."""
        total: Value | None = None
        for operand, factor, keeps in self.params.masks:
            value = self.load(k, operand, at, lanes)
            if value.type is FLOAT32:
                value = value if factor == 1 else value * factor
                total = value if total is None else total + value
            else:
                kept = 0.0 if total is None else total
                total = maths.where(value, *(kept, factor)[:: 1 if keeps else -1])
        assert total is not None
        return total

    def score(self, product: Value, mask: Value | None) -> Value:
        """From a scaled query's product with a key."""
        if self.params.cap is not None:
            product = maths.tanh(product) * self.params.cap
        if mask is None:
            return product
        masks, node = self.params.masks, self.node
        fills = [x.factor for x in masks if node.input(x.operand.position).dtype == "bool"]
        # A boolean mask replaces the score, which may be NaN or huge.
        score: Value = product + mask
        return maths.where(mask <= max(fills) / 2, mask, score) if fills else score

    def hiding_level(self, k: TensorKernel, group: Index, rows: Rows) -> Value | None:
        """The mask value under which a key is hidden from each of a thread's rows."""
        if not self.params.masks:
            return None
        count, row_at = rows
        least = k.variable(literal(math.inf, FLOAT32))
        with k.loop(count) as number:
            row = row_at(number)

            def read(key: Index, lanes: int) -> Value:
                return self.mask(k, (group, row, key), lanes)

            best = reduce_row(k, MAXIMUM, FLOAT32, self.keys, read)
            k.assign(least, maths.minimum(least, best))
        return k.variable(least - HIDDEN)

    @contextmanager
    def unless_hidden(
        self,
        k: TensorKernel,
        level: Value | None,
        group: Index,
        rows: Rows,
        keys: tuple[Index, int],
    ) -> Iterator[None]:
        """`keys` has the first of a block, and its length."""
        if level is None:
            yield
            return
        (count, row_at), (first, length) = rows, keys
        vectors = cover(length, k.schedule.lanes, narrowest=k.schedule.lanes)
        seen = k.variable(literal(0, FLOAT32, vectors[0][1]))
        with k.loop(count) as number:
            for offset, lanes in vectors:
                mask = self.mask(k, (group, row_at(number), first + offset), lanes)
                k.assign(seen, maths.where(mask < level, seen, 1.0))  # so a NaN is seen
        with k.when(across_lanes(maths.maximum, seen) > 0):
            yield
