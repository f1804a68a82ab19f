"""The matrix products of recurrent layers, in which the weights of all gates act as one matrix.

A float input gives real sums, also over 8-bit weights. An 8-bit input gives the int32 sums.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from delegate.codegen.index import Index
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Quantization, Tensor
from delegate.kernels.gemm import Gemm, Source, lower_gemm
from delegate.kernels.operands import Operands
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import check_type

Known = Mapping[Tensor, Array]  # the stored value of each of a node's inputs
SANE_SCALES = 1e-12, 1e12  # three of them still multiply and divide in float32
HYBRID = ("float32", "int8", "uint8")  # the weights that a float input may have


def scale_of(tensor: Tensor) -> float:
    """Raises ModelError unless it has just one, as the stock kernels read no others."""
    scales = tensor.quantization.scales if tensor.quantization else ()
    require(len(scales) == 1, f"tensor {tensor.index} has {len(scales)} scales, and needs one")
    least, most = SANE_SCALES
    require(least < scales[0] < most, f"tensor {tensor.index} has a scale of {scales[0]}")
    return scales[0]


def check_weights(weights: Sequence[Tensor], types: Sequence[str]) -> None:
    for tensor in weights:
        check_type(tensor, types)
        first = weights[0].dtype
        require(tensor.dtype == first, f"it mixes {first} and {tensor.dtype} weights")
        if tensor.dtype != "float32":
            scale_of(tensor)
            require(tensor.data is not None, "its quantized weights must be constants")


def dequantized(weights: Tensor) -> Tensor:
    if weights.dtype == "float32":
        return weights
    return Tensor.constant(_signed(weights) * np.float32(scale_of(weights)))


def _signed(weights: Tensor) -> Array:
    """Old converters label signed weights uint8. The stock kernels ignore any zero point."""
    return np.asarray(weights.data).view(np.int8)


def joined(lowering: Lowering, parts: Sequence[Tensor]) -> Tensor | None:
    """Tensors of one type, end to end. Matrices of one width give a matrix."""
    if len(parts) < 2:
        return parts[0] if parts else None
    row = parts[0].shape[1:] if len({part.shape[1:] for part in parts}) == 1 else ()
    shape = (sum(part.size for part in parts) // math.prod(row), *row)
    if all(part.data is not None for part in parts):
        data = np.concatenate([np.ravel(part.elements) for part in parts]).reshape(shape)
        return Tensor(data.dtype.name, shape, parts[0].index, data=data)
    whole, start = lowering.scratch(shape, parts[0].dtype), 0
    for part in parts:
        copy(lowering, part, whole, start)
        start += part.size
    return whole


def copy(lowering: Lowering, source: Tensor, target: Tensor, start: int = 0) -> None:
    with lowering.kernel() as k:
        for (at,), lanes in k.sweep((source.size,)):
            k.write(target, at + start, k.load(source, at, lanes))


def matrix_of(lowering: Lowering, gates: Sequence[Tensor]) -> Tensor:
    """Each gate's rows keep its scale."""
    if gates[0].dtype == "float32":
        matrix = joined(lowering, gates)
        assert matrix
        return matrix
    scales = tuple(scale_of(gate) for gate in gates for _ in range(gate.shape[0]))
    matrix = Tensor.constant(np.concatenate([_signed(gate) for gate in gates]))
    return replace(matrix, quantization=Quantization(scales, (0,) * len(scales)))


class _IntegerSums(Operands):
    def write(self, k: TensorKernel, position: Index, total: Value) -> None:
        k.write(self.output, position, total)


def lower_product(
    lowering: Lowering, source: Tensor, matrix: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Returns [row of the source, row of the matrix]."""
    (columns, depth), floats = matrix.shape, source.dtype == "float32"
    sums = lowering.scratch((source.size // depth, columns), "float32" if floats else "int32")
    gemm = Gemm(
        (Operands if floats else _IntegerSums)(source, matrix, bias, sums),
        groups=1,
        rows=sums.shape[:1],
        taps=(),
        depth=depth,
        columns=columns,
        source_at=lambda group, row, taps: Source(row[0] * depth),
        output_at=lambda group, row: (row[0] * columns, True),
        weight_sets=1,
        weights_at=lambda weight_set, tap: (tap, True),
        weight_strides=(1, depth),
    )
    lower_gemm(lowering, gemm)
    return sums


def value_of(tensor: Tensor, known: Known) -> Array:
    return known[tensor] if tensor.data is None else tensor.data


def product(
    source: Tensor, stored: Array, gates: Sequence[Tensor], biases: Sequence[Tensor], known: Known
) -> Array:
    """The reference's counterpart of `lower_product`, along the last axis."""
    bias = np.concatenate([value_of(each, known) for each in biases]) if biases else 0
    if source.dtype == "float32":
        return stored @ np.concatenate([value_of(dequantized(x), known) for x in gates]).T + bias
    centred = stored.astype(np.float64) - numerics.zero_of(source)  # which holds the sums exactly
    sums = centred @ np.concatenate([_signed(gate) for gate in gates]).T + bias
    return sums.astype(np.int64).astype(np.int32)
