"""Reaches a model's other subgraphs, while the interpreter is applying a delegate to one."""

import ctypes
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, byref, c_int, c_uint64, c_void_p

from delegate.errors import require
from delegate.process.forking import cached_property
from delegate.tflite import capi
from delegate.tflite.subgraph import Subgraph

UNREACHABLE = "this interpreter does not let a delegate see other subgraphs"
SAME_LIBRARY = 1 << 24  # bytes between two of the interpreter's functions, at most
SEARCHED_WORDS = 64  # of the interpreter's Subgraph object, from where its context ends
NODES_TO_IO = 4  # words: the vector of nodes, and a flag


class _Context(ctypes.Structure):
    _fields_ = (
        ("first_part", capi.Context),
        ("get_tensor", c_void_p),
        ("get_eval_tensor", c_void_p),
        ("get_model_metadata", c_void_p),
        ("acquire", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),
        ("release", CFUNCTYPE(c_int, c_void_p, c_int)),
    )


class Siblings:
    """The subgraphs of the model that a subgraph on offer belongs to.

    Its methods raise ModelError if the interpreter is one that we cannot read.
    """

    def __init__(self, own: Subgraph) -> None:
        self._own, self._context = own, _Context.from_address(own.address)

    @contextmanager
    def open(self, index: int) -> Iterator[Subgraph]:
        address = self._acquire(index)
        require(address, f"the model has no subgraph {index}")
        try:
            yield Subgraph(address)
        finally:
            self._release(index, address)

    def addresses(self) -> Iterator[int]:
        """Yields the address of every subgraph's context, in order."""
        for index in itertools.count():
            if not (address := self._acquire(index)):
                return
            self._release(index, address)
            yield address

    def io_indices(self, subgraph: Subgraph) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The indices of a subgraph's inputs and outputs, in the order that a caller uses."""
        inputs, outputs = _io_at(subgraph, self._io_offset)
        known = all(0 <= index < subgraph.tensor_count for index in (*inputs, *outputs))
        require(known, "a subgraph that it runs has an input or output that is missing")
        return inputs, outputs

    @cached_property
    def _io_offset(self) -> int:
        """The offset from a context to its subgraph's lists of inputs and outputs.

        The C interface has no call for them, so they are read from the C++ object. That holds the
        context, and further on three std::vectors: the nodes, then after a flag the inputs and the
        outputs. The first is recognised by the address of our own first node.
        """
        start, own = ctypes.sizeof(_Context), self._own
        words = list((c_uint64 * SEARCHED_WORDS).from_address(own.address + start))
        first_node = ctypes.addressof(own.node(0)[0])
        require(first_node in words[: -NODES_TO_IO - 6], UNREACHABLE)
        offset = start + (words.index(first_node) + NODES_TO_IO) * ctypes.sizeof(c_uint64)
        if not _confirms_io(own, offset):  # as for CALL_ONCE's subgraph, which has no outputs
            with self.open(0) as main:
                _confirms_io(main, offset)
        return offset

    def _acquire(self, index: int) -> int:
        """Acquires a subgraph's context, and gives its address, or zero if there is none."""
        context, found = self._context, c_void_p()
        # An older context ends before these, and other things of the interpreter's follow it.
        functions = context.first_part.resize_tensor, context.acquire, context.release
        known, *new = (ctypes.cast(each, c_void_p).value or 0 for each in functions)
        require(all(abs(each - known) < SAME_LIBRARY for each in new), UNREACHABLE)
        # A failure's message would be kept, and put ahead of the user's next error.
        report, context.first_part.report_error = context.first_part.report_error, capi.DO_NOTHING
        try:
            status = context.acquire(self._own.address, index, byref(found)) if index >= 0 else 1
        finally:
            context.first_part.report_error = report
        return (found.value or 0) if status == capi.OK else 0

    def _release(self, index: int, address: int) -> None:
        if address != self._own.address:  # that would end the delegate's own access
            self._context.release(self._own.address, index)


def _io_at(subgraph: Subgraph, offset: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    words = (c_uint64 * 6).from_address(subgraph.address + offset)
    return _vector(*words[:3]), _vector(*words[3:])


def _confirms_io(subgraph: Subgraph, offset: int) -> bool:
    """Whether the subgraph has outputs that confirm the offset. Raises if they contradict it."""
    inputs, outputs = _io_at(subgraph, offset)
    # The outputs of one partition of everything are the subgraph's own.
    whole = subgraph.preview(subgraph.execution_plan(), {})
    vouched = {index for part in whole for index in part.outputs}
    require(vouched <= set(outputs) and vouched.isdisjoint(inputs), UNREACHABLE)
    return bool(vouched)


def _vector(begin: int, end: int, capacity: int) -> tuple[int, ...]:
    """Reads a std::vector<int>, given its three pointers, if they look like one's."""
    size = ctypes.sizeof(c_int)
    aligned = not (begin | end | capacity) % size
    require(aligned and begin <= end <= capacity < begin + (1 << 24), UNREACHABLE)
    require(begin or not capacity, UNREACHABLE)
    return tuple((c_int * ((end - begin) // size)).from_address(begin)) if end > begin else ()
