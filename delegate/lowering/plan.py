"""A lowered partition, with nothing left in it about ops."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from delegate.codegen.kernel import Kernel, Storage
from delegate.executable.weights import Blob


@dataclass(eq=False)
class Allocation:
    """Device memory that has a size but no place yet."""

    nbytes: int
    storage: Storage = Storage.UINT8
    constant: Blob | None = None
    slack: int = 0  # bytes past its end that a kernel reads and ignores
    lendable: bool = True  # whether the caller's own memory may stand for it
    digest: str = ""  # of a constant that other plans may share


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    allocations: tuple[Allocation, ...]  # one for each of the kernel's bindings
    arguments: tuple[int, ...]


class Layer(NamedTuple):
    """A node and those fused with it, for the profile."""

    nodes: tuple[int, ...]
    ops: tuple[str, ...]
    launches: int
    operations: int
    nbytes: int  # of the memory that its launches touch
    schedule: str


class Block(NamedTuple):
    """The launches from the block before it up to `end`, and what runs after them.

    That is the next block if the condition's status word is set, and otherwise the target.
    A call ends on the number past its last block.
    """

    end: int
    target: int
    condition: int | None = None


def spans_of(blocks: Sequence[Block]) -> list[range]:
    return list(map(range, [0, *(block.end for block in blocks)], (x.end for x in blocks)))


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    inputs: list[Allocation] = field(default_factory=list)
    outputs: list[Allocation] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)  # all but the last
    # Words that start each call as zero, and that kernels set to tell the host something.
    status: Allocation = field(default_factory=lambda: Allocation(0, Storage.INT32, lendable=False))
    failures: dict[str, int] = field(default_factory=dict)  # the word of each error message
    watched: dict[int, int] = field(default_factory=dict)  # each float16 tensor's first word
    is_uneven: bool = False  # most of a launch's threads may find that they are not needed

    def add_failure(self, message: str) -> int:
        if message not in self.failures:
            self.failures[message] = self._reserve(1)
        return self.failures[message]

    def watch(self, tensor_index: int, words: int) -> int:
        if tensor_index not in self.watched:
            self.watched[tensor_index] = self._reserve(words)
        return self.watched[tensor_index]

    def add_condition(self) -> int:
        return self._reserve(1)

    def end_block(self, condition: int | None = None) -> int:
        """Gives the block's number. It leads to the next, until `aim` gives it another target."""
        self.blocks.append(Block(len(self.launches), len(self.blocks) + 1, condition))
        return len(self.blocks) - 1

    def aim(self, block: int, target: int) -> None:
        self.blocks[block] = self.blocks[block]._replace(target=target)

    def _reserve(self, words: int) -> int:
        first = self.status.nbytes // Storage.INT32.itemsize
        self.status.nbytes += words * Storage.INT32.itemsize
        return first
