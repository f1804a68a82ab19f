"""A kernel's constants, which lie one after another and share one binding."""

from delegate.codegen.builder import KernelBuilder
from delegate.codegen.kernel import Binding, Storage, View
from delegate.graph import Array
from delegate.lowering.storage import to_storage

ALIGNMENT = 64  # bytes, the widest vector


def constant_bytes(data: Array) -> bytes:
    content = to_storage(data).tobytes()
    return content + bytes(-len(content) % ALIGNMENT)


class ConstantPool:
    def __init__(self, k: KernelBuilder, capacity: int) -> None:
        self._k, self._capacity = k, capacity
        self.content = bytearray()
        self.binding: Binding | None = None

    def add(self, content: bytes, storage: Storage) -> View | None:
        """None if there is no room."""
        start = len(self.content)
        if start + len(content) > self._capacity:
            return None
        self.binding = self.binding or self._k.bind(False, constant=True)
        self.content += content
        return View(self.binding, storage, start)
