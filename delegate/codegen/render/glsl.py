"""Renders kernels as GLSL compute shaders, for desktop OpenGL 4.3 and OpenGL ES 3.1."""

from typing import ClassVar

from delegate.codegen.kernel import Kernel, Storage
from delegate.codegen.operations import Operation
from delegate.codegen.render.c_like import COMMON_SYNTAX, memory_name
from delegate.codegen.render.shader import LANE_NAMES, ShaderRenderer
from delegate.codegen.scalars import BOOL, FLOAT16, FLOAT32, INT32, ScalarType
from delegate.codegen.values import Apply

VECTOR_SYNTAX = {
    Operation.LESS: "lessThan({0}, {1})",
    Operation.LESS_EQUAL: "lessThanEqual({0}, {1})",
    Operation.EQUAL: "equal({0}, {1})",
    Operation.NOT: "not({0})",
}
LANE_BY_LANE = (Operation.AND, Operation.OR, Operation.SELECT)  # they take only scalar conditions
# Float16 is only a precision, which a declaration gives and a constructor does not.
HALF_TYPES = {"float_": "float", "hvec_2": "vec2", "hvec_4": "vec4"}


def render_shader(kernel: Kernel, embedded: bool) -> str:
    """Renders a kernel as a GLSL compute shader.

    `embedded` chooses OpenGL ES. Each binding is bound as a range of a buffer.
    """
    return _Renderer(kernel).shader(embedded, sliced=False)


def render_sliced(kernel: Kernel, embedded: bool) -> str:
    """A shader for some of a kernel's groups at a time. One more argument gives the first."""
    return _Renderer(kernel).shader(embedded, sliced=True)


def without_readonly(shader: str) -> str:
    return shader.replace("restrict readonly", "restrict")


class _Renderer(ShaderRenderer):
    language = "GLSL"
    scalars: ClassVar = {BOOL: "bool", INT32: "int", FLOAT16: "float_", FLOAT32: "float"}
    opaque_one = "int(gl_NumWorkGroups.z)"
    half_literal = "{}"
    syntax = COMMON_SYNTAX | {
        Operation.ABS: "abs({0})",
        Operation.ROUND_EVEN: "roundEven({0})",
        Operation.RSQRT: "inversesqrt({0})",
        Operation.CONVERT: "{type}({0})",
        Operation.FLOAT_BITS: "floatBitsToInt({0})",
        Operation.BITS_AS_FLOAT: "intBitsToFloat({0})",
        Operation.QUOTIENT: "int(uint({0}) / {1}u)",
        Operation.REMAINDER: "int(uint({0}) % {1}u)",
    }
    barrier = "memoryBarrierShared(); barrier();"
    word_types: ClassVar = {1: "uint", 2: "uvec2", 4: "uvec4"}
    unpack: ClassVar = {
        Storage.FLOAT32: "uintBitsToFloat({word})",
        Storage.FLOAT16: "unpackHalf2x16({word} >> {bit}).x",
        Storage.INT32: "int({word})",
        Storage.INT16: "(int({word} << (16u - {bit})) >> 16)",
        Storage.INT8: "(int({word} << (24u - {bit})) >> 24)",
        Storage.UINT8: "int(({word} >> {bit}) & 255u)",
    }
    pack: ClassVar = {
        Storage.FLOAT32: "floatBitsToUint({})",
        Storage.FLOAT16: "packHalf2x16(vec2({}, 0.0))",
        Storage.INT32: "uint({})",
        Storage.INT16: "(uint({}) & 65535u)",
        Storage.INT8: "(uint({}) & 255u)",
        Storage.UINT8: "(uint({}) & 255u)",
    }
    unpack_halves, pack_halves = "unpackHalf2x16({})", "packHalf2x16({})"

    def shader(self, embedded: bool, sliced: bool) -> str:
        if not sliced:
            self.skip_spare_groups()
        body, lines = self.body(), ["#version 310 es" if embedded else "#version 430"]
        if FLOAT16 in self.used:
            lines += [f"#define {half} {full}" for half, full in HALF_TYPES.items()]
        lines += ["precision highp float;", "precision highp int;"]
        lines.append(f"layout(local_size_x = {self.kernel.group_size}) in;")
        for binding in self.kernel.bindings:
            slot, element = binding.slot, self.word_types[self.width[binding]]
            qualifier = "restrict" if binding.writable else "restrict readonly"
            lines.append(
                f"layout(std430, binding = {slot}) {qualifier} buffer Block{slot} "
                f"{{ {element} memory{slot}[]; }};"
            )
        for array in self.kernel.arrays:
            element, count = self.array_of(array)
            lines.append(f"shared {element} {memory_name(array)}[{count}];")
        names = [f"argument{position}" for position in range(self.kernel.arguments + sliced)]
        lines += [f"uniform int {name};" for name in names]
        group = "int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)"
        group += f" + {names[-1]}" if sliced else ""
        return "\n".join(
            [
                *lines,
                "void main() {",
                f"  int group = {group};",
                "  int member = int(gl_LocalInvocationID.x);",
                f"  int thread = group * {self.kernel.group_size} + member;",
                body,
                "}\n",
            ]
        )

    def declaration(self, type_name: str, name: str, changes: bool) -> str:
        return f"{'mediump ' * (type_name in HALF_TYPES)}{type_name} {name}"

    def vector_type(self, type_: ScalarType, lanes: int) -> str:
        return {FLOAT16: "hvec_", FLOAT32: "vec", INT32: "ivec", BOOL: "bvec"}[type_] + str(lanes)

    def float_from_bits(self, bits: int) -> str:
        return f"uintBitsToFloat({bits:#x}u)"

    def operation(self, value: Apply, operands: list[str]) -> str:
        if value.args[0].lanes > 1 and value.operation in VECTOR_SYNTAX:
            return VECTOR_SYNTAX[value.operation].format(*operands)
        if value.args[0].lanes > 1 and value.operation in LANE_BY_LANE:
            lanes = [[f"{name}.{lane}" for name in operands] for lane in LANE_NAMES[: value.lanes]]
            elements = [self.syntax[value.operation].format(*lane) for lane in lanes]
            return self.vector(value.type, value.lanes, elements)
        if value.operation is Operation.DIVIDE_UNSIGNED:
            unsigned = f"uvec{value.lanes}" if value.lanes > 1 else "uint"
            quotient = " / ".join(f"{unsigned}({operand})" for operand in operands)
            return f"{self.type_name(INT32, value.lanes)}({quotient})"
        return super().operation(value, operands)

    def atomic(self, function: str, word: str, value: str) -> None:
        self.emit(f"{function}({word}, {value});")
