"""What the flash attention kernels share: their operands, their masks, and skipping keys."""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value, literal, stack
from delegate.graph import Node
from delegate.graph.fused import AttentionParams, Mask, Operand
from delegate.kernels.reduce.axis import MAXIMUM, reduce_row
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, cover, power_of_two_within
from delegate.symbolic import assume_at_least, greater, is_fixed
from delegate.targets.target import Target

LOWEST = float(np.finfo(np.float32).min)  # a maximum starts here, as -inf less -inf is NaN
HIDDEN = 1e8  # a key whose mask is this far under its row's best has a weight of exactly zero
FEWEST_KEYS = 16  # that fill any vector or step. Only a free number of keys is ever less.

Rows = tuple[int, Callable[[Index], Index]]  # how many a thread has, and which each one is
ScoreAt = tuple[Index, Index, Index]  # a group, a row and a key


class MaskStage(NamedTuple):
    """Consecutive masks of one kind, which act on a score as one value.

    Added masks and boolean ones cannot share a value: a low sum does not tell whether the score
    is still part of it.
    """

    replaces: bool  # its masks are boolean, and their fills are negative
    masks: tuple[Mask, ...]

    @property
    def varies_by_row(self) -> bool:
        return any(mask.operand.walk.stride(1) != 0 for mask in self.masks)


def _stages_of(node: Node) -> list[MaskStage]:
    masks = node.params_as(AttentionParams).masks
    runs = itertools.groupby(masks, lambda x: node.input(x.operand.position).dtype == "bool")
    return [MaskStage(replaces, tuple(run)) for replaces, run in runs]


def _masked(score: Value, stages: Sequence[MaskStage], masks: Sequence[Value]) -> Value:
    for stage, mask in zip(stages, masks, strict=True):
        score = maths.where(mask < 0, mask, score) if stage.replaces else score + mask
    return score


def any_seen(rows: Iterable[tuple[Sequence[Value], Value]]) -> Value:
    """Whether any row's scores or masks come near its peak so far. A NaN does."""
    levels = [(values, peak - HIDDEN) for values, peak in rows]
    return ~reduce(operator.and_, [each < level for values, level in levels for each in values])


def _vector_starts(k: TensorKernel, length: int, lanes: int) -> Iterator[Index]:
    """Covers a block of keys with whole vectors. The caller's loop body is built for each."""
    if is_fixed(length):
        yield from (Index(start) for start, _ in cover(length, lanes, narrowest=lanes))
        return
    with k.loop(ceil_div(length, lanes)) as turn:
        yield block_start(turn, lanes, greater(length, lanes))


class FlashAttention(ABC):
    """One way of computing flash attention, for the targets and sizes that it suits."""

    def __init__(self, lowering: Lowering, node: Node) -> None:
        self.lowering, self.node, self.params = lowering, node, node.params_as(AttentionParams)
        self.groups, self.rows, self.keys, self.depth, self.value_depth = self.params.sizes
        self.stages = _stages_of(node)

    @classmethod
    @abstractmethod
    def suits(cls, target: Target, params: AttentionParams) -> bool: ...

    @classmethod
    def fewest_rows(cls, target: Target) -> int:
        """How many rows it needs to be worth choosing. It is right for any number."""
        return 1

    @abstractmethod
    def lower(self) -> None: ...

    def has_enough_keys(self) -> bool:
        """Whether the keys are sure to fill a vector or a step."""
        return assume_at_least(self.keys, FEWEST_KEYS)

    def step_start(self, number: Index, step: int) -> Index:
        """The first key of a step. The last step moves back, as far as it can, to end with them."""
        extent = self.keys if self.has_enough_keys() else greater(self.keys, step)
        return block_start(number, step, extent)

    def load(self, k: TensorKernel, operand: Operand, at: tuple[Index, ...], lanes: int) -> Value:
        return k.load_real(self.node.input(operand.position), operand.walk.at(*at), lanes)

    def load_by_key(
        self, k: TensorKernel, operand: Operand, at: tuple[Index, Index, Index], lanes: int
    ) -> Value:
        """Loads part of a key or of its value. The last key stands in for any past the end."""
        group, key, column = at
        return self.load(k, operand, (group, key.clamped(self.keys), column), lanes)

    def _load_mask(self, k: TensorKernel, operand: Operand, at: ScoreAt, lanes: int) -> Value:
        if self.has_enough_keys():
            return self.load(k, operand, at, lanes)
        keys = ((at[2] + lane).clamped(self.keys) for lane in range(lanes))
        return stack([self.load(k, operand, (*at[:2], key), 1) for key in keys])

    def mask(self, k: TensorKernel, stage: MaskStage, at: ScoreAt, lanes: int) -> Value:
        """A stage's value for some neighbouring keys: what it adds, or else its fill or zero."""
        total: Value | None = None
        for operand, factor, keeps in stage.masks:
            value = self._load_mask(k, operand, at, lanes)
            if stage.replaces:
                kept = 0.0 if total is None else total
                total = maths.where(value, *(kept, factor)[:: 1 if keeps else -1])
            else:
                value = value if factor == 1 else value * factor
                total = value if total is None else total + value
        assert total is not None
        return total

    def masks(self, k: TensorKernel, at: ScoreAt, lanes: int) -> list[Value]:
        """The value of each stage."""
        return [self.mask(k, stage, at, lanes) for stage in self.stages]

    def offset(self, masks: Sequence[Value]) -> Value:
        """What the stages' values make of a score of zero."""
        return _masked(masks[0], self.stages[1:], masks[1:])

    def score(self, product: Value, masks: Sequence[Value]) -> Value:
        """The score for a scaled query's product with a key, given the stages' values."""
        if self.params.cap is not None:
            product = maths.tanh(product) * self.params.cap
        return _masked(product, self.stages, masks)

    def hiding_level(self, k: TensorKernel, group: Index, rows: Rows) -> Value | None:
        """The mask value under which a key is hidden from each of a thread's rows."""
        if not self.params.masks:
            return None
        count, row_at = rows
        least = k.variable(literal(math.inf, FLOAT32))
        with k.loop(count) as number:
            row = row_at(number)

            def read(key: Index, lanes: int) -> Value:
                return self.offset(self.masks(k, (group, row, key), lanes))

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
        """Skips a block of keys if the masks hide it from all of a thread's rows.

        `keys` has the first of the block, and its length.
        """
        if level is None:
            yield
            return
        (count, row_at), (first, length) = rows, keys
        lanes = k.schedule.lanes
        lanes = min(lanes, power_of_two_within(length)) if is_fixed(length) else lanes
        seen = k.variable(literal(0, FLOAT32, lanes))
        with k.loop(count) as number:
            for offset in _vector_starts(k, length, lanes):
                mask = self.offset(self.masks(k, (group, row_at(number), first + offset), lanes))
                k.assign(seen, maths.where(mask < level, seen, 1.0))  # so a NaN is seen
        with k.when(across_lanes(maths.maximum, seen) > 0):
            yield
