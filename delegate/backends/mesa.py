"""Keeps Mesa's drivers from harming the process that has loaded them."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p
from functools import cache

from delegate.process.interposing import interposed
from delegate.process.memory import immortal

EGL_LIBRARIES = ("libEGL_mesa.so.0", "libEGL.so.1")  # behind libglvnd, and without it


@contextmanager
def private_drivers() -> Iterator[None]:
    """The OpenGL drivers that Mesa loads during the block keep their symbols to themselves.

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


def note_driver(description: str) -> None:
    """Call it for every driver that has been loaded, whether it is then used or not."""
    if "Mesa" in description:
        _skip_exit_handlers_in_children()


@cache
def _skip_exit_handlers_in_children() -> None:
    """Mesa's exit handler waits for its threads, which a child lacks, so the child would hang.

    C has no way to remove one handler. So the child runs none of those that it inherited.
    """
    libc = ctypes.CDLL(None) if os.name == "posix" else None
    if libc and hasattr(libc, "on_exit"):
        os.register_at_fork(after_in_child=lambda: libc.on_exit(libc._exit, None))
