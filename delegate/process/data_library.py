"""Writes a shared library that has no code, and exports one block of zeros for Python to fill."""

import struct

PAGE = 1 << 16  # the largest that Linux uses
HEADER, SEGMENT, SYMBOL = map(struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ"))
SHARED_OBJECT, GLOBAL_OBJECT, READ_WRITE = 3, 0x11, 6
LOAD, DYNAMIC, STACK = 1, 2, 0x6474E551
HASH, STRINGS, SYMBOLS, STRINGS_SIZE, SYMBOL_SIZE = 4, 5, 6, 10, 11
SEGMENTS, DYNAMIC_BYTES = 3, 6 * 16


def data_library(symbol: str, nbytes: int) -> bytes:
    """The bytes of a 64-bit ELF file for this processor.

    No part of it is executable, so it loads from a file system that is mounted `noexec`.
    """
    with open("/proc/self/exe", "rb") as program:
        _, _, machine, _, _, _, _, flags, *_ = HEADER.unpack(program.read(HEADER.size))
    dynamic = HEADER.size + SEGMENTS * SEGMENT.size
    symbols = dynamic + DYNAMIC_BYTES
    data = symbols + 2 * SYMBOL.size
    hashes = data + nbytes + -nbytes % 8
    table = struct.pack("<5I", 1, 2, 1, 0, 0)  # one bucket, whose chain is our symbol alone
    strings, names = hashes + len(table), f"\0{symbol}\0".encode()
    end = strings + len(names)
    tags = HASH, hashes, STRINGS, strings, SYMBOLS, symbols, STRINGS_SIZE, len(names)
    start = b"\x7fELF\2\1\1", SHARED_OBJECT, machine, 1, 0, HEADER.size, 0, flags
    parts = [
        HEADER.pack(*start, HEADER.size, SEGMENT.size, SEGMENTS, 0, 0, 0),
        SEGMENT.pack(LOAD, READ_WRITE, 0, 0, 0, end, end, PAGE),
        SEGMENT.pack(DYNAMIC, READ_WRITE, *[dynamic] * 3, DYNAMIC_BYTES, DYNAMIC_BYTES, 8),
        SEGMENT.pack(STACK, READ_WRITE, 0, 0, 0, 0, 0, 16),  # or every stack would be executable
        struct.pack("<12Q", *tags, SYMBOL_SIZE, SYMBOL.size, 0, 0),
        bytes(SYMBOL.size) + SYMBOL.pack(1, GLOBAL_OBJECT, 0, 1, data, nbytes),
        bytes(hashes - data),
    ]
    return b"".join([*parts, table, names])
