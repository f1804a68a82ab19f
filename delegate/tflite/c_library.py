"""Calls TFLite's C API, in a library that a program has loaded through ctypes."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p
from typing import Any, NamedTuple

from delegate.tflite import capi

# The type of each function's result, by the end of its name. The rest give a status or a count.
RESULTS = {"Create": c_void_p, "Runner": c_void_p, "putTensor": c_void_p, "Name": c_char_p}


class CLibrary:
    """A library's functions, as attributes that lack the `TfLite` at the start of their names.

    They are apart from the program's own objects for them, and take integers and pointers alike.
    """

    def __init__(self, library: Any) -> None:
        self.loaded = library

    def __getattr__(self, name: str) -> Callable[..., Any]:
        found = ctypes.cast(self.loaded[f"TfLite{name}"], c_void_p).value or 0
        ends = (
            kind for end, kind in RESULTS.items() if name.endswith(end) and "Resize" not in name
        )
        result = next(ends, c_int)

        def call(*arguments: int | bytes | None) -> Any:
            return CFUNCTYPE(result, *[c_void_p] * len(arguments))(found)(*arguments)

        setattr(self, name, call)
        return call


class Runner(NamedTuple):
    """An interpreter, or one of its signature runners."""

    library: CLibrary
    kind: str  # "Interpreter" or "SignatureRunner"
    address: int

    def call(self, name: str, *arguments: int | bytes | None) -> Any:
        return getattr(self.library, self.kind + name)(self.address, *arguments)

    def require(self, name: str, *arguments: int | bytes | None) -> None:
        if self.call(name, *arguments) != capi.OK:
            raise RuntimeError(f"TfLite{self.kind}{name} failed")

    def tensors(self, side: str) -> dict[int | bytes, int]:
        """The address of each tensor on the "Input" or the "Output" side, by its number or name."""
        return {key: self.call(f"Get{side}Tensor", key) for key in self._keys(side)}

    def take_shapes(self, original: "Runner") -> None:
        for key, address in original.tensors("Input").items():
            dims = capi.Tensor.from_address(address).dims
            rank = len(capi.read_array(dims))
            self.require("ResizeInputTensor", key, dims + ctypes.sizeof(c_int), rank)
        self.require("AllocateTensors")

    def take_inputs(self, original: "Runner") -> None:
        """Copies the inputs of another, which has allocated them for the same shapes."""
        own = self.tensors("Input")
        for key, address in original.tensors("Input").items():
            if (given := capi.Tensor.from_address(address)).data:
                self.library.TensorCopyFromBuffer(own[key], given.data, given.bytes)

    def _keys(self, side: str) -> Iterator[int | bytes]:
        if self.kind == "Interpreter":
            return iter(range(self.call(f"Get{side}TensorCount")))
        return (self.call(f"Get{side}Name", at) for at in range(self.call(f"Get{side}Count")))
