"""Holds packed weights once in this process, and in the cache for the processes after it.

A file has the weights and then a checksum. It is read and never mapped, as whatever is done to a
mapped file reaches the models that are running on it.
"""

import logging
import os
import zlib
from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from delegate.executable import ALIGNMENT
from delegate.executable.weights import Blob, Weights, digest_of
from delegate.graph import Array
from delegate.process import interrupts
from delegate.process.memory import aligned_bytes
from delegate.runtime.cache_folder import CacheFolder

log = logging.getLogger(__name__)

CHECKSUM_BYTES = 4

_live: WeakValueDictionary[str, Array] = WeakValueDictionary()  # by digest


def names_in_use() -> list[str]:
    """The names, in the cache, of the weights that this process holds."""
    return list(map(_name, _live.copy()))


class WeightFiles:
    def __init__(self, folder: CacheFolder | None) -> None:
        self._folder = folder

    def keep(self, parts: Sequence[Blob]) -> Weights:
        parts = [*parts, bytes(-sum(map(len, parts)) % ALIGNMENT)]
        digest = digest_of(parts)
        if (content := self.find(digest)) is None:
            content = _shared(digest, _joined(parts))
            if self._folder:
                self._folder.write(_name(digest), [content, _checksum(digest, content)])
        return Weights(digest, content)

    def find(self, digest: str) -> memoryview | None:
        """The weights with that digest. None unless their file is there, and whole."""
        if not self._folder:
            return None
        path = self._folder.file(_name(digest))
        try:
            with self._folder.opened(_name(digest)) as file:
                if (known := _live.get(digest)) is not None:
                    return known.data
                content = aligned_bytes(max(os.fstat(file.fileno()).st_size - CHECKSUM_BYTES, 0))
                file.readinto(content.data)
                if _checksum(digest, content.data) == file.read():
                    return _shared(digest, content)
            log.warning("the cache entry %s is damaged, and will be rebuilt", path)
        except OSError as error:
            interrupts.reraise(error)
            log.debug("not reading %s: %s", path, str(error))
        return None


def _name(digest: str) -> str:
    return f"weights-{digest}"


def _checksum(digest: str, content: Blob) -> bytes:
    """A CRC, which finds damage several times as fast as the digest would."""
    return zlib.crc32(content, zlib.crc32(digest.encode())).to_bytes(CHECKSUM_BYTES, "little")


def _joined(parts: Sequence[Blob]) -> Array:
    content = aligned_bytes(sum(map(len, parts)))
    return np.concatenate([np.frombuffer(part, np.uint8) for part in parts], out=content)


def _shared(digest: str, content: Array) -> memoryview:
    """The process's one copy of the content."""
    content.flags.writeable = False
    return _live.setdefault(digest, content).data
