"""Spells each operation on kernel values in LLVM IR."""

import struct
from collections.abc import Sequence
from typing import Any

from delegate.codegen.operations import WIDENED, Operation
from delegate.codegen.render.llvm_blocks import FunctionBody, Operand
from delegate.codegen.scalars import BOOL, FLOAT16, FLOAT32, INT16, INT32, INT64, Kind, ScalarType
from delegate.codegen.values import Apply, Part, Splat, Stack, Value
from delegate.errors import RenderError

ELEMENTS = {BOOL: "i1", INT16: "i16", INT32: "i32", INT64: "i64", FLOAT16: "half", FLOAT32: "float"}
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
    Operation.QUOTIENT: (None, "udiv"),
    Operation.REMAINDER: (None, "urem"),
}
FLOAT_INTRINSICS = {
    Operation.ABS: "fabs",
    Operation.MULTIPLY_ADD: "fmuladd",
    Operation.ROUND_EVEN: "rint",
    Operation.POWER: "pow",
    Operation.FLOOR: "floor",
    Operation.CEIL: "ceil",
    Operation.SQRT: "sqrt",
    Operation.LOG: "log",
    Operation.SIN: "sin",
    Operation.COS: "cos",
    Operation.ATAN2: "atan2",
}
DOT2_INTRINSICS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def constant(element: str, lanes: int, number: Any) -> Operand:
    is_float = element in ("half", "float")  # either is written as the bits of a double
    text = f"0x{struct.pack('>d', number).hex()}" if is_float else str(int(number))
    return Operand(vector_of(element, lanes), text if lanes == 1 else f"splat ({element} {text})")


class Instructions:
    def __init__(self, body: FunctionBody, declarations: set[str]) -> None:
        self._body, self._declarations = body, declarations

    def value(self, value: Value, args: Sequence[Operand]) -> Operand:
        element = ELEMENTS[value.type]
        match value:
            case Apply():
                return self._operation(value, args)
            case Splat():
                return self.splat(args[0], value.lanes)
            case Part():
                return self._part(args[0], element, value.start, value.lanes)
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
        match operation:
            case Operation.MAXIMUM | Operation.MINIMUM:
                # Comparing and selecting is one instruction, and keeps a NaN on the left.
                left, right = args if operation is Operation.MAXIMUM else args[::-1]
                name = str(BINARY[Operation.LESS][not floats])
                replaces = self.binary(name, left, right, vector_of("i1", lanes))
                return self._select(replaces, args[1], args[0])
            case Operation.SELECT:
                return self._select(self.splat(args[0], lanes), args[1], args[2])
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
        return self._packed_integers(value, args)

    def _convert(self, x: Operand, source: ScalarType, target: ScalarType, own: str) -> Operand:
        if source.kind is target.kind:
            names = ("fptrunc", "fpext") if source.kind is Kind.FLOAT else ("trunc", "sext")
            return self.cast(names[target.bits > source.bits], x, own)
        if target.kind is Kind.FLOAT:
            return self.cast("sitofp", x, own)
        whole = self.cast("fptosi", x, own)  # out of range, it must still be some one number
        return self._body.pure(own, f"freeze {whole}", whole)

    def binary(self, name: str, a: Operand, b: Operand, result: str | None = None) -> Operand:
        return self._body.pure(result or a.type, f"{name} {a}, {b.text}", a, b)

    def cast(self, name: str, operand: Operand, type_: str) -> Operand:
        return self._body.pure(type_, f"{name} {operand} to {type_}", operand)

    def splat(self, scalar: Operand, lanes: int) -> Operand:
        if lanes == 1 or scalar.type.startswith("<"):
            return scalar
        own = vector_of(scalar.type, lanes)
        if not scalar.text.startswith("%"):
            return Operand(own, f"splat ({scalar})")
        first = self._body.pure(own, f"insertelement {own} poison, {scalar}, i32 0", scalar)
        shuffle = f"shufflevector {first}, {own} poison, <{lanes} x i32> zeroinitializer"
        return self._body.pure(own, shuffle, first)

    def _select(self, condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
        expression = f"select {condition}, {if_true}, {if_false}"
        return self._body.pure(if_true.type, expression, condition, if_true, if_false)

    def _part(self, vector: Operand, element: str, start: int, lanes: int) -> Operand:
        if lanes == 1:
            return self._body.pure(element, f"extractelement {vector}, i32 {start}", vector)
        picks = ", ".join(f"i32 {start + lane}" for lane in range(lanes))
        shuffle = f"shufflevector {vector}, {vector.type} poison, <{lanes} x i32> <{picks}>"
        return self._body.pure(vector_of(element, lanes), shuffle, vector)

    def _packed_integers(self, value: Apply, args: Sequence[Operand]) -> Operand:
        operation, lanes, own = value.operation, value.lanes, vector_of("i32", value.lanes)
        pairs = vector_of("i16", 2 * lanes)
        if operation in WIDENED:
            # An even byte moves to the top of its 16 bits first. Shifting down then extends it.
            odd, signed = WIDENED[operation]
            result, eight = self.cast("bitcast", args[0], pairs), constant("i16", 2 * lanes, 8)
            result = result if odd else self.binary("shl", result, eight)
            result = self.binary("ashr" if signed else "lshr", result, eight)
            result = self.binary("sub", result, constant("i16", 2 * lanes, value.constant))
            return self.cast("bitcast", result, own)
        if operation is Operation.DOT2_S16 and lanes in DOT2_INTRINSICS:
            halves = [self.cast("bitcast", arg, pairs) for arg in args]
            return self._call(f"x86.{DOT2_INTRINSICS[lanes]}", own, halves)
        if operation in (Operation.DOT4_S8_S8, Operation.DOT4_U8_U8) and lanes == 4:
            factors = [self.cast("bitcast", x, vector_of("i8", 4 * lanes)) for x in args[1:]]
            name = "sdot" if operation is Operation.DOT4_S8_S8 else "udot"
            return self._call(f"aarch64.neon.{name}.v4i32.v16i8", own, [args[0], *factors])
        if operation in (Operation.DOT4_U8_S8, Operation.DOT4_S8_U8) and lanes in (4, 8, 16):
            unsigned_first = args[1:] if operation is Operation.DOT4_U8_S8 else args[:0:-1]
            return self._call(f"x86.avx512.vpdpbusd.{32 * lanes}", own, [args[0], *unsigned_first])
        raise RenderError("LLVM", f"{operation.name} on {lanes} lanes")

    def _overloaded(self, name: str, value: Value, args: Sequence[Operand]) -> Operand:
        element = f"{'f' if value.kind is Kind.FLOAT else 'i'}{value.type.bits}"
        suffix = f"v{value.lanes}{element}" if value.lanes > 1 else element
        return self._call(f"{name}.{suffix}", args[0].type, args)

    def _call(self, name: str, result: str, args: Sequence[Operand]) -> Operand:
        self._declarations.add(f"declare {result} @llvm.{name}({', '.join(x.type for x in args)})")
        call = f"call {result} @llvm.{name}({', '.join(map(str, args))})"
        return self._body.pure(result, call, *args)
