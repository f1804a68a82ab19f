"""Reads a FlatBuffer that may be damaged. Fields go by their slots, in the schema's order."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from delegate.process import interrupts

DAMAGE = (IndexError, TypeError, ValueError, struct.error)  # what reading past the end raises


class Table:
    def __init__(self, content: bytes, position: int | None = None) -> None:
        """Opens the root table, or the one at a given position."""
        root = int.from_bytes(content[:4], "little")
        self._content = content
        table = interrupts.import_late("flatbuffers.table")  # most programs never need it
        self._table = table.Table(content, root if position is None else position)

    def scalar(self, slot: int, dtype: str) -> Any:
        """Reads a scalar field, which is zero if it is absent."""
        at = self._field(slot)
        return np.frombuffer(self._content, dtype, 1, self._table.Pos + at).item() if at else 0

    def vector(self, slot: int, dtype: str) -> np.ndarray[Any, Any]:
        if not (at := self._field(slot)):
            return np.empty(0, dtype)
        return np.frombuffer(
            self._content, dtype, self._table.VectorLen(at), self._table.Vector(at)
        )

    def string(self, slot: int) -> str:
        return self.vector(slot, "u1").tobytes().decode()

    def table(self, slot: int) -> Table | None:
        at = self._field(slot)
        return Table(self._content, self._table.Indirect(self._table.Pos + at)) if at else None

    def tables(self, slot: int) -> list[Table]:
        offsets = self.vector(slot, "<u4").tolist()
        start = self._table.Vector(self._field(slot)) if offsets else 0
        return [Table(self._content, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def position(self, slot: int) -> int:
        """The offset in the content of a field that is present."""
        return self._table.Pos + self._field(slot)

    def _field(self, slot: int) -> int:
        return self._table.Offset(4 + 2 * slot)
