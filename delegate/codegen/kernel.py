"""A finished kernel: its statements, the memory that they touch, and what identifies it.

A `Kernel` is a list of statements over values. It reaches memory through bindings and typed views
of them. `render_distinct` and `digest_of` find the kernels that are alike, so that each is compiled
once.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from delegate.codegen.index import Index
from delegate.codegen.scalars import FLOAT32, INT32, INT64, ScalarType
from delegate.codegen.values import Name, Size, Value, Variable
from delegate.process.forking import cached_property
from delegate.sizes import ceil_div
from delegate.symbolic.polynomials import Atom


class Storage(Enum):
    """The type in which elements lie in memory.

    Loads and stores convert to and from the arithmetic type.
    """

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    INT64 = "int64"
    INT32 = "int32"
    INT16 = "int16"
    INT8 = "int8"
    UINT8 = "uint8"

    @property
    def arithmetic(self) -> ScalarType:
        if self is Storage.INT64:
            return INT64
        return FLOAT32 if self in (Storage.FLOAT32, Storage.FLOAT16) else INT32

    @property
    def itemsize(self) -> int:
        return np.dtype(self.value).itemsize


class Space(Enum):
    """Where a binding's memory lives, and so which threads see it."""

    DEVICE = "given by each launch"
    SHARED = "one for each group"
    PRIVATE = "one for each thread"


@dataclass(eq=False)
class Binding:
    """One range of memory. A kernel never reads device memory that it writes."""

    slot: int
    writable: bool
    space: Space = Space.DEVICE
    nbytes: int = 0  # unless it is device memory
    constant: bool = False  # no launch writes any of its buffer
    accesses: list[Access] = field(default_factory=list)


@dataclass(frozen=True)
class View:
    """An array of one storage type, `start` bytes into a binding."""

    binding: Binding
    storage: Storage
    start: int = 0

    def access(self, index: Index, lanes: int) -> Access:
        access = Access(
            View(self.binding, self.storage, self.start),
            index + self.start // self.storage.itemsize,
            lanes,
        )
        self.binding.accesses.append(access)
        return access

    def load(self, index: Index, lanes: int = 1) -> Value:
        return self._loaded(Load(self.access(index, lanes), self.storage.arithmetic, lanes))

    def load_words(self, index: Index, lanes: int) -> Value:
        """Loads each four bytes of elements as one integer, from any address.

        It needs a processor.
        """
        access = self.access(index, lanes * 4 // self.storage.itemsize)
        return self._loaded(LoadWord(access, INT32, lanes))

    def _loaded(self, load: Load) -> Value:
        """Turns a load into a value.

        Memory that never changes can be read wherever the value is first needed.
        """
        assert not self.binding.writable, "a kernel never reads device memory that it writes"
        return load


@dataclass(frozen=True)
class Access:
    """The neighbouring elements of a view that one load or store touches."""

    view: View
    index: Index  # in elements, from the start of the binding
    lanes: int

    def covers_whole(self, unit_bytes: int) -> bool:
        """Whether this touches only whole, aligned units of that size."""
        elements = unit_bytes // self.view.storage.itemsize
        return self.lanes % elements == 0 and self.index.is_multiple_of(elements)


class Load(Value):
    __slots__ = ("access",)

    def __init__(self, access: Access, type_: ScalarType, lanes: int) -> None:
        super().__init__(type_, lanes, (access.index.value,))
        self.access = access


class LoadWord(Load):
    """A load of four bytes of elements into each lane, as View.load_words makes."""


@dataclass
class Compute:
    """Computes a value here, so that loops and branches below can share it."""

    value: Value


@dataclass
class Read:
    """Loads from an array at just this point, and names what it held."""

    name: Name
    load: Load


@dataclass
class Assign:
    variable: Variable
    value: Value
    declares: bool = False


@dataclass
class Store:
    access: Access
    value: Value


@dataclass
class Prefetch:
    """Asks a processor to bring a line into its second cache. Any address is harmless."""

    access: Access


@dataclass
class Loop:
    counter: Name
    count: int
    body: list[Statement]
    unroll: int = 1
    rolled: bool = False  # a shader's compiler must not unroll it further
    end: Value | None = None  # if it is known only at run time. `count` is then the most it can be.


@dataclass
class When:
    condition: Value
    body: list[Statement]


class Barrier:
    """Waits for the whole group, whose stores to shared memory can then be read."""


Statement = Compute | Read | Assign | Store | Prefetch | Loop | When | Barrier


def _effort(body: list[Statement]) -> int:
    return sum(
        each.count * _effort(each.body)
        if isinstance(each, Loop)
        else (_effort(each.body) if isinstance(each, When) else 1 + 2 * isinstance(each, Store))
        for each in body
        if not isinstance(each, Read | Prefetch)  # loads count as part of what uses them
    )


def _values_in(body: list[Statement]) -> Iterator[Value]:
    for each in body:
        for part in vars(each).values():
            if isinstance(part, Value | Access):
                yield part.index.value if isinstance(part, Access) else part
        if isinstance(each, Loop | When):
            yield from _values_in(each.body)


def every_value(body: list[Statement]) -> Iterator[Value]:
    """Yields each value that some statements use, once."""
    seen, waiting = set[Value](), list(_values_in(body))
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            waiting += value.args
            yield value


def sizes_in(body: list[Statement]) -> tuple[Atom, ...]:
    """The atoms of all the symbolic sizes that some statements use."""
    return tuple(dict.fromkeys(each.atom for each in every_value(body) if isinstance(each, Size)))


@dataclass(frozen=True, eq=False)
class Kernel:
    """A program that runs `body` once for each of `threads` threads."""

    bindings: tuple[Binding, ...]
    arrays: tuple[Binding, ...]  # its shared and private memory
    arguments: int  # how many integers each launch passes
    threads: int
    group_size: int
    body: list[Statement]
    # In a resizable plan, the last arguments are these and then the number of threads to run.
    sizes: tuple[Atom, ...] | None = None

    @property
    def groups(self) -> int:
        return ceil_div(self.threads, self.group_size)

    @property
    def size_arguments(self) -> dict[str, str]:
        """The name of the argument that has each size."""
        sizes = self.sizes or ()
        return {x: f"argument{at}" for at, x in enumerate(sizes, self.arguments - len(sizes) - 1)}

    @cached_property
    def effort(self) -> int:
        """Roughly how many processor cycles all its threads take."""
        return self.threads * _effort(self.body)


def render_distinct(
    kernels: Sequence[Kernel], render: Callable[[Kernel], str]
) -> tuple[list[str], list[int]]:
    """Renders kernels, and gives the different texts and which of them each kernel has."""
    texts: dict[str, int] = {}
    numbers: dict[int, int] = {}
    for kernel in kernels:
        if id(kernel) not in numbers:
            numbers[id(kernel)] = texts.setdefault(render(kernel), len(texts))
    return list(texts), [numbers[id(kernel)] for kernel in kernels]


def digest_of(kernel: Kernel) -> bytes | None:
    """A hash of all that the kernel reaches, and of which parts are shared.

    It is None if the kernel has symbolic sizes, or is too deep to pickle.
    """
    if kernel.sizes is not None:
        return None
    try:
        return hashlib.sha256(pickle.dumps(kernel)).digest()
    except RecursionError:
        return None
