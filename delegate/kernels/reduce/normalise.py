"""Kernels that rescale each row of the last axis by its total, as a softmax does.

Short rows get a vector's lane each, and longer ones a thread or a split-K group. The longest take
separate launches for their maxima, their totals and their results.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.maths import Number
from delegate.codegen.permutations import interleave
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value
from delegate.graph import Tensor
from delegate.kernels.reduce import rows
from delegate.kernels.reduce.axis import MAXIMUM, SUM, read_from, reduce_axis, reduce_row, write_to
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import is_fixed, typical

SHORT_ROW, LONGEST_ROW = 12, 1 << 14


@dataclass(frozen=True)
class RowNormaliser:
    """A normalisation, given as the term that each element adds to a total, and the result."""

    source: Tensor
    output: Tensor
    term: Callable[[Number], Number]
    result: Callable[[Number, Number, Number], Number]  # of an element, its term and the total
    subtracts_maximum: bool  # from each element, first
    reuses_term: bool  # in the result, so that it is worth keeping

    def lower(self, lowering: Lowering) -> None:
        source, schedule = self.source, lowering.schedule
        length = source.shape[-1]
        count = source.size // length
        # One kernel takes whole rows, unless that would leave most threads with too little.
        fills_device = typical(count) >= schedule.workers and typical(length) <= LONGEST_ROW
        if rows.are_short(lowering.target, count, length, SHORT_ROW):
            with lowering.kernel() as k:
                self._across_rows(k, count, length)
        elif (
            fills_device
            or typical(length) <= schedule.reduction_chunk * schedule.lanes // 4 * schedule.split_k
        ):
            with lowering.kernel() as k, rows.split_k_grid(k, count, length) as (row,):
                self._one_row(k, row * length, length)
        else:
            self._in_passes(lowering, count, length)

    def _across_rows(self, k: TensorKernel, count: int, length: int) -> None:
        read = partial(k.load_real, self.source)
        for row, columns in rows.across_rows(k, count, length, read):
            if self.subtracts_maximum:
                maximum = reduce(maths.maximum, columns, -math.inf)
                columns = [x - maximum for x in columns]
            terms = [self.term(x) for x in columns]
            total = reduce(operator.add, terms)
            results = [self.result(x, term, total) for x, term in zip(columns, terms, strict=True)]
            for number, vector in enumerate(interleave(k.limits, results)):
                k.write(self.output, row * length + number * vector.lanes, vector)

    def _one_row(self, k: TensorKernel, first: Index, length: int) -> None:
        def read(at: Index, lanes: int) -> Value:
            return k.load_real(self.source, first + at, lanes)

        maximum = reduce_row(k, MAXIMUM, FLOAT32, length, read) if self.subtracts_maximum else None
        keeps = (
            self.reuses_term
            and is_fixed(length)
            and k.limits.private_bytes >= LONGEST_ROW * Storage.FLOAT32.itemsize
        )
        kept = k.array(Space.PRIVATE, Storage.FLOAT32, length) if keeps else None

        def shifted(at: Index, lanes: int) -> Value:
            return read(at, lanes) if maximum is None else read(at, lanes) - maximum

        def term(at: Index, lanes: int) -> Value:
            value: Value = self.term(shifted(at, lanes))
            if kept:
                value = k.variable(value)
                k.store(kept, at, value)
            return value

        total = reduce_row(k, SUM, FLOAT32, length, term)
        for at, lanes, _, _ in rows.along_row(k, length):
            own = kept.load(at, lanes) if kept else term(at, lanes)
            k.write(self.output, first + at, self.result(shifted(at, lanes), own, total))

    def _in_passes(self, lowering: Lowering, count: int, length: int) -> None:
        source, shape = self.source, (count, length, 1)
        maxima: Tensor | None = None
        if self.subtracts_maximum:
            maxima = lowering.scratch((count,))
            reduce_axis(lowering, MAXIMUM, FLOAT32, shape, read_from(source), write_to(maxima))

        def shifted(k: TensorKernel, at: Index, lanes: int) -> Value:
            x = k.load_real(source, at, lanes)
            return x - k.load(maxima, at // length) if maxima else x

        def term(k: TensorKernel, at: Index, lanes: int) -> Any:
            return self.term(shifted(k, at, lanes))

        totals = lowering.scratch((count,))
        reduce_axis(lowering, SUM, FLOAT32, shape, term, write_to(totals))
        with lowering.kernel() as k:
            for (row, column), lanes in k.sweep((count, length)):
                at = row * length + column
                x = shifted(k, at, lanes)
                k.write(self.output, at, self.result(x, self.term(x), k.load(totals, row)))
