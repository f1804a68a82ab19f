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
)
from delegate.codegen.scalars import BOOL, ScalarType
from delegate.codegen.values import Condition, Name, Value, Variable
from delegate.errors import DeviceError
from delegate.sizes import ceil_div, cover, power_of_two_from
from delegate.targets.target import Target

THREAD, GROUP, MEMBER = Name("thread"), Name("group"), Name("member")
THREADS_PER_WORKER = 16  # where threads loop: enough for a slow worker's share to go to others
UNROLLED_VECTORS = 4  # a thread that loops takes an axis of up to this many whole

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

    def __init__(self, target: Target) -> None:
        self.target, self.limits, self.schedule = target, target.limits, target.schedule
        self._bindings: list[Binding] = []
        self._arrays: list[Binding] = []
        self._body: list[Statement] = []
        self._outermost = self._body
        self._names = 0
        self._arguments = 0
        self._item_has_ended = False
        self.threads, self.group_size = 0, target.schedule.group_size
        self.split_k = SplitK()

    @property
    def has_free_binding(self) -> bool:
        return len(self._bindings) < self.limits.bindings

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
    def loop(self, count: int, unroll: int = 1, rolled: bool = False) -> Iterator[Index]:
        counter = Name(self._name("n"))  # i32 would hide a type in WGSL
        with self._block() as body:
            yield Index.bounded(counter, 0, count - 1)
        if count == 1:
            self._body.extend(body)
        elif count > 1:
            self._body.append(
                Loop(counter, count, body, unroll, rolled or self.schedule.rolls_loops)
            )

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
        wanted = self.schedule.workers * THREADS_PER_WORKER
        budget = min(self.schedule.serial_items, math.prod(extents) // wanted)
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
            start = len(self._body), self._names
            yield coordinates
            self._end_item(*start)

    def is_needed(self, is_known: Callable[[Value], bool]) -> Condition:
        """Whether the work item just built has to run, from the values known at its start."""
        return True

    def _end_item(self, statements: int, names: int) -> None:
        """Wraps the work item just built in its `is_needed` test.

        It started after that many statements and names.
        """

        def is_known(value: Value) -> bool:
            if isinstance(value, Name):
                return not (value.name[1:].isdigit() and int(value.name[1:]) > names)
            return not (value.mutable or isinstance(value, Load)) and all(map(is_known, value.args))

        self._item_has_ended = True
        if isinstance(condition := self.is_needed(is_known), Value):
            self._body[statements:] = [When(condition, self._body[statements:])]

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
        self.threads, self._item_has_ended = groups * self.group_size, True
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
        count = ceil_div(extent, math.gcd(lanes or self.schedule.lanes, run))
        return 1 if not self.schedule.lockstep and count <= UNROLLED_VECTORS else count

    def vectors(
        self, block: Index, extent: int, run: int = 0, lanes: int = 0
    ) -> Iterator[tuple[Index, int]]:
        """Yields the start and lanes of each vector in a block of an axis.

        The caller's loop body is built for each, inside the branch that selects it. No vector
        crosses a multiple of `run`, if one is given. `lanes` overrides the schedule's.
        """
        width = math.gcd(lanes or self.schedule.lanes, run)
        if self.blocks(extent, run, lanes) == 1:
            yield from ((Index(start), own) for start, own in cover(extent, width))
            return
        whole, rest = divmod(extent, width)
        if rest and self.limits.unaligned_loads:  # a branch would cost more than lost alignment
            yield block_start(block, width, extent), width
            return
        with self.when(block < whole):
            yield block.known_within(whole) * width, width
        if rest:
            with self.when(block >= whole):
                yield Index(extent - power_of_two_from(rest)), power_of_two_from(rest)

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
        if not (self._item_has_ended or self._arrays):  # every thread must reach a barrier
            self._end_item(0, 0)
        if len(self._bindings) > self.limits.bindings:
            raise DeviceError(
                f"a kernel needs {len(self._bindings)} buffers of up to "
                f"{self.limits.buffer_bytes:,} bytes, and the device allows {self.limits.bindings}"
            )
        if self.limits.loop_iterations is not None:
            fit_loop_limit(self._body, self.limits.loop_iterations)
        memory = tuple(self._bindings), tuple(self._arrays)
        return Kernel(*memory, self._arguments, self.threads, self.group_size, self._body)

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
        busiest, _ = max(loops, key=lambda pair: pair[1])
        busiest.unroll = min(busiest.unroll * 2, busiest.count)
        if _copies(body) > MAX_COPIES:
            raise DeviceError(f"a kernel's loops are too long for the driver's limit of {limit:,}")


def _iterations(body: list[Statement], entries: int) -> Iterator[tuple[Loop, int]]:
    for statement in body:
        if isinstance(statement, When):
            yield from _iterations(statement.body, entries)
        elif isinstance(statement, Loop):
            if statement.unroll < statement.count:
                # The test that ends a loop counts as an iteration too.
                yield statement, entries * (statement.count // statement.unroll + 1)
            yield from _iterations(statement.body, entries * statement.count)


def _copies(body: list[Statement]) -> int:
    blocks = [each for each in body if isinstance(each, Loop | When)]
    counts = [
        _copies(each.body) * (each.unroll if isinstance(each, Loop) else 1) for each in blocks
    ]
    return max(counts, default=1)
