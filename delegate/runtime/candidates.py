"""Lists a backend's devices without loading its drivers into this process.

A driver cannot be unloaded, and one that is then rejected has cost time and memory, or has crashed.
So another Python process does the listing, and the cache keeps its answer.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from delegate.backends import hardware, registry
from delegate.backends.base import Device, KernelDevice
from delegate.errors import BackendUnavailableError, DeviceError
from delegate.gpu_backend import BackendName, GpuBackend
from delegate.process import interrupts
from delegate.report import DeviceInfo, DeviceKind, as_plain_data
from delegate.runtime.cache import RETRY_SECONDS, Cache

# Not every system shows a change of driver in its stamp.
LISTING_SECONDS = 24 * 3600
TIMEOUT_SECONDS = 60
MARK = "delegate-listing:"  # drivers print too
CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


@dataclass(frozen=True, eq=False)
class Candidate:
    """A device that the delegate may choose. Its driver is loaded when it is opened."""

    info: DeviceInfo
    find: Callable[[], Device]
    runs_kernels: bool = True
    listed_identity: str | None = None  # if another process has started it
    problem: str | None = None  # why it did not start there

    @property
    def is_cpu(self) -> bool:
        return self.info.backend is GpuBackend.CPU

    @property
    def identity(self) -> str:
        return self.listed_identity or _identity(self.open())

    def open(self) -> Device:
        device = self.find()
        device.open()
        return device


def loaded(name: BackendName) -> list[Candidate]:
    """The backend's devices, from its drivers in this process."""
    return [
        Candidate(device.info, partial(lambda x: x, device), isinstance(device, KernelDevice))
        for device in registry.get_backend(name).all_devices()
    ]


def on_the_cpu(cache: Cache) -> list[Candidate]:
    """The CPU's devices. The cache remembers what LLVM has said of the processor."""
    host = interrupts.import_late("delegate.backends.cpu.host")
    key = repr(("processor", host.stamp()))
    if known := host.stamp() and cache.recall(key):
        host.description(known)
    found = loaded(GpuBackend.CPU)
    if host.stamp() and not known and found[0].runs_kernels:
        cache.remember(key, host.description())
    return found


def listed(name: GpuBackend, cache: Cache) -> list[Candidate]:
    """The backend's devices, from another process. Raises BackendUnavailableError for none."""
    key = repr(("devices", name, hardware.driver_stamp(name)))
    if (listing := cache.recall(key)) is None:
        if (listing := _ask_child(name)) is None:
            return loaded(name)
        troubled = listing["crashed"] or any(each["problem"] for each in listing["devices"])
        cache.remember(key, listing, RETRY_SECONDS if troubled else LISTING_SECONDS)
    if listing["problem"]:
        raise BackendUnavailableError(listing["problem"])

    def find(position: int, info: DeviceInfo) -> Device:
        devices = registry.get_backend(name).all_devices()
        if position < len(devices) and devices[position].info == info:
            return devices[position]
        cache.remember(key, None)
        raise DeviceError("its driver has changed since the devices were listed")

    found = []
    for position, each in enumerate(listing["devices"]):
        fields = {**each["info"], "backend": name, "kind": DeviceKind[each["info"]["kind"]]}
        info = DeviceInfo(**fields)
        finder = partial(find, position, info)
        found.append(Candidate(info, finder, True, each["identity"], each["problem"]))
    return found


def serve(name: str) -> None:
    """Runs in the other process, and prints the listing."""
    print(MARK, flush=True)
    listing: dict[str, Any] = {"devices": [], "problem": None, "crashed": False}
    try:
        listing["devices"] = list(map(_try, loaded(name)))
    except BackendUnavailableError as error:
        listing["problem"] = str(error)
    print(f"\n{MARK}{json.dumps(listing)}", flush=True)
    os._exit(0)  # a driver's exit handler may hang


def _try(candidate: Candidate) -> dict[str, Any]:
    """Starts a device, to learn whether it works.

    A slow device is seldom chosen, and not worth the time that starting it takes.
    """
    entry = {"info": as_plain_data(candidate.info), "identity": None, "problem": None}
    try:
        return entry if candidate.info.is_slow else {**entry, "identity": candidate.identity}
    except Exception as error:
        return {**entry, "problem": str(error)}


def _identity(device: Device) -> str:
    return device.identity if isinstance(device, KernelDevice) else repr(device.info)


def _ask_child(name: GpuBackend) -> dict[str, Any] | None:
    """Asks another Python, or gives None if there is none to start.

    A frozen or embedded one would start its program.
    """
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("python"):
        return None
    subprocess = interrupts.import_late("subprocess")
    command = [sys.executable, "-c", CHILD, name.name, *map(str, sys.path)]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            start_new_session=True,  # Ctrl-C must not look like a crash
        )
        output, ending = done.stdout, f"crashed (status {done.returncode})"
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"hung for {TIMEOUT_SECONDS} s"
    except OSError as error:
        interrupts.reraise(error)
        return None
    lines = [x for x in output.decode(errors="replace").splitlines() if x.startswith(MARK)]
    if len(lines) == 1:
        problem = f"its driver {ending} in another process, which was listing the devices"
        return {"devices": [], "problem": problem, "crashed": True}
    return json.loads(lines[1].removeprefix(MARK)) if lines else None
