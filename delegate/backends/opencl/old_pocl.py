"""Makes PoCL 3.0, which the `pocl` extra installs, work on processors newer than its compiler.

It calls such a processor "generic", and its own compiler then rejects every program. It has no
setting for the name, so the name is replaced where the driver keeps it.
"""

import ctypes
import os
from pathlib import Path

from delegate.process import interrupts

SYMPTOM = "unknown target CPU 'generic'"
DEVICE_WORDS = 256  # the name lies well within this much of the driver's device struct
# What each name lets the compiler use, as /proc/cpuinfo spells it.
PROCESSORS = {
    "skylake-avx512": {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"},
    "haswell": {"avx2", "fma", "f16c", "bmi2", "movbe"},
    "x86-64": set(),
}


def name_processor(device_handle: int) -> None:
    """Changes nothing unless it finds an x86 target triple followed by the name "generic"."""
    words = (ctypes.c_int64 * DEVICE_WORDS).from_address(device_handle)
    flags = set(Path("/proc/cpuinfo").read_text().split())
    name = next(name for name, needed in PROCESSORS.items() if needed <= flags)
    strdup = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(("strdup", ctypes.CDLL(None)))
    # Most words are not pointers. Read through this file, those give an error and no crash.
    with open("/proc/self/mem", "rb", buffering=0) as memory:

        def points_to(word: int, text: bytes) -> bool:
            with interrupts.suppress(OSError):
                return os.pread(memory.fileno(), len(text), word) == text
            return False

        for position in range(1, DEVICE_WORDS):
            if points_to(words[position - 1], b"x86_64-") and points_to(
                words[position], b"generic\0"
            ):
                words[position] = strdup(name.encode())
                return
