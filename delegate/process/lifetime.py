"""For what native code may still use after Python has finished."""

import ctypes
from typing import TypeVar

Thing = TypeVar("Thing")


def immortal(thing: Thing) -> Thing:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing
