"""Keeps one copy of each set of weights on a device, however many programs read it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from delegate.executable.weights import Blob
from delegate.lowering.executable import Executable


@dataclass(eq=False)
class Upload:
    """Its buffer is freed when the last program drops it."""

    buffer: Any


class Uploads:
    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[str, Upload] = weakref.WeakValueDictionary()

    def of(
        self, executable: Executable, upload: Callable[[Blob], Any], free: Callable[[Any], object]
    ) -> dict[int, Upload]:
        """By the number of the buffer. `free` may be called on any thread."""
        found = {}
        for buffer, (digest, content) in executable.shared_weights.items():
            if (each := self._live.get(digest)) is None:
                each = self._live[digest] = Upload(upload(content))
                weakref.finalize(each, free, each.buffer).atexit = False
            found[buffer] = each
        return found
