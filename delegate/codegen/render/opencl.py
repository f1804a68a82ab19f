"""Renders kernels as OpenCL C 1.2."""

from collections.abc import Sequence
from typing import ClassVar

from delegate.codegen.kernel import Access, Binding, Kernel, Space, Storage, render_distinct
from delegate.codegen.operations import Operation
from delegate.codegen.render.c_like import COMMON_SYNTAX, CLikeRenderer, memory_name
from delegate.codegen.render.portable_maths import FOR_LOOSE_DIVISION
from delegate.codegen.scalars import BOOL, FLOAT16, FLOAT32, INT16, INT32, Kind, ScalarType
from delegate.codegen.values import Apply

PRELUDE = """\
#define LOAD(space, type, lanes, address) vload##lanes(0, address)
#define STORE(space, type, lanes, x, address) vstore##lanes(x, 0, address)
#define CONVERT(type, x) convert_##type(x)
"""
HALVES = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"
# Build options choose, since clang defines the macros of extensions that the device lacks.
DOT_PRODUCTS = """\
#if defined(ARM_DOT)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define DOT4_S8(total, a, b) (total + arm_dot(as_char4(a), as_char4(b)))
#define DOT4_U8(total, a, b) (total + (int)arm_dot(as_uchar4(a), as_uchar4(b)))
#elif defined(KHRONOS_DOT)
#define DOT4_S8(total, a, b) (total + dot_4x8packed_ss_int(as_uint(a), as_uint(b)))
#define DOT4_U8(total, a, b) (total + (int)dot_4x8packed_uu_uint(as_uint(a), as_uint(b)))
#else
#define PRODUCTS(a, b) (a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w)
#define DOT4_S8(total, a, b) (total + PRODUCTS(as_char4(a), as_char4(b)))
#define DOT4_U8(total, a, b) (total + PRODUCTS(as_uchar4(a), as_uchar4(b)))
#endif
"""


ELEMENT_TYPES = {
    Storage.FLOAT32: "float",
    Storage.FLOAT16: "half",
    Storage.INT32: "int",
    Storage.INT16: "short",
    Storage.INT8: "char",
    Storage.UINT8: "uchar",
}
NARROW_INTEGERS = (Storage.INT16, Storage.INT8, Storage.UINT8)

SPACES = {Space.DEVICE: "__global", Space.SHARED: "__local"}

DOT_MACROS = {Operation.DOT4_S8_S8: "DOT4_S8", Operation.DOT4_U8_U8: "DOT4_U8"}


def render_program(kernels: Sequence[Kernel]) -> tuple[str, list[int]]:
    """One program for all the kernels, and the number of each one's function.

    `kernel<number>` takes a buffer and a byte offset for each binding, then the integer arguments.
    """
    texts, numbers = render_functions(kernels)
    return prelude_for(texts) + "\n".join(numbered(x, at) for at, x in enumerate(texts)), numbers


def render_functions(kernels: Sequence[Kernel]) -> tuple[list[str], list[int]]:
    """The different functions, yet to be `numbered`, and which of them each kernel has."""
    return render_distinct(kernels, lambda k: _Renderer(k).function())


def numbered(function: str, number: int) -> str:
    return function.replace("_NUMBER", str(number))


def prelude_for(functions: Sequence[str]) -> str:
    prelude = PRELUDE + HALVES * any("  half" in text for text in functions)
    return prelude + DOT_PRODUCTS * any("DOT4_" in text for text in functions)


def _space(binding: Binding) -> str:
    return SPACES[binding.space]


def _pointer(binding: Binding) -> str:
    return "__global uchar*" if binding.writable else "__global const uchar*"


def _suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


def _half(access: Access) -> str:
    """The ending of the names of float16's loads and stores.

    Only an aligned one moves a whole vector.
    """
    aligned = access.lanes > 1 and access.index.is_multiple_of(access.lanes)
    return f"{'a' * aligned}_half{_suffix(access.lanes)}"


def _converted(element: str, lanes: int, value: str) -> str:
    return f"CONVERT({element}{lanes}, {value})" if lanes > 1 else f"({element}){value}"


class _Renderer(CLikeRenderer):
    language = "OpenCL C"
    scalars: ClassVar = {
        BOOL: "int",
        INT16: "short",
        INT32: "int",
        FLOAT16: "half",
        FLOAT32: "float",
    }
    half_literal, half_product = "((half){})", "fma({}, {}, {})"
    rewrites = FOR_LOOSE_DIVISION
    syntax = COMMON_SYNTAX | {
        # Clearing the sign bit needs no call.
        (Operation.ABS, Kind.FLOAT): "as_{type}(as_{integer_type}({0}) & 0x7fffffff)",
        (Operation.ABS, Kind.INT): "as_{type}(abs({0}))",
        # These keep a NaN in the first operand, which fmax and fmin would drop.
        Operation.MAXIMUM: "{0} < {1} ? {1} : {0}",
        Operation.MINIMUM: "{1} < {0} ? {1} : {0}",
        (Operation.LARGER, Kind.FLOAT): "fmax({0}, {1})",
        (Operation.SMALLER, Kind.FLOAT): "fmin({0}, {1})",
        Operation.ROUND_EVEN: "rint({0})",
        Operation.RSQRT: "rsqrt({0})",
        Operation.TANH: "tanh({0})",
        Operation.ERF: "erf({0})",
        Operation.POWER: "pow({0}, {1})",
        Operation.FMOD: "fmod({0}, {1})",
        Operation.BITS_AS_FLOAT: "as_{type}({0})",
        Operation.ATAN2: "atan2({0}, {1})",
        Operation.FLOAT_BITS: "as_{type}({0})",
        Operation.WRAPPING_MULTIPLY_ADD: (
            "as_{type}(as_u{type}({0}) * as_u{type}({1}) + as_u{type}({2}))"
        ),
        Operation.DIVIDE_INTEGERS: "{0} / {1}",
        Operation.DIVIDE_UNSIGNED: "(int)((uint){0} / (uint){1})",
        Operation.QUOTIENT: "(int)((uint){0} / {1}u)",
        Operation.REMAINDER: "(int)((uint){0} % {1}u)",
    }

    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"

    def function(self) -> str:
        ids = "thread = get_global_id(0), group = get_group_id(0), member = get_local_id(0)"
        return f"{self._heading()} {{\n  int {ids};\n{self._contents()}\n}}\n"

    def _heading(self) -> str:
        return (
            f"__kernel __attribute__((reqd_work_group_size({self.kernel.group_size}, 1, 1)))\n"
            f"void kernel_NUMBER({', '.join(self._parameters())})"
        )

    def _parameters(self) -> list[str]:
        parameters = []
        for binding in self.kernel.bindings:
            parameters += [
                f"{_pointer(binding)} buffer{binding.slot}",
                f"uint offset{binding.slot}",
            ]
        return parameters + [f"int argument{number}" for number in range(self.kernel.arguments)]

    def _contents(self) -> str:
        lines = [
            f"  {_pointer(x)} restrict memory{x.slot} = buffer{x.slot} + offset{x.slot};"
            for x in self.kernel.bindings
        ]
        for array in self.kernel.arrays:
            name = f"{memory_name(array)}[{array.nbytes}]"
            lines.append(f"  {_space(array)} uchar {name} __attribute__((aligned(64)));")
        return "\n".join([*lines, self.body()])

    def vector_type(self, type_: ScalarType, lanes: int) -> str:
        return f"{self.scalars[type_]}{lanes}"

    def vector(self, type_: ScalarType, lanes: int, elements: list[str]) -> str:
        # True is 1 in a scalar and -1 in a vector.
        sign = "-" if type_ is BOOL else ""
        return f"{sign}({self.type_name(type_, lanes)})({', '.join(elements)})"

    def swizzle(self, vector: str, start: int, lanes: int) -> str:
        return vector + ".s" + "".join(f"{lane:x}" for lane in range(start, start + lanes))

    def float_from_bits(self, bits: int) -> str:
        return f"as_float({bits:#x}u)"

    def operation(self, value: Apply, operands: list[str]) -> str:
        operation, lanes = value.operation, value.lanes
        if operation is Operation.CONVERT:
            return _converted(self.type_name(value.type, 1), lanes, operands[0])
        if macro := DOT_MACROS.get(operation):
            picks = [f".s{lane:x}" for lane in range(lanes)] if lanes > 1 else [""]
            sums = [f"{macro}({', '.join(name + pick for name in operands)})" for pick in picks]
            return self.vector(INT32, lanes, sums)
        # A vector's mask is as wide as what it compares or selects, and ours always have 32 bits.
        if value.args[-1].type is INT16 and value.args[0].lanes > 1:
            if operation is Operation.SELECT:
                operands = [_converted(self.scalars[value.type], lanes, operands[0]), *operands[1:]]
            elif value.type is BOOL:
                return _converted("int", lanes, f"({super().operation(value, operands)})")
        return super().operation(value, operands)

    def load_halves(self, access: Access) -> str:
        return self._load_stored(access)

    def load(self, access: Access) -> str:
        storage, lanes = access.view.storage, access.lanes
        if storage is Storage.FLOAT16:
            return f"vload{_half(access)}(0, {self._address(access)})"
        loaded = self._load_stored(access)
        return _converted("int", lanes, loaded) if storage in NARROW_INTEGERS else loaded

    def _load_stored(self, access: Access) -> str:
        storage, lanes, address = access.view.storage, access.lanes, self._address(access)
        element, space = ELEMENT_TYPES[storage], _space(access.view.binding)
        if access.index.is_multiple_of(lanes):
            return f"*({space} const {element}{_suffix(lanes)}*)({address})"
        return f"LOAD({space}, {element}, {lanes}, {address})"

    def store(self, access: Access, value: str) -> None:
        storage, lanes, address = access.view.storage, access.lanes, self._address(access)
        element, space = ELEMENT_TYPES[storage], _space(access.view.binding)
        if storage in NARROW_INTEGERS:
            value = _converted(element, lanes, value)
        if storage is Storage.FLOAT16:
            self.emit(f"vstore{_half(access)}_rte({value}, 0, {address});")
        elif access.index.is_multiple_of(lanes):
            self.emit(f"*({space} {element}{_suffix(lanes)}*)({address}) = {value};")
        else:
            self.emit(f"STORE({space}, {element}, {lanes}, {value}, {address});")

    def _address(self, access: Access) -> str:
        index = self.name(access.index.value)
        binding, element = access.view.binding, ELEMENT_TYPES[access.view.storage]
        qualifier = "" if binding.writable else "const "
        return f"({_space(binding)} {qualifier}{element}*){memory_name(binding)} + {index}"
