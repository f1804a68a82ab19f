"""A plan is a lowered partition: launches and allocations, with nothing left in it about ops."""

from dataclasses import dataclass, field

from delegate.codegen.kernel import Kernel, Storage
from delegate.executable import Block, Layer, TensorInfo
from delegate.executable.weights import Blob
from delegate.symbolic.constraints import Constraints, Stage


@dataclass(eq=False)
class Allocation:
    """Device memory that has a size but no place yet."""

    nbytes: int
    storage: Storage = Storage.UINT8
    constant: Blob | None = None
    slack: int = 0  # bytes past its end that a kernel reads and ignores
    zero_copy: bool = True  # whether the caller's own memory may stand for it
    digest: str = ""  # of a constant that other plans may share


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    allocations: tuple[Allocation, ...]  # one for each of the kernel's bindings
    arguments: tuple[int, ...]
    # The rest is for a resizable plan.
    needed: int = 1  # or zero, for the shapes at which it does not run
    repeat: tuple[int, int] | None = None  # how many launches from here on repeat, and how often
    counts: bool = False  # whether its first argument is the turn of its repeat


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    inputs: list[Allocation] = field(default_factory=list)
    outputs: list[Allocation] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)  # all but the last
    # Words that start each call as zero, and that kernels set to tell the host something.
    status: Allocation = field(
        default_factory=lambda: Allocation(0, Storage.INT32, zero_copy=False)
    )
    errors: dict[str, int] = field(default_factory=dict)  # the word of each error message
    range_flags: dict[int, int] = field(default_factory=dict)  # each float16 tensor's first word
    constraints: Constraints | None = None  # if it is resizable
    stages: dict[Stage, int] = field(default_factory=dict)  # the block at which each starts
    # Each part of a loop's state that may start empty, and how many launches come before the loop.
    carried: dict[Allocation, int] = field(default_factory=dict)
    assignments: list[tuple[int, int, int]] = field(default_factory=list)  # as an executable's
    float16: bool = False  # whether any tensor may be stored that way
    input_tensors: list[TensorInfo] = field(default_factory=list)
    output_tensors: list[TensorInfo] = field(default_factory=list)

    def add_failure(self, message: str) -> int:
        if message not in self.errors:
            self.errors[message] = self._reserve(1)
        return self.errors[message]

    def watch(self, tensor_index: int, words: int) -> int:
        if tensor_index not in self.range_flags:
            self.range_flags[tensor_index] = self._reserve(words)
        return self.range_flags[tensor_index]

    def add_condition(self) -> int:
        return self._reserve(1)

    def end_block(self, condition: int | None = None) -> int:
        """Ends a block and returns its number. It leads to the next, unless `aim` changes that."""
        self.blocks.append(Block(len(self.launches), len(self.blocks) + 1, condition))
        return len(self.blocks) - 1

    def aim(self, block: int, target: int) -> None:
        self.blocks[block] = self.blocks[block]._replace(target=target)

    def _reserve(self, words: int) -> int:
        first = self.status.nbytes // Storage.INT32.itemsize
        self.status.nbytes += words * Storage.INT32.itemsize
        return first
