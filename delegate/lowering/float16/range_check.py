"""Finds the float16 tensors whose values did not fit, as kernels store them."""

from collections.abc import Mapping

import numpy as np

from delegate.codegen import maths
from delegate.codegen.builder import THREAD, KernelBuilder
from delegate.codegen.index import Index
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value, Variable, literal
from delegate.executable import RangeFlag
from delegate.graph import Array, Tensor
from delegate.lowering.addressing import StatusWriter

LARGEST = 65504.0
SMALLEST_HEALTHY = 2.0**-14  # below this, float16 loses digits, and some GPUs flush it to zero
HEALTH_SAMPLES = 61  # how many of a launch's threads vouch for a tensor's magnitude


class RangeCheck:
    """Tracks the largest float16 values that one kernel stores, and flags those out of range."""

    def __init__(self, k: KernelBuilder, status: StatusWriter) -> None:
        self._k, self._status = k, status
        self._largest: dict[Tensor, Variable] = {}  # this thread's magnitudes

    def observe(self, tensor: Tensor, value: Value) -> None:
        if tensor not in self._largest:
            self._largest[tensor] = self._k.thread_variable(literal(0, FLOAT32, value.lanes))
        largest, magnitude = self._largest[tensor], abs(value)
        if magnitude.lanes != largest.lanes:
            magnitude = _largest_lane(magnitude)
        self._k.assign(largest, maths.larger(largest, magnitude))

    def report(self) -> list[int]:
        """Ends the kernel with the code that sets the flags.

        Returns the arguments that tell it where each tensor's flags are.
        """
        k, set_when, arguments = self._k, self._status.set_when, []
        for tensor, magnitudes in self._largest.items():
            arguments.append(self._status.plan.watch(tensor.index, len(RangeFlag)))
            flags, largest = k.argument(2**30), _largest_lane(magnitudes)
            # If every thread stored this flag they would all fight over one cache line.
            stride = (
                k.threads // (2 * HEALTH_SAMPLES) * 2 + 1
            )  # odd, so as not to line up with a tile
            sampled = Index.bounded(THREAD, 0, k.threads - 1) % stride < 1
            healthy = largest >= SMALLEST_HEALTHY
            set_when(largest > LARGEST, flags + RangeFlag.OVERFLOWED)
            set_when(~healthy & (largest > 0), flags + RangeFlag.TINY)
            set_when(healthy & sampled, flags + RangeFlag.HEALTHY)
        return arguments


def _largest_lane(vector: Value) -> Value:
    return across_lanes(maths.larger, vector)


def damaged_tensors(status: list[int], watched: Mapping[int, int]) -> set[int]:
    """The indices of the tensors whose flags say that they overflowed or were all tiny.

    Tiny values are harmless among ordinary ones. On their own they are the signal.
    """
    return {
        index
        for index, at in watched.items()
        if status[at + RangeFlag.OVERFLOWED]
        or (status[at + RangeFlag.TINY] and not status[at + RangeFlag.HEALTHY])
    }


def would_damage(values: Array) -> bool:
    """Whether float16 would overflow or flush these values, for the NumPy references."""
    largest = np.fmax.reduce(abs(values), axis=None, initial=0)
    return bool(largest > LARGEST or 0 < largest < SMALLEST_HEALTHY)
