"""Runs in float16, and answers in float32 any call on which float16 falls short."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from delegate.backends.base import NativeCall
from delegate.graph import Array, Graph, Shape
from delegate.lowering.float16.policy import Precision
from delegate.report import LayerProfile
from delegate.runtime.executors.base import Executor, Outputs
from delegate.runtime.executors.interpreting import InterpretingExecutor

log = logging.getLogger(__name__)


@dataclass
class Float16History:
    """What a partition has learned about its own values. It outlasts a change of shape."""

    float32_tensors: frozenset[int] = frozenset()
    abandoned: bool = False  # an output was not finite, and no one tensor was to blame
    float32_calls: int = 0  # how many calls were run again in float32
    is_rehearsal: bool = False  # its calls are our own, and may have made-up inputs


class SafeFloat16Executor(Executor):
    def __init__(
        self,
        graph: Graph,
        build: Callable[[Precision], Executor],
        allowed: Precision,
        history: Float16History,
    ) -> None:
        self._graph, self._build, self._allowed, self._history = graph, build, allowed, history
        self._precision = self._trusted()
        self._sizes: tuple[Sequence[Shape], Mapping[int, Array]] | None = None
        self._executor = build(self._precision)

    def run(self, inputs: Sequence[Array], outputs: Outputs) -> set[int]:
        if not self._precision.float16:
            return self._executor.run(inputs, outputs)
        damaged = self._executor.run(inputs, outputs)
        if damaged or not all(
            np.isfinite(each).all() for each in outputs if each.dtype.kind == "f"
        ):
            self._answer_in_float32(inputs, outputs, damaged)
        return set()

    def resize(self, shapes: Sequence[Shape], values: Mapping[int, Array]) -> list[Shape] | None:
        self._sizes = shapes, values
        return self._executor.resize(shapes, values)

    @property
    def launches(self) -> int:
        return self._executor.launches

    @property
    def memory_bytes(self) -> int:
        return self._executor.memory_bytes

    @property
    def weight_bytes(self) -> Mapping[str, int]:
        return self._executor.weight_bytes

    def native_call(self) -> NativeCall | None:
        return self._executor.native_call()

    def profile(self) -> tuple[LayerProfile, ...]:
        return self._executor.profile()

    def release(self) -> None:
        self._executor.release()

    def _answer_in_float32(
        self, inputs: Sequence[Array], outputs: Outputs, damaged: set[int]
    ) -> None:
        history = self._history
        history.float32_tensors |= damaged
        history.abandoned |= not damaged
        history.float32_calls += 1
        level = logging.DEBUG if history.is_rehearsal else logging.WARNING
        kept = sorted(damaged) or "all"
        log.log(level, "float16 fell short; keeping tensors in float32: %s", kept)
        self._replace(self._allowed.in_float32)
        self._executor.run(inputs, outputs)
        if not history.abandoned:
            self._replace(self._trusted())

    def _trusted(self) -> Precision:
        history, allowed = self._history, self._allowed
        return allowed.in_float32 if history.abandoned else allowed.keeping(history.float32_tensors)

    def _replace(self, precision: Precision) -> None:
        successor = self._build(precision)
        self._executor.release()
        self._precision, self._executor = precision, successor
        # In float32 a tensor may be past the size that the plan can take.
        if self._sizes and successor.resize(*self._sizes) is None:
            assert self._graph.origin
            self._executor.release()
            self._executor = InterpretingExecutor(self._graph.origin.whole)
