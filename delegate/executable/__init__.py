"""An executable is a partition compiled for one target, as plain data with no pointers.

It says all that a runtime needs: the code, the launches, the memory, the inputs and outputs, and
the text of each error. `format` turns it into bytes and back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from delegate.executable.formulas import Formula
from delegate.executable.weights import Blob

ALIGNMENT = 256  # the most that OpenGL may demand of a binding's offset
WHOLE_CALL = -1  # in place of a block's number


class Place(NamedTuple):
    """A range of bytes in one of the executable's buffers."""

    buffer: int
    offset: int
    nbytes: int  # for a kernel's binding, padded and never zero


class Step(NamedTuple):
    """One launch of a kernel."""

    function: int
    threads: int
    group_size: int
    effort: int  # roughly, in processor cycles
    places: Sequence[Place]  # one for each binding
    arguments: Sequence[int]

    @property
    def groups(self) -> int:
        return -(-self.threads // self.group_size)


class Block(NamedTuple):
    """A basic block: the steps from the block before it up to `end`, and a jump.

    The next block follows if the condition's status word is set, and otherwise the target does.
    A call ends on the number past its last block.
    """

    end: int
    target: int
    condition: int | None = None


def spans_of(blocks: Sequence[Block]) -> list[range]:
    return list(map(range, [0, *(block.end for block in blocks)], (x.end for x in blocks)))


class Repeat(NamedTuple):
    """Neighbouring steps of a resizable executable that run again and again, as an LSTM's do."""

    first: int
    end: int
    turns: int  # a register
    counting: Sequence[int]  # the steps whose first argument is the turn


class TensorInfo(NamedTuple):
    """The description of an input or an output."""

    tensor_index: int  # in the model's subgraph, or -1
    dtype: str
    shape: tuple[int, ...]
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    quantized_axis: int
    pieces: int  # how many places it takes: one, unless it is larger than a buffer
    variable: str  # the name of the state that it carries from call to call, if any
    first_value: bytes  # of that state, repeated until it is full; empty if it has none


class RangeFlag(IntEnum):
    """The status words of one float16 tensor. Each says what some thread's largest value was."""

    OVERFLOWED = 0
    TINY = 1
    HEALTHY = 2


class Layer(NamedTuple):
    """A node and those fused with it, for the profile."""

    nodes: tuple[int, ...]
    ops: tuple[str, ...]
    launches: int
    operations: int
    nbytes: int  # of the memory that its launches touch
    schedule: str


class Code(NamedTuple):
    """The kernels of one executable, in the form that its platform loads."""

    blobs: Sequence[Blob]  # object files, or source for a GPU's driver
    functions: Sequence[int]  # the number of each kernel's function
    symbols: Sequence[str] = ()  # the name of each function in the object files


@dataclass(frozen=True)
class Executable:
    """A compiled partition. docs/executable.md describes each field.

    One that has formulas takes many shapes, and has a register's number in place of each size: a
    step's threads, effort and arguments, a place's offset and length (except in `constants`), a
    buffer's size, a tensor's extents, and a layer's operations and bytes.
    """

    platform: str  # what the code is for; empty for another package's device
    code: Sequence[Blob]
    symbols: Sequence[str]
    runtime_library: Blob
    steps: Sequence[Step]
    blocks: Sequence[Block]
    buffer_sizes: Sequence[int]
    zero_copy_buffers: int  # so many come first that may be the caller's own memory
    constants: Sequence[tuple[Place, Blob]]
    digests: Mapping[int, str]  # of each buffer of weights that other executables may share
    inputs: Sequence[Place]  # unpadded. The last input and the last output are the status words.
    outputs: Sequence[Place]
    input_tensors: Sequence[TensorInfo]
    output_tensors: Sequence[TensorInfo]
    errors: Mapping[int, str]  # by the status word that is its error flag
    range_flags: Mapping[int, int]  # the first status word of each float16 tensor, by its index
    float16: bool  # whether a float output that is not finite calls for another try in float32
    is_resizable: bool  # its kernels take their sizes as arguments, and every shader is sliced
    layers: Sequence[Layer]
    driver_binary: Blob = b""  # what one driver made of the code, which saves it compiling again
    formulas: Sequence[Formula] = ()  # any that depend on a STATE come after the first STATE
    guards: Sequence[tuple[int, int]] = ()  # a block, and a register that must not be negative
    assignments: Sequence[tuple[int, int, int]] = ()  # a block, and a STATE and its next value
    repeats: Sequence[Repeat] = ()
