"""The kernels that combine the elements along one axis.

A long axis is shared between threads, whose partial results a further launch combines. That is
what split-K does for a GEMM.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.codegen.scalars import Kind, ScalarType
from delegate.codegen.sizes import ceil_div
from delegate.codegen.values import Value, literal
from delegate.graph import Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel

Read = Callable[[TensorKernel, Index, int], Value]  # of a position and a number of lanes
Write = Callable[[TensorKernel, Index, Value], None]


@dataclass(frozen=True)
class Reducer:
    combine: Callable[[Number, Number], Number]
    float_identity: float
    int_identity: int

    def identity(self, type_: ScalarType, lanes: int = 1) -> Value:
        return literal(
            self.float_identity if type_.kind is Kind.FLOAT else self.int_identity, type_, lanes
        )


SUM = Reducer(lambda a, b: a + b, 0, 0)
PRODUCT = Reducer(lambda a, b: a * b, 1, 1)
MAXIMUM = Reducer(maths.maximum, -math.inf, -(2**31))
MINIMUM = Reducer(maths.minimum, math.inf, 2**31 - 1)


def read_from(tensor: Tensor) -> Read:
    return lambda k, position, lanes: k.load_real(tensor, position, lanes)


def write_to(tensor: Tensor) -> Write:
    return lambda k, position, value: k.write(tensor, position, value)


def reduce_axis(
    lowering: Lowering,
    reducer: Reducer,
    type_: ScalarType,
    shape: tuple[int, int, int],
    read: Read,
    write: Write,
) -> None:
    """Reduces the middle axis of [outer, count, inner] to [outer, inner]."""
    outer, count, inner = shape
    schedule = lowering.schedule
    # With nothing inside the axis, vectors run along it.
    lanes = schedule.lanes if inner == 1 and count >= schedule.lanes else 1
    steps, chunk = count // lanes, schedule.reduction_chunk
    parts = max(ceil_div(steps, chunk), 1)
    partial = lowering.scratch((outer, parts, inner), type_.dtype)
    write_part = write if parts == 1 else write_to(partial)
    with lowering.kernel() as k:
        for (row, part, column), width in k.sweep((outer, parts, inner)):
            first = row * (count * inner) + column
            total = k.variable(reducer.identity(type_, width * lanes))
            with k.loop(min(steps, chunk)) as turn:
                step = part * chunk + turn
                with k.when(step < steps):
                    at = first + step.known_within(steps) * (lanes * inner)
                    k.assign(total, reducer.combine(total, read(k, at, width * lanes)))
            if lanes > 1:
                total = k.variable(reduce(reducer.combine, map(total.part, range(lanes))))
                with k.when(part < 1):
                    for position in range(steps * lanes, count):
                        k.assign(total, reducer.combine(total, read(k, first + position, 1)))
            write_part(k, (row * parts + part) * inner + column, total)
    if parts > 1:
        reduce_axis(lowering, reducer, type_, (outer, parts, inner), read_from(partial), write)
