"""Renders kernels as OpenCL C 1.2."""

from collections.abc import Sequence

from delegate.codegen.c_like import COMMON_SYNTAX, CLikeRenderer
from delegate.codegen.kernel import Access, Kernel, Storage
from delegate.codegen.values import Kind

ELEMENT_TYPES = {
    Storage.FLOAT32: "float",
    Storage.FLOAT16: "half",
    Storage.INT32: "int",
    Storage.INT8: "char",
    Storage.UINT8: "uchar",
}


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
    return source, [names[id(kernel)] for kernel in kernels]


def _suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


class _Renderer(CLikeRenderer):
    syntax = COMMON_SYNTAX | {
        "abs:float": "fabs({0})",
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
        "convert": "convert_{type}({0})",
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

    def load(self, access: Access, index: str) -> str:
        storage, lanes, address = access.view.storage, access.lanes, self._address(access, index)
        if storage is Storage.FLOAT16:
            return f"vload_half{_suffix(lanes)}(0, {address})"
        loaded = f"vload{lanes}(0, {address})" if lanes > 1 else f"*({address})"
        return f"convert_int{_suffix(lanes)}({loaded})" if storage.itemsize == 1 else loaded

    def store(self, access: Access, index: str, value: str) -> None:
        storage, lanes, address = access.view.storage, access.lanes, self._address(access, index)
        if storage.itemsize == 1:
            value = f"convert_{ELEMENT_TYPES[storage]}{_suffix(lanes)}({value})"
        if storage is Storage.FLOAT16:
            self.emit(f"vstore_half{_suffix(lanes)}_rte({value}, 0, {address});")
        elif lanes > 1:
            self.emit(f"vstore{lanes}({value}, 0, {address});")
        else:
            self.emit(f"*({address}) = {value};")

    def _address(self, access: Access, index: str) -> str:
        binding, element = access.view.binding, ELEMENT_TYPES[access.view.storage]
        qualifier = "" if binding.writable else "const "
        return f"(__global {qualifier}{element}*)memory{binding.slot} + {index}"
