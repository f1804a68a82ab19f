"""Renders kernels as OpenCL C 1.2."""

from collections.abc import Sequence

from delegate.codegen.c_like import COMMON_SYNTAX, CLikeRenderer
from delegate.codegen.kernel import Access, Kernel, Storage
from delegate.codegen.values import Kind, Value

ELEMENT_TYPES = {
    Storage.FLOAT32: "float",
    Storage.FLOAT16: "half",
    Storage.INT32: "int",
    Storage.INT8: "char",
    Storage.UINT8: "uchar",
}


# PoCL leaves built-in functions as calls, and a call spills every vector register. So where
# clang compiles for a processor, the common ones are spelled as language constructs.
PRELUDE = """\
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define UNALIGNED(type) struct __attribute__((packed, may_alias)) { type value; }
#define LOAD(type, lanes, address) ((__global const UNALIGNED(type##lanes)*)(address))->value
#define STORE(type, lanes, x, address) ((__global UNALIGNED(type##lanes)*)(address))->value = x
#define CONVERT(type, x) __builtin_convertvector(x, type)
#else
#define LOAD(type, lanes, address) vload##lanes(0, address)
#define STORE(type, lanes, x, address) vstore##lanes(x, 0, address)
#define CONVERT(type, x) convert_##type(x)
#endif
"""


def render_program(kernels: Sequence[Kernel]) -> tuple[str, list[str]]:
    """One program for all the kernels, and the function that runs each. Equal ones share one.

    A function takes a buffer and a byte offset for each binding, then the integer arguments.
    """
    functions: dict[str, str] = {}
    names: dict[int, str] = {}
    for kernel in kernels:
        if id(kernel) not in names:
            text = _Renderer(kernel).function()
            names[id(kernel)] = functions.setdefault(text, f"kernel{len(functions)}")
    source = "\n".join(text.replace("KERNEL_NAME", name) for text, name in functions.items())
    return PRELUDE + source, [names[id(kernel)] for kernel in kernels]


def _suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


def _converted(element: str, lanes: int, value: str) -> str:
    return f"CONVERT({element}{lanes}, {value})" if lanes > 1 else f"({element}){value}"


class _Renderer(CLikeRenderer):
    syntax = COMMON_SYNTAX | {
        "abs:float": "as_{type}(as_{integer_type}({0}) & 0x7fffffff)",
        "abs:int": "{0} < 0 ? -{0} : {0}",
        # One instruction on a processor, where fmax takes several.
        "maximum": "{0} < {1} ? {1} : {0}",
        "minimum": "{1} < {0} ? {1} : {0}",
        "round_even": "rint({0})",
        "rsqrt": "rsqrt({0})",
        "tanh": "tanh({0})",
        "erf": "erf({0})",
        "power": "pow({0}, {1})",
        "fmod": "fmod({0}, {1})",
        "bits_as_float": "as_{type}({0})",
        "atan2": "atan2({0}, {1})",
        "float_bits": "as_{type}({0})",
        "divide_integers": "{0} / {1}",
        "quotient": "(int)((uint){0} / {1}u)",
        "remainder": "(int)((uint){0} % {1}u)",
    }

    def function(self) -> str:
        parameters, lines = [], []
        for binding in self.kernel.bindings:
            slot = binding.slot
            pointer = "__global uchar*" if binding.writable else "__global const uchar*"
            parameters += [f"{pointer} buffer{slot}", f"uint offset{slot}"]
            lines.append(f"  {pointer} restrict memory{slot} = buffer{slot} + offset{slot};")
        parameters += [f"int argument{position}" for position in range(self.kernel.arguments)]
        return "\n".join(
            [
                f"__kernel __attribute__((reqd_work_group_size({self.kernel.group_size}, 1, 1)))",
                f"void KERNEL_NAME({', '.join(parameters)}) {{",
                *lines,
                "  int thread = get_global_id(0);",
                self.body(),
                "}\n",
            ]
        )

    def type_name(self, kind: Kind, lanes: int) -> str:
        return ("float" if kind is Kind.FLOAT else "int") + _suffix(lanes)

    def vector(self, kind: Kind, lanes: int, elements: list[str]) -> str:
        # True is 1 in a scalar and -1 in a vector.
        sign = "-" if kind is Kind.BOOL else ""
        return f"{sign}({self.type_name(kind, lanes)})({', '.join(elements)})"

    def swizzle(self, vector: str, start: int, lanes: int) -> str:
        return vector + ".s" + "".join(f"{lane:x}" for lane in range(start, start + lanes))

    def float_from_bits(self, bits: int) -> str:
        return f"as_float({bits:#x}u)"

    def operation(self, value: Value, operands: list[str]) -> str:
        if value.op == "convert":
            return _converted(value.kind.value, value.lanes, operands[0])
        return super().operation(value, operands)

    def load(self, access: Access, index: str) -> str:
        storage, lanes, address = access.view.storage, access.lanes, self._address(access, index)
        element = ELEMENT_TYPES[storage]
        if storage is Storage.FLOAT16:
            return f"vload_half{_suffix(lanes)}(0, {address})"
        if access.index.is_multiple_of(lanes):
            loaded = f"*(__global const {element}{_suffix(lanes)}*)({address})"
        else:
            loaded = f"LOAD({element}, {lanes}, {address})"
        return _converted("int", lanes, loaded) if storage.itemsize == 1 else loaded

    def store(self, access: Access, index: str, value: str) -> None:
        storage, lanes, address = access.view.storage, access.lanes, self._address(access, index)
        element = ELEMENT_TYPES[storage]
        if storage.itemsize == 1:
            value = _converted(element, lanes, value)
        if storage is Storage.FLOAT16:
            self.emit(f"vstore_half{_suffix(lanes)}_rte({value}, 0, {address});")
        elif access.index.is_multiple_of(lanes):
            self.emit(f"*(__global {element}{_suffix(lanes)}*)({address}) = {value};")
        else:
            self.emit(f"STORE({element}, {lanes}, {value}, {address});")

    def _address(self, access: Access, index: str) -> str:
        binding, element = access.view.binding, ELEMENT_TYPES[access.view.storage]
        qualifier = "" if binding.writable else "const "
        return f"(__global {qualifier}{element}*)memory{binding.slot} + {index}"
