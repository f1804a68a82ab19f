import numpy as np
import pytest

from tests.conftest import devices_of

COPY_HOST_PTR = 32


@pytest.fixture(autouse=True)
def dirty_device_memory(request, monkeypatch):
    """New memory may hold anything, and warming up runs kernels on it, out of their order."""
    if "opencl" not in request.node.name:
        return
    devices_of(request, "opencl")
    from delegate.backends.opencl.driver import cl

    allocate = cl.Buffer

    def dirty(context, flags, size=0, hostbuf=None):
        if hostbuf is None:
            flags, hostbuf = flags | COPY_HOST_PTR, np.full(size, 0x7E, np.uint8)
        return allocate(context, flags, hostbuf=hostbuf)

    monkeypatch.setattr(cl, "Buffer", dirty)
