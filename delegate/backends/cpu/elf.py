"""Links ELF object files into this process, so that code from the cache needs no LLVM."""

import ctypes
import mmap
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from delegate.executable.weights import Blob
from delegate.graph import Array

X86_64, AARCH64 = 62, 183
SYMBOL_TABLE, RELOCATIONS = 2, 4  # types of section
WRITTEN, ALLOCATED = 1, 2  # flags of a section
RELOCATION = np.dtype([("offset", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
# A stub jumps to the address in its second word. That word is also the symbol's entry in the GOT.
STUBS = {
    X86_64: struct.pack("<BBi2x", 0xFF, 0x25, 2),  # jmp [rip + 2]
    AARCH64: struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, . + 8; br x16
}
STUB_BYTES, GOT_ENTRY = 16, 8

Bits = Callable[
    [Array, Array], Array
]  # what goes into a word, given the target and its own address


def _distance(target: Array, place: Array) -> Array:
    return target - place


def _branch(target: Array, place: Array) -> Array:
    return (target - place) >> 2 & 0x3FFFFFF


def _page(target: Array, place: Array) -> Array:
    pages = (target >> 12) - (place >> 12)
    return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _in_page(shift: int) -> Bits:
    return lambda target, _: (target & 0xFFF) >> shift << 10


# By machine and type, as each machine's ABI numbers them: whether the target is the symbol's entry
# in the GOT, and the bits.
KINDS: dict[tuple[int, int], tuple[bool, Bits]] = {
    **{(X86_64, x): (False, _distance) for x in (2, 4)},
    **{(X86_64, x): (True, _distance) for x in (9, 41, 42)},
    (AARCH64, 261): (False, _distance),
    **{(AARCH64, x): (False, _branch) for x in (282, 283)},
    (AARCH64, 275): (False, _page),
    **{
        (AARCH64, x): (False, _in_page(shift))
        for x, shift in {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}.items()
    },
    (AARCH64, 311): (True, _page),
    (AARCH64, 312): (True, _in_page(3)),
}
LONGEST_BRANCH = 1 << 27

_process = ctypes.CDLL(None, use_errno=True)


class UnusualObjectError(Exception):
    """Raised for code that needs a complete linker."""


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Object:
    """An object file, with a place in the image for each section that it runs or reads."""

    def __init__(self, content: Blob, start: int) -> None:
        self._content = content
        magic, self._machine, table, count = struct.unpack_from("<6s12xH20xQ12xH", content)
        if magic != b"\x7fELF\2\1" or self._machine not in STUBS:
            raise UnusualObjectError("it is not ELF for x86-64 or arm64")
        rows = struct.iter_unpack("<IIQQQQIIQQ", content[table : table + 64 * count])
        self._sections, self._places = list(map(_Section._make, rows)), dict[int, int]()
        for number, section in enumerate(self._sections):
            if section.flags & (ALLOCATED | WRITTEN) == ALLOCATED:
                self._places[number] = start + -start % max(section.alignment, 1)
                start = self._places[number] + section.size
        (symbols,) = (each for each in self._sections if each.type == SYMBOL_TABLE)
        self._symbols = list(struct.iter_unpack("<IB1xHQ8x", self._bytes(symbols)))
        self._names = bytes(self._bytes(self._sections[symbols.link]))
        self._stubs = start + -start % STUB_BYTES
        self.end = self._stubs + len(self._symbols) * STUB_BYTES

    def load(self, image: mmap.mmap, base: int) -> dict[str, int]:
        """Writes it into the image at that address, and gives the addresses of its functions."""
        for number, place in self._places.items():
            section = self._sections[number]
            image[place : place + section.size] = self._bytes(section)
        targets, exported = np.zeros(len(self._symbols), np.int64), dict[str, int]()
        for number, (name, info, home, value) in enumerate(self._symbols):
            text, stub = self._names[name : self._names.index(0, name)].decode(), self._stub(number)
            if home in self._places:
                targets[number] = address = base + self._places[home] + value
                exported |= {text: address} if info >> 4 else {}
            elif text and not home:
                targets[number], address = base + stub, _imported(text)
            else:
                continue
            image[stub : stub + STUB_BYTES] = STUBS[self._machine] + struct.pack("<Q", address)
        words = np.ndarray(len(image) - 3, "<u4", image, strides=(1,))
        for section in self._sections:
            if section.type == RELOCATIONS and section.info in self._places:
                self._relocate(section, words, base, targets)
        return exported

    def _relocate(self, section: _Section, words: Array, base: int, targets: Array) -> None:
        relocations = np.frombuffer(self._bytes(section), RELOCATION)
        for kind in set(relocations["type"].tolist()):
            rows = relocations[relocations["type"] == kind]
            symbols, places = rows["symbol"].astype(np.int64), rows["offset"]
            if (self._machine, kind) not in KINDS or not targets[symbols].all():
                raise UnusualObjectError(f"it has a relocation of type {kind}")
            through_got, bits = KINDS[self._machine, kind]
            entries = base + self._stubs + symbols * STUB_BYTES + GOT_ENTRY
            target = (entries if through_got else targets[symbols]) + rows["addend"]
            places = places + self._places[section.info]
            words[places] |= bits(target, base + places).astype(np.uint32)

    def _stub(self, symbol: int) -> int:
        return self._stubs + symbol * STUB_BYTES

    def _bytes(self, section: _Section) -> Blob:
        return self._content[section.offset : section.offset + section.size]


def _imported(name: str) -> int:
    try:
        return ctypes.cast(_process[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise UnusualObjectError(f"the process has no {name}") from None


class LinkedObjects:
    """Loaded code, which stays in memory until it is closed."""

    def __init__(self, object_files: Sequence[Blob]) -> None:
        objects, end = [], 0
        for content in object_files:
            objects.append(_Object(content, end))
            end = objects[-1].end
        if end >= LONGEST_BRANCH:
            raise UnusualObjectError("it is too long for a branch to cross")
        self._image = image = mmap.mmap(-1, max(end, STUB_BYTES), flags=mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(image))
        self._addresses = {x: y for each in objects for x, y in each.load(image, base).items()}
        # On arm64, Linux also cleans the caches of a page that becomes executable.
        span = ctypes.c_void_p(base), ctypes.c_size_t(len(image))
        if _process.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "the system does not let this process run new code")

    def address_of(self, function: str) -> int:
        return self._addresses[function]

    def close(self) -> None:
        self._image.close()
