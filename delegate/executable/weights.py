"""Large constants, which are kept apart from any one plan and named by what they hold."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

Blob = bytes | memoryview

SMALLEST_SHARED = 1 << 16  # bytes: a file and a buffer for less would cost more than a copy


class Weights(NamedTuple):
    digest: str
    content: memoryview  # it starts on a page, and is padded as a buffer is


WeightStore = Callable[[Sequence[Blob]], Weights]  # takes the content in parts


def digest_of(parts: Sequence[Blob]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:40]
