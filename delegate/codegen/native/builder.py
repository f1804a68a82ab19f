"""Writes small native functions from Python, as LLVM IR. `with` blocks become their control flow.

Every value is a 64-bit word: an unsigned number, an address, or a truth that is not zero.
"""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum


class Order(Enum):
    """C++'s memory orders."""

    RELAXED = "monotonic"
    RELEASE = "release"
    SEQ_CST = "seq_cst"


@dataclass(frozen=True)
class Word:
    f: Function
    name: str

    def __str__(self) -> str:
        return self.name

    def _arithmetic(self, instruction: str, other: Operand) -> Word:
        return self.f.compute(f"{instruction} i64 {self}, {other}")

    def _comparison(self, predicate: str, other: Operand) -> Word:
        return self.f.compute(f"zext i1 {self._arithmetic(f'icmp {predicate}', other)} to i64")

    def __add__(self, other: Operand) -> Word:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Word:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Word:
        return self._arithmetic("mul", other)

    def __floordiv__(self, other: Operand) -> Word:
        return self._arithmetic("udiv", other)

    def __mod__(self, other: Operand) -> Word:
        return self._arithmetic("urem", other)

    def __or__(self, other: Operand) -> Word:
        return self._arithmetic("or", other)

    def __and__(self, other: Operand) -> Word:
        return self._arithmetic("and", other)

    def __ge__(self, other: Operand) -> Word:
        return self._comparison("uge", other)

    def equals(self, other: Operand) -> Word:
        return self._comparison("eq", other)

    def differs_from(self, other: Operand) -> Word:
        return self._comparison("ne", other)

    def is_less_than(self, other: Operand) -> Word:
        """Compares the words as signed numbers."""
        return self._comparison("slt", other)

    def choose(self, if_true: Operand, if_false: Operand) -> Word:
        """Picks a word by this truth, with no branch."""
        truth = self._arithmetic("icmp ne", 0)
        return self.f.compute(f"select i1 {truth}, i64 {if_true}, i64 {if_false}")

    def at_least(self, other: Operand) -> Word:
        return self.f.compute(f"call i64 @llvm.umax.i64(i64 {self}, i64 {other})")

    def signed_minimum(self, other: Operand) -> Word:
        return self.f.compute(f"call i64 @llvm.smin.i64(i64 {self}, i64 {other})")

    def signed_maximum(self, other: Operand) -> Word:
        return self.f.compute(f"call i64 @llvm.smax.i64(i64 {self}, i64 {other})")

    @property
    def cell(self) -> Cell:
        """The word at this address."""
        return Cell(self.f, self.f.compute(f"inttoptr i64 {self} to ptr"))


Operand = Word | int
Definition = Callable[..., Word | None]  # a Python function that writes a native one


@dataclass(frozen=True)
class Cell:
    """A word in memory. An access with an order is atomic."""

    f: Function
    pointer: Word

    def load(self, order: Order | None = None) -> Word:
        atomic, ordering = ("atomic", order.value) if order else ("", "")
        return self.f.compute(f"load {atomic} i64, ptr {self.pointer} {ordering}, align 8")

    def store(self, value: Operand, order: Order | None = None) -> None:
        atomic, ordering = ("atomic", order.value) if order else ("", "")
        self.f.emit(f"store {atomic} i64 {value}, ptr {self.pointer} {ordering}, align 8")

    def load_int32(self) -> Word:
        """Loads 32 bits, and extends their sign."""
        narrow = self.f.compute(f"load i32, ptr {self.pointer}, align 4")
        return self.f.compute(f"sext i32 {narrow} to i64")

    def load_byte(self) -> Word:
        return self.f.compute(f"zext i8 {self.f.compute(f'load i8, ptr {self.pointer}')} to i64")

    def store_int32(self, value: Word) -> None:
        narrow = self.f.compute(f"trunc i64 {value} to i32")
        self.f.emit(f"store i32 {narrow}, ptr {self.pointer}, align 4")

    def add(self, value: Operand, order: Order) -> None:
        self.f.compute(f"atomicrmw add ptr {self.pointer}, i64 {value} {order.value}")

    def exchange(self, value: Operand, order: Order) -> Word:
        return self.f.compute(f"atomicrmw xchg ptr {self.pointer}, i64 {value} {order.value}")

    def compare_exchange(self, expected: Word, value: Word) -> Word:
        """Replaces the word if it is as expected, and says whether it was. The order is relaxed."""
        swap = f"cmpxchg ptr {self.pointer}, i64 {expected}, i64 {value} monotonic monotonic"
        before = self.f.compute(f"extractvalue {{ i64, i1 }} {self.f.compute(swap)}, 0")
        return before.equals(expected)


@dataclass(frozen=True)
class Record:
    """A ctypes structure of words at a run-time address. Each field is a Cell."""

    layout: type[ctypes.Structure]
    address: Word

    def __getattr__(self, field: str) -> Cell:
        at: Word = self.address + getattr(self.layout, field).offset
        return at.cell

    @classmethod
    def at(cls, layout: type[ctypes.Structure], array: Word, position: Operand) -> Record:
        return cls(layout, array + position * ctypes.sizeof(layout))


class Function:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names = 0
        self._label = "%entry"  # of the basic block that is being written

    @classmethod
    def define(cls, build: Definition) -> str:
        """The IR of a function that has `build`'s name, and returns what it does, or zero.

        `build` is given the Function, and then a word for each of its other parameters.
        """
        f, parameters = cls(), len(inspect.signature(build).parameters) - 1
        words = [Word(f, f._name()) for _ in range(parameters)]
        ending = f"ret i64 {build(f, *words) or 0}"
        heading = f"@{build.__name__}({', '.join(f'i64 {each}' for each in words)})"
        return "\n".join([f"define i64 {heading} nounwind {{", "entry:", *f._lines, ending, "}"])

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def compute(self, instruction: str) -> Word:
        result = Word(self, self._name())
        self.emit(f"{result} = {instruction}")
        return result

    def variable(self, initial: Operand) -> Cell:
        cell = Cell(self, Word(self, self._name()))
        self._lines.insert(0, f"{cell.pointer} = alloca i64")  # in a loop it would grow the stack
        cell.store(initial)
        return cell

    def array(self, *words: Operand) -> Word:
        """The address of those words, on the stack."""
        pointer = Word(self, self._name())
        self._lines.insert(0, f"{pointer} = alloca [{len(words)} x i64], align 8")
        address = self.compute(f"ptrtoint ptr {pointer} to i64")
        for number, word in enumerate(words):
            (address + 8 * number).cell.store(word)
        return address

    def address_of(self, function: Definition) -> Word:
        return self.compute(f"ptrtoint ptr @{function.__name__} to i64")

    def call(self, callee: Word | Definition, *arguments: Operand) -> Word:
        """Calls a C function of integers and pointers, all of which travel in registers.

        The callee is an address, or the definition of a function in the same module.
        """
        function = callee.cell.pointer if isinstance(callee, Word) else f"@{callee.__name__}"
        return self.compute(f"call i64 {function}({', '.join(f'i64 {x}' for x in arguments)})")

    def copy(self, target: Word, source: Word, nbytes: Word) -> None:
        pointers = ", ".join(f"ptr {each.cell.pointer}" for each in (target, source))
        self.emit(f"call void @llvm.memmove.p0.p0.i64({pointers}, i64 {nbytes}, i1 0)")

    def return_if(self, condition: Word, result: Operand) -> None:
        leaving, after = self._name(), self._name()
        self._branch(condition, leaving, after, resume=leaving)
        self.emit(f"ret i64 {result}")
        self._resume(after)

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        inside, after = self._name(), self._name()
        self._branch(condition, inside, after, resume=inside)
        yield
        self._jump(after, resume=after)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Word], None]]:
        """Repeats for ever. It yields a function that leaves if its argument is true."""
        start, after = self._name(), self._name()

        def leave_if(condition: Word) -> None:
            rest = self._name()
            self._branch(condition, after, rest, resume=rest)

        self._jump(start, resume=start)
        yield leave_if
        self._jump(start, resume=after)

    @contextmanager
    def each(self, first: Operand, end: Operand) -> Iterator[Word]:
        """Counts in a register, where a variable would make each turn wait for memory."""
        number, following, last = Word(self, self._name()), self._name(), self._name()
        before = self._label
        with self.loop() as leave_if:
            self.emit(f"{number} = phi i64 [{first}, {before}], [{following}, {last}]")
            leave_if(number >= end)
            yield number
            self._jump(last, resume=last)
            self.emit(f"{following} = add i64 {number}, 1")

    @contextmanager
    def records(self, layout: type[ctypes.Structure], first: Cell, count: Cell) -> Iterator[Record]:
        """Goes through an array."""
        array = first.load()
        with self.each(0, count.load()) as position:
            yield Record.at(layout, array, position)

    def _branch(self, condition: Word, if_true: str, if_false: str, resume: str) -> None:
        truth = self.compute(f"icmp ne i64 {condition}, 0")
        self.emit(f"br i1 {truth}, label {if_true}, label {if_false}")
        self._resume(resume)

    def _jump(self, label: str, resume: str) -> None:
        self.emit(f"br label {label}")
        self._resume(resume)

    def _resume(self, label: str) -> None:
        self._label = label
        self.emit(f"{label[1:]}:")

    def _name(self) -> str:
        self._names += 1
        return f"%n{self._names}"
