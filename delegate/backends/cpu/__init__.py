"""The CPU backend, which runs kernels compiled by llvmlite, or else the ops' NumPy references."""

import logging
import platform

import numpy as np

from delegate.backends.base import Device, describe
from delegate.gpu_backend import GpuBackend
from delegate.process import interrupts
from delegate.report import DeviceKind

log = logging.getLogger(__name__)


def find_devices() -> list[Device]:
    name, driver = f"{platform.machine()} references in NumPy", f"NumPy {np.__version__}"
    references = Device(describe(GpuBackend.CPU, name, driver, DeviceKind.CPU))
    try:
        from delegate.backends.cpu.device import CompiledDevice
        from delegate.backends.cpu.host import host_processor

        processor = host_processor()
    except (ImportError, OSError) as error:
        interrupts.reraise(error)
        log.info("no compiled CPU kernels: %s", str(error))
        return [references]
    return [CompiledDevice(processor), references]
