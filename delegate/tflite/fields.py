"""Reads and writes an op's parameters, as a C struct and as a file's fields."""

import ctypes
import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from delegate.errors import require
from delegate.graph import Node, params
from delegate.graph.codes import FILE_TYPES, RUNTIME_TYPES, name_of
from delegate.graph.tensor import changed
from delegate.process.forking import cached_property
from delegate.tflite import flexbuffer

MAX_LIST = 8

Fields = Mapping[str, Any]  # as a file has them, with each enum by its name


class _IntList(ctypes.Structure):
    _fields_ = (("items", ctypes.c_int32 * MAX_LIST), ("count", ctypes.c_int))


class _LongList(ctypes.Structure):
    _fields_ = (("items", ctypes.c_int64 * MAX_LIST), ("count", ctypes.c_int))


class SecondUnion(int):
    """A tag in BuiltinOptions2, which holds the tables that the first union had no room for."""


@dataclass(frozen=True)
class FieldType:
    c_type: Any
    file_type: str
    c_names: tuple[str, ...] = ()  # for an enum, the names in the order of their codes
    file_names: tuple[str, ...] = ()
    enum: type[Enum] | None = None

    def decode(self, raw: Any) -> Any:
        if isinstance(raw, _IntList | _LongList):
            return tuple(raw.items[: max(raw.count, 0)])
        if self.file_type == "string":
            return (raw or b"").decode(errors="surrogateescape")
        return name_of(raw, self.c_names) if self.c_names else raw


def _enum(enum: type[Enum], c_starts_unknown: bool = False) -> FieldType:
    names = tuple(enum.__members__)
    return FieldType(ctypes.c_int, "int8", ("UNKNOWN",) * c_starts_unknown + names, names, enum)


def by_axis(name: str, fields: Collection[str]) -> list[str]:
    """The fields, such as `stride_h` and `stride_w`, that give a parameter for each axis."""
    return [each for each in (f"{name}_d", f"{name}_h", f"{name}_w") if each in fields]


INT = FieldType(ctypes.c_int, "int32")
SMALL_INT = FieldType(ctypes.c_int, "int8")
FLOAT = FieldType(ctypes.c_float, "float32")
BOOL = FieldType(ctypes.c_bool, "bool")
INTS = FieldType(_IntList, "int32")
LONG = FieldType(ctypes.c_int64, "int64")
LONGS = FieldType(_LongList, "int64")
STRING = FieldType(ctypes.c_char_p, "string")
BYTES = FieldType(ctypes.c_void_p, "uint8")  # only its address is read
TYPE = FieldType(ctypes.c_int, "int8", tuple(RUNTIME_TYPES), tuple(FILE_TYPES))
PADDING = _enum(params.Padding, c_starts_unknown=True)
MIRROR_MODE = _enum(params.MirrorMode, c_starts_unknown=True)
ACTIVATION = _enum(params.Activation)


class StructLayout:
    """Fields in the C struct's order. Later fields that we do not use may be left off.

    `tag` is the table's code in the BuiltinOptions union. `slots` gives each field's place in
    that table, where the two orders differ. `family` is what a node holds them as.
    """

    def __init__(
        self,
        tag: int,
        family: type[params.Params] = params.Params,
        slots: tuple[int, ...] = (),
        /,
        **fields: FieldType,
    ) -> None:
        self.tag, self.family, self.fields = tag, family, fields
        self.slots = dict(zip(fields, slots or range(len(fields)), strict=True))

    @cached_property
    def struct(self) -> type[ctypes.Structure]:
        members = [(name, kind.c_type) for name, kind in self.fields.items()]
        return type("Params", (ctypes.Structure,), {"_fields_": members})

    def read(self, address: int) -> Fields:
        raw = self.struct.from_address(address)
        return {name: kind.decode(getattr(raw, name)) for name, kind in self.fields.items()}

    def decode(self, options: bytes) -> Fields:
        """From a custom op's options. Raises ModelError if they cannot be read."""
        size, needed = len(options), ctypes.sizeof(self.struct)
        require(size >= needed, f"its options have {size} bytes, and need {needed}")
        raw = self.struct.from_buffer_copy(options)
        return self.read(ctypes.addressof(raw))

    def encode(self, fields: Fields) -> bytes:
        """The inverse of `decode`."""
        values = {
            name: kind.c_names.index(fields[name]) if kind.c_names else fields[name]
            for name, kind in self.fields.items()
        }
        return bytes(self.struct(**values)) + bytes(16)  # the structs end in fields we never read

    def apply(self, fields: Fields, node: Node) -> Node:
        """The node with those parameters. Raises ModelError if an enum has no such member."""
        typed = dict(fields)
        for name, kind in self.fields.items():
            if kind.enum:
                choices = " or ".join(kind.file_names)
                require(fields[name] in kind.file_names, f"its {name} must be {choices}")
                typed[name] = kind.enum[fields[name]]
        arguments = {}
        for name in (field.name for field in dataclasses.fields(self.family)):
            if axes := by_axis(name, typed):
                arguments[name] = tuple(typed[axis] for axis in axes)
            elif name in typed:
                arguments[name] = typed[name]
        activation = typed.get("activation", params.Activation.NONE)
        return changed(node, params=self.family(**arguments), activation=activation)

    def fields_of(self, node: Node) -> Fields:
        """The inverse of `apply`."""
        found = {"activation": node.activation, **vars(node.params)}
        for name, value in vars(node.params).items():
            if axes := by_axis(name, self.fields):
                found.update(zip(axes, value, strict=True))
        return {
            x: found[x].name if kind.enum else found.get(x, 0) for x, kind in self.fields.items()
        }


class MapLayout(StructLayout):
    """A custom op's options as a FlexBuffers map. A field that it lacks is zero, or its default."""

    def __init__(
        self, family: type[params.Params], defaults: Fields, /, **fields: FieldType
    ) -> None:
        super().__init__(0, family, **fields)
        self._defaults = defaults

    def decode(self, options: bytes) -> Fields:
        return self._typed({**self._defaults, **flexbuffer.read_numbers(options, self.fields)})

    def encode(self, fields: Fields) -> bytes:
        return flexbuffer.write_numbers(self._typed(fields))

    def _typed(self, found: Fields) -> Fields:
        """Converts each number as C does."""
        typed = {}
        for name, kind in self.fields.items():
            number = found.get(name, 0)
            require(kind is FLOAT or math.isfinite(number), f"its {name} is {number}")
            typed[name] = kind.c_type(number if kind is FLOAT else int(number)).value
        return typed
