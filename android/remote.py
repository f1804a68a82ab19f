"""A device that runs commands and takes files, however it is reached."""

from abc import ABC, abstractmethod
from typing import NamedTuple

SHORT_SECONDS = 120  # for anything but the check itself


class RemoteError(Exception):
    """An error that kept a device from giving any results."""


class Finished(NamedTuple):
    status: int
    output: str
    errors: str

    @property
    def last_words(self) -> str:
        lines = (self.errors.strip() or self.output.strip()).splitlines()
        return lines[-1] if lines else f"exit code {self.status}"


class Remote(ABC):
    name: str
    scratch: str  # a folder that can be written
    python_cure: str

    @abstractmethod
    def execute(self, command: str, seconds: float) -> Finished:
        """Runs a line of POSIX shell."""

    @abstractmethod
    def upload(self, content: bytes, path: str) -> None: ...

    @abstractmethod
    def pythons(self, named: str | None) -> list[list[str]]:
        """The commands that may start Python, in the order to try."""
