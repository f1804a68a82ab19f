"""Finds a tensor's elements, and the plan's status words, among one kernel's bindings.

Positions are row-major.
"""

from dataclasses import replace

from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index
from delegate.codegen.integer_products import WORD
from delegate.codegen.kernel import Binding, Space, Storage, View
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, literal, stack
from delegate.graph import Array, Tensor
from delegate.lowering import halves
from delegate.lowering.allocator import Allocator, ConstantPool, constant_bytes
from delegate.lowering.pieces import PiecedView
from delegate.lowering.plan import Allocation, Plan
from delegate.lowering.storage import STORAGE, load_sub_byte, stored_size, to_storage

AnyView = View | PiecedView


def _is_shifted(tensor: Tensor, view: AnyView) -> bool:
    return tensor.dtype == "int8" and view.storage is Storage.UINT8


def _is_emulated(tensor: Tensor, view: AnyView) -> bool:
    return tensor.dtype == "float16" and view.storage is Storage.INT16


def _word_of(elements: list[Value]) -> Value:
    *low, top = elements
    base = 256 ** (WORD // len(elements))
    word: Value = (top & base - 1 ^ base // 2) - base // 2  # signed, so nothing overflows
    for element in reversed(low):
        word = word * base + (element & base - 1)
    return word


class Addressing:
    """Loads and stores tensors for one kernel, and binds their memory as it is first used."""

    def __init__(self, k: KernelBuilder, allocator: Allocator) -> None:
        self._k, self._allocator = k, allocator
        self._pool = ConstantPool(k, allocator.piece_bytes)
        self._bound: dict[Allocation, Binding] = {}
        self._constants: dict[Tensor, AnyView] = {}
        self._tables: dict[object, Tensor] = {}
        self._private: dict[Tensor, tuple[View, Index]] = {}  # and the position that it starts at

    def load(self, tensor: Tensor, position: Index, lanes: int) -> Value:
        if tensor.is_sub_byte:
            words, _ = self._locate(tensor, position, writable=False)
            return load_sub_byte(words.load, tensor, position, lanes)
        if tensor.size == 0 or (tensor.data is not None and stored_size(tensor) == 1):
            only = to_storage(tensor.data).item() if tensor.size and tensor.data is not None else 0
            return literal(only, STORAGE[tensor.dtype].arithmetic, lanes)
        view, index = self._locate(tensor, position, writable=False)
        value = view.load(index, lanes)
        if _is_emulated(tensor, view):
            return halves.from_int16(value)
        return value - 128 if _is_shifted(tensor, view) else value

    def load_words(self, tensor: Tensor, position: Index, lanes: int = 1) -> Value:
        """Loads four bytes of elements into each lane, as they lie in the tensor's allocation."""
        view, index = self._locate(tensor, position, writable=False)
        per_word = WORD // view.storage.itemsize
        if isinstance(view, View) and self._k.limits.unaligned_loads:
            return view.load_words(index, lanes)
        if isinstance(view, View) and index.is_multiple_of(per_word):
            return replace(view, storage=Storage.INT32).load(index // per_word, lanes)
        starts = (index + lane * per_word for lane in range(lanes))
        return stack([_word_of([view.load(at + i) for i in range(per_word)]) for at in starts])

    def store(self, tensor: Tensor, position: Index, value: Value) -> Storage:
        """Stores elements of a tensor, and returns the storage type that they took."""
        view, index = self._locate(tensor, position, writable=True)
        stored = value + 128 if _is_shifted(tensor, view) else value
        stored = halves.to_int16(stored) if _is_emulated(tensor, view) else stored
        if view.storage is Storage.FLOAT16 and self._k.schedule.truncates_halves:
            stored = halves.for_truncating(stored)
        if isinstance(view, PiecedView):
            view.store(self._k, index, stored)
        else:
            self._k.store(view, index, stored)
        return view.storage

    def prefetch(self, tensor: Tensor, position: Index) -> None:
        view, index = self._locate(tensor, position, writable=False)
        if isinstance(view, View):
            self._k.prefetch(view, index)

    def table(self, data: Array) -> Tensor:
        """A constant that the kernel holds once, however many of its vectors ask for it."""
        return self._tables.setdefault((data.dtype, data.tobytes()), Tensor.constant(data))

    def allow_overread(self, tensor: Tensor, elements: int) -> None:
        allocation = self._allocator.of(tensor)
        allocation.slack = max(allocation.slack, elements * allocation.storage.itemsize)

    def keep_private(self, tensor: Tensor, start: Index, size: int) -> None:
        """Moves a part of a tensor into the thread's own memory, for the rest of the kernel."""
        storage = self._allocator.of(tensor).storage
        self._private[tensor] = self._k.array(Space.PRIVATE, storage, size), start

    @property
    def constants(self) -> list[Tensor]:
        """The kernel's constant tensors, in the order in which they lie in the pool."""
        return list(self._constants)

    def binding(self, allocation: Allocation, writable: bool) -> Binding:
        if allocation not in self._bound:
            self._bound[allocation] = self._k.bind(writable, allocation.constant is not None)
        return self._bound[allocation]

    def allocations(self) -> tuple[Allocation, ...]:
        """The allocation for each of the finished kernel's bindings."""
        by_slot = {binding.slot: allocation for allocation, binding in self._bound.items()}
        if self._pool.binding:
            by_slot[self._pool.binding.slot] = self._allocator.constant(self._pool.parts)
        return tuple(by_slot[slot] for slot in range(len(by_slot)))

    def _locate(self, tensor: Tensor, position: Index, writable: bool) -> tuple[AnyView, Index]:
        if tensor in self._private:
            view, start = self._private[tensor]
            return view, position - start
        if tensor.data is None:
            allocation = self._allocator.of(tensor)
            return self._view(allocation, self._usable(allocation.storage), writable), position
        if tensor not in self._constants:
            content, storage = constant_bytes(tensor.data), self._usable(STORAGE[tensor.dtype])
            self._constants[tensor] = self._pool.add(content, storage) or self._view(
                self._allocator.constant_in_pieces(content), storage, writable=False
            )
        return self._constants[tensor], position

    def _usable(self, storage: Storage) -> Storage:
        lacking = storage is Storage.FLOAT16 and not self._k.limits.float16
        return Storage.INT16 if lacking else storage

    def _view(self, whole: Allocation, storage: Storage, writable: bool) -> AnyView:
        pieces = self._allocator.pieces(whole)

        def view_of(number: int) -> View:
            return View(self.binding(pieces[number], writable), storage)

        if len(pieces) == 1:
            return view_of(0)
        return PiecedView(view_of, len(pieces), self._allocator.piece_bytes, storage)


class StatusWriter:
    """Lets a kernel tell the host something, by setting an error flag or another status word."""

    def __init__(self, k: KernelBuilder, addressing: Addressing, plan: Plan) -> None:
        self._k, self._addressing, self.plan = k, addressing, plan

    def fail_when(self, condition: Value, message: str) -> None:
        self.set_when(condition, Index(self.plan.add_failure(message)))

    def set_when(self, condition: Value, word: Index) -> None:
        with self._k.when(condition):
            self.store(word, literal(1, INT32))

    def store(self, word: Index, value: Value) -> None:
        view = View(self._addressing.binding(self.plan.status, writable=True), Storage.INT32)
        self._k.store(view, word, value)
