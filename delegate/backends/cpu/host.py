"""Finds what this machine's processor is, and which optional instructions it may use."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache

from delegate.codegen.native import toolchain
from delegate.process.memory import immortal
from delegate.targets.target import Processor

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


@cache
def host_processor() -> Processor:
    return processor_from(*toolchain.describe_host(), _auxiliary_value)


def processor_from(
    triple: str, core: str, features: Mapping[str, bool], getauxval: Callable[[int], int]
) -> Processor:
    """A processor as LLVM describes it, but on arm64 with the features that Linux reports.

    LLVM's own detection misses the dot product. It also assumes all that a core's name implies,
    though a chip's maker may turn SVE off, and its little cores may lack what its big ones have.
    """
    found = dict(features)
    if triple.startswith("aarch64") and "-linux" in triple:
        found |= {name: bool(getauxval(at) >> bit & 1) for name, (at, bit) in CAPABILITIES.items()}
    # A later entry overrides an earlier one, and what it implies. So the absent ones come last.
    signed = sorted(("+" if present else "-") + name for name, present in found.items())
    return Processor(triple, core, ",".join(signed))


def load_for_ever(object_file: bytes) -> toolchain.MachineCode:
    """Loads code that threads or the interpreter may still run after Python has finished."""
    return immortal(toolchain.load_objects(host_processor(), object_file))


def _auxiliary_value(kind: int) -> int:
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(kind)
