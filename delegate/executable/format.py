"""The bytes of an executable, laid out so that a C program can read them where they lie.

docs/executable.md gives the layout. A change to it, or to a field's meaning, takes a new VERSION.
"""

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from delegate.executable import Block, Executable, Layer, Place, Repeat, Step, TensorInfo
from delegate.executable.formulas import Formula, Operator
from delegate.executable.weights import Blob

MAGIC, VERSION = b"DELEGATE", 3
HEADER = struct.Struct("<8s2q")  # the magic, the version and the length of the whole
WORD_BYTES = 8
BLOB_ALIGNMENT = 64  # bytes, the widest vector
NONE = -1

# Each table's columns. "i" is one word, which holds an integer. The others are two words: the
# offset and the length in bytes of a "b"lob, of "t"ext, of an array of "w"ords or of "d"oubles.
TABLES = {
    "program": "tbbiii",
    "code": "b",
    "symbols": "t",
    "buffers": "it",
    "constants": "iiib",
    "steps": "iiiiww",
    "blocks": "iii",
    "inputs": "iii",
    "outputs": "iii",
    "input_tensors": "itwdwiitb",
    "output_tensors": "itwdwiitb",
    "errors": "it",
    "range_flags": "ii",
    "layers": "wtiiit",
    "formulas": "iii",
    "guards": "ii",
    "assignments": "iii",
    "repeats": "iiiw",
}
ARRAY_CODES = {"w": "q", "d": "d"}

Rows = Iterable[Sequence[Any]]


class FormatError(ValueError):
    """The bytes are not a whole executable of this version."""


def serialise(executable: Executable, with_weights: bool = True) -> list[Blob]:
    """The executable's bytes, in parts. Shared weights can be left out, for a store to keep."""
    x, writer = executable, _Writer()
    left_out = () if with_weights else x.digests
    flags = x.zero_copy_buffers, x.float16, x.is_resizable
    tables: dict[str, Rows] = {
        "program": [(x.platform, x.runtime_library, x.driver_binary, *flags)],
        "code": zip(x.code),
        "symbols": zip(x.symbols),
        "buffers": [(size, x.digests.get(at, "")) for at, size in enumerate(x.buffer_sizes)],
        "constants": [(*at, b"" if at.buffer in left_out else blob) for at, blob in x.constants],
        "steps": [(*y[:4], [*itertools.chain(*y.places)], y.arguments) for y in x.steps],
        "blocks": [(*y[:2], NONE if y.condition is None else y.condition) for y in x.blocks],
        "inputs": x.inputs,
        "outputs": x.outputs,
        "input_tensors": x.input_tensors,
        "output_tensors": x.output_tensors,
        "errors": x.errors.items(),
        "range_flags": x.range_flags.items(),
        "layers": [(y.nodes, "\n".join(y.ops), *y[2:]) for y in x.layers],
        "formulas": x.formulas,
        "guards": x.guards,
        "assignments": x.assignments,
        "repeats": x.repeats,
    }
    directory = [word for name in TABLES for word in writer.table(TABLES[name], tables[name])]
    return [HEADER.pack(MAGIC, VERSION, writer.length), _packed("q", directory), *writer.parts]


def parse(content: Blob, find_weights: Callable[[str], Blob | None] | None = None) -> Executable:
    """Reads an executable, whose blobs are then views of the content. Raises FormatError.

    `find_weights` gives the shared weights that were left out, by their digest.
    """
    content = memoryview(content)
    if len(content) < HEADER.size or content[: len(MAGIC)] != MAGIC:
        raise FormatError("this is not an executable")
    _, version, length = HEADER.unpack_from(content)
    if version != VERSION:
        raise FormatError(f"the executable has version {version}, and we read version {VERSION}")
    if length != len(content):
        raise FormatError(f"the executable should have {length:,} bytes, not {len(content):,}")
    directory = iter(struct.unpack_from(f"<{2 * len(TABLES)}q", content, HEADER.size))
    tables = {
        name: _rows(content, columns, _span(content, next(directory), next(directory)))
        for name, columns in TABLES.items()
    }
    ((platform, runtime_library, driver_binary, zero_copy, float16, resizable),) = tables["program"]
    digests = {at: digest for at, (_, digest) in enumerate(tables["buffers"]) if digest}

    def constant(buffer: int, offset: int, nbytes: int, blob: Blob) -> tuple[Place, Blob]:
        if buffer in digests and not blob:
            if not (found := find_weights and find_weights(digests[buffer])):
                raise FormatError(f"the weights {digests[buffer]} are missing")
            blob = found
        return Place(buffer, offset, nbytes), blob

    def step(*row: Any) -> Step:
        *sizes, places, arguments = row
        return Step._make((*sizes, [*map(Place, *(places[i::3] for i in range(3)))], arguments))

    return Executable(
        platform=platform,
        code=[blob for (blob,) in tables["code"]],
        symbols=[name for (name,) in tables["symbols"]],
        runtime_library=runtime_library,
        steps=[step(*row) for row in tables["steps"]],
        blocks=[Block(end, to, None if x == NONE else x) for end, to, x in tables["blocks"]],
        buffer_sizes=[size for size, _ in tables["buffers"]],
        zero_copy_buffers=zero_copy,
        constants=[constant(*row) for row in tables["constants"]],
        digests=digests,
        inputs=list(map(Place._make, tables["inputs"])),
        outputs=list(map(Place._make, tables["outputs"])),
        input_tensors=list(map(TensorInfo._make, tables["input_tensors"])),
        output_tensors=list(map(TensorInfo._make, tables["output_tensors"])),
        errors={word: text for word, text in tables["errors"]},  # noqa: C416
        range_flags={tensor: word for tensor, word in tables["range_flags"]},  # noqa: C416
        float16=bool(float16),
        is_resizable=bool(resizable),
        layers=[Layer(x, tuple(ops.split("\n")), *rest) for x, ops, *rest in tables["layers"]],
        driver_binary=driver_binary,
        formulas=[Formula(Operator(code), a, b) for code, a, b in tables["formulas"]],
        guards=list(map(tuple, tables["guards"])),
        assignments=list(map(tuple, tables["assignments"])),
        repeats=list(map(Repeat._make, tables["repeats"])),
    )


class _Writer:
    """Lays out whatever follows the directory of tables."""

    def __init__(self) -> None:
        self.parts: list[Blob] = []
        self.length = HEADER.size + 2 * WORD_BYTES * len(TABLES)

    def table(self, columns: str, rows: Rows) -> tuple[int, int]:
        cells = (pair for row in rows for pair in zip(columns, row, strict=True))
        return self._add(_packed("q", [word for cell in cells for word in self._words(*cell)]))

    def _words(self, column: str, value: Any) -> tuple[int, ...]:
        if column == "i":
            return (value,)
        if column == "b":
            return self._add(value, BLOB_ALIGNMENT)
        return self._add(value.encode() if column == "t" else _packed(ARRAY_CODES[column], value))

    def _add(self, blob: Blob, alignment: int = WORD_BYTES) -> tuple[int, int]:
        if not blob:
            return 0, 0
        padding = bytes(-self.length % alignment)
        self.parts += filter(None, (padding, blob))
        self.length += len(padding) + len(blob)
        return self.length - len(blob), len(blob)


def _packed(code: str, numbers: Sequence[Any]) -> bytes:
    return struct.pack(f"<{len(numbers)}{code}", *numbers)


def _span(content: memoryview, offset: int, length: int) -> memoryview:
    if not 0 <= offset <= offset + length <= len(content):
        raise FormatError("the executable refers to bytes that it does not have")
    return content[offset : offset + length]


def _rows(content: memoryview, columns: str, table: memoryview) -> list[list[Any]]:
    def value(column: str, words: Any) -> Any:
        if column == "i":
            return next(words)
        blob = _span(content, next(words), next(words))
        if column in ARRAY_CODES:
            return struct.unpack_from(f"<{len(blob) // WORD_BYTES}{ARRAY_CODES[column]}", blob)
        return str(blob, "utf-8", "replace") if column == "t" else blob

    row = struct.Struct(f"<{2 * len(columns) - columns.count('i')}q")
    if len(table) % row.size:
        raise FormatError("a table of the executable ends within a row")
    return [[value(x, words) for x in columns] for words in map(iter, row.iter_unpack(table))]
