"""Spells each operation on kernel values in LLVM IR."""

import math
from collections.abc import Callable, Sequence

from delegate.codegen.operations import Operation
from delegate.codegen.render import processor_maths
from delegate.codegen.render.llvm_basics import ELEMENTS, constant, vector_of
from delegate.codegen.render.llvm_blocks import FunctionBody, Operand
from delegate.codegen.render.llvm_packed import PackedInstructions, look_up
from delegate.codegen.scalars import Kind, ScalarType
from delegate.codegen.values import (
    Apply,
    Literal,
    LookUp,
    Name,
    Part,
    Shuffle,
    Splat,
    Stack,
    Value,
    Words,
)
from delegate.errors import RenderError

BINARY = {  # for floats, and for the other kinds
    Operation.ADD: ("fadd", "add"),
    Operation.SUBTRACT: ("fsub", "sub"),
    Operation.MULTIPLY: ("fmul", "mul"),
    Operation.DIVIDE: ("fdiv", None),
    Operation.FMOD: ("frem", None),
    Operation.LESS: ("fcmp olt", "icmp slt"),
    Operation.LESS_EQUAL: ("fcmp ole", "icmp sle"),
    Operation.EQUAL: ("fcmp oeq", "icmp eq"),
    Operation.AND: (None, "and"),
    Operation.OR: (None, "or"),
    Operation.BIT_AND: (None, "and"),
    Operation.BIT_OR: (None, "or"),
    Operation.BIT_XOR: (None, "xor"),
    Operation.SHIFT_RIGHT: (None, "ashr"),
    Operation.DIVIDE_INTEGERS: (None, "sdiv"),
    Operation.DIVIDE_UNSIGNED: (None, "udiv"),
    Operation.QUOTIENT: (None, "udiv"),
    Operation.REMAINDER: (None, "urem"),
}
FLOAT_INTRINSICS = {
    Operation.ABS: "fabs",
    Operation.MULTIPLY_ADD: "fmuladd",
    Operation.ROUND_EVEN: "rint",
    Operation.FLOOR: "floor",
    Operation.CEIL: "ceil",
    Operation.SQRT: "sqrt",
    Operation.ATAN2: "atan2",
}
FORMULAS: dict[Operation, Callable[..., Value]] = {
    Operation.LOG: processor_maths.log,
    Operation.POWER: processor_maths.power,
    Operation.SIN: processor_maths.sin,
    Operation.COS: processor_maths.cos,
}


def _is_number(value: Value) -> bool:
    scalar = value.args[0] if isinstance(value, Splat) else value
    return isinstance(scalar, Literal) and not math.isnan(scalar.number)


class Instructions(PackedInstructions):
    def __init__(self, body: FunctionBody, declarations: set[str], is_arm: bool) -> None:
        super().__init__(body, declarations)
        self._is_arm = is_arm

    def value(self, value: Value, args: Sequence[Operand]) -> Operand:
        element = ELEMENTS[value.type]
        match value:
            case Apply():
                return self._operation(value, args)
            case Splat():
                return self.splat(args[0], value.lanes)
            case Part():
                return self.part(args[0], element, value.start, value.lanes)
            case Shuffle():
                return self.shuffle(args[0], args[1], element, value.picks)
            case Words():
                return self.cast("bitcast", args[0], vector_of(element, value.lanes))
            case LookUp():
                return look_up(self, value, args[0])
            case Stack() if all(isinstance(each, Literal) for each in value.args):
                return Operand(vector_of(element, value.lanes), f"<{', '.join(map(str, args))}>")
            case Stack():
                vector = Operand(vector_of(element, value.lanes), "poison")
                for lane, arg in enumerate(args):
                    expression = f"insertelement {vector}, {arg}, i32 {lane}"
                    vector = self._body.pure(vector.type, expression, vector, arg)
                return vector
        raise RenderError("LLVM", type(value).__name__)

    def _operation(self, value: Apply, args: Sequence[Operand]) -> Operand:
        operation, lanes, element = value.operation, value.lanes, ELEMENTS[value.type]
        own, floats = vector_of(element, lanes), value.args[0].kind is Kind.FLOAT
        if operation in BINARY:
            return self.binary(str(BINARY[operation][not floats]), args[0], args[1], own)
        if floats and operation in FLOAT_INTRINSICS:
            return self._overloaded(FLOAT_INTRINSICS[operation], value, args)
        if operation in (Operation.SIN, Operation.COS):
            return self._trigonometric(value, args[0])
        if operation in FORMULAS:
            return self._formula(FORMULAS[operation], value, args)
        match operation:
            case Operation.MAXIMUM | Operation.MINIMUM if (
                self._is_arm and floats and _is_number(value.args[1])
            ):
                return self._overloaded(operation.name.lower(), value, args)  # it keeps a NaN
            case Operation.MAXIMUM | Operation.MINIMUM:
                # Comparing and selecting is one instruction on x86, and keeps a NaN on the left.
                left, right = args if operation is Operation.MAXIMUM else args[::-1]
                name = str(BINARY[Operation.LESS][not floats])
                replaces = self.binary(name, left, right, vector_of("i1", lanes))
                return self.select(replaces, args[1], args[0])
            case Operation.SELECT:
                return self.select(self.splat(args[0], lanes), args[1], args[2])
            case Operation.MULTIPLY_ADD | Operation.WRAPPING_MULTIPLY_ADD:
                return self.binary("add", self.binary("mul", args[0], args[1]), args[2])
            case Operation.NEGATE if floats:
                return self._body.pure(own, f"fneg {args[0]}", *args)
            case Operation.NEGATE:
                return self.binary("sub", constant(element, lanes, 0), args[0])
            case Operation.ABS:
                return self._overloaded("abs", value, [args[0], constant("i1", 1, 0)])
            case Operation.NOT:
                return self.binary("xor", args[0], constant(element, lanes, 1))
            case Operation.RSQRT:
                root = self._overloaded("sqrt", value, args)
                return self.binary("fdiv", constant(element, lanes, 1.0), root)
            case Operation.CONVERT:
                return self._convert(args[0], value.args[0].type, value.type, own)
            case Operation.FLOAT_BITS | Operation.BITS_AS_FLOAT:
                return self.cast("bitcast", args[0], own)
        return self.packed_integers(value, args)

    def _formula(
        self, formula: Callable[..., Value], of: Value, args: Sequence[Operand]
    ) -> Operand:
        """Spells a formula of a value's operands."""
        known: dict[Value, Operand] = {
            Name("operand", each.type, each.lanes): arg
            for each, arg in zip(of.args, args, strict=True)
        }

        def spell(value: Value) -> Operand:
            if isinstance(value, Literal):
                return constant(ELEMENTS[value.type], 1, value.number)
            if value not in known:
                known[value] = self.value(value, list(map(spell, value.args)))
            return known[value]

        return spell(formula(*known))

    def _trigonometric(self, value: Apply, x: Operand) -> Operand:
        """Computes a sine or a cosine.

        A huge angle takes hundreds of bits of pi. It is rare, so the C library has it.
        """
        body, lanes, name = self._body, value.lanes, value.operation.name.lower()
        body.variables[name] = usual = self._formula(FORMULAS[value.operation], value, [x])
        huge = self._formula(lambda x: abs(x) > processor_maths.LARGEST_ANGLE, value, [x])
        mask = self.cast("bitcast", huge, f"i{lanes}")
        suffix = f"v{lanes}f32" if lanes > 1 else "f32"
        # A function of its own keeps a call for each lane out of every kernel.
        self._declarations.add(f"declare {x.type} @llvm.{name}.{suffix}({x.type})")
        self._declarations.add(
            f"define internal {x.type} @{name}.{suffix}({x.type} %x) cold nounwind {{\n"
            f"%y = call {x.type} @llvm.{name}.{suffix}({x.type} %x)\nret {x.type} %y\n}}"
        )
        with body.when(self.binary("icmp ne", mask, constant(mask.type, 1, 0), "i1"), [name]):
            exact = body.here(x.type, f"call {x.type} @{name}.{suffix}({x}) cold")
            body.variables[name] = self.select(huge, exact, usual)
        return body.variables.pop(name)

    def _convert(self, x: Operand, source: ScalarType, target: ScalarType, own: str) -> Operand:
        if source.kind is target.kind:
            names = ("fptrunc", "fpext") if source.kind is Kind.FLOAT else ("trunc", "sext")
            return self.cast(names[target.bits > source.bits], x, own)
        if target.kind is Kind.FLOAT:
            return self.cast("sitofp", x, own)
        whole = self.cast("fptosi", x, own)  # out of range, it must still be some one number
        return self._body.pure(own, f"freeze {whole}", whole)

    def _overloaded(self, name: str, value: Value, args: Sequence[Operand]) -> Operand:
        element = f"{'f' if value.kind is Kind.FLOAT else 'i'}{value.type.bits}"
        suffix = f"v{value.lanes}{element}" if value.lanes > 1 else element
        return self.call(f"{name}.{suffix}", args[0].type, args)
