"""Native code that serves the whole process, and not one program.

Every program carries it compiled, so a process that finds its programs cached compiles nothing.
"""

from collections.abc import Callable
from typing import Any

from delegate.process import interrupts
from delegate.process.forking import cached_property
from delegate.process.memory import immortal

RESIDENTS: dict[str, "Resident"] = {}


def _host() -> Any:
    return interrupts.import_late("delegate.backends.cpu.processor").Processor.host()


class Resident:
    def __init__(self, name: str, source: Callable[[str], str]) -> None:
        """`source` gives its LLVM IR for an architecture."""
        self._source, self._object_file = source, b""
        RESIDENTS[name] = self

    def offer(self, object_file: bytes) -> None:
        self._object_file = self._object_file or object_file

    @property
    def object_file(self) -> bytes:
        if not self._object_file:
            host = _host()
            self._object_file = host.compile(self._source(host.architecture))
        return self._object_file

    @cached_property
    def _code(self) -> Any:
        return immortal(_host().load(self.object_file))

    def address_of(self, function: str) -> int:
        return int(self._code.address_of(function))
