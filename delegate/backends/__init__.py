"""One module for each API: list devices, allocate, copy, compile, launch and wait."""

import importlib
import threading

from delegate.backends.base import Device
from delegate.errors import BackendUnavailableError
from delegate.gpu_backend import GpuBackend

# Each backend's module, and what to install when it finds nothing.
_BACKENDS = {
    GpuBackend.OPENCL: (
        "opencl",
        "Install pyopencl and your GPU's OpenCL driver. For one that runs on the processor, "
        'pip install "pyopencl[pocl]" or apt install pocl-opencl-icd',
    ),
    GpuBackend.OPENGL: (
        "opengl",
        "Install moderngl and an EGL driver with OpenGL 4.3 or OpenGL ES 3.1. "
        "For Mesa's, apt install libegl1 libegl-mesa0 libgl1-mesa-dri",
    ),
    GpuBackend.CPU: ("cpu", "Reinstall the package"),
}

_found: dict[GpuBackend, list[Device]] = {}  # one context for each device serves the process
_lock = threading.Lock()


def list_devices(backend: GpuBackend) -> list[Device]:
    """Imports the backend. Raises BackendUnavailableError if it has no device."""
    module, cure = _BACKENDS[backend]
    with _lock:
        if backend not in _found:
            try:
                _found[backend] = importlib.import_module(f"{__name__}.{module}").find_devices()
            except Exception as error:
                raise BackendUnavailableError(f"{str(error).rstrip('.')}. {cure}") from error
        return _found[backend]
