"""Chooses a device, and the next one when that fails."""

import logging
import threading
from collections.abc import Iterator

from delegate import backends
from delegate.backends.base import Device
from delegate.errors import BackendUnavailableError
from delegate.gpu_backend import GpuBackend
from delegate.options import Options
from delegate.report import Attempt

log = logging.getLogger(__name__)

GPU_BACKENDS = (GpuBackend.OPENCL, GpuBackend.OPENGL)  # in order of preference


class Selector:
    """One delegate's way down its candidates. A backend is imported when its turn comes."""

    def __init__(self, options: Options) -> None:
        self.attempts: list[Attempt] = []
        self._choice, self._wanted = options.backend, options.device
        self._candidates = self._in_order()
        self._lock = threading.Lock()
        device = self._open_next()
        if device is None:
            raise BackendUnavailableError("; ".join(map(str, self.attempts)))
        self.device = device

    def move_on(self, failed: Device, reason: str) -> Device | None:
        """The device to try instead, if the options allow another."""
        if self._choice.is_forced:
            return None
        with self._lock:
            if failed is self.device:  # otherwise another partition has moved on already
                successor = self._open_next()
                if successor is None:
                    return None
                log.warning("%s failed, so %s is next: %s", failed.info, successor.info, reason)
                self._record(failed.info.backend, failed.info.name, reason)
                self.device = successor
            return self.device

    def _open_next(self) -> Device | None:
        for device in self._candidates:
            try:
                device.open()
            except Exception as error:
                self._record(device.info.backend, device.info.name, f"it did not start: {error}")
                continue
            self._announce(device)
            return device
        return None

    def _in_order(self) -> Iterator[Device]:
        if self._choice.is_forced:
            yield from self._devices(self._choice)
            return
        deferred: list[Device] = []
        any_matched = False
        for backend in GPU_BACKENDS:
            devices = self._devices(backend)
            any_matched |= bool(devices)
            slow = [device for device in devices if device.info.is_slow]
            for device in devices:
                if not device.info.is_slow:
                    self._note_passed_over(deferred, "a faster device comes first")
                    yield device
            deferred += slow
        if self._choice is GpuBackend.AUTO:
            self._note_passed_over(deferred, "AUTO never takes such a device")
        else:
            for device in sorted(deferred, key=lambda each: each.info.is_software):
                if not device.info.is_software:
                    software = [each for each in deferred if each.info.is_software]
                    self._note_passed_over(software, "a hardware GPU comes first")
                yield device
        # A device that was asked for and does not exist is an error, not a reason to fall back.
        yield from self._devices(GpuBackend.CPU, filtered=not any_matched)

    def _devices(self, backend: GpuBackend, filtered: bool = True) -> list[Device]:
        """The backend's devices that match the options, best first."""
        try:
            devices = backends.list_devices(backend)
        except BackendUnavailableError as error:
            self._record(backend, None, str(error))
            return []
        wanted = self._wanted if filtered else None
        matching = [
            device
            for position, device in enumerate(devices)
            if wanted in (None, position)
            or (isinstance(wanted, str) and wanted.strip().lower() in device.info.name.lower())
        ]
        if not matching:
            names = ", ".join(f"{i}: {device.info.name}" for i, device in enumerate(devices))
            self._record(backend, None, f"no device matches {wanted!r}; it has {names}")
        return sorted(matching, key=lambda device: (device.info.is_software, device.info.is_slow))

    def _note_passed_over(self, devices: list[Device], why: str) -> None:
        for info in (device.info for device in devices):
            kind = "a software driver" if info.is_software else "slower than its own processor"
            self._record(info.backend, info.name, f"it is {kind}, and {why}")

    def _record(self, backend: GpuBackend, device: str | None, reason: str) -> None:
        attempt = Attempt(backend, device, reason)
        if attempt not in self.attempts:
            log.info("not using %s", attempt)
            self.attempts.append(attempt)

    def _announce(self, device: Device) -> None:
        log.info("using %s", device.info)
        if self._choice is GpuBackend.UNSET and device.info.is_slow:
            log.warning(
                "%s is likely to be slower than the processor; GpuBackend.AUTO avoids such devices",
                device.info,
            )
