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
    Load,
    LoadWord,
    Loop,
    Read,
    Space,
    Statement,
    Storage,
    Store,
    When,
)
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import BOOL, FLOAT16, INT16, INT32, Kind, ScalarType
from delegate.codegen.values import (
    Apply,
    Literal,
    Name,
    Part,
    Splat,
    Stack,
    Value,
    Variable,
    literal,
)
from delegate.errors import RenderError

Syntax = dict[Operation | tuple[Operation, Kind], str]  # the kind is the result's

# {0}, {1} and {2} are the operands, which are always names or literals; {type} is the result's.
COMMON_SYNTAX: Syntax = {
    Operation.ADD: "{0} + {1}",
    Operation.SUBTRACT: "{0} - {1}",
    Operation.MULTIPLY: "{0} * {1}",
    Operation.DIVIDE: "{0} / {1}",
    Operation.NEGATE: "-{0}",
    Operation.MULTIPLY_ADD: "{0} * {1} + {2}",
    Operation.WRAPPING_MULTIPLY_ADD: "{0} * {1} + {2}",
    Operation.LARGER: "max({0}, {1})",
    Operation.SMALLER: "min({0}, {1})",
    Operation.LESS: "{0} < {1}",
    Operation.LESS_EQUAL: "{0} <= {1}",
    Operation.EQUAL: "{0} == {1}",
    Operation.AND: "{0} && {1}",
    Operation.OR: "{0} || {1}",
    Operation.NOT: "!{0}",
    Operation.BIT_AND: "{0} & {1}",
    Operation.BIT_OR: "{0} | {1}",
    Operation.BIT_XOR: "{0} ^ {1}",
    Operation.SHIFT_RIGHT: "{0} >> {1}",
    Operation.SELECT: "{0} ? {1} : {2}",
    Operation.FLOOR: "floor({0})",
    Operation.CEIL: "ceil({0})",
    Operation.SQRT: "sqrt({0})",
    Operation.EXP: "exp({0})",
    Operation.LOG: "log({0})",
    Operation.SIN: "sin({0})",
    Operation.COS: "cos({0})",
}
ON_HALVES = Operation.CONVERT, Operation.MULTIPLY_ADD  # and a scalar's choice between two


def memory_name(binding: Binding) -> str:
    return f"{'memory' if binding.space is Space.DEVICE else 'array'}{binding.slot}"


class CLikeRenderer(ABC):
    """Renders one kernel. Subclasses give the syntax tables and the memory accesses."""

    language: ClassVar[str]
    syntax: ClassVar[Syntax]
    scalars: ClassVar[Mapping[ScalarType, str]]
    barrier: ClassVar[str]
    opaque_one: ClassVar[str] = ""  # an integer that the compiler cannot know to be 1
    half_literal: ClassVar[str]  # of a float32's
    half_product: ClassVar[str] = ""  # a compiler may not fuse it by itself
    rewrites: Mapping[Operation, Callable[..., Value]] = {}  # operations made of simpler ones

    def __init__(self, kernel: Kernel) -> None:
        for array in kernel.arrays:
            if array.space is not Space.SHARED:
                raise RenderError(self.language, f"a {array.space.name.lower()} array")
        self.kernel, self._sizes = kernel, kernel.size_arguments
        self._lines: list[str] = []
        self._depth = 1
        self._temporaries = 0
        self.used: set[ScalarType | Operation] = set()  # some need an extension
        # The names in scope, by the value or the expression text that each one holds.
        self._known: ChainMap[Value | str, str] = ChainMap()
        self._known_in_statement: dict[Value, str] = {}

    @abstractmethod
    def vector_type(self, type_: ScalarType, lanes: int) -> str: ...

    @abstractmethod
    def vector(self, type_: ScalarType, lanes: int, elements: list[str]) -> str:
        """A vector of one scalar repeated, or of one scalar per lane."""

    @abstractmethod
    def swizzle(self, vector: str, start: int, lanes: int) -> str: ...

    @abstractmethod
    def float_from_bits(self, bits: int) -> str: ...

    @abstractmethod
    def load(self, access: Access) -> str: ...

    @abstractmethod
    def store(self, access: Access, value: str) -> None: ...

    def load_halves(self, access: Access) -> str | None:
        """Loads float16 elements with no conversion to float32 and back, if the language can."""
        return None

    def type_name(self, type_: ScalarType, lanes: int) -> str:
        if type_ not in self.scalars:
            raise RenderError(self.language, f"{type_.dtype} arithmetic")
        self.used.add(type_)
        return self.scalars[type_] if lanes == 1 else self.vector_type(type_, lanes)

    def declaration(self, type_name: str, name: str, changes: bool) -> str:
        return f"{type_name} {name}"

    def operation(self, value: Apply, operands: list[str]) -> str:
        operation = value.operation
        if value.type is FLOAT16 and operation is Operation.MULTIPLY_ADD and self.half_product:
            return self.half_product.format(*operands)
        template = self.syntax.get((operation, value.kind)) or self.syntax.get(operation)
        if template is None:
            raise RenderError(self.language, operation.name)
        own, integer = (self.type_name(type_, value.lanes) for type_ in (value.type, INT32))
        return template.format(*operands, type=own, integer_type=integer)

    def body(self) -> str:
        kernel = self.kernel
        is_ragged = kernel.threads % kernel.group_size
        if kernel.sizes is not None:
            # Where a whole group returns or none of it, a barrier may follow.
            first = "thread" if is_ragged else f"group * {kernel.group_size}"
            self.emit(f"if ({first} >= argument{kernel.arguments - 1}) {{ return; }}")
        elif is_ragged:
            self.emit(f"if (thread >= {kernel.threads}) {{ return; }}")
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
        if isinstance(value, Name | Variable):
            return self._sizes.get(value.name, value.name)
        if isinstance(value, Literal):
            return self.literal(value.type, value.number)
        if (
            isinstance(value, Apply)
            and value.operation not in ON_HALVES
            and value.args[0].type is FLOAT16
        ):
            raise RenderError(self.language, f"float16 arithmetic such as {value.operation.name}")
        known: Any = self._known_in_statement if value.mutable else self._known
        if value not in known:
            if isinstance(value, Apply) and value.operation in self.rewrites:
                known[value] = self.name(self.rewrites[value.operation](*value.args))
            else:
                expression = self._expression(value)
                type_name = self.type_name(value.type, value.lanes)
                known[value] = self.temporary(type_name, expression, not value.mutable)
        return str(known[value])

    def _expression(self, value: Value) -> str:
        match value:
            case LoadWord():
                raise RenderError(self.language, "a load of four bytes from any address")
            case Load():
                return self.load(value.access)
            case Apply(operation=Operation.CONVERT, args=[Load() as load]) if value.type is FLOAT16:
                is_half = load.access.view.storage is Storage.FLOAT16
                if is_half and (loaded := self.load_halves(load.access)):
                    return loaded
        operands = [self.name(arg) for arg in value.args]
        match value:
            case Apply(operation=Operation.LESS) if operands[0] == operands[1]:
                # Dividing x by itself gives this, of which clang warns. It is false of NaN too.
                return self.name(literal(False, BOOL, value.lanes))
            case Apply():
                self.used.add(value.operation)
                return self.operation(value, operands)
            case Part():
                return self.swizzle(operands[0], value.start, value.lanes)
            case Splat() | Stack():
                return self.vector(value.type, value.lanes, operands)
        raise RenderError(self.language, type(value).__name__)

    def literal(self, type_: ScalarType, number: float) -> str:
        own = self.type_name(type_, 1)
        if type_.kind is Kind.BOOL:
            return "true" if number else "false"
        if type_.kind is Kind.FLOAT and not math.isfinite(number):
            return self.float_from_bits(int(np.float32(number).view(np.uint32)))
        if type_.kind is Kind.FLOAT:
            text = f"{number!r}f"
        elif number == -(2 ** (type_.bits - 1)):  # C negates a literal that is too large
            text = f"{number + 1} - 1"
        else:
            text = str(number)
        text = f"({text})" if text.startswith("-") else text
        if type_ is FLOAT16:
            return self.half_literal.format(text)
        return f"(({own}){text})" if type_ is INT16 else text

    def _statements(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._known_in_statement = {}
            match statement:
                case Compute(value):
                    self.name(value)
                case Read(name, load):
                    loaded, own = self._expression(load), self.type_name(name.type, name.lanes)
                    self.emit(f"{self.declaration(own, name.name, changes=False)} = {loaded};")
                case Assign(variable, value, declares):
                    own = self.type_name(variable.type, variable.lanes)
                    declared = self.declaration(own, variable.name, changes=True)
                    self.emit(f"{declared if declares else variable.name} = {self.name(value)};")
                case Store(access, value):
                    self.store(access, self.name(value))
                case When(condition, body):
                    with self._scope(f"if ({self.name(condition)}) "):
                        self._statements(body)
                case Loop():
                    self._loop(statement)
                case Barrier():
                    self.emit(self.barrier)
                case _:
                    raise RenderError(self.language, type(statement).__name__)

    def _loop(self, loop: Loop) -> None:
        counter, step = loop.counter.name, loop.unroll
        if step == 1:
            end = loop.count if loop.end is None else self.name(loop.end)
            with self._counting(counter, end, 1, loop.rolled):
                self._statements(loop.body)
            return
        looped = loop.count // step * step if step < loop.count else 0
        if looped:
            base = f"{counter}_base"
            with self._counting(base, looped, step, loop.rolled):
                for offset in range(step):
                    self._iteration(loop, f"{base} + {offset}")
        for position in range(looped, loop.count):
            self._iteration(loop, str(position))

    def _counting(
        self, counter: str, end: int | str, step: int, rolled: bool
    ) -> AbstractContextManager[None]:
        declared = self.declaration(self.type_name(INT32, 1), counter, changes=True)
        limit = f"{end} * {self.opaque_one}" if rolled and self.opaque_one else end
        return self._scope(f"for ({declared} = 0; {counter} < {limit}; {counter} += {step}) ")

    def _iteration(self, loop: Loop, position: str) -> None:
        with self._scope(""):
            counter = self.declaration(self.type_name(INT32, 1), loop.counter.name, False)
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
