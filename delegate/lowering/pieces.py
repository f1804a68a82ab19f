"""Memory that is past a device's buffer limit, kept in pieces that a kernel chooses between."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from delegate.codegen import maths
from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index
from delegate.codegen.kernel import Storage, View
from delegate.codegen.values import Condition, Value, literal, stack
from delegate.executable import ALIGNMENT
from delegate.graph import Array
from delegate.lowering.plan import Allocation
from delegate.sizes import ceil_div
from delegate.targets.target import Limits


def piece_bytes(limits: Limits) -> int:
    """The size of a piece on a device: its buffer limit, less an allocation's slack."""
    return (limits.buffer_bytes // ALIGNMENT - 1) * ALIGNMENT


def count_pieces(nbytes: int, size: int) -> int:
    """How many pieces hold some bytes. Only a tensor in one piece can have a symbolic size."""
    return 1 if nbytes <= size else ceil_div(int(nbytes), size)


def cut(whole: Allocation, size: int) -> list[Allocation]:
    if whole.nbytes <= size:
        return [whole]
    starts = range(0, nbytes := int(whole.nbytes), size)
    pieces = [Allocation(min(size, nbytes - start), whole.storage) for start in starts]
    pieces[-1].slack = ALIGNMENT
    return pieces


def cut_arrays(arrays: Sequence[Array], size: int) -> list[Array]:
    """Cuts arrays into views that match the pieces of a plan's inputs or outputs."""
    pieces: list[Array] = []
    for array in arrays:
        cuts = range(size, array.nbytes, size)
        pieces += np.split(np.frombuffer(array, np.uint8), cuts) if cuts else [array]
    return pieces


@dataclass(frozen=True)
class PiecedView:
    """A view of memory that lies in several pieces.

    A piece is bound only if some position can reach it.
    """

    view_of: Callable[[int], View]
    count: int
    piece_bytes: int
    storage: Storage

    def load(self, index: Index, lanes: int = 1) -> Value:
        if not index.is_multiple_of(lanes):  # it may lie across two pieces
            return stack([self.load(index + lane) for lane in range(lanes)])
        value = None
        for view, at, inside in self._candidates(index):
            loaded = view.load(at.or_zero(inside), lanes)
            value = loaded if value is None else maths.where(inside, loaded, value)
        return literal(0, self.storage.arithmetic, lanes) if value is None else value

    def store(self, k: KernelBuilder, index: Index, value: Value) -> None:
        if not index.is_multiple_of(value.lanes):
            for lane in range(value.lanes):
                self.store(k, index + lane, value.part(lane))
            return
        for view, at, inside in self._candidates(index):
            with k.when(inside):
                k.store(view, at, value)

    def _candidates(self, index: Index) -> Iterator[tuple[View, Index, Condition]]:
        length = self.piece_bytes // self.storage.itemsize
        for number in range(self.count):
            at = index - number * length
            if (inside := at.within(length)) is not False:
                yield self.view_of(number), at, inside
