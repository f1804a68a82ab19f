"""The smoke check through the device's own Python, which runs a bundle of the package."""

import json
import re
import secrets
import shlex

from android.bundle import Bundle
from android.remote import SHORT_SECONDS, Finished, Remote, RemoteError
from delegate.cli.smoke import Row

VERSION_TEST = "import sys; print(sys.version_info >= (3, 10) and sys.maxsize > 2**32)"


def check(remote: Remote, bundle: Bundle, python: str | None, seconds: float) -> list[Row]:
    """Runs the bundle on one device, and gives its rows."""
    command = _find_python(remote, python)
    path = f"{remote.scratch}/delegate-{secrets.token_hex(8)}.zip"
    remote.upload(bundle.content, path)
    # In one line, so that the file goes even if the connection does not come back.
    line = f"trap 'rm -f {path}' EXIT HUP TERM; {shlex.join(command)} {path}"
    return _rows(remote.execute(line, seconds), bundle)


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
