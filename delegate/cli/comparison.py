"""Judges outputs against the stock interpreter's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.graph import Array

FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 2e-4, 2e-2
SPREAD_FACTOR = 3


@dataclass(frozen=True)
class Verdict:
    difference: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.allowed


def judge(interpreter: Any, got: Sequence[Array], references: Sequence[Sequence[Array]]) -> Verdict:
    """The worst output's verdict, given the outputs of each stock kernel set.

    Those sets disagree with each other, widely so on quantized models, where rounding piles
    up. An output may be a few times that far from the nearer of them.
    """
    tensors = interpreter.get_tensor_details()
    quantized = any(len(detail["quantization_parameters"]["scales"]) for detail in tensors)
    tolerance = QUANTIZED_TOLERANCE if quantized else FLOAT_TOLERANCE
    verdicts = []
    for detail, ours, *theirs in zip(
        interpreter.get_output_details(), got, *references, strict=True
    ):
        spread = _difference(detail, theirs[0], theirs[-1])
        allowed = max(tolerance, SPREAD_FACTOR * spread if math.isfinite(spread) else 0)
        verdicts.append(Verdict(min(_difference(detail, ours, each) for each in theirs), allowed))
    return max(verdicts, key=lambda each: each.difference / each.allowed)


def _difference(detail: dict[str, Any], got: Array, want: Array) -> float:
    """Relative, in the L2 norm. One quantization step counts as rounding."""
    if got.shape != want.shape:
        return math.inf
    scale, zero_point = detail["quantization"]
    got, want = got.astype(np.float64) - zero_point, want.astype(np.float64) - zero_point
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    gaps = np.maximum(abs(got[finite] - want[finite]) - bool(scale), 0)
    difference = float(np.linalg.norm(gaps) / max(float(np.linalg.norm(want[finite])), 1e-6))
    return difference if math.isfinite(difference) else math.inf
