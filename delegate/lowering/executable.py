"""A partition compiled for one device. It is plain data, so that it can be cached."""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from delegate.executable.weights import Blob
from delegate.lowering.memory import MemoryLayout, Place
from delegate.lowering.plan import Allocation, Block, Layer, Plan

__all__ = ["Blob", "Executable", "Step"]

HEADER_LENGTH = struct.Struct("<Q")


class Step(NamedTuple):
    """One launch."""

    function: int
    threads: int
    group_size: int
    effort: int  # roughly, in processor cycles
    places: Sequence[Place]  # one for each binding
    arguments: Sequence[int]

    @property
    def groups(self) -> int:
        return -(-self.threads // self.group_size)


@dataclass(frozen=True)
class Executable:
    code: Sequence[Blob]  # in whatever form the device's `compile` gives
    steps: Sequence[Step]
    buffer_sizes: Sequence[int]
    lent: int  # see MemoryLayout
    constants: Sequence[tuple[Place, Blob]]
    inputs: Sequence[Place]  # unpadded. The last input and the last output are the status words.
    outputs: Sequence[Place]
    layers: Sequence[Layer]
    failures: dict[str, int]  # see Plan
    watched: dict[int, int]
    jumps: Sequence[Block] = ()  # the runtime follows them, by ranges of steps
    digests: Sequence[tuple[int, str]] = ()  # of the buffers that other executables may share
    is_uneven: bool = False  # see Plan

    @property
    def shared_weights(self) -> dict[int, tuple[str, Blob]]:
        """The digest and content of each constant that fills such a buffer, by that buffer."""
        contents = {place.buffer: content for place, content in self.constants}
        return {buffer: (digest, contents[buffer]) for buffer, digest in self.digests}

    @property
    def own_constants(self) -> list[tuple[Place, Blob]]:
        shared = dict(self.digests)
        return [(at, content) for at, content in self.constants if at.buffer not in shared]

    @property
    def blocks(self) -> list[Block]:
        return [*self.jumps, Block(len(self.steps), len(self.jumps) + 1)]

    @classmethod
    def link(
        cls, plan: Plan, layout: MemoryLayout, code: Sequence[Blob], functions: Sequence[int]
    ) -> "Executable":
        def unpadded(allocations: list[Allocation]) -> list[Place]:
            return [layout.places[each]._replace(nbytes=each.nbytes) for each in allocations]

        steps = [
            Step(
                function,
                launch.kernel.threads,
                launch.kernel.group_size,
                launch.kernel.effort,
                [layout.places[allocation] for allocation in launch.allocations],
                launch.arguments,
            )
            for launch, function in zip(plan.launches, functions, strict=True)
        ]
        constants = [(at, each.constant) for each, at in layout.places.items() if each.constant]
        memory = layout.buffer_sizes, layout.lent, constants
        ends = unpadded(plan.inputs), unpadded(plan.outputs)
        digests = [(at.buffer, each.digest) for each, at in layout.places.items() if each.digest]
        status = plan.failures, plan.watched
        jumps, uneven = plan.blocks, plan.is_uneven
        return cls(code, steps, *memory, *ends, plan.layers, *status, jumps, digests, uneven)

    def serialise(self) -> list[Blob]:
        """The length of a JSON header, the header, then the code and its own constants."""
        fields = vars(self) | {
            "code": [len(blob) for blob in self.code],
            "constants": [(place, len(blob)) for place, blob in self.own_constants],
            "watched": list(self.watched.items()),
        }
        header = json.dumps(fields).encode()
        blobs = [*self.code, *(blob for _, blob in self.own_constants)]
        return [HEADER_LENGTH.pack(len(header)), header, *blobs]

    @classmethod
    def parse(
        cls, content: memoryview, find_weights: Callable[[str], Blob | None]
    ) -> "Executable | None":
        """None if some of its weights are gone."""

        def take(length: int) -> memoryview:
            nonlocal content
            taken, content = content[:length], content[length:]
            return taken

        fields = json.loads(bytes(take(*HEADER_LENGTH.unpack(take(HEADER_LENGTH.size)))))
        shared: list[tuple[Place, Blob]] = []
        for buffer, digest in fields["digests"]:
            if (weights := find_weights(digest)) is None:
                return None
            shared.append((Place(buffer, 0, len(weights)), weights))
        steps = [Step(*step) for step in fields["steps"]]
        return cls(
            code=[take(length) for length in fields["code"]],
            steps=[step._replace(places=[Place(*at) for at in step.places]) for step in steps],
            buffer_sizes=fields["buffer_sizes"],
            lent=fields["lent"],
            constants=[(Place(*at), take(length)) for at, length in fields["constants"]] + shared,
            inputs=[Place(*at) for at in fields["inputs"]],
            outputs=[Place(*at) for at in fields["outputs"]],
            layers=[
                Layer(tuple(nodes), tuple(ops), *rest) for nodes, ops, *rest in fields["layers"]
            ],
            failures=fields["failures"],
            watched=dict(fields["watched"]),
            jumps=[Block(*block) for block in fields["jumps"]],
            digests=[(buffer, digest) for buffer, digest in fields["digests"]],
            is_uneven=fields["is_uneven"],
        )
