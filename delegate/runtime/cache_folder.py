"""The folder of cached files: who may have written them, writing them whole, and its size."""

import logging
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from delegate.executable.weights import Blob
from delegate.process import interrupts

log = logging.getLogger(__name__)

SUFFIX = ".entry"
MAX_BYTES = 1 << 30
# Past that size, only files in recent use stay, within a share of the room on the disk.
RECENT_SECONDS, DISK_SHARE = 7 * 24 * 3600, 0.25


def _check_private(status: os.stat_result, what: str) -> None:
    if os.name != "posix":  # Windows keeps a user's folders private with access lists
        return
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"it holds machine code, and others can write the {what}")


class CacheFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._complaint_level = path, logging.WARNING

    def file(self, name: str) -> Path:
        return self.path / (name + SUFFIX)

    @contextmanager
    def opened(self, name: str) -> Iterator[BufferedReader]:
        """Raises OSError if the file is missing, or is not to be trusted."""
        _check_private(self.path.stat(), "folder")
        with self.file(name).open("rb") as file:
            _check_private(os.fstat(file.fileno()), "file")
            yield file
        self.mark_used(name)

    def mark_used(self, name: str) -> None:
        with interrupts.suppress(OSError):  # the folder may be read-only
            os.utime(self.file(name))

    def write(self, name: str, parts: Sequence[Blob]) -> bool:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            _check_private(self.path.stat(), "folder")
            # What a killed writer leaves has the suffix too, so it is evicted in its turn.
            descriptor, unfinished = tempfile.mkstemp(SUFFIX, "unfinished-", self.path)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines(parts)
                os.replace(unfinished, self.file(name))
            finally:
                Path(unfinished).unlink(missing_ok=True)
        except OSError as error:
            interrupts.reraise(error)
            level, self._complaint_level = self._complaint_level, logging.DEBUG  # once is enough
            log.log(level, "cannot write to the kernel cache in %s: %s", self.path, str(error))
            return False
        return True

    def evict(self, sparing: Collection[Path]) -> None:
        """Removes the files that were used longest ago."""
        files = []
        for path in self.path.glob("*" + SUFFIX):
            with interrupts.suppress(OSError):  # another process may be evicting too
                files.append((path.stat(), path))
        room = shutil.disk_usage(self.path).free + sum(status.st_size for status, _ in files)
        total, recent = 0, time.time() - RECENT_SECONDS
        for status, path in sorted(files, key=lambda each: -each[0].st_mtime):
            total += status.st_size
            stays = path in sparing or (status.st_mtime > recent and total <= DISK_SHARE * room)
            if total > MAX_BYTES and not stays:
                with interrupts.suppress(OSError):  # Windows cannot delete a file that is open
                    path.unlink()
