"""The one way for a kernel to read device memory that it writes."""

from delegate.codegen.index import Index
from delegate.codegen.kernel import View
from delegate.codegen.values import Value
from delegate.graph import Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.pieces import PiecedView
from delegate.lowering.tensor_kernel import TensorKernel


def reload(lowering: Lowering, k: TensorKernel, tensor: Tensor, at: Index, lanes: int) -> Value:
    """Loads elements of a tensor that the kernel also writes.

    Its elements must have 32 bits, and no other thread of the launch may write these ones.
    """
    allocator = lowering.allocator
    storage, pieces = allocator.of(tensor).storage, allocator.pieces(allocator.of(tensor))

    def view_of(number: int) -> View:
        return k.rereading(View(k.memory.binding(pieces[number], writable=True), storage))

    if len(pieces) == 1:
        return view_of(0).load(at, lanes)
    return PiecedView(view_of, len(pieces), allocator.piece_bytes, storage).load(at, lanes)
