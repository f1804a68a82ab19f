"""Builds a kernel from Python: `with` blocks become its loops and branches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from delegate.codegen.index import Index, unflatten
from delegate.codegen.kernel import (
    Assign,
    Binding,
    Compute,
    Kernel,
    Loop,
    Statement,
    Store,
    View,
    When,
)
from delegate.codegen.target import Target
from delegate.codegen.unrolling import fit_loop_limit
from delegate.codegen.values import Condition, Kind, Value
from delegate.errors import DeviceError

THREAD = Value("name", Kind.INT, detail="thread")


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def pieces(count: int, lanes: int) -> Iterator[tuple[int, int]]:
    """Covers `count` elements with the widest vectors that fit, as (offset, lanes)."""
    offset = 0
    while offset < count:
        while offset + lanes > count:
            lanes //= 2
        yield offset, lanes
        offset += lanes


class KernelBuilder:
    def __init__(self, target: Target) -> None:
        self.limits, self.schedule = target.limits, target.schedule
        self._bindings: list[Binding] = []
        self._body: list[Statement] = []
        self._outermost = self._body
        self._names = 0
        self._arguments = 0
        self.threads = 0

    def bind(self, writable: bool) -> Binding:
        self._bindings.append(Binding(len(self._bindings), writable))
        return self._bindings[-1]

    def argument(self, extent: int) -> Index:
        """An integer in `range(extent)` that each launch chooses."""
        self._arguments += 1
        value = Value("name", Kind.INT, detail=f"argument{self._arguments - 1}")
        return Index.bounded(value, 0, extent - 1)

    def variable(self, initial: Value) -> Value:
        variable = Value("variable", initial.kind, initial.lanes, detail=self._name("v"))
        self._body.append(Assign(variable, initial, declares=True))
        return variable

    def thread_variable(self, initial: Value) -> Value:
        """A variable that lasts for the whole thread, wherever it is first needed."""
        variable = self.variable(initial)
        self._outermost.insert(0, self._body.pop())
        return variable

    def assign(self, variable: Value, value: Value) -> None:
        assert value.kind is variable.kind
        self._body.append(Assign(variable, value.splat(variable.lanes)))

    def hoist(self, *values: Index | Condition) -> None:
        """Computes values once, ahead of the loops that use them."""
        for value in values:
            if not isinstance(value, bool):
                self._body.append(Compute(value.value if isinstance(value, Index) else value))

    def store(self, view: View, index: Index, value: Value) -> None:
        assert view.binding.writable and value.kind is view.storage.kind
        self._body.append(Store(view.access(index, value.lanes), value))

    @contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        counter = Value("name", Kind.INT, detail=self._name("i"))
        with self._block() as body:
            yield Index.bounded(counter, 0, count - 1)
        if count == 1:
            self._body.extend(body)
        elif count > 1:
            self._body.append(Loop(counter, count, body))

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        with self._block() as body:
            yield
        if isinstance(condition, Value):
            self._body.append(When(condition, body))
        elif condition:
            self._body.extend(body)

    @contextmanager
    def grid(self, *extents: int) -> Iterator[list[Index]]:
        """Independent work items, the last axis fastest. Each kernel has one grid.

        The schedule decides how much of the grid is threads, and how much loops in each thread.
        """
        assert not self.threads, "a kernel has one grid"
        budget = min(self.schedule.serial_items, math.prod(extents) // self.schedule.min_threads)
        chunks = []  # how much of each axis one thread covers
        for extent in reversed(extents):
            parts = ceil_div(extent, max(budget, 1))
            chunks.append(ceil_div(extent, parts))
            budget = budget // extent
        chunks.reverse()
        counts = [ceil_div(extent, chunk) for extent, chunk in zip(extents, chunks, strict=True)]
        self.threads = math.prod(counts)
        thread = Index.bounded(THREAD, 0, self.threads - 1)
        starts = unflatten(thread, counts)
        self.hoist(*starts)
        with ExitStack() as nest:
            coordinates = []
            for start, chunk, extent in zip(starts, chunks, extents, strict=True):
                coordinate = start * chunk + nest.enter_context(self.loop(chunk))
                nest.enter_context(self.when(coordinate < extent))
                coordinates.append(coordinate.known_within(extent))
            yield coordinates

    def spans(self, block: Index, width: int, extent: int) -> Iterator[tuple[Index, int]]:
        """The start and length of a block of an axis: once if whole, and once for the last part.

        The caller's loop body is built for each, inside the branch that selects it.
        """
        whole, rest = divmod(extent, width)
        if whole:
            with self.when(block < whole):
                yield block.known_within(whole) * width, width
        if rest:
            with self.when(block >= whole):
                yield Index(whole * width), rest

    def sweep(self, shape: Sequence[int], run: int = 0) -> Iterator[tuple[list[Index], int]]:
        """A grid over a shape, in vectors along its last axis, as (coordinates, lanes).

        No vector crosses a multiple of `run`, if one is given.
        """
        *outer, extent = shape or (1,)
        width = math.gcd(self.schedule.lanes, run)
        with self.grid(*outer, ceil_div(extent, width)) as (*coordinates, block):
            for start, length in self.spans(block, width, extent):
                for offset, lanes in pieces(length, width):
                    yield [*coordinates, start + offset][: len(shape)], lanes

    def finish(self) -> Kernel:
        if len(self._bindings) > self.limits.bindings:
            raise DeviceError(
                f"a kernel needs {len(self._bindings)} buffers, "
                f"and the device allows {self.limits.bindings}"
            )
        if self.limits.loop_iterations is not None:
            fit_loop_limit(self._body, self.limits.loop_iterations)
        bindings, group_size = tuple(self._bindings), self.schedule.group_size
        return Kernel(bindings, self._arguments, self.threads, group_size, self._body)

    @contextmanager
    def _block(self) -> Iterator[list[Statement]]:
        outer, self._body = self._body, []
        yield self._body
        self._body = outer

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"
