"""GPUs that are really this processor, and that can be made slow, fast or wrong."""

import hashlib
import time
from dataclasses import replace

from delegate import Backend, DeviceKind, GpuBackend, get_backend, list_backends
from delegate.backends.base import KernelDevice, Program, describe


class StandIn(KernelDevice):
    """With `remembers`, a repeated call takes no time. `spoil` is given each call's outputs."""

    resizes = True

    def __init__(self, info, delay=0, remembers=False, spoil=None, only_resizable=False):
        super().__init__(info)
        self.only_resizable = only_resizable  # whether `spoil` passes over plans for one shape
        self.delay, self.remembers, self.spoil = delay, remembers, spoil
        self.starts = self.runs = 0
        self._real = get_backend("cpu").all_devices()[0]

    def start(self):
        self.starts += 1
        own = self._real.target
        self.target = replace(
            own, limits=replace(own.limits, narrow_lanes=False, follows_jumps=False)
        )

    def load(self, executable, threads):
        return _Program(self, executable, self._real.load(executable, 1))


class _Program(Program):
    def __init__(self, device, executable, real):
        super().__init__(executable)
        self._device, self._real, self._answers = device, real, {}
        self._spoils = executable.is_resizable or not device.only_resizable

    def resize(self, sized):
        self._real.resize(sized)

    def warm_up(self):
        pass

    def run(self, inputs, outputs, steps):
        device = self._device
        device.runs += 1
        time.sleep(device.delay)
        key = steps, *(hashlib.sha1(each.tobytes()).digest() for each in inputs)
        if device.remembers and key in self._answers:
            for output, answer in zip(outputs, self._answers[key], strict=True):
                output[...] = answer
            return
        self._real.run(inputs, outputs, steps)
        if device.spoil and outputs and self._spoils:
            device.spoil(outputs[:-1])  # the last is the status
        self._answers[key] = [each.copy() for each in outputs]

    def release(self):
        self._real.release()


def plug_in(monkeypatch, **behaviours):
    """Gives the machine just these GPUs, by backend. Returns them in that order."""
    monkeypatch.setattr(Backend, "is_loaded", True)
    for backend in list_backends():
        if backend.name is not GpuBackend.CPU:
            monkeypatch.setattr(backend, "_found", None)
            monkeypatch.setattr(backend, "find_devices", list)
    gpus = []
    for name, behaviour in behaviours.items():
        info = describe(GpuBackend.parse(name), "a GPU", "1", DeviceKind.INTEGRATED_GPU)
        gpus.append(StandIn(info, **behaviour))
        monkeypatch.setattr(get_backend(name), "_found", gpus[-1:])
    return gpus
