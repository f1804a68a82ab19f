"""Renders kernels as WGSL compute shaders."""

import re
from typing import ClassVar

from delegate.codegen.kernel import Access, Binding, Kernel, Storage
from delegate.codegen.operations import Operation
from delegate.codegen.render.c_like import COMMON_SYNTAX, memory_name
from delegate.codegen.render.shader import LANE_NAMES, WORD_BYTES, ShaderRenderer
from delegate.codegen.scalars import BOOL, FLOAT16, FLOAT32, INT32, ScalarType
from delegate.codegen.values import Apply

HALF_SLOTS, MOST_HALF_VIEWS = 32, 2  # see half_views
DOT_PRODUCTS = {
    Operation.DOT4_S8_S8: "{0} + dot4I8Packed(u32({1}), u32({2}))",
    Operation.DOT4_U8_U8: "{0} + i32(dot4U8Packed(u32({1}), u32({2})))",
}


def render_shader(kernel: Kernel) -> str:
    """Renders a kernel as a WGSL compute shader.

    Any integer arguments are in a uniform buffer, bound after the kernel's own bindings.
    """
    return _Renderer(kernel).shader(sliced=False)


def render_sliced(kernel: Kernel) -> str:
    """A shader for some of a kernel's groups at a time. One more argument gives the first."""
    return _Renderer(kernel).shader(sliced=True)


def half_views(source: str) -> list[int]:
    """The slots that a shader wants bound again, HALF_SLOTS further on."""
    return [int(slot) for slot in re.findall(r"> halves(\d+):", source)]


def _access(binding: Binding) -> str:
    """The access mode of a binding.

    A buffer that a launch writes must be writable in all that launch's bindings.
    """
    return "read" if binding.constant else "read_write"


def _is_atomic(binding: Binding) -> bool:
    return binding.writable and not all(x.covers_whole(WORD_BYTES) for x in binding.accesses)


class _Renderer(ShaderRenderer):
    language = "WGSL"
    scalars: ClassVar = {BOOL: "bool", INT32: "i32", FLOAT16: "f16", FLOAT32: "f32"}
    opaque_one = "i32(places.z)"
    half_literal, half_product = "f16({})", "fma({}, {}, {})"
    syntax = COMMON_SYNTAX | {
        Operation.AND: "{0} & {1}",
        Operation.OR: "{0} | {1}",
        Operation.SELECT: "select({2}, {1}, {0})",
        Operation.ABS: "abs({0})",
        Operation.ROUND_EVEN: "round({0})",
        Operation.RSQRT: "inverseSqrt({0})",
        Operation.CONVERT: "{type}({0})",
        Operation.FLOAT_BITS: "bitcast<{type}>({0})",
        Operation.BITS_AS_FLOAT: "bitcast<{type}>({0})",
        Operation.QUOTIENT: "i32(u32({0}) / u32({1}))",
        Operation.REMAINDER: "i32(u32({0}) % u32({1}))",
        Operation.EXCHANGE: "subgroupShuffleXor({0}, u32({1}))",
    }
    barrier = "workgroupBarrier();"
    word_types: ClassVar = {1: "u32", 2: "vec2<u32>", 4: "vec4<u32>"}
    unpack: ClassVar = {
        Storage.FLOAT32: "bitcast<f32>({word})",
        Storage.FLOAT16: "unpack2x16float({word} >> {bit}).x",
        Storage.INT32: "i32({word})",
        Storage.INT16: "(i32({word} << (16u - {bit})) >> 16u)",
        Storage.INT8: "(i32({word} << (24u - {bit})) >> 24u)",
        Storage.UINT8: "i32(({word} >> {bit}) & 255u)",
    }
    pack: ClassVar = {
        Storage.FLOAT32: "bitcast<u32>({})",
        Storage.FLOAT16: "pack2x16float(vec2<f32>({}, 0.0))",
        Storage.INT32: "u32({})",
        Storage.INT16: "(u32({}) & 65535u)",
        Storage.INT8: "(u32({}) & 255u)",
        Storage.UINT8: "(u32({}) & 255u)",
    }
    unpack_halves, pack_halves = "unpack2x16float({})", "pack2x16float({})"

    def shader(self, sliced: bool) -> str:
        kernel, lines = self.kernel, []
        self._atomic = {binding for binding in kernel.bindings if _is_atomic(binding)}
        self._halves: list[Binding] = []
        if not sliced:
            self.skip_spare_groups()
        body = self.body()
        lines += ["enable f16;"] * (FLOAT16 in self.used)
        for binding in kernel.bindings:
            element = self.word_types[self.width[binding]]
            element = f"atomic<{element}>" if binding in self._atomic else element
            lines.append(
                f"@group(0) @binding({binding.slot}) var<storage, {_access(binding)}> "
                f"{memory_name(binding)}: array<{element}>;"
            )
        for binding in self._halves:
            lines.append(
                f"@group(0) @binding({HALF_SLOTS + binding.slot}) "
                f"var<storage, {_access(binding)}> halves{binding.slot}: array<vec4<f16>>;"
            )
        for array in kernel.arrays:
            element, count = self.array_of(array)
            lines.append(f"var<workgroup> {memory_name(array)}: array<{element}, {count}>;")
        names = [f"argument{position}" for position in range(kernel.arguments)]
        names += ["first_group"] * sliced
        group = "i32(place.y * places.x + place.x)" + " + given.first_group" * sliced
        if names:
            lines.append(f"struct Arguments {{ {', '.join(f'{name}: i32' for name in names)} }}")
            lines.append(
                f"@group(0) @binding({len(kernel.bindings)}) var<uniform> given: Arguments;"
            )
        return "\n".join(
            [
                *lines,
                f"@compute @workgroup_size({kernel.group_size})",
                "fn main(@builtin(workgroup_id) place: vec3<u32>,",
                "    @builtin(num_workgroups) places: vec3<u32>,",
                "    @builtin(local_invocation_index) within: u32) {",
                f"  let group = {group};",
                "  let member = i32(within);",
                f"  let thread = group * {kernel.group_size} + member;",
                *(f"  let {name} = given.{name};" for name in names),
                body,
                "}\n",
            ]
        )

    def declaration(self, type_name: str, name: str, changes: bool) -> str:
        return f"{'var' if changes else 'let'} {name}: {type_name}"

    def vector_type(self, type_: ScalarType, lanes: int) -> str:
        return f"vec{lanes}<{self.scalars[type_]}>"

    def literal(self, type_: ScalarType, number: float) -> str:
        # Arithmetic on bare literals is done while compiling, where an infinity is an error.
        return self.temporary(self.type_name(type_, 1), super().literal(type_, number))

    def float_from_bits(self, bits: int) -> str:
        return f"bitcast<f32>({self.temporary('u32', f'{bits:#x}u')})"

    def operation(self, value: Apply, operands: list[str]) -> str:
        unsigned = "u32" if value.lanes == 1 else f"vec{value.lanes}<u32>"
        if dot := DOT_PRODUCTS.get(value.operation):
            lanes = [f".{lane}" for lane in LANE_NAMES[: value.lanes]] if value.lanes > 1 else [""]
            sums = [dot.format(*(name + lane for name in operands)) for lane in lanes]
            return self.vector(INT32, value.lanes, sums)
        if value.operation is Operation.SHIFT_RIGHT:
            return f"{operands[0]} >> {unsigned}({operands[1]})"
        if value.operation is Operation.DIVIDE_UNSIGNED:
            quotient = " / ".join(f"{unsigned}({operand})" for operand in operands)
            return f"{self.type_name(INT32, value.lanes)}({quotient})"
        return super().operation(value, operands)

    def load_halves(self, access: Access) -> str | None:
        """Loads float16 elements as they are.

        wgpu cannot cast a word to halves, and Mali's compiler keeps a round trip by float32.
        """
        binding = access.view.binding
        if access.lanes != 4 or not access.index.is_multiple_of(4) or binding.writable:
            return None
        if binding not in self._halves:
            if len(self._halves) == MOST_HALF_VIEWS:
                return None
            self._halves.append(binding)
        return f"halves{binding.slot}[{self.name((access.index // 4).value)}]"

    def store_word(self, binding: Binding, word: str, value: str) -> None:
        if binding in self._atomic:
            self.atomic("atomicStore", word, value)
        else:
            super().store_word(binding, word, value)

    def atomic(self, function: str, word: str, value: str) -> None:
        self.emit(f"{function}(&{word}, {value});")
