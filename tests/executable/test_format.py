"""The bytes of an executable, against the layout in docs/executable.md."""

import dataclasses
import hashlib
import re
import struct

import pytest

from delegate.executable import Block, Executable, Layer, Place, Repeat, Step, TensorInfo
from delegate.executable.format import TABLES, VERSION, FormatError, parse, serialise
from delegate.executable.formulas import Formula, Operator
from tests.support import ROOT

WEIGHTS = bytes(range(256))
EXAMPLE = Executable(
    platform="vulkan 1000",
    code=[b"first", b"second"],
    symbols=["one", "two"],
    runtime_library=b"library",
    steps=[Step(1, 70, 64, 2**40, [Place(0, 0, 256), Place(2, 0, 256)], (5, -6))],
    blocks=[Block(1, 2, 0), Block(1, 0)],
    buffer_sizes=[512, 256, 256],
    zero_copy_buffers=1,
    constants=[(Place(1, 0, 256), b"bias"), (Place(2, 0, 256), WEIGHTS)],
    digests={2: "abc"},
    inputs=[Place(0, 0, 6), Place(0, 256, 20)],
    outputs=[Place(0, 0, 8), Place(0, 256, 20)],
    input_tensors=[TensorInfo(3, "int8", (2, 3), (0.5, 0.1), (-1, 2), 1, 1, "", b"")],
    output_tensors=[TensorInfo(-1, "float32", (), (), (), 0, 1, "état", b"\0\0\x80?")],
    errors={1: "node 4 (GATHER) has an index out of range"},
    range_flags={9: 2},
    float16=True,
    is_resizable=True,
    layers=[Layer((4, 5), ("CONV_2D", "ADD"), 1, 100, 200, "mali, 4x4")],
    driver_binary=b"binary",
    formulas=[Formula(Operator.EXTENT, 0, 1), Formula(Operator.CONSTANT, -3)],
    guards=[(-1, 0)],
    assignments=[(0, 1, 0)],
    repeats=[Repeat(0, 1, 1, (0,))],
)
CONTENT = b"".join(serialise(EXAMPLE))
# A change to these bytes is a new version of the format.
DIGESTS = {3: "e65dc3595211ac8c"}


@pytest.mark.parametrize("field", [each.name for each in dataclasses.fields(Executable)])
def test_every_field_comes_back(field):
    assert getattr(parse(CONTENT), field) == getattr(EXAMPLE, field)


def test_the_bytes_change_only_with_the_version():
    assert hashlib.sha256(CONTENT).hexdigest()[:16] == DIGESTS[VERSION]


def test_the_documented_layout_finds_the_rows():
    text = (ROOT / "docs/executable.md").read_text()
    documented = re.findall(r"^\| (\d+) \| `(\w+)` \| `(\w+)` \|", text, re.MULTILINE)
    assert documented == [(str(at), *each) for at, each in enumerate(TABLES.items())]
    assert struct.unpack_from("<8s2q", CONTENT) == (b"DELEGATE", VERSION, len(CONTENT))

    def words(offset, length):
        assert offset % 8 == 0
        return struct.unpack_from(f"<{length // 8}q", CONTENT, offset)

    steps, constants, errors = (words(*words(24 + 16 * table, 16)) for table in (5, 4, 11))
    assert steps[:4] == (1, 70, 64, 2**40) and words(*steps[6:]) == (5, -6)
    assert words(*steps[4:6]) == (0, 0, 256, 2, 0, 256)
    offset, length = constants[8:]
    assert offset % 64 == 0 and CONTENT[offset : offset + length] == WEIGHTS
    assert CONTENT[errors[1] :][: errors[2]].decode() == EXAMPLE.errors[errors[0]]


def test_shared_weights_can_be_kept_elsewhere():
    lean = b"".join(serialise(EXAMPLE, with_weights=False))
    assert WEIGHTS not in lean and parse(lean, {"abc": WEIGHTS}.get) == EXAMPLE
    with pytest.raises(FormatError, match="the weights abc are missing"):
        parse(lean, {}.get)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an executable"),
        (b"TFL3" + CONTENT[4:], "not an executable"),
        (CONTENT[:8] + struct.pack("<q", 99) + CONTENT[16:], "has version 99"),
        (CONTENT[:-1], "should have"),
        (CONTENT[:24] + struct.pack("<q", len(CONTENT)) + CONTENT[32:], "does not have"),
        (CONTENT[:32] + struct.pack("<q", 8) + CONTENT[40:], "ends within a row"),
    ],
    ids=["empty", "another file", "a later version", "cut short", "a bad offset", "a bad length"],
)
def test_other_bytes_are_refused(content, message):
    with pytest.raises(FormatError, match=message):
        parse(content)
