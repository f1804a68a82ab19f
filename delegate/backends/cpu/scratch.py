"""The buffers of a resizable program, which Python and native code both grow."""

import ctypes
import weakref
from ctypes import PYFUNCTYPE, addressof, c_int64, c_void_p

from delegate.backends.cpu.host import MachineCode
from delegate.backends.cpu.structs import function_address
from delegate.codegen.native.resizing.abi import Scratch

# These two need no GIL, and leave the pages untouched.
_allocate = function_address(ctypes.pythonapi.PyMem_RawMalloc)
_free = PYFUNCTYPE(None, c_void_p)(("PyMem_RawFree", ctypes.pythonapi))


class ScratchBuffer:
    """A buffer that never shrinks. When it grows it may move, and its contents are lost."""

    def __init__(self, library: MachineCode) -> None:
        self.record = record = Scratch(allocate=_allocate, free=function_address(_free))
        self._grow = PYFUNCTYPE(c_int64, c_void_p, c_int64)(library.address_of("grow_scratch"))
        weakref.finalize(self, lambda: _free(record.memory)).atexit = False

    def fit(self, nbytes: int) -> int:
        """Grows to that size if it is smaller, and returns its address."""
        if nbytes >> 63 or self._grow(addressof(self.record), nbytes):
            raise MemoryError(f"there is no room for a buffer of {nbytes:,} bytes")
        return self.record.start
