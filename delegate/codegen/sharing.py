"""Recognises equal kernels, so that a deep graph keeps and renders only one of each."""

import hashlib
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

from delegate.codegen.index import Index
from delegate.codegen.kernel import Barrier, Kernel
from delegate.codegen.values import Value


def digest_of(kernel: Kernel) -> bytes:
    """Covers every field of all that the kernel reaches, and which parts are shared."""
    parts: list[Any] = [kernel]
    numbers = {id(kernel): 0}

    def refer(part: Any) -> int:
        number = numbers.setdefault(id(part), len(parts))
        if number == len(parts):
            parts.append(part)
        return number

    def spell(field: Any) -> Any:
        if field is None or isinstance(field, str | int | float):
            return field
        if isinstance(field, Enum):
            return field.name
        if isinstance(field, list | tuple):
            return tuple(map(spell, field))
        is_part = isinstance(field, Value | Index | Barrier) or is_dataclass(field)
        return [refer(field)] if is_part else field

    lines: list[Any] = []
    for part in parts:  # the list grows meanwhile, so a long expression needs no recursion
        if isinstance(part, Value):
            own = (spell(getattr(part, name)) for name in part.__slots__)  # its subclass's fields
            common = type(part).__name__, part.type.dtype, part.lanes
            lines.append((*common, *own, *map(refer, part.args)))
        elif isinstance(part, Index):
            lines.append((part.offset, part.low, part.high, spell(part.terms)))
        else:
            lines.append((type(part).__name__, *map(spell, vars(part).values())))
    return hashlib.sha256(repr(lines).encode()).digest()
