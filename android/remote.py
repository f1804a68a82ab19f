"""Runs a bundle on one device, however that is reached."""

import json
import re
import secrets
import shlex
from abc import ABC, abstractmethod
from typing import NamedTuple

from android.bundle import Bundle
from delegate.cli.smoke import Row, Status

SHORT_SECONDS = 120  # for anything but the check itself
VERSION_TEST = "import sys; print(sys.version_info >= (3, 10) and sys.maxsize > 2**32)"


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


def check(remote: Remote, bundle: Bundle, python: str | None, seconds: float) -> list[Row]:
    """Runs the bundle on one device, and gives its rows.

    A device that fails as a whole gives one failed row.
    """
    try:
        command = _find_python(remote, python)
        path = f"{remote.scratch}/delegate-{secrets.token_hex(8)}.zip"
        remote.upload(bundle.content, path)
        # In one line, so that the file goes even if the connection does not come back.
        line = f"trap 'rm -f {path}' EXIT HUP TERM; {shlex.join(command)} {path}"
        return _rows(remote.execute(line, seconds), bundle)
    except RemoteError as error:
        return [Row("-", "the device", Status.FAILED, str(error))]


def _find_python(remote: Remote, named: str | None) -> list[str]:
    commands = remote.pythons(named)
    problem = f"it has no Python at {' or '.join(dict.fromkeys(each[-1] for each in commands))}"
    for command in commands:
        answer = remote.execute(shlex.join([*command, "-c", VERSION_TEST]), SHORT_SECONDS)
        words = answer.output.split()[-1:]  # a login script may print first
        if words == ["True"]:
            return command
        if words == ["False"]:
            problem = f"its {command[-1]} is not a 64-bit Python 3.10 or later"
        elif "not debuggable" in answer.errors:
            problem = f"adb may not enter the app that has {command[-1]} ({answer.last_words})"
    raise RemoteError(f"{problem}. {remote.python_cure}, or name one with --python")


def _rows(answer: Finished, bundle: Bundle) -> list[Row]:
    found = re.search(r"^\{$.*^\}$", answer.output, re.DOTALL | re.MULTILINE)
    try:
        report = json.loads(found[0] if found else "")
    except ValueError:
        raise RemoteError(f"the check did not finish: {answer.last_words}") from None
    if "error" in report:
        raise RemoteError(report["error"])
    return [
        Row(**{**row, "model": bundle.models.get(row["model"], row["model"])})
        for row in report["rows"]
    ]
