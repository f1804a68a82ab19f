"""Gives each tensor of a plan its storage type and its allocation, and pools small constants.

The `Allocator` serves a whole plan. A `ConstantPool` packs one kernel's constants into one binding,
since a device may allow only four.
"""

from collections.abc import Sequence

import numpy as np

from delegate.codegen.builder import KernelBuilder
from delegate.codegen.kernel import Binding, Storage, View
from delegate.executable.weights import SMALLEST_SHARED, Blob, WeightStore
from delegate.graph import Array, Tensor, derive
from delegate.graph.limits import check_tensor
from delegate.graph.provenance import note_pooled, pooled
from delegate.lowering.pieces import cut, piece_bytes
from delegate.lowering.plan import Allocation
from delegate.lowering.storage import STORAGE, stored_bytes, to_storage
from delegate.targets.target import Limits

ALIGNMENT = 64  # bytes, the widest vector


class Allocator:
    """Keeps the allocations of one plan's tensors and constants."""

    def __init__(self, limits: Limits, store: WeightStore | None = None) -> None:
        self.float16: set[Tensor] = set()  # float32 tensors that are stored as float16
        self.exposed: set[Tensor] = set()  # the interpreter reads or writes these
        self.piece_bytes = piece_bytes(limits)
        self._wants_unsigned = limits.integer_products.is_x86
        self._allocations: dict[Tensor, Allocation] = {}
        self._store, self._constants = store, dict[bytes | str, Allocation]()
        self._pieces: dict[Allocation, list[Allocation]] = {}

    def of(self, tensor: Tensor) -> Allocation:
        if tensor not in self._allocations:
            check_tensor(tensor.dtype, tensor.shape)  # an op's own scratch tensors too
            storage = self._preferred_storage(tensor)
            self._allocations[tensor] = Allocation(stored_bytes(tensor, storage), storage)
        return self._allocations[tensor]

    def constant(self, parts: Sequence[Blob]) -> Allocation:
        """The allocation for a constant's bytes, which equal constants share.

        A large one goes to the store at once, so that they never are all in memory.
        """
        if self._store and sum(map(len, parts)) >= SMALLEST_SHARED:
            digest, kept = self._store(parts)
            note_pooled(kept, parts)
            shared = Allocation(len(kept), constant=kept, digest=digest)
            return self._constants.setdefault(digest, shared)
        content = pooled(parts)
        return self._constants.setdefault(content, Allocation(len(content), constant=content))

    def constant_in_pieces(self, content: Blob) -> Allocation:
        """The allocation for a constant that may be past the device's buffer limit.

        Only its pieces can be bound.
        """
        whole, size = Allocation(len(content)), self.piece_bytes
        slices = (content[start : start + size] for start in range(0, len(content), size))
        self._pieces[whole] = [self.constant([each, padding_after(each)]) for each in slices]
        return whole

    def pieces(self, whole: Allocation) -> list[Allocation]:
        """The pieces in which an allocation is bound.

        There is just one, the allocation itself, unless it is past the device's limit.
        """
        if whole not in self._pieces:
            self._pieces[whole] = cut(whole, self.piece_bytes)
        return self._pieces[whole]

    def share(self, output: Tensor, source: Tensor) -> bool:
        """Gives the output the source's allocation, if that is stored as the output may be."""
        shared = self.of(source)
        if shared.storage not in (STORAGE[output.dtype], self._preferred_storage(output)):
            return False
        self._allocations[output] = shared
        return True

    def identify(self, tensor: Tensor, other: Tensor) -> None:
        """Makes a tensor of our own another name for one of its type."""
        self._allocations[tensor] = self.of(other)

    def _preferred_storage(self, tensor: Tensor) -> Storage:
        if tensor.dtype == "int8" and self._wants_unsigned and tensor not in self.exposed:
            return Storage.UINT8  # with 128 added
        return Storage.FLOAT16 if tensor in self.float16 else STORAGE[tensor.dtype]


def constant_bytes(data: Array) -> memoryview:
    return derive.contiguous(to_storage(data)).reshape(-1).view(np.uint8).data


def padding_after(content: Blob) -> bytes:
    return bytes(-len(content) % ALIGNMENT)


class ConstantPool:
    """One kernel's constants, packed into a single binding."""

    def __init__(self, k: KernelBuilder, max_bytes: int) -> None:
        self._k, self._max_bytes, self._size = k, max_bytes, 0
        self.parts: list[Blob] = []
        self.binding: Binding | None = None

    def add(self, content: Blob, storage: Storage) -> View | None:
        """Appends a constant and gives a view of it, or None if it does not fit."""
        start, padding = self._size, padding_after(content)
        if (end := start + len(content) + len(padding)) > self._max_bytes:
            return None
        self.binding, self._size = self.binding or self._k.bind(False, constant=True), end
        self.parts += content, padding
        return View(self.binding, storage, start)
