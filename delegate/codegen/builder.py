"""Builds a kernel from Python: `with` blocks become its loops and branches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from delegate.codegen.index import Index, block_start, unflatten
from delegate.codegen.kernel import (
    Assign,
    Barrier,
    Binding,
    Compute,
    Kernel,
    Load,
    Loop,
    Prefetch,
    Read,
    Space,
    Statement,
    Storage,
    Store,
    View,
    When,
    every_value,
    sizes_in,
)
from delegate.codegen.maths import minimum
from delegate.codegen.scalars import BOOL, INT64, ScalarType
from delegate.codegen.values import Condition, Name, Value, Variable
from delegate.codegen.word_pairs import in_word_pairs
from delegate.errors import DeviceError
from delegate.sizes import ceil_div, cover, power_of_two_from
from delegate.symbolic import fitting, gcd, greater, is_fixed, lesser, typical
from delegate.symbolic.integers import example
from delegate.targets.target import Target

THREAD, GROUP, MEMBER = Name("thread"), Name("group"), Name("member")
THREADS_PER_WORKER = 16  # where threads loop: enough for a slow worker's share to go to others
UNROLLED_VECTORS = 4  # a thread that loops takes an axis of up to this many whole

SHORT_AXIS = 16  # and of up to this many items, however few the free axes turn out to have
MAX_COPIES = 256  # of one unrolled loop body; beyond this, compiling takes minutes


def _require_type(value: Value, wanted: ScalarType) -> None:
    if value.type is not wanted:
        raise TypeError(f"a value is {value.type.dtype} where {wanted.dtype} is needed")


@dataclass(frozen=True, kw_only=True)
class _ArrayView(View):
    """A view of memory that the kernel itself writes.

    Stores and barriers change what it holds, so its loads stay where they were written.
    """

    read: Callable[[Load], Value]

    def _loaded(self, load: Load) -> Value:
        return self.read(load)


class SplitK(NamedTuple):
    """The threads of a group that share one work item, each as a lane. See split_k.py."""

    size: int = 1
    lane: Index = Index()  # this thread's number among them
    stride: int = 1  # between their numbers in the group


class KernelBuilder:
    """Collects one kernel's bindings, variables and statements, for one target."""

    def __init__(self, target: Target, is_resizable: bool = False) -> None:
        self._is_resizable = is_resizable
        self.target, self.limits, self.schedule = target, target.limits, target.schedule
        self._bindings: list[Binding] = []
        self._arrays: list[Binding] = []
        self._body: list[Statement] = []
        self._outermost = self._body
        self._names = 0
        self._arguments = 0
        self.threads, self.group_size = 0, target.schedule.group_size
        self.split_k = SplitK()

    def bind(self, writable: bool, constant: bool = False) -> Binding:
        self._bindings.append(Binding(len(self._bindings), writable, constant=constant))
        return self._bindings[-1]

    def array(self, space: Space, storage: Storage, size: int) -> View:
        """Declares shared or private memory, which lasts only as long as a group or a thread."""
        nbytes = ceil_div(size * storage.itemsize, 16) * 16
        self._arrays.append(Binding(len(self._arrays), True, space, nbytes))
        return _ArrayView(self._arrays[-1], storage, read=self._read)

    def rereading(self, view: View) -> View:
        """A view through which a kernel may load device memory that it writes.

        Its elements must have 32 bits, and only one thread may touch each.
        """
        return _ArrayView(view.binding, view.storage, view.start, read=self._read)

    def barrier(self) -> None:
        self._body.append(Barrier())

    def argument(self, extent: int) -> Index:
        """Declares an integer in `range(extent)` that each launch chooses."""
        self._arguments += 1
        value = Name(f"argument{self._arguments - 1}")
        return Index.bounded(value, 0, extent - 1)

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self._name("v"), initial.type, initial.lanes)
        self._body.append(Assign(variable, initial, declares=True))
        return variable

    def thread_variable(self, initial: Value) -> Variable:
        """Declares a variable that lasts for the whole thread, wherever it is first needed."""
        variable = self.variable(initial)
        self._outermost.insert(0, self._body.pop())
        return variable

    def assign(self, variable: Variable, value: Value) -> None:
        _require_type(value, variable.type)
        self._body.append(Assign(variable, value.splat(variable.lanes)))

    def hoist(self, *values: Index | Condition) -> None:
        """Computes values once, ahead of the loops that use them."""
        for value in values:
            if not isinstance(value, bool):
                self._body.append(Compute(value.value if isinstance(value, Index) else value))

    def store(self, view: View, index: Index, value: Value) -> None:
        assert view.binding.writable
        _require_type(value, view.storage.arithmetic)
        self._body.append(Store(view.access(index, value.lanes), value))

    def prefetch(self, view: View, index: Index) -> None:
        self._body.append(Prefetch(view.access(index, 1)))

    @contextmanager
    def loop(self, count: int | Index, unroll: int = 1, rolled: bool = False) -> Iterator[Index]:
        """A loop, whose count may be fixed, symbolic or different in each thread."""
        counter, end = Name(self._name("n")), Index() + count  # i32 would hide a type in WGSL
        with self._block() as body:
            yield Index.bounded(counter, 0, end.high - 1)
        rolled = rolled or self.schedule.rolls_loops
        if end.terms:
            with self.when(end >= 1):
                self._body.append(Loop(counter, end.high, body, end=end.value))
        elif end.offset == 1:
            self._body.extend(body)
        elif end.offset > 1:
            self._body.append(Loop(counter, end.offset, body, unroll, rolled))

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        with self._block() as body:
            yield
        if isinstance(condition, Value):
            _require_type(condition, BOOL)
            self._body.append(When(condition, body))
        elif condition:
            self._body.extend(body)

    @contextmanager
    def grid(self, *extents: int) -> Iterator[list[Index]]:
        """Declares the kernel's one grid of independent work items, with the last axis fastest.

        The schedule decides how much of the grid is threads, and how much loops in each thread.
        """
        assert not self.threads, "a kernel has one grid"
        chunks = self._chunks(extents)
        counts = [ceil_div(extent, chunk) for extent, chunk in zip(extents, chunks, strict=True)]
        self.threads = math.prod(counts)
        thread = Index.bounded(THREAD, 0, self.threads - 1)
        starts = unflatten(thread, counts)
        self.hoist(*starts)
        with ExitStack() as nest:
            coordinates = []
            for start, chunk, extent in zip(starts, chunks, extents, strict=True):
                if is_fixed(chunk):
                    coordinate = start * chunk + nest.enter_context(self.loop(chunk))
                    nest.enter_context(self.when(coordinate < extent))
                    coordinates.append(coordinate.known_within(extent))
                    continue
                first = start.value * chunk
                count = Index.bounded(minimum(extent - first, chunk), 1, chunk)
                turn = nest.enter_context(self.loop(count))
                coordinates.append(Index.bounded(first + turn.value, 0, extent - 1))
            yield coordinates

    def _chunks(self, extents: Sequence[int]) -> list[int]:
        """How much of each axis of a grid one thread covers."""
        if self.schedule.serial_items == 1:
            return [1] * len(extents)
        wanted = self.schedule.workers * THREADS_PER_WORKER
        budget = lesser(self.schedule.serial_items, math.prod(extents) // wanted)
        chunks = []
        for extent in reversed(extents):
            is_short = is_fixed(extent) and extent <= min(SHORT_AXIS, typical(budget))
            parts = 1 if is_short else ceil_div(extent, greater(budget, 1))
            chunks.append(1 if budget in (0, 1) else ceil_div(extent, parts))
            budget = budget // extent
        return chunks[::-1]

    @contextmanager
    def split_grid(self, *extents: int, size: int, apart: bool = False) -> Iterator[list[Index]]:
        """Declares a split-K grid, in which `size` lanes share each work item.

        Spare threads repeat the last item, to reach every barrier. An item's lanes are neighbours,
        unless they are `apart` so that neighbouring items read side by side.
        """
        if size == 1:
            with self.grid(*extents) as coordinates:
                yield coordinates
            return
        assert not self.threads, "a kernel has one grid"
        count, in_group = math.prod(extents), self.group_size // size
        groups = ceil_div(count, in_group)
        self.threads = groups * self.group_size
        k_lane, item = divmod(self.member, in_group) if apart else divmod(self.member, size)[::-1]
        self.split_k = SplitK(size, k_lane, in_group if apart else 1)
        number = Index.bounded(GROUP, 0, groups - 1) * in_group + item
        coordinates = unflatten(number.clamped(count), extents)
        self.hoist(*coordinates)
        yield coordinates

    def patches(self, *extents: int, patch: tuple[int, int], split_k: int = 1) -> list[Index]:
        """Declares a grid in which each group covers a patch of the last two axes.

        Each item has `split_k` lanes. Threads past the end of an axis repeat its last item, so that
        all reach every barrier.
        """
        assert not self.threads, "a kernel has one grid"
        counts = [*extents[:-2], *map(ceil_div, extents[-2:], patch)]
        self.group_size = math.prod(patch) * split_k
        self.threads = math.prod(counts) * self.group_size
        *outer, down, across = unflatten(Index.bounded(GROUP, 0, math.prod(counts) - 1), counts)
        k_lane, row, column = unflatten(self.member, (split_k, *patch))
        self.split_k = SplitK(split_k, k_lane, math.prod(patch))
        inner = down * patch[0] + row, across * patch[1] + column
        coordinates = [*outer, *map(Index.clamped, inner, extents[-2:])]
        self.hoist(*coordinates)
        return coordinates

    @property
    def member(self) -> Index:
        """The thread's number within its group."""
        return Index.bounded(MEMBER, 0, self.group_size - 1)

    @property
    def byte_lanes(self) -> int:
        """The width of a vector of 8-bit elements, where they need not be widened."""
        return self.schedule.lanes * (4 if self.limits.narrow_lanes else 1)

    def blocks(self, extent: int, run: int = 0, lanes: int = 0) -> int:
        """How many work items `vectors` divides an axis into."""
        count = ceil_div(extent, self._width(extent, run, lanes))
        is_short = is_fixed(count) and count <= UNROLLED_VECTORS
        return 1 if is_short and not self.schedule.lockstep else count

    def _width(self, extent: int, run: int, lanes: int) -> int:
        width = gcd(lanes or self.schedule.lanes, run)
        return width if is_fixed(extent) or gcd(extent) % width == 0 else fitting(extent, width)

    def vectors(
        self, block: Index, extent: int, run: int = 0, lanes: int = 0
    ) -> Iterator[tuple[Index, int]]:
        """Yields the start and lanes of each vector in a block of an axis.

        The caller's loop body is built for each, inside the branch that selects it. No vector
        crosses a multiple of `run`, if one is given. `lanes` overrides the schedule's.
        """
        width = self._width(extent, run, lanes)
        if is_fixed(extent) and self.blocks(extent, run, lanes) == 1:
            yield from ((Index(start), own) for start, own in cover(extent, width))
            return
        whole, rest = divmod(extent, width)
        if rest and self.limits.unaligned_loads:  # a branch would cost more than lost alignment
            yield block_start(block, width, extent), width
            return
        with self.when(block < whole):
            yield block.known_within(whole) * width, width
        if rest:
            last = power_of_two_from(rest) if is_fixed(rest) else width
            with self.when(block >= whole):
                yield Index(extent - last), last

    def sweep(
        self, shape: Sequence[int], run: int = 0, lanes: int = 0
    ) -> Iterator[tuple[list[Index], int]]:
        """Declares a grid over a shape, in vectors along its last axis.

        It yields each vector's coordinates and lanes.
        """
        *outer, extent = shape or (1,)
        with self.grid(*outer, self.blocks(extent, run, lanes)) as (*coordinates, block):
            for start, width in self.vectors(block, extent, run, lanes):
                yield [*coordinates, start][: len(shape)], width

    def finish(self) -> Kernel:
        if len(self._bindings) > self.limits.bindings:
            raise DeviceError(
                f"a kernel needs {len(self._bindings)} buffers of up to "
                f"{self.limits.buffer_bytes:,} bytes, and the device allows {self.limits.bindings}"
            )
        if not self.limits.int64 and any(each.type is INT64 for each in every_value(self._body)):
            self._body = in_word_pairs(self._body)
        if self.limits.loop_iterations is not None:
            fit_loop_limit(self._body, self.limits.loop_iterations)
        memory = tuple(self._bindings), tuple(self._arrays)
        sizes = sizes_in(self._body) if self._is_resizable else None
        arguments = self._arguments + (0 if sizes is None else len(sizes) + 1)
        return Kernel(*memory, arguments, self.threads, self.group_size, self._body, sizes)

    def _read(self, load: Load) -> Value:
        name = Name(self._name("r"), load.type, load.lanes)
        self._body.append(Read(name, load))
        return name

    @contextmanager
    def _block(self) -> Iterator[list[Statement]]:
        outer, self._body = self._body, []
        yield self._body
        self._body = outer

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"


def fit_loop_limit(body: list[Statement], limit: int) -> None:
    """Unrolls the busiest loops, in place, until a thread's iterations fit a driver's limit.

    Mesa 22's llvmpipe silently leaves every loop once a thread has made 65,535 iterations.
    """
    while True:
        loops = list(_iterations(body, 1))
        total = sum(iterations for _, iterations in loops)
        if total < limit:
            return
        fixed = [pair for pair in loops if pair[0].end is None]
        if not fixed:
            raise DeviceError(f"a kernel's loops are too long for the driver's limit of {limit:,}")
        busiest, _ = max(fixed, key=lambda pair: example(pair[1]))
        busiest.unroll = min(busiest.unroll * 2, busiest.count)
        if _copies(body) > MAX_COPIES:
            raise DeviceError(f"a kernel's loops are too long for the driver's limit of {limit:,}")


def _iterations(body: list[Statement], entries: int) -> Iterator[tuple[Loop, int]]:
    for statement in body:
        if isinstance(statement, When):
            yield from _iterations(statement.body, entries)
        elif isinstance(statement, Loop):
            if statement.end is not None or statement.unroll < statement.count:
                # The test that ends a loop counts as an iteration too.
                yield statement, entries * (statement.count // statement.unroll + 1)
            yield from _iterations(statement.body, entries * statement.count)


def _copies(body: list[Statement]) -> int:
    blocks = [each for each in body if isinstance(each, Loop | When)]
    counts = [
        _copies(each.body) * (each.unroll if isinstance(each, Loop) else 1) for each in blocks
    ]
    return max(counts, default=1)
