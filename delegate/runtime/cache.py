"""Compiled programs and measured results on disk. Any trouble with it only costs time."""

import hashlib
import json
import logging
import math
import os
import re
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from delegate.executable.weights import Blob
from delegate.options import Options
from delegate.process import interrupts
from delegate.process.forking import cached_property
from delegate.runtime.cache_folder import CacheFolder
from delegate.runtime.weight_store import WeightFiles, names_in_use

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]  # the code generator is outside this folder
DIGEST_BYTES = hashlib.sha256().digest_size
LABEL_LENGTH = 40
RETRY_SECONDS = 600  # for which a driver's failure is remembered, as it may pass

# By folder and key, each with the time at which it expires. They serve where the disk does not.
_facts: dict[tuple[str | None, str], tuple[float, Any]] = {}


@cache
def _own_code() -> bytes:
    """A digest of the package's source, which also changes where a version number would not."""
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(PACKAGE):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(name for name in names if ".py" in name):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.digest()


class Cache:
    """A store of entries by key.

    An entry is a SHA-256 digest of its key and content, followed by the content.
    """

    def __init__(self, options: Options) -> None:
        self.is_enabled = options.cache_allowed and not os.environ.get("DELEGATE_NO_CACHE")
        chosen = options.serialization_dir or os.environ.get("DELEGATE_CACHE_DIR")
        self._chosen = os.path.abspath(os.path.expanduser(chosen)) if chosen else None
        self._label = re.sub(r"[^A-Za-z0-9_]", "_", options.model_token or "")[:LABEL_LENGTH]

    @cached_property
    def folder(self) -> Path:
        platformdirs = interrupts.import_late("platformdirs")  # needless until there is a compiler
        return Path(self._chosen or platformdirs.user_cache_dir("delegate"), "kernels")

    @cached_property
    def weights(self) -> WeightFiles:
        return WeightFiles(self._files if self.is_enabled else None)

    @cached_property
    def _files(self) -> CacheFolder:
        return CacheFolder(self.folder)

    def read(self, key: str) -> memoryview | None:
        if not self.is_enabled:
            return None
        name, digest = self._locate(key)
        try:
            with self._files.opened(name) as file:
                entry = memoryview(file.read())
        except OSError as error:
            interrupts.reraise(error)
            log.debug("not reading %s: %s", self._files.file(name), str(error))
            return None
        digest.update(entry[DIGEST_BYTES:])
        if digest.digest() != entry[:DIGEST_BYTES]:
            log.warning(
                "the cache entry %s is damaged, and will be rebuilt", self._files.file(name)
            )
            return None
        return entry[DIGEST_BYTES:]

    def write(self, key: str, parts: Sequence[Blob]) -> None:
        if not self.is_enabled:
            return
        name, digest = self._locate(key)
        for part in parts:
            digest.update(part)
        if self._files.write(name, [digest.digest(), *parts]):
            with interrupts.suppress(OSError):
                self._files.evict(sparing={*map(self._files.file, [name, *names_in_use()])})

    def recall(self, key: str) -> Any:
        """What this process or an earlier one gave to `remember`, or None if it has expired."""
        now, place = time.time(), (self._chosen, key)
        if _facts.get(place, (0, None))[0] < now and (content := self.read(key)):
            _facts[place] = tuple(json.loads(bytes(content)))
        expiry, fact = _facts.get(place, (0, None))
        return fact if expiry >= now else None

    def remember(self, key: str, fact: Any, seconds: float = math.inf) -> None:
        """Keeps a small result that JSON can hold."""
        entry = _facts[self._chosen, key] = time.time() + seconds, fact
        self.write(key, [json.dumps(entry).encode()])

    def _locate(self, key: str) -> tuple[str, "hashlib._Hash"]:
        digest = hashlib.sha256(_own_code() + key.encode())
        return "-".join(filter(None, (self._label, digest.hexdigest()[:40]))), digest
