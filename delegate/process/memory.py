"""Memory that starts on a page, and so suits any vector."""

import ctypes
import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

PAGE = 4096


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    memory = np.zeros(count + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:count]


def aligned_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    return aligned_bytes(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


Thing = TypeVar("Thing")


def immortal(thing: Thing) -> Thing:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing
