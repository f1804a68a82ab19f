"""A digest that tells one model from another, as library/digest.c computes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from delegate.executable.weights import Blob

GOLDEN, ODD, MASK = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 2**64 - 1
CHUNK_BYTES = 1 << 18  # stays in the cache
FEW_BYTES = 64  # NumPy takes longer to start than Python does for these


def _mix(word: Any, odd: Any = ODD, shift: Any = 32, mask: Any = MASK) -> Any:
    for _ in range(2):
        word = (word ^ word >> shift) * odd & mask
    return word ^ word >> shift


def _sum_of_words(content: memoryview, before: int) -> int:
    """The sum of some words, each mixed with its position. So many words come before them."""
    words = np.frombuffer(bytes(content) + bytes(-len(content) % 8), "<u8")
    if len(content) <= FEW_BYTES:
        return sum(_mix(x + at * GOLDEN & MASK) for at, x in enumerate(words.tolist(), before + 1))
    positions = np.arange(before + 1, before + 1 + len(words), dtype=np.uint64)
    return int(_mix(words + positions * np.uint64(GOLDEN), *map(np.uint64, (ODD, 32, MASK))).sum())


def random_words(seed: int, count: int) -> NDArray[np.uint64]:
    """What a digest that stands at `seed` becomes with each number below `count`."""
    words = np.arange(count, dtype=np.uint64) + np.uint64(seed + GOLDEN & MASK)
    return _mix(words, *map(np.uint64, (ODD, 32, MASK)))


class Digest:
    def __init__(self) -> None:
        self._value = 0

    @property
    def value(self) -> int:
        """The digest, as a signed word."""
        return self._value - (self._value >> 63 << 64)

    def add_number(self, number: int) -> None:
        self._value = _mix(self._value + number + GOLDEN & MASK)

    def add_bytes(self, content: Blob) -> None:
        view = memoryview(content)
        starts = range(0, len(view), CHUNK_BYTES)
        self.add_number(len(view))
        self.add_number(sum(_sum_of_words(view[at : at + CHUNK_BYTES], at // 8) for at in starts))


def digest_of_file(content: bytes) -> int:
    digest = Digest()
    digest.add_bytes(content)
    return digest.value
