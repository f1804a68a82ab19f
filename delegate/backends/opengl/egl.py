"""Headless OpenGL contexts through EGL. moderngl cannot make an OpenGL ES one itself."""

import ctypes
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

from delegate.backends import libraries, mesa
from delegate.errors import DeviceError
from delegate.process.interposing import interposed
from delegate.process.memory import immortal

NONE, EXTENSIONS, SURFACE_TYPE, RENDERABLE_TYPE = 0x3038, 0x3055, 0x3033, 0x3040
MAJOR_VERSION, MINOR_VERSION, PROFILE_MASK, CORE_PROFILE = 0x3098, 0x30FB, 0x30FD, 1
OPENGL_API, OPENGL_BIT, OPENGL_ES_API, OPENGL_ES3_BIT = 0x30A2, 0x08, 0x30A0, 0x40
PLATFORM_DEVICE, PLATFORM_SURFACELESS = 0x313F, 0x31DD
VENDOR, WIDTH, HEIGHT, PBUFFER_BIT = 0x3053, 0x3057, 0x3056, 0x01
RESET_STRATEGY, RESET_STRATEGY_EXT, LOSE_CONTEXT_ON_RESET = 0x31BD, 0x3138, 0x31BF
MAX_DEVICES = 32
# The API, its bit in a configuration, and the context's attributes.
DESKTOP = OPENGL_API, OPENGL_BIT, (MAJOR_VERSION, 4, MINOR_VERSION, 3, PROFILE_MASK, CORE_PROFILE)
EMBEDDED = OPENGL_ES_API, OPENGL_ES3_BIT, (MAJOR_VERSION, 3, MINOR_VERSION, 1)
# A context that does not ask to hear of a GPU reset runs on with stale buffers, or Mesa's AMD
# driver aborts. Before EGL 1.5, OpenGL ES has only the second way to ask. Some drivers have none.
RESET_REQUESTS: tuple[tuple[int, ...], ...] = (
    (RESET_STRATEGY, LOSE_CONTEXT_ON_RESET),
    (RESET_STRATEGY_EXT, LOSE_CONTEXT_ON_RESET),
    (),
)

_SIGNATURES = {
    "eglGetProcAddress": (c_void_p, c_char_p),
    "eglQueryString": (c_char_p, c_void_p, c_int),
    "eglGetDisplay": (c_void_p, c_void_p),
    "eglInitialize": (c_uint, c_void_p, c_void_p, c_void_p),
    "eglBindAPI": (c_uint, c_uint),
    "eglChooseConfig": (c_uint, c_void_p, c_void_p, c_void_p, c_int, c_void_p),
    "eglCreateContext": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "eglCreatePbufferSurface": (c_void_p, c_void_p, c_void_p, c_void_p),
    "eglDestroySurface": (c_uint, c_void_p, c_void_p),
    "eglDestroyContext": (c_uint, c_void_p, c_void_p),
    "eglMakeCurrent": (c_uint, c_void_p, c_void_p, c_void_p, c_void_p),
}


@cache
def _library() -> ctypes.CDLL:
    return libraries.open_library("DELEGATE_EGL_LIBRARY", libraries.EGL, _SIGNATURES)


@cache
def _gles() -> ctypes.CDLL:
    return libraries.open_library("DELEGATE_GLES_LIBRARY", libraries.GLES, {})


def function(name: str, result: Any, *arguments: Any) -> Any:
    """An EGL extension's function, or one of OpenGL's."""
    address = _library().eglGetProcAddress(name.encode())
    if not address and name.startswith("gl") and hasattr(_gles(), name):
        address = name, _gles()  # before version 1.5, EGL need only find extensions
    if not address:
        raise DeviceError(f"the driver has no {name}")
    return CFUNCTYPE(result, *arguments)(address)


def displays() -> Iterator[list[int]]:
    """Groups of displays that need no window system, from the most telling way to find them."""
    extensions = (_library().eglQueryString(None, EXTENSIONS) or b"").split()
    if b"EGL_EXT_platform_base" in extensions:
        get_display = function("eglGetPlatformDisplayEXT", c_void_p, c_uint, c_void_p, c_void_p)
        if b"EGL_EXT_platform_device" in extensions:
            devices, count = (c_void_p * MAX_DEVICES)(), c_int()
            query = function("eglQueryDevicesEXT", c_uint, c_int, c_void_p, c_void_p)
            query(MAX_DEVICES, devices, byref(count))
            yield [get_display(PLATFORM_DEVICE, each, None) for each in devices[: count.value]]
        if b"EGL_MESA_platform_surfaceless" in extensions:
            yield [get_display(PLATFORM_SURFACELESS, None, None)]
            return  # Mesa's default display would connect to a window system
    yield [_library().eglGetDisplay(None)]


class Context:
    """A context for OpenGL 4.3 or else OpenGL ES 3.1, current on the thread that creates it."""

    def __init__(self, display: int) -> None:
        egl = _library()
        if not display or not egl.eglInitialize(display, None, None):
            raise DeviceError(f"no EGL driver starts (error {egl.eglGetError():#x})")
        mesa.note_driver((egl.eglQueryString(display, VENDOR) or b"").decode(errors="replace"))
        self._display, self._surface = display, None
        problem = "the driver offers neither OpenGL 4.3 nor OpenGL ES 3.1"
        # Without EGL_KHR_surfaceless_context, a context needs something to draw on.
        for surface_type, self.embedded in itertools.product((0, PBUFFER_BIT), (False, True)):
            if self._create(surface_type):
                if egl.eglMakeCurrent(display, self._surface, self._surface, self._handle):
                    return
                problem = f"the driver cannot run without a window (error {egl.eglGetError():#x})"
                self.release()
        raise DeviceError(problem)

    def _create(self, surface_type: int) -> bool:
        egl, display, config, count = _library(), self._display, c_void_p(), c_int()
        api, api_bit, attributes = EMBEDDED if self.embedded else DESKTOP
        wanted = _attributes(SURFACE_TYPE, surface_type, RENDERABLE_TYPE, api_bit)
        egl.eglChooseConfig(display, wanted, byref(config), 1, byref(count))
        if not count.value or not egl.eglBindAPI(api):
            return False
        for request in RESET_REQUESTS:
            asked = _attributes(*attributes, *request)
            self._handle = egl.eglCreateContext(display, config, None, asked)
            if self._handle:
                break
        if self._handle and surface_type:
            one_pixel = _attributes(WIDTH, 1, HEIGHT, 1)
            self._surface = egl.eglCreatePbufferSurface(display, config, one_pixel)
        return bool(self._handle)

    # moderngl calls the rest. Its versions differ in the loader's name.

    def load(self, name: str) -> int:
        return int(_library().eglGetProcAddress(name.encode()) or 0)

    load_opengl_function = load

    def release(self) -> None:
        _library().eglMakeCurrent(self._display, None, None, None)
        _library().eglDestroyContext(self._display, self._handle)
        if self._surface:
            _library().eglDestroySurface(self._display, self._surface)
            self._surface = None


def _attributes(*pairs: int) -> "ctypes.Array[c_int]":
    return (c_int * (len(pairs) + 1))(*pairs, NONE)


EGL_LIBRARIES = ("libEGL_mesa.so.0", "libEGL.so.1")  # behind libglvnd, and without it


@contextmanager
def private_drivers() -> Iterator[None]:
    """Makes the OpenGL drivers that Mesa loads during the block keep their symbols private.

    Mesa 22 opens a driver with RTLD_GLOBAL, where later releases use RTLD_LOCAL. A library that is
    imported afterwards and has an LLVM of its own, as Triton does, then calls Mesa's and crashes.
    """
    with ExitStack() as stack:
        for library in EGL_LIBRARIES if os.name == "posix" else ():
            stack.enter_context(interposed(library, "dlopen", _private_dlopen()))
        yield


@cache
def _private_dlopen() -> int:
    kind = CFUNCTYPE(c_void_p, c_char_p, c_int)
    dlopen = kind(("dlopen", ctypes.CDLL(None)))

    def open_library(path: bytes | None, flags: int) -> int | None:
        is_driver = path and path.endswith(b"_dri.so")
        return dlopen(path, flags & ~os.RTLD_GLOBAL if is_driver else flags)

    return ctypes.cast(immortal(kind(open_library)), c_void_p).value or 0
