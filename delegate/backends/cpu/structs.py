"""Builds the runtime library's structs, and keeps alive the arrays that they point to."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import addressof
from typing import Any


def array_of(layout: Any, rows: Iterable[Sequence[int]]) -> Any:
    tuples = list(map(tuple, rows))
    return (layout * len(tuples))(*tuples)


def field_address(struct: ctypes.Structure, name: str) -> int:
    return addressof(struct) + getattr(type(struct), name).offset


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Struct:
    """A struct that has, for each of its arrays, a field such as `inputs` and its `input_count`."""

    def __init__(self, record: ctypes.Structure) -> None:
        self.record: Any = record
        self.address, self.arrays = addressof(record), dict[str, Any]()

    def set(self, name: str, layout: Any, rows: Iterable[Sequence[int]]) -> None:
        self.arrays[name] = array = array_of(layout, rows)
        setattr(self.record, name + ("es" if name.endswith("ch") else "s"), addressof(array))
        setattr(self.record, f"{name}_count", len(array))
