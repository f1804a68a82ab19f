"""The binding through which the driver is called."""

from collections.abc import Iterator
from contextlib import contextmanager

from delegate.backends import libraries
from delegate.errors import DeviceError

cl = libraries.choose_binding(
    "pyopencl", "delegate.backends.opencl.binding", "DELEGATE_OPENCL_LIBRARY"
)


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(str(error)) from error
