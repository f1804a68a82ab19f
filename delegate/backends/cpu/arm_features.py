"""The optional arm64 instructions that Linux, and so Android, lets this process use.

LLVM's own detection misses the dot product. It also assumes all that a core's name implies, though
a chip's maker may turn SVE off, and its little cores may lack what its big ones have.
"""

import ctypes

AT_HWCAP, AT_HWCAP2 = 16, 26
# By LLVM's name: the word of the auxiliary vector and its bit, as in Linux's asm/hwcap.h.
CAPABILITIES = {
    "lse": (AT_HWCAP, 8),
    "fullfp16": (AT_HWCAP, 10),
    "rdm": (AT_HWCAP, 12),
    "complxnum": (AT_HWCAP, 14),
    "rcpc": (AT_HWCAP, 15),
    "sha3": (AT_HWCAP, 17),
    "dotprod": (AT_HWCAP, 20),
    "sve": (AT_HWCAP, 22),
    "fp16fml": (AT_HWCAP, 23),
    "sve2": (AT_HWCAP2, 1),
    "i8mm": (AT_HWCAP2, 13),
    "bf16": (AT_HWCAP2, 14),
    "sme": (AT_HWCAP2, 23),
}


def reported_by_linux() -> dict[str, bool]:
    """Whether every core has each feature."""
    read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {name: bool(read(word) >> bit & 1) for name, (word, bit) in CAPABILITIES.items()}
