"""Renders kernels as GLSL compute shaders, for desktop OpenGL 4.3 and OpenGL ES 3.1.

Every binding is an array of 32-bit words, so that one can hold several storage types.
"""

from delegate.codegen import portable_maths
from delegate.codegen.c_like import COMMON_SYNTAX, CLikeRenderer, memory_name
from delegate.codegen.kernel import Access, Binding, Kernel, Storage
from delegate.codegen.values import Kind, Value

WORD_BYTES, WIDE_BYTES = 4, 16
LANE_NAMES = "xyzw"
VECTOR_SYNTAX = {
    "less": "lessThan({0}, {1})",
    "less_equal": "lessThanEqual({0}, {1})",
    "equal": "equal({0}, {1})",
    "not": "not({0})",
}


def render_shader(kernel: Kernel, embedded: bool) -> str:
    """`embedded` chooses OpenGL ES. Each binding is bound as a range of a buffer."""
    return _Renderer(kernel).shader(embedded)


def _is_wide(binding: Binding) -> bool:
    """Whether to declare four words an element, which makes a vector one memory access."""
    wide = [access.covers_whole(WIDE_BYTES) for access in binding.accesses]
    # Writing part of a vector may rewrite all of it, over a neighbouring thread's result.
    return all(wide) if binding.writable else any(wide)


class _Renderer(CLikeRenderer):
    syntax = COMMON_SYNTAX | {
        "abs": "abs({0})",
        "maximum": "max({0}, {1})",
        "minimum": "min({0}, {1})",
        "round_even": "roundEven({0})",
        "rsqrt": "inversesqrt({0})",
        "convert": "{type}({0})",
        "float_bits": "floatBitsToInt({0})",
        "bits_as_float": "intBitsToFloat({0})",
        "quotient": "int(uint({0}) / {1}u)",
        "remainder": "int(uint({0}) % {1}u)",
    }
    rewrites = portable_maths.FOR_SHADERS
    barrier = "memoryBarrierShared(); barrier();"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._wide = {binding: _is_wide(binding) for binding in kernel.bindings + kernel.arrays}

    def shader(self, embedded: bool) -> str:
        lines = ["#version 310 es" if embedded else "#version 430"]
        lines += ["precision highp float;", "precision highp int;"]
        lines.append(f"layout(local_size_x = {self.kernel.group_size}) in;")
        for binding in self.kernel.bindings:
            slot, element = binding.slot, "uvec4" if self._wide[binding] else "uint"
            qualifier = "restrict" if binding.writable else "restrict readonly"
            lines.append(
                f"layout(std430, binding = {slot}) {qualifier} buffer Block{slot} "
                f"{{ {element} memory{slot}[]; }};"
            )
        for array in self.kernel.arrays:
            element, size = ("uvec4", WIDE_BYTES) if self._wide[array] else ("uint", WORD_BYTES)
            lines.append(f"shared {element} {memory_name(array)}[{array.nbytes // size}];")
        lines += [f"uniform int argument{position};" for position in range(self.kernel.arguments)]
        # Past the limit on one axis, groups are launched as rows. Spare ones repeat the last
        # group, as no thread may return before a barrier.
        return "\n".join(
            [
                *lines,
                "void main() {",
                "  int group = int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x);",
                f"  group = min(group, {self.kernel.groups - 1});",
                "  int member = int(gl_LocalInvocationID.x);",
                f"  int thread = group * {self.kernel.group_size} + member;",
                self.body(),
                "}\n",
            ]
        )

    def type_name(self, kind: Kind, lanes: int) -> str:
        if lanes == 1:
            return kind.value
        return {Kind.FLOAT: "vec", Kind.INT: "ivec", Kind.BOOL: "bvec"}[kind] + str(lanes)

    def vector(self, kind: Kind, lanes: int, elements: list[str]) -> str:
        return f"{self.type_name(kind, lanes)}({', '.join(elements)})"

    def swizzle(self, vector: str, start: int, lanes: int) -> str:
        return f"{vector}.{LANE_NAMES[start : start + lanes]}"

    def float_from_bits(self, bits: int) -> str:
        return f"uintBitsToFloat({bits:#x}u)"

    def operation(self, value: Value, operands: list[str]) -> str:
        if value.args[0].lanes > 1 and value.op in VECTOR_SYNTAX:
            return VECTOR_SYNTAX[value.op].format(*operands)
        if value.args[0].lanes > 1 and value.op in ("and", "or", "select"):
            # These operators take only scalar conditions.
            lanes = [[f"{name}.{lane}" for name in operands] for lane in LANE_NAMES[: value.lanes]]
            elements = [self.syntax[value.op].format(*lane) for lane in lanes]
            return self.vector(value.kind, value.lanes, elements)
        if value.op == "divide_unsigned":
            unsigned = f"uvec{value.lanes}" if value.lanes > 1 else "uint"
            quotient = " / ".join(f"{unsigned}({operand})" for operand in operands)
            return f"{self.type_name(Kind.INT, value.lanes)}({quotient})"
        return super().operation(value, operands)

    def load(self, access: Access, index: str) -> str:
        storage, lanes = access.view.storage, access.lanes
        if self._wide[access.view.binding] and access.covers_whole(WIDE_BYTES):
            words = f"{memory_name(access.view.binding)}[{index} >> 2]"
            return f"uintBitsToFloat({words})" if storage is Storage.FLOAT32 else f"ivec4({words})"
        per_word, word, elements = WORD_BYTES // storage.itemsize, "", []
        for lane in range(lanes):
            position, slot = self._locate(access, index, lane)
            if lane % per_word == 0 or not access.index.is_multiple_of(per_word):
                word = self.temporary("uint", self._word(access, position), reusable=False)
            elements.append(self._unpack(storage, word, slot))
        return self.vector(storage.kind, lanes, elements)

    def store(self, access: Access, index: str, value: str) -> None:
        storage, lanes = access.view.storage, access.lanes
        if self._wide[access.view.binding]:
            convert = "floatBitsToUint" if storage is Storage.FLOAT32 else "uvec4"
            self.emit(f"{memory_name(access.view.binding)}[{index} >> 2] = {convert}({value});")
            return
        per_word, bits = WORD_BYTES // storage.itemsize, storage.itemsize * 8
        elements = [self.swizzle(value, lane, 1) if lanes > 1 else value for lane in range(lanes)]
        packed = [self._pack(storage, element) for element in elements]
        if access.covers_whole(WORD_BYTES):
            for lane in range(0, lanes, per_word):
                parts = [f"({packed[lane + slot]} << {slot * bits})" for slot in range(per_word)]
                word = self._word(access, self._locate(access, index, lane)[0])
                self.emit(f"{word} = {' | '.join(parts) if per_word > 1 else packed[lane]};")
            return
        # Shaders have no byte stores, and other threads own the rest of the word.
        for lane in range(lanes):
            position, slot = self._locate(access, index, lane)
            word, shift = self._word(access, position), f"({slot} * {bits})"
            self.emit(f"atomicAnd({word}, ~({(1 << bits) - 1}u << {shift}));")
            self.emit(f"atomicOr({word}, {packed[lane]} << {shift});")

    def _locate(self, access: Access, index: str, lane: int) -> tuple[str, str]:
        """The word that holds a lane, and which of the word's elements the lane is."""
        per_word = WORD_BYTES // access.view.storage.itemsize
        element = self.temporary("int", f"{index} + {lane}", reusable=False) if lane else index
        if per_word == 1:
            return element, "0"
        aligned = access.index.is_multiple_of(per_word)
        slot = str(lane % per_word) if aligned else f"({element} & {per_word - 1})"
        return f"({element} >> {per_word // 2})", slot

    def _word(self, access: Access, position: str) -> str:
        binding = access.view.binding
        if self._wide[binding]:
            return f"{memory_name(binding)}[{position} >> 2][{position} & 3]"
        return f"{memory_name(binding)}[{position}]"

    def _unpack(self, storage: Storage, word: str, slot: str) -> str:
        return {
            Storage.FLOAT32: f"uintBitsToFloat({word})",
            Storage.FLOAT16: f"unpackHalf2x16({word} >> ({slot} * 16)).x",
            Storage.INT32: f"int({word})",
            Storage.INT8: f"(int({word} << (24 - {slot} * 8)) >> 24)",
            Storage.UINT8: f"int(({word} >> ({slot} * 8)) & 255u)",
        }[storage]

    def _pack(self, storage: Storage, element: str) -> str:
        return {
            Storage.FLOAT32: f"floatBitsToUint({element})",
            Storage.FLOAT16: f"packHalf2x16(vec2({element}, 0.0))",
            Storage.INT32: f"uint({element})",
        }.get(storage, f"(uint({element}) & 255u)")
