"""What the C-like languages share: statements, scopes, and computing each value once."""

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import numpy as np

from delegate.codegen.kernel import (
    Access,
    Assign,
    Barrier,
    Binding,
    Compute,
    Kernel,
    Loop,
    Read,
    Space,
    Statement,
    Store,
    When,
)
from delegate.codegen.values import Kind, Value

# {0}, {1} and {2} are the operands, which are always names or literals; {type} is the result's.
COMMON_SYNTAX = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "multiply_add": "{0} * {1} + {2}",
    "wrapping_multiply_add": "{0} * {1} + {2}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "and": "{0} && {1}",
    "or": "{0} || {1}",
    "not": "!{0}",
    "bit_and": "{0} & {1}",
    "bit_xor": "{0} ^ {1}",
    "shift_right": "{0} >> {1}",
    "select": "{0} ? {1} : {2}",
    **{name: name + "({0})" for name in ("floor", "ceil", "sqrt", "exp", "log", "sin", "cos")},
}


def memory_name(binding: Binding) -> str:
    return f"{'memory' if binding.space is Space.DEVICE else 'array'}{binding.slot}"


class CLikeRenderer(ABC):
    """Renders one kernel. Subclasses give the syntax tables and the memory accesses."""

    syntax: ClassVar[Mapping[str, str]]
    barrier: ClassVar[str]
    rewrites: Mapping[str, Callable[..., Value]] = {}  # ops made of simpler ones

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._lines: list[str] = []
        self._depth = 1
        self._temporaries = 0
        # The names in scope, by the value or the expression text that each one holds.
        self._known: ChainMap[Value | str, str] = ChainMap()
        self._known_in_statement: dict[Value, str] = {}

    @abstractmethod
    def type_name(self, kind: Kind, lanes: int) -> str: ...

    @abstractmethod
    def vector(self, kind: Kind, lanes: int, elements: list[str]) -> str:
        """A vector of one scalar repeated, or of one scalar per lane."""

    @abstractmethod
    def swizzle(self, vector: str, start: int, lanes: int) -> str: ...

    @abstractmethod
    def float_from_bits(self, bits: int) -> str: ...

    @abstractmethod
    def load(self, access: Access, index: str) -> str: ...

    @abstractmethod
    def store(self, access: Access, index: str, value: str) -> None: ...

    def declaration(self, type_name: str, name: str, changes: bool) -> str:
        return f"{type_name} {name}"

    def operation(self, value: Value, operands: list[str]) -> str:
        template = self.syntax.get(f"{value.op}:{value.kind.value}") or self.syntax[value.op]
        own, integer = (self.type_name(kind, value.lanes) for kind in (value.kind, Kind.INT))
        return template.format(*operands, type=own, integer_type=integer)

    def body(self) -> str:
        if self.kernel.threads % self.kernel.group_size:
            self.emit(f"if (thread >= {self.kernel.threads}) {{ return; }}")
        self._statements(self.kernel.body)
        return "\n".join(self._lines)

    def emit(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def temporary(self, type_name: str, expression: str, reusable: bool = True) -> str:
        key = f"{type_name} {expression}"
        if reusable and key in self._known:
            return self._known[key]
        self._temporaries += 1
        name = f"t{self._temporaries}"
        self.emit(f"{self.declaration(type_name, name, changes=False)} = {expression};")
        if reusable:
            self._known[key] = name
        return name

    def name(self, value: Value) -> str:
        """Emits whatever computes the value, and returns the name or literal that holds it."""
        if value.op in ("name", "variable"):
            return str(value.detail)
        if value.op == "literal":
            return self.literal(value.kind, value.detail)
        known: Any = self._known_in_statement if value.mutable else self._known
        if value not in known:
            if value.op in self.rewrites:
                known[value] = self.name(self.rewrites[value.op](*value.args))
            else:
                expression = self._expression(value, [self.name(arg) for arg in value.args])
                type_name = self.type_name(value.kind, value.lanes)
                known[value] = self.temporary(type_name, expression, not value.mutable)
        return str(known[value])

    def _expression(self, value: Value, operands: list[str]) -> str:
        if value.op == "load":
            return self.load(value.detail, operands[0])
        if value.op == "part":
            return self.swizzle(operands[0], value.detail, value.lanes)
        if value.op in ("splat", "stack"):
            return self.vector(value.kind, value.lanes, operands)
        return self.operation(value, operands)

    def literal(self, kind: Kind, number: Any) -> str:
        if kind is Kind.BOOL:
            return "true" if number else "false"
        if kind is Kind.FLOAT and not math.isfinite(number):
            return self.float_from_bits(int(np.float32(number).view(np.uint32)))
        if kind is Kind.INT and number == -(2**31):
            return "(-2147483647 - 1)"
        text = f"{number!r}f" if kind is Kind.FLOAT else str(number)
        return f"({text})" if text.startswith("-") else text

    def _statements(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._known_in_statement = {}
            match statement:
                case Compute(value):
                    self.name(value)
                case Read(name, load):
                    loaded = self._expression(load, [self.name(arg) for arg in load.args])
                    own = self.type_name(name.kind, name.lanes)
                    self.emit(f"{self.declaration(own, name.detail, changes=False)} = {loaded};")
                case Assign(variable, value, declares):
                    own = self.type_name(variable.kind, variable.lanes)
                    declared = self.declaration(own, variable.detail, changes=True)
                    self.emit(f"{declared if declares else variable.detail} = {self.name(value)};")
                case Store(access, value):
                    self.store(access, self.name(access.index.value), self.name(value))
                case When(condition, body):
                    with self._scope(f"if ({self.name(condition)}) "):
                        self._statements(body)
                case Loop():
                    self._loop(statement)
                case Barrier():
                    self.emit(self.barrier)

    def _loop(self, loop: Loop) -> None:
        counter, step = loop.counter.detail, loop.unroll
        if step == 1:
            with self._counting(counter, loop.count, 1):
                self._statements(loop.body)
            return
        looped = loop.count // step * step if step < loop.count else 0
        if looped:
            base = f"{counter}_base"
            with self._counting(base, looped, step):
                for offset in range(step):
                    self._iteration(loop, f"{base} + {offset}")
        for position in range(looped, loop.count):
            self._iteration(loop, str(position))

    def _counting(self, counter: str, end: int, step: int) -> AbstractContextManager[None]:
        declared = self.declaration(self.type_name(Kind.INT, 1), counter, changes=True)
        return self._scope(f"for ({declared} = 0; {counter} < {end}; {counter} += {step}) ")

    def _iteration(self, loop: Loop, position: str) -> None:
        with self._scope(""):
            counter = self.declaration(self.type_name(Kind.INT, 1), loop.counter.detail, False)
            self.emit(f"{counter} = {position};")
            self._statements(loop.body)

    @contextmanager
    def _scope(self, header: str) -> Iterator[None]:
        self.emit(header + "{")
        outer = self._known
        self._known = outer.new_child()
        self._depth += 1
        yield
        self._depth -= 1
        self._known = outer
        self.emit("}")
