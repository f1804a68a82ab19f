"""Chooses a device, and the next one when that fails."""

import logging
from collections.abc import Iterator

from delegate.backends import registry
from delegate.backends.base import Device, KernelDevice
from delegate.errors import BackendUnavailableError
from delegate.gpu_backend import BackendName, GpuBackend
from delegate.options import Options
from delegate.process import forking, interrupts
from delegate.report import Attempt, DeviceKind

log = logging.getLogger(__name__)

TRIED_BY_UNSET = (GpuBackend.OPENCL, GpuBackend.OPENGL)


def _rank(device: Device) -> tuple[bool, ...]:
    info = device.info
    return info.is_software, info.is_slow, info.kind is not DeviceKind.DISCRETE_GPU


class Selector:
    """One delegate's way down its candidates. A backend is imported when its turn comes."""

    def __init__(self, options: Options) -> None:
        self.attempts: list[Attempt] = []
        self._options, self._failed = options, set[Device]()
        self._lock = forking.renewed_lock()
        device = next(self._working(), None)
        if device is None:
            raise BackendUnavailableError("; ".join(map(str, self.attempts)))
        self.adopt(device)

    def adopt(self, device: Device) -> None:
        self.device = device
        log.info("using %s", device.info)
        slow = device.info.is_slow and device.info.backend is not GpuBackend.CPU
        if self._options.backend is GpuBackend.UNSET and slow:
            log.warning(
                "delegate is running on %s, which is likely to be slower than no delegate; "
                "choose GpuBackend.AUTO, or set DELEGATE_BACKEND=auto, to avoid such devices",
                device.info,
            )

    def move_on(self, failed: Device, reason: str) -> Device | None:
        """The device to try instead, if the options allow another."""
        if self._options.forces_backend:
            return None
        with self._lock:
            self._failed.add(failed)
            successor = next(self._working(), None)
            if successor is None:
                self._failed.remove(failed)  # it is still the only one to offer other models
                return None
            log.warning("%s failed, so %s is next: %s", failed.info, successor.info, reason)
            self.pass_over(failed, reason)
            self.adopt(successor)
            return successor

    def contenders(self) -> list[KernelDevice]:
        """Every device that the options allow, and that runs kernels."""
        with self._lock:
            return [device for device in self._working() if isinstance(device, KernelDevice)]

    def pass_over(self, device: Device, reason: str) -> None:
        self._record(device.info.backend, device.info.name, reason)

    def _working(self) -> Iterator[Device]:
        for device in self._in_order():
            if device in self._failed:
                continue
            try:
                device.open()
            except Exception as error:
                interrupts.reraise(error)
                self.pass_over(device, f"it did not start: {error}")
                self._failed.add(device)
            else:
                yield device

    def _in_order(self) -> Iterator[Device]:
        choice = self._options.backend
        if self._options.forces_backend:
            yield from self._devices(choice)
            return
        names: list[BackendName] = [*TRIED_BY_UNSET]
        if choice is GpuBackend.AUTO:
            names = [x.name for x in registry.list_backends() if x.name is not GpuBackend.CPU]
        deferred: list[Device] = []
        any_matched = False
        for name in names:
            devices = self._devices(name)
            any_matched |= bool(devices)
            for device in devices:
                if not device.info.is_slow:
                    self._note_slow(deferred, "a faster device comes first")
                    yield device
            deferred += [device for device in devices if device.info.is_slow]
        if choice is GpuBackend.AUTO:
            self._note_slow(deferred, "AUTO never takes such a device")
        else:
            for device in sorted(deferred, key=lambda each: each.info.is_software):
                if not device.info.is_software:
                    software = [each for each in deferred if each.info.is_software]
                    self._note_slow(software, "a hardware GPU comes first")
                yield device
        # A device that was asked for and does not exist is an error, not a reason to fall back.
        yield from self._devices(GpuBackend.CPU, filtered=not any_matched)

    def _devices(self, name: BackendName, filtered: bool = True) -> list[Device]:
        """The backend's devices that match the options, best first."""
        try:
            devices = registry.get_backend(name).all_devices()
        except BackendUnavailableError as error:
            self._record(name, None, str(error))
            return []
        wanted = self._options.device if filtered else None
        matching = [
            device
            for position, device in enumerate(devices)
            if wanted in (None, position)
            or (isinstance(wanted, str) and wanted.strip().lower() in device.info.name.lower())
        ]
        if not matching:
            names = ", ".join(f"{i}: {device.info.name}" for i, device in enumerate(devices))
            self._record(name, None, f"no device matches {wanted!r}; it has {names}")
        return sorted(matching, key=_rank)

    def _note_slow(self, devices: list[Device], why: str) -> None:
        for device in devices:
            software = device.info.is_software
            kind = "a software driver" if software else "slower than its own processor"
            self.pass_over(device, f"it is {kind}, and {why}")

    def _record(self, backend: BackendName, device: str | None, reason: str) -> None:
        attempt = Attempt(backend, device, reason)
        if attempt not in self.attempts:
            log.info("not using %s", attempt)
            self.attempts.append(attempt)
