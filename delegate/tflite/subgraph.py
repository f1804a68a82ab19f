"""One of the interpreter's subgraphs, seen through its TfLiteContext."""

import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from typing import Any

import numpy as np

from delegate.graph import Array, Shape
from delegate.partition.claim import Subset
from delegate.tflite import capi
from delegate.tflite.capi import InterpreterError

HIGHEST_PLAUSIBLE_CODE = 64  # of a type or an allocation type, with room for future ones


class Subgraph:
    """Calls the interpreter about one of its subgraphs.

    Tensors can move whenever the interpreter runs, so nothing about them is remembered.
    """

    def __init__(self, address: int) -> None:
        self.address = address
        self._context = capi.Context.from_address(address)

    def check_layout(self) -> None:
        """Raises InterpreterError unless TfLiteTensor has the struct layout that we know.

        It follows no pointer until the fields that hold none look as they should.
        """
        for index in range(self.tensor_count):
            tensor = self.tensor(index)
            plausible = (
                0 <= tensor.type < HIGHEST_PLAUSIBLE_CODE
                and 0 <= tensor.allocation_type < HIGHEST_PLAUSIBLE_CODE
                and (tensor.buffer_handle == -1 or tensor.delegate)
                and max(tensor.is_variable, tensor.data_is_stale) <= 1
            )
            if not plausible:
                raise InterpreterError(
                    "this interpreter's TfLiteTensor has a layout that we do not know; "
                    "use ai-edge-litert, or tflite-runtime 2.14"
                )

    @property
    def tensor_count(self) -> int:
        return int(self._context.tensor_count)

    @property
    def threads(self) -> int:
        """The number of threads that the interpreter was given."""
        return max(int(self._context.recommended_num_threads), 1)

    def tensor(self, index: int) -> capi.Tensor:
        tensor: capi.Tensor = self._context.tensors[index]
        return tensor

    def shape(self, index: int) -> Shape:
        return capi.read_array(self.tensor(index).dims)

    def tensor_names(self) -> list[str]:
        names = (self.tensor(index).name for index in range(self.tensor_count))
        return [ctypes.string_at(x).decode(errors="replace") if x else "" for x in names]

    def addresses(self, indices: Sequence[int]) -> list[int | None]:
        tensors = self._context.tensors
        return [tensors[index].data for index in indices]

    def array(self, index: int, dtype: str, shape: Shape) -> Array:
        """The tensor's own memory, valid until control returns to the interpreter."""
        tensor, nbytes = self.tensor(index), math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes == 0:
            return np.empty(shape, dtype)
        if not tensor.data or tensor.bytes < nbytes:
            raise InterpreterError(f"tensor {index} has no memory for shape {list(shape)}")
        memory: Any = (ctypes.c_char * nbytes).from_address(tensor.data)
        return np.ndarray(shape, dtype, memory)

    def resize(self, index: int, shape: Shape) -> None:
        tensor = self.tensor(index)
        unallocated = tensor.allocation_type == capi.DYNAMIC_ALLOCATION and not tensor.data
        if unallocated or self.shape(index) != shape:
            dims = capi.owned_int_array(shape)
            _check(self._context.resize_tensor(self.address, byref(tensor), dims), "ResizeTensor")

    def make_dynamic(self, index: int) -> None:
        """Tells the interpreter that the tensor's shape is known only after its node has run."""
        tensor = self.tensor(index)
        if tensor.allocation_type != capi.DYNAMIC_ALLOCATION:
            tensor.allocation_type, tensor.data = capi.DYNAMIC_ALLOCATION, None

    # The interpreter allows the rest only while it is applying a delegate.

    def execution_plan(self) -> tuple[int, ...]:
        plan = c_void_p()
        _check(self._context.get_execution_plan(self.address, byref(plan)), "GetExecutionPlan")
        return capi.read_array(plan.value)

    def node(self, index: int) -> tuple[capi.Node, capi.Registration]:
        node, registration = ctypes.POINTER(capi.Node)(), ctypes.POINTER(capi.Registration)()
        get = self._context.get_node_and_registration
        _check(get(self.address, index, byref(node), byref(registration)), "GetNodeAndRegistration")
        return node.contents, registration.contents

    def registration_offset(self, index: int) -> int:
        """The bytes from any node to its registration. The interpreter keeps them in pairs."""
        node, registration = map(ctypes.addressof, self.node(index))
        return registration - node

    def preview(self, nodes: Sequence[int], waits: Mapping[int, int]) -> list[Subset]:
        """The partitions that the interpreter would make of these nodes."""
        found, count = ctypes.POINTER(capi.DelegateParams)(), c_int()
        with self._waiting(waits):
            arguments = capi.int_array(nodes), byref(found), byref(count)
            status = self._context.preview_partitioning(self.address, *arguments)
        return [] if status != capi.OK else [read_subset(found[i]) for i in range(count.value)]

    def replace(
        self,
        nodes: Sequence[int],
        waits: Mapping[int, int],
        registration: capi.Registration,
        delegate: int,
    ) -> None:
        with self._waiting(waits):
            arguments = registration, capi.int_array(nodes), delegate
            status = self._context.replace_nodes(self.address, *arguments)
        _check(status, "ReplaceNodeSubsetsWithDelegateKernels")

    @contextmanager
    def _waiting(self, waits: Mapping[int, int]) -> Iterator[None]:
        """Gives nodes one more input for a moment, which steers the interpreter's partitioner."""
        originals = {index: self.node(index)[0].inputs for index in waits}
        extended = {
            index: capi.int_array([*capi.read_array(originals[index]), tensor])
            for index, tensor in waits.items()
        }
        try:
            for index, inputs in extended.items():
                self.node(index)[0].inputs = ctypes.addressof(inputs)
            yield
        finally:
            for index, original in originals.items():
                self.node(index)[0].inputs = original


def read_subset(params: capi.DelegateParams) -> Subset:
    return Subset(capi.read_array(params.nodes), capi.read_array(params.outputs))


def _check(status: int, function: str) -> None:
    if status != capi.OK:
        raise InterpreterError(f"the interpreter's {function} failed")
