"""Renders kernels as LLVM IR."""

from collections.abc import Mapping, Sequence

from delegate.codegen.builder import GROUP, MEMBER, THREAD
from delegate.codegen.kernel import (
    Access,
    Assign,
    Binding,
    Compute,
    Kernel,
    Load,
    LoadWord,
    Loop,
    Prefetch,
    Read,
    Space,
    Statement,
    Storage,
    Store,
    When,
    render_distinct,
)
from delegate.codegen.operations import Operation
from delegate.codegen.render.llvm_basics import ELEMENTS, constant, vector_of
from delegate.codegen.render.llvm_blocks import FunctionBody, Operand
from delegate.codegen.render.llvm_instructions import Instructions
from delegate.codegen.render.portable_maths import FOR_PROCESSORS
from delegate.codegen.scalars import INT32, Kind, ScalarType
from delegate.codegen.values import Apply, Literal, Name, Value, Variable, literal
from delegate.errors import RenderError
from delegate.symbolic import is_fixed

# Each storage's element type, and the casts from and to the arithmetic type.
STORED = {
    Storage.FLOAT32: ("float", None, None),
    Storage.FLOAT16: ("half", "fpext", "fptrunc"),
    Storage.INT64: ("i64", None, None),
    Storage.INT32: ("i32", None, None),
    Storage.INT16: ("i16", "sext", "trunc"),
    Storage.INT8: ("i8", "sext", "trunc"),
    Storage.UINT8: ("i8", "zext", "trunc"),
}


def render_function(kernel: Kernel, declarations: set[str], is_arm: bool) -> str:
    """The body of a function that runs one thread. It adds what that needs to the declarations.

    It takes a table of 64-bit words, and the thread's number. The table has each binding's
    address, then the integer arguments.
    """
    return _Renderer(kernel, declarations, is_arm).function()


def module_of(bodies: Mapping[str, str], declarations: set[str]) -> str:
    functions = (
        f"define void @{name}(ptr %table, i32 %thread) nounwind {{\n{body}\n}}"
        for name, body in bodies.items()
    )
    return "\n".join([*sorted(declarations), *functions, "!0 = !{}"])


def render_module(kernels: Sequence[Kernel], is_arm: bool = False) -> tuple[str, list[int]]:
    """Functions named `kernel<number>`, and the number of each kernel's."""
    declarations: set[str] = set()
    texts, numbers = render_distinct(kernels, lambda x: render_function(x, declarations, is_arm))
    return module_of({f"kernel{at}": text for at, text in enumerate(texts)}, declarations), numbers


def _assigned(statements: list[Statement]) -> list[str]:
    names: list[str] = []
    for statement in statements:
        if isinstance(statement, Assign) and not statement.declares:
            names.append(statement.variable.name)
        elif isinstance(statement, Loop | When):
            names += _assigned(statement.body)
    return list(dict.fromkeys(names))


def _narrowed_load(value: Value) -> Load | None:
    """A value's load, if the value only undoes some of that load's widening.

    In a loop, Arm would do both.
    """
    if not (isinstance(value, Apply) and value.operation is Operation.CONVERT):
        return None
    (load,) = value.args
    if type(load) is not Load or load.kind is not value.kind:
        return None
    stored_bits = 8 * load.access.view.storage.itemsize
    return load if stored_bits <= value.type.bits < load.type.bits else None


def _unwidened(value: Value, storage: Storage) -> Value:
    """The integers that a value widens, if storing it would only narrow them again."""
    if not (isinstance(value, Apply) and value.operation is Operation.CONVERT):
        return value
    (narrow,) = value.args
    is_same = narrow.kind is value.kind is Kind.INT and narrow.type.bits == 8 * storage.itemsize
    return narrow if is_same else value


class _Renderer:
    def __init__(self, kernel: Kernel, declarations: set[str], is_arm: bool) -> None:
        self._kernel, self._body = kernel, FunctionBody()
        self._spell = Instructions(self._body, declarations, is_arm)
        self._names: dict[str, Operand] = {}
        self._counters: dict[str, tuple[Operand, int]] = {}  # as 64 bits, plus a constant
        self._memory: dict[Binding, Operand] = {}
        self._in_statement: dict[Value, Operand] = {}

    def function(self) -> str:
        kernel, body, thread = self._kernel, self._body, Operand("i32", "%thread")
        for binding in kernel.bindings:
            self._memory[binding] = self._from_table("ptr", binding.slot)
        for array in kernel.arrays:
            if array.space is not Space.PRIVATE:
                raise RenderError("LLVM", "a shared array")
            self._memory[array] = Operand("ptr", f"%array{array.slot}")
            body.emit(f"%array{array.slot} = alloca [{array.nbytes} x i8], align 64")
        for position in range(kernel.arguments):
            word = self._from_table("i64", len(kernel.bindings) + position)
            self._names[f"argument{position}"] = self._spell.cast("trunc", word, "i32")
        self._names |= {x: self._names[name] for x, name in kernel.size_arguments.items()}
        size = constant("i32", 1, kernel.group_size)
        self._names[THREAD.name] = thread
        self._names[GROUP.name] = self._spell.binary("udiv", thread, size)
        self._names[MEMBER.name] = self._spell.binary("urem", thread, size)
        self._statements(kernel.body)
        return body.text

    def _from_table(self, type_: str, position: int) -> Operand:
        entry = self._body.here("ptr", f"getelementptr i64, ptr %table, i64 {position}")
        return self._body.here(type_, f"load {type_}, {entry}")

    def _statements(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._in_statement = {}
            match statement:
                case Compute(value):
                    self._value(value)
                case Read(name, load):
                    self._names[name.name] = self._load(load)
                case Assign(variable, value):
                    self._body.variables[variable.name] = self._value(value)
                case Store(access, value):
                    self._store(access, self._value(_unwidened(value, access.view.storage)))
                case Prefetch(access):
                    self._spell.prefetch(self._address(access))
                case When(condition, body):
                    with self._body.when(self._value(condition), _assigned(body)):
                        self._statements(body)
                case Loop():
                    self._loop(statement)
                case _:  # such as a barrier: threads run one after another
                    raise RenderError("LLVM", f"a {type(statement).__name__.lower()}")

    def _loop(self, loop: Loop) -> None:
        if loop.end is not None:
            end = self._spell.cast("sext", self._value(loop.end), "i64")
            with self._body.loop(end.text, 1, _assigned(loop.body)) as counter:
                self._iteration(loop, counter, 0)
            return
        step = loop.unroll
        looped = loop.count // step * step if step < loop.count else 0
        if looped:
            with self._body.loop(str(looped), step, _assigned(loop.body)) as counter:
                for offset in range(step):
                    self._iteration(loop, counter, offset)
        for position in range(looped, loop.count):
            self._iteration(loop, constant("i64", 1, 0), position)

    def _iteration(self, loop: Loop, counter: Operand, offset: int) -> None:
        self._counters[loop.counter.name] = counter, offset
        if loop.unroll > 1:
            self._body.forget(Value)  # they were computed for another turn
        self._statements(loop.body)

    def _value(self, value: Value) -> Operand:
        if isinstance(value, Variable):
            return self._body.variables[value.name]
        if isinstance(value, Literal):
            return constant(ELEMENTS[value.type], 1, value.number)
        if isinstance(value, Name):
            return self._names.get(value.name) or self._counter(value.name)
        if known := self._in_statement.get(value) if value.mutable else self._body.recall(value):
            return known
        if isinstance(value, Load):
            result = self._load(value)
        elif (load := _narrowed_load(value)) is not None:
            result = self._load(load, value.type)
        elif isinstance(value, Apply) and value.operation in FOR_PROCESSORS:
            result = self._value(FOR_PROCESSORS[value.operation](*value.args))
        else:
            result = self._spell.value(value, [self._value(arg) for arg in value.args])
        if value.mutable:
            self._in_statement[value] = result
            return result
        return self._body.remember(value, result)

    def _counter(self, name: str) -> Operand:
        counter, offset = self._counters[name]
        narrow = self._spell.cast("trunc", counter, "i32")
        return self._spell.binary("add", narrow, constant("i32", 1, offset)) if offset else narrow

    def _address(self, access: Access) -> Operand:
        """Adds the slowest-changing terms first, so that loops are left with the least to do."""
        itemsize, offset, terms = access.view.storage.itemsize, access.index.offset, []
        for value, factor in access.index.terms:
            if isinstance(value, Name) and value.name in self._counters:
                wide, ahead = self._counters[value.name]
                offset += ahead * factor
            else:
                wide = self._spell.cast("sext", self._value(value), "i64")
            if wide.text != "0":
                terms.append((wide, factor * itemsize))
        pointer = self._memory[access.view.binding]
        for wide, stride in sorted(terms, key=lambda term: term[0].depth):
            step = self._spell.binary("mul nsw", wide, self._wide(stride))
            pointer = self._body.pure("ptr", f"getelementptr i8, {pointer}, {step}", pointer, step)
        if not offset:
            return pointer
        return self._body.here(
            "ptr", f"getelementptr i8, {pointer}, {self._wide(offset * itemsize)}"
        )

    def _wide(self, size: int) -> Operand:
        if is_fixed(size):
            return constant("i64", 1, size)
        return self._spell.cast("sext", self._value(literal(size, INT32)), "i64")

    def _load(self, value: Load, type_: ScalarType | None = None) -> Operand:
        access, is_word = value.access, isinstance(value, LoadWord)
        element, widen, _ = STORED[Storage.INT32 if is_word else access.view.storage]
        stored = vector_of(element, value.lanes)
        expression = f"load {stored}, {self._address(access)}, align 1"
        if access.view.binding.writable:
            loaded = self._body.afresh(stored, expression)
        else:
            loaded = self._body.here(stored, f"{expression}, !invariant.load !0")
        own = vector_of(ELEMENTS[type_ or value.type], value.lanes)
        return self._spell.cast(widen, loaded, own) if widen and own != stored else loaded

    def _store(self, access: Access, value: Operand) -> None:
        element, _, narrow = STORED[access.view.storage]
        if narrow and value.type != (stored := vector_of(element, access.lanes)):
            value = self._spell.cast(narrow, value, stored)
        self._body.emit(f"store {value}, {self._address(access)}, align 1")
