"""Finds what this machine's processor is, and loads code for it, with no LLVM if it can."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import astuple
from functools import cache
from itertools import takewhile
from typing import Any, Protocol

from delegate.executable.weights import Blob
from delegate.process import interrupts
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


# The lines of /proc/cpuinfo that say what a core is. Others, such as its speed, change.
CORE_LINES = ("vendor_id", "cpu family", "model", "stepping", "flags", "Features", "CPU ")

_description: list[str] = []  # the processor's fields, and then the compiler


class MachineCode(Hashable, Protocol):
    """Loaded code, which stays in memory until it is closed."""

    def address_of(self, function: str) -> int: ...

    def close(self) -> None: ...


def toolchain() -> Any:
    return interrupts.import_late("delegate.codegen.native.toolchain")


def description(known: list[str] | None = None) -> list[str]:
    """What LLVM says of this machine and of itself.

    `known` is an earlier process's answer under the same `stamp`.
    """
    if known and not _description:
        _description[:] = known
    if not _description:
        # The listing of devices, which is the first to ask, already guards its imports.
        from delegate.codegen.native.toolchain import COMPILER, describe_host

        _description[:] = *astuple(processor_from(*describe_host(), _auxiliary_value)), COMPILER
    return _description


@cache
def stamp() -> str | None:
    """Text that changes whenever the description would, or None if there is no telling."""
    with interrupts.suppress(OSError, ImportError), open("/proc/cpuinfo") as file:
        core = [x for x in takewhile(str.strip, file) if x.startswith(CORE_LINES)]
        # An emulator shows the real machine's file, but NumPy has asked the processor itself.
        numpy = (sys.modules.get(f"numpy.{x}._multiarray_umath") for x in ("_core", "core"))
        features = getattr(next(filter(None, numpy), None), "__cpu_features__", None)
        if features and (llvmlite := importlib.util.find_spec("llvmlite")) and llvmlite.origin:
            installed = llvmlite.origin, os.stat(llvmlite.origin).st_mtime_ns
            return repr((core, features, *map(_auxiliary_value, (AT_HWCAP, AT_HWCAP2)), installed))
    return None


def host_processor() -> Processor:
    return Processor(*description()[:-1])


def compiler() -> str:
    return description()[-1]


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


def load_objects(*object_files: Blob) -> MachineCode:
    """Links object files into this process."""
    if sys.platform == "linux":
        elf = interrupts.import_late("delegate.backends.cpu.elf")
        with interrupts.suppress(elf.UnusualObjectError):
            return elf.LinkedObjects(object_files)
    return toolchain().load_objects(host_processor(), *map(bytes, object_files))


def load_for_ever(object_file: Blob) -> MachineCode:
    """Loads code that threads or the interpreter may still run after Python has finished."""
    return immortal(load_objects(object_file))


def _auxiliary_value(kind: int) -> int:
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(kind)
