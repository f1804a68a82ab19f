"""Redirects one loaded library's calls to a C function, through its global offset table."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from pathlib import Path

from delegate.process import interrupts

LINK_MAP_REQUEST = 2  # RTLD_DI_LINKMAP
# Tags of the dynamic section. Each table of relocations has one for its place and one for its size.
STRINGS, SYMBOLS, RELOCATIONS = 5, 6, ((7, 8), (23, 2))
SYMBOL_BYTES = 24


class _LinkMap(ctypes.Structure):
    _fields_ = (("base", c_uint64), ("name", c_void_p), ("dynamic", c_uint64))


class _Relocation(ctypes.Structure):
    _fields_ = (("at", c_uint64), ("type", c_uint32), ("symbol", c_uint32), ("addend", c_uint64))


@contextmanager
def interposed(library: str, function: str, replacement: int) -> Iterator[None]:
    """Makes an ELF library call the replacement's address for a function, until the block ends.

    Other libraries are not affected. If this one is not loaded, nothing is changed.
    """
    slots: list[int] = []
    with interrupts.suppress(OSError):
        slots = _slots(ctypes.CDLL(library, os.RTLD_NOLOAD), function.encode())
    with ExitStack() as undoing:
        for slot in slots:
            with interrupts.suppress(OSError):  # a sandbox may hide /proc, or forbid mprotect
                undoing.callback(_exchange, slot, _exchange(slot, replacement))
        yield


def _slots(library: ctypes.CDLL, function: bytes) -> list[int]:
    """The words in which the library keeps an imported function's address."""
    found = ctypes.POINTER(_LinkMap)()
    if library.dlinfo(c_void_p(library._handle), LINK_MAP_REQUEST, byref(found)):
        return []
    base, entry, tags = found.contents.base, found.contents.dynamic, dict[int, int]()
    while (pair := (c_uint64 * 2).from_address(entry))[0]:
        tags[pair[0]], entry = pair[1], entry + sizeof(pair)

    def address(tag: int) -> int:
        return tags[tag] if tags[tag] >= base else base + tags[tag]  # only glibc adds the base

    def name(symbol: int) -> bytes:
        offset = c_uint32.from_address(address(SYMBOLS) + symbol * SYMBOL_BYTES).value
        return ctypes.string_at(address(STRINGS) + offset)

    tables = (
        (_Relocation * (tags[size] // sizeof(_Relocation))).from_address(address(place))
        for place, size in RELOCATIONS
        if place in tags
    )
    return [base + x.at for table in tables for x in table if name(x.symbol) == function]


def _exchange(slot: int, value: int) -> int:
    """Stores a word and returns the old one. A hardened library's table is read-only."""
    word, is_writable = c_uint64.from_address(slot), _is_writable(slot)
    if not is_writable:
        _protect(slot, mmap.PROT_READ | mmap.PROT_WRITE)
    old, word.value = word.value, value
    if not is_writable:
        _protect(slot, mmap.PROT_READ)
    return old


def _is_writable(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, *_ = line.split()
        first, end = (int(each, 16) for each in span.split(b"-"))
        if first <= address < end:
            return b"w" in permissions
    return False


def _protect(address: int, permissions: int) -> None:
    page = c_void_p(address - address % mmap.PAGESIZE)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mprotect(page, c_size_t(mmap.PAGESIZE), c_int(permissions)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
