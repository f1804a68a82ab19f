"""The processor, which runs the ops' NumPy references and is always available."""

import platform

import numpy as np

from delegate.backends.base import Device
from delegate.gpu_backend import GpuBackend
from delegate.report import DeviceInfo


def find_devices() -> list[Device]:
    name, driver = f"{platform.machine()} CPU", f"NumPy {np.__version__}"
    return [Device(DeviceInfo(GpuBackend.CPU, name, driver, is_software=True, is_slow=False))]
