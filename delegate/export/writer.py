"""Lays out the blobs and tables that a manifest is made of."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from delegate.executable.format import NONE, WORD_BYTES


class Span(NamedTuple):
    offset: int
    nbytes: int


Cell = int | Span | None


class Writer:
    """Lays out blobs and tables, each of them once however often it is added."""

    def __init__(self, root_words: int) -> None:
        self.content = bytearray(root_words * WORD_BYTES)
        self._spans: dict[bytes, Span] = {}

    def blob(self, content: bytes) -> Span:
        if content not in self._spans:
            self._spans[content] = Span(len(self.content), len(content))
            self.content += content + bytes(-len(content) % WORD_BYTES)
        return self._spans[content]

    def text(self, text: str | bytes) -> Span:
        return self.blob(
            (text if isinstance(text, bytes) else text.encode(errors="replace")) + b"\0"
        )

    def ints(self, numbers: Iterable[int]) -> Span:
        return self.blob(np.fromiter(numbers, "<i4").tobytes())

    def table(self, rows: Iterable[Iterable[Cell]]) -> Span:
        return self.blob(b"".join(map(as_words, rows)))

    def words(self, numbers: Iterable[int]) -> Span:
        return self.table([numbers])


def as_words(cells: Iterable[Cell]) -> bytes:
    words = [y for x in cells for y in (x if isinstance(x, Span) else [NONE if x is None else x])]
    return struct.pack(f"<{len(words)}q", *words)
