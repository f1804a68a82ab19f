"""Renders kernels as C++ that NVRTC and hiprtc both compile, with no headers."""

from collections.abc import Sequence
from typing import ClassVar

from delegate.codegen.kernel import Access, Kernel, Storage, render_distinct
from delegate.codegen.operations import Operation
from delegate.codegen.render.c_like import COMMON_SYNTAX, CLikeRenderer, memory_name
from delegate.codegen.render.cpp_prelude import PRELUDE
from delegate.codegen.render.portable_maths import FOR_IEEE_DIVISION
from delegate.codegen.scalars import BOOL, FLOAT16, FLOAT32, INT16, INT32, Kind, ScalarType
from delegate.codegen.values import Apply

ELEMENT_TYPES = {
    Storage.FLOAT32: "float",
    Storage.FLOAT16: "Half",
    Storage.INT32: "int",
    Storage.INT16: "short",
    Storage.INT8: "signed char",
    Storage.UINT8: "unsigned char",
}
MATHS = [Operation[name] for name in "FLOOR CEIL SQRT RSQRT EXP LOG SIN COS TANH ERF".split()]


def render_program(kernels: Sequence[Kernel]) -> tuple[str, list[int]]:
    """One program for all the kernels, and the number of each one's function.

    `kernel<number>` takes an address for each binding, then the integer arguments.
    """
    texts, numbers = render_distinct(kernels, lambda kernel: _Renderer(kernel).function())
    source = "\n".join(text.replace("KERNEL_NAME", f"kernel{i}") for i, text in enumerate(texts))
    return PRELUDE + source, numbers


class _Renderer(CLikeRenderer):
    language = "C++"
    scalars: ClassVar = {
        BOOL: "bool",
        INT16: "short",
        INT32: "int",
        FLOAT16: "Half",
        FLOAT32: "float",
    }
    half_literal = "Half({})"
    syntax = (
        COMMON_SYNTAX
        | {each: each.name.lower() + "f({0})" for each in MATHS}
        | {
            (Operation.ABS, Kind.FLOAT): "fabsf({0})",
            (Operation.ABS, Kind.INT): "{0} < 0 ? -{0} : {0}",
            Operation.MAXIMUM: "{0} < {1} ? {1} : {0}",
            Operation.MINIMUM: "{1} < {0} ? {1} : {0}",
            Operation.LARGER: "{0} < {1} ? {1} : {0}",
            Operation.SMALLER: "{1} < {0} ? {1} : {0}",
            (Operation.LARGER, Kind.FLOAT): "fmaxf({0}, {1})",
            (Operation.SMALLER, Kind.FLOAT): "fminf({0}, {1})",
            Operation.ROUND_EVEN: "rintf({0})",
            Operation.POWER: "powf({0}, {1})",
            Operation.FMOD: "fmodf({0}, {1})",
            Operation.ATAN2: "atan2f({0}, {1})",
            (Operation.CONVERT, Kind.FLOAT): "float({0})",
            (Operation.CONVERT, Kind.INT): "int({0})",
            Operation.FLOAT_BITS: "__float_as_int({0})",
            Operation.BITS_AS_FLOAT: "__int_as_float({0})",
            Operation.WRAPPING_MULTIPLY_ADD: "int(unsigned({0}) * unsigned({1}) + unsigned({2}))",
            Operation.DOT4_S8_S8: "dot4<signed char>({0}, {1}, {2})",
            Operation.DOT4_U8_U8: "dot4<unsigned char>({0}, {1}, {2})",
            Operation.EXCHANGE: "EXCHANGE({0}, {1})",
            Operation.DIVIDE_INTEGERS: "{0} / {1}",
            Operation.DIVIDE_UNSIGNED: "int(unsigned({0}) / unsigned({1}))",
            Operation.QUOTIENT: "int(unsigned({0}) / {1}u)",
            Operation.REMAINDER: "int(unsigned({0}) % {1}u)",
        }
    )
    rewrites = FOR_IEEE_DIVISION
    barrier = "__syncthreads();"

    def function(self) -> str:
        kernel = self.kernel
        parameters = [
            f"{'' if each.writable else 'const '}char* __restrict__ {memory_name(each)}"
            for each in kernel.bindings
        ]
        parameters += [f"int argument{position}" for position in range(kernel.arguments)]
        return "\n".join(
            [
                f'extern "C" __global__ void __launch_bounds__({kernel.group_size})',
                f"KERNEL_NAME({', '.join(parameters)}) {{",
                *(
                    f"  alignas(16) __shared__ char {memory_name(array)}[{array.nbytes}];"
                    for array in kernel.arrays
                ),
                "  int group = blockIdx.x, member = threadIdx.x;",
                f"  int thread = group * {kernel.group_size} + member;",
                self.body(),
                "}\n",
            ]
        )

    def vector_type(self, type_: ScalarType, lanes: int) -> str:
        return f"Lanes<{self.scalars[type_]}, {lanes}>"

    def vector(self, type_: ScalarType, lanes: int, elements: list[str]) -> str:
        return "{{" + ", ".join(elements * (lanes // len(elements))) + "}}"

    def swizzle(self, vector: str, start: int, lanes: int) -> str:
        picked = [f"{vector}.at[{lane}]" for lane in range(start, start + lanes)]
        return picked[0] if lanes == 1 else "{{" + ", ".join(picked) + "}}"

    def float_from_bits(self, bits: int) -> str:
        return f"__int_as_float(int({bits:#x}u))"

    def operation(self, value: Apply, operands: list[str]) -> str:
        if value.type is FLOAT16 and value.operation is Operation.MULTIPLY_ADD:
            return f"multiply_add({', '.join(operands)})"
        if value.lanes == 1:
            return self._on_scalars(value, operands)
        elements = []
        for lane in range(value.lanes):
            pairs = zip(operands, value.args, strict=True)
            scalars = [name if arg.lanes == 1 else f"{name}.at[{lane}]" for name, arg in pairs]
            elements.append(self._on_scalars(value, scalars))
        return self.vector(value.type, value.lanes, elements)

    def _on_scalars(self, value: Apply, operands: list[str]) -> str:
        if value.type is FLOAT16 and value.operation is Operation.CONVERT:
            return f"Half({operands[0]})"
        result = super().operation(value, operands)
        return f"short({result})" if value.type is INT16 else result  # C++ computes it as an int

    def load_halves(self, access: Access) -> str:
        return self._load_as("Half", access)

    def load(self, access: Access) -> str:
        return self._load_as(self.scalars[access.view.storage.arithmetic], access)

    def _load_as(self, element: str, access: Access) -> str:
        address = self._address(access)
        if access.lanes == 1:
            return f"{element}(*({address}))"
        return f"load<{element}, {access.lanes}, {_together(access)}>({address})"

    def store(self, access: Access, value: str) -> None:
        address = self._address(access)
        if access.lanes == 1:
            self.emit(f"*({address}) = ({ELEMENT_TYPES[access.view.storage]}){value};")
        else:
            self.emit(f"store<{_together(access)}>({address}, {value});")

    def _address(self, access: Access) -> str:
        index = self.name(access.index.value)
        binding, element = access.view.binding, ELEMENT_TYPES[access.view.storage]
        return f"({'' if binding.writable else 'const '}{element}*){memory_name(binding)} + {index}"


def _together(access: Access) -> int:
    """How many elements one instruction may move. A GPU faults on a misaligned one."""
    return next(n for n in (4, 2, 1) if n <= access.lanes and access.index.is_multiple_of(n))
