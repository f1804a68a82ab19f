"""The binding through which the driver is called."""

from collections.abc import Iterator
from contextlib import contextmanager

from delegate.backends import bindings
from delegate.errors import DeviceError

cl = bindings.choose("pyopencl", "opencl", "DELEGATE_OPENCL_LIBRARY")


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(str(error)) from error
