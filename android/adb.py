"""Finds and reaches the devices behind the adb server."""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from subprocess import SubprocessError

import adbutils

from android.remote import SHORT_SECONDS, Finished, Remote, RemoteError
from delegate.errors import BackendUnavailableError, InputError

TERMUX_PYTHON = "/data/data/com.termux/files/usr/bin/python3"
READY = "device"
# By the first word of the state that adb lists.
STATES = {
    None: "adb does not list it; check its cable, or run adb connect",
    "unauthorized": 'it is unauthorised; unlock it, and accept "Allow USB debugging"',
    "offline": "it is offline; plug it in again, or run adb reconnect offline",
    "no": "this user may not open its USB port; add a udev rule, or join the plugdev group",
}
# adbutils raises most of these when a connection ends in the middle of a reply.
ADB_ERRORS = (
    *(adbutils.AdbError, AssertionError, EOFError, OSError, RuntimeError),
    *(SubprocessError, struct.error),
)


def find_devices(serials: Sequence[str], every: bool) -> list[Remote]:
    client = adbutils.AdbClient(socket_timeout=SHORT_SECONDS)
    try:
        listed = [entry.serial for entry in client.list()]
    except ADB_ERRORS as error:
        raise BackendUnavailableError(f"the adb server does not answer: {error}") from None
    chosen = [*serials, *listed] if every or not serials else serials
    if not chosen:
        raise BackendUnavailableError("adb lists no device; plug one in, with USB debugging on")
    if len(listed) > 1 and not (serials or every):
        raise InputError(f"adb lists {', '.join(listed)}; choose with --serial, or pass --all")
    return [AdbRemote(client, serial) for serial in dict.fromkeys(chosen)]


class AdbRemote(Remote):
    scratch = "/data/local/tmp"
    python_cure = "Install Termux's GitHub build and run android/termux-setup.sh in it"

    def __init__(self, client: adbutils.AdbClient, serial: str) -> None:
        self.name, self._client, self._device = serial, client, client.device(serial)
        self._has_answered = False

    def pythons(self, named: str | None) -> list[list[str]]:
        commands = []
        for python in [named] if named else [TERMUX_PYTHON, "python3"]:
            commands.append([python])
            # Only the app itself, or root, may run what is in an app's folder.
            if app := re.match(r"/data/data/([\w.]+)/", python):
                commands.append(["run-as", app[1], python])
        return commands

    def execute(self, command: str, seconds: float) -> Finished:
        with self._explained(seconds):
            done = self._device.shell2(command, timeout=seconds, v2=True)
        self._has_answered = True
        return Finished(done.returncode, done.stdout or done.output, done.stderr)

    def upload(self, content: bytes, path: str) -> None:
        with self._explained(SHORT_SECONDS):
            self._device.sync.push(content, path, mode=0o644)  # an app has to read it

    @contextmanager
    def _explained(self, seconds: float) -> Iterator[None]:
        try:
            yield
        except (adbutils.AdbTimeout, TimeoutError):
            raise RemoteError(f"it gave no answer in {seconds:g} s") from None
        except ADB_ERRORS as error:
            raise RemoteError(self._cause(error)) from None

    def _cause(self, error: Exception) -> str:
        try:
            state = next((x.state for x in self._client.list() if x.serial == self.name), None)
        except ADB_ERRORS:
            return f"the adb server stopped: {error}"
        if self._has_answered and (state != READY or isinstance(error, EOFError)):
            return "it vanished during the check; its cable came loose, or it restarted"
        if state == READY:
            return f"adb failed: {error}"
        return STATES.get(state, f"adb lists it as {state}; start Android on it")
