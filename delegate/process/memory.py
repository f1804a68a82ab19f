"""Memory for native code: arrays that start on a page, and objects that are never freed.

An array that starts on a page suits any vector. An immortal object may be used by native code that
outlives every Python reference to it.
"""

import ctypes
import math
import sys
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

PAGE = 4096

Thing = TypeVar("Thing")

_libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
# The addresses of C's functions, for native code.
MALLOC, FREE = (ctypes.cast(x, ctypes.c_void_p).value or 0 for x in (_libc.malloc, _libc.free))


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    memory = np.zeros(count + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:count]


def aligned_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    return aligned_bytes(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def immortal(thing: Thing) -> Thing:
    """Keeps an object alive until the process ends, even through Python's own shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing
