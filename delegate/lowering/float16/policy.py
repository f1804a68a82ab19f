"""Chooses which float32 tensors and weights are stored as float16."""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace

import numpy as np

from delegate.graph import Array, Graph, Node, Tensor, derive

WEIGHT_TOLERANCE = 2.0**-10  # of a channel's largest weight; plain rounding gives half of it
# A weight's error is the same at every pixel, and a small matrix has few others to cancel it. It
# also costs little memory.
FEWEST_ROUNDED = 1 << 12
# Float16 on either side of these would change more than the last digits.
FLOAT32_OPS = """
    BITCAST CAST Resampler TFLite_Detection_PostProcess SVDF LSTM RNN BIDIRECTIONAL_SEQUENCE_LSTM
    BIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN
""".split()


@dataclass(frozen=True)
class Precision:
    """What precision a plan may give up: float16 storage, and dynamic quantization."""

    float16: bool = False
    keep_float32: tuple[int, ...] = ()  # tensors by index, in order
    dynamic_quantization: bool = False  # whether inputs may be rounded to meet integer weights

    @property
    def in_float32(self) -> "Precision":
        return Precision(dynamic_quantization=self.dynamic_quantization)

    def keeping(self, indices: Set[int]) -> "Precision":
        """This precision, with more tensors kept in float32."""
        return replace(self, keep_float32=tuple(sorted({*self.keep_float32, *indices})))

    @property
    def range_check_bindings(self) -> int:
        """How many bindings a kernel takes to report on the values that it stores."""
        return int(self.float16)

    def activations(self, graph: Graph, can_check_range: Callable[[Node], bool]) -> set[Tensor]:
        """The tensors to store as float16."""
        if not self.float16:
            return set()
        chosen: set[Tensor] = set()
        exact = set(graph.outputs)  # the interpreter takes these as float32
        for node in graph.nodes:
            if can_check_range(node):
                chosen.update(node.members[-1].outputs)
            for member in node.members:
                if member.op in FLOAT32_OPS:
                    exact.update(member.present_inputs, member.outputs)
        # A tensor with no index is inside one op, such as an LSTM's state.
        kept = {-1, *self.keep_float32}
        return {x for x in chosen - exact if x.dtype == "float32" and x.index not in kept}

    def weights(self, source: Tensor, data: Array, channel_axes: tuple[int, ...]) -> Array:
        """The source's data as float16, unless that costs any output channel more than rounding."""
        allowed = self.float16 and source.index not in self.keep_float32 and may_round(data)
        if not allowed or data.dtype != np.float32 or data.size == 0:
            return data
        others = tuple(axis for axis in range(data.ndim) if axis not in channel_axes)
        with np.errstate(all="ignore"):
            rounded = derive.converted(data, np.float16)
            error = abs(rounded - data).max(axis=others)
        return rounded if (error <= WEIGHT_TOLERANCE * abs(data).max(axis=others)).all() else data


def may_round(weights: Array) -> bool:
    with np.errstate(over="ignore"):
        return weights.size >= FEWEST_ROUNDED or bool((weights.astype(np.float16) == weights).all())


FULL_PRECISION = Precision()
