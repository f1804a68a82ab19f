"""Spells each operation on kernel values in LLVM IR."""

import struct
from collections.abc import Sequence
from typing import Any

from delegate.codegen.render.llvm_blocks import FunctionBody, Operand
from delegate.codegen.values import Kind, Value

ELEMENTS = {Kind.FLOAT: "float", Kind.INT: "i32", Kind.BOOL: "i1"}
BINARY = {  # for floats, and for the other kinds
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "div": ("fdiv", None),
    "fmod": ("frem", None),
    "less": ("fcmp olt", "icmp slt"),
    "less_equal": ("fcmp ole", "icmp sle"),
    "equal": ("fcmp oeq", "icmp eq"),
    "and": (None, "and"),
    "or": (None, "or"),
    "bit_and": (None, "and"),
    "bit_xor": (None, "xor"),
    "shift_right": (None, "ashr"),
    "divide_integers": (None, "sdiv"),
    "quotient": (None, "udiv"),
    "remainder": (None, "urem"),
}
FLOAT_INTRINSICS = {
    "abs": "fabs",
    "multiply_add": "fmuladd",
    "round_even": "rint",
    "power": "pow",
    **{name: name for name in ("floor", "ceil", "sqrt", "log", "sin", "cos", "atan2")},
}
PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def constant(element: str, lanes: int, number: Any) -> Operand:
    text = f"0x{struct.pack('>d', number).hex()}" if element == "float" else str(int(number))
    return Operand(vector_of(element, lanes), text if lanes == 1 else f"splat ({element} {text})")


class Instructions:
    def __init__(self, body: FunctionBody, declarations: set[str]) -> None:
        self._body, self._declarations = body, declarations

    def operation(self, value: Value, args: Sequence[Operand]) -> Operand:
        op, lanes, element = value.op, value.lanes, ELEMENTS[value.kind]
        own, floats = vector_of(element, lanes), value.args[0].kind is Kind.FLOAT
        if op in BINARY:
            return self.binary(str(BINARY[op][not floats]), args[0], args[1], own)
        if floats and op in FLOAT_INTRINSICS:
            return self._overloaded(FLOAT_INTRINSICS[op], lanes, "f32", args)
        match op:
            case "maximum" | "minimum":
                # Comparing and selecting is one instruction, and keeps a NaN on the left.
                left, right = args if op == "maximum" else args[::-1]
                name = str(BINARY["less"][not floats])
                replaces = self.binary(name, left, right, vector_of("i1", lanes))
                return self._select(replaces, args[1], args[0])
            case "select":
                return self._select(self.splat(args[0], lanes), args[1], args[2])
            case "multiply_add" | "wrapping_multiply_add":
                return self.binary("add", self.binary("mul", args[0], args[1]), args[2])
            case "neg" if floats:
                return self._body.pure(own, f"fneg {args[0]}", *args)
            case "neg":
                return self.binary("sub", constant(element, lanes, 0), args[0])
            case "abs":
                return self._overloaded("abs", lanes, "i32", [args[0], constant("i1", 1, 0)])
            case "not":
                return self.binary("xor", args[0], constant(element, lanes, 1))
            case "rsqrt":
                root = self._overloaded("sqrt", lanes, "f32", args)
                return self.binary("fdiv", constant(element, lanes, 1.0), root)
            case "convert" if floats:  # out of range, it must still be some one number
                whole = self.cast("fptosi", args[0], own)
                return self._body.pure(own, f"freeze {whole}", whole)
            case "convert":
                return self.cast("sitofp", args[0], own)
            case "float_bits" | "bits_as_float":
                return self.cast("bitcast", args[0], own)
            case "splat":
                return self.splat(args[0], lanes)
            case "part":
                return self._part(args[0], element, value.detail, lanes)
            case "stack":
                vector = Operand(own, "poison")
                for lane, arg in enumerate(args):
                    expression = f"insertelement {vector}, {arg}, i32 {lane}"
                    vector = self._body.pure(own, expression, vector, arg)
                return vector
        return self._integer_products(value, args)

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

    def _integer_products(self, value: Value, args: Sequence[Operand]) -> Operand:
        lanes, own = value.lanes, vector_of("i32", value.lanes)
        pairs = vector_of("i16", 2 * lanes)
        if value.op == "widen_bytes":
            half, signed, zero = value.detail
            result, eight = self.cast("bitcast", args[0], pairs), constant("i16", 2 * lanes, 8)
            result = result if half else self.binary("shl", result, eight)
            result = self.binary("ashr" if signed else "lshr", result, eight)
            result = self.binary("sub", result, constant("i16", 2 * lanes, zero))
            return self.cast("bitcast", result, own)
        if value.op == "pair_products":
            halves = [self.cast("bitcast", arg, pairs) for arg in args]
            return self._call(f"x86.{PAIR_PRODUCTS[lanes]}", own, halves)
        assert value.op == "quad_products", value.op
        (total, source, weights), (signed_source, signed_weights) = args, value.detail
        if signed_source == signed_weights:
            quads = [self.cast("bitcast", x, vector_of("i8", 4 * lanes)) for x in args[1:]]
            name = f"aarch64.neon.{'s' if signed_source else 'u'}dot.v4i32.v16i8"
            return self._call(name, own, [total, *quads])
        unsigned_first = [weights, source] if signed_source else [source, weights]
        return self._call(f"x86.avx512.vpdpbusd.{32 * lanes}", own, [total, *unsigned_first])

    def _overloaded(self, name: str, lanes: int, element: str, args: Sequence[Operand]) -> Operand:
        suffix = f"v{lanes}{element}" if lanes > 1 else element
        return self._call(f"{name}.{suffix}", args[0].type, args)

    def _call(self, name: str, result: str, args: Sequence[Operand]) -> Operand:
        self._declarations.add(f"declare {result} @llvm.{name}({', '.join(x.type for x in args)})")
        call = f"call {result} @llvm.{name}({', '.join(map(str, args))})"
        return self._body.pure(result, call, *args)
