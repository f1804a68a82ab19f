"""Finds a driver's shared library, and the Python binding that calls it."""

import ctypes
import importlib
import logging
import os
from collections.abc import Mapping, Sequence
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p
from types import SimpleNamespace
from typing import Any

from delegate.errors import DeviceError
from delegate.process import interrupts

log = logging.getLogger(__name__)

Signatures = Mapping[str, Sequence[Any]]  # each function's result, then its arguments

# Android's come first, as Termux may also have Mesa's software drivers under the usual names.
SPHAL = "sphal:"  # the linker namespace of the vendor's libraries, which an app cannot open itself
OPENCL = (
    "/vendor/lib64/libOpenCL.so",
    "/system/vendor/lib64/libOpenCL.so",
    "/system/lib64/libOpenCL.so",
    SPHAL + "libOpenCL.so",
    "/vendor/lib64/libOpenCL-pixel.so",
    SPHAL + "libOpenCL-pixel.so",
    SPHAL + "libOpenCL-car.so",
    "/vendor/lib64/egl/libGLES_mali.so",
    "/vendor/lib64/libPVROCL.so",
    "OpenCL.dll",
    "/System/Library/Frameworks/OpenCL.framework/OpenCL",
    "libOpenCL.so.1",
    "libOpenCL.so",
)
EGL = ("/system/lib64/libEGL.so", "libEGL.so.1", "libEGL.so")
GLES = ("/system/lib64/libGLESv2.so", "libGLESv2.so.2", "libGLESv2.so")


def open_library(variable: str, usual: Sequence[str], signatures: Signatures) -> Any:
    """Opens the library that the variable names, or the first that has all the functions."""
    named, problems = os.environ.get(variable), []
    for path in [named] if named else usual:
        try:
            library = _open(path)
            if hasattr(library, "loadOpenCLPointer"):
                return _through_pixel_wrapper(library, signatures)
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


def _open(path: str) -> ctypes.CDLL:
    if not path.startswith(SPHAL):
        return ctypes.CDLL(path)
    name, helper = path.removeprefix(SPHAL), ctypes.CDLL("libvndksupport.so")
    load = CFUNCTYPE(c_void_p, c_char_p, c_int)(("android_load_sphal_library", helper))
    if not (handle := load(name.encode(), os.RTLD_NOW)):
        raise OSError(f"the vendor has no {name}")
    return ctypes.CDLL(name, handle=handle)


def _through_pixel_wrapper(library: ctypes.CDLL, signatures: Signatures) -> SimpleNamespace:
    """Switches a Pixel's OpenCL library on, and asks it for each function's address."""
    library.enableOpenCL()
    find, functions = CFUNCTYPE(c_void_p, c_char_p)(("loadOpenCLPointer", library)), {}
    for name, types in signatures.items():
        if not (address := find(name.encode())):
            raise AttributeError(f"the driver has no {name}")
        functions[name] = CFUNCTYPE(*types)(address)
    return SimpleNamespace(**functions)


def choose_binding(compiled: str, thin: str, variable: str) -> Any:
    """Imports the compiled binding, or our `thin` one in ctypes.

    Ours serves where the other is absent, or the variable names a driver's library.
    """
    if not os.environ.get(variable):
        try:
            return importlib.import_module(compiled)
        except ImportError as error:
            interrupts.reraise(error)
            log.debug("using ctypes in place of %s: %s", compiled, str(error))
    return importlib.import_module(thin)
