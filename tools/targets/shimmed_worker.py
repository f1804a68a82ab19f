"""The process that has a shimmed GPU. It opens a backend, then loads each executable it is sent."""

import ctypes
import os
import pickle
import sys
from typing import NamedTuple

from delegate import DeviceInfo, GpuBackend, get_backend, load_delegate
from delegate.backends.base import KernelDevice
from delegate.backends.opengl import egl
from delegate.executable.format import parse
from delegate.targets.target import Target


class Opened(NamedTuple):
    info: DeviceInfo
    target: Target


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # some drivers print their listings there

    def answer(value: object) -> None:
        ctypes.CDLL(None).fflush(None)
        pickle.dump(value, answers)
        answers.flush()

    if "FD_GPU_ID" in os.environ:
        # Adreno's shim leaves a queue's count of faults unwritten, which Mesa takes for a reset.
        egl.RESET_REQUESTS = ((),)
    info = load_delegate({"backend": pickle.load(sys.stdin.buffer)}).report.device
    device = next(x for x in get_backend(info.backend).all_devices() if x.info == info)
    assert isinstance(device, KernelDevice)
    answer(Opened(info, device.target))
    while True:
        program = device.load(parse(pickle.load(sys.stdin.buffer)), 1)
        if info.backend is GpuBackend.OPENGL:  # it may compile only at the first launch
            program.warm_up()
        program.release()
        answer(None)


if __name__ == "__main__":
    from tools.targets import shimmed_worker  # under the name that its answers are pickled with

    shimmed_worker.serve()
