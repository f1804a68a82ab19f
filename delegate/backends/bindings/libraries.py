"""Finds a driver's shared library."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Any

from delegate import interrupts
from delegate.errors import DeviceError

# Android's come first, as Termux may also have Mesa's software drivers under the usual names.
OPENCL = (
    "/vendor/lib64/libOpenCL.so",
    "/system/vendor/lib64/libOpenCL.so",
    "/system/lib64/libOpenCL.so",
    "/vendor/lib64/libOpenCL-pixel.so",
    "/vendor/lib64/egl/libGLES_mali.so",
    "/vendor/lib64/libPVROCL.so",
    "libOpenCL.so.1",
    "libOpenCL.so",
)
EGL = ("/system/lib64/libEGL.so", "libEGL.so.1", "libEGL.so")
GLES = ("/system/lib64/libGLESv2.so", "libGLESv2.so.2", "libGLESv2.so")


def open_library(
    variable: str, usual: Sequence[str], signatures: Mapping[str, Sequence[Any]]
) -> ctypes.CDLL:
    """The one that the environment variable names, or the first that has all the functions."""
    named, problems = os.environ.get(variable), []
    for path in [named] if named else usual:
        try:
            library = ctypes.CDLL(path)
            for name, (result, *arguments) in signatures.items():
                function = getattr(library, name)
                function.restype, function.argtypes = result, arguments
            return library
        except (AttributeError, OSError) as error:
            interrupts.reraise(error)
            if named or os.path.exists(path):
                problems.append(str(error))
    cause = "; ".join(problems) or f"{usual[-1]} was not found"
    raise DeviceError(f"{cause} ({variable} can name the library)")
