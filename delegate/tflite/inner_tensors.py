"""Keeps tensors from inside a partition where the program can read them after a call."""

import inspect
from collections.abc import Sequence
from types import FrameType

import numpy as np

from delegate.graph import Array
from delegate.tflite import capi
from delegate.tflite.subgraph import Subgraph

PRESERVE_ARGUMENT = "experimental_preserve_all_tensors"
ALIGNMENT = 64  # the arena's. As much is left spare, since XNNPACK reads past a tensor's end.

_preserving: set[tuple[int, int]] = set()


def preserves_all_tensors(context: int, delegate: int) -> bool:
    """Whether the program has asked its interpreter to preserve all tensors.

    The C interface does not tell, so the answer is read from the call that applies the delegate. It
    is remembered, as a resize offers the subgraph again from elsewhere.
    """
    frame = inspect.currentframe()
    while frame and _is_ours(frame) and not _has_argument(frame):
        frame = frame.f_back
    # The search ends at the native call. Reading the locals of the program's own frames would
    # keep a copy of them, and so keep its views of tensors alive.
    if frame and _has_argument(frame):
        asked = frame.f_locals.get(PRESERVE_ARGUMENT)
        (_preserving.add if asked else _preserving.discard)((context, delegate))
    return (context, delegate) in _preserving


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("delegate.")


def _has_argument(frame: FrameType) -> bool:
    return PRESERVE_ARGUMENT in frame.f_code.co_varnames


class KeptTensors:
    """Gives a partition's kept tensors memory of their own.

    The arena would give them none, or reuse it during the call.
    """

    def __init__(self, subgraph: Subgraph, indices: Sequence[int]) -> None:
        self._subgraph, self._indices = subgraph, indices
        self._memory: dict[int, Array] = {}

    def allocate(self) -> None:
        """Gives each kept tensor memory for its present size."""
        for index in self._indices:
            tensor = self._subgraph.tensor(index)
            if tensor.allocation_type == capi.DYNAMIC_ALLOCATION:  # it has its own already
                continue
            size = tensor.bytes + 2 * ALIGNMENT
            if index not in self._memory or self._memory[index].size < size:
                self._memory[index] = np.zeros(size, np.uint8)
            start = self._memory[index].ctypes.data
            tensor.allocation_type, tensor.data = capi.CUSTOM_ALLOCATION, start + -start % ALIGNMENT

    def release(self) -> None:
        """Gives the tensors back to the arena, as the interpreter may outlast the partition."""
        for tensor in map(self._subgraph.tensor, self._memory):
            if tensor.allocation_type == capi.CUSTOM_ALLOCATION:
                tensor.allocation_type, tensor.data = capi.ARENA_ALLOCATION, None
        self._memory.clear()
