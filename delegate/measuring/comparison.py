"""Judges a whole model's outputs against the stock interpreter's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delegate.graph import Array
from delegate.measuring import interpreters
from delegate.measuring.float_weights import with_float_weights
from delegate.measuring.interpreters import view_of
from delegate.measuring.tables import Table
from delegate.process import interrupts

FLOAT_TOLERANCE, QUANTIZED_TOLERANCE, FLOAT16_TOLERANCE = 2e-4, 2e-2, 3e-2
SUBGRAPHS = 2  # their slot in the schema's Model
SPREAD_FACTOR = 3
FLOAT_WEIGHTS_FACTOR = 2
UNSTABLE = 0.25  # where stock answers are further apart than this, the outputs prove nothing


@dataclass(frozen=True)
class Gap:
    """How far an answer is from the stock one, and how far rounding allows it to be."""

    difference: float
    allowed: float
    spread: float = 0.0  # the widest between the stock kernel sets, or from them to the truth

    @property
    def is_allowed(self) -> bool:
        return self.difference <= self.allowed


class Reference:
    """A model, inputs for it, and the answer of each stock kernel set."""

    def __init__(
        self,
        content: bytes,
        threads: int,
        inputs: Sequence[Array] | None = None,
        signature: str | None = None,
    ) -> None:
        self.content, self.threads, self.signature = content, threads, signature
        if inputs is None:
            details = view_of(interpreters.parse(content), signature).get_input_details()
            inputs = interpreters.seeded_inputs(details)
        self.inputs = inputs
        self.stock = self.load()
        self._answers = [interpreters.infer(self.stock, inputs)]
        with interrupts.suppress(RuntimeError):  # some custom ops exist only in XNNPACK
            self._answers.append(interpreters.infer(self.load(xnnpack=False), inputs))
        tensors = self.stock.get_tensor_details()
        self.is_quantized = any(len(each["quantization_parameters"]["scales"]) for each in tensors)
        # A dynamic-range model has a true answer: that of its weights as floats.
        self._truth: list[Array] | None = None
        has_bodies = len(Table(content).tables(SUBGRAPHS)) > 1  # whose tensors are not listed
        if (self.is_quantized or has_bodies) and (exact := with_float_weights(content)):
            shapes = [value.shape for value in inputs]
            with interrupts.suppress(RuntimeError, ValueError):
                stock = interpreters.load(exact, threads, shapes=shapes, signature=signature)
                self._truth = interpreters.infer(stock, inputs)

    @property
    def answer(self) -> Sequence[Array]:
        """The stock interpreter's, with its default kernels."""
        return self._answers[0]

    @property
    def has_truth(self) -> bool:
        return self._truth is not None

    def load(self, *delegates: Any, xnnpack: bool = True) -> Any:
        shapes = [value.shape for value in self.inputs]
        return interpreters.load(
            self.content, self.threads, delegates, xnnpack, shapes, self.signature
        )

    def compare(self, got: Sequence[Array], float16: bool = False) -> Gap:
        """Judges an answer, and gives the gap of its worst output.

        The stock kernel sets disagree with each other, widely so on quantized models, where
        rounding piles up. An output may be a few times that far from the nearer of them. Where
        there is a true answer, it may be twice as far from that as XNNPACK's is.
        """
        tolerance = QUANTIZED_TOLERANCE if self.is_quantized else FLOAT_TOLERANCE
        tolerance = FLOAT16_TOLERANCE if float16 else tolerance
        gaps, details = [Gap(0.0, tolerance)], self.stock.get_output_details()
        factor = FLOAT_WEIGHTS_FACTOR if self._truth else SPREAD_FACTOR
        right = [self._truth] if self._truth else self._answers
        rows = zip(details, got, self._answers[0], *right, strict=True)
        for detail, ours, stock, *wanted in rows:
            spread = difference(stock, wanted[-1], *detail["quantization"])
            allowed = max(tolerance, factor * spread if math.isfinite(spread) else 0)
            nearest = min(difference(ours, each, *detail["quantization"]) for each in wanted)
            gaps.append(Gap(nearest, allowed, spread))
        worst = max(gaps, key=lambda each: each.difference / each.allowed)
        return replace(worst, spread=max(each.spread for each in gaps))


def as_real(values: Array) -> Array:
    """An array with each complex number as a pair of reals."""
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


def difference(got: Array, want: Array, scale: float = 0, zero_point: int = 0) -> float:
    """The relative difference of two arrays, in the L2 norm.

    One quantization step counts as rounding.
    """
    got, want = as_real(got), as_real(want)
    if got.shape != want.shape or want.dtype.kind not in "biuf":
        return 0.0 if np.array_equal(got, want) else math.inf
    got, want = got.astype(np.float64) - zero_point, want.astype(np.float64) - zero_point
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    gaps = np.maximum(abs(got[finite] - want[finite]) - bool(scale), 0)
    ratio = float(np.linalg.norm(gaps) / max(float(np.linalg.norm(want[finite])), 1e-6))
    return ratio if math.isfinite(ratio) else math.inf
