"""Compiled programs and tuning results on disk. Any trouble with it only costs time."""

import hashlib
import logging
import os
import re
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from delegate.options import Options
from delegate.process import interrupts
from delegate.process.forking import cached_property

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]  # the code generator is outside this folder
MAX_BYTES = 1 << 30
DIGEST_BYTES = hashlib.sha256().digest_size
SUFFIX = ".entry"
LABEL_LENGTH = 40


@cache
def _own_code() -> bytes:
    """A digest of the package's source, which also changes where a version number would not."""
    paths = sorted(PACKAGE.rglob("*.py*"))
    sources = (path.read_bytes() for path in paths if path.parent.name != "__pycache__")
    return hashlib.sha256(b"".join(sources)).digest()


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # Windows keeps a user's folders private with access lists
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class Cache:
    """An entry is a SHA-256 digest of its key and content, followed by the content."""

    def __init__(self, options: Options) -> None:
        self._enabled = options.cache_allowed and not os.environ.get("DELEGATE_NO_CACHE")
        chosen = options.serialization_dir or os.environ.get("DELEGATE_CACHE_DIR")
        self._chosen = os.path.abspath(os.path.expanduser(chosen)) if chosen else None
        self._label = re.sub(r"[^A-Za-z0-9_]", "_", options.model_token or "")[:LABEL_LENGTH]
        self._complaint_level = logging.WARNING

    @cached_property
    def folder(self) -> Path:
        platformdirs = interrupts.import_late("platformdirs")  # needless until there is a compiler
        return Path(self._chosen or platformdirs.user_cache_dir("delegate"), "kernels")

    def read(self, key: str) -> memoryview | None:
        if not self._enabled:
            return None
        path, digest = self._locate(key)
        try:
            self._check_folder()
            with path.open("rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    raise PermissionError("others can write it")
                entry = memoryview(file.read())
        except OSError as error:
            interrupts.reraise(error)
            log.debug("not reading %s: %s", path, error)
            return None
        digest.update(entry[DIGEST_BYTES:])
        if digest.digest() != entry[:DIGEST_BYTES]:
            log.warning("the cache entry %s is damaged, and will be rebuilt", path)
            return None
        with interrupts.suppress(OSError):  # the folder may be read-only
            path.touch()
        return entry[DIGEST_BYTES:]

    def write(self, key: str, parts: Sequence[bytes | memoryview]) -> None:
        if not self._enabled or sum(map(len, parts)) > MAX_BYTES:
            return
        path, digest = self._locate(key)
        for part in parts:
            digest.update(part)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_folder()
            # What a killed writer leaves has the suffix too, so it is evicted in its turn.
            descriptor, unfinished = tempfile.mkstemp(SUFFIX, "unfinished-", self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([digest.digest(), *parts])
                os.replace(unfinished, path)
            finally:
                Path(unfinished).unlink(missing_ok=True)
            self._evict()
        except OSError as error:
            interrupts.reraise(error)
            level, self._complaint_level = self._complaint_level, logging.DEBUG  # once is enough
            log.log(level, "cannot write to the kernel cache in %s: %s", self.folder, error)

    def _locate(self, key: str) -> tuple[Path, "hashlib._Hash"]:
        digest = hashlib.sha256(_own_code() + key.encode())
        name = "-".join(filter(None, (self._label, digest.hexdigest()[:40])))
        return self.folder / (name + SUFFIX), digest

    def _check_folder(self) -> None:
        if not _is_private(self.folder.stat()):
            raise PermissionError("it holds machine code, and others can write the folder")

    def _evict(self) -> None:
        """Removes the entries that were used longest ago."""
        entries = []
        for path in self.folder.glob("*" + SUFFIX):
            with suppress(FileNotFoundError):  # another process is evicting too
                entries.append((path.stat(), path))
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > MAX_BYTES:
                path.unlink(missing_ok=True)
